"""Operators as arithmetic on positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from mploader.columns import columns, overheads
from mploader.columns.block import Block, blame
from mploader.plan.bad_samples.policy import final, this_thread
from mploader.plan.base import ENDLESS, Node, Progress, Stage
from mploader.plan.orders import Order
from mploader.plan.rest import NUMBER
from mploader.randomness.draws import mix, scramble
from mploader.workers import spans

_PASS_BITS = 32


class Reordered(Node):
    """The child's rows in another order: a shuffle, a window or a part."""

    moves_rows_only = True
    rearranges = True

    def __init__(self, child: Node, order: Order) -> None:
        self.child, self.children, self.order, self.length = child, (child,), order, order.length

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        with spans.span(spans.SAMPLING):
            return self.child.get(self.order.rows(positions, epoch), epoch)

    def progress(self, delivered: int) -> Progress | None:
        prefix = self.order.prefix(delivered)
        return None if prefix is None else [prefix]

    def rest(self, progress: Progress) -> Node:
        return type(self)(self.child, self.order.after(progress[0]))


class Sampled(Reordered):
    """A sampler's rows. They are keyed by position, so a row drawn twice is augmented anew."""

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        block = super().get(positions, epoch)
        np.add(self.order.unsharded(positions), mix(epoch), block.keys)
        return block


class Mapped(Node):
    """Runs a stage on its child's rows."""

    def __init__(self, child: Node, stage: Stage) -> None:
        self.child, self.children, self.stage, self.length = child, (child,), stage, child.length
        self.runs_user_code, self.moves_rows_only = stage.runs_user_code, stage.moves_rows_only

    def progress(self, delivered: int) -> Progress | None:
        return self.child.progress(delivered)

    def rest(self, progress: Progress) -> Node:
        return Mapped(self.child.rest(progress), self.stage)

    def preload(self) -> None:
        self.stage.preload()

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        return through((self.stage,), self.child.get(positions, epoch))


class NumberedNode(Node):
    """The child's rows, with their positions in the column ``NUMBER``."""

    def __init__(self, child: Node) -> None:
        self.child, self.children, self.length = child, (child,), child.length

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        block = self.child.get(positions, epoch)
        return Block(block.columns | {NUMBER: positions.copy()}, block.tags)


def through(
    stages: Sequence[Stage], block: Block, finish: Callable[[Block], Block] | None = None
) -> Block:
    """Runs ``stages`` and ``finish``. While faults are collected, a lone row is blamed."""
    try:
        for stage in stages:
            if len(block):
                # A stage that drops rows takes their numbers with them. No other sees those.
                numbers = block.columns.pop(NUMBER, None) if stage.exact else None
                block = stage(block)
                if numbers is not None:
                    block.columns[NUMBER] = numbers
        return finish(block) if finish else block
    except Exception as error:
        if this_thread.collector is not None and len(block) == 1:
            blame(error, origin=block.origins[0])
        raise


def epoch_of_pass(epoch: int, count: int | None, number: int) -> int:
    """Returns the epoch that one pass of a repeat is, to the steps before it."""
    return (epoch << _PASS_BITS if count is None else epoch * count) + number


def epoch_of_loop(epoch: int, counts: Sequence[int | None]) -> int:
    """The inverse of ``epoch_of_pass``, through repeats with these ``counts``."""
    for count in counts:
        epoch = epoch >> _PASS_BITS if count is None else epoch // count
    return epoch


def repeated_length(length: int, count: int | None) -> int:
    return min(length * (ENDLESS if count is None else count), ENDLESS)


class Repeated(Node):
    """Gives its child ``count`` times, or for None without end."""

    moves_rows_only = True
    rearranges = True

    def __init__(self, child: Node, count: int | None) -> None:
        self.child, self.children, self.count = child, (child,), count
        self.length = repeated_length(child.length, count)

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        def get_pass(number: int, inner: np.ndarray) -> Block:
            return self.child.get(inner, epoch_of_pass(epoch, self.count, number))

        return by_part(*np.divmod(positions, self.child.length), get_pass)

    def progress(self, delivered: int) -> Progress | None:
        if not self.child.length:
            return None
        number, delivered = divmod(delivered, self.child.length)
        inner = self.child.progress(delivered)
        return inner and [number, *inner]

    def rest(self, progress: Progress) -> Node:
        return _RestOfRepeat(self, progress[0], self.child.rest(progress[1:]))


