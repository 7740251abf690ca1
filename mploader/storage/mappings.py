"""Mapped files that may be cut short, or lose their disk, while they are being read.

Such a mapping turns to zeros instead of killing the process (see ``sigbus``), so whoever
has read one must then ask whether it ``has_failed``. ``File.check`` does.
"""

from __future__ import annotations

import itertools
import mmap
import weakref
from types import ModuleType
from typing import BinaryIO

import numpy as np

from mploader.workers import system

MOST_KEPT = 20_000  # for later use, by all readers. The handler's table has room for more in use.
_MOST_COPIED_BYTES = 16 << 20
_owners: dict[int, object] = {}  # by row of the handler's table
_free_rows: list[int] = []
_new_rows = itertools.count()
_handler: ModuleType | None = None  # imported with the first mapping, since that is slow


def mapped(file: BinaryIO, size: int, owner: object) -> np.ndarray:
    """The first ``size`` bytes, read-only and shared with the page cache, with no descriptor."""
    global _handler
    if not size:
        return np.zeros(0, np.uint8)
    from mploader.storage import sigbus

    _handler = sigbus
    guard()
    try:
        row = _free_rows.pop()
    except IndexError:
        row = next(_new_rows)
    if row >= sigbus.MOST_MAPPINGS:
        return _copied(file, size, sigbus.MOST_MAPPINGS)
    try:
        memory = system.map_file(file.fileno(), size, access=mmap.PROT_READ)
    except OSError as error:
        _free_rows.append(row)
        raise OSError(error.errno, error.strerror, file.name) from None
    data = np.frombuffer(memory, np.uint8)
    _owners[row] = owner
    weakref.finalize(memory, _release, row).atexit = False
    start = data.ctypes.data
    sigbus.TABLE[row, sigbus.START] = start
    sigbus.TABLE[row, sigbus.STOP] = start + size + -size % mmap.PAGESIZE
    return data


def _release(row: int) -> None:
    assert _handler
    _handler.TABLE[row, _handler.STOP :] = 0
    del _owners[row]
    _free_rows.append(row)


def _copied(file: BinaryIO, size: int, most: int) -> np.ndarray:
    if size > _MOST_COPIED_BYTES:
        raise OSError(
            f"{file.name} cannot be mapped beside {most:,} other files, which is "
            "the limit. Use smaller batches, or shuffle=Shuffle.FILES."
        )
    file.seek(0)
    return np.frombuffer(file.read(size).ljust(size, b"\0"), np.uint8)


def room() -> int:
    """How many more mappings may be kept. It is negative if some should be let go."""
    return MOST_KEPT - len(_owners)


def guard() -> None:
    """Put the handler in place again. Call this before reading mappings that were made earlier."""
    if _handler:
        _handler.install()


def has_failed(owner: object) -> bool:
    """Whether one of its mappings has turned to zeros."""
    return _handler is not None and owner in map(_owners.get, _handler.failed_rows())
