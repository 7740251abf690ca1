"""Keeps a Ctrl-C from being lost, and from landing where it would leave a process behind."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

_REPEAT_AFTER_S = 0.02


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Deliver a Ctrl-C only after the block, which can see in the list that one has come.

    A signal mask would not do: any other thread may take the signal on the main thread's behalf.
    """
    came: list[int] = []
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield came
        return
    signal.signal(signal.SIGINT, lambda number, _: came.append(number))
    try:
        yield came
    finally:
        signal.signal(signal.SIGINT, handler)
        if came:
            signal.raise_signal(signal.SIGINT)


def finalizing(close: Callable[[], object]) -> None:
    """Call ``close`` from a finalizer. Python would drop a Ctrl-C there, so it is sent again."""
    try:
        close()
    except KeyboardInterrupt:
        again = threading.Timer(
            _REPEAT_AFTER_S, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)
        )
        again.daemon = True
        with contextlib.suppress(RuntimeError):  # the program is ending anyway
            again.start()
