"""COCO with boxes and masks, and DINO's views, beside torch's loader on the usual libraries.

The peers are torchvision v2 and albumentations. For COCO both need pycocotools.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from jpeg import texture
from timing import compared, is_installed, table, with_workers
from torch.utils.data import DataLoader
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

import mploader as ml
from mploader import transforms, vision

SIDE, SCALES, COCO_IMAGES, COCO_BATCH = 640, (0.1, 2.0), 256, 4
DINO_IMAGES, DINO_BATCH, SMALL_VIEWS = 256, 32, 8
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Loaders = dict[str, Iterable[Any]]


def write_photos(folder: Path, count: int, sizes: list[tuple[int, int]]) -> list[dict[str, Any]]:
    folder.mkdir(parents=True)
    scene, images = texture(), []
    for number in range(count):
        width, height = sizes[number % len(sizes)]
        left, top, name = number % 101, number % 97, f"{number}.jpg"
        scene.crop((left, top, left + width, top + height)).save(folder / name, quality=90)
        images.append({"id": number, "file_name": name, "height": height, "width": width})
    return images


def write_coco(folder: Path) -> tuple[Path, Path]:
    """As in COCO, an image has 7 objects on average, most are small, and each has 24 vertices."""
    images = write_photos(folder / "coco", COCO_IMAGES, [(640, 480), (640, 427), (480, 640)])
    rng, notes = np.random.default_rng(0), []
    for image in images:
        size = np.array([image["width"], image["height"]])
        for _ in range(rng.geometric(1 / 7.3)):
            radii = size * np.exp(rng.uniform(-4.3, -0.8) + rng.uniform(-0.3, 0.1, 2))
            turns = np.sort(rng.uniform(0, 2 * np.pi, 24))
            offsets = np.column_stack([np.cos(turns), np.sin(turns)]) * rng.uniform(0.6, 1, (24, 1))
            points = (rng.uniform(radii, size - radii) + offsets * radii).round(2)
            box = [*points.min(axis=0), *np.ptp(points, axis=0)]
            note = {"id": len(notes), "image_id": image["id"], "category_id": 1, "iscrowd": 0}
            notes.append(note | {"bbox": box, "segmentation": [points.ravel().tolist()]})
    content = {"images": images, "annotations": notes, "categories": [{"id": 1, "name": "thing"}]}
    (path := folder / "instances.json").write_text(json.dumps(content))
    return folder / "coco", path


def as_lists(rows: list[Any]) -> tuple[Any, ...]:
    return tuple(zip(*rows, strict=True))


def coco_by_torchvision(root: Path, path: Path) -> Any:
    steps = [
        v2.ToImage(),
        v2.ScaleJitter((SIDE, SIDE), SCALES),
        v2.RandomCrop(SIDE, pad_if_needed=True, fill={tv_tensors.Image: 114, "others": 0}),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD, inplace=True),
        v2.ToPureTensor(),
    ]
    dataset = datasets.CocoDetection(root, str(path), transforms=v2.Compose(steps))
    return datasets.wrap_dataset_for_transforms_v2(dataset, ["boxes", "labels", "masks"])


class CocoByAlbumentations(torch.utils.data.Dataset[Any]):
    def __init__(self, root: Path, path: Path) -> None:
        library = importlib.import_module("albumentations")
        self.root, self.coco = root, importlib.import_module("pycocotools.coco").COCO(path)
        sides = list(range(round(SIDE * SCALES[0]), round(SIDE * SCALES[1])))
        steps = [
            library.LongestMaxSize(sides),
            library.RandomCrop(SIDE, SIDE, pad_if_needed=True, pad_position="top_left", fill=114),
            library.HorizontalFlip(),
            library.Normalize(MEAN, STD),
        ]
        boxes = library.BboxParams("coco", ["objects"], min_width=1, min_height=1, clip=True)
        self.augment = library.Compose(steps, boxes)

    def __len__(self) -> int:
        return len(self.coco.imgs)

    def __getitem__(self, number: int) -> Any:
        notes = self.coco.imgToAnns[number]
        path = self.root / self.coco.imgs[number]["file_name"]
        moved = self.augment(
            image=cv2.imread(str(path), cv2.IMREAD_COLOR_RGB),
            masks=np.stack([self.coco.annToMask(note) for note in notes]),
            bboxes=np.array([note["bbox"] for note in notes]),
            objects=np.arange(len(notes)),
        )
        kept = np.array(moved["objects"], np.int64)
        labels = np.array([note["category_id"] for note in notes])[kept]
        arrays = moved["image"].transpose(2, 0, 1), moved["bboxes"], moved["masks"][kept], labels
        return tuple(torch.as_tensor(array) for array in arrays)


def coco_loaders(folder: Path, workers: int) -> Loaders:
    root, path = write_coco(folder)
    steps = [
        vision.Decode(),
        vision.ScaleJitter(SIDE, SCALES, vision.Inter.PILLINEAR),
        vision.RandomCrop(SIDE, pad_if_needed=True, fill_value=114),
        vision.RandomHorizontalFlip(),
        vision.ToTensor(),
        vision.Normalize(MEAN, STD),
    ]
    rows = ml.CocoDataset(root, path, num_parallel_workers=workers, extra_columns=["masks"])
    rows = rows.map(vision.Joint(steps, boxes="bbox", masks="masks"))
    loaders: Loaders = {"mploader": rows.jagged_batch(COCO_BATCH, rows.get_col_names()[1:])}
    peers: dict[str, Callable[[Path, Path], Any]] = {
        "torchvision": coco_by_torchvision,
        "albumentations": CocoByAlbumentations,
    }
    for name, peer in peers.items():
        if is_installed("pycocotools") and is_installed(name):
            with contextlib.redirect_stdout(None):  # pycocotools reports its progress
                dataset = peer(root, path)
            options = with_workers(workers)
            loaders[name] = DataLoader(dataset, COCO_BATCH, True, collate_fn=as_lists, **options)
    return loaders


# The size, the range of the area, and the chances of a blur and of solarising.
VIEWS = [(224, (0.4, 1.0), 1.0, 0.0), (224, (0.4, 1.0), 0.1, 0.2)]
VIEWS += [(96, (0.05, 0.4), 0.5, 0.0)] * SMALL_VIEWS


def our_view(size: int, scale: tuple[float, float], blur: float, solarize: float) -> list[Any]:
    return [
        vision.RandomResizedCrop(size, scale, interpolation=vision.Inter.PILCUBIC),
        vision.RandomHorizontalFlip(),
        transforms.RandomApply([vision.RandomColorAdjust(0.4, 0.4, 0.2, 0.1)], 0.8),
        vision.RandomGrayscale(0.2),
        vision.RandomGaussianBlur(9, prob=blur),
        *[transforms.RandomApply([vision.Solarize(128)], solarize)] * (solarize > 0),
        vision.ToTensor(),
        vision.Normalize(MEAN, STD),
    ]


def their_view(size: int, scale: tuple[float, float], blur: float, solarize: float) -> v2.Compose:
    return v2.Compose(
        [
            v2.RandomResizedCrop(size, scale, interpolation=v2.InterpolationMode.BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(9)], blur),
            *[v2.RandomSolarize(128, solarize)] * (solarize > 0),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD, inplace=True),
        ]
    )


class EachView:
    def __init__(self, as_tensor: bool) -> None:
        self.as_tensor, self.views = as_tensor, [their_view(*view) for view in VIEWS]

    def __call__(self, image: Any) -> list[torch.Tensor]:
        image = v2.functional.to_image(image) if self.as_tensor else image
        return [view(image) for view in self.views]


def views_alone(rows: list[Any]) -> Any:
    return torch.utils.data.default_collate([views for views, _ in rows])


def dino_loaders(folder: Path, workers: int) -> Loaders:
    write_photos(folder / "dino/photos", DINO_IMAGES, [(500, 375), (500, 333), (375, 500)])
    rows = ml.ImageFolderDataset(folder / "dino", decode=True, num_parallel_workers=workers)
    names = [f"view{number}" for number in range(len(VIEWS))]
    views = vision.Views([our_view(*view) for view in VIEWS])
    loaders: Loaders = {"mploader": rows.map(views, "image", names).batch(DINO_BATCH)}
    for kind, as_tensor in ("Pillow's images", False), ("tensors", True):
        dataset = datasets.ImageFolder(folder / "dino", EachView(as_tensor))
        loaders[f"torchvision on {kind}"] = DataLoader(
            dataset, DINO_BATCH, True, collate_fn=views_alone, **with_workers(workers)
        )
    return loaders


def rows(folder: Path, options: argparse.Namespace) -> Iterator[list[object]]:
    if options.only != "dino":
        work = "COCO with boxes and masks, scale jitter to 640"
        yield from compared(work, coco_loaders(folder, options.workers), options.workers)
    if options.only != "coco":
        work = "DINO's views, with colour and blur"
        yield from compared(work, dino_loaders(folder, options.workers), options.workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="with 0, rates are of CPU seconds")
    parser.add_argument("--only", choices=["coco", "dino"])
    options = parser.parse_args()
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the internet
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        table(["Work", "Samples/s", "Peer", "Its samples/s", "Gain"], rows(Path(folder), options))


if __name__ == "__main__":
    main()
