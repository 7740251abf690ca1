"""Makes a tensor of an image in one pass, through steps such as ``ToTensor`` and ``Normalize``.

Those treat each value alone, so together they are a table of 256 entries a channel. The table comes
from running the steps themselves on an image of every level, and so do the dtype, class and layout.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from mploader.imaging import pillow_pixels
from mploader.imaging.pictures import Picture, column_of
from mploader.loader import tensors
from mploader.loader.fuse.session import using

Convert = Callable[[Image.Image], object]
Numbers = float | tuple[float, ...]
Normalization = tuple[Numbers, Numbers]  # the mean and the deviation
Arithmetic = list[tuple[str, Numbers]]  # as ``Pixels.compute`` takes it
_SCALINGS: list[Arithmetic] = [[("divide", 255.0)], [("multiply", 1 / 255)], []]
_MOST_TABLES = 64
_CARRIERS = {
    1: torch.uint8,
    2: torch.int16,
    4: torch.int32,
    8: torch.int64,
}  # by the bytes of a value


@dataclass(eq=False, slots=True)
class Table:
    entries: np.ndarray
    dtype: torch.dtype
    kind: type[torch.Tensor]
    is_planar: bool
    arithmetic: Arithmetic | None  # which gives the very same entries, if we know of any

    def tensor(self, picture: Picture, is_planar: bool) -> torch.Tensor:
        channels, height, width = shape = picture.channels, picture.height, picture.width
        strides = (height * width, width, 1) if is_planar else (1, width * channels, channels)
        pixels, out = picture.pixels(), torch.empty_strided(shape, strides, dtype=self.dtype)
        pillow_pixels.look_up_into(pixels, self.entries, is_planar, out.data_ptr())
        out.__class__ = self.kind
        return out

    def view(self, picture: Picture, is_planar: bool) -> torch.Tensor:
        """Return a tensor with gaps between the rows, as a crop has.

        Later steps choose their layout by that.
        """
        wider = self.tensor(picture.crop(0, 0, picture.height, picture.width + 1), is_planar)
        return wider[..., :-1].as_subclass(self.kind)

    def batch(self, pictures: Sequence[Picture]) -> np.ndarray | None:
        """The stack of their tensors, by the pipeline's pass. None unless that is a plain one."""
        if self.arithmetic is None or (images := column_of(pictures)) is None:
            return None
        if type(torch.empty(0).as_subclass(self.kind).unsqueeze(0)) is not torch.Tensor:
            return None  # the user has asked torchvision's classes to last
        if self.dtype.is_floating_point:  # no kernel goes straight to float16
            images = images.cast(np.dtype(np.float32))
        for function, operand in self.arithmetic:
            images = images.compute(function, operand)
        return images.cast(tensors.NUMPY_DTYPES[self.dtype]).to_planar().materialize()


_tables: dict[Hashable, Table | None] = {}


class Conversion:
    """Steps that make a tensor. ``key`` holds all that ``convert`` depends on."""

    def __init__(
        self, key: Hashable, convert: Convert, normalizations: Sequence[Normalization] = ()
    ) -> None:
        self._key, self.convert, self._normalizations = key, convert, normalizations
        self._by_mode: dict[str, Table | None] = {}

    def table(self, mode: str) -> Table | None:
        """None if the steps fail, or are no table."""
        if mode not in self._by_mode:
            if (table := _tables.get(key := (self._key, mode))) is None and key not in _tables:
                if len(_tables) >= _MOST_TABLES:
                    _tables.clear()
                table = _tables[key] = _measured(mode, self.convert, self._normalizations)
            self._by_mode[mode] = table
        return self._by_mode[mode]


def _measured(mode: str, convert: Convert, normalizations: Sequence[Normalization]) -> Table | None:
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
    entries, dtype = bits[:, 0].copy(), result.dtype
    arithmetic = _arithmetic(entries, dtype, normalizations)
    return Table(entries, dtype, type(result), result.stride(0) != 1, arithmetic)


def _arithmetic(
    entries: np.ndarray, dtype: torch.dtype, normalizations: Sequence[Normalization]
) -> Arithmetic | None:
    if dtype not in (torch.uint8, torch.float16, torch.float32):
        return None
    after = [s for mean, std in normalizations for s in (("subtract", mean), ("divide", std))]
    for scaling in _SCALINGS:
        values = np.arange(256, dtype=np.float32)[:, None].repeat(len(entries), 1)
        with np.errstate(all="ignore"):
            for function, operand in scaling + after:
                values = getattr(np, function)(values, np.asarray(operand, np.float32))
            if values.T.astype(tensors.NUMPY_DTYPES[dtype]).tobytes() == entries.tobytes():
                return scaling + after
    return None


def numbers(values: object) -> Numbers:
    """A key for a mean or a deviation. It raises ``TypeError`` for an unusual one."""
    if isinstance(values, torch.Tensor | np.ndarray):
        values = values.tolist()
    return tuple(map(float, values)) if isinstance(values, tuple | list) else float(values)  # type: ignore[arg-type]
