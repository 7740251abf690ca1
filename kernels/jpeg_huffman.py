"""Reads the coefficients of a baseline JPEG scan, from its start or from a mark.

A *unit* is the standard's MCU: the few blocks, of all components, that cover 8 or 16 pixels each
way. A *mark* is one word with all that is needed to start reading at a unit: the position in bits,
and each component's last DC value.

Most lookups give two whole coefficients, signs and runs included, and nothing branches on them
until the block ends. Whatever a sound scan would not hold stops the reading.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, register_jitable

from mploader.kernels.jit import kernel
from mploader.kernels.vectors import BYTES, I32, I64, Emitter, built_from, ir

# A table is bytes. These five parts have an entry for each value of the next few bits: how many of
# them it takes, the steps to its first and to its last coefficient, and the two values.
MOST_BITS = 12
_TAKEN, _FIRST_STEP, _STEP, _FIRST, _SECOND, _ALONE = (n * (4096 + 64) for n in range(6))
_ENDS, _UNLISTED = 64, 128  # added to a step: the block ends, or the entry says nothing
# The rest finds one symbol: a short code's by its bits, and another's among the table's own lists.
_SHORT_BITS = 9
_LENGTH, _SYMBOL, _LISTS = (_ALONE + 4096 + (n << _SHORT_BITS) for n in range(3))
TABLE_BYTES = _LISTS + 16 + 256

SLACK_BYTES = 4096  # after a stream: more than any one unit can take
POSITION, UNIT, PREDICTIONS = range(3)  # of a reader's state, which has three of the last
COMPONENT, DC_TABLE, AC_TABLE, AC_BITS, LEFT, TOP = range(6)  # columns for each block of a unit
_DC_BITS = 11
_DC_BIAS = 1 << _DC_BITS - 1
ZIGZAG = np.array(
    sorted(range(64), key=lambda i: (s := i // 8 + i % 8, i if s % 2 else -i)), np.uint8
)

_u = np.uint64  # an index of this type is not tested for being negative
inlined = register_jitable(_nrt=False, forceinline=True)


@intrinsic
def _word(_, stream, at):  # type: ignore[no-untyped-def]
    """Eight bytes, the first one highest."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        e = Emitter(context, b)
        return b.bswap(e.load(I64, e.address(stream, *values, 8)))

    return types.uint64(stream, types.int64), generate


