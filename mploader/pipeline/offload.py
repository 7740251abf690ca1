"""Chooses the closing steps of a pipeline that run on the device, so that uint8 crosses the bus."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mploader.pipeline.forms import Mapped, map_of
from mploader.pipeline.graph import Graph
from mploader.pipeline.steps import Trait
from mploader.transforms.base import Placement, Transform
from mploader.transforms.forms import ANNOTATIONS, Layout


class DeviceStep(NamedTuple):
    """A ``transform`` of ``columns``, in a ``map`` that has ``batch_axes`` batches after it."""

    transform: Transform
    columns: tuple[str, ...]
    map: Mapped
    batch_axes: int


@dataclass
class Offload:
    """The ``steps`` for the device, in order, and the ``cache`` there that they begin from."""

    steps: list[DeviceStep] = field(default_factory=list)
    cache: Graph | None = None
    cached: tuple[str, ...] = ()  # the columns that no worker reads after it


def check_closing_step(steps: Sequence[Transform]) -> None:
    if steps[-1].placement < Placement.CLOSING:
        raise ValueError(
            "offload=True needs operations that end in some of Rescale, Normalize, ToTensor, "
            "HWC2CHW, TypeCast, RandomErasing without noise, MixUpBatch and CutMixBatch"
        )


def device_cache(dataset: Graph) -> str | None:
    """The device that this step is a cache on, or None."""
    return dataset._step.arguments()["device"] if dataset._step.name == "Cache" else None


def closing_steps(pipeline: Graph, names: Sequence[str]) -> Offload:
    """All the steps that the device could do for the columns ``names``."""
    found, free, read_later = Offload(), set(names), set[str]()
    dataset, batch_axes = pipeline, 0
    while (mapped := map_of(dataset)) or _passes_values_on(dataset):
        if mapped:
            tail = _tail(mapped) if mapped.offload is not False else []
            if mapped.offload and (not tail or read_later & {*mapped.outputs}):
                raise ValueError(
                    f"{list(mapped.outputs)} cannot be offloaded: a later map needs the result"
                )
            tail = tail if free >= {*mapped.outputs} else []
            found.steps[:0] = [DeviceStep(t, mapped.outputs, mapped, batch_axes) for t in tail]
            if len(tail) < len(mapped.steps) or mapped.inputs != mapped.outputs:
                free -= {*mapped.inputs, *mapped.outputs}
                read_later |= {*mapped.inputs}
        batch_axes += bool(dataset._batch_size)
        dataset = dataset._children[0]
    if device_cache(dataset) is not None:
        found.cache = dataset
        found.cached = tuple(name for name in dataset._columns if name in free)
    for earlier in list(dataset._lineage())[1:]:
        forced = (mapped := map_of(earlier)) and mapped.offload
        if forced or device_cache(earlier) is not None:
            what = "a map with offload=True" if forced else "cache(device=)"
            raise ValueError(
                f"{what} cannot come before {dataset._step.name}, which needs its result"
            )
    return found


def chosen(steps: Sequence[DeviceStep], held: Sequence[str], default: bool) -> Iterator[DeviceStep]:
    """Those of ``steps`` that are worth it. The columns ``held`` are on the device already.

    Any other column crosses just before it would become floats.
    """
    crossed = set(held)
    for number, step in enumerate(steps):
        widens = step.transform.placement is Placement.WIDENING
        is_last = all(later.map is not step.map for later in steps[number + 1 :])
        if step.map.offload:
            crosses = widens or is_last
        else:
            crosses = default and widens and _holds_images(step.columns[0], steps)
        if crosses or crossed & {*step.columns}:
            crossed |= {*step.columns}
            yield step


def _passes_values_on(dataset: Graph) -> bool:
    if Trait.MOVES_ROWS_ONLY not in dataset._step.traits:
        return False
    arguments = dataset._step.arguments()
    return not arguments.get("per_batch_map") and arguments.get("pad_info") is None


def _tail(mapped: Mapped) -> list[Transform]:
    """The steps at the end of a map that can run on a device."""
    tail: list[Transform] = []
    for step in reversed(mapped.steps):
        if not step.placement or len(mapped.outputs) != (step.inputs or 1):
            break
        tail.insert(0, step)
    return tail


def _holds_images(column: str, steps: Sequence[DeviceStep]) -> bool:
    """Whether its axes are known. A cast or a ``Rescale`` alone may be of labels."""
    own = [step for step in steps if column in step.columns]
    form = own[-1].map.forms[column]
    if form.role in ANNOTATIONS or form.reshaped or form.layout is Layout.EITHER:
        return False
    has_axes = any(getattr(step.transform, "planar_input", None) is not None for step in own)
    return has_axes or form.layout is not Layout.UNKNOWN
