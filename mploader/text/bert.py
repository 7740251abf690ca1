"""BERT's tokenizers. Each distinct word is split once, and its pieces are remembered."""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns.strings import Strings
from mploader.text.base import check_text
from mploader.text.cleaning import NormalizeForm, case_folded, compiled, normalized
from mploader.text.tokenizers import Tokenizer
from mploader.text.vocab import Vocab, check_vocab
from mploader.text.words import Expansions, split_words

_SPECIAL = r"\[(?:CLS|SEP|UNK|PAD|MASK)\]"
_ALONE = (  # punctuation, and Chinese characters
    r"[!-/:-@\[-`{-~\p{P}\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}"
    r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2CEAF}\x{2F800}-\x{2FA1F}]"
)
Token = tuple[str, int, int]  # with the offsets of its first byte and of the one after its last


def _collected(rows: Iterable[Iterable[Token]]) -> tuple[Strings, np.ndarray]:
    """Pack each row's tokens into the tokens and offsets that ``tokenize`` returns."""
    listed = [list(row) or [("", 0, 0)] for row in rows]
    texts, starts, stops = zip(*(token for row in listed for token in row), strict=True)
    shapes = np.array([[len(row)] for row in listed])
    return Strings.of(texts, shapes), np.column_stack([starts, stops])


def _placed(pieces: Sequence[str], start: int = 0) -> Iterator[Token]:
    """Give byte offsets to pieces that lie end to end, the first at ``start``."""
    for piece in pieces:
        yield piece, start, (start := start + len(piece.encode()))


class _Basic:
    """Normalizes a text and splits it."""

    def __init__(
        self, lower_case: bool, keep_whitespace: bool, form: NormalizeForm | str, special: bool
    ) -> None:
        self.lower_case = checks.flag("lower_case", lower_case)
        self.keep_whitespace = checks.flag("keep_whitespace", keep_whitespace)
        self.form, self.special = NormalizeForm(form), checks.flag("preserve_unused_token", special)
        whole = rf"{_SPECIAL}|\[unused\d+\]|" if special else ""
        self._split = compiled("pattern", rf"({whole}\p{{Z}}+|{_ALONE})").split
        self._controls = compiled("pattern", r"[\p{Cc}\p{Cf}]")
        self._accents = compiled("pattern", r"\p{Mn}")

    def __reduce__(self) -> tuple[object, ...]:
        return _Basic, (self.lower_case, self.keep_whitespace, self.form, self.special)

    def _lowered(self, text: str) -> str:
        parts = re.split(f"({_SPECIAL})", text) if self.special else [text]
        parts[::2] = map(case_folded, parts[::2])
        text = unicodedata.normalize("NFD", "".join(parts))
        return text if text.isascii() else self._accents.sub("", text)

    def __call__(self, text: str) -> list[Token]:
        if text.isascii() and text.isalnum():
            return [(text.lower() if self.lower_case else text, 0, len(text))]
        text = self._lowered(text) if self.lower_case else normalized(text, self.form)
        text = text if text.isprintable() else self._controls.sub(" ", text)
        tokens = _placed([piece for piece in self._split(text) if piece])
        return [token for token in tokens if self.keep_whitespace or not token[0].isspace()]


class _Wordpiece:
    """Splits a word into the longest pieces that a vocabulary has."""

    def __init__(self, vocab: Vocab, prefix: str, most_bytes: int, unknown: str) -> None:
        self.vocab, self.prefix = check_vocab(vocab), check_text("suffix_indicator", prefix)
        self.most_bytes = checks.integer("max_bytes_per_token", most_bytes)
        self.unknown = check_text("unknown_token", unknown)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_known"}

    @functools.cached_property
    def _known(self) -> tuple[set[str], set[str], int]:
        """The pieces that may come first, those that may follow, and the most characters in one."""
        first = set(self.vocab.vocab())
        later = {piece[len(self.prefix) :] for piece in first if piece.startswith(self.prefix)}
        return first, later, max(map(len, first), default=0)

    def __call__(self, word: str, start: int = 0) -> list[Token]:
        size = len(word.encode())
        tokens = self._pieces(word, start) if size <= self.most_bytes else None
        return [(self.unknown or word, start, start + size)] if tokens is None else tokens

    def _pieces(self, word: str, start: int) -> list[Token] | None:
        (known, later, longest), prefix = self._known, ""
        tokens = []
        while word:
            piece = word[:longest]
            while piece and piece not in known:
                piece = piece[:-1]
            if not piece:
                return None
            tokens.append((prefix + piece, start, (start := start + len(piece.encode()))))
            word, known, prefix = word[len(piece) :], later, self.prefix
        return tokens


class _WordByWord(Tokenizer):
    """A tokenizer that splits each distinct word once, and remembers its tokens."""

    def __init__(self, with_offsets: bool, needs_whole_lines: bool = False) -> None:
        super().__init__(with_offsets)
        self._expansions = None if with_offsets or needs_whole_lines else Expansions()

    @abstractmethod
    def tokens(self, text: str) -> list[Token]:
        """Return the tokens of a text, each with its start and end in bytes.

        Args:
            text: One word, or a whole line.
        """

    def words(self, lines: Strings) -> Strings:
        """Split each line into parts that can be tokenized without their neighbours.

        Args:
            lines: The block's strings.
        """
        return split_words(lines, ideographs=True)

    def preload(self) -> None:
        self("mploader")

    def tokenize(self, lines: Strings) -> tuple[Strings, np.ndarray | None]:
        if self._expansions is None:
            return _collected(self._rows(lines))
        return self._expansions.expand(self.words(lines), self._pieces), None

    def _pieces(self, word: str) -> list[str]:
        return [token[0] for token in self.tokens(word)]

    def _rows(self, lines: Strings) -> Iterator[list[Token]]:
        texts = lines.tolist()
        for start, stop in itertools.pairwise(lines.bounds().tolist()):
            yield [token for text in texts[start:stop] for token in self.tokens(text)]


