"""Copies a row into a batch that is too large for the cache, without reading the batch first.

An ordinary store fetches the line that it overwrites, which halves the rate to main memory, and
the C library avoids that only for copies far larger than a row. The loop is built with
llvmlite, the code generator under numba, which loads in a tenth of the time that numba takes.
"""

from __future__ import annotations

import ctypes
import functools
import platform
from typing import Any

import numpy as np

COLUMN_BYTES = 16 << 20  # a smaller batch may still be in cache when it is used
_PAYS_AFTER_BYTES = 1 << 30  # of ordinary copying, which loses about what loading LLVM costs
_LINE = 64
_READ_AHEAD_BYTES = 512
_copied = 0


def copy(target: int, source: int, nbytes: int) -> None:
    """``memcpy``, for two lines or more."""
    global _copied
    _copied += nbytes
    stream = _compiled() if _copied >= _PAYS_AFTER_BYTES else None
    (stream or ctypes.memmove)(target, source, nbytes)


def gather(target: int, step: int, sources: np.ndarray, nbytes: int) -> None:
    """``copy`` from each of these addresses to rows ``step`` apart, if it can without the GIL."""
    global _copied
    if _copied + len(sources) * nbytes >= _PAYS_AFTER_BYTES and (stream := _compiled()):
        _copied += len(sources) * nbytes
        table = np.ascontiguousarray(sources, np.int64)
        stream.each(target, step, table.ctypes.data, len(table), nbytes)
        return
    for number, source in enumerate(sources.tolist()):
        copy(target + number * step, source, nbytes)


def copied() -> int:
    """The bytes that ``copy`` has moved in this process, and those noted."""
    return _copied


def note(nbytes: int) -> None:
    """Count what workers have copied, so that those forked later inherit the loop if it pays."""
    global _copied
    _copied += nbytes
    if _copied >= _PAYS_AFTER_BYTES:
        _compiled()


def prepare() -> None:
    """Compile now, for the workers that are about to be forked."""
    note(_PAYS_AFTER_BYTES)


@functools.cache
def _compiled() -> Any:
    if platform.machine() != "x86_64":  # ARM cores notice such a run of stores by themselves
        return None
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(opt=1)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(_module())), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 3)
    stream: Any = signature(engine.get_function_address("stream"))
    stream.each = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 5)(
        engine.get_function_address("each")
    )
    stream.engine = engine  # which owns the code
    return stream


def _module() -> Any:
    """``stream(target, source, nbytes)``, for two lines or more."""
    from llvmlite import ir

    word, half, module = ir.IntType(64), ir.IntType(32), ir.Module()
    line = ir.VectorType(word, _LINE // 8).as_pointer()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [word] * 3), "stream")
    hint = ir.FunctionType(ir.VoidType(), [line, half, half, half])
    prefetch = ir.Function(module, hint, "llvm.prefetch.p0")
    target, source, nbytes = function.args
    entry, loop, done = (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(entry)

    def at(start: Any, offset: Any) -> Any:
        return builder.inttoptr(builder.add(start, offset), line)

    def move(offset: Any, align: int) -> Any:
        data = builder.load(at(source, offset), align=1)
        return builder.store(data, at(target, offset), align=align)

    # Ordinary stores do the two ends, which may overlap the target's whole lines.
    last = builder.sub(nbytes, word(_LINE))
    move(word(0), 1)
    move(last, 1)
    first = builder.and_(builder.neg(target), word(_LINE - 1))
    builder.branch(loop)

    builder.position_at_end(loop)
    offset = builder.phi(word)
    # Read as used once, so that the source does not push the interpreter out of the cache.
    ahead = at(source, builder.add(offset, word(_READ_AHEAD_BYTES)))
    builder.call(prefetch, [ahead, half(0), half(0), half(1)])
    move(offset, _LINE).set_metadata("nontemporal", module.add_metadata([half(1)]))
    following = builder.add(offset, word(_LINE))
    offset.add_incoming(first, entry)
    offset.add_incoming(following, loop)
    builder.cbranch(builder.icmp_unsigned("<=", following, last), loop, done)

    builder.position_at_end(done)
    builder.fence("seq_cst")  # such stores are otherwise not ordered before the announcement
    builder.ret_void()
    _add_each(module, function)
    return module


def _add_each(module: Any, stream: Any) -> None:
    """``each(target, step, sources, count, nbytes)``, for a count of one or more."""
    from llvmlite import ir

    word = ir.IntType(64)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [word] * 5), "each")
    target, step, sources, count, nbytes = function.args
    entry, loop, done = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(loop)
    builder = ir.IRBuilder(loop)
    row = builder.phi(word)
    source = builder.load(builder.gep(builder.inttoptr(sources, word.as_pointer()), [row]))
    builder.call(stream, [builder.add(target, builder.mul(row, step)), source, nbytes])
    row.add_incoming(word(0), entry)
    row.add_incoming(following := builder.add(row, word(1)), loop)
    builder.cbranch(builder.icmp_unsigned("<", following, count), loop, done)
    ir.IRBuilder(done).ret_void()
