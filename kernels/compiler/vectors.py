"""What the image kernels generate their vector code with. It is portable, and best on AVX2."""

from __future__ import annotations

from collections.abc import Sequence

from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.cgutils import ir as ir
from numba.core.typing import Signature
from numba.extending import intrinsic

from mploader.kernels.compiler import bytewise
from mploader.kernels.compiler.bytewise import Values

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
BYTES, WORDS, SUMS = ir.VectorType(I8, 32), ir.VectorType(I16, 16), ir.VectorType(I32, 8)
HALF_BYTES, HALF_WORDS = ir.VectorType(I8, 16), ir.VectorType(I16, 8)


class Emitter:
    """Vectors of 32 bytes, treated as two halves because AVX2 does so."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder
        self.has_avx2 = "+avx2" in context.codegen().magic_tuple()[2].split(",")

    def address(
        self, kind: types.Array, array: ir.Value, index: ir.Value, count: ir.Value | int
    ) -> ir.Value:
        """Where ``count`` items of a vector start. ``NUMBA_BOUNDSCHECK=1`` checks that they fit."""
        b, size = self.builder, I64(count) if isinstance(count, int) else count
        return b.ptrtoint(bytewise.pointer(self.context, b, (kind, array), index, size), I64)

    def offset(self, address: ir.Value, index: ir.Value | int, stride: int) -> ir.Value:
        index = I64(index) if isinstance(index, int) else index
        return self.builder.add(address, self.builder.mul(index, I64(stride)))

    def load(self, kind: ir.Type, address: ir.Value) -> ir.Value:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, value: ir.Value, address: ir.Value) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def shuffle(
        self, vector: ir.Value, picks: Sequence[int], other: ir.Value | None = None
    ) -> ir.Value:
        mask = ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        return self.builder.shuffle_vector(vector, vector if other is None else other, mask)

    def pick(self, vector: ir.Value, picks: Sequence[int]) -> ir.Value:
        """The same 16 bytes from each half, with a zero for -1."""
        if self.has_avx2:
            return self.call("llvm.x86.avx2.pshuf.b", BYTES, vector, BYTES([*picks] * 2))
        return self.shuffle(
            vector, [32 if p < 0 else h + p for h in (0, 16) for p in picks], BYTES(None)
        )

    def splat(self, value: ir.Value, kind: ir.Type) -> ir.Value:
        value = self.builder.trunc(value, kind.element)
        single = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
        return self.shuffle(single, [0] * kind.count)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        return bytewise.call(self.builder, name, result, *arguments)

    def clamp(self, vector: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
        suffix = f"v{vector.type.count}i{vector.type.element.width}"
        vector = self.call(f"llvm.smax.{suffix}", vector.type, vector, low)
        return self.call(f"llvm.smin.{suffix}", vector.type, vector, high)

    def dot_pairs(self, values: ir.Value, weights: ir.Value) -> ir.Value:
        """Sixteen products, added two and two."""
        b, wide = self.builder, ir.VectorType(I32, 16)
        if self.has_avx2:
            return self.call("llvm.x86.avx2.pmadd.wd", SUMS, values, weights)
        products = b.mul(b.sext(values, wide), b.sext(weights, wide))
        return b.add(*(self.shuffle(products, range(first, 16, 2)) for first in (0, 1)))

    def narrow(self, one: ir.Value, other: ir.Value) -> ir.Value:
        """In each half, ``one``'s four sums and then ``other``'s, clipped to 16 bits."""
        if self.has_avx2:
            return self.call("llvm.x86.avx2.packssdw", WORDS, one, other)
        return self._packed(one, other, -32768, 32767, WORDS)

    def to_bytes(self, one: ir.Value, other: ir.Value, signed: bool = False) -> ir.Value:
        """In each half, ``one``'s eight words and then ``other``'s, clipped to 8 bits."""
        if self.has_avx2:
            return self.call(f"llvm.x86.avx2.pack{'ss' if signed else 'us'}wb", BYTES, one, other)
        return self._packed(one, other, -128 * signed, 255 - 128 * signed, BYTES)

    def _packed(
        self, one: ir.Value, other: ir.Value, low: int, high: int, kind: ir.Type
    ) -> ir.Value:
        half = one.type.count // 2
        picks = [part * half + i for part in (0, 2, 1, 3) for i in range(half)]
        both = self.shuffle(one, picks, other)
        return self.builder.trunc(self.clamp(both, both.type(low), both.type(high)), kind)

    def interleave(self, one: ir.Value, other: ir.Value, run: int = 1) -> list[ir.Value]:
        """Runs of items from each in turn: those that start each half, and those that end it."""
        count = one.type.count
        firsts = [half + i for half in (0, count // 2) for i in range(0, count // 4, run)]
        picks = [first + side + i for first in firsts for side in (0, count) for i in range(run)]
        return [self.shuffle(one, [p + start for p in picks], other) for start in (0, count // 4)]


@intrinsic
def copy_bytes(_, target, source, count):  # type: ignore[no-untyped-def]
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> None:
        target, source = (builder.inttoptr(value, I8.as_pointer()) for value in values[:2])
        cgutils.raw_memcpy(builder, target, source, values[2], 1)

    return types.void(*[types.int64] * 3), generate
