"""Transforms for any kind of column. Give them to ``map``, or call one on a single array."""

import lazy_loader

from mploader.declared import add_mindspore_aliases

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
add_mindspore_aliases(__name__, "vision")
