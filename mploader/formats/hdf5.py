"""What an HDF5 file holds, as columns: plain datasets, and the frames that pandas writes."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from mploader.columns.casts import BadRow
from mploader.formats import hdf5_links
from mploader.formats.pickles import load_plain
from mploader.storage.change_detection import FileChanged

if TYPE_CHECKING:
    import h5py

INDEX_KIND = "hdf5-chunks-2"
_SLAB_BYTES = 256 << 10
_SMALL_CHUNK_BYTES = 8 << 10  # below it, Python costs more than inflating with ISA-L saves
_MOST_INFLATION = 1100  # beyond it most chunks are absent, and an index of them is waste
_FAILURES = OSError, RuntimeError, LookupError, TypeError, ValueError, OverflowError  # h5py's
_MOST_LABELS = 1 << 20
_PICKLED = "is stored as a pickle, which is never run here; save the frame with format='table'"


@dataclass(frozen=True)
class Stored:
    """A dataset. ``mapped`` rows lie in the file as they are: from ``offset``, or in chunks.

    Others are read ``slab_rows`` at a time: by us if ``deflated``, and otherwise by the library.
    """

    name: str
    rows: int
    inner: tuple[int, ...]  # the shape of a row
    dtype: np.dtype
    chunk: tuple[int, ...]
    offset: int
    mapped: bool
    deflated: bool
    shuffled: bool  # before deflating, the items' first bytes were put first, and so on
    linked: bool  # its rows are in other datasets or other files

    @property
    def row_bytes(self) -> int:
        return math.prod(self.inner) * self.dtype.itemsize

    @property
    def chunk_rows(self) -> int:
        return self.chunk[0] if self.chunk else 0

    @property
    def variable(self) -> bool:
        """Whether it holds strings or vectors of any length."""
        return bool(self.dtype.hasobject)

    @property
    def slab_rows(self) -> int:
        step = self.chunk_rows or 1
        return step * max(_SLAB_BYTES // (step * max(self.row_bytes, 1)), 1)


@dataclass(frozen=True)
class Piece:
    """A run of ``count`` values of dtype ``item`` at byte ``offset`` of each row."""

    stored: Stored
    offset: int
    count: int
    item: np.dtype
    member: str | None = None  # of a compound dataset
    terminated: bool = False  # each value is a string that ends at its first null


@dataclass(frozen=True)
class Layout:
    """A column: its pieces side by side. ``problem`` says why it cannot be read."""

    pieces: tuple[Piece, ...] = ()
    dtype: np.dtype = field(default_factory=lambda: np.dtype(object))
    shape: tuple[int, ...] = ()
    problem: str | None = None


@dataclass
class Catalog:
    """What a file holds: its ``columns`` by name, and which of them are in pandas' ``frames``."""

    columns: dict[str, Layout] = field(default_factory=dict)
    frames: dict[str, list[str]] = field(default_factory=dict)

    def matrix(self, names: Sequence[str], dtype: npt.DTypeLike | None = None) -> Layout:
        """The layout that reads these scalar columns as one vector."""
        pieces: list[Piece] = []
        for name in names:
            column = self.columns[name]
            if column.problem or column.dtype.kind not in "biuf":
                return Layout(problem=f"has the column {name!r}, which does not hold numbers")
            (piece,), last = column.pieces, pieces[-1] if pieces else None
            end = last and last.offset + last.count * last.item.itemsize
            if last and (last.stored, last.item, end) == (piece.stored, piece.item, piece.offset):
                pieces[-1] = replace(last, count=last.count + 1)
            else:
                pieces.append(piece)
        dtype = dtype or np.result_type(bool, *{self.columns[name].dtype for name in names})
        return Layout(tuple(pieces), np.dtype(dtype), (len(names),))


@functools.cache
def _h5py() -> ModuleType:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401  (it registers Blosc, Zstandard and other filters)
    import h5py

    return h5py


