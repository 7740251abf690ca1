"""Runs both fronts through many random faults, and checks every batch. See docs/faults.md.

faults     a worker is killed, stopped or crashed
ctrl-c     the loop is interrupted
endurance  memory, descriptors, mappings and threads must stay flat
"""

from __future__ import annotations

import argparse
import faulthandler
import gc
import json
import logging
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import soak_cases
import soak_endurance
import soak_faults
from soak_cases import FRONTS, METHODS

from mploader.workers import system

_COUNTS = {"faults": 1000, "ctrl-c": 1000, "endurance": 1_000_000}
# Of a hundred trials, and the most in one process. Spawned workers take seconds to import torch.
_SHARES = {
    ("loader", "spawn"): (0.6, 3),
    ("pipeline", "spawn"): (3.4, 17),
    ("loader", "forkserver"): (12, 60),
    ("pipeline", "forkserver"): (12, 60),
    ("loader", "fork"): (36, 120),
    ("pipeline", "fork"): (36, 120),
}
_TRIAL_LIMIT_S = 150  # a hang ends the run, with every thread's stack

Piece = tuple[str, str, int, int]  # a front, a start method, a count and a seed


def run_piece(mode: str, front: str, method: str, count: int, seed: int) -> Any:
    """Returns how often each thing happened, or for endurance the readings."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the crashes are meant
    faulthandler.disable()
    logging.getLogger("mploader").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "This DataLoader will create|.*use of fork")
    helpers = soak_cases.start_helpers(front, method)
    soak_cases.Case(front, method, "indexed").build()
    gc.freeze()  # what that has imported would make each collection slow
    if mode == "endurance":
        return soak_endurance.endure(front, method, count, seed)
    tally: Counter[str] = Counter()
    rng = random.Random(f"{front} {method} {seed}")
    with tempfile.TemporaryDirectory() as folder:
        trials = soak_faults.Trials(front, method, Path(folder))
        while tally.total() < count:
            faulthandler.dump_traceback_later(_TRIAL_LIMIT_S, exit=True)
            try:
                # A Ctrl-C can come just as the kernel hands over a descriptor.
                with soak_cases.nothing_left(helpers, spare_slots=mode == "ctrl-c"):
                    outcome = trials.fault(rng) if mode == "faults" else trials.ctrl_c(rng)
            except BaseException as error:
                error.add_note(f"after {tally.total()} trials, in {trials.doing}")
                raise
            tally.update([outcome] if outcome else [])
    faulthandler.cancel_dump_traceback_later()
    return tally


def pieces_of(options: argparse.Namespace) -> list[Piece]:
    chosen = {
        (front, method): share
        for (front, method), share in _SHARES.items()
        if options.front in (None, front) and options.method in (None, method)
    }
    count = options.count or _COUNTS[options.mode]
    if options.mode == "endurance":
        fronts = [options.front] if options.front else FRONTS
        return [(front, options.method or "fork", count, options.seed) for front in fronts]
    whole, pieces = sum(share for share, _ in chosen.values()), []
    for (front, method), (share, most) in chosen.items():
        due = max(round(count * share / whole), 1)
        for start in range(0, due, most):
            pieces.append((front, method, min(most, due - start), options.seed * 1000 + start))
    return pieces


def in_own_process(mode: str, piece: Piece) -> Any:
    """So that pipelines run without torch, and only that process's own workers are signalled."""
    command = [sys.executable, __file__, mode, "--piece", json.dumps(piece)]
    quiet = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=quiet)
    if done.returncode:
        raise SystemExit(f"{done.stderr}\nThis failed: {mode} --piece '{json.dumps(piece)}'")
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=_COUNTS)
    parser.add_argument("--count", type=int, help="trials in all, or batches for each front")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--front", choices=FRONTS)
    parser.add_argument("--method", choices=METHODS)
    parser.add_argument("--jobs", type=int, default=system.usable_cpus() + 2)
    parser.add_argument("--piece", type=json.loads, help="run one piece, in this process")
    options = parser.parse_args()
    if options.piece:
        print(json.dumps(run_piece(options.mode, *options.piece)))
        return
    pieces, began, tally = pieces_of(options), time.monotonic(), Counter[str]()
    with ThreadPoolExecutor(options.jobs) as threads:
        results = threads.map(lambda piece: in_own_process(options.mode, piece), pieces)
        for (front, method, count, _), result in zip(pieces, results, strict=True):
            print(f"{front}, {method}: {count:,} passed", flush=True)
            if options.mode == "endurance":
                for line in [result[0].keys(), *(reading.values() for reading in result)]:
                    print("".join(f"{cell:>13}" for cell in line))
            else:
                tally.update(result)
    for outcome, times in sorted(tally.items()):
        print(f"{times:5} {outcome}")
    print(f"{sum(piece[2] for piece in pieces):,} passed in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
