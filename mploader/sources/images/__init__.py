"""Datasets of images and their annotations."""
