"""Conversions between grey, RGB and BGR."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from mploader import checks
from mploader.columns.columns import Column
from mploader.declared import Option
from mploader.imaging.resampling import opencv
from mploader.randomness.draws import Draws
from mploader.transforms.forms import Form, Layout
from mploader.vision.base import BlockTransform
from mploader.workers.transport import slots


class ConvertMode(Option):
    """The conversions of ``ConvertColor`` between grey, RGB and BGR, by OpenCV's names.

    A name is ``COLOR_``, the order of the channels before, ``2``, and the order after. A is alpha.

    Example:
        >>> vision.ConvertColor(vision.ConvertMode.COLOR_RGB2RGBA)(np.uint8([[[1, 2, 3]]])).tolist()
        [[[1, 2, 3, 255]]]
    """

    COLOR_BGR2BGRA = COLOR_RGB2RGBA = 0
    COLOR_BGRA2BGR = COLOR_RGBA2RGB = 1
    COLOR_BGR2RGBA = COLOR_RGB2BGRA = 2
    COLOR_RGBA2BGR = COLOR_BGRA2RGB = 3
    COLOR_BGR2RGB = COLOR_RGB2BGR = 4
    COLOR_BGRA2RGBA = COLOR_RGBA2BGRA = 5
    COLOR_BGR2GRAY = 6
    COLOR_RGB2GRAY = 7
    COLOR_GRAY2BGR = COLOR_GRAY2RGB = 8
    COLOR_GRAY2BGRA = COLOR_GRAY2RGBA = 9
    COLOR_BGRA2GRAY = 10
    COLOR_RGBA2GRAY = 11


class _Converting(BlockTransform):
    def form_after(self, form: Form, move: Hashable, is_first: bool) -> Form:
        if form.layout is Layout.FIRST:  # an image without a channel axis gains a last one
            return replace(form, layout=Layout.EITHER)
        return super().form_after(form, move, is_first)


class ConvertColor(_Converting):
    """Converts an image between grey, RGB and BGR. A grey result has no channel axis.

    Args:
        convert_mode: A ``ConvertMode`` or its name.

    Raises:
        ValueError: When it runs, if the image is not uint8, uint16 or float32, or does not have the
            number of channels that the mode converts from.

    Example:
        >>> vision.ConvertColor(vision.ConvertMode.COLOR_BGR2RGB)(np.uint8([[[1, 2, 3]]])).tolist()
        [[[3, 2, 1]]]
    """

    def __init__(self, convert_mode: ConvertMode | str) -> None:
        self.mode = ConvertMode(convert_mode)
        spaces = self.mode.name.removeprefix("COLOR_").split("2")
        self.before, self.after = (1 if space == "GRAY" else len(space) for space in spaces)

    def uniform(self, draws: Draws, *values: Column) -> Column:
        result = np.asarray(super().uniform(draws, *values))
        return result[..., 0] if self.after == 1 else result

    def images(self, draws: Draws, images: np.ndarray) -> np.ndarray:
        count, height, width, channels = images.shape
        if channels != self.before or images.dtype not in (np.uint8, np.uint16, np.float32):
            raise ValueError(
                f"{self.mode.name} takes {self.before} channel(s) of uint8, uint16 or float32, "
                f"but the image is {images.dtype} of shape {images.shape[1:]}"
            )
        out = slots.empty((count * height, width, self.after), images.dtype)
        opencv().cvtColor(images.reshape(-1, width, channels), self.mode.value, out)
        return out.reshape(count, height, width, self.after)


class Grayscale(_Converting):
    """Turns an RGB image grey, as ``0.299 * red + 0.587 * green + 0.114 * blue``.

    Args:
        num_output_channels: 1, or 3 to repeat the grey in three channels.

    Example:
        >>> vision.Grayscale()(np.uint8([[[255, 0, 0]]])).tolist()
        [[[76]]]
    """

    def __init__(self, num_output_channels: int = 1) -> None:
        self.channels = checks.choice("num_output_channels", num_output_channels, (1, 3))

    def images(self, draws: Draws, images: np.ndarray) -> np.ndarray:
        if images.shape[3] != 1:
            images = _RGB_TO_GREY.images(draws, images)
        return images if self.channels == 1 else _GREY_TO_RGB.images(draws, images)


_RGB_TO_GREY = ConvertColor(ConvertMode.COLOR_RGB2GRAY)
_GREY_TO_RGB = ConvertColor(ConvertMode.COLOR_GRAY2RGB)
