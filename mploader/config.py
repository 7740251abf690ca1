"""Process-wide settings, mostly for pipelines. A change takes effect from the next epoch."""

from __future__ import annotations

import dataclasses
import multiprocessing
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mploader import checks
from mploader.declared import Option
from mploader.workers import system

EXECUTORS = ("auto", "processes", "threads", "inline", "ray")
_UNSET_SEED = 5489


class ErrorSamplesMode(Option):
    """What becomes of a sample that cannot be read, decoded or transformed.

    Attributes:
        RETURN: Its error is raised. This is the default.
        REPLACE: A good sample takes its place, which suits training.
        SKIP: It is left out, which suits evaluation and export.

    Example:
        >>> ml.config.set_error_samples_mode(ml.config.ErrorSamplesMode.REPLACE)
        >>> len(list(ml.NumpySlicesDataset({"n": ["1", "two", "3"]}).map(int)))
        3
    """

    RETURN, REPLACE, SKIP = range(3)


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """One state of the settings. Workers are kept only while it is the ``current()`` one.

    Args:
        seed: What ``set_seed`` was given, or None.
        times_seeded: The calls of ``set_seed`` so far, each of which starts the epochs again.
        workers: The workers of a pipeline that asks for no number, or None for the usable CPUs.
        prefetch: The most blocks that each worker may be ahead.
        executor: The name of the executor that pipelines run on.
        start_method: How worker processes start, or None for the platform's choice.
        callback_timeout: The seconds that ``sync_wait`` waits for another thread.
        stall_warning_s: The seconds on one task after which a worker's stack is logged.
        worker_timeout_s: The seconds that a worker may spend on one block, or None for any.
        restart_workers: Whether dead workers are replaced. With None, only a pipeline's are.
        error_mode: What becomes of a bad sample.
        bad_share: The share of an epoch's samples that may be bad.
        bad_in_a_row: The number of bad samples in a row that is an error.
        prefetch_epochs: Whether pipelines with your code in them begin the next epoch early.
        auto_workers: Whether the usable CPUs overrule the number of workers asked for.
        debug: Whether pipelines run in this process.
        image_kernels: Whether ``DataLoader`` runs Pillow and torchvision calls on our kernels.
        numa: Whether workers are kept on the NUMA node of this rank's GPU.
        shared_memory: Whether pipelines may use shared memory, and so workers.

    Example:
        >>> ml.config.Settings(workers=3).workers_for(None)
        3
    """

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
    image_kernels: bool = True
    numa: bool = True
    shared_memory: bool = True

    def workers_for(self, asked: int | None) -> int | None:
        """Return the number of workers that a pipeline gets. None leaves it to the machine.

        Args:
            asked: The number that the pipeline asked for, or None.
        """
        if self.debug or not self.shared_memory or asked == 0:
            return 0
        return None if self.auto_workers else self.workers if asked is None else asked


_settings = Settings()


def current() -> Settings:
    """Return the ``Settings`` in force.

    Example:
        >>> ml.config.set_prefetch_size(8)
        >>> ml.config.current().prefetch
        8
    """
    return _settings


def change(**changes: Any) -> None:
    """Replace the settings, unchecked. Even with no changes, it retires all idle workers.

    Args:
        **changes: New values for fields of ``Settings``.

    Example:
        >>> ml.config.change(prefetch=8)
        >>> ml.config.get_prefetch_size()
        8
    """
    global _settings
    _settings = dataclasses.replace(_settings, **changes)


def set_seed(seed: int) -> None:
    """Make pipelines reproducible, and count their epochs from 0 again.

    As in MindSpore, it also seeds ``random`` and ``numpy.random``. A sharded pipeline keeps its
    count of epochs, and its order follows the shards' own seed.

    Args:
        seed: A number from 0 to 2**32 - 1.

    Example:
        >>> def first_epoch():
        ...     ml.config.set_seed(7)
        ...     return [int(n) for (n,) in ml.NumpySlicesDataset({"n": range(100)})]
        >>> first_epoch() == first_epoch()
        True
    """
    seed = checks.integer("seed", seed, 0, 2**32 - 1)
    change(seed=seed, times_seeded=_settings.times_seeded + 1)
    random.seed(seed)
    np.random.seed(seed)


