"""Clips from video files. The transforms of ``vision`` take a clip as they take an image."""

# The public names. Type checkers read this list, and so does lazy_loader in __init__.py.
from .decoding import DecodeClip as DecodeClip
