"""Files of tokens: Megatron's, and flat ones with or without NumPy's header."""

from __future__ import annotations

import dataclasses
import glob
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike

from mploader import checks
from mploader.columns.columns import Column, Selection
from mploader.columns.slices import LazySlices
from mploader.formats import megatron
from mploader.pipeline.source import SourceDataset
from mploader.plan.source import Reader
from mploader.samplers import Sampler
from mploader.sources.base import FileSource
from mploader.sources.files import PathLike, resolve
from mploader.sources.filesets import Patterns, by_part, expand
from mploader.storage.derived import cached_index
from mploader.storage.file import File

_STRETCH = 1 << 16  # tokens in a row of a flat file, unless something else is said
_SCANNED_AT_ONCE = 1 << 24
_LONGEST_HEADER = 1 << 16
_MOST_MAPPED = 8192
# llm.c starts its files with 256 int32s: one of these, a version and the number of tokens.
_LLM_C_DTYPES, _LLM_C_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024


class _Rows(Protocol):
    """Where the rows of one file are."""

    def __len__(self) -> int: ...

    def spans(self, rows: np.ndarray, /) -> tuple[np.ndarray, np.ndarray]:
        """The first token of each row, and its length."""


@dataclasses.dataclass(frozen=True)
class _Stretches:
    count: int
    length: int
    stride: int
    total: int

    def __len__(self) -> int:
        return self.count

    def spans(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return rows * self.stride, np.minimum(self.total - rows * self.stride, self.length)


@dataclasses.dataclass(frozen=True)
class _Documents:
    bounds: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def spans(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.bounds[rows], self.bounds[rows + 1] - self.bounds[rows]


@dataclasses.dataclass(frozen=True)
class _Options:
    dtype: np.dtype | None
    length: int | None
    stride: int | None
    eos_id: int | None


def _open(file: File, index: File | None, options: _Options) -> tuple[np.ndarray, _Rows]:
    """A file's tokens as one vector, and its rows."""
    data, rows = file.map(), None
    if index is not None:
        rows = index.verified(lambda: megatron.Index.parse(index.map(), index.path))
        dtype, start, total = rows.dtype, 0, index.verified(rows.total)
    else:
        head = file.verified(data[:_LONGEST_HEADER].tobytes)
        dtype, start, total, rows = _header(head, file, options.dtype)  # type: ignore[assignment]
    if options.dtype not in (None, dtype) or dtype.kind not in "iu":
        wanted = "integers" if dtype.kind not in "iu" else options.dtype
        raise ValueError(f"{file.path} holds {dtype}, and not {wanted}")
    if (size := start + total * dtype.itemsize) != file.size:
        raise ValueError(
            f"{file.path} has {file.size:,} bytes, but its {total:,} tokens of {dtype} need "
            f"{size:,}. It is cut short, or has another dtype or index."
        )
    tokens = data[start:].view(dtype)
    if options.length:
        stride = options.stride or options.length
        count = max((total - options.length) // stride + 1, 0)
        return tokens, _Stretches(count, options.length, stride, total)
    if (eos_id := options.eos_id) is not None:
        kind = f"documents 1 {dtype.str} {eos_id}"
        return tokens, _Documents(cached_index(file, kind, lambda: _bounds(tokens, eos_id)))
    if rows is None:
        return tokens, _Stretches(-(-total // _STRETCH), _STRETCH, _STRETCH, total)
    return tokens, rows


def _header(
    head: bytes, file: File, given: np.dtype | None
) -> tuple[np.dtype, int, int, _Rows | None]:
    """The dtype, the first token's byte, the number of tokens, and the rows if it tells them."""
    if head.startswith(npy.MAGIC_PREFIX):
        opened = io.BytesIO(head)
        try:
            is_first = npy.read_magic(opened) == (1, 0)
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, is_fortran, dtype = read(opened)
        except ValueError as error:
            raise ValueError(f"{file.path} has a damaged header: {error}") from None
        if len(shape) == 1:
            return dtype, opened.tell(), shape[0], None
        if len(shape) != 2 or is_fortran:
            raise ValueError(f"{file.path} must be a vector, or a matrix in C order, not {shape}")
        total = shape[0] * shape[1]
        return dtype, opened.tell(), total, _Stretches(shape[0], shape[1], shape[1], total)
    if len(head) >= _LLM_C_BYTES and int.from_bytes(head[:4], "little") in _LLM_C_DTYPES:
        magic, _, total = np.frombuffer(head, "<i4", 3).tolist()
        return np.dtype(_LLM_C_DTYPES[magic]), _LLM_C_BYTES, total, None
    if given is None:
        raise ValueError(
            f"{file.path} has no header and no .idx beside it, so give its dtype, such as "
            "dtype='uint16'"
        )
    return given, 0, -(-file.size // given.itemsize), None


def _bounds(tokens: np.ndarray, eos_id: int) -> np.ndarray:
    ends = [
        np.flatnonzero(tokens[start : start + _SCANNED_AT_ONCE] == eos_id) + start + 1
        for start in range(0, len(tokens), _SCANNED_AT_ONCE)
    ]
    is_unfinished = len(tokens) and tokens[-1] != eos_id
    return np.concatenate([[0], *ends, *[[len(tokens)]] * bool(is_unfinished)])


class TokenSource(FileSource):
    def __init__(
        self,
        files: Sequence[File],
        indexes: Sequence[File | None],
        options: _Options,
        column: str,
        dtype: np.dtype,
    ) -> None:
        self.files, self.indexes, self.options = files, indexes, options
        self.columns, self.dtype = (column,), dtype
        self._opened: dict[int, tuple[np.ndarray, _Rows]] = {}
        super().__init__(files, [len(self._part(part)[1]) for part in range(len(files))])

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_opened": {}}

    def _part(self, part: int) -> tuple[np.ndarray, _Rows]:
        if (found := self._opened.get(part)) is None:
            if len(self._opened) >= _MOST_MAPPED:
                self._opened = {}
            found = self._opened[part] = _open(self.files[part], self.indexes[part], self.options)
        return found

    def check_file(self, part: int, record: int | None = None) -> None:
        super().check_file(part, record)
        if index := self.indexes[part]:
            index.check(record)

    def _spans(self, rows: np.ndarray) -> Iterator[tuple[int, Selection, np.ndarray, np.ndarray]]:
        for part, where, inside in by_part(self.bounds, rows):
            tokens, layout = self._part(part)
            starts, lengths = layout.spans(inside)
            inside_file = (starts >= 0) & (lengths >= 0) & (lengths <= len(tokens) - starts)
            if not inside_file.all():
                record, path = inside[inside_file.argmin()], self.files[part].path
                raise ValueError(f"the index of {path} is damaged: document {record} is outside it")
            yield part, where, starts, lengths

    def _slices(self, rows: np.ndarray) -> LazySlices:
        places, parts = np.empty((len(rows), 3), np.int64), list[int]()
        for part, where, starts, lengths in self._spans(rows):
            places[where, 0], places[where, 1], places[where, 2] = len(parts), starts, lengths
            parts.append(part)
        names = [str(self.files[part].path) for part in parts]
        return LazySlices([self._part(part)[0] for part in parts], names, places, self.dtype)

    def row_lengths(self, rows: np.ndarray) -> np.ndarray:
        """The tokens in each of ``rows``, none of which is read."""
        return self.verified(self._slices, rows).lengths.copy()

    def open(self) -> Reader:
        def read(rows: np.ndarray) -> dict[str, Column]:
            self.verify_lazily(rows)
            return {self.columns[0]: self.verified(self._slices, rows)}

        return read


class TokenDataset(SourceDataset):
    """Rows of tokens, from Megatron's ``.bin`` and ``.idx``, from ``.npy``, or from flat files.

    A row is a document of a Megatron file, or a row of a matrix. A flat file has no documents
    unless ``eos_id`` is given, so its rows are stretches of 65,536 tokens, ready for ``pack``.

    Args:
        dataset_files: A path, a glob pattern or a list of them, which are read in sorted order.
            Megatron's files may be named without their suffix.
        dtype: The dtype of a flat file that has no header, such as "uint16".
        length: Makes each row this many tokens, whatever the documents. A file's last, incomplete
            row is left out.
        stride: The tokens from the start of one such row to the next. ``length - 1`` makes the last
            token of each row the first of the next, as inputs and their targets need.
        eos_id: Ends a document after each of these tokens. The file is scanned once for them.
        column_name: The name of the column.
        output_dtype: The dtype of the rows. A token that does not fit is an error.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        num_shards: The number of ranks that divide the rows, as ``DistributedSampler`` does.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.

    Raises:
        ValueError: If a file is damaged, or its dtype is not known.

    Example:
        >>> np.array([5, 6, 0, 7, 0], np.uint16).tofile("train.bin")
        >>> documents = ml.TokenDataset("train.bin", "uint16", eos_id=0, shuffle=False)
        >>> [tokens.tolist() for (tokens,) in documents]
        [[5, 6, 0], [7, 0]]
    """

    def __init__(
        self,
        dataset_files: Patterns,
        dtype: DTypeLike | None = None,
        *,
        length: int | None = None,
        stride: int | None = None,
        eos_id: int | None = None,
        column_name: str = "tokens",
        output_dtype: DTypeLike = "int32",
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        options = _Options(
            None if dtype is None else _integers("dtype", dtype),
            checks.optional_integer("length", length, 1),
            checks.optional_integer("stride", stride, 1),
            checks.optional_integer("eos_id", eos_id),
        )
        if length is not None and eos_id is not None:
            raise ValueError("give length for rows of one length or eos_id for documents, not both")
        if stride is not None and length is None:
            raise ValueError("stride is for rows of one length, so give length too")
        given: Any = dataset_files if isinstance(dataset_files, list | tuple) else [dataset_files]
        found = expand("dataset_files", [_with_suffix(item) for item in given])
        # A pattern may match the indexes too.
        files = [file for file in found if not str(file.path).endswith(".idx")]
        if not files:
            raise FileNotFoundError(f"dataset_files {dataset_files} matches no file of tokens")
        (column,) = checks.names("column_name", [column_name])
        wanted = _integers("output_dtype", output_dtype)
        source = TokenSource(files, [*map(_index_of, files)], options, column, wanted)
        super().__init__(
            source, None, num_samples, num_parallel_workers, shuffle, sampler, num_shards, shard_id
        )

    @classmethod
    def from_path(cls, path: Path) -> TokenDataset | None:
        listed = sorted(path.glob("*.idx")) if path.is_dir() else [path]
        stems = [(p.parent, p.name[:-4]) for p in listed if p.name.endswith((".bin", ".idx"))]
        pairs = [(folder / f"{stem}.bin", folder / f"{stem}.idx") for folder, stem in stems]
        files = [tokens for tokens, index in pairs if tokens.is_file() and index.is_file()]
        return cls(files) if files else None


def _integers(name: str, dtype: DTypeLike) -> np.dtype:
    if (found := checks.dtype(name, dtype)).kind not in "iu":
        raise ValueError(f"{name} must be that of integers, but it is {found}")
    return found


def _with_suffix(item: PathLike) -> PathLike:
    """The file of tokens, for Megatron's prefix or its index."""
    if not isinstance(item, str | os.PathLike) or glob.has_magic(name := str(item)):
        return item
    if name.endswith(".idx"):
        return name.removesuffix(".idx") + ".bin"
    return (
        f"{name}.bin" if not resolve(item).is_file() and resolve(f"{name}.bin").is_file() else item
    )


def _index_of(file: File) -> File | None:
    place = file.remote or Path(file.path)
    if not place.name.endswith(".bin"):
        return None
    path = place.parent / megatron.index_name(place.name)
    return File.at(path) if path.is_file() else None