def get_seed() -> int:
    """Return the seed that was set. Until one is, it gives 5489 and each pipeline draws its own.

    Example:
        >>> ml.config.set_seed(7)
        >>> ml.config.get_seed()
        7
    """
    return _UNSET_SEED if _settings.seed is None else _settings.seed


def set_num_parallel_workers(num: int | None) -> None:
    """Set the workers of pipelines that do not ask for a number.

    Args:
        num: The number of workers. With 0 pipelines run in this process, and with None, the
            default, there is one for each usable CPU.

    Example:
        >>> ml.config.set_num_parallel_workers(2)
        >>> ml.config.get_num_parallel_workers()
        2
    """
    change(workers=checks.workers("num", num))


def get_num_parallel_workers() -> int:
    """Return the number of workers that was set, or else that of the usable CPUs.

    Example:
        >>> ml.config.set_num_parallel_workers(2)
        >>> ml.config.get_num_parallel_workers()
        2
    """
    return system.usable_cpus() if _settings.workers is None else _settings.workers


def set_auto_num_workers(enable: bool) -> None:
    """Let the usable CPUs decide each pipeline's workers, whatever number was asked for.

    Args:
        enable: Whether they decide. A pipeline that asks for 0 still gets none.

    Example:
        >>> ml.config.set_auto_num_workers(True)
        >>> ml.config.get_auto_num_workers()
        True
    """
    change(auto_workers=checks.flag("enable", enable))


def get_auto_num_workers() -> bool:
    """Return whether the usable CPUs overrule the number of workers that a pipeline asks for.

    Example:
        >>> ml.config.get_auto_num_workers()
        False
    """
    return _settings.auto_workers


def set_image_kernels(enable: bool) -> None:
    """Choose whether ``DataLoader`` runs a dataset's Pillow and torchvision calls on our kernels.

    It does by default, and the batches are the same either way. ``fuse=True`` always uses them.

    Args:
        enable: False leaves every call to Pillow and torchvision.

    Example:
        >>> ml.config.set_image_kernels(False)
        >>> ml.config.current().image_kernels
        False
    """
    change(image_kernels=checks.flag("enable", enable))


def set_debug_mode(debug_mode_flag: bool, debug_hook_list: Sequence[object] | None = None) -> None:
    """Run pipelines in this process, where a debugger can stop them, with seed 1 if none is set.

    Args:
        debug_mode_flag: Whether to do so. Turning it off leaves the seed as it is.
        debug_hook_list: MindSpore's hooks, which must be None or empty.

    Raises:
        ValueError: If there are hooks.

    Example:
        >>> ml.config.set_debug_mode(True)
        >>> epoch = list(ml.NumpySlicesDataset([5]).map(lambda n: print("saw", n) or n))
        saw 5
    """
    if debug_hook_list:
        raise ValueError("there are no debug hooks. Put a function that prints into the map.")
    if checks.flag("debug_mode_flag", debug_mode_flag) and _settings.seed is None:
        set_seed(1)
    change(debug=bool(debug_mode_flag))


def get_debug_mode() -> bool:
    """Return whether pipelines run in this process for debugging.

    Example:
        >>> ml.config.get_debug_mode()
        False
    """
    return _settings.debug


def set_prefetch_size(size: int) -> None:
    """Set the most blocks that each worker may be ahead. A block is one or more whole batches.

    Args:
        size: The number of blocks, at least 1. Large blocks lower it to 2.

    Example:
        >>> ml.config.set_prefetch_size(8)
        >>> ml.config.get_prefetch_size()
        8
    """
    change(prefetch=checks.integer("size", size, 1))


