"""Image transforms. An image is (height, width, channels) or (height, width)."""

from mploader.vision.framing import (
    Border,
    CenterCrop,
    Crop,
    HorizontalFlip,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomVerticalFlip,
    VerticalFlip,
)
from mploader.vision.scaling import HWC2CHW, Normalize, Rescale

__all__ = [
    "HWC2CHW",
    "Border",
    "CenterCrop",
    "Crop",
    "HorizontalFlip",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomVerticalFlip",
    "Rescale",
    "VerticalFlip",
]
