"""What a report says. The terminal and the page each lay out these sections, and add no words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from mploader.profiling.advice import LARGEST_BOUND, WORTH_SAYING
from mploader.profiling.figures import (
    Advice,
    AgainstFigures,
    BadSampleFigures,
    Figures,
    SweepFigures,
)

_MEMORY_READINGS, _SLOWEST = 8, 5


@dataclass
class Section:
    """A section of a report.

    Its parts are shown in this order. All of it is plain text, since names are the user's.
    """

    key: str
    title: str
    code: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()  # figures, and last a name, which may be of any length
    bars: Sequence[float] = ()  # a share for each row
    notes: Sequence[str] = ()
    items: Sequence[str] = ()


def of_profile(figures: Figures, most: int) -> list[Section]:
    """Return a profile's sections. A list is cut at ``most`` entries, and then says so."""
    sections = [Section("data", f"Data: {figures['target']}", code=figures["pipeline"])]
    sections += [_summary(figures, most), *stages(figures)]
    if "ranks" in figures:
        sections.append(_ranks(figures))
    if "against" in figures:
        sections.append(_against(figures["against"]))
    if "sweep" in figures:
        sections.append(_sweep(figures["sweep"]))
    return [*sections, *bad_samples(figures["bad_samples"], most), verdict(figures)]


def whose(figures: Figures) -> str:
    return f" of rank {figures['rank']}" if "rank" in figures else ""


def _listed(values: list[str], most: int, unit: str = "") -> str:
    more = f", and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(values[:most]) + unit + more if values else ""


