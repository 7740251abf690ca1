"""Times a loop over a loader, as a training loop would meet it."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import psutil

from mploader import extras
from mploader.device import DeviceIterator, Uploader
from mploader.pipeline.dataset import Dataset
from mploader.profiling import analysis, variants
from mploader.profiling.figures import Figures, MemoryReading
from mploader.profiling.recorder import Record, clock
from mploader.profiling.recording import Recording
from mploader.profiling.traits import batch_size_of, is_torch_loader
from mploader.profiling.variants import Loader
from mploader.tracing import Waits

MOST_ON_PAGE = 20_000  # tasks and waits; a longer run shows its beginning
_TICK_S = 0.25
_MEMORY_SHARE = 0.005  # of the run's time, which reading memory figures may take
_WARM_UP_SHARE = 0.5
_KEPT_WAITS = 1 << 18

Progress = Callable[[float, str], None]  # the fraction that is done, and some words


@dataclass(frozen=True)
class Loop:
    """When to stop, and what to do with each batch."""

    seconds: float | None = None
    epochs: int | None = None
    step_ms: float = 0.0
    device: str | None = None
    # Workers that share CPUs finish together, so a short trial counts whole rounds of batches.
    stride: int = 1
    warm_up_s: float = 0.0  # after the first batch, and left out of the rates


@dataclass
class Measurement:
    figures: Figures
    waits: Waits
    epoch_starts: list[float]  # when each epoch's first batch was asked for
    records: list[Record] = field(default_factory=list)
    sample_names: dict[int, str] = field(default_factory=dict)  # of origins in the first records


class _Counted(NamedTuple):
    samples: int
    batch: object


@dataclass
class _Counting:
    """A ``collate_fn`` of the user's may join its samples, and then only it can count them."""

    func: Callable[..., object]  # under this name, ``step_name`` looks through to it

    def __call__(self, samples: object) -> object:
        count = len(samples) if type(samples) is list else None
        batch = self.func(samples)
        return batch if count is None else _Counted(count, batch)


@contextlib.contextmanager
def _counting(loader: Loader) -> Iterator[None]:
    if not is_torch_loader(loader) or loader.batch_sampler is None:
        yield
        return
    from torch.utils.data import DataLoader, default_collate

    from mploader.loader import DataLoader as OurLoader

    collate, plain_loops = loader.collate_fn, (DataLoader.__iter__, OurLoader.__iter__)
    # A subclass's own loop may look into the batches.
    if collate is default_collate or type(loader).__iter__ not in plain_loops:
        yield
        return
    loader.collate_fn = _Counting(collate)
    try:
        yield
    finally:
        loader.collate_fn = collate
        variants.release(loader)


def leaves(batch: object) -> list[object]:
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple) and batch and not isinstance(batch[0], str):
        return [
            leaf for item in batch for leaf in ([item] if hasattr(item, "shape") else leaves(item))
        ]
    return [batch]


