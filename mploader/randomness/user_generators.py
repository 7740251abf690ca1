"""Finds the random generators that the user's datasets and functions hold or name."""

from __future__ import annotations

import functools
import random
import sys
import types
from collections import Counter
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np

from mploader.randomness import generator_numbers, generators, named_objects
from mploader.randomness.generators import Rng
from mploader.randomness.reachable import Reach

_MAKERS = frozenset(
    {"default_rng", "Generator", "Random", "RandomState", "check_random_state", "spawn", "jumped"}
    | {"PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64", "clone_state"}
)
# A pipeline seeds its own functions' generators, and the standard library's name files.
_CLOSED = (
    *(f"mploader.{part}" for part in ("pipeline", "sources", "engine", "workers")),
    "tempfile",
)


class Search:
    """Finds every random generator that ``root`` holds or names, except the global ones.

    A ``shallow`` search does not look inside long containers.
    """

    def __init__(
        self, root: object, name: str, opaque: tuple[type, ...] = (), shallow: bool = False
    ) -> None:
        self._name, self._opaque = name, opaque
        self._found: dict[int, Rng] = {}
        self.makes_more = False  # its code can make a generator
        kinds = random.Random, np.random.Generator, np.random.RandomState, _torchs()
        self.numbered = [
            (path, value)
            for path, value in generator_numbers.nearest(root, name, opaque)
            if type(value) in kinds and generators.is_private(value)
        ]
        self._reach = Reach(root, self._visit, self._is_closed, shallow)

    def _is_closed(self, kind: type) -> bool:
        if generators.is_generator(kind) or issubclass(kind, self._opaque):
            return True
        return str(getattr(kind, "__module__", "")).startswith(_CLOSED)

    def _visit(self, objects: list[Any], kinds: list[type], distinct: set[type]) -> None:
        wanted = {kind for kind in distinct if _is_of_interest(kind)}
        for value in compress(objects, map(wanted.__contains__, kinds)) if wanted else ():
            if type(value) is types.FunctionType:
                self._read(value)
            elif value is np.random.default_rng or type(value) is type:  # under another name
                self.makes_more |= type(value) is not type or generators.is_generator(value)
            elif generators.is_generator(type(value)) and generators.is_private(value):
                self._found[id(value)] = value

    def _read(self, function: types.FunctionType) -> None:
        names, _ = named_objects.names_in(function.__code__)
        if _MAKERS.isdisjoint(names) or named_objects.is_library(
            function.__globals__.get("__name__")
        ):
            return
        self.makes_more = True

    def all(self) -> list[Rng]:
        """Returns one generator for each state, starting with those in ``numbered``."""
        found = {id(generators.core_of(rng)): rng for _, rng in self.numbered}
        for rng in sorted(self._found.values(), key=_is_bare):
            found.setdefault(id(generators.core_of(rng)), rng)
        return list(found.values())

    def named(self, some: list[Rng]) -> list[tuple[str, Rng]]:
        """Pairs each of these generators with a path from the root that no other has."""
        paths, found = self._reach.paths(some), []
        uses = Counter(path for path, rng in self.numbered if id(rng) not in paths)
        for rng in some:
            path = self._name + paths[id(rng)]
            found.append((f"{path}#{uses[path]}" if uses[path] else path, rng))
            uses[path] += 1
        return found

    def others(self) -> list[tuple[str, Rng]]:
        """Returns the generators that are not in ``numbered``, each with its path."""
        known = {id(rng) for _, rng in self.numbered}
        return self.named([rng for rng in self.all() if id(rng) not in known])


def _torchs() -> type | None:
    return getattr(sys.modules.get("torch"), "Generator", None)


def _is_bare(rng: object) -> bool:
    return isinstance(rng, np.random.BitGenerator)


@functools.lru_cache(4096)
def _is_of_interest(kind: type) -> bool:
    code = types.FunctionType, type, type(np.random.default_rng)
    return kind in code or generators.is_generator(kind)


def generators_in(
    root: object, name: str, opaque: tuple[type, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Every generator that ``root`` holds or its code names, less the global ones, with its path.

    A bare ``BitGenerator`` comes inside a ``Generator``.
    """
    search = Search(root, name, opaque)
    yield from search.numbered
    for path, rng in sorted(search.others(), key=lambda named: named[0]):
        yield path, np.random.Generator(rng) if isinstance(rng, np.random.BitGenerator) else rng
