"""What ``mploader profile`` does: load the target, measure it, and write the results."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import multiprocessing
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from mploader import config, progress
from mploader.cli import printable, report, set_on_error, targets
from mploader.pipeline.dataset import Dataset
from mploader.profiling import advice, exports, measure, ranks, sweep, trials, variants
from mploader.profiling.figures import Advice, Change, Figures
from mploader.profiling.measure import Loop, Measurement, Progress
from mploader.profiling.page_export import write_page
from mploader.profiling.report import of_profile
from mploader.profiling.traits import is_torch_loader, pipeline_of
from mploader.profiling.variants import Loader

_DEFAULT_SECONDS, _TRIAL_SECONDS = 5.0, 1.0
_DEFAULT_BATCH = 256
_GENERATED = "generated CIFAR-format data (50,000 images of random noise)"


@dataclasses.dataclass(frozen=True)
class Request:
    """The command's options."""

    target: str | None
    seconds: float | None
    epochs: int | None
    step_ms: float
    device: str | None
    batch_size: int | None
    raw: bool
    workers: int | None
    executor: str
    start_method: str | None
    on_error: str | None
    sweep: bool
    against: str | None
    trial_seconds: float | None
    no_trials: bool
    ranks: int | None
    html: Path | None
    trace: Path | None
    as_json: bool

    def run(self) -> bool:
        """Returns whether Ctrl-C cut it short."""
        config.set_num_parallel_workers(self.workers)
        config.set_executor(self.executor)
        config.set_multiprocessing_start_method(self.start_method)
        set_on_error(self.on_error)
        seconds = self.seconds or (None if self.epochs else _DEFAULT_SECONDS)
        loop = Loop(seconds, self.epochs, self.step_ms, self.device)
        # What the user's code prints must not mix with the JSON.
        output = contextlib.redirect_stdout(sys.stderr if self.as_json else sys.stdout)
        with output, self._target() as target:
            if self.ranks:
                result = ranks.profile_ranks(lambda: self._loader(target), loop, self.ranks)
            else:
                result = self._measure(self._loader(target), loop)
        about: Figures = {"target": self.target or _GENERATED, "generated": self.target is None}
        result.figures = figures = about | result.figures
        if self.as_json:
            click.echo(json.dumps(figures, indent=2))
        else:
            report.echo(report.lines_of(of_profile(figures, report.MOST_LISTED))[1:])
        for path, write in ((self.html, write_page), (self.trace, exports.write_trace)):
            if path:
                write(result, path)
                click.echo(printable(f"Wrote {path}"), err=True)
        return bool(figures["interrupted"])

    @contextlib.contextmanager
    def _target(self) -> Iterator[str]:
        if self.target is not None:
            yield self.target
            return
        with tempfile.TemporaryDirectory(prefix="generated-cifar-") as folder:
            targets.write_random_cifar(Path(folder))
            yield folder

    def _loader(self, target: str) -> Loader:
        is_data = targets.is_data_path(target)
        if self.raw and not is_data:
            raise click.UsageError("--raw is for data paths; a pipeline has its own transforms")
        found = targets.load_target(target)
        if is_data and isinstance(found, Dataset):
            found = found.shard() if self.ranks else found
            return targets.training_pipeline(found, self.batch_size or _DEFAULT_BATCH, not self.raw)
        data = sys.modules.get("torch.utils.data")
        if data and isinstance(found, data.Dataset):
            from mploader.loader import DataLoader

            shuffle = not isinstance(found, data.IterableDataset)
            found = DataLoader(
                found, self.batch_size or _DEFAULT_BATCH, shuffle, num_workers="auto"
            )
        elif not isinstance(found, Iterable):
            raise TypeError(f"{target} gave {found!r:.80}, which is not a pipeline or a loader")
        elif self.batch_size:
            raise click.UsageError("--batch-size is for data paths and torch Datasets")
        return self._adjusted(found)

    def _adjusted(self, loader: Loader) -> Loader:
        if (pipeline := pipeline_of(loader)) is not None:
            for step in pipeline._lineage() if self.workers is not None else ():
                step._workers = None  # so that the setting counts
            return loader
        if self.executor != "auto":
            raise click.UsageError("--executor is for pipelines")
        if self.on_error and not hasattr(loader, "bad_samples"):
            raise click.UsageError("--on-error needs a pipeline or mploader's DataLoader")
        if self.workers is None and self.start_method is None:
            return loader
        if not is_torch_loader(loader):
            raise click.UsageError("--workers and --start-method need a pipeline or a DataLoader")
        workers = loader.num_workers if self.workers is None else self.workers
        loader = variants.with_workers(loader, workers)
        if self.start_method and workers:
            loader.multiprocessing_context = multiprocessing.get_context(self.start_method)
        return loader

    def _measure(self, loader: Loader, loop: Loop) -> Measurement:
        if self.sweep:
            sweep.check(loader)
        if self.against and (pipeline_of(loader) is not None or not is_torch_loader(loader)):
            raise click.UsageError("--against torch needs a torch Dataset, or a DataLoader of one")
        with progress.task("starting", total=1) as task:
            result = measure.profile(loader, loop, task.update)
            variants.release(loader)
            result.figures["pipeline"] = variants.describe(loader)
            try:
                self._try_others(loader, loop, result.figures, task.update)
            except KeyboardInterrupt:
                result.figures["interrupted"] = True
        return result

    def _try_others(self, loader: Loader, loop: Loop, figures: Figures, show: Progress) -> None:
        seconds = self.trial_seconds or min(self.seconds or figures["seconds"], _TRIAL_SECONDS)
        loop = dataclasses.replace(loop, seconds=seconds, epochs=None)
        tried: list[Advice] = []
        try:
            if self.against and is_torch_loader(loader) and not figures["interrupted"]:
                from mploader.profiling.against import against_torch

                found = figures["against"] = against_torch(loader, loop, show)
                figures["interrupted"] = found["interrupted"]
                _drop_advice(figures, "engine")
                if found["same_batches"] and not hasattr(loader, "fuse"):
                    tried.append(
                        _measured(advice.OUR_ENGINE, found["ratio"], {"engine": "mploader"})
                    )
            if self.sweep and not figures["interrupted"]:
                best = figures["sweep"] = sweep.sweep(loader, loop, show)
                figures["interrupted"] = best["interrupted"]
                _drop_advice(figures, "workers", "persistent_workers", "executor")
                setting: Change = {"workers": best["best"]["workers"]}
                tried.append(_measured(f"Set {best['arguments']}", best["speedup"], setting))
            if not self.no_trials and not figures["interrupted"]:
                figures["advice"] = trials.measured(loader, figures["advice"], loop, show)
        finally:
            figures["advice"] = advice.ranked(figures["advice"] + tried)


def _drop_advice(figures: Figures, *settings: str) -> None:
    """What has been tried replaces what was only bounded."""
    figures["advice"] = [a for a in figures["advice"] if a["setting"].keys().isdisjoint(settings)]


def _measured(change: str, speedup: float, setting: Change) -> Advice:
    return Advice(change=change, speedup=speedup, measured=True, setting=setting)
