"""One pass that gathers images, crops, pads and flips them, does arithmetic, and changes layout.

The pass is specialised for each ``Recipe``. Its inner step is written as portable LLVM vectors,
which become AVX2, SSE or NEON as the CPU allows. The arithmetic is NumPy's, bit for bit.
Numba's cache watches only this file, so everything that generates the code stays in it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mploader.kernels.jit import kernel

ir = cgutils.ir
FILL = -1  # in a table of coordinates: not a pixel of the source
_LINE_BYTES = 64
_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_BYTE, _INT32 = ir.IntType(8), ir.IntType(32)


class Recipe(NamedTuple):
    """What is fixed in the generated code."""

    source: str  # dtype
    channels: int
    planar_source: bool
    steps: tuple[str, ...]  # a dtype to cast to, or arithmetic in float32 with an operand a channel
    planar_target: bool
    # Write whole cache lines past the cache. Rows must be unpadded and a multiple of ``lanes``.
    streaming: bool = False

    @property
    def lanes(self) -> int:
        """Pixels handled at a time."""
        size = np.dtype(self.target).itemsize
        return _LINE_BYTES // size if self.streaming else 32 if size == 1 else 8

    @property
    def target(self) -> str:
        return [self.source, *(step for step in self.steps if step not in _ARITHMETIC)][-1]


def _scalar(dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "f":
        return {2: ir.IntType(16), 4: ir.FloatType(), 8: ir.DoubleType()}[dtype.itemsize]
    return ir.IntType(8 * dtype.itemsize)


class _Emitter:
    """Emits code for ``lanes`` pixels at a time, held as one vector a channel."""

    def __init__(self, builder: Any, channels: int, lanes: int) -> None:
        self.builder, self.channels, self.lanes = builder, channels, lanes

    def pointer(self, address: Any, kind: Any, plane: Any = None, index: int = 0) -> Any:
        if index:
            address = self.builder.add(address, self.builder.mul(plane, plane.type(index)))
        return self.builder.inttoptr(address, kind.as_pointer())

    def shuffle(self, vector: Any, picks: Sequence[int], other: Any = None) -> Any:
        mask = ir.Constant(ir.VectorType(_INT32, len(picks)), list(picks))
        return self.builder.shuffle_vector(vector, vector if other is None else other, mask)

    def splat(self, address: Any, dtype: np.dtype[Any], index: int) -> Any:
        """Element ``index`` of a table that does not change while the kernel runs."""
        kind = _scalar(dtype)
        value = self.builder.load(self.pointer(address, kind, address.type(dtype.itemsize), index))
        value.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        single = self.builder.insert_element(ir.VectorType(kind, 1)(None), value, _INT32(0))
        return self.shuffle(single, [0] * self.lanes)

    def load(self, address: Any, plane: Any, dtype: np.dtype[Any], planar: bool) -> list[Any]:
        width = self.lanes if planar else self.lanes * self.channels
        kind = ir.VectorType(_scalar(dtype), width)
        vectors = [
            self.builder.load(self.pointer(address, kind, plane, c), align=1)
            for c in range(self.channels if planar else 1)
        ]
        if planar:
            return vectors
        return [
            self.shuffle(vectors[0], range(c, width, self.channels)) for c in range(self.channels)
        ]

    def store(self, vectors: list[Any], address: Any, plane: Any, planar: bool) -> None:
        if not planar:
            vectors = [self.interleave(vectors)]
        for c, vector in enumerate(vectors):
            self.builder.store(vector, self.pointer(address, vector.type, plane, c), align=1)

    def stream(self, vectors: list[Any], address: Any, plane: Any, planar: bool) -> None:
        """Store without first reading the old contents, which doubles the rate to main memory."""
        quad = ir.VectorType(ir.IntType(64), 2)
        per_piece = self.lanes * 16 // _LINE_BYTES
        for c, channels in enumerate([[vector] for vector in vectors] if planar else [vectors]):
            at = self.builder.add(address, self.builder.mul(plane, plane.type(c)))
            for first in range(0, self.lanes, per_piece):
                pieces = [self.shuffle(v, range(first, first + per_piece)) for v in channels]
                mixed = self.interleave(pieces)
                for start in range(0, mixed.type.count, per_piece):
                    piece = self.shuffle(mixed, range(start, start + per_piece))
                    pointer = self.pointer(at, quad)
                    store = self.builder.store(self.builder.bitcast(piece, quad), pointer, align=16)
                    store.set_metadata("nontemporal", self.builder.module.add_metadata([_INT32(1)]))
                    at = self.builder.add(at, at.type(16))

    def interleave(self, vectors: list[Any]) -> Any:
        lanes, channels = vectors[0].type.count, len(vectors)
        while len(vectors) > 1:  # join end to end, in pairs, as a shuffle takes equal widths
            vectors = vectors + [vectors[0].type(ir.Undefined)] * (len(vectors) % 2)
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.shuffle(a, range(2 * a.type.count), b) for a, b in pairs]
        picks = [c * lanes + x for x in range(lanes) for c in range(channels)]
        return self.shuffle(vectors[0], picks)

    def prefetch(self, address: Any, plane: Any, planes: int) -> None:
        signature = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), *[_INT32] * 3])
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, "llvm.prefetch.p0"
        )
        for c in range(planes):
            pointer = self.pointer(address, _BYTE, plane, c)
            self.builder.call(function, [pointer, _INT32(0), _INT32(0), _INT32(1)])  # read once

    def cast(self, vector: Any, source: np.dtype[Any], target: np.dtype[Any]) -> Any:
        builder, kind = self.builder, ir.VectorType(_scalar(target), self.lanes)
        widens = target.itemsize > source.itemsize
        if target == np.float16:
            return self.halve(vector)
        if vector.type == kind:
            return vector
        if source.kind == "f" and target.kind == "f":
            return (builder.fpext if widens else builder.fptrunc)(vector, kind)
        if source.kind == "f":  # through a signed word and then wrapping, as C compilers do
            word = np.dtype(np.int32 if np.can_cast(target, np.int32) else np.int64)
            whole = builder.fptosi(vector, ir.VectorType(_scalar(word), self.lanes))
            return self.cast(whole, word, target)
        if target.kind == "f":
            return (builder.sitofp if source.kind == "i" else builder.uitofp)(vector, kind)
        if widens:
            return (builder.sext if source.kind == "i" else builder.zext)(vector, kind)
        return builder.trunc(vector, kind)

    def halve(self, vector: Any) -> Any:
        """The float16 bits nearest to float32 values. Not every CPU has an instruction for it."""
        b, words = self.builder, ir.VectorType(_INT32, self.lanes)

        def word(value: int) -> Any:
            return words([value] * self.lanes)

        bits = b.bitcast(vector, words)
        size = b.and_(bits, word(0x7FFF_FFFF))
        odd = b.and_(b.lshr(size, word(13)), word(1))
        normal = b.lshr(b.add(b.add(size, word(0xFFF - (112 << 23))), odd), word(13))
        # Adding 0.5 leaves a small number's ten rounded bits at the bottom of the word.
        shifted = b.fadd(b.bitcast(size, vector.type), vector.type([0.5] * self.lanes))
        small = b.sub(b.bitcast(shifted, words), word(0x3F00_0000))
        large = b.select(b.icmp_signed(">", size, word(0x7F80_0000)), word(0x7E00), word(0x7C00))
        half = b.select(b.icmp_signed("<", size, word(113 << 23)), small, normal)
        half = b.select(b.icmp_signed("<", size, word(143 << 23)), half, large)
        half = b.or_(half, b.and_(b.lshr(bits, word(16)), word(0x8000)))
        return b.trunc(half, ir.VectorType(ir.IntType(16), self.lanes))

    def compute(self, vectors: list[Any], recipe: Recipe, operands: Any) -> list[Any]:
        dtype, used = np.dtype(recipe.source), 0
        for step in recipe.steps:
            if step in _ARITHMETIC:
                operate = getattr(self.builder, _ARITHMETIC[step])
                vectors = [
                    operate(vector, self.splat(operands, dtype, index))
                    for index, vector in enumerate(vectors, used)
                ]
                used += self.channels
            else:
                vectors = [self.cast(vector, dtype, np.dtype(step)) for vector in vectors]
                dtype = np.dtype(step)
        return vectors


# Recipes by name. A cached kernel must refer to its recipe by a constant that is the same in
# every process, so it passes the name to these intrinsics as a literal.
_recipes: dict[str, Recipe] = {}


@intrinsic(prefer_literal=True)
def _move(  # type: ignore[no-untyped-def]
    _, name, lanes, backward, source, source_plane, ahead, operands, target, target_plane
):
    """Convert ``lanes`` pixels, and ask for the memory ``ahead`` bytes on."""
    recipe = _recipes[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, source_plane, ahead, operands, target, target_plane = values[3:]
        emit = _Emitter(builder, recipe.channels, lanes.literal_value)
        if emit.lanes > 1 and recipe.planar_source:
            emit.prefetch(builder.add(source, ahead), source_plane, recipe.channels)
        elif emit.lanes > 1:
            read = emit.lanes * recipe.channels * np.dtype(recipe.source).itemsize
            emit.prefetch(
                builder.add(source, ahead), ahead.type(_LINE_BYTES), -(-read // _LINE_BYTES)
            )
        vectors = emit.load(source, source_plane, np.dtype(recipe.source), recipe.planar_source)
        if backward.literal_value:
            vectors = [emit.shuffle(vector, range(emit.lanes)[::-1]) for vector in vectors]
        vectors = emit.compute(vectors, recipe, operands)
        write = emit.stream if recipe.streaming and emit.lanes > 1 else emit.store
        write(vectors, target, target_plane, recipe.planar_target)

    return types.void(name, lanes, backward, *[types.int64] * 6), generate


@intrinsic(prefer_literal=True)
def _fill(_, name, lanes, colour, target, target_plane):  # type: ignore[no-untyped-def]
    """Write ``lanes`` pixels of one colour."""
    recipe = _recipes[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        colour, target, target_plane = values[2:]
        emit = _Emitter(builder, recipe.channels, lanes.literal_value)
        vectors = [emit.splat(colour, np.dtype(recipe.target), c) for c in range(recipe.channels)]
        emit.store(vectors, target, target_plane, recipe.planar_target)

    return types.void(name, lanes, *[types.int64] * 3), generate


@intrinsic
def _fence(_):  # type: ignore[no-untyped-def]
    """Make streamed stores visible before the result is announced."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@functools.cache
