"""What the image transforms have in common."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from mploader import checks, declared
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.declared import Option
from mploader.imaging.motions import Motion
from mploader.imaging.regions import Regions
from mploader.imaging.resampling import opencv
from mploader.randomness.draws import Draws, scramble, unit_floats
from mploader.transforms.base import Transform, UniformTransform
from mploader.transforms.forms import ANNOTATIONS, COORDINATES, Form, Forms, Layout, Role, form_at
from mploader.vision.axes import View, refuse_tables

Size = int | Sequence[int]
Range = float | Sequence[float]


class Inter(Option):
    """How pixels are interpolated. Wherever one is taken, so is its name, such as "cubic".

    ``NEAREST``, ``LINEAR`` (or ``BILINEAR``), ``CUBIC`` (or ``BICUBIC``) and ``AREA`` are OpenCV's
    filters. Of those only ``AREA`` antialiases, when both sides shrink.

    ``PILLINEAR``, ``PILCUBIC`` and ``ANTIALIAS`` (Lanczos) are Pillow's, and antialias. Use
    ``PILLINEAR`` to match torchvision. ``PILNEAREST`` takes the pixel under each centre.

    Example:
        >>> image = np.uint8([[0, 100]])
        >>> vision.Resize((1, 4), vision.Inter.NEAREST)(image).tolist()
        [[0, 0, 100, 100]]
        >>> vision.Resize((1, 4), vision.Inter.LINEAR)(image).tolist()
        [[0, 25, 75, 100]]
    """

    NEAREST = 0
    LINEAR = BILINEAR = 2
    CUBIC = BICUBIC = 3
    AREA = 4
    ANTIALIAS = 1
    PILCUBIC = 5
    PILLINEAR = 6
    PILNEAREST = 7


_NOT_GEOMETRY = {"fill_value", "interpolation", "resample"}  # arguments
_SAVED_INTER = {
    "1.0": ("NEAREST", "LINEAR", "CUBIC", "AREA"),
    "1.2": ("LINEAR", "NEAREST", "CUBIC", "AREA", "PILCUBIC"),
}


def integers(name: str, value: object, counts: Sequence[int], least: int = 0) -> tuple[int, ...]:
    """Check that an argument has one of ``counts`` integers, and repeat them to the most."""
    listed = value if isinstance(value, list | tuple) else [value]
    if len(listed) not in counts:
        raise ValueError(f"{name} must be {' or '.join(map(str, counts))} integers, not {value!r}")
    return tuple(checks.integer(name, item, least) for item in listed) * (
        max(counts) // len(listed)
    )


def colour(name: str, value: object) -> tuple[int, ...]:
    """Check a colour argument of three levels or one, and return its red, green and blue."""
    values = integers(name, value, (1, 3))
    checks.integer(name, max(values), 0, 255)
    return values


def interval(
    name: str, value: object, least: float = -1e30, most: float = 1e30
) -> tuple[float, float]:
    """Check that an argument is a pair of numbers with the smaller first, and return it."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (smallest, largest), but it is {value!r}")
    low, high = (checks.number(name, item, least, most) for item in value)
    if low > high:
        raise ValueError(f"{name} must be (smallest, largest), but it is {value!r}")
    return low, high


def uniforms(draws: Draws, count: int) -> np.ndarray:
    """Return an array (count, rows) of random floats in [0, 1), at the cost of two draws."""
    keys = draws.bits().view(np.int64) + np.arange(count)[:, None]
    return unit_floats(scramble(keys, 0))


def sizes_of(column: Column) -> np.ndarray:
    """Return the height and width of each image, as an array (rows, 2)."""
    if isinstance(column, Regions):
        return column.sizes
    shape = columns.row_shape(column)
    shapes = [np.shape(row) for row in columns.rows(column)] if shape is None else [shape]
    for shape in (shape for shape in shapes if len(shape) < 2):
        raise not_an_image(shape)
    sizes = [shape[-3:-1] if len(shape) > 2 else shape for shape in shapes]
    return np.broadcast_to(sizes, (len(column), 2))


def not_an_image(shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"an image has 2 or more dimensions, but this has the shape {shape}. Is Decode() missing?"
    )


def require_one_size(values: list[Column]) -> None:
    """Raise an error if a row's images differ in size, since they could not share a draw."""
    first = sizes_of(values[0])
    for sizes in map(sizes_of, values[1:]):
        for row in np.flatnonzero((sizes != first).any(axis=1)):
            raise ValueError(
                "images that share a random draw must be of one size, but these are "
                f"{first[row].tolist()} and {sizes[row].tolist()}. Resize them first."
            )


