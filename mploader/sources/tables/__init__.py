"""Datasets of text lines and tables."""

from mploader.sources.tables.lines import TextFileDataset

__all__ = ["TextFileDataset"]
