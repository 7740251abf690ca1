"""A vocabulary, and the transform that looks tokens up in one."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from mploader import checks
from mploader.columns import columns as block_columns
from mploader.columns.block import Block
from mploader.columns.columns import Column
from mploader.columns.strings import Strings, as_strings
from mploader.declared import Declared
from mploader.text.base import PackedTransform, check_text, numbers_like
from mploader.text.words import WordTable, with_room
from mploader.workers.transport import slots

_WORD_AND_NUMBER = re.compile(r".+?([\t,;| ]) *-?\d[\d.,e+-]*\s*")


class Rows(Protocol):
    """Stands for ``Dataset`` in annotations, since that class's package imports this one."""

    def get_col_names(self) -> list[str]: ...

    def _one_pass(self) -> Iterator[Block]: ...


def strings_in(dataset: Rows, argument: str, names: checks.Names | None) -> Iterator[Strings]:
    """Yield the text of a dataset's columns, a block at a time.

    ``argument`` is the caller's name for ``names``, for use in errors.
    """
    if not hasattr(dataset, "_one_pass"):
        raise TypeError(f"dataset must be a Dataset, but it is {dataset!r:.100}")
    known = dataset.get_col_names()
    chosen = checks.columns(argument, names or known, known)
    projected = dataset.project(chosen)  # type: ignore[attr-defined]
    with closing(projected._one_pass()) as blocks:
        for block in blocks:
            for name in chosen:
                column = block.columns[name]
                try:
                    whole = as_strings(column)
                    rows = [] if whole else block_columns.rows(column)
                    yield from filter(None, [whole, *(as_strings([row]) for row in rows)])
                except TypeError as error:
                    raise TypeError(f"column {name!r}: {error}. Choose with {argument}.") from None


