"""Subword vocabularies and tokenizers, on sentencepiece."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mploader import checks, extras
from mploader.columns.columns import Column, Ragged
from mploader.columns.strings import Strings
from mploader.declared import Declared, Option
from mploader.text.base import PackedTransform
from mploader.text.vocab import Rows, strings_in

PathLike = str | os.PathLike[str]


class SentencePieceModel(Option):
    """The algorithm that chooses a ``SentencePieceVocab``'s pieces.

    ``UNIGRAM`` is a unigram language model, and ``BPE`` is byte-pair encoding. With ``CHAR`` each
    piece is a character, and with ``WORD`` it is a word.

    Example:
        >>> text.SentencePieceModel("bpe") is text.SentencePieceModel.BPE
        True
    """

    UNIGRAM, BPE, CHAR, WORD = range(4)


class SPieceTokenizerOutType(Option):
    """What ``SentencePieceTokenizer`` gives: pieces of text (``STRING``), or their ids (``INT``).

    Example:
        >>> text.SPieceTokenizerOutType("int") is text.SPieceTokenizerOutType.INT
        True
    """

    STRING, INT = range(2)


def _processor(model: bytes, what: str) -> Any:
    library = extras.require("sentencepiece", "text")
    try:
        processor = library.SentencePieceProcessor()
        processor.LoadFromSerializedProto(model)
    except RuntimeError as error:
        raise ValueError(f"{what} is not a SentencePiece model: {error}") from None
    return processor


class SentencePieceVocab(Declared):
    """A trained SentencePiece model. Train one with ``from_file`` or ``from_dataset``.

    It needs the ``text`` extra. ``len(vocab)`` counts its pieces.

    Args:
        model: The bytes of a model file.

    Raises:
        ValueError: If the bytes are not a SentencePiece model.

    Example:
        >>> lines = ml.NumpySlicesDataset({"text": ["a cat", "a hat"]})
        >>> trained = text.SentencePieceVocab.from_dataset(lines, "text", 8, model_type="char")
        >>> text.SentencePieceVocab(trained.model)
        <SentencePieceVocab of 8 pieces>
    """

    def __init__(self, model: bytes) -> None:
        self.model, self._size = model, len(_processor(model, "model"))

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<SentencePieceVocab of {len(self)} pieces>"

    @classmethod
    def from_dataset(
        cls,
        dataset: Rows,
        col_names: checks.Names | None,
        vocab_size: int,
        character_coverage: float = 0.9995,
        model_type: SentencePieceModel | str = SentencePieceModel.UNIGRAM,
        params: Mapping[str, object] | None = None,
    ) -> SentencePieceVocab:
        """Train a model on the sentences in a dataset, which is read once now.

        Args:
            dataset: The dataset.
            col_names: The name or names of its columns of sentences. None means all.
            vocab_size: The number of pieces, including <unk>, <s> and </s>.
            character_coverage: The share of the text's characters that get pieces, from 0.98 to 1.
                Use 1 for an alphabet, and 0.9995 for Chinese or Japanese.
            model_type: The algorithm, a ``SentencePieceModel`` or its name.
            params: More options of sentencepiece's trainer, such as ``{"pad_id": 3}``.

        Raises:
            ValueError: If training fails, as when there is too little text for ``vocab_size``.

        Example:
            >>> lines = ml.NumpySlicesDataset({"text": ["a cat", "a hat"]})
            >>> len(text.SentencePieceVocab.from_dataset(lines, "text", 10, model_type="bpe"))
            10
        """
        blocks = (strings.tolist() for strings in strings_in(dataset, "col_names", col_names))
        sentences = itertools.chain.from_iterable(blocks)
        return cls._trained(sentences, vocab_size, character_coverage, model_type, params)

    @classmethod
    def from_file(
        cls,
        file_path: PathLike | Sequence[PathLike],
        vocab_size: int,
        character_coverage: float = 0.9995,
        model_type: SentencePieceModel | str = SentencePieceModel.UNIGRAM,
        params: Mapping[str, object] | None = None,
    ) -> SentencePieceVocab:
        r"""Train a model on the lines of UTF-8 files. For other encodings use ``from_dataset``.

        Args:
            file_path: The path of a file with a sentence on each line, or a list of paths.
            vocab_size: The number of pieces, including <unk>, <s> and </s>.
            character_coverage: The share of the text's characters that get pieces, from 0.98 to 1.
                Use 1 for an alphabet, and 0.9995 for Chinese or Japanese.
            model_type: The algorithm, a ``SentencePieceModel`` or its name.
            params: More options of sentencepiece's trainer, such as ``{"pad_id": 3}``.

        Raises:
            ValueError: If a line is not UTF-8, or training fails, as when there is too little text
                for ``vocab_size``.

        Example:
            >>> with open("corpus.txt", "w") as file:
            ...     print("a cat", "a hat", sep="\n", file=file)
            >>> len(text.SentencePieceVocab.from_file("corpus.txt", 10, model_type="bpe"))
            10
        """

        def sentences() -> Iterator[str]:
            for path in [file_path] if isinstance(file_path, str | os.PathLike) else file_path:
                with open(path, "rb") as lines:
                    for number, line in enumerate(lines, 1):
                        try:
                            yield line.decode("utf-8-sig").rstrip("\r\n")
                        except UnicodeDecodeError:
                            raise ValueError(
                                f"{path}, line {number}, is not UTF-8 text. Use from_dataset, "
                                "with a TextFileDataset that is given its encoding."
                            ) from None

        return cls._trained(sentences(), vocab_size, character_coverage, model_type, params)

    @classmethod
    def _trained(
        cls,
        sentences: Iterable[str],
        size: int,
        coverage: float,
        kind: SentencePieceModel | str,
        params: Mapping[str, object] | None,
    ) -> SentencePieceVocab:
        options = {
            "vocab_size": checks.integer("vocab_size", size, 1),
            "character_coverage": checks.number("character_coverage", coverage, 0.98, 1),
            "model_type": SentencePieceModel(kind).name.lower(),
            "minloglevel": 2,
        }
        options |= {name.removeprefix("--"): value for name, value in (params or {}).items()}
        model, failures = io.BytesIO(), []

        def watched() -> Iterator[str]:  # the trainer would replace the exception with its own
            try:
                yield from sentences
            except (Exception, KeyboardInterrupt) as error:
                failures.append(error)
                raise

        trainer = extras.require("sentencepiece", "text").SentencePieceTrainer
        try:
            trainer.train(sentence_iterator=watched(), model_writer=model, **options)
        except (RuntimeError, OSError) as error:
            failures.append(ValueError(f"sentencepiece could not train a model: {error}"))
        if failures:
            raise failures[0]
        return cls(model.getvalue())

    @classmethod
    def save_model(cls, vocab: SentencePieceVocab, path: PathLike, filename: str) -> None:
        """Write a model to a file, which ``SentencePieceTokenizer`` and sentencepiece can read.

        Args:
            vocab: The model.
            path: A folder that exists.
            filename: The name of the file in that folder. A file of that name is replaced.

        Example:
            >>> lines = ml.NumpySlicesDataset({"text": ["a cat", "a hat"]})
            >>> vocab = text.SentencePieceVocab.from_dataset(lines, "text", 8, model_type="char")
            >>> text.SentencePieceVocab.save_model(vocab, ".", "chars.model")
            >>> text.SentencePieceTokenizer("chars.model")("cat").tolist()
            ['▁', 'c', 'a', 't']
        """
        Path(path, filename).write_bytes(vocab.model)


class SentencePieceTokenizer(PackedTransform):
    """Splits a string with a SentencePiece model, into a vector of pieces or of their ids.

    It needs the ``text`` extra.

    Args:
        mode: The model: a ``SentencePieceVocab``, or the path of a model file.
        out_type: A ``SPieceTokenizerOutType`` or its name: "string" for pieces, or "int" for int32
            ids.

    Raises:
        ValueError: If the file is not a SentencePiece model.

    Example:
        >>> lines = ml.NumpySlicesDataset({"text": ["a cat", "a hat"]})
        >>> vocab = text.SentencePieceVocab.from_dataset(lines, "text", 8, model_type="char")
        >>> text.SentencePieceTokenizer(vocab)("a hat").tolist()
        ['▁', 'a', '▁', 'h', 'a', 't']
    """

    def __init__(
        self,
        mode: SentencePieceVocab | PathLike,
        out_type: SPieceTokenizerOutType | str = SPieceTokenizerOutType.STRING,
    ) -> None:
        model = mode.model if isinstance(mode, SentencePieceVocab) else Path(mode).read_bytes()
        self._processor = _processor(model, str(mode))
        self.out_type = SPieceTokenizerOutType(out_type)

    def packed(self, lines: Strings) -> list[Column]:
        self.need_rank(lines, 0)
        kind = int if self.out_type is SPieceTokenizerOutType.INT else str
        rows = self._processor.encode(lines.tolist(), out_type=kind, num_threads=1)
        shapes, items = np.array(list(map(len, rows)))[:, None], itertools.chain.from_iterable(rows)
        if kind is str:
            return [Strings.of(list(items), shapes)]
        return [Ragged(np.fromiter(items, np.int32, shapes.sum()), shapes)]
