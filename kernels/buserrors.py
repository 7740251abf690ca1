"""A handler of SIGBUS, which a process gets for touching a mapped page that its file has lost.

If the page is in a mapping that ``TABLE`` lists, the handler marks that row, lays zeros over the
whole mapping and lets the read go on. Any other signal goes to the handler that was there before.
It is compiled because the thread that holds the GIL may be waiting for the one that faulted.
"""

from __future__ import annotations

import ctypes
import mmap
import signal
import sys
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import carray, types
from numba.extending import intrinsic

from mploader.kernels.jit import kernel

MOST_MAPPINGS = 1 << 15  # half of what Linux allows a process
START, STOP, FAILED = range(3)
_LINUX = sys.platform == "linux"
_SIGBUS, _SA_SIGINFO = int(signal.SIGBUS), 4 if _LINUX else 0x40
_ZEROS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10  # MAP_FIXED
_READ = mmap.PROT_READ
# In words of 64 bits: siginfo_t's si_code and si_addr, and room for a struct sigaction.
_CODE, _ADDRESS, _ACTION = 1, 2 if _LINUX else 3, 32
_FAULT_CODES = 16  # those from 1 to here come from the hardware, and others from a sender
_ANY_FAILED, _ROWS = _ACTION, _ACTION + 1
_WORDS = _ROWS + 3 * MOST_MAPPINGS
_SYMBOL = "mploader_bus_errors"

_state = np.zeros(_WORDS, np.int64)  # the action before ours, a flag, and the table
TABLE = _state[_ROWS:].reshape(-1, 3)
_flag = _state[_ANY_FAILED:_ROWS].data
binding.add_symbol(_SYMBOL, _state.ctypes.data)  # by name, so that the handler can be cached

_word, _int = types.int64, types.intc
_mmap = types.ExternalFunction("mmap", _word(_word, _word, _int, _int, _int, _word))
_sigaction = types.ExternalFunction("sigaction", _int(_int, types.CPointer(_word), _word))
_raise = types.ExternalFunction("raise", _int(_int))
_libc = ctypes.CDLL(None)


@intrinsic
def _state_pointer(_: Any) -> Any:
    def emit(context: Any, builder: Any, *_: Any) -> Any:
        module = builder.module
        return module.globals.get(_SYMBOL) or ir.GlobalVariable(module, ir.IntType(64), _SYMBOL)

    return types.CPointer(_word)(), emit


@kernel
def _handle(number: int, details: Any, context: int) -> None:
    state = carray(_state_pointer(), _WORDS)
    faulted = 0 < np.int32(details[_CODE]) < _FAULT_CODES
    for row in range(_ROWS, _WORDS if faulted else 0, 3):
        start, stop = state[row + START], state[row + STOP]
        if start <= details[_ADDRESS] < stop:
            state[row + FAILED] = state[_ANY_FAILED] = 1  # before any thread can see a zero
            if _mmap(start, stop - start, _READ, _ZEROS, -1, 0) == start:
                return
    _sigaction(number, _state_pointer(), 0)
    for word in range(_ACTION):  # if that handler passes it back to us, the default comes next
        state[word] = 0
    if not faulted:  # a fault happens again by itself
        _raise(number)


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_int64),
        ("mask", ctypes.c_byte * (128 if _LINUX else 4)),
        ("flags", ctypes.c_int),
        ("rest", ctypes.c_byte * 16),
    )


_ARGUMENTS = _int, types.CPointer(_word), _word
_handle.compile(_ARGUMENTS)
_HANDLER = types.CompileResultWAP(_handle.overloads[_ARGUMENTS]).address
_OURS = ctypes.byref(_Action(_HANDLER, flags=_SA_SIGINFO))


def install() -> None:
    """Put the handler first, again if ``faulthandler`` or a library has since taken its place."""
    before = _Action()
    _libc.sigaction(_SIGBUS, _OURS, ctypes.byref(before))
    if before.handler != _HANDLER:
        ctypes.memmove(_state.ctypes.data, ctypes.byref(before), ctypes.sizeof(before))


def failed_rows() -> list[int]:
    """Those of ``TABLE`` whose mappings have turned to zeros."""
    return np.flatnonzero(TABLE[:, FAILED]).tolist() if _flag[0] else []
