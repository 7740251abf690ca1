"""Vocabularies, tokenizers and other text transforms. Give them to ``map``, or call one."""

from mploader.declared import export as _export

__all__ = _export(__name__, globals())
