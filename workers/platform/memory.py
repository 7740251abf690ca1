"""How much memory is left, on the machine and within this process's container."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from mploader.workers.platform import cgroups

_FILES = {
    2: ("memory.max", "memory.current", ""),
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available(proc: Path = Path("/proc"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The bytes that can be taken before the kernel must swap or kill."""
    try:
        room = _table(proc / "meminfo")["MemAvailable:"] << 10
    except (OSError, KeyError):  # only Linux tells
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for group, version in cgroups.folders("memory", proc, root):
        limit, usage, prefix = _FILES[version]
        with contextlib.suppress(OSError, ValueError, KeyError):  # absent, or "max"
            free = int((group / limit).read_text()) - int((group / usage).read_text())
            stat = _table(group / "memory.stat")  # cached files count as used, but give way
            room = min(room, free + stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"])
    return max(room, 0)


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
