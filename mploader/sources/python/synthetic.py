"""Random rows of a given schema, for trying a pipeline or a model without data."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mploader import checks, config
from mploader.pipeline.source import SourceDataset
from mploader.plan.source import Reader, Source
from mploader.randomness.draws import mix, scramble
from mploader.sources.files import PathLike
from mploader.sources.schema import Field, Schema
from mploader.workers.transport import slots

_DEFAULT_ROWS = 1024
_LARGEST_FREE_SIZE = 32
_WORDS_AT_ONCE = 1 << 14  # stays in cache


class RandomSource(Source):
    """Each value is a function of ``seed`` and its place, so every epoch has the same rows."""

    def __init__(self, fields: Sequence[Field], length: int, seed: int) -> None:
        self.length, self.seed = length, seed
        self.columns = tuple(field.name for field in fields)
        free = 1 + mix(seed) % _LARGEST_FREE_SIZE
        self.fields = [
            Field(f.name, f.dtype, tuple(free if n < 0 else n for n in f.shape)) for f in fields
        ]
        for field in fields:
            if field.dtype.kind not in "biuf":
                raise ValueError(f"RandomDataset makes numbers, but {field.name!r} is text")

    def __len__(self) -> int:
        return self.length

    def open(self) -> Reader:
        return lambda rows: {
            field.name: _values(field, rows, mix(self.seed, number))
            for number, field in enumerate(self.fields)
        }


def _values(field: Field, rows: np.ndarray, seed: int) -> np.ndarray:
    size, dtype = math.prod(field.shape), field.dtype
    words = max(-(-size * dtype.itemsize // 8), 1)
    out = slots.empty((len(rows), size), dtype)
    step = max(_WORDS_AT_ONCE // words, 1)
    for start in range(0, len(rows), step):
        places = rows[start : start + step, None] * words + np.arange(words)
        bits = scramble(places, seed).view(f"u{dtype.itemsize}")[:, :size]
        if dtype.kind == "f":
            digits = np.finfo(dtype).nmant
            bits = (bits >> (8 * dtype.itemsize - digits)).astype(dtype) * dtype.type(2.0**-digits)
        out[start : start + step] = bits & 1 if dtype.kind == "b" else bits.view(dtype)
    return out.reshape(len(rows), *field.shape)


class RandomDataset(SourceDataset):
    """Rows of random values with the columns of a schema, for trying a pipeline without data.

    Integers cover their whole range, and floats [0, 1). The values follow the seed that is set when
    the dataset is built.

    Args:
        total_rows: The number of rows. By default it is the schema's number, or else 1,024.
        schema: A ``Schema`` or its JSON file. Without one there is one float32 vector, ``c0``.
        columns_list: The schema's columns to give, in this order. By default all are given.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.

    Example:
        >>> schema = ml.Schema()
        >>> schema.add_column("image", "uint8", [8, 8])
        >>> [image.shape for (image,) in ml.RandomDataset(6, schema).batch(4)]
        [(4, 8, 8), (2, 8, 8)]
    """

    def __init__(
        self,
        total_rows: int | None = None,
        schema: Schema | PathLike | None = None,
        columns_list: checks.Names | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        *,
        shuffle: bool | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        given = {"columns": {"c0": {"type": "float32"}}} if schema is None else schema
        known = Schema.of(given)
        length = (
            checks.optional_integer("total_rows", total_rows) or known.num_rows or _DEFAULT_ROWS
        )
        source = RandomSource(known.select(columns_list), length, config.get_seed())
        order = shuffle, None, num_shards, shard_id
        super().__init__(source, None, num_samples, num_parallel_workers, *order)
