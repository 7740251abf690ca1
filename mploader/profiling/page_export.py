"""The report with its charts and timeline, as one page that needs no network."""

from __future__ import annotations

import dataclasses
import json
import string
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from mploader.profiling import report
from mploader.profiling.exports import WAITS, lane_of, waits_of
from mploader.profiling.figures import MemoryReading, SweepFigures
from mploader.profiling.measure import MOST_ON_PAGE, Measurement
from mploader.profiling.recorder import Record
from mploader.profiling.report import Section

_MOST_LISTED = 1000
_SCRIPTS = ("sections.js", "charts.js", "timeline.js")
_FIRST = ("verdict", "summary", "stages", "timeline")  # the rest keep the terminal's order


class _Task(NamedTuple):
    start: float
    end: float
    lane: str
    stages: list[tuple[str | None, float]]  # None is a wait
    note: str


def write_page(result: Measurement, path: Path) -> None:
    figures, tasks = result.figures, _tasks(result)
    notes = ["Drag to zoom, double-click to see all, and point at a span for its details."]
    if len(tasks) > MOST_ON_PAGE:
        notes.append(f"These are the first {MOST_ON_PAGE:,} of {len(tasks):,} tasks and waits.")
    sections = report.of_profile(figures, _MOST_LISTED)
    sections.append(Section("timeline", f"Timeline{report.whose(figures)}", notes=notes))
    sections.append(Section("memory", f"Memory{report.whose(figures)}"))
    sections.sort(key=lambda section: (*_FIRST, section.key).index(section.key))
    charts = {"memory": _memory_chart(figures["memory"])}
    if "sweep" in figures:
        charts["sweep"] = _sweep_chart(figures["sweep"])
    data = {
        "sections": [dataclasses.asdict(section) for section in sections],
        "stages": [stage["name"] for stage in figures["stages"]],
        "charts": charts,
        "timeline": _timeline(result, tasks[:MOST_ON_PAGE]),
    }
    # With no "<", nothing in the data can end its element. The page sets only text from it.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join(map(_source, _SCRIPTS))
    page = string.Template(_source("index.html"))
    path.write_text(
        page.substitute(style=_source("style.css"), script=script, report=text), "utf-8"
    )


def _source(name: str) -> str:
    return resources.files("mploader.profiling").joinpath("page", name).read_text("utf-8")


def _tasks(result: Measurement) -> list[_Task]:
    epochs = {at: f"Epoch {n} starts" for n, at in enumerate(result.epoch_starts, 1)}
    tasks = [
        _Task(asked, got, WAITS, [(None, got - asked)], epochs.get(asked, ""))
        for asked, got in waits_of(result)
    ]
    for record in result.records:
        stages: list[tuple[str | None, float]] = [(s[1], t) for s, t in record.stages.items()]
        note = _slowest_sample(record, result.sample_names)
        tasks.append(_Task(record.start, record.end, lane_of(record.worker), stages, note))
    return sorted(tasks, key=lambda task: task.start)


def _slowest_sample(record: Record, names: dict[int, str]) -> str:
    if not record.slow:
        return ""
    seconds, sample, *_ = max(record.slow)
    name = sample if isinstance(sample, str) else names.get(sample)
    return f"The task's slowest sample is {name}, at {seconds * 1e3:,.2f} ms"


def _timeline(result: Measurement, tasks: list[_Task]) -> dict[str, object]:
    origin, workers = result.waits.began, sorted({record.worker for record in result.records})
    lanes: dict[str, list[object]] = {name: [] for name in (WAITS, *map(lane_of, workers))}
    numbers: dict[str | None, int] = {}
    for task in tasks:
        parts = [(numbers.setdefault(name, len(numbers)), round(s, 6)) for name, s in task.stages]
        lanes[task.lane].append((round(task.start - origin, 6), parts, task.note))
    seconds = max(task.end for task in tasks) - origin
    return {"lanes": lanes, "names": list(numbers), "seconds": seconds}


def _memory_chart(readings: list[MemoryReading]) -> dict[str, object]:
    points = [{"x": r["at_s"], "y": r["mib"], "title": f"{r['mib']:,.0f} MiB"} for r in readings]
    return {"points": points, "line": points, "xLabel": "seconds", "yLabel": "MiB"}


def _sweep_chart(sweep: SweepFigures) -> dict[str, object]:
    points, best = [], dict[int, float]()
    for trial in sweep["trials"]:
        workers, rate = trial["workers"], trial["samples_per_s"]
        title = f"{workers} workers, prefetch {trial['prefetch']}, {trial['executor']}: {rate:,.0f}"
        points.append({"x": workers, "y": rate, "title": title, "best": trial == sweep["best"]})
        best[workers] = max(best.get(workers, 0.0), rate)
    return {
        "points": points,
        "line": [{"x": workers, "y": rate} for workers, rate in sorted(best.items())],
        "level": {"y": sweep["present_samples_per_s"], "title": "as it is set now"},
        "xLabel": "workers",
        "yLabel": "samples/s",
        "xStep": 1,
    }
