"""What is known of a column from the steps that made it, without a look at its rows."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace


class Layout(enum.Enum):
    """Where an image has its channels."""

    UNKNOWN = enum.auto()  # last, unless its shape rules that out
    LAST = enum.auto()
    FIRST = enum.auto()
    EITHER = enum.auto()  # first for some rows, or until a function had them


class Role(enum.Enum):
    """What a column is to the image in its row. Errors use the values as its name."""

    NONE = "values"
    IMAGE = "image"  # that other columns annotate
    MASK = "masks"
    BOXES = "boxes"
    POINTS = "points"  # keypoints and outlines
    ENTRIES = "entries"  # one for each box
    # These stand alone. They tell ``mploader inspect`` how to draw a column.
    SOUND = "samples"
    SPECTROGRAM = "spectrogram"


COORDINATES = Role.BOXES, Role.POINTS
ANNOTATIONS = *COORDINATES, Role.MASK, Role.ENTRIES


@dataclass(frozen=True)
class Form:
    """What is known of one column: its layout, its role, and the geometry applied to it.

    An image and its annotations line up if their ``moves`` are equal. Boxes and their entries
    line up if their ``drops`` are equal.
    """

    layout: Layout = Layout.UNKNOWN
    role: Role = Role.NONE
    batch_axes: int = 0
    reshaped: bool = False  # a function has had the batches, so their axes may be others
    moves: tuple[Hashable, ...] = ()  # the geometry that it has been through
    drops: tuple[Hashable, ...] = ()  # the crops that have dropped some of its boxes
    box_format: str | None = None  # as ``vision.Joint`` names them
    outlined: bool = False  # it holds polygons and run lengths

    @property
    def is_plain_image(self) -> bool:
        """Whether each row is known to be one image or clip with its channels last."""
        return self.layout is Layout.LAST and not self.batch_axes and self.role not in ANNOTATIONS

    def moved(self, move: Hashable) -> Form:
        return replace(self, moves=(*self.moves, move))


# The forms of a step's columns. A function may give any number, so the last stands for the rest.
Forms = tuple[Form, ...]


def form_at(forms: Forms, number: int) -> Form:
    return forms[min(number, len(forms) - 1)]


def after_function(forms: Forms) -> Forms:
    """Return the forms after a user's function, of whose results little is known.

    Annotations that the function was given lose their role: keeping them in line is then up to it.
    """
    planar = any(form.layout in (Layout.FIRST, Layout.EITHER) for form in forms)
    axes, first = max(form.batch_axes for form in forms), forms[0]
    plain = Form(Layout.EITHER if planar else Layout.UNKNOWN, Role.NONE, axes, axes > 0)
    if first.role is Role.IMAGE and not any(form.role in ANNOTATIONS for form in forms):
        return replace(plain, role=Role.IMAGE, moves=first.moves), plain
    return (plain,)


def one_of(choices: Sequence[Forms], chooser: Hashable) -> Forms:
    """Return the forms of columns whose rows each take one of several branches.

    ``chooser`` identifies the random draw that picks the branch.
    """
    count = max(map(len, choices))
    return tuple(_one_of([form_at(c, n) for c in choices], chooser) for n in range(count))


def _one_of(forms: Sequence[Form], chooser: Hashable) -> Form:
    def history(each: list[tuple[Hashable, ...]]) -> tuple[Hashable, ...]:
        return each[0] if each.count(each[0]) == len(each) else ((chooser, *each),)

    layouts, axes = {form.layout for form in forms}, {form.batch_axes for form in forms}
    if len(layouts) > 1:
        layouts = {Layout.EITHER if layouts & {Layout.FIRST, Layout.EITHER} else Layout.UNKNOWN}
    formats = sorted({form.box_format for form in forms if form.box_format})
    if len(formats) > 1:
        raise ValueError(f"a column would mix boxes of the formats {formats}. Give them one.")
    return Form(
        layouts.pop(),
        next((form.role for form in forms if form.role is not Role.NONE), Role.NONE),
        max(axes),
        len(axes) > 1 or any(form.reshaped for form in forms),
        history([form.moves for form in forms]),
        history([form.drops for form in forms]),
        formats[0] if formats else None,
        any(form.outlined for form in forms),
    )
