"""The command that counts a dataset's files once, so that no machine has to read them for that."""

from __future__ import annotations

import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mploader import progress
from mploader.cli import printable
from mploader.declared import REGISTRY
from mploader.formats.containers import plain_name
from mploader.sources.files import files_below, resolve
from mploader.sources.filesets import expand
from mploader.sources.images.shards import unbraced
from mploader.sources.streaming import counting, indexes
from mploader.storage.file import File
from mploader.storage.remote import RemotePath

# Each format's dataset, and the names of its files less any ending of compression.
_FORMATS = {
    "webdataset": ("WebDataset", r"\.tar$"),
    "tfrecord": ("TFRecordDataset", r"\.tfrec"),
    "parquet": ("ParquetDataset", r"\.(parquet|pq|parq)$"),
    "arrow": ("ArrowDataset", r"\.(arrows?|feather|ipc)$"),
    "jsonl": ("JsonlDataset", r"\.(jsonl|ndjson)$"),
    "text": ("TextFileDataset", r"\.(txt|text)$"),
}


@click.command()
@click.argument("target", nargs=-1, required=True)
@click.option("--format", "name", type=click.Choice(list(_FORMATS)), help="[default: by the names]")
@click.option("-o", "--output", help="A path or URL, to give a dataset as index_file.")
def index(target: tuple[str, ...], name: str | None, output: str | None) -> None:
    """Count the rows of files that will be streamed, and note where they can be cut.

    TARGET is a file, a folder or a pattern, as a path or a URL. Datasets find the index by
    themselves unless --output puts it elsewhere.

    \b
    Examples:
      mploader index s3://bucket/shards
      mploader index 'https://example.com/web-{00..63}.jsonl.zst' -o web-index.json
    """
    name, paths = _files(target, name)
    if name == "parquet":
        click.echo("Parquet files need no index: their footers hold the counts.")
        return
    make: Callable[..., Any] = REGISTRY[_FORMATS[name][0]]
    form = make(paths, shuffle="blocks").source.form
    files, lock = form.files, threading.Lock()
    if output is None and (folder := indexes.common_folder(files)) is None:
        raise click.UsageError("the files have no folder in common, so give --output")
    place = resolve(output) if output else folder / indexes.INDEX_NAME  # type: ignore[operator]
    finished = set[File]()
    with progress.task(f"counting {len(files):,} file(s)", sum(f.size for f in files)) as task:

        def done(file: File) -> None:
            with lock:
                if file not in finished:
                    finished.add(file)
                    task.update(task.done + file.size)

        blocks = counting.counted_blocks(form, range(len(files)), done)
    _write(place, indexes.index_text(form, blocks, None if output else place))
    rows = sum(block.rows for own in blocks for block in own)
    counts = f"{rows:,} rows in {sum(map(len, blocks)):,} blocks of {len(files):,} file(s)"
    click.echo(printable(f"Wrote {place}: {counts}."))


def _files(targets: tuple[str, ...], name: str | None) -> tuple[str, list[Path]]:
    """The format and the files. A folder gives those of the first format that it holds."""
    named, found = list[Path](), list[Path]()
    for text in targets:
        if (path := resolve(text)).is_dir():
            found += (file for file in files_below(path) if not file.name.startswith((".", "_")))
        else:
            named += (resolve(f.path) for f in expand("TARGET", unbraced(text), fetch=False))
    for each in [name] if name else _FORMATS:
        is_like = re.compile(_FORMATS[each][1]).search
        like = [path for path in found if is_like(plain_name(path.name))]
        if like or (named and (name or is_like(plain_name(named[0].name)))):
            return each, named + like
    raise click.UsageError(
        "no file is named like a format that is streamed. Give a pattern and --format."
    )


def _write(place: Path | RemotePath, text: str) -> None:
    """A reader never sees a part of it."""
    try:
        with tempfile.TemporaryDirectory(
            dir=place.parent if isinstance(place, Path) else None
        ) as t:
            (local := Path(t, "index")).write_text(text)
            if isinstance(place, RemotePath):
                place.store.upload(str(local), place.key)
            else:
                local.replace(place)
    except OSError as error:
        error.add_note("Give --output to put the index elsewhere.")
        raise
