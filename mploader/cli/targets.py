"""Turns what the user names on the command line into something to iterate."""

from __future__ import annotations

import importlib
import operator
import os
import re
import sys
from pathlib import Path

import numpy as np

from mploader import vision
from mploader.cli import data_paths
from mploader.pipeline.dataset import Dataset
from mploader.pipeline.serialization import deserialize
from mploader.sources.files import resolve
from mploader.transforms.base import Transform

_MEAN, _STD = (125.3, 123.0, 113.9), (63.0, 62.1, 66.7)
_HEAD_BYTES = 1 << 16


def is_data_path(text: str) -> bool:
    path = resolve(text)
    return not _is_pipeline_file(path) if path.exists() else data_paths.is_pattern(text)


def _is_pipeline_file(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() != ".json":
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    is_rows = re.match(rb"\s*\[|.*\}\s*\n\{", head)  # an array, or an object on each line
    return not is_rows and (b'"op_type"' in head or b'"children"' in head)


def load_target(
    text: str, format_name: str | None = None, options: data_paths.Options | None = None
) -> object:
    """The dataset of a data path or a pipeline file, or what ``module:function`` returns.

    ``format_name`` and ``options`` say how to read a data path.
    """
    if is_data_path(text) or (format_name and resolve(text).exists()):
        return data_paths.open_data(text, format_name, options)
    module, colon, name = text.rpartition(":")
    is_file = (path := resolve(text)).exists()
    if not is_file and (not colon or not all(part.isidentifier() for part in name.split("."))):
        raise FileNotFoundError(f"{text} does not exist, and is not of the form module:function")
    if format_name or options:
        raise ValueError(f"{text} builds its own sources, so it takes no options for reading files")
    return deserialize(json_filepath=path) if is_file else _call(module, name)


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
