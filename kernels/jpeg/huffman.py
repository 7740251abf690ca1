"""Reads the coefficients of a baseline JPEG scan, from its start or from a mark.

A *unit* is the standard's MCU: the few blocks, of all components, that cover 8 or 16 pixels each
way. A *mark* is one word with all that is needed to start reading at a unit: the position in bits,
and each component's last DC value.

Most lookups give two coefficients, and nothing branches on them until the block ends. Only the
last one's code and sign need lie in the bits that are looked up: its value is all the bits taken,
plus a bias from the table. Whatever a sound scan would not hold stops the reading.
"""

from __future__ import annotations

import numpy as np
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, register_jitable

from mploader.kernels.compiler.bytewise import Values
from mploader.kernels.compiler.vectors import BYTES, I32, I64, Emitter, ir

# A table has a word for each value of the next few bits. These are the shifts of its bytes: the
# bits taken, the steps to the last coefficient and to the first, the first's value, the bits that
# it takes alone, and those that decide the entry. The bias has the last two.
_TAKEN, _STEP, _FIRST_STEP, _FIRST, _ALONE, _DECIDING, _BIAS = range(0, 56, 8)
_MOST_TAKEN = 18  # so three lookups need no more than 56 bits
_ENDS, _UNLISTED = 128, 255  # as steps: the block ends, or the entry says nothing
# After those comes each code: the first 16-bit value past it, its length and its symbol. Last
# come those words again, by their next nine bits, for the codes that begin with seven ones.
MOST_BITS, DC_LOOKUP_BITS = 11, 8
_CODES, _LONG = 1 << MOST_BITS, (1 << MOST_BITS) + 257
_SEVEN_ONES = 0xFE00
TABLE_WORDS = _LONG + 512

