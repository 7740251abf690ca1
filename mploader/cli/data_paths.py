"""Builds the source that reads a path, a URL or a pattern that the user names."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mploader.declared import REGISTRY
from mploader.formats import containers
from mploader.pipeline.dataset import Dataset
from mploader.pipeline.source import RootDataset
from mploader.sources.files import resolve
from mploader.sources.filesets import expand
from mploader.sources.images.shards import unbraced
from mploader.storage.file import File

Options = Mapping[str, object]
# For a file whose name tells nothing, by how its content starts.
_STARTS = {
    "jsonl": rb"(\xef\xbb\xbf)?\s*(\[\s*)?\{",
    "parquet": rb"PAR1",
    "arrow": rb"ARROW1",
    "web": rb"(?s).{257}ustar",
    "hdf5": rb"(?s)(.{512}){1,4}\x89HDF",  # after a user's block, as in MATLAB's files
}
_FORMAT_NAMES = {"webdataset": "web", "text": "textfile", "json": "jsonl", "mindrecord": "mind"}


def is_pattern(text: str) -> bool:
    return bool(re.search(r"[*?]|\[.+]|\{.+}", text))


def open_data(text: str, format_name: str | None = None, options: Options | None = None) -> Dataset:
    """The dataset at ``text``. ``options`` are given to the source that recognises it."""
    path, options = resolve(text), dict(options or {})
    if not path.exists():  # a pattern, whose first file speaks for all
        options["dataset_files"] = patterns = list(unbraced(text))
        path = resolve(expand("TARGET", patterns[:1], fetch=False)[0].path)
    kinds = _kinds()
    if format_name is None:
        for kind in kinds.values():
            if (dataset := _given(kind, options).from_path(path)) is not None:
                return dataset
        if (format_name := _format_by_content(path)) is None:
            raise ValueError(
                f"{path} is in no format that mploader recognises. Give --format, a pattern for "
                "the files in a folder, or module:function."
            )
    name = format_name.lower()
    if (named := kinds.get(_FORMAT_NAMES.get(name, name.removesuffix("dataset")))) is None:
        raise ValueError(f"--format must be one of {', '.join(sorted(kinds))}, not {name!r}")
    make: Any = _given(named, options)
    return make(path) if (dataset := make.from_path(path)) is None else dataset


def _kinds() -> dict[str, type[RootDataset]]:
    """The sources that read files, in the order in which they are asked."""
    roots = (kind for kind in REGISTRY.values() if issubclass(kind, RootDataset))
    readers = (k for k in roots if sum("from_path" in vars(base) for base in k.__mro__) > 1)
    ranked = sorted(readers, key=lambda kind: kind.recognition_rank)
    return {kind.__name__.lower().removesuffix("dataset"): kind for kind in ranked}


def _given(kind: type[RootDataset], options: Options) -> type[RootDataset]:
    """A stand-in for ``kind`` that builds a ``kind``, with ``options`` over any other arguments."""

    def build(_: type, *args: object, **kwargs: object) -> RootDataset:
        signature = inspect.signature(kind.__init__)
        for name in sorted(options.keys() - signature.parameters.keys()):
            what = "pattern" if name == "dataset_files" else f"--{name.replace('_', '-')}"
            raise ValueError(f"this is read by {kind.__name__}, which takes no {what}")
        given = list(signature.bind_partial(None, *args, **kwargs).arguments.items())[1:]
        return kind(**{**dict(given), **options})

    return type(f"_{kind.__name__}", (kind,), {"__new__": build}) if options else kind


def _format_by_content(path: Path) -> str | None:
    if not path.is_file():
        return None
    with contextlib.closing(containers.content(File.at(path))) as pieces:
        head = next(pieces, b"")
    return next((name for name, start in _STARTS.items() if re.match(start, head)), None)
