"""CIFAR-10 and CIFAR-100, in the binary layout or the pickled one that torchvision downloads."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mploader import checks
from mploader.columns.columns import Column, LazyGather, Table
from mploader.formats.pickles import load_plain
from mploader.imaging.pixels import Pixels
from mploader.pipeline.source import SourceDataset
from mploader.plan.source import Reader
from mploader.samplers import Sampler
from mploader.sources.base import FileSource
from mploader.sources.files import PathLike, folder
from mploader.storage.file import File
from mploader.storage.remote import fetch_ahead

_PLANES = (3, 32, 32)
_IMAGE_BYTES = 3072
_PICKLE_KEYS = {"label": "labels", "coarse_label": "coarse_labels", "fine_label": "fine_labels"}
Part = tuple[np.ndarray, np.ndarray]  # a file's images (n, 3072) and labels (n, label columns)


class CifarSource(FileSource):
    """A record is a byte for each label, then a red, a green and a blue plane."""

    def __init__(self, files: list[File], label_names: tuple[str, ...]) -> None:
        self.label_names, self.columns = label_names, ("image", *label_names)
        # A pickle has no records to map, so it is read once, and workers share that copy.
        self.pickled = [] if _is_binary(files[0].path) else [self._unpickle(f) for f in files]
        counts = [len(images) for images, _ in self.pickled] or [self._count(f) for f in files]
        super().__init__(files, counts)

    def open(self) -> Reader:
        parts = self._parts()
        planes = [images.reshape(-1, *_PLANES) for images, _ in parts]
        table = Table([part.transpose(0, 2, 3, 1) for part in planes])
        labels = dict(zip(self.label_names, _label_columns(parts), strict=True))

        def read(rows: np.ndarray) -> dict[str, Column]:
            self.verify_lazily(rows)
            images = Pixels.of(LazyGather(table, rows))
            return {"image": images, **{name: column[rows] for name, column in labels.items()}}

        return read

    def labels(self, column: str) -> np.ndarray:
        name = self.label_names[0] if column == "label" else column
        checks.columns("class_column", name, self.label_names)
        labels = self.verified(lambda _: _label_columns(self._parts()), self.bounds[:-1])
        return labels[self.label_names.index(name)]

    def _parts(self) -> list[Part]:
        count = len(self.label_names)
        records = (file.map().reshape(-1, count + _IMAGE_BYTES) for file in self.files)
        return self.pickled or [(part[:, count:], part[:, :count]) for part in records]

    def _count(self, file: File) -> int:
        record = len(self.label_names) + _IMAGE_BYTES
        count, extra = divmod(file.size, record)
        if extra or not count:
            raise ValueError(
                f"{file.path} has {file.size:,} bytes, which is not one or more whole records of "
                f"{record:,}: record {count} has only {extra:,}. It is cut short, or is not "
                f"CIFAR-{10 ** len(self.label_names)}."
            )
        return count

    def _unpickle(self, file: File) -> Part:
        content = file.verified(lambda: _pickled_dict(file))
        keys = [_PICKLE_KEYS[name] for name in self.label_names]
        if missing := [key for key in ("data", *keys) if key not in content]:
            raise ValueError(f"{file.path} has no {missing[0]!r}; its keys are {list(content)}")
        images, *labels = (_numbers(content[key]) for key in ("data", *keys))
        if images.dtype != np.uint8 or images.shape[1:] != (_IMAGE_BYTES,):
            raise ValueError(
                f"{file.path} must hold uint8 'data' of shape (n, {_IMAGE_BYTES}), "
                f"but it is {images.dtype} {images.shape}"
            )
        for key, column in zip(keys, labels, strict=True):
            if (
                column.shape != (len(images),)
                or column.dtype.kind not in "iu"
                or (column < 0).any()
            ):
                raise ValueError(
                    f"{file.path} has {len(images)} images, so {key!r} must be as many class "
                    f"numbers, but it is {column.dtype} {column.shape}"
                )
        return np.ascontiguousarray(images), np.column_stack(labels)


def _pickled_dict(file: File) -> dict[object, Any]:
    with open(file.path, "rb") as opened:
        try:
            content = load_plain(opened, "bytes")
        except ValueError as error:
            raise ValueError(f"{file.path} is not a whole pickle of plain data: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file.path} must hold a dict, but it holds a {type(content).__name__}")
    # Python 2's strings are bytes.
    return {k.decode("latin-1") if isinstance(k, bytes) else k: v for k, v in content.items()}


def _numbers(value: object) -> np.ndarray:
    """An array of the numbers, or else of objects: as text, all would be as wide as the longest."""
    items = value if isinstance(value, list | tuple) else ()
    alike = all(isinstance(item, int | float | np.ndarray) for item in items)
    with contextlib.suppress(ValueError):
        return np.asarray(value if alike else None)
    return np.asarray(None)


def _label_columns(parts: list[Part]) -> np.ndarray:
    return np.concatenate([labels for _, labels in parts]).T.astype(np.uint32, order="C")


def _is_binary(path: str | Path) -> bool:
    return str(path).lower().endswith(".bin")


class _CifarDataset(SourceDataset):
    label_names: ClassVar[tuple[str, ...]]
    stems: ClassVar[dict[str, str]]  # a pattern for the file names of each usage, less ".bin"
    archives: ClassVar[tuple[str, ...]]  # the folders that the downloads unpack to

    def __init__(
        self,
        dataset_dir: PathLike,
        usage: str | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        usage = checks.choice("usage", "all" if usage is None else usage, ("train", "test", "all"))
        root = folder("dataset_dir", dataset_dir)
        if not (paths := self.find(root, usage)):
            present = sorted(path.name for path in root.iterdir())
            raise FileNotFoundError(
                f"{root} has no {type(self).__name__} files for usage {usage!r}, whose names are "
                f"like {' or '.join(self.examples(usage))}, with or without .bin. "
                f"It holds {present[:8]}{' and more' * (len(present) > 8)}."
            )
        fetch_ahead(paths)
        source = CifarSource([File.at(path) for path in paths], self.label_names)
        order = shuffle, sampler, num_shards, shard_id
        super().__init__(source, None, num_samples, num_parallel_workers, *order)

    @classmethod
    def examples(cls, usage: str) -> list[str]:
        """Return how the names of the files begin.

        Args:
            usage: "train", "test" or "all".
        """
        return [stem for kind, stem in cls.stems.items() if usage in (kind, "all")]

    @classmethod
    def find(cls, root: Path, usage: str = "all") -> list[Path]:
        """Return the data files in a folder, or in a download unpacked there, sorted by name.

        Args:
            root: The folder.
            usage: "train", "test" or "all".
        """
        stems = "|".join(cls.examples(usage))
        binary = re.compile(rf"[^.].*({stems}).*\.bin|({stems}).*\.bin", re.IGNORECASE)
        pickled = re.compile(rf"({stems})(_\d+)?", re.IGNORECASE)
        for place in (root, *(root / name for name in cls.archives)):
            files = sorted(path for path in place.glob("*") if path.is_file())
            for pattern in (binary, pickled):
                if found := [path for path in files if pattern.fullmatch(path.name)]:
                    return found
        return []

    @classmethod
    def from_path(cls, path: Path) -> _CifarDataset | None:
        usage = next((usage for usage in cls.stems if cls.find(path, usage)), None)
        return None if usage is None else cls(path, usage)

    def num_classes(self) -> int:
        return int(10 ** len(self.label_names))


class Cifar10Dataset(_CifarDataset):
    """CIFAR-10, with the columns ``image`` (uint8, 32 x 32 x 3) and ``label`` (uint32).

    Args:
        dataset_dir: A folder of the binary files or of torchvision's pickles, or the folder that
            either was unpacked in.
        usage: "train", "test" or "all", which is the default. Files are read in name order.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.

    Raises:
        FileNotFoundError: If the folder has no files for ``usage``.

    Example:
        >>> records = np.zeros((2, 1 + 3072), np.uint8)  # a label, and then the pixels
        >>> records[:, 0] = 3, 8
        >>> records.tofile("data_batch_1.bin")
        >>> train = ml.Cifar10Dataset(".", "train", shuffle=False)
        >>> [(image.shape, int(label)) for image, label in train]
        [((32, 32, 3), 3), ((32, 32, 3), 8)]
    """

    label_names = ("label",)
    stems: ClassVar = {"train": "data_batch", "test": "test_batch"}
    archives = ("cifar-10-batches-bin", "cifar-10-batches-py")


class Cifar100Dataset(_CifarDataset):
    """CIFAR-100, with the columns ``image``, ``coarse_label`` and ``fine_label``.

    An image is uint8, 32 x 32 x 3, and the labels are uint32.

    Args:
        dataset_dir: A folder of the binary files or of torchvision's pickles, or the folder that
            either was unpacked in.
        usage: "train", "test" or "all", which is the default. Files are read in name order.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.

    Raises:
        FileNotFoundError: If the folder has no files for ``usage``.

    Example:
        >>> records = np.zeros((1, 2 + 3072), np.uint8)  # two labels, and then the pixels
        >>> records[0, :2] = 11, 19
        >>> records.tofile("train.bin")
        >>> ((image, coarse, fine),) = ml.Cifar100Dataset(".", "train")
        >>> image.shape, int(coarse), int(fine)
        ((32, 32, 3), 11, 19)
    """

    recognition_rank = 1  # other data is called train.bin too
    label_names = ("coarse_label", "fine_label")
    stems: ClassVar = {"train": "train", "test": "test"}
    archives = ("cifar-100-binary", "cifar-100-python")
