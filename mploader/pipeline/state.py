"""Where an iterator is, as JSON, and the check that it belongs to the pipeline that loads it."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Mapping

from mploader import checks
from mploader.engine.checkpoint import PIPELINE, State
from mploader.plan.bad_samples.full_batches import SkipLog, SkipOffset, SkippingStream
from mploader.plan.base import Progress, Stream
from mploader.plan.resuming import StreamState, Traced

_LONGEST_STEP = 200
_POSITION = ("epoch", "seed", "delivered", "base")
_IDENTITY = ("steps", "batch_sizes", "rank", "world")


@dataclasses.dataclass
class Position:
    """A place ``delivered`` rows into an epoch, counted from ``base`` if the ranks changed."""

    epoch: int
    seed: int
    delivered: int = 0
    base: Progress | str | None = None  # for streams, the JSON of a ``resharding.Remainder``
    skip_log: SkipLog = dataclasses.field(default_factory=SkipLog, compare=False)
    first_rules: bool = False  # the epoch was begun by version 0.1: see ``Context``
    loaded: tuple[int, StreamState] = (
        0,
        None,
    )  # the streams' state that was loaded, and its ``delivered``
    traced: Traced | None = dataclasses.field(default=None, compare=False)

    @property
    def stream(self) -> StreamState:
        """What the streams need to go on from here, or None if they must be replayed."""
        if self.loaded[0] == self.delivered:
            return self.loaded[1]
        return self.traced.state(self.delivered, self.epoch) if self.traced else None

    @property
    def offset(self) -> SkipOffset | None:
        """Where that is among the positions, if rows have been skipped."""
        return self.skip_log.at(self.delivered)

    def has_reached(self, length: int) -> bool:
        """Whether an epoch that would have ``length`` rows without bad samples is over."""
        return self.delivered >= min(length, offset.end if (offset := self.offset) else length)

    def follow(self, root: Stream) -> None:
        """Be told of the rows that ``root`` skips in its next epoch."""
        if isinstance(root, SkippingStream):
            root.skip_log = self.skip_log
        self.traced = root if isinstance(root, Traced) else None


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a state must agree with. ``steps`` leaves out ranks, workers, paths and batch size."""

    steps: list[str]
    batch_sizes: list[int]
    rank: int
    world: int
    skips: bool = False  # bad samples
    files: list[str] = dataclasses.field(default_factory=list)  # each source's names and sizes
    corrected: str | None = None  # why version 0.1 gave this pipeline wrong rows, if it did
    ranks_alike: bool = True  # each rank's streams keep and hold rows of the same numbers
    common_seed: bool = False  # ranks share a shard, and so may not use seeds of their own
    is_streamed: bool = False  # some source is read in blocks


def step_text(name: str, arguments: Mapping[str, object]) -> str:
    text = json.dumps(arguments, sort_keys=True)
    if len(text) > _LONGEST_STEP:
        text = f"{text[:_LONGEST_STEP]}... {hashlib.sha256(text.encode()).hexdigest()[:12]}"
    return f"{name} {text}"


def save(position: Position, identity: Identity, progress: Progress | None) -> State:
    offset = position.offset
    parts = {name: copy.copy(getattr(position, name)) for name in _POSITION}
    parts |= {name: copy.copy(getattr(identity, name)) for name in _IDENTITY}
    # torch.distributed.checkpoint loads only the keys that a fresh state has, so each has them all.
    parts |= {"progress": None if offset else progress, "skipped": offset and list(offset)}
    parts |= {"files": list(identity.files), "first_rules": position.first_rules}
    parts["streams"] = None
    if (stream := position.stream) is not None:  # as text, which any checkpoint keeps whole
        # That one also takes each key from any rank, so the text says whose it is.
        streams = [position.delivered, stream, identity.rank, position.seed]
        parts["streams"] = json.dumps(streams, separators=(",", ":"))
    return PIPELINE.wrap(identity.rank, parts)


def load(state: State, here: Identity, own_seed: int | None, elastic: bool) -> Position:
    """Returns a state's position.

    ``own_seed`` is any seed set here, and ``elastic`` lets ranks change.
    """
    with PIPELINE.reading(state):
        saved = Identity(*(state[name] for name in _IDENTITY))
        epoch, seed, delivered = (
            checks.integer(f"the state's {key}", state[key])
            for key in ("epoch", "seed", "delivered")
        )
        base, progress = state["base"], state["progress"]
    from_first_version = "files" not in state
    if from_first_version and here.corrected:
        raise ValueError(
            f"the state was saved by mploader 0.1, whose rows were wrong for this pipeline: "
            f"{here.corrected}. It cannot be resumed exactly. Call set_epoch({epoch}) in its place."
        )
    if from_first_version and here.is_streamed:
        raise ValueError(
            "the state was saved by mploader 0.1, which downloaded these files and gave their rows "
            f"in another order than they are streamed in. Call set_epoch({epoch}) in its place, or "
            "finish that epoch on a local copy of the files."
        )
    lists = (saved.steps, here.steps), (state.get("files", here.files), here.files)
    pairs = (pair for both in lists for pair in itertools.zip_longest(*both, fillvalue="nothing"))
    PIPELINE.check_identity((None, theirs, ours) for theirs, ours in pairs)
    if saved.rank != here.rank and own_seed is not None and not here.common_seed:
        seed = own_seed  # ranks may each have their own
    if not delivered and base is None:
        return Position(epoch, seed)
    first_rules = from_first_version or bool(state.get("first_rules"))
    offset = SkipOffset(*state["skipped"]) if state.get("skipped") else None
    if offset and not (here.skips and (saved.rank, saved.world) == (here.rank, here.world)):
        raise ValueError(
            "the state is from the middle of an epoch in which bad samples were skipped. Load it "
            "on the rank that saved it, in the mode SKIP and with as many ranks."
        )
    if saved.world == here.world:
        if saved.batch_sizes != here.batch_sizes:
            raise ValueError(
                f"the state counts batches of {saved.batch_sizes}, but these are {here.batch_sizes}"
            )
        position = Position(epoch, seed, delivered, base, SkipLog(offset), first_rules)
        if state.get("streams"):
            count, stream, rank, their_seed = json.loads(state["streams"])
            if seed == their_seed and (rank == here.rank or here.ranks_alike):
                position.loaded = count, stream
        return position
    if progress is None or not elastic:
        raise ValueError(
            f"the state is from the middle of an epoch on {saved.world} rank(s), and there are now "
            f"{here.world}. That needs rows with positions, divided by shard() or "
            "DistributedSampler, with only map, project, rename, batch and repeat after that."
        )
    return Position(epoch, seed, 0, progress, first_rules=first_rules)
