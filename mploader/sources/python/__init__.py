"""Datasets of Python objects, arrays and random numbers."""
