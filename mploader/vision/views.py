"""Several augmentations of one image, as self-supervised training needs."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.imaging.regions import Regions
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform
from mploader.transforms.combinators import Compose, Operation, in_turn
from mploader.transforms.forms import Form, Forms
from mploader.vision.decoding import PillowImages


class Views(Transform):
    """Gives a column for each of several augmentations of an image, which is decoded only once.

    Each view has random draws of its own, even if the same transforms are listed twice, and none
    sees what another does to the image. Put ``Decode`` before it, and name the results in ``map``.

    Args:
        views: For each result, a transform or function, or a list of them to run in turn.

    Raises:
        ValueError: If a view gives several columns.

    Example:
        >>> large, small = vision.RandomResizedCrop(16), [vision.RandomResizedCrop(8)]
        >>> views = vision.Views([large] * 2 + [small])(np.zeros((30, 40, 3), np.uint8))
        >>> [view.shape for view in views]
        [(16, 16, 3), (16, 16, 3), (8, 8, 3)]
    """

    outputs = None

    def __init__(self, views: Sequence[Operation | Sequence[Operation]]) -> None:
        if not isinstance(views, list | tuple) or not views:
            raise TypeError(f"views must be a list with an entry for each, not {views!r:.100}")
        self.transforms: list[Transform] = [
            Compose(view if isinstance(view, list | tuple) else [view]) for view in views
        ]
        for view in self.transforms:
            if (count := view.columns_after(1)) not in (None, 1):
                raise ValueError(f"each view must give one column, but {view!r} gives {count}")
        self.random = any(view.random for view in self.transforms)
        self.runs_user_code = any(view.runs_user_code for view in self.transforms)
        self._form = Form()

    def columns_after(self, count: int | None) -> int:
        super().columns_after(count)
        return len(self.transforms)

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        twin, each = copy.copy(self), [in_turn([view], forms) for view in self.transforms]
        twin.transforms, twin._form = [view for (view,), _ in each], forms[0]
        return twin, tuple(after[0] for _, after in each)

    def parts(self) -> Iterator[Transform]:
        yield self
        for view in self.transforms:
            yield from view.parts()

    def column_of(self, value: object) -> Column:
        return self.transforms[0].column_of(value)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        (given,) = values
        images = columns.readable(given)
        # Nothing writes to the sources of regions, so the views can share them without a copy.
        is_plain = self._form.is_plain_image or isinstance(given, Regions)
        shared = Regions.of(images) if is_plain else None
        results: list[Column] = []
        for number, view in enumerate(self.transforms):
            own = shared or columns.copy_of(images)
            own = PillowImages(own) if isinstance(given, PillowImages) else own
            results += view.run(draws.branch(number), [own])
        return results