class OnImages(Transform, abstract=True):
    """A transform whose ``apply`` is given a first column of images with their channels last."""

    forms: Forms = (Form(),)  # of its columns

    def but(self, **attributes: object) -> Self:
        """Return a copy with some attributes changed.

        Args:
            attributes: The new values, by name.
        """
        twin = copy.copy(self)
        vars(twin).update(attributes)
        return twin

    def taking(self, forms: Forms) -> Self:
        """Return a copy that is fitted to its input columns.

        Args:
            forms: What is known of each input column, such as where its channels are.
        """
        return self.but(forms=tuple(replace(form, moves=(), drops=()) for form in forms))

    def move(self) -> Hashable:
        """Return a key that two steps share only if they move the pixels of equal images alike."""
        if self.random:
            return object()
        arguments = {k: v for k, v in self.arguments().items() if k not in _NOT_GEOMETRY}
        return type(self).__name__, repr(arguments)

    def act(self, draws: Draws, values: list[Column]) -> list[Column]:
        view = View(values[0], self.forms[0])
        images, *others = self.apply(draws, [view.images, *values[1:]])
        return [view.restored(images), *others]


class ImageTransform(OnImages, UniformTransform, abstract=True):
    """A transform of one column of images, or of several that then share each random draw."""

    inputs: ClassVar[int | None] = None
    outputs: ClassVar[int | None] = None
    moves_pixels = False  # so a mask must follow
    reads_axes = True  # so it must be given the channels last
    checks_axes = False  # itself, so it may be given a shape that is in doubt
    suits_masks = False  # it changes no value, so a mask beside an image goes through it too
    gives: ClassVar[Layout | None] = None  # whichever layout it is given
    keeps_pillow = True  # its result for one of Pillow's images would be another
    saved_names: ClassVar[dict[str, str]] = {}  # ours, for the names in MindSpore's files

    def columns_after(self, count: int | None) -> int | None:
        return count

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        has_image = any(form.role not in ANNOTATIONS for form in forms)
        for form in forms:
            if form.role in COORDINATES and (self.moves_pixels or not has_image):
                raise ValueError(
                    f"{self.label} takes images, but one of its columns holds {form.role.value}. "
                    "Boxes and keypoints move with their image in vision.Joint, and boxes also in "
                    "transforms such as ResizeWithBBox."
                )
        if not (has_image or self.moves_pixels):  # the user means these very columns
            forms = (
                tuple(replace(form, role=Role.NONE) for form in forms)
                if self._recolours()
                else forms
            )
        move = self.move() if self.moves_pixels else None
        after = (
            self.form_after(form, move, number == 0) if self._acts_on(form) else form
            for number, form in enumerate(forms)
        )
        return self.taking(forms), tuple(after)

    def _recolours(self) -> bool:
        return not (self.moves_pixels or self.suits_masks)

    def _acts_on(self, form: Form) -> bool:
        if form.role is Role.MASK:
            return not self._recolours()
        return form.role not in ANNOTATIONS or self.moves_pixels

    def form_after(self, form: Form, move: Hashable, is_first: bool) -> Form:
        """Return what is known of a column after this transform has acted on it.

        Args:
            form: What was known of the column before.
            move: The result of ``move``, if this transform moves pixels.
            is_first: Whether it is the first input column.
        """
        checked = is_first and self.reads_axes and not self.checks_axes
        if self.gives or (checked and form.layout is Layout.UNKNOWN):
            form = replace(form, layout=self.gives or Layout.LAST)
        return form.moved(move) if self.moves_pixels else form

    def is_given(self, layout: Layout) -> bool:
        """Whether all the columns that this transform acts on are known to have a layout.

        Args:
            layout: Where the channels would be.
        """
        return all(form.layout is layout for form in self.forms if self._acts_on(form))

    def act(self, draws: Draws, values: list[Column]) -> list[Column]:
        if len(values) == 1:
            form = self.forms[0]
            if form.is_plain_image or not self.reads_axes:
                return self.apply(draws, values)
            view = View(values[0], form, not self.checks_axes)
            return [self.restored(view, self._for(form).apply(draws, [view.images])[0])]
        forms = {n: form_at(self.forms, n) for n in range(len(values))}
        forms = {n: form for n, form in forms.items() if self._acts_on(form)}
        refuse_tables(self.label, [values[n] for n in forms], self.forms[0].batch_axes)
        views: list[View] = []
        for number, form in forms.items() if self.reads_axes else ():
            sizes = (lambda: sizes_of(views[0].images)) if views else None
            views.append(View(values[number], form, not self.checks_axes, sizes))
        shown = [view.images for view in views] or [values[n] for n in forms]
        results = self.together(draws, shown, [self._for(form) for form in forms.values()])
        results = list(map(self.restored, views, results)) or results
        return list((dict(enumerate(values)) | dict(zip(forms, results, strict=True))).values())

    def _for(self, form: Form) -> ImageTransform:
        """Return the transform for a column of this form. A mask's classes are not interpolated."""
        if self.moves_pixels and form.role in ANNOTATIONS:
            return self.for_mask(getattr(self, "fill", (0,))[0]) or self
        return self

    def restored(self, view: View, result: Column) -> Column:
        """Put a result's axes in the layout that the next step expects.

        Args:
            view: The view that showed the input with its channels last.
            result: What this transform made of the view's images.
        """
        return result if self.gives else view.restored(result)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        if len(values) == 1:
            return [self.column(draws, values[0])]
        return self.together(draws, values, [self] * len(values))

    def together(
        self, draws: Draws, values: list[Column], steps: Sequence[ImageTransform]
    ) -> list[Column]:
        """Transform several columns with the same random draws.

        Args:
            draws: The source of each row's random numbers.
            values: The columns of images and masks.
            steps: The transform for each column: this one, or the result of ``for_mask``.
        """
        if self.random and self.moves_pixels:
            require_one_size(values)
        seed, pairs = draws.seed(), zip(steps, values, strict=True)
        return [step.column(Draws(draws.tags, seed), images) for step, images in pairs]

    def column(self, draws: Draws, images: Column) -> Column:
        """Transform one column of images.

        Args:
            draws: The source of each row's random numbers.
            images: The images, which may differ in size.
        """
        return super().apply(draws, [images])[0]

    def for_mask(self, fill: int) -> ImageTransform | None:
        """Return the transform that moves a mask as this one moves its image, or None if none.

        Args:
            fill: The class to give the pixels that come from outside the mask.
        """
        return self.but(fill=(fill,)) if self.moves_pixels else None

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        """Return where this transform takes the points of images, if it moves pixels.

        Args:
            draws: The same random numbers that move the images.
            sizes: The images' heights and widths, as an array (images, 2).

        Raises:
            TypeError: If it cannot say.
        """
        raise TypeError(f"{self.label} cannot move boxes, keypoints or outlines")

    def for_pillow(self) -> Self:
        """Return this transform as it acts after ``ToPIL``."""
        return self

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        in_python = "implementation" in saved  # which writes all its attributes, as they are
        ours = {cls.saved_names.get(key, key): value for key, value in saved.items()}
        if in_python:
            return {key: ours[key] for key in ours.keys() & declared.parameters(cls).keys()}
        for key in ours.keys() & {"interpolation", "resample"}:
            if isinstance(ours[key], int):
                ours[key] = _SAVED_INTER[dialect][ours[key]]
        return ours


