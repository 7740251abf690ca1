"""Transforms that give one value for each string."""

from __future__ import annotations

import re
import unicodedata
from abc import abstractmethod

import numpy as np
from numpy.typing import DTypeLike

from mploader import checks, extras
from mploader.columns.columns import Column
from mploader.columns.strings import Strings
from mploader.declared import Option
from mploader.text.base import PackedTransform, check_text, numbers_like

# Unicode's Default_Ignorable_Code_Point, which ``unicodedata`` does not offer.
_IGNORABLE = re.compile(
    "[\u00ad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e"
    "\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3"
    "\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)


class NormalizeForm(Option):
    """A Unicode normalization form. ``NONE`` leaves text as it is.

    ``NFC`` joins letters with their accents, and ``NFD`` separates them. ``NFKC`` and ``NFKD`` also
    replace variants, such as ligatures and full-width letters, by the plain characters.

    Example:
        >>> len(str(text.NormalizeUTF8(text.NormalizeForm.NFD)("é")))
        2
    """

    NONE, NFC, NFKC, NFD, NFKD = range(5)


def normalized(text: str, form: NormalizeForm) -> str:
    return unicodedata.normalize(form.name, text) if form else text  # type: ignore[arg-type]


def case_folded(text: str) -> str:
    """Apply Unicode's NFKC_Casefold mapping."""
    if text.isascii():
        return text.lower()
    folded = unicodedata.normalize("NFKC", text).casefold()
    return unicodedata.normalize("NFKC", _IGNORABLE.sub("", folded))


def compiled(name: str, pattern: str) -> re.Pattern[str]:
    r"""Compile the argument ``name`` as a regular expression that may use ICU's ``\x{4E00}``."""

    def spelled(match: re.Match[str]) -> str:
        return rf"\U{int(match[1], 16):08x}" if match[1] else match[0]

    regex = extras.require("regex", "text")
    try:
        return regex.compile(
            re.sub(r"\\x\{([0-9a-fA-F]+)\}|\\.", spelled, check_text(name, pattern))
        )
    except regex.error as error:
        raise ValueError(f"{name} {pattern!r} is not a regular expression: {error}") from None


class _Rewriting(PackedTransform):
    @abstractmethod
    def rewrite(self, text: str) -> str:
        """Return the result for one string.

        Args:
            text: The string.
        """

    def packed(self, strings: Strings) -> list[Column]:
        return [Strings.of(list(map(self.rewrite, strings.tolist())), strings.shapes)]


class CaseFold(_Rewriting):
    """Puts text of any shape in lower case for matching, and normalizes it to NFKC.

    Example:
        >>> text.CaseFold()(["Hello", "Straße"]).tolist()
        ['hello', 'strasse']
    """

    def rewrite(self, text: str) -> str:
        return case_folded(text)


class NormalizeUTF8(_Rewriting):
    """Puts text of any shape in one Unicode normalization form.

    Args:
        normalize_form: A ``NormalizeForm`` or its name.

    Example:
        >>> text.NormalizeUTF8()(["ﬁne", "x²"]).tolist()
        ['fine', 'x2']
    """

    def __init__(self, normalize_form: NormalizeForm | str = NormalizeForm.NFKC) -> None:
        self.form = NormalizeForm(normalize_form)

    def rewrite(self, text: str) -> str:
        return normalized(text, self.form)


class RegexReplace(_Rewriting):
    """Replaces the matches of a regular expression in text of any shape.

    It needs the ``text`` extra.

    Args:
        pattern: The expression, in the syntax of the ``regex`` library.
        replace: The new text. ``$1`` and ``${name}`` stand for groups, and a backslash escapes the
            next character.
        replace_all: Whether to replace every match. If not, only the first is replaced.

    Raises:
        ValueError: If ``pattern`` is invalid, or ``replace`` names a group that it lacks.

    Example:
        >>> text.RegexReplace("([0-9]+)%", "$1 percent")(["up 5%"]).tolist()
        ['up 5 percent']
    """

    def __init__(self, pattern: str, replace: str, replace_all: bool = True) -> None:
        self.pattern = compiled("pattern", pattern)
        self.count = 0 if checks.flag("replace_all", replace_all) else 1
        marks = r"\$(\d+)|\$\{(\w+)\}|\\u([0-9a-fA-F]{4})|\\(.?)"
        self.template = re.sub(marks, self._in_python, check_text("replace", replace), flags=re.S)

    def _in_python(self, match: re.Match[str]) -> str:
        digits, name, code, plain = match.groups()
        if digits is None and name is None:
            return (chr(int(code, 16)) if code else plain).replace("\\", r"\\")
        rest = ""
        while digits and len(digits) > 1 and int(digits) > self.pattern.groups:
            digits, rest = digits[:-1], digits[-1] + rest
        if name not in self.pattern.groupindex if name else int(digits) > self.pattern.groups:
            raise ValueError(f"replace has {match[0]}, but the pattern has no such group")
        return rf"\g<{name or digits}>{rest}"

    def rewrite(self, text: str) -> str:
        return self.pattern.sub(self.template, text, self.count)


class ToNumber(PackedTransform):
    """Reads each string as a number. It takes text of any shape.

    Args:
        data_type: The dtype of the result, an integer or a float.

    Raises:
        ValueError: When it runs, if a string is not a number that ``data_type`` can hold, such as
            "1.9" for an integer.

    Example:
        >>> text.ToNumber(np.int32)(["12", "-3"]).tolist()
        [12, -3]
    """

    def __init__(self, data_type: DTypeLike) -> None:
        self.dtype = checks.dtype("data_type", data_type)
        checks.choice("the kind of data_type", self.dtype.kind, "iuf")

    def packed(self, strings: Strings) -> list[Column]:
        return [numbers_like(self._numbers(strings.tolist()), strings)]

    def _numbers(self, texts: list[str]) -> np.ndarray:
        try:
            if "_" not in "".join(texts):  # Python would skip it
                with np.errstate(over="raise"):
                    return np.array(
                        list(map(float if self.dtype.kind == "f" else int, texts)), self.dtype
                    )
        except (ValueError, ArithmeticError):
            pass
        for text in texts if len(texts) > 1 else ():
            self._numbers([text])
        raise ValueError(f"{texts[0]!r:.80} is no {self.dtype.name}")
