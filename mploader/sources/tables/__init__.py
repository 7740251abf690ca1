"""Datasets of text lines and tables."""

__all__: list[str] = []
