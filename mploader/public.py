"""The top level's names. Importing this registers every class that a pipeline file may name."""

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
from mploader.sources.images import (
    CelebADataset,
    CocoDataset,
    FashionMnistDataset,
    ImageFolderDataset,
    ManifestDataset,
    MnistDataset,
    VOCDataset,
    WebDataset,
)
from mploader.sources.memory import NumpySlicesDataset, PaddedDataset
from mploader.sources.records import HDF5Dataset, MindDataset, TFRecordDataset
from mploader.sources.schema import Schema
from mploader.sources.synthetic import RandomDataset
from mploader.sources.tables import (
    CLUEDataset,
    CSVDataset,
    JsonlDataset,
    ParquetDataset,
    TextFileDataset,
)
from mploader.version import __version__
from mploader.workers.errors import WorkerDied

__all__ = [
    "BatchInfo",
    "CLUEDataset",
    "CSVDataset",
    "CelebADataset",
    "Cifar10Dataset",
    "Cifar100Dataset",
    "CocoDataset",
    "Dataset",
    "DatasetHelper",
    "DistributedSampler",
    "FashionMnistDataset",
    "GeneratorDataset",
    "HDF5Dataset",
    "ImageFolderDataset",
    "IterSampler",
    "JsonlDataset",
    "ManifestDataset",
    "MindDataset",
    "MnistDataset",
    "NumpySlicesDataset",
    "PKSampler",
    "PackedList",
    "PaddedDataset",
    "ParquetDataset",
    "RandomDataset",
    "RandomSampler",
    "Sampler",
    "Schema",
    "SequentialSampler",
    "Shuffle",
    "Source",
    "SourceDataset",
    "SubsetRandomSampler",
    "SubsetSampler",
    "TFRecordDataset",
    "TextFileDataset",
    "VOCDataset",
    "WebDataset",
    "WeightedRandomSampler",
    "WorkerDied",
    "__version__",
    "compare",
    "config",
    "connect_network_with_dataset",
    "deserialize",
    "extras",
    "serialize",
    "show",
    "text",
    "transforms",
    "vision",
    "zip",
]
