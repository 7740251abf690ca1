"""The inner step of the fused pass, as portable LLVM vectors.

They become AVX2, SSE or NEON as the CPU allows. The arithmetic is NumPy's, bit for bit.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from mploader.kernels.compiler import native
from mploader.kernels.compiler.assembly import Function, Word
from mploader.kernels.image.pixel_program import ARITHMETIC, LINE_BYTES, PixelProgram

_BYTE, _INT32 = ir.IntType(8), ir.IntType(32)


def _scalar(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "f":
        return {2: ir.IntType(16), 4: ir.FloatType(), 8: ir.DoubleType()}[dtype.itemsize]
    return ir.IntType(8 * dtype.itemsize)


class Emitter:
    """Emits code for ``lanes`` pixels at a time: a vector a channel, or one of whole pixels."""

    def __init__(self, function: Function, program: PixelProgram, lanes: int) -> None:
        self.builder, self.call, self.program, self.lanes = (
            function.builder,
            function.call,
            program,
            lanes,
        )
        self.channels = program.channels
        self.has_fma = "+fma" in native.cpu()[1].split(",")

    def move(self, source: Word, plane: Word, backward: bool, operands: Word) -> list[ir.Value]:
        """Loads some pixels, applies the program's steps, and returns the resulting vectors."""
        return self.compute(self.load(source.value, plane.value, backward), operands.value)

    def fill(self, colour: Word) -> list[ir.Value]:
        return self.constants(colour.value, np.dtype(self.program.target), 0)

    def pointer(
        self, address: ir.Value, kind: ir.Type, stride: ir.Value | None = None, index: int = 0
    ) -> ir.Value:
        if index and stride is not None:
            address = self.builder.add(address, self.builder.mul(stride, stride.type(index)))
        return self.builder.inttoptr(address, kind.as_pointer())

    def shuffle(
        self, vector: ir.Value, picks: Sequence[int], other: ir.Value | None = None
    ) -> ir.Value:
        mask = ir.Constant(ir.VectorType(_INT32, len(picks)), list(picks))
        return self.builder.shuffle_vector(vector, vector if other is None else other, mask)

    def join(self, vectors: list[ir.Value]) -> ir.Value:
        """Joins vectors end to end, with unused lanes after them. A shuffle takes two at a time."""
        while len(vectors) > 1:
            vectors = vectors + [vectors[0].type(ir.Undefined)] * (len(vectors) % 2)
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.shuffle(a, range(2 * a.type.count), b) for a, b in pairs]
        return vectors[0]

    def in_target_order(self, planes: list[ir.Value]) -> list[ir.Value]:
        if self.program.planar_target:
            return planes
        step, groups = min(self.lanes, 16), []  # byte shuffles work within 16 bytes
        picks = [c * step + x for x in range(step) for c in range(self.channels)]
        for first in range(0, self.lanes, step):
            pieces = [self.shuffle(plane, range(first, first + step)) for plane in planes]
            groups.append(self.shuffle(self.join(pieces), picks))
        return [self.shuffle(self.join(groups), range(self.lanes * self.channels))]

    def constants(self, address: ir.Value, dtype: np.dtype, first: int) -> list[ir.Value]:
        """A value a channel, from a table that does not change while the kernel runs."""
        kind, planes = _scalar(dtype), []
        for index in range(first, first + self.channels):
            pointer = self.pointer(address, kind, address.type(dtype.itemsize), index)
            value = self.builder.load(pointer)
            value.set_metadata("invariant.load", self.builder.module.add_metadata([]))
            single = self.builder.insert_element(ir.VectorType(kind, 1)(None), value, _INT32(0))
            planes.append(self.shuffle(single, [0] * self.lanes))
        return self.in_target_order(planes)

    def load(self, address: ir.Value, plane: ir.Value, backward: bool) -> list[ir.Value]:
        planar, channels = self.program.planar_source, range(self.channels)
        width = self.lanes if planar else self.lanes * self.channels
        kind = ir.VectorType(_scalar(np.dtype(self.program.source)), width)
        planes = [
            self.builder.load(self.pointer(address, kind, plane, c), align=1)
            for c in (channels if planar else [0])
        ]
        if not planar:
            planes = [self.shuffle(planes[0], range(c, width, self.channels)) for c in channels]
        if backward:
            planes = [self.shuffle(vector, range(self.lanes)[::-1]) for vector in planes]
        return self.in_target_order(planes)

    def prefetch(self, address: ir.Value, plane: ir.Value) -> None:
        """Ask for the pixels at ``address``, as memory that will be read only once."""
        count = self.channels
        if not self.program.planar_source:
            size = self.lanes * self.channels * np.dtype(self.program.source).itemsize
            plane, count = plane.type(LINE_BYTES), -(-size // LINE_BYTES)
        for index in range(count):
            pointer = self.pointer(address, _BYTE, plane, index)
            self.call("llvm.prefetch.p0", ir.VoidType(), pointer, *map(_INT32, (0, 0, 1)))

    def store(self, vectors: list[ir.Value], address: ir.Value, plane: ir.Value) -> None:
        for index, vector in enumerate(vectors):
            self.builder.store(vector, self.pointer(address, vector.type, plane, index), align=1)

    def stream(self, vectors: list[ir.Value], address: ir.Value, plane: ir.Value) -> None:
        """Store without first reading the old contents, which doubles the rate to main memory."""
        builder, piece_type = self.builder, ir.VectorType(ir.IntType(64), 2)
        count = 16 // np.dtype(self.program.target).itemsize
        for index, vector in enumerate(vectors):
            start = builder.add(address, builder.mul(plane, plane.type(index)))
            for number, first in enumerate(range(0, vector.type.count, count)):
                piece = builder.bitcast(
                    self.shuffle(vector, range(first, first + count)), piece_type
                )
                pointer = self.pointer(start, piece_type, start.type(16), number)
                store = builder.store(piece, pointer, align=16)
                store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    def cast(self, vector: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
        builder, lanes = self.builder, vector.type.count
        kind, widens = ir.VectorType(_scalar(target), lanes), target.itemsize > source.itemsize
        if target == np.float16:
            return self.halve(vector)
        if vector.type == kind:
            return vector
        if source.kind == "f" and target.kind == "f":
            return (builder.fpext if widens else builder.fptrunc)(vector, kind)
        if source.kind == "f":  # through a signed word and then wrapping, as C compilers do
            word = np.dtype(np.int32 if np.can_cast(target, np.int32) else np.int64)
            whole = builder.fptosi(vector, ir.VectorType(_scalar(word), lanes))
            return self.cast(whole, word, target)
        if target.kind == "f":
            return (builder.sitofp if source.kind == "i" else builder.uitofp)(vector, kind)
        if widens:
            return (builder.sext if source.kind == "i" else builder.zext)(vector, kind)
        return builder.trunc(vector, kind)

    def halve(self, vector: ir.Value) -> ir.Value:
        """The float16 bits nearest to float32 values. Not every CPU has an instruction for it."""
        b, lanes = self.builder, vector.type.count
        words = ir.VectorType(_INT32, lanes)

        def word(value: int) -> ir.Value:
            return words([value] * lanes)

        bits = b.bitcast(vector, words)
        size = b.and_(bits, word(0x7FFF_FFFF))
        odd = b.and_(b.lshr(size, word(13)), word(1))
        normal = b.lshr(b.add(b.add(size, word(0xFFF - (112 << 23))), odd), word(13))
        # Adding 0.5 leaves a small number's ten rounded bits at the bottom of the word.
        shifted = b.fadd(b.bitcast(size, vector.type), vector.type([0.5] * lanes))
        small = b.sub(b.bitcast(shifted, words), word(0x3F00_0000))
        large = b.select(b.icmp_signed(">", size, word(0x7F80_0000)), word(0x7E00), word(0x7C00))
        half = b.select(b.icmp_signed("<", size, word(113 << 23)), small, normal)
        half = b.select(b.icmp_signed("<", size, word(143 << 23)), half, large)
        half = b.or_(half, b.and_(b.lshr(bits, word(16)), word(0x8000)))
        return b.trunc(half, ir.VectorType(ir.IntType(16), lanes))

    def divide_finite(self, value: ir.Value, divisor: ir.Value, reciprocal: ir.Value) -> ir.Value:
        """The correctly rounded quotient, from a reciprocal and one correction. It is quicker."""
        builder, kind = self.builder, value.type
        fma = f"llvm.fma.v{kind.count}f32"
        estimate = builder.fmul(value, reciprocal)
        error = self.call(fma, kind, builder.fneg(estimate), divisor, value)
        return self.call(fma, kind, error, reciprocal, estimate)

    def compute(self, vectors: list[ir.Value], operands: ir.Value) -> list[ir.Value]:
        dtype, used = np.dtype(self.program.source), 0
        finite = dtype.kind != "f"
        for step in self.program.steps:
            if step in ARITHMETIC:
                operate = getattr(self.builder, ARITHMETIC[step])
                given = [self.constants(operands, dtype, used)]
                if step == "divide" and finite and self.has_fma:
                    operate = self.divide_finite
                    given.append(self.constants(operands, dtype, used + self.channels))
                vectors = list(map(operate, vectors, *given))
                used += 2 * self.channels
            else:
                vectors = [self.cast(vector, dtype, np.dtype(step)) for vector in vectors]
                dtype = np.dtype(step)
        return vectors
