"""Loaders with one planted fault each. The sleeps are long, so a busy machine changes nothing."""

import os
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import mploader as ml

MARKUP = '[bold]<img src=x onerror="document.title=1"></script>\x1b[2J{{data}}'


class Files(Dataset):
    def __init__(self, count=48, read_s=0.0, transform=None, straggler=None):
        self.paths = [f"photos/{n}.jpg" for n in range(count)]
        self.read_s, self.transform, self.straggler = read_s, transform, straggler

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if seconds := 1.5 if index == self.straggler else self.read_s:
            time.sleep(seconds)
        image = torch.full((3, 8, 8), float(index))
        return self.transform(image) if self.transform else image, index


def blur(image):
    time.sleep(0.02)
    return image


def nap(image):
    time.sleep(0.005)
    return image


def naps():
    return [type(f"Nap{n}", (), {"__call__": staticmethod(nap)})() for n in range(5)]


def pad_slowly(samples):
    time.sleep(0.1)
    return torch.utils.data.default_collate(samples)


def five_steps():
    flips = [transforms.RandomHorizontalFlip(), transforms.RandomVerticalFlip()]
    return [*flips, transforms.Lambda(blur), transforms.CenterCrop(6), torch.clone]


def torch_loader(fault, kind=DataLoader, **options):
    options = {"batch_size": 4, "num_workers": 2} | options
    if fault == "storage":
        return kind(Files(read_s=0.02), **options)
    if fault == "transform":
        return kind(Files(transform=transforms.Compose(five_steps())), **options)
    if fault == "collate":
        return kind(Files(), collate_fn=pad_slowly, **options)
    if fault == "straggler":
        return kind(Files(read_s=0.001, straggler=29), **options)
    if fault == "workers":
        return kind(Files(transform=transforms.Compose(naps())), **options | {"num_workers": 1})
    return kind(Files(), **options)


def pipeline(fault):
    files = Files(
        read_s=0.02 * (fault == "storage"), straggler=29 if fault == "straggler" else None
    )
    workers = 1 if fault == "workers" else 2
    rows = ml.GeneratorDataset(files, ["image", "n"], shuffle=False, num_parallel_workers=workers)
    if fault == "transform":
        rows = rows.map([np.abs, np.transpose, blur, ml.vision.HWC2CHW(), np.copy], "image")
    if fault == "workers":
        rows = rows.map(naps(), "image")
    if fault == "collate":

        def pad_slowly(images, info):
            time.sleep(0.1)
            return (images,)

        return rows.batch(4, per_batch_map=pad_slowly, input_columns=["image"])
    return rows.batch(4)


def slow_transform():
    return torch_loader("transform")


def slow_storage():
    return torch_loader("storage", num_workers=1)


def bare_dataset():
    return Files(transform=transforms.RandomErasing(1.0))


def unseeded():
    return DataLoader(Files(transform=lambda image: image + time.time() % 1), 4)


def uneven_ranks():
    return DataLoader(Files(read_s=0.04 if os.environ["RANK"] == "1" else 0.002), 4)


def with_markup():
    def step(image):
        time.sleep(0.15)  # one short epoch must outlast its workers' start on a busy machine
        return image

    step.__name__ = "step" + MARKUP
    files = Files(24, transform=transforms.Compose([step, torch.clone]))
    files.paths = [f"file{MARKUP}{n}" for n in range(24)]
    return DataLoader(files, 4, num_workers=2)
