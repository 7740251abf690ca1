"""Turns what the user names on the command line into something to iterate."""

from __future__ import annotations

import importlib
import operator
import os
import sys
from pathlib import Path

import numpy as np

from mploader import vision
from mploader.declared import REGISTRY
from mploader.pipeline.dataset import Dataset
from mploader.pipeline.serialization import deserialize
from mploader.pipeline.source import RootDataset
from mploader.sources.files import resolve
from mploader.transforms.base import Transform

_MEAN, _STD = (125.3, 123.0, 113.9), (63.0, 62.1, 66.7)
_HEAD_BYTES = 1 << 16


def is_data_path(text: str) -> bool:
    path = resolve(text)
    return path.exists() and not _is_pipeline_file(path)


def _is_pipeline_file(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() != ".json":
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return b'"op_type"' in head or b'"children"' in head


def load_target(text: str) -> object:
    """The dataset of a data path or a pipeline file, or what ``module:function`` returns."""
    path = resolve(text)
    if _is_pipeline_file(path):
        return deserialize(json_filepath=path)
    if path.exists():
        return _recognise(path)
    module, colon, name = text.rpartition(":")
    if not colon or not all(part.isidentifier() for part in name.split(".")):
        raise FileNotFoundError(f"{text} does not exist, and is not of the form module:function")
    return _call(module, name)


def _recognise(path: Path) -> Dataset:
    kinds = dict.fromkeys(kind for kind in REGISTRY.values() if issubclass(kind, RootDataset))
    for kind in sorted(kinds, key=lambda kind: kind.recognition_rank):
        if (dataset := kind.from_path(path)) is not None:
            return dataset
    raise ValueError(f"{path} is in no format that mploader recognises. Give module:function.")


def _call(module: str, name: str) -> object:
    folder = os.getcwd()
    if module.endswith(".py"):
        if not (script := Path(module).expanduser().absolute()).is_file():
            raise FileNotFoundError(f"{module} does not exist")
        folder, module = str(script.parent), script.stem
    sys.path.insert(0, folder)  # as Python does for a script, and spawned workers inherit it
    found = operator.attrgetter(name)(importlib.import_module(module))
    return found() if callable(found) else found


def training_pipeline(source: Dataset, batch_size: int, augment: bool) -> Dataset:
    """What a training run would typically do with a bare source."""
    if "image" in source.get_col_names():
        shape = source.output_shapes()[source.get_col_names().index("image")]
        if len(shape) == 3 and augment:
            height, width, channels = (int(size or 0) for size in shape)
            steps: list[Transform] = [
                vision.RandomCrop((height, width), 4),
                vision.RandomHorizontalFlip(),
            ]
            steps += [vision.Normalize(_MEAN[:channels], _STD[:channels]), vision.HWC2CHW()]
            source = source.map(steps, "image")
        elif len(shape) == 1 and augment:  # still encoded
            steps = [vision.Decode(), vision.RandomResizedCrop(224), vision.RandomHorizontalFlip()]
            source = source.map([*steps, vision.Normalize(_MEAN, _STD), vision.HWC2CHW()], "image")
    return source.padded_batch(batch_size)


def write_random_cifar(folder: Path, rows: int = 50_000) -> None:
    """Noise, in the files of CIFAR-10's training set."""
    rng = np.random.default_rng(0)
    for number in range(1, 6):
        records = np.frombuffer(bytearray(rng.bytes(rows // 5 * 3073)), np.uint8).reshape(-1, 3073)
        records[:, 0] %= 10
        records.tofile(folder / f"data_batch_{number}.bin")
