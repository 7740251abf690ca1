"""Reads CSV records whose cells are all plain, and declines any others.

Plain is text with no doubled quote, and numbers like ``-12.5`` or ``1e-5`` whose nearest float is
certain. What it gives is therefore what pyarrow would give, which reads the rest.
"""

# mypy: disable-error-code="no-untyped-def"

import numpy as np

from mploader.kernels.compiler.jit import kernel

SKIP, TEXT, INTEGER, FLOAT32, FLOAT64 = range(5)
u64 = np.uint64
_ZERO, _NINE, _MINUS, _PLUS, _LOWER_E, _LF = b"09-+e\n"
_POWERS = 10.0 ** np.arange(23)  # those that a float64 holds exactly
_MOST_DIGITS = 18
# The bits of a float64 that float32 rounds away, and their value halfway between two float32.
_DROPPED, _HALFWAY, _DOUBT = (1 << 29) - 1, 1 << 28, 4


@kernel
def read_plain(data, starts, delimiter, quote, point, kinds, fills, out):
    """Fill ``out[field, record]``, or return False. A line feed must follow each record.

    A float is written as its float64 bits, and text as its start times 2**32 plus its length.
    An empty number is written as ``fills[field, 1]``, if ``fills[field, 0]`` is set.
    """
    floats, one, end = out.view(np.float64), u64(1), u64(len(data) - 1)
    for record in range(len(starts)):
        at = u64(starts[record])
        for field in range(len(kinds)):
            kind = kinds[field]
            if kind <= TEXT:
                quoted = data[at] == quote
                start = at = at + u64(quoted)
                first, second = (quote, quote) if quoted else (delimiter, _LF)
                while at < end and data[at] != first and data[at] != second:
                    at += one
                out[field, record] = start << u64(32) | (at - start)
                at += u64(quoted)
            elif fills[field, 0] and (data[at] == delimiter or data[at] == _LF):
                out[field, record] = fills[field, 1]
            else:
                negative = data[at] == _MINUS
                start = at = at + u64(negative)
                whole = u64(0)
                while _ZERO <= data[at] <= _NINE:
                    whole, at = whole * u64(10) + u64(data[at] & 15), at + one
                digits, exponent = np.int64(at - start), 0
                if kind != INTEGER and data[at] == point and digits:
                    digits -= digits == 1 and whole == 0
                    start = at = at + one
                    while _ZERO <= data[at] <= _NINE:
                        whole, at = whole * u64(10) + u64(data[at] & 15), at + one
                    exponent = -int(np.int64(at - start))
                    digits -= exponent
                if not 0 < digits <= _MOST_DIGITS + (kind == FLOAT32):
                    return False
                if kind == INTEGER:
                    if negative and not whole:
                        return False
                    out[field, record] = -np.int64(whole) if negative else np.int64(whole)
                else:
                    if data[at] | 32 == _LOWER_E:
                        sign = data[at + one]
                        start = at = at + one + u64(sign in (_MINUS, _PLUS))
                        power = 0
                        while _ZERO <= data[at] <= _NINE and power < 99:
                            power, at = power * 10 + (data[at] & 15), at + one
                        if at == start:
                            return False
                        exponent += -power if sign == _MINUS else power
                    if abs(exponent) >= len(_POWERS) or (kind == FLOAT64 and whole >> u64(53)):
                        return False
                    scale = _POWERS[u64(abs(exponent))]
                    value = np.float64(whole) * scale if exponent > 0 else np.float64(whole) / scale
                    floats[field, record] = value * (1 - 2 * negative)
                    near_halfway = abs((out[field, record] & _DROPPED) - _HALFWAY) <= _DOUBT
                    if kind == FLOAT32 and (near_halfway or value > 1e38):
                        return False
            if at > end or data[at] != (delimiter if field + 1 < len(kinds) else _LF):
                return False
            at += one
    return True
