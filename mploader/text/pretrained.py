"""The tokenizer of a pretrained model, from its ``tokenizer.json``."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

import numpy as np

from mploader import checks, extras
from mploader.columns import overheads
from mploader.columns.columns import Column, Ragged
from mploader.columns.strings import Strings
from mploader.text.base import PackedTransform

# The library's threads would compete with the workers, and its pool does not survive a fork.
_PARALLELISM = "TOKENIZERS_PARALLELISM"
_BLOCK_S = 1.5e-3  # roughly, to read and hand over a block of text, however few its rows


class Tokenizer(PackedTransform):
    """Turns a string into a vector of int32 ids, with any Hugging Face ``tokenizer.json``.

    It needs the ``text`` extra. The file's own padding and truncation are not used, so no token is
    lost. ``len(tokenizer)`` is the size of its vocabulary.

    Args:
        tokenizer_file: The path of a ``tokenizer.json``, or of the folder that holds it.
        eos_token: A token to put after each text, such as "<|endoftext|>", or its id.
        bos_token: A token to put before each text, or its id.
        add_special_tokens: Whether to add the tokens that the file's own template does.

    Raises:
        ValueError: If the file is not a tokenizer, lacks one of those tokens, or has BPE dropout,
            which cannot be seeded.

    Example:
        >>> import tokenizers
        >>> words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<eos>": 0, "a": 1, "b": 2}))
        >>> words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        >>> words.save("tokenizer.json")
        >>> text.Tokenizer("tokenizer.json", eos_token="<eos>")("a b a").tolist()
        [1, 2, 1, 0]
    """

    def __init__(
        self,
        tokenizer_file: str | os.PathLike[str],
        eos_token: str | int | None = None,
        bos_token: str | int | None = None,
        add_special_tokens: bool = True,
    ) -> None:
        library, path = extras.require("tokenizers", "text"), Path(tokenizer_file).expanduser()
        path = path / "tokenizer.json" if path.is_dir() else path
        content, self._is_compiled = path.read_bytes(), hasattr(library, "CompiledTokenizer")
        try:
            loaded = library.Tokenizer.from_str(content.decode("utf-8-sig"))
            if self._is_compiled:  # from tokenizers 1.0, another class encodes
                loaded.padding = loaded.truncation = None
                self._tokenizer = loaded.compile()
            else:
                loaded.no_padding()
                loaded.no_truncation()
                self._tokenizer = loaded
        except Exception as error:  # the library raises no narrower type
            raise ValueError(f"{path} is not a tokenizer.json: {error}") from None
        if getattr(loaded.model, "dropout", None):
            raise ValueError(f"{path} has BPE dropout, which no seed repeats. Make it null.")
        self._before, self._after = (
            self._ids("bos_token", bos_token),
            self._ids("eos_token", eos_token),
        )
        self.add_special_tokens = checks.flag("add_special_tokens", add_special_tokens)

    def __len__(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def _ids(self, name: str, token: str | int | None) -> list[int]:
        if token is None:
            return []
        if not isinstance(token, str):
            return [checks.integer(name, token, 0, np.iinfo(np.int32).max)]
        if (found := self._tokenizer.token_to_id(token)) is None:
            added = [each.content for each in self._tokenizer.get_added_tokens_decoder().values()]
            raise ValueError(f"{name} {token!r} is no token. The special ones are {added!r:.200}")
        return [found]

    def packed(self, texts: Strings) -> list[Column]:
        self.need_rank(texts, 0)
        overheads.note(_BLOCK_S)
        is_serial = os.environ.setdefault(_PARALLELISM, "false") == "false"
        if self._is_compiled and is_serial:
            extras.require("tokenizers", "text").set_max_threads(1)
        # Before 1.0, encode_batch tracks offsets, which is slower.
        tokenizer = self._tokenizer
        encode = tokenizer.encode_batch if self._is_compiled else tokenizer.encode_batch_fast
        encoded = encode(texts.tolist(), add_special_tokens=self.add_special_tokens)
        rows = [self._before + each.ids + self._after for each in encoded]
        shapes = np.array([*map(len, rows)], np.int64)[:, None]
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32, shapes.sum())
        return [Ragged(ids, shapes)]
