"""Checks and times the path to a GPU. It needs torchvision, and pytest for the checks.

python scripts/benchmarks/gpu.py [--device cuda] [checks] [transfer] [resnet] [workers]
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cifar import ours
from timing import rate, ratio, table

import mploader as ml
from mploader.cli.targets import write_random_cifar

IMAGE = (3, 224, 224)
BATCH = 250  # 150 MB


class Images:
    def __len__(self) -> int:
        return 40 * BATCH

    def __getitem__(self, index: int) -> tuple[np.ndarray]:
        return (np.full(IMAGE, index, np.float32),)


def finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def transfer(device: torch.device, _: Path) -> Iterator[list[object]]:
    workers, pin = ml.config.get_num_parallel_workers(), device.type == "cuda"
    loader = torch.utils.data.DataLoader(
        Images(), BATCH, num_workers=workers, pin_memory=pin, persistent_workers=True
    )
    pipeline = ml.GeneratorDataset(Images(), ["x"], shuffle=False).batch(BATCH).to_device(device)

    def arrived(batches: Any) -> Iterator[Any]:
        for (x,) in batches:
            yield [x.to(device, non_blocking=True)]
        finish(device)

    first, peer = (rate(lambda b=each: arrived(b), seconds=3) for each in (pipeline, loader))
    yield ["150 MB", first, peer, ratio(first, peer)]


def resnet(device: torch.device, folder: Path) -> Iterator[list[object]]:
    import torchvision

    model = torchvision.models.resnet18(num_classes=10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = ours(folder, 256).repeat().to_device(device).create_tuple_iterator()
    steps = 600 if device.type == "cuda" else 3
    for _ in range(2):  # the first round warms up
        waited, began = 0.0, time.perf_counter()
        for _ in range(steps):
            asked = time.perf_counter()
            images, labels = next(batches)
            waited += time.perf_counter() - asked
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        finish(device)
    elapsed = time.perf_counter() - began
    yield ["ResNet-18", f"{steps * 256 / elapsed:,.0f}", f"{waited / elapsed:.2%}"]


def workers(device: torch.device, folder: Path) -> Iterator[list[object]]:
    for count in (1, 2, 4, 8, 16):
        yield [count, rate(ours(folder, 256, count).to_device(device).__iter__, seconds=1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["checks", "transfer", "resnet", "workers"])
    parser.add_argument("--device", type=torch.device, default="cuda")
    args = parser.parse_args()
    if "checks" in args.parts:
        tests = Path(__file__).resolve().parents[2] / "tests"
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            tests,
            "-k",
            "device or gpu or cuda or pin",
        ]
        subprocess.run(command, check=True)
    parts = {
        transfer: ["Batch", "mploader, images/s", "torch with pin_memory", "Ratio"],
        resnet: ["Model", "Images/s", "Time in next()"],
        workers: ["Workers", "Images/s on the device"],
    }
    with tempfile.TemporaryDirectory() as folder:
        write_random_cifar(Path(folder))
        for measure, header in parts.items():
            if measure.__name__ in args.parts:
                table(header, measure(args.device, Path(folder)))
                print()


if __name__ == "__main__":
    main()