def get_prefetch_size() -> int:
    """Return the most blocks that each worker may be ahead.

    Example:
        >>> ml.config.get_prefetch_size()
        4
    """
    return _settings.prefetch


def set_prefetch_epochs(enable: bool) -> None:
    """Let pipelines with your code in them keep their workers, and begin the next epoch early.

    They start again after ``set_epoch``, or a change to your objects. A change to a file that
    native code opens is not seen.

    Args:
        enable: Whether they do. By default they get new workers for each epoch.

    Example:
        >>> ml.config.set_prefetch_epochs(True)
        >>> ml.config.get_prefetch_epochs()
        True
    """
    change(prefetch_epochs=checks.flag("enable", enable))


def get_prefetch_epochs() -> bool:
    """Return whether pipelines with your code in them begin the next epoch early.

    Example:
        >>> ml.config.get_prefetch_epochs()
        False
    """
    return _settings.prefetch_epochs


def set_executor(executor: str) -> None:
    """Choose where pipelines do their work.

    Args:
        executor: "processes", "threads", "inline" for this process, or "ray" for a cluster. The
            default, "auto", is processes unless the work is tiny.

    Example:
        >>> ml.config.set_executor("threads")
        >>> ml.config.get_executor()
        'threads'
    """
    change(executor=checks.choice("executor", executor, EXECUTORS))


def get_executor() -> str:
    """Return the name of the executor that pipelines run on.

    Example:
        >>> ml.config.get_executor()
        'auto'
    """
    return _settings.executor


def set_multiprocessing_start_method(start_method: str | None = "fork") -> None:
    """Choose how a pipeline's worker processes start.

    Args:
        start_method: "fork", "forkserver" or "spawn". The last two need the usual
            ``if __name__ == "__main__":``. With None it is "fork" on Linux, unless the program has
            told ``multiprocessing`` to spawn.

    Example:
        >>> ml.config.set_multiprocessing_start_method("spawn")
        >>> ml.config.get_multiprocessing_start_method()
        'spawn'
    """
    allowed = [*multiprocessing.get_all_start_methods(), None]
    change(start_method=checks.choice("start_method", start_method, allowed))


def get_multiprocessing_start_method() -> str:
    """Return the method that a pipeline would start its workers by.

    Example:
        >>> ml.config.set_multiprocessing_start_method("spawn")
        >>> ml.config.get_multiprocessing_start_method()
        'spawn'
    """
    return system.pipeline_start_method(_settings.start_method)


def set_multiprocessing_timeout_interval(interval: float) -> None:
    """Set when a slow worker's sample and stack are logged, for pipelines and ``DataLoader``.

    Args:
        interval: The seconds on one task before the first warning, at least 0.1.

    Example:
        >>> ml.config.set_multiprocessing_timeout_interval(2.5)
        >>> ml.config.get_multiprocessing_timeout_interval()
        2.5
    """
    change(stall_warning_s=checks.number("interval", interval, 0.1))


def get_multiprocessing_timeout_interval() -> float:
    """Return the seconds on one task after which a worker's sample and stack are logged.

    Example:
        >>> ml.config.get_multiprocessing_timeout_interval()
        60
    """
    return _settings.stall_warning_s


def set_worker_timeout(seconds: float | None) -> None:
    """Limit the time that a pipeline's worker process may spend on one block.

    A worker that takes longer is killed, and the loop raises ``WorkerDied``. ``DataLoader`` has
    torch's ``timeout`` instead.

    Args:
        seconds: The limit, at least 0.1, which includes the worker's start. None is no limit.

    Example:
        >>> ml.config.set_worker_timeout(2.5)
        >>> ml.config.get_worker_timeout()
        2.5
    """
    change(worker_timeout_s=None if seconds is None else checks.number("seconds", seconds, 0.1))


