"""Process-wide settings, mostly for pipelines. A change takes effect from the next epoch."""

from __future__ import annotations

import dataclasses
import multiprocessing
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from mploader import checks
from mploader.declared import Option
from mploader.workers import system

EXECUTORS = ("auto", "processes", "threads", "inline", "ray")
_UNSET_SEED = 5489


class ErrorSamplesMode(Option):
    """What becomes of a sample that cannot be read, decoded or transformed."""

    RETURN, REPLACE, SKIP = range(3)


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
    error_mode: ErrorSamplesMode = ErrorSamplesMode.RETURN
    bad_share: float = 0.1
    bad_in_a_row: int = 100
    prefetch_epochs: bool = False
    auto_workers: bool = False
    debug: bool = False

    def workers_for(self, asked: int | None) -> int | None:
        """The workers of a pipeline that ``asked`` for a number. None leaves it to the machine."""
        if self.debug or asked == 0:
            return 0
        return None if self.auto_workers else self.workers if asked is None else asked


_settings = Settings()


def current() -> Settings:
    """The settings in force."""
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
    change(workers=checks.workers("num", num))


def get_num_parallel_workers() -> int:
    """The number that was set, or else that of the usable CPUs."""
    return system.usable_cpus() if _settings.workers is None else _settings.workers


def set_auto_num_workers(enable: bool) -> None:
    """Let the usable CPUs decide each pipeline's workers, whatever number was asked for."""
    change(auto_workers=checks.flag("enable", enable))


def get_auto_num_workers() -> bool:
    """See ``set_auto_num_workers``."""
    return _settings.auto_workers


def set_debug_mode(debug_mode_flag: bool) -> None:
    """Run pipelines in this process, where a debugger can stop them, with seed 1 if none is set."""
    if checks.flag("debug_mode_flag", debug_mode_flag) and _settings.seed is None:
        set_seed(1)
    change(debug=bool(debug_mode_flag))


def get_debug_mode() -> bool:
    """See ``set_debug_mode``."""
    return _settings.debug


def set_prefetch_size(size: int) -> None:
    """The most blocks that each worker may be ahead. A block is one or more whole batches."""
    change(prefetch=checks.integer("size", size, 1))


def get_prefetch_size() -> int:
    """See ``set_prefetch_size``."""
    return _settings.prefetch


def set_prefetch_epochs(enable: bool) -> None:
    """Let pipelines with your code in them keep their workers, and begin the next epoch early."""
    change(prefetch_epochs=checks.flag("enable", enable))


def get_prefetch_epochs() -> bool:
    """See ``set_prefetch_epochs``."""
    return _settings.prefetch_epochs


def set_executor(executor: str) -> None:
    """Run on "processes", "threads", "inline" or "ray". "auto" is processes unless tiny."""
    change(executor=checks.choice("executor", executor, EXECUTORS))


def get_executor() -> str:
    """See ``set_executor``."""
    return _settings.executor


def set_multiprocessing_start_method(start_method: str | None = "fork") -> None:
    """Start workers by "fork", "forkserver" or "spawn".

    With None it is "fork" on Linux, unless the program has told ``multiprocessing`` to spawn.
    """
    allowed = [*multiprocessing.get_all_start_methods(), None]
    change(start_method=checks.choice("start_method", start_method, allowed))


def get_multiprocessing_start_method() -> str:
    """The method that a pipeline would start its workers by."""
    return system.pipeline_start_method(_settings.start_method)


def set_multiprocessing_timeout_interval(interval: float) -> None:
    """Seconds on one task after which a worker's sample and stack are logged, in both fronts."""
    change(stall_warning_s=checks.number("interval", interval, 0.1))


def get_multiprocessing_timeout_interval() -> float:
    """See ``set_multiprocessing_timeout_interval``."""
    return _settings.stall_warning_s


def set_worker_timeout(seconds: float | None) -> None:
    """Make it an error for a pipeline's worker process to spend longer on one block."""
    change(worker_timeout_s=None if seconds is None else checks.number("seconds", seconds, 0.1))


def get_worker_timeout() -> float | None:
    """See ``set_worker_timeout``."""
    return _settings.worker_timeout_s


def set_restart_workers(restart: bool | None) -> None:
    """Whether dead workers are replaced. With None, a pipeline's are and a loader's are not."""
    change(restart_workers=None if restart is None else checks.flag("restart", restart))


def get_restart_workers() -> bool | None:
    """See ``set_restart_workers``."""
    return _settings.restart_workers


def set_callback_timeout(timeout: int) -> None:
    """Seconds that ``sync_wait`` waits for another thread to call ``sync_update``."""
    change(callback_timeout=checks.integer("timeout", timeout, 1))


def get_callback_timeout() -> int:
    """See ``set_callback_timeout``."""
    return _settings.callback_timeout


def set_error_samples_mode(error_samples_mode: ErrorSamplesMode | str) -> None:
    """Raise a bad sample's error (``RETURN``), or log it and ``REPLACE`` or ``SKIP`` the sample.

    It holds for pipelines, and for each ``DataLoader`` that is not given ``on_error``.
    """
    change(error_mode=ErrorSamplesMode(error_samples_mode))  # type: ignore[arg-type]


def get_error_samples_mode() -> ErrorSamplesMode:
    """See ``set_error_samples_mode``."""
    return _settings.error_mode


def set_error_samples_limit(share: float | None = None, in_a_row: int | None = None) -> None:
    """Raise after all, past this ``share`` of an epoch's samples or at this many ``in_a_row``."""
    share = _settings.bad_share if share is None else checks.number("share", share, 0, 1)
    in_a_row = checks.optional_integer("in_a_row", in_a_row, 1) or _settings.bad_in_a_row
    change(bad_share=share, bad_in_a_row=in_a_row)


def get_error_samples_limit() -> tuple[float, int]:
    """See ``set_error_samples_limit``."""
    return _settings.bad_share, _settings.bad_in_a_row


def _fixed(name: str, value: bool, why: str) -> tuple[Callable[[bool], None], Callable[[], bool]]:
    """The two calls of a MindSpore setting that has one value here."""

    def setter(enable: bool) -> None:
        if checks.flag("enable", enable) != value:
            raise ValueError(f"set_{name}({enable}) cannot apply: {why}. Remove the call.")

    def getter() -> bool:
        return value

    setter.__doc__ = getter.__doc__ = f"Always {value}: {why}."
    return setter, getter


set_enable_shared_mem, get_enable_shared_mem = _fixed(
    "enable_shared_mem", True, "shared memory is sized to fit, and does not use /dev/shm"
)
set_enable_watchdog, get_enable_watchdog = _fixed(
    "enable_watchdog", True, "workers are always watched, with no thread for it"
)
set_enable_autotune, get_enable_autotune = _fixed(
    "enable_autotune", False, "blocks size themselves, and `mploader profile` tunes the rest"
)
set_auto_offload, get_auto_offload = _fixed(
    "auto_offload", False, "a map is offloaded by its own offload=True"
)
set_numa_enable, get_numa_enable = _fixed(
    "numa_enable", False, "workers follow the CPUs that the process is bound to, as by numactl"
)
