"""Finds every object that the user's dataset or function holds or names, and the way to each.

There may be millions, so data is handled in bulk, by the collector's ``get_referents``.
"""

from __future__ import annotations

import contextlib
import gc
import logging
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import compress, repeat
from operator import attrgetter, gt
from typing import Any

import numpy as np

from mploader.randomness import named_objects
from mploader.randomness.named_objects import Named

ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None)})
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
# These lead to the whole program, and not to the user's data.
_MACHINERY = (
    *(types.FrameType, types.TracebackType, types.CodeType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, logging.Logger, logging.Handler, threading.Thread),
)
_AT_ONCE, _FEW = 4096, 1000
_HAS_OBJECTS = attrgetter("dtype.hasobject")

# Is shown some objects, their types, and the set of those.
Visitor = Callable[[list[object], list[type], set[type]], None]


def _of_array(array: np.ndarray) -> Named:
    """Returns what an array refers to. The objects in it come as one list."""
    plain = np.asarray(array)
    held = plain.ravel().tolist() if plain.dtype.hasobject and plain.dtype.kind != "T" else None
    return [("", held), ("", getattr(array, "__dict__", None))]


def _of_local(local: threading.local) -> Named:
    attributes = threading.local.__getattribute__(local, "__dict__")
    return [(f".{name}", value) for name, value in attributes.items()] + [("", type(local))]


_READERS: dict[type, Callable[[Any], Named]] = {
    types.FunctionType: named_objects.of_function,
    types.ModuleType: named_objects.of_module,
    type: named_objects.of_class,
    np.ndarray: _of_array,
    threading.local: _of_local,
    weakref.ref: lambda reference: [("", reference())],
}


def _reader(kind: type) -> Callable[[Any], Named] | None:
    """Returns a function that lists such an object's contents, if the collector does that badly."""
    return next((read for base, read in _READERS.items() if issubclass(kind, base)), None)


def is_machinery(kind: type) -> bool:
    return issubclass(kind, _MACHINERY) or "cython_function" in kind.__name__


class Reach:
    """Calls ``visit`` on every object that can be reached from ``root``, the nearest first.

    It does not look inside types that ``is_closed``, nor if ``shallow`` in long containers.
    """

    def __init__(
        self, root: object, visit: Visitor, is_closed: Callable[[type], bool], shallow: bool = False
    ) -> None:
        self._visit, self._is_closed, self._shallow = visit, is_closed, shallow
        self._open: set[type] = set()
        self._known, self._special = set(ATOMS), set[type]()
        self._seen: set[int] = set()
        self._named: dict[int, Named] = {}
        self._levels: list[list[object]] = []
        level = self._sift([root])
        while level:
            self._levels.append(level)
            if len(level) < _FEW:
                _make_dicts(level)
            level = [each for some in _pieces(level) for each in self._sift(self._held_by(some))]

    def _sift(self, objects: list[object]) -> list[object]:
        """Visits these objects, and returns those whose contents must be searched next."""
        kinds = list(map(type, objects))
        distinct = set(kinds)
        self._visit(objects, kinds, distinct)
        for kind in distinct - self._known:
            self._known.add(kind)
            if not (is_machinery(kind) or self._is_closed(kind) or issubclass(kind, np.generic)):
                self._open.add(kind)
                self._special.update([kind] if _reader(kind) else [])
        if distinct.isdisjoint(self._open):
            return []
        chosen = list(compress(objects, map(self._open.__contains__, kinds)))
        if np.ndarray in distinct:
            chosen = [v for v in chosen if type(v) is not np.ndarray or _HAS_OBJECTS(v)]
        if self._shallow:
            chosen = [v for v in chosen if not _is_long(v)]
        return self._unseen(chosen)

    def _unseen(self, objects: list[object]) -> list[object]:
        # What has one owner cannot be met again, and most data has.
        shared = list(map(gt, map(sys.getrefcount, objects), repeat(_ONE_OWNER)))
        if not any(shared):
            return objects
        seen, keep = self._seen, [True] * len(objects)
        for place in compress(range(len(objects)), shared):
            if (key := id(objects[place])) in seen:
                keep[place] = False
            seen.add(key)
        return list(compress(objects, keep))

    def _held_by(self, objects: list[object]) -> list[object]:
        if self._special.isdisjoint(map(type, objects)):
            return gc.get_referents(*objects)
        held = gc.get_referents(*(v for v in objects if type(v) not in self._special))
        for value in objects:
            if type(value) in self._special:
                if id(value) not in self._named:
                    self._named[id(value)] = _reader(type(value))(value)  # type: ignore[misc]
                held += [each for _, each in self._named[id(value)]]
        return held

    def holders(self) -> Iterator[list[object]]:
        """Yields all the objects whose contents were searched, a list at a time."""
        return (some for level in self._levels for some in _pieces(level))

    def paths(self, targets: Collection[object]) -> dict[int, str]:
        """The shortest way from the root to each of ``targets``, by its id."""
        ways: dict[int, tuple[object, str]] = {}  # an object's first holder, and its name there
        wanted = set(map(id, targets))
        while wanted := wanted - ways.keys() - {id(level[0]) for level in self._levels[:1]}:
            self._find_holders(wanted, ways)
            wanted = {id(ways[key][0]) for key in wanted if key in ways}
        found = {}
        for target in targets:
            path, key = "", id(target)
            for _ in self._levels:
                if key in ways:
                    holder, name = ways[key]
                    if type(holder) is dict and _is_an_instances(ways.get(id(holder))):
                        name = f".{name[2:-2]}"
                    path, key = name + path, id(holder)
            found[id(target)] = path
        return found

    def _find_holders(self, wanted: set[int], ways: dict[int, tuple[object, str]]) -> None:
        left = set(wanted)
        for some in self.holders():
            if left.isdisjoint(map(id, self._held_by(some))):
                continue
            for holder in some:
                if here := left.intersection(map(id, self._held_by([holder]))):
                    names = self._named.get(id(holder)) or _names_in(holder, here)
                    known = {id(value): name for name, value in reversed(names)}
                    ways.update({key: (holder, known.get(key, "")) for key in here})
                    if not (left := left - here):
                        return


