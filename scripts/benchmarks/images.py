"""``fuse=True`` beside torch's loader, and ``cache()`` beside the same pipeline without it."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from timing import rate, ratio, table
from torchvision import datasets, transforms
from torchvision.transforms import v2

import mploader as ml
from mploader import vision

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WORKERS = (0, 2)


def write_photos(root: Path, count: int = 1024) -> Path:
    """JPEG files of about ImageNet's sizes and weight."""
    if not root.exists():
        rng = np.random.default_rng(0)
        coarse = Image.fromarray(rng.integers(256, size=(60, 60, 3), dtype="u1"))
        canvas = np.asarray(coarse.resize((900, 900), Image.Resampling.BICUBIC))
        canvas = (canvas + rng.normal(0, 14, (900, 900, 1))).clip(0, 255).astype(np.uint8)
        for number in range(count):
            (folder := root / f"class{number % 8}").mkdir(parents=True, exist_ok=True)
            top, left, height, width = rng.integers((0, 0, 330, 440), (300, 300, 420, 560))
            photo = Image.fromarray(canvas[top : top + height, left : left + width])
            photo.save(folder / f"{number}.jpg", quality=88)
    return root


def cifar(transform: Any) -> Any:
    """torchvision's class over noise, laid out as its constructor leaves the real data."""
    dataset = object.__new__(datasets.CIFAR10)
    datasets.VisionDataset.__init__(dataset, ".", transform=transform)
    planes = np.random.default_rng(0).integers(256, size=(50_000, 3, 32, 32), dtype="u1")
    dataset.data, dataset.targets = planes.transpose(0, 2, 3, 1), [n % 10 for n in range(50_000)]
    return dataset


def recipe(t: Any, crop: Any) -> Any:
    floats = [t.ToImage(), t.ToDtype(torch.float32, True)] if t is v2 else [t.ToTensor()]
    return t.Compose([crop, t.RandomHorizontalFlip(), *floats, t.Normalize(MEAN, STD)])


def fused(name: str, dataset: Any, batch_size: int) -> Iterator[list[object]]:
    def rates(
        kind: Any, workers: tuple[int, ...], seconds: float, **options: Any
    ) -> dict[int, Any]:
        loaders = {n: kind(dataset, batch_size, True, num_workers=n, **options) for n in workers}
        return {n: rate(loader.__iter__, seconds=seconds) for n, loader in loaders.items()}

    (peer,) = rates(torch.utils.data.DataLoader, WORKERS[-1:], 1.5).values()
    in_memory = isinstance(dataset, datasets.CIFAR10)  # where workers need not pay
    counts, seconds = (WORKERS, 0.5) if in_memory else (WORKERS[-1:], 1.0)
    for workers, ours in rates(ml.DataLoader, counts, seconds, fuse=True).items():
        yield [f"{name}, {workers} workers", ours, "torch, 2 workers", peer, ratio(ours, peer)]


def cached(root: Path) -> Iterator[list[object]]:
    images = ml.ImageFolderDataset(write_photos(root), decode=True)
    steps = [vision.RandomResizedCrop(224), vision.RandomHorizontalFlip()]
    steps += [vision.Normalize(np.multiply(MEAN, 255), np.multiply(STD, 255)), vision.HWC2CHW()]
    plain, kept = (data.map(steps, "image").batch(64) for data in (images, images.cache()))
    for _ in kept:
        pass
    ours, peer = rate(kept.__iter__), rate(plain.__iter__)
    yield ["JPEG training, cached", ours, "not cached", peer, ratio(ours, peer)]


def imagenet(root: Path, t: Any) -> Any:
    return datasets.ImageFolder(write_photos(root), recipe(t, t.RandomResizedCrop(224)))


CASES: dict[str, Callable[[Path], Iterator[list[object]]]] = {
    "cifar": lambda _: fused("CIFAR", cifar(recipe(transforms, transforms.RandomCrop(32, 4))), 256),
    "cifar-v2": lambda _: fused("CIFAR, v2", cifar(recipe(v2, v2.RandomCrop(32, 4))), 256),
    "imagenet": lambda root: fused("ImageNet", imagenet(root, transforms), 64),
    "imagenet-v2": lambda root: fused("ImageNet, v2", imagenet(root, v2), 64),
    "cache": cached,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        rows = (row for name in names for row in CASES[name](Path(folder, "photos")))
        table(["Case", "mploader, images/s", "Peer", "images/s", "Ratio"], rows)


if __name__ == "__main__":
    main()
