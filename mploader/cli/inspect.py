"""``mploader inspect``: what a source or a pipeline holds."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator, Sized
from pathlib import Path
from typing import Any

import click
import numpy as np

from mploader import config
from mploader.cli import contents, on_error_option, printable, set_on_error, source_options, targets
from mploader.cli.annotations import Row
from mploader.cli.contact_sheet import contact_sheet, is_encoded
from mploader.cli.media_pictures import is_sound_file, is_video_file
from mploader.imaging.image_files import EncodedImage
from mploader.pipeline.dataset import Dataset
from mploader.pipeline.forms import forms_of
from mploader.profiling.watching import describe_pipeline

_SAMPLED_ROWS, _SAMPLED_BYTES = 64, 256 << 20
_LISTED_CLASSES = 20


@click.command()
@click.argument("target")
@click.option(
    "--sheet",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the first images, clips or sounds in this PNG file.",
)
@click.option(
    "--images", type=click.IntRange(1, 256), default=24, show_default=True, help="On the sheet."
)
@click.option("--classes", "class_column", help="The column of classes. [default: label]")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for programs.")
@on_error_option
@click.option("--format", "format_name", metavar="NAME", help="Such as csv. [default: recognised]")
@source_options.source_options
def inspect(
    target: str,
    sheet: Path | None,
    images: int,
    class_column: str | None,
    seed: int,
    as_json: bool,
    on_error: str | None,
    format_name: str | None,
    **options: object,
) -> None:
    """Show the format, rows, columns and classes of TARGET.

    TARGET is a data file or folder, a URL or a quoted pattern of files; a pipeline's JSON file; or
    a function that returns a pipeline or a loader.

    \b
    Examples:
      mploader inspect ~/data/imagenet/train
      mploader inspect annotations/instances_val2017.json --sheet boxes.png
      mploader inspect 's3://bucket/web/*.jsonl.zst' --columns-list text
      mploader inspect train:make_dataset --sheet augmented.png
    """
    if sheet and sheet.suffix.lower() != ".png":
        raise click.BadParameter("the file's name must end in .png", param_hint="--sheet")
    config.set_seed(seed)
    set_on_error(on_error)
    # The user's code may print.
    with contextlib.redirect_stdout(sys.stderr), _advising_options(targets.is_data_path(target)):
        data = targets.load_target(target, format_name, source_options.given(options))
        rows = _sample(data, images if sheet else 1)
        names = contents.class_names(data)
        report = {
            "format": describe_pipeline(data) if isinstance(data, Dataset) else type(data).__name__,
            "rows": len(data) if isinstance(data, Sized) else None,
            "columns": _columns(data, rows),
            "sampled_rows": len(rows),
            "classes": contents.classes(data, rows, class_column, names),
        }
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    if sheet:
        samples = [sample for row in rows for sample in contents.samples(data, row)]
        most = max(map(_count_files, samples), default=0)  # in some rows, a file may be null
        samples = [sample for sample in samples if _count_files(sample) == most][:images]
        if not samples:
            raise ValueError(f"{target} has no rows to draw")
        forms = forms_of(data) if isinstance(data, Dataset) else {}
        contact_sheet(samples, names, forms).save(sheet, "PNG")
        click.echo(printable(f"Drew {len(samples)} rows in {sheet}"), err=True)


def _count_files(row: Row) -> int:
    return sum(is_encoded(v) or is_sound_file(v) or is_video_file(v) for v in row.values())


@contextlib.contextmanager
def _advising_options(is_data: bool) -> Iterator[None]:
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        text = " ".join([str(error), *getattr(error, "__notes__", ())])
        if not is_data or (reworded := source_options.as_options(text)) == text:
            raise
        raise ValueError(reworded) from error


def _sample(data: object, least: int) -> list[Row]:
    rows: list[Row] = []
    count = size = 0
    for row in contents.rows(data):
        rows.append(row)
        count += len(contents.samples(data, row))
        size += sum(value.nbytes for value in row.values())
        if count >= least and (count >= _SAMPLED_ROWS or size > _SAMPLED_BYTES):
            break
    return rows


def _extent(shapes: list[tuple[int, ...]]) -> str:
    """Such as "(0-12, 4)"."""
    parts = []
    for rank in sorted(set(map(len, shapes))):
        axes = zip(*(shape for shape in shapes if len(shape) == rank), strict=True)
        sizes = (f"{min(a)}-{max(a)}" if min(a) < max(a) else str(a[0]) for a in axes)
        parts.append(f"({', '.join(sizes)}{',' * (rank == 1)})")
    return " or ".join(parts)


def _columns(data: object, rows: list[Row]) -> list[dict[str, str]]:
    if not rows:
        names = data.get_col_names() if isinstance(data, Dataset) else []
        return [{"name": name, "dtype": "", "shape": "", "values": ""} for name in names]
    return [_column(name, [row[name] for row in rows if name in row]) for name in rows[0]]


def _column(name: str, values: list[np.ndarray]) -> dict[str, str]:
    kinds = {"U": "str", "T": "str", "S": "bytes", "V": "bytes"}
    nulls = sum(value.dtype == object and value.tolist() is None for value in values)
    values = [value for value in values if value.dtype != object or value.tolist() is not None]
    dtypes = {
        type(v.tolist()).__name__ if v.dtype == object else kinds.get(v.dtype.kind, v.dtype.name)
        for v in values
    }
    parts = [_summary(values) if values else "", f"{nulls:,} null" if nulls else ""]
    return {
        "name": name,
        "dtype": " or ".join(sorted(dtypes)),
        "shape": _extent([value.shape for value in values]),
        "values": "; ".join(filter(None, parts)),
    }


def _summary(values: list[np.ndarray]) -> str:
    if all(map(is_encoded, values)):
        try:
            return f"encoded images of {_extent([EncodedImage(v).shape[:2] for v in values])}"
        except ValueError as error:
            return f"encoded images, with a damaged one: {error}"
    if all(map(is_video_file, values)):
        return "encoded videos"
    if all(map(is_sound_file, values)):
        return "encoded sounds"
    if not (filled := [value for value in values if value.size]):
        return ""
    if not all(value.dtype.kind in "biuf" for value in filled):
        return f"such as {filled[0].ravel()[:1].tolist()[0]!r:.50}"
    low = np.fmin.reduce([np.fmin.reduce(value, None) for value in filled])
    high = np.fmax.reduce([np.fmax.reduce(value, None) for value in filled])
    if np.isnan(low):
        return "NaN"
    ends = (f"{end:.4g}" if end.dtype.kind == "f" else str(end) for end in (low, high))
    return " to ".join(ends) + ", and NaN" * any(np.isnan(value).any() for value in filled)


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
        yield printable(line.replace("\n", "\\n"))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"Format: {report['format']}"
    yield "Rows: " + ("unknown" if report["rows"] is None else f"{report['rows']:,}")
    yield f"Columns, in the first {report['sampled_rows']:,} row(s):"
    yield from _aligned([list(column.values()) for column in report["columns"]])
    if classes := report["classes"]:
        counts, read = list(classes["counts"].items()), classes["in_first_rows"]
        where = "" if read is None else f", in the first {read:,} rows"
        yield f"Classes in {classes['column']!r}{where}: {len(counts):,}"
        total, half = sum(count for _, count in counts) or 1, _LISTED_CLASSES // 2
        table = [[name[:40], f"{n:>9,}", f"{n / total:6.1%}"] for name, n in counts]
        if len(table) > _LISTED_CLASSES:
            table[half:-half] = [[f"({len(table) - 2 * half:,} more)", "", ""]]
        yield from _aligned(table)
