"""Image transforms. An image is (height, width, channels) or (height, width)."""

import lazy_loader

from mploader.declared import add_mindspore_aliases

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
add_mindspore_aliases(__name__)
