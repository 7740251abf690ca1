"""The three parts of a plan, and what they are compiled with."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from mploader.columns.block import ROW_BITS, ROW_MASK, Block
from mploader.plan.rest import Forgotten, Rest, Trace
from mploader.randomness.draws import mix

ENDLESS = 1 << 62  # the length of what repeats for ever
STAND_IN = 1 << 62  # added to the origin of a row that only holds a bad sample's place
# Ranks take turns through one order, so when each has had as many rows, they have had a prefix of
# it. This is the pass of each repeat after the shard, the last first, and then the prefix.
Progress = list[int]
Phases = Sequence[tuple[int, tuple[float, ...]]]  # of a mix: each first row, and the shares from it


class Plan:
    """A node or a stream, with the plans that it reads."""

    children: Sequence[Rows] = ()
    runs_user_code = False
    reads_user_state = False  # something that the user may change between two loops

    # What it does to rows. Rewrites of a plan ask these, and keep no lists of classes.
    moves_rows_only = False  # it looks at no value
    rearranges = False  # each row that it gives is one row of a child
    keeps_every_row = False  # so a filter may as well come before it
    counts_rows = False  # which rows it gives depends on how many came before
    makes_batches = False

    def walk(self) -> Iterator[Plan]:
        """Every plan in this tree, each after its children."""
        for child in self.children:
            yield from child.walk()
        yield self

    def own_stages(self) -> list[Stage]:
        """The stages that this plan runs, without its children's."""
        return [self.stage] if hasattr(self, "stage") else list(getattr(self, "stages", ()))

    def with_children(self, children: Iterable[Rows]) -> Self:
        """A copy that reads these in place of its own."""
        children = list(children)
        changed = dict(zip(map(id, self.children), children, strict=True))
        clone = copy.copy(self)
        vars(clone).update({k: changed[id(v)] for k, v in vars(self).items() if id(v) in changed})
        clone.children = children
        return clone

    def has_user_code(self) -> bool:
        return any(plan.runs_user_code for plan in self.walk())

    def preload(self) -> None:
        """Load what is slow to load, so that forked workers inherit it."""


class Node(Plan):
    """Rows by position. It never changes, and runs in the workers."""

    children: Sequence[Node] = ()
    length: int

    @abstractmethod
    def get(self, positions: np.ndarray, epoch: int) -> Block:
        """One row for each of ``positions``: int64, in range, not empty, and in any order."""

    def progress(self, delivered: int) -> Progress | None:
        """How far all ranks have come when each has had this many rows, if that can be said."""
        return None

    def rest(self, progress: Progress) -> Node:
        """What is left after ``progress``, which any number of ranks may have made."""
        raise NotImplementedError


class Stream(Plan):
    """Rows in order. Where one block ends and the next begins must never affect the rows."""

    counted: int | None = None  # set by whoever has read it to the end

    # For ``plan.resuming``. A resumed stream gives the rows ``wanted``, and is ``given`` some.
    keeps_state = False
    is_traced = False
    wanted = given = Rest()
    own_state: Any = None
    loaded_state: dict[str, Any] | None = None  # the whole state that it was resumed from
    traces: dict[int, Trace]  # by epoch

    @abstractmethod
    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        """Blocks that are not empty."""

    def predicted_length(self) -> int | None:
        """The number of rows, if it follows from the children's without reading them."""
        return None

    def length_follows(self) -> bool:
        """Whether reading the children to their ends is the quicker way to learn the length."""
        return False

    @property
    def length(self) -> int | None:
        return self.predicted_length() if self.counted is None else self.counted

    @property
    def kind(self) -> str:
        """Streams of one kind can take each other's states."""
        return type(self).__name__

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        """What it takes to give the rows ``wanted``. By default, the same rows of each child."""
        return Needs(None, [(child, wanted, epoch) for child in self.children])

    def resumed(self, wanted: Rest, own_state: Any, rests: list[Rest], resume: Resume) -> Stream:
        """A copy that gives the rows ``wanted``, from what ``needs`` said."""
        inputs = [resume(n, child) for n, child in enumerate(self.children[: len(rests)])]
        clone = self.with_children([*inputs, *self.children[len(rests) :]])
        clone.wanted, clone.given, clone.own_state = wanted, rests[0], own_state
        return clone

    def tracing(self) -> Stream:
        """Returns this stream, changed so that it notes what ``needs`` must know."""
        self.is_traced = True
        return self

    def new_trace(self, epoch: int) -> Trace | None:
        if not self.is_traced:
            return None
        trace = self.traces[epoch] = Trace()
        return trace

    def trace_of(self, epoch: int) -> Trace:
        if epoch not in self.traces:
            raise Forgotten
        return self.traces[epoch]

    def forget(self, wanted: Rest, epoch: int) -> None:
        """Nobody will ask what other rows than these need."""
        if trace := self.traces.get(epoch):
            trace.rows.keep(wanted)
            trace.reached.keep(wanted)

    def forget_epoch(self, epoch: int) -> None:
        self.traces.pop(epoch, None)
        for child in self.children:
            if isinstance(child, Stream) and child.is_traced:
                child.forget_epoch(epoch)


