"""Makes a tensor of an image in one pass, through steps such as ``ToTensor`` and ``Normalize``.

Those treat each value alone, so together they are a table of 256 entries a channel. The table comes
from running the steps themselves on an image of every level, and so do the dtype, class and layout.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from mploader.imaging import pillow_pixels
from mploader.imaging.pictures import Picture
from mploader.loader.fuse.session import using

Convert = Callable[[Image.Image], object]
_MOST_TABLES = 64
_CARRIERS = {
    1: torch.uint8,
    2: torch.int16,
    4: torch.int32,
    8: torch.int64,
}  # by the bytes of a value


class Table(NamedTuple):
    entries: np.ndarray
    dtype: torch.dtype
    kind: type[torch.Tensor]
    is_planar: bool

    def tensor(self, picture: Picture, is_planar: bool) -> torch.Tensor:
        channels, height, width = shape = picture.channels, picture.height, picture.width
        strides = (height * width, width, 1) if is_planar else (1, width * channels, channels)
        pixels, out = picture.pixels(), torch.empty_strided(shape, strides, dtype=self.dtype)
        pillow_pixels.look_up_into(pixels, self.entries, is_planar, out.data_ptr())
        out.__class__ = self.kind
        return out

    def view(self, picture: Picture, is_planar: bool) -> torch.Tensor:
        """With gaps between the rows, as a crop has. Later steps choose their layout by that."""
        wider = self.tensor(picture.crop(0, 0, picture.height, picture.width + 1), is_planar)
        return wider[..., :-1].as_subclass(self.kind)


_tables: dict[Hashable, Table | None] = {}


def table_of(key: Hashable, mode: str, convert: Convert) -> Table | None:
    """``key`` holds all that ``convert`` depends on. None if it fails, or is no table."""
    key = key, mode, torch.get_default_dtype()
    try:
        return _tables[key]
    except KeyError:
        if len(_tables) >= _MOST_TABLES:
            _tables.clear()
        table = _tables[key] = _measured(mode, convert)
        return table


def _measured(mode: str, convert: Convert) -> Table | None:
    levels, channels = np.arange(256, dtype=np.uint8), len(mode)
    ramps = np.stack([levels, levels[::-1]]).repeat(channels)
    try:
        with using(None):
            result = convert(Image.frombytes(mode, (256, 2), ramps.tobytes()))
    except Exception:  # the steps will raise it again, on the user's image
        return None
    if not isinstance(result, torch.Tensor) or result.shape != (channels, 2, 256):
        return None
    if result.requires_grad or not result.is_cpu or result.itemsize not in _CARRIERS:
        return None
    bits = result.as_subclass(torch.Tensor).view(_CARRIERS[result.itemsize]).numpy()
    if not np.array_equal(bits[:, 0], bits[:, 1, ::-1]):
        return None
    return Table(bits[:, 0].copy(), result.dtype, type(result), result.stride(0) != 1)


def numbers(values: object) -> Hashable:
    """A key for a mean or a deviation. It raises ``TypeError`` for an unusual one."""
    if isinstance(values, torch.Tensor | np.ndarray):
        values = values.tolist()
    return tuple(map(float, values)) if isinstance(values, tuple | list) else float(values)  # type: ignore[arg-type]
