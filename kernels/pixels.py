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
        return _LINE_BYTES // size if self.streaming else 16 if size == 1 else 8

    @property
    def target(self) -> str:
        return [self.source, *(step for step in self.steps if step not in _ARITHMETIC)][-1]


def _scalar(dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "f":
        return {2: ir.IntType(16), 4: ir.FloatType(), 8: ir.DoubleType()}[dtype.itemsize]
    return ir.IntType(8 * dtype.itemsize)


class _Emitter:
    """Emits code for ``lanes`` pixels at a time: a vector a channel, or one of whole pixels."""

    def __init__(self, context: Any, builder: Any, recipe: Recipe, lanes: int) -> None:
        self.builder, self.recipe, self.lanes = builder, recipe, lanes
        self.channels = recipe.channels
        self.has_fma = "+fma" in context.codegen().magic_tuple()[2].split(",")

    def pointer(self, address: Any, kind: Any, stride: Any = None, index: int = 0) -> Any:
        if index:
            address = self.builder.add(address, self.builder.mul(stride, stride.type(index)))
        return self.builder.inttoptr(address, kind.as_pointer())

    def shuffle(self, vector: Any, picks: Sequence[int], other: Any = None) -> Any:
        mask = ir.Constant(ir.VectorType(_INT32, len(picks)), list(picks))
        return self.builder.shuffle_vector(vector, vector if other is None else other, mask)

    def join(self, vectors: list[Any]) -> Any:
        """End to end, with unused lanes after them. A shuffle takes only two, of equal width."""
        while len(vectors) > 1:
            vectors = vectors + [vectors[0].type(ir.Undefined)] * (len(vectors) % 2)
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.shuffle(a, range(2 * a.type.count), b) for a, b in pairs]
        return vectors[0]

    def in_target_order(self, planes: list[Any]) -> list[Any]:
        if self.recipe.planar_target:
            return planes
        step, groups = min(self.lanes, 16), []  # byte shuffles work within 16 bytes
        picks = [c * step + x for x in range(step) for c in range(self.channels)]
        for first in range(0, self.lanes, step):
            pieces = [self.shuffle(plane, range(first, first + step)) for plane in planes]
            groups.append(self.shuffle(self.join(pieces), picks))
        return [self.shuffle(self.join(groups), range(self.lanes * self.channels))]

    def constants(self, address: Any, dtype: np.dtype[Any], first: int) -> list[Any]:
        """A value a channel, from a table that does not change while the kernel runs."""
        kind, planes = _scalar(dtype), []
        for index in range(first, first + self.channels):
            pointer = self.pointer(address, kind, address.type(dtype.itemsize), index)
            value = self.builder.load(pointer)
            value.set_metadata("invariant.load", self.builder.module.add_metadata([]))
            single = self.builder.insert_element(ir.VectorType(kind, 1)(None), value, _INT32(0))
            planes.append(self.shuffle(single, [0] * self.lanes))
        return self.in_target_order(planes)

    def load(self, address: Any, plane: Any, backward: bool) -> list[Any]:
        planar, channels = self.recipe.planar_source, range(self.channels)
        width = self.lanes if planar else self.lanes * self.channels
        kind = ir.VectorType(_scalar(np.dtype(self.recipe.source)), width)
        planes = [
            self.builder.load(self.pointer(address, kind, plane, c), align=1)
            for c in (channels if planar else [0])
        ]
        if not planar:
            planes = [self.shuffle(planes[0], range(c, width, self.channels)) for c in channels]
        if backward:
            planes = [self.shuffle(vector, range(self.lanes)[::-1]) for vector in planes]
        return self.in_target_order(planes)

    def prefetch(self, address: Any, plane: Any) -> None:
        """Ask for the pixels at ``address``, as memory that will be read only once."""
        count = self.channels
        if not self.recipe.planar_source:
            size = self.lanes * self.channels * np.dtype(self.recipe.source).itemsize
            plane, count = plane.type(_LINE_BYTES), -(-size // _LINE_BYTES)
        for index in range(count):
            pointer = self.pointer(address, _BYTE, plane, index)
            self.call("llvm.prefetch.p0", ir.VoidType(), pointer, *map(_INT32, (0, 0, 1)))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

    def store(self, vectors: list[Any], address: Any, plane: Any) -> None:
        for index, vector in enumerate(vectors):
            self.builder.store(vector, self.pointer(address, vector.type, plane, index), align=1)

    def stream(self, vectors: list[Any], address: Any, plane: Any) -> None:
        """Store without first reading the old contents, which doubles the rate to main memory."""
        builder, piece_type = self.builder, ir.VectorType(ir.IntType(64), 2)
        count = 16 // np.dtype(self.recipe.target).itemsize
        for index, vector in enumerate(vectors):
            start = builder.add(address, builder.mul(plane, plane.type(index)))
            for number, first in enumerate(range(0, vector.type.count, count)):
                piece = builder.bitcast(
                    self.shuffle(vector, range(first, first + count)), piece_type
                )
                pointer = self.pointer(start, piece_type, start.type(16), number)
                store = builder.store(piece, pointer, align=16)
                store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    def cast(self, vector: Any, source: np.dtype[Any], target: np.dtype[Any]) -> Any:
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

    def halve(self, vector: Any) -> Any:
        """The float16 bits nearest to float32 values. Not every CPU has an instruction for it."""
        b, lanes = self.builder, vector.type.count
        words = ir.VectorType(_INT32, lanes)

        def word(value: int) -> Any:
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

    def divide_finite(self, value: Any, divisor: Any, reciprocal: Any) -> Any:
        """The correctly rounded quotient, from a reciprocal and one correction. It is quicker."""
        builder, kind = self.builder, value.type
        fma = f"llvm.fma.v{kind.count}f32"
        estimate = builder.fmul(value, reciprocal)
        error = self.call(fma, kind, builder.fneg(estimate), divisor, value)
        return self.call(fma, kind, error, reciprocal, estimate)

    def compute(self, vectors: list[Any], operands: Any) -> list[Any]:
        dtype, used = np.dtype(self.recipe.source), 0
        finite = dtype.kind != "f"
        for step in self.recipe.steps:
            if step in _ARITHMETIC:
                operate = getattr(self.builder, _ARITHMETIC[step])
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
        emit = _Emitter(context, builder, recipe, lanes.literal_value)
        if emit.lanes > 1:
            emit.prefetch(builder.add(source, ahead), source_plane)
        vectors = emit.compute(emit.load(source, source_plane, backward.literal_value), operands)
        write = emit.stream if recipe.streaming and emit.lanes > 1 else emit.store
        write(vectors, target, target_plane)

    return types.void(name, lanes, backward, *[types.int64] * 6), generate


@intrinsic(prefer_literal=True)
def _fill(_, name, lanes, colour, target, target_plane):  # type: ignore[no-untyped-def]
    """Write ``lanes`` pixels of one colour."""
    recipe = _recipes[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        colour, target, target_plane = values[2:]
        emit = _Emitter(context, builder, recipe, lanes.literal_value)
        emit.store(emit.constants(colour, np.dtype(recipe.target), 0), target, target_plane)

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
        images, source_row, planes, ys, xs, height, width, operands, colour, runs, out
    ):
        """Fill the contiguous images at address ``out``.

        A row of ``images`` is the source's address, then a start and a step into ``ys``, then
        the same for ``xs``. ``source_row`` and ``planes`` are the source's strides in bytes.
        The tables give source coordinates, or ``FILL``. ``operands`` is the
        address of each step's operands and their reciprocals, (steps, 2, channels), and ``colour``
        that of the fill. ``runs`` is (n, 4) of scratch space, with two rows for each run that
        an image's row can have.
        """
        count = images.shape[0]
        target_plane = height * width * target_size
        middle = runs.shape[0] // 2
        low, high, x = middle, middle, 0
        for n in range(count):
            # Cut a row into runs of fill, or of neighbouring pixels in either direction.
            start, along = images[n, 3], images[n, 4]
            if n and (start != images[n - 1, 3] or along != images[n - 1, 4]):
                low, high, x = middle, middle, 0
            while x < width:
                at = start + x * along
                first, step, length = xs[at], 0, 1
                if first != FILL:
                    step = -1 if first and x + 1 < width and xs[at + along] == first - 1 else 1
                while x + length < width and xs[at + length * along] == first + length * step:
                    if step and first + length * step == FILL:
                        break
                    length += 1
                run, place, x = high, x, x + length
                if step:
                    high += 1
                else:  # fill is written first, so a short run can spill over as a whole vector
                    low = run = low - 1
                    if length < lanes <= width:
                        place, length = min(place, width - lanes), lanes
                runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3] = place, length, first, step

            ahead = images[n + 1, 0] - images[n, 0] if n + 1 < count else 0
            if height * width > 4096:  # too large to fetch a whole image early
                ahead = 3 * source_row * images[n, 2] if source_row else 1024
            origin, y_start, y_along = images[n, 0], images[n, 1], images[n, 2]
            image = out + n * height * width * pixel_bytes
            for run in range(low, high):
                place, length, first, step = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
                column = origin + first * source_pixel
                last = length - lanes  # the last vector overlaps the one before it
                for y in range(height):
                    line = ys[y_start + y * y_along]
                    source = column + line * source_row
                    target = image + (y * width + place) * target_pixel
                    way = 0 if line == FILL else step
                    i = -lanes if last >= 0 else last
                    while i < last:
                        i = min(i + lanes, last)
                        to = target + i * target_pixel
                        if way > 0:
                            at = source + i * source_pixel
                            _move(name, lanes, 0, at, planes, ahead, operands, to, target_plane)
                        elif way < 0:
                            at = source - (i + lanes - 1) * source_pixel
                            _move(name, lanes, 1, at, planes, ahead, operands, to, target_plane)
                        else:
                            _fill(name, lanes, colour, to, target_plane)
                    for i in range(length if last < 0 else 0):
                        to = target + i * target_pixel
                        if way:
                            at = source + i * way * source_pixel
                            _move(name, 1, 0, at, planes, 0, operands, to, target_plane)
                        else:
                            _fill(name, 1, colour, to, target_plane)
        _fence()

    convert.__qualname__ = f"convert_{name}"  # a cache file and a symbol of its own
    return kernel(convert)
