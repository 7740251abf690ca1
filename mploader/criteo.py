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
    """Return Criteo's batches of int32 ids, float32 values and float32 labels.

    A row has 39 ids, 39 values and one label. From TFRecord and MindRecord files, a last, short
    batch is dropped. H5 parts hold plain rows, and give every one.

    Args:
        data_dir: The folder of the files, which are named as ``DataType`` says.
        train_mode: True reads the training files and shuffles them. False reads the test files in
            order.
        epochs: One loop over the result is this many epochs.
        batch_size: The rows in a batch. Except for H5, it is a multiple of ``line_per_sample``.
        data_type: The format of the files: a ``DataType``, or its name.
        line_per_sample: The rows that each TFRecord or MindRecord record packs.
        rank_size: The number of ranks that divide the rows. Each takes the same number of steps.
        rank_id: This rank's number, from 0. Give it with ``rank_size``.

    Raises:
        FileNotFoundError: If the folder has no such files.

    Example:
        >>> ids, values = np.ones((4, 39), np.int32), np.ones((4, 39), np.float32)
        >>> rows = {"feat_ids": ids, "feat_vals": values, "label": values[:, :1]}
        >>> paths = ml.NumpySlicesDataset(rows).save("train.tfrecord")
        >>> train = ml.criteo.create_dataset(".", batch_size=2, line_per_sample=1)
        >>> len(train), train.output_shapes()
        (2, [[2, 39], [2, 39], [2, 1]])
    """
    epochs = checks.integer("epochs", epochs, 1)
    kind = int(DataType(data_type))
    dataset = CriteoDataset(
        data_dir, train_mode, batch_size, kind, line_per_sample, rank_size, rank_id
    )
    return dataset if epochs == 1 else dataset.repeat(epochs)


class H5Dataset:
    """Criteo's H5 parts, as a generator of batches for each epoch.

    Args:
        data_path: The folder of ``train_input_part_N.h5``, with 39 ids and 39 values in each row,
            and ``train_output_part_N.h5``, with the labels. Each holds one pandas frame.
        train_mode: False reads the files that are named with ``test`` instead.

    Attributes:
        data_size: The rows in all the parts.
        input_length: The ids in a row, which is 39.

    Raises:
        FileNotFoundError: If the folder has no such files.

    Example:
        >>> import h5py
        >>> for kind, width in [("input", 78), ("output", 1)]:
        ...     with h5py.File(f"train_{kind}_part_0.h5", "w") as file:
        ...         frame = file.create_group("frame")  # as DataFrame.to_hdf lays it out
        ...         frame.attrs.update(pandas_type="frame", nblocks=1)
        ...         frame["axis0"] = frame["block0_items"] = np.arange(width)
        ...         frame["axis1"], frame["block0_values"] = np.arange(3), np.ones((3, width))
        ...         frame["block0_values"].attrs["transposed"] = 1
        >>> parts = ml.criteo.H5Dataset(".")
        >>> parts.data_size, [ids.shape for ids, weights, labels in parts.batch_generator(2)]
        (3, [(2, 39), (1, 39)])
    """

    input_length = FIELDS

    def __init__(self, data_path: PathLike, train_mode: bool = True) -> None:
        self._parts = Parts(folder("data_path", data_path), checks.flag("train_mode", train_mode))
        self._made: dict[tuple[int, bool, bool], Dataset] = {}
        self.data_size = len(self._parts)

    def batch_generator(
        self, batch_size: int = 1000, random_sample: bool = False, shuffle_block: bool = False
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Return one epoch of ``(ids, weights, labels)``. Each call shuffles anew, if asked to.

        Args:
            batch_size: The rows in a batch. The last may have fewer.
            random_sample: Whether the rows inside each part are shuffled.
            shuffle_block: Whether the order of the parts is shuffled.
        """
        rows = checks.flag("random_sample", random_sample)
        options = batch_size, rows, checks.flag("shuffle_block", shuffle_block)
        if options not in self._made:
            self._made[options] = self._parts.batches(*options)
        return (tuple(batch) for batch in self._made[options])


def __dir__() -> list[str]:
    return __all__
