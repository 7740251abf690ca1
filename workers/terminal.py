"""Keeps file names and other text of the data's from steering the terminal that shows them."""

from __future__ import annotations

import contextlib
import logging
import re

# Controls but for tab and newline, marks that reorder a line, and a name's undecodable bytes.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """Spell the text's control characters as in a Python string."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_error(error: BaseException) -> None:
    """Make safe what a traceback prints of it: messages and notes, and those of its causes."""
    waiting, seen = list[BaseException | None]([error]), set()
    while waiting:
        if (each := waiting.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        waiting += each.__cause__, each.__context__
        if isinstance(each, BaseExceptionGroup):
            waiting += each.exceptions
        with contextlib.suppress(Exception):  # the user's class may be frozen, or fail to print
            _escape_text(each)


def _escape_text(error: BaseException) -> None:
    if notes := getattr(error, "__notes__", None):
        notes[:] = map(escaped, notes)
    if _UNSAFE.search(str(error)):  # otherwise its arguments are data, as a KeyError's
        error.args = tuple(escaped(part) if isinstance(part, str) else part for part in error.args)
        if isinstance(error, OSError) and error.strerror:
            error.strerror = escaped(error.strerror)


def escape_record(record: logging.LogRecord) -> bool:
    """A filter for a logger."""
    if (safe := escaped(message := record.getMessage())) != message:
        record.msg, record.args = safe, ()
    return True
