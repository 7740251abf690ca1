"""WebDataset's convention: the members of a tar file that share a name are one sample."""

from __future__ import annotations

import itertools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from mploader.formats import tar

INDEX_KIND = "webdataset 2"
_METADATA = re.compile(rb"__[^/]*__($|/)|__MACOSX")
_DIGIT = re.compile(rb"\d")


def index(members: Iterable[tar.Member], is_stray: Callable[[bytes], bool]) -> np.ndarray:
    """A record for each member, with the number of its sample. They are in the samples' order."""
    names, extents = [], []
    for name, offset, size in members:
        folder, slash, base = (name := name.removeprefix(b"./")).rpartition(b"/")
        stem, dot, ending = base.partition(b".")
        if stem and dot and not is_stray(base) and not _METADATA.match(name):
            names.append((folder + slash + stem, ending))
            extents.append((offset, size))
    if any(b"." in ending for _, ending in names):
        names = _with_dotted_keys(names)
    keys, endings = [key for key, _ in names], [ending.lower() for _, ending in names]
    samples = np.array(_samples(zip(keys, endings, strict=True)), np.int64)
    offsets, sizes = np.array(extents, np.int64).reshape(-1, 2).T
    fields = {"sample": samples, "offset": offsets, "size": sizes}
    fields |= {"ending": np.array(endings, bytes), "key": np.array(keys, bytes)}
    found = np.empty(len(samples), [(field, values.dtype) for field, values in fields.items()])
    for field, values in fields.items():
        found[field] = values
    return found[samples.argsort(kind="stable")]


def _samples(names: Iterable[tuple[bytes, bytes]]) -> list[int]:
    """Number the members' samples. A key that comes again with the same endings is a new one."""
    numbers: list[int] = []
    latest: dict[bytes, tuple[int, set[bytes]]] = {}
    count = itertools.count()
    for key, neighbours in itertools.groupby(names, operator.itemgetter(0)):
        endings = [ending for _, ending in neighbours]
        if key not in latest or not latest[key][1].isdisjoint(endings):
            latest[key] = next(count), set()
        latest[key][1].update(endings)
        numbers += [latest[key][0]] * len(endings)
    return numbers


def _with_dotted_keys(names: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Move into the key what only looks like an ending, as the 5 of "take 2.5.png" does.

    An ending is *usual* if it has no dot, or if half of the stems have it, as "seg.png" may.
    A stem with a usual ending is a sample. Any other name runs on to its last dot, or to a usual
    ending.
    """
    stems: defaultdict[bytes, set[bytes]] = defaultdict(set)
    for stem, ending in names:
        stems[stem].add(ending)
    counts = Counter(itertools.chain.from_iterable(stems.values()))
    usual = {
        ending
        for ending, count in counts.items()
        if b"." not in ending
        or (2 * count >= len(stems) and count > 1)
        or (len(stems) == 1 and not _DIGIT.search(ending.rpartition(b".")[0]))
    }
    plain = {stem: endings & usual for stem, endings in stems.items()}

    def split(stem: bytes, ending: bytes) -> tuple[bytes, bytes]:
        if ending in usual:
            return stem, ending
        if plain[stem]:
            middle = ending.partition(b".")[0]
            # "take 2.5" is a sample beside "take 2" if it has all the members that this has.
            twins = (middle + b"." + each in stems[stem] for each in plain[stem])
            if not (middle[:1].isdigit() and counts[ending] == 1 and all(twins)):
                return stem, ending
        while b"." in ending and ending not in usual:
            part, _, ending = ending.partition(b".")
            stem += b"." + part
        return stem, ending

    return list(itertools.starmap(split, names))
