"""Makes a tensor of an image in one pass, through steps such as ``ToTensor`` and ``Normalize``.

Those treat each value alone, so together they are a table of 256 entries a channel. The table comes
from running the steps themselves on an image of every level, and so do the dtype, class and layout.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from PIL import Image

from mploader.loader import tensors
from mploader.loader.fuse.lookup_table import Arithmetic, Numbers, Table
from mploader.loader.fuse.session import using

Convert = Callable[[Image.Image], object]
Normalization = tuple[Numbers, Numbers]  # the mean and the deviation
_SCALINGS: list[Arithmetic] = [[("divide", 255.0)], [("multiply", 1 / 255)], []]
_MOST_TABLES = 64
_CARRIERS = {
    1: torch.uint8,
    2: torch.int16,
    4: torch.int32,
    8: torch.int64,
}  # by the bytes of a value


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
