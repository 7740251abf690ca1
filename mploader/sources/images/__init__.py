"""Datasets of images and their annotations."""

from mploader.sources.images.folder import ImageFolderDataset
from mploader.sources.images.mnist import FashionMnistDataset, MnistDataset

__all__ = ["FashionMnistDataset", "ImageFolderDataset", "MnistDataset"]
