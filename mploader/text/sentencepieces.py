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
from mploader.blocks.columns import Column, Ragged
from mploader.blocks.strings import Strings
from mploader.declared import Declared, Option
from mploader.text.base import PackedTransform
from mploader.text.vocab import strings_in

PathLike = str | os.PathLike[str]


class SentencePieceModel(Option):
    """The algorithm that chooses the pieces."""

    UNIGRAM, BPE, CHAR, WORD = range(4)


class SPieceTokenizerOutType(Option):
    """Whether tokens are pieces of text or their ids."""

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
    """A trained model, as the bytes of its file.

    In training, ``character_coverage`` is the share of characters that get pieces (1.0 suits
    alphabets, 0.9995 Chinese), and ``params`` holds further options of sentencepiece's trainer.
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
        dataset: Any,
        col_names: checks.Names | None,
        vocab_size: int,
        character_coverage: float = 0.9995,
        model_type: SentencePieceModel | str = SentencePieceModel.UNIGRAM,
        params: Mapping[str, Any] | None = None,
    ) -> SentencePieceVocab:
        """Train on the sentences in a dataset's columns."""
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
        params: Mapping[str, Any] | None = None,
    ) -> SentencePieceVocab:
        """Train on the lines of UTF-8 files. For other files use ``from_dataset``."""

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
        cls, sentences: Iterable[str], size: int, coverage: float, kind: Any, params: Any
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
        """Write the model to ``filename`` in the folder ``path``."""
        Path(path, filename).write_bytes(vocab.model)


class SentencePieceTokenizer(PackedTransform):
    """A vector of pieces, or of int32 ids. ``mode`` is a ``SentencePieceVocab`` or a model file."""

    def __init__(
        self,
        mode: SentencePieceVocab | PathLike,
        out_type: SPieceTokenizerOutType | str = SPieceTokenizerOutType.STRING,
    ) -> None:
        model = mode.model if isinstance(mode, SentencePieceVocab) else Path(mode).read_bytes()
        self._processor = _processor(model, str(mode))
        self.out_type = SPieceTokenizerOutType(out_type)  # type: ignore[arg-type]

    def packed(self, lines: Strings) -> list[Column]:
        self.need_rank(lines, 0)
        kind = int if self.out_type is SPieceTokenizerOutType.INT else str
        rows = self._processor.encode(lines.tolist(), out_type=kind, num_threads=1)
        shapes, items = np.array(list(map(len, rows)))[:, None], itertools.chain.from_iterable(rows)
        if kind is str:
            return [Strings.of(list(items), shapes)]
        return [Ragged(np.fromiter(items, np.int32, shapes.sum()), shapes)]
