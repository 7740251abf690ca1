"""Compiles a kernel with llvmlite alone, and keeps the machine code on disk.

This is for the kernels that most pipelines need before their first batch. llvmlite is the code
generator under numba, and it loads in a tenth of the time. Numba's settings for the CPU and the
cache folder apply here too.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from mploader.kernels.compiler.store import Entry

FORMAT_VERSION = 1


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
    name: str,
    argument_count: int,
    write: Callable[[], str],
    source: Path,
    keep_gil: bool = False,
) -> Callable[..., None]:
    """The function ``name`` of the LLVM module that ``write`` gives.

    Its arguments are int64. ``source`` is the path of the module that generates it. A kernel
    that runs for each row should ``keep_gil``, since taking it back may wait for another thread.
    """
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(*cpu(), jit=True)
    facts = repr((FORMAT_VERSION, sys.version, llvmlite.__version__, machine.triple, cpu(), name))
    digest = hashlib.sha256(facts.encode()).hexdigest()[:24]
    entry = Entry(f"{source.stem}-{digest}.kernel", source)
    if not (code := entry.read()):
        with entry.turn():
            if not (code := entry.read()):
                entry.write(code := _compile(write(), machine))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    kind = ctypes.PYFUNCTYPE if keep_gil else ctypes.CFUNCTYPE
    signature = kind(None, *[ctypes.c_int64] * argument_count)
    function: Any = signature(engine.get_function_address(name))
    function.engine = engine  # which owns the code
    return function


def _compile(text: str, machine: binding.TargetMachine) -> bytes:
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # The loops and vectors are written out, so the full pipeline would take long and gain nothing.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    return machine.emit_object(module)
