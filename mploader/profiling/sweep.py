"""Looks for the quickest setting one knob at a time, and then runs the best few again."""

from __future__ import annotations

import dataclasses
import statistics
from typing import Any

from mploader.profiling import variants
from mploader.profiling.measure import Loop, Progress, trial
from mploader.profiling.variants import Setting
from mploader.workers import system

_MOST_WORKERS = 64
_REAL_GAIN = 1.1  # past one worker a CPU, more are tried for as long as they bring this
_AS_GOOD = 0.97  # within this of the best, the setting that takes less memory wins
_FINALISTS = 3
_USUAL_TRIALS = 14


class _Sweep:
    def __init__(self, loader: Any, loop: Loop, progress: Progress | None) -> None:
        self.loader, self.loop, self.progress = loader, loop, progress
        self.pipeline = variants.pipeline_of(loader)
        self.rates: dict[Setting, list[float]] = {}

    def trial(self, setting: Setting) -> None:
        if self.progress:
            done = sum(map(len, self.rates.values())) / _USUAL_TRIALS
            self.progress(min(done, 1), f"trying {setting.workers} workers, {setting.executor}")
        with variants.configured(self.loader, setting) as loader:
            rate = trial(loader, self.loop, setting.workers)
        self.rates.setdefault(setting, []).append(rate)

    def rate(self, setting: Setting) -> float:
        if setting not in self.rates:
            self.trial(setting)
        return statistics.mean(self.rates[setting])

    def ranked(self) -> list[Setting]:
        return sorted(self.rates, key=self.rate, reverse=True)

    def search(self) -> None:
        if self.pipeline is None:
            start, other, depths = Setting(0, 2, "persistent"), "processes", (4, 8)
        else:
            start, other, depths = Setting(0, 4), "threads", (2, 8)
        if self.pipeline is None and variants.is_stream(self.loader):
            # Another count could repeat the stream's samples, and would only look quicker.
            self.rate(dataclasses.replace(start, workers=self.loader.num_workers))
        else:
            self._climb(start)
        if best := next((setting for setting in self.ranked() if setting.workers), None):
            self.rate(dataclasses.replace(best, executor=other))
            best = next(setting for setting in self.ranked() if setting.workers)
            for depth in depths:
                self.rate(dataclasses.replace(best, prefetch=depth))
        for setting in self.ranked()[:_FINALISTS]:
            self.trial(setting)

    def _climb(self, start: Setting) -> None:
        def rate(workers: int) -> float:
            return self.rate(dataclasses.replace(start, workers=workers))

        cpus = min(system.usable_cpus(), _MOST_WORKERS)
        for workers in sorted({0, cpus, *(1 << power for power in range(cpus.bit_length()))}):
            rate(workers)
        while cpus < _MOST_WORKERS and rate(min(2 * cpus, _MOST_WORKERS)) > _REAL_GAIN * rate(cpus):
            cpus = min(2 * cpus, _MOST_WORKERS)

    def choice(self) -> Setting:
        finalists = [s for s in self.ranked() if len(self.rates[s]) > 1] or self.ranked()
        good = [s for s in finalists if self.rate(s) >= _AS_GOOD * self.rate(finalists[0])]
        return min(good, key=lambda setting: (setting.workers, setting.prefetch))


def check(loader: Any) -> None:
    if variants.pipeline_of(loader) is None and not variants.is_torch_loader(loader):
        raise TypeError(f"a sweep needs a pipeline or a DataLoader, not a {type(loader).__name__}")


def sweep(loader: Any, loop: Loop, progress: Progress | None = None) -> dict[str, Any]:
    """Each trial is one ``loop``. After Ctrl-C, the best of those that were finished."""
    check(loader)
    state, interrupted = _Sweep(loader, loop, progress), False
    present = trial(loader, loop, getattr(loader, "num_workers", 1))
    try:
        state.search()
    except KeyboardInterrupt:
        if not state.rates:
            raise
        interrupted = True

    def described(setting: Setting) -> dict[str, Any]:
        runs = len(state.rates[setting])
        return dataclasses.asdict(setting) | {"samples_per_s": state.rate(setting), "runs": runs}

    best = state.choice()
    return {
        "trials": [described(setting) for setting in state.rates],
        "best": described(best),
        "speedup": state.rate(best) / present,
        "arguments": best.arguments(loader if state.pipeline is None else state.pipeline),
        "interrupted": interrupted,
    }
