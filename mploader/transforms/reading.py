"""From the names of files to their bytes, which are read only when and where they are needed."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from mploader.columns import columns, overheads
from mploader.columns.block import blame
from mploader.columns.columns import Column, LazyColumn, Selection
from mploader.columns.plain import unboxed
from mploader.columns.strings import Strings
from mploader.randomness.draws import Draws
from mploader.storage import change_detection
from mploader.storage.file import File
from mploader.storage.object_store import OBJECTS_AT_ONCE, present_settings
from mploader.storage.remote import RemotePath, is_url, look_up, read_all
from mploader.storage.whole_files import ABSENT, FileNames, read_each, read_file
from mploader.transforms.base import Transform

Content = File | np.ndarray  # a file that is still to be read, or its bytes
_Place = str | RemotePath


class UnreadFiles(LazyColumn):
    """A lazy column of the bytes of files. ``origins`` name their rows in errors."""

    dtype = np.dtype(np.uint8)

    def __init__(self, places: list[_Place], origins: np.ndarray) -> None:
        self.places, self.origins = places, origins

    def __len__(self) -> int:
        return len(self.places)

    def take(self, selection: Selection) -> UnreadFiles:
        chosen = np.arange(len(self))[selection].tolist()
        return UnreadFiles([self.places[n] for n in chosen], self.origins[selection])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> UnreadFiles:
        places = [place for part in parts for place in part.places]
        return UnreadFiles(places, np.concatenate([part.origins for part in parts]))

    def materialize(self) -> list[np.ndarray]:
        paths = [place for place in self.places if isinstance(place, str)]
        urls = [place for place in self.places if not isinstance(place, str)]
        try:
            local = iter(read_each(read_file, paths))
            with _waiting_for(len(urls)):
                remote = iter(read_all(urls) if urls else ())
        except (OSError, ValueError):
            self._blame_first_failure()
            raise
        return [next(local if isinstance(place, str) else remote) for place in self.places]

    def _blame_first_failure(self) -> None:
        for place, origin in zip(self.places, self.origins, strict=True):
            try:
                read_file(place) if isinstance(place, str) else read_all([place])
            except (OSError, ValueError) as error:
                blame(error, "ReadFile", origin)
                raise error from None

    def files(self) -> list[File]:
        """Return each file as it is now, for a decoder that reads only some ranges of it."""
        with _waiting_for(sum(isinstance(place, RemotePath) for place in self.places)):
            look_up(self.places)
        return [_file_at(place) for place in self.places]


def _file_at(place: _Place) -> File:
    if isinstance(place, RemotePath):
        return File.at(place)
    try:
        found = os.stat(place)
    except OSError:
        change_detection.note_read(place, ABSENT)
        raise
    if not stat.S_ISREG(found.st_mode):
        raise OSError(f"{place} is a folder, a pipe or a device, and must be a plain file")
    change_detection.note_read(place, change_detection.state_of(found))
    return File.of(place, found)  # File.at would read a small file whole, for its checksum


@contextlib.contextmanager
def _waiting_for(objects: int) -> Iterator[None]:
    """Objects are requested together, so a task should grow until it has many to wait for."""
    began = time.perf_counter()
    yield
    if 0 < objects < OBJECTS_AT_ONCE:
        overheads.note(time.perf_counter() - began)


class ReadFile(Transform):
    """Reads the file that a path or a URL names, and gives its bytes as a uint8 vector.

    Nothing is read until a later step needs it, so ``video.DecodeClip`` and ``audio.Decode`` read
    only the parts that they decode. A file is read as it is then.

    Args:
        root: The folder or URL that relative names are below. By default it is the working
            folder when this is made.

    Raises:
        TypeError: When it runs, if a row is not one string.
        OSError: When it runs, if a file is missing or cannot be read.
        ValueError: When it runs, if a file is empty or too large to read whole.

    Example:
        >>> import pathlib
        >>> _ = pathlib.Path("a.bin").write_bytes(b"abc")
        >>> rows = ml.NumpySlicesDataset({"data": ["a.bin"]}).map(transforms.ReadFile(), "data")
        >>> [data.tolist() for (data,) in rows]
        [[97, 98, 99]]
    """

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(root, str | os.PathLike | None):
            raise TypeError(f"root must be a path or a URL, but it is {root!r:.100}")
        folder = os.fspath(root or "").removeprefix("file://")
        if not is_url(folder):
            folder = os.path.join(os.getcwd(), os.path.expanduser(folder))
        self.root = os.path.join(folder, "")
        self._settings = present_settings()  # a spawned worker lacks those made in code

    def column_of(self, value: object) -> Column:
        return super().column_of(os.fspath(value) if isinstance(value, os.PathLike) else value)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        (column,) = values
        names = column.tolist() if isinstance(column, Strings) else map(_name, columns.rows(column))
        return [UnreadFiles([self._place(name) for name in names], draws.origins)]

    def _place(self, name: str) -> _Place:
        if not name:
            raise ValueError("the file's name is empty")
        name = os.path.expanduser(name.removeprefix("file://"))
        if name[:1] != "/" and not is_url(name):
            name = self.root + name
        return RemotePath.of(name, self._settings) if is_url(name) else name


def _name(value: object) -> str:
    array = np.asarray(value)
    if array.size != 1 or not isinstance(name := array.item(), str | bytes):
        raise TypeError(f"ReadFile takes a path or a URL, not {array.dtype} of shape {array.shape}")
    return os.fsdecode(name)


def file_bytes(value: object) -> np.ndarray:
    """Return a row that holds a file's bytes, in any of the forms that sources give, as uint8."""
    value = unboxed(value)
    if isinstance(value, dict) and "bytes" in value:  # as Hugging Face stores images and sounds
        value = unboxed(value["bytes"])
    if value is None:
        raise ValueError(
            "there is no file to decode, since the value is null or absent. Filter such rows out, "
            "or skip them as bad samples."
        )
    if isinstance(value, bytes | bytearray | memoryview):
        return np.frombuffer(value, np.uint8)
    array = np.asarray(value)
    if array.dtype == np.uint8 and array.ndim == 1:
        return np.ascontiguousarray(array)
    if array.dtype.kind in "SV" and array.size == 1:
        return array.reshape(1).view(np.uint8) if array.itemsize else np.zeros(0, np.uint8)
    named = isinstance(value, os.PathLike) or array.dtype.kind in "UT"
    raise TypeError(
        f"Decode takes the bytes of a file as a uint8 vector, not {array.dtype} of shape "
        f"{array.shape}. "
        + (
            "Read the file first, with transforms.ReadFile()."
            if named
            else "Is it decoded already?"
        )
    )


def contents_of(column: Column) -> Sequence[Content]:
    """Return each row's file, unread if it comes from ``ReadFile``."""
    if isinstance(column, UnreadFiles):
        return column.files()
    return [file_bytes(row) for row in columns.rows(column)]


def names_of(column: Column) -> FileNames:
    """Return the names of the rows' files, if they come from ``ReadFile``."""
    if not isinstance(column, UnreadFiles):
        return FileNames()
    return FileNames(zip(column.origins.tolist(), column.places, strict=True))
