"""Vocabularies, tokenizers and other text transforms. Give them to ``map``, or call one."""

from mploader.text.bert import BasicTokenizer, BertTokenizer, WordpieceTokenizer
from mploader.text.cleaning import CaseFold, NormalizeForm, NormalizeUTF8, RegexReplace, ToNumber
from mploader.text.sentencepieces import (
    SentencePieceModel,
    SentencePieceTokenizer,
    SentencePieceVocab,
    SPieceTokenizerOutType,
)
from mploader.text.sequences import AddToken, Ngram, SlidingWindow, Truncate, TruncateSequencePair
from mploader.text.tokenizers import RegexTokenizer, UnicodeCharTokenizer, WhitespaceTokenizer
from mploader.text.vocab import Lookup, Vocab

__all__ = [
    "AddToken",
    "BasicTokenizer",
    "BertTokenizer",
    "CaseFold",
    "Lookup",
    "Ngram",
    "NormalizeForm",
    "NormalizeUTF8",
    "RegexReplace",
    "RegexTokenizer",
    "SPieceTokenizerOutType",
    "SentencePieceModel",
    "SentencePieceTokenizer",
    "SentencePieceVocab",
    "SlidingWindow",
    "ToNumber",
    "Truncate",
    "TruncateSequencePair",
    "UnicodeCharTokenizer",
    "Vocab",
    "WhitespaceTokenizer",
    "WordpieceTokenizer",
]
