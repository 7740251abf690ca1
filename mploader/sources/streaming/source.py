"""The source of any format that is read in blocks, and the sampler that suits it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from mploader import checks
from mploader.columns import overheads
from mploader.columns.block import ROW_MASK
from mploader.columns.columns import Column, bounds_of
from mploader.columns.gathering import take_at
from mploader.plan import orders
from mploader.plan.bad_samples.policy import final
from mploader.plan.block_orders import CountedOrder, Mixing
from mploader.plan.endless_order import EndlessOrder
from mploader.plan.orders import Order
from mploader.plan.source import Reader, Streamed, Uncounted
from mploader.samplers import BuiltinSampler, Population, Shuffle, shuffle_mode
from mploader.sources.files import PathLike
from mploader.sources.streaming import counting, indexes
from mploader.sources.streaming.blocks import (
    UNCOUNTED,
    Block,
    BlockFormat,
    Parser,
    Records,
    Unpacking,
)
from mploader.sources.streaming.held import HeldBlocks, Supply, Unpacked
from mploader.storage import mappings
from mploader.storage.cache_folders import cache_folder
from mploader.storage.change_detection import FileChanged
from mploader.storage.disk_cache import digest
from mploader.storage.file import File
from mploader.storage.object_store import OBJECTS_AT_ONCE, concurrently
from mploader.storage.remote import downloads, fetch_ahead

_MIXING = {
    Shuffle.FALSE: Mixing(),
    Shuffle.FILES: Mixing(files=True),
    Shuffle.INFILE: Mixing(blocks=True, rows=True),
    Shuffle.PARTIAL: Mixing(rows=True),
    Shuffle.GLOBAL: Mixing(True, True, True),
    Shuffle.BLOCKS: Mixing(True, True, True),
}


def is_streamed(
    files: Sequence[File], shuffle: Shuffle | bool | None, index_file: PathLike | None = None
) -> bool:
    """Whether a dataset is read in blocks. That never depends on a size, or on what is cached."""
    return _is_asked(shuffle, index_file) or any(file.remote for file in files)


def read_whole(
    files: Sequence[File], shuffle: Shuffle | bool, index_file: PathLike | None, what: str
) -> None:
    """Download any files that are remote, since ``what`` they are cannot be read in blocks."""
    if _is_asked(shuffle, index_file):
        raise ValueError(
            f"{what} cannot be read in blocks: leave out Shuffle.BLOCKS and index_file"
        )
    fetch_ahead(file.path for file in files)


def _is_asked(shuffle: Shuffle | bool | None, index_file: PathLike | None) -> bool:
    return index_file is not None or shuffle_mode(shuffle or False) is Shuffle.BLOCKS


class _Layout:
    """The blocks of all files, in arrays."""

    def __init__(self, files: Sequence[Sequence[Block]]) -> None:
        self.table = np.array([b for blocks in files for b in blocks], np.int64).reshape(-1, 4)
        self.files = np.arange(len(files)).repeat([len(blocks) for blocks in files])
        self.starts, _, self.sizes, self.counts = self.table.T
        self.bounds = bounds_of(self.counts)


class _Description:
    """What is known of the files, which all views of a source share."""

    def __init__(self, form: BlockFormat, index_file: PathLike | None) -> None:
        self.form, self._index_file = form, index_file
        self.pieces = concurrently(form.pieces, range(len(form.files)), OBJECTS_AT_ONCE)
        if index_file is not None:
            len(self.stated)  # so that a wrong one is an error now

    @functools.cached_property
    def stated(self) -> Sequence[list[Block] | None]:
        """Each file's blocks, if a footer, an index or a sidecar counts them."""
        if all(block.rows != UNCOUNTED for blocks in self.pieces for block in blocks):
            return self.pieces
        return indexes.stated_blocks(self.form, self.pieces, self._index_file)

    @property
    def has_counts(self) -> bool:
        return None not in self.stated

    @functools.cached_property
    def layout(self) -> _Layout:
        numbers = [number for number, blocks in enumerate(self.stated) if blocks is None]
        counted = iter(counting.counted_blocks(self.form, numbers) if numbers else ())
        return _Layout([next(counted) if blocks is None else blocks for blocks in self.stated])


