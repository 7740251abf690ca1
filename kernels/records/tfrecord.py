"""TFRecord's framing, and ``Example`` or ``SequenceExample`` parsed into ``channels``."""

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
    COUNTS,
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
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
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
def _measure(data: np.ndarray, at: int, stop: int, with_numbers: bool) -> tuple[int, int]:
    """The kind of a ``Feature``'s list, or 0, and how many strings or numbers it holds."""
    kind = count = 0
    while at < stop:
        outer, item, at = field(data, at, stop)
        if outer & 7 != _DELIMITED or outer >> 3 > INTEGERS:
            continue
        kind = outer >> 3
        while item < at and (with_numbers or kind == BYTES):
            tag, start, item = field(data, item, at)
            if tag >> 3 != 1:
                continue
            if kind == INTEGERS:
                for byte in range(start, item):
                    count += load(data, byte, np.uint8) < 128
            else:
                count += 1 if kind == BYTES else item - start >> 2
    return kind, count


@inlined
def _next_step(data: np.ndarray, at: int, stop: int, is_list: bool) -> tuple[int, int, int]:
    """As ``field``, for the next ``Feature`` of a feature list, or for a lone one."""
    if is_list:
        return field(data, at, stop)
    return _FIRST, at, stop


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
    first_list: int,
    optional: np.ndarray,
    spans: np.ndarray,
    records: np.ndarray,
    first: int,
    channels: np.ndarray,
    sizes: np.ndarray,
) -> tuple[int, int, int]:
    """Parses records into channels.

    A feature's number is that of its name, and a feature list's is ``first_list`` more. For each
    number, ``optional`` says if it may be absent, and ``spans`` is scratch space of two integers.
    """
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
            is_list = tag == _SECOND and len(spans) > first_list
            while (tag == _FIRST or is_list) and item < at:
                inner, start, item = field(data, item, at)
                if inner and inner != _FIRST:
                    continue
                name, name_stop, value, value_stop = entry(data, start, item)
                if not inner or name < 0:
                    return MALFORMED, record, -1
                feature = find_name(table, names, data, name, name_stop)
                if feature >= 0:
                    feature += first_list * is_list
                    spans[feature, 0], spans[feature, 1] = value, value_stop
        for n in range(len(channels)):
            feature, mode = channels[n, FEATURE], channels[n, MODE]
            at, stop = spans[feature, 0], spans[feature, 1]
            if at < 0 and not optional[feature]:
                return MISSING, record, n
            out, used = view(channels[n, ADDRESS], channels[n, ROOM]), channels[n, USED]
            to = used
            while 0 <= at < stop and to >= 0:
                tag, start, at = _next_step(data, at, stop, feature >= first_list)
                if tag != _FIRST:
                    to = to if tag else MALFORMED
                elif mode == COUNTS:
                    to = put_integer(out, to, channels[n, ITEM], _measure(data, start, at, True)[1])
                else:
                    to = _put_feature(out, to, mode, channels[n, ITEM], data, start, at)
            if to < 0:
                return to, record, n
            sizes[n, record] = to - used
        commit(channels, sizes, record)
    fence()
    return DONE, 0, 0


@kernel
def survey(records: np.ndarray, checksums: bool, seen: np.ndarray, found: np.ndarray) -> int:
    """Describe each feature that is unlike all before it, and return their number.

    A row of ``found`` is the address and length of a name, whether it is a feature list, its kind,
    and whether it has several strings at once. It stops when that is full. ``seen`` is a hash
    table, at first of zeros, whose length is a power of two. Damaged records are passed over.
    """
    count = 0
    for record in range(len(records)):
        data = view(records[record, 0], records[record, 1])
        at, stop, is_verified = HEADER, len(data) - TRAILER, False
        while at < stop:
            tag, item, at = field(data, at, stop)
            while tag in (_FIRST, _SECOND) and item < at:
                inner, start, item = field(data, item, at)
                name, name_stop, value, value_stop = entry(data, start, item)
                if inner != _FIRST or name < 0:
                    continue
                kind, several = 0, False
                while value < value_stop:
                    _, start, value = _next_step(data, value, value_stop, tag == _SECOND)
                    own, strings = _measure(data, start, value, False)
                    kind, several = kind or own, several or strings > 1
                key = np.uint64(tag << 8 | kind << 1 | several) * _SPREAD
                for byte in range(name, name_stop):
                    key = (
                        key ^ key >> np.uint64(32) ^ np.uint64(load(data, byte, np.uint8))
                    ) * _SPREAD
                slot = np.int64(key >> np.uint64(40)) & len(seen) - 1
                while seen[slot] and seen[slot] != key:
                    slot = slot + 1 & len(seen) - 1
                if seen[slot]:
                    continue
                if not is_verified and verify_record(data, checksums):
                    item = at = stop
                    break
                seen[slot], is_verified = key, True
                found[count, 0], found[count, 1] = records[record, 0] + name, name_stop - name
                found[count, 2], found[count, 3], found[count, 4] = tag == _SECOND, kind, several
                count += 1
                if count == len(found):
                    return count
    return count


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
