"""The policies that Cubuk et al. learnt and published as AutoAugment."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mploader.declared import Option
from mploader.randomness.draws import Draws
from mploader.vision.base import Inter, Size
from mploader.vision.policies import STEPS, AugmentPolicy


class AutoAugmentPolicy(Option):
    """The dataset that an ``AutoAugment`` policy was learnt on: ImageNet, CIFAR-10 or SVHN.

    Example:
        >>> vision.AutoAugment(vision.AutoAugmentPolicy.SVHN)
        AutoAugment(policy=AutoAugmentPolicy.SVHN)
    """

    IMAGENET, CIFAR10, SVHN = range(3)


# 25 pairs each. A step is its name, its chance in tenths, and its magnitude from 0 to 9.
_PAIRS = {
    AutoAugmentPolicy.IMAGENET: """
        posterize:4:8 rotate:6:9       solarize:6:5 stretch:6:0       equalize:8:0 equalize:6:0
        posterize:6:7 posterize:6:6    equalize:4:0 solarize:2:4      equalize:4:0 rotate:8:8
        solarize:6:3 equalize:6:0      posterize:8:5 equalize:10:0    rotate:2:3 solarize:6:8
        equalize:6:0 posterize:4:6     rotate:8:8 colour:4:0          rotate:4:9 equalize:6:0
        equalize:0:0 equalize:8:0      invert:6:0 equalize:10:0       colour:6:4 contrast:10:8
        rotate:8:8 colour:10:2         colour:8:8 solarize:8:7        sharpness:4:7 invert:6:0
        shear_x:6:5 equalize:10:0      colour:4:0 equalize:6:0        equalize:4:0 solarize:2:4
        solarize:6:5 stretch:6:0       invert:6:0 equalize:10:0       colour:6:4 contrast:10:8
        equalize:8:0 equalize:6:0
    """,
    AutoAugmentPolicy.CIFAR10: """
        invert:1:0 contrast:2:6        rotate:7:2 shift_x:3:9         sharpness:8:1 sharpness:9:3
        shear_y:5:8 shift_y:7:9        stretch:5:0 equalize:9:0       shear_y:2:7 posterize:3:7
        colour:4:3 brightness:6:7      sharpness:3:9 brightness:7:9   equalize:6:0 equalize:5:0
        contrast:6:7 sharpness:6:5     colour:7:7 shift_x:5:8         equalize:3:0 stretch:4:0
        shift_y:4:3 sharpness:2:6      brightness:9:6 colour:2:8      solarize:5:2 invert:0:0
        equalize:2:0 stretch:6:0       equalize:2:0 equalize:6:0      colour:9:9 equalize:6:0
        stretch:8:0 solarize:2:8       brightness:1:3 colour:7:0      solarize:4:5 stretch:9:0
        shift_y:9:9 shift_y:7:9        stretch:9:0 solarize:8:3       equalize:8:0 invert:1:0
        shift_y:7:9 stretch:9:0
    """,
    AutoAugmentPolicy.SVHN: """
        shear_x:9:4 invert:2:0         shear_y:9:8 invert:7:0         equalize:6:0 solarize:6:6
        invert:9:0 equalize:6:0        equalize:6:0 rotate:9:3        shear_x:9:4 stretch:8:0
        shear_y:9:8 invert:4:0         shear_y:9:5 solarize:2:6       invert:9:0 stretch:8:0
        equalize:6:0 rotate:9:3        shear_x:9:4 solarize:3:3       shear_y:8:8 invert:7:0
        equalize:9:0 shift_y:6:6       invert:9:0 equalize:6:0        contrast:3:3 rotate:8:4
        invert:8:0 shift_y:0:2         shear_y:7:6 solarize:4:8       invert:6:0 rotate:8:4
        shear_y:3:7 shift_x:9:3        shear_x:1:6 invert:6:0         solarize:7:2 shift_y:6:7
        shear_y:8:4 invert:8:0         shear_x:7:9 shift_y:8:3        shear_y:8:5 stretch:7:0
        shear_x:7:2 invert:1:0
    """,
}


class AutoAugment(AugmentPolicy):
    """Augments a uint8 image with one of the policies that AutoAugment learnt.

    A policy is 25 pairs of steps, such as a rotation and a change of colour. Each image draws one
    pair, and runs each of its steps with that step's own probability.

    Args:
        policy: An ``AutoAugmentPolicy`` or its name.
        interpolation: The filter of the rotations, shears and shifts: any ``Inter`` but
            ``ANTIALIAS``.
        fill_value: The colour of what comes into view: a level from 0 to 255, or (red, green,
            blue).

    Example:
        >>> image = np.zeros((32, 32, 3), np.uint8)
        >>> vision.AutoAugment(vision.AutoAugmentPolicy.CIFAR10)(image).shape
        (32, 32, 3)
    """

    def __init__(
        self,
        policy: AutoAugmentPolicy | str = AutoAugmentPolicy.IMAGENET,
        interpolation: Inter | str = Inter.NEAREST,
        fill_value: Size = 0,
    ) -> None:
        super().__init__(10, interpolation, fill_value)
        steps = (step.split(":") for step in _PAIRS[AutoAugmentPolicy(policy)].split())
        numbers = [(STEPS.index(name), int(tenths), int(size)) for name, tenths, size in steps]
        self.pairs = np.reshape(numbers, (-1, 2, 3))

    def choices(self, draws: Draws) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        chosen = self.pairs[draws.below(len(self.pairs))]
        for steps, tenths, magnitudes in chosen.transpose(1, 2, 0):
            yield np.where(draws.below(10) < tenths, steps, STEPS.index("none")), magnitudes
