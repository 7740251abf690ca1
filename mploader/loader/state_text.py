"""Writes a loader's state as one text, which JSON and ``torch.distributed.checkpoint`` keep whole.

The latter loads only the keys that a fresh loader's state has, and keeps one rank's value of each.
So a state has the same keys at every step, and one of its own for each rank.
"""

from __future__ import annotations

import base64
import copy
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mploader.engine.checkpoint import LOADER, VERSION, State

_TEXT_VERSION = 2  # version 1 is the nested form, which is also the one inside the text
_RANK = "rank "
_COLLECTIONS = {"tuple": tuple, "set": set}


def packed(state: State) -> State:
    """Objects of the user's own classes stay beside the text, for the checkpoint to pickle."""
    objects: list[object] = []
    text = json.dumps(_encoded(state, objects), separators=(",", ":"))
    value = (text, *objects) if objects else text
    return {LOADER.key: _TEXT_VERSION, f"{_RANK}{state['rank']}": value}


def unpacked(state: State, rank: int) -> State:
    """The nested form: this rank's, or else another's. Any other state is returned as it is."""
    if not isinstance(state, Mapping) or (version := state.get(LOADER.key)) in (None, VERSION):
        return state
    if version != _TEXT_VERSION:
        raise ValueError(f"the state has version {version!r}, and we read up to {_TEXT_VERSION}")
    values = [state[key] for key in state if str(key).startswith(_RANK)]
    if not values:
        raise ValueError(f"the state has lost its key '{_RANK}{rank}'")
    value = state.get(f"{_RANK}{rank}", values[0])
    text, *objects = [value] if isinstance(value, str) else value
    try:
        return json.loads(text, object_hook=lambda tagged: _decoded(tagged, objects))
    except json.JSONDecodeError as error:
        raise ValueError(f"the state's text is damaged: {error}") from None


def _encoded(value: Any, objects: list[object]) -> object:
    """What JSON has no form for becomes a dict whose one key names its type."""
    kind = type(value)
    if value is None or kind in (str, int, bool, float):
        return value
    if kind is list:
        return [_encoded(item, objects) for item in value]
    if kind is dict:
        return {"dict": [_encoded(list(pair), objects) for pair in value.items()]}
    if kind in _COLLECTIONS.values():
        return {kind.__name__: _encoded(list(value), objects)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    file = io.BytesIO()
    if kind is torch.Tensor:
        torch.save(value.clone(), file)  # a view would bring all of its storage
        return {"tensor": _encoded(file.getvalue(), objects)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmM":
        np.save(file, value)
        return {"array" if kind is np.ndarray else "scalar": _encoded(file.getvalue(), objects)}
    objects.append(copy.deepcopy(value))
    return {"object": len(objects) - 1}


def _decoded(tagged: dict[str, Any], objects: list[object]) -> object:
    """Rebuild a tagged value.

    Nothing here unpickles, or a state would get code past ``weights_only=True``.
    """
    ((kind, content),) = tagged.items()
    match kind:
        case "dict":
            return dict(content)
        case "bytes":
            return base64.b64decode(content)
        case "tensor":
            return torch.load(io.BytesIO(content), weights_only=True)
        case "array" | "scalar":
            array = np.load(io.BytesIO(content))
            return array if kind == "array" else array[()]
        case "object":
            return objects[content]
    return _COLLECTIONS[kind](content)
