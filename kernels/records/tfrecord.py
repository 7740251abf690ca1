"""TFRecord's framing, and ``tf.train.Example`` parsed into channels (see ``channels``)."""

from __future__ import annotations

import numpy as np

from mploader.kernels.compiler.bytewise import (
    fence,
    has_sse4,
    inlined,
    kernel,
    load,
    spread_varints,
    store,
    top_bits,
    view,
)
from mploader.kernels.records.channels import (
    ADDRESS,
    BAD_CHECKSUM,
    BAD_LENGTH,
    BYTES,
    DONE,
    FEATURE,
    FLOATS,
    FULL,
    INTEGERS,
    ITEM,
    LENGTHS,
    MALFORMED,
    MISSING,
    MODE,
    ROOM,
    USED,
    WRONG_KIND,
    commit,
    find_name,
    look_ahead,
    put_bytes,
    put_integer,
)
from mploader.kernels.records.checksums import masked_crc

HEADER, TRAILER = np.int64(12), np.int64(4)
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_FIRST, _SECOND = 1 << 3 | _DELIMITED, 2 << 3 | _DELIMITED  # tags
_HISTORY = 3  # bytes of a varint that may lie before the eight in which it ends
_SLOW_RUN = 64  # bytes read one at a time after a long varint, since more tend to follow


def _varint_tables() -> tuple[np.ndarray, np.ndarray]:
    """For each pattern of 3 + 8 continuation bits, a shuffle that gives each varint ending in the
    eight bytes a lane, and their number: -1 if one is longer than a lane."""
    patterns = np.arange(1 << _HISTORY + 8)
    shuffles = np.full((len(patterns), 9, 4), 0x80, np.uint8)
    counts, length, too_long = np.zeros((3, len(patterns)), np.int64)
    for byte in range(_HISTORY + 8):
        shuffles[patterns, counts, length % 4] = byte
        goes_on = patterns >> byte & 1
        length = (length + 1) * goes_on
        too_long |= length > _HISTORY
        if byte < _HISTORY:
            shuffles[goes_on == 0] = 0x80
        else:
            counts += 1 - goes_on
    return shuffles[:, :8].flatten(), np.where(too_long, -1, counts).astype(np.int8)


_SHUFFLES, _COUNTS = _varint_tables()


@inlined
def _varint(data: np.ndarray, at: int, stop: int) -> tuple[int, int]:
    """Returns a varint and the offset after it, which is past ``stop`` if it is bad."""
    if at < stop and load(data, at, np.int8) >= 0:  # as tags and most lengths are
        return load(data, at, np.uint8), at + 1
    value = shift = 0
    while at < stop and shift < 70:
        byte = load(data, at, np.uint8)
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
        if byte < 128:
            return value, at
    return 0, stop + 1


@inlined
def field(data: np.ndarray, at: int, stop: int) -> tuple[int, int, int]:
    """The tag of the field at ``at``, and the span of its content. A broken one has tag 0."""
    tag, at = _varint(data, at, stop)
    wire, length = tag & 7, -1
    if wire == _DELIMITED:
        length, at = _varint(data, at, stop)
    elif wire == _VARINT:
        length = _varint(data, at, stop)[1] - at
    elif wire == _FIXED32:
        length = 4
    elif wire == _FIXED64:
        length = 8
    if tag < 8 or not 0 <= length <= stop - at:
        return 0, stop, stop
    return tag, at, at + length


@inlined
def entry(data: np.ndarray, at: int, stop: int) -> tuple[int, int, int, int]:
    """The spans of the name and of the ``Feature`` in an entry of the map. -1s if it is broken."""
    name = name_stop = value = value_stop = at
    while at < stop:
        tag, start, at = field(data, at, stop)
        if tag == _FIRST:
            name, name_stop = start, at
        elif tag == _SECOND:
            value, value_stop = start, at
        elif not tag:
            return -1, -1, -1, -1
    return name, name_stop, value, value_stop


@kernel
def _put_varints(out: np.ndarray, to: int, size: int, data: np.ndarray, at: int, stop: int) -> int:
    if at < stop and load(data, stop - 1, np.uint8) >= 128:
        return MALFORMED
    last, last_to = min(stop - 1, len(data) - 16 + _HISTORY), len(out) - 8 * size
    while at < stop:
        if has_sse4():
            pattern, began = 0, at
            while at <= last and to <= last_to:
                tops, beyond = top_bits(data, at), 0
                if stop - at < 8:  # each byte past the end counts as a varint, to be taken back
                    tops, beyond = tops & (1 << stop - at) - 1, 8 - (stop - at)
                pattern = pattern >> 8 | tops << _HISTORY
                count = load(_COUNTS, pattern, np.int8)
                if count < 0:
                    break
                spread_varints(out, to, size, data, at - _HISTORY, _SHUFFLES, pattern)
                at, to = at + 8 - beyond, to + (count - beyond) * size
            while at > began and load(data, at - 1, np.uint8) >= 128:
                at -= 1
        pause = min(at + _SLOW_RUN, stop)
        while at < pause:
            value, at = _varint(data, at, stop)
            to = put_integer(out, to, size, value) if at <= stop else MALFORMED
            if to < 0:
                return to
    return to


