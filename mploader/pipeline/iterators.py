"""Hands out a pipeline's blocks one row at a time."""

from __future__ import annotations

import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Self

import numpy as np

from mploader import extras, tracing
from mploader.columns import columns
from mploader.columns.block import Block
from mploader.engine.checkpoint import State
from mploader.pipeline.loops import Delivery, Loops
from mploader.pipeline.mix_state import MixShare
from mploader.pipeline.state import Position
from mploader.workers.platform import interrupts

_NO_ROWS: Iterator[object] = iter(())
_TURN_S = 1e-5


class _Iterator:
    """A ``for`` loop over it is one epoch. After ``break``, the next loop goes on from there.

    Threads may share it, and then each row goes to one of them.
    """

    _blocks: Generator[Delivery, None, None] | None = None

    def __init__(
        self,
        loops: Loops,
        names: Sequence[str],
        num_epochs: int | None,
        output_numpy: bool,
    ) -> None:
        """With ``num_epochs`` None it is an ordinary iterator, which gives one epoch."""
        self._loops, self._names = loops, names
        self._epochs, self._epochs_left = num_epochs, num_epochs or 1
        self._to_tensor = None if output_numpy else tensor_maker()
        self._rows, self._busy = _NO_ROWS, False
        self._turn = threading.RLock()  # held while the block changes
        self._interruption: type[BaseException] | None = None
        self._stopped = False
        self._waits, self._block_end = tracing.Waits(), 0
        self._ahead: deque[Delivery] = deque()  # what ``_read_ahead`` has read
        self._failure: Exception | None = None  # which comes after those

    def _assemble(self, rows: Iterator[tuple[object, ...]]) -> Iterator[object]:
        raise NotImplementedError

    def get_col_names(self) -> list[str]:
        """Return the names of the columns that it gives, in order."""
        return list(self._names)

    def __iter__(self) -> Self:
        if self._interruption and self._epochs_left:
            self._leave_epoch()
            self._interruption = None
        elif self._epochs and not (self._epochs_left or self._blocks or self._interruption):
            reason = "was stopped" if self._stopped else f"has given its {self._epochs} epoch(s)"
            raise RuntimeError(f"this iterator {reason}. Create another, or raise num_epochs.")
        return self

    def __next__(self) -> Any:
        # A lock would double the cost of a row. No thread can run between the test and the store.
        while self._busy:
            self._await_turn()
        self._busy = True
        try:
            row = next(self._rows, None)
            if row is None:
                with self._turn:
                    row = self._first_of_next_block()
            self._loops.position.delivered += 1  # type: ignore[union-attr]
            return row
        except Exception:
            self._leave_epoch()
            raise
        except BaseException as error:
            # The rest of the epoch is lost, which must not pass for its end.
            self._rows, self._interruption = _NO_ROWS, error.__class__
            self._leave_epoch()
            raise
        finally:
            self._busy = False

    def _await_turn(self) -> None:
        with self._turn:
            if self._blocks and self._blocks.gi_running:  # type: ignore[attr-defined]
                raise RuntimeError("an iterator cannot be asked for a row while it makes one")
        time.sleep(_TURN_S)

    def _first_of_next_block(self) -> object:
        self._rows = _NO_ROWS  # frees the last block before the next is asked for
        if self._interruption:
            raise RuntimeError(
                f"this iterator's epoch was stopped by {self._interruption.__name__}. Begin a new "
                "loop over the dataset, or go on after load_state_dict(state_dict())."
            )
        asked, starts_epoch = time.perf_counter(), self._blocks is None or not self._block_end
        blocks = self._blocks or self._begin_epoch()
        if self._failure is not None and not self._ahead:
            raise self._failure
        try:
            block, crowded = self._ahead.popleft() if self._ahead else next(blocks)
        except StopIteration:
            self._loops.finish()
            raise
        self._rows, count = self._rows_of(block, crowded), len(block)
        del block
        row = next(self._rows)
        self._waits.note(asked, time.perf_counter(), starts_epoch, count)
        self._block_end = self._loops.position.delivered + count  # type: ignore[union-attr]
        return row

    def _begin_epoch(self) -> Iterator[Delivery]:
        if not self._epochs_left:
            raise StopIteration
        self._block_end = 0
        self._blocks, self._epochs_left = self._loops.begin(), self._epochs_left - 1
        return self._blocks

    @property
    def _is_unread(self) -> bool:
        """Whether it has a whole epoch to give, and has not been asked for a row of it."""
        if self._blocks is None:
            return bool(self._epochs_left) and self._loops.position is None
        return not (self._block_end or self._busy)

    def _read_ahead(self, most_bytes: int) -> int | None:
        """Reads the epoch and keeps its blocks. Returns its length, or None if it is too large."""
        with self._turn:
            blocks, ahead = self._blocks or self._begin_epoch(), self._ahead
            kept = sum(block.nbytes for block, _ in ahead)
            try:
                while kept <= most_bytes and (delivery := next(blocks, None)):
                    ahead.append(delivery)
                    kept += delivery[0].nbytes
            except Exception as error:
                self._failure = error
            except BaseException as error:
                self._interruption = error.__class__
                self._leave_epoch()
                raise
            if (failure := self._failure) is not None:
                raise TypeError(
                    f"this stream cannot be counted: it raises {failure!r}"
                ) from failure
            count = self._block_end + sum(len(block) for block, _ in ahead)
            return count if kept <= most_bytes else None

    def _leave_epoch(self) -> None:
        self._ahead.clear()
        self._failure = None
        blocks, self._blocks, self._rows = self._blocks, None, _NO_ROWS
        if blocks is not None:
            blocks.close()

    def __del__(self, finalizing: Callable[..., None] = interrupts.finalizing) -> None:
        # After a ``break``, the workers may take a while to leave. At exit, globals may be gone.
        if self._blocks is not None:
            finalizing(self._leave_epoch)

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next row is from."""
        return self._loops.current().epoch

    def stats(self) -> dict[str, Any]:
        """Return how long it has kept its loop waiting, and inside ``profiling.record()``, why.

        The keys are ``batches``, ``seconds``, ``first_batch_s``, ``wait_s``, ``wait_share``,
        ``wait_p50_ms``, ``wait_p99_ms``, ``epoch_start_s`` and ``bottleneck``.

        Example:
            >>> iterator = ml.NumpySlicesDataset({"n": range(6)}).batch(2).create_tuple_iterator()
            >>> epoch = list(iterator)
            >>> iterator.stats()["batches"]
            3
        """
        return self._waits.stats(self, self._unread())

    def _unread(self) -> int:
        """Rows are counted a block at a time, and these of the last are yet to be given."""
        position = self._loops.position
        return self._block_end - position.delivered if position and self._block_end else 0

    def mix_report(self) -> list[MixShare]:
        """Return what each dataset of the pipeline's ``mix`` has given so far in this epoch.

        The rows of all ranks are counted. Where ranks pack or filter their own shards, it takes the
        others to have come as far as this one.

        Raises:
            ValueError: If the rows do not all come from a mix, or their place in it is not kept, as
                after a complete shuffle.

        Example:
            >>> parts = [ml.NumpySlicesDataset({"n": range(size)}) for size in (100, 4)]
            >>> iterator = ml.mix(parts, [3, 1]).batch(8).create_tuple_iterator()
            >>> first = next(iterator)
            >>> [(share.rows, share.passes) for share in iterator.mix_report()]
            [(6, 0.06), (2, 0.5)]
        """
        return self._loops.mix_report()

    def bookmark(self) -> Position:
        """Return the present position, for ``state_dict`` to describe later."""
        return copy.copy(self._loops.position or self._loops.current())

    def state_dict(self, at: Position | None = None) -> State:
        """Return the place after the rows delivered so far, as a small JSON-ready dict.

        Asking changes nothing. A state saved after an epoch's last row starts the next epoch.

        Args:
            at: An earlier ``bookmark()`` to describe, in place of the present position.

        Example:
            >>> iterator = ml.NumpySlicesDataset({"n": range(4)}).create_tuple_iterator()
            >>> first = next(iterator)
            >>> state = iterator.state_dict()
            >>> state["epoch"], state["delivered"]
            (0, 1)
        """
        return self._loops.state_dict(at)

    def load_state_dict(self, state: State | list[State]) -> None:
        """Make the next loop the rest of the epoch in which a state was saved.

        Args:
            state: What ``state_dict`` returned for a pipeline that was built alike. The workers may
                differ. It may also be a list of every rank's state, which another number of ranks
                needs if they pack or filter after ``shard``.

        Raises:
            ValueError: If an operator, an option, a sampler or the number of rows differs.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(4)}, shuffle=False)
            >>> iterator, resumed = rows.create_tuple_iterator(), rows.create_tuple_iterator()
            >>> first = next(iterator)
            >>> resumed.load_state_dict(iterator.state_dict())
            >>> [int(n) for (n,) in resumed]
            [1, 2, 3]
        """
        with self._turn:
            unread = self._unread()
            self._loops.load_state_dict(state)
            self._waits.batches, self._block_end = self._waits.batches - unread, 0
            if self._epochs is None:
                self._epochs_left = 1
            elif self._epochs > 0 and (self._blocks is not None or self._interruption):
                self._epochs_left += 1  # the loop under way does not count
            self._interruption = None
            self._leave_epoch()

    def _rows_of(self, block: Block, crowded: bool) -> Iterator[object]:
        values = [columns.each_row(block.columns[name]) for name in self._names]
        if crowded and len(block) > 1:  # rows are being kept, and each would keep its whole block
            values = [map(copy.deepcopy, column) for column in values]
        if self._to_tensor:
            values = [map(self._to_tensor, column) for column in values]
        return self._assemble(zip(*values, strict=False))

    def stop(self) -> None:
        """End the iteration, and stop the dataset's workers. Batches already given stay valid."""
        with self._turn:
            self._epochs_left, self._stopped, self._interruption = 0, True, None
            self._leave_epoch()
            self._loops.release()

    release = stop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class TupleIterator(_Iterator):
    """The iterator of ``Dataset.create_tuple_iterator``, which gives each row as a list.

    A ``for`` loop over it is one epoch. After ``break``, the next loop goes on from there. Threads
    may share it, and then each row goes to one of them. Leaving a ``with`` block stops it.

    Args:
        loops: What runs the dataset's epochs. The dataset supplies it.
        names: The columns to give, in order.
        num_epochs: The loops that it allows, or -1 for any number. With None it is an ordinary
            iterator, which gives one epoch.
        output_numpy: False gives torch tensors.

    Example:
        >>> rows = ml.NumpySlicesDataset({"n": range(3)}, shuffle=False)
        >>> with rows.create_tuple_iterator(num_epochs=2) as iterator:
        ...     [[int(n) for (n,) in iterator] for epoch in range(2)]
        [[0, 1, 2], [0, 1, 2]]
    """

    def _assemble(self, rows: Iterator[tuple[object, ...]]) -> Iterator[object]:
        return map(list, rows)