@contextlib.contextmanager
def opened(path: str) -> Iterator[h5py.File]:
    """The file, for a moment: HDF5's handles do not survive a fork. Errors name it."""
    h5py = _h5py()
    try:
        try:
            file = h5py.File(path, "r", locking=False)  # network file systems may have no locks
        except OSError:  # HDF5 insists on the same setting if the user has it open too
            file = h5py.File(path, "r")
        with file:
            yield file
    except (BadRow, FileChanged):
        raise
    except _FAILURES as error:
        raise ValueError(f"{path} is damaged, is cut short or is not HDF5: {error}") from None


def read_catalog(path: str) -> Catalog:
    import h5py

    catalog, size = Catalog(), os.path.getsize(path)
    frames: dict[str, dict[str, Layout]] = {}

    with opened(path) as file:
        for name, node in hdf5_links.walk(file, lambda group: "pandas_type" in group.attrs):
            is_frame = isinstance(node, h5py.Group)
            found: dict[str | None, Layout]
            found = {None: Layout(problem=node)} if isinstance(node, str) else _layouts(node, size)
            if not isinstance(node, str) and node.file.filename != file.filename:
                found = {key: _through_link(each, node.name, name) for key, each in found.items()}
            if is_frame:
                frames[name] = {label or "values": layout for label, layout in found.items()}
            else:
                catalog.columns |= {name if m is None else f"{name}/{m}": found[m] for m in found}
    alone = len(frames) == 1 and not catalog.columns
    for key, frame in frames.items():
        catalog.frames[key] = [label if alone else f"{key}/{label}" for label in frame]
        catalog.columns |= zip(catalog.frames[key], frame.values(), strict=True)
    return catalog


def _layouts(node: h5py.Dataset | h5py.Group, file_size: int) -> dict[str | None, Layout]:
    """The columns of a dataset or a frame. One that cannot be read harms only those who ask."""
    import h5py

    is_frame = isinstance(node, h5py.Group)
    try:
        if is_frame:
            return dict(_frame(node, file_size).items())
        return _members(node, file_size) if node.shape else {}
    except (*_FAILURES, AttributeError) as error:
        cause = "is in a frame we cannot read" if is_frame else "cannot be read"
        return {None: Layout(problem=f"{cause}: {error}")}


def _through_link(layout: Layout, target: str, link: str) -> Layout:
    """A column of another file, which the library reads by the path ``link`` in this one."""

    def moved(stored: Stored) -> Stored:
        name = f"/{link}{stored.name.removeprefix(target)}"
        return replace(stored, name=name, mapped=False, deflated=False, linked=True)

    return replace(layout, pieces=tuple(replace(p, stored=moved(p.stored)) for p in layout.pieces))


def _is_terminated(kind: h5py.h5t.TypeID, member: str | None) -> bool:
    from h5py import h5t

    if member is not None:
        kind = kind.get_member_type(kind.get_member_index(member.encode()))
    while kind.get_class() == h5t.ARRAY:
        kind = kind.get_super()
    return bool(kind.get_class() == h5t.STRING and kind.get_strpad() == h5t.STR_NULLTERM)


def as_in_memory(kind: h5py.h5t.TypeID) -> bool:
    """Whether the stored bytes of this HDF5 type are those of the NumPy dtype that h5py gives."""
    from h5py import h5t

    group = kind.get_class()
    if group == h5t.COMPOUND:
        members = map(kind.get_member_type, range(kind.get_nmembers()))
        return kind.get_size() == kind.dtype.itemsize and all(map(as_in_memory, members))
    if group in (h5t.ARRAY, h5t.ENUM):
        return as_in_memory(kind.get_super())
    if group == h5t.STRING:
        return not kind.is_variable_str() and kind.get_strpad() != h5t.STR_SPACEPAD
    if group in (h5t.INTEGER, h5t.FLOAT):
        return bool(kind == h5t.py_create(kind.dtype))
    return bool(group == h5t.BITFIELD)


