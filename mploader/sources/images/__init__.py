"""Datasets of images and their annotations."""

__all__: list[str] = []