class StreamedSource(Streamed):
    """The rows of files that ``form`` reads. They are counted when that is first needed."""

    def __init__(self, form: BlockFormat, index_file: PathLike | None = None) -> None:
        self.form, self.files, self.columns = form, form.files, form.columns
        self.description, self._held = _Description(form, index_file), HeldBlocks()
        self.label = type(form).__name__
        cache_folder()  # if it is one that ends with its process, the workers share ours

    @property
    def layout(self) -> _Layout:
        return self.description.layout

    @property
    def block_files(self) -> np.ndarray:
        return self.layout.files

    @property
    def block_sizes(self) -> np.ndarray:
        return self.layout.sizes

    @property
    def bounds(self) -> np.ndarray:
        return self.layout.bounds

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def extent(self) -> str:
        return f"a source of {len(self):,} rows in {len(self.block_files):,} blocks"

    def counts_of(self, blocks: np.ndarray) -> np.ndarray:
        return self.layout.counts[blocks]

    def count_all(self) -> None:
        len(self)

    def expect(self, blocks: np.ndarray | None) -> None:
        self._held.expect(blocks)

    def without_counts(self) -> Uncounted:
        return _Uncounted(self)

    def _with(self, form: BlockFormat) -> Self:
        twin = copy.copy(self)
        twin.form, twin.columns = form, form.columns
        return twin

    @property
    def strict(self) -> Self:
        return self._with(self.form.strict())

    def _block_of(self, rows: Any) -> Any:
        return self.bounds[1:].searchsorted(rows, "right")

    def file_at(self, row: int) -> str:
        return str(self.files[self.block_files[self._block_of(row)]].path)

    def locate(self, row: int) -> str:
        first = self.bounds[self.block_files.searchsorted(self.block_files[self._block_of(row)])]
        return f"row {row} (record {row - first} of {self.file_at(row)})"

    def file_sizes(self) -> Iterable[tuple[str, int | None]]:
        return ((str(file.path), file.size) for file in self.files)

    def _name(self, block: int) -> str:
        number, place = int(self.block_files[block]), self.layout.table[block, :2].tolist()
        file = counting.name_of(self.form, self.files[number])
        return digest("block-1", file, self.form.unpacking(number), place)

    def _unpack(self, block: int) -> Unpacking:
        number, place = int(self.block_files[block]), Block(*self.layout.table[block].tolist())
        try:
            return self.files[number].verified(lambda: self.form.unpack(number, place))
        except ValueError as error:  # many rows are lost, and no one sample is to blame
            raise final(error) from None

    def _unpacked(self, blocks: np.ndarray) -> list[Unpacked]:
        return self._held.get(blocks.tolist(), Supply(downloads(), self._name, self._unpack))

    def open(self) -> Reader:
        return functools.partial(self._read, self.form.parser())

    def _read(self, parse: Parser, rows: np.ndarray) -> Mapping[str, Column]:
        mappings.guard()
        blocks = self._block_of(rows)
        unpacked = self._unpacked(touched := np.unique(blocks))  # which keeps the addresses valid
        overheads.note(overheads.FILE_S * len(touched))
        counts, origins, tables = np.array([each[1:] for each in unpacked], np.int64).T
        if (wrong := counts != self.counts_of(touched)).any():
            raise self._miscounted(int(touched[wrong][0]), int(counts[wrong][0]))
        places, entries = touched.searchsorted(blocks), np.empty((len(rows), self.form.width), int)
        take_at(tables[places] + (rows - self.bounds[blocks]) * entries[0].nbytes, entries)
        records = Records(entries, origins[places], rows, self.block_files[blocks])
        try:
            return self._parsed(parse, records)
        finally:
            self._held.check()
            for number in np.unique(self.block_files[touched]).tolist():
                self.files[number].check()

    def _parsed(self, parse: Parser, records: Records) -> Mapping[str, Column]:
        try:
            return parse(records)
        except ValueError as error:
            if len(records.rows) == 1:
                place = self.locate(int(records.rows[0]))
                raise error if place in str(error) else ValueError(f"{place}: {error}") from None
            failure = error
        for half in np.array_split(np.arange(len(records.rows)), 2):
            self._parsed(parse, records.take(half))
        raise failure

    def _miscounted(self, block: int, found: int) -> FileChanged:
        start, stop, _, _ = self.layout.table[block].tolist()
        return FileChanged(
            f"{self.files[self.block_files[block]].path} has {found:,} rows from byte {start:,} to "
            f"{stop:,}, and its index or sidecar says {self.counts_of(np.array([block]))[0]:,}. "
            "Run `mploader index` again."
        )