class BlockTransform(ImageTransform, abstract=True):
    """A transform written for one array of images. The frames of a clip share their row's draws."""

    def preload(self) -> None:
        opencv()

    @abstractmethod
    def images(self, draws: Draws, images: np.ndarray) -> Column:
        """Transform images of one size.

        Args:
            draws: The source of each image's random numbers.
            images: A contiguous array (images, height, width, channels), which may be changed if it
                is writable.
        """

    def uniform(self, draws: Draws, *values: Column) -> Column:
        array = np.ascontiguousarray(columns.materialize(values[0]))
        shape = array.shape[1:]
        if len(shape) < 2:
            raise not_an_image(shape)
        if not array.size:
            raise ValueError(f"an image of shape {shape} has no pixels")
        images = array[..., None] if len(shape) == 2 else array.reshape(-1, *shape[-3:])
        if len(shape) == 3:
            return self.images(draws, images)
        frames = len(images) // len(array)
        result = self.images(draws.take(np.arange(len(array)).repeat(frames)), images)
        if isinstance(result, np.ndarray):
            flat = len(shape) == 2 and result.shape[3] == 1
            return result.reshape(len(array), *shape[:-3], *result.shape[1 : 3 if flat else 4])
        rows = columns.rows(result)
        if len(shape) == 2:
            return [row[..., 0] for row in rows]
        clips = [np.stack(rows[first : first + frames]) for first in range(0, len(rows), frames)]
        return [clip.reshape(*shape[:-3], *clip.shape[1:]) for clip in clips]
