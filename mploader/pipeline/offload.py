"""The last steps of a pipeline, done by torch on the device so that fewer bytes cross the bus."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mploader import declared, extras, transforms, vision
from mploader.pipeline.base import Pipeline
from mploader.pipeline.forms import MAPS
from mploader.pipeline.iterators import tensor_maker
from mploader.pipeline.serialization import declaration, rebuild
from mploader.pipeline.steps import Trait
from mploader.transforms.base import Transform
from mploader.transforms.combinators import as_steps
from mploader.transforms.forms import Layout
from mploader.vision.base import ImageTransform

Steps = Sequence[tuple[str, Transform]]  # a column, and what is still to be done to it
_OFFLOADABLE = (
    vision.Rescale,
    vision.Normalize,
    vision.HWC2CHW,
    transforms.TypeCast,
    vision.ToType,
)


def split(steps: Sequence[Transform]) -> tuple[list[Transform], list[Transform]]:
    """The steps for the workers, and the run at the end that the device can do."""
    kept = len(steps)
    while kept and type(steps[kept - 1]) in _OFFLOADABLE:
        kept -= 1
    if kept == len(steps):
        names = ", ".join(kind.__name__ for kind in _OFFLOADABLE)
        raise ValueError(f"offload=True needs operations that end in some of {names}")
    return list(steps[:kept]), list(steps[kept:])


def on_device(steps: Steps, names: Sequence[str], batch_axes: int) -> Callable[[Any], Any]:
    """A function that does ``steps`` to a row, which is a list or a dict of ``names``."""
    torch = extras.require("torch", "torch")
    constants: dict[Any, Any] = {}

    def constant(values: Any, like: Any) -> Any:
        if values not in constants:
            constants[values] = torch.tensor(values, dtype=torch.float32, device=like.device)
        return constants[values]

    def apply(step: Any, x: Any) -> Any:
        has_channels = x.ndim - batch_axes > 2
        if isinstance(step, vision.Rescale):
            return x.float() * constant(step.rescale, x) + constant(step.shift, x)
        if isinstance(step, vision.Normalize):
            shape = (-1, 1, 1) if step.planar_input and has_channels else (-1,)
            channels = x.shape[-len(shape)] if has_channels else 1
            if len(step.mean) not in (1, channels):
                raise ValueError(f"Normalize has {len(step.mean)} means for {channels} channels")
            mean, scale = (constant(values, x).reshape(shape) for values in (step.mean, step.scale))
            return (x.float() - mean) * scale
        if isinstance(step, vision.HWC2CHW):
            return x.movedim(-1, -3).contiguous() if has_channels else x
        return x.to(tensor_maker()(np.zeros(0, step.dtype)).dtype)

    def finish(row: Any) -> Any:
        for name, step in steps:
            if name in names:
                key = name if isinstance(row, dict) else names.index(name)
                row[key] = apply(step, row[key])
        return row

    return finish


class _Offloaded(Transform):
    """Stands where a step was, so that the steps after it get the draws that they had."""

    keeps_form = True

    def apply(self, draws: Any, values: list[Any]) -> list[Any]:
        return values


def taken_out(dataset: Pipeline, read_later: Sequence[str]) -> tuple[Pipeline, Steps]:
    """The pipeline for the workers, and the steps taken out of it."""
    if not any(_is_offloaded(step) for step in dataset._lineage()):
        return dataset, []
    name, (arguments, later) = dataset._step.name, declaration(dataset)
    moved: list[tuple[str, Transform]] = []
    if name == "Map":
        inputs = arguments["input_columns"] or dataset._children[0]._columns[:1]
        outputs = arguments["output_columns"] or inputs
        if arguments["offload"]:
            steps, tail = split(as_steps("operations", arguments["operations"]))
            if len(outputs) != 1 or outputs[0] in read_later:
                raise ValueError(
                    f"{list(outputs)} cannot be offloaded: a later map needs the result"
                )
            moved = [(outputs[0], step) for step in _fitted(dataset, len(tail))]
            arguments |= {"operations": steps + [_Offloaded() for _ in tail], "offload": False}
        if not moved or steps or list(outputs) != list(inputs):
            read_later = [*read_later, *inputs]
    elif (
        Trait.MOVES_ROWS_ONLY not in dataset._step.traits
        or arguments.get("per_batch_map")
        or arguments.get("pad_info") is not None
    ):
        raise ValueError(
            f"a map with offload=True cannot come before {name}, which needs its result"
        )
    child, earlier = taken_out(dataset._children[0], read_later)
    host = rebuild(name, [child], arguments, later)
    return host, [*earlier, *moved]


def _fitted(dataset: Pipeline, count: int) -> list[Transform]:
    """A map's last steps, as they must act on what the steps before them give."""
    steps = MAPS[dataset].steps[-count:]
    kept = []
    for step in steps:
        layout = step.forms[0].layout if isinstance(step, ImageTransform) else None
        if isinstance(step, ImageTransform) and step.reads_axes and layout is Layout.EITHER:
            raise ValueError(
                f"{step.label} cannot be offloaded, since an earlier step may have moved the "
                "channels. Leave out offload=True."
            )
        if not (isinstance(step, vision.HWC2CHW) and layout is Layout.FIRST):
            kept.append(step)
    return kept


def _is_offloaded(dataset: Pipeline) -> bool:
    step = dataset._step
    return step.name == "Map" and bool(declared.bind(step.function, *step.given)["offload"])
