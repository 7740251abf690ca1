"""What the record sources share: rows spread over files, found through each file's index."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mploader.columns.casts import BadRow
from mploader.columns.columns import Column
from mploader.columns.undecoded import Decode, Dtypes, undecoded
from mploader.plan.source import Reader
from mploader.sources.base import FileSource
from mploader.sources.filesets import parts_of
from mploader.storage import mappings
from mploader.storage.file import File
from mploader.storage.remote import most_mapped


class RecordSource(FileSource):
    """Rows that lie in ``files``, and are decoded when they are needed."""

    def __init__(
        self, files: Sequence[File], counts: Sequence[int] | np.ndarray, dtypes: Dtypes
    ) -> None:
        super().__init__(files, counts)
        self.dtypes, self.columns = dtypes, tuple(dtypes)
        self.most_mapped = most_mapped((file.path for file in files), mappings.MOST_KEPT)

    @abstractmethod
    def decoder(self) -> Decode:
        """Make a decoder for one thread. It raises ``BadRow`` for a row that is wrong."""

    def open(self) -> Reader:
        decoder = self.decoder()

        def decode(rows: np.ndarray, dtypes: Dtypes) -> Mapping[str, Column]:
            try:
                return self.verified(decoder, rows, dtypes)
            except BadRow as error:
                raise ValueError(f"{self.locate(int(rows[error.position]))}: {error}") from None

        return lambda rows: undecoded(decode, rows, self.dtypes)

    def locate(self, row: int) -> str:
        part = int(self.file_of(row))
        return self.place(part, row - int(self.bounds[part]))

    def place(self, part: int, record: int) -> str:
        return f"{self.files[part].path}, record {record}"


class Locator:
    """One thread's view of a source's files. ``load`` gives a file's bytes and its index, which
    has ``step`` int64 entries for each row."""

    def __init__(
        self, source: RecordSource, load: Callable[[int], tuple[np.ndarray, np.ndarray]], step: int
    ) -> None:
        self._source, self._load, self._step = source, load, step
        self._table = np.zeros((len(source.files), 5), np.int64)
        self._held: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, rows: np.ndarray, skips: Sequence[int] = (0,)) -> np.ndarray:
        """Each row's address and length, for the span at each of ``skips`` in its entries.

        They stay valid until the next call.
        """
        from mploader.kernels.records.channels import locate

        source, held = self._source, self._held
        parts, touched = parts_of(source.bounds, rows)
        missing = [part for part in touched if part not in held]
        room = min(source.most_mapped - len(held), mappings.room())
        if missing and (excess := len(missing) - room) > 0:
            wanted = set(touched)
            for part in list(itertools.islice((p for p in held if p not in wanted), excess)):
                del held[part]  # the oldest
        for part in missing:
            data, index = held[part] = self._load(part)
            places = data.ctypes.data, len(data), index.ctypes.data, index.nbytes
            self._table[part] = source.bounds[part], *places
        parts, rows = np.array(parts), np.array(rows)  # one type of array, so one compilation
        records = np.empty((len(skips), len(rows), 2), np.int64)
        for skip, out in zip(skips, records, strict=True):
            wrong = locate(self._table, parts, rows, self._step, skip, out)
            if wrong >= 0:
                raise BadRow(wrong, "its cached index is damaged; empty mploader's cache folder")
        return records
