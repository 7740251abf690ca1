"""Gives a thread global generators of its own, so that seeding them disturbs no other thread.

None of ``random``, NumPy and torch has generators for each thread, and a function's draws must
follow from its row alone. So while any thread is inside ``apart``, every global draw passes a hook
that looks at which thread is asking. A program with one thread installs none.

The hooks lie beneath the functions, so that they also catch ``from random import random``. They
rely on layouts that are not published. Each is checked first, and an unknown one is an error.
"""

from __future__ import annotations

import _random
import contextlib
import ctypes
import functools
import inspect
import multiprocessing
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mploader.randomness import mt19937_state
from mploader.randomness.mt19937_state import GeneratorSet

_WORD = ctypes.sizeof(ctypes.c_void_p)
_NO_ARGUMENTS, _ONE_ARGUMENT = 4, 8  # a built-in function's flags
_BITS_BYTES = 6 * _WORD  # a RandomState's bit generator, and its copy of that one's functions
# Not every version of NumPy takes the lock in these.
_NUMPY_ACCESSORS = ("seed", "get_state", "set_state")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.own: GeneratorSet | None = None  # its generators, while it is inside ``apart``
        self.kept: GeneratorSet | None = None  # the same, for the next time
        self.held: list[threading.Lock] = []  # NumPy's lock, for each time that it has taken it
        self.swapped = False  # whether NumPy's global generator has this thread's state


_thread = _Thread()
_changing = threading.RLock()
_users = 0
_hooks = contextlib.ExitStack()


def current() -> GeneratorSet:
    """Returns the generators that this thread's global draws come from."""
    return _thread.own or mt19937_state.SHARED


def _has_company() -> bool:
    """Whether another thread could draw. Those of a worker process all work for its task."""
    if threading.current_thread() is not threading.main_thread():
        return True
    if threading.active_count() == 1 or multiprocessing.current_process().daemon:
        return False
    return sum(map(_may_draw, threading.enumerate())) > 1


def _may_draw(thread: threading.Thread) -> bool:
    """Ours draw only inside ``apart``, and tqdm's monitor never does."""
    return not thread.name.startswith("mploader-") and type(thread).__module__ != "tqdm._monitor"


@contextlib.contextmanager
def apart() -> Iterator[GeneratorSet]:
    """Gives the generators of this thread's global draws, which no other thread uses."""
    global _users
    if _thread.own or not _has_company():
        yield current()
        return
    own = _thread.kept = _thread.kept or GeneratorSet.private()
    with _changing:
        if not _users:
            _install()
        _users += 1
    try:
        _thread.own = own
        with _torch_routed(own):
            yield own
    finally:
        end_interrupted_draw()
        _thread.own = None
        with _changing:
            _users -= 1
            if not _users:
                _hooks.close()


def _install() -> None:
    definitions, places = _python_definitions(), _numpy_places()
    if not (definitions and places):
        raise RuntimeError(
            "with these versions of Python and NumPy, your code cannot be seeded while other "
            "threads run. Loop on the main thread alone, or run it in worker processes."
        )
    with contextlib.ExitStack() as hooks:  # all of them, or none
        hooks.enter_context(_replaced(mt19937_state.python, "__class__", _RoutedRandom))
        for slot, ours in definitions:
            hooks.enter_context(_replaced(slot, "value", ctypes.addressof(ours)))
        hooks.callback(_set_numpy_lock, None)
        _set_numpy_lock(_SwappingLock())
        for name in _NUMPY_ACCESSORS:
            shared = getattr(np.random, name)
            hooks.enter_context(_replaced(np.random, name, _accessor(name, shared)))
        _hooks.push(hooks.pop_all())


@contextlib.contextmanager
def _replaced(holder: object, name: str, value: object) -> Iterator[None]:
    was = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, was)


def _routed(name: str) -> Callable[..., Any]:
    method = getattr(_random.Random, name)
    return lambda shared, *arguments: method(
        own.python if (own := _thread.own) else shared, *arguments
    )


