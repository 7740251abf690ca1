"""HDF5 files: named datasets as columns, and the frames that pandas writes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mploader import checks
from mploader.columns.casts import BadRow
from mploader.columns.columns import Column
from mploader.columns.undecoded import Decode, Dtypes
from mploader.formats import hdf5, hdf5_links, hdf5_rows
from mploader.formats.hdf5 import Catalog, Layout, Stored
from mploader.formats.hdf5_rows import Target
from mploader.pipeline.source import choose_sampler
from mploader.samplers import Sampler, Shuffle
from mploader.sources.filesets import MOST_MIXED_FILES, FileSampler, Patterns, by_part, expand
from mploader.sources.perfile import shared
from mploader.sources.records.indexed import RecordSource
from mploader.sources.records.packed import HELD_BYTES, PackedDataset, Packing
from mploader.storage.derived import cached_index
from mploader.storage.file import File
from mploader.workers.transport import slots

if TYPE_CHECKING:
    import h5py

_LARGEST_SLAB = 4 << 30
_FREE_BYTES, _MOST_GAIN = (
    256 << 20,
    10_000,
)  # what a file may claim: so much, and so many times its size
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class HDF5Source(RecordSource):
    """The rows of HDF5 files. ``choose`` picks the columns from each file's catalog."""

    def __init__(
        self, files: Sequence[File], choose: Callable[[Catalog], dict[str, Layout]]
    ) -> None:
        layouts: list[dict[str, Layout]] = []
        self.linked: dict[int, list[File]] = {}
        counts = []
        for file in files:
            catalog = file.verified(functools.partial(hdf5.read_catalog, file.path))
            try:
                layouts.append(choose(catalog))
                counts.append(_count(layouts[-1]))
                if linked := _linked(file, layouts[-1]):
                    self.linked[len(counts) - 1] = linked
                _check_size(layouts[-1], sum(each.size for each in (file, *linked)))
                _check_alike(layouts[-1], layouts[0], files[0].path)
            except ValueError as error:
                raise ValueError(f"in {file.path}, {error}") from None
        self.layouts = shared(layouts)
        super().__init__(files, counts, {name: c.dtype for name, c in layouts[0].items()})

    def place(self, part: int, record: int) -> str:
        return f"{self.files[part].path}, row {record}"

    def check_file(self, part: int, record: int | None = None) -> None:
        for file in (self.files[part], *self.linked.get(part, ())):
            file.check(record)

    def decoder(self) -> Decode:
        return _Reader(self)

    def packing(self) -> Packing | None:
        sets = [_datasets(layouts) for layouts in self.layouts]
        slabbed = [[s for s in part if not s.mapped and not s.variable] for part in sets]
        if sum(s.rows * s.row_bytes for part in slabbed for s in part) <= HELD_BYTES:
            return None
        runs = []
        for part, rest, count in zip(slabbed, sets, self.counts.tolist(), strict=True):
            # The heaviest dataset sets the pace. The slabs of lighter ones stay in the cache.
            step = max(part or rest, key=lambda stored: stored.row_bytes).slab_rows
            runs.append(np.diff(np.r_[0:count:step, count]))
        on_disk = sum(file.size for file in self.files) // len(self)
        return Packing(runs, max(sum(stored.row_bytes for stored in sets[0]), on_disk))


def _datasets(layouts: Mapping[str, Layout]) -> set[Stored]:
    return {piece.stored for layout in layouts.values() for piece in layout.pieces}


def _count(layouts: Mapping[str, Layout]) -> int:
    for name, layout in layouts.items():
        if layout.problem:
            raise ValueError(f"{name!r} {layout.problem}. Name other columns in columns_list.")
    datasets = _datasets(layouts)
    for stored in datasets:
        if not stored.mapped and stored.slab_rows * stored.row_bytes > _LARGEST_SLAB:
            raise ValueError(f"a row of the chunks of {stored.name!r} takes over 4 GiB")
    lengths = {stored.name: stored.rows for stored in sorted(datasets, key=lambda s: s.name)}
    if len(set(lengths.values())) != 1:
        raise ValueError(
            f"the datasets differ in length: {lengths}. Name those to read in columns_list."
        )
    return next(iter(lengths.values()))


def _linked(file: File, layouts: Mapping[str, Layout]) -> list[File]:
    """The other files behind links, and behind virtual and external datasets."""
    names = sorted(stored.name for stored in _datasets(layouts) if stored.linked)
    try:
        return list(map(File.at, hdf5_links.files_behind(file.path, names, hdf5.opened)))
    except hdf5_links.MissingRows as error:
        raise ValueError(str(error)) from None


