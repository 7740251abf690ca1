"""Times each way of getting batches into a GPU's memory, alone or under a training step.

python scripts/benchmarks/gpu.py [--device cuda] [--cores N] [--step resnet50] [WORK...]

The works are jpeg, cifar, large, criteo, csv and scaling. "checks" runs the CUDA tests. A batch
counts once it is on the device as the model takes it. It needs torchvision, and pytest for checks.
"""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import simplejpeg
import torch
import torchvision
from cifar import MEAN, STD, PerBatch, read_cifar
from images import imagenet, write_photos
from records import clicks
from timing import Rate, table
from torch.utils.data import DataLoader, default_convert
from torchvision import transforms

import mploader as ml
from mploader import vision
from mploader.cli.targets import write_random_cifar

Ways = dict[str, Callable[[], Iterable[Any]]]  # each gives batches on the device, for one epoch
TABLE_BATCH = 16_000


class Bench:
    def __init__(self, folder: Path, device: torch.device, batch: int) -> None:
        self.folder, self.device, self.batch = folder, device, batch
        self.cores, self.is_gpu = len(os.sched_getaffinity(0)), device.type == "cuda"
        self.mean, self.std = (torch.tensor(v, device=device)[:, None, None] for v in (MEAN, STD))

    def moved(self, batches: Iterable[Any]) -> Iterable[Any]:
        return Mapped(batches, lambda batch: [t.to(self.device, non_blocking=True) for t in batch])

    def loader(self, kind: Any, dataset: Any, **options: Any) -> Iterable[Any]:
        options |= {"num_workers": self.cores, "persistent_workers": True}
        if "device" in options:
            return kind(dataset, self.batch, True, **options)
        return self.moved(kind(dataset, self.batch, True, pin_memory=self.is_gpu, **options))

    def loaders(self, dataset: Any) -> Ways:
        return {
            "torch": lambda: self.loader(DataLoader, dataset),
            "DataLoader": lambda: self.loader(ml.DataLoader, dataset),
            "DataLoader(device=)": lambda: self.loader(ml.DataLoader, dataset, device=self.device),
        }

    def pipeline(self, images: ml.Dataset, crop: Any, offload: bool = True) -> Iterable[Any]:
        steps = [crop, vision.RandomHorizontalFlip(), vision.Normalize(MEAN, STD), vision.HWC2CHW()]
        return images.map(steps, "image").batch(self.batch).to_device(self.device, offload=offload)

    def bounds(self, side: int) -> Ways:
        """A bare copy of a finished batch, and no loading at all."""
        images = torch.zeros(self.batch, 3, side, side, pin_memory=self.is_gpu)
        batch = [images, torch.zeros(self.batch, dtype=torch.int64)]
        return {
            "a bare pinned copy": lambda: self.moved([batch] * 16),
            "no loading": lambda: [[tensor.to(self.device) for tensor in batch]] * 16,
        }

    def photos(self, workers: int | None = None) -> Iterable[Any]:
        root = write_photos(self.folder / "photos", 16 * self.batch)
        images = ml.ImageFolderDataset(root, decode=True, num_parallel_workers=workers)
        return self.pipeline(images, vision.RandomResizedCrop(224))

    def jpeg(self) -> Ways:
        root = write_photos(self.folder / "photos", 16 * self.batch)
        dataset, by_hand = imagenet(root, transforms), TunedByHand(sorted(root.glob("*/*")))

        def normalised(batch: Any) -> Any:
            return (batch[0].permute(0, 3, 1, 2) - self.mean) / self.std, batch[1]

        def nvjpeg() -> Iterable[Any]:
            files = [torchvision.io.read_file(str(path)) for path in by_hand.paths[: self.batch]]
            return Mapped([files], lambda f: [torchvision.io.decode_jpeg(f, device=self.device)])

        fused = {"fuse": True, "device": self.device}
        return {
            **self.loaders(dataset),
            "torch, OpenCV by hand": lambda: Mapped(self.loader(DataLoader, by_hand), normalised),
            "nvJPEG, decoding only": nvjpeg,
            "DataLoader(fuse=True, device=)": lambda: self.loader(ml.DataLoader, dataset, **fused),
            "pipeline": self.photos,
            **self.bounds(224),
        }

    def scaling(self) -> Ways:
        counts = [n for n in (1, 2, 4, 8, 16) if n <= self.cores]
        return {f"JPEG pipeline, {n} worker(s)": lambda n=n: self.photos(n) for n in counts}

    def cifar(self) -> Ways:
        write_random_cifar(self.folder)
        arrays, images = read_cifar(self.folder), ml.Cifar10Dataset(self.folder, "train")
        crop, whole = vision.RandomCrop(32, 4), {"collate_fn": default_convert}
        return {
            "torch, NumPy by the batch": lambda: self.loader(
                DataLoader, PerBatch(*arrays), **whole
            ),
            "torch, held on the device": lambda: HeldOnDevice(self, *arrays),
            "pipeline, floats cross": lambda: self.pipeline(images, crop, False),
            "pipeline": lambda: self.pipeline(images, crop),
            "cache(device=)": lambda: self.pipeline(images.cache(device=str(self.device)), crop),
            **self.bounds(32),
        }

    def large(self) -> Ways:
        return self.loaders(LargeSamples(16 * self.batch)) | self.bounds(224)

    def criteo(self) -> Ways:
        columns, path = clicks(64 * TABLE_BATCH), self.folder / "clicks.h5"
        with h5py.File(path, "w") as file:
            file.update(columns)
        tensors = [*map(torch.from_numpy, columns.values())]

        def gathered(rows: torch.Tensor) -> list[torch.Tensor]:
            outs = [torch.empty_like(t[: len(rows)], pin_memory=self.is_gpu) for t in tensors]
            return [
                torch.index_select(t, 0, rows, out=o) for t, o in zip(tensors, outs, strict=True)
            ]

        order = torch.randperm(len(tensors[0])).split(TABLE_BATCH)
        return {
            "torch, gathered from memory": lambda: self.moved(Mapped(order, gathered)),
            "pipeline": lambda: ml.HDF5Dataset(path).batch(TABLE_BATCH).to_device(self.device),
        }

    def csv(self) -> Ways:
        values = np.random.default_rng(0).random((10, 32 * TABLE_BATCH), np.float32)
        written = pa.table({f"c{n}": column for n, column in enumerate(values)})
        pyarrow.csv.write_csv(written, path := self.folder / "table.csv")
        types = pyarrow.csv.ConvertOptions(column_types=written.schema)

        def read(path: Path) -> list[torch.Tensor]:
            found = pyarrow.csv.read_csv(path, convert_options=types)
            return [torch.tensor(column.to_numpy()) for column in found.columns]

        rows = ml.CSVDataset(path, column_defaults=[0.0] * 10, shuffle=False)
        return {
            "pyarrow, the whole file": lambda: self.moved(Mapped([path], read)),
            "pipeline": lambda: rows.batch(TABLE_BATCH).to_device(self.device),
        }