def _stored(dataset: h5py.Dataset, file_size: int) -> Stored:
    from h5py import h5z

    rows, inner, chunk = dataset.shape[0], dataset.shape[1:], dataset.chunks or ()
    row_bytes, plist = math.prod(inner) * dataset.dtype.itemsize, dataset.id.get_create_plist()
    filters = [plist.get_filter(number)[0] for number in range(plist.get_nfilters())]
    offset, plain = dataset.id.get_offset() or 0, as_in_memory(dataset.id.get_type())
    if chunk:
        plain = plain and not dataset.file.userblock_size  # versions differ on counting it
        whole, mapped = -(-rows // chunk[0]) * chunk[0] * row_bytes, chunk[1:] == inner
    else:
        whole = rows * row_bytes
        mapped = 0 < offset <= file_size - whole and not dataset.is_virtual
    mapped = mapped and whole == dataset.id.get_storage_size() and not plist.get_external_count()
    shuffled = filters == [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE]
    deflated = plain and (shuffled or filters == [h5z.FILTER_DEFLATE]) and not dataset.dtype.shape
    deflated = deflated and math.prod(chunk) * dataset.dtype.itemsize >= _SMALL_CHUNK_BYTES
    deflated = deflated and rows * row_bytes < _MOST_INFLATION * file_size
    linked = bool(dataset.is_virtual or dataset.external)
    access = mapped and plain and not filters, deflated, shuffled
    return Stored(dataset.name, rows, inner, dataset.dtype, chunk, offset, *access, linked)


def _missing_filter(dataset: h5py.Dataset) -> str | None:
    from h5py import h5z

    plist = dataset.id.get_create_plist()
    for code, *_, name in map(plist.get_filter, range(plist.get_nfilters())):
        if not h5z.filter_avail(code):
            return f"is compressed with {_text(name) or code}; pip install hdf5plugin to read it"
    return None


def _members(dataset: h5py.Dataset, file_size: int) -> dict[str | None, Layout]:
    """The dataset as one column under None, or a column for each member of its compound type."""
    import h5py

    stored, inner, kind = _stored(dataset, file_size), dataset.shape[1:], dataset.dtype
    members = {None: (kind, 0)} if not kind.names or inner else kind.fields
    found = {}
    for member, (item, offset, *_) in members.items():
        shape, item = (*inner, *item.shape), item.base
        dtype, problem = (
            item.newbyteorder("=") if item.kind != "O" else item,
            _missing_filter(dataset),
        )
        if h5py.check_string_dtype(item):
            dtype = np.dtype(str)
        elif item.kind == "O" and not shape and (values := h5py.check_vlen_dtype(item)):
            dtype = np.dtype(values).newbyteorder("=")
        if dtype.kind not in "biufcU":
            problem = f"has the type {item}, which is neither numbers nor text"
        if "PSEUDOATOM" in dataset.attrs:
            problem = _PICKLED
        terminated = item.kind == "S" and _is_terminated(dataset.id.get_type(), member)
        piece = Piece(stored, offset, math.prod(shape), item, member, terminated)
        found[member] = Layout((piece,), np.dtype(dtype.str), shape, problem)
    return found


def chunk_spans(path: str, stored: Stored) -> np.ndarray:
    """Return each chunk's offset and size, on their grid.

    One that is absent or unfiltered has -1s.
    """
    sizes = zip((stored.rows, *stored.inner), stored.chunk, strict=True)
    spans = np.full([*(-(-size // step) for size, step in sizes), 2], -1)

    def note(chunk: h5py.h5d.StoreInfo) -> None:
        if not chunk.filter_mask:
            place = tuple(map(operator.floordiv, chunk.chunk_offset, stored.chunk))
            spans[place] = chunk.byte_offset, chunk.size

    with opened(path) as file:
        file[stored.name].id.chunk_iter(note)
    return spans


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _unpickled(attribute: bytes) -> Any:
    return load_plain(io.BytesIO(bytes(attribute)), "utf-8")


def _frame(group: h5py.Group, file_size: int) -> dict[str, Layout]:
    """The columns of a DataFrame or a Series, in their order."""
    kind, blocks = _text(group.attrs["pandas_type"]), []
    if kind == "series":
        order = ["values"]
        blocks.append((order, *_fixed_block(group["values"], file_size)))
    elif kind == "frame":
        order = _labels(group, "axis0")
        for number in range(group.attrs["nblocks"]):
            values = _fixed_block(group[f"block{number}_values"], file_size)
            blocks.append((_labels(group, f"block{number}_items"), *values))
    elif kind in ("frame_table", "series_table"):
        table = group["table"]
        members, attrs = _members(table, file_size), table.attrs
        order = list(map(_text, _unpickled(group.attrs["non_index_axes"])[0][1]))
        for member in _unpickled(group.attrs["values_cols"]):
            layout = members[member]
            if _text(attrs.get(f"{member}_meta")) == "category":
                layout = Layout(problem="is categorical; save its codes or its values instead")
            labels = list(map(_text, _unpickled(attrs[f"{member}_kind"])))
            blocks.append((labels, layout, _text(attrs.get(f"{member}_dtype", ""))))
    else:
        raise ValueError(f"it is a {kind}")

    found = {}
    for labels, block, meaning in blocks:
        for place, label in enumerate(labels):
            found[label] = block if block.problem else _column(block, place, len(labels), meaning)
    if len(found) != len(order):
        raise ValueError("two of its columns have one name")
    return {label: found[label] for label in order}


def _column(block: Layout, place: int, width: int, meaning: str) -> Layout:
    (piece,), dtype = block.pieces, block.dtype
    if piece.count != width and piece.stored.rows:
        raise ValueError(f"a block holds {piece.count} values a row for {width} column(s)")
    if meaning == "bool" or meaning.startswith(("datetime64", "timedelta64")):
        unit = "" if meaning == "bool" or "[" in meaning else "[ns]"
        dtype = np.dtype(meaning.split(",")[0] + "]" * ("," in meaning) + unit)
        piece = replace(piece, item=dtype)
        if dtype.itemsize != block.dtype.itemsize:
            raise ValueError(f"a block of {meaning} is stored as {block.dtype}")
    return Layout(
        (replace(piece, offset=piece.offset + place * piece.item.itemsize, count=1),), dtype
    )


def _labels(group: h5py.Group, name: str) -> list[str]:
    if name not in group or "PSEUDOATOM" in group[name].attrs:
        raise ValueError("its column names have several levels, or are stored as a pickle")
    if problem := _missing_filter(group[name]):
        raise ValueError(f"it {problem}")
    if group[name].size > _MOST_LABELS or group[name].nbytes > 256 * _MOST_LABELS:
        raise ValueError(f"it has over {_MOST_LABELS:,} columns, which is the limit")
    return list(map(_text, group[name][()].tolist()))


def _fixed_block(dataset: h5py.Dataset, file_size: int) -> tuple[Layout, str]:
    from h5py import h5t

    layout, meaning = _members(dataset, file_size)[None], _text(dataset.attrs.get("value_type", ""))
    if dataset.id.get_type().get_class() == h5t.BITFIELD:
        meaning = "bool"
    (piece,) = layout.pieces
    if "shape" in dataset.attrs:  # pandas writes a placeholder for no rows
        item = np.dtype(meaning)
        piece = replace(piece, stored=replace(piece.stored, rows=0), item=item)
        return Layout((piece,), item), ""
    if dataset.ndim > 1 and "transposed" not in dataset.attrs:
        raise ValueError("its blocks are not stored row by row")
    return layout, meaning