def get_worker_timeout() -> float | None:
    """Return the seconds that a pipeline's worker may spend on one block, or None for no limit.

    Example:
        >>> print(ml.config.get_worker_timeout())
        None
    """
    return _settings.worker_timeout_s


def set_restart_workers(restart: bool | None) -> None:
    """Choose whether a worker that dies is replaced, or is a ``WorkerDied`` error.

    Args:
        restart: Whether it is replaced. With None, the default, a pipeline's workers are and a
            loader's are not.

    Example:
        >>> ml.config.set_restart_workers(True)
        >>> ml.config.get_restart_workers()
        True
    """
    change(restart_workers=None if restart is None else checks.flag("restart", restart))


def get_restart_workers() -> bool | None:
    """Return whether dead workers are replaced. None means that only a pipeline's are.

    Example:
        >>> print(ml.config.get_restart_workers())
        None
    """
    return _settings.restart_workers


def set_callback_timeout(timeout: int) -> None:
    """Set how long ``sync_wait`` waits for another thread to call ``sync_update``.

    Args:
        timeout: The whole seconds before it raises, at least 1.

    Example:
        >>> ml.config.set_callback_timeout(5)
        >>> ml.config.get_callback_timeout()
        5
    """
    change(callback_timeout=checks.integer("timeout", timeout, 1))


def get_callback_timeout() -> int:
    """Return the seconds that ``sync_wait`` waits for another thread to call ``sync_update``.

    Example:
        >>> ml.config.get_callback_timeout()
        60
    """
    return _settings.callback_timeout


def set_error_samples_mode(error_samples_mode: ErrorSamplesMode | str) -> None:
    """Choose what becomes of a sample that cannot be read, decoded or transformed.

    It holds for pipelines, and for each ``DataLoader`` that is not given ``on_error``.

    Args:
        error_samples_mode: An ``ErrorSamplesMode``, or its name. ``RETURN`` raises the error, while
            ``REPLACE`` and ``SKIP`` log it and do that to the sample.

    Example:
        >>> ml.config.set_error_samples_mode("skip")
        >>> cells = ml.NumpySlicesDataset({"n": ["1", "two", "3"]}, shuffle=False)
        >>> [int(n) for (n,) in cells.map(int)]
        [1, 3]
    """
    change(error_mode=ErrorSamplesMode(error_samples_mode))


def get_error_samples_mode() -> ErrorSamplesMode:
    """Return what becomes of a sample that cannot be read, decoded or transformed.

    Example:
        >>> ml.config.get_error_samples_mode()
        <ErrorSamplesMode.RETURN: 0>
    """
    return _settings.error_mode


def set_error_samples_limit(share: float | None = None, in_a_row: int | None = None) -> None:
    """Set how many bad samples may be replaced or skipped before they are an error after all.

    Args:
        share: It raises past this share of an epoch's samples, from 0 to 1. None leaves it as it
            is.
        in_a_row: It raises at this many bad samples in a row. None leaves it as it is.

    Example:
        >>> ml.config.set_error_samples_limit(share=0.25)
        >>> ml.config.get_error_samples_limit()
        (0.25, 100)
    """
    share = _settings.bad_share if share is None else checks.number("share", share, 0, 1)
    in_a_row = checks.optional_integer("in_a_row", in_a_row, 1) or _settings.bad_in_a_row
    change(bad_share=share, bad_in_a_row=in_a_row)


def get_error_samples_limit() -> tuple[float, int]:
    """Return the share of an epoch, and the number in a row, that limit bad samples.

    Example:
        >>> ml.config.get_error_samples_limit()
        (0.1, 100)
    """
    return _settings.bad_share, _settings.bad_in_a_row


