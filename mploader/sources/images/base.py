"""What sources with a file for each image share: reading, decoding and class names."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mploader import checks, vision
from mploader.columns.columns import Column
from mploader.pipeline.sampling import sampled
from mploader.pipeline.source import SourceDataset
from mploader.plan import build
from mploader.plan.base import Context, Rows
from mploader.plan.source import Read, Reader, Source
from mploader.plan.stages import Map
from mploader.sources.damage import Damage
from mploader.sources.images.fields import Field, Labels, Texts
from mploader.sources.perfile import shared
from mploader.storage.file import File
from mploader.storage.object_store import OBJECTS_AT_ONCE
from mploader.storage.remote import Objects, RemotePath, fetch_ahead, read_all
from mploader.storage.whole_files import read_each, read_file

FILE_NAME = "_meta-filename"  # the column that ``extra_metadata`` adds
Decrypt = Callable[[str], bytes]
IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic"),
)
_STRAY_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"),
    *("system volume information", "thumbs.db", "desktop.ini"),
}


def is_stray(name: str) -> bool:
    """Whether a file or folder was left by a system or a tool."""
    return name.startswith(".") or name.lower() in _STRAY_NAMES


def endings(extensions: str | Iterable[str]) -> tuple[str, ...]:
    """The ``extensions`` argument, in lower case and with dots."""
    listed = [extensions] if isinstance(extensions, str) else list(extensions)
    if not all(isinstance(item, str) for item in listed):
        raise TypeError(f"extensions must be strings such as '.jpg', but it is {extensions!r:.100}")
    return tuple("." + item.lower().lstrip("*.") for item in listed)


def composed(name: str) -> str:
    """A class's name with its accents encoded in the usual way, which macOS does not use."""
    return unicodedata.normalize("NFC", name.strip())


def loosely(name: object) -> str:
    """A form of a name that ignores the small differences that come of typing it again."""
    return unicodedata.normalize("NFKC", str(name)).strip(" \t.,;").casefold()


def number_classes(
    found: Collection[str], class_indexing: Mapping[str, int] | None, where: object
) -> dict[str, int]:
    """The label of each class: as the user gave it, or by sorted name."""
    if not class_indexing:
        return {name: label for label, name in enumerate(sorted(found))}
    if not isinstance(class_indexing, Mapping):
        raise TypeError(f"class_indexing must be a dict, but it is {class_indexing!r:.100}")
    # One split may lack a class, so a name that is absent is an error only if it is a near miss.
    unused = {loosely(name): name for name in found if name not in class_indexing}
    for name in class_indexing:
        if name not in found and (meant := unused.get(loosely(name))):
            raise ValueError(f"class_indexing names {name!a}, which is {meant!a} in {where}")
    if not any(name in found for name in class_indexing):
        raise ValueError(
            f"class_indexing names none of the classes in {where}, such as {sorted(found)[:8]}"
        )
    return {
        name: checks.integer(f"class_indexing[{name!r}]", label, -(2**31), 2**31 - 1)
        for name, label in class_indexing.items()
    }


