"""MindSpore's way of feeding a network: a fixed number of steps at a time, from a device queue."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mploader import checks, extras, ranks
from mploader.device import map_tensors
from mploader.pipeline.dataset import Dataset
from mploader.pipeline.iterators import tensor_maker
from mploader.pipeline.on_device import DeviceDataset

if TYPE_CHECKING:
    import torch

_ROLES_WITHOUT_DATA = ("MS_PSERVER", "MS_SCHED")


class DatasetHelper:
    """MindSpore's way of feeding a network: a fixed number of steps at a time, from a queue.

    Each loop over it carries on where the last stopped, also from one epoch into the next.

    Args:
        dataset: The pipeline to read.
        dataset_sink_mode: With True, a step is a tuple of tensors on ``device``. With False it is a
            tuple of NumPy arrays, and a loop is one epoch.
        sink_size: The steps in a loop, or -1 for the dataset's length.
        epoch_num: The loops that it allows, or -1 for any number.
        device: Where the tensors go. By default that is the GPU, if there is one.
        full_batch_shapes: Whether ``types_shapes`` reports the batch of all ranks together.

    Raises:
        ValueError: If ``sink_size`` or ``device`` is given with ``dataset_sink_mode=False``.

    Example:
        >>> rows = ml.NumpySlicesDataset({"n": range(3)}, shuffle=False)
        >>> helper = ml.DatasetHelper(rows, sink_size=2, epoch_num=2, device="cpu")
        >>> [[int(n) for (n,) in helper] for loop in range(2)]
        [[0, 1], [2, 0]]
    """

    def __init__(
        self,
        dataset: Dataset,
        dataset_sink_mode: bool = True,
        sink_size: int = -1,
        epoch_num: int = 1,
        *,
        device: torch.device | str | int | None = None,
        full_batch_shapes: bool = False,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"dataset must be a Dataset, but it is {dataset!r:.100}")
        self.dataset, self.sink_mode = dataset, checks.flag("dataset_sink_mode", dataset_sink_mode)
        for name, count in (("sink_size", sink_size), ("epoch_num", epoch_num)):
            if checks.integer(name, count, None) == 0 or count < -1:
                raise ValueError(f"{name} must be -1 or at least 1, but it is {count}")
        if not self.sink_mode and (sink_size != -1 or device is not None):
            raise ValueError("sink_size and device are for dataset_sink_mode=True")
        self._sink_size, self._epoch_num, self._loops = sink_size, epoch_num, 0
        self._full_batch = checks.flag("full_batch_shapes", full_batch_shapes)
        self._has_data = os.environ.get("MS_ROLE") not in _ROLES_WITHOUT_DATA
        self._network: object = None
        self._sending = True
        self._last: tuple[Any, ...] | None = None
        self._device: DeviceDataset | None = None
        if self.sink_mode:
            cuda = extras.require("torch", "torch").cuda.is_available()
            self._device = dataset.to_device(device or ("cuda" if cuda else "cpu"))
        source = dataset if self._device is None else self._device
        if self._has_data:
            self._rows = source.create_tuple_iterator()
            self._start = self._rows.state_dict()

    def sink_size(self) -> int:
        """Return the number of steps in a loop."""
        return self._sink_size if self._sink_size > 0 else self._dataset_size()

    def _dataset_size(self) -> int:
        with self.dataset._inline(not self._has_data):
            return self.dataset.get_dataset_size()

    def _first_row(self) -> Sequence[np.ndarray]:
        with self.dataset._inline(not self._has_data):
            return self.dataset._first_rows(1)[0]

    def types_shapes(self) -> tuple[list[np.dtype], list[list[int | None]]]:
        """Return the columns' dtypes and shapes, with None where ``set_dynamic_columns`` has it."""
        row, declared = self._first_row(), self.dataset._dynamic_columns
        names, world = self.dataset.get_col_names(), ranks.place().world
        world = max([place.world for place in self.dataset._places()], default=world)
        shapes = [list(declared.get(name, np.shape(v))) for name, v in zip(names, row, strict=True)]
        for shape in shapes:
            if self._full_batch and shape and shape[0] is not None:
                shape[0] *= world
        return [np.asarray(value).dtype for value in row], shapes

    def get_data_info(self) -> tuple[list[Any], list[list[int]]]:
        """Return the dtypes and shapes of the last step given, or before any, of the first."""
        row = self._last or self._first_row()
        return [value.dtype for value in row], [list(value.shape) for value in row]

    def dynamic_min_max_shapes(self) -> tuple[list[list[int]], list[list[int]]]:
        """Return each column's smallest shape and its largest, found by reading one epoch.

        Raises:
            RuntimeError: If the dataset's ``set_dynamic_columns`` has not been called.
        """
        return self.dataset.dynamic_min_max_shapes()

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        if self._loops == self._epoch_num:
            raise RuntimeError(f"this helper has given its epoch_num={self._epoch_num} loop(s)")
        self._loops += 1
        if self._has_data and not self.sink_mode:
            return map(self._noted, self._rows)
        steps = range(self.sink_size() if self._has_data else 1)
        return (() if self._network is not None else self.next_batch() for _ in steps)

    def next_batch(self) -> tuple[Any, ...]:
        """Return the next step of the queue, which runs on from one epoch into the next.

        Raises:
            RuntimeError: If the queue is stopped or released, or the dataset is empty.
        """
        if not self._has_data:
            zeros = [np.zeros_like(value) for value in self._first_row()]
            if (sink := self._device) is not None:
                zeros = map_tensors(lambda t: t.to(sink.device), [*map(tensor_maker(), zeros)])
            return self._noted(zeros)
        if not self._sending:
            raise RuntimeError("the queue is stopped: call continue_send() first")
        row = next(self._rows, None) or next(self._rows, None)
        if row is None:
            raise RuntimeError("the dataset is empty, or this helper was released")
        return self._noted(row)

    def _noted(self, row: Sequence[object]) -> tuple[Any, ...]:
        self._last = tuple(row)
        return self._last

    def stop_send(self) -> None:
        """Send no more batches to the device until ``continue_send``. None is lost."""
        self._sending = False

    def continue_send(self) -> None:
        """Send batches to the device again, after ``stop_send``."""
        self._sending = True

    def reset(self, step: int) -> None:
        """Move the queue to a step, as when training resumes.

        Args:
            step: The next batch is the one that came, or would come, after this many others.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(5)}, shuffle=False)
            >>> helper = ml.DatasetHelper(rows, device="cpu")
            >>> helper.reset(3)
            >>> helper.next_batch()
            (tensor(3),)
        """
        epochs, delivered = divmod(checks.integer("step", step), max(self._dataset_size(), 1))
        self._loops = step // self.sink_size()
        if self._has_data:
            at = {"epoch": self._start["epoch"] + epochs, "delivered": delivered}
            self._rows.load_state_dict(self._start | at)

    def release(self) -> None:
        """Stop the workers and free the queue."""
        self._last = None
        if self._has_data:
            self._rows.stop()


