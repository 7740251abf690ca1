"""A profile's figures as text. Names come from the user, so they are never read as markup."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click

from mploader.cli import printable

Figures = dict[str, Any]
_BAR = 20
_LISTED, _LISTED_BAD = 5, 10


def echo(lines: Sequence[str], err: bool = False) -> None:
    """A line that is not indented and has no gap is a heading, which is bold on a terminal."""
    bold = (sys.stderr if err else sys.stdout).isatty() and not os.environ.get("NO_COLOR")
    shown = [printable(line).replace("\n", "\\n") for line in lines]
    if bold:
        shown = [click.style(s, bold=True) if s and "  " not in s else s for s in shown]
    click.echo("\n".join(shown), err=err)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Figures to the right, and last a name, which may be of any length."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]


def profile_lines(figures: Figures) -> list[str]:
    lines = [f"Data: {figures['target']}", "", *(f"  {s}" for s in figures["pipeline"].split("\n"))]
    lines += ["", *_summary(figures), *stage_lines(figures)]
    for key, section in (("ranks", _ranks), ("against", _against), ("sweep", _sweep)):
        if key in figures:
            lines += ["", *section(figures)]
    return [*lines, *bad_sample_lines(figures["bad_samples"]), "", *verdict_lines(figures)]


def bad_sample_lines(found: Figures) -> list[str]:
    if not (samples := found["samples"]):
        return []
    lines = ["", f"Bad samples: {len(samples):,}, met {found['total']:,} time(s)"]
    lines += [f"  {sample['text']}" for sample in samples[:_LISTED_BAD]]
    return lines + ["  ..."] * (len(samples) > _LISTED_BAD)


def _summary(f: Figures) -> list[str]:
    run = f"{f['batches']:,} batches, {f['epochs']:,} whole epochs, {f['seconds']:.1f} s"
    step = f"with a step of {f['step_ms']:g} ms" if f["step_ms"] else "with no step (--step-ms)"
    stalls = [f"{seconds * 1e3:,.0f}" for seconds in f["epoch_start_s"]]
    readings = f["memory"][:: -(-len(f["memory"]) // 8)]
    lines = {
        "Throughput": f"{f['samples_per_s']:,.0f} samples/s, {f['mb_per_s']:,.1f} MB/s",
        "Waiting": f"{f['wait_share']:.1%} of the time, {step}",
        "First batch": f"{f['first_batch_s']:.2f} s",
        "Batch wait": f"p50 {f['wait_p50_ms']:.3f} ms, p99 {f['wait_p99_ms']:.3f} ms",
        "Epoch starts": ", ".join(stalls[:8] + ["..."] * (len(stalls) > 8)) + " ms",
        "Peak memory": f"{f['peak_memory_mib']:,.0f} MiB in all processes",
        "Memory over time": ", ".join(f"{reading['mib']:,.0f}" for reading in readings) + " MiB",
        "Worker processes": str(f["worker_processes"]),
        "Workers busy": ", ".join(f"{worker['busy_share']:.0%}" for worker in f["workers"]),
        "Measured over": run + " (interrupted)" * f["interrupted"],
    }
    return [f"{name:<18}{value}" for name, value in lines.items() if value]


def stage_lines(figures: Figures) -> Iterator[str]:
    rows = [
        (
            f"{stage['seconds'] * 1e3 / figures['batches']:,.3f}",
            f"{stage['share']:.1%}",
            ("#" * round(stage["share"] * _BAR)).ljust(_BAR),
            stage["name"] + " (in the consumer)" * _is_odd_one(stage, figures),
        )
        for stage in figures["stages"]
    ]
    if rows:
        yield from ["", "Stages", *_table([("ms/batch", "share", "", "stage"), *rows])]
    samples = [
        (f"{s['ms']:,.2f} ms", s["sample"] + (f", in {s['stage']}" if s["stage"] else ""))
        for s in figures["slowest_samples"][:_LISTED]
    ]
    if samples:
        yield from ["", "Slowest samples", *_table(samples)]


def _is_odd_one(stage: Figures, figures: Figures) -> bool:
    return stage["where"] == "consumer" and bool(figures["workers"])


def verdict_lines(figures: Figures) -> list[str]:
    advice = [
        f"  - {piece['change']}: {'measured' if piece['measured'] else 'at most'} "
        f"{piece['speedup']:.1f}x"
        for piece in figures["advice"]
    ]
    return [f"Bottleneck: {figures['bottleneck']}", f"  {figures['reason']}", *advice]


def _ranks(figures: Figures) -> list[str]:
    rows = [
        (str(r["rank"]), f"{r['samples_per_s']:,.0f}", f"{r['batches']:,}", r["bottleneck"])
        for r in figures["ranks"]
    ]
    return [
        "Ranks",
        *_table([("rank", "samples/s", "batches", "bottleneck"), *rows]),
        f"  {figures['total_samples_per_s']:,.0f} samples/s in all. The slowest runs at "
        f"{figures['balance']:.0%} of the fastest; other figures are of rank {figures['rank']}.",
    ]


def _against(figures: Figures) -> list[str]:
    found = figures["against"]
    rows = [(f"{rate:,.0f} samples/s", name) for name, rate in found["samples_per_s"].items()]
    if found["same_batches"]:
        batches = f"The first {found['batches_compared']} batches are the same, bit for bit."
    else:
        why = f": {found['note']}" if found["note"] else ""
        batches = f"The batches DIFFER, first at number {found['first_difference']}{why}."
    spread = f"{found['ratio_min']:.2f} to {found['ratio_max']:.2f} in {found['rounds']} rounds"
    return ["Against torch", *_table(rows), f"  {found['ratio']:.2f}x ({spread}). {batches}"]


def _sweep(figures: Figures) -> list[str]:
    sweep = figures["sweep"]
    rows = [
        (
            str(trial["workers"]),
            str(trial["prefetch"]) if trial["workers"] else "",
            f"{trial['samples_per_s']:,.0f}",
            (trial["executor"] if trial["workers"] else "inline")
            + " <-" * (trial == sweep["best"]),
        )
        for trial in sweep["trials"]
    ]
    header = "workers", "prefetch", "samples/s", "executor"
    return ["Sweep", *_table([header, *rows]), f"  Paste: {sweep['arguments']}"]


def waited_line(figures: Figures) -> str:
    """For a script's loader. Its first batch counts too, since the script waited for it."""
    waited = figures["wait_s"] + figures["first_batch_s"]
    share = waited / (figures["seconds"] + figures["first_batch_s"])
    return (
        f"  waited {waited:,.2f} s, {share:.0%} of its loops' time, for {figures['batches']:,} "
        f"batches; {sum(figures['epoch_start_s']):,.2f} s of that at the start of "
        f"{len(figures['epoch_start_s']):,} epoch(s)"
    )
