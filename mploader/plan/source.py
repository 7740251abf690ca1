"""The contract of a source, and the node that reads one."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from mploader.columns import overheads
from mploader.columns.block import ROW_MASK, Block, blame
from mploader.columns.builder import as_value
from mploader.columns.columns import Column
from mploader.declared import is_builtin
from mploader.plan.base import Context, Node
from mploader.randomness.draws import mix
from mploader.workers import spans, status

Reader = Callable[[np.ndarray], Mapping[str, Column]]


class Source(ABC):
    """The base of your own sources: rows that can be read by number, for ``SourceDataset``.

    A subclass defines ``columns``, ``__len__`` and ``open``. It holds paths and never handles, so
    that it survives a fork and can be pickled.

    Attributes:
        columns: The names of the columns, in order.
        changes_between_epochs: Whether it shows data that the program may change between loops.
        rows_at_once: More than 1 if reading that many rows takes about as long as reading one.

    Example:
        >>> class NpySource(ml.Source):
        ...     columns = ("data",)
        ...
        ...     def __len__(self):
        ...         return len(np.load("rows.npy", mmap_mode="r"))
        ...
        ...     def open(self):
        ...         data = np.load("rows.npy", mmap_mode="r")
        ...         return lambda rows: {"data": data[rows]}
        >>> np.save("rows.npy", np.zeros((10, 3)))
        >>> [data.shape for (data,) in ml.SourceDataset(NpySource()).batch(4)]
        [(4, 3), (4, 3), (2, 3)]
    """

    columns: tuple[str, ...]
    changes_between_epochs = False  # true if it shows the user's own mutable data
    rows_at_once = 1  # more if reading that many takes about as long as reading one

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def open(self) -> Reader:
        """Open the files, and return this process's reader: a function of row numbers.

        The numbers are an int64 array that is not empty. They are in range, in any order, and may
        repeat. The reader returns a dict with a column for each name. A column is a new array whose
        first axis is the row, or a list of new arrays or strings.
        """

    def locate(self, row: int) -> str:
        """Return how an error names a row: by file and record, where there are such.

        Args:
            row: The row's number, from 0.
        """
        return f"row {row} of {type(self).__name__}"

    def file_at(self, row: int) -> str | None:
        """Return the path of the file that holds a row, or None, for the list of bad samples.

        Args:
            row: The row's number, from 0.
        """
        return None

    def file_sizes(self) -> Iterable[tuple[str, int | None]]:
        """The path and size of each file, for a saved state to be checked against.

        The size is None for a file that may change without becoming another dataset's.
        """
        return ()

    def labels(self, column: str) -> np.ndarray | None:
        """Return every row's class for ``PKSampler``, or None if reading the rows is as quick.

        Args:
            column: The name of the column that holds the classes.
        """
        return None


class Streamed(Source):
    """A source that is read in blocks, and that may have to be read to be counted."""

    @property
    @abstractmethod
    def extent(self) -> str:
        """Its rows and blocks, for a saved state to be checked against."""

    @abstractmethod
    def without_counts(self) -> Uncounted:
        """The source for a pipeline that never ends."""


class Uncounted(Streamed):
    """A streamed source that counts each block when it is reached."""

    @abstractmethod
    def counts_so_far(self) -> str:
        """For a saved state, so that resuming need not read those blocks again."""

    @abstractmethod
    def take_counts(self, counts: str) -> None:
        """Learn what ``counts_so_far`` gave, if that was of the same files."""


class Read(Node):
    """The rows of a source, in its own order."""

    def __init__(self, context: Context, source: Source, names: tuple[str, ...]) -> None:
        if context.endless and isinstance(source, Streamed):
            source = source.without_counts()
        self.source, self.names = source, names
        self.length = len(source)
        if self.length > ROW_MASK:
            raise ValueError(f"a source may have {ROW_MASK:,} rows, not {self.length:,}")
        self.runs_user_code = not is_builtin(type(source))
        self.reads_user_state = getattr(source, "changes_between_epochs", False)
        locate = getattr(source, "locate", lambda row: Source.locate(source, row))
        self.first_origin = context.origins.register(locate, getattr(source, "file_at", None))
        self._readers: dict[tuple[int, int], Reader] = {}
        self._stage = spans.reading(getattr(source, "label", type(source).__name__))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_readers": {}}

    def be_strict(self) -> None:
        """Bad samples will be passed over, so a source may count its incomplete rows among them."""
        if is_builtin(type(self.source)):
            self.source = getattr(self.source, "strict", self.source)

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        tags = np.empty((len(positions), 2), np.int64)
        np.add(positions, mix(epoch), tags[:, 0])
        origins = np.add(positions, self.first_origin, tags[:, 1])
        overheads.note(overheads.COLUMN_S * len(self.names))  # also of those that go no further
        status.note_items(origins[:8].tolist(), len(origins))
        try:
            columns = spans.listener.reader(self._read, self._stage)(positions)
        except Exception as error:
            blame(error, type(self.source).__name__, origins[0] if len(origins) == 1 else None)
            raise
        return Block(columns, tags)

    def _read(self, positions: np.ndarray) -> dict[str, Column]:
        user = os.getpid(), threading.get_ident()
        if user not in self._readers:
            self._readers[user] = self.source.open()
        return self._checked(self._readers[user](positions), len(positions))

    def _checked(self, columns: Mapping[str, Column], count: int) -> dict[str, Column]:
        if self.runs_user_code:
            lengths = {name: len(column) for name, column in columns.items()}
            if any(lengths.get(name) != count for name in self.names):
                raise ValueError(
                    f"a reader asked for {count} rows of {list(self.names)} returned {lengths}"
                )
            columns = {name: _own(columns[name]) for name in self.names}
        return {name: columns[name] for name in self.names}


def _own(column: Column) -> Column:
    """Returns a third party's column as plain arrays that may be written to."""
    if isinstance(column, list):
        return [as_value(value) for value in column]
    return (
        np.require(column, requirements=["C", "W", "E"])
        if isinstance(column, np.ndarray)
        else column
    )
