"""Tensors of images that are computed when they are stacked, a whole batch in one pass.

Such a tensor has no memory. Any other use computes it alone, and it then becomes the ordinary
tensor that it stood for. So does one that is still held when its batch is done.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mploader.loader import tensors, torch_private

if TYPE_CHECKING:  # Pillow need not be installed
    from mploader.imaging.pictures import Picture
    from mploader.loader.fuse.lookup_table import Table

_WORK, _VALUE = "_mploader_work", "_mploader_value"


class PendingTensor(torch.Tensor):
    """Python's calls reach ``__torch_function__``, and those from C++ ``__torch_dispatch__``."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        is_plain_stack = func is torch.stack and args[1:] in ((), (0,)) and not kwargs
        if is_plain_stack and (batch := stacked(args[0])) is not None:
            return tensors.from_array(batch)
        args, kwargs = all_settled((args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        args, kwargs = torch_private.map_leaves(PendingTensor, _value, (args, kwargs or {}))
        return func(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        """Torch asks neither of those about this."""
        return settled(self).as_subclass(cls)


@functools.cache
def _standing_for(kind: type[torch.Tensor]) -> type[PendingTensor]:
    return PendingTensor if kind is torch.Tensor else type(kind.__name__, (PendingTensor, kind), {})


class PendingTensors:
    """Those of one reader. The results of a table in ``used_early`` are not worth putting off."""

    def __init__(self) -> None:
        self.used_early: set[Table] = set()
        self.alive: dict[int, weakref.ref[PendingTensor]] = {}
        self.lock = threading.RLock()

    def tensor(self, table: Table, picture: Picture) -> PendingTensor:
        shape = picture.channels, picture.height, picture.width
        made = torch_private.tensor_without_memory(_standing_for(table.kind), shape, table.dtype)
        made.__dict__[_WORK] = table, picture, self
        self.alive[id(made)] = weakref.ref(made)
        return made

    def settle(self) -> None:
        """Computes those that anything still holds."""
        held = [tensor for ref in list(self.alive.values()) if (tensor := ref()) is not None]
        self.alive.clear()
        for tensor in held:
            settled(tensor)


def _value(tensor: torch.Tensor) -> torch.Tensor:
    if (work := vars(tensor).get(_WORK)) is None:  # it was met twice, and is ordinary by now
        return tensor
    table, picture, owner = work
    with owner.lock:
        if _VALUE not in (fields := vars(tensor)) and _WORK in fields:
            owner.used_early.add(table)
            fields[_VALUE] = table.tensor(picture, True)
        value: torch.Tensor = fields.get(_VALUE, tensor)
    return value


def settled(value: Any) -> Any:
    """The value, computed if it is a pending tensor."""
    if not isinstance(value, PendingTensor) or (work := vars(value).get(_WORK)) is None:
        return value
    with work[2].lock:
        if (real := _value(value)) is value:
            return value
        work[2].alive.pop(id(value), None)
        with contextlib.suppress(RuntimeError):  # if torch holds it too, it goes on standing in
            torch_private.swap_tensors(value, real)
            del vars(real)[_WORK], vars(real)[_VALUE]
            vars(value).update(vars(real))
            return value
    return real


def all_settled(values: Any) -> Any:
    return torch_private.map_leaves(PendingTensor, settled, values)


def stacked(values: Sequence[object]) -> np.ndarray | None:
    """The batch of these, if they are all pending and alike."""
    try:
        fields = list(map(vars, values))
        tables, pictures, _ = zip(*[each[_WORK] for each in fields], strict=True)
    except (KeyError, TypeError):
        return None
    if len(set(tables)) > 1 or any(_VALUE in each for each in fields):
        return None
    batch: np.ndarray | None = tables[0].batch(pictures)
    return batch
