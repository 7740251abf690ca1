"""Turns groups of rows into batches, by stacking them or padding them first."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mploader.columns import bulk_copy, columns, nested_batches, padding, strings
from mploader.columns.block import ROW_MASK, Block, blame
from mploader.columns.builder import as_value
from mploader.columns.casts import BadRow
from mploader.columns.columns import Column, LazyColumn, LazyGather, Ragged
from mploader.columns.dicts import Fields
from mploader.columns.nested import Nested
from mploader.columns.plain import is_boxed, is_null
from mploader.columns.runs import are_equal
from mploader.columns.strings import Strings
from mploader.columns.values import as_row, common_dtype, family, is_untyped
from mploader.plan.base import Stage
from mploader.plan.grouping import Groups
from mploader.transforms.python import PythonFunctions
from mploader.workers import spans

_NO_BYTES = np.dtype("V0")  # of a row that is b"". A batch of those has dtype S, like any other.


@dataclass(frozen=True)
class Padding:
    """None for ``shape``, or in it, is the largest size in the batch.

    The first axis may be padded ``on_left``, and its largest size rounded up to a ``multiple``.
    """

    shape: Sequence[int | None] | None = None
    value: Any = None
    on_left: bool = False
    multiple: int = 1


class DeclaredTypes(NamedTuple):
    """What the source's schema says of columns, which the rows of one batch may not show."""

    uneven: Collection[str] = ()  # rows that differ in shape make a batch of objects
    integers: Collection[str] = ()  # a null is an error, even in a batch of nothing else
    lists: Mapping[str, np.dtype] = {}  # each row is a list of numbers, or null


