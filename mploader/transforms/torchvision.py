"""Lets torchvision's transforms act on arrays, which its v2 ones would pass through unchanged."""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mploader import extras
from mploader.declared import name_of
from mploader.imaging.pixels import USUAL_CHANNELS

_CONTAINERS = {"Compose", "RandomApply", "RandomChoice", "RandomOrder"}
_FROM_ARRAYS = {"ToImage", "ToPILImage", "ToTensor"}  # which read them as (H, W, C)
_TAKE_ANYTHING = {"Identity", "Lambda"}
_GIVE_TENSORS = {"ImageClassification", "ObjectDetection", "PILToTensor", "SemanticSegmentation"}
_GIVE_TENSORS |= {"ToPureTensor", "VideoClassification"}
_MOVES = re.compile("Affine|Aug|Classif|Crop|Elastic|Flip|Pad|Perspective|Rotat|Scale|[sS]ize|Zoom")


def _kind(step: object) -> str | None:
    """Return the name of the torchvision class that ``step`` is an instance of, if any."""
    for kind in type(step).__mro__:
        if kind.__module__.startswith("torchvision.transforms"):
            return kind.__name__
    return None


def _is_sequential(step: object) -> bool:
    return type(step) is getattr(sys.modules.get("torch.nn"), "Sequential", None)


def _inside(step: Any) -> Sequence[Callable[..., object]]:
    if _is_sequential(step):
        return list(step)
    return list(step.transforms) if _kind(step) in _CONTAINERS else []


def _kinds(step: object) -> list[str]:
    own = [kind] if (kind := _kind(step)) else []
    return own + [kind for part in _inside(step) for kind in _kinds(part)]


def adapted(function: Callable[..., object]) -> Callable[..., object]:
    """Wrap ``function`` to take arrays if it is made of torchvision's transforms."""
    return OnArrays(function) if _kinds(function) else function


class OnArrays:
    """Gives each step an array as a tensor, and gives back its result in the array's layout.

    Tensors, Pillow's images, and arrays for steps that take them are passed on as they are.
    """

    def __init__(self, transform: Callable[..., object]) -> None:
        self.transform, self.__name__ = transform, name_of(transform)

    @property
    def moves_pixels(self) -> bool:
        return any(map(_MOVES.search, _kinds(self.transform)))

    def __call__(self, *values: object) -> object:
        return _call(self.transform, *values)


def _call(step: Any, *values: object) -> object:
    kind = _kind(step)
    if _is_sequential(step):
        return functools.reduce(lambda value, part: _call(part, value), step, *values)
    if kind in _CONTAINERS:
        twin = copy.copy(step)
        vars(twin)["transforms"] = [functools.partial(_call, part) for part in step.transforms]
        return twin(*values)
    if kind is None or kind in _TAKE_ANYTHING:
        return step(*values)
    if kind in _FROM_ARRAYS:
        for value in values:
            if isinstance(value, np.ndarray) and value.ndim == 3:
                first, _, last = value.shape
                if first <= USUAL_CHANNELS < last and first != value.shape[1]:
                    raise ValueError(
                        f"{kind} reads an array as (height, width, channels), but this one has "
                        f"the shape {value.shape}. Use torch.from_numpy in its place."
                    )
        return step(*values)
    takes_arrays = np.ndarray in getattr(step, "_transformed_types", ())
    if takes_arrays or not any(isinstance(v, (np.ndarray, dict, list, tuple)) for v in values):
        return step(*values)
    return _through_tensors(step, kind, values)


def _through_tensors(step: Any, kind: str, values: tuple[object, ...]) -> object:
    torch, trees = extras.require("torch", "torch"), extras.require("torch.utils._pytree", "torch")
    leaves, structure = trees.tree_flatten(values)
    images = [n for n, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray) and leaf.ndim > 1]
    theirs = torch.Tensor, sys.modules["PIL.Image"].Image
    has_theirs = any(isinstance(leaf, theirs) for leaf in leaves)
    if has_theirs and not images:
        return step(*values)
    shapes = [leaf.shape for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.ndim]
    if has_theirs or not images or len(shapes) > 1:
        raise TypeError(
            f"torchvision's {kind} can be given one image as an array, but it cannot tell what "
            f"arrays of the shapes {shapes} are. Decode the image first, or put a function before "
            "it that wraps each as a tv_tensors.Image, Mask or BoundingBoxes."
        )
    array = leaves[images[0]]
    last = array.ndim > 2 and _has_channels_last(kind, array.shape)
    planes = array[None] if array.ndim == 2 else np.moveaxis(array, -1, -3) if last else array
    leaves[images[0]] = torch.from_numpy(np.array(planes, order="C"))
    result = step(*trees.tree_unflatten(leaves, structure))
    if kind in _GIVE_TENSORS:
        return result

    def as_it_came(tensor: Any) -> object:
        if tensor.ndim != planes.ndim:
            return tensor
        if array.ndim == 2 and len(tensor) == 1:
            return tensor[0].numpy()
        return (tensor.movedim(-3, -1) if last or array.ndim == 2 else tensor).contiguous().numpy()

    return trees.tree_map_only(torch.Tensor, as_it_came, result)


def _has_channels_last(kind: str, shape: tuple[int, ...]) -> bool:
    if (shape[-3] <= USUAL_CHANNELS) == (shape[-1] <= USUAL_CHANNELS):
        raise ValueError(
            f"torchvision's {kind} cannot tell where the channels of an array of shape {shape} "
            "are. Put v2.ToImage() before it if they are last, or torch.from_numpy if first."
        )
    return shape[-1] <= USUAL_CHANNELS
