"""What each of an image's 256 levels becomes in a tensor, and the passes that apply that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mploader.imaging import pillow_pixels
from mploader.imaging.pictures import Picture, column_of
from mploader.loader import tensors

Numbers = float | tuple[float, ...]
Arithmetic = list[tuple[str, Numbers]]  # as ``Pixels.compute`` takes it


@dataclass(eq=False, slots=True)
class Table:
    entries: np.ndarray
    dtype: torch.dtype
    kind: type[torch.Tensor]
    is_planar: bool
    arithmetic: Arithmetic | None  # which gives the very same entries, if we know of any

    def tensor(self, picture: Picture, is_planar: bool) -> torch.Tensor:
        channels, height, width = shape = picture.channels, picture.height, picture.width
        strides = (height * width, width, 1) if is_planar else (1, width * channels, channels)
        pixels, out = picture.pixels(), torch.empty_strided(shape, strides, dtype=self.dtype)
        pillow_pixels.look_up_into(pixels, self.entries, is_planar, out.data_ptr())
        out.__class__ = self.kind
        return out

    def view(self, picture: Picture, is_planar: bool) -> torch.Tensor:
        """Return a tensor with gaps between the rows, as a crop has.

        Later steps choose their layout by that.
        """
        wider = self.tensor(picture.crop(0, 0, picture.height, picture.width + 1), is_planar)
        return wider[..., :-1].as_subclass(self.kind)

    def batch(self, pictures: Sequence[Picture]) -> np.ndarray | None:
        """The stack of their tensors, by the pipeline's pass. None unless that is a plain one."""
        if self.arithmetic is None or (images := column_of(pictures)) is None:
            return None
        if type(torch.empty(0).as_subclass(self.kind).unsqueeze(0)) is not torch.Tensor:
            return None  # the user has asked torchvision's classes to last
        if self.dtype.is_floating_point:  # no kernel goes straight to float16
            images = images.cast(np.dtype(np.float32))
        for function, operand in self.arithmetic:
            images = images.compute(function, operand)
        return images.cast(tensors.NUMPY_DTYPES[self.dtype]).to_planar().materialize()
