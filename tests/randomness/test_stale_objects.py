"""A change to the user's objects between two loops shows in the second."""

import array
import multiprocessing
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mploader as ml
from mploader import config, transforms

LAST = 4999


def put(held, key, value):
    held[key] = value


def renamed(held, value):
    held[str(value)] = held.pop(next(iter(held)))


def labels(held):
    return held[LAST]["labels"]


# How to make it, to read the value, and to write another.
HOLDERS = {
    "array": (lambda: np.zeros((5000, 3))[:, 1], lambda a: a[LAST], lambda a, v: put(a, LAST, v)),
    "annotations": (
        lambda: [{"labels": [0]} for _ in range(5000)],
        lambda a: labels(a)[0],
        lambda a, v: put(labels(a), 0, v),
    ),
    "key": (lambda: {"0": None}, lambda d: int(next(iter(d))), renamed),
    "tensor": (lambda: torch.zeros(9), lambda t: int(t[7]), lambda t, v: put(t.numpy(), 7, v)),
    "buffer": (lambda: array.array("i", [0] * 9), lambda a: a[7], lambda a, v: put(a, 7, v)),
    "class": (
        lambda: type("C", (), {"v": 0})(),
        lambda o: o.v,
        lambda o, v: setattr(type(o), "v", v),
    ),
    "picture": (
        lambda: Image.new("L", (4, 4)),
        lambda image: image.getpixel((1, 1)),
        lambda image, v: image.putpixel((1, 1), v),
    ),
    "shared": (
        lambda: multiprocessing.Value("i", 0),
        lambda shared: shared.value,
        lambda shared, v: setattr(shared, "value", v),
    ),
    "file": (
        lambda: Path("value").write_text("0") and Path("value").absolute(),
        lambda path: int(path.read_text()),
        lambda path, v: path.write_text(str(v)),
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_work_done_ahead_is_dropped_after_a_change(holder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config.set_prefetch_epochs(True)
    make, read, write = HOLDERS[holder]
    owner = types.SimpleNamespace(held=make())
    rows = ml.NumpySlicesDataset(np.arange(8)).map(
        lambda _: read(owner.held), num_parallel_workers=2
    )
    for epoch in range(3):
        assert [int(x) for (x,) in rows] == [epoch] * 8
        time.sleep(0.03)  # for the workers to get ahead
        write(owner.held, epoch + 1)


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("kind", ["mapped", "view of a map", "view"])
def test_a_read_only_array_may_change(kind, prefetch, tmp_path):
    config.set_prefetch_epochs(prefetch)
    np.save(tmp_path / "y.npy", writable := np.zeros((3000, 4), np.float32))
    if kind == "view":
        (shown := writable.view()).flags.writeable = False
    else:
        writable, shown = (np.load(tmp_path / "y.npy", mmap_mode=mode) for mode in ("r+", "r"))
        shown = shown if kind == "mapped" else np.asarray(shown)[:]
    rows = ml.NumpySlicesDataset(shown, shuffle=False, num_parallel_workers=2)
    batches = rows.map(transforms.TypeCast(np.int32)).batch(100)
    for epoch in range(3):
        assert sum(int(y.sum()) for (y,) in batches) == epoch
        time.sleep(0.03)
        writable[7, 1] += 1


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("listed", [False, True])
def test_a_source_may_grow_and_shrink(listed, prefetch):
    config.set_prefetch_epochs(prefetch)
    items, lists = [], []
    order = {"batch_sampler": lists} if listed else {"shuffle": False}
    rows = ml.GeneratorDataset(items, "x", num_parallel_workers=2, **order)
    for wanted in ([1, 2, 3], [1, 2, 3, 4, 5], [1, 2], [1, 9]):
        items[:], lists[:] = wanted, [[n] for n in range(len(wanted))]
        assert len(rows) == len(wanted)
        assert [x.item() for (x,) in rows] == wanted