def _summary(f: Figures, most: int) -> Section:
    rate = f"{f['samples_per_s']:,.0f} samples/s, {f['mb_per_s']:,.1f} MB/s"
    facts = {"Throughput": rate}
    if "ranks" in f:
        facts = {
            "Throughput": f"{f['total_samples_per_s']:,.0f} samples/s in all ranks together",
            "Balance": f"The slowest rank runs at {f['balance']:.0%} of the fastest",
            "Slowest rank": f"Rank {f['rank']}: {rate}. The figures below are its own.",
        }
    run = f"{f['batches']:,} batches, {f['epochs']:,} whole epochs, {f['seconds']:.1f} s"
    step = f"with a step of {f['step_ms']:g} ms" if f["step_ms"] else "with no step (--step-ms)"
    stalls = [f"{seconds * 1e3:,.0f}" for seconds in f["epoch_start_s"]]
    readings = f["memory"][:: -(-len(f["memory"]) // _MEMORY_READINGS)]
    off_cpu = (
        f"{f['asleep_share']:.0%} asleep or in I/O, {f['cpu_wait_share']:.0%} waiting for a CPU"
    )
    facts |= {
        "Waiting": f"{f['wait_share']:.1%} of the time, {step}",
        "First batch": f"{f['first_batch_s']:.2f} s",
        "Batch wait": f"p50 {f['wait_p50_ms']:.3f} ms, p99 {f['wait_p99_ms']:.3f} ms",
        "Epoch starts": _listed(stalls, min(most, 32), " ms"),
        "Peak memory": f"{f['peak_memory_mib']:,.0f} MiB in all processes",
        "Memory over time": ", ".join(f"{reading['mib']:,.0f}" for reading in readings) + " MiB",
        "Worker processes": str(f["worker_processes"]),
        "Workers busy": ", ".join(f"{worker['busy_share']:.0%}" for worker in f["workers"]),
        "Loader's time": off_cpu if f["stages"] else "",
        "Image kernels": f["image_kernels"] or "",
        "Measured over": run + " (interrupted)" * f["interrupted"],
    }
    return Section("summary", "Summary", facts={k: v for k, v in facts.items() if v})


def stages(figures: Figures) -> list[Section]:
    """The time in each stage and the slowest samples, where there are any."""
    places = {
        "device": " (on the device)",
        "consumer": " (in the consumer)" * bool(figures["workers"]),
    }
    rows = [
        (
            f"{stage['seconds'] * 1e3 / figures['batches']:,.3f}",
            f"{stage['share']:.1%}",
            stage["name"] + places.get(stage["where"], ""),
        )
        for stage in figures["stages"]
    ]
    samples = [
        (f"{s['ms']:,.2f}", s["sample"] + (f", in {s['stage']}" if s["stage"] else ""))
        for s in figures["slowest_samples"][:_SLOWEST]
    ]
    rank, shares = whose(figures), [stage["share"] for stage in figures["stages"]]
    header = "ms/batch", "share", "stage"
    slowest = f"Slowest samples{rank}, the first {len(samples)}"
    sections = [
        Section("stages", f"Stages{rank}", header=header, rows=rows, bars=shares),
        Section("samples", slowest, header=("ms", "sample"), rows=samples),
    ]
    return [section for section in sections if section.rows]


def bad_samples(found: BadSampleFigures, most: int) -> list[Section]:
    if not (samples := found["samples"]):
        return []
    title = f"Bad samples: {len(samples):,}, met {found['total']:,} time(s)"
    cut = f"These are the first {most:,}. bad_samples() and profile --json list all."
    items = [str(sample["text"]) for sample in samples[:most]]
    return [Section("bad", title, notes=[cut] * (len(samples) > most), items=items)]


def verdict(figures: Figures) -> Section:
    items = [f"{piece['change']}: {_gain(piece)}" for piece in figures["advice"]]
    title = f"Bottleneck{whose(figures)}: {figures['bottleneck']}"
    return Section("verdict", title, notes=[figures["reason"]], items=items)


def _gain(piece: Advice) -> str:
    if piece["measured"]:
        return f"measured {piece['speedup']:.1f}x"
    if piece["speedup"] >= LARGEST_BOUND:
        return f"possibly {LARGEST_BOUND:.0f}x or more"
    return f"at most {piece['speedup']:.1f}x"


def _ranks(figures: Figures) -> Section:
    rows = [
        (
            str(rank["rank"]),
            f"{rank['samples_per_s']:,.0f}",
            f"{rank['batches']:,}",
            f"{rank['wait_share']:.0%}",
            rank["bottleneck"],
        )
        for rank in figures["ranks"]
    ]
    header = "rank", "samples/s", "batches", "waiting", "bottleneck"
    return Section("ranks", "Ranks", header=header, rows=rows)


def _against(found: AgainstFigures) -> Section:
    rows = [(f"{rate:,.0f}", name) for name, rate in found["samples_per_s"].items()]
    if found["same_batches"]:
        batches = f"The first {found['batches_compared']} batches are the same, bit for bit."
    else:
        why = f": {found['note']}" if found["note"] else ""
        batches = f"The batches DIFFER, first at number {found['first_difference']}{why}."
    spread = f"{found['ratio_min']:.2f} to {found['ratio_max']:.2f} in {found['rounds']} rounds"
    notes = [f"mploader runs at {found['ratio']:.2f}x torch's rate ({spread}).", batches]
    return Section(
        "against", "Against torch", header=("samples/s", "engine"), rows=rows, notes=notes
    )


def _sweep(sweep: SweepFigures) -> Section:
    rows = [
        (
            str(trial["workers"]),
            str(trial["prefetch"]) if trial["workers"] else "",
            f"{trial['samples_per_s']:,.0f}",
            (trial["executor"] if trial["workers"] else "inline")
            + " (best)" * (trial == sweep["best"]),
        )
        for trial in sweep["trials"]
    ]
    notes = [
        f"As it is set now, it gives {sweep['present_samples_per_s']:,.0f} samples/s. "
        f"The best setting runs at {sweep['speedup']:.2f}x that.",
        f"Paste: {sweep['arguments']}"
        if sweep["speedup"] >= WORTH_SAYING
        else f"Keep the present setting. The best tried was {sweep['arguments']}",
    ]
    header = "workers", "prefetch", "samples/s", "executor"
    return Section("sweep", "Sweep", header=header, rows=rows, notes=notes)
