"""The arguments of sources as options of a command, and errors that advise them as such."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Callable
from typing import TypeVar

import click

F = TypeVar("F", bound=Callable[..., object])


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        raise ValueError(f"{text!r} is no Python value, such as {{'name': 0}}") from None


def _names(text: str) -> object:
    return _literal(text) if text.startswith(("[", "{")) else text.split(",")


def _character(text: str) -> str | None:
    return {"\\t": "\t", "None": None}.get(text, text)


# Each argument's parser, or None for a flag; what stands for its value; and its help.
_OPTIONS: dict[str, tuple[Callable[[str], object] | None, str, str]] = {
    "columns_list": (_names, "A,B", "The columns to read."),
    "encoding": (str, "NAME", "The encoding of text or annotations."),
    "field_delim": (_character, "CHAR", "CSV: the character between fields."),
    "quote_char": (_character, "CHAR", "CSV: the quote, or None."),
    "decimal_point": (str, "CHAR", "CSV: the character before a fraction."),
    "header": (None, "", "CSV: whether there is a header."),
    "column_names": (_names, "A,B", "CSV: the names of the fields."),
    "column_defaults": (_literal, "DICT", "CSV: a value of each column's type."),
    "skip_rows": (int, "N", "CSV: the lines before the header."),
    "skip_footer": (int, "N", "CSV: the rows after the data."),
    "fill_empty": (None, "", "CSV: whether empty numbers take their defaults."),
    "missing_values": (_names, "A,B", "CSV: texts that count as empty."),
    "column_types": (_literal, "DICT", "Tables: the dtype to cast to, by column."),
    "fill_values": (_literal, "DICT", "Tables: the value for a null, by column."),
    "schema": (str, "FILE", "TFRecord: the schema's JSON file."),
    "dtype": (str, "NAME", "Tokens: the dtype of a flat file."),
    "task": (str, "NAME", "COCO, VOC and CLUE: the task."),
    "usage": (str, "NAME", "The part to read, such as train or test."),
    "extensions": (_names, "A,B", "Image folders: the endings of the files."),
    "class_indexing": (_literal, "DICT", "Images: the label of each class."),
}
_VALUE = r"""'(?:\\.|[^'\\])*'|"[^"]*"|\[[^]]*]|\{[^}]*}|\w+"""
# A name that is also an ordinary word is an argument only where it is given a value.
_ADVICE = re.compile(
    rf"(?<![\w/'-])(?:({'|'.join(_OPTIONS)})=({_VALUE})"
    rf"|({'|'.join(name for name in _OPTIONS if '_' in name)}|(?<= in )extensions)(?![\w/']))"
)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def source_options(command: F) -> F:
    """Add the options. ``given`` picks out those that the user gave."""
    for name, (parse, value, text) in reversed(_OPTIONS.items()):
        if parse:
            command = click.option(_flag(name), type=parse, metavar=value, help=text)(command)
        else:
            both = f"{_flag(name)}/--no{_flag(name)[1:]}"
            command = click.option(both, default=None, help=text)(command)
    return command


def given(values: dict[str, object]) -> dict[str, object]:
    origin = click.get_current_context().get_parameter_source
    return {n: v for n, v in values.items() if origin(n) is click.core.ParameterSource.COMMANDLINE}


def as_options(message: str) -> str:
    """Reword a source's error, so that "field_delim=';'" becomes "--field-delim ';'"."""

    def option(found: re.Match[str]) -> str:
        name, value = found[1] or found[3], found[2]
        if value is None or value == "True":
            return _flag(name)
        if value == "False":
            return f"--no{_flag(name)[1:]}"
        is_text = value.startswith(("'", '"'))
        return f"{_flag(name)} {shlex.quote(value[1:-1] if is_text else value)}"

    message = re.sub(
        r"call mploader\.config\.set_error_samples_mode.*built", "give --on-error skip", message
    )
    return _ADVICE.sub(option, message)