def specialise(recipe: Recipe) -> Any:
    """The kernel for a recipe. See ``convert`` below for its arguments."""
    layouts = [
        "planar" if planar else "packed" for planar in (recipe.planar_source, recipe.planar_target)
    ]
    name = "_".join([recipe.source, str(recipe.channels), layouts[0], *recipe.steps, layouts[1]])
    name += "_streaming" if recipe.streaming else ""
    _recipes[name] = recipe
    source_size, target_size = np.dtype(recipe.source).itemsize, np.dtype(recipe.target).itemsize
    source_pixel = source_size * (1 if recipe.planar_source else recipe.channels)
    target_pixel = target_size * (1 if recipe.planar_target else recipe.channels)
    pixel_bytes = target_size * recipe.channels
    lanes = recipe.lanes

    def convert(  # type: ignore[no-untyped-def]
        images, source_row, source_plane, ys, xs, height, width, operands, colour, runs, out
    ):
        """Fill the contiguous images at address ``out``.

        A row of ``images`` is the source's address, then a start and a step into ``ys``, then
        the same for ``xs``. Those tables give source coordinates, or ``FILL``. ``operands`` and
        ``colour`` are addresses of a value a channel. ``runs`` is (width, 3) of scratch space.
        """
        count = images.shape[0]
        target_plane = height * width * target_size
        run_count, x = 0, 0
        for n in range(count):
            # Cut a row into runs of fill, or of neighbouring pixels in either direction.
            if n and (images[n, 3] != images[n - 1, 3] or images[n, 4] != images[n - 1, 4]):
                run_count, x = 0, 0
            while x < width:
                at, along = images[n, 3] + x * images[n, 4], images[n, 4]
                first, step, length = xs[at], 0, 1
                if first != FILL:
                    step = -1 if x + 1 < width and xs[at + along] < first else 1
                while x + length < width and xs[at + length * along] == first + length * step:
                    if step and first + length * step == FILL:
                        break
                    length += 1
                runs[run_count, 0], runs[run_count, 1], runs[run_count, 2] = first, step, length
                run_count += 1
                x += length

            ahead = images[n + 1, 0] - images[n, 0] if n + 1 < count else 0
            if height * width > 4096:  # too large to fetch a whole image early
                ahead = 1024
            for y in range(height):
                line = ys[images[n, 1] + y * images[n, 2]]
                target = out + n * height * width * pixel_bytes + y * width * target_pixel
                row = images[n, 0] + line * source_row
                for run in range(1 if line == FILL else run_count):
                    first, step, length = runs[run, 0], runs[run, 1], runs[run, 2]
                    if line == FILL:
                        step, length = 0, width
                    source = row + first * source_pixel
                    last = length - lanes  # the last vector overlaps the one before it
                    if last < 0:
                        for i in range(length):
                            to = target + i * target_pixel
                            if step == 0:
                                _fill(name, 1, colour, to, target_plane)
                            else:
                                at = source + i * step * source_pixel
                                _move(name, 1, 0, at, source_plane, 0, operands, to, target_plane)
                    else:
                        i = -lanes
                        while i < last:
                            i = min(i + lanes, last)
                            to = target + i * target_pixel
                            if step > 0:
                                at = source + i * source_pixel
                                _move(
                                    name,
                                    lanes,
                                    0,
                                    at,
                                    source_plane,
                                    ahead,
                                    operands,
                                    to,
                                    target_plane,
                                )
                            elif step < 0:
                                at = source - (i + lanes - 1) * source_pixel
                                _move(
                                    name,
                                    lanes,
                                    1,
                                    at,
                                    source_plane,
                                    ahead,
                                    operands,
                                    to,
                                    target_plane,
                                )
                            else:
                                _fill(name, lanes, colour, to, target_plane)
                    target += length * target_pixel
        _fence()

    convert.__qualname__ = f"convert_{name}"  # a cache file and a symbol of its own
    return kernel(convert)