def connect_network_with_dataset(network: Any, dataset_helper: DatasetHelper) -> Any:
    """Return a module that takes no arguments, and calls a network on a helper's next batch.

    The helper then yields an empty tuple for each step.

    Args:
        network: A torch module that takes a tensor for each column. If it has ``input_shapes``, a
            shape for each column with None for any size, the dataset must agree with it.
        dataset_helper: A ``DatasetHelper`` in sink mode.

    Raises:
        RuntimeError: If the helper is not in sink mode.
        ValueError: If the helper feeds another network, or the shapes disagree.

    Example:
        >>> batches = ml.NumpySlicesDataset({"x": [-1.0, 2.0, 3.0, -4.0]}, shuffle=False).batch(2)
        >>> helper = ml.DatasetHelper(batches, device="cpu")
        >>> network = ml.connect_network_with_dataset(torch.nn.ReLU(), helper)
        >>> [network().tolist() for _ in helper]
        [[0.0, 2.0], [3.0, 0.0]]
    """
    torch = extras.require("torch", "torch")
    if not dataset_helper.sink_mode:
        raise RuntimeError("only a helper with dataset_sink_mode=True can be connected")
    if dataset_helper._network not in (None, network):
        raise ValueError("this helper feeds another network already. Make a helper for each.")
    if (wanted := getattr(network, "input_shapes", None)) is not None:
        shapes = dataset_helper.types_shapes()[1]
        if len(wanted) != len(shapes) or not all(map(_fits, wanted, shapes)):
            raise ValueError(
                f"the network's input_shapes are {wanted}, but the dataset's are {shapes}"
            )

    class Fed(torch.nn.Module):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self) -> object:
            return self.network(*dataset_helper.next_batch())

    dataset_helper._network = network
    return Fed()


def _fits(wanted: Sequence[int | None], shape: Sequence[int | None]) -> bool:
    sizes = zip(wanted, shape, strict=False)
    return len(wanted) == len(shape) and all(want in (None, -1, size) for want, size in sizes)
