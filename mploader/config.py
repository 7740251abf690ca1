"""Process-wide settings for pipelines. A change takes effect at the start of the next epoch."""

from __future__ import annotations

import dataclasses
import multiprocessing
import random
from typing import Any

import numpy as np

from mploader import checks
from mploader.workers import system

EXECUTORS = ("auto", "processes", "threads", "inline", "ray")
_UNSET_SEED = 5489


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """One state of the settings. Workers are kept only while it is the ``current()`` one."""

    seed: int | None = None
    times_seeded: int = 0
    workers: int | None = None
    prefetch: int = 4
    executor: str = "auto"
    start_method: str | None = None
    callback_timeout: int = 60
    stall_warning_s: float = 60
    worker_timeout_s: float | None = None
    restart_workers: bool | None = None


_settings = Settings()


def current() -> Settings:
    return _settings


def change(**changes: Any) -> None:
    """Replace the settings. Even with no changes, this retires every idle pool of workers."""
    global _settings
    _settings = dataclasses.replace(_settings, **changes)


def set_seed(seed: int) -> None:
    """Make pipelines reproducible, and count their epochs from 0 again.

    As in MindSpore, it also seeds ``random`` and ``numpy.random``.
    """
    seed = checks.integer("seed", seed, 0, 2**32 - 1)
    change(seed=seed, times_seeded=_settings.times_seeded + 1)
    random.seed(seed)
    np.random.seed(seed)


def get_seed() -> int:
    """The seed that was set. Until one is, this gives 5489 and each pipeline draws its own."""
    return _UNSET_SEED if _settings.seed is None else _settings.seed


def set_num_parallel_workers(num: int | None) -> None:
    """Workers for pipelines that do not ask for a number: 0 for none, None for one a usable CPU."""
    change(workers=checks.optional_integer("num", num))


def get_num_parallel_workers() -> int:
    return system.usable_cpus() if _settings.workers is None else _settings.workers


def set_prefetch_size(size: int) -> None:
    """The most blocks that each worker may be ahead. A block is one or more whole batches."""
    change(prefetch=checks.integer("size", size, 1))


def get_prefetch_size() -> int:
    return _settings.prefetch


def set_executor(executor: str) -> None:
    """Run on "processes", "threads", "inline" or "ray". "auto" is processes unless tiny."""
    change(executor=checks.choice("executor", executor, EXECUTORS))


def get_executor() -> str:
    return _settings.executor


def set_multiprocessing_start_method(start_method: str | None = "fork") -> None:
    """Start workers by "fork", "forkserver" or "spawn", or with None as Python does."""
    allowed = [*multiprocessing.get_all_start_methods(), None]
    change(start_method=checks.choice("start_method", start_method, allowed))


def get_multiprocessing_start_method() -> str:
    return system.start_method(_settings.start_method)


def set_multiprocessing_timeout_interval(interval: float) -> None:
    """Seconds on one task after which a worker's sample and stack are logged, in both fronts."""
    change(stall_warning_s=checks.number("interval", interval, 0.1))


def get_multiprocessing_timeout_interval() -> float:
    return _settings.stall_warning_s


def set_worker_timeout(seconds: float | None) -> None:
    """Make it an error for a pipeline's worker process to spend longer on one block."""
    change(worker_timeout_s=None if seconds is None else checks.number("seconds", seconds, 0.1))


def get_worker_timeout() -> float | None:
    return _settings.worker_timeout_s


def set_restart_workers(restart: bool | None) -> None:
    """Whether dead workers are replaced. With None, a pipeline's are and a loader's are not."""
    change(restart_workers=None if restart is None else checks.flag("restart", restart))


def get_restart_workers() -> bool | None:
    return _settings.restart_workers


def set_callback_timeout(timeout: int) -> None:
    """Seconds that ``sync_wait`` waits for another thread to call ``sync_update``."""
    change(callback_timeout=checks.integer("timeout", timeout, 1))


def get_callback_timeout() -> int:
    return _settings.callback_timeout
