"""Datasets as people write them, beside torch's loader: by default, and with ``fuse=True``.

Each row runs in a process of its own, so its first epoch includes loading the kernels. The rows
``timm``, ``hugging-face`` and ``albumentations`` need those packages.
"""

from __future__ import annotations

import argparse
import importlib.util
import io
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from images import MEAN, STD, recipe, write_photos
from PIL import Image, ImageFilter, ImageOps
from timing import table
from torchvision import models
from torchvision import transforms as v1
from torchvision.transforms import v2

import mploader as ml

BATCH, PHOTOS = 64, 512
BICUBIC = v1.InterpolationMode.BICUBIC
Loader = Iterable[Any]


class Photos(torch.utils.data.Dataset[Any]):
    def __init__(self, paths: list[Path], transform: Any, opens: str = "path") -> None:
        self.paths, self.transform, self.opens = paths, transform, opens

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        path = self.paths[index]
        if self.opens == "path":
            return self.transform(Image.open(path).convert("RGB")), index
        with path.open("rb") as file:
            image = Image.open(file if self.opens == "file" else io.BytesIO(file.read()))
            return {"image": self.transform(image.convert("RGB")), "label": index}


def loader_of(dataset: Any, workers: int, batch_size: int = BATCH) -> Loader:
    return torch.utils.data.DataLoader(dataset, batch_size, shuffle=True, num_workers=workers)


def home_made(transform: Any, opens: str, paths: list[Path], workers: int) -> Loader:
    return loader_of(Photos(paths, transform, opens), workers)


def with_timm(paths: list[Path], workers: int) -> Loader:
    from timm.data import ImageDataset, create_loader

    dataset = ImageDataset(str(paths[0].parents[1]))
    dataset.reader.samples = [(str(path), 0) for path in paths[: len(paths) // 2]]
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25}
    options |= {"re_mode": "pixel", "use_prefetcher": False, "num_workers": workers}
    loader: Loader = create_loader(dataset, (3, 224, 224), BATCH, is_training=True, **options)
    return loader


def with_hugging_face(paths: list[Path], workers: int) -> Loader:
    import datasets

    steps = recipe(v1, v1.RandomResizedCrop(224))

    def transform(rows: dict[str, Any]) -> dict[str, Any]:
        images = [steps(image.convert("RGB")) for image in rows["image"]]
        return {"pixel_values": images, "label": rows["label"]}

    files = [{"bytes": path.read_bytes(), "path": None} for path in paths]
    rows = datasets.Dataset.from_dict({"image": files, "label": range(len(files))})
    return loader_of(rows.cast_column("image", datasets.Image()).with_transform(transform), workers)


def sometimes(chance: float, change: Callable[[Image.Image], Image.Image], image: Any) -> Any:
    return change(image) if random.random() < chance else image


def blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


class EightViews:
    """DINO's: two large crops and six small, each with changes of colour and perhaps a blur."""

    def __init__(self) -> None:
        jitter = v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
        colours = v1.Compose([v1.RandomHorizontalFlip(), jitter, v1.RandomGrayscale(0.2)])
        floats = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])
        large = v1.RandomResizedCrop(224, (0.4, 1), interpolation=BICUBIC)
        small = v1.RandomResizedCrop(96, (0.05, 0.4), interpolation=BICUBIC)
        solarize = partial(sometimes, 0.2, ImageOps.solarize)
        self.views = [
            v1.Compose([large, colours, blur, floats]),
            v1.Compose([large, colours, partial(sometimes, 0.1, blur), solarize, floats]),
            *[v1.Compose([small, colours, partial(sometimes, 0.5, blur), floats])] * 6,
        ]

    def __call__(self, image: Image.Image) -> list[torch.Tensor]:
        return [view(image) for view in self.views]


class Masks(Photos):
    def __getitem__(self, index: int) -> Any:
        mask = Image.open(self.paths[index]).resize((224, 224), Image.Resampling.NEAREST)
        return torch.from_numpy(np.array(mask)).long()


