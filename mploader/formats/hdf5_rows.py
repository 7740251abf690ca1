"""Reads chosen rows of an HDF5 file: where they lie if it can, and through h5py if it cannot."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mploader.blocks import exact
from mploader.blocks.exact import BadRow
from mploader.formats.hdf5 import Piece, Stored, as_in_memory
from mploader.workers import slots

Target = tuple[str, Piece, np.ndarray]  # a column's name, and its (rows, piece.count) to fill
_ALWAYS_KEPT = 2  # more slabs, whatever their size: columns are read side by side
_SMALL_CHUNK_BYTES = 8 << 10  # below it, Python costs more than ISA-L saves


class Slabs:
    """Whole rows of chunks, inflated. The last ones used are kept, up to ``budget`` bytes."""

    def __init__(self, budget: int) -> None:
        self._budget, self._bytes = budget, 0
        self._kept: dict[tuple[str, str, int], np.ndarray] = {}

    def rows(self, path: str, stored: Stored, numbers: np.ndarray, file: Callable[[], Any]) -> Any:
        """These rows in one array. No chunk is inflated twice for them."""
        slabs, inside = np.divmod(numbers, stored.slab_rows)
        order = np.argsort(slabs, kind="stable")
        out = None
        for where in np.split(order, np.flatnonzero(np.diff(slabs[order])) + 1):
            key = path, stored.name, int(slabs[where[0]])
            slab = self._kept.pop(key, None)
            if slab is None:
                start = key[2] * stored.slab_rows
                slab = _read(file()[stored.name], slice(start, start + stored.slab_rows), where[0])
                self._bytes += slab.nbytes
            while self._bytes > self._budget and len(self._kept) > _ALWAYS_KEPT:
                self._bytes -= self._kept.pop(next(iter(self._kept))).nbytes
            self._kept[key] = slab
            if out is None:
                out = slots.empty((len(numbers), *slab.shape[1:]), slab.dtype)
            out[where] = slab[inside[where]]
        return out


def _read(dataset: Any, selection: Any, position: int) -> np.ndarray:
    from h5py import h5s

    try:
        kind, (rows, *inner) = dataset.id.get_type(), dataset.shape
        if not as_in_memory(kind):
            return dataset[selection]
        # Without conversion, which is quicker, and which HDF5 lacks for PyTables' booleans.
        shape, space = (min(selection.stop, rows) - selection.start, *inner), dataset.id.get_space()
        out = np.zeros(shape, dataset.dtype)
        if out.size and not _inflate(dataset, selection.start, out):
            space.select_hyperslab((selection.start, *[0] * len(inner)), shape)
            dataset.id.read(h5s.create_simple(shape), space, out, kind)
        return out
    except OSError as error:
        raise BadRow(position, f"its chunk of {dataset.name!r} is damaged: {error}") from None


def _inflate(dataset: Any, start: int, out: np.ndarray) -> bool:
    """Fill ``out`` from gzip chunks with ISA-L, which is quicker than HDF5's zlib.

    False leaves the rows to HDF5, and with them whatever is unusual or wrong.
    """
    from h5py import h5z
    from isal import igzip_lib, isal_zlib

    plist, chunk, item = dataset.id.get_create_plist(), dataset.chunks, out.dtype.itemsize
    filters = [plist.get_filter(number)[0] for number in range(plist.get_nfilters())]
    shuffled = filters == [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE]
    if not (shuffled or filters == [h5z.FILTER_DEFLATE]) or out.ndim != len(chunk):
        return False
    if (size := math.prod(chunk) * item) < _SMALL_CHUNK_BYTES:
        return False
    for corner in itertools.product(*map(range, [0] * out.ndim, out.shape, chunk)):
        try:
            skipped, packed = dataset.id.read_direct_chunk((start + corner[0], *corner[1:]))
            inflater = isal_zlib.decompressobj()
            data = np.frombuffer(inflater.decompress(packed, size + 1), np.uint8)
        except (OSError, RuntimeError, MemoryError, igzip_lib.IsalError):
            return False
        if skipped or not inflater.eof or len(data) != size:
            return False
        if shuffled:
            data = np.stack(list(data.reshape(item, -1)), axis=1).reshape(-1)
        target = out[tuple(slice(at, at + n) for at, n in zip(corner, chunk, strict=True))]
        target[...] = data.view(out.dtype).reshape(chunk)[tuple(map(slice, target.shape))]
    return True


def variable_rows(stored: Stored, numbers: np.ndarray, file: Any) -> np.ndarray:
    """Rows that refer to the file's heap, which is never compressed."""
    unique, inverse = np.unique(numbers, return_inverse=True)
    first, last = int(unique[0]), int(unique[-1])
    selection = slice(first, last + 1) if last - first < len(unique) else unique
    return _read(file[stored.name], selection, 0)[inverse]


def objects(name: str, values: np.ndarray, dtype: np.dtype[Any]) -> list[Any]:
    """A list column of text, or of vectors of any length."""
    if dtype.kind != "U":
        return [np.array(row, dtype) for row in values]
    rows: list[Any] = []
    try:
        for row in values:
            if isinstance(row, bytes):
                rows.append(row.decode())
            else:
                rows.append(np.array([item.decode() for item in row.flat], str).reshape(row.shape))
    except UnicodeDecodeError as error:
        raise BadRow(len(rows), f"{name!r} is not UTF-8 text ({error.reason})") from None
    return rows


def fill(addresses: np.ndarray, places: np.ndarray, targets: list[Target]) -> None:
    """Fill ``places`` of each target from the rows at ``addresses``, in one pass over them."""
    if _gather(addresses, places, targets, True):
        _gather(addresses, places, targets, False)


def _gather(addresses: np.ndarray, places: np.ndarray, targets: list[Target], quick: bool) -> bool:
    from mploader.kernels import rows as k

    conversions: Mapping[tuple[str, str], int] = k.CONVERSIONS if quick else {}
    direct, staged, end = [], [], 0
    for name, piece, out in targets:
        size = piece.count * piece.item.itemsize
        end = max(end, piece.offset + size)
        code = (
            conversions.get((piece.item.str[1:], out.dtype.str[1:])) if piece.item.isnative else 0
        )
        if code or piece.item == out.dtype:
            count = piece.count if code else size
            direct.append([piece.offset, count, code or k.COPY, out.ctypes.data, out.strides[0]])
        else:
            staged.append((name, piece, out))
    if direct and k.gather(addresses, places, np.array(direct), end):
        return True
    for name, piece, out in staged:
        raw = slots.empty((len(places), piece.count), piece.item)
        _gather(addresses, np.arange(len(places)), [(name, piece, raw)], False)
        out[places] = exact.cast(name, raw.reshape(-1), piece.count, out.dtype).reshape(raw.shape)
    return False


def check_chunks(path: str, stored: Stored, offsets: np.ndarray, file_size: int) -> None:
    last = file_size - stored.chunk_rows * stored.row_bytes
    if (wrong := (offsets < 0) | (offsets > last)).any():
        raise ValueError(
            f"{path}, row {wrong.argmax() * stored.chunk_rows}: its chunk of {stored.name!r} lies "
            "outside the file, which is damaged or cut short"
        )