def _check_size(layouts: Mapping[str, Layout], stored_bytes: int) -> None:
    """A dataset that was never written takes no room, whatever its shape."""
    claimed = sum(stored.rows * max(stored.row_bytes, 1) for stored in _datasets(layouts))
    if claimed > _FREE_BYTES + _MOST_GAIN * stored_bytes:
        raise ValueError(
            f"the datasets claim {claimed:,} bytes, and the limit is {_MOST_GAIN:,} times the "
            f"{stored_bytes:,} that are stored"
        )


def _check_alike(layouts: Mapping[str, Layout], first: Mapping[str, Layout], path: str) -> None:
    def described(layout: Layout | None) -> str:
        if layout is None:
            return "absent"
        ragged = layout.dtype.kind != "U" and layout.pieces[0].item.hasobject
        return f"{layout.dtype.name} {[-1] if ragged else list(layout.shape)}"

    for name in {**first, **layouts}:
        if (here := described(layouts.get(name))) != (there := described(first.get(name))):
            raise ValueError(f"{name!r} is {here}, but in {path} it is {there}")


def _map(source: HDF5Source, part: int) -> tuple[np.ndarray, dict[Stored, np.ndarray]]:
    """A file's bytes, and where the chunks that we read ourselves are."""
    file, chunks = source.files[part], {}
    for stored in _datasets(source.layouts[part]):
        if stored.chunk and (stored.mapped or stored.deflated):
            scan = functools.partial(hdf5.chunk_spans, file.path, stored)
            chunks[stored] = cached_index(file, f"{hdf5.INDEX_KIND} {stored.name}", scan)
        if stored.chunk and stored.mapped:
            chunks[stored] = chunks[stored].reshape(-1, 2)[:, 0]
            hdf5_rows.check_chunks(file.path, stored, chunks[stored], file.size)
    return file.map(), chunks


