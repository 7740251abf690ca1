"""The last steps before a network: float values, and channels first."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.imaging.pixels import Pixels, is_image
from mploader.randomness.draws import Draws
from mploader.transforms.arrays import TypeCast
from mploader.transforms.base import Placement, Transform
from mploader.transforms.forms import ANNOTATIONS, Form, Forms, Layout, after_function
from mploader.vision.axes import View
from mploader.vision.fused import PixelTransform
from mploader.workers.transport import slots


class _Finishing(PixelTransform):
    keeps_pillow = False
    placement = Placement.WIDENING


class Rescale(_Finishing):
    """Computes ``image * rescale + shift`` in float32. It takes arrays of any shape.

    Args:
        rescale: The factor, such as ``1 / 255``.
        shift: What to add after multiplying.

    Example:
        >>> vision.Rescale(0.5, -1)(np.uint8([[0, 2, 4]])).tolist()
        [[-1.0, 0.0, 1.0]]
    """

    planar_input, reads_axes = None, False

    def __init__(self, rescale: float, shift: float) -> None:
        self.rescale, self.shift = checks.number("rescale", rescale), checks.number("shift", shift)

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        if all(form.role in ANNOTATIONS for form in forms):  # as when boxes follow a resize
            forms = after_function(forms)
        return super().given(forms)

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        images = images.compute("multiply", self.rescale)
        return images.compute("add", self.shift) if self.shift else images

    def uniform(self, draws: Draws, *values: Column) -> Column:
        if is_image(values[0]):
            return super().uniform(draws, *values)
        array = np.asarray(columns.materialize(values[0]))
        out = np.multiply(array, self.rescale, slots.empty(array.shape, "f4"), dtype=np.float32)
        return np.add(out, self.shift, out)


class Normalize(_Finishing):
    """Computes ``(image - mean) / std`` in float32, for each channel.

    It multiplies by ``1 / std``, so a result may differ from a division's in its last bit.

    Args:
        mean: A value for each channel, or one for all. It is in the image's own units: 0 to 255
            after ``Decode``, and 0 to 1 after ``ToTensor``.
        std: As many standard deviations, in the same units and above 0.
        is_hwc: Whether the channels are last. After ``ToTensor`` or ``HWC2CHW`` they are known to
            be first, whatever this says.

    Raises:
        ValueError: When it runs, if the image has another number of channels.

    Example:
        >>> vision.Normalize([10, 20, 30], [2, 2, 2])(np.uint8([[[10, 22, 26]]])).tolist()
        [[[0.0, 1.0, -2.0]]]
    """

    checks_axes = True

    def __init__(self, mean: Sequence[float], std: Sequence[float], is_hwc: bool = True) -> None:
        self.mean = tuple(checks.number("each mean", value) for value in np.ravel(mean).tolist())
        self.std = tuple(checks.number("each std", value) for value in np.ravel(std).tolist())
        if len(self.mean) != len(self.std) or not self.mean:
            raise ValueError(f"mean and std need a value a channel, but they are {mean} and {std}")
        if not all(value > 0 for value in self.std):
            raise ValueError(f"each std must be above 0, but they are {std}")
        self.scale = tuple(1 / value for value in self.std)  # multiplying is quicker
        self.is_hwc = checks.flag("is_hwc", is_hwc)
        self.planar_input, self.reads_axes = not is_hwc, is_hwc

    def taking(self, forms: Forms) -> Self:
        twin = super().taking(forms)
        planar = not self.is_hwc or twin.is_given(Layout.FIRST)
        twin.planar_input, twin.reads_axes = planar, not planar
        return twin

    def form_after(self, form: Form, move: Hashable, is_first: bool) -> Form:
        stated = not self.is_hwc and len(self.mean) > 1
        return replace(form, layout=Layout.FIRST) if stated else form

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        if len(self.mean) not in (1, images.channels):
            raise ValueError(
                f"Normalize has {len(self.mean)} means, but an image of shape {images.row_shape} "
                f"has {images.channels} channels. For channels first, give is_hwc=False."
            )
        return images.compute("subtract", self.mean).compute("multiply", self.scale)


class NormalizePad(Normalize):
    """Applies ``Normalize``, and adds a last channel of zeros, so that RGB has four channels.

    Args:
        mean: A value for each channel, or one for all. It is in the image's own units: 0 to 255
            after ``Decode``, and 0 to 1 after ``ToTensor``.
        std: As many standard deviations, in the same units and above 0.
        dtype: The result's dtype, "float32" or "float16".
        is_hwc: Whether the channels are last. After ``ToTensor`` or ``HWC2CHW`` they are known to
            be first, whatever this says.

    Raises:
        ValueError: When it runs, if the image has another number of channels than ``mean``.

    Example:
        >>> vision.NormalizePad([10, 20, 30], [2, 2, 2])(np.uint8([[[10, 22, 26]]])).tolist()
        [[[0.0, 1.0, -2.0, 0.0]]]
    """

    placement = Placement.WORKER

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        dtype: str = "float32",
        is_hwc: bool = True,
    ) -> None:
        super().__init__(mean, std, is_hwc)
        self.dtype = checks.choice("dtype", dtype, ("float32", "float16"))

    def uniform(self, draws: Draws, *values: Column) -> Column:
        images = np.asarray(columns.materialize(super().uniform(draws, *values)))
        axis = -3 if self.planar_input else -1
        images = np.expand_dims(images, axis) if images.ndim == 3 else images
        zeros = np.zeros_like(images.take([0], axis))
        return np.concatenate([images, zeros], axis, dtype=self.dtype)


class ToType(TypeCast):
    """Casts to another dtype without scaling. It is another name for ``transforms.TypeCast``.

    Args:
        data_type: Anything that ``numpy.dtype`` takes, or a MindSpore dtype.

    Raises:
        ValueError: When it runs, if an integer does not fit in an integer ``data_type``.

    Example:
        >>> vision.ToType(np.float32)(np.uint8([[0, 255]]))
        array([[  0., 255.]], dtype=float32)
    """


class HWC2CHW(_Finishing):
    """Moves an image's channel axis to the front. An image without one is left as it is.

    Example:
        >>> vision.HWC2CHW()(np.zeros((20, 40, 3), np.uint8)).shape
        (3, 20, 40)
    """

    saved_as, placement = "HwcToChw", Placement.CLOSING
    gives, suits_masks = Layout.FIRST, True

    def restored(self, view: View, result: Column) -> Column:
        return view.restored(result, planar=True)

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.to_planar()


class ToTensor(_Finishing):
    """Divides an image by 255 and moves its channels to the front. The result is a NumPy array.

    An image of shape (height, width) becomes (1, height, width).

    Args:
        output_type: The result's dtype.

    Example:
        >>> vision.ToTensor()(np.uint8([[0, 255]]))
        array([[[0., 1.]]], dtype=float32)
    """

    gives = Layout.FIRST

    def __init__(self, output_type: DTypeLike = np.float32) -> None:
        self.dtype = checks.dtype("output_type", output_type)

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.with_channels().compute("divide", 255).cast(self.dtype).to_planar()
