"""Writes ``states.pt.xz``: loader states, each with the batches that followed it.

Run it with the code of commit b4a3af5 on ``PYTHONPATH``. Its test imports the cases from here.
"""

import io
import lzma
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

from mploader import DataLoader

FILE = Path(__file__).with_name("states.pt.xz")
EPOCHS = 2


def noisy(number):
    return [float(number), random.random(), np.random.rand(), torch.rand(()).item()]


class Rows(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.array(noisy(index))


class Owner(Rows):
    def __init__(self):
        self.steps = [{"rng": np.random.default_rng(1)}]

    def __getitem__(self, index):
        return np.array([index, self.steps[0]["rng"].random()])


def share():
    info = data.get_worker_info()
    return list(range(12))[info.id :: info.num_workers] if info else list(range(12))


class Stream(data.IterableDataset):
    def __iter__(self):
        numbers = share()
        random.shuffle(numbers)
        return (np.array(noisy(number)) for number in numbers)


class Positioned(data.IterableDataset):
    position = 0

    def __iter__(self):
        for number in share()[self.position :]:
            self.position += 1
            yield np.array(noisy(number))
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


CASES = {
    "rows": lambda: DataLoader(Rows(), 3, True),
    "rows in workers": lambda: DataLoader(Rows(), 3, True, num_workers=2),
    "own generator": lambda: DataLoader(Owner(), 3, True),
    "own generator in persistent workers": lambda: DataLoader(
        Owner(), 3, True, num_workers=2, persistent_workers=True
    ),
    "stream": lambda: DataLoader(Stream(), 3),
    "stream in workers": lambda: DataLoader(Stream(), 3, num_workers=2),
    "stream with a state": lambda: DataLoader(Positioned(), 3, num_workers=2),
    "distributed": lambda: DataLoader(
        Rows(), 2, sampler=data.DistributedSampler(range(12), 2, 1), num_workers=1
    ),
    "seed_batches": lambda: DataLoader(Owner(), 3, True, num_workers=2, seed_batches=True),
}


def build(case, seed):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    return CASES[case]()


def batches(loader, first_epoch=0, after_epoch=lambda: None):
    for epoch in range(first_epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            yield batch.tolist()
        after_epoch()


def record(case):
    """States after the first batch, after the first epoch's last, and after its loop."""
    loader, seen, states = build(case, 0), [], []

    def save():
        if len(seen) in (1, steps):
            states.append({"done": len(seen), "state": loader.state_dict()})

    steps = 3 if case == "distributed" else 4
    for batch in batches(loader, after_epoch=save):
        seen.append(batch)
        save()
    return {"batches": seen, "steps": steps, "states": states}


if __name__ == "__main__":
    torch.save({case: record(case) for case in CASES}, file := io.BytesIO())
    FILE.write_bytes(lzma.compress(file.getvalue()))