class Vocab(Declared):
    """A vocabulary: tokens and their ids. The ``from_`` methods build one from other things.

    ``len(vocab)`` counts the tokens, and ``token in vocab`` tests for one.

    Args:
        word_dict: Each token's id, from 0 to 2**31 - 1. None gives an empty vocabulary.

    Example:
        >>> vocab = text.Vocab({"<unk>": 0, "cat": 1})
        >>> len(vocab), "cat" in vocab, vocab.tokens_to_ids("cat")
        (2, True, 1)
    """

    def __init__(self, word_dict: Mapping[str, int] | None = None) -> None:
        if not isinstance(word_dict or {}, Mapping):
            raise TypeError(f"word_dict must be a dict, but it is {word_dict!r:.100}")
        self._ids = {
            str(check_text("a token", token)): checks.integer("an id", number, 0, 2**31 - 1)
            for token, number in (word_dict or {}).items()
        }
        self._given = (self._ids,), {}

    @classmethod
    def from_dict(cls, word_dict: Mapping[str, int]) -> Vocab:
        """Build a vocabulary whose ids are given.

        Args:
            word_dict: Each token's id, from 0 to 2**31 - 1.

        Example:
            >>> text.Vocab.from_dict({"cat": 5, "dog": 9}).ids_to_tokens(9)
            'dog'
        """
        return cls(word_dict)

    @classmethod
    def from_list(
        cls,
        word_list: Sequence[str],
        special_tokens: Sequence[str] | None = None,
        special_first: bool = True,
    ) -> Vocab:
        """Build a vocabulary by numbering tokens in order, from 0.

        Args:
            word_list: The tokens.
            special_tokens: More tokens, such as "<pad>" and "<unk>".
            special_first: Whether the special tokens take the first ids. If not, they take the
                last.

        Raises:
            ValueError: If a token occurs twice.

        Example:
            >>> text.Vocab.from_list(["cat", "dog"], special_tokens=["<pad>"]).vocab()
            {'<pad>': 0, 'cat': 1, 'dog': 2}
        """
        words = _listed("word_list", word_list)
        _check_distinct(words)
        return cls._numbered(words, special_tokens, special_first)

    @classmethod
    def from_file(
        cls,
        file_path: str | os.PathLike[str],
        delimiter: str = "",
        vocab_size: int | None = None,
        special_tokens: Sequence[str] | None = None,
        special_first: bool = True,
        *,
        encoding: str = "utf-8",
        skip_rows: int = 0,
    ) -> Vocab:
        r"""Read a vocabulary from a file with a token on each line, such as BERT's vocab.txt.

        Lines are numbered from 0, after any special tokens that come first. As in BERT, a blank
        line takes an id too. Blank lines after the last token are ignored. So are spaces after a
        token, unless the file has it without them too, or ``delimiter`` is ``"\n"``.

        Args:
            file_path: The path of the file.
            delimiter: Each token ends at the first of these on its line. "" takes whole lines.
            vocab_size: The most lines to take. None or -1 takes all.
            special_tokens: More tokens, such as "<pad>" and "<unk>".
            special_first: Whether the special tokens take the first ids. If not, they take the
                last.
            encoding: The file's encoding.
            skip_rows: The number of lines to skip at the top, such as a header. They take no ids.

        Raises:
            ValueError: If a token occurs twice, there is none, the encoding is wrong, or the file
                looks like a table that needs ``delimiter`` or ``skip_rows``.

        Example:
            >>> with open("vocab.txt", "w") as file:
            ...     print("[UNK]", "cat", "dog", sep="\n", file=file)
            >>> text.Vocab.from_file("vocab.txt").vocab()
            {'[UNK]': 0, 'cat': 1, 'dog': 2}
        """
        size = None if vocab_size == -1 else checks.optional_integer("vocab_size", vocab_size, 1)
        lines = _lines(file_path, encoding)[checks.integer("skip_rows", skip_rows) :]
        check_text("delimiter", delimiter)
        filled = [(number, line) for number, line in lines if not _is_blank(line, delimiter)]
        if not filled:
            raise ValueError(f"{file_path} holds no tokens")
        _check_layout(file_path, filled, delimiter)
        lines = lines[: filled[-1][0] - skip_rows][:size]
        places: dict[str, int] = {}
        words = []
        for number, line in lines:
            if _is_blank(line, delimiter):  # it takes an id too, or all later ids would shift
                words.append("" if delimiter else line)
                continue
            words.append(word := _first_field(line, delimiter))
            if places.setdefault(word, number) != number:
                raise ValueError(
                    f"{file_path}, line {number}: {word!r} is also on line {places[word]}"
                )
        words = words if delimiter == "\n" else _without_final_spaces(words)
        return cls._numbered(words, special_tokens, special_first)

    @classmethod
    def _numbered(
        cls, words: list[str], special_tokens: Sequence[str] | None, special_first: bool
    ) -> Vocab:
        """Give each word its position as its id. A word that repeats keeps the last, as in BERT."""
        special = _listed("special_tokens", special_tokens)
        _check_distinct([*dict.fromkeys(words), *special])
        tokens = special + words if checks.flag("special_first", special_first) else words + special
        return cls({token: number for number, token in enumerate(tokens)})

    @classmethod
    def from_dataset(
        cls,
        dataset: Rows,
        columns: checks.Names | None = None,
        freq_range: tuple[int | None, int | None] | None = None,
        top_k: int | None = None,
        special_tokens: Sequence[str] | None = None,
        special_first: bool = True,
    ) -> Vocab:
        """Build a vocabulary from the strings in a dataset, which is read once now.

        The commonest token has the lowest id, and ties are in alphabetical order.

        Args:
            dataset: The dataset. Tokenize it first, or each whole line is a token.
            columns: The name or names of the columns to count. None means all.
            freq_range: The least and the most times that a token may occur, both inclusive. None,
                for the pair or for either, sets no limit.
            top_k: The most tokens to keep, not counting the special ones. None keeps all.
            special_tokens: More tokens, such as "<pad>" and "<unk>".
            special_first: Whether the special tokens take the first ids. If not, they take the
                last.

        Raises:
            TypeError: If one of the columns is not text.

        Example:
            >>> words = ml.NumpySlicesDataset({"word": ["to", "be", "or", "to"]})
            >>> text.Vocab.from_dataset(words, top_k=2).vocab()
            {'to': 0, 'be': 1}
        """
        least, most = (checks.optional_integer("freq_range", n) for n in freq_range or (0, None))
        if most is not None and (least or 0) > most:
            raise ValueError(f"freq_range must be (least, most), but it is {freq_range}")
        top_k = checks.optional_integer("top_k", top_k, 1)
        special = set(_listed("special_tokens", special_tokens))
        table, counts = WordTable(), np.zeros(0, np.int64)
        for strings in strings_in(dataset, "columns", columns):
            numbers = table.numbers(strings, True)
            counts = with_room(counts, len(table))
            np.add.at(counts, numbers, 1)
        counts = counts[: len(table)]
        kept = np.flatnonzero(
            (counts >= (least or 0)) & (counts <= (np.inf if most is None else most))
        )
        ranked = sorted(
            zip((-counts[kept]).tolist(), table.words().pick(kept).tolist(), strict=True)
        )
        words = [word for _, word in ranked if word not in special]
        return cls.from_list(words[:top_k], special_tokens, special_first)

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, token: object) -> bool:
        return token in self._ids

    def vocab(self) -> dict[str, int]:
        """Return a new dict of each token's id.

        Example:
            >>> text.Vocab.from_list(["cat", "dog"]).vocab()
            {'cat': 0, 'dog': 1}
        """
        return dict(self._ids)

    def tokens_to_ids(self, tokens: str | Sequence[str] | np.ndarray) -> int | list[int]:
        """Return the ids of tokens, with -1 for an unknown one.

        Args:
            tokens: A token, or a list or array of them. As in MindSpore, the result for exactly one
                token is a number and not a list.

        Example:
            >>> text.Vocab.from_list(["cat", "dog"]).tokens_to_ids(["dog", "bird"])
            [1, -1]
        """
        listed = [tokens] if isinstance(tokens, str) else np.ravel(tokens).tolist()
        ids = [self._ids.get(check_text("a token", token), -1) for token in listed]
        return ids[0] if len(ids) == 1 else ids

    def ids_to_tokens(self, ids: int | Sequence[int] | np.ndarray) -> str | list[str]:
        """Return the tokens that have these ids, with "" for an unknown one.

        Args:
            ids: An id, or a list or array of them. As in MindSpore, the result for exactly one id
                is a string and not a list.

        Example:
            >>> text.Vocab.from_list(["cat", "dog"]).ids_to_tokens([1, 7])
            ['dog', '']
        """
        tokens = [self._tokens.get(checks.integer("an id", n), "") for n in np.ravel(ids).tolist()]
        return tokens[0] if len(tokens) == 1 else tokens

    @functools.cached_property
    def _tokens(self) -> dict[int, str]:
        return {number: token for token, number in self._ids.items()}


