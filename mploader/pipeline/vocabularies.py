"""Builds vocabularies from a dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from mploader import checks
from mploader.blocks.block import Block
from mploader.pipeline.base import Pipeline
from mploader.text.sentencepieces import SentencePieceModel, SentencePieceVocab
from mploader.text.vocab import Vocab


class Vocabularies(Pipeline):
    def _one_pass(self) -> Iterator[Block]:
        """All rows, once for an endless ``repeat``, and with no effect on later loops."""
        context = self._context(probing=True, one_pass=True)
        with closing(self._session(context)) as session:
            yield from session.blocks(0)

    def build_vocab(
        self,
        columns: checks.Names | None = None,
        freq_range: tuple[int | None, int | None] | None = None,
        top_k: int | None = None,
        special_tokens: Sequence[str] | None = None,
        special_first: bool = True,
    ) -> Vocab:
        """``text.Vocab.from_dataset`` for this dataset."""
        return Vocab.from_dataset(self, columns, freq_range, top_k, special_tokens, special_first)

    def build_sentencepiece_vocab(
        self,
        columns: checks.Names | None,
        vocab_size: int,
        character_coverage: float = 0.9995,
        model_type: SentencePieceModel | str = SentencePieceModel.UNIGRAM,
        params: Mapping[str, Any] | None = None,
    ) -> SentencePieceVocab:
        """``text.SentencePieceVocab.from_dataset`` for this dataset."""
        training = vocab_size, character_coverage, model_type, params
        return SentencePieceVocab.from_dataset(self, columns, *training)
