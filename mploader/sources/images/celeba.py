"""CelebA: faces, each with a row of yes-or-no attributes."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from mploader import checks
from mploader.samplers import Sampler
from mploader.sources.files import PathLike, folder
from mploader.sources.images.base import (
    IMAGE_EXTENSIONS,
    Decrypt,
    Files,
    ImageDataset,
    ImageFiles,
    child,
    endings,
    text_lines,
)
from mploader.storage.file import File

_ATTRIBUTES, _PARTITIONS = "list_attr_celeba", "list_eval_partition"
_USAGES: dict[float | None, str] = {0: "train", 1: "valid", 2: "test"}
_TRUTHS: dict[float | None, int] = {1: 1, -1: 0, 0: 0}
_IMAGE_COLUMN = re.compile("image|img|file|name|path|id$", re.IGNORECASE)
_IMAGE_FOLDERS = ("", "img_align_celeba", "img_align_celeba/img_align_celeba", "img_celeba")


def _list_file(root: Path, stem: str) -> Path | None:
    """Find a list where the original download keeps it (Anno or Eval), or where Kaggle's does."""
    places = (root, child(root, "Anno"), child(root, "Eval"))
    paths = (child(place, stem + suffix) for place in places for suffix in (".txt", ".csv"))
    return next((path for path in paths if path.is_file()), None)


