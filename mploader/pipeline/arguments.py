"""Works out what an operator's arguments mean, and refuses those that cannot work."""

from __future__ import annotations

import itertools
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from mploader import checks
from mploader.plan.collation import Padding

PadInfo = Mapping[str, Any]


def mapped_columns(
    known: Sequence[str], inputs: Sequence[str], outputs: Sequence[str]
) -> tuple[str, ...]:
    """Returns the columns after a map. Outputs come first, unless there is one for each input."""
    if len(inputs) == len(outputs):
        renamed = dict(zip(inputs, outputs, strict=True))
        names = [renamed.get(name, name) for name in known]
    else:
        names = [*outputs, *(name for name in known if name not in inputs)]
    return checks.names("the result", names)


def paddings(
    pad_info: PadInfo | None,
    known: Sequence[str],
    side: str | None = None,
    multiple: int | None = None,
) -> dict[str, Padding]:
    """Check ``{column: (shape, value)}``.

    An empty dict pads every column to the batch's largest.
    """
    on_left = checks.choice("pad_side", side, (None, "left", "right")) == "left"
    multiple = checks.optional_integer("pad_to_multiple_of", multiple, 1) or 1
    if pad_info is None:
        return {}
    if not isinstance(pad_info, Mapping):
        raise TypeError(f"pad_info must be a dict of (shape, value), but it is {pad_info!r}")
    if not pad_info:
        return dict.fromkeys(known, Padding(None, None, on_left, multiple))
    found = {}
    for name in checks.columns("pad_info", list(pad_info), known):
        if isinstance(pad_info[name], Padding):
            found[name] = pad_info[name]
            continue
        entry = (None, None) if pad_info[name] is None else pad_info[name]
        if not isinstance(entry, tuple | list) or len(entry) != 2:
            raise TypeError(f"pad_info[{name!r}] must be (shape, value), but it is {entry!r}")
        shape, value = entry
        if shape is not None:
            if not isinstance(shape, tuple | list):
                raise TypeError(f"the shape in pad_info[{name!r}] must be a list, not {shape!r}")
            sizes = (None if size == -1 else size for size in shape)
            shape = [checks.optional_integer(f"a size in pad_info[{name!r}]", n) for n in sizes]
        found[name] = Padding(shape, value, on_left, multiple)
    return found


def buckets(boundaries: Sequence[int], sizes: Sequence[int]) -> tuple[list[int], list[int]]:
    boundaries = [checks.integer("each bucket boundary", value, 1) for value in boundaries]
    sizes = [checks.integer("each bucket's batch size", value, 1) for value in sizes]
    if not boundaries or any(a >= b for a, b in itertools.pairwise(boundaries)):
        raise ValueError(f"bucket_boundaries must be one or more rising numbers, not {boundaries}")
    if len(sizes) != len(boundaries) + 1:
        raise ValueError(
            f"{len(boundaries)} boundaries make {len(boundaries) + 1} buckets, "
            f"but bucket_batch_sizes has {len(sizes)} sizes"
        )
    return boundaries, sizes


def split_sizes(sizes: Sequence[int] | Sequence[float], total: int) -> list[int]:
    """Row counts, from counts that add up to ``total`` or fractions that add up to 1."""
    if all(isinstance(size, numbers.Integral) for size in sizes):
        counts = [checks.integer("each size", size, 1) for size in sizes]
        if sum(counts) != total:
            raise ValueError(f"sizes {counts} add up to {sum(counts)}, but there are {total} rows")
        return counts
    if abs(sum(checks.number("each fraction", size, 0, 1) for size in sizes) - 1) > 1e-5:
        raise ValueError(f"the fractions {list(sizes)} must add up to 1")
    counts = [round(size * total) for size in sizes]
    missing = total - sum(counts)
    takers = [number for number, count in enumerate(counts) if count + missing > 0]
    if not all(counts) or not takers:
        raise ValueError(f"the fractions {list(sizes)} of {total} rows leave a part empty")
    counts[takers[0]] += missing
    return counts


def unneeded_row_limit(max_rowsize: object) -> None:
    if max_rowsize not in (None, -1):
        warnings.warn(
            "max_rowsize can be left out: shared memory is sized to fit each row", stacklevel=4
        )
