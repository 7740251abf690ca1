"""MindRecord's rows parsed into channels (see ``channels``). A row starts with its length."""

from __future__ import annotations

from typing import Any

import numpy as np

from mploader.kernels.compiler.bytewise import (
    fence,
    has_sse4,
    kernel,
    load,
    prefetch,
    spread_signed,
    store,
    view,
)
from mploader.kernels.records.channels import (
    ADDRESS,
    BAD_LENGTH,
    BYTES,
    DONE,
    FEATURE,
    FLOATS,
    FULL,
    INTEGERS,
    ITEM,
    MALFORMED,
    MISSING,
    MODE,
    ROOM,
    TOO_WIDE,
    USED,
    WRONG_KIND,
    big_endian,
    commit,
    find_name,
    look_ahead,
    put_bytes,
    put_integer,
)

PREFIX: Any = np.int64(8)
_MAP, _UNSIGNED, _OTHER = 5, 6, 7  # kinds of MessagePack value, beside the channels' modes


def _width_tables() -> tuple[np.ndarray, np.ndarray]:
    """For each byte of four width codes, a row for ``spread_signed`` and the bytes that it covers:
    -1 if an integer is wider than a lane."""
    widths = 1 << (np.arange(256)[:, None, None] >> np.array([[6], [4], [2], [0]]) & 3)
    byte = np.arange(4)
    shuffles = np.where(byte < widths, widths.cumsum(axis=1) - widths + byte, 0x80)
    signs = np.where(byte == widths - 1, 0x80, 0)
    totals = np.where(widths.max(axis=(1, 2)) > 4, -1, widths.sum(axis=(1, 2)))
    return np.hstack([shuffles, signs]).astype(np.uint8).ravel(), totals.astype(np.int8)


_RULES, _TOTALS = _width_tables()


@kernel
def _put_packed(out: np.ndarray, to: int, size: int, data: np.ndarray, at: int, stop: int) -> int:
    """Unpacks integers that are stored as a count, two bits of width for each, and the values."""
    if stop - at < 4:
        return MALFORMED
    count, codes = big_endian(data, at, np.int64(4)), at + 4
    at = codes + (count + 3 >> 2)
    if count > stop - at:
        return MALFORMED
    if count * size > len(out) - to:
        return FULL
    while count:
        code = load(data, codes, np.uint8)
        total = load(_TOTALS, code, np.int8)
        codes += 1
        if has_sse4() and count >= 4 and total > 0 and stop - at >= 16:
            prefetch(np.int64(data.ctypes.data) + at + 1024)
            spread_signed(out, to, size, data, at, _RULES, code)
            at, to, count = at + total, to + 4 * size, count - 4
            continue
        for _ in range(min(count, 4)):
            width = 1 << (code >> 6 & 3)
            if width > stop - at:
                return MALFORMED
            value = load(data, at + width - 8, np.int64) >> 64 - 8 * width
            to = put_integer(out, to, size, value)
            if to < 0:
                return to
            at, code, count = at + width, code << 2, count - 1
    return to if at == stop else MALFORMED


@kernel
def _length_is_sound(data: np.ndarray) -> bool:
    return len(data) >= PREFIX and load(data, 0, np.int64) == len(data) - PREFIX


@kernel
def parse_blobs(
    spans: np.ndarray, records: np.ndarray, first: int, channels: np.ndarray, sizes: np.ndarray
) -> tuple[int, int, int]:
    """Parses the rows' blob fields. ``spans`` is scratch space with a row of two for each."""
    for record in range(first, len(records)):
        look_ahead(records, record)
        data = view(records[record, 0], records[record, 1])
        if not _length_is_sound(data):
            return BAD_LENGTH, record, 0
        at = PREFIX
        for feature in range(len(spans)):
            length = len(data) - at
            if len(spans) > 1:
                length = big_endian(data, at, PREFIX) if length >= 8 else -1
                at += 8
            if not 0 <= length <= len(data) - at:
                return MALFORMED, record, -1
            spans[feature, 0], spans[feature, 1] = at, at + length
            at += length
        if at != len(data):
            return MALFORMED, record, -1
        for n in range(len(channels)):
            start, stop = spans[channels[n, FEATURE], 0], spans[channels[n, FEATURE], 1]
            out, used = view(channels[n, ADDRESS], channels[n, ROOM]), channels[n, USED]
            if channels[n, MODE] == INTEGERS:
                to = _put_packed(out, used, channels[n, ITEM], data, start, stop)
            elif stop - start & channels[n, ITEM] - 1:
                to = MALFORMED
            else:
                to = put_bytes(out, used, data, start, stop)
            if to < 0:
                return to, record, n
            sizes[n, record] = to - used
        commit(channels, sizes, record)
    fence()
    return DONE, 0, 0