def memory() -> tuple[int, int]:
    """The bytes of this process and its descendants, and how many of those are workers."""
    total, workers, ours = 0, 0, psutil.Process()
    for process in (ours, *ours.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            info = process.memory_full_info()
            total += getattr(info, "pss", info.rss)
            command = " ".join(process.cmdline())
            # A fork server's children share its command line, but are not our own children.
            server = "multiprocessing.forkserver" in command and process.ppid() == ours.pid
            helper = server or "resource_tracker" in command or process.children()
            workers += process is not ours and not helper
    return total, workers


class _MemoryCurve:
    """Full readings are slow, so between them the resident sizes are scaled to the last."""

    def __init__(self) -> None:
        self.points: list[MemoryReading] = []
        self.peak = self.workers = 0
        self._processes: list[psutil.Process] = []
        self._scale = self._next_full = 0.0

    def read(self, at: float, full: bool = False) -> None:
        began = clock()
        if full or began >= self._next_full:
            total, workers = memory()
            self.peak, self.workers = max(self.peak, total), max(self.workers, workers)
            self._processes = []
            self._scale = total / self._resident()
            self._next_full = began + (clock() - began) / _MEMORY_SHARE
        self.points.append({"at_s": at, "mib": self._scale * self._resident() / 2**20})

    def _resident(self) -> int:
        while True:
            if not self._processes:
                ours = psutil.Process()
                self._processes = [ours, *ours.children(recursive=True)]
            try:
                return sum(process.memory_info().rss for process in self._processes)
            except psutil.NoSuchProcess:  # a new epoch has new workers
                self._processes = []


def rows_in(values: list[object], batch_size: int | None) -> int:
    """The samples in a batch. A value that joins them end to end is longer than that."""
    sized = (v for v in values if isinstance(v, Sized) and getattr(v, "ndim", None) != 0)
    lengths = {len(value) for value in sized if not isinstance(value, str | bytes)} - {0}
    if batch_size in lengths:
        return batch_size
    return min(min(lengths, default=1), batch_size or sys.maxsize)


def profile(loader: Loader, loop: Loop, progress: Progress | None = None) -> Measurement:
    """Run ``measure``, and add the stages, the bottleneck and advice."""
    with Recording() as recording:
        result = measure(loader, loop, progress)
    result.figures |= recording.explain(result.waits, result.figures, loader)
    result.figures["bad_samples"] = analysis.passed_over()
    result.records = [r for r in recording.records() if r.start < result.waits.ended]
    result.records.sort(key=lambda record: record.start)
    slowest = {max(r.slow)[1] for r in result.records[:MOST_ON_PAGE] if r.slow}
    locate = recording._locator(0)
    result.sample_names = {origin: locate(origin) for origin in slowest if isinstance(origin, int)}
    return result


def trial(loader: Loader, loop: Loop, workers: int) -> float:
    """Samples a second, in one of several short runs that are to be compared."""
    # New workers must first fault in their memory, which would count against having many.
    loop = replace(loop, stride=max(workers, 1), warm_up_s=_WARM_UP_SHARE * (loop.seconds or 0))
    figures = measure(loader, loop, with_memory=False).figures
    variants.release(loader)
    if figures["interrupted"]:
        raise KeyboardInterrupt
    return figures["samples_per_s"]


def _epochs(loader: Loader, device: str | None) -> Callable[[], Iterator[object]]:
    if device is None:
        return loader.__iter__
    if isinstance(loader, Dataset):
        moved = loader.to_device(device)
        return lambda: _arrived(iter(moved), device)
    uploader = Uploader(device)
    return lambda: _arrived(DeviceIterator(iter(loader), uploader), device)


def _arrived(batches: Iterator[object], device: str) -> Iterator[object]:
    """A step could not begin before its batch is there, so the loop waits for each copy."""
    torch = extras.require("torch", "torch")
    is_cuda = torch.device(device).type == "cuda"
    for batch in batches:
        if is_cuda:
            torch.cuda.current_stream(device).synchronize()
        yield batch


def _is_batched(loader: Loader) -> bool:
    return loader.is_batched() if isinstance(loader, Dataset) else True


def measure(
    loader: Loader, loop: Loop, progress: Progress | None = None, with_memory: bool = True
) -> Measurement:
    """Loop until the time or the epochs are up, or Ctrl-C."""
    with _counting(loader):
        return _measure(loader, loop, progress, with_memory)


def _measure(
    loader: Loader, loop: Loop, progress: Progress | None, with_memory: bool
) -> Measurement:
    waits, batched, begin = Waits(_KEPT_WAITS), _is_batched(loader), _epochs(loader, loop.device)
    curve, size, epoch_starts = _MemoryCurve(), batch_size_of(loader), []
    samples = nbytes = epoch = first_samples = first_bytes = 0
    next_tick = since = 0.0
    warm = over = interrupted = False
    try:
        while not over and epoch != loop.epochs:
            asked, starts = clock(), True
            epoch_starts.append(asked)
            for batch in begin():
                waits.note(asked, now := clock(), starts)
                starts, values = False, leaves(batch)
                if type(batch) is _Counted:
                    samples += batch.samples
                else:
                    samples += rows_in(values, size) if batched else 1
                nbytes += sum(getattr(value, "nbytes", 0) for value in values)
                ends_round = not waits.batches % loop.stride
                if not warm:
                    since, first_samples, first_bytes = now, samples, nbytes
                    warm = ends_round and now - waits.started >= loop.warm_up_s
                over = ends_round and now - since >= (loop.seconds or math.inf)
                if ticks := now >= next_tick:
                    next_tick = now + _TICK_S
                if with_memory and (ticks or over):
                    curve.read(now - waits.began, over)
                if progress and ticks:
                    done = (now - waits.started) / (loop.seconds or math.inf)
                    done = max(done, epoch / (loop.epochs or math.inf))
                    progress(done, f"epoch {epoch + 1}, {samples:,} samples")
                if over:
                    break
                if loop.step_ms:  # our own bookkeeping is part of the step
                    time.sleep(max(now + loop.step_ms / 1e3 - clock(), 0))
                asked = clock()
            else:
                epoch += 1
                # The last step, and the wait for the epoch's end, are the loop's time too.
                if not starts and epoch != loop.epochs:
                    waits.note_end(asked, clock())
            if starts:
                break
    except KeyboardInterrupt:
        if not waits.batches:
            raise
        interrupted = True
    if not waits.batches:
        raise ValueError("the dataset gave no batch")
    if with_memory and not over:
        curve.read(waits.ended - waits.began, full=True)
    figures = cast(Figures, waits.figures())
    if samples == first_samples:
        since, first_samples, first_bytes = waits.began, 0, 0
    if not loop.step_ms:  # what is not waiting is only our own bookkeeping
        figures["wait_share"] = 1.0
    figures |= {
        "seconds": waits.ended - since,
        "samples_per_s": (samples - first_samples) / (waits.ended - since),
        "mb_per_s": (nbytes - first_bytes) / (waits.ended - since) / 1e6,
        "peak_memory_mib": curve.peak / 2**20,
        "memory": curve.points,
        "worker_processes": curve.workers,
        "samples": samples,
        "epochs": epoch,
        "step_ms": loop.step_ms,
        "interrupted": interrupted,
    }
    return Measurement(figures, waits, epoch_starts)
