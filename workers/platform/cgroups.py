"""Finds the control groups whose limits apply to this process, in either version of cgroups."""

from __future__ import annotations

import contextlib
from pathlib import Path


def folders(controller: str, proc: Path, root: Path) -> list[tuple[Path, int]]:
    """The folders of our group and of all above it, each with its version. Some may not exist.

    A container sees its own group at the root, whatever path ``proc`` gives for it.
    """
    roots = {2: root, 1: root / controller}
    found = [(folder, version) for version, folder in roots.items()]
    with contextlib.suppress(OSError):
        for line in (proc / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                version, own = 1 if controllers else 2, Path(path.lstrip("/"))
                found += [(roots[version] / group, version) for group in (own, *own.parents[:-1])]
    return found
