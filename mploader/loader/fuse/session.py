"""What the hooks know of the loader that this thread is reading for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Any, Protocol

from mploader.imaging.jpeg_index import ScanIndex
from mploader.loader.fuse.pending import PendingTensors


class Session(Protocol):
    fuse: bool  # whether results may differ from the libraries' by rounding
    index: ScanIndex | None
    pending: PendingTensors
    runs: dict[Hashable, Any]  # the steps that ``compose`` has prepared

    def wakes(self, pixels: int) -> bool:
        """Counts an image. Whether there have been enough to pay for loading the kernels."""

    def allows(self, check: str) -> bool:
        """Whether the part of ours with this name agrees with the installed libraries."""


class _Current(threading.local):
    session: Session | None = None


current = _Current()


@contextlib.contextmanager
def using(session: Session | None) -> Iterator[None]:
    """Make this thread's calls go to ``session``, or with None to the libraries' own functions."""
    outer, current.session = current.session, session
    try:
        yield
    finally:
        current.session = outer