@intrinsic
def _copy_to_escape(_, source, at, target, to):  # type: ignore[no-untyped-def]
    """Copy 32 bytes, and return how many of them come before any 0xFF."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        e = Emitter(context, b)
        run = e.load(BYTES, e.address(source, *values[:2], 32))
        e.store(run, e.address(target, *values[2:], 32))
        found = b.bitcast(b.icmp_signed("==", run, BYTES(-1)), I32)
        return b.zext(b.cttz(found, ir.IntType(1)(0)), I64)

    return types.int64(source, types.int64, target, types.int64), generate


@built_from(Emitter)
def unescape(scan, stream, restarts):  # type: ignore[no-untyped-def]
    """Copy ``scan`` to ``stream``, which is no shorter, without the zero after each 0xFF.

    Returns the bytes before the end of the image, or -1 unless that is the only marker but for
    exactly ``restarts`` restart markers. Those are kept.
    """
    at = to = 0
    while at + 1 < len(scan):
        while at + 32 < len(scan):
            plain = _copy_to_escape(scan, at, stream, to)
            if plain < 32:
                at, to = at + plain, to + plain
                break
            at, to = at + 32, to + 32
        stream[to] = byte = scan[at]
        at, to = at + 1, to + 1
        if byte == 0xFF and at < len(scan):
            if scan[at] == 0:
                at += 1
            elif scan[at] & 0xF8 == 0xD0:
                restarts -= 1
            else:
                return to - 1 if scan[at] == 0xD9 and restarts == 0 else -1
    return -1


@inlined
def _fill(table, start, count, value):  # type: ignore[no-untyped-def]
    for at in range(count):
        table[_u(start + at)] = value


@kernel
def build_table(lists, bits, table):  # type: ignore[no-untyped-def]
    """Fill ``table`` from a DHT segment's 16 counts and its symbols. False if they are no code.

    ``bits`` are looked up at a time in an AC table. It is 0 for a DC table.
    """
    for at in range(len(lists)):
        table[_LISTS + at] = lists[at]
    _fill(table, _LENGTH, 1 << _SHORT_BITS, 0)
    _fill(table, _ALONE, 1 << bits, 0)
    code, listed = 0, 16
    for length in range(1, 17):
        for _ in range(lists[length - 1]):
            if listed == len(lists) or code + 1 >= 1 << length:
                return False
            symbol = np.int64(lists[listed])
            run, size = symbol >> 4, symbol & 15
            if run and not bits:
                return False
            if length <= _SHORT_BITS:
                span = 1 << _SHORT_BITS - length
                _fill(table, _LENGTH + code * span, span, length)
                _fill(table, _SYMBOL + code * span, span, symbol)
            if length + size <= bits and size < 8:
                span = 1 << bits - length - size
                for raw in range(1 << size):
                    first = (code << size | raw) * span
                    value = raw if 2 * raw >> size else raw + 1 - (1 << size)
                    for at in range(first, first + span):
                        table[_u(_ALONE + at)] = length + size
                        table[_u(_FIRST_STEP + at)] = run + 1 if size or run == 15 else 0
                        table[_u(_FIRST + at)] = value
            code, listed = code + 1, listed + 1
        code *= 2

    for at in range(1 << bits):
        taken, step = np.int64(table[_u(_ALONE + at)]), np.int64(table[_u(_FIRST_STEP + at)])
        after = at << taken & (1 << bits) - 1
        more, further = np.int64(table[_u(_ALONE + after)]), table[_u(_FIRST_STEP + after)]
        pair = (step > 0) & (more > 0) & (taken + more <= bits)
        last = step + (further if further else _ENDS) if pair else step if step else _ENDS
        table[_u(_TAKEN + at)] = taken + more if pair else taken
        table[_u(_STEP + at)] = last if taken else _UNLISTED
        table[_u(_SECOND + at)] = table[_u(_FIRST + (after if pair else at))]
    return True


@inlined
def _filled(stream, ahead, at, count):  # type: ignore[no-untyped-def]
    """``ahead`` starts with the ``count`` bits before the byte ``at``. Makes them 56 or more."""
    return ahead | _word(stream, at) >> _u(count), at + (63 - count >> 3), count | 56


@inlined
def _next_symbol(table, ahead):  # type: ignore[no-untyped-def]
    """Its run, its value and its bits. The run is -1 if there is no such code."""
    short = np.int64(ahead >> _u(64 - _SHORT_BITS))
    length, symbol = np.int64(table[_u(_LENGTH + short)]), np.int64(table[_u(_SYMBOL + short)])
    if not length:
        first, listed = 0, _LISTS + 16
        while True:
            if length == 16:
                return -1, 0, 0
            count = np.int64(table[_u(_LISTS + length)])
            length += 1
            place = np.int64(ahead >> _u(64 - length)) - first
            if place < count:
                symbol = np.int64(table[_u(listed + place)])
                break
            first, listed = 2 * (first + count), listed + count
    size, rest = symbol & 15, ahead << _u(length)
    raw = np.int64(rest >> _u(1) >> _u(63 - size))
    return symbol >> 4, raw + (~np.int64(rest) >> 63 & 1 - (1 << size)), length + size


@inlined
def _read_ac(stream, ahead, at, count, table, shift, block):  # type: ignore[no-untyped-def]
    """Write a block's other 63 coefficients where they are not zero. ``at`` is -1 if it fails."""
    k = 0
    while k < 63:
        ahead, at, count = _filled(stream, ahead, at, count)
        for _ in range(4):
            entry = np.int64(ahead >> shift)
            step, taken = np.int64(table[_u(_STEP + entry)]), np.int64(table[_u(_TAKEN + entry)])
            first = k + np.int64(table[_u(_FIRST_STEP + entry)])
            if k + step >= 63:
                break
            k += step
            block[ZIGZAG[_u(first)]] = np.int8(table[_u(_FIRST + entry)])
            block[ZIGZAG[_u(k)]] = np.int8(table[_u(_SECOND + entry)])
            ahead, count = ahead << _u(taken), count - taken
        else:
            continue
        if step & _ENDS and first < 63:
            block[ZIGZAG[_u(max(first, k + 1))]] = np.int8(table[_u(_FIRST + entry)])
            return ahead << _u(taken), at, count - taken
        ahead, at, count = _filled(stream, ahead, at, count)
        run, value, taken = _next_symbol(table, ahead)
        ahead, count = ahead << _u(taken), count - taken
        if not value and 0 <= run < 15:
            break
        k += run + 1
        if run < 0 or k > 63:
            return ahead, -1, count
        block[ZIGZAG[_u(k)]] = value
    return ahead, at, count


