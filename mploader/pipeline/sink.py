"""A pipeline whose batches arrive on a torch device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from mploader import declared
from mploader.device import Ahead, Uploader
from mploader.pipeline import offload
from mploader.pipeline.base import Pipeline
from mploader.pipeline.serialization import declaration, rebuild
from mploader.transforms.base import Transform
from mploader.transforms.combinators import as_steps

# These move whole rows and look at no value, so an offloaded step may come after them.
_TRANSPARENT = {"Batch", "Project", "Repeat", "Shard", "Shuffle", "Skip", "Take"}


class Sinking(Pipeline):
    def to_device(self, device: Any = "cuda") -> DeviceDataset:
        """This pipeline as torch tensors on ``device``, each batch copied a step ahead."""
        return DeviceDataset(self, device)

    device_que = to_device


class DeviceDataset:
    """What ``to_device`` gives. It is looped over like the dataset, whose epochs it shares."""

    def __init__(self, dataset: Pipeline, device: Any) -> None:
        self.dataset = dataset
        self._host, self._steps = _without_offloaded(dataset, ())
        if self._host is not dataset:  # one count of epochs, and states that either can load
            self._host._epochs = dataset._epochs
            self._host._identity = dataset._identity  # type: ignore[method-assign]
        self._batch_axes = sum(bool(step._batch_size) for step in dataset._first_branch())
        self.device = Uploader(device).device

    def __len__(self) -> int:
        return self.dataset.get_dataset_size()

    def __iter__(self) -> DeviceIterator:
        return self._iterator(self._host._iterator_for_one_loop(output_numpy=False))

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop the epoch of this number."""
        self.dataset.set_epoch(epoch)

    def create_tuple_iterator(self, columns: Any = None, num_epochs: int = -1) -> DeviceIterator:
        """As the dataset's, with tensors on the device."""
        return self._iterator(self._host.create_tuple_iterator(columns, num_epochs, False))

    def create_dict_iterator(self, num_epochs: int = -1) -> DeviceIterator:
        """As the dataset's, with tensors on the device."""
        return self._iterator(self._host.create_dict_iterator(num_epochs, False))

    def _iterator(self, rows: Any) -> DeviceIterator:
        rows._loops.device_token = self.dataset._token, self.device
        finish = offload.on_device(self._steps, tuple(rows.get_col_names()), self._batch_axes)
        return DeviceIterator(rows, Uploader(self.device, finish))


class DeviceIterator:
    """A pipeline's iterator, on the device. Its state leaves out the batch that is on its way."""

    def __init__(self, rows: Any, uploader: Uploader) -> None:
        self._rows, self._ahead = rows, Ahead(rows, uploader, rows.bookmark)

    def __iter__(self) -> Self:
        if self._ahead.interruption:
            self.load_state_dict(self.state_dict())
        elif self._ahead.marked is None:
            iter(self._rows)
        return self

    def __next__(self) -> Any:
        return next(self._ahead)

    @property
    def epoch(self) -> int:
        return int(self.state_dict()["epoch"])

    def stats(self) -> dict[str, Any]:
        """Those of the rows before the copy, which are one batch ahead."""
        return self._rows.stats()

    def state_dict(self) -> dict[str, Any]:
        return self._rows.state_dict(self._ahead.marked)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rows.load_state_dict(state)
        self._ahead.drop()

    def stop(self) -> None:
        self._ahead.drop()
        self._rows.stop()

    release = stop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class _Offloaded(Transform):
    """Stands where a step was, so that the steps after it get the draws that they had."""

    def apply(self, draws: Any, values: list[Any]) -> list[Any]:
        return values


def _without_offloaded(
    dataset: Pipeline, read_later: Sequence[str]
) -> tuple[Pipeline, offload.Steps]:
    """The pipeline for the workers, and the steps taken out of it."""
    if not any(_is_offloaded(step) for step in dataset._lineage()):
        return dataset, []
    name, (arguments, later) = dataset._step.name, declaration(dataset)
    moved: list[tuple[str, Transform]] = []
    if name == "Map":
        inputs = arguments["input_columns"] or dataset._children[0]._columns[:1]
        outputs = arguments["output_columns"] or inputs
        if arguments["offload"]:
            steps, tail = offload.split(as_steps("operations", arguments["operations"]))
            if len(outputs) != 1 or outputs[0] in read_later:
                raise ValueError(
                    f"{list(outputs)} cannot be offloaded: a later map needs the result"
                )
            moved = [(outputs[0], step) for step in tail]
            arguments |= {"operations": steps + [_Offloaded() for _ in tail], "offload": False}
        if not moved or steps or list(outputs) != list(inputs):
            read_later = [*read_later, *inputs]
    elif (
        name not in _TRANSPARENT
        or arguments.get("per_batch_map")
        or arguments.get("pad_info") is not None
    ):
        raise ValueError(
            f"a map with offload=True cannot come before {name}, which needs its result"
        )
    child, earlier = _without_offloaded(dataset._children[0], read_later)
    host = rebuild(name, [child], arguments, later)
    return host, [*earlier, *moved]


def _is_offloaded(dataset: Pipeline) -> bool:
    step = dataset._step
    return step.name == "Map" and bool(declared.bind(step.function, *step.given)["offload"])
