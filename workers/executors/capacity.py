"""How many workers the machine has room for. Results do not depend on their number."""

from __future__ import annotations

import functools
import resource

from mploader import ranks
from mploader.workers import system
from mploader.workers.executors.base import WORKER_BYTES, log
from mploader.workers.platform import memory

_SHARE = 0.5  # of what is free; the rest is the training's
_DESCRIPTORS = 4
_COPIED_BY_FORK = 1 / 32  # of our memory: page tables, and the pages that a worker writes to


def affordable(wanted: int, start_method: str | None) -> int:
    """``wanted`` workers, or as many as fit, which is at least one for each usable CPU.

    With no ``start_method`` they are threads.
    """
    if wanted <= (cpus := system.usable_cpus()):
        return wanted
    import psutil  # few runs come here

    ours, each = psutil.Process(), WORKER_BYTES
    room = {}
    if start_method:
        each += int(ours.memory_info().rss * (_COPIED_BY_FORK if start_method == "fork" else 1))
        if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
            room["`ulimit -n`"] = (limit - ours.num_fds()) / _DESCRIPTORS
    room["the free memory"] = memory.available() / ranks.local_count() / each
    scarcest = min(room, key=room.__getitem__)
    fitting = max(int(room[scarcest] * _SHARE), cpus)
    if fitting < wanted:
        _say_once(wanted, scarcest)
    return min(fitting, wanted)


@functools.cache
def _say_once(wanted: int, scarcest: str) -> None:
    log.warning("mploader: %s has no room for %d workers, so fewer are used", scarcest, wanted)
