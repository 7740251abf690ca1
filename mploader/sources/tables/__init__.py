"""Datasets of text lines and tables."""

from mploader.sources.tables.clue import CLUEDataset
from mploader.sources.tables.csvfiles import CSVDataset
from mploader.sources.tables.jsonlines import JsonlDataset
from mploader.sources.tables.lines import TextFileDataset
from mploader.sources.tables.parquet import ParquetDataset

__all__ = ["CLUEDataset", "CSVDataset", "JsonlDataset", "ParquetDataset", "TextFileDataset"]
