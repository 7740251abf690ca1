"""Tokenizers that need no vocabulary."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable

import numpy as np

from mploader import checks
from mploader.columns.columns import Column, Ragged
from mploader.columns.strings import Strings, spans_of
from mploader.text.base import PackedTransform
from mploader.text.cleaning import compiled
from mploader.text.encodings import to_str
from mploader.text.words import split_words
from mploader.transforms.python import PythonFunctions


class Tokenizer(PackedTransform, abstract=True):
    """The base of the tokenizers. A string gives a vector of tokens, or ``[""]`` if it has none."""

    ranks: tuple[int, ...] = (0,)

    def __init__(self, with_offsets: bool = False) -> None:
        self.with_offsets = checks.flag("with_offsets", with_offsets)
        self.outputs = 3 if with_offsets else 1  # type: ignore[misc]

    @abstractmethod
    def tokenize(self, lines: Strings) -> tuple[Strings, np.ndarray | None]:
        """Return the tokens, and their byte offsets as an array (tokens, 2).

        The offsets may be None if the tokens point into the buffer of ``lines``, which shows where
        they are.

        Args:
            lines: The block's strings.
        """

    def packed(self, lines: Strings) -> list[Column]:
        self.need_rank(lines, *self.ranks)
        tokens, offsets = self.tokenize(lines)
        if not self.with_offsets:
            return [tokens]
        if offsets is None:
            offsets = tokens.spans - np.repeat(lines.spans[:, :1], tokens.shapes[:, 0], axis=0)
        return [tokens, *(Ragged(side.astype(np.uint32), tokens.shapes) for side in offsets.T)]


class WhitespaceTokenizer(Tokenizer):
    """Splits a string at Unicode white space. A string with no tokens gives ``[""]``.

    Args:
        with_offsets: Whether to give two more columns, of uint32: the UTF-8 byte where each token
            starts, and the byte after its end.

    Example:
        >>> text.WhitespaceTokenizer()("a  good film").tolist()
        ['a', 'good', 'film']
        >>> [part.tolist() for part in text.WhitespaceTokenizer(with_offsets=True)("so good")]
        [['so', 'good'], [0, 3], [2, 7]]
    """

    def tokenize(self, lines: Strings) -> tuple[Strings, None]:
        return split_words(lines), None


class UnicodeCharTokenizer(Tokenizer):
    """Splits a string into its Unicode code points. An empty string gives ``[""]``.

    Args:
        with_offsets: Whether to give two more columns, of uint32: the UTF-8 byte where each token
            starts, and the byte after its end.

    Example:
        >>> text.UnicodeCharTokenizer()("né 字").tolist()
        ['n', 'é', ' ', '字']
    """

    def tokenize(self, lines: Strings) -> tuple[Strings, np.ndarray]:
        lines = lines.compact()
        firsts, lasts = (bounds := _character_bounds(lines)).searchsorted(lines.spans.T)
        return _tokens_at(lines, spans_of(bounds), lasts - firsts)


def _character_bounds(lines: Strings) -> np.ndarray:
    return np.append(np.flatnonzero(lines.data & 0xC0 != 0x80), len(lines.data))


def _tokens_at(lines: Strings, spans: np.ndarray, counts: np.ndarray) -> tuple[Strings, np.ndarray]:
    """Build the result of ``tokenize`` from byte ``spans``, of which each line has ``counts``."""
    empty = counts == 0
    spans = np.insert(spans, counts.cumsum()[empty], lines.spans[empty][:, :1], axis=0)
    offsets = spans - np.repeat(lines.spans[:, :1], counts + empty, axis=0)
    return Strings(lines.data, spans, (counts + empty)[:, None]), offsets


class RegexTokenizer(Tokenizer):
    """Splits a string at the matches of a regular expression.

    It needs the ``text`` extra. Empty tokens are dropped, but a string with no others gives
    ``[""]``.

    Args:
        delim_pattern: Matches the delimiters, in the syntax of the ``regex`` library.
        keep_delim_pattern: A delimiter that matches this as a whole is a token too. "" keeps none.
        with_offsets: Whether to give two more columns, of uint32: the UTF-8 byte where each token
            starts, and the byte after its end.

    Raises:
        ValueError: If a pattern is invalid.

    Example:
        >>> text.RegexTokenizer("[ ,]", keep_delim_pattern=",")("slow, but good").tolist()
        ['slow', ',', 'but', 'good']
    """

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
    """Splits a string with a function of your own.

    Args:
        tokenizer: A function from a ``str`` to its tokens, such as ``str.split`` or ``jieba.lcut``.

    Example:
        >>> text.PythonTokenizer(lambda line: line.split("/"))("usr/local/bin").tolist()
        ['usr', 'local', 'bin']
    """

    def __init__(self, tokenizer: Callable[[str], Iterable[str]]) -> None:
        self.tokenizer = checks.function("tokenizer", tokenizer)
        super().__init__(self.tokenize)

    def tokenize(self, text: np.ndarray) -> np.ndarray:
        """Return one row's tokens, on a new last axis.

        Args:
            text: The row's string, as an array.
        """
        lines = to_str(np.asarray(text))
        rows = [list(self.tokenizer(line)) for line in lines.ravel().tolist()]
        return np.array(rows, str).reshape(*lines.shape, len(rows[0]))