@inlined
def _put_feature(
    out: np.ndarray, to: int, mode: int, size: int, data: np.ndarray, at: int, stop: int
) -> int:
    while at < stop:
        kind, item, at = field(data, at, stop)
        if not kind:
            return MALFORMED
        if kind & 7 != _DELIMITED or kind >> 3 > INTEGERS:
            continue
        if kind >> 3 != (BYTES if mode == LENGTHS else mode):
            return WRONG_KIND
        while item < at:
            tag, start, item = field(data, item, at)
            if tag >> 3 > 1:
                continue
            if mode == INTEGERS and (tag == _FIRST or tag == 8 | _VARINT):
                to = _put_varints(out, to, size, data, start, item)
            elif mode == FLOATS and (tag == _FIRST or tag == 8 | _FIXED32):
                to = MALFORMED if item - start & 3 else put_bytes(out, to, data, start, item)
            elif tag != _FIRST:
                to = MALFORMED
            elif mode == BYTES:
                to = put_bytes(out, to, data, start, item)
            else:
                to = put_integer(out, to, size, item - start)
            if to < 0:
                return to
    return to


@kernel
def _length_is_sound(data: np.ndarray, at: int) -> bool:
    return masked_crc(data, at, at + 8) == load(data, at + 8, np.uint32)


@kernel
def verify_record(data: np.ndarray, checksums: bool) -> int:
    stop = len(data) - TRAILER
    if (
        stop < HEADER
        or load(data, 0, np.int64) != stop - HEADER
        or not _length_is_sound(data, np.int64(0))
    ):
        return BAD_LENGTH
    if checksums and masked_crc(data, HEADER, stop) != load(data, stop, np.uint32):
        return BAD_CHECKSUM
    return DONE


@kernel
def parse(
    table: np.ndarray,
    names: np.ndarray,
    checksums: bool,
    spans: np.ndarray,
    records: np.ndarray,
    first: int,
    channels: np.ndarray,
    sizes: np.ndarray,
) -> tuple[int, int, int]:
    """Parses records into channels. ``spans`` is scratch space with a row of two for each name."""
    for record in range(first, len(records)):
        look_ahead(records, record)
        data = view(records[record, 0], records[record, 1])
        status = verify_record(data, checksums)
        if status:
            return status, record, 0
        for feature in range(len(spans)):
            spans[feature, 0] = -1
        at, stop = HEADER, len(data) - TRAILER
        while at < stop:
            tag, item, at = field(data, at, stop)
            if not tag:
                return MALFORMED, record, -1
            while tag == _FIRST and item < at:
                inner, start, item = field(data, item, at)
                if inner and inner != _FIRST:
                    continue
                name, name_stop, value, value_stop = entry(data, start, item)
                if not inner or name < 0:
                    return MALFORMED, record, -1
                feature = find_name(table, names, data, name, name_stop)
                if feature >= 0:
                    spans[feature, 0], spans[feature, 1] = value, value_stop
        for n in range(len(channels)):
            start, stop = spans[channels[n, FEATURE], 0], spans[channels[n, FEATURE], 1]
            if start < 0:
                return MISSING, record, n
            out, used = view(channels[n, ADDRESS], channels[n, ROOM]), channels[n, USED]
            to = _put_feature(out, used, channels[n, MODE], channels[n, ITEM], data, start, stop)
            if to < 0:
                return to, record, n
            sizes[n, record] = to - used
        commit(channels, sizes, record)
    fence()
    return DONE, 0, 0


@kernel
def scan(address: int, size: int, at: int, ends: np.ndarray) -> tuple[int, int]:
    """Note where the records from ``at`` end, which for the last may be past the data.

    Returns a status and their number. It stops at a header that is not whole.
    """
    data = view(address, size)
    for count in range(len(ends)):
        if size - at < HEADER:
            return DONE, count
        length = load(data, at, np.int64)
        if not _length_is_sound(data, at) or not 0 <= length < 1 << 60:
            return BAD_LENGTH, count
        ends[count] = at = at + HEADER + length + TRAILER
    return FULL, len(ends)


@kernel
def seal(data: np.ndarray) -> None:
    """Fill in the checksums of whole records that lie end to end."""
    at = np.int64(0)
    while at < len(data):
        stop = at + HEADER + load(data, at, np.int64)
        store(data, at + 8, np.uint32, masked_crc(data, at, at + 8))
        store(data, stop, np.uint32, masked_crc(data, at + HEADER, stop))
        at = stop + TRAILER


@kernel
def pack_varints(values: np.ndarray, bounds: np.ndarray, out: np.ndarray, ends: np.ndarray) -> None:
    """Row ``n`` is ``values[bounds[n]:bounds[n + 1]]``, and ends in ``out`` at ``ends[n]``."""
    to = 0
    for row in range(len(ends)):
        for at in range(bounds[row], bounds[row + 1]):
            value = values[at]
            while not 0 <= value < 128:
                out[to] = value & 127 | 128
                value, to = value >> 7 & (1 << 57) - 1, to + 1
            out[to] = value
            to += 1
        ends[row] = to


@kernel
def find_header(address: int, size: int, at: int) -> int:
    """The first offset from ``at`` that holds a sound length, or -1."""
    data = view(address, size)
    for start in range(at, size - HEADER + 1):
        if 0 <= load(data, start, np.int64) < 1 << 60 and _length_is_sound(data, start):
            return start
    return -1
