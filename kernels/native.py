"""Compiles a kernel with llvmlite alone, and keeps the machine code on disk.

This is for the kernels that most pipelines need before their first batch. llvmlite is the code
generator under numba, and it loads in a tenth of the time. Numba's settings for the CPU and the
cache folder apply here too.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

_HERE = Path(__file__).parent
_FORMAT_VERSION = 1
_LONGEST_WAIT_S, _POLL_S = 30.0, 0.005


@functools.cache
def cpu() -> tuple[str, str]:
    """The name and the features of the processor that kernels are compiled for."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return name, os.environ.get("NUMBA_CPU_FEATURES", "")
    try:
        return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can list them on only some platforms
        return binding.get_host_cpu_name(), ""


def load(
    name: str, argument_count: int, write: Callable[[], str], sources: Sequence[str]
) -> Callable[..., None]:
    """The function ``name`` of the module that ``write`` gives. It runs without the GIL.

    Its arguments are int64. ``sources`` are the files of this folder that the module follows from.
    """
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(*cpu(), jit=True)
    facts = repr((_FORMAT_VERSION, llvmlite.__version__, machine.triple, cpu(), name)).encode()
    facts += b"".join((_HERE / source).read_bytes() for source in ("native.py", *sources))
    code = _cached(f"{_digest(facts).hex()}.o", lambda: _compile(write(), machine))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * argument_count)
    function: Any = signature(engine.get_function_address(name))
    function.engine = engine  # which owns the code
    return function


def _compile(text: str, machine: Any) -> bytes:
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options = binding.PipelineTuningOptions(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = False  # its vectors are written out
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def _folders() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen)]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [_HERE / "__pycache__", Path(home, "numba")]


def _cached(name: str, make: Callable[[], bytes]) -> bytes:
    paths = [folder / f"mploader-{name}" for folder in _folders()]
    for path in paths:
        if code := _read(path):
            return code
    for path in paths:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with in_turn(path):
                if not (code := _read(path)):
                    code = make()
                    path.write_bytes(_digest(code) + code)
        if code:
            return code
    return make()


def _read(path: Path) -> bytes:
    """Nothing, if the file is missing, damaged or still being written."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if data[:16] == _digest(data[16:]):
            return data[16:]
    return b""


@contextlib.contextmanager
def in_turn(path: Path) -> Iterator[None]:
    """Lock a file, so that of the ranks that start together only one compiles.

    It only saves time, so a lock that cannot be had, or not soon, is done without.
    """
    deadline = time.monotonic() + _LONGEST_WAIT_S
    with path.open("ab") as file:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_POLL_S)
                continue
            except OSError:  # a file system without locks
                pass
            break
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # a fork may share the descriptor
                fcntl.flock(file, fcntl.LOCK_UN)
