"""Describes a pipeline by what decides its rows, to check a saved state against."""

from __future__ import annotations

import re
from typing import Any

from mploader.declared import Declared
from mploader.pipeline.base import Pipeline
from mploader.pipeline.guarding import policy_of
from mploader.pipeline.serialization import declaration, encoded
from mploader.pipeline.state import Identity, step_text
from mploader.plan.source import Read
from mploader.samplers import BuiltinSampler

# A run may go on with other values of these.
_FREE = {
    "batch_size",
    "max_bytes",
    "max_rowsize",
    "num_parallel_workers",
    "num_shards",
    "offload",
    "python_multiprocessing",
    "rank_id",
    "shard_id",
}
_NAMES_A_PLACE = re.compile("dir|file|path|schema|url")


def identity(pipeline: Pipeline) -> Identity:
    datasets = list(pipeline._lineage())
    steps = [step_text(dataset._step.name, _arguments(dataset)) for dataset in datasets]
    plans = pipeline._plan(pipeline._context(probing=True)).walk()
    steps += [f"a source of {plan.length:,} rows" for plan in plans if isinstance(plan, Read)]
    rank, world = max(pipeline._places(), key=lambda place: place.world, default=(0, 1))
    sizes, policy = [d._batch_size for d in datasets if d._batch_size], policy_of(pipeline)
    return Identity(steps, sizes, rank, world, policy is not None and not policy.replaces)


def _arguments(dataset: Pipeline) -> dict[str, Any]:
    given = declaration(dataset)[0]
    if isinstance(dataset, Declared):  # data may be large, and may have been moved
        given = {k: v for k, v in given.items() if _is_option(k, v)} | {"columns": dataset._columns}
    if dataset._sampler is not None:
        given["sampler"] = [
            [
                type(link).__name__,
                _fixed(link.arguments()) if isinstance(link, BuiltinSampler) else None,
            ]
            for link in dataset._sampler.chain()
        ]
    return encoded(_fixed(given))


def _fixed(arguments: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in arguments.items() if k not in _FREE and v is not None}


def _is_option(name: str, value: Any) -> bool:
    return isinstance(value, bool | int | float | str) and not _NAMES_A_PLACE.search(name)
