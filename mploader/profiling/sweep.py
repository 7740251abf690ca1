"""Looks for the quickest setting: first the workers and the executor, and then the prefetch.

One short run may be slow by a third for no reason, so no step builds on a single run.
"""

from __future__ import annotations

import dataclasses
import functools
import statistics

from mploader.profiling import variants
from mploader.profiling.figures import SweepFigures, Trial
from mploader.profiling.measure import Loop, Progress, trial
from mploader.profiling.traits import is_stream, is_torch_loader, pipeline_of
from mploader.profiling.variants import Loader, Setting
from mploader.workers import system

_MOST_WORKERS = 64
_REAL_GAIN = 1.1  # past one worker a CPU, more are tried for as long as they bring this
_AS_GOOD = 0.97  # within this of the best, the setting that takes less memory wins
# A setting runs for a second and a third time if it has ever reached this share of the best.
_STILL_IN = 0.5, 0.85
_CANDIDATES = 4
_USUAL_TRIALS = 20


class _Sweep:
    def __init__(self, loader: Loader, loop: Loop, progress: Progress | None) -> None:
        self.loader, self.loop, self.progress = loader, loop, progress
        self.pipeline = pipeline_of(loader)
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
        return statistics.median(self.rates[setting])

    def ranked(self) -> list[Setting]:
        return sorted(self.rates, key=self.rate, reverse=True)

    def search(self) -> None:
        cpus = min(system.usable_cpus(), _MOST_WORKERS)
        if self.pipeline is None:
            usual, other, depths = Setting(cpus, 2, "persistent"), "processes", (4, 8)
        else:
            usual, other, depths = Setting(cpus, 4), "threads", (2, 8)
        if self.pipeline is None and is_torch_loader(self.loader) and is_stream(self.loader):
            # Another count could repeat the stream's samples, and would only look quicker.
            self.rate(usual := dataclasses.replace(usual, workers=self.loader.num_workers))
        else:
            self._climb(usual)
        if best := next((setting for setting in self.ranked() if setting.workers), None):
            for setting in (best, usual):
                self.rate(dataclasses.replace(setting, executor=other))
        self._compare([usual, *self.ranked()[:_CANDIDATES]])
        if (best := self.choice()).workers:
            self._compare([best, *(dataclasses.replace(best, prefetch=n) for n in depths)])

    def _climb(self, usual: Setting) -> None:
        def rate(workers: int) -> float:
            return self.rate(dataclasses.replace(usual, workers=workers))

        count = usual.workers
        for workers in sorted({0, count, *(1 << power for power in range(count.bit_length()))}):
            rate(workers)
        while count < (more := min(2 * count, _MOST_WORKERS)):
            if rate(more) < _REAL_GAIN * rate(count):
                break
            count = more

    def _compare(self, candidates: list[Setting]) -> None:
        """Try the settings in turn, so that a change in the machine's speed falls on all."""
        candidates = list(dict.fromkeys(candidates))
        for share in _STILL_IN:
            least = share * max(map(self.rate, candidates))
            candidates = [setting for setting in candidates if max(self.rates[setting]) >= least]
            for setting in candidates:
                self.trial(setting)

    def choice(self) -> Setting:
        finalists = [s for s in self.ranked() if len(self.rates[s]) > len(_STILL_IN)]
        finalists = finalists or self.ranked()
        good = [s for s in finalists if self.rate(s) >= _AS_GOOD * self.rate(finalists[0])]
        return min(good, key=lambda setting: (setting.workers, setting.prefetch))


def check(loader: Loader) -> None:
    if pipeline_of(loader) is None and not is_torch_loader(loader):
        raise TypeError(f"a sweep needs a pipeline or a DataLoader, not a {type(loader).__name__}")


def sweep(loader: Loader, loop: Loop, progress: Progress | None = None) -> SweepFigures:
    """Find the best setting, with one ``loop`` for each trial.

    After Ctrl-C it is the best of those that were finished.
    """
    check(loader)
    state, interrupted = _Sweep(loader, loop, progress), False
    as_it_is = functools.partial(trial, loader, loop, getattr(loader, "num_workers", 1))
    present = [as_it_is()]
    try:
        state.search()
        present.append(as_it_is())
    except KeyboardInterrupt:
        if not state.rates:
            raise
        interrupted = True

    def described(setting: Setting) -> Trial:
        return {
            "workers": setting.workers,
            "prefetch": setting.prefetch,
            "executor": setting.executor,
            "samples_per_s": state.rate(setting),
            "runs": len(state.rates[setting]),
        }

    best = state.choice()
    return {
        "trials": [described(setting) for setting in state.rates],
        "best": described(best),
        "present_samples_per_s": max(present),
        "speedup": state.rate(best) / max(present),
        "arguments": best.arguments(loader if state.pipeline is None else state.pipeline),
        "interrupted": interrupted,
    }
