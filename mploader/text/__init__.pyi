"""Vocabularies, tokenizers and other text transforms. Give them to ``map``, or call one."""

# Written by scripts/stubs.py.
from mploader.text.bert import BasicTokenizer as BasicTokenizer
from mploader.text.bert import BertTokenizer as BertTokenizer
from mploader.text.bert import WordpieceTokenizer as WordpieceTokenizer
from mploader.text.cleaning import CaseFold as CaseFold
from mploader.text.cleaning import NormalizeForm as NormalizeForm
from mploader.text.cleaning import NormalizeUTF8 as NormalizeUTF8
from mploader.text.cleaning import RegexReplace as RegexReplace
from mploader.text.cleaning import ToNumber as ToNumber
from mploader.text.encodings import to_bytes as to_bytes
from mploader.text.encodings import to_str as to_str
from mploader.text.sentencepieces import SPieceTokenizerOutType as SPieceTokenizerOutType
from mploader.text.sentencepieces import SentencePieceModel as SentencePieceModel
from mploader.text.sentencepieces import SentencePieceTokenizer as SentencePieceTokenizer
from mploader.text.sentencepieces import SentencePieceVocab as SentencePieceVocab
from mploader.text.sequences import AddToken as AddToken
from mploader.text.sequences import Ngram as Ngram
from mploader.text.sequences import SlidingWindow as SlidingWindow
from mploader.text.sequences import Truncate as Truncate
from mploader.text.sequences import TruncateSequencePair as TruncateSequencePair
from mploader.text.tokenizers import PythonTokenizer as PythonTokenizer
from mploader.text.tokenizers import RegexTokenizer as RegexTokenizer
from mploader.text.tokenizers import UnicodeCharTokenizer as UnicodeCharTokenizer
from mploader.text.tokenizers import WhitespaceTokenizer as WhitespaceTokenizer
from mploader.text.vocab import Lookup as Lookup
from mploader.text.vocab import Vocab as Vocab
