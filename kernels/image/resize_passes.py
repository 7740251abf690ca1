"""The two passes of a resize, as vector code: along a row, and down a few rows.

Weights are int16 and are applied two at a time. Longer ones are split into two ``planes``: their
high bits, and their ``LOW_BITS`` low ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from mploader.kernels.compiler.bytewise import Values
from mploader.kernels.compiler.vectors import (
    BYTES,
    HALF_BYTES,
    I8,
    I32,
    I64,
    SUMS,
    WORDS,
    Emitter,
    ir,
)

LOW_BITS = 8


class _Emitter(Emitter):
    def weigh(
        self,
        pairs: ir.Value,
        planes: int,
        shift: ir.Value,
        count: int,
        terms: Callable[[ir.Value], Iterable[ir.Value]],
    ) -> list[ir.Value]:
        """``count`` sums of ``terms(pair)``, rounded to ``shift`` fewer bits.

        The terms are those of each sum in turn, and within a sum those of each plane.
        """
        b = self.builder
        sums = [cgutils.alloca_once_value(b, SUMS(None)) for _ in range(count * planes)]
        with cgutils.for_range(b, pairs) as loop:
            for total, term in zip(sums, terms(loop.index), strict=True):
                b.store(b.add(b.load(total), term), total)
        totals = [b.load(total) for total in sums]
        if planes == 2:
            highs = (b.shl(high, SUMS(LOW_BITS)) for high in totals[::2])
            totals = list(map(b.add, highs, totals[1::2]))
        half = self.splat(b.lshr(b.shl(I64(1), shift), I64(1)), SUMS)
        return [b.ashr(b.add(total, half), self.splat(shift, SUMS)) for total in totals]

    def unrolled(self, pairs: ir.Value, emit: Callable[[ir.Value], None], small: int = 1) -> None:
        """Emit a version for each of the commonest numbers of pairs, and one for any."""
        if small > 2:
            return emit(pairs)
        with self.builder.if_else(self.builder.icmp_signed("==", pairs, I64(small))) as branches:
            with branches[0]:
                emit(I64(small))
            with branches[1]:
                self.unrolled(pairs, emit, small + 1)
        return None


@intrinsic(prefer_literal=True)
def across(  # type: ignore[no-untyped-def]
    _, channels, clips, planes, shift, line, ahead, starts, weights, pairs, groups, target
):
    """Resize one row to int16, in groups of four pixels. It reads and writes a little too far."""
    depth, parts = channels.literal_value, planes.literal_value

    def generate(
        context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Values
    ) -> None:
        shift, line, ahead, starts, weights, pairs, groups, target = values[3:]
        e = _Emitter(context, b)

        def row(pairs: ir.Value) -> None:
            with cgutils.for_range(b, groups) as loop:
                first = e.offset(starts, loop.index, 32)
                origins = [b.add(line, e.load(I64, e.offset(first, i, 8))) for i in range(4)]
                soon = b.inttoptr(b.add(origins[0], ahead), I8.as_pointer())
                e.call("llvm.prefetch.p0", ir.VoidType(), soon, *map(I32, (0, 3, 1)))

                def terms(pair: ir.Value) -> Iterable[ir.Value]:
                    pixels = [e.load(HALF_BYTES, e.offset(at, pair, 2 * depth)) for at in origins]
                    table = e.offset(weights, b.add(b.mul(loop.index, pairs), pair), 64 * parts)
                    taps = [tap * depth + min(c, depth - 1) for c in range(4) for tap in (0, 1)]
                    for odd in (0, 1):
                        both = e.shuffle(pixels[odd], range(32), pixels[odd + 2])
                        words = b.bitcast(e.pick(both, [p for t in taps for p in (t, -1)]), WORDS)
                        for plane in range(parts):
                            row = e.load(WORDS, e.offset(table, odd + 2 * plane, 32))
                            yield e.dot_pairs(words, row)

                words = e.narrow(*e.weigh(pairs, parts, shift, 2, terms))
                if clips.literal_value:
                    words = e.clamp(words, WORDS(0), WORDS(255))
                kept = [*range(2 * depth), *range(8, 8 + 2 * depth), *[-1] * (16 - 4 * depth)]
                packed = e.pick(b.bitcast(words, BYTES), kept)
                for half in (0, 1):
                    to = e.offset(e.offset(target, loop.index, 8 * depth), half, 4 * depth)
                    e.store(e.shuffle(packed, range(16 * half, 16 * half + 16)), to)

        e.unrolled(pairs, row)

    return types.void(channels, clips, planes, *[types.int64] * 8), generate


@intrinsic(prefer_literal=True)
def down(_, planes, shift, rows, weights, pairs, groups, target):  # type: ignore[no-untyped-def]
    """Blend the int16 rows whose addresses are at ``rows`` to uint8, in groups of 32 values."""
    parts = planes.literal_value

    def generate(
        context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Values
    ) -> None:
        shift, rows, weights, pairs, groups, target = values[1:]
        e = _Emitter(context, b)

        def operands(pair: ir.Value) -> list[ir.Value]:
            first, at = e.offset(rows, pair, 16), e.offset(weights, pair, 4 * parts)
            lines = [e.load(I64, e.offset(first, n, 8)) for n in (0, 1)]
            twos = (e.splat(e.load(I32, e.offset(at, plane, 4)), SUMS) for plane in range(parts))
            return lines + [b.bitcast(two, WORDS) for two in twos]

        def row(pairs: ir.Value) -> None:
            fixed = operands(I64(0)) if getattr(pairs, "constant", 0) == 1 else None
            with cgutils.for_range(b, groups) as loop:

                def terms(pair: ir.Value) -> Iterable[ir.Value]:
                    found = fixed or operands(pair)
                    for part in (0, 1):
                        upper, lower = (
                            e.load(WORDS, e.offset(e.offset(line, loop.index, 64), part, 32))
                            for line in found[:2]
                        )
                        for words in e.interleave(upper, lower):
                            yield from (e.dot_pairs(words, two) for two in found[2:])

                sums = e.weigh(pairs, parts, shift, 4, terms)
                words = e.shuffle(e.narrow(*sums[:2]), range(32), e.narrow(*sums[2:]))
                words = e.clamp(words, words.type([0] * 32), words.type([255] * 32))
                e.store(b.trunc(words, ir.VectorType(I8, 32)), e.offset(target, loop.index, 32))

        e.unrolled(pairs, row)

    return types.void(planes, *[types.int64] * 6), generate
