"""Writes each column as an HDF5 dataset whose first axis is the row."""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mploader.columns import casts
from mploader.columns.casts import BadRow, cut
from mploader.columns.columns import bounds_of
from mploader.formats.writers import Values, Writer

if TYPE_CHECKING:
    import h5py

_CHUNK_BYTES = 64 << 10
_SPARE = "\x01"  # the name of a dataset that is being replaced


class _Unfailing(io.FileIO):
    """A file that holds in memory what the disk refuses, until ``check`` raises the error.

    HDF5 cannot close a file after a write has failed, and then crashes the process.
    """

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self._error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def check(self) -> None:
        if self._error:
            raise self._error

    def write(self, data: Any) -> int:
        start, whole = self.tell(), memoryview(data).cast("B")
        rest = whole
        try:
            while rest and not self._error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error.with_traceback(None)
        if self._error:
            self._unwritten.append((start, bytes(whole)))
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        start, out = self.tell(), memoryview(buffer).cast("B")
        count = super().readinto(out) or 0
        out[count:] = bytes(len(out) - count)
        for at, data in self._unwritten:
            first, last = max(at, start), min(at + len(data), start + len(out))
            if first < last:
                out[first - start : last - start] = data[first - at : last - at]
        return len(out)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return 0


class HDF5Writer(Writer):
    """A column of vectors becomes one of variable length when its second length comes."""

    def __init__(self, paths: Sequence[Path], compression: str | None) -> None:
        if compression == "ZLIB":
            raise ValueError("HDF5 calls its compression 'GZIP'; give that as compression_type")
        super().__init__(paths, compression)
        self._shapes: dict[str, tuple[int, ...] | None] = {}  # None where the length varies

    @contextlib.contextmanager
    def _open(self, path: Path, mode: str = "r+") -> Iterator[h5py.File]:
        import h5py

        with _Unfailing(path, "w+" if mode == "w" else mode) as self._raw:
            with h5py.File(self._raw, mode, track_order=mode == "w" or None) as file:
                yield file
            self._raw.check()

    def _create(
        self, file: h5py.File, name: str, dtype: np.dtype, shape: tuple[int, ...]
    ) -> h5py.Dataset:
        rows = max(_CHUNK_BYTES // max(math.prod(shape) * np.dtype(dtype).itemsize, 1), 1)
        return file.create_dataset(
            name,
            (0, *shape),
            dtype,
            maxshape=(None, *(size or None for size in shape)),
            chunks=(rows, *(size or 1 for size in shape)),
            compression="gzip" if self.compression else None,
        )

    def _begin(self, columns: Mapping[str, Values]) -> None:
        import h5py

        for name, column in columns.items():
            if column.values.dtype.kind not in "biufcUT":
                raise column.refusal("we store only numbers and text in HDF5")
            nested = any(other.startswith(f"{name}/") for other in columns)
            if nested or {"", "."} & set(name.split("/")):
                raise column.refusal("its name cannot be a dataset's path. Rename it.")
            self._shapes[name] = tuple(column.shapes[0].tolist())
        for path in self.paths:
            with self._open(path, "w") as file:
                for name, column in columns.items():
                    dtype = h5py.string_dtype() if column.is_text else column.values.dtype
                    self._create(file, name, dtype, self._shapes[name] or ())

    def write(self, file: int, columns: Mapping[str, Values]) -> None:
        if not self._shapes:
            self._begin(columns)
        rows = {name: self._rows(column) for name, column in columns.items()}
        with self._open(self.paths[file]) as opened:
            for name, values in rows.items():
                _append(opened[name], values)

    def _rows(self, column: Values) -> np.ndarray:
        name, values, shape = column.name, column.values, self._shapes[column.name]
        if shape is not None and (wrong := (column.shapes != shape).any(axis=1)).any():
            if column.rank > 1 or column.is_text:
                row = wrong.argmax()
                change = casts.changed(name, values.dtype, column.shapes[row], values.dtype, shape)
                raise BadRow(row, f"{change}, and HDF5 lets only a vector of numbers vary")
            self._let_vary(name)
            shape = None
        if shape is None:
            return _objects(cut(values, bounds_of(column.counts)))
        if column.is_text:
            values = _objects(column.strings())
            for item in (n for n, text in enumerate(values) if b"\0" in text):
                raise BadRow(item // math.prod(shape), f"{name!r} holds a null character")
        return values.reshape(len(column.shapes), *shape)

    def _let_vary(self, name: str) -> None:
        import h5py

        self._shapes[name] = None
        for path in self.paths:
            with self._open(path) as file:
                file.move(name, _SPARE)
                fixed = file[_SPARE]
                varied = self._create(file, name, h5py.vlen_dtype(fixed.dtype), ())
                step = 16 * fixed.chunks[0]
                for start in range(0, len(fixed), step):
                    _append(varied, _objects(list(fixed[start : start + step])))
                    self._raw.check()
                del file[_SPARE]

    def finish(self) -> None:
        """Do nothing, since each file is complete after each write."""


def _objects(items: Sequence[object]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def _append(dataset: h5py.Dataset, rows: np.ndarray) -> None:
    start = len(dataset)
    dataset.resize(start + len(rows), axis=0)
    if rows.size:  # assigning would make a matrix of vectors that happen to be equally long
        dataset.write_direct(np.ascontiguousarray(rows).view(dataset.dtype), dest_sel=np.s_[start:])
