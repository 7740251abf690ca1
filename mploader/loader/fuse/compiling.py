"""Compiles the image kernels in a process of their own, while loaders go on with Pillow.

Whichever process first misses a kernel starts it, and a lock in the cache keeps all others from
doing so too. It ends with that process. Each kernel is kept as it is done, so the next goes on.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from multiprocessing import spawn

from mploader.kernels.compiler import store
from mploader.workers import system

_PROGRAM = """
import sys
from mploader.workers import system
system.die_with(int(sys.argv[1]), 0)
from mploader.loader.fuse import self_check
for check in [*sys.argv[2:], *self_check.CHECKS]:
    self_check.passes(check)
"""


class _Compiler:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._lifeline = -1

    def start(self, first: Iterable[str]) -> None:
        """Begins with the kernels of these checks. A process that has ended is not replaced."""
        with self._lock, contextlib.suppress(OSError):
            if self._process:
                self._process.poll()
            elif not hasattr(sys, "frozen") and (turn := store.background_turn()) is not None:
                with open(turn, "rb"):
                    self._launch(first, turn)

    def _launch(self, first: Iterable[str], turn: int) -> None:
        watched, lifeline = os.pipe()
        with open(watched, "rb"), open(lifeline, "wb"):
            self._process = subprocess.Popen(
                [spawn.get_executable(), "-P", "-c", _PROGRAM, str(os.getpid()), *first],
                stdin=watched,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[turn],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
            system.kill_on_close(watched, self._process.pid)
            self._lifeline = os.dup(lifeline)

    def stop(self) -> None:
        with self._lock:
            if process := self._process:
                process.kill()
                process.wait()
            self._forget()

    def _forget(self) -> None:
        if self._lifeline >= 0:
            os.close(self._lifeline)
        self._process, self._lifeline = None, -1

    def leave_to_parent(self) -> None:
        if self._process:
            self._process.returncode = 0  # or dropping it would warn that it is still running
        self._lock = threading.RLock()
        self._forget()


compiler = _Compiler()
atexit.register(compiler.stop)
os.register_at_fork(after_in_child=compiler.leave_to_parent)
