"""Several ranks at once on this machine, as a distributed job would run them."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from multiprocessing import connection
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import cast

from mploader.profiling import variants
from mploader.profiling.figures import Figures, RankFigures
from mploader.profiling.measure import Loop, Measurement, profile
from mploader.workers import system
from mploader.workers.errors import Failure

Opener = Callable[[], variants.Loader]


def profile_ranks(open_loader: Opener, loop: Loop, world: int) -> Measurement:
    """The slowest rank's measurement, with each rank's figures and their balance.

    Call it before the target is loaded: the ranks are forked, and each loads its own.
    """
    context = multiprocessing.get_context("fork")
    processes, pipes, parent_pipes = [], [], []
    try:
        for rank in range(world):
            (ours, theirs), (parent_pipe, held) = context.Pipe(), context.Pipe(duplex=False)
            parent_pipes.append(held)
            arguments = open_loader, loop, rank, world, theirs, os.getpid(), parent_pipe, held
            processes.append(context.Process(target=_rank, args=arguments))
            processes[-1].start()
            theirs.close()
            parent_pipe.close()
            pipes.append(ours)
        _gather(pipes, None)
        for pipe in pipes:
            pipe.send(None)  # all are ready, and start together
        results = cast("list[Measurement]", _gather(pipes, processes))
    finally:
        for process in processes:
            process.kill()
            process.join()
    ranks = [_of_rank(rank, result.figures) for rank, result in enumerate(results)]
    rates = [rank["samples_per_s"] for rank in ranks]
    slowest = results[rates.index(min(rates))]
    slowest.figures |= {
        "ranks": ranks,
        "rank": rates.index(min(rates)),
        "balance": min(rates) / max(rates),
        "total_samples_per_s": sum(rates),
        "bad_samples": {
            "total": sum(r.figures["bad_samples"]["total"] for r in results),
            "samples": [s for r in results for s in r.figures["bad_samples"]["samples"]],
        },
    }
    return slowest


def _of_rank(rank: int, figures: Figures) -> RankFigures:
    return {
        "rank": rank,
        "samples_per_s": figures["samples_per_s"],
        "samples": figures["samples"],
        "batches": figures["batches"],
        "epochs": figures["epochs"],
        "wait_share": figures["wait_share"],
        "bottleneck": figures["bottleneck"],
    }


def _gather(pipes: list[Connection], interruptible: Sequence[BaseProcess] | None) -> list[object]:
    """An answer from each. Ctrl-C is passed on once to ranks that are measuring."""
    answers: dict[Connection, object] = {}
    while waiting := [pipe for pipe in pipes if pipe not in answers]:
        try:
            ready = cast("list[Connection]", connection.wait(waiting))
        except KeyboardInterrupt:
            if interruptible is None:
                raise
            for process in interruptible:
                os.kill(cast(int, process.pid), signal.SIGUSR1)
            interruptible = None
            continue
        for pipe in ready:
            try:
                answers[pipe] = pipe.recv()
            except EOFError:
                raise RuntimeError(f"rank {pipes.index(pipe)} ended with no result") from None
            if isinstance(answer := answers[pipe], Failure):
                error = answer.rebuild()
                error.add_note(f"(in rank {pipes.index(pipe)})")
                raise error
    return [answers[pipe] for pipe in pipes]


def _rank(
    open_loader: Opener,
    loop: Loop,
    rank: int,
    world: int,
    pipe: Connection,
    parent: int,
    parent_pipe: Connection,
    held: Connection,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal's would arrive beside the parent's
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    held.close()
    system.die_with(parent, parent_pipe.fileno())
    for scope in ("", "LOCAL_"):
        os.environ.update({f"{scope}RANK": str(rank), f"{scope}WORLD_SIZE": str(world)})
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"  # so they share a cache, as under torchrun
    with contextlib.suppress(KeyboardInterrupt):
        try:
            loader = variants.sharded(open_loader(), rank, world)
            pipe.send(None)
            pipe.recv()
            result = profile(loader, loop)
            result.figures["pipeline"] = variants.describe(loader)
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            variants.release(loader)
            pipe.send(result)
        except Exception as error:
            pipe.send(Failure(error, rank))
