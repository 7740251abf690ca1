"""The matrix's workloads: some data, and the code that a user of each loader would write for it.

MindSpore's Python imports this too, so torch and mploader are imported only where they are used.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

Options = dict[str, Any]  # for each operator that takes ``num_parallel_workers``


class Indexed:
    """A map-style dataset that calls ``read``."""

    def __init__(self, length: int, read: Callable[[Any], Any]) -> None:
        self.length, self.read = length, read

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.read(index)


@dataclass
class Workload:
    """Shuffled batches of ``batch`` out of ``rows`` samples."""

    rows: int
    batch: int

    # What else there is to time than ``sample`` and ``pipeline``.
    by_batch: ClassVar[Any] = None  # a method from an array of indices to a whole batch
    collate: ClassVar[Any] = None
    pipeline_runs_python: ClassVar[bool] = False
    names: ClassVar[tuple[str, ...]] = ()  # of the columns, if GeneratorDataset can read ``sample``

    @property
    def folder_name(self) -> str:
        return f"{type(self).__name__}-{self.rows}"

    def write(self, folder: Path) -> None:
        """Make the files, if there are any."""

    def generate(self) -> None:
        """Make what the user has in memory before any loader is built. This is never timed."""

    def open(self, folder: Path) -> None:
        """What the constructor of a torch dataset would do."""

    def sample(self, index: int) -> Any:
        raise NotImplementedError

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        """``ds`` is ``mploader`` or ``mindspore.dataset``."""
        raise NotImplementedError


def _rng() -> np.random.Generator:
    return np.random.default_rng(0)


def _noise(*shape: int) -> np.ndarray:
    """Positive floats. A prime period is quicker to make than so many random numbers."""
    return np.resize(_rng().random(100_003, np.float32) + 1, shape)


@dataclass
class Vectors(Workload):
    """``width`` floats and a label."""

    width: int = 32
    names = ("x", "y")

    def generate(self) -> None:
        self.x, self.y = _noise(self.rows, self.width), np.arange(self.rows) % 10

    def sample(self, index: Any) -> Any:
        return self.x[index], self.y[index]

    def by_batch(self, indices: np.ndarray) -> Any:
        return self.x.take(indices, 0), self.y[indices]

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        return ds.NumpySlicesDataset((self.x, self.y), shuffle=True).batch(self.batch, **options)


class Mapped(Vectors):
    """The same in a ``.npy`` file that is mapped, and never loaded."""

    names = ()

    def write(self, folder: Path) -> None:
        np.save(folder / "x.npy", _noise(self.rows, self.width))

    def generate(self) -> None:
        self.y = np.arange(self.rows) % 10

    def open(self, folder: Path) -> None:
        self.x = np.asarray(np.load(folder / "x.npy", "r"))

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        data = np.load(folder / "x.npy", "r"), self.y
        return ds.NumpySlicesDataset(data, shuffle=True).batch(self.batch, **options)


class Tensors(Vectors):
    """The same, and each sample is a view of a torch tensor."""

    def generate(self) -> None:
        super().generate()
        self.tensor = importlib.import_module("torch").from_numpy(self.x)

    def sample(self, index: Any) -> Any:
        return self.tensor[index], index % 10


class Windows(Vectors):
    """Each run of ``width`` floats in a series, as a view in which they overlap."""

    names = ()

    def generate(self) -> None:
        series = _noise(self.rows + self.width - 1)
        self.x = np.lib.stride_tricks.sliding_window_view(series, self.width)
        self.y = np.arange(self.rows) % 10

    def by_batch(self, indices: np.ndarray) -> Any:
        return self.x[indices], self.y[indices]  # ``take`` would copy every window first


class Parts(Vectors):
    """The same in 200 parts, which are joined and then shuffled."""

    names = ()
    by_batch = None

    def generate(self) -> None:
        super().generate()
        self.parts = list(zip(np.split(self.x, 200), np.split(self.y, 200), strict=True))

    def sample(self, index: Any) -> Any:
        part, row = divmod(index, self.rows // 200)
        return self.parts[part][0][row], self.parts[part][1][row]

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        first, *others = (ds.NumpySlicesDataset(part, shuffle=False) for part in self.parts)
        return first.concat(others).shuffle(self.rows).batch(self.batch, **options)


class Numbers(Workload):
    """One int64."""

    names = ("n",)

    def generate(self) -> None:
        self.values = np.arange(self.rows)

    def sample(self, index: Any) -> Any:
        return self.values[index]

    by_batch = sample

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        return ds.NumpySlicesDataset(self.values, shuffle=True).batch(self.batch, **options)


class Wide(Workload):
    """500 named columns of one number each."""

    def generate(self) -> None:
        self.columns = {f"c{n}": column for n, column in enumerate(_noise(500, self.rows))}

    def sample(self, index: Any) -> Any:
        return {name: column[index] for name, column in self.columns.items()}

    by_batch = sample

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        return ds.NumpySlicesDataset(self.columns, shuffle=True).batch(self.batch, **options)


class Sentences(Workload):
    """A string of 20 to 200 characters, and a label."""

    names = ("text", "y")

    def generate(self) -> None:
        words = "the quick brown fox jumps over a lazy dog " * 6
        self.texts = [words[:size] for size in _rng().integers(20, 200, self.rows).tolist()]
        self.y = np.arange(self.rows) % 10

    def sample(self, index: int) -> Any:
        return self.texts[index], self.y[index]

    def by_batch(self, indices: np.ndarray) -> Any:
        """An array, as a pipeline gives."""
        return np.array([self.texts[index] for index in indices.tolist()]), self.y[indices]

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        rows = ds.NumpySlicesDataset((self.texts, self.y), shuffle=True)
        return rows.batch(self.batch, **options)


class Tokens(Workload):
    """16 to 256 ids, padded to the longest in the batch."""

    def generate(self) -> None:
        sizes = _rng().integers(16, 256, self.rows)
        self.ids = np.split(_rng().integers(1, 30_000, sizes.sum()), sizes.cumsum()[:-1])

    def sample(self, index: int) -> Any:
        return self.ids[index]

    @staticmethod
    def collate(samples: list[np.ndarray]) -> Any:
        import torch

        out = np.zeros((len(samples), max(map(len, samples))), np.int64)
        for row, ids in zip(out, samples, strict=True):
            row[: len(ids)] = ids
        return torch.from_numpy(out)

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        rows = ds.NumpySlicesDataset({"ids": self.ids}, shuffle=True)
        return rows.padded_batch(self.batch, pad_info={}, **options)


class MarkedTokens(Tokens):
    """The same, cut to 126 and put between two marks."""

    mark = np.array([101])

    def sample(self, index: int) -> Any:
        return np.concatenate([self.mark, self.ids[index][:126], self.mark])

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        steps = [ds.transforms.Slice(slice(126)), ds.transforms.Concatenate(0, *[self.mark] * 2)]
        rows = ds.NumpySlicesDataset({"ids": self.ids}, shuffle=True).map(steps, **options)
        return rows.padded_batch(self.batch, pad_info={}, **options)


class Nested(Vectors):
    """Dicts within dicts, of arrays, numbers and a string."""

    names = ()
    by_batch = None
    pipeline_runs_python = True

    def sample(self, index: Any) -> Any:
        x = self.x[index]
        seen = {"state": x, "goal": {"place": x[:3], "radius": 0.5}}
        return {"seen": seen, "action": x[:7], "step": index, "done": False, "task": "reach"}

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        rows = ds.GeneratorDataset(Indexed(self.rows, self.sample), ["step"], **options)
        return rows.batch(self.batch)


class Files(Workload):
    """Files of 1,000 bytes in 100 folders, read and not decoded."""

    def write(self, folder: Path) -> None:
        content = _rng().bytes(1000)
        for label in range(100):
            (folder / f"{label:03}").mkdir()
            for number in range(self.rows // 100):
                (folder / f"{label:03}" / f"{number}.png").write_bytes(content)

    def open(self, folder: Path) -> None:
        from torchvision.datasets import DatasetFolder

        self.files = DatasetFolder(folder, _read_file, (".png",))

    def sample(self, index: int) -> Any:
        return self.files[index]

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        return ds.ImageFolderDataset(str(folder), shuffle=True, **options).batch(self.batch)


def _read_file(path: str) -> np.ndarray:
    with open(path, "rb", 0) as file:
        return np.frombuffer(bytearray(file.read()), np.uint8)


@dataclass
class Thumbnails(Workload):
    """Small image files, decoded to RGB. Torch's user reads them with OpenCV."""

    name: str = "{}.jpg"
    shape: tuple[int, ...] = (64, 64, 3)

    @property
    def folder_name(self) -> str:
        return super().folder_name + self.name.format("")

    def write(self, folder: Path) -> None:
        cv2 = importlib.import_module("cv2")
        (folder / "a").mkdir()
        for number, coarse in enumerate(
            _rng().integers(256, size=(self.rows, 12, 12, *self.shape[2:]), dtype="u1")
        ):
            cv2.imwrite(
                str(folder / "a" / self.name.format(number)), cv2.resize(coarse, self.shape[:2])
            )

    def open(self, folder: Path) -> None:
        self.paths, self.cv2 = sorted(map(str, folder.glob("a/*"))), importlib.import_module("cv2")
        self.cv2.setNumThreads(0)

    def sample(self, index: int) -> Any:
        return self.cv2.imread(self.paths[index], self.cv2.IMREAD_COLOR_RGB), 0

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        images = ds.ImageFolderDataset(str(folder), shuffle=True, decode=True, **options)
        return images.batch(self.batch)


