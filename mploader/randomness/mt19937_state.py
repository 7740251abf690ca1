"""Writable views of the states of the global random generators, which are Mersenne GeneratorSet.

Their own accessors take 10 to 90 µs. None of the layouts is published, so each is first checked
on a generator of ours, and callers have a slow way for when it is not as we think.
"""

from __future__ import annotations

import ctypes
import functools
import random
import struct
import sys
from typing import Any

import numpy as np

STATE = struct.Struct("625I")  # its words, and a position: first in Python's, last in NumPy's
SPARE = struct.Struct("i4xd")  # whether NumPy holds a second normal deviate, and that deviate
# Before its words, torch has its seed, the words left, a flag and a position; after, its deviates.
TORCH_HEAD, _TORCH_TAIL_BYTES = struct.Struct("QiiI"), 28
_SEARCHED_BYTES = 256

python: Any = random.random.__self__  # type: ignore[attr-defined]
numpy: Any = np.random.random.__self__  # type: ignore[attr-defined]


def view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


@functools.lru_cache(64)  # which also keeps the generator alive
def words_of(bits: np.random.MT19937) -> memoryview:
    """Returns a view of the generator's ``STATE``. Use it only if ``global_views`` gives any."""
    return view(bits.ctypes.state_address, STATE.size)


@functools.cache
def global_views() -> tuple[memoryview, memoryview] | None:
    """Returns views of Python's ``STATE`` and NumPy's ``SPARE``, or None for unknown layouts."""
    probe, place = random.Random(0), _spare_offset()
    *words, position = probe.getstate()[1]
    known = (bits := np.random.MT19937(0)).state["state"]
    if (
        place < 0
        or words_of(bits) != STATE.pack(*known["key"].tolist(), known["pos"])
        or view(id(probe) + object.__basicsize__, STATE.size) != STATE.pack(position, *words)
    ):
        return None
    return view(id(python) + object.__basicsize__, STATE.size), view(id(numpy) + place, SPARE.size)


@functools.cache
def _spare_offset() -> int:
    probe = np.random.RandomState(0)
    probe.standard_normal()
    known: Any = probe.get_state()
    return bytes(view(id(probe), type(probe).__basicsize__)).find(SPARE.pack(*known[3:]))


def torch_view(generator: Any) -> memoryview | None:
    """Returns a view of a CPU generator's ``TORCH_HEAD``, words and spare deviates, or None."""
    kind: Any = type(generator)
    offset = _torch_offset(kind)
    size = TORCH_HEAD.size + STATE.size - 4 + _TORCH_TAIL_BYTES
    return None if offset is None else view(generator._cdata + offset, size)


@functools.cache
def _torch_offset(kind: Any) -> int | None:
    probe, seed = kind(), 0x1234_5678
    if not hasattr(probe, "_cdata"):
        return None
    address = probe.manual_seed(seed)._cdata
    offset = bytes(view(address, _SEARCHED_BYTES)).find(struct.pack("Qi", seed, 1))
    known: Any = np.random.RandomState(seed).get_state()  # both fill their words in one way
    expected = bytes(4) + known[1].tobytes()
    found = offset >= 0 and view(address + offset + TORCH_HEAD.size - 4, len(expected)) == expected
    return offset if found else None


class GeneratorSet:
    """Generators that stand behind the global functions: the real ones, or a thread's own."""

    def __init__(self, python: Any, numpy: Any) -> None:
        self.python, self.numpy = python, numpy
        self.row_bits = np.random.MT19937(0)  # what NumPy's draws from during a row
        self._torch = None

    @classmethod
    def private(cls) -> GeneratorSet:
        return cls(random.Random(0), np.random.RandomState(0))

    @property
    def torch(self) -> Any:
        """Torch's generator, or None until torch is imported."""
        if self._torch is None:
            default = getattr(sys.modules.get("torch"), "default_generator", None)
            self._torch = default if self is SHARED or default is None else type(default)()
        return self._torch

    @property
    def views(self) -> tuple[memoryview, memoryview] | None:
        """The views that ``global_views`` describes, but of these generators."""
        found = global_views()
        return found if self is SHARED or not found else self._own_views

    @functools.cached_property
    def _own_views(self) -> tuple[memoryview, memoryview]:
        spare = view(id(self.numpy) + _spare_offset(), SPARE.size)
        return view(id(self.python) + object.__basicsize__, STATE.size), spare


SHARED = GeneratorSet(python, numpy)