@inlined
def seek(state, marks, every, unit):  # type: ignore[no-untyped-def]
    """Move to the last mark that is not after ``unit``, unless that is a step back."""
    if unit - unit % every > state[UNIT]:
        mark = marks[unit // every]
        state[POSITION], state[UNIT] = mark >> 3 * _DC_BITS & (1 << 31) - 1, unit - unit % every
        for component in range(3):
            state[PREDICTIONS + component] = (mark >> component * _DC_BITS) % (
                2 * _DC_BIAS
            ) - _DC_BIAS


@register_jitable(_nrt=False)
def read_units(stream, tables, blocks, interval, marks, every, state, stop, out, to, stride):  # type: ignore[no-untyped-def]
    """Read on to the unit ``stop``, noting a mark at ``every`` so many. False if it is unsound.

    ``stream`` ends with ``SLACK_BYTES`` that are not the scan's. ``interval`` is that of restarts.
    Blocks go to rows of ``out``, which must hold zeros, from ``to`` on and ``stride`` apart.
    """
    position, unit, end = state[POSITION], state[UNIT], 8 * (len(stream) - SLACK_BYTES)
    marked, restart = (unit + every - 1) // every, max((unit + interval - 1) // interval, 1)
    while unit < stop and position <= end:
        if unit == marked * every:
            mark = position
            for component in range(2, -1, -1):
                mark = mark << _DC_BITS | state[PREDICTIONS + component] + _DC_BIAS
            marks[marked], marked = mark, marked + 1
        if unit == restart * interval:
            at = position + 7 >> 3
            if stream[at] != 0xFF or stream[at + 1] != 0xD0 + (restart - 1 & 7):
                return False
            position, restart = 8 * at + 16, restart + 1
            state[PREDICTIONS] = state[PREDICTIONS + 1] = state[PREDICTIONS + 2] = 0
        ahead, at, count = _filled(stream, _u(0), position >> 3, 0)
        ahead, count = ahead << _u(position & 7), count - (position & 7)
        for b in range(len(blocks)):
            ahead, at, count = _filled(stream, ahead, at, count)
            run, value, taken = _next_symbol(tables[_u(blocks[b, DC_TABLE])], ahead)
            value += state[_u(PREDICTIONS + blocks[b, COMPONENT])]
            if run or not -_DC_BIAS <= value < _DC_BIAS:
                return False
            block = out[_u(to)]
            state[_u(PREDICTIONS + blocks[b, COMPONENT])] = block[0] = value
            table, shift = tables[_u(blocks[b, AC_TABLE])], _u(64 - blocks[b, AC_BITS])
            ahead, count = ahead << _u(taken), count - taken
            ahead, at, count = _read_ac(stream, ahead, at, count, table, shift, block)
            if at < 0:
                return False
            to += stride
        position, unit = 8 * at - count, unit + 1
    state[POSITION], state[UNIT] = position, unit
    return position <= end
