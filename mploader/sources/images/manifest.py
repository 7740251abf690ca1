"""Images listed in a ModelArts manifest: a JSON object for each, usually one a line."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mploader.samplers import Sampler
from mploader.sources.files import PathLike, is_remote, resolve
from mploader.sources.images.base import (
    Files,
    ImageDataset,
    ImageFiles,
    composed,
    loosely,
    number_classes,
    text_lines,
)
from mploader.sources.images.fields import Labels
from mploader.storage.file import File
from mploader.storage.remote import is_url

_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
_decode_json = json.JSONDecoder().raw_decode


def _objects(path: Path, encoding: str) -> Iterator[tuple[int, object]]:
    """Yield each JSON value with its line. They may be indented, or be the items of an array."""
    lines = text_lines(path, encoding)
    for number, line in lines:
        try:
            values = list(_values(line))
        except (ValueError, RecursionError):
            break
        yield from ((number, value) for _, value in values)
    else:
        return
    numbers, texts = zip((number, line), *lines, strict=True)
    text, index, counted = "\n".join(texts), 0, 0
    try:
        for start, value in _values(text):
            index, counted = index + text.count("\n", counted, start), start
            yield numbers[index], value
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {numbers[error.lineno - 1]}: not JSON ({error.msg}): "
            f"{texts[error.lineno - 1]!r:.80}. A manifest holds a JSON object for each image, and "
            f"nothing else; it was read with encoding={encoding!r}."
        ) from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply after line {numbers[index]}") from None


def _values(text: str) -> Iterator[tuple[int, object]]:
    end = 0
    while (start := _BETWEEN_RECORDS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        value, end = _decode_json(text, start)
        yield start, value


def _keyed(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected an object, but found {value!r:.80}")
    return {key.strip().lower(): item for key, item in value.items()}


def _record(value: object) -> tuple[str, str, list[str]]:
    """The file, the usage and the class names."""
    fields = _keyed(value)
    source = fields.get("source")
    if not isinstance(source, str) or not source.strip():
        raise ValueError(f"'source' must be the image's path, but it is {source!r:.80}")
    notes = fields.get("annotation", fields.get("annotations")) or []
    names = [_keyed(note).get("name") for note in (notes if isinstance(notes, list) else [notes])]
    if not all(isinstance(name, str | int) and str(name).strip() for name in names):
        raise ValueError(f"each annotation needs the 'name' of a class, but they are {names!r:.80}")
    usage = loosely(fields.get("usage") or "train")
    return source.strip().removeprefix("file://"), usage, [composed(str(name)) for name in names]


def _root(manifest: Path, sources: list[str]) -> Path:
    """The folder that relative paths start from: the manifest's, its parent, or the current one."""
    relative = [source for source in sources if not os.path.isabs(source)]
    places = [manifest.parent, manifest.parent.parent]
    if not is_remote(manifest):
        places.append(here := Path.cwd())
        held = {place: _present(place, relative) for place in places}
        own = max(places[:2], key=lambda place: len(held[place]))
        if len(held[own]) > len(held[here]):
            return own
        for source in sorted(held[own] & held[here]) if not own.samefile(here) else ():
            if os.path.realpath(own / source) != os.path.realpath(here / source):
                raise ValueError(
                    f"{manifest} lists {source!r}, which could be {own / source} or "
                    f"{here / source}. Run from another folder, or list absolute paths."
                )
        if held[here]:
            return here
    # A web server has no listings, and a disk may ignore the case of names.
    return next((p for source in relative[:8] for p in places if (p / source).exists()), places[0])


def _present(place: Path, sources: list[str]) -> set[str]:
    """Return those of the relative paths that lead to something from ``place``."""
    by_folder: dict[str, list[str]] = {}
    for source in sources:
        by_folder.setdefault(source.rpartition("/")[0], []).append(source)
    found: set[str] = set()
    for inner, listed in by_folder.items():
        with contextlib.suppress(OSError, ValueError):
            names = set(os.listdir(place / inner))
            found.update(source for source in listed if source.rpartition("/")[2] in names)
    return found