def set_enable_shared_mem(enable: bool) -> None:
    """Choose whether pipelines use shared memory. It is sized to fit, and is not in /dev/shm.

    Args:
        enable: With False, pipelines run in this process, since workers deliver through it.

    Example:
        >>> ml.config.set_enable_shared_mem(False)
        >>> ml.config.get_enable_shared_mem()
        False
    """
    change(shared_memory=checks.flag("enable", enable))


def get_enable_shared_mem() -> bool:
    """Return whether pipelines use shared memory, and so workers.

    Example:
        >>> ml.config.get_enable_shared_mem()
        True
    """
    return _settings.shared_memory


def set_numa_enable(enable: bool) -> None:
    """Choose whether worker processes stay on the NUMA node of this rank's GPU.

    Args:
        enable: Whether they do, which is the default. It applies once the program has used CUDA,
            and only if that node has a CPU for each worker.

    Example:
        >>> ml.config.set_numa_enable(False)
        >>> ml.config.get_numa_enable()
        False
    """
    change(numa=checks.flag("enable", enable))


def get_numa_enable() -> bool:
    """Return whether worker processes stay on the NUMA node of this rank's GPU.

    Example:
        >>> ml.config.get_numa_enable()
        True
    """
    return _settings.numa


def set_enable_autotune(enable: bool, filepath_prefix: str | None = None) -> None:
    """Accept MindSpore's call that turns its tuning off. Here, blocks size themselves.

    Args:
        enable: It must be False.
        filepath_prefix: Where MindSpore saves what it tuned. With tuning off, nothing is saved.

    Raises:
        ValueError: If ``enable`` is True.

    Example:
        >>> ml.config.set_enable_autotune(False, "autotune")
        >>> ml.config.get_enable_autotune()
        False
    """
    _set_autotune(enable)


def set_iterator_mode(do_copy: bool = False, parallel_convert: bool = False) -> None:
    """Accept MindSpore's choice of how iterators make tensors. Here they have nothing to convert.

    Args:
        do_copy: At either setting, each value is yours to keep and to change.
        parallel_convert: At either setting, values are ready when the workers have written them.

    Example:
        >>> ml.config.set_iterator_mode(do_copy=True, parallel_convert=False)
        >>> next(iter(ml.NumpySlicesDataset([[1, 2]])))[0].flags.writeable
        True
    """
    checks.flag("do_copy", do_copy)
    checks.flag("parallel_convert", parallel_convert)


def _fixed(name: str, value: bool, why: str) -> tuple[Callable[[bool], None], Callable[[], bool]]:
    """The two calls of a MindSpore setting that has one value here."""

    def setter(enable: bool) -> None:
        if checks.flag("enable", enable) != value:
            raise ValueError(f"set_{name}({enable}) cannot apply: {why}. Remove the call.")

    def getter() -> bool:
        return value

    setter.__name__ = setter.__qualname__ = f"set_{name}"
    getter.__name__ = getter.__qualname__ = f"get_{name}"
    setter.__doc__ = f"""Accept MindSpore's setting ``{name}``, which is always {value} here.

    The reason is that {why}.

    Args:
        enable: It must be {value}.

    Raises:
        ValueError: If it is {not value}.

    Example:
        >>> ml.config.set_{name}({value})
        >>> ml.config.get_{name}()
        {value}
    """
    getter.__doc__ = f"""Return {value}, since {why}.

    Example:
        >>> ml.config.get_{name}()
        {value}
    """
    return setter, getter


set_enable_watchdog, get_enable_watchdog = _fixed(
    "enable_watchdog", True, "workers are always watched, with no thread for it"
)
_set_autotune, get_enable_autotune = _fixed(
    "enable_autotune", False, "blocks size themselves, and `mploader profile` tunes the rest"
)
set_auto_offload, get_auto_offload = _fixed(
    "auto_offload", False, "a map is offloaded by its own offload=True"
)


def __dir__() -> list[str]:
    return ["ErrorSamplesMode", *(name for name in globals() if name.startswith(("get_", "set_")))]
