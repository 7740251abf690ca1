"""Gathers scattered rows of fixed layout into columns, narrowing numbers on the way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from mploader.kernels.compiler.bytewise import (
    LINE,
    Intrinsic,
    Values,
    ir,
    kernel,
    move,
    prefetch,
    view,
)

OFFSET, COUNT, CONVERSION, ADDRESS, STRIDE = range(5)  # a move; COPY counts bytes
COPY = 0
CONVERSIONS = {("f8", "f4"): 1, ("f8", "i4"): 2, ("f4", "i4"): 3, ("i8", "i4"): 4}
_LANES, _ROWS_AHEAD, _BYTES_AHEAD = 8, 8, 1024
_TYPES = {"f8": ir.DoubleType(), "f4": ir.FloatType(), "i8": ir.IntType(64), "i4": ir.IntType(32)}


def _step(
    builder: ir.IRBuilder, source: str, target: str, lanes: int, at: ir.Value, to: ir.Value
) -> ir.Value:
    """Converts ``lanes`` numbers between two addresses, and gives a vector of which did not fit."""
    wide, narrow = ir.VectorType(_TYPES[source], lanes), ir.VectorType(_TYPES[target], lanes)
    values = builder.load(builder.inttoptr(at, wide.as_pointer()), align=1)
    if target == "f4":
        results = builder.fptrunc(values, narrow)
        doubled = builder.fadd(results, results)  # only what is huge goes on to the exact check
        lost = builder.fcmp_unordered("uno", builder.fsub(doubled, doubled), results)
    elif source == "i8":
        results = builder.trunc(values, narrow)
        lost = builder.icmp_signed("!=", builder.sext(results, wide), values)
    else:
        inside = values
        for sign, limit in ((">", -(2.0**31)), ("<", 2.0**31 - (1 if source == "f8" else 128))):
            bound = wide([limit] * lanes)
            inside = builder.select(builder.fcmp_ordered(sign, inside, bound), inside, bound)
        results = builder.fptosi(inside, narrow)
        lost = builder.fcmp_unordered("!=", builder.sitofp(results, wide), values)
    builder.store(results, builder.inttoptr(to, narrow.as_pointer()), align=1)
    return builder.icmp_unsigned(
        "!=", builder.bitcast(lost, ir.IntType(lanes)), ir.IntType(lanes)(0)
    )


def _narrowing(lanes: int) -> Callable[..., Any]:
    @intrinsic
    def narrow(
        _: Context, conversion: types.Type, to: types.Type, at: types.Type, first: types.Type
    ) -> Intrinsic | None:
        """Convert numbers from the ``first``. True if one may have been lost."""
        if not isinstance(conversion, types.IntegerLiteral):
            return None
        source, target = next(k for k, v in CONVERSIONS.items() if v == conversion.literal_value)

        def emit(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
        ) -> ir.Value:
            _, to, at, first = arguments
            at = builder.add(at, builder.mul(first, first.type(int(source[1]))))
            to = builder.add(to, builder.mul(first, first.type(int(target[1]))))
            return _step(builder, source, target, lanes, at, to)

        return types.boolean(conversion, types.int64, types.int64, types.int64), emit

    return narrow


_narrow_one, _narrow_lanes = _narrowing(1), _narrowing(_LANES)


@kernel
def _narrow(conversion: int, to: int, at: int, count: int) -> bool:
    lost = False
    if count < _LANES:
        for first in range(count):
            lost |= _narrow_one(conversion, to, at, first)
        return lost
    for first in range(0, count - _LANES, _LANES):
        lost |= _narrow_lanes(conversion, to, at, first)
    return lost | _narrow_lanes(conversion, to, at, count - _LANES)


@kernel
def gather(addresses: np.ndarray, places: np.ndarray, moves: np.ndarray, end: int) -> bool:
    """Make every move from the row at each address to that row of ``places``.

    The moves lie before byte ``end`` of a row. Returns whether a number may have been lost, in
    which case the caller must convert with care.
    """
    start, lost = end, False
    for n in range(len(moves)):
        start = min(start, moves[n, OFFSET])
    end = min(end, start + _BYTES_AHEAD)
    ahead = _ROWS_AHEAD * (1 if end - start > LINE else 4)
    for row in range(len(addresses)):
        later = addresses[min(row + ahead, len(addresses) - 1)]
        for line in range(later + start & -LINE, later + end, LINE):
            prefetch(line)
        for n in range(len(moves)):
            at, count = addresses[row] + moves[n, OFFSET], moves[n, COUNT]
            to, conversion = (
                moves[n, ADDRESS] + places[row] * moves[n, STRIDE],
                moves[n, CONVERSION],
            )
            if conversion == COPY:
                move(view(to, count), 0, view(at, count), 0, count)
            elif conversion == 1:
                lost |= _narrow(1, to, at, count)
            elif conversion == 2:
                lost |= _narrow(2, to, at, count)
            elif conversion == 3:
                lost |= _narrow(3, to, at, count)
            else:
                lost |= _narrow(4, to, at, count)
    return lost
