"""Loops and integer arithmetic for kernels that are written straight in LLVM's language."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from llvmlite import ir

WORD = ir.IntType(64)
_NOTHING = ir.VoidType()


def _operator(name: str, *first: str) -> Callable[[Word, Word | int], Word]:
    def emit(word: Word, other: Word | int) -> Word:
        return Word(word.builder, getattr(word.builder, name)(*first, word.value, raw(other)))

    return emit


def raw(word: Word | int) -> ir.Value:
    """The LLVM value."""
    return word.value if isinstance(word, Word) else WORD(word)


class Word:
    """An int64 or a truth value in the generated code. Python's operators emit its arithmetic."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self._value = builder, value

    @property
    def value(self) -> ir.Value:
        return self._value

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__ = _operator("udiv")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __gt__ = _operator("icmp_signed", "<"), _operator("icmp_signed", ">")
    equals, differs = _operator("icmp_signed", "=="), _operator("icmp_signed", "!=")

    def __bool__(self) -> bool:
        raise TypeError("its value is known only when the kernel runs")

    def choose(self, if_true: Word | int, if_false: Word | int) -> Word:
        """Selects one of two values by this truth value. Both are computed."""
        return Word(self.builder, self.builder.select(self.value, raw(if_true), raw(if_false)))

    def at_most(self, limit: Word | int) -> Word:
        return (self < limit).choose(self, limit)

    def clipped(self, limit: Word) -> Word:
        """``at_most``, where a negative number counts as a large one."""
        is_less = self.builder.icmp_unsigned("<", self.value, limit.value)
        return Word(self.builder, is_less).choose(self, limit)

    def __getitem__(self, index: Word | int) -> Word:
        """An item of the int64 array at this address."""
        return Word(self.builder, self.builder.load(self._pointer(index)))

    def __setitem__(self, index: Word | int, item: Word | int) -> None:
        self.builder.store(raw(item), self._pointer(index))

    def _pointer(self, index: Word | int) -> ir.Value:
        return (self + index * 8).pointer(WORD)

    def pointer(self, kind: ir.Type) -> ir.Value:
        """This address as an LLVM pointer."""
        return self.builder.inttoptr(self.value, kind.as_pointer())


class Variable(Word):
    """A word that can be set again. It is read anew wherever it is used."""

    def __init__(self, builder: ir.IRBuilder, first: Word | int) -> None:
        with builder.goto_entry_block():
            super().__init__(builder, builder.alloca(WORD))
        self.set(first)

    @property
    def value(self) -> ir.Value:
        return self.builder.load(self._value)

    def get(self) -> Word:
        """Its value at this point."""
        return Word(self.builder, self.value)

    def set(self, word: Word | int) -> None:
        self.builder.store(raw(word), self._value)


class Function:
    """The one function of a module. Its ``arguments`` are words."""

    def __init__(self, name: str, argument_count: int) -> None:
        self.module = ir.Module()
        signature = ir.FunctionType(_NOTHING, [WORD] * argument_count)
        function = ir.Function(self.module, signature, name)
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = [Word(self.builder, argument) for argument in function.args]

    def variable(self, first: Word | int) -> Variable:
        return Variable(self.builder, first)

    def when(self, condition: Word) -> contextlib.AbstractContextManager[None]:
        return self.builder.if_then(condition.value)

    def either(
        self, condition: Word
    ) -> contextlib.AbstractContextManager[tuple[contextlib.AbstractContextManager[None], ...]]:
        """Gives two contexts: for when it holds, and for when it does not."""
        return self.builder.if_else(condition.value)

    @contextlib.contextmanager
    def loop(self) -> Iterator[Callable[[Word], None]]:
        """Repeats its body. It gives a function that leaves the loop unless a condition holds."""
        builder = self.builder
        start, end = builder.append_basic_block(), builder.append_basic_block()

        def only_while(condition: Word) -> None:
            builder.cbranch(condition.value, rest := builder.append_basic_block(), end)
            builder.position_at_end(rest)

        builder.branch(start)
        builder.position_at_end(start)
        yield only_while
        builder.branch(start)
        builder.position_at_end(end)

    @contextlib.contextmanager
    def each(self, start: Word | int, stop: Word | int) -> Iterator[Word]:
        """As ``for index in range(start, stop)``."""
        index = self.variable(start)
        with self.loop() as only_while:
            only_while(index < stop)
            yield index.get()
            index.set(index + 1)

    def move(self, target: Word, source: Word, nbytes: Word) -> None:
        ends = (end.pointer(ir.IntType(8)) for end in (target, source))
        self.call("llvm.memmove.p0.p0.i64", _NOTHING, *ends, nbytes.value, ir.IntType(1)(0))

    def prefetch(self, address: Word) -> None:
        """Asks for memory early. It is only a hint, so any address is safe."""
        hints = map(ir.IntType(32), (0, 3, 1))  # to read, to keep in cache, and as data
        self.call("llvm.prefetch.p0", _NOTHING, address.pointer(WORD), *hints)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """One of LLVM's intrinsics or a library's functions, on LLVM values."""
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [a.type for a in arguments]), name)
        return self.builder.call(self.module.globals[name], arguments)

    def finish(self) -> str:
        """The module's text."""
        self.builder.ret_void()
        return str(self.module)