@kernel
def _value(data: np.ndarray, at: int) -> tuple[int, int, int]:
    """A MessagePack scalar or map header: its kind, a number, and the offset after it.

    The number is an integer's value, a map's entries, or the bytes of a float or a string, which
    end at that offset. The kind is 0 if it is broken.
    """
    if at >= len(data):
        return 0, 0, at
    lead, at = load(data, at, np.uint8), at + 1
    kind, size, number = 0, 0, 0
    if lead < 0x80 or lead >= 0xE0:
        kind, number = INTEGERS, load(data, at - 1, np.int8)
    elif lead < 0x90:
        kind, number = _MAP, lead & 15
    elif 0xA0 <= lead < 0xC0:
        kind, number = BYTES, lead & 31
    elif lead == 0xC0:
        kind = _OTHER
    elif 0xC2 <= lead <= 0xC3:
        kind, number = INTEGERS, lead & 1
    elif 0xCA <= lead <= 0xCB:
        kind, number = FLOATS, 4 << lead - 0xCA
    elif 0xCC <= lead <= 0xD3:
        kind, size = INTEGERS, 1 << (lead & 3)
    elif 0xD9 <= lead <= 0xDB:
        kind, size = BYTES, 1 << lead - 0xD9
    elif 0xDE <= lead <= 0xDF:
        kind, size = _MAP, 2 << lead - 0xDE
    if size > len(data) - at:
        return 0, 0, at
    if size:
        number, at = big_endian(data, at, size), at + size
        if 0xD0 <= lead <= 0xD3:
            number = number << 64 - 8 * size >> 64 - 8 * size
        elif number < 0:
            kind = _UNSIGNED
    if kind == BYTES or kind == FLOATS:  # noqa: SIM109
        return (kind, number, at + number) if number <= len(data) - at else (0, 0, at)
    return kind, number, at


@kernel
def _put_value(out: np.ndarray, to: int, mode: int, data: np.ndarray, at: int) -> int:
    """Appends a MessagePack value to its channel. Numbers are written with eight bytes."""
    kind, number, stop = _value(data, at)
    if kind == BYTES and mode == BYTES:
        return put_bytes(out, to, data, stop - number, stop)
    if kind == BYTES or kind == _OTHER or mode == BYTES:  # noqa: SIM109
        return WRONG_KIND
    if len(out) - to < 8:
        return FULL
    real = np.float64(np.uint64(number)) if kind == _UNSIGNED else np.float64(number)
    if kind == FLOATS:
        store(out, to, np.int64, big_endian(data, stop - number, number))
        real = load(out, to, np.float32) if number == 4 else load(out, to, np.float64)
    if mode == FLOATS:
        store(out, to, np.float64, real)
    elif kind == INTEGERS:
        store(out, to, np.int64, number)
    elif abs(real) < 2.0**63 and real == np.int64(real):
        store(out, to, np.int64, real)
    else:
        return TOO_WIDE
    return to + 8


@kernel
def parse_scalars(
    table: np.ndarray,
    names: np.ndarray,
    places: np.ndarray,
    records: np.ndarray,
    first: int,
    channels: np.ndarray,
    sizes: np.ndarray,
) -> tuple[int, int, int]:
    """Parses the rows' scalar fields. ``places`` is scratch space with an entry for each name."""
    for record in range(first, len(records)):
        look_ahead(records, record)
        data = view(records[record, 0], records[record, 1])
        if not _length_is_sound(data):
            return BAD_LENGTH, record, 0
        for feature in range(len(places)):
            places[feature] = -1
        kind, entries, at = _value(data, PREFIX)
        if kind != _MAP:
            return MALFORMED, record, -1
        for _ in range(entries):
            key, length, place = _value(data, at)
            kind, _number, at = _value(data, place)
            if key != BYTES or not kind or kind == _MAP:
                return MALFORMED, record, -1
            feature = find_name(table, names, data, place - length, place)
            if feature >= 0:
                places[feature] = place
        if at != len(data):
            return MALFORMED, record, -1
        for n in range(len(channels)):
            if places[channels[n, FEATURE]] < 0:
                return MISSING, record, n
            out, used = view(channels[n, ADDRESS], channels[n, ROOM]), channels[n, USED]
            to = _put_value(out, used, channels[n, MODE], data, places[channels[n, FEATURE]])
            if to < 0:
                return to, record, n
            sizes[n, record] = to - used
        commit(channels, sizes, record)
    fence()
    return DONE, 0, 0


@kernel
def scan(address: int, at: int, stop: int, spans: np.ndarray) -> int:
    """Fill ``spans`` with the rows from ``at``. Returns how many of them end by ``stop``."""
    data = view(address, stop)
    for row in range(len(spans)):
        length = load(data, at, np.int64) if stop - at >= PREFIX else -1
        if not 0 <= length <= stop - at - PREFIX:
            return row
        spans[row, 0] = at
        spans[row, 1] = at = at + PREFIX + length
    return len(spans)


@kernel
def pack_integers(
    values: np.ndarray, bounds: np.ndarray, out: np.ndarray, ends: np.ndarray
) -> None:
    """Row ``n`` is ``values[bounds[n]:bounds[n + 1]]``, and ends in ``out`` at ``ends[n]``.

    ``out`` starts as zeros.
    """
    to: Any = 0
    for row in range(len(ends)):
        count, codes = bounds[row + 1] - bounds[row], to + 4
        for byte in range(4):
            out[to + byte] = count >> 24 - 8 * byte & 255
        to = codes + (count + 3 >> 2)
        for n in range(count):
            value = values[bounds[row] + n]
            size = value ^ value >> 63
            code = int(size >= 1 << 7) + int(size >= 1 << 15) + int(size >= 1 << 31)
            out[codes + (n >> 2)] |= code << 6 - 2 * (n & 3)
            for byte in range(1 << code):
                out[to + byte] = value >> 8 * byte & 255
            to += 1 << code
        ends[row] = to
