"""Vocabularies, tokenizers and other text transforms. Give them to ``map``, or call one."""

# The public names. Type checkers read this list, and so does lazy_loader in __init__.py.
from .bert import BasicTokenizer as BasicTokenizer
from .bert import BertTokenizer as BertTokenizer
from .bert import WordpieceTokenizer as WordpieceTokenizer
from .cleaning import CaseFold as CaseFold
from .cleaning import NormalizeForm as NormalizeForm
from .cleaning import NormalizeUTF8 as NormalizeUTF8
from .cleaning import RegexReplace as RegexReplace
from .cleaning import ToNumber as ToNumber
from .encodings import to_bytes as to_bytes
from .encodings import to_str as to_str
from .hexadecimal import ParseHex as ParseHex
from .pretrained import Tokenizer as Tokenizer
from .segments import CumulativeLengths as CumulativeLengths
from .sentencepieces import SentencePieceModel as SentencePieceModel
from .sentencepieces import SentencePieceTokenizer as SentencePieceTokenizer
from .sentencepieces import SentencePieceVocab as SentencePieceVocab
from .sentencepieces import SPieceTokenizerOutType as SPieceTokenizerOutType
from .sequences import AddToken as AddToken
from .sequences import Ngram as Ngram
from .sequences import SlidingWindow as SlidingWindow
from .sequences import Truncate as Truncate
from .sequences import TruncateSequencePair as TruncateSequencePair
from .tokenizers import PythonTokenizer as PythonTokenizer
from .tokenizers import RegexTokenizer as RegexTokenizer
from .tokenizers import UnicodeCharTokenizer as UnicodeCharTokenizer
from .tokenizers import WhitespaceTokenizer as WhitespaceTokenizer
from .vocab import Lookup as Lookup
from .vocab import Vocab as Vocab
