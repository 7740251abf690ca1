"""Reads chosen rows of an HDF5 file: where they lie if it can, and through h5py if it cannot."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from mploader.columns import casts
from mploader.columns.casts import BadRow
from mploader.formats.hdf5 import Piece, Stored, as_in_memory
from mploader.workers.transport import slots

if TYPE_CHECKING:
    import h5py

Target = tuple[str, Piece, np.ndarray]  # a column's name, and its (rows, piece.count) to fill
_ALWAYS_KEPT = 2  # more slabs, whatever their size: columns are read side by side


class Slabs:
    """Whole rows of chunks, inflated. The last ones used are kept, up to ``budget`` bytes."""

    def __init__(self, budget: int) -> None:
        self._budget, self._bytes = budget, 0
        self._kept: dict[tuple[str, str, int], np.ndarray] = {}

    def rows(
        self, path: str, stored: Stored, numbers: np.ndarray, load: Callable[[slice], np.ndarray]
    ) -> np.ndarray:
        """Read these rows into one array. No chunk is inflated twice for them."""
        slabs, inside = np.divmod(numbers, step := stored.slab_rows)
        order = np.argsort(slabs, kind="stable")
        out = slots.empty((len(numbers), *stored.inner), stored.dtype)
        for where in np.split(order, np.flatnonzero(np.diff(slabs[order])) + 1):
            key = path, stored.name, (number := int(slabs[where[0]]))
            slab = self._kept.pop(key, None)
            if slab is None:
                try:
                    slab = load(slice(number * step, min((number + 1) * step, stored.rows)))
                except OSError:
                    _chunk_by_chunk(stored, numbers, where, load, out)
                    continue
                self._bytes += slab.nbytes
            while self._bytes > self._budget and len(self._kept) > _ALWAYS_KEPT:
                self._bytes -= self._kept.pop(next(iter(self._kept))).nbytes
            self._kept[key] = slab
            first, last = int(where[0]), int(where[-1])
            if last - first < len(where):
                slab.take(inside[first : last + 1], 0, out[first : last + 1], "clip")
            else:
                out[where] = slab[inside[where]]
        return out


def _chunk_by_chunk(
    stored: Stored,
    numbers: np.ndarray,
    places: np.ndarray,
    load: Callable[[slice], np.ndarray],
    out: np.ndarray,
) -> None:
    """Fill ``places`` from a slab that is damaged somewhere, so that only its own rows fail."""
    chunks, inside = np.divmod(numbers[places], step := stored.chunk_rows or 1)
    for chunk in np.unique(chunks).tolist():
        ours = chunks == chunk
        try:
            rows = load(slice(chunk * step, min((chunk + 1) * step, stored.rows)))
        except OSError as error:
            cause = f"its chunk of {stored.name!r} is damaged: {error}"
            raise BadRow(places[ours][0], cause) from None
        out[places[ours]] = rows[inside[ours]]


def read_slab(dataset: h5py.Dataset, rows: slice) -> np.ndarray:
    from h5py import h5s

    kind, inner = dataset.id.get_type(), dataset.shape[1:]
    if not as_in_memory(kind):
        return dataset[rows]
    # Without conversion, which is quicker, and which HDF5 lacks for PyTables' booleans.
    shape, space = (rows.stop - rows.start, *inner), dataset.id.get_space()
    out = np.zeros(shape, dataset.dtype)
    if out.size:
        space.select_hyperslab((rows.start, *[0] * len(inner)), shape)
        dataset.id.read(h5s.create_simple(shape), space, out, kind)
    return out


def inflate_slab(
    stored: Stored, rows: slice, data: np.ndarray, spans: np.ndarray
) -> np.ndarray | None:
    """Inflate rows from the file's bytes, or return None to leave unusual chunks to HDF5."""
    from isal import isal_zlib

    chunk, item = stored.chunk, stored.dtype.itemsize
    out, size = (
        np.empty((rows.stop - rows.start, *stored.inner), stored.dtype),
        math.prod(chunk) * item,
    )
    corners = itertools.product(*map(range, [0] * out.ndim, out.shape, chunk))
    places = spans[rows.start // chunk[0] : -(-rows.stop // chunk[0])].reshape(-1, 2).tolist()
    for corner, (at, length) in zip(corners, places, strict=True):
        inflater = isal_zlib.decompressobj()
        try:
            plain = np.frombuffer(inflater.decompress(data[at : at + length], size + 1), np.uint8)
        except isal_zlib.error:  # type: ignore[misc]
            return None
        if not inflater.eof or len(plain) != size:
            return None
        if stored.shuffled:
            plain = np.stack(list(plain.reshape(item, -1)), axis=1).reshape(-1)
        target = out[tuple(slice(at, at + n) for at, n in zip(corner, chunk, strict=True))]
        target[...] = plain.view(out.dtype).reshape(chunk)[tuple(map(slice, target.shape))]
    return out


def variable_rows(stored: Stored, numbers: np.ndarray, file: h5py.File) -> np.ndarray:
    """Read rows of variable length from the file's heap, which is never compressed."""
    unique, inverse = np.unique(numbers, return_inverse=True)
    first, last = int(unique[0]), int(unique[-1])
    try:
        rows = file[stored.name][slice(first, last + 1) if last - first < len(unique) else unique]
    except OSError as error:
        raise BadRow(0, f"{stored.name!r} is damaged here or in a row near it: {error}") from None
    return rows[inverse]


def cut_at_nulls(strings: np.ndarray) -> None:
    """Clear what follows each string's null, where C leaves the rest of a reused buffer."""
    characters = strings.reshape(-1, 1).view(np.uint8)
    characters *= np.logical_and.accumulate(characters, axis=1)


def objects(name: str, values: np.ndarray, dtype: np.dtype) -> list[np.ndarray | str]:
    """A list column of text, or of vectors of any length."""
    if dtype.kind != "U":
        return [np.array(row, dtype) for row in values]
    rows: list[np.ndarray | str] = []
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
    from mploader.kernels.rows import fixed_layout as k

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
        out[places] = casts.cast(name, raw.reshape(-1), piece.count, out.dtype).reshape(raw.shape)
    return False


def check_chunks(path: str, stored: Stored, offsets: np.ndarray, file_size: int) -> None:
    last = file_size - stored.chunk_rows * stored.row_bytes
    if (wrong := (offsets < 0) | (offsets > last)).any():
        raise ValueError(
            f"{path}, row {wrong.argmax() * stored.chunk_rows}: its chunk of {stored.name!r} lies "
            "outside the file, which is damaged or cut short"
        )
