"""``mploader profile``: how fast a loader delivers, and what that takes."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from mploader import config
from mploader.cli import printable, targets
from mploader.cli.measure import Measurement, measure
from mploader.pipeline.dataset import Dataset

_DEFAULT_SECONDS = 5.0
_DEFAULT_BATCH = 256
_GENERATED = "generated CIFAR-format data (50,000 images of random noise)"


@click.command()
@click.argument("target", required=False)
@click.option(
    "--seconds", type=click.FloatRange(0, min_open=True), help="Time to run. [default: 5]"
)
@click.option("--epochs", type=click.IntRange(1), help="Stop after this many epochs.")
@click.option("--batch-size", type=click.IntRange(1), help="For a data path. [default: 256]")
@click.option("--raw", is_flag=True, help="For a data path: do not augment its images.")
@click.option("--workers", type=click.IntRange(0), help="For a pipeline that names no number.")
@click.option(
    "--executor",
    type=click.Choice(["auto", "processes", "threads", "inline"]),
    default="auto",
    show_default=True,
)
@click.option("--start-method", type=click.Choice(["fork", "forkserver", "spawn"]))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for programs.")
def profile(
    target: str | None,
    seconds: float | None,
    epochs: int | None,
    batch_size: int | None,
    raw: bool,
    workers: int | None,
    executor: str,
    start_method: str | None,
    as_json: bool,
) -> None:
    """Measure how fast TARGET delivers batches.

    TARGET is a data file or folder, a pipeline's JSON file, or a function that returns a pipeline
    or a loader. Without it, CIFAR-format data is generated.

    \b
    Examples:
      mploader profile
      mploader profile ~/data/cifar-10-batches-bin --batch-size 512
      mploader profile pipeline.json --epochs 3 --json
      mploader profile train:make_dataset
    """
    config.set_num_parallel_workers(workers)
    config.set_executor(executor)
    config.set_multiprocessing_start_method(start_method)
    seconds = _DEFAULT_SECONDS if seconds is None and epochs is None else seconds
    # What the user's code prints must not mix with the JSON.
    output = contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout)
    with output, _loader(target, batch_size, raw) as loader, _progress(seconds, epochs) as report:
        is_pipeline = isinstance(loader, Dataset)
        batched = loader.is_batched() if is_pipeline else True
        result = measure(loader, batched, seconds, epochs, report)
    described = repr(loader) if is_pipeline else type(loader).__name__
    if as_json:
        about = {"target": target or _GENERATED, "generated": target is None, "pipeline": described}
        click.echo(json.dumps(about | dataclasses.asdict(result), indent=2))
    else:
        click.echo(printable(f"Data: {target or _GENERATED}\n\n{described}\n\n{_summary(result)}"))
    if result.interrupted:
        raise click.exceptions.Exit(130)


@contextlib.contextmanager
def _loader(target: str | None, batch_size: int | None, raw: bool) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        if target is None:
            target = stack.enter_context(tempfile.TemporaryDirectory(prefix="generated-cifar-"))
            targets.write_random_cifar(Path(target))
        is_data = targets.is_data_path(target)
        if not is_data and (batch_size or raw):
            raise click.UsageError(
                "--batch-size and --raw are for data paths; a pipeline has its own"
            )
        loader = targets.load_target(target)
        if not isinstance(loader, Iterable):
            raise TypeError(f"{target} gave {loader!r:.80}, which is not a pipeline or a loader")
        if is_data and isinstance(loader, Dataset):
            loader = targets.training_pipeline(loader, batch_size or _DEFAULT_BATCH, not raw)
        yield loader


@contextlib.contextmanager
def _progress(seconds: float | None, epochs: int | None) -> Iterator[Callable[..., None]]:
    """A bar on a terminal, and nothing elsewhere. It has no thread, since workers are forked."""
    from rich import console, progress

    bar = progress.Progress(
        progress.BarColumn(),
        progress.TextColumn("{task.description}"),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task("starting", total=1)

    def report(epoch: int, samples: int, elapsed: float) -> None:
        done = max(elapsed / seconds if seconds else 0, epoch / epochs if epochs else 0)
        text = f"epoch {epoch + 1}, {samples:,} samples"
        bar.update(task, completed=done, description=text, refresh=True)

    with bar if not bar.disable else contextlib.nullcontext():
        yield report


def _summary(result: Measurement) -> str:
    run = f"{result.batches:,} batches, {result.epochs:,} whole epochs, {result.seconds:.1f} s"
    lines = {
        "Throughput": f"{result.samples_per_s:,.0f} samples/s, {result.mb_per_s:,.1f} MB/s",
        "First batch": f"{result.first_batch_s:.2f} s",
        "Batch wait": f"p50 {result.wait_p50_ms:.3f} ms, p99 {result.wait_p99_ms:.3f} ms",
        "Peak memory": f"{result.peak_memory_mib:,.0f} MiB in all processes",
        "Worker processes": str(result.worker_processes),
        "Measured over": run + " (interrupted)" * result.interrupted,
    }
    return "\n".join(f"{name:<18}{value}" for name, value in lines.items())