def check_vocab(vocab: object) -> Vocab:
    if not isinstance(vocab, Vocab):
        raise TypeError(f"vocab must be a Vocab, but it is {vocab!r:.100}")
    return vocab


def _listed(name: str, tokens: Sequence[str] | None) -> list[str]:
    if isinstance(tokens, str):
        raise TypeError(f"{name} must be a list of strings, but it is {tokens!r:.100}")
    return [] if tokens is None else [check_text(f"each of {name}", token) for token in tokens]


def _check_distinct(tokens: list[str]) -> None:
    if twice := [token for token, count in Counter(tokens).items() if count > 1]:
        raise ValueError(f"{twice[0]!r} is twice among the words and special_tokens")


def _is_blank(line: str, delimiter: str) -> bool:
    """Whether a line holds only delimiters, spaces and tabs. A single space is a token."""
    return not line.replace(delimiter, "").strip(" \t") and line != " "


def _lines(path: str | os.PathLike[str], encoding: str) -> list[tuple[int, str]]:
    """Return each line with its number.

    Characters such as U+2028 are tokens in some files, so they do not end a line.
    """
    remedy = 'Give the file\'s encoding, as in encoding="cp1252" or encoding="utf-16".'
    try:
        text = Path(path).read_text(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {line}, is not {encoding} text. {remedy}") from None
    if text[:16].count("\0") > 3:
        raise ValueError(f"{path}, line 1, is full of null characters. {remedy}")
    return list(enumerate(text.removeprefix("\ufeff").split("\n"), 1))


def _check_layout(
    path: str | os.PathLike[str], lines: list[tuple[int, str]], delimiter: str
) -> None:
    """Refuse a table of words and counts whose counts or title would become part of the tokens."""
    matches = [_WORD_AND_NUMBER.fullmatch(line[:200].rstrip(" \t")) for _, line in lines[:50]]
    last = matches[-1] and matches[-1][1]
    first = next(
        (n for n, match in enumerate(matches[:5]) if match and match[1] == last), len(matches)
    )
    separators = {match and match[1] for match in matches[first:]}
    if len(separators) != 1 or len(matches) - first < max(2, first + 1) or delimiter == "\n":
        return
    (number, line), separator = lines[first], separators.pop()
    if not delimiter or delimiter not in line:
        raise ValueError(
            f"{path}, line {number}: {line!r:.80} looks like a token and a number. Give "
            f"delimiter={separator!r}; or, to take whole lines, delimiter='\\n'."
        )
    if any(above[0] not in "<[" for _, above in lines[:first]):  # special tokens have no count
        raise ValueError(
            f"{path}, line {lines[0][0]}: {lines[0][1]!r:.80} looks like a title or a header. "
            f"Give skip_rows={number - 1}."
        )


def _without_final_spaces(words: list[str]) -> list[str]:
    """Drop the spaces after each token, unless they are what tells it from another one."""
    taken, bare = set(words), []
    for word in words:
        stripped = word.rstrip(" \t")
        bare.append(word if not stripped or stripped in taken else stripped)
        taken.add(stripped)
    return bare


def _first_field(line: str, delimiter: str) -> str:
    """Return a line's token. The delimiter can itself be the token, bare or in quotes."""
    if not delimiter:
        return line
    if quoted := re.match(rf'"((?:[^"]|"")+)"(?:{re.escape(delimiter)}|\Z)', line):
        return quoted[1].replace('""', '"')
    return line.partition(delimiter)[0] or delimiter


class Lookup(PackedTransform):
    """Replaces each token by its id in a vocabulary. It takes text of any shape.

    Args:
        vocab: The vocabulary.
        unknown_token: The token whose id is given to those that are not in ``vocab``. With None,
            they are an error.
        data_type: The dtype of the ids, an integer or a float.

    Raises:
        ValueError: If ``unknown_token`` is not in ``vocab``, or ``data_type`` cannot hold an id.
            When it runs, if a token is unknown and there is no ``unknown_token``.

    Example:
        >>> vocab = text.Vocab.from_list(["<unk>", "cat", "dog"])
        >>> text.Lookup(vocab, "<unk>")(["dog", "bird", "cat"]).tolist()
        [2, 0, 1]
    """

    def __init__(
        self, vocab: Vocab, unknown_token: str | None = None, data_type: DTypeLike = np.int32
    ) -> None:
        self._ids, self.dtype = check_vocab(vocab).vocab(), checks.dtype("data_type", data_type)
        checks.choice("the kind of data_type", self.dtype.kind, "iuf")
        if unknown_token is not None and unknown_token not in vocab:
            raise ValueError(
                f"unknown_token {unknown_token!r} is not in the vocabulary. "
                "Add it to special_tokens."
            )
        self.unknown_token = unknown_token
        # The last is what the number -1 finds.
        ids = np.array([*self._ids.values(), self._ids.get(unknown_token, 0)])  # type: ignore[arg-type]
        self._by_number = ids.astype(self.dtype)
        if (self._by_number != ids).any():
            raise ValueError(f"data_type {self.dtype.name} cannot hold ids up to {ids.max()}")

    @functools.cached_property
    def _table(self) -> WordTable:
        table = WordTable()
        table.numbers(Strings.of(list(self._ids)), True)
        return table

    def preload(self) -> None:
        self._table  # noqa: B018

    def packed(self, tokens: Strings) -> list[Column]:
        numbers = self._table.numbers(tokens)
        if self.unknown_token is None and len(unknown := np.flatnonzero(numbers < 0)):
            raise ValueError(
                f"{tokens.pick(unknown[:1]).tolist()[0]!r:.80} is not in the vocabulary. "
                "Give Lookup an unknown_token."
            )
        ids = slots.empty(numbers.shape, self.dtype)
        return [numbers_like(self._by_number.take(numbers, out=ids, mode="wrap"), tokens)]