def _rows(path: Path, encoding: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in text_lines(path, encoding):
        line = line.replace('"', "").replace(";", ",")  # a spreadsheet quotes cells and pads rows
        cells = [c for c in map(str.strip, line.split(",")) if c] if "," in line else line.split()
        if cells:
            yield number, cells


@functools.lru_cache(64)
def _number(cell: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(cell.replace("\N{MINUS SIGN}", "-"))
    return None


def _attributes(path: Path, encoding: str) -> tuple[list[str], np.ndarray, list[str]]:
    """The images, their attributes, and the names of those."""
    images: list[str] = []
    header: list[str] = []
    values, stated, width = bytearray(), None, 0
    for number, cells in _rows(path, encoding):
        ends = (n for n, cell in enumerate(cells, 1) if cell.lower().endswith(IMAGE_EXTENSIONS))
        words = next(ends, 0)  # of the file's name, which may hold spaces
        if not images:
            if not words:
                if len(cells) == 1 and cells[0].isdecimal():
                    stated = int(cells[0])
                elif len(set(cells)) == len(cells):  # and not a row of units
                    header = cells  # or a title, and the header is still to come
                continue
            width = len(cells) - words
            has_image_column = header and _IMAGE_COLUMN.match(header[0]) and len(header) > width
            header = header[1:] if has_image_column else header
            width = len(header) or width
        try:
            if not words or not width or len(cells) != words + width:
                raise KeyError
            values += bytes(map(_TRUTHS.__getitem__, map(_number, cells[words:])))
        except KeyError:
            raise ValueError(
                f"{path}, line {number}: expected an image's file name and {width} attributes, "
                f"each 1 or -1, but found {len(cells)} cells: {' '.join(cells)!r:.200}"
            ) from None
        images.append(" ".join(cells[:words]))
    if not images:
        raise ValueError(
            f"{path} has no line with an image's file name and its attributes, read with "
            f"encoding={encoding!r}"
        )
    if stated not in (None, len(images)):
        raise ValueError(
            f"{path} says that it lists {stated:,} images, but it lists {len(images):,}. If it is "
            "not cut short, correct or delete the line with that number."
        )
    return images, np.frombuffer(values, np.uint8).reshape(-1, width), header


def _usages(path: Path, images: list[str], encoding: str) -> list[str]:
    usages: dict[str, str] = {}
    for number, cells in _rows(path, encoding):
        if len(cells) > 1 and (usage := _USAGES.get(_number(cells[-1]))):
            usages[_stem(" ".join(cells[:-1]))] = usage
        elif usages or any(cell.lower().endswith(IMAGE_EXTENSIONS) for cell in cells):  # no header
            raise ValueError(
                f"{path}, line {number}: expected a file name and 0, 1 or 2, but found "
                f"{' '.join(cells)!r:.80}"
            )
    try:
        return [usages[_stem(image)] for image in images]
    except KeyError as error:
        raise ValueError(f"{path} gives no partition of 0, 1 or 2 for {error.args[0]}") from None


def _stem(name: str) -> str:
    """Drop a name's extension.

    The download has lists of .jpg and of .png files, and one list of partitions.
    """
    return os.path.splitext(name)[0]


class _Attributes:
    """A byte each in memory."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.values[rows].astype(np.uint32)


class CelebADataset(ImageDataset):
    r"""CelebA's faces, with the columns ``image`` and ``attr`` (uint32: 40 values of 0 or 1).

    Args:
        dataset_dir: The folder of the original download, or of Kaggle's CSV files.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        usage: "train", "valid", "test" or "all".
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        decode: Whether images are decoded to RGB. If not, each is its file's bytes.
        extensions: Only images with these endings are read, in any letter case. By default all are.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        decrypt: A function that takes an image's path and returns its bytes.
        encoding: The encoding of the lists of attributes and partitions.

    Attributes:
        attribute_names: The name of each value in ``attr``.

    Raises:
        FileNotFoundError: If the list of attributes is missing, or the partitions that a ``usage``
            needs.
        ValueError: If a list cannot be read, or no image is chosen.

    Example:
        >>> from PIL import Image
        >>> Image.new("RGB", (6, 4)).save("000001.jpg")
        >>> with open("list_attr_celeba.txt", "w") as file:
        ...     print("1", "Bald Smiling", "000001.jpg -1 1", sep="\n", file=file)
        >>> faces = ml.CelebADataset(".")
        >>> list(faces.attribute_names), [attr.tolist() for image, attr in faces]
        (['Bald', 'Smiling'], [[0, 1]])
    """

    def __init__(
        self,
        dataset_dir: PathLike,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        usage: str = "all",
        sampler: Sampler | Iterable[int] | None = None,
        decode: bool = False,
        extensions: Sequence[str] | None = None,
        num_samples: int | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        decrypt: Decrypt | None = None,
        encoding: str = "utf-8",
    ) -> None:
        checks.choice("usage", usage, ("all", *_USAGES.values()))
        root = folder("dataset_dir", dataset_dir)
        if (path := _list_file(root, _ATTRIBUTES)) is None:
            raise FileNotFoundError(f"{root} has no {_ATTRIBUTES}.txt")
        lists = [File.at(path)]
        images, values, self.attribute_names = _attributes(path, encoding)
        keep = np.ones(len(images), bool)
        if usage != "all":
            if (partitions := _list_file(root, _PARTITIONS)) is None:
                raise FileNotFoundError(f"{root} has no {_PARTITIONS}.txt, which a usage needs")
            lists.append(File.at(partitions))
            keep &= np.array(_usages(partitions, images, encoding)) == usage
        if extensions:
            suffixes = endings(extensions)
            keep &= [image.lower().endswith(suffixes) for image in images]
        if not (chosen := [image for image, kept in zip(images, keep, strict=True) if kept]):
            raise ValueError(f"{path} lists no image for usage={usage!r}, extensions={extensions}")
        places = (root / place for place in _IMAGE_FOLDERS)
        home = next((place for place in places if (place / chosen[0]).is_file()), root)
        self._reads(decode, decrypt, "image")
        fields = {"attr": _Attributes(values[keep])}
        source = ImageFiles(Files(home, chosen, decrypt), fields, lists)
        order = shuffle, sampler, num_shards, shard_id
        super().__init__(source, None, num_samples, num_parallel_workers, *order)

    @classmethod
    def from_path(cls, path: Path) -> CelebADataset | None:
        return cls(path) if path.is_dir() and _list_file(path, _ATTRIBUTES) else None
