"""What training frameworks, and datasets written for torch, do and offer no hook for.

No other part of the loader reads a frame or a function's code.
"""
