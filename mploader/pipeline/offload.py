"""The last steps of a pipeline, done by torch on the device so that fewer bytes cross the bus."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mploader import extras, transforms, vision
from mploader.pipeline.iterators import tensor_maker
from mploader.transforms.base import Transform

Steps = Sequence[tuple[str, Transform]]  # a column, and what is still to be done to it
_OFFLOADABLE = (vision.Rescale, vision.Normalize, vision.HWC2CHW, transforms.TypeCast)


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
