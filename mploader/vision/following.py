"""Runs a list of transforms on an image, and has other columns follow its geometry."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from mploader import checks
from mploader.columns import columns, padding
from mploader.columns.columns import Column
from mploader.imaging.motions import Track
from mploader.imaging.outlines import Outlines
from mploader.imaging.regions import Regions
from mploader.randomness.draws import Draws
from mploader.transforms.arrays import TypeCast
from mploader.transforms.base import Transform
from mploader.transforms.combinators import (
    Compose,
    Operation,
    RandomApply,
    RandomChoice,
    RandomOrder,
    as_steps,
    in_turn,
)
from mploader.transforms.forms import Form, Forms, Layout
from mploader.transforms.reading import ReadFile
from mploader.vision.axes import View
from mploader.vision.base import ImageTransform, require_one_size, sizes_of
from mploader.vision.detection import RandomIoUCrop
from mploader.vision.stacks import Stacks

_PLAIN = (Form(Layout.LAST),)


def _holds_files(column: Column) -> bool:
    if isinstance(column, Outlines | Regions):
        return False
    (first,) = columns.rows(columns.take(column, slice(0, 1)))
    return np.ndim(first) < 2 and np.size(first) > 0


def _mask_step(step: Transform, fill: int) -> Transform | None:
    """What is done to a mask in place of ``step``, if anything."""
    if isinstance(step, ImageTransform):
        twin = step.for_mask(fill)
        return twin and twin.given(_PLAIN)[0]
    return step if isinstance(step, ReadFile) else None


class _Step(Transform):
    """One transform of an image. It takes the image, then any masks, and last a ``Track``, if any.

    It is fitted to the image's form alone.
    """

    inputs = outputs = None

    def __init__(self, step: Transform, fill: int) -> None:
        self.step, self.random = step, step.random
        self.on_classes, self.on_objects = _mask_step(step, fill), _mask_step(step, 0)

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        twin = copy.copy(self)
        (twin.step,), after = in_turn([self.step], forms)
        return twin, after

    def parts(self) -> Iterator[Transform]:
        return self.step.parts()

    def column_of(self, value: object) -> Column:
        return self.step.column_of(value)

    def run(self, draws: Draws, values: list[Column]) -> list[Column]:
        return self.apply(draws, values)  # errors and profiles name the step inside

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        step, (images, *others), everyone = self.step, values, slice(None)
        track = values[-1] if isinstance(values[-1], Track) else None
        windows = None
        if isinstance(step, RandomIoUCrop) and track is not None:
            windows = step.choose(draws.take(everyone), track)

        def fixed(transform: Transform, rows: np.ndarray | slice) -> Transform:
            if windows is not None and isinstance(transform, RandomIoUCrop):
                return transform.but(windows=windows[rows])
            return transform

        def move(transform: Transform, rows: np.ndarray | slice, column: Column) -> Column:
            return fixed(transform, rows).run(draws.take(rows), [column])[0]

        def follow(column: Column) -> Column:
            if self.on_classes is None or self.on_objects is None or isinstance(column, Outlines):
                return column
            if isinstance(column, Track):
                mover = fixed(step, everyone)
                assert isinstance(mover, ImageTransform)  # files are read before there is a track
                motions = mover.motions(draws.take(everyone), column.sizes)
                return functools.reduce(Track.then, motions, column)
            if isinstance(column, Stacks):
                return column.moved(functools.partial(move, self.on_objects))
            acts = _moves_pixels(step) or _holds_files(column)
            return move(self.on_classes, everyone, column) if acts else column

        if track is None and step.random and isinstance(step, ImageTransform) and step.moves_pixels:
            require_one_size([View(images, step.forms[0]).images, *others])
        return [move(step, everyone, images), *map(follow, others)]


def _moves_pixels(step: Transform) -> bool:
    return any(getattr(part, "moves_pixels", False) for part in step.parts())


class Following(Transform, abstract=True):
    """The base of ``Joint`` and ``WithMask``.

    The steps before the first that moves pixels are ``opening``, and may decode the masks. The
    rest are ``moving``.
    """

    inputs = outputs = None

    def __init__(self, transforms: Sequence[Operation], fill_value: int) -> None:
        self.fill = checks.integer("fill_value", fill_value, 0, 255)
        self._set(as_steps("transforms", transforms))

    def _set(self, steps: Sequence[Transform]) -> Self:
        wrapped = list(map(self._wrapped, steps))
        self.opening = list(itertools.takewhile(lambda step: not _moves_pixels(step), wrapped))
        self.moving = wrapped[len(self.opening) :]
        self.random = any(step.random for step in steps)
        self._fit(Form())
        return self

    def _wrapped(self, step: Transform) -> Transform:
        if isinstance(step, ImageTransform | TypeCast | ReadFile):
            return _Step(step, self.fill)
        if not isinstance(step, Compose | RandomApply | RandomChoice | RandomOrder):
            raise TypeError(
                f"{self.label} cannot tell what {step.label} should do to masks and boxes. "
                "Give that step a map() of its own."
            )
        twin = copy.copy(step)
        twin.transforms = list(map(self._wrapped, step.transforms))
        return twin

    def _fit(self, image: Form) -> Form:
        """Fit the steps to an image of this form, and return the form of the result."""
        self.opening, (opened, *_) = in_turn(self.opening, (image,))
        self.moving, (image, *_) = in_turn(self.moving, (opened,))
        self._opened = Form(opened.layout, opened.role, opened.batch_axes, opened.reshaped)
        return image

    def parts(self) -> Iterator[Transform]:
        yield self
        for step in (*self.opening, *self.moving):
            yield from step.parts()

    def column_of(self, value: object) -> Column:
        return [*self.opening, *self.moving][0].column_of(value)

    def _through(self, steps: list[Transform], draws: Draws, values: list[Column]) -> list[Column]:
        for step in steps:
            values = step.run(Draws(draws.tags, draws.seed()), values)
        return values

    def _sizes(self, images: Column) -> np.ndarray:
        """The heights and widths of images that have been through the opening steps."""
        return sizes_of(View(images, self._opened).images)

    def _mask_view(self, masks: Column, form: Form, sizes: np.ndarray) -> View:
        if self.fill > 1:
            listed = masks if isinstance(masks, list) else [masks]
            for dtype in {getattr(each, "dtype", np.dtype(object)) for each in listed}:
                padding.filled((), dtype, self.fill)  # which raises if the mask cannot hold it
        return View(masks, form, sizes=lambda: sizes)