def _files(manifest: Path, sources: list[str]) -> Files:
    if (url := next(filter(is_url, sources), None)) is None:
        return Files(_root(manifest, sources), sources)
    host = "/".join(url.split("/")[:3]) + "/"
    if not all(source.startswith(host) for source in sources):
        raise ValueError(
            f"{manifest} lists images at {resolve(host)} and elsewhere. If one is a URL, all must "
            "be URLs of one bucket or server."
        )
    return Files(resolve(host), [source.removeprefix(host) for source in sources])


class ManifestDataset(ImageDataset):
    """The images that a manifest lists, with the columns ``image`` and ``label``.

    A line is like ``{"source": "a.jpg", "usage": "train", "annotation": [{"name": "cat"}]}``. A
    label is int32: a scalar if the image has just one class, and otherwise a vector. Classes are
    numbered by sorted name over the whole file, so that every ``usage`` agrees.

    Args:
        dataset_file: The manifest. Its relative paths start from the current folder, its own or the
            one above it: the first that has its first image.
        usage: Only lines of this usage are read. A line without one is for "train".
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        class_indexing: The label for each class name. Other classes are left out, along with the
            images that have only those.
        decode: Whether images are decoded to RGB. If not, each is its file's bytes.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        encoding: The encoding of the manifest.

    Raises:
        ValueError: If a line cannot be read, or no image has this ``usage``.

    Example:
        >>> import json
        >>> from PIL import Image
        >>> with open("pets.manifest", "w") as file:
        ...     for name, usage in [("cat", "train"), ("dog", "eval")]:
        ...         Image.new("RGB", (6, 4)).save(f"{name}.png")
        ...         line = {"source": f"{name}.png", "usage": usage, "annotation": [{"name": name}]}
        ...         print(json.dumps(line), file=file)
        >>> [int(label) for image, label in ml.ManifestDataset("pets.manifest", "eval")]
        [1]
    """

    recognition_rank = -1  # it is JSON Lines too

    def __init__(
        self,
        dataset_file: PathLike,
        usage: str = "train",
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        class_indexing: Mapping[str, int] | None = None,
        decode: bool = False,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        encoding: str = "utf-8",
    ) -> None:
        path, wanted = resolve(dataset_file), loosely(usage)
        file = File.at(path)
        sources, counts, ours, names, usages = [], [], [], set(), set()
        for line, value in _objects(path, encoding):
            try:
                source, its_usage, classes = _record(value)
            except ValueError as error:
                raise ValueError(f"{path}, line {line}: {error}") from None
            names.update(classes)
            usages.add(its_usage)
            kept = [name for name in classes if not class_indexing or name in class_indexing]
            if its_usage == wanted and (kept or not classes):
                sources.append(source.replace("\\", "/"))
                counts.append(len(kept))
                ours += kept
        self._classes = number_classes(names, class_indexing, path)
        if not sources:
            raise ValueError(
                f"{path} lists no image for usage {usage!r}"
                f"{' and that class_indexing' * bool(class_indexing)}; it has {sorted(usages)}"
            )
        numbers = np.array([self._classes[name] for name in ours], np.int32)
        labels = Labels(numbers, np.array(counts, np.int64)[:, None])
        self._reads(decode, None, "image")
        images = ImageFiles(_files(path, sources), {"label": labels}, [file])
        order = shuffle, sampler, num_shards, shard_id
        super().__init__(images, None, num_samples, num_parallel_workers, *order)

    @classmethod
    def from_path(cls, path: Path) -> ManifestDataset | None:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(1 << 14).lower()
        keys = all(key in start for key in (b'"source"', b'"usage"', b'"annotation"'))
        if not keys and path.suffix.lower() != ".manifest":
            return None
        usages = re.findall(rb'"usage"\s*:\s*"(\w+)"', start)
        return cls(path, usages[0].decode() if usages and b"train" not in usages else "train")