SLACK_BYTES = 4096  # after a stream: more than any one unit can take
POSITION, UNIT, PREDICTIONS = range(3)  # of a reader's state, which has three of the last
COMPONENT, DC_TABLE, AC_TABLE, AC_BITS, LEFT, TOP = range(6)  # columns for each block of a unit
_DC_BITS = 11
_DC_BIAS = 1 << _DC_BITS - 1
ZIGZAG = sorted(range(64), key=lambda i: (s := i // 8 + i % 8, i if s % 2 else -i))
# A step past a block's end writes where its DC value is about to go, which spares a test.
_PLACES = np.array(ZIGZAG + [0] * _UNLISTED, np.uint8)

_u = np.uint64  # an index of this type is not tested for being negative
inlined = register_jitable(_nrt=False, forceinline=True)


@intrinsic
def _word(_, stream, at):  # type: ignore[no-untyped-def]
    """Loads eight bytes as a big-endian integer."""

    def generate(
        context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        e = Emitter(context, b)
        return b.bswap(e.load(I64, e.address(stream, values[0], values[1], 8)))

    return types.uint64(stream, types.int64), generate


@intrinsic
def _copy_to_escape(_, source, at, target, to):  # type: ignore[no-untyped-def]
    """Copy 32 bytes, and return how many of them come before any 0xFF."""

    def generate(
        context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        e = Emitter(context, b)
        run = e.load(BYTES, e.address(source, values[0], values[1], 32))
        e.store(run, e.address(target, values[2], values[3], 32))
        found = b.bitcast(b.icmp_signed("==", run, BYTES(-1)), I32)
        return b.zext(b.cttz(found, ir.IntType(1)(0)), I64)

    return types.int64(source, types.int64, target, types.int64), generate


@inlined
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
def _fill(table, start, stop, value):  # type: ignore[no-untyped-def]
    for at in range(start, stop):
        table[_u(at)] = value


@inlined
def _long_entry(code):  # type: ignore[no-untyped-def]
    return _LONG + max(code - _SEVEN_ONES, 0)


@inlined
def build_table(lists, is_ac, bits, table, spare):  # type: ignore[no-untyped-def]
    """Fill ``table`` from a DHT segment's 16 counts and its symbols. False if they are no code.

    ``spare`` is scratch space of the same size.
    """
    _fill(table, 0, 1 << bits, _UNLISTED << _STEP | _UNLISTED << _FIRST_STEP | 99 << _DECIDING)
    start = listed = 0  # the code, in the highest of 16 bits
    for length in range(1, 17):
        for _ in range(lists[length - 1]):
            stop = start + (1 << 16 - length)
            if 16 + listed == len(lists) or stop > 0xFFFF or not (is_ac or lists[16 + listed] < 16):
                return False
            symbol = np.int64(lists[16 + listed])
            run, size = symbol >> 4, symbol & 15
            table[_CODES + listed] = described = stop << 16 | length << 8 | symbol
            _fill(table, _long_entry(start), _long_entry(stop), described)
            taken, deciding = length + size, length + (size > 0)
            if deciding <= bits and taken <= _MOST_TAKEN:
                step = run + 1 if size or run == 15 else _ENDS
                entry = taken | taken << _ALONE | deciding << _DECIDING
                entry |= step << _STEP | step << _FIRST_STEP
                # The first half of its entries have the sign of a negative value.
                low, high = start >> 16 - bits, stop >> 16 - bits
                bias = -(start >> 16 - length << size)
                _fill(table, low, low + high >> 1, entry | bias + 1 - (1 << size) << _BIAS)
                _fill(table, low + high >> 1, high, entry | bias << _BIAS)
            start, listed = stop, listed + 1
    table[_CODES + listed] = 1 << 32
    _fill(table, _long_entry(start), TABLE_WORDS, 0)
    if is_ac:
        _pair_up(table, bits, spare)
    return True


@inlined
def _pair_up(table, bits, singles):  # type: ignore[no-untyped-def]
    """Give each entry a second symbol, if its bits decide one."""
    for at in range(1 << bits):
        singles[_u(at)] = table[_u(at)]
    for at in range(1 << bits):
        one = singles[_u(at)]
        taken, step = one & 255, one >> _STEP & 255
        other = singles[_u(at << taken & (1 << bits) - 1)]
        more = other & 255
        if (
            step < _ENDS
            and taken + (other >> _DECIDING & 255) <= bits
            and taken + more <= _MOST_TAKEN
        ):
            known = at >> bits - taken
            value = np.int16(known + (one >> _BIAS))
            if -128 <= value < 128:
                entry = taken + more | step + (other >> _STEP & 255) << _STEP | step << _FIRST_STEP
                entry |= (value & 255) << _FIRST | taken << _ALONE
                table[_u(at)] = entry | (other >> _BIAS) - (known << more) << _BIAS


@inlined
def _filled(stream, ahead, at, count):  # type: ignore[no-untyped-def]
    """``ahead`` starts with the ``count`` bits before the byte ``at``. Makes them 56 or more."""
    return ahead | _word(stream, at) >> _u(count), at + (63 - count >> 3), count | 56


@inlined
def _value(ahead, entry):  # type: ignore[no-untyped-def]
    """Returns the coefficient that the last symbol of a table's entry stands for."""
    return np.int16(np.int64(ahead >> _u(-entry & 63)) + (entry >> _BIAS))


@inlined
def _long_symbol(table, ahead):  # type: ignore[no-untyped-def]
    """Decodes a code too long for the table to its run, value and bits. The run is -1 if bad."""
    front, listed = np.int64(ahead >> _u(48)), np.int64(_CODES)
    if front >= _SEVEN_ONES:
        listed = _LONG + front - _SEVEN_ONES
    else:
        while table[_u(listed)] >> 16 <= front:
            listed += 1
    code = table[_u(listed)]
    length, size = code >> 8 & 255, code & 15
    rest = ahead << _u(length)
    value = np.int64(rest >> _u(1) >> _u(63 - size)) + (~np.int64(rest) >> 63 & 1 - (1 << size))
    return code >> 4 & 15 if length else -1, value, length + size


@inlined
def _read_ac(stream, ahead, at, count, table, shift, block, wanted):  # type: ignore[no-untyped-def]
    """Write a block's AC coefficients, and anything as its DC. ``at`` is -1 if it fails."""
    k = 0
    while k < 63:
        ahead, at, count = _filled(stream, ahead, at, count)
        for _ in range(3):
            entry = table[ahead >> shift]
            if wanted:
                block[_PLACES[_u(k + (entry >> _FIRST_STEP & 255))]] = np.int8(entry >> _FIRST)
                block[_PLACES[_u(k + (entry >> _STEP & 255))]] = _value(ahead, entry)
            k += entry >> _STEP & 255
            if k >= 63:
                break
            ahead, count = ahead << _u(entry & 63), count - (entry & 63)
        else:
            continue
        before = k - (entry >> _STEP & 255)
        if entry & 63:  # a second symbol is the next block's if the first has filled this one
            first = before + (entry >> _FIRST_STEP & 255)
            alone = 62 - first >> 63
            taken, k = entry >> (alone & _ALONE) & 63, k + (alone & first - k)
            return ahead << _u(taken), -1 if 63 < k < _ENDS else at, count - taken
        ahead, at, count = _filled(stream, ahead, at, count)
        run, value, taken = _long_symbol(table, ahead)
        ahead, count, k = ahead << _u(taken), count - taken, before + run + 1
        if not value and 0 <= run < 15:
            break
        if run < 0 or k > 63:
            return ahead, -1, count
        block[_PLACES[_u(k)]] = value
    return ahead, at, count


@inlined
def seek(state, marks, every, unit):  # type: ignore[no-untyped-def]
    """Move to the last mark that is not after ``unit``, unless that is a step back."""
    if unit - unit % every > state[UNIT]:
        mark = marks[unit // every]
        state[POSITION], state[UNIT] = mark >> 3 * _DC_BITS & (1 << 31) - 1, unit - unit % every
        for component in range(3):
            biased = mark >> component * _DC_BITS & (1 << _DC_BITS) - 1
            state[PREDICTIONS + component] = biased - _DC_BIAS


@register_jitable(_nrt=False)
def read_units(stream, tables, blocks, interval, marks, every, state, stop, out, to, stride):  # type: ignore[no-untyped-def]
    """Read on to the unit ``stop``, noting a mark at ``every`` so many. False if it is unsound.

    ``stream`` ends with ``SLACK_BYTES`` that are not the scan's. ``interval`` is that of restarts.
    Blocks go to rows of ``out``, which must hold zeros, from ``to`` on and ``stride`` apart.
    With no stride they are only passed over, and that row is left holding anything.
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
            table = tables[_u(blocks[b, DC_TABLE])]
            entry = table[ahead >> _u(64 - DC_LOOKUP_BITS)]
            run, value, taken = 0, np.int64(_value(ahead, entry)), entry & 63
            if not taken:
                run, value, taken = _long_symbol(table, ahead)
            value += state[_u(PREDICTIONS + blocks[b, COMPONENT])]
            if run or not -_DC_BIAS <= value < _DC_BIAS:
                return False
            block = out[_u(to)]
            state[_u(PREDICTIONS + blocks[b, COMPONENT])] = value
            table, shift = tables[_u(blocks[b, AC_TABLE])], _u(64 - blocks[b, AC_BITS])
            ahead, count = ahead << _u(taken), count - taken
            ahead, at, count = _read_ac(stream, ahead, at, count, table, shift, block, stride)
            if at < 0:
                return False
            block[0], to = value, to + stride
        position, unit = 8 * at - count, unit + 1
    state[POSITION], state[UNIT] = position, unit
    return position <= end
