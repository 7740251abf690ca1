"""What the record parsers share. A *channel* collects one feature of every record, end to end.

A parser takes ``records`` (n, 2), each an address and a length, and a table of channels. It notes
in ``sizes`` (channels, n) the bytes that each record added. It starts at record ``first``, and
returns ``(status, record, channel)``. After ``FULL`` it can go on from that record.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mploader.kernels.compiler.bytewise import (
    LINE,
    inlined,
    kernel,
    load,
    move,
    prefetch,
    store,
    stream_line,
    view,
)

FEATURE, MODE, ITEM, ADDRESS, ROOM, USED = range(6)  # the last four in bytes
BYTES, FLOATS, INTEGERS = 1, 2, 3  # as protobuf numbers the lists
LENGTHS, COUNTS = 4, 5  # of each string of bytes; of the values in each step of a feature list
DONE, FULL, TOO_WIDE, MISSING, WRONG_KIND, MALFORMED, BAD_LENGTH, BAD_CHECKSUM = range(0, -8, -1)

_SPREAD = 0x4F6CDD1D  # small, since numba assumes that a product does not overflow
_STREAMED_BYTES = 2048  # from here, most of a copy is whole cache lines
_RECORDS_AHEAD, _BYTES_AHEAD = 4, 1024


@kernel
def _hash(tail: int, length: int) -> int:
    return ((tail ^ tail >> 29 ^ tail >> 48 ^ length) & 0xFFFFFFFF) * _SPREAD >> 24


def name_table(names: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """A hash table for ``find_name``, and the names end to end."""
    table = np.full((4 << len(names).bit_length(), 4), -1, np.int64)
    start = 0
    for number, name in enumerate(names):
        tail = int.from_bytes(name[-8:].rjust(8, b"\0"), "little", signed=True)
        place = _hash.py_func(tail, len(name))
        while table[place % len(table), 0] >= 0:
            place += 1
        table[place % len(table)] = number, tail, len(name), start
        start += len(name)
    return table, np.frombuffer(b"".join(names), np.uint8).copy()


@inlined
def find_name(table: np.ndarray, names: np.ndarray, data: np.ndarray, at: int, stop: int) -> int:
    """The number of the name at ``data[at:stop]``, or -1. ``stop`` is at least 8."""
    length, tail = stop - at, load(data, stop - 8, np.int64)
    if length < 8:
        tail = tail & -1 << 64 - 8 * length if length else 0
    place = _hash(tail, length)
    while True:
        place &= len(table) - 1
        if table[place, 0] < 0:
            return -1
        if table[place, 1] == tail and table[place, 2] == length:
            same = 0
            while same < length - 8 and names[table[place, 3] + same] == data[at + same]:
                same += 1
            if same >= length - 8:
                return table[place, 0]
        place += 1


@inlined
def put_bytes(out: np.ndarray, to: int, data: np.ndarray, at: int, stop: int) -> int:
    """Appends bytes to a channel. Each ``put_`` returns the offset after them, or a status."""
    if stop - at > len(out) - to:
        return FULL
    if stop - at >= _STREAMED_BYTES:
        head = -(int(np.int64(out.ctypes.data)) + to) % LINE
        move(out, to, data, at, head)
        to, at = to + head, at + head
        while stop - at >= LINE:
            prefetch(np.int64(data.ctypes.data) + at + _BYTES_AHEAD)
            stream_line(out, to, data, at)
            to, at = to + LINE, at + LINE
    move(out, to, data, at, stop - at)
    return to + stop - at


@kernel
def put_integer(out: np.ndarray, to: int, size: int, value: int) -> int:
    if size > len(out) - to:
        return FULL
    if size == 8:
        store(out, to, np.int64, value)
    elif np.int32(value) == value:
        store(out, to, np.int32, value)
    else:
        return TOO_WIDE
    return to + size


@kernel
def big_endian(data: np.ndarray, at: int, size: int) -> int:
    value = 0
    for byte in range(at, at + size):
        value = value << 8 | load(data, byte, np.uint8)
    return value


@inlined
def look_ahead(records: np.ndarray, record: int) -> None:
    """Prefetches a later record, since shuffled records lie far apart."""
    ahead = min(record + _RECORDS_AHEAD, len(records) - 1)
    for at in range(0, min(records[ahead, 1], _BYTES_AHEAD) + LINE, LINE):
        prefetch(records[ahead, 0] + at)


@inlined
def commit(channels: np.ndarray, sizes: np.ndarray, record: int) -> None:
    for channel in range(len(channels)):
        channels[channel, USED] += sizes[channel, record]


@kernel
def locate(
    files: np.ndarray, parts: np.ndarray, rows: np.ndarray, step: int, skip: int, out: np.ndarray
) -> int:
    """Fill ``out`` with records. Returns the first that lies outside its file, or -1.

    A row of ``files`` is its first row's number, and the address and size of its bytes and of its
    index. A record's start and stop are ``skip`` entries into its ``step`` of that index.
    """
    for n in range(len(rows)):
        file = parts[n]
        index = view(files[file, 3], files[file, 4])
        at = 8 * ((rows[n] - files[file, 0]) * step + skip)
        if at + 16 > len(index):
            return n
        start, stop = load(index, at, np.int64), load(index, at + 8, np.int64)
        if not 0 <= start <= stop <= files[file, 2]:
            return n
        out[n, 0], out[n, 1] = files[file, 1] + start, stop - start
    return -1
