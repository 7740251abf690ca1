"""Writes a dataset to files."""

from mploader.pipeline.base import Pipeline


class Saving(Pipeline):
    pass
