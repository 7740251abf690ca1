"""From a JPEG's coefficients to RGB, with exactly the integer arithmetic of libjpeg's defaults.

Those are its accurate inverse DCT and its triangular ("fancy") enlargement of the colour planes.
"""

from __future__ import annotations

from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from mploader.kernels.compiler.bytewise import Values
from mploader.kernels.compiler.vectors import (
    BYTES,
    HALF_BYTES,
    HALF_WORDS,
    I8,
    I32,
    I64,
    SUMS,
    WORDS,
    Emitter,
    ir,
)

# The Loeffler-Ligtenberg-Moschytz transform with 13-bit constants, multiplied out: the weights of
# a pair of frequencies in each of the terms that use them.
_OF_0_AND_4 = (8192, 8192), (8192, -8192)
_OF_2_AND_6 = (10703, 4433), (4433, -10704)
_OF_7_AND_1 = (-4927, -7373), (-7373, 4926)
_OF_5_AND_3 = (-4176, -20995), (-20995, 4177)
_OF_ODD_SUMS = (-6436, 9633), (9633, 6437)  # of 7 + 3 and 5 + 1


def _weighed(e: Emitter, pairs: ir.Value, weights: tuple[tuple[int, int], ...]) -> list[ir.Value]:
    return [e.dot_pairs(pairs, WORDS(list(two) * 8)) for two in weights]


def _transform(e: Emitter, f: list[ir.Value], shift: int) -> list[ir.Value]:
    """Eight samples from eight frequencies, in every lane, rounded to ``shift`` fewer bits."""
    b, results = e.builder, []
    paired = [(f[0], f[4]), (f[2], f[6]), (f[7], f[1]), (f[5], f[3])]
    paired += [(b.add(f[7], f[3]), b.add(f[5], f[1]))]
    for flat, even, outer, inner, sums in zip(*(e.interleave(*two) for two in paired), strict=True):
        plus, minus = (b.add(v, SUMS(1 << shift - 1)) for v in _weighed(e, flat, _OF_0_AND_4))
        large, small = _weighed(e, even, _OF_2_AND_6)
        evens = b.add(plus, large), b.add(minus, small), b.sub(minus, small), b.sub(plus, large)
        z3, z4 = _weighed(e, sums, _OF_ODD_SUMS)
        t0, t3 = _weighed(e, outer, _OF_7_AND_1)
        t1, t2 = _weighed(e, inner, _OF_5_AND_3)
        odds = b.add(t3, z4), b.add(t2, z3), b.add(t1, z4), b.add(t0, z3)
        samples = [*map(b.add, evens, odds), *map(b.sub, evens[::-1], odds[::-1])]
        results.append([b.ashr(sample, SUMS(shift)) for sample in samples])
    return list(map(e.narrow, *results))


def _transposed(e: Emitter, rows: list[ir.Value]) -> list[ir.Value]:
    """The 8 by 8 items that each half of ``rows`` holds, turned over."""
    for _ in range(len(rows).bit_length() - 1):
        half = len(rows) // 2
        rows = [row for i in range(half) for row in e.interleave(rows[i], rows[i + half])]
    return rows


