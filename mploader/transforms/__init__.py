"""Transforms for any kind of column. Give them to ``map``, or call one on a single array."""

from mploader.declared import export as _export

__all__ = _export(__name__, globals())
