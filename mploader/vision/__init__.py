"""Image transforms. An image is (height, width, channels) or (height, width)."""

from mploader.declared import export as _export

__all__ = _export(__name__, globals())
