"""Gives a pipeline's plan the mode for bad samples, and its place in a resumed epoch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mploader import ranks
from mploader.columns.block import ROW_MASK
from mploader.pipeline.graph import Graph
from mploader.pipeline.state import Position
from mploader.plan import build
from mploader.plan.bad_samples.log import Log
from mploader.plan.bad_samples.policy import BadSamplePolicy, Fault
from mploader.plan.bad_samples.rewrite import BadSampleRewriter
from mploader.plan.base import Context, Origins, Rows, Stream
from mploader.plan.resuming import Traced
from mploader.samplers import DistributedSampler


def policy_of(pipeline: Graph, probing: bool = False) -> BadSamplePolicy | None:
    """Getters count bad samples too, as they must where they read nothing."""
    return BadSamplePolicy.of(pipeline._error_mode, lambda: probing or _keeps_count(pipeline))


def _keeps_count(pipeline: Graph) -> bool:
    """Ranks wait for each other unless their shards are unequal anyway, and a gate counts rows."""
    datasets = list(pipeline._lineage())
    if any(dataset._step.name == "SyncWait" for dataset in datasets):
        return True
    samplers = [link for d in datasets if d._sampler is not None for link in d._sampler.chain()]
    if pipeline._has_unequal_shards() or any(
        isinstance(sampler, DistributedSampler) and sampler.offset >= 0 for sampler in samplers
    ):
        return False
    return any(place.world > 1 for place in [*pipeline._places(), ranks.place()])


def ready_to_run(
    pipeline: Graph, context: Context, plan: Rows, start: Position | None, bad_samples: Log
) -> Rows:
    """Returns ``plan`` as it is to run, from its beginning or from ``start``."""
    delivered, offset = (start.delivered, start.offset) if start else (0, None)
    if (policy := policy_of(pipeline, context.probing)) is None:
        if isinstance(plan, Stream) and not context.probing:
            return Traced(plan, delivered, start.stream if start else None)
        return build.window(plan, delivered, None) if start else plan
    report: Callable[[Fault], None] = _ignore
    if not context.probing:
        report = partial(bad_samples.report, policy, partial(_locate, context.origins))
    return BadSampleRewriter(policy, report).root(plan, delivered, offset)


def _ignore(fault: Fault) -> None:
    """Lists nothing. The next loop will meet again the bad samples that a getter meets."""


def _locate(origins: Origins, fault: Fault) -> tuple[str | None, str, int | None]:
    file, record, index = None, "an unknown row", None
    if (origin := fault.at) is not None:
        file, record, index = origins.file_of(origin), origins.describe(origin), origin & ROW_MASK
    if fault.of_batch:
        file, record = None, f"the batch that begins with {record}"
    return file, record, index
