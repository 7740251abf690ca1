"""Does a pipeline's offloaded steps to each batch, once it is on the device."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from mploader import extras, progress
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.device import Transfer, Uploader
from mploader.imaging import on_device
from mploader.pipeline import offload
from mploader.pipeline.base import Pipeline
from mploader.pipeline.iterators import tensor_maker
from mploader.pipeline.offload import DeviceStep
from mploader.plan.base import DeviceShare
from mploader.plan.stages import DRAWS, VALUES
from mploader.randomness.draws import Draws

if TYPE_CHECKING:
    import torch

_IMAGE_AXES = 4


class HeldRows:
    """The images of a ``cache(device=)``, as a tensor for each column, in the order of origins."""

    def __init__(self, dataset: Pipeline, device: torch.device) -> None:
        self.tables: dict[str, torch.Tensor] = {}
        origins = [np.zeros(0, np.int64)]
        parts: dict[str, list[torch.Tensor]] = {name: [] for name in dataset._columns}
        session, text = dataset._session(dataset._context()), f"filling the cache on {device}"
        with closing(session), progress.task(text, session.root.length) as task:
            for block in session.blocks(0):
                task.update(task.done + len(block))
                origins.append(block.origins.copy())
                for name in list(parts):
                    if (images := _stacked_images(block.columns[name])) is None:
                        del parts[name]
                    else:
                        parts[name].append(tensor_maker()(images).to(device, copy=True))
        self.origins, order = np.unique(np.concatenate(origins), return_index=True)
        if len(self.origins) < sum(map(len, origins)):
            raise ValueError("cache(device=) needs each row once. Put it before what repeats rows.")
        for name, tensors in parts.items():
            if len({(each.shape[1:], each.dtype) for each in tensors}) == 1:
                joined = extras.require("torch", "torch").cat(tensors)
                self.tables[name] = joined[on_device.beside(joined, order)]
                tensors.clear()

    def rows(self, name: str, origins: np.ndarray) -> torch.Tensor:
        places = np.minimum(self.origins.searchsorted(origins), len(self.origins) - 1)
        if (self.origins[places] != origins).any():
            raise ValueError(
                "cache(device=) holds other rows than this epoch's. Put it before shard(), take() "
                "and any sampler that chooses rows."
            )
        return self.tables[name][on_device.beside(self.tables[name], places)]


def _stacked_images(column: Column) -> np.ndarray | None:
    """The rows as one array, if they are numbers of one shape with two axes or more."""
    rows = columns.materialize(column)
    if not isinstance(rows, np.ndarray):
        listed = columns.rows(rows)
        forms = {(getattr(row, "shape", None), getattr(row, "dtype", None)) for row in listed}
        rows = np.array(listed) if len(forms) == 1 and (None, None) not in forms else np.zeros(0)
    return rows if rows.ndim > 2 and rows.dtype.kind in "biuf" else None


class DeviceSteps:
    """What the workers leave undone of the columns ``names``, for one iterator."""

    def __init__(
        self,
        pipeline: Pipeline,
        names: Sequence[str],
        device: torch.device,
        offloads: bool,
        dtype: torch.dtype | None,
        channels_last: bool,
    ) -> None:
        self.device = device
        self._names, self._offloads = list(names), offloads
        self._dtype, self._channels_last = dtype, channels_last
        self._closing = offload.closing_steps(pipeline, names)
        self._steps: list[DeviceStep] = []
        self._held: HeldRows | None = None
        self._origins: dict[str, np.ndarray] = {}  # of the batch in hand, for each held column
        self._draws: dict[int, np.ndarray] = {}  # likewise, for each random step
        if (cache := self._closing.cache) is not None:
            named = offload.device_cache(cache)
            assert named is not None
            wanted = Uploader(named).device
            if wanted != self.device:
                raise ValueError(f"the cache is on {wanted}, but the batches go to {self.device}")

    def share(self) -> DeviceShare:
        """What the workers leave to the device in the loop that begins."""
        cache: Any = self._closing.cache
        held: tuple[str, ...] = ()
        if cache is not None:
            self._held = cache._cache.on_device(cache, lambda: HeldRows(cache, self.device))
            assert self._held
            held = tuple(name for name in self._closing.cached if name in self._held.tables)
            if not held:
                raise ValueError(
                    "cache(device=) needs a column of images of one size, with only crops, pads, "
                    "flips, scaling, erasing and mixing after it. Resize before it, or use cache()."
                )
        self._origins = dict.fromkeys(held, np.zeros(0))
        self._steps = list(offload.chosen(self._closing.steps, held, self._offloads))
        maps = [step.map.token for step in self._steps]
        return DeviceShare(tuple((key, maps.count(key)) for key in dict.fromkeys(maps)), held)

    def keep_on_host(self, batch: Any) -> Any:
        """Take out of a batch the draws and origins, from which the steps are planned."""
        for number, step in reversed(list(enumerate(self._steps))):
            if step.transform.random:
                both = batch[key := self._key(batch, step.columns[0])]
                batch[key], self._draws[number] = both[VALUES], both[DRAWS].numpy().reshape(-1, 2)
        for name in self._origins:
            self._origins[name], batch[key] = batch[key := self._key(batch, name)].numpy(), None
        return batch

    def _key(self, batch: object, name: str) -> str | int:
        return name if isinstance(batch, dict) else self._names.index(name)

    def finish(self, batch: Any) -> Any:
        """Do the steps to that batch, once it is on the device."""
        values = {name: batch[self._key(batch, name)] for name in self._names}
        for name, origins in self._origins.items():
            assert self._held
            values[name] = self._held.rows(name, origins)
        for _, group in itertools.groupby(enumerate(self._steps), _pass_of):
            self._run(dict(group), values)
        for name, value in values.items():
            batch[self._key(batch, name)] = self._in_format(value)
        return batch

    def _run(self, steps: dict[int, DeviceStep], values: dict[str, Any]) -> None:
        """Do one step with code of its own, or a run of those that describe their work."""
        number, (first, names, _, batch_axes) = next(iter(steps.items()))
        batches = values[names[0]].shape[:batch_axes]
        rows = [values[n].reshape(batches.numel(), *values[n].shape[batch_axes:]) for n in names]

        def draws(number: int) -> Draws:
            if (keys := self._draws.get(number)) is None:
                return Draws(np.zeros((len(rows[0]), 2), np.int64), 0)
            return Draws(keys, int(keys[0, 1]))

        def describe(column: Column) -> Column:
            for number, step in steps.items():
                (column,) = step.transform.act(draws(number), [column])
            return column

        if first.has_device_code:
            results = first.apply_on_device(draws(number), rows)
        else:
            layouts = (getattr(step.transform, "planar_input", None) for step in steps.values())
            planar = next((layout for layout in layouts if layout is not None), False)
            is_last = all(names[0] not in s.columns for s in self._steps[max(steps) + 1 :])
            is_batch = values[names[0]].ndim == _IMAGE_AXES
            dtype, channels_last = (
                self._dtype if is_last and is_batch else None,
                self._channels_last,
            )
            results = [on_device.transformed(rows[0], describe, planar, dtype, channels_last)]
        for name, result in zip(names, results, strict=True):
            values[name] = result.reshape(*batches, *result.shape[1:])

    def _in_format(self, value: object) -> object:
        torch = extras.require("torch", "torch")
        if not (isinstance(value, torch.Tensor) and value.ndim == _IMAGE_AXES):
            return value
        if self._dtype and value.is_floating_point():
            value = value.to(self._dtype)
        return value.contiguous(memory_format=torch.channels_last) if self._channels_last else value


class FinishingUploader(Uploader):
    def __init__(self, steps: DeviceSteps) -> None:
        super().__init__(steps.device, steps.finish)
        self._steps = steps

    def start(self, batch: object) -> Transfer:
        return super().start(self._steps.keep_on_host(batch))


def _pass_of(numbered: tuple[int, DeviceStep]) -> object:
    """Equal for neighbouring steps that share one pass over their images."""
    number, step = numbered
    return number if step.transform.has_device_code else (step.columns, step.batch_axes)
