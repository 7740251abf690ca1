"""Keeps track of the generators of the user's functions while they run, and seeds them."""

from __future__ import annotations

import contextlib
import hashlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from mploader.randomness import draw_detection, generators, seeding
from mploader.randomness.draws import mix
from mploader.randomness.generators import Rng
from mploader.randomness.user_generators import Search

T = TypeVar("T")
_NAME, _MOST_TRIES = "functions", 16
# Those that a function made while it ran. Whether one exists yet must not change any number.
_made: dict[int, object] = {}


def _salt(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


class Tracked:
    """Finds the generators that ``functions`` hold or name, and seeds them for each row.

    Call ``search`` before a fork: it touches every object, so each worker would copy them all.
    """

    def __init__(self, functions: object, late: frozenset[str] = frozenset()) -> None:
        self._functions, self._searched = functions, False
        self._late = late  # the paths of those that were made by running the functions
        self._remade: set[str] = set()  # and of those that they make anew for each row
        self._salted: dict[int, tuple[Rng, int]] = {}
        self._false_alarms = 0
        self._preloaded = False

    def __reduce__(self) -> tuple[object, ...]:
        """Leaves out what was found, since a spawned worker imports its modules anew."""
        return Tracked, (self._functions, self._late)

    def preload(self) -> None:
        """Load the seeding kernel for the workers that are about to be forked, and use it."""
        seeding.preload()
        self._preloaded = True

    def search(self) -> None:
        if self._searched:
            return
        with generators.turn_at(id(self)):
            if self._searched:
                return
            search = Search(self._functions, _NAME, (Tracked,))
            self.makes_more = search.makes_more
            if self.makes_more:
                generators.count_collected()
            named = search.named(search.all()) if self._late or _made else search.others()
            late = {id(rng): path for path, rng in named if path in self._late or id(rng) in _made}
            numbered = [rng for _, rng in search.numbered if id(rng) not in late]
            self._salted = {id(rng): (rng, mix(number)) for number, rng in enumerate(numbered)}
            for path, rng in named:
                self._salted.setdefault(id(rng), (rng, _salt(path.encode())))
            self._late, self._searched = frozenset(late.values()), True

    def run(self, rows: Callable[[], T]) -> T:
        """Calls ``rows``, and repeats the call if it made a generator too late to be seeded."""
        # Threads take turns only where they could draw from one generator.
        shares = self._salted or self.makes_more
        with generators.turn_at(id(self)) if shares else contextlib.nullcontext():
            fresh: dict[str, Rng] = {}
            for _ in range(_MOST_TRIES):
                before = generators.reference_count()
                result = rows()
                earlier, fresh = fresh, self._newly_made(generators.reference_count() > before)
                for path in earlier.keys() & fresh.keys():  # the function seeds it for each row
                    self._remade.add(path)
                    del self._salted[id(earlier[path])], fresh[path]
                if not fresh:
                    return result
                self._adopt(fresh)
        raise RuntimeError(
            f"the function keeps making and storing random generators, such as {min(fresh)}, so "
            "they cannot be seeded. Make one beforehand, and draw from that."
        )

    def _newly_made(self, counted: bool) -> dict[str, Rng]:
        """Searches for new generators. ``counted`` hints at one, but freeing another hides it."""
        found = self._unknown(shallow=True)
        if counted and found is None:
            # Locks and garbage are counted too, so the whole is searched ever less often.
            self._false_alarms += 1
            if self._false_alarms.bit_count() == 1:
                found = self._unknown(shallow=False)
        return {path: rng for path, rng in found or () if path not in self._remade}

    def _unknown(self, shallow: bool) -> list[tuple[str, Rng]] | None:
        search = Search(self._functions, _NAME, (Tracked,), shallow)
        known = {id(generators.core_of(rng)) for rng, _ in self._salted.values()}
        unknown = [rng for rng in search.all() if id(generators.core_of(rng)) not in known]
        return search.named(unknown) or None

    def _adopt(self, fresh: dict[str, Rng]) -> None:
        for key in [key for key in list(_made) if sys.getrefcount(_made.get(key)) <= 2]:
            _made.pop(key, None)
        for path, rng in fresh.items():
            self._salted[id(rng)], _made[id(rng)] = (rng, _salt(path.encode())), rng
        self._false_alarms = 0

    @contextlib.contextmanager
    def seeded_rows(
        self, seeds: np.ndarray, label: Callable[[], str]
    ) -> Iterator[Iterator[object]]:
        """Works as ``seeding.seeded_rows`` does, and seeds the functions' own generators too."""
        with seeding.seeded_rows(seeds, self._preloaded) as steps:
            if not self._salted and not draw_detection.is_watched():
                yield steps
                return
            own = [rng for rng, _ in self._salted.values()]
            reseed = generators.seeding_all(own, [salt for _, salt in self._salted.values()])
            both = zip(steps, map(reseed, seeds.tolist()), strict=False)

            def states() -> object:
                return seeding.states(), *map(generators.state_of, own)

            with (
                generators.borrowed(own),
                draw_detection.watched_steps(both, states, label()) as watched,
            ):
                yield watched if draw_detection.is_watched() else both


class StreamRandomness:
    """While entered, the global generators and those of ``owner`` continue an epoch's sequence.

    A generator that the user seeded starts the first epoch as it is, and later ones from that state
    and the epoch. So ranks that shuffle alike to share out a stream still agree.
    """

    def __init__(self, owner: object, seed: int, epoch: int, label: str) -> None:
        self._global, self._label = seeding.PrivateRandomness(seed), label
        search = Search(owner, "source", (Tracked,))
        named = search.named(search.all())
        self._own = [rng for _, rng in named]
        with generators.borrowed(self._own):
            for path, rng in named:
                if not generators.has_chosen_seed(rng):
                    generators.seeding_all([rng], [_salt(path.encode())])(seed)
                elif epoch:
                    generators.seeding_all([rng], [_salt(generators.state_of(rng))])(mix(epoch))
            self._inside = [*map(generators.restorer, self._own)]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with self._global, generators.borrowed(self._own):
            for restore in self._inside:
                restore()
            before = self._states() if draw_detection.is_watched() else None
            try:
                yield
            finally:
                self._inside = [*map(generators.restorer, self._own)]
                if before and before != self._states():
                    draw_detection.note_draw(self._label)

    def _states(self) -> object:
        return seeding.states(), *map(generators.state_of, self._own)
