"""What code that runs inside a ``DataLoader``'s worker can know of that loader."""

from __future__ import annotations

_loader_pass: int | None = None


def loader_pass() -> int | None:
    """In a worker of our ``DataLoader``, the number of its pass under way. Elsewhere, ``None``.

    The first is 0. It is the same in all workers, and follows ``set_epoch`` and a loaded state.
    """
    return _loader_pass


def enter_loader_pass(number: int) -> None:
    """Note a loader's pass in its worker, before any of the user's code runs in that pass."""
    global _loader_pass
    _loader_pass = number
