"""Megatron's indexed token files: the tokens in a ``.bin``, and their sequences in an ``.idx``.

The index has a header, each sequence's length and its offset in bytes, and then the first sequence
of each document followed by the number of sequences. All numbers are little-endian.
"""

from __future__ import annotations

import shutil
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mploader.columns.casts import BadRow
from mploader.formats.writers import Values, Writer

_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, document bounds
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats
_UINT16, _INT32 = 8, 4
_AT_ONCE = 1 << 22


def index_name(name: str) -> str:
    return name.removesuffix(".bin") + ".idx"


class Index(NamedTuple):
    """Views of an index's bytes."""

    dtype: np.dtype
    lengths: np.ndarray
    offsets: np.ndarray
    firsts: np.ndarray

    @classmethod
    def parse(cls, data: np.ndarray, path: object) -> Index:
        if len(data) < _HEADER.size or data[: len(_MAGIC)].tobytes() != _MAGIC:
            raise ValueError(f"{path} is not a Megatron index, which starts with MMIDIDX")
        _, version, code, count, bounds = _HEADER.unpack(data[: _HEADER.size].tobytes())
        if version != _VERSION:
            raise ValueError(f"{path} has version {version}, and only {_VERSION} is read")
        if code not in _DTYPES:
            raise ValueError(f"{path} has the dtype code {code}, which is not that of an integer")
        ends = _HEADER.size, _HEADER.size + 4 * count, _HEADER.size + 12 * count
        if len(data) < (size := ends[2] + 8 * bounds):
            raise ValueError(f"{path} is cut short: it has {len(data):,} bytes of {size:,}")
        lengths, offsets = data[ends[0] : ends[1]].view("<i4"), data[ends[1] : ends[2]].view("<i8")
        firsts = data[ends[2] : size].view("<i8")
        if not bounds or firsts[0] != 0 or firsts[-1] != count:
            raise ValueError(f"{path} is damaged: its documents do not cover its sequences")
        return cls(np.dtype(_DTYPES[code]), lengths, offsets, firsts)

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def _starts(self, sequences: np.ndarray) -> np.ndarray:
        """The first token of each sequence, or for the one after the last, the number of tokens."""
        if not (count := len(self.offsets)):
            return np.zeros_like(sequences)
        starts = self.offsets[sequences.clip(0, count - 1)] // self.dtype.itemsize
        return np.where(sequences < count, starts, starts + self.lengths[-1])

    def total(self) -> int:
        return int(self._starts(np.array([len(self.offsets)]))[0])

    def spans(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first token of each of these documents, and its length."""
        starts = self._starts(self.firsts[documents])
        return starts, self._starts(self.firsts[documents + 1]) - starts


class MegatronWriter(Writer):
    """Writes each row as a document: as uint16 if all of a file's tokens fit, and else as int32."""

    def __init__(self, paths: Sequence[Path], compression: str | None) -> None:
        if compression:
            raise ValueError("token files cannot be compressed")
        super().__init__(paths, compression)
        self._codes = [_UINT16] * len(paths)
        for path in paths:
            path.touch()
            self._lengths_path(path).touch()

    @classmethod
    def names(cls, name: str, count: int) -> list[str]:
        return super().names(name.removesuffix(".bin") + ".bin", count)

    @classmethod
    def companions(cls, name: str) -> list[str]:
        return [index_name(name)]

    @staticmethod
    def _lengths_path(path: Path) -> Path:
        return path.with_name(f"{path.name}.lengths")

    def write(self, file: int, columns: Mapping[str, Values]) -> None:
        if len(columns) > 1:
            raise BadRow(0, f"a token file has one column, so project one of {list(columns)}")
        (column,) = columns.values()
        if column.rank != 1 or (column.values.dtype.kind not in "iu" and len(column.values)):
            raise column.refusal("a token file holds vectors of integers")
        tokens, path = column.exactly("<i4"), self.paths[file]
        if self._codes[file] == _UINT16 and (tokens >> 16).any():
            self._widen(path)
            self._codes[file] = _INT32
        with open(path, "ab") as out:
            out.write(tokens.astype(_DTYPES[self._codes[file]]).data)
        with open(self._lengths_path(path), "ab") as out:
            out.write(column.counts.astype("<i4").data)

    @staticmethod
    def _widen(path: Path) -> None:
        narrow = path.rename(path.with_name(f"{path.name}.narrow"))
        with open(narrow, "rb") as given, open(path, "wb") as out:
            while piece := given.read(_AT_ONCE):
                out.write(np.frombuffer(piece, "<u2").astype("<i4").data)
        narrow.unlink()

    def finish(self) -> None:
        for path, code in zip(self.paths, self._codes, strict=True):
            lengths_path, itemsize = self._lengths_path(path), np.dtype(_DTYPES[code]).itemsize
            count, offset = lengths_path.stat().st_size // 4, 0
            index_path = path.with_name(index_name(path.name))
            with open(lengths_path, "rb") as lengths, open(index_path, "wb") as out:
                out.write(_HEADER.pack(_MAGIC, _VERSION, code, count, count + 1))
                shutil.copyfileobj(lengths, out)
                lengths.seek(0)
                while piece := lengths.read(_AT_ONCE):
                    sizes = np.frombuffer(piece, "<i4").astype("<i8") * itemsize
                    out.write((offset + sizes.cumsum() - sizes).astype("<i8").data)
                    offset += int(sizes.sum())
                for first in range(0, count + 1, _AT_ONCE):
                    out.write(np.arange(first, min(first + _AT_ONCE, count + 1), dtype="<i8").data)
