"""Builds vocabularies from a dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

from mploader import checks
from mploader.columns.block import Block
from mploader.pipeline.base import Pipeline
from mploader.text.sentencepieces import SentencePieceModel, SentencePieceVocab
from mploader.text.vocab import Vocab


class Vocabularies(Pipeline):
    """The methods that build a vocabulary from a dataset's text."""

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
        """Return a ``text.Vocab`` of this dataset's tokens, by falling count and then by alphabet.

        Args:
            columns: The columns of tokens to count. By default all are counted.
            freq_range: The least and the most times that a token may occur, each None for any.
            top_k: The most tokens to keep, apart from the special ones.
            special_tokens: Tokens to add, such as "<pad>" and "<unk>".
            special_first: Whether those get the first ids. If not, they get the last.

        Example:
            >>> words = ml.NumpySlicesDataset({"word": ["to", "be", "or", "not", "to", "be"]})
            >>> words.build_vocab(top_k=2, special_tokens=["<unk>"]).vocab()
            {'<unk>': 0, 'be': 1, 'to': 2}
        """
        return Vocab.from_dataset(self, columns, freq_range, top_k, special_tokens, special_first)

    def build_sentencepiece_vocab(
        self,
        columns: checks.Names | None,
        vocab_size: int,
        character_coverage: float = 0.9995,
        model_type: SentencePieceModel | str = SentencePieceModel.UNIGRAM,
        params: Mapping[str, object] | None = None,
    ) -> SentencePieceVocab:
        """Train a SentencePiece model on this dataset, and return a ``text.SentencePieceVocab``.

        Args:
            columns: The columns of sentences to train on, or None for all.
            vocab_size: The number of pieces.
            character_coverage: The share of the text's characters that the pieces must cover.
            model_type: A ``text.SentencePieceModel``, or its name.
            params: More options for SentencePiece's trainer, by name.

        Example:
            >>> lines = ml.NumpySlicesDataset({"line": ["a cat", "a hat"]})
            >>> vocab = lines.build_sentencepiece_vocab("line", 8, model_type="char")
            >>> text.SentencePieceTokenizer(vocab, "string")("hat").tolist()[1:]
            ['h', 'a', 't']
        """
        training = vocab_size, character_coverage, model_type, params
        return SentencePieceVocab.from_dataset(self, columns, *training)