def with_masks(paths: list[Path], workers: int) -> Loader:
    masks = [paths[0].parents[2] / f"mask{number}.png" for number in range(16)]
    for photo, mask in zip(paths, masks, strict=False):
        Image.open(photo).reduce(16).quantize(21).resize((500, 375)).save(mask)
    return loader_of(Masks(masks * (len(paths) // 8), None), workers)


def with_albumentations(paths: list[Path], workers: int) -> Loader:
    import albumentations as a

    steps = a.Compose([a.RandomResizedCrop((224, 224)), a.HorizontalFlip(), a.Normalize()])
    dataset = Photos(paths[: len(paths) // 2], lambda image: steps(image=np.array(image))["image"])
    return loader_of(dataset, workers)


class Tokens(Photos):
    def __getitem__(self, index: int) -> Any:
        return {"tokens": torch.arange(index, index + 128), "label": index}


EVALUATION = [v1.Resize(256), v1.CenterCrop(224), v1.ToTensor(), v1.Normalize(MEAN, STD)]
ON_TENSORS = [v2.ToImage(), v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
ON_TENSORS += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
ROWS: dict[str, Callable[[list[Path], int], Loader]] = {
    "v1": partial(home_made, recipe(v1, v1.RandomResizedCrop(224)), "path"),
    "v1-file-dict": partial(home_made, recipe(v1, v1.RandomResizedCrop(224)), "file"),
    "v2-bytes-dict": partial(home_made, recipe(v2, v2.RandomResizedCrop(224)), "bytes"),
    "v2-on-tensors": partial(home_made, v2.Compose(ON_TENSORS), "path"),
    "evaluation": partial(home_made, v1.Compose(EVALUATION), "path"),
    "weights": partial(home_made, models.ResNet50_Weights.DEFAULT.transforms(), "path"),
    "timm": with_timm,
    "hugging-face": with_hugging_face,
    "dino": lambda paths, n: loader_of(Photos(paths[: len(paths) // 6], EightViews()), n, 16),
    "png-masks": with_masks,
    "albumentations": with_albumentations,
    "no-images": lambda paths, workers: loader_of(Tokens(paths * 16, None), workers),
}
NEEDS = {"timm": "timm", "hugging-face": "datasets", "albumentations": "albumentations"}


def cpu_seconds() -> float:
    """Of this process and its workers, also those that are still running."""
    import psutil

    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    running = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return float(time.process_time() + ended.ru_utime + ended.ru_stime + running)


def measure(name: str, root: Path, options: argparse.Namespace) -> list[object]:
    multiprocessing.set_start_method(options.start_method, force=True)
    clock = cpu_seconds if options.cpu else time.perf_counter
    files = sorted(root.rglob("*.jpg"))

    def epochs(count: int) -> list[float]:
        loader, times = ROWS[name](paths, options.workers), []
        for _ in range(count):
            began = clock()
            for _batch in loader:
                pass
            times.append(clock() - began)
        return times

    paths = files
    while len(paths) < options.images:  # the same pictures, in files that the index has not seen
        paths = paths + [copy_of(file, len(paths)) for file in files]
    theirs = min(epochs(options.epochs - 1))
    ml.install()
    first, *later = epochs(options.epochs + 1)
    ml.install(fuse=True)
    fused = statistics.median(epochs(options.epochs + 1)[1:])
    ratios = (theirs / seconds for seconds in (first, statistics.median(later), fused))
    return [name, f"{theirs:.2f}", *(f"{ratio:.1f}x" for ratio in ratios)]


def copy_of(file: Path, number: int) -> Path:
    copy = file.with_suffix(f".{number}.jpeg")
    if not copy.exists():
        copy.write_bytes(file.read_bytes() + number.to_bytes(4))
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--images", type=int, default=2048, help="in an epoch of most rows")
    parser.add_argument("--epochs", type=int, default=2, help="timed after the first, from 2")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--start-method", default="fork")
    parser.add_argument("--cpu", action="store_true", help="count CPU seconds, on a busy machine")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    names = options.rows or [row for row in ROWS if importlib.util.find_spec(NEEDS.get(row, "io"))]

    def apart(name: str) -> list[object]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(measure, name, root, options).result()

    with tempfile.TemporaryDirectory() as folder:
        root = write_photos(Path(folder, "photos"), min(PHOTOS, options.images))
        header = ["Dataset", "torch, s an epoch", "First epoch", "Later", "`fuse=True`, later"]
        table(header, map(apart, names))


if __name__ == "__main__":
    main()
