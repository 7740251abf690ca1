"""A report's sections as text. Names come from the user, so they are never read as markup."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Sequence

import click

from mploader.cli import printable
from mploader.profiling.figures import Figures
from mploader.profiling.report import Section

MOST_LISTED = 10
_BAR = 20


def echo(lines: Sequence[str], err: bool = False) -> None:
    """A line that is not indented and has no gap is a heading, which is bold on a terminal."""
    bold = (sys.stderr if err else sys.stdout).isatty() and not os.environ.get("NO_COLOR")
    shown = [printable(line).replace("\n", "\\n") for line in lines]
    if bold:
        shown = [click.style(s, bold=True) if s and "  " not in s else s for s in shown]
    click.echo("\n".join(shown), err=err)


def lines_of(sections: Iterable[Section]) -> list[str]:
    """Return the lines of each section, after an empty line."""
    return [line for section in sections for line in ("", section.title, *_body(section))]


def _body(section: Section) -> Iterator[str]:
    if section.code:
        yield from (f"  {line}" for line in section.code.split("\n"))
    yield from (f"  {name:<18}{value}" for name, value in section.facts.items())
    if section.rows:
        rows = [section.header, *section.rows]
        if section.bars:
            bars = (("#" * round(share * _BAR)).ljust(_BAR) for share in (0, *section.bars))
            rows = [(*row[:-1], bar, row[-1]) for row, bar in zip(rows, bars, strict=True)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield from ("  " + "  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows)
    yield from (f"  {note}" for note in section.notes)
    yield from (f"  - {item}" for item in section.items)


def waited_lines(figures: Figures) -> list[str]:
    """Say how long a script waited for its loader, counting the first batch too."""
    waited = figures["wait_s"] + figures["first_batch_s"]
    share = waited / (figures["seconds"] + figures["first_batch_s"])
    lines = [
        f" {figures['loader']}",
        f"  waited {waited:,.2f} s, {share:.0%} of its loops' time, for {figures['batches']:,} "
        f"batches; {sum(figures['epoch_start_s']):,.2f} s of that at the start of "
        f"{len(figures['epoch_start_s']):,} epoch(s)",
    ]
    kernels = figures["image_kernels"]
    return [*lines, f"  Image kernels: {kernels}"] if kernels else lines
