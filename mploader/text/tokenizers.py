"""Tokenizers that need no vocabulary."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable

import numpy as np

from mploader import checks
from mploader.blocks.columns import Column, Ragged
from mploader.blocks.strings import Strings, spans_of
from mploader.text.base import PackedTransform
from mploader.text.cleaning import compiled
from mploader.text.encodings import to_str
from mploader.text.words import split_words
from mploader.transforms.python import PythonFunctions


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


class WhitespaceTokenizer(Tokenizer):
    """Split at Unicode white space."""

    def tokenize(self, lines: Strings) -> tuple[Strings, None]:
        return split_words(lines), None


class UnicodeCharTokenizer(Tokenizer):
    """Split into code points."""

    def tokenize(self, lines: Strings) -> tuple[Strings, np.ndarray]:
        lines = lines.compact()
        firsts, lasts = (bounds := _character_bounds(lines)).searchsorted(lines.spans.T)
        return _tokens_at(lines, spans_of(bounds), lasts - firsts)


def _character_bounds(lines: Strings) -> np.ndarray:
    return np.append(np.flatnonzero(lines.data & 0xC0 != 0x80), len(lines.data))


def _tokens_at(lines: Strings, spans: np.ndarray, counts: np.ndarray) -> tuple[Strings, np.ndarray]:
    """What ``tokenize`` returns, from that many ``spans`` of each line's bytes."""
    empty = counts == 0
    spans = np.insert(spans, counts.cumsum()[empty], lines.spans[empty][:, :1], axis=0)
    offsets = spans - np.repeat(lines.spans[:, :1], counts + empty, axis=0)
    return Strings(lines.data, spans, (counts + empty)[:, None]), offsets


class RegexTokenizer(Tokenizer):
    """Split at matches of ``delim_pattern``. Those that match ``keep_delim_pattern`` are tokens."""

    def __init__(
        self, delim_pattern: str, keep_delim_pattern: str = "", with_offsets: bool = False
    ) -> None:
        super().__init__(with_offsets)
        self.delimiter = compiled("delim_pattern", delim_pattern)
        self.kept = compiled("keep_delim_pattern", keep_delim_pattern)

    def tokenize(self, lines: Strings) -> tuple[Strings, np.ndarray]:
        lines = lines.compact()
        cuts: list[int] = []  # in characters, around what lies between delimiters
        counts = []
        for text in lines.tolist():
            before = len(cuts)
            cuts.append(0)
            for match in self.delimiter.finditer(text):
                cuts += match.span()
            cuts.append(len(text))
            counts.append(len(cuts) - before)
        bounds, line = _character_bounds(lines), np.arange(len(lines)).repeat(counts)
        pieces = spans_of(bounds[bounds.searchsorted(lines.spans[:, 0])[line] + cuts])
        # Every second piece is a delimiter, or the empty gap between two lines.
        kept = pieces[:, 1] > pieces[:, 0]
        kept[1::2] &= self._are_kept(Strings(lines.data, pieces[1::2].clip(pieces[1::2, :1])))
        return _tokens_at(lines, pieces[kept], np.bincount(line[:-1][kept], minlength=len(lines)))

    def _are_kept(self, delimiters: Strings) -> np.ndarray | bool:
        if not self.kept.pattern:
            return False
        return np.array([bool(self.kept.fullmatch(text)) for text in delimiters.tolist()], bool)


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