Rows = Node | Stream
Resume = Callable[[int, Rows], Rows]  # gives a plan's rest, as the input of that number needs it


class Needs(NamedTuple):
    """A stream's own state, as JSON, and each input with its wanted rows and their epoch."""

    own_state: Any
    inputs: list[tuple[Rows, Rest, int]]


class Stage:
    """A function of a block that treats each row on its own."""

    exact = True  # one row out for each row in
    reads: Sequence[Node] = ()  # nodes that it gets rows from
    trivial = False  # not worth a trip to the workers
    moves_rows_only = False  # it computes no value
    stacks = False  # it turns groups of rows into arrays
    makes_batches = False
    runs_user_code = False

    @abstractmethod
    def __call__(self, block: Block) -> Block: ...

    def preload(self) -> None:
        """See ``Plan.preload``."""

    def forget_generators(self) -> None:
        """Have the user's functions searched again, since they may hold other generators by now."""

    def inner_parts(self) -> Iterable[Plan | Stage]:
        """The plans and stages that it runs itself."""
        return ()

    def users_objects(self) -> list[object]:
        """The user's functions and transforms in it."""
        return []


def parts_of(plan: Plan) -> Iterator[Plan | Stage]:
    """Every plan and stage in the order that rows pass them, those inside caches included."""
    for each in plan.walk():
        yield each
        for stage in each.own_stages():
            yield from (*stage.inner_parts(), stage)


class Run(Protocol):
    """What the engine does for streams."""

    def dispatch(self, parallel: Any, epoch: int) -> Iterator[Block]:
        """The blocks of a ``Parallel``, computed by the executor."""


@dataclass(frozen=True)
class OrderSeed:
    """Seeds the order of rows in each epoch, or one order for all of them if ``frozen``."""

    value: int
    frozen: bool = False

    def at(self, epoch: int) -> int:
        return mix(self.value, 0 if self.frozen else epoch)

    def salted(self, salt: int) -> OrderSeed:
        return OrderSeed(mix(self.value, salt), self.frozen)


class Origins:
    """Numbers a plan's sources, so that one integer can name any row of any of them."""

    def __init__(self) -> None:
        self._locators: list[Callable[[int], str]] = []
        self._files: list[Callable[[int], str | None] | None] = []

    @property
    def upcoming(self) -> int:
        """The origin of row 0 of the next source to be registered."""
        return len(self._locators) << ROW_BITS

    def register(
        self, locate: Callable[[int], str], file_at: Callable[[int], str | None] | None = None
    ) -> int:
        """Returns the origin of the source's row 0."""
        self._locators.append(locate)
        self._files.append(file_at)
        return (len(self._locators) - 1) << ROW_BITS

    def describe(self, origin: int) -> str:
        return self._locators[origin % STAND_IN >> ROW_BITS](origin & ROW_MASK)

    def file_of(self, origin: int) -> str | None:
        file_at = self._files[origin % STAND_IN >> ROW_BITS]
        return None if file_at is None else file_at(origin & ROW_MASK)


@dataclass(frozen=True)
class DeviceShare:
    """What a plan leaves to the device."""

    steps: tuple[tuple[object, int], ...] = ()  # a map's token, and how many of its last steps
    held: tuple[str, ...] = ()  # the columns of a cache there, of which only origins are sent


@dataclass(frozen=True)
class Context:
    """Passed from the last operator towards the sources, while the plan is built."""

    seed: int
    order: OrderSeed
    batch_rows: int = 1  # the size of the next batch downstream
    probing: bool = False  # a getter is asking, which must change nothing that the user can see
    before_shard: bool = False  # every rank builds the same rows here
    endless: bool = False  # the source itself is to repeat without end, so that it needs no count
    one_pass: bool = False  # an endless repeat counts once
    in_order: bool = False  # nothing shuffles, so rows come as their sources hold them
    choice: OrderSeed | None = None  # before a split: the seed of any random choice of rows
    shuffles: dict[int, int] = field(default_factory=dict)  # a zip's number for each, by ``id``
    shared_seed: int | None = None  # before a shard: for draws that decide which rows there are
    later_repeats: tuple[int | None, ...] = ()  # the count of each repeat after this step
    first_rules: bool = False  # finishing an epoch that version 0.1 began, as that would have
    on_device: DeviceShare = DeviceShare()
    mix_phases: Phases | None = None  # for the last mix, in an epoch that began with other weights
    # By a dataset's token: the only columns that later steps use. See ``pipeline.projection``.
    wanted: dict[object, tuple[str, ...]] = field(default_factory=dict)
    origins: Origins = field(default_factory=Origins)
    _operators: list[int] = field(default_factory=list)

    def operator_seed(self) -> int:
        """A seed that no other operator of the plan gets."""
        self._operators.append(mix(self.seed, len(self._operators)))
        return self._operators[-1]

    def but(self, **changes: Any) -> Context:
        return replace(self, **changes)

    def same_order_everywhere(self, seed: int) -> Context:
        """Return a context in which no order depends on a rank's own seed."""
        return self.but(order=OrderSeed(seed))

    def deciding_rows(self) -> Context:
        """Return the context of a step that picks rows by their values, and of those before it."""
        return self if self.shared_seed is None else self.but(seed=self.shared_seed)