class Collate(Stage):
    """Stacks every column of ``Groups``, padding those in ``paddings``."""

    moves_rows_only = stacks = True
    trivial = True  # mostly it makes views, and a copy here is no more than sending it would be

    def __init__(
        self, operator: str, paddings: Mapping[str, Padding], declared: DeclaredTypes | None = None
    ) -> None:
        self.operator, self.paddings = operator, paddings
        self.declared = declared or DeclaredTypes()

    def __call__(self, block: Block) -> Block:
        collated, layout = dict(block.columns), None
        with spans.span(spans.COLLATION):
            for name, groups in block.columns.items():
                if type(groups) is Groups:
                    if layout is None or layout.sizes is not groups.sizes:
                        layout = _Layout(groups.sizes)
                    collated[name] = self._column(name, groups, layout)
        return Block(collated, block.tags)

    def _column(self, name: str, groups: Groups, layout: _Layout) -> Column:
        picked = groups.members
        if (
            type(picked) is LazyGather
            and picked.dtype.kind not in "UT"
            and name not in self.paddings
        ):
            with spans.materializing(picked):
                rows = picked.materialize()
            return layout.stack_array(rows)
        if isinstance(groups.members, Fields):
            parts = groups.members.parts.items()
            return Fields({k: self._column(name, groups.of(part), layout) for k, part in parts})
        pad = self.paddings.get(name)
        members = columns.readable(groups.members) if pad else columns.materialize(groups.members)
        if _is_text(members):  # so that a batch's dtype follows from its strings alone
            members = strings.as_strings(members) or members
        elif isinstance(members, list) and getattr(members[0], "nbytes", 0) < bulk_copy.ROW_BYTES:
            members = Ragged.of(members) or members
        batches = _pad_all(members, layout, groups.widths, pad) if pad else layout.stack(members)
        if batches is not None and getattr(members, "dtype", None) != _NO_BYTES:
            return batches
        if isinstance(members, Nested) and pad and _is_plain(pad):
            return self._padded_trees(name, members, groups, pad)
        values = members if isinstance(members, list) else columns.rows(members)
        bounds, batches = columns.bounds_of(groups.sizes).tolist(), []
        for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
            width = None if groups.widths is None else int(groups.widths[number])
            origins = groups.origins[start:stop]
            batches.append(self.batch(name, values[start:stop], width, origins))
        return batches

    def _padded_trees(self, name: str, members: Nested, groups: Groups, pad: Padding) -> Column:
        batches = []
        for start, stop in itertools.pairwise(columns.bounds_of(groups.sizes).tolist()):
            tree = members.tree.take(slice(start, stop))
            if (batch := nested_batches.padded(tree, pad.value)) is None:
                batch = self.batch(name, Nested(tree).rows(), None, groups.origins[start:stop])
            batches.append(batch)
        return batches

    def batch(
        self,
        name: str,
        values: Sequence[Any],
        width: int | None = None,
        origins: np.ndarray | None = None,
    ) -> Any:
        """One batch of one column."""
        if strings.are_all_str(values):
            return strings.text_array(values)
        if isinstance(values[0], Mapping) and not any(v is None or is_boxed(v) for v in values):
            for index, value in enumerate(values):
                if not isinstance(value, Mapping) or value.keys() != values[0].keys():
                    keys = [list(v) if isinstance(v, Mapping) else v for v in (values[0], value)]
                    raise self._unequal(name, "the keys", keys, index, origins)
            return {k: self.batch(name, [v[k] for v in values], width, origins) for k in values[0]}
        arrays, pad = [v if is_boxed(v) else as_row(v) for v in values], self.paddings.get(name)
        if pad and name in self.declared.lists:
            empty = np.zeros(0, self.declared.lists[name])
            arrays = [empty if is_null(array) else array for array in arrays]
        forms = {(array.shape, array.dtype) for array in arrays}
        has_plain = any(dtype.kind == "O" for _, dtype in forms)
        may_differ = name in self.declared.uneven and pad is None
        if may_differ and (has_plain or len({shape for shape, _ in forms}) > 1):
            return nested_batches.as_objects(arrays)
        if has_plain and not _are_bytes(arrays):
            if (filled := self._without_nulls(name, arrays, origins)) is None:
                return nested_batches.as_objects(arrays)
            arrays, forms = filled, {(array.shape, array.dtype) for array in filled}
        if len(forms) > 1:
            arrays = _with_empty_lists_typed(arrays) if pad else arrays
            self._check_alike(name, arrays, origins)
            forms = {(array.shape, array.dtype) for array in arrays}
        first, dtypes = arrays[0], {dtype for _, dtype in forms}
        pads = pad is not None and first.ndim > 0
        if family(first.dtype) == "bytes" and any(dtype.kind != "S" for dtype in dtypes):
            if pads:
                raise ValueError(
                    f"{self.operator} cannot pad column {name!r}, which has bytes that end in a "
                    "null. Give them as np.frombuffer(value, np.uint8)."
                )
            items = [item for array in arrays for item in array.ravel().tolist()]
            return strings.bytes_array(items).reshape(len(arrays), *first.shape)
        dtype = first.dtype if len(dtypes) == 1 else self._dtype(name, arrays, origins)
        if pad is None or not pads:
            text = family(dtype) == "text"
            return strings.stacked_text(arrays) if text else columns.stacked(arrays, dtype)
        largest = np.max([shape for shape, _ in forms], axis=0).tolist()
        shape = _padded_shape(pad, largest, width)
        if padding.is_empty_list(dtype, largest) and all(shape):
            dtype = padding.dtype_of(pad.value)
        return padding.padded_rows(arrays, shape, dtype, pad.value, pad.on_left)

    def _without_nulls(
        self, name: str, rows: Sequence[np.ndarray], origins: np.ndarray | None
    ) -> list[np.ndarray] | None:
        pad = self.paddings.get(name)
        try:
            return nested_batches.as_arrays(rows, pad is not None, pad and pad.value)
        except BadRow as bad:
            raise self.null_refusal(name, bad, origins) from None

    def null_refusal(self, name: str, bad: BadRow, origins: np.ndarray | None) -> Exception:
        advice = "Filter such rows out, or map a function that fills the null."
        if name in self.declared.integers or name in self.declared.lists:
            advice = f"Give the source fill_values={{{name!r}: 0}}, or filter or map such rows."
        return self._refusal(name, bad, origins, advice)

    def _check_alike(
        self, name: str, arrays: Sequence[np.ndarray], origins: np.ndarray | None
    ) -> None:
        first, pads = arrays[0], name in self.paddings
        for index, array in enumerate(arrays):
            if array.dtype != first.dtype and family(array.dtype) != family(first.dtype):
                raise self._unequal(name, "dtype", [first.dtype, array.dtype], index, origins)
            if array.ndim != first.ndim or (not pads and array.shape != first.shape):
                raise self._unequal(name, "shape", [first.shape, array.shape], index, origins)

    def _dtype(
        self, name: str, arrays: Sequence[np.ndarray], origins: np.ndarray | None
    ) -> np.dtype:
        try:
            return common_dtype(arrays)
        except BadRow as bad:
            advice = "Give every row of the column one dtype."
            raise self._refusal(name, bad, origins, advice) from None

    def _refusal(
        self, name: str, bad: BadRow, origins: np.ndarray | None, advice: str
    ) -> Exception:
        origin = None if origins is None else origins[bad.position]
        error = ValueError(
            f"{self.operator} cannot stack column {name!r} at row "
            f"{bad.position if origin is None else origin & ROW_MASK}: {bad}. {advice}"
        )
        blame(error, origin=origin)
        return error

    def _unequal(
        self, name: str, what: str, pair: Sequence[object], index: int, origins: np.ndarray | None
    ) -> Exception:
        first, other = (0, index) if origins is None else origins[[0, index]] & ROW_MASK
        error = ValueError(
            f"{self.operator} cannot stack column {name!r}: row {first} has {what} {pair[0]} "
            f"but row {other} has {what} {pair[1]}. Resize, pad or cast the column first, "
            "or use padded_batch()."
        )
        blame(error, origin=None if origins is None else origins[index])
        return error