class Mapped:
    """As ``map``, but for any number of loops."""

    def __init__(self, items: Iterable[Any], function: Callable[[Any], Any]) -> None:
        self.items, self.function = items, function

    def __iter__(self) -> Iterator[Any]:
        return map(self.function, self.items)


class TunedByHand:
    """libjpeg-turbo and OpenCV in the workers, which leave the floats to the device."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        cv2.setNumThreads(0)
        pixels = simplejpeg.decode_jpeg(self.paths[index].read_bytes())
        area, aspect, down, across, flip = np.random.default_rng().random(5)
        side = np.sqrt(pixels[..., 0].size * (0.08 + 0.92 * area))
        size = np.minimum(
            side * (4 / 3) ** np.array([aspect - 0.5, 0.5 - aspect]), pixels.shape[:2]
        )
        top, left, height, width = map(int, (*(pixels.shape[:2] - size) * (down, across), *size))
        crop = cv2.resize(pixels[top : top + height, left : left + width], (224, 224))
        return cv2.flip(crop, 1) if flip < 0.5 else crop, index % 8


class HeldOnDevice:
    """CIFAR padded and normalised once, and a whole epoch cropped and flipped in one go."""

    def __init__(self, bench: Bench, images: np.ndarray, labels: np.ndarray) -> None:
        padded = torch.from_numpy(np.pad(images, [(0, 0), (0, 0), (4, 4), (4, 4)])).to(bench.device)
        self.images, self.batch = (padded - bench.mean) / bench.std, bench.batch
        self.labels = torch.from_numpy(labels).to(bench.device)

    def __iter__(self) -> Iterator[Any]:
        order = torch.randperm(len(self.labels), device=self.labels.device)
        tops, lefts, flips = (torch.randint_like(order, n) for n in (9, 9, 2))
        crops = self.images.unfold(2, 32, 1).unfold(3, 32, 1)[order, :, tops, lefts]
        crops = crops.flip(3).where(flips.bool()[:, None, None, None], crops)
        return zip(crops.split(self.batch), self.labels[order].split(self.batch), strict=True)


class LargeSamples:
    """600 KB each."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return np.full((3, 224, 224), index, np.float32), index % 8


def trainer(name: str, bench: Bench) -> Callable[[Any], None]:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.get_model(name).to(bench.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch: Any) -> None:
        if len(batch) == 2 and len(batch[1]) == bench.batch:  # cuDNN would tune another size anew
            with torch.autocast(bench.device.type, torch.bfloat16):
                scores = model(batch[0].contiguous(memory_format=torch.channels_last))
            torch.nn.functional.cross_entropy(scores.float(), batch[1].long()).backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def measure(epoch: Iterable[Any], step: Any, device: torch.device, seconds: float) -> list[object]:
    """Samples a second after one untimed epoch, and the share of the time spent in ``next``."""
    for batch in epoch:
        step(batch)
    batches, rates, waited = itertools.chain.from_iterable(itertools.repeat(epoch)), [], 0.0
    start = time.perf_counter()
    for _ in range(3):
        samples, began = 0, time.perf_counter()
        while (asked := time.perf_counter()) - began < seconds:
            batch = next(batches)
            waited += time.perf_counter() - asked
            samples += len(batch[0])
            step(batch)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        rates.append(samples / (time.perf_counter() - began))
    return [Rate.of(rates), f"{waited / (time.perf_counter() - start):.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every = ["checks", "jpeg", "cifar", "large", "criteo", "csv", "scaling"]
    parser.add_argument("works", nargs="*", default=every)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--cores", type=int, help="how many of the CPUs to use")
    parser.add_argument("--step", help="the torchvision model to train on the images")
    parser.add_argument("--batch", type=int, default=256, help="of images")
    parser.add_argument("--seconds", type=float, default=1, help="for each of three runs")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    if "checks" in args.works:
        tests = Path(__file__).resolve().parents[2] / "tests"
        chosen = "device or gpu or cuda or pin"
        subprocess.run([sys.executable, "-m", "pytest", "-q", tests, "-k", chosen], check=True)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), args.device, args.batch)
        step = trainer(args.step, bench) if args.step else lambda _: None
        lines = (
            [work, way, *measure(make(), step, args.device, args.seconds)]
            for work in args.works
            if work != "checks"
            for way, make in getattr(bench, work)().items()
        )
        table(["Work", "Way in", "Samples/s", "Time in next()"], lines)


if __name__ == "__main__":
    main()
