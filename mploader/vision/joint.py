"""One random draw for an image and its boxes, masks, keypoints and labels."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.imaging import outlines
from mploader.imaging.motions import Cut, Track
from mploader.imaging.outlines import Outlines
from mploader.imaging.regions import Regions
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform
from mploader.transforms.combinators import Operation
from mploader.transforms.forms import ANNOTATIONS, Form, Forms, Layout, Role, form_at
from mploader.vision import coordinates
from mploader.vision.axes import View
from mploader.vision.base import integers, sizes_of
from mploader.vision.coordinates import BOX_FORMATS
from mploader.vision.detection import RandomIoUCrop
from mploader.vision.following import Following
from mploader.vision.objects import Objects, Rules
from mploader.vision.stacks import Stacks

_REPEATING = ("edge", "reflect", "symmetric")  # ways to pad that no one matrix describes
_KEYWORDS = {
    Role.IMAGE: "image",
    Role.BOXES: "boxes",
    Role.MASK: "masks",
    Role.POINTS: "keypoints",
    Role.ENTRIES: "labels",
}


class Joint(Following):
    """Runs transforms on an image, and moves its boxes, masks and keypoints with it.

    Its keywords name the columns, so ``map`` needs no list of them. Crops, resizes, flips, pads
    and warps move all with one draw. Colour, casts and layout touch the image alone. A direct call
    takes the columns in the order of the keywords.

    An object that falls outside is dropped from every column that has an entry for it. If just one
    column has, it stays there as zeros, so that labels elsewhere keep their order.

    Args:
        transforms: The image transforms to run in turn, from ``ReadFile`` or ``Decode`` on. They
            may be inside a ``Compose``, a ``RandomApply`` or the like.
        image: The column of images.
        boxes: A column of (objects, 4), in pixels. Any numbers after the four are kept. Integers
            become float32.
        masks: A column of masks, or several. One of (height, width) has a class for each pixel,
            and one of (objects, height, width) a mask for each object.
        keypoints: A column of (objects, points, 2 or 3), (points, 2 or 3) or COCO's (objects, 3 *
            points). Each is x, y and a visibility. A point that has a visibility becomes zeros
            when it leaves the image.
        labels: A column with an entry for each object, or several. Those of ``CocoDataset`` and
            ``VOCDataset`` follow even if they are not named.
        box_format: "xywh" (a corner and a size), "xyxy" (two corners) or "cxcywh" (the centre and a
            size). None means what an earlier ``Joint`` gave, or else "xywh".
        output_format: The format to give the boxes in. None keeps ``box_format``.
        min_size: A box with a shorter side than this, in pixels of the result, is dropped.
        min_visibility: A box is dropped if less than this share of its area is left, from 0 to 1.
        fit_boxes: Whether, where objects have masks, a box that was cut or turned shrinks to its
            mask, and is dropped if none of the mask is left.
        flip_pairs: The pairs of keypoints that change places in a mirror image, such as the left
            and right eye, by their numbers.
        fill_value: The class, from 0 to 255, for the pixels of a mask of classes that come from
            outside it, such as the index that the loss ignores.

    Raises:
        TypeError: If a step is a function of your own, since what it does to geometry is unknown.
        ValueError: When it runs, if a mask is not of its image's size, or the columns have
            different numbers of objects.

    Example:
        >>> steps = [vision.Crop((0, 10), 20), vision.HorizontalFlip()]
        >>> joint = vision.Joint(steps, boxes="bbox", labels="label")
        >>> image, boxes = np.zeros((20, 40, 3), np.uint8), [[0, 0, 8, 8], [12, 2, 4, 6]]
        >>> image, boxes, labels = joint(image, boxes, [3, 7])
        >>> image.shape, boxes.tolist(), labels.tolist()
        ((20, 20, 3), [[14.0, 2.0, 4.0, 6.0]], [7])
    """

    first_cut = Cut.CLIP  # of boxes that reach outside the image as it comes
    _passes = False  # it runs steps on the image, and leaves the annotations as they are

    def __init__(
        self,
        transforms: Sequence[Operation],
        image: str = "image",
        boxes: str | None = None,
        masks: checks.Names | None = None,
        keypoints: str | None = None,
        labels: checks.Names | None = None,
        *,
        box_format: str | None = None,
        output_format: str | None = None,
        min_size: float = 1.0,
        min_visibility: float = 0.0,
        fit_boxes: bool = True,
        flip_pairs: Sequence[Sequence[int]] = (),
        fill_value: int = 0,
    ) -> None:
        super().__init__(transforms, fill_value)
        self.names: list[str] = []
        self.roles: list[Role] = []
        for role, given in zip(_KEYWORDS, (image, boxes, masks, keypoints, labels), strict=True):
            absent = role is not Role.IMAGE and not given
            names = () if absent or given is None else checks.names(_KEYWORDS[role], given)
            if len(names) > 1 and role not in (Role.MASK, Role.ENTRIES):
                raise ValueError(f"{_KEYWORDS[role]} must name one column, but it is {given!r}")
            self.names += names
            self.roles += [role] * len(names)
        checks.names("the columns of Joint", self.names)
        if not (boxes or masks or keypoints):
            raise ValueError("Joint needs the name of a column of boxes, masks or keypoints")
        if not boxes and any(isinstance(part, RandomIoUCrop) for part in self.parts()):
            raise ValueError("RandomIoUCrop needs boxes, so give Joint the name of their column")
        self.box_format = box_format and checks.choice("box_format", box_format, BOX_FORMATS)
        self.output_format = output_format and checks.choice(
            "output_format", output_format, BOX_FORMATS
        )
        self.rules = Rules(
            checks.number("min_size", min_size, 0),
            checks.number("min_visibility", min_visibility, 0, 1),
            checks.flag("fit_boxes", fit_boxes),
        )
        self.flip_pairs = _pairs(flip_pairs)
        self._has_outlines = False

    def among(
        self, steps: list[Transform], forms: Mapping[str, Form]
    ) -> tuple[list[Transform], list[str]]:
        names = list(self.names)
        drops = [forms[n].drops for n in names[1:] if n in forms and forms[n].role in ANNOTATIONS]
        names += [
            name
            for name, form in forms.items()
            if form.role is Role.ENTRIES and form.drops in drops and name not in names
        ]
        together: list[Transform] = []
        for has_joint, group in itertools.groupby(steps, lambda step: bool(_joints(step))):
            run = list(group)
            together += run if has_joint else [self._beside(run)]
        for other in (joint for step in steps for joint in _joints(step)):
            if (other.names, other.roles) != (self.names, self.roles):
                raise ValueError("each Joint in one map() must name the same columns")
        return together, names

    def _beside(self, steps: list[Transform]) -> Joint:
        """Return a ``Joint`` of the same columns for other steps in this one's list."""
        twin = copy.copy(self)._set(steps)
        if twin.moving:
            raise ValueError("the steps that crop, resize, flip or warp must be inside Joint")
        twin._passes = True
        return twin

    def columns_after(self, count: int | None) -> int | None:
        if count is not None and count < len(self.names):
            raise ValueError(f"Joint takes the columns {self.names}, but is given {count}")
        return count

    def preload(self) -> None:
        if self._has_outlines:
            outlines.preload()

    def _role(self, number: int) -> Role:
        return self.roles[number] if number < len(self.roles) else Role.ENTRIES

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        if any(form.batch_axes for form in forms):
            raise ValueError("Joint takes single images, so put it before batch()")
        forms = tuple(form_at(forms, n) for n in range(max(len(forms), len(self.names))))
        twin, before = copy.copy(self), forms[0].moves
        after = [twin._fit(replace(forms[0], role=Role.IMAGE))]
        if self._passes:
            return twin, (*after, *forms[1:])
        known = [form.drops for form in forms[1:] if form.role in ANNOTATIONS]
        dropped, may_drop = object(), len(forms) > 2
        for number, form in enumerate(forms[1:], 1):
            role = self._role(number)
            twin._has_outlines |= form.outlined
            if form.outlined and form.role is Role.POINTS:
                raise ValueError("Joint cannot move 'segmentation'. Use extra_columns=['masks'].")
            if form.role not in ANNOTATIONS:  # it is taken to fit the image as it is now
                form = Form(role=role, moves=before, drops=known[0] if known else ())
            elif form.role is not role:
                raise ValueError(
                    f"Joint is given a column of {form.role.value} as its {_KEYWORDS[role]}"
                )
            if role is Role.BOXES:
                if form.box_format and self.box_format not in (None, form.box_format):
                    raise ValueError(
                        f"box_format is {self.box_format!r}, but these boxes are "
                        f"{form.box_format!r}. To change them, give output_format."
                    )
                twin.box_format = self.box_format or form.box_format or "xywh"
                form = replace(form, box_format=self.output_format or twin.box_format)
            moves = after[0].moves if form.moves == before else form.moves
            drops = form.drops + (dropped,) * may_drop
            after.append(replace(form, moves=moves, drops=drops, outlined=False))
        return twin, tuple(after)

    def column_of(self, value: object) -> Column:
        is_file = isinstance(value, bytes | bytearray | memoryview | str)
        return super().column_of(value) if is_file else Transform.column_of(self, value)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        results, roles = list(values), list(map(self._role, range(len(values))))
        where = {role: [n for n, own in enumerate(roles) if own is role] for role in _KEYWORDS}
        moved = [0, *where[Role.MASK]]
        opened = self._through(self.opening, draws, [values[number] for number in moved])
        for number, column in zip(moved, opened, strict=True):
            results[number] = column
        if self._passes:
            return results

        sizes, objects, box_format = self._sizes(results[0]), Objects(), self.box_format or "xywh"
        corners, views = None, dict[int, View]()
        for number in where[Role.BOXES]:
            objects.add_boxes(number, tables := coordinates.box_tables(values[number]))
            corners = coordinates.corners_of(tables, box_format)
        for number in where[Role.MASK]:
            if (stacks := self._stacks(results[number], sizes)) is None:
                views[number] = self._classes(results[number], sizes)
                results[number] = views[number].images
            else:
                objects.add_masks(number, stacks)
                results[number] = stacks

        start = Track.start(sizes, corners, self.first_cut)
        *ended, track = self._through(self.moving, draws, [*(results[n] for n in moved), start])
        assert isinstance(track, Track)
        for number, column in zip(moved, ended, strict=True):
            results[number] = views[number].restored(column) if number in views else column
            if isinstance(column, Stacks):
                objects.masks[number] = column
        for number in where[Role.POINTS]:
            points, lost = coordinates.moved_keypoints(values[number], track, self.flip_pairs)
            objects.add_keypoints(number, points, lost)
        for number in where[Role.ENTRIES]:
            objects.add_labels(number, columns.rows(values[number]))
        kept = objects.kept(track, self.rules, self.output_format or box_format)
        return [kept.get(number, column) for number, column in enumerate(results)]

    def _stacks(self, masks: Column, sizes: np.ndarray) -> Outlines | Stacks | None:
        """Return a column of masks in the form that follows images, if it has one an object."""
        if isinstance(masks, Outlines):
            _require_sizes(masks.shapes()[:, 1:], sizes)
            repeats = any(getattr(part, "mode", "") in _REPEATING for part in self.parts())
            return Stacks.of(masks.rows()) if repeats else masks
        if _are_flat_regions(masks) or len(columns.row_shape(masks) or ()) == 2:
            return None
        rows = list(map(np.asarray, columns.rows(masks)))
        for number, size in enumerate(map(tuple, sizes.tolist())):
            row = rows[number]
            if row.ndim and not len(row):
                kept = row.shape[1:3] == size and row.ndim < 5
                rows[number] = row if kept else np.zeros((0, *size), _dtype_of_none(row))
            elif row.shape[1:] not in (size, (*size, 1)):
                return None
        return Stacks.of(rows)

    def _classes(self, masks: Column, sizes: np.ndarray) -> View:
        """Return a view of masks that have a class for each pixel."""
        if _are_flat_regions(masks):
            _require_sizes(sizes_of(masks), sizes)
        else:
            shape = columns.row_shape(masks)
            shapes = [shape] * len(masks) if shape else list(map(np.shape, columns.rows(masks)))
            for shape, size in zip(shapes, sizes.tolist(), strict=True):
                if len(shape) not in (2, 3) or list(shape[:2]) != size:
                    raise ValueError(
                        f"masks must be {tuple(size)}, as their image is, or (objects, {size[0]}, "
                        f"{size[1]}) in every row, but these have the shape {shape}"
                    )
        return self._mask_view(masks, Form(Layout.LAST), sizes)


def _are_flat_regions(masks: Column) -> bool:
    return isinstance(masks, Regions) and not (masks.depth or masks.frames)


def _dtype_of_none(masks: np.ndarray) -> np.dtype:
    """An empty list has no dtype. In a batch, bool gives way to that of any other row."""
    return masks.dtype if masks.ndim > 1 else np.dtype(bool)


def _require_sizes(found: np.ndarray, sizes: np.ndarray) -> None:
    for row in np.flatnonzero((found != sizes).any(axis=1)):
        raise ValueError(
            f"the masks are {tuple(found[row].tolist())}, but their image is "
            f"{tuple(sizes[row].tolist())}. If it was annotated upright, give Decode apply_exif."
        )


def _joints(step: Transform) -> list[Joint]:
    return [part for part in step.parts() if isinstance(part, Joint)]


def _pairs(flip_pairs: Sequence[Sequence[int]]) -> np.ndarray:
    pairs = [integers("each of flip_pairs", pair, (2,)) for pair in flip_pairs]
    if len({point for pair in pairs for point in pair}) < 2 * len(pairs):
        raise ValueError(f"flip_pairs must name each keypoint once, but it is {flip_pairs}")
    return np.array(pairs, np.int64).reshape(-1, 2)