class _Router(_random.Random):
    """Lies between ``random.Random``, whose methods the module has bound, and the twister."""

    __slots__ = ()
    random, getrandbits, seed = map(_routed, ("random", "getrandbits", "seed"))
    getstate, setstate = map(_routed, ("getstate", "setstate"))


class _RoutedRandom(random.Random, _Router):
    def __call__(self, *bits: int) -> float:
        """What the built-in ``random.random`` and ``random.getrandbits`` are pointed at."""
        return self.getrandbits(*bits) if bits else self.random()

    def __reduce__(self) -> tuple[object, ...]:
        return random.Random, (), self.getstate()

    @property
    def gauss_next(self) -> float | None:
        return vars(_thread.own.python if _thread.own else self)["gauss_next"]

    @gauss_next.setter
    def gauss_next(self, value: float | None) -> None:
        vars(_thread.own.python if _thread.own else self)["gauss_next"] = value


class _Definition(ctypes.Structure):
    """CPython's ``PyMethodDef``."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_void_p),
    )


_BUILT_IN = (
    (random.random, _NO_ARGUMENTS, "PyObject_CallObject"),
    (random.getrandbits, _ONE_ARGUMENT, "PyObject_CallOneArg"),
)


@functools.cache
def _python_definitions() -> list[tuple[ctypes.c_void_p, _Definition]] | None:
    """Finds where each built-in points to its C function, and makes a replacement for that.

    The replacement calls the generator object, which can then choose by thread. None means that the
    layout is unknown.
    """
    found: list[tuple[ctypes.c_void_p, _Definition]] = []
    for function, flags, call in _BUILT_IN:
        slot, owner = (ctypes.c_void_p * 2).from_address(id(function) + object.__basicsize__)
        if not inspect.isbuiltin(function) or owner != id(mt19937_state.python):
            return None
        ours = _Definition.from_buffer_copy(_Definition.from_address(slot or 0))
        if ours.flags != flags:
            return None
        ours.function = ctypes.cast(getattr(ctypes.pythonapi, call), ctypes.c_void_p)
        found.append((ctypes.c_void_p.from_address(id(function) + object.__basicsize__), ours))
    return found


@functools.cache
def _numpy_places() -> tuple[int, int] | None:
    """The offsets in a ``RandomState`` of its bit generator and of its lock."""
    probe = np.random.RandomState(bits := np.random.MT19937(0))
    words = mt19937_state.view(id(probe), type(probe).__basicsize__).cast("P").tolist()
    if not mt19937_state.SHARED.views or id(bits) not in words or id(bits.lock) not in words:
        return None
    first = words.index(id(bits))
    fits = words[first + 1] == bits.ctypes.state_address
    return (first * _WORD, words.index(id(bits.lock)) * _WORD) if fits else None


class _SwappingLock:
    """Replaces the lock that NumPy draws under, and puts in a thread's own state for that long.

    Ctrl-C can stop Python code at any call, even at the start of ``__exit__``. So other threads
    get the real lock's methods, and a thread that is apart ends with ``end_interrupted_draw``.
    """

    def __init__(self) -> None:
        self.real: Any = mt19937_state.numpy._bit_generator.lock

    @property
    def __enter__(self) -> Callable[[], object]:
        return self._acquire if _thread.own else self.real.__enter__

    @property
    def __exit__(self) -> Callable[..., object]:
        return _release if _thread.own else self.real.__exit__

    def _acquire(self) -> None:
        # One call takes the lock and notes that, so Ctrl-C cannot come between the two.
        _thread.held.extend(filter(type(self.real).acquire, [self.real]))
        if (own := _thread.own) and not _thread.swapped:
            self._alive = own.numpy._bit_generator, mt19937_state.numpy._bit_generator
            _swap_with(own)


def _release(*_: object) -> None:
    held = _thread.held
    if len(held) == 1 and _thread.swapped and _thread.own:
        _swap_with(_thread.own)
    lock = held[-1]
    del held[-1]  # Ctrl-C could follow a call of ``pop``
    lock.release()


def end_interrupted_draw() -> None:
    """Gives back NumPy's lock and state, if Ctrl-C stopped this thread while it had them."""
    while _thread.held:
        _release()


