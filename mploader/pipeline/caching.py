"""Keeps a dataset's rows in shared memory."""

from mploader.pipeline.base import Pipeline


class Caching(Pipeline):
    pass