class DictIterator(_Iterator):
    """The iterator of ``Dataset.create_dict_iterator``, which gives each row as a dict.

    A ``for`` loop over it is one epoch. After ``break``, the next loop goes on from there. Threads
    may share it, and then each row goes to one of them. Leaving a ``with`` block stops it.

    Args:
        loops: What runs the dataset's epochs. The dataset supplies it.
        names: The columns to give, in order.
        num_epochs: The loops that it allows, or -1 for any number. With None it is an ordinary
            iterator, which gives one epoch.
        output_numpy: False gives torch tensors.

    Example:
        >>> rows = ml.NumpySlicesDataset({"n": range(3)}, shuffle=False)
        >>> with rows.create_dict_iterator() as iterator:
        ...     [int(row["n"]) for row in iterator]
        [0, 1, 2]
    """

    def _assemble(self, rows: Iterator[tuple[object, ...]]) -> Iterator[object]:
        names = self._names
        return (dict(zip(names, row, strict=False)) for row in rows)


def tensor_maker() -> Callable[[object], Any]:
    from_numpy = extras.require("torch", "torch").from_numpy

    def to_tensor(value: Any) -> object:
        if type(value) is dict:
            return {key: to_tensor(item) for key, item in value.items()}
        dtype = value.dtype
        if dtype.kind not in "biufc":
            return value
        if dtype.kind == "u" and dtype.itemsize in (2, 4):  # torch cannot compute with these
            return from_numpy(value.astype(np.int64))
        return from_numpy(value if dtype.isnative else value.astype(dtype.newbyteorder()))

    return to_tensor
