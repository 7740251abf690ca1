"""The operator that makes batches of records which each pack several rows."""

from mploader.pipeline.base import Pipeline


class Flattening(Pipeline):
    pass
