"""Images of noise, for trying a model without data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns.columns import Column
from mploader.pipeline.source import SourceDataset
from mploader.plan.source import Reader
from mploader.samplers import Sampler
from mploader.sources.python.synthetic import RandomSource
from mploader.sources.schema import Field


class _FakeImages(RandomSource):
    def __init__(self, shape: tuple[int, ...], classes: int, length: int, seed: int) -> None:
        fields = Field("image", np.dtype(np.uint8), shape), Field("label", np.dtype(np.uint32), ())
        super().__init__(fields, length, seed)
        self.classes = classes

    def open(self) -> Reader:
        read_noise = super().open()

        def read(rows: np.ndarray) -> dict[str, Column]:
            noise: Any = read_noise(rows)
            return noise | {"label": noise["label"] % np.uint32(self.classes)}

        return read


class FakeImageDataset(SourceDataset):
    """Images of noise, with the columns ``image`` (uint8) and ``label`` (uint32).

    Args:
        num_images: The number of rows.
        image_size: The shape of each image: height, width and channels.
        num_classes: Labels are drawn from 0 to one less than this.
        base_seed: The pixels and the labels follow this seed alone.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.

    Example:
        >>> ml.FakeImageDataset(8, (16, 16, 3)).batch(4).output_shapes()
        [[4, 16, 16, 3], [4]]
    """

    def __init__(
        self,
        num_images: int = 1000,
        image_size: Sequence[int] = (224, 224, 3),
        num_classes: int = 10,
        base_seed: int = 0,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        if not isinstance(image_size, list | tuple) or len(image_size) != 3:
            raise TypeError(f"image_size must be (height, width, channels), not {image_size!r}")
        shape = tuple(checks.integer("each of image_size", size, 1) for size in image_size)
        self._classes = checks.integer("num_classes", num_classes, 1, 2**32 - 1)
        length = checks.integer("num_images", num_images, 1)
        source = _FakeImages(shape, self._classes, length, checks.integer("base_seed", base_seed))
        order = shuffle, sampler, num_shards, shard_id
        super().__init__(source, None, num_samples, num_parallel_workers, *order)

    def num_classes(self) -> int:
        return self._classes
