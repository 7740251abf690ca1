"""The timeline, as one self-contained page and as a trace for Perfetto."""

from __future__ import annotations

import json
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from mploader.profiling.measure import Measurement
from mploader.profiling.recorder import IN_CONSUMER, Record

_MOST_ON_PAGE = 20_000  # tasks and waits; a longer run shows its beginning


def _lane(worker: int) -> str:
    return "consumer's work" if worker == IN_CONSUMER else f"worker {worker}"


def _waits(result: Measurement) -> list[tuple[float, float]]:
    waits = result.waits
    return [(waits.began, waits.started), *((asked, got) for asked, got, _ in waits.recent)]


def _parts(record: Record) -> Iterator[tuple[str, str, float, float]]:
    """A task's stages, each as one span of its total time, in the order that they first ended."""
    at = record.start
    for (kind, name), seconds in record.stages.items():
        yield kind, name, at, seconds
        at += seconds


def write_trace(result: Measurement, path: Path) -> None:
    """In Chrome's trace event format."""
    origin = result.waits.began

    def span(thread: int, kind: str, name: str, start: float, seconds: float) -> dict[str, Any]:
        # Whole microseconds, rounded alike, so that neighbours never overlap.
        first, last = (round((at - origin) * 1e6) for at in (start, start + seconds))
        place = {"pid": 1, "tid": thread, "ts": first, "dur": last - first}
        return {"ph": "X", "cat": kind, "name": name} | place

    def naming(what: str, thread: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": what, "pid": 1, "tid": thread, "args": {"name": name}}

    events = [naming("process_name", 1, "mploader"), naming("thread_name", 1, "consumer's wait")]
    for worker in sorted({record.worker for record in result.records}):
        events.append(naming("thread_name", worker + 3, _lane(worker)))
    events += [span(1, "wait", "wait", asked, got - asked) for asked, got in _waits(result)]
    for record in result.records:
        events += [span(record.worker + 3, *part) for part in _parts(record)]
    for reading in result.figures["memory"]:
        at, values = round(reading["at_s"] * 1e6), {"MiB": reading["mib"]}
        events.append({"ph": "C", "name": "memory", "pid": 1, "ts": at, "args": values})
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), "utf-8")


def write_page(result: Measurement, path: Path) -> None:
    origin, names = result.waits.began, {"wait": 0}
    spans = [(asked, got, "consumer's wait", [[0, got - asked]]) for asked, got in _waits(result)]
    for record in result.records:
        parts = [[names.setdefault(name, len(names)), s] for _, name, _, s in _parts(record)]
        spans.append((record.start, record.end, _lane(record.worker), parts))
    spans.sort(key=lambda span: span[0])
    workers = sorted({record.worker for record in result.records})
    lanes: dict[str, list[Any]] = {name: [] for name in ["consumer's wait", *map(_lane, workers)]}
    for start, _, lane, parts in spans[:_MOST_ON_PAGE]:
        lanes[lane].append([round(start - origin, 6), [[n, round(s, 6)] for n, s in parts]])
    data = {
        "figures": result.figures,
        "names": list(names),
        "lanes": lanes,
        "seconds": max(end for _, end, _, _ in spans[:_MOST_ON_PAGE]) - origin,
        "cut": len(spans) > _MOST_ON_PAGE,
    }
    # With no "<", nothing in the data can end its element. The page sets only text from it.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    path.write_text(page.replace("{{data}}", text), "utf-8")
