"""A multiprocess shared-memory data loader. Importing it loads neither torch nor numba."""

from mploader import config, transforms, vision
from mploader.pipeline.dataset import Dataset, zip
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
from mploader.sources.memory import NumpySlicesDataset, PaddedDataset
from mploader.sources.schema import Schema
from mploader.sources.synthetic import RandomDataset
from mploader.version import __version__
from mploader.workers.errors import WorkerDied
