"""Each image transform on one core, beside torchvision's and MindSpore's.

Ours runs in a pipeline, so its time includes reading the rows and batching them. torchvision's is
called on Pillow's images, which are left unbatched, and on tensors, which are copied to a reused
batch. MindSpore's is called on arrays likewise, and run in a pipeline. The faster way counts.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image
from timing import Rate, rate, ratio, table

BATCH = 64
MEAN = "[0.4, 0.5, 0.6], [0.2, 0.3, 0.4]"
PLAIN = "antialias=False"
# The input; our transform, which is MindSpore's too; torchvision's. S is the images' side.
CASES = [
    ("jpeg", "Decode()", "decode"),
    ("png", "Decode()", "decode"),
    ("jpeg", "RandomCropDecodeResize(S)", f"Compose([decode, RandomResizedCrop(S, {PLAIN})])"),
    ("rgb", "Resize((S * 3 // 4,) * 2)", f"Resize((S * 3 // 4,) * 2, {PLAIN})"),
    ("rgb", "Resize(S * 8 // 7)", f"Resize(S * 8 // 7, {PLAIN})"),
    ("rgb", "Resize(S * 3 // 4, Inter.NEAREST)", "Resize(S * 3 // 4, 0)"),
    ("rgb", "Resize(S * 3 // 4, Inter.BICUBIC)", f"Resize(S * 3 // 4, 3, {PLAIN})"),
    ("rgb", "Resize(S * 3 // 4, Inter.AREA)", "Resize(S * 3 // 4, InterpolationMode.BOX)"),
    ("rgb", "Resize(S * 3 // 4, Inter.PILLINEAR)", "Resize(S * 3 // 4)"),
    ("rgb", "Resize(S * 3 // 4, Inter.PILCUBIC)", "Resize(S * 3 // 4, 3)"),
    ("rgb", "ResizedCrop(1, 2, S // 2, S // 2, S)", "do(F.resized_crop, 1, 2, S//2, S//2, [S, S])"),
    ("rgb", "RandomResizedCrop(S)", f"RandomResizedCrop(S, {PLAIN})"),
    ("rgb", "RandomResize(S * 3 // 4)", None),
    ("rgb", "CenterCrop(S * 7 // 8)", "CenterCrop(S * 7 // 8)"),
    ("rgb", "Crop((1, 2), S * 7 // 8)", "do(F.crop, 1, 2, S * 7 // 8, S * 7 // 8)"),
    ("rgb", "RandomCrop(S, 4)", "RandomCrop(S, 4)"),
    ("rgb", "Pad(4)", "Pad(4)"),
    ("rgb", "HorizontalFlip()", "F.horizontal_flip"),
    ("rgb", "VerticalFlip()", "F.vertical_flip"),
    ("rgb", "RandomHorizontalFlip()", "RandomHorizontalFlip()"),
    ("rgb", "RandomVerticalFlip()", "RandomVerticalFlip()"),
    ("rgb", "Rotate(30)", "do(F.rotate, 30)"),
    ("rgb", "Rotate(30, Inter.BILINEAR)", "do(F.rotate, 30, 2)"),
    ("rgb", "RandomRotation(30)", "RandomRotation(30)"),
    ("rgb", "RandomAffine(30, shear=10)", "RandomAffine(30, shear=10)"),
    ("rgb", "GaussianBlur(5)", "GaussianBlur(5)"),
    ("rgb", "ConvertColor(ConvertMode.COLOR_RGB2GRAY)", "Grayscale()"),
    ("rgb", "RandomGrayscale(0.5)", "RandomGrayscale(0.5)"),
    ("rgb", "Invert()", "F.invert"),
    ("rgb", "Posterize(4)", "do(F.posterize, 4)"),
    ("rgb", "Solarize(128)", "do(F.solarize, 128)"),
    ("rgb", "AutoContrast()", "F.autocontrast"),
    ("rgb", "Equalize()", "F.equalize"),
    ("rgb", "RandomPosterize((2, 6))", "RandomPosterize(4, 1)"),
    ("rgb", "RandomSolarize()", "RandomSolarize(128, 1)"),
    ("rgb", "RandomColor()", "ColorJitter(saturation=0.9)"),
    ("rgb", "RandomSharpness()", "RandomAdjustSharpness(1.5, 1)"),
    ("rgb", "RandomColorAdjust(0.4, 0.4, 0.4)", "ColorJitter(0.4, 0.4, 0.4)"),
    ("rgb", "RandomColorAdjust(0.4, 0.4, 0.4, 0.1)", "ColorJitter(0.4, 0.4, 0.4, 0.1)"),
    ("rgb", "CutOut(S // 2)", None),
    ("chw", "RandomErasing()", "RandomErasing()"),
    ("rgb", "ToTensor()", "ToTensor()"),
    ("rgb", f"Normalize({MEAN})", f"Compose([ToDtype(torch.float32), Normalize({MEAN})])"),
    ("rgb", "Rescale(0.5, 1)", "ToDtype(torch.float32, scale=True)"),
    ("rgb", "HWC2CHW()", None),
    ("rgb", "UniformAugment([Invert(), Equalize(), Rotate(9)])", None),
    ("rgb", "RandomSelectSubpolicy([[(Invert(), 0.5)], [(Rotate(9), 0.5)]])", None),
    ("rgb", "RandAugment()", "RandAugment()"),
    ("rgb", "TrivialAugmentWide()", "TrivialAugmentWide()"),
    ("batch", "MixUpBatch()", "MixUp()"),
    ("batch", "CutMixBatch(ImageBatchFormat.NCHW)", "CutMix()"),
    ("boxes", "ResizeWithBBox(S * 3 // 4)", f"Resize(S * 3 // 4, {PLAIN})"),
    ("boxes", "RandomResizeWithBBox(S * 3 // 4)", None),
    ("boxes", "RandomCropWithBBox(S * 7 // 8)", "RandomCrop(S * 7 // 8)"),
    ("boxes", "RandomResizedCropWithBBox(S)", f"RandomResizedCrop(S, {PLAIN})"),
    ("boxes", "RandomHorizontalFlipWithBBox()", "RandomHorizontalFlip()"),
    ("boxes", "RandomVerticalFlipWithBBox()", "RandomVerticalFlip()"),
    ("boxes", "BoundingBoxAugment(Invert())", None),
]
Timer = Callable[..., Rate]


def columns(kind: str, side: int) -> dict[str, np.ndarray]:
    """Smooth pictures with some grain, as files, arrays or floats, and what goes with them."""
    rng, count = np.random.default_rng(0), 4096 if side < 100 else 256
    coarse = Image.fromarray(rng.integers(20, 220, (side // 8, side // 8, 3), np.uint8))
    smooth = np.asarray(coarse.resize((side, side), Image.Resampling.BILINEAR))
    images = smooth + rng.integers(0, 16, (16, side, side, 3), np.uint8)
    if kind in ("jpeg", "png"):
        Image.fromarray(images[0]).save(file := io.BytesIO(), kind, quality=90)
        images = np.frombuffer(file.getvalue(), np.uint8)[None]
    if kind in ("chw", "batch"):
        images = images.transpose(0, 3, 1, 2).astype(np.float32, order="C")
    made = {"image": images[np.arange(count) % len(images)]}
    if kind == "batch":
        made["label"] = np.eye(10, dtype=np.float32)[rng.integers(0, 10, count)]
    if kind == "boxes":
        made["bbox"] = rng.integers(4, side // 2, (count, 4, 4)).astype(np.float32)
    return made


def piped(module: Any, transform: Any, kind: str, data: dict[str, np.ndarray]) -> Any:
    rows = module.NumpySlicesDataset(data, shuffle=False)
    if kind == "batch":
        return rows.batch(BATCH).map(transform, list(data))
    rows = rows.map(transform, list(data))
    return rows.padded_batch(BATCH, pad_info={}) if kind == "boxes" else rows.batch(BATCH)


def rows_of(kind: str, data: dict[str, Any]) -> list[tuple[Any, ...]]:
    parts = [np.split(c, len(c) // BATCH) if kind == "batch" else c for c in data.values()]
    return list(zip(*parts, strict=True))


def called(timer: Timer, function: Any, rows: list[Any]) -> Rate:
    """Each image that comes as an array or tensor is copied to a reused batch."""

    def image_of(row: Any) -> Any:
        result = function(*row)
        return result[0] if isinstance(result, tuple) else result

    first, endless = image_of(rows[0]), itertools.cycle(rows)
    if len(getattr(first, "shape", ())) == 4:
        return timer(lambda: map(image_of, endless), len)
    if not hasattr(first, "shape"):
        return timer(lambda: map(image_of, endless), lambda _: 1)
    like = np.empty_like if isinstance(first, np.ndarray) else sys.modules["torch"].empty_like
    batch = [like(first) for _ in range(BATCH)]
    for target in batch:
        target[...] = 0

    def collate(target: Any, row: Any) -> None:
        target[...] = image_of(row)

    return timer(lambda: map(collate, itertools.cycle(batch), endless), lambda _: 1)


def drained(timer: Timer, endless: Any, count: int) -> Rate:
    """``count`` batches at a time, since a pipeline may make several at once."""
    batches = iter(endless)
    for _ in range(4 * count):
        next(batches)
    return timer(lambda: [sum(len(next(batches)[0]) for _ in range(count))], int)


def ours(timer: Timer, case: Any, side: int) -> Iterator[Rate]:
    import mploader
    from mploader import vision

    mploader.config.set_num_parallel_workers(0)
    transform = eval(case[1], vars(vision) | {"S": side})
    dataset = piped(mploader, transform, case[0], columns(case[0], side))
    yield drained(timer, dataset.repeat().create_tuple_iterator(), 16 if side < 100 else 2)


def mindspore(timer: Timer, case: Any, side: int) -> Iterator[Rate]:
    import mindspore.dataset as ds

    if "PILLINEAR" in case[1]:
        return
    ds.config.set_num_parallel_workers(1)
    transform, data = eval(case[1], vars(ds.vision) | {"S": side}), columns(case[0], side)
    if case[1].startswith("RandomGrayscale"):
        pictures = [(Image.fromarray(image),) for image in data["image"][:BATCH]]
        yield called(timer, transform, pictures)
        return
    with contextlib.suppress(TypeError, RuntimeError):  # some work only in a pipeline
        yield called(timer, transform, rows_of(case[0], data))
    dataset = piped(ds, transform, case[0], data).repeat()
    yield drained(timer, dataset.create_tuple_iterator(output_numpy=True, do_copy=False), 1)


def torchvision(timer: Timer, case: Any, side: int) -> Iterator[Rate]:
    import torch
    from torchvision import io as files
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    kind, _, source = case
    if source is None:
        return
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)

    def do(function: Any, *arguments: Any) -> Any:
        return lambda image: function(image, *arguments)

    def decode(file: Any) -> Any:
        if isinstance(file, torch.Tensor):
            return files.decode_image(file)
        return Image.open(io.BytesIO(file)).convert("RGB")

    names = {"S": side, "F": v2.functional, "torch": torch, "do": do, "decode": decode}
    transform, rows = eval(source, vars(v2) | names), rows_of(kind, columns(kind, side))
    others: list[Any] = [[torch.from_numpy(value) for value in row[1:]] for row in rows]
    if kind == "boxes":
        options: Any = {"format": "XYWH", "canvas_size": (side, side)}
        others = [[tv_tensors.BoundingBoxes(boxes, **options)] for (boxes,) in others]
    tensors = [torch.from_numpy(row[0]) for row in rows]
    forms: list[Any] = [tensors]
    if kind in ("rgb", "boxes"):
        forms = [[Image.fromarray(row[0]) for row in rows]] * ("ToDtype" not in source)
        usable = "ToTensor" not in source and "BOX" not in source
        forms += [[tensor.permute(2, 0, 1) for tensor in tensors]] * usable
    elif kind in ("jpeg", "png"):
        forms.append([row[0].tobytes() for row in rows])

    for form in forms:
        yield called(timer, transform, [(x, *more) for x, more in zip(form, others, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of the cases to run")
    parser.add_argument("--sides", type=int, nargs="+", default=[32, 224])
    parser.add_argument("--seconds", type=float, default=0.02, help="of each timed run")
    parser.add_argument("--mindspore-python", help="an interpreter that has MindSpore")
    parser.add_argument("--as-mindspore", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    cases = [case for case in CASES if any(name in case[1] for name in options.names or [""])]
    runs = [(case, side) for side in options.sides for case in cases]

    def timer(epoch: Any, samples_in: Any) -> Rate:
        return rate(epoch, samples_in, options.seconds)

    def best(rates: Any) -> Any:
        return max(filter(None, rates), key=lambda found: found.median, default=None)

    if options.as_mindspore:
        print(json.dumps([best(mindspore(timer, *run)) for run in runs], default=vars))
        return
    theirs: list[Any] = [None] * len(runs)
    if options.mindspore_python:
        command = [options.mindspore_python, *sys.argv, "--as-mindspore"]
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        theirs = [found and Rate(**found) for found in json.loads(printed.splitlines()[-1])]

    def rows() -> Iterator[list[object]]:
        for run, other in zip(runs, theirs, strict=True):
            ((kind, name, _), side), mine = run, best(ours(timer, *run))
            peers = [best(torchvision(timer, *run)), other]
            gain = ratio(mine, best(peers)) if best(peers) else "-"
            yield [f"`{name}`, {kind}", side, mine, *(peer or "-" for peer in peers), gain]

    table(["images/s", "side", "mploader", "torchvision", "MindSpore", "ratio"], rows())


if __name__ == "__main__":
    main()
