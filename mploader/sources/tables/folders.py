"""Finds the files of a table that is a folder, and the columns that its folders' names hold."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from mploader.formats.arrow import arrow
from mploader.sources.files import (
    PathLike,
    is_remote,
    real,
    refuse_broken_link,
    refuse_closed_folder,
    resolve,
)
from mploader.sources.filesets import Patterns, expand
from mploader.sources.tables.fields import Offer
from mploader.storage.file import File
from mploader.storage.remote import list_ahead, look_up

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")  # "007" was text, since no writer pads a number


def table_files(
    patterns: Patterns, suffixes: tuple[str, ...]
) -> tuple[list[File], list[dict[str, Offer]]]:
    """The files that paths, folders and patterns name, and the columns that each one's path has.

    By default, those come only from the folders below the one that holds all that was named.
    """
    places = [_absolute(item) for item in listed_paths(patterns)]
    look_up(places)
    listed = [path for place in places for path in _named(place, suffixes)]
    files = expand("dataset_files", listed, fetch=False)
    levels = zip(*map(_fixed_part, places), strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return files, _partitions([_parts(file.path)[:-1] for file in files], depth)


def listed_paths(patterns: Patterns) -> list[PathLike]:
    items = patterns if isinstance(patterns, list | tuple) else [patterns]
    given = [item for item in items if isinstance(item, str | os.PathLike)]
    if not given or len(given) < len(items):
        expand("dataset_files", patterns)  # which words the error
    return [*given]


def _absolute(item: PathLike) -> Path:
    """A bracket in the current folder's name is no part of a relative pattern."""
    if is_remote(place := resolve(item)) or place.exists() or place != Path.cwd() / item:
        return place
    return Path(glob.escape(os.getcwd()), item)


def holds(path: Path, suffixes: tuple[str, ...]) -> bool:
    """Whether it is such a file, or a folder that has some in it or in its partitions."""
    if not path.is_dir():
        return path.name.lower().endswith(suffixes)
    inside = (inner for inner in path.iterdir() if not _is_hidden(inner.name))
    return any(holds(inner, suffixes) for inner in inside if "=" in inner.name or inner.is_file())


def _parts(path: PathLike) -> list[str]:
    return (str(path) if is_remote(path) else os.path.abspath(path)).rstrip("/").split("/")


def _fixed_part(place: Path) -> list[str]:
    parts = _parts(place)
    if not glob.has_magic(str(place)) or place.exists():
        return parts
    return list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))


def _is_hidden(name: str) -> bool:
    """Spark keeps its logs and unfinished work under such names."""
    return (
        name.startswith(".") or (name.startswith("_") and "=" not in name) or name == "lost+found"
    )


def _named(place: Path, suffixes: tuple[str, ...]) -> Sequence[PathLike]:
    if place.is_dir():
        return _in_folder(place, suffixes)
    if not glob.has_magic(str(place)) or place.exists():
        return [place]
    matches = [] if is_remote(place) else sorted(glob.glob(str(place), recursive=True))
    depth, named = len(_fixed_part(place)), set(_parts(place))

    def is_shown(path: PathLike) -> bool:
        return not any(_is_hidden(part) and part not in named for part in _parts(path)[depth:-1])

    if matches and all(map(os.path.isdir, matches)):
        shown = (Path(m) for m in matches if is_shown(m) and not _is_hidden(Path(m).name))
        return list(dict.fromkeys(f for folder in shown for f in _in_folder(folder, suffixes)))
    found = [file.path for file in expand("dataset_files", place, fetch=False)]
    return [place] if all(map(is_shown, found)) else list(filter(is_shown, found))


def _in_folder(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Hive and Athena give their files no suffix, so those count if no file has one of these."""
    every = list(_walk(folder, frozenset()))
    files = [path for path in every if path.name.lower().endswith(suffixes)]
    if not (files := files or [path for path in every if not path.suffix]):
        raise FileNotFoundError(f"dataset_files {folder} holds no {suffixes[0]} file")
    return files


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if real(folder) in above:  # a link to a folder that holds it
        return
    refuse_closed_folder(folder)
    paths = [path for path in folder.iterdir() if not _is_hidden(path.name)]
    list_ahead([path for path in paths if path.is_dir()])
    for path in paths:
        if path.is_dir():
            yield from _walk(path, above | {real(folder)})
        else:
            refuse_broken_link(path)
            yield path


def _partitions(paths: Sequence[list[str]], depth: int) -> list[dict[str, Offer]]:
    """Find each ``key=value`` among each file's folders. A key is int64 if all its values are."""
    pa = arrow()
    files = [
        {
            unquote(key): (None if value == _NULL else unquote(value), level >= depth)
            for level, (key, equals, value) in enumerate(part.partition("=") for part in parts)
            if key and equals
        }
        for parts in paths
    ]
    texts = {key for keys in files for key, (value, _) in keys.items() if not _is_integer(value)}

    def offer(key: str, value: str | None, by_default: bool) -> Offer:
        if key in texts:
            return Offer((), pa.string(), value, by_default)
        return Offer((), pa.int64(), None if value is None else int(value), by_default)

    return [{key: offer(key, *found) for key, found in keys.items()} for keys in files]


def _is_integer(value: str | None) -> bool:
    return value is None or bool(_INTEGER.fullmatch(value) and abs(int(value)) < 2**63)
