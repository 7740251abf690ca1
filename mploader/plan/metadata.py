"""Gets a few columns of a node's rows without computing the others, so that work can be planned."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import numpy as np

from mploader.columns import columns
from mploader.columns.block import Block, blame
from mploader.columns.columns import Column, Ragged
from mploader.columns.dicts import Fields
from mploader.columns.plain import is_null
from mploader.columns.slices import LazySlices
from mploader.columns.strings import Strings
from mploader.plan.base import Node, Rows, Stage
from mploader.plan.nodes import Mapped
from mploader.plan.source import Read, Reader, Source
from mploader.plan.stages import Map, Select

SIZE, POSITION = "\0size", "\0position"  # no user's name starts with a null character


def only_columns(rows: Rows, wanted: Mapping[str, str], as_lengths: bool = False) -> Node | None:
    """The same rows with only the columns ``wanted``, which gives the present name of each.

    It is None unless they come unchanged from the sources. ``as_lengths`` puts each row's length
    in place of its value, and is for sources that know those without reading.
    """
    if isinstance(rows, Read):
        return _from_source(rows, wanted, as_lengths)
    if isinstance(rows, Mapped):
        if isinstance(stage := rows.stage, Select):
            wanted = {new: stage.sources[old] for new, old in wanted.items()}
        elif not isinstance(stage, Map) or set(stage.outputs) & set(wanted.values()):
            return None
        return only_columns(rows.child, wanted, as_lengths)
    if not (isinstance(rows, Node) and rows.rearranges):
        return None
    children = [only_columns(child, wanted, as_lengths) for child in rows.children]
    return rows.with_children(filter(None, children)) if all(children) else None


def _from_source(read: Read, wanted: Mapping[str, str], as_lengths: bool) -> Node | None:
    if not set(wanted.values()) <= set(read.names):
        return None
    if as_lengths and not hasattr(read.source, "row_lengths"):
        return None
    clone = copy.copy(read)
    clone.names, clone._readers = tuple(dict.fromkeys(wanted.values())), {}
    if as_lengths or not wanted:
        clone.source, clone.runs_user_code = _Lengths(read.source, clone.names), False
    elif hasattr(read.source, "narrowed"):
        clone.source = read.source.narrowed(clone.names)
    return Mapped(clone, Select(wanted))


class _Lengths(Source):
    """The length of each row of ``source``, in each of ``names``."""

    def __init__(self, source: Source, names: tuple[str, ...]) -> None:
        self.source, self.columns = source, names

    def __len__(self) -> int:
        return len(self.source)

    def open(self) -> Reader:
        return lambda rows: {name: self.source.row_lengths(rows) for name in self.columns}  # type: ignore[attr-defined]


class Positioned(Node):
    """The child's rows, with their positions in the column ``POSITION``."""

    def __init__(self, child: Node) -> None:
        self.child, self.children, self.length = child, (child,), child.length

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        block = self.child.get(positions, epoch)
        return Block(block.columns | {POSITION: positions.copy()}, block.tags)


def lengths_of(column: Column) -> np.ndarray:
    """The size of each row's first axis, or -1 for a row that has none. A null is empty."""
    if isinstance(column, LazySlices):
        return column.lengths
    if isinstance(column, Ragged | Strings) and column.shapes.shape[1]:
        return column.shapes[:, 0]
    if (shape := columns.row_shape(column)) is not None:
        return np.full(len(column), shape[0] if shape else -1)
    return np.array([_length(row) for row in columns.rows(column)], np.int64)


def _length(value: object) -> int:
    if isinstance(value, dict):
        return _length(next(iter(value.values()), None))
    if is_null(value):
        return 0
    return len(value) if isinstance(value, np.ndarray) and value.ndim else -1


class CommonLength(Stage):
    """Adds ``SIZE``: the length of the first of ``names``, which the others must have too.

    With ``allows_scalars``, the others may be single values instead.
    """

    trivial = True

    def __init__(self, operator: str, names: tuple[str, ...], allows_scalars: bool) -> None:
        self.operator, self.names, self.allows_scalars = operator, names, allows_scalars

    def __call__(self, block: Block) -> Block:
        sizes = common_length(self.operator, block, self.names, self.allows_scalars)
        return Block(block.columns | {SIZE: sizes}, block.tags)


def common_length(
    operator: str, block: Block, names: tuple[str, ...], allows_scalars: bool
) -> np.ndarray:
    """See ``CommonLength``."""
    sizes = lengths_of(block.columns[names[0]])
    for name in names:
        lengths = sizes if name == names[0] else lengths_of(block.columns[name])
        _check_dicts(operator, block, name)
        wrong = (lengths != sizes) | (lengths < 0)
        if allows_scalars and name != names[0]:
            wrong &= lengths >= 0
        if wrong.any():
            row = int(wrong.argmax())
            found = "is a single value" if lengths[row] < 0 else f"has {lengths[row]:,} item(s)"
            if is_null(columns.rows(block.columns[name])[row]):
                found = "is null"
            other = f", where {names[0]!r} has {sizes[row]:,}" if name != names[0] else ""
            error = ValueError(
                f"{operator} needs lists of one length in the columns {list(names)}, but "
                f"{name!r} {found}{other}. Leave it out, or make it match."
            )
            blame(error, operator, block.origins[row])
            raise error
    return sizes


def _check_dicts(operator: str, block: Block, name: str) -> None:
    """A dict's length is that of its first value, so the others must have it too."""
    if not isinstance(column := block.columns[name], Fields | list):
        return
    for value, origin in zip(columns.rows(column), block.origins, strict=True):
        if isinstance(value, dict) and len(lengths := _lengths_in(value)) > 1:
            error = ValueError(
                f"{operator} needs lists of one length, but {name!r} is a dict whose values have "
                + " and ".join("no axis" if n < 0 else f"{n:,} item(s)" for n in sorted(lengths))
            )
            blame(error, operator, origin)
            raise error


def _lengths_in(value: object) -> set[int]:
    if isinstance(value, dict):
        return {length for item in value.values() for length in _lengths_in(item)}
    return {_length(value)}
