"""Whether a loader's Pillow and torchvision calls run on our kernels."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader


def why_off(loader: DataLoader[Any]) -> str | None:
    """Why this loader's images were left to Pillow, or None if our kernels took them."""
    return None if getattr(loader, "fuse", False) is True else "fuse=True was not given"
