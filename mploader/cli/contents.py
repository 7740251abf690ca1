"""Reads the rows of a pipeline or a loader for ``inspect``, and counts their classes."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mploader import checks
from mploader.cli.annotations import Row, boxes_of
from mploader.cli.contact_sheet import LABEL_COLUMNS, is_encoded
from mploader.columns.values import as_row
from mploader.pipeline.dataset import Dataset
from mploader.sources.images.base import ImageFiles
from mploader.sources.images.celeba import CelebADataset
from mploader.sources.images.fields import Arrays

_COUNTING_S = 3.0  # for classes that can only be counted by reading the rows
_MOST_CLASSES = 100_000


def rows(data: object) -> Iterator[Row]:
    """Yield the rows by column name. A loader's columns are numbered, unless it gives dicts."""
    items: Any = data.create_dict_iterator(num_epochs=1) if isinstance(data, Dataset) else data
    for item in items:
        if not isinstance(item, Mapping):
            values = item if isinstance(item, list | tuple) else [item]
            is_pair = len(values) == 2 and np.ndim(values[0]) > 2
            item = dict(zip(("image", "label") if is_pair else range(99), values, strict=False))
        yield dict(_flattened(item))


def _flattened(item: Mapping[object, object], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for key, value in item.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, list):  # it may be ragged
            yield f"{prefix}{key}", as_row(value)
        else:
            yield f"{prefix}{key}", np.asarray(value.cpu() if hasattr(value, "cpu") else value)


def samples(data: object, row: Row) -> list[Row]:
    """The members of a batch, or the row itself."""
    if isinstance(data, Dataset):
        batched = data.is_batched()
    else:
        batched = getattr(data, "batch_sampler", True) is not None
    members: dict[str, np.ndarray | list[np.ndarray]] = {}
    for name, value in row.items():
        column, _, part = name.rpartition(".")
        values, lengths = row.get(f"{column}.values"), row.get(f"{column}.lengths")
        if not batched or not value.ndim:
            return [row]
        if values is None or lengths is None:
            members[name] = value
        elif part == "values":  # of a jagged batch
            members[column] = np.split(values, lengths.cumsum()[:-1])
    if len(sizes := set(map(len, members.values()))) != 1 or not (size := sizes.pop()):
        return [row]
    return [
        {name: v[n] if isinstance(v, list) else v[n, ...] for name, v in members.items()}
        for n in range(size)
    ]


def class_names(data: object) -> dict[int, str]:
    if isinstance(data, CelebADataset):
        return dict(enumerate(data.attribute_names))
    if isinstance(data, Dataset):
        return {int(np.ravel(v)[0]): name for name, v in data.get_class_indexing().items()}
    return dict(enumerate(map(str, getattr(getattr(data, "dataset", None), "classes", ()))))


def _is_one_hot(values: list[np.ndarray]) -> bool:
    """Smoothed and mixed labels count too."""
    return all(
        v.dtype.kind in "iuf" and v.shape[1:] == () and v.size > 1 and v.min() >= 0 for v in values
    ) and np.allclose([v.sum() for v in values], 1, atol=0.01)


def _holds_classes(value: np.ndarray) -> bool:
    kind = value.dtype.kind
    whole = kind in "biuUT" or (kind == "f" and bool((value == np.rint(value)).all()))
    return whole and value.shape[1:] in ((), (1,)) and not is_encoded(value)


def classes(
    data: object, first_rows: list[Row], column: str | None, names: dict[int, str]
) -> dict[str, Any] | None:
    """How often each class occurs in ``column``, or by default in one named like a label."""
    if not (seen := [sample for row in first_rows for sample in samples(data, row)]):
        return None
    by_word = {name.rpartition("/")[2].strip().lower(): name for name in seen[0]}
    usual = [by_word[word] for word in LABEL_COLUMNS if word in by_word]
    if isinstance(data, CelebADataset):
        usual.append("attr")
    for name in usual if column is None else checks.columns("--classes", column, list(seen[0])):
        values = [sample[name] for sample in seen if sample[name].tolist() is not None]
        one_hot = bool(values) and _is_one_hot(values)
        if one_hot or column or all(map(_holds_classes, values)):
            break
    else:
        return None

    counts, read = _from_annotations(data, name), None
    if counts is None:
        counts, read = _by_reading(data, name, one_hot, boxes_of(seen[0]) is not None)
    names = names if name in usual else {}
    if read is None:
        counts.update(dict.fromkeys(names, 0))
    named: Counter[str] = Counter()
    for label, count in sorted(
        counts.items(), key=lambda item: (-item[1], isinstance(item[0], str), item[0])
    ):
        named[names.get(label, str(label))] += count
    return {"column": name, "counts": dict(named), "in_first_rows": read}


def _from_annotations(data: Any, column: str) -> Counter[Any] | None:
    """The counts of a whole source that knows them without reading an image."""
    source: Any = getattr(data, "source", None)
    if not hasattr(source, "labels") or len(source) != len(data):
        return None
    field = source.fields[column] if isinstance(source, ImageFiles) else None
    if isinstance(data, CelebADataset) and column == "attr":
        return Counter(dict(enumerate(field.values.sum(axis=0).tolist())))  # type: ignore[union-attr]
    known = field.values if isinstance(field, Arrays) else source.labels(column)
    return None if known is None else Counter(known.tolist())


def _label(value: object) -> object:
    return repr(value) if isinstance(value, list | dict) else value


def _by_reading(
    data: object, column: str, one_hot: bool, has_boxes: bool
) -> tuple[Counter[Any], int | None]:
    """The counts, and the number of rows that were read if those are not all."""
    if isinstance(data, Dataset) and column in data.get_col_names() and not has_boxes:
        data = data.project(column)
    counts: Counter[Any] = Counter()
    deadline = time.monotonic() + _COUNTING_S
    for read, row in enumerate(rows(data), 1):
        values = row[column if column in row else f"{column}.values"]
        labels = values.argmax(axis=-1) if one_hot else values
        if (boxes := boxes_of(row)) is not None and boxes[..., 0].size == labels.size:
            labels = labels.ravel()[boxes[..., :4].any(axis=-1).ravel()]  # less the padding
        found = labels.ravel().tolist()
        counts.update(_label(label) for label in found if label is not None and label == label)
        if time.monotonic() > deadline or len(counts) > _MOST_CLASSES:
            return counts, read
    return counts, None
