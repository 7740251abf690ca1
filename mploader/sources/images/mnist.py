"""MNIST and Fashion-MNIST, in IDX files that are plain or gzipped."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

import numpy as np

from mploader import checks
from mploader.columns.columns import Column, LazyGather, Table
from mploader.formats import containers
from mploader.pipeline.source import SourceDataset
from mploader.plan.source import Reader
from mploader.samplers import Sampler
from mploader.sources.base import FileSource
from mploader.sources.files import PathLike, folder
from mploader.storage.file import File

_PREFIXES = {"test": "t10k", "train": "train"}  # in the order that "all" has


class IdxFile:
    """An array of bytes with ``rank`` axes. Labels, and what is gzipped, are read once for all."""

    def __init__(self, path: Path, rank: int) -> None:
        self.file, self.start = File.at(path), 4 + 4 * rank
        self.content: np.ndarray | None = None
        self.file.verified(lambda: self._read(rank))

    def _read(self, rank: int) -> None:
        path = self.file.path
        (header,) = self.file.read_ranges([(0, min(self.start, self.file.size))])
        size = self.file.size - self.start
        if containers.compression(header):
            content = bytearray()
            for piece in containers.content(self.file):
                content += piece
                header, size = bytes(content[: self.start]), len(content) - self.start
                if size >= 0 and size > math.prod(self._shape(header, rank)):
                    break
            self.content = np.frombuffer(content, np.uint8)
        elif rank == 1:
            self.content = np.fromfile(path, np.uint8)
        self.shape = self._shape(header, rank)
        if size != (wanted := math.prod(self.shape)):
            raise ValueError(
                f"{path} should hold {wanted:,} bytes of the shape {self.shape}, but it "
                + (f"is cut short after {size:,}" if size < wanted else "has more")
            )

    def _shape(self, header: bytes, rank: int) -> tuple[int, ...]:
        if len(header) < self.start or header[:4] != bytes([0, 0, 8, rank]):
            raise ValueError(
                f"{self.file.path} is not an IDX file of bytes with {rank} dimension(s): it starts "
                f"with {header[:16]!r}"
            )
        return struct.unpack(f">{rank}I", header[4:])

    def array(self) -> np.ndarray:
        content = self.file.map() if self.content is None else self.content
        return content[self.start :].reshape(self.shape)


class MnistSource(FileSource):
    columns = ("image", "label")

    def __init__(self, pairs: list[tuple[Path, Path]]) -> None:
        self.images = [IdxFile(images, 3) for images, _ in pairs]
        labels = [IdxFile(labels, 1) for _, labels in pairs]
        for images, classes in zip(self.images, labels, strict=True):
            if images.shape[0] != classes.shape[0]:
                raise ValueError(
                    f"{images.file.path} has {images.shape[0]:,} images, but {classes.file.path} "
                    f"has {classes.shape[0]:,} labels"
                )
        if len({images.shape[1:] for images in self.images}) > 1:
            shapes = {images.file.path: images.shape[1:] for images in self.images}
            raise ValueError(f"the images must have one size, but they are {shapes}")
        self.classes = np.concatenate([part.array() for part in labels]).astype(np.uint32)
        self.label_files = [part.file for part in labels]
        super().__init__([part.file for part in self.images], [part.shape[0] for part in labels])

    def open(self) -> Reader:
        table = Table([part.array()[..., None] for part in self.images])

        def read(rows: np.ndarray) -> dict[str, Column]:
            self.verify_lazily(rows)
            return {"image": LazyGather(table, rows), "label": self.classes[rows]}

        return read

    def check_file(self, part: int, record: int | None = None) -> None:
        self.files[part].check(record)
        self.label_files[part].check(record)

    def labels(self, column: str) -> np.ndarray:
        checks.columns("class_column", column, ["label"])
        return self.classes


class MnistDataset(SourceDataset):
    """MNIST's digits, with the columns ``image`` (uint8, 28 x 28 x 1) and ``label`` (uint32).

    Args:
        dataset_dir: A folder of IDX files, which may be gzipped, or the one that torchvision
            downloaded them to.
        usage: "train", "test" or "all", which is the default and starts with the test rows.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.

    Raises:
        FileNotFoundError: If there are no files for ``usage``, or images without their labels.

    Example:
        >>> from struct import pack
        >>> with open("train-images-idx3-ubyte", "wb") as file:
        ...     _ = file.write(pack(">4I", 2051, 2, 28, 28) + bytes(2 * 28 * 28))
        >>> with open("train-labels-idx1-ubyte", "wb") as file:
        ...     _ = file.write(pack(">2I", 2049, 2) + bytes([7, 1]))
        >>> digits = ml.MnistDataset(".", "train", shuffle=False)
        >>> [(image.shape, int(label)) for image, label in digits]
        [((28, 28, 1), 7), ((28, 28, 1), 1)]
    """

    download: ClassVar[str] = "MNIST"  # the folder that torchvision makes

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
        usage = checks.choice("usage", "all" if usage is None else usage, (*_PREFIXES, "all"))
        root = folder("dataset_dir", dataset_dir)
        prefixes = [prefix for kind, prefix in _PREFIXES.items() if usage in (kind, "all")]
        pairs = []
        for prefix in prefixes:
            images, labels = self.find(root, prefix, "images"), self.find(root, prefix, "labels")
            if images and labels:
                pairs.append((images, labels))
            elif images or labels:
                missing = "labels-idx1" if images else "images-idx3"
                raise FileNotFoundError(f"{images or labels} has no {prefix}-{missing}-ubyte by it")
        if not pairs:
            raise FileNotFoundError(
                f"{root} has no files for usage {usage!r}, whose names are like "
                f"{prefixes[0]}-images-idx3-ubyte and {prefixes[0]}-labels-idx1-ubyte, with or "
                "without .gz"
            )
        order = shuffle, sampler, num_shards, shard_id
        super().__init__(MnistSource(pairs), None, num_samples, num_parallel_workers, *order)

    @classmethod
    def find(cls, root: Path, prefix: str, part: str) -> Path | None:
        """Return a file in a folder or in a download there, or None. A plain one precedes gzip.

        Args:
            root: The folder.
            prefix: How the file's name begins: "train" or "t10k".
            part: "images" or "labels".
        """
        name = re.compile(rf"{prefix}-{part}[-.]idx\d-ubyte(\.gz)?", re.IGNORECASE)
        for place in (root, root / "raw", root / cls.download / "raw"):
            found = [path for path in place.glob("*-*") if name.fullmatch(path.name)]
            if files := [path for path in found if path.is_file()]:
                return min(files, key=lambda path: (len(path.name), path.name))
        return None

    @classmethod
    def from_path(cls, path: Path) -> MnistDataset | None:
        usages = [kind for kind in ("train", "test") if cls.find(path, _PREFIXES[kind], "images")]
        return cls(path, usages[0]) if usages else None

    def num_classes(self) -> int:
        return max(10, int(self.source.labels("label").max(initial=0)) + 1)  # type: ignore[union-attr]

    def get_class_indexing(self) -> dict[str, int]:
        return {str(digit): digit for digit in range(self.num_classes())}


class FashionMnistDataset(MnistDataset):
    """Fashion-MNIST's pictures of clothes, whose files are named and laid out as MNIST's are.

    The columns are ``image`` (uint8, 28 x 28 x 1) and ``label`` (uint32), which ``class_names``
    names.

    Args:
        dataset_dir: A folder of IDX files, which may be gzipped, or the one that torchvision
            downloaded them to.
        usage: "train", "test" or "all", which is the default and starts with the test rows.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.

    Raises:
        FileNotFoundError: If there are no files for ``usage``, or images without their labels.

    Example:
        >>> from struct import pack
        >>> with open("train-images-idx3-ubyte", "wb") as file:
        ...     _ = file.write(pack(">4I", 2051, 2, 28, 28) + bytes(2 * 28 * 28))
        >>> with open("train-labels-idx1-ubyte", "wb") as file:
        ...     _ = file.write(pack(">2I", 2049, 2) + bytes([7, 1]))
        >>> clothes = ml.FashionMnistDataset(".", "train", shuffle=False)
        >>> [clothes.class_names[label] for image, label in clothes]
        ['Sneaker', 'Trouser']
    """

    download = "FashionMNIST"
    recognition_rank = -1  # the files look alike, so only the folder's name tells
    class_names = (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )

    @classmethod
    def from_path(cls, path: Path) -> MnistDataset | None:
        named = "fashion" in "".join(path.absolute().parts[-2:]).lower()
        return super().from_path(path) if named or (path / cls.download).is_dir() else None

    def get_class_indexing(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.class_names)}
