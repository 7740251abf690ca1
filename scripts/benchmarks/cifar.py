"""Times augmented CIFAR beside torch's loader, on generated files.

python scripts/benchmarks/cifar.py [batches] [workers] [memory]
"""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from timing import rate, ratio, table

import mploader as ml
from mploader import vision
from mploader.cli.targets import write_random_cifar
from mploader.profiling.measure import memory

MEAN, STD = np.float32([125.3, 123.1, 113.9]), np.float32([63.0, 62.1, 66.7])


def ours(folder: Path, batch_size: int, workers: int | None = None) -> ml.Dataset:
    steps = [vision.RandomCrop(32, 4), vision.RandomHorizontalFlip()]
    steps += [vision.Normalize(MEAN, STD), vision.HWC2CHW()]
    return ml.Cifar10Dataset(folder, "train").map(steps, "image", None, workers).batch(batch_size)


def read_cifar(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Images (N, 3, 32, 32) and labels."""
    files = sorted(folder.glob("*.bin"))
    records = np.concatenate([np.fromfile(path, np.uint8) for path in files]).reshape(-1, 3073)
    return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0].astype(np.int64)


class PerImage:
    """torchvision's transforms on one image at a time, as training scripts have it.

    ``between`` is a function of an image, for after the flip.
    """

    def __init__(self, images: np.ndarray, labels: np.ndarray, between: Any = None) -> None:
        import torch
        from torchvision.transforms import v2

        self.images, self.labels = torch.from_numpy(images), labels
        steps = [v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), *filter(None, [between])]
        steps += [v2.ToDtype(torch.float32), v2.Normalize(MEAN.tolist(), STD.tolist())]
        self.transform = v2.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.transform(self.images[index]), self.labels[index]


class PerBatch:
    """The same work in NumPy on a whole batch: the quickest way that we know to use torch's."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, between: Any = None) -> None:
        padded = np.pad(images, [(0, 0), (0, 0), (4, 4), (4, 4)])
        self.windows = np.lib.stride_tricks.sliding_window_view(padded, (32, 32), (2, 3))
        self.labels, self.between, self.rng = labels, between, np.random.default_rng()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        tops, lefts, flips = self.rng.integers([[9], [9], [2]], size=(3, len(indices)))
        crops = self.windows[indices, :, tops, lefts]
        crops[flips == 1] = crops[flips == 1][..., ::-1]
        if self.between:
            for crop in crops:
                crop[...] = self.between(crop)
        batch = np.subtract(crops, MEAN[:, None, None], dtype=np.float32)
        batch *= 1 / STD[:, None, None]
        return batch, self.labels[indices]


def by_batch_size(folder: Path) -> Iterator[list[object]]:
    from torch.utils.data import DataLoader, default_convert

    data = read_cifar(folder)
    workers = ml.config.get_num_parallel_workers()
    for size in (1, 32, 256, 4096):
        usual = DataLoader(
            PerImage(*data), size, True, num_workers=workers, persistent_workers=True
        )
        tuned = DataLoader(PerBatch(*data), size, True, collate_fn=default_convert)
        first, *peers = (rate(loader.__iter__) for loader in (ours(folder, size), usual, tuned))
        yield [size, first, *peers, ratio(first, max(peers, key=lambda peer: peer.median))]


def by_workers(folder: Path) -> Iterator[list[object]]:
    counts = [n for n in (1, 2, 4, 8, 12, 16) if n <= ml.config.get_num_parallel_workers()]
    for size, workers in [*((256, n) for n in counts), (1, 2), (32, 2), (1024, 2), (4096, 2)]:
        dataset = ours(folder, size, workers)
        speed = rate(dataset.__iter__, seconds=1)
        began = time.process_time()
        batches = sum(1 for _ in range(10) for _ in dataset)
        yield [size, workers, speed, f"{(time.process_time() - began) / batches * 1e6:.1f}"]


def by_epoch(folder: Path) -> Iterator[list[object]]:
    dataset = ours(folder, 256)
    for epoch in range(1, 201):
        for _ in dataset:
            pass
        if epoch in (5, 50, 100, 200):
            yield [epoch, memory()[0] >> 20]


def main() -> None:
    parts = {  # memory goes first, before torch is loaded
        "memory": (by_epoch, ["Epoch", "PSS of all processes, MiB"]),
        "workers": (
            by_workers,
            ["Batch", "Workers", "Images/s", "Training process, CPU µs a batch"],
        ),
        "batches": (
            by_batch_size,
            ["Batch", "mploader", "torchvision", "torch, by batch", "Ratio"],
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        write_random_cifar(Path(folder))
        for name, (measure, header) in parts.items():
            if name in sys.argv[1:] or not sys.argv[1:]:
                table(header, measure(Path(folder)))
                print()


if __name__ == "__main__":
    main()
