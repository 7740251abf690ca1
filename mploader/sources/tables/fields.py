"""Matches the column names that a user asks for with those in files."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from mploader import checks
from mploader.formats.arrow import (
    BYTES,
    PLAIN,
    TEXT,
    Field,
    Path,
    arrow,
    has_fields,
    innermost,
    is_bytes,
    is_list,
    members,
    natural_dtype,
)

if TYPE_CHECKING:
    from pyarrow import DataType, Schema

T = TypeVar("T")
_PANDAS_INDEX = "__index_level_"


@functools.lru_cache(1 << 14)
def folded(name: str) -> str:
    """A form of a name that ignores letter case, spacing and how accents are encoded."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find(name: str, known: Collection[str], where: str) -> str | None:
    """The one of ``known`` that is ``name``, exactly or else when ``folded``."""
    if name in known:
        return name
    alike = [other for other in known if folded(other) == folded(name)]
    if len(alike) > 1:
        raise ValueError(f"{where} has both {alike[0]!r} and {alike[1]!r}, so {name!r} is unclear")
    return alike[0] if alike else None


def require(name: str, known: Collection[str], where: str) -> str:
    if (found := find(name, known, where)) is None:
        raise ValueError(
            f"{where} has no column {name!r}; it has {list(known)!r:.300}."
            + checks.suggestion(name, known)
        )
    return found


def by_column(argument: str, given: Mapping[str, T] | None, names: Sequence[str]) -> dict[str, T]:
    """A user's dict, keyed by the dataset's own spelling of each column."""
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict by column name, but it is {given!r:.100}")
    known = dict.fromkeys(names)
    return {require(key, known, f"{argument}: the dataset"): v for key, v in (given or {}).items()}


class Offer(NamedTuple):
    """A column that a file can give: the values at ``path``, or a folder name's ``constant``."""

    path: Path
    kind: DataType
    constant: str | int | None = None
    by_default: bool = True


def offers_of(schema: Schema, where: str) -> dict[str, Offer]:
    """List each value in a schema by its dotted name. A struct is given whole only on request."""
    offers: dict[str, Offer] = {}
    for field in schema:
        for path, kind in members(field.type, (field.name,)):
            is_default = not has_fields(kind) and not field.name.startswith(_PANDAS_INDEX)
            name, offer = ".".join(path), Offer(path, kind, None, is_default)
            if offers.setdefault(name, offer) is not offer:
                raise ValueError(f"{where} has two columns that would be named {name!r}")
    return offers


@dataclass(frozen=True)
class Choice:
    """A user's arguments about the columns of files that carry their own types."""

    columns_list: checks.Names | None
    column_types: Mapping[str, DTypeLike] | None
    fill_values: Mapping[str, object] | None
    optional: bool = True  # a null is a value, and not an error
    holds_json: bool = False  # see ``Field``

    def fields(
        self, offered: Mapping[str, Mapping[str, Offer]]
    ) -> tuple[tuple[str, ...], list[dict[str, Field]]]:
        """The chosen columns' names, and how to read them from each file, with the same dtypes.

        The fields include each struct whose members are all chosen, to be read whole on request.
        """
        asked = _default_names(offered) if self.columns_list is None else self.columns_list
        names = checks.names("columns_list", asked)
        types = by_column("column_types", self.column_types, names)
        fills = by_column("fill_values", self.fill_values, names)
        files: list[dict[str, Field]] = [{} for _ in offered]
        for name in (*names, *_structs(offered, set(names) - {*types, *fills})):
            found = {w: known[k] for w, known in offered.items() if (k := find(name, known, w))}
            if not found:
                where, known = next(iter(offered.items()))
                require(name, [key for key, offer in known.items() if offer.by_default], where)
            kinds = {where: offer.kind for where, offer in found.items()}
            model = self._model(name, kinds, types.get(name), fills.get(name))
            for fields, where in zip(files, offered, strict=True):
                offer = found.get(where)
                fields[name] = (
                    replace(model, path=offer.path, constant=offer.constant)
                    if offer and offer.kind != arrow().null()
                    else model
                )
        return names, files

    def _model(
        self, name: str, kinds: Mapping[str, DataType], asked: DTypeLike | None, fill: object
    ) -> Field:
        """The field for a file that lacks the column."""
        pa = arrow()
        typed = {where: kind for where, kind in kinds.items() if innermost(kind) != pa.null()}
        kind = next(iter(typed.values()), max(kinds.values(), key=lambda kind: kind.num_fields))
        is_json = self.holds_json and innermost(kind) == pa.large_string()
        dtype = PLAIN if is_json and asked is None else _dtype(name, typed, asked, fill)
        fill = None if fill is None else _checked_fill(name, fill, dtype)
        cast = asked is not None
        return Field(name, (), dtype, fill, cast, self.optional, kind, None, self.holds_json)


