"""Wide&Deep's input: batches of 39 ids, 39 values and a label, from any of three formats."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mploader import checks
from mploader.pipeline.dataset import Dataset
from mploader.sources.files import PathLike, folder
from mploader.sources.records.clicks import FIELDS, CriteoDataset, DataType, Parts

__all__ = ["DataType", "H5Dataset", "create_dataset"]


def create_dataset(
    data_dir: PathLike,
    train_mode: bool = True,
    epochs: int = 1,
    batch_size: int = 1000,
    data_type: DataType = DataType.TFRECORD,
    line_per_sample: int = 1000,
    rank_size: int | None = None,
    rank_id: int | None = None,
) -> Dataset:
    """Batches of int32 ids, float32 values and float32 labels, shuffled if ``train_mode``.

    One loop over the result is ``epochs`` epochs. Each TFRecord or MindRecord record packs
    ``line_per_sample`` rows, and a last, short batch is dropped. H5 parts hold plain rows, and give
    every one. With ``rank_size`` and ``rank_id``, every rank takes the same number of steps.
    """
    epochs = checks.integer("epochs", epochs, 1)
    kind = int(DataType(data_type))
    dataset = CriteoDataset(
        data_dir, train_mode, batch_size, kind, line_per_sample, rank_size, rank_id
    )
    return dataset if epochs == 1 else dataset.repeat(epochs)


class H5Dataset:
    """The H5 parts in ``data_path``, which have ``data_size`` rows in all."""

    input_length = FIELDS

    def __init__(self, data_path: PathLike, train_mode: bool = True) -> None:
        self._parts = Parts(folder("data_path", data_path), checks.flag("train_mode", train_mode))
        self._made: dict[tuple[int, bool, bool], Dataset] = {}
        self.data_size = len(self._parts)

    def batch_generator(
        self, batch_size: int = 1000, random_sample: bool = False, shuffle_block: bool = False
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """One epoch of ``(ids, weights, labels)``. Each call has a new order.

        ``random_sample`` shuffles the rows inside each part, and ``shuffle_block`` the parts.
        """
        rows = checks.flag("random_sample", random_sample)
        options = batch_size, rows, checks.flag("shuffle_block", shuffle_block)
        if options not in self._made:
            self._made[options] = self._parts.batches(*options)
        return (tuple(batch) for batch in self._made[options])