class _RestOfRepeat(Node):
    """Gives ``first``, the rest of pass ``number``, and then the later passes of ``whole``."""

    def __init__(self, whole: Repeated, number: int, first: Node) -> None:
        self.whole, self.number, self.first, self.children = whole, number, first, (first, whole)
        self.start = (number + 1) * whole.child.length  # of the later passes
        later = ENDLESS if whole.length == ENDLESS else max(whole.length - self.start, 0)
        self.length = min(first.length + later, ENDLESS)

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        def get_part(is_later: int, inner: np.ndarray) -> Block:
            if is_later:
                return self.whole.get(inner - self.first.length + self.start, epoch)
            return self.first.get(inner, epoch_of_pass(epoch, self.whole.count, self.number))

        return by_part((positions >= self.first.length).astype(np.int64), positions, get_part)

    def progress(self, delivered: int) -> Progress | None:
        if delivered >= self.first.length:
            return self.whole.progress(delivered - self.first.length + self.start)
        inner = self.first.progress(delivered)
        return inner and [self.number, *inner]


class ConcatJoiner:
    """Joins the parts of a ``concat`` or a ``mix``: checks dtypes, and keeps their keys apart."""

    def __init__(self, operator: str = "concat") -> None:
        self._operator = operator
        self._dtypes: dict[str, tuple[int, str]] = {}

    def join(self, part: int, block: Block) -> Block:
        for name, column in block.columns.items():
            dtype = np.asarray(column[0]).dtype if isinstance(column, list) else column.dtype
            if dtype.kind == "O":  # a null or a nested value goes with any type
                continue
            kind = {"U": "str", "T": "str", "S": "bytes", "V": "bytes"}.get(dtype.kind, dtype.name)
            other, known = self._dtypes.setdefault(name, (part, kind))
            if known != kind and other != part:
                problem = (
                    f"{self._operator} cannot join column {name!r}: it is {known} in dataset "
                    f"{other} but {kind} in dataset {part}. Map a TypeCast over one of them."
                )
                raise final(ValueError(problem))
        keys = scramble(block.keys, mix(part)).view(np.int64)
        return Block.tagged(block.columns, keys, block.origins)


class Concatenated(Node):
    """Gives all the rows of each child in turn."""

    moves_rows_only = True
    rearranges = True

    def __init__(self, children: Sequence[Node]) -> None:
        self.children: Sequence[Node] = children
        self.bounds = columns.bounds_of(np.array([child.length for child in children]))
        self.length = min(int(self.bounds[-1]), ENDLESS)
        self.joiner = ConcatJoiner()

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        def get_part(part: int, inner: np.ndarray) -> Block:
            return self.joiner.join(part, self.children[part].get(inner, epoch))

        parts = np.searchsorted(self.bounds[1:], positions, side="right")
        return by_part(parts, positions - self.bounds[parts], get_part)


def side_by_side(blocks: Sequence[Block]) -> Block:
    return Block({k: v for block in blocks for k, v in block.columns.items()}, blocks[0].tags)


class Zipped(Node):
    """Gives the columns of all its children side by side."""

    moves_rows_only = True

    def __init__(self, children: Sequence[Node]) -> None:
        self.children: Sequence[Node] = children
        self.length = min(child.length for child in children)

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        return side_by_side([child.get(positions, epoch) for child in self.children])

    def progress(self, delivered: int) -> Progress | None:
        first, *others = (child.progress(delivered) for child in self.children)
        return first if all(other == first for other in others) else None

    def rest(self, progress: Progress) -> Node:
        return Zipped([child.rest(progress) for child in self.children])


def by_part(parts: np.ndarray, inner: np.ndarray, get: Callable[[int, np.ndarray], Block]) -> Block:
    """Get each part's rows at once, and put them back in the order asked for."""
    if (parts == parts[0]).all():
        return get(int(parts[0]), inner)
    narrow = parts.astype(np.uint16) if parts.max() < 1 << 16 else parts  # sorted in linear time
    order = np.argsort(narrow, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(parts[order])) + 1)
    overheads.note(overheads.PART_S * len(groups))
    block = Block.concat([get(int(parts[group[0]]), inner[group]) for group in groups])
    if (np.diff(parts) >= 0).all():
        return block
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return block.take(places)
