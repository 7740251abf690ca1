"""The top level's names. Importing this registers every class that a pipeline file may name."""

from mploader import config, text, transforms, vision
from mploader.declared import export as _export
from mploader.packed import PackedList
from mploader.pipeline.dataset import Dataset, zip
from mploader.pipeline.helper import DatasetHelper, connect_network_with_dataset
from mploader.pipeline.serialization import compare, deserialize, serialize, show
from mploader.pipeline.source import SourceDataset
from mploader.plan.bad_samples import BadSample, BadSamples, bad_samples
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
from mploader.sources.schema import Schema
from mploader.workers.errors import WorkerDied

_export("mploader.sources", globals())
__all__ = [name for name in globals() if not name.startswith("_")]
