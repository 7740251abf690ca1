"""Numba kernels: arrays in, a given output filled, with no allocation, random draws or threads.

Importing a module from here loads numba, which is slow, so callers import on first use.
Nothing is bounds-checked: the caller checks shapes.
"""
