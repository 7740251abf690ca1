"""Compiled kernels in the disk cache. One is used only if it is whole, current and trusted."""

from __future__ import annotations

import contextlib
import contextvars
import fcntl
import functools
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mploader.storage.cache_folders import cache_folder, private_folder
from mploader.storage.disk_cache import DiskCache

_HERE = Path(__file__).parent.parent
_CHECKSUM_BYTES = 32
_LONGEST_WAIT_S = 30.0
_may_compile = contextvars.ContextVar("may_compile", default=True)


class NotCompiled(BaseException):
    """It is no ``Exception``, since code between the kernel and its caller forgives those."""


@contextlib.contextmanager
def without_compiling() -> Iterator[None]:
    """In this thread, a kernel that is not in the cache raises ``NotCompiled``."""
    token = _may_compile.set(False)
    try:
        yield
    finally:
        _may_compile.reset(token)


def background_turn() -> int | None:
    """A descriptor that the one process which compiles in the background keeps open.

    None if another has it, or if there is nowhere to keep what it would compile.
    """
    if not (cache := _writable_cache()):
        return None
    try:
        lock = os.open(cache.folder / "background.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError:
        return None
    with contextlib.suppress(OSError):  # a disk without locks
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            return None
    return lock


@dataclass(frozen=True)
class Entry:
    """The file ``name``, whose code follows from the module ``source`` and the other kernels."""

    name: str
    source: Path

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self.name.encode() + _stamp(self.source) + content).digest()

    def read(self) -> bytes:
        """What was written, or nothing."""
        for cache in _caches():
            with contextlib.suppress(OSError):
                stored = found.read() if (found := cache.find(self.name)) else b""
                if stored[:_CHECKSUM_BYTES] == self._checksum(content := stored[_CHECKSUM_BYTES:]):
                    return content
            if os.access(cache.folder, os.W_OK):
                break
        return b""

    def write(self, content: bytes) -> None:
        """Keep it, if anywhere has room."""
        if cache := _writable_cache():
            with contextlib.suppress(OSError):
                cache.put(self.name, lambda out: out.write(self._checksum(content) + content))

    def turn(self) -> contextlib.AbstractContextManager[object]:
        """Held to compile, so that ranks which start together wait for one and then ``read``."""
        if not _may_compile.get():
            raise NotCompiled(self.name)
        cache = _writable_cache()
        return cache.lock(self.name, _LONGEST_WAIT_S) if cache else contextlib.nullcontext()


def _writable_cache() -> DiskCache | None:
    return next((cache for cache in _caches() if os.access(cache.folder, os.W_OK)), None)


def _caches() -> Iterator[DiskCache]:
    """Where kernels are looked for, up to the first place that can be written."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        with contextlib.suppress(OSError):
            yield DiskCache(private_folder(Path(chosen, f"mploader-{os.geteuid()}")))
    with contextlib.suppress(OSError):
        (_HERE / "__pycache__").mkdir(exist_ok=True)
        # Whoever owns our code may compile it for all who share the installation.
        yield DiskCache(_HERE / "__pycache__", owner=os.stat(__file__).st_uid)
    with contextlib.suppress(OSError):
        installation = hashlib.sha256(os.fsencode(_HERE)).hexdigest()[:12]
        yield DiskCache(private_folder(cache_folder() / f"kernels-{installation}"))


@functools.cache
def _stamp(source: Path) -> bytes:
    """A digest of a module and of all the kernels' source, any of which it may import."""
    texts = (path.read_bytes() for path in [source, *sorted(_HERE.rglob("*.py"))])
    return hashlib.sha256(b"\0".join(texts)).digest()
