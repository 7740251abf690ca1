"""``mploader profile``: its options. ``profile_run`` does the work, and is slower to load."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from mploader.cli import on_error_option

_SECONDS = click.FloatRange(0, 1e9, min_open=True)
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


def _in_a_folder(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path is not None and not path.absolute().parent.is_dir():  # now, and not after the run
        raise click.BadParameter(f"the folder {str(path.parent)!r} does not exist")
    return path


@click.command()
@click.argument("target", required=False)
@click.option("--seconds", type=_SECONDS, help="Time to run. [default: 5]")
@click.option("--epochs", type=click.IntRange(1), help="Stop after this many epochs.")
@click.option(
    "--step-ms",
    type=click.FloatRange(0, 1e9),
    default=0.0,
    help="Play a training step of this length after each batch.",
)
@click.option("--device", help="Copy each batch to this torch device, such as cuda.")
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    help="For a data path or a torch Dataset. [default: 256]",
)
@click.option("--raw", is_flag=True, help="For a data path: do not augment its images.")
@click.option("--workers", type=click.IntRange(0), help="In place of the target's own number.")
@click.option(
    "--executor",
    type=click.Choice(["auto", "processes", "threads", "inline"]),
    default="auto",
    help="For a pipeline.",
)
@click.option("--start-method", type=click.Choice(["fork", "forkserver", "spawn"]))
@on_error_option
@click.option("--sweep", is_flag=True, help="Try worker counts, prefetch depths and executors.")
@click.option("--against", type=click.Choice(["torch"]), help="Compare batches and speed.")
@click.option(
    "--trial-seconds",
    type=_SECONDS,
    help="For each run that compares settings. [default: 1, or --seconds if that is less]",
)
@click.option("--no-trials", is_flag=True, help="Do not try the advice: only bound its gain.")
@click.option("--ranks", type=click.IntRange(1, 256), help="Run this many sharded ranks at once.")
@click.option("--html", type=_OUTPUT, callback=_in_a_folder, help="Write one self-contained page.")
@click.option("--trace", type=_OUTPUT, callback=_in_a_folder, help="Write a trace for Perfetto.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for programs.")
def profile(**options: Any) -> None:
    """Say why TARGET keeps its loop waiting, and what to change.

    TARGET is a data file or folder, a pipeline's JSON file, or a function that returns a pipeline,
    a torch Dataset or any DataLoader. Without it, CIFAR-format data is generated.

    \b
    Examples:
      mploader profile ~/data/cifar-10-batches-bin --batch-size 512
      mploader profile pipeline.json --epochs 3 --json
      mploader profile train.py:make_loader --step-ms 40 --html profile.html
      mploader profile train:make_dataset --sweep --against torch
    """
    if options["ranks"] and (options["sweep"] or options["against"]):
        raise click.UsageError("--ranks cannot be combined with --sweep or --against")
    compares = options["sweep"] or options["against"]
    if options["trial_seconds"] and not compares and (options["no_trials"] or options["ranks"]):
        raise click.UsageError("--trial-seconds has no trials with --no-trials or --ranks")

    from mploader.cli.profile_run import Request

    try:
        interrupted = Request(**options).run()
    except KeyboardInterrupt:
        click.echo("Interrupted before the first batch.", err=True)
        interrupted = True
    if interrupted:
        raise click.exceptions.Exit(130)
