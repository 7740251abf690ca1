"""Tokenizers that need no vocabulary."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mploader import checks
from mploader.blocks.columns import Column, Ragged
from mploader.blocks.strings import Strings
from mploader.text.base import PackedTransform
from mploader.text.cleaning import compiled
from mploader.text.encodings import to_str
from mploader.text.words import split_words
from mploader.transforms.python import PythonFunctions

Token = tuple[str, int, int]  # with the offsets of its first byte and of the one after its last


class Tokenizer(PackedTransform, abstract=True):
    """Gives a vector of tokens, which is ``[""]`` if there are none.

    ``with_offsets`` adds two columns of uint32: each token's first byte, and the one after it.
    """

    ranks: tuple[int, ...] = (0,)

    def __init__(self, with_offsets: bool = False) -> None:
        self.with_offsets = checks.flag("with_offsets", with_offsets)
        self.outputs = 3 if with_offsets else 1  # type: ignore[misc]

    @abstractmethod
    def tokenize(self, lines: Strings) -> tuple[Strings, np.ndarray | None]:
        """The tokens, and their offsets (n, 2) unless they are spans of the lines' own bytes."""

    def packed(self, lines: Strings) -> list[Column]:
        self.need_rank(lines, *self.ranks)
        tokens, offsets = self.tokenize(lines)
        if not self.with_offsets:
            return [tokens]
        if offsets is None:
            offsets = tokens.spans - np.repeat(lines.spans[:, :1], tokens.shapes[:, 0], axis=0)
        return [tokens, *(Ragged(side.astype(np.uint32), tokens.shapes) for side in offsets.T)]


def collected(rows: Iterable[Iterable[Token]]) -> tuple[Strings, np.ndarray]:
    """What ``tokenize`` returns, from each row's tokens."""
    listed = [list(row) or [("", 0, 0)] for row in rows]
    texts, starts, stops = zip(*(token for row in listed for token in row), strict=True)
    shapes = np.array([[len(row)] for row in listed])
    return Strings.of(texts, shapes), np.column_stack([starts, stops])


def placed(pieces: Sequence[str], start: int = 0) -> Iterator[Token]:
    """Pieces that lie end to end, with their offsets."""
    for piece in pieces:
        yield piece, start, (start := start + len(piece.encode()))


class WhitespaceTokenizer(Tokenizer):
    """Split at Unicode white space."""

    def tokenize(self, lines: Strings) -> tuple[Strings, None]:
        return split_words(lines), None


class UnicodeCharTokenizer(Tokenizer):
    """Split into code points."""

    def tokenize(self, lines: Strings) -> tuple[Strings, np.ndarray]:
        lines = lines.compact()
        starts = np.flatnonzero(lines.data & 0xC0 != 0x80)
        spans = np.column_stack([starts, np.append(starts, len(lines.data))[1:]])
        firsts, lasts = starts.searchsorted(lines.spans.T)
        empty = firsts == lasts
        spans = np.insert(spans, firsts[empty], lines.spans[empty], axis=0)
        counts = lasts - firsts + empty
        offsets = spans - np.repeat(lines.spans[:, :1], counts, axis=0)
        return Strings(lines.data, spans, counts[:, None]), offsets


class RegexTokenizer(Tokenizer):
    """Split at matches of ``delim_pattern``. Those that match ``keep_delim_pattern`` are tokens."""

    def __init__(
        self, delim_pattern: str, keep_delim_pattern: str = "", with_offsets: bool = False
    ) -> None:
        super().__init__(with_offsets)
        self.delimiter = compiled("delim_pattern", delim_pattern)
        self.kept = compiled("keep_delim_pattern", keep_delim_pattern)

    def tokenize(self, lines: Strings) -> tuple[Strings, np.ndarray]:
        return collected(map(self._tokens, lines.tolist()))

    def _tokens(self, text: str) -> Iterator[Token]:
        pieces: list[Any] = []
        start = 0
        for match in self.delimiter.finditer(text):
            pieces += text[start : match.start()], match[0]
            start = match.end()
        for number, token in enumerate(placed([*pieces, text[start:]])):
            if token[0] and (number % 2 == 0 or self.kept.fullmatch(token[0])):
                yield token


class PythonTokenizer(PythonFunctions):
    """Split with ``tokenizer``, your function from a ``str`` to a list of them."""

    def __init__(self, tokenizer: Callable[[str], Iterable[str]]) -> None:
        self.tokenizer = checks.function("tokenizer", tokenizer)
        super().__init__(self.tokenize)

    def tokenize(self, text: np.ndarray) -> np.ndarray:
        """One row's tokens, on a new last axis."""
        lines = to_str(np.asarray(text))
        rows = [list(self.tokenizer(line)) for line in lines.ravel().tolist()]
        return np.array(rows, str).reshape(*lines.shape, len(rows[0]))