def text_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number and without the spaces round it."""
    try:
        with open(path, encoding=encoding) as file:
            for number, line in enumerate(file, 1):
                if text := line.lstrip("\ufeff").strip():
                    yield number, text
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text ({error}). Give its encoding, as in encoding='utf-16'."
        ) from None


def child(parent: Path, *names: str) -> Path:
    """A path inside ``parent`` whose parts may have been saved in another letter case."""
    for name in names:
        exact = parent / name
        if not exact.exists() and parent.is_dir():
            twins = (path for path in parent.iterdir() if path.name.lower() == name.lower())
            exact = min(twins, default=exact)
        parent = exact
    return parent


class Files:
    """The bytes of a file for each row. ``names`` are absolute, or relative to ``root``."""

    def __init__(
        self, root: str | os.PathLike[str], names: Iterable[str], decrypt: Decrypt | None = None
    ) -> None:
        self.remote = None
        if isinstance(root, RemotePath):
            self.remote = Objects(root, names := list(names))
        self.root, self.names = str(root), Texts(names)
        self.decrypt = None if decrypt is None else checks.function("decrypt", decrypt)

    def path(self, row: int) -> str:
        return os.path.join(self.root, self.names.items[row])

    def __getitem__(self, rows: np.ndarray) -> Column:
        names, remote, root = self.names[rows], self.remote, os.path.join(self.root, "")
        paths: list[Any] = (
            remote.paths(rows, names)
            if remote
            else [n if n[:1] == "/" else root + n for n in names]
        )
        if self.decrypt is None:
            return read_all(paths) if self.remote else read_each(read_file, paths)
        fetch_ahead(paths)
        return [np.frombuffer(self.decrypt(os.fspath(path)), np.uint8).copy() for path in paths]


class ImageFiles(Source):
    """The column ``image``, and a column for each of ``fields``.

    An image is read as it is then. The annotations were read from ``lists``, and from a file for
    each row if there are ``notes``, so those must stay as they were.
    """

    def __init__(
        self,
        image: Files,
        fields: Mapping[str, Field],
        lists: Sequence[File] = (),
        notes: Sequence[File] = (),
    ) -> None:
        self.image, self.fields = image, {"image": image, **fields}
        self.lists, self.notes, self.damage = lists, shared(notes), Damage()
        self.columns = tuple(self.fields)
        self.rows_at_once = OBJECTS_AT_ONCE if image.remote else 1

    def __len__(self) -> int:
        return len(self.image.names.items)

    def open(self) -> Reader:
        return self._read

    def _read(self, rows: np.ndarray) -> dict[str, Column]:
        for file in self.lists:
            file.check()
        for row in rows.tolist() if self.notes else ():
            self.notes[row].check()
        self.damage.refuse(rows, self.locate)
        return {name: field[rows] for name, field in self.fields.items()}

    def locate(self, row: int) -> str:
        paths = [field.path(row) for field in self.fields.values() if isinstance(field, Files)]
        return f"row {row} ({' and '.join(paths)})"

    def file_at(self, row: int) -> str:
        return self.image.path(row)

    def file_sizes(self) -> Iterable[tuple[str, int | None]]:
        """An image is read as it is then, so only its name counts."""
        yield from ((os.path.basename(str(file.path)), file.size) for file in self.lists)
        for name in self.image.names[np.arange(len(self))]:
            yield name.removeprefix(os.path.join(self.image.root, "")), None

    def labels(self, column: str) -> np.ndarray | None:
        field = self.fields[checks.columns("class_column", column, self.columns)[0]]
        if isinstance(field, Labels) and field.shapes.all():
            return field.values[field.bounds[:-1]]  # a row counts under its first class
        return field if isinstance(field, np.ndarray) and field.ndim == 1 else None


class ImageDataset(SourceDataset, abstract=True):
    """A source whose columns ``_decoded`` go through ``vision.Decode``."""

    _decoded: tuple[str, ...] = ()
    _classes: Mapping[str, Any] = {}
    _decrypts = False

    def _reads(self, decode: bool, decrypt: Decrypt | None, *images: str) -> None:
        self._decoded = images if checks.flag("decode", decode) else ()
        self._decode = vision.Decode()  # its index of the JPEG files outlives each plan
        self._decrypts = decrypt is not None

    def _plan(self, context: Context) -> Rows:
        def read(context: Context) -> Rows:
            node = Read(context, self.source, self._columns)
            node.runs_user_code |= self._decrypts
            return node

        rows = sampled(context, self._sampler, read)
        for name in self._decoded:
            stage = Map(context, [self._decode], [name], [name], self._columns, "decode")
            rows = build.stage(context, rows, stage)
        return rows

    def num_classes(self) -> int | None:
        return len({str(label) for label in self._classes.values()}) or None

    def get_class_indexing(self) -> dict[str, Any]:
        return {n: list(v) if isinstance(v, list) else v for n, v in self._classes.items()}
