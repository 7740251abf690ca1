"""JSON files whose objects are in one array, or are indented, as a copy with one on each line."""

from __future__ import annotations

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from mploader.formats import containers
from mploader.sources.tables.textfiles import MAX_RECORD_BYTES, Decoding, TextFile
from mploader.storage.derived import cached_copy
from mploader.storage.file import File

_NOT_LINES = re.compile(rb"\s*(\[\s*[]{]|\{ *[\r\n]\s*\")")
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_HEAD_BYTES = 4096


def has_lines(head: bytes) -> bool:
    """Whether text that starts so has a value on each line."""
    return not _NOT_LINES.match(head.removeprefix(codecs.BOM_UTF8)[:_HEAD_BYTES])


def json_lines(file: File, encoding: str) -> TextFile:
    """The file as UTF-8 text with a JSON value on each line."""
    text = TextFile.of(file, encoding)
    if has_lines(text.read(0, _HEAD_BYTES)):
        return text

    def write(out: BinaryIO) -> None:
        # A string cannot hold a raw line end, so this changes no value.
        lines = (value.replace("\r", "").replace("\n", "") + "\n" for value in _Values(text))
        out.writelines(map(str.encode, lines))

    return TextFile(cached_copy(file, f"json-lines-1 {encoding}", write), "object")


class _Values:
    """The text of each item of a file's array, or of each of its objects, in bounded memory."""

    def __init__(self, file: TextFile) -> None:
        pieces = itertools.chain(containers.content(file.plain), [b""])
        self._path, self._pieces = file.path, map(Decoding(file.path, "utf-8"), pieces)
        self._text, self._at, self._line, self._count = "", 0, 1, 0
        self._decode = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode

    def __iter__(self) -> Iterator[str]:
        if not self._takes("["):
            while self._next():
                yield self._value()
            return
        if not self._takes("]"):
            yield self._value()
            while self._takes(","):
                yield self._value()
            if not self._takes("]"):
                raise self._error("a comma is missing" if self._next() else "the file is cut short")
        if self._next():
            raise self._error("text follows the end of the array")

    def _next(self) -> str:
        """The next character that is not a space, or "" at the end of the file."""
        while True:
            spaces = _SPACE.match(self._text, self._at)
            self._at = spaces.end() if spaces else self._at
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def _takes(self, mark: str) -> bool:
        found = self._next() == mark
        self._at += found
        return found

    def _value(self) -> str:
        self._next()
        while True:
            try:
                stop = self._decode(self._text, self._at)[1]
            except RecursionError:
                raise self._error("it is nested too deeply to be read") from None
            except json.JSONDecodeError as error:
                if len(self._text) - self._at > MAX_RECORD_BYTES:
                    limit = f"{error.msg}, or it is over the limit of {MAX_RECORD_BYTES >> 20} MiB"
                    raise self._error(limit, error.pos) from None
                if not self._read_on():
                    raise self._error(error.msg, error.pos) from None
                continue
            if stop < len(self._text) or not self._read_on():  # a number may go on
                start, self._at, self._count = self._at, stop, self._count + 1
                return self._text[start:stop]

    def _read_on(self) -> bool:
        """Double the text that is still to be parsed, so that a long value takes few attempts."""
        rest = len(self._text) - self._at
        more, size = [], 0
        for piece in self._pieces:
            more.append(piece)
            if (size := size + len(piece)) > min(rest, MAX_RECORD_BYTES - rest):
                break
        if size:
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return size > 0

    def _error(self, cause: str, place: int | None = None) -> ValueError:
        line = self._line + self._text.count("\n", 0, self._at if place is None else place)
        return ValueError(
            f"{self._path}, line {line}, is not valid JSON after {self._count:,} object(s): {cause}"
        )