class StreamedTable(StreamedSource):
    """A source that can be told which of its columns are used."""

    def __init__(
        self, form: BlockFormat, model: object, index_file: PathLike | None = None
    ) -> None:
        super().__init__(form, index_file)
        for trait in ("wholes", "uneven", "integers"):  # see ``pipeline.projection``
            setattr(self, trait, getattr(model, trait))

    def narrowed(self, names: Sequence[str]) -> Self:
        twin = self._with(self.form.narrowed(names))
        twin._held = HeldBlocks()
        return twin


class _Uncounted(StreamedSource, Uncounted):
    """A source's pieces, whose rows are numbered with wide gaps, since no count is needed then."""

    def __init__(self, source: StreamedSource) -> None:
        vars(self).update(vars(source), _held=HeldBlocks())
        self._layout = layout = _Layout(source.description.pieces)
        layout.bounds = np.arange(len(layout.files) + 1) * (ROW_MASK // max(len(layout.files), 1))
        name = digest([counting.name_of(self.form, file) for file in self.files])
        self.tally = counting.Tally(name, len(layout.files))

    @property
    def layout(self) -> _Layout:
        return self._layout

    @property
    def extent(self) -> str:
        return f"a source of {len(self.block_files):,} blocks with no index"

    def counts_of(self, blocks: np.ndarray) -> np.ndarray:
        tally = self.tally
        if (tally.counts[blocks] == UNCOUNTED).any():
            tally.refresh()
        if len(unknown := blocks[tally.counts[blocks] == UNCOUNTED]):
            self.expect(blocks)  # so that the blocks before them are let go
            tally.add(unknown, np.array([each.rows for each in self._unpacked(unknown)]))
        return tally.counts[blocks]

    def counts_so_far(self) -> str:
        return self.tally.as_text()

    def take_counts(self, counts: str) -> None:
        self.tally.add_text(counts)

    def count_all(self) -> None:
        counted, own = self.description.layout, self._layout
        span = max(file.size for file in self.files) + 1
        firsts = (counted.files * span + counted.starts).searchsorted(own.files * span + own.starts)
        counts = np.diff(counted.bounds[np.append(firsts, len(counted.files))])
        self.tally.add(np.arange(len(counts)), counts)

    def locate(self, row: int) -> str:
        block = int(self._block_of(row))
        after = f" after byte {start:,}" if (start := self._layout.starts[block]) else ""
        return f"record {row - self.bounds[block]}{after} of {self.file_at(row)}"


class BlockSampler(BuiltinSampler, abstract=True):
    """The order of a streamed source: see ``plan.block_orders``."""

    def __init__(
        self,
        source: StreamedSource,
        shuffle: Shuffle | bool,
        num_samples: int | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        super().__init__(num_samples)
        checks.shards(num_shards, shard_id)
        self.source, self.mixing = source, _MIXING[shuffle_mode(shuffle)]
        self.shuffles = any(self.mixing)
        self.num_shards, self.shard_id = num_shards or 1, shard_id or 0
        self.shared_seed = 0 if self.num_shards > 1 else None

    def arguments(self) -> dict[str, Any]:
        return {"mixing": list(self.mixing), "num_samples": self.num_samples}

    def keeps_every_row(self) -> bool:
        return self.num_shards == 1

    def can_go_on_uncounted(self) -> bool:
        return self.only_reorders() and not self.source.description.has_counts

    def unshuffled(self) -> BlockSampler:
        twin = copy.copy(self)
        twin.shuffles, twin.mixing = False, Mixing()
        return twin

    def settings(self) -> list[object]:
        shard = self.num_shards, self.shard_id
        if not self.shuffles and self.num_shards == 1:
            return []
        return [self.mixing, shard, id(self.source.description)]

    def order(self, population: Population) -> Order:
        source = population.source if isinstance(population.source, StreamedSource) else self.source
        if isinstance(source, _Uncounted):
            return EndlessOrder(source, population.seed, self.mixing)
        order = CountedOrder(source, population.seed, self.mixing, population.is_repeated)
        if (shards := self.num_shards) == 1:
            return order
        share = orders.Strided(order.length, self.shard_id, shards, -(-order.length // shards))
        return orders.Composed(share, order.dealt(((0, shards),)))