def uneven_names(fields: Mapping[str, Field]) -> tuple[str, ...]:
    """Lists of lists, and the text in lists of structs. Their rows seldom have one shape."""

    def is_uneven(field: Field) -> bool:
        if (kind := field.kind) is None or not is_list(kind):
            return False
        if is_list(inner := kind.value_type):
            return not hasattr(inner, "list_size")
        return field.dtype == TEXT and len(field.path) > 1

    return tuple(name for name, field in fields.items() if is_uneven(field))


def integer_names(fields: Mapping[str, Field]) -> tuple[str, ...]:
    """The columns with one integer or bool in each row."""
    scalars = (f for f in fields.items() if not is_list(f[1].kind) and not is_bytes(f[1].kind))
    return tuple(name for name, field in scalars if field.dtype.kind in "biu")


def list_dtypes(fields: Mapping[str, Field]) -> dict[str, np.dtype]:
    """The columns with one list of numbers in each row, and the dtype of each."""

    def is_vector(kind: DataType | None) -> bool:
        if kind is None or not is_list(kind):
            return False
        return not (is_list(inner := kind.value_type) or is_bytes(inner) or inner.num_fields)

    numbers = {name: field for name, field in fields.items() if field.dtype.kind in "biufc"}
    return {name: field.dtype for name, field in numbers.items() if is_vector(field.kind)}


def _default_names(offered: Mapping[str, Mapping[str, Offer]]) -> list[str]:
    """List the names of every file, in the first spelling of each, with the folders' last."""
    names: dict[str, bool] = {}
    for where, known in offered.items():
        earlier = [name for name in names if name not in known]
        new = (name for name, offer in known.items() if offer.by_default and name not in names)
        names |= {name: not known[name].path for name in new if not find(name, earlier, where)}
    # A struct that is always null in one file has the type null there.
    structs = {k for known in offered.values() for k, v in known.items() if not v.by_default}
    for name in structs & names.keys():
        held = (known[name] for known in offered.values() if name in known)
        if all(innermost(v.kind) == arrow().null() for v in held if v.by_default):
            del names[name]
    if not names:
        raise ValueError(f"{next(iter(offered))} has no columns")
    return sorted(names, key=names.__getitem__)


def _structs(offered: Mapping[str, Mapping[str, Offer]], unchanged: set[str]) -> list[str]:
    """The structs that are not columns, and whose members are all among ``unchanged``."""
    are_whole: dict[str, bool] = {}
    for known in offered.values():
        for name, offer in known.items():
            for depth in range(1, len(offer.path)) if offer.by_default else ():
                outer = ".".join(offer.path[:depth])
                are_whole[outer] = are_whole.get(outer, True) and name in unchanged
    return [name for name, is_whole in are_whole.items() if is_whole and name not in unchanged]


def _dtype(
    name: str, kinds: Mapping[str, DataType], asked: DTypeLike | None, fill: object
) -> np.dtype:
    seen: dict[np.dtype, str] = {}
    for where, kind in kinds.items():
        if (dtype := natural_dtype(kind)) is None:
            raise ValueError(
                f"{where}: {name!r} is {kind}, which cannot be read. Leave it out of columns_list."
            )
        seen.setdefault(dtype, where)
    are_decimals = all(arrow().types.is_decimal(innermost(kind)) for kind in kinds.values())
    if asked is not None:
        dtype = checks.dtype(f"column_types[{name!r}]", asked)
        checks.choice(f"the kind of column_types[{name!r}]", dtype.kind, "biufU")
        if PLAIN in seen and not are_decimals:
            raise ValueError(f"{name!r} holds dicts, so column_types cannot cast it")
        return TEXT if dtype.kind == "U" else dtype
    if not seen:
        return TEXT if fill is None or isinstance(fill, str) else np.asarray(fill).dtype
    if len(seen) > 1 and are_decimals:
        return PLAIN
    if len(seen) > 1 and not any(all(d.kind in k for d in seen) for k in ("iuf", "M", "m")):
        found = " but ".join(f"{dtype.name} in {where}" for dtype, where in seen.items())
        raise ValueError(f"{name!r} is {found}. Choose one with column_types.")
    return np.result_type(*seen)


def _checked_fill(name: str, fill: Any, dtype: np.dtype) -> object:
    try:
        if dtype.kind in "mM":
            return np.array(fill, dtype)[()]
        fill = fill.item() if isinstance(fill, np.generic) else fill
        if dtype == BYTES and isinstance(fill, bytes):
            return fill
        fits = isinstance(fill, str) == (dtype == TEXT) and np.ndim(fill) == 0 and dtype != PLAIN
        if fits and (dtype.kind not in "biu" or np.array(fill, dtype) == fill):
            return np.array(fill, dtype).item() if dtype.kind in "biuf" else fill
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(
        f"fill_values[{name!r}] is {fill!r}, which a column of {dtype.name} cannot hold"
    )
