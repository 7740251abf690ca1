"""Unaligned loads, stores and vector steps on byte arrays, for the record parsers.

Each takes an array and a byte offset, and checks it exactly when numba checks its own indexing
(``NUMBA_BOUNDSCHECK=1``), so a fuzzer sees every access.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.cgutils import ir as ir
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from mploader.kernels.compiler import jit

# What an intrinsic gives numba: its signature, and the function that emits its code.
Intrinsic = tuple[Signature, Callable[..., object]]
Values = Sequence[ir.Value]
LINE = 64
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_BYTES, _WORDS, _LANES = ir.VectorType(_I8, 16), ir.VectorType(_I16, 8), ir.VectorType(_I32, 4)


def kernel(function: Callable[..., Any]) -> Dispatcher:
    """Works as ``jit.kernel`` does, for a function that allocates nothing. That is quicker."""
    compiled = jit.kernel(function)
    # Counting references would cost more than parsing a small record.
    compiled.targetoptions.update(_nrt=False, no_cfunc_wrapper=True)
    return compiled


def inlined(function: Callable[..., Any]) -> Dispatcher:
    """A ``kernel`` that becomes part of each that calls it."""
    compiled = kernel(function)
    compiled.targetoptions["forceinline"] = True
    return compiled


def pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    array: tuple[types.Array, ir.Value],
    at: ir.Value,
    size: ir.Value | int,
    kind: ir.Type = _I8,
) -> ir.Value:
    """A pointer to ``size`` items of ``array`` from ``at`` on, checked if bounds checks are on."""
    fields = context.make_array(array[0])(context, builder, array[1])
    if config.BOUNDSCHECK:
        end = builder.add(at, _I64(size) if isinstance(size, int) else size)
        limit = builder.add(fields.nitems, _I64(1))
        cgutils.do_boundscheck(context, builder, at, builder.add(end, _I64(1)))
        cgutils.do_boundscheck(context, builder, end, limit)
    return builder.bitcast(builder.gep(fields.data, [at]), kind.as_pointer())


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _has_sse4(context: BaseContext) -> bool:
    return {"+ssse3", "+crc32"} <= set(context.codegen().magic_tuple()[2].split(","))


@intrinsic
def has_sse4(_: Context) -> Intrinsic:
    """Whether the CPU has the instructions that ``crc_word`` and the ``spread_`` steps need."""
    return types.boolean(), lambda context, *_: cgutils.bool_t(_has_sse4(context))


def _viewer(item: types.Type) -> Callable[..., Any]:
    kind = types.Array(item, 1, "C")

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        array, size = context.make_array(kind)(context, builder), _I64(item.bitwidth // 8)
        data = builder.inttoptr(arguments[0], context.get_data_type(item).as_pointer())
        populate_array(array, data, [arguments[1]], [size], size, None)
        return array._getvalue()

    return intrinsic(lambda _, address, count: (kind(types.int64, types.int64), emit))


view, words = _viewer(types.uint8), _viewer(types.int64)  # the memory at an address, as a vector


@intrinsic
def load(_: Context, data: types.Type, at: types.Type, kind: types.Type) -> Intrinsic:
    """The ``kind`` at byte ``at``, as an int64 or a float64."""
    stored = kind.instance_type
    result = types.float64 if isinstance(stored, types.Float) else types.int64

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        size, item = stored.bitwidth // 8, context.get_data_type(stored)
        place = pointer(context, builder, (data, arguments[0]), arguments[1], size, item)
        return context.cast(builder, builder.load(place, align=1), stored, result)

    return result(data, types.int64, kind), emit


@intrinsic
def store(
    _: Context, out: types.Type, at: types.Type, kind: types.Type, value: types.Type
) -> Intrinsic:
    stored = kind.instance_type

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        size, item = stored.bitwidth // 8, context.get_data_type(stored)
        place = pointer(context, builder, (out, arguments[0]), arguments[1], size, item)
        builder.store(context.cast(builder, arguments[3], value, stored), place, align=1)

    return types.void(out, types.int64, kind, value), emit


@intrinsic
def top_bits(_: Context, data: types.Type, at: types.Type) -> Intrinsic:
    """The top bit of each of eight bytes, the first byte's lowest."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        eight = ir.VectorType(_I8, 8)
        place = pointer(context, builder, (data, arguments[0]), arguments[1], 8, eight)
        tops = builder.icmp_signed("<", builder.load(place, align=1), eight([0] * 8))
        return builder.zext(builder.bitcast(tops, _I8), _I64)

    return types.int64(data, types.int64), emit


