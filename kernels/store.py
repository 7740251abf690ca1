"""Compiled kernels on disk. A file is used only if it is whole, current and trusted."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mploader.kernels.cachedir import cache_folder, private_folder

_HERE = Path(__file__).parent
_IMPORT = re.compile(r"^from mploader\.kernels(?:\.(\w+) import| import ([\w, ]+))", re.MULTILINE)
_SEAL_BYTES = 32
_LONGEST_WAIT_S, _POLL_S = 30.0, 0.005


@dataclass(frozen=True)
class Entry:
    """The file ``name``, whose code follows from the module ``source`` and those it imports."""

    name: str
    source: Path

    def _seal(self, content: bytes) -> bytes:
        return hashlib.sha256(self.name.encode() + _stamp(self.source) + content).digest()

    def read(self) -> bytes:
        """What was written, or nothing."""
        for folder in _folders():
            with contextlib.suppress(OSError):
                stored = _read_trusted(folder / self.name)
                if stored[:_SEAL_BYTES] == self._seal(content := stored[_SEAL_BYTES:]):
                    return content
            if os.access(folder, os.W_OK):
                break
        return b""

    def write(self, content: bytes) -> None:
        """Keep it, if anywhere has room."""
        if folder := _writable_folder():
            with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=folder) as out:
                out.write(self._seal(content) + content)
                out.flush()
                os.chmod(out.fileno(), 0o644)  # whoever shares the installation may use it
                os.replace(out.name, folder / self.name)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Held to compile, so that ranks which start together wait for one and then ``read``.

        It only saves time, so a lock that cannot be had, or not soon, is done without.
        """
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):
                if folder := _writable_folder():
                    path = folder / f"{self.name}.lock"
                    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                    held.callback(os.close, descriptor)
                    held.callback(_remove, path)
                    _lock(descriptor)
            yield


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while time.monotonic() < deadline:
        try:
            return fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # no fork inherits it
        except (BlockingIOError, PermissionError):
            time.sleep(_POLL_S)
    return None


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _writable_folder() -> Path | None:
    return next((folder for folder in _folders() if os.access(folder, os.W_OK)), None)


def _folders() -> Iterator[Path]:
    """Where kernels are looked for, up to the first that can be written."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        with contextlib.suppress(OSError):
            yield private_folder(Path(chosen, f"mploader-{os.geteuid()}"))
    with contextlib.suppress(OSError):
        (_HERE / "__pycache__").mkdir(exist_ok=True)
        yield _HERE / "__pycache__"
    with contextlib.suppress(OSError):
        installation = hashlib.sha256(os.fsencode(_HERE)).hexdigest()[:12]
        (folder := cache_folder() / f"kernels-{installation}").mkdir(0o700, exist_ok=True)
        yield folder


def _read_trusted(path: Path) -> bytes:
    """Nothing, unless only this user or the owner of our own code can have written the file."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        found = os.fstat(file.fileno())
        ours = found.st_uid in (os.geteuid(), os.stat(__file__).st_uid)
        return file.read() if ours and not found.st_mode & 0o022 else b""


@functools.cache
def _stamp(source: Path) -> bytes:
    """A digest of a module, and of the modules here that it imports."""
    text = source.read_bytes()
    names = {n for found in _IMPORT.findall(text.decode()) for n in re.findall(r"\w+", str(found))}
    imported = (_HERE / f"{name}.py" for name in sorted(names - {"jit", "store"}))
    return hashlib.sha256(text + b"".join(map(_stamp, imported))).digest()
