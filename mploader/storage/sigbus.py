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
from pathlib import Path

import numpy as np
from llvmlite import binding

from mploader.kernels.compiler import native

MOST_MAPPINGS = 1 << 15  # half of what Linux allows a process
START, STOP, FAILED = range(3)
_LINUX = sys.platform == "linux"
_SIGBUS, _SA_SIGINFO = int(signal.SIGBUS), 4 if _LINUX else 0x40
_ZEROS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10  # MAP_FIXED
_CODE, _ADDRESS = 8, 16 if _LINUX else 24  # where siginfo_t has si_code and si_addr
_FAULT_CODES = 15  # those from 1 to here come from the hardware, and others from a sender

_previous = np.zeros(256, np.uint8)  # the struct sigaction that was there before ours
_any_failed = np.zeros(1, np.int64)
TABLE = np.zeros((MOST_MAPPINGS, 3), np.int64)
binding.add_symbol("mploader_previous", _previous.ctypes.data)  # by name, so the code can be kept
binding.add_symbol("mploader_failed", _any_failed.ctypes.data)
binding.add_symbol("mploader_table", TABLE.ctypes.data)
_libc = ctypes.CDLL(None)

_ROWS = f"[{MOST_MAPPINGS} x [3 x i64]]"
_HANDLE = f"""
@mploader_previous = external global [256 x i8]
@mploader_failed = external global i64
@mploader_table = external global {_ROWS}
declare i64 @mmap(i64, i64, i32, i32, i32, i64)
declare i32 @sigaction(i32, [256 x i8]*, i64)
declare i32 @raise(i32)

define void @mploader_bus_error(i32 %signal, i64 %details, i64 %context) {{
entry:
  %code.at = add i64 %details, {_CODE}
  %code.pointer = inttoptr i64 %code.at to i32*
  %code = load i32, i32* %code.pointer
  %address.at = add i64 %details, {_ADDRESS}
  %address.pointer = inttoptr i64 %address.at to i64*
  %address = load i64, i64* %address.pointer
  %rank = sub i32 %code, 1
  %faulted = icmp ult i32 %rank, {_FAULT_CODES}
  br i1 %faulted, label %search, label %pass_on
search:
  %row = phi i64 [0, %entry], [%next, %go_on]
  %start.pointer = getelementptr {_ROWS}, {_ROWS}* @mploader_table, i64 0, i64 %row, i64 {START}
  %stop.pointer = getelementptr {_ROWS}, {_ROWS}* @mploader_table, i64 0, i64 %row, i64 {STOP}
  %stop = load volatile i64, i64* %stop.pointer
  %start = load volatile i64, i64* %start.pointer
  %after = icmp uge i64 %address, %start
  %before = icmp ult i64 %address, %stop
  %inside = and i1 %after, %before
  br i1 %inside, label %lay_zeros, label %go_on
go_on:
  %next = add i64 %row, 1
  %more = icmp ult i64 %next, {MOST_MAPPINGS}
  br i1 %more, label %search, label %pass_on
lay_zeros:  ; marked first, before any thread can see a zero
  %mark = getelementptr {_ROWS}, {_ROWS}* @mploader_table, i64 0, i64 %row, i64 {FAILED}
  store volatile i64 1, i64* %mark
  store volatile i64 1, i64* @mploader_failed
  %size = sub i64 %stop, %start
  %laid = call i64 @mmap(i64 %start, i64 %size, i32 {mmap.PROT_READ}, i32 {_ZEROS}, i32 -1, i64 0)
  %worked = icmp eq i64 %laid, %start
  br i1 %worked, label %done, label %pass_on
pass_on:  ; if that handler passes it back to us, the default comes next
  call i32 @sigaction(i32 %signal, [256 x i8]* @mploader_previous, i64 0)
  store [256 x i8] zeroinitializer, [256 x i8]* @mploader_previous
  br i1 %faulted, label %done, label %send_again  ; a fault happens again by itself
send_again:
  call i32 @raise(i32 %signal)
  br label %done
done:
  ret void
}}
"""


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_int64),
        ("mask", ctypes.c_byte * (128 if _LINUX else 4)),
        ("flags", ctypes.c_int),
        ("rest", ctypes.c_byte * 16),
    )


_handle = native.load("mploader_bus_error", 3, lambda: _HANDLE, Path(__file__))
_HANDLER = ctypes.cast(_handle, ctypes.c_void_p).value  # type: ignore[arg-type]
_flag = _any_failed.data
_OURS = ctypes.byref(_Action(_HANDLER, flags=_SA_SIGINFO))


def install() -> None:
    """Put the handler first, again if ``faulthandler`` or a library has since taken its place."""
    before = _Action()
    _libc.sigaction(_SIGBUS, _OURS, ctypes.byref(before))
    if before.handler != _HANDLER:
        ctypes.memmove(_previous.ctypes.data, ctypes.byref(before), ctypes.sizeof(before))


def failed_rows() -> list[int]:
    """The rows of ``TABLE`` whose mappings have turned to zeros."""
    return np.flatnonzero(TABLE[:, FAILED]).tolist() if _flag[0] else []
