"""Pascal VOC: boxes in an XML file for each image, or a mask for each."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from mploader import checks
from mploader.samplers import Sampler
from mploader.sources import damage
from mploader.sources.files import PathLike, entries, folder
from mploader.sources.images.base import (
    FILE_NAME,
    IMAGE_EXTENSIONS,
    Decrypt,
    Files,
    ImageDataset,
    ImageFiles,
    child,
    composed,
    is_stray,
    number_classes,
    text_lines,
)
from mploader.sources.images.fields import Arrays, Field, Texts
from mploader.storage.file import File
from mploader.storage.remote import fetch_ahead

_LISTS = {"Detection": "Main", "Segmentation": "Segmentation"}
_FLAGS = {"": 0, "false": 0, "no": 0, "unspecified": 0, "true": 1, "yes": 1}


class Object(NamedTuple):
    name: str
    box: tuple[float, float, float, float]
    difficult: float
    truncated: float


def _texts(element: ElementTree.Element) -> dict[str, str]:
    return {part.tag.lower(): (part.text or "").strip() for part in element}


def _flag(tag: str, text: str) -> float:
    """Annotations that were converted from KITTI's give a share of the object, or a level."""
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(_FLAGS.get(text.lower(), text))) < 1 << 24:
            return value
    raise ValueError(f"<{tag}> must be 0, 1 or another number that is not negative, not {text!r}")


def _flags(values: list[float], counts: list[int]) -> Arrays:
    whole = all(value % 1 == 0 for value in values)
    return Arrays.tables(values, counts, 1, np.uint32 if whole else np.float32)


def _object(element: ElementTree.Element) -> Object:
    fields = _texts(element)
    corners = next((_texts(part) for part in element if part.tag.lower() == "bndbox"), {})
    if not fields.get("name"):
        raise ValueError("it has no <name>")
    numbers = []
    for tag in ("xmin", "ymin", "xmax", "ymax"):
        try:
            numbers.append(float(corners.get(tag, "")))
        except ValueError:
            raise ValueError(
                f"<bndbox> needs a number such as 12 or 12.5 in <{tag}>, not {corners.get(tag)!r}"
            ) from None
    left, top, right, bottom = numbers
    if not (left <= right and top <= bottom and math.isfinite(sum(numbers))):
        raise ValueError(f"its box runs from ({left}, {top}) to ({right}, {bottom})")
    flags = [_flag(tag, fields.get(tag, "")) for tag in ("difficult", "truncated")]
    return Object(composed(fields["name"]), (left, top, right - left, bottom - top), *flags)


def _objects(path: Path, encoding: str | None) -> list[Object]:
    """Parse an annotation's objects. Without ``encoding``, the file's own declaration decides."""
    try:
        content = path.read_bytes().lstrip() if encoding is None else path.read_text(encoding)
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ValueError(
            f"{path} is not valid XML: {error}. If it is not UTF-8, give its encoding."
        ) from None
    if root.tag.lower() != "annotation":
        raise ValueError(f"{path} must hold an <annotation>, but it holds <{root.tag}>")
    found: list[Object] = []
    try:
        found.extend(_object(part) for part in root if part.tag.lower() == "object")
    except ValueError as error:
        raise ValueError(f"{path}, object {len(found) + 1}: {error}") from None
    return found


class _Folder:
    """The files of a folder by their names less the ending. Earlier ``suffixes`` are preferred."""

    def __init__(self, path: Path, suffixes: tuple[str, ...]) -> None:
        self.path, self.suffixes = folder("dataset_dir's folder", path), suffixes
        with entries(path) as listed:
            parts = [os.path.splitext(each.name) for each in listed if not is_stray(each.name)]
        parts = [(stem, suffix) for stem, suffix in parts if suffix.lower() in suffixes]
        parts.sort(key=lambda part: (suffixes.index(part[1].lower()), part), reverse=True)
        self.names = {stem: stem + suffix for stem, suffix in parts}

    def find(self, stem: str, where: str) -> str:
        if stem in self.names:
            return self.names[stem]
        if (self.path / (name := stem + self.suffixes[0])).is_file():  # in a folder below
            return name
        if damage.is_tolerated() and self.suffixes != (".xml",):  # it fails when it is read
            return name
        raise FileNotFoundError(f"{where} lists {stem!r}, but there is no {self.path / name}")