class _Reader:
    def __init__(self, source: HDF5Source) -> None:
        self._source, self._slabs = source, hdf5_rows.Slabs(HELD_BYTES)
        self._mapped = functools.lru_cache(min(source.most_mapped, MOST_MIXED_FILES))(
            functools.partial(_map, source)
        )

    def __call__(self, rows: np.ndarray, dtypes: Dtypes) -> Mapping[str, Column]:
        source, count = self._source, len(rows)
        columns: dict[str, Any] = {}
        for name, dtype in dtypes.items():
            layout = source.layouts[0][name]
            listed = dtype.kind == "U" or layout.pieces[0].item.hasobject
            columns[name] = [None] * count if listed else slots.empty((count, *layout.shape), dtype)
        for part, where, numbers in by_part(source.bounds, rows):
            places = np.arange(where.start, where.stop) if isinstance(where, slice) else where
            try:
                self._read(part, numbers, places, columns, dtypes)
            except BadRow as error:
                error.position = int(places[error.position])
                raise
        return columns

    def _read(
        self,
        part: int,
        numbers: np.ndarray,
        places: np.ndarray,
        columns: dict[str, Any],
        dtypes: Dtypes,
    ) -> None:
        layouts, path = self._source.layouts[part], self._source.files[part].path
        targets: dict[Stored, list[Target]] = {}
        lists: dict[Stored, list[str]] = {}
        for name, column in columns.items():
            done = 0
            for piece in layouts[name].pieces:
                wanted = targets.setdefault(piece.stored, [])
                if isinstance(column, list):
                    lists.setdefault(piece.stored, []).append(name)
                else:
                    flat = column.reshape(len(column), math.prod(column.shape[1:]))
                    wanted.append((name, piece, flat[:, done : done + piece.count]))
                    done += piece.count
        with contextlib.ExitStack() as stack:

            @functools.cache
            def file() -> h5py.File:
                self._source.check_file(part)  # the library is not to see a half-written file
                return stack.enter_context(hdf5.opened(path))

            for stored, wanted in targets.items():
                if stored.mapped:
                    held, addresses = self._addresses(part, stored, numbers)
                else:
                    if stored.variable:
                        held = hdf5_rows.variable_rows(stored, numbers, file())
                    else:
                        load = functools.partial(self._slab, part, stored, file)
                        held = self._slabs.rows(path, stored, numbers, load)
                    addresses = np.arange(len(held)) * stored.row_bytes + held.ctypes.data
                hdf5_rows.fill(addresses, places, wanted)
                for name in lists.get(stored, ()):
                    (piece,), shape = layouts[name].pieces, layouts[name].shape
                    if piece.item.hasobject:
                        values = held[piece.member] if piece.member else held
                    else:
                        values = np.empty((len(numbers), piece.count), piece.item)
                        hdf5_rows.fill(addresses, np.arange(len(numbers)), [(name, piece, values)])
                    if piece.terminated:
                        hdf5_rows.cut_at_nulls(values)
                    found = hdf5_rows.objects(name, values.reshape(-1, *shape), dtypes[name])
                    for place, value in zip(places.tolist(), found, strict=True):
                        columns[name][place] = value

    def _slab(
        self, part: int, stored: Stored, file: Callable[[], h5py.File], rows: slice
    ) -> np.ndarray:
        slab = None
        if stored.deflated:
            data, chunks = self._mapped(part)
            slab = hdf5_rows.inflate_slab(stored, rows, data, chunks[stored])
        return hdf5_rows.read_slab(file()[stored.name], rows) if slab is None else slab

    def _addresses(
        self, part: int, stored: Stored, numbers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mapping, which must be held, and where these rows are in it."""
        data, chunks = self._mapped(part)
        if not stored.chunk_rows:
            return data, numbers * stored.row_bytes + (data.ctypes.data + stored.offset)
        chunk = numbers // stored.chunk_rows
        inside = (numbers - chunk * stored.chunk_rows) * stored.row_bytes
        return data, chunks[stored][chunk] + inside + data.ctypes.data


def _named(columns_list: checks.Names | None, catalog: Catalog) -> dict[str, Layout]:
    if not catalog.columns:
        raise ValueError("there is no dataset with rows")
    known = [*catalog.columns, *catalog.frames]
    chosen = {}
    for name in checks.names("columns_list", columns_list or list(catalog.columns)):
        (key,) = checks.columns("columns_list", name if name in known else name.lstrip("/"), known)
        chosen[name] = catalog.columns.get(key) or catalog.matrix(catalog.frames[key])
    return chosen


class HDF5Dataset(PackedDataset):
    """Rows of HDF5 files, with a column for each dataset in them, named by its path.

    A pandas frame gives a column for each of its own, and its key names them all as one vector.

    Args:
        dataset_files: A path, a glob pattern or a list of them. The files are sorted.
        columns_list: The columns to read, in this order. By default all are read.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: ``Shuffle.GLOBAL``, True or None shuffles all rows in each epoch, ``Shuffle.FILES``
            only the order of the files, and False nothing.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.

    Raises:
        ValueError: If a file is damaged, or the files differ in their columns, dtypes or shapes.

    Example:
        >>> import h5py
        >>> with h5py.File("data.h5", "w") as file:
        ...     file["x"], file["target/label"] = np.zeros((3, 2)), [4, 5, 6]
        >>> [int(n) for (n,) in ml.HDF5Dataset("data.h5", ["target/label"], shuffle=False)]
        [4, 5, 6]
    """

    def __init__(
        self,
        dataset_files: Patterns,
        columns_list: checks.Names | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: Shuffle | bool | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        files = expand("dataset_files", dataset_files)
        source = HDF5Source(files, functools.partial(_named, columns_list))
        packing = source.packing()
        chosen: Sampler
        if sampler is None:
            order = True if shuffle is None else shuffle, num_samples, num_shards, shard_id
            chosen = FileSampler(source.counts, *order, runs=packing.runs if packing else None)
        else:
            given: Any = shuffle
            chosen = choose_sampler(num_samples, given, sampler, num_shards, shard_id)
        super().__init__(source, packing, chosen, num_parallel_workers)

    @classmethod
    def from_path(cls, path: Path) -> HDF5Dataset | None:
        """Return the dataset of an HDF5 file, or else None.

        Args:
            path: The file, or a folder, whose files are read if they have the columns of its first.
        """
        found = []
        for file in sorted(path.glob("[!.]*")) if path.is_dir() else [path]:
            with contextlib.suppress(OSError), open(file, "rb") as opened:
                found += [file] * (opened.read(8) == _SIGNATURE)
        names = [list(hdf5.read_catalog(File.at(file).path).columns) for file in found]
        alike = [file for file, own in zip(found, names, strict=True) if own == names[0]]
        return cls(alike) if alike else None
