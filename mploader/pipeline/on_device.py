"""A pipeline whose batches arrive on a torch device."""

from __future__ import annotations

from typing import Any, Self

from mploader.device import DeviceIterator, Uploader
from mploader.pipeline import offload
from mploader.pipeline.base import Pipeline


class DeviceTransfer(Pipeline):
    def to_device(self, device: Any = "cuda") -> DeviceDataset:
        """Return this pipeline as torch tensors on a device, with each batch copied a step ahead.

        It is the last step of a pipeline. ``device_que`` is another name for it.

        Args:
            device: A ``torch.device``, or its name.

        Example:
            >>> batches = ml.NumpySlicesDataset({"n": range(4)}, shuffle=False).batch(2)
            >>> [n for (n,) in batches.to_device("cpu")]  # or "cuda"
            [tensor([0, 1]), tensor([2, 3])]
        """
        return DeviceDataset(self, device)

    device_que = to_device


class DeviceDataset:
    """A pipeline that gives torch tensors on a device. ``Dataset.to_device`` returns it.

    It is looped over like the dataset, whose epochs it shares.

    Args:
        dataset: The pipeline.
        device: A ``torch.device``, or its name.

    Example:
        >>> batches = ml.NumpySlicesDataset({"n": range(4)}).batch(2).to_device("cpu")
        >>> len(batches), [n.device.type for (n,) in batches]
        (2, ['cpu', 'cpu'])
    """

    def __init__(self, dataset: Pipeline, device: Any) -> None:
        self.dataset = dataset
        self._host, self._steps = offload.taken_out(dataset, ())
        if self._host is not dataset:  # one count of epochs, and states that either can load
            self._host._epochs = dataset._epochs
            self._host._identity = dataset._identity  # type: ignore[method-assign]
        self._batch_axes = sum(bool(step._batch_size) for step in dataset._first_branch())
        self.device = Uploader(device).device

    def __len__(self) -> int:
        return self.dataset.get_dataset_size()

    def __iter__(self) -> DeviceRows:
        return self._iterator(self._host._iterator_for_one_loop(output_numpy=False))

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop the epoch of this number. Epochs advance without this call.

        Args:
            epoch: The number, from 0.
        """
        self.dataset.set_epoch(epoch)

    def create_tuple_iterator(self, columns: Any = None, num_epochs: int = -1) -> DeviceRows:
        """Return an iterator that gives each batch as a list of tensors on the device.

        Args:
            columns: The columns to give, in this order. By default all are given.
            num_epochs: The number of loops that it allows, or -1 for any number.
        """
        return self._iterator(self._host.create_tuple_iterator(columns, num_epochs, False))

    def create_dict_iterator(self, num_epochs: int = -1) -> DeviceRows:
        """Return an iterator that gives each batch as a dict of tensors on the device.

        Args:
            num_epochs: The number of loops that it allows, or -1 for any number.
        """
        return self._iterator(self._host.create_dict_iterator(num_epochs, False))

    def _iterator(self, rows: Any) -> DeviceRows:
        rows._loops.device_token = self.dataset._token, self.device
        finish = offload.on_device(self._steps, tuple(rows.get_col_names()), self._batch_axes)
        return DeviceRows(rows, Uploader(self.device, finish))


class DeviceRows(DeviceIterator):
    """The iterator of ``Dataset.to_device``, which copies each batch a step ahead.

    Its state leaves out the batch that is on its way.

    Args:
        rows: The pipeline's own iterator, of tensors in host memory.
        uploader: What copies a batch to the device.

    Example:
        >>> batches = ml.NumpySlicesDataset({"n": range(4)}, shuffle=False).batch(2)
        >>> with batches.to_device("cpu").create_dict_iterator() as iterator:
        ...     next(iterator), iterator.state_dict()["delivered"]
        ({'n': tensor([0, 1])}, 1)
    """

    def __init__(self, rows: Any, uploader: Uploader) -> None:
        super().__init__(rows, uploader, rows.bookmark)

    def __iter__(self) -> Self:
        if self._interruption:
            self.load_state_dict(self.state_dict())
        elif self.marked is None:
            iter(self._batches)
        return self

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next batch belongs to."""
        return int(self.state_dict()["epoch"])

    def state_dict(self) -> dict[str, Any]:
        """Return the place that your next batch comes from, as a small JSON-ready dict."""
        return self._batches.state_dict(self.marked)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved place. The batch that is on its way is dropped.

        Args:
            state: What ``state_dict`` returned for a pipeline that was built alike.

        Raises:
            ValueError: If an operator, an option, a sampler or the number of rows differs.
        """
        self._batches.load_state_dict(state)
        self._drop()

    def stop(self) -> None:
        """Stop the workers. Batches already given stay valid."""
        self._drop()
        self._batches.stop()

    release = stop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
