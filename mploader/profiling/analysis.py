"""Adds records up by stage, by worker and by sample."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable

from mploader.profiling.figures import (
    BadSampleFigures,
    Figures,
    SlowSample,
    StageFigures,
    WorkerFigures,
)
from mploader.profiling.recorder import IN_CONSUMER, ON_DEVICE, Record, Sample
from mploader.tracing import Waits
from mploader.workers.spans import Stage

_PLACES = {IN_CONSUMER: "consumer", ON_DEVICE: "device"}
_LISTED_SAMPLES = 10
_STANDS_OUT = 5  # times the other workers' first samples, which all pay for starting up


def analyse(records: list[Record], waits: Waits, locate: Callable[[int], str]) -> Figures:
    """Counts the time after the first batch, unless next to nothing was left to do by then."""
    records = [r for r in records if r.end > waits.began and r.start < waits.ended]
    start, seconds = waits.started, waits.seconds
    whole = sum(r.end - r.start for r in records)
    if sum(_overlap(r, start, waits.ended) for r in records) <= 0.05 * whole:
        start, seconds = waits.began, seconds + waits.started - waits.began

    totals: defaultdict[tuple[Stage, str], float] = defaultdict(float)
    busy: defaultdict[int, float] = defaultdict(float)
    cpu: defaultdict[int, float] = defaultdict(float)
    asleep = queued = 0.0
    for record in records:
        inside = _overlap(record, start, waits.ended)
        weight = inside / (record.end - record.start) if inside else 0.0
        busy[record.worker] += inside
        cpu[record.worker] += weight * record.cpu_s
        asleep += weight * record.asleep_s
        queued += weight * record.queued_s
        for stage, spent in record.stages.items():
            totals[stage, _PLACES.get(record.worker, "workers")] += weight * spent
    total = sum(totals.values()) or 1.0
    on_host = sum(seconds for (_, where), seconds in totals.items() if where != "device") or 1.0
    stages: list[StageFigures] = [
        {
            "name": name,
            "kind": kind,
            "where": where,
            "seconds": spent,
            "share": spent / total,
        }
        for ((kind, name), where), spent in sorted(totals.items(), key=lambda t: -t[1])
        if spent > 0
    ]
    workers: list[WorkerFigures] = [
        {"worker": n, "busy_s": busy[n], "cpu_s": cpu[n], "busy_share": min(busy[n] / seconds, 1)}
        for n in sorted(set(busy) - set(_PLACES))
    ]
    return {
        "stages": stages,
        "workers": workers,
        "busy_s": sum(worker["busy_s"] for worker in workers),
        "asleep_share": min(asleep / on_host, 1.0),
        "cpu_wait_share": min(queued / on_host, 1.0),
        "slowest_samples": _slowest(records, locate),
    }


def _overlap(record: Record, start: float, end: float) -> float:
    return max(min(record.end, end) - max(record.start, start), 0.0)


def _slowest(records: list[Record], locate: Callable[[int], str]) -> list[SlowSample]:
    calls = [call for record in records for call in record.slow]
    firsts = {sample: seconds for seconds, sample, _, first in calls if first}
    start_up = _STANDS_OUT * statistics.median_low(firsts.values()) if firsts else 0.0
    totals: defaultdict[tuple[Sample, str], float] = defaultdict(float)
    counts: Counter[tuple[Sample, str]] = Counter()
    for seconds, sample, stage, first in calls:
        if not first or seconds > start_up:
            totals[sample, stage] += seconds
            counts[sample, stage] += 1
    worst = sorted(totals, key=lambda key: -totals[key] / counts[key])[:_LISTED_SAMPLES]
    return [
        {
            "sample": sample if isinstance(sample, str) else locate(sample),
            "stage": stage or None,
            "ms": totals[sample, stage] / counts[sample, stage] * 1e3,
            "times": counts[sample, stage],
        }
        for sample, stage in worst
    ]


def passed_over() -> BadSampleFigures:
    """The bad samples that this process has replaced or skipped, in types that JSON holds."""
    from mploader.plan.bad_samples.log import bad_samples

    found = bad_samples()
    listed = [s._replace(index=str(s.index))._asdict() | {"text": str(s)} for s in found]
    return {"total": found.total, "samples": listed}