def _swap_with(own: GeneratorSet) -> None:
    (bits, shared_bits), (spare, shared_spare) = _pairs(own)
    new = bytes(shared_bits), bytes(bits), bytes(shared_spare), bytes(spare), not _thread.swapped
    bits[:], shared_bits[:], spare[:], shared_spare[:], _thread.swapped = new


@functools.lru_cache(64)
def _pairs(own: GeneratorSet) -> list[tuple[memoryview, ...]]:
    both: Any = own, mt19937_state.SHARED
    offset, _ = _numpy_places() or (0, 0)
    bits = tuple(mt19937_state.view(id(each.numpy) + offset, _BITS_BYTES) for each in both)
    return [bits, tuple(each.views[1] for each in both)]


def _set_numpy_lock(lock: _SwappingLock | None) -> None:
    """Replaces the lock of NumPy's global generator. None puts the real one back."""
    _, offset = _numpy_places() or (0, 0)
    new = ctypes.py_object(lock or mt19937_state.numpy._bit_generator.lock)
    slot = ctypes.c_void_p.from_address(id(mt19937_state.numpy) + offset)
    # Indexing gives a function of our own. Other libraries set argument types on the attributes.
    ctypes.pythonapi["Py_IncRef"](new)
    old, slot.value = slot.value, id(new.value)
    ctypes.pythonapi["Py_DecRef"](ctypes.c_void_p(old))


def set_bits(of: GeneratorSet, bits: np.random.BitGenerator) -> None:
    """Make NumPy's generator draw from ``bits``. That replaces its lock, which may be our hook."""
    if of is mt19937_state.SHARED and _users:
        with _changing, _lock_in_use():
            of.numpy.__init__(bits)
            _set_numpy_lock(_SwappingLock() if _users else None)
    else:
        of.numpy.__init__(bits)


def _lock_in_use() -> Any:
    _, offset = _numpy_places() or (0, 0)
    return ctypes.py_object.from_address(id(mt19937_state.numpy) + offset).value


def _accessor(name: str, shared: Callable[..., object]) -> Callable[..., object]:
    def access(*args: object, **kwargs: object) -> object:
        return (getattr(own.numpy, name) if (own := _thread.own) else shared)(*args, **kwargs)

    return access


class _TorchDefault:
    """What ``torch.manual_seed`` and its like find in place of the default generator."""

    def __getattr__(self, name: str) -> object:
        return getattr(current().torch, name)


@contextlib.contextmanager
def _torch_routed(own: GeneratorSet) -> Iterator[None]:
    if own.torch is None:
        yield
        return
    from mploader.randomness.per_thread_torch import drawing_from

    module = sys.modules["torch.random"]
    with _changing:
        if type(module.default_generator) is not _TorchDefault:
            _hooks.enter_context(_replaced(module, "default_generator", _TorchDefault()))
    with drawing_from(own.torch):
        yield


def _after_fork() -> None:
    """Reset the routing in a child, where only this thread is left.

    Another may have been drawing, or using generators of its own.
    """
    global _users
    _changing._at_fork_reinit()  # type: ignore[attr-defined]
    if _users and type(lock := _lock_in_use()) is _SwappingLock:
        lock.real._at_fork_reinit()
    _users = int(bool(_thread.own))
    if not _users:
        _hooks.close()
    for bits in (mt19937_state.numpy._bit_generator, mt19937_state.SHARED.row_bits):
        bits.lock._at_fork_reinit()  # type: ignore[union-attr]


os.register_at_fork(after_in_child=_after_fork)