def _owners_of_a_lone_object() -> int:
    """Measures the reference count that ``_unseen`` sees for an object with one owner."""
    holder = [[0]]
    objects = list(holder)
    chosen = list(objects)
    return max(map(sys.getrefcount, chosen))


_ONE_OWNER = _owners_of_a_lone_object()


def _pieces(objects: list[object]) -> Iterator[list[object]]:
    return (objects[start : start + _AT_ONCE] for start in range(0, len(objects), _AT_ONCE))


def _is_long(value: Any) -> bool:
    return type(value) in CONTAINERS and len(value) > _FEW


def _make_dicts(objects: list[object]) -> None:
    """Asks each instance for its ``__dict__``, so that a later asking cannot change the paths."""
    for value in objects:
        if type(value).__dictoffset__:
            with contextlib.suppress(Exception):
                object.__getattribute__(value, "__dict__")


def _is_an_instances(way: tuple[object, str] | None) -> bool:
    return way is not None and not way[1] and not isinstance(way[0], CONTAINERS)


def _names_in(holder: Any, wanted: set[int]) -> Named:
    """The names under which ``holder`` has those objects."""
    kind = type(holder)
    if issubclass(kind, dict):
        items = list(dict.items(holder))
        return [(f"[{_key(key)}]", value) for key, value in items if id(value) in wanted]
    for base in (list, tuple, deque):
        if issubclass(kind, base):
            numbered = enumerate(base.__iter__(holder))
            return [(f"[{place}]", value) for place, value in numbered if id(value) in wanted]
    named: Named = []
    for parent in kind.__mro__:
        for name, slot in vars(parent).items():
            if type(slot) is types.MemberDescriptorType and not name.startswith("__"):
                with contextlib.suppress(AttributeError):  # it is empty
                    named.append((f".{name}", slot.__get__(holder)))
    with contextlib.suppress(Exception):
        named += [(f".{k}", v) for k, v in object.__getattribute__(holder, "__dict__").items()]
    return named


def _key(key: object) -> str:
    """Returns a name for a dict's key that has no address, since that differs from run to run."""
    if type(key) is tuple:
        return ", ".join(map(_key, key))
    return repr(key) if type(key) in ATOMS else type(key).__name__