class BasicTokenizer(_WordByWord):
    """Splits a string at white space, and around punctuation and Chinese characters, as BERT does.

    It needs the ``text`` extra. A string with no tokens gives ``[""]``.

    Args:
        lower_case: Whether to fold case and strip accents. If so, ``normalization_form`` is not
            used.
        keep_whitespace: Whether each run of white space is a token too.
        normalization_form: The Unicode normalization to apply first, a ``NormalizeForm`` or its
            name.
        preserve_unused_token: Whether [CLS], [SEP], [UNK], [PAD], [MASK] and tokens such as
            [unused1] stay whole.
        with_offsets: Whether to give two more columns, of uint32: the byte where each token starts
            in the normalized text, and the byte after its end.

    Example:
        >>> text.BasicTokenizer(lower_case=True)("[CLS] Café, please!").tolist()
        ['[CLS]', 'cafe', ',', 'please', '!']
    """

    def __init__(
        self,
        lower_case: bool = False,
        keep_whitespace: bool = False,
        normalization_form: NormalizeForm | str = NormalizeForm.NONE,
        preserve_unused_token: bool = True,
        with_offsets: bool = False,
    ) -> None:
        super().__init__(with_offsets, keep_whitespace)
        self._basic = _Basic(lower_case, keep_whitespace, normalization_form, preserve_unused_token)

    def tokens(self, text: str) -> list[Token]:
        return self._basic(text)


class WordpieceTokenizer(_WordByWord):
    """Splits a word, or each of a vector of words, into the longest pieces that a vocabulary has.

    Args:
        vocab: The pieces.
        suffix_indicator: The prefix that marks a piece which continues a word.
        max_bytes_per_token: A word of more UTF-8 bytes than this is unknown.
        unknown_token: The token for a word that is too long or cannot be split. With "", such a
            word is kept as it is.
        with_offsets: Whether to give two more columns, of uint32: the byte where each piece starts
            in its word, and the byte after its end.

    Example:
        >>> vocab = text.Vocab.from_list(["my", "favor", "##ite"])
        >>> text.WordpieceTokenizer(vocab)(["my", "favorite", "book"]).tolist()
        ['my', 'favor', '##ite', '[UNK]']
    """

    ranks = (0, 1)

    def __init__(
        self,
        vocab: Vocab,
        suffix_indicator: str = "##",
        max_bytes_per_token: int = 100,
        unknown_token: str = "[UNK]",
        with_offsets: bool = False,
    ) -> None:
        super().__init__(with_offsets)
        self._wordpiece = _Wordpiece(vocab, suffix_indicator, max_bytes_per_token, unknown_token)

    def words(self, lines: Strings) -> Strings:
        return lines

    def tokens(self, text: str) -> list[Token]:
        return self._wordpiece(text)


class BertTokenizer(_WordByWord):
    """Splits a string into BERT's tokens: ``BasicTokenizer`` and then ``WordpieceTokenizer``.

    It needs the ``text`` extra. It adds no [CLS] or [SEP], so use ``AddToken`` for those, and then
    ``Lookup`` for the ids.

    Args:
        vocab: The pieces, as from ``Vocab.from_file("vocab.txt")``.
        suffix_indicator: The prefix that marks a piece which continues a word.
        max_bytes_per_token: A word of more UTF-8 bytes than this is unknown.
        unknown_token: The token for a word that is too long or cannot be split. With "", such a
            word is kept as it is.
        lower_case: Whether to fold case and strip accents. If so, ``normalization_form`` is not
            used.
        keep_whitespace: Whether each run of white space is a token too.
        normalization_form: The Unicode normalization to apply first, a ``NormalizeForm`` or its
            name.
        preserve_unused_token: Whether [CLS], [SEP], [UNK], [PAD], [MASK] and tokens such as
            [unused1] stay whole.
        with_offsets: Whether to give two more columns, of uint32: the byte where each token starts
            in the normalized text, and the byte after its end.

    Example:
        >>> vocab = text.Vocab.from_list(["[UNK]", "my", "favor", "##ite"])
        >>> text.BertTokenizer(vocab, lower_case=True)("My favorite!").tolist()
        ['my', 'favor', '##ite', '[UNK]']
    """

    def __init__(
        self,
        vocab: Vocab,
        suffix_indicator: str = "##",
        max_bytes_per_token: int = 100,
        unknown_token: str = "[UNK]",
        lower_case: bool = False,
        keep_whitespace: bool = False,
        normalization_form: NormalizeForm | str = NormalizeForm.NONE,
        preserve_unused_token: bool = True,
        with_offsets: bool = False,
    ) -> None:
        super().__init__(with_offsets, keep_whitespace)
        self._basic = _Basic(lower_case, keep_whitespace, normalization_form, preserve_unused_token)
        self._wordpiece = _Wordpiece(vocab, suffix_indicator, max_bytes_per_token, unknown_token)

    def tokens(self, text: str) -> list[Token]:
        words = self._basic(text)
        return [piece for word, start, _ in words for piece in self._wordpiece(word, start)]

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        saved = {"normalization_form" if k == "normalize_form" else k: v for k, v in saved.items()}
        # MindSpore always writes these two, and an empty one has been dropped as "not set".
        emptied = {"suffix_indicator": "", "unknown_token": ""}
        return emptied | saved | {"vocab": Vocab(saved.get("vocab"))}
