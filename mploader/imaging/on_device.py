"""Computes a ``Pixels`` column with torch's operations, on the device that holds its source.

Transforms describe their work on a blank array in the tensor's place, so they draw, check and
refuse as they do in a worker. Only the description is then carried out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mploader import extras
from mploader.columns import columns
from mploader.columns.columns import Column, LazyGather
from mploader.imaging.pixel_steps import FILL, Step
from mploader.imaging.pixels import Pixels

if TYPE_CHECKING:
    import torch

_LEVELS = 256


def beside(tensor: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    """Put ``values`` on the device of ``tensor``.

    As in the iterators, uint16 and uint32 are int64.
    """
    wide = values.dtype in (np.uint16, np.uint32)
    host = extras.require("torch", "torch").from_numpy(np.array(values, "i8" if wide else None))
    return host.to(tensor.device, non_blocking=True)


def dtype_of(tensor: torch.Tensor) -> np.dtype:
    return np.dtype(str(tensor.dtype).removeprefix("torch."))


def in_rectangles(tensor: torch.Tensor, edges: np.ndarray, size: Sequence[int]) -> torch.Tensor:
    """A mask (n, height, width) beside ``tensor``. ``edges`` are tops, lefts, bottoms, rights."""
    (top, left, bottom, right), (ys, xs) = edges[:, :, None], map(np.arange, size)
    down, across = (top <= ys) & (ys < bottom), (left <= xs) & (xs < right)
    return beside(tensor, down)[:, :, None] & beside(tensor, across)[:, None, :]


def transformed(
    rows: torch.Tensor,
    transform: Callable[[Column], Column],
    planar: bool,
    dtype: torch.dtype | None = None,
    channels_last: bool = False,
) -> torch.Tensor:
    """What ``transform`` makes of the column ``rows``, whose images are ``planar`` or not.

    A floating result is given as ``dtype``, and with ``channels_last`` it has those last in memory.
    """
    blank = _blank(rows.shape, dtype_of(rows))
    pixels = transform(Pixels.of(blank, planar)) if rows.ndim > 2 and blank.size else None
    source = pixels.source if isinstance(pixels, Pixels) else None
    if not isinstance(source, LazyGather) or not np.may_share_memory(source.table.parts[0], blank):
        # These are no images, or a step had to see their values.
        return beside(rows, np.asarray(columns.materialize(transform(rows.cpu().numpy()))))
    assert isinstance(pixels, Pixels)
    view = source.table.parts[0]
    images = rows.contiguous().as_strided(view.shape, [s // view.itemsize for s in view.strides])
    ys, xs = pixels.ys.coordinates()[:, :, None], pixels.xs.coordinates()[:, None, :]
    if not (pixels.ys.untouched and pixels.xs.untouched):
        each = np.arange(len(view))[:, None, None]
        images = images[beside(rows, each), beside(rows, ys), beside(rows, xs)]
    out = _computed(images, pixels.steps, dtype, pixels.planar and not channels_last)
    if pixels.colour is not None:
        outside = beside(rows, ys == FILL) | beside(rows, xs == FILL)
        colour = beside(rows, pixels.final_colour()).to(out.dtype)
        out.copy_(colour.where(outside[..., None], out))
    out = out.permute(0, 3, 1, 2) if pixels.planar else out
    return out.reshape(len(rows), *pixels.row_shape)


@functools.lru_cache(4)
def _blank(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.zeros(shape, dtype)  # kept, since clearing a batch's worth takes milliseconds


def _computed(
    images: torch.Tensor, steps: tuple[Step, ...], dtype: torch.dtype | None, planar: bool
) -> torch.Tensor:
    """New images, as (N, H, W, C). With ``planar``, the channels come first in memory."""
    torch = extras.require("torch", "torch")
    form = torch.contiguous_format if planar else torch.channels_last
    if images.dtype != torch.uint8 or not steps:
        out = _in_steps(images, steps, dtype).permute(0, 3, 1, 2)
        return out.contiguous(memory_format=form).permute(0, 2, 3, 1)
    # However many steps there are, a byte has one of 256 results.
    table, starts = _table(steps, images.shape[3], dtype, images.device)
    source, starts = (
        (images.permute(0, 3, 1, 2), starts[:, None, None]) if planar else (images, starts)
    )
    places = torch.add(source, starts, out=source.new_empty(source.shape, dtype=torch.int32))
    out = table.index_select(0, places.view(-1)).view(places.shape)
    return out.permute(0, 2, 3, 1) if planar else out


@functools.lru_cache(64)
def _table(
    steps: tuple[Step, ...], channels: int, dtype: torch.dtype | None, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result for each level of each channel, and where each channel's begin."""
    torch = extras.require("torch", "torch")
    levels = torch.arange(_LEVELS, dtype=torch.uint8)[:, None].expand(-1, channels)
    starts = torch.arange(channels, dtype=torch.int32) * _LEVELS
    return _in_steps(levels, steps, dtype).T.flatten().to(device), starts.to(device)


def _in_steps(
    values: torch.Tensor, steps: tuple[Step, ...], dtype: torch.dtype | None
) -> torch.Tensor:
    for action, operand in steps:
        if isinstance(action, str):
            values = getattr(values, action)(beside(values, np.array(operand, np.float32, ndmin=1)))
        else:
            values = values.to(beside(values, np.zeros(0, action)).dtype)
    return values.to(dtype) if dtype and values.is_floating_point() else values
