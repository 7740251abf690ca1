"""Builds vocabularies from a dataset."""

from mploader.pipeline.base import Pipeline


class Vocabularies(Pipeline):
    pass
