"""Image classification pipelines, beside each of DALI, FFCV, Grain and SPDL that is installed.

Every loader gives shuffled, cropped, flipped and normalised float32 batches with their channels
first, on the CPU alone. Each runs in a new process, in which glibc keeps the memory that is freed,
and a peer has the better of one thread and one a core. Grain, SPDL and torch only
schedule a function, so they get a quick one for a whole batch. FFCV reads a copy in its own format.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
import torch
from images import MEAN, STD, write_photos
from timing import Rate, is_installed, rate, ratio, table

import mploader as ml
from mploader import vision

PHOTOS, THUMBNAILS, SIDE, PADDING = 1024, 50_000, 224, 4
THREADS = {1, len(os.sched_getaffinity(0))}
BYTE_MEAN, BYTE_STD = (np.float32(values) * 255 for values in (MEAN, STD))
SCALE, SHIFT = 1 / BYTE_STD, -BYTE_MEAN / BYTE_STD
Epoch = Callable[[], Iterable[Any]]


class Photos:
    """JPEG files, with ImageNet's random resized crop."""

    name, batch_size = "JPEG training", 64

    def __init__(self, root: Path) -> None:
        self.root, self.paths = root, sorted(write_photos(root, PHOTOS).glob("*/*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return simplejpeg.decode_jpeg(self.paths[index].read_bytes()), index

    def batch(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rng, out = np.random.default_rng(), np.empty((len(indices), 3, SIDE, SIDE), np.float32)
        for index, planes in zip(indices, out, strict=True):
            pixels, share, aspect = self[index][0], *rng.uniform((0.08, -1), (1, 1))
            sides = np.sqrt(pixels.size / 3 * share * np.power(4 / 3, [aspect, -aspect]))
            height, width = size = np.minimum(sides.astype(int), pixels.shape[:2])
            top, left = rng.integers(pixels.shape[:2] - size + 1)
            crop = cv2.resize(pixels[top : top + height, left : left + width], (SIDE, SIDE))
            planes[0], planes[1], planes[2] = cv2.split(cv2.flip(crop, 1) if index % 2 else crop)
            normalise(planes)
        return out, indices


class Thumbnails:
    """Arrays of CIFAR's size, with its padded crop."""

    name, batch_size = "Augmented CIFAR", 256

    def __init__(self, root: Path) -> None:
        self.root = root
        self.pixels = np.random.default_rng(0).integers(
            256, size=(THUMBNAILS, 32, 32, 3), dtype="u1"
        )

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: Any) -> tuple[np.ndarray, Any]:
        return self.pixels[index], index

    @functools.cached_property
    def crops(self) -> np.ndarray:
        """Every crop of every image, as a view of (image, top, left, channel, y, x)."""
        padded = np.pad(self.pixels.transpose(0, 3, 1, 2), [(0,), (0,), (PADDING,), (PADDING,)])
        return np.moveaxis(np.lib.stride_tricks.sliding_window_view(padded, (32, 32), (2, 3)), 1, 3)

    def batch(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tops, lefts = np.random.default_rng().integers(2 * PADDING + 1, size=(2, len(indices)))
        crops = self.crops[indices, tops, lefts]
        crops[::2] = crops[::2, ..., ::-1]  # the rows are shuffled already
        return normalise(crops.astype(np.float32, order="C")), indices


Work = Photos | Thumbnails


def normalise(planes: np.ndarray) -> np.ndarray:
    planes *= SCALE[:, None, None]
    planes += SHIFT[:, None, None]
    return planes


def shuffled_batches(work: Work) -> list[np.ndarray]:
    starts = range(work.batch_size, len(work), work.batch_size)
    return np.split(np.random.permutation(len(work)), starts)


def pipeline(work: Work) -> ml.Dataset:
    rows: ml.Dataset
    if isinstance(work, Photos):
        rows, crop = ml.ImageFolderDataset(work.root, decode=True), vision.RandomResizedCrop(SIDE)
    else:
        rows = ml.NumpySlicesDataset({"image": work.pixels, "label": np.arange(len(work))})
        crop = vision.RandomCrop(32, PADDING)
    steps = [crop, vision.RandomHorizontalFlip(), vision.Normalize(BYTE_MEAN, BYTE_STD)]
    return rows.map([*steps, vision.HWC2CHW()], "image").batch(work.batch_size)


def later_epochs(work: Work, threads: int) -> Epoch:
    return pipeline(work).__iter__


def first_epoch(work: Work, threads: int) -> Epoch:
    return lambda: pipeline(work)


def by_torch(work: Work, threads: int) -> Epoch:
    class Batches(torch.utils.data.Dataset[Any]):
        __getitem__ = staticmethod(work.batch)

    options = {"num_workers": threads, "persistent_workers": True} if threads > 1 else {}
    loader = torch.utils.data.DataLoader(Batches(), None, sampler=shuffled_batches(work), **options)
    return loader.__iter__


def by_grain(work: Work, threads: int) -> Epoch:
    import grain

    def epoch() -> Iterable[Any]:
        batches = grain.MapDataset.source(shuffled_batches(work)).map(work.batch)
        return batches.to_iter_dataset(grain.ReadOptions(threads, 2 * threads))

    return epoch


def by_spdl(work: Work, threads: int) -> Epoch:
    from spdl.pipeline import PipelineBuilder

    def epoch() -> Iterator[Any]:
        builder = PipelineBuilder().add_source(shuffled_batches(work))
        builder = builder.pipe(work.batch, concurrency=threads).add_sink(2 * threads)
        built = builder.build(num_threads=threads, max_failures=0, use_thread_output_queue=True)
        with built.auto_stop():
            yield from built

    return epoch


def by_dali(work: Work, threads: int) -> Epoch:
    from nvidia.dali import fn, pipeline_def, types

    def thumbnails() -> Iterator[Any]:
        for indices in shuffled_batches(work):
            yield work[indices]

    @pipeline_def(batch_size=work.batch_size, num_threads=threads, device_id=None)
    def graph() -> Any:
        if isinstance(work, Photos):
            files, labels = fn.readers.file(file_root=str(work.root), shuffle_after_epoch=True)
            crops = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1])
            crops = fn.resize(crops, size=[SIDE, SIDE], antialias=False)
        else:
            pixels, labels = fn.external_source(thumbnails, 2, cycle="quiet", layout=["HWC", ""])
            start = fn.random.uniform(range=[-PADDING, PADDING], shape=[2], dtype=types.INT32)
            crops = fn.slice(
                pixels, start=start, shape=[32, 32], axes=[0, 1], out_of_bounds_policy="pad"
            )
        floats = {"mean": BYTE_MEAN.tolist(), "std": BYTE_STD.tolist(), "output_layout": "CHW"}
        return fn.crop_mirror_normalize(crops, mirror=fn.random.coin_flip(), **floats), labels

    (built := graph()).build()
    steps = range(len(work) // work.batch_size)
    return lambda: ([np.asarray(column.as_tensor()) for column in built.run()] for _ in steps)


def by_ffcv(work: Work, threads: int) -> Epoch:
    from ffcv import DatasetWriter, Loader, fields, transforms
    from ffcv.fields import decoders
    from ffcv.loader import OrderOption
    from ffcv.pipeline.allocation_query import AllocationQuery
    from ffcv.pipeline.compiler import Compiler
    from ffcv.pipeline.operation import Operation

    class ToPlanes(Operation):
        """FFCV's own steps leave the channels last in memory."""

        def declare_state_and_memory(self, state: Any) -> Any:
            wanted = {"shape": (3, *state.shape[:2]), "dtype": np.dtype(np.float32)}
            return dataclasses.replace(state, **wanted), AllocationQuery(**wanted)

        def generate_code(self) -> Any:
            in_parallel = Compiler.get_iterator()

            def to_planes(images: Any, out: Any) -> Any:
                for number in in_parallel(len(images)):
                    values, planes = images[number].ravel(), out[number].reshape(3, -1)
                    for channel in range(3):
                        plane, scale, shift = planes[channel], SCALE[channel], SHIFT[channel]
                        for place in range(len(plane)):
                            plane[place] = np.float32(values[3 * place + channel]) * scale + shift
                return out[: len(images)]

            vars(to_planes)["is_parallel"] = True
            return to_planes

    if isinstance(work, Photos):
        mode, steps = "jpg", [decoders.RandomResizedCropRGBImageDecoder((SIDE, SIDE))]
    else:
        mode, steps = "raw", [decoders.SimpleRGBImageDecoder(), transforms.RandomTranslate(PADDING)]
    if not (path := work.root.with_name(f"{mode}.beton")).exists():
        image = fields.RGBImageField(mode, jpeg_quality=88)
        writer = DatasetWriter(str(path), {"image": image, "label": fields.IntField()})
        writer.from_indexed_dataset(work)
    steps += [transforms.RandomHorizontalFlip(), ToPlanes()]
    options = {"order": OrderOption.RANDOM, "num_workers": threads}
    columns = {"image": steps, "label": [decoders.IntDecoder()]}
    epoch: Epoch = Loader(str(path), work.batch_size, pipelines=columns, **options).__iter__
    return epoch


PEERS = {
    "torch": ("torch", by_torch),
    "DALI": ("nvidia.dali", by_dali),
    "FFCV": ("ffcv", by_ffcv),
    "Grain": ("grain", by_grain),
    "SPDL": ("spdl", by_spdl),
}


def timed(loader: Callable[[Work, int], Epoch], kind: type[Work], root: Path, threads: int) -> Rate:
    multiprocessing.set_start_method("fork", force=True)
    cv2.setNumThreads(0)
    epoch = loader(work := kind(root), threads)
    for images, _ in epoch():
        assert images.shape[1] == 3 and np.asarray(images).dtype == np.float32, work.name
    return rate(epoch, seconds=1.3)


def rows(kind: type[Work], root: Path, peers: list[str]) -> Iterator[list[object]]:
    def measure(loader: Callable[[Work, int], Epoch], threads: int = 0) -> Rate:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            return pool.submit(timed, loader, kind, root, threads).result()

    yield [kind.name, "mploader", ours := measure(later_epochs), ""]
    if kind is Photos:
        yield [kind.name, "mploader, first epoch", measure(first_epoch), ""]
    for name in peers:
        rates = (measure(PEERS[name][1], threads) for threads in THREADS)
        best = max(rates, key=lambda each: each.median)
        yield [kind.name, name, best, ratio(ours, best)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS))
    chosen = parser.parse_args().only
    peers = [name for name in chosen if is_installed(PEERS[name][0])]
    multiprocessing.set_forkserver_preload(["images", "cv2"])
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 30))
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "photos")
        found = (row for kind in (Photos, Thumbnails) for row in rows(kind, root, peers))
        table(["Work", "Loader", "Images/s", "mploader's gain"], found)


if __name__ == "__main__":
    main()