class Shards(Workload):
    """Text files of 200 lines each."""

    def write(self, folder: Path) -> None:
        for number in range(self.rows // 200):
            (folder / f"{number}.txt").write_text("the quick brown fox jumps over a dog\n" * 200)

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        return ds.TextFileDataset(str(folder / "*.txt"), **options).batch(self.batch)


class Table(Workload):
    """A CSV file of 8 columns of numbers. Torch's user parses it once, with pyarrow."""

    def write(self, folder: Path) -> None:
        lines = [",".join(f"{value:.4f}" for value in row) + "\n" for row in _noise(1000, 8)]
        (folder / "table.csv").write_text(
            "a,b,c,d,e,f,g,h\n" + "".join(lines) * (self.rows // 1000)
        )

    def open(self, folder: Path) -> None:
        from pyarrow import csv

        types = csv.ConvertOptions(column_types=dict.fromkeys("abcdefgh", "float32"))
        table = csv.read_csv(folder / "table.csv", convert_options=types)
        self.columns = [column.to_numpy() for column in table]

    def sample(self, index: Any) -> Any:
        return [column[index] for column in self.columns]

    by_batch = sample

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        return ds.CSVDataset(str(folder / "table.csv"), ",", [0.0] * 8).batch(self.batch)


def invert(image: Any) -> Any:
    return 255 - image


@dataclass
class Cifar(Workload):
    """Crop, flip and normalise. With ``inverted``, a Python function comes before the last."""

    inverted: bool = False

    def write(self, folder: Path) -> None:
        from mploader.cli.targets import write_random_cifar

        write_random_cifar(folder, self.rows)

    def open(self, folder: Path) -> None:
        from cifar import read_cifar

        self._data = *read_cifar(folder), invert if self.inverted else None

    @functools.cached_property
    def _images(self) -> Any:
        return importlib.import_module("cifar").PerImage(*self._data)

    @functools.cached_property
    def _batches(self) -> Any:
        return importlib.import_module("cifar").PerBatch(*self._data)

    def sample(self, index: int) -> Any:
        return self._images[index]

    def by_batch(self, indices: np.ndarray) -> Any:
        return self._batches.__getitems__(indices)

    def pipeline(self, ds: Any, folder: Path, options: Options) -> Any:
        vision = importlib.import_module(f"{ds.__name__}.vision")
        steps = [vision.RandomCrop(32, 4), vision.RandomHorizontalFlip(), *[invert] * self.inverted]
        steps += [vision.Normalize([125.3, 123.1, 113.9], [63.0, 62.1, 66.7]), vision.HWC2CHW()]
        images = ds.Cifar10Dataset(str(folder), "train", shuffle=True)
        return images.map(steps, "image", **options).batch(self.batch)
