"""The timeline's lanes, and the trace of them that Perfetto reads."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from mploader.profiling.measure import Measurement
from mploader.profiling.recorder import IN_CONSUMER, ON_DEVICE, Record

WAITS = "consumer's wait"
_LANES = {IN_CONSUMER: "consumer's work", ON_DEVICE: "device"}
_FIRST_WORKER = 4  # its thread in the trace, after the three other lanes


def lane_of(worker: int) -> str:
    return _LANES.get(worker, f"worker {worker}")


def waits_of(result: Measurement) -> list[tuple[float, float]]:
    waits = result.waits
    return [(waits.began, waits.started), *((asked, got) for asked, got, _ in waits.recent)]


def _parts(record: Record) -> Iterator[tuple[str, str, float, float]]:
    """A task's stages, each as one span of its total time, in the order that they first ended."""
    at = record.start
    for (kind, name), seconds in record.stages.items():
        yield kind, name, at, seconds
        at += seconds


def write_trace(result: Measurement, path: Path) -> None:
    """Write the measurement in Chrome's trace event format."""
    origin = result.waits.began

    def span(thread: int, kind: str, name: str, start: float, seconds: float) -> dict[str, object]:
        # Whole microseconds, rounded alike, so that neighbours never overlap.
        first, last = (round((at - origin) * 1e6) for at in (start, start + seconds))
        place = {"pid": 1, "tid": thread, "ts": first, "dur": last - first}
        return {"ph": "X", "cat": kind, "name": name, **place}

    def naming(what: str, thread: int, name: str) -> dict[str, object]:
        return {"ph": "M", "name": what, "pid": 1, "tid": thread, "args": {"name": name}}

    events = [naming("process_name", 1, "mploader"), naming("thread_name", 1, WAITS)]
    for worker in sorted({record.worker for record in result.records}):
        events.append(naming("thread_name", worker + _FIRST_WORKER, lane_of(worker)))
    events += [span(1, "wait", "wait", asked, got - asked) for asked, got in waits_of(result)]
    for record in result.records:
        events += [span(record.worker + _FIRST_WORKER, *part) for part in _parts(record)]
    for reading in result.figures["memory"]:
        at, values = round(reading["at_s"] * 1e6), {"MiB": reading["mib"]}
        events.append({"ph": "C", "name": "memory", "pid": 1, "ts": at, "args": values})
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), "utf-8")
