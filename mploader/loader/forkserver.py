"""Has multiprocessing's fork server import torch once, in place of every worker in every epoch."""

from __future__ import annotations

import multiprocessing.forkserver
import os
import sys
from importlib.machinery import PathFinder

_HOOK = "mploader.loader.forkserver_hook"


def preload() -> None:
    """It has no effect on a server that is running, and keeps the modules that the user chose.

    Other libraries are left out: importing one might start CUDA, which no fork could then use.
    """
    chosen = multiprocessing.forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
    if _HOOK not in chosen and not any(map(_is_ambiguous, ("mploader", "numpy", "torch"))):
        multiprocessing.forkserver.set_forkserver_preload([*chosen, _HOOK])


def _is_ambiguous(package: str) -> bool:
    """Whether the server may find another copy, since it may ignore changes to ``sys.path``."""
    specs = (PathFinder.find_spec(package, [folder]) for folder in sys.path)
    return len({os.path.realpath(spec.origin) for spec in specs if spec and spec.origin}) > 1
