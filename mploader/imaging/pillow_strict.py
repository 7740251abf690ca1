"""Keeps Pillow's ``LOAD_TRUNCATED_IMAGES``, which any library may have set, from our decoding.

With it, Pillow leaves black whatever a short or damaged file lacks, and says nothing.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_decoding: set[int] = set()  # the threads that are in ``strictly``


class _ForOthersOnly:
    """Stands in for the setting, so that the user's threads keep it meanwhile."""

    def __bool__(self) -> bool:
        return threading.get_ident() not in _decoding


def strictly(function: Callable[..., T], *arguments: object) -> T:
    """Calls ``function`` with Pillow refusing damaged files, whatever the user has set."""
    settings: Any = sys.modules.get("PIL.ImageFile")
    if not getattr(settings, "LOAD_TRUNCATED_IMAGES", False):
        return function(*arguments)
    thread = threading.get_ident()
    try:
        _decoding.add(thread)
        settings.LOAD_TRUNCATED_IMAGES = _ForOthersOnly()
        return function(*arguments)
    finally:
        _decoding.discard(thread)
        if not _decoding:
            settings.LOAD_TRUNCATED_IMAGES = True
