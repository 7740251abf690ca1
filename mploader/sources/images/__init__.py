"""Datasets of images and their annotations."""

from mploader.sources.images.celeba import CelebADataset
from mploader.sources.images.coco import CocoDataset
from mploader.sources.images.folder import ImageFolderDataset
from mploader.sources.images.manifest import ManifestDataset
from mploader.sources.images.mnist import FashionMnistDataset, MnistDataset
from mploader.sources.images.shards import WebDataset
from mploader.sources.images.voc import VOCDataset

__all__ = [
    "CelebADataset",
    "CocoDataset",
    "FashionMnistDataset",
    "ImageFolderDataset",
    "ManifestDataset",
    "MnistDataset",
    "VOCDataset",
    "WebDataset",
]
