"""Sound files, spectrograms and their augmentation. Time is always a row's last axis."""

import lazy_loader

from mploader.declared import add_mindspore_aliases

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
add_mindspore_aliases(__name__)
