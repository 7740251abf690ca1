"""Hands a generator to each of this thread's torch operators that would use the default one."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch

_NAME = "generator"
_FILLS = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}
_FACTORIES = ("rand", "randn", "randint", "randperm", *_FILLS)


@contextlib.contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    mode = _Mode(generator)  # held here, since torch 2.6 uses it after dropping its own reference
    _python_dispatch._push_mode(mode)  # entering it would also set flags that all threads share
    try:
        yield
    finally:
        _python_dispatch._pop_mode()


class _Mode(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        seeded, place = _with_generator(func)
        if seeded is None or not _is_on_cpu(args, kwargs):
            return func(*args, **kwargs)
        given = args[place] if place < len(args) else kwargs.get(_NAME)
        if given is not None and given._cdata != torch.default_generator._cdata:  # type: ignore[attr-defined]
            return func(*args, **kwargs)
        if place < len(args):
            return seeded(*args[:place], self.generator, *args[place + 1 :], **kwargs)
        return seeded(*args, **kwargs | {_NAME: self.generator})


def _is_on_cpu(args: tuple[object, ...], kwargs: dict[str, Any]) -> bool:
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
    device = kwargs.get("device") or next((each.device for each in tensors), "cpu")
    return torch.device(device).type == "cpu"


@functools.cache
def _with_generator(operator: Any) -> tuple[Any, int]:
    """The form of an operator that takes a generator, if there is one, and that one's position."""
    if not hasattr(operator, "_schema"):
        return None, 0
    packet, own = operator.overloadpacket, _arguments(operator)
    others = packet.overloads() if packet.__name__ in _FACTORIES else ()
    for form in (operator, *(getattr(packet, name) for name in others)):
        names = [name for name, _ in _arguments(form)]
        rest = [each for each in _arguments(form) if each[0] != _NAME]
        if _NAME in names and (form is operator or rest == own):
            return form, names.index(_NAME)
    if fill := _FILLS.get(packet.__name__):
        return functools.partial(_filled_like, fill), sys.maxsize
    return None, 0


def _filled_like(
    fill: str, like: torch.Tensor, *bounds: int, generator: torch.Generator, **options: Any
) -> torch.Tensor:
    """What torch does for these, where its version has no form that takes a generator."""
    bounds = (0, *bounds) if len(bounds) == 1 else bounds
    return getattr(torch.empty_like(like, **options), fill)(*bounds, generator=generator)


def _arguments(operator: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in operator._schema.arguments]
