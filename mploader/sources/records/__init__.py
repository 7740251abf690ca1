"""TFRecord, MindRecord and HDF5."""

from mploader.sources.records import clicks  # noqa: F401  (a saved pipeline may name its dataset)
from mploader.sources.records.hdf5 import HDF5Dataset
from mploader.sources.records.mindrecord import MindDataset
from mploader.sources.records.tfrecord import TFRecordDataset

__all__ = ["HDF5Dataset", "MindDataset", "TFRecordDataset"]
