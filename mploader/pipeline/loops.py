"""Runs an iterator's epochs: each from its start, or from where a saved state left off."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Generator
from contextlib import closing

from mploader import config
from mploader.columns.block import Block
from mploader.engine.checkpoint import State
from mploader.engine.session import Session
from mploader.pipeline import holdout, mix_state, offload, resizing, state
from mploader.pipeline.agreement import SharedLoop
from mploader.pipeline.forms import check_annotations
from mploader.pipeline.mix_state import MixShare
from mploader.pipeline.runnable import Runnable
from mploader.pipeline.state import Position
from mploader.plan import mix_progress, resharding
from mploader.plan.base import Context, DeviceShare, Node, Phases, Progress, Rows, Stream
from mploader.plan.source import Read, Streamed, Uncounted
from mploader.randomness import seeding

Delivery = tuple[Block, bool]  # with whether the user is holding on to many
_HELD_BLOCKS = 16


class Loops:
    """Runs the epochs of one iterator, and knows its position."""

    def __init__(self, pipeline: Runnable) -> None:
        self._pipeline, self._epochs = pipeline, pipeline._epochs
        self.position: Position | None = None  # of the epoch under way, or about to be resumed
        self.device_token: object = None  # loops whose slots get page-locked share no workers
        self.device_share: Callable[[], DeviceShare] | None = None
        self._on_device = DeviceShare()
        self._resuming = False
        self._shared: SharedLoop | None = None
        self._measured: tuple[object, Rows] | None = None
        self._ended: Position | None = None  # the last epoch that was finished
        self._mix_phases: tuple[int, Phases | None] = 0, None  # of an epoch whose weights changed

    def begin(self) -> Generator[Delivery, None, None]:
        """Begins the next epoch. The caller counts its rows in ``position.delivered``."""
        pipeline, epochs = self._pipeline, self._epochs
        pipeline._check_in_step()
        check_annotations(pipeline)
        if self.device_share:
            self._on_device = self.device_share()
        elif any(map(offload.device_cache, pipeline._lineage())):
            raise ValueError("a pipeline with cache(device=) must end in to_device()")
        resumed, self._resuming, self._measured = self._resuming, False, None
        was_set = resumed or epochs.was_set(pipeline) or bool(pipeline.get_init_step())
        if not was_set and (number := seeding.number_of_row(pipeline._varies)) is not None:
            # Inside another pipeline's function, a count of loops would differ among the workers.
            self.position = Position(number, epochs.seed(pipeline))
            return self._whole(number)
        self._take_back_lone_loop()
        if not resumed:
            self._mix_phases = 0, None
        position = self.position if resumed and self.position else self._upcoming()
        for dataset in pipeline._first_branch():
            dataset._init_step = 0
        holdout.check(pipeline, position.seed, position.epoch)
        shared = SharedLoop.of(pipeline, pipeline._identity, position.epoch, was_set)
        self.position, self._shared = position, shared
        epochs.begin(
            pipeline, position.epoch, position.seed, (shared, position) if shared else None
        )
        if position.delivered or position.base:
            return self._rest(position)
        return self._whole(position.epoch)

    def _take_back_lone_loop(self) -> None:
        """Undoes the count of a look at a few batches that the other ranks did not take."""
        pipeline, epochs = self._pipeline, self._epochs
        if (last := epochs.last_loop(pipeline)) is not None:
            shared, position = last
            shared.leave(position.delivered)
            if not epochs.was_set(pipeline) and shared.was_alone():
                epochs.go_on_from(pipeline, position.epoch, position.seed)

    def finish(self) -> None:
        if self._shared:
            self._shared.finish()
        self._ended, self.position, self._shared = self.position, None, None

    def release(self) -> None:
        self._epochs.idle_workers.release()

    def _upcoming(self) -> Position:
        pipeline, seed = self._pipeline, self._epochs.seed(self._pipeline)
        if step := pipeline.get_init_step():
            epoch, delivered = divmod(step, max(pipeline._steps_per_epoch(), 1))
            return Position(epoch, seed, delivered)
        return Position(self._epochs.upcoming(pipeline), seed)

    def _whole(self, epoch: int) -> Generator[Delivery, None, None]:
        pipeline = self._pipeline
        conditions = pipeline._conditions(), pipeline._samplers_now(), self._epochs.seed(pipeline)
        key = self.device_token or pipeline._token, conditions, self._on_device
        with self._epochs.idle_workers.session(
            key, lambda: pipeline._session(pipeline._context(on_device=self._on_device))
        ) as session:
            yield from self._deliveries(session, epoch)

    def _rest(self, position: Position) -> Generator[Delivery, None, None]:
        context = self._pipeline._context(
            first_rules=position.first_rules,
            mix_phases=self._phases_in(position),
            on_device=self._on_device,
        )
        plan, before = self._plan_from(context, position.base), position.delivered
        with closing(self._pipeline._session(context, plan, position)) as session:
            was_counted = session.root.length is not None
            session.reusable = False  # the next epoch is a whole one
            yield from self._deliveries(session, position.epoch)
        if position.delivered == before and not was_counted:  # saved after the last row
            yield from self.begin()

    def _deliveries(self, session: Session, epoch: int) -> Generator[Delivery, None, None]:
        executor, many = session.executor, _HELD_BLOCKS * len(self._pipeline._columns)
        position, shared = self.position, self._shared
        assert position
        position.follow(session.root)

        # Counting the leases asks every worker, so with many it is not done for each block.
        looks, crowded = itertools.cycle(range(1 + executor.size // _HELD_BLOCKS)), False
        report = self._pipeline._reporter()

        def delivery(block: Block) -> Delivery:
            nonlocal crowded
            report()
            if shared:
                shared.advance()
            crowded = crowded if next(looks) else executor.leased > many
            return block, crowded

        try:
            with closing(session.blocks(epoch)) as blocks:
                # A loop's variable would keep each block while the next is waited for.
                yield from map(delivery, blocks)
        except GeneratorExit:
            if shared:
                shared.leave(position.delivered)
            raise

    def _phases_in(self, position: Position) -> Phases | None:
        epoch, phases = self._mix_phases
        return phases if epoch == position.epoch else None

    def _plan_from(self, context: Context, base: Progress | str | None) -> Rows:
        plan = self._pipeline._plan(context)
        if isinstance(base, str):
            return resharding.rest_of(plan, json.loads(base))
        return plan.rest(base) if base and isinstance(plan, Node) else plan

    def _plan_to_measure(self, position: Position) -> Rows:
        key = base, phases = position.base, self._phases_in(position)
        if self._measured is None or self._measured[0] != key:
            context = self._pipeline._context(probing=True, mix_phases=phases)
            self._measured = key, self._plan_from(context, base)
        return self._measured[1]

    def _progress(self, position: Position) -> Progress | None:
        plan = self._plan_to_measure(position)
        return plan.progress(position.delivered) if isinstance(plan, Node) else None

    def current(self, at: Position | None = None) -> Position:
        """Where the next row comes from. After an epoch's last row, that is the next epoch."""
        position = at or self.position or self._upcoming()
        if (position.delivered or position.base) and not self._pipeline._has_unequal_shards():
            length = self._plan_to_measure(position).length
            if length is not None and position.has_reached(length):
                return Position(position.epoch + 1, position.seed)
        return position

    def _place_in_mix(self, position: Position) -> mix_progress.PlaceInMix | None:
        if position.offset or not mix_state.last_mix(self._pipeline):
            return None
        rank = resharding.after(position.delivered, position.stream)
        return mix_progress.place_in_mix(self._plan_to_measure(position), rank)

    def mix_report(self) -> list[MixShare]:
        if (found := self._place_in_mix(self.position or self._ended or self.current())) is None:
            raise ValueError(
                "mix_report needs a pipeline whose rows all come from one mix, with no complete "
                "shuffle after it, and in which no bad samples are passed over"
            )
        return mix_state.report(found.rows_given(), found.mix.lengths)

    def state_dict(self, at: Position | None) -> State:
        position = self.current(at)
        progress = self._progress(position) if position.delivered or position.base else None
        saved = state.save(position, self._pipeline._identity(), progress)
        if mix := mix_state.last_mix(self._pipeline):
            found = self._place_in_mix(position)
            reached = found.wanted.start if found and found.is_exact else None
            saved["mix"] = mix_state.saved(mix, self._phases_in(position), reached)
        if sources := self._uncounted(position):
            saved["counts"] = json.dumps([source.counts_so_far() for source in sources])
        return saved

    def _uncounted(self, position: Position) -> list[Uncounted]:
        """The sources that count their rows as they go."""
        if not any(isinstance(source, Streamed) for source in self._pipeline._sources()):
            return []
        reads = (plan for plan in self._plan_to_measure(position).walk() if isinstance(plan, Read))
        return [read.source for read in reads if isinstance(read.source, Uncounted)]

    def load_state_dict(self, given: State | list[State]) -> None:
        pipeline, states = self._pipeline, resizing.by_rank(given)
        here, fresh = pipeline._identity(), Position(-1, 0)
        saved, phases = states[here.rank % len(states)], None
        if mix_state.last_mix(pipeline) and "mix" in saved:
            phases = mix_state.loaded(pipeline, saved["mix"], here.ranks_alike)
        for each in states:
            told = json.loads(each.get("counts", "[]"))
            for source, counts in zip(self._uncounted(fresh), told, strict=False):
                source.take_counts(counts)
        if saved["world"] != here.world and isinstance(self._plan_to_measure(fresh), Stream):
            context = pipeline._context(probing=True, mix_phases=phases)
            position = resizing.resized(states, here, lambda base: self._plan_from(context, base))
            if (own := config.current().seed) is not None and saved["rank"] != here.rank:
                position.seed = own  # ranks may each have their own
        else:
            elastic = self._progress(fresh) is not None
            position = state.load(saved, here, config.current().seed, elastic)
        self.position, self._mix_phases = position, (position.epoch, phases)
        self.position, self._resuming = self.current(), True
