"""The main process's side of a loader with workers: torch's schedule, on our executor."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import reprlib
import threading
import weakref
from collections import deque
from collections.abc import Collection
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from mploader import config, ranks
from mploader.blocks import streaming
from mploader.loader import clones, forkserver, private, repeats, resume_marks, sampling, tensors
from mploader.loader.dataset_epochs import Setting, Snapshot
from mploader.loader.iterators import LoaderIterator
from mploader.loader.job import Job, Marked, Raised, Rewind, StreamEnded
from mploader.loader.pinning import Pinner
from mploader.loader.resume_ledger import option, repairs
from mploader.loader.resume_marks import Bookmark, Found, Mark
from mploader.workers import interrupts, system
from mploader.workers.errors import WorkerDied
from mploader.workers.executors import Policy, Ticket, log
from mploader.workers.processes import ProcessExecutor
from mploader.workers.status import Report

_GRACE_S = 5.0  # as torch gives a worker to finish its batch, in case it holds a lock
_GRACE_AFTER_ERROR_S = 0.05


class WorkerIterator(LoaderIterator):
    """Batch k goes whole to worker k mod W, and one more is asked for as each is handed out."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        if not loader.prefetch_factor or loader.prefetch_factor < 0:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
        self._size, self._in_order = loader.num_workers, loader.in_order
        self._depth = loader.prefetch_factor * self._size
        self._timeout_s, self._persistent = loader.timeout or None, loader.persistent_workers
        self._plain = self._in_order and not self._timeout_s and not self.pins
        self._pending: deque[Ticket] = deque()
        self._taken: dict[Ticket, Any] = {}  # results that are being pinned ahead of their turn
        self._moved: dict[Ticket, Mark] = {}  # came with a result, and counts when that is given
        self._numbers: dict[Ticket, int] = {}  # in the sampler's order, if they may leave it
        self._restarts, self._restarted_at = config.current().restart_workers is True, -1
        self._finalizer: Any = None
        self._check: repeats.Check | None = None
        loaded = self._loaded if self._resumes else None
        try:
            self._plan_workers(loader)
            settings = self._dataset_changes(loader)
            self._start_workers(self._bookmarks(self._ledger.under_way) if self._resumes else [])
            if loaded is None:
                self._ledger.open()
                self.restart_sampler(loader)
            if loaded is None or loaded.under_way:
                self._fill()
            self._executor.start_all()
            if loaded:
                self._discard(loaded)
                self._settle(loaded)
                if not loaded.under_way:  # the persistent workers are as the last epoch left them
                    self._resumes = False
                    self._begin_again(loader, settings or [])
        except BaseException as error:
            self._stop_for(error)
            raise
        self._ready()

    def _bookmarks(self, under_way: bool) -> list[Bookmark]:
        """Where each worker was after the last of its batches that has been delivered."""
        ledger = self._ledger
        if not under_way:
            return [Bookmark({}, mark | {"spent": True}, 0) for mark in ledger.latest]
        openings, keys = ledger.openings or [{}] * self._size, self._recipe.stream_keys
        places = zip(openings, ledger.latest, ledger.counts, strict=True)
        return [Bookmark(*place, keys) for place in places]

    def _plan_workers(self, loader: DataLoader[Any]) -> None:
        self._context = context = loader.multiprocessing_context
        method = system.start_method(context and context.get_start_method())
        if method == "forkserver":
            forkserver.preload()
        if method != "fork":
            tensors.prepare_shipping()
        elif (
            self._recipe.is_default and self._memory.reserve.depot.largest >= streaming.COLUMN_BYTES
        ):
            streaming.prepare()
        resume_marks.prepare()
        self._drawn = self._memory.drawn_from(self.dataset)
        reseeds = self._ledger.reseeds and not self._recipe.seeded  # which seeds every generator
        self._job = Job(
            self._recipe,
            self._size,
            self.base_seed,
            self.shared_seed,
            self.rank_of_world,
            loader.worker_init_fn,
            [],
            self._pass.number,
            ranks.place().rank,
            dict(self._drawn) if reseeds else None,
            self._recipe.is_stream and self._size > 1 and repairs(loader),
            Found.search(self.dataset, loader.collate_fn) if method == "fork" else None,
        )
        describe = functools.partial(_describe, self._recipe.is_stream, self.batched)
        self._policy = Policy(describe, config.current().stall_warning_s)

    def _dataset_changes(self, loader: DataLoader[Any]) -> list[Setting] | None:
        """What persistent workers' copies lack, or None if only new workers can have it."""
        if not self._persistent or option(loader, "prefetch_epochs"):  # which sees every change
            return []
        was, now = self._memory.dataset_was, Snapshot(self.dataset)
        if was is not None and not (repairs(loader) or self._memory.sets_epoch):
            return []
        self._memory.dataset_was = now
        return now.changes_since(was) if was else []

    def _start_workers(self, bookmarks: list[Bookmark]) -> None:
        now: dict[str, Any] = {"shared_seed": self.shared_seed, "pass_number": self._pass.number}
        self._executor = ProcessExecutor(
            dataclasses.replace(self._job, bookmarks=bookmarks, **now),
            self._size,
            self._context,
            restart=False,
            policy=self._policy,
            depot=self._memory.reserve.depot,
            # Torch starts every worker before it asks the sampler, which they might notice.
            eager=not sampling.is_self_contained(self.index_sampler),
            share_positions=self._recipe.is_stream,  # its workers may take turns at one file
        )
        self._executor.grace_s = _GRACE_S
        self._pinner = Pinner(self.pin_device) if self.pins else None
        stop = functools.partial(_stop, self._executor, self._pinner)
        self._finalizer = weakref.finalize(self, interrupts.finalizing, stop)

    def _stop_workers(self, grace_s: float | None = None) -> None:
        if self._finalizer and self._finalizer.alive:
            _stop(self._executor, self._pinner, grace_s)
            self._finalizer.detach()

    def _replace_workers(self) -> None:
        """Start all of them again as a resumed loader would, and ask again for what is pending."""
        self._stop_workers()
        self._restarted_at = self._waits.batches
        self._taken.clear()
        self._moved.clear()
        self._start_workers(self._bookmarks(type(self._pending[0].task) is not Rewind))
        self._executor.start_all()
        for ticket in self._pending:
            self._executor.take_on(ticket)

    def rewind(self, loader: DataLoader[Any]) -> None:
        if self._executor.inherited:  # another thread may have been at it when we were forked
            self._turn = threading.RLock()
        with self._turn:
            try:
                unfit = self._memory.loaded or self._failure or self._executor.closed
                if unfit or (settings := self._dataset_changes(loader)) is None:
                    self.close()  # only new workers can take a loaded state
                    WorkerIterator.__init__(self, loader)
                else:
                    self._memory.move_on(self._ledger)
                    self._pass = self._memory.passes.begin(loader, self._ledger)
                    self._begin_again(loader, settings)
            except BaseException as error:
                self._stop_for(error)
                raise

    def _begin_again(self, loader: DataLoader[Any], settings: list[Setting]) -> None:
        self._drain()
        self._ledger.open()
        self.restart_sampler(loader)
        self._ledger.seeds = [self.base_seed, self.shared_seed]
        if settings or not self._recipe.seeded:  # whose tasks name their pass
            rewind = Rewind(self.shared_seed, self._pass.number, settings)
            self._pending += [self._submit(rewind, worker) for worker in range(self._size)]
            self._drain()
        self._fill()

    def _drain(self) -> None:
        """Let the pending tasks finish, and keep only how they moved the workers' generators."""
        pending, taken = self._pending, self._taken
        while unfinished := [t for t in pending if t.outcome is None and t not in taken]:
            self._wait(unfinished)
        for ticket in pending:
            if ticket not in taken:
                with contextlib.suppress(Exception):
                    self._unmarked(ticket)
            self._absorb(ticket)
        self._numbers.clear()
        pending.clear()
        taken.clear()

    def close(self) -> None:
        self._stop_workers(_GRACE_AFTER_ERROR_S if self._failure else None)
        with self._turn:  # a thread that was waiting for them has been woken by now
            self._pending.clear()
            self._taken.clear()

    def _fill(self) -> None:
        ledger, fresh = self._ledger, not self._resumes
        self._keys = self._begin_epoch()
        if fresh:
            ledger.workers_begin()
            ledger.note_first()
        if self._job.checks_stream:
            size = self._recipe.batch_size or 1
            self._check = repeats.Check(
                self.dataset,
                size,
                ledger.counts,
                lambda worker: ledger.latest[worker].get("traits"),
            )
        self._asked, self._given = ledger.taken, frozenset(ledger.extra)
        workers = itertools.cycle(range(self._size))
        self._turns = itertools.islice(workers, ledger.turn % self._size, None)
        self._loads = dict.fromkeys(range(self._size), 0)  # of the workers that have more to give
        for _ in range(self._depth):
            self._ask()

    def _ask(self) -> None:
        try:
            keys = next(self._keys)
            while self._asked in self._given:  # out of order, before the state was saved
                self._asked += 1
                keys = next(self._keys)
        except StopIteration:
            if not self._persistent and not self._recipe.is_stream:
                self._keys = iter(())  # one that went on after its end would find no workers
                self._executor.wind_down()
            return
        if not (loads := self._loads):
            return
        worker = next(self._turns)
        while worker not in loads:
            worker = next(self._turns)
        if not self._in_order:
            room = max(self._depth // len(loads), min(loads.values()) + 1)
            while loads.get(worker, room) >= room:
                worker = next(self._turns)
        self._pending.append(ticket := self._submit(keys, worker))
        if not self._in_order and not self._ledger.is_stream:
            self._numbers[ticket] = self._asked
        self._asked += 1
        loads[worker] += 1

    def _submit(self, task: Any, worker: int) -> Ticket:
        try:
            return self._executor.submit(task, worker)
        except BaseException as error:
            self._stop_for(error)
            raise

    def _next_batch(self) -> Any:
        while self._pending:
            ticket = self._wait((self._pending[0],)) if self._plain else self._next_finished()
            self._pending.remove(ticket)
            worker = ticket.worker
            try:
                answer = self._taken.pop(ticket) if self._taken else self._take(ticket)
            except Exception:  # the batch would not pickle
                self._count_off(ticket)
                raise
            if self._moved:
                self._absorb(ticket)
            if self._check:
                self._compare(self._check, ticket.worker, answer)
            if type(answer) is StreamEnded:
                if self._loads.pop(worker, None) is not None:  # type: ignore[arg-type]
                    self._ask()
                continue
            self._count_off(ticket)
            if type(answer) is Raised:
                self._raise(answer, ticket)
            if self._pinner:
                self._pin_ahead()
                return answer.result()
            return answer
        self._end_epoch()
        if not self._persistent:
            self.close()
        raise StopIteration

    def _compare(self, check: repeats.Check, worker: Any, answer: Any) -> None:
        try:
            if check.is_settled:
                self._check = None
            elif type(answer) is StreamEnded:
                check.end(worker)
            elif type(answer) is not Raised:
                check.see(worker, answer.result if self._pinner else lambda: answer)
        except RuntimeError as error:
            self._stop_for(error)
            raise

    def _absorb(self, ticket: Any) -> None:
        if moved := self._moved.pop(ticket, None):
            if "drawn" in moved:
                note = functools.partial(clones.note, self._drawn, moved.pop("drawn"))
                # A stream's order may follow from it, and a look on one rank must not change that.
                if self._recipe.is_stream:
                    self._pass.once_counted(note)
                else:
                    note()
            self._ledger.absorb(ticket.worker, moved)

    def _count_off(self, ticket: Any) -> None:
        worker = ticket.worker
        self._ledger.deliver(worker, self._numbers.pop(ticket, None))
        if self._in_order:
            self._ledger.last_keys = ticket.task
        if worker in self._loads:
            self._loads[worker] -= 1
        self._ask()

    def _next_finished(self) -> Ticket:
        head = self._pending[0]
        if self._taken:
            return head if self._in_order else next(iter(self._taken))
        if not self._in_order:
            return self._wait(self._pending)
        if self._timeout_s is None:
            return self._wait((head,))
        unfinished = list(self._pending)
        while (ticket := self._wait(unfinished)) is not head:  # any result restarts the clock
            unfinished.remove(ticket)
        return head

    def _wait(self, tickets: Collection[Ticket]) -> Ticket:
        try:
            while True:
                try:
                    ticket = self._executor.wait(tickets, self._timeout_s)
                    break
                except WorkerDied as death:
                    self._survive(death)
        except BaseException as error:
            self._stop_for(error)
            raise
        if ticket is None:
            self._executor.grace_s = _GRACE_AFTER_ERROR_S
            stuck: Any = next(iter(tickets))
            report = self._executor.inspect(stuck.worker)
            raise RuntimeError(
                f"DataLoader timed out after {self._timeout_s} seconds. Worker {stuck.worker} is "
                f"{self._policy.activity(stuck.task, report)}.\n{report.stack}".rstrip()
            )
        return ticket

    def _survive(self, death: WorkerDied) -> None:
        """Replace the workers if that is wanted, unless the last ones gave nothing either."""
        death.args = (f"DataLoader {death}",)
        doing = self._policy.activity(death.task, death.report)
        if not self._restarts or self._restarted_at == self._waits.batches:
            death.repeated = self._restarts
            death.elaborate(doing)
            raise death
        # As text: a handler may keep the record, and the traceback would keep us.
        log.warning("mploader: %s. It was %s. The workers are started again.", str(death), doing)
        self._replace_workers()

    def _unmarked(self, ticket: Ticket) -> Any:
        answer = self._executor.result(ticket)
        if type(answer) is Marked:
            answer, self._moved[ticket] = answer
        return answer

    def _take(self, ticket: Ticket) -> Any:
        answer = self._unmarked(ticket)
        if self._pinner and type(answer) not in (StreamEnded, Raised):
            return self._pinner.submit(answer)
        return answer

    def _pin_ahead(self) -> None:
        """Start on the batches that have arrived, so that they are pinned during the next step."""
        for ticket in self._pending:
            if ticket in self._taken:
                continue
            try:
                if not self._executor.ready(ticket):
                    if self._in_order:
                        return
                    continue
            except WorkerDied as death:  # raised again at the first batch that it withholds
                death.__traceback__ = None  # or the executor, which keeps it, would keep us
                return
            except BaseException as error:
                self._stop_for(error)
                raise
            try:
                self._taken[ticket] = self._take(ticket)
            except Exception as error:
                self._taken[ticket] = Pinner.failed(error)

    def _raise(self, answer: Raised, ticket: Ticket) -> NoReturn:
        original = answer.failure.rebuild()
        original.__cause__ = None  # the message will hold the traceback
        text = answer.trace
        if answer.place is not None:
            doing = self._policy.describe(ticket.task, Report(item=answer.place))
            text += f"The worker was {doing}."
        try:
            private.raise_as_torch(original, f"in DataLoader worker process {ticket.worker}", text)
        except BaseException as error:
            # Torch's frame holds the error, and that cycle would keep our workers.
            raise error.with_traceback(None) from original


def _describe(is_stream: bool, batched: bool, task: Any, report: Report) -> str:
    if is_stream:
        return "reading or collating its stream"
    keys = sampling.unpacked(task) if batched else task
    if report.item is None:
        return f"making the batch of indices {reprlib.repr(keys)}"
    key = next(itertools.islice(keys, report.item, None), None) if batched else keys
    return f"reading the sample at index {reprlib.repr(key)}"


def _stop(executor: ProcessExecutor, pinner: Pinner | None, grace_s: float | None = None) -> None:
    if pinner:
        pinner.close()
    executor.close(grace_s)