class PerBatchMap(PythonFunctions, abstract=True):
    """Calls ``function`` on lists of rows, and collates each list that it returns."""

    def __init__(self, function: Callable[..., object], collate: Collate, outputs: Sequence[str]):
        super().__init__(function)
        self.collate, self.names = collate, outputs

    def writer(self, capacity: int) -> Any:
        return _BatchWriter(self.collate, self.names)


class _BatchWriter:
    """Collects what ``per_batch_map`` returns for each batch."""

    def __init__(self, collate: Collate, names: Sequence[str]) -> None:
        self.collate = collate
        self.batches: dict[str, list[Any]] = {name: [] for name in names}

    def add(self, result: object) -> None:
        results = result if isinstance(result, tuple) else (result,)
        if len(results) != len(self.batches):
            raise ValueError(
                f"per_batch_map gave {len(results)} value(s) for the columns {list(self.batches)}. "
                "Name one column for each in output_columns."
            )
        for (name, batches), rows in zip(self.batches.items(), results, strict=True):
            listed = isinstance(rows, list | tuple) and rows
            batches.append(self.collate.batch(name, rows) if listed else as_value(rows))

    def finish(self) -> list[Column]:
        return list(self.batches.values())


def _with_empty_lists_typed(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Gives each empty list the dtype and rank of a row beside it, since it has none."""
    model = next((array for array in arrays if not is_untyped(array)), None)
    if model is None:
        model = max(arrays, key=np.ndim)
    if not model.ndim:
        return arrays
    empty = np.empty((0,) * model.ndim, model.dtype)
    return [empty if padding.is_empty_list(a.dtype, a.shape) else a for a in arrays]


def _is_plain(pad: Padding) -> bool:
    return pad.shape is None and not pad.on_left and pad.multiple == 1


def _are_bytes(arrays: Sequence[np.ndarray]) -> bool:
    """Whether these are arrays of bytes with one shape, of which only some need objects."""
    items = (item for array in arrays for item in array.ravel().tolist())
    alike = all(array.shape == arrays[0].shape for array in arrays)
    has_typed = any(array.dtype.kind in "SV" for array in arrays)
    return alike and has_typed and all(type(item) is bytes for item in items)


def _is_text(column: Column) -> bool:
    if not isinstance(column, list):
        return column.dtype.kind in "UT"
    texts = (type(v) is str or (type(v) is np.ndarray and v.dtype.kind in "UT") for v in column)
    return strings.are_all_str(column) or all(texts)


def _padded_shape(pad: Padding, largest: list[int], width: int | None) -> tuple[int, ...]:
    """Returns the shape to pad to. A bucket's ``width`` stands for each None in the user's."""
    wanted = [None] * len(largest) if pad.shape is None else pad.shape
    if width is not None and pad.shape is not None:
        wanted = [width if size is None else size for size in wanted]
    rounded = [size + -size % pad.multiple for size in largest[:1]]
    return padding.target_shape(wanted, [*rounded, *largest[1:]])


class _Layout:
    """Batches of ``sizes`` rows. A block's columns share one, since there may be hundreds."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.sizes = sizes
        self._even = (len(sizes), int(sizes[0])) if are_equal(sizes) else None
        self._shapes: dict[tuple[int, ...], np.ndarray] = {}  # of the batches, by a row's

    def stack(self, members: Column) -> Column | None:
        """Every batch as a view of ``members``, if their form allows it."""
        if isinstance(members, LazyColumn):
            return members.stack(columns.bounds_of(self.sizes))
        return None if isinstance(members, list) else self.stack_array(members)

    def stack_array(self, members: np.ndarray) -> Column:
        shape = members.shape[1:]
        if self._even:
            return members.reshape(self._even + shape)
        if (shapes := self._shapes.get(shape)) is None:
            shapes = self._shapes[shape] = np.empty((len(self.sizes), members.ndim), np.int64)
            shapes[:, 0], shapes[:, 1:] = self.sizes, shape
        return Ragged(members.reshape(-1), shapes)


def _pad_all(
    members: Column, layout: _Layout, widths: np.ndarray | None, pad: Padding
) -> Column | None:
    """Every batch in one go, if nothing needs padding or the rows differ only in length."""
    sizes = layout.sizes
    is_usual = not pad.on_left and pad.multiple == 1
    if isinstance(members, np.ndarray) and (members.ndim == 1 or (pad.shape is None and is_usual)):
        return layout.stack(members)
    if isinstance(members, np.ndarray) and pad.on_left:
        members = Ragged.of_array(members)
    if isinstance(members, np.ndarray) and padding.is_empty_list(members.dtype, members.shape[1:]):
        return None
    if isinstance(members, np.ndarray) and widths is None and not columns.is_heavy(members):
        shape = _padded_shape(pad, list(members.shape[1:]), None)
        return layout.stack(padding.padded(members, (len(members), *shape), pad.value))
    if isinstance(members, Nested):
        return layout.stack(members)
    if not isinstance(members, Ragged | Strings):
        return None
    if not members.shapes.shape[1]:
        return layout.stack(members)
    is_text = isinstance(members, Strings)
    inner = padding.inner_shape(members) if isinstance(members, Ragged) else ()
    if inner is None or (is_text and (members.shapes.shape[1] > 1 or pad.on_left)):
        return None
    largest = np.maximum.reduceat(members.shapes[:, 0], sizes.cumsum() - sizes).tolist()
    if padding.is_empty_list(members.dtype, [min(largest), *inner]):
        return None
    limits = [None] * len(sizes) if widths is None else widths.tolist()
    shapes = [_padded_shape(pad, [n, *inner], w) for n, w in zip(largest, limits, strict=True)]
    if any(shape[1:] != inner for shape in shapes):
        return None
    lengths = np.repeat([shape[0] for shape in shapes], sizes)
    if isinstance(members, Strings):
        return layout.stack(members.padded(lengths, pad.value))
    values = padding.padded_ends(members, lengths, pad.value, pad.on_left)
    return Ragged(values, np.column_stack([sizes, shapes]))