@intrinsic
def two_blocks(_, blocks, one, other, steps, table, planes, at, apart, pitch):  # type: ignore[no-untyped-def]
    """Write the samples of two rows of ``blocks`` at ``at`` and ``apart`` after it, and clear them.

    The row ``table`` of ``steps`` holds their quantiser's.
    """

    def generate(
        context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Values
    ) -> None:
        e = Emitter(context, b)
        at, apart, pitch = values[6:]
        sources = [e.address(blocks, values[0], b.mul(n, I64(64)), 64) for n in values[1:3]]
        scales, rows = e.address(steps, values[3], b.mul(values[4], I64(64)), 64), []
        for y in range(8):
            first, second, scale = (
                e.load(HALF_WORDS, e.offset(start, y, 16)) for start in (*sources, scales)
            )
            rows.append(
                b.mul(e.shuffle(first, range(16), second), e.shuffle(scale, [*range(8)] * 2))
            )
        for source in sources:
            for part in range(4):
                e.store(WORDS(None), e.offset(source, part, 32))
        columns = _transform(e, _transposed(e, _transform(e, rows, 11)), 18)
        lines = [
            b.xor(e.to_bytes(columns[x], columns[x + 1], True), BYTES(-128)) for x in (0, 2, 4, 6)
        ]
        for _ in range(3):  # two columns in each become two rows in each
            lines = [line for i in (0, 1) for line in e.interleave(lines[i], lines[i + 2])]
        target = e.address(planes, values[5], at, e.offset(b.add(apart, I64(8)), pitch, 7))
        for y in range(8):
            both = b.bitcast(lines[y // 2], ir.VectorType(I64, 4))
            for half, start in enumerate((target, b.add(target, apart))):
                e.store(b.extract_element(both, I32(2 * half + y % 2)), e.offset(start, pitch, y))

    integer = types.int64
    return types.void(blocks, integer, integer, steps, integer, planes, *[integer] * 3), generate


@intrinsic
def blend_rows(_, planes, near, far, groups, sums, to):  # type: ignore[no-untyped-def]
    """Three times the samples at ``near`` and once those at ``far``, 16 to a group."""

    def generate(
        context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Values
    ) -> None:
        e, count = Emitter(context, b), b.mul(values[3], I64(16))
        sources = [e.address(planes, values[0], start, count) for start in values[1:3]]
        target = e.address(sums, values[4], values[5], count)
        with cgutils.for_range(b, values[3]) as loop:
            near, far = (
                b.zext(e.load(HALF_BYTES, e.offset(source, loop.index, 16)), WORDS)
                for source in sources
            )
            e.store(b.add(b.mul(near, WORDS(3)), far), e.offset(target, loop.index, 32))

    return types.void(planes, *[types.int64] * 3, sums, types.int64), generate


def _scaled(e: Emitter, values: ir.Value, factor: int) -> ir.Value:
    """Multiplies by ``factor / 65536``, and rounds."""
    b, wide = e.builder, ir.VectorType(I32, 16)
    product = b.mul(b.sext(b.add(values, values), wide), wide(factor))
    return b.ashr(b.add(b.trunc(b.ashr(product, wide(16)), WORDS), WORDS(1)), WORDS(1))


def _colours(e: Emitter, luma: ir.Value, blue: ir.Value, red: ir.Value) -> list[ir.Value]:
    """Converts to R, G and B. Each factor is split into a whole number and a 16-bit remainder."""
    b = e.builder
    greens = (_weighed(e, pairs, ((-22554, 18734),))[0] for pairs in e.interleave(blue, red))
    green = e.narrow(*(b.ashr(b.add(sums, SUMS(32768)), SUMS(16)) for sums in greens))
    return [
        b.add(b.add(luma, red), _scaled(e, red, 26345)),
        b.add(b.sub(luma, red), green),
        b.add(b.add(luma, b.add(blue, blue)), _scaled(e, blue, -14942)),
    ]


def _store_pixels(
    e: Emitter, channels: list[ir.Value], places: list[int], target: ir.Value
) -> None:
    """Interleave 32 pixels. In each half of a channel, the nth one is at ``places[n]``."""
    red, green, blue = channels
    for part in range(3):
        spots = [(half, divmod(16 * part + i, 3)) for half in (0, 16) for i in range(16)]
        picks = [half + places[pixel] + 32 * (c == 1) for half, (pixel, c) in spots]
        rest = [32 + picks[i] if c == 2 else i for i, (_, (_, c)) in enumerate(spots)]
        mixed = e.shuffle(e.shuffle(red, picks, green), rest, blue)
        for half in (0, 1):
            run = e.shuffle(mixed, range(16 * half, 16 * half + 16))
            e.store(run, e.offset(target, 3 * half + part, 16))


@intrinsic(prefer_literal=True)
def to_rgb(_, spread, planes, at, groups, sums, blue, red, even_bias, odd_bias, line):  # type: ignore[no-untyped-def]
    """Write ``line`` from the luma at ``at`` and the blended colours, 32 pixels to a group.

    A colour sample covers ``spread`` pixels across, which is 0 for grey. With 2, the sums just
    before and after are read too. The biases are libjpeg's rounding, in sixteenths.
    """
    width = spread.literal_value

    def generate(
        context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Values
    ) -> None:
        e, groups = Emitter(context, b), values[3]
        lumas = e.address(planes, values[1], values[2], b.mul(groups, I64(32)))
        target = e.address(line, values[9], I64(0), b.mul(groups, I64(96)))
        reach = e.offset(I64(2), groups, 32 // (width or 32))
        sources = [e.address(sums, values[4], b.sub(n, I64(1)), reach) for n in values[5:7]]
        biases = [e.splat(b.sub(bias, I64(128 * 16)), WORDS) for bias in values[7:9]]

        def chroma(source: ir.Value, group: ir.Value) -> list[ir.Value]:
            start = e.offset(source, group, 64 // width)
            if width == 1:
                sides = [e.load(WORDS, e.offset(start, 1 + 16 * i, 2)) for i in (0, 1)]
                sixteenths = [b.shl(side, WORDS(2)) for side in sides]
            else:
                before, own, after = (e.load(WORDS, e.offset(start, i, 2)) for i in range(3))
                sixteenths = [b.add(b.mul(own, WORDS(3)), side) for side in (before, after)]
            return [b.ashr(v, WORDS(4)) for v in map(b.add, sixteenths, biases)]

        with cgutils.for_range(b, groups) as loop:
            luma, places = e.load(BYTES, e.offset(lumas, loop.index, 32)), list(range(16))
            channels = [luma] * 3
            if width:
                if width == 2:  # the even pixels, and the odd ones
                    words, places = b.bitcast(luma, WORDS), [i // 2 + i % 2 * 8 for i in places]
                    parts = [b.and_(words, WORDS(255)), b.lshr(words, WORDS(8))]
                else:
                    parts = [b.zext(e.shuffle(luma, range(i, i + 16)), WORDS) for i in (0, 16)]
                colours = zip(parts, *(chroma(s, loop.index) for s in sources), strict=True)
                channels = list(map(e.to_bytes, *(_colours(e, *three) for three in colours)))
                if width == 1:
                    order = [start + i for start in (0, 16, 8, 24) for i in range(8)]
                    channels = [e.shuffle(channel, order) for channel in channels]
            _store_pixels(e, channels, places, e.offset(target, loop.index, 96))

    integer = types.int64
    return types.void(spread, planes, integer, integer, sums, *[integer] * 4, line), generate


@intrinsic
def copy_run(_, source, at, target, to, count):  # type: ignore[no-untyped-def]
    def generate(
        context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Values
    ) -> None:
        e = Emitter(context, b)
        count = values[4]
        ends = e.address(target, *values[2:]), e.address(source, values[0], values[1], count)
        cgutils.raw_memcpy(b, *(b.inttoptr(end, I8.as_pointer()) for end in ends), count, 1)

    return types.void(source, types.int64, target, types.int64, types.int64), generate
