"""Copies large rows past the cache.

An ordinary store fetches the line that it overwrites, which halves the rate to main memory, and
the C library avoids that only for copies far larger than a row.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from mploader.kernels import native
from mploader.kernels.assembly import WORD, Function, Word

_LINE_BYTES, _READ_AHEAD_BYTES, _PIECE_BYTES = 64, 512, 512 << 10
_LINE, _INT32 = ir.VectorType(WORD, _LINE_BYTES // 8), ir.IntType(32)


def copy(cold: bool) -> Callable[..., None]:
    """The kernel ``(target, source, nbytes)``, for two lines or more.

    Reading ahead helps a ``cold`` source, and slows one that is still in cache by far more.
    """
    name = "stream_cold" if cold else "stream"

    def text() -> str:
        code = Function(name, 3)
        _stream(code, cold, *code.arguments)
        return _finished(code)

    return native.load(name, 3, text, "streaming")


def gather(cold: bool) -> Callable[..., None]:
    """The kernel that makes a ``copy`` from each of many sources, in pieces that threads share.

    It takes the address of these int64: the target, the step between its rows, the address of the
    sources, their number, the bytes of each, the threads to add, and 0. Those threads end with it.
    """
    name = "gather_cold" if cold else "gather"

    def text() -> str:
        code = Function(name, 1)
        (job,), builder, thread = code.arguments, code.builder, code.scratch(1)
        target, step, sources, count, nbytes, helpers = (job[n] for n in range(6))
        started = code.variable(0)
        with code.when(helpers > 0):  # each thread starts the next
            job[5] = helpers - 1
            arguments = thread.value, WORD(0), builder.ptrtoint(builder.function, WORD), job.value
            failure = builder.sext(code.call("pthread_create", _INT32, *arguments), WORD)
            started.set(Word(builder, failure).equals(0).choose(1, 0))
        pieces = nbytes // _PIECE_BYTES + 1
        with code.loop() as only_while:
            taken = builder.atomic_rmw("add", (job + 48).pointer(WORD), WORD(1), "monotonic")
            only_while((row := (number := Word(builder, taken)) // pieces) < count)
            piece = number - row * pieces
            start, stop = (nbytes * end // pieces for end in (piece, piece + 1))
            _stream(code, cold, target + row * step + start, sources[row] + start, stop - start)
        builder.fence("seq_cst")
        with code.when(started > 0):
            code.call("pthread_join", _INT32, thread[0].value, WORD(0))
        return code.finish()

    return native.load(name, 1, text, "streaming")


def _stream(code: Function, cold: bool, target: Word, source: Word, nbytes: Word) -> None:
    builder = code.builder

    def move(offset: Word | int, align: int) -> ir.StoreInstr:
        line = builder.load((source + offset).pointer(_LINE), align=1)
        return builder.store(line, (target + offset).pointer(_LINE), align=align)

    # Ordinary stores do the two ends, which may overlap the target's whole lines.
    move(0, 1)
    move(last := nbytes - _LINE_BYTES, 1)
    offset = code.variable(target * -1 & _LINE_BYTES - 1)
    with code.loop() as only_while:
        only_while(offset < last + 1)
        if cold:
            code.prefetch(source + offset + _READ_AHEAD_BYTES, once=True)
        move(offset, _LINE_BYTES).set_metadata("nontemporal", code.module.add_metadata([_INT32(1)]))
        offset.set(offset + _LINE_BYTES)


def _finished(code: Function) -> str:
    code.builder.fence("seq_cst")  # such stores are otherwise not ordered before the announcement
    return code.finish()
