"""Matches the column names that a user asks for with those in files."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mploader import checks
from mploader.formats.arrow import TEXT, Field, leaves, natural_dtype

if TYPE_CHECKING:
    from pyarrow import DataType, Schema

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


def by_column(
    argument: str, given: Mapping[str, Any] | None, names: Sequence[str]
) -> dict[str, Any]:
    """A user's dict, keyed by the dataset's own spelling of each column."""
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict by column name, but it is {given!r:.100}")
    known = dict.fromkeys(names)
    return {require(key, known, f"{argument}: the dataset"): v for key, v in (given or {}).items()}


@dataclass(frozen=True)
class Choice:
    """A user's arguments about the columns of files that carry their own types."""

    columns_list: checks.Names | None
    column_types: Mapping[str, Any] | None
    fill_values: Mapping[str, Any] | None

    def fields(self, schemas: Mapping[str, Schema]) -> list[tuple[Field, ...]]:
        """The fields to read from each file, given its schema. All have the same dtypes."""
        offered = {
            where: {
                ".".join(path): (path, kind)
                for field in schema
                for path, kind in leaves(field.type, (field.name,))
            }
            for where, schema in schemas.items()
        }
        asked = self.columns_list
        if asked is None:
            asked = []
            for where, known in offered.items():
                earlier = [name for name in asked if name not in known]
                seen = set(asked)
                new = (n for n in known if n not in seen and not n.startswith(_PANDAS_INDEX))
                asked += [name for name in new if not find(name, earlier, where)]
            if not asked:
                raise ValueError(f"{next(iter(schemas))} has no columns")
        names = checks.names("columns_list", asked)
        types = by_column("column_types", self.column_types, names)
        fills = by_column("fill_values", self.fill_values, names)
        columns = []
        for name in names:
            found = {where: known[require(name, known, where)] for where, known in offered.items()}
            kinds = {where: kind for where, (_, kind) in found.items()}
            dtype = _dtype(name, kinds, types.get(name), fills.get(name))
            fill = None if name not in fills else _checked_fill(name, fills[name], dtype)
            cast = name in types
            columns.append([Field(name, path, dtype, fill, cast) for path, _ in found.values()])
        return list(zip(*columns, strict=True))


def _dtype(name: str, kinds: Mapping[str, DataType], asked: Any, fill: Any) -> np.dtype:
    seen: dict[np.dtype, str] = {}
    for where, kind in kinds.items():
        if (dtype := natural_dtype(kind)) is None:
            raise ValueError(
                f"{where}: {name!r} is {kind}, which makes no array. Leave it out of columns_list."
            )
        if kind != "null":
            seen.setdefault(dtype, where)
    if asked is not None:
        dtype = checks.dtype(f"column_types[{name!r}]", asked)
        checks.choice(f"the kind of column_types[{name!r}]", dtype.kind, "biufU")
        return TEXT if dtype.kind == "U" else dtype
    if not seen:
        return TEXT if fill is None or isinstance(fill, str) else np.asarray(fill).dtype
    if len(seen) > 1 and not any(all(d.kind in k for d in seen) for k in ("iuf", "M", "m")):
        found = " but ".join(f"{dtype.name} in {where}" for dtype, where in seen.items())
        raise ValueError(f"{name!r} is {found}. Choose one with column_types.")
    return np.result_type(*seen)


def _checked_fill(name: str, fill: Any, dtype: np.dtype) -> Any:
    fill = fill.item() if isinstance(fill, np.generic) else fill
    try:
        fits = isinstance(fill, str) == (dtype == TEXT) and np.ndim(fill) == 0
        if fits and (dtype.kind not in "biu" or np.array(fill, dtype) == fill):
            return np.array(fill, dtype).item() if dtype.kind in "biuf" else fill
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(
        f"fill_values[{name!r}] is {fill!r}, which a column of {dtype.name} cannot hold"
    )
