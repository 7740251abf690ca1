"""Drives a record parser: gives it room for each feature, and makes columns of what it wrote."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mploader.columns import casts
from mploader.columns.casts import BadRow, cut
from mploader.columns.columns import Column, bounds_of
from mploader.columns.layout import Encoded, Lists, Node, Numbers
from mploader.columns.nested import column_of
from mploader.columns.strings import Strings, bytes_array
from mploader.workers.transport import slots

_INT32, _INT64, _BYTE = map(np.dtype, ("int32", "int64", "uint8"))
_SLACK = 64  # lets the last row of a fixed shape take the vector path too


@dataclass(frozen=True)
class Feature:
    """How a column is stored, and what it is to become. ``shape`` may hold one -1.

    ``item`` is the dtype that the parser writes, or None if it can write int32 or int64.
    "strings" are a list of byte strings, and the "bytes" of a text column are one string. Strings
    of the dtype object are a list of ``bytes``. With ``steps``, the values of a feature list are
    kept in a list for each step. An ``optional`` feature is empty in a record that lacks it.
    """

    name: str
    number: int  # among the parser's names
    storage: Literal["bytes", "floats", "integers", "strings"]
    item: np.dtype | None
    dtype: np.dtype
    shape: tuple[int, ...]
    steps: bool = False
    optional: bool = False


class Decoder:
    """One thread's use of a record parser. ``what`` is what a record should be."""

    def __init__(self, parse: Callable[..., tuple[int, int, int]], what: str) -> None:
        self._parse, self._what = parse, what
        self._row_bytes: dict[tuple[int, int], float] = {}  # seen lately in each channel

    def __call__(
        self, records: np.ndarray, wanted: Sequence[tuple[Feature, np.dtype]]
    ) -> dict[str, Column]:
        """The features, each as the dtype beside it. What is wrong is a ``BadRow``."""
        from mploader.kernels.records import channels as k

        modes = {"bytes": k.BYTES, "floats": k.FLOATS, "integers": k.INTEGERS, "strings": k.BYTES}
        channels = []
        for feature, dtype in wanted:
            item = feature.item
            if item is None:
                item = _INT32 if np.can_cast(dtype, _INT32) else _INT64
            channels.append((feature, modes[feature.storage], item))
            if feature.storage == "strings":
                channels.append((feature, k.LENGTHS, _INT64))
            if feature.steps:
                channels.append((feature, k.COUNTS, _INT64))
        filled = iter(self._fill(records, channels))

        columns = {}
        for feature, dtype in wanted:
            name, (values, counts) = feature.name, next(filled)
            if feature.steps or dtype.kind == "O":
                node: Node
                if feature.storage == "strings":
                    lengths, counts = next(filled)
                    node = Encoded(Strings.packed(values, bounds_of(lengths)), "bytes")
                else:
                    node = Numbers(casts.cast(name, values, counts, dtype))
                if feature.steps:
                    in_steps, counts = next(filled)
                    node = Lists(node, in_steps)
                columns[name] = column_of(Lists(node, counts))
            elif feature.storage == "strings":
                lengths, counts = next(filled)
                columns[name] = _strings(feature, values, lengths, counts)
            elif dtype.kind == "U":
                columns[name] = _strings(feature, values, counts, np.ones_like(counts))
            else:
                values = casts.cast(name, values, counts, dtype)
                columns[name] = casts.shaped(name, values, counts, feature.shape)
        return columns

    def _fill(
        self, records: np.ndarray, channels: list[tuple[Feature, int, np.dtype]]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each channel's values, and their number in each record."""
        from mploader.kernels.records import channels as k

        count, stored = len(records), int(records[:, 1].sum())
        buffers, table = [], np.zeros((len(channels), 6), np.int64)
        for row, (feature, mode, item) in zip(table, channels, strict=True):
            each = self._row_bytes.get((feature.number, mode), 0) * 1.25
            if -1 not in feature.shape and feature.dtype.kind not in "SU":
                each = math.prod(feature.shape) * item.itemsize
            room = min(int(each * count), stored * item.itemsize) + _SLACK
            buffers.append(slots.empty((room,), _BYTE))
            row[:5] = feature.number, mode, item.itemsize, buffers[-1].ctypes.data, room
        sizes, record = np.empty((len(channels), count), np.int64), 0
        while True:
            status, record, channel = self._parse(records, record, table, sizes)
            if status == k.DONE:
                break
            feature, mode, item = channels[channel]
            if status == k.TOO_WIDE and item == _INT32:  # the cast will say which value it is
                channels[channel] = feature, mode, _INT64
                return self._fill(records, channels)
            if status != k.FULL:
                raise BadRow(record, self._cause(status, feature if channel >= 0 else None))
            old, used = buffers[channel], table[channel, k.USED]
            likely = min(used * count * 5 // (4 * record + 1), stored * item.itemsize)
            buffers[channel] = new = slots.empty((int(max(2 * len(old), likely)),), _BYTE)
            new[:used] = old[:used]
            table[channel, k.ADDRESS : k.USED] = new.ctypes.data, len(new)

        filled = []
        for (feature, mode, item), buffer, used, size in zip(
            channels, buffers, table[:, k.USED].tolist(), sizes, strict=True
        ):
            self._row_bytes[feature.number, mode] = used / count
            filled.append((buffer[:used].view(item), size >> item.itemsize.bit_length() - 1))
        return filled

    def _cause(self, status: int, feature: Feature | None) -> str:
        from mploader.kernels.records import channels as k

        if status == k.BAD_LENGTH:
            return "its length is damaged"
        if status == k.BAD_CHECKSUM:
            return "its data does not match its checksum, so it is damaged"
        if feature is None:
            return f"it is damaged, or is not {self._what}"
        storage = "bytes" if feature.storage == "strings" else feature.storage
        return {
            k.MISSING: f"it has no feature {feature.name!r}",
            k.WRONG_KIND: f"{feature.name!r} should hold {storage}, but holds another type",
            k.TOO_WIDE: f"{feature.name!r} holds a number that does not fit {feature.dtype}",
            k.MALFORMED: f"the values of {feature.name!r} are damaged",
        }[status]


def _strings(feature: Feature, data: np.ndarray, lengths: np.ndarray, counts: np.ndarray) -> Column:
    name, bounds = feature.name, bounds_of(lengths)
    _, shapes = casts.flat(name, casts.shaped(name, lengths, counts, feature.shape))
    if feature.dtype.kind == "S":
        rows = cut(cut(data.tobytes(), bounds), bounds_of(counts))
        return [bytes_array(row).reshape(shape) for row, shape in zip(rows, shapes, strict=True)]
    # Valid text end to end can still be cut inside a character.
    starts = bounds[:-1][lengths > 0]
    wrong = np.maximum(starts[data[starts] >> 6 == 2][:1] - 1, 0).tolist()
    try:
        str(data.data, "utf-8")
    except UnicodeDecodeError as error:
        wrong = [error.start]
    if wrong:
        row = bounds[bounds_of(counts)[1:]].searchsorted(wrong[0], "right")
        raise BadRow(row, f"{name!r} is not UTF-8 text")
    return Strings.packed(data, bounds, np.array(shapes))
