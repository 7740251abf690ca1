"""Names one of a dataset's samples for an error or a report."""

from __future__ import annotations

import contextlib
import os
import reprlib
from typing import Any

from torch.utils.data import ConcatDataset, Subset

_PATH_LISTS = ("samples", "imgs", "images", "files", "paths", "filenames", "image_paths", "items")


def locate(dataset: Any, key: Any) -> tuple[str | None, str]:
    """A sample's path, if the dataset lists them under a usual name, and how to name it."""
    shown = int(key) if hasattr(key, "__index__") and not getattr(key, "ndim", 0) else key
    where = f"index {reprlib.repr(shown)} of {type(dataset).__name__}"
    with contextlib.suppress(LookupError, TypeError, StopIteration):
        while isinstance(dataset, Subset | ConcatDataset):
            dataset, key = _beneath(dataset, key)
    for name in _PATH_LISTS:
        with contextlib.suppress(LookupError, TypeError):
            if isinstance(listed := vars(dataset)[name], list | tuple):
                item = listed[key][0] if isinstance(listed[key], list | tuple) else listed[key]
                path = os.fsdecode(item if isinstance(item, str | os.PathLike) else None)[:500]  # type: ignore[arg-type]
                return path, f"{path} ({where})"
    return None, where


def _beneath(dataset: Any, key: Any) -> tuple[Any, Any]:
    if isinstance(dataset, Subset):
        return dataset.dataset, dataset.indices[key]
    parts = zip(dataset.datasets, [0, *dataset.cumulative_sizes], strict=False)
    return next((part, key - start) for part, start in parts if key - start < len(part))
