"""Tells whether the data that cached rows were computed from is still the same."""

from __future__ import annotations

import hashlib
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mploader.storage import change_detection

MISSING = 0  # the stamp of a row whose file has gone
_PIECE_BYTES = 4 << 20
PathOf = Callable[[int], str]


def digest(value: object) -> bytes | None:
    """Returns a hash of the value's pickle, arrays included, or None if it does not pickle."""
    try:
        import xxhash

        hashed: Any = xxhash.xxh3_128()
    except ImportError:
        hashed = hashlib.sha256()
    try:
        _Hasher(hashed.update).dump(value)
    except Exception:  # whatever a third party's ``__reduce__`` raises
        return None
    return bytes(hashed.digest())


class _Hasher(pickle.Pickler):
    """Reads arrays where they lie, since a pickle of one would be a copy."""

    def __init__(self, write: Callable[[Any], None]) -> None:
        self.write = write
        super().__init__(self, 5)

    def reducer_override(self, value: Any) -> Any:
        if type(value) not in (np.ndarray, np.memmap) or value.dtype.hasobject or not value.ndim:
            return NotImplemented
        rows = value.T if value.flags.f_contiguous else value
        step = max(_PIECE_BYTES * len(rows) // max(rows.nbytes, 1), 1)
        for start in range(0, len(rows) if rows.nbytes else 0, step):
            self.write(np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8))
        return tuple, ([value.dtype, value.shape, value.flags.f_contiguous],)


def own_files(source: object) -> list[PathOf]:
    """Return how to find a row's path, for each column whose rows are local files.

    Those are read as they are at the time.
    """
    fields = getattr(source, "fields", None)
    columns = fields.values() if isinstance(fields, dict) else ()
    return [each.path for each in columns if getattr(each, "remote", True) is None]


def stamps(files: Sequence[PathOf], rows: np.ndarray) -> np.ndarray:
    """A number for each row, which differs once one of its files has changed."""

    def stamp(row: int) -> int:
        found = 0
        for path_of in files:
            try:
                state = change_detection.state_of(os.stat(path := path_of(row)))
            except OSError:
                return MISSING
            change_detection.note_read(path, state)
            found = hash((found, state))
        return found | 1

    return np.fromiter(map(stamp, rows.tolist()), np.int64, len(rows))
