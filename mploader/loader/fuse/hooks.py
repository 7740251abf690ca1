"""Swaps a library's function for one that tries ours first, in threads that have a session."""

from __future__ import annotations

import functools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import TypeGuard

from mploader.loader.fuse.session import current

_LIBRARIES = frozenset({"PIL", "timm", "torch", "torchvision", *sys.stdlib_module_names})
_lock = threading.RLock()


def is_stock(function: object) -> TypeGuard[Callable[..., object]]:
    """Whether it is the library's own function. We cannot know what a replacement does."""
    if type(function) is not types.FunctionType:
        return False
    module = function.__globals__.get("__name__", "")
    if module.startswith("mploader.profiling."):  # a stopwatch, which changes no result
        return is_stock(vars(function).get("__wrapped__"))
    return module == __name__ or module.partition(".")[0] in _LIBRARIES


class Hook:
    """``ours`` takes the session and the call's arguments, and returns None to decline.

    ``path`` is a function of ``module``, or a class and its method.
    """

    def __init__(self, module: str, path: str, ours: Callable[..., object]) -> None:
        self.module, self._ours = module, ours
        self._class, _, self._name = path.rpartition(".")
        self._holders, self._owner = 0, object()
        self._theirs: object = None
        self._wrapper: object = None

    def _swap(self) -> None:
        module = sys.modules[self.module]
        self._owner = getattr(module, self._class, None) if self._class else module
        theirs = getattr(self._owner, "__dict__", {}).get(self._name)
        if theirs is not self._theirs and theirs is not self._wrapper:
            self._theirs = theirs
            self._wrapper = _wrapped(theirs, self._ours) if is_stock(theirs) else None
        if self._wrapper:
            setattr(self._owner, self._name, self._wrapper)

    def _restore(self) -> None:
        if self._wrapper and vars(self._owner).get(self._name) is self._wrapper:
            setattr(self._owner, self._name, self._theirs)


def _wrapped(theirs: Callable[..., object], ours: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(theirs)
    def wrapper(*given: object, **named: object) -> object:
        if (session := current.session) is not None:
            try:
                result = ours(session, *given, **named)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
            else:  # or ours does not take these arguments
                if result is not None:
                    return result[0] if type(result) is Exactly else result
        return theirs(*given, **named)

    return wrapper


class Exactly(tuple[object]):
    """Holds a result that may be None."""


def hold(hooks: Iterable[Hook]) -> list[Hook]:
    """Put in place those whose modules are imported, and return them for ``release``."""
    held = [hook for hook in hooks if hook.module in sys.modules]
    with _lock:
        for hook in held:
            hook._holders += 1
            if hook._holders == 1:
                hook._swap()
    return held


def release(held: Iterable[Hook]) -> None:
    with _lock:
        for hook in held:
            hook._holders -= 1
            if not hook._holders:
                hook._restore()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release)
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