@intrinsic
def prefetch(_: Context, address: types.Type) -> Intrinsic:
    """Asks for the memory at ``address`` early. It is only a hint, so any address is safe."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        place = builder.inttoptr(arguments[0], _I8.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _I32(0), _I32(3), _I32(1))

    return types.void(types.int64), emit


@intrinsic
def move(
    _: Context, out: types.Type, to: types.Type, data: types.Type, at: types.Type, size: types.Type
) -> Intrinsic:
    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        target = pointer(context, builder, (out, arguments[0]), arguments[1], arguments[4])
        source = pointer(context, builder, (data, arguments[2]), arguments[3], arguments[4])
        cgutils.raw_memcpy(builder, target, source, arguments[4], 1)

    return types.void(out, types.int64, data, types.int64, types.int64), emit


@intrinsic
def stream_line(
    _: Context, out: types.Type, to: types.Type, data: types.Type, at: types.Type
) -> Intrinsic:
    """Copy to a whole cache line without reading it first. ``fence`` must follow in the end."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        line = ir.VectorType(_I64, LINE // 8)
        target = pointer(context, builder, (out, arguments[0]), arguments[1], LINE, line)
        source = pointer(context, builder, (data, arguments[2]), arguments[3], LINE, line)
        written = builder.store(builder.load(source, align=1), target, align=LINE)
        written.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(out, types.int64, data, types.int64), emit


@intrinsic
def fence(_: Context) -> Intrinsic:
    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def crc_word(_: Context, crc: types.Type, word: types.Type) -> Intrinsic:
    """CRC-32C after eight more bytes."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        if not _has_sse4(context):
            return arguments[0]
        return call(builder, "llvm.x86.sse42.crc32.64.64", _I64, *arguments)

    return types.int64(types.int64, types.int64), emit


def _spreading(halves: int, finish: Callable[..., ir.Value]) -> Callable[..., Any]:
    """A step that shuffles 16 bytes into ``4 * halves`` lanes by a row of 32 bytes of ``table``,
    finishes each four, and writes them as integers of ``size`` bytes, 4 or 8."""

    def step(
        _: Context,
        out: types.Type,
        to: types.Type,
        size: types.Type,
        data: types.Type,
        at: types.Type,
        table: types.Type,
        row: types.Type,
    ) -> Intrinsic:
        def emit(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
        ) -> None:
            if not _has_sse4(context):
                return
            target, to, size, source, at, rules, row = arguments

            def sixteen(array: ir.Value, start: ir.Value) -> ir.Value:
                return builder.load(pointer(context, builder, array, start, 16, _BYTES), align=1)

            packed, row = sixteen((data, source), at), builder.mul(row, _I64(32))
            rule = [sixteen((table, rules), builder.add(row, _I64(16 * n))) for n in range(2)]
            results = [
                finish(
                    builder, call(builder, "llvm.x86.ssse3.pshuf.b.128", _BYTES, packed, r), rule
                )
                for r in rule[:halves]
            ]
            with builder.if_else(builder.icmp_signed("==", size, _I64(4))) as branches:
                for branch, width in zip(branches, (4, 8), strict=True):
                    with branch:
                        kind = ir.VectorType(ir.IntType(8 * width), 4)
                        for half, lanes in enumerate(results):
                            start = builder.add(to, _I64(4 * width * half))
                            place = pointer(context, builder, (out, target), start, 4 * width, kind)
                            builder.store(builder.sext(lanes, kind), place, align=1)

        number = types.int64
        return types.void(out, number, number, data, number, table, number), emit

    return intrinsic(step)


def _join_sevens(builder: ir.IRBuilder, lanes: ir.Value, rule: ir.Value) -> ir.Value:
    sevens = builder.and_(lanes, _BYTES([127] * 16))
    pairs = call(builder, "llvm.x86.ssse3.pmadd.ub.sw.128", _WORDS, _BYTES([1, -128] * 8), sevens)
    return call(builder, "llvm.x86.sse2.pmadd.wd", _LANES, pairs, _WORDS([1, 1 << 14] * 4))


def _extend_signs(builder: ir.IRBuilder, lanes: ir.Value, rule: ir.Value) -> ir.Value:
    signs = builder.bitcast(rule[1], _LANES)
    return builder.sub(builder.xor(builder.bitcast(lanes, _LANES), signs), signs)


spread_varints = _spreading(2, _join_sevens)  # a row is two shuffles
spread_signed = _spreading(1, _extend_signs)  # a row is a shuffle, then each lane's sign bit
