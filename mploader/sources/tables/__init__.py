"""Datasets of text lines and tables."""
