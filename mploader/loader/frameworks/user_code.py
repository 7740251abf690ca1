"""Learns what a dataset that was written for torch does, from its code and from its calls.

torch gives a dataset no way to declare these things, and each decides whether batches are right:

* A stream that only draws needs another seed in each worker, or every sample is repeated. One that
  shuffles and takes its share needs the same seed in all, or samples are lost.
* A stream that never asks for its worker's number may still be split, by ``worker_init_fn`` or by a
  queue or a server. One that is not gives every sample once for each worker.
* Persistent workers must start again if ``set_epoch`` changes more than numbers, and must keep
  their own copies of the dataset if something else changes it.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterable

_CHANNELS = (
    *("multiprocessing.queues", "multiprocessing.connection", "multiprocessing.managers"),
    *("multiprocessing.sharedctypes", "multiprocessing.synchronize", "_multiprocessing"),
    *("socket", "_socket", "_ssl", "sqlite3", "_sqlite3", "fcntl", "zmq", "grpc", "ray", "cimpl"),
)
_CLAIMS = {"rename", "replace", "link", "symlink", "mkdir", "remove", "unlink", "open", "read"}
_SEEDING = {
    *("random", "np", "numpy", "torch", "seed", "manual_seed", "initial_seed", "get_state"),
    *("seed_everything", "set_seed", "int", "uint32", "cv2", "setNumThreads", "set_num_threads"),
}
_SEEDING_FUNCTIONS = ("seed.pl_worker_init_function", "transformers.trainer_utils.seed_worker")
_READING = {"next", "read", "readline", "pop", "popleft", "get"}


def names_in(function: Callable[..., object]) -> set[str]:
    """Return the globals and attributes that the function names."""
    return {name for code in _code_of(function) for name in code.co_names}


def only_draws(stream: Iterable[object]) -> bool:
    """Whether its ``__iter__`` keeps no place, so that each sample is just another random draw."""
    method = type(stream).__iter__
    codes = _code_of(method)
    steps = [step for code in codes for step in dis.get_instructions(code)]
    loops = [i for i, step in enumerate(steps) if step.opname == "FOR_ITER"]
    keeps_place = any(
        step.opname in ("STORE_ATTR", "SEND") or (step.opname, step.argrepr) == ("BINARY_OP", "+=")
        for step in steps
    )
    loaded = {step.argval for step in steps if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))}
    loaded |= {name for pair in loaded if type(pair) is tuple for name in pair}
    counts_only = all(type(v := steps[i + 1].argval) is str and v not in loaded for i in loops)
    yields = any(code.co_flags & inspect.CO_GENERATOR for code in codes)
    return yields and counts_only and not keeps_place and not names_in(method) & _READING


def only_seeds(worker_init_fn: object) -> bool:
    """Whether it does nothing but seed generators, and so cannot give a stream its share."""
    while isinstance(worker_init_fn, functools.partial):
        worker_init_fn = worker_init_fn.func
    if type(worker_init_fn) is not types.FunctionType:
        return False
    if f"{worker_init_fn.__module__}.{worker_init_fn.__name__}".endswith(_SEEDING_FUNCTIONS):
        return True
    return not worker_init_fn.__closure__ and names_in(worker_init_fn) <= _SEEDING


def _code_of(function: Callable[..., object]) -> list[types.CodeType]:
    """Return a function's code, with that of the functions and comprehensions inside it."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    found = [code] if isinstance(code, types.CodeType) else []
    for each in found:
        found += [inner for inner in each.co_consts if isinstance(inner, types.CodeType)]
    return found


class CommunicationListener:
    """Calls ``on_heard`` when the user's code uses a queue, a socket or the like."""

    def __init__(self, on_heard: Callable[[], None]) -> None:
        self._on_heard, self._listens = on_heard, False

    def start(self) -> None:
        if sys.getprofile() is not None:  # a profiler has the hook, so we cannot rule it out
            self._on_heard()
            return
        self._listens = True
        threading.setprofile(self._on_call)
        sys.setprofile(self._on_call)

    def stop(self) -> None:
        if self._listens:
            self._listens = False
            threading.setprofile(None)
            sys.setprofile(None)

    def _on_call(
        self, frame: types.FrameType, event: str, function: types.BuiltinFunctionType
    ) -> None:
        if not self._listens:
            sys.setprofile(None)  # in another thread
        elif event == "call" and frame.f_back:
            self._check_call(frame.f_back, frame.f_globals.get("__name__"), frame.f_code.co_name)
        elif event == "c_call":
            module = function.__module__ or type(function.__self__).__module__
            self._check_call(frame, module, function.__name__)

    def _check_call(self, caller: types.FrameType, module: str | None, name: str) -> None:
        outside = str(module).startswith(_CHANNELS) or (module == "posix" and name in _CLAIMS)
        if not outside and name != "current_process":
            return
        ours = ("mploader.", "importlib.", "logging", *_CHANNELS)
        if not str(caller.f_globals.get("__name__")).startswith(ours):
            self._on_heard()
            self.stop()
