"""Follows an HDF5 file's links, and finds the other files in which its rows are kept."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import h5py

MAX_DEPTH = 64  # of groups, and of virtual datasets that are made of others
MOST_ALIASES = 10_000  # links to groups can multiply the paths at each level
Opener = Callable[[str], contextlib.AbstractContextManager["h5py.File"]]


class MissingRows(Exception):
    """Part of a dataset is not there. HDF5 would give zeros for it."""


def walk(
    file: h5py.File, is_leaf: Callable[[h5py.Group], bool]
) -> Iterator[tuple[str, h5py.Dataset | h5py.Group | str]]:
    """Yield each path in order with its dataset, its group if that ``is_leaf``, or its fault."""
    import h5py

    seen: set[int] = set()
    aliases = 0

    def below(
        group: h5py.Group, prefix: str, above: tuple[int, ...]
    ) -> Iterator[tuple[str, h5py.Dataset | h5py.Group | str]]:
        nonlocal aliases
        if len(above) > MAX_DEPTH:
            raise ValueError(
                f"its groups are nested more than {MAX_DEPTH} deep, which is the limit"
            )
        aliases += len(group) * (above[-1] in seen)
        seen.add(above[-1])
        if aliases > MOST_ALIASES:
            raise ValueError(f"links to groups add over {MOST_ALIASES:,} paths, which is the limit")
        for key in sorted(group, key=os.fsencode):
            if isinstance(key, bytes):
                yield f"{prefix}{key.decode(errors='replace')}", "has a name that is not UTF-8"
                continue
            try:
                node = group[key]
            except (KeyError, OSError, RuntimeError) as error:
                link = group.get(key, getlink=True)
                if isinstance(link, h5py.ExternalLink):
                    yield prefix + key, f"links to {link.path} in {link.filename}, which is missing"
                elif not isinstance(link, h5py.SoftLink):  # which has no rows of its own to lose
                    yield prefix + key, f"is damaged: {error}"
                continue
            if isinstance(node, h5py.Group) and not is_leaf(node):
                if hash(node) not in above:
                    yield from below(node, f"{prefix}{key}/", (*above, hash(node)))
            elif not isinstance(node, h5py.Datatype):
                yield prefix + key, node

    return below(file, "", (hash(file["/"]),))


def files_behind(path: str, names: list[str], opened: Opener) -> list[str]:
    """The other files that hold rows of these datasets. Raises ``MissingRows`` if some are not."""
    found: set[str] = set()
    shapes: dict[tuple[str, str], tuple[int, ...]] = {}

    def visit(path: str, name: str, depth: int) -> tuple[int, ...]:
        import h5py

        if (path, name) in shapes:
            return shapes[path, name]
        if depth > MAX_DEPTH:
            raise MissingRows(f"the virtual dataset {name!r} of {path} is made of itself")
        with opened(path) as file:
            if not isinstance(dataset := file.get(name), h5py.Dataset):
                raise MissingRows(f"rows are kept in {name!r} of {path}, which has no such dataset")
            holder, shape = os.path.abspath(dataset.file.filename), dataset.shape or ()
            raw = [os.fsdecode(other) for other, *_ in dataset.external or ()]
            sources = list(_sources(dataset))
        found.update([holder], (_beside(holder, other) for other in raw))
        for other, inner, fits in sources:
            source = holder if other == "." else _beside(holder, other)
            if not fits(found_shape := visit(source, inner, depth + 1)):
                raise MissingRows(
                    f"rows are kept in {inner!r} of {source}, whose shape {found_shape} is too "
                    f"small for its part of {name!r}"
                )
        shapes[path, name] = shape
        return shape

    for name in names:
        visit(path, name, 0)
    return sorted(found - {os.path.abspath(path)})


def _sources(dataset: h5py.Dataset) -> Iterator[tuple[str, str, Callable[[tuple[int, ...]], bool]]]:
    """The file and the dataset of each part, and a test of whether a shape is enough for it."""
    from h5py import h5s

    plist = dataset.id.get_create_plist()
    for number in range(plist.get_virtual_count() if dataset.is_virtual else 0):
        names = plist.get_virtual_filename(number), plist.get_virtual_dsetname(number)
        if any("%b" in name.replace("%%", "") for name in names):
            continue  # a series, which ends at the first file that is absent
        count, last = 0, ()
        with contextlib.suppress(RuntimeError, ValueError):  # a part that grows has no bounds
            taken, given = plist.get_virtual_srcspace(number), plist.get_virtual_vspace(number)
            if given.get_select_type() != h5s.SEL_HYPERSLABS or _is_bounded(given):
                count = given.get_select_npoints()
                if count and taken.get_select_type() == h5s.SEL_HYPERSLABS:
                    last = taken.get_select_bounds()[1]
        other, inner = (name.replace("%%", "%") for name in names)
        yield other, inner, functools.partial(_holds, count, last)


def _is_bounded(space: h5py.h5s.SpaceID) -> bool:
    from h5py import h5s

    parts = space.get_regular_hyperslab() if space.is_regular_hyperslab() else ()
    return not any(h5s.UNLIMITED in part for part in parts)


def _holds(count: int, last: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return math.prod(shape) >= count and all(map(operator.lt, last, shape))


def _beside(holder: str, name: str) -> str:
    """Where HDF5 finds a file that another one names."""
    folder = os.path.dirname(holder)
    near = [os.path.join(folder, each) for each in (name, os.path.basename(name))]
    if (path := next(filter(os.path.isfile, [*near, name]), None)) is None:
        raise MissingRows(f"rows are kept in the file {name}, which is not beside it")
    return os.path.abspath(path)