def _listed(path: Path, images: _Folder, encoding: str) -> list[tuple[str, str]]:
    """Return each image's stem, and the line that gave it."""
    stems = []
    for number, line in text_lines(path, encoding):
        if not (stem := line.strip('",; \t')):
            continue
        if stem not in images.names:
            words = stem.split()
            if len(words) == 2 and words[1] in ("1", "0", "-1"):  # one class's list: is it there?
                if words[1] == "-1":
                    continue
                stem = words[0]
            elif stem.lower().endswith(IMAGE_EXTENSIONS):
                stem = os.path.splitext(stem)[0]
            if (last := stem.replace("\\", "/").rpartition("/")[2]) in images.names:
                stem = stem if (images.path / f"{stem}.jpg").is_file() else last
        stems.append((stem, f"{path}, line {number},"))
    if not stems:
        raise ValueError(f"{path} lists no image")
    return stems


class VOCDataset(ImageDataset):
    """Images with masks or boxes in the layout of Pascal VOC.

    For "Segmentation" the columns are ``image`` and ``target``, the mask's file. For "Detection"
    they are ``image``, ``bbox`` (float32, n x 4: x, y, width, height), and ``label``, ``difficult``
    and ``truncate`` (uint32, n x 1; a flag is float32 if any object has a fraction there).
    Classes are numbered by sorted name over all the annotations,
    so that every ``usage`` agrees.

    Args:
        dataset_dir: The folder of ``ImageSets``, ``JPEGImages``, and ``SegmentationClass`` or
            ``Annotations``.
        task: "Segmentation" or "Detection".
        usage: The name of a list in ``ImageSets``, such as "train", "val" or "trainval".
        class_indexing: For "Detection", the label for each class name. Other classes are left out,
            along with the images that have only those.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        decode: Whether images and masks are decoded to RGB. If not, each is its file's bytes. For a
            mask of class numbers, map ``vision.Decode(mode="stored")`` over those.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        extra_metadata: Whether to add ``_meta-filename``, the image's name without its ending.
        decrypt: A function that takes the path of an image or a mask, and returns its bytes.
        encoding: The encoding of the list and the annotations. By default it is UTF-8, or what an
            XML file declares.

    Raises:
        FileNotFoundError: If there is no list for ``task`` and ``usage``.
        ValueError: If an annotation cannot be read, or "Segmentation" is given ``class_indexing``.

    Example:
        >>> import os
        >>> from PIL import Image
        >>> for folder in ("ImageSets/Segmentation", "JPEGImages", "SegmentationClass"):
        ...     os.makedirs(folder)
        >>> with open("ImageSets/Segmentation/train.txt", "w") as file:
        ...     print("a", file=file)
        >>> Image.new("RGB", (3, 1)).save("JPEGImages/a.jpg")
        >>> Image.new("L", (3, 1), 12).save("SegmentationClass/a.png")
        >>> masks = ml.VOCDataset(".").map(vision.Decode(mode="stored"), "target")
        >>> [target.ravel().tolist() for image, target in masks]
        [[12, 12, 12]]
    """

    def __init__(
        self,
        dataset_dir: PathLike,
        task: str = "Segmentation",
        usage: str = "train",
        class_indexing: Mapping[str, int] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        decode: bool = False,
        sampler: Sampler | Iterable[int] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        extra_metadata: bool = False,
        decrypt: Decrypt | None = None,
        encoding: str | None = None,
    ) -> None:
        task = checks.choice("task", str(task).capitalize(), _LISTS)
        root = folder("dataset_dir", dataset_dir)
        listing = child(root, "ImageSets", _LISTS[task], f"{usage}.txt")
        if not listing.is_file():
            present = sorted(str(p.relative_to(root)) for p in root.glob("ImageSets/*/*.txt"))
            raise FileNotFoundError(
                f"task {task!r} and usage {usage!r} need {listing}; the lists are {present[:8]}"
            )
        images = _Folder(child(root, "JPEGImages"), IMAGE_EXTENSIONS)
        lists, read = [File.at(listing)], list[File]()
        stems = _listed(listing, images, encoding or "utf-8")
        fields: dict[str, Field]
        causes: dict[File, str] = {}
        if task == "Detection":
            notes = _Folder(child(root, "Annotations"), (".xml",))
            stems, read, fields = self._boxes(notes, stems, class_indexing, encoding, causes)
            self._reads(decode, decrypt, "image")
        elif class_indexing:
            raise ValueError("class_indexing is for task='Detection'; a mask has no class names")
        else:
            masks = _Folder(child(root, "SegmentationClass"), (".png",))
            fields = {"target": Files(masks.path, (masks.find(*s) for s in stems), decrypt)}
            self._reads(decode, decrypt, "image", "target")
        if checks.flag("extra_metadata", extra_metadata):
            fields[FILE_NAME] = Texts(stem for stem, _ in stems)
        files = Files(images.path, (images.find(*stem) for stem in stems), decrypt)
        source = ImageFiles(files, fields, lists, read)
        source.damage = damage.Damage({n: causes[f] for n, f in enumerate(read) if f in causes})
        order = shuffle, sampler, num_shards, shard_id
        super().__init__(source, None, num_samples, num_parallel_workers, *order)

    def _boxes(
        self,
        notes: _Folder,
        stems: list[tuple[str, str]],
        class_indexing: Mapping[str, int] | None,
        encoding: str | None,
        causes: dict[File, str],
    ) -> tuple[list[tuple[str, str]], list[File], dict[str, Field]]:
        """The images that stay, their annotation files, and their columns.

        ``causes`` receives what is wrong with each damaged file.
        """
        files = [notes.find(*stem) for stem in stems]
        fetch_ahead(
            notes.path / name for name in (files if class_indexing else notes.names.values())
        )
        read = [File.at(notes.path / name) for name in files]
        each: list[list[Object]] = []
        for file, name in zip(read, files, strict=True):
            try:
                with damage.could_be_tolerated():
                    each.append(_objects(notes.path / name, encoding))
            except ValueError as error:
                if not damage.is_tolerated():
                    raise
                each.append([])
                causes[file] = str(error)
        names = {thing.name for things in each for thing in things}
        for name in () if class_indexing else set(notes.names.values()) - set(files):
            with contextlib.suppress(ValueError):  # an error for the usage that lists it
                names.update(thing.name for thing in _objects(notes.path / name, encoding))
        classes = self._classes = number_classes(names, class_indexing, notes.path)
        checks.integer("a label in class_indexing", min(classes.values(), default=0))

        kept_stems, kept_files, counts, kept = [], [], [], []
        for stem, file, things in zip(stems, read, each, strict=True):
            wanted = [thing for thing in things if thing.name in classes]
            if wanted or not things:
                kept_stems.append(stem)
                kept_files.append(file)
                counts.append(len(wanted))
                kept += wanted
        return (
            kept_stems,
            kept_files,
            {
                "bbox": Arrays.tables([t.box for t in kept], counts, 4, np.float32),
                "label": Arrays.tables([classes[t.name] for t in kept], counts, 1, np.uint32),
                "difficult": _flags([t.difficult for t in kept], counts),
                "truncate": _flags([t.truncated for t in kept], counts),
            },
        )

    @classmethod
    def from_path(cls, path: Path) -> VOCDataset | None:
        for task, kind in _LISTS.items():
            for usage in ("train", "trainval", "default", "val", "test"):
                if child(path, "ImageSets", kind, f"{usage}.txt").is_file():
                    return cls(path, task, usage)
        return None
