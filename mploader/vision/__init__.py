"""Image transforms. An image is (height, width, channels) or (height, width)."""

from mploader.vision.base import Inter
from mploader.vision.decoding import Decode, ToNumpy, ToPIL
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
from mploader.vision.resizing import (
    RandomCropDecodeResize,
    RandomResize,
    RandomResizedCrop,
    Resize,
    ResizedCrop,
)
from mploader.vision.scaling import HWC2CHW, Normalize, Rescale, ToTensor

__all__ = [
    "HWC2CHW",
    "Border",
    "CenterCrop",
    "Crop",
    "Decode",
    "HorizontalFlip",
    "Inter",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomCropDecodeResize",
    "RandomHorizontalFlip",
    "RandomResize",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Rescale",
    "Resize",
    "ResizedCrop",
    "ToNumpy",
    "ToPIL",
    "ToTensor",
    "VerticalFlip",
]
