"""A multiprocess shared-memory data loader. Importing it loads neither torch nor numba."""

import importlib
from typing import Any

from mploader import config, extras, text, transforms, vision
from mploader.packed import PackedList
from mploader.pipeline.dataset import Dataset, zip
from mploader.pipeline.helper import DatasetHelper, connect_network_with_dataset
from mploader.pipeline.serialization import compare, deserialize, serialize, show
from mploader.pipeline.source import SourceDataset
from mploader.plan.grouping import BatchInfo
from mploader.plan.source import Source
from mploader.samplers import (
    DistributedSampler,
    IterSampler,
    PKSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Shuffle,
    SubsetRandomSampler,
    SubsetSampler,
    WeightedRandomSampler,
)
from mploader.sources.cifar import Cifar10Dataset, Cifar100Dataset
from mploader.sources.generator import GeneratorDataset
from mploader.sources.images import *
from mploader.sources.memory import NumpySlicesDataset, PaddedDataset
from mploader.sources.records import *
from mploader.sources.schema import Schema
from mploader.sources.synthetic import RandomDataset
from mploader.sources.tables import *
from mploader.version import __version__
from mploader.workers.errors import WorkerDied

_NEED_TORCH = ("DataLoader", "install", "uninstall")


def __getattr__(name: str) -> Any:
    if name in _NEED_TORCH:
        extras.require("torch", "torch")
        return getattr(importlib.import_module("mploader.loader"), name)
    if name == "criteo":
        return importlib.import_module("mploader.criteo")
    raise AttributeError(f"module 'mploader' has no attribute {name!r}")
