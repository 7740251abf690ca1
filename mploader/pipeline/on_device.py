"""A pipeline whose batches arrive on a torch device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from mploader import checks
from mploader.device import DeviceIterator, Uploader
from mploader.engine.checkpoint import State
from mploader.pipeline.base import Pipeline
from mploader.pipeline.device_steps import DeviceSteps, FinishingUploader
from mploader.pipeline.iterators import DictIterator, TupleIterator
from mploader.pipeline.offload import closing_steps

if TYPE_CHECKING:
    import torch


class DeviceTransfer(Pipeline):
    """The ``to_device`` method."""

    def to_device(
        self,
        device: torch.device | str | int = "cuda",
        *,
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
        offload: bool | None = None,
    ) -> DeviceDataset:
        """Return this pipeline as torch tensors on a device, with each batch copied a step ahead.

        It is the last step of a pipeline. ``device_que`` is another name for it.

        Args:
            device: A ``torch.device``, or its name.
            dtype: The dtype for batches of floating images, which are the tensors with four axes.
            channels_last: Whether tensors with four axes are in ``torch.channels_last``.
            offload: Whether images cross as bytes, and the closing casts, scaling, layout,
                erasing and mixing run on the device. By default they do, unless it is the CPU.

        Example:
            >>> batches = ml.NumpySlicesDataset({"n": range(4)}, shuffle=False).batch(2)
            >>> [n for (n,) in batches.to_device("cpu")]  # or "cuda"
            [tensor([0, 1]), tensor([2, 3])]
        """
        return DeviceDataset(self, device, dtype, channels_last, offload)

    device_que = to_device


class DeviceDataset:
    """A pipeline that gives torch tensors on a device. ``Dataset.to_device`` returns it.

    It is looped over like the dataset, whose epochs it shares.

    Args:
        dataset: The pipeline.
        device: A ``torch.device``, or its name.
        dtype: The dtype for batches of floating images, which are the tensors with four axes.
        channels_last: Whether tensors with four axes are in ``torch.channels_last``.
        offload: Whether images cross as bytes, and the closing casts, scaling, layout,
            erasing and mixing run on the device. By default they do, unless it is the CPU.

    Example:
        >>> batches = ml.NumpySlicesDataset({"n": range(4)}).batch(2).to_device("cpu")
        >>> len(batches), [n.device.type for (n,) in batches]
        (2, ['cpu', 'cpu'])
    """

    def __init__(
        self,
        dataset: Pipeline,
        device: torch.device | str | int,
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
        offload: bool | None = None,
    ) -> None:
        self.dataset, self.device = dataset, Uploader(device).device
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise TypeError(f"dtype must be a floating dtype of torch's, but it is {dtype!r}")
        offloads = self.device.type != "cpu" if offload is None else checks.flag("offload", offload)
        self._options = offloads, dtype, checks.flag("channels_last", channels_last)
        closing_steps(dataset, dataset._columns)  # to refuse now, and not in the loop

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> DeviceRows:
        return self._iterator(self.dataset._iterator_for_one_loop(output_numpy=False))

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop the epoch of this number. Epochs advance without this call.

        Args:
            epoch: The number, from 0.
        """
        self.dataset.set_epoch(epoch)

    def create_tuple_iterator(
        self, columns: checks.Names | None = None, num_epochs: int = -1
    ) -> DeviceRows:
        """Return an iterator that gives each batch as a list of tensors on the device.

        Args:
            columns: The columns to give, in this order. By default all are given.
            num_epochs: The number of loops that it allows, or -1 for any number.
        """
        return self._iterator(self.dataset.create_tuple_iterator(columns, num_epochs, False))

    def create_dict_iterator(self, num_epochs: int = -1) -> DeviceRows:
        """Return an iterator that gives each batch as a dict of tensors on the device.

        Args:
            num_epochs: The number of loops that it allows, or -1 for any number.
        """
        return self._iterator(self.dataset.create_dict_iterator(num_epochs, False))

    def _iterator(self, rows: TupleIterator | DictIterator) -> DeviceRows:
        rows._loops.device_token = self.dataset._token, self.device
        steps = DeviceSteps(self.dataset, rows.get_col_names(), self.device, *self._options)
        rows._loops.device_share = steps.share
        return DeviceRows(rows, FinishingUploader(steps))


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

    def __init__(self, rows: TupleIterator | DictIterator, uploader: Uploader) -> None:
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

    def state_dict(self) -> State:
        """Return the place that your next batch comes from, as a small JSON-ready dict."""
        return self._batches.state_dict(self.marked)

    def load_state_dict(self, state: State) -> None:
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
