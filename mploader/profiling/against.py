"""One loader on our engine and on torch's: the same batches, and how much sooner."""

from __future__ import annotations

import hashlib
import itertools
import random
import statistics
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import DataLoader

from mploader.loader.epoch_progress import fuses
from mploader.profiling import variants
from mploader.profiling.figures import AgainstFigures
from mploader.profiling.measure import Loop, Progress, trial

_ENGINES = ("mploader", "torch")
_COMPARED_BATCHES = 16
_ROUNDS = 3


def against_torch(
    loader: DataLoader[object], loop: Loop, progress: Progress | None = None
) -> AgainstFigures:
    """The engines take turns, so that a change in the machine's speed falls on both."""
    ours, theirs = (_first_batches(loader, engine) for engine in _ENGINES)
    pairs = itertools.zip_longest(ours, theirs)
    differing = next((number for number, (a, b) in enumerate(pairs) if a != b), None)
    note = None
    if differing is not None and fuses(loader):
        note = "fuse=True draws its own random numbers"
    elif differing is not None and theirs != _first_batches(loader, "torch"):
        note = (
            "two runs of torch's differ too, so something in the dataset does not follow the seed"
        )

    rates: dict[str, list[float]] = {engine: [] for engine in _ENGINES}
    interrupted = False
    try:
        for turn, engine in enumerate(_ENGINES * _ROUNDS):
            if progress:
                progress(turn / (2 * _ROUNDS), f"timing {engine}")
            rates[engine].append(trial(variants.copied(loader, engine), loop, loader.num_workers))
    except KeyboardInterrupt:
        if not rates["torch"]:
            raise
        interrupted = True
    ratios = [a / b for a, b in zip(rates["mploader"], rates["torch"], strict=False)]
    return {
        "same_batches": differing is None,
        "batches_compared": min(len(ours), len(theirs)),
        "first_difference": differing,
        "note": note,
        "samples_per_s": {engine: statistics.median(rates[engine]) for engine in _ENGINES},
        "ratio": statistics.median(ratios),
        "ratio_min": min(ratios),
        "ratio_max": max(ratios),
        "rounds": len(ratios),
        "interrupted": interrupted,
    }


def _first_batches(loader: DataLoader[object], engine: str) -> list[object]:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    for holder in (loader, *samplers):
        if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
            generator.manual_seed(0)
    twin = variants.copied(loader, engine, in_order=True, persistent_workers=False)
    return [digest(batch) for batch in itertools.islice(twin, _COMPARED_BATCHES)]


def digest(value: object, depth: int = 0) -> object:
    """Equal for batches that have the same structure, types, shapes and bits."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return kind, digest(value.unbind(), depth + 1)
        flat = value.detach().cpu().to_dense().reshape(-1).clone().view(torch.uint8)
        return kind, value.dtype, value.shape, hashlib.sha256(flat.numpy().data).digest()
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, str | bytes | int | float | complex | None) or depth > 16:
        return repr(value)
    if isinstance(value, Mapping):
        return kind, [(key, digest(item, depth + 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | np.ndarray):
        return kind, [digest(item, depth + 1) for item in value]
    if hasattr(value, "__array_interface__"):
        return kind, digest(np.asarray(value))
    state = value.__getstate__()
    return kind, repr(value) if state is None else digest(state, depth + 1)
