"""Finds the records of text files, and reads chosen ones.

A scan looks at ``data``, which starts with a record, and writes the (start, stop) of each whole one
to ``out``. It returns their count, where the first unfinished or faulty record starts, and a fault.
``last`` says that the file ends with ``data``.
"""

# mypy: disable-error-code="no-untyped-def"

import numpy as np
from numba import types

from mploader.kernels.compiler.jit import kernel

u64 = np.uint64
LF, CR, SPACE, TAB = b"\n\r \t"
QUOTE, BACKSLASH, COLON, OPEN_BRACE, CLOSE_BRACE = b'"\\:{}'
_SPREAD = u64(0x9E3779B97F4A7C15)
UNCLOSED_QUOTE, TEXT_AFTER_QUOTE, FIELD_COUNT = 1, 2, 3
_WORTH_READING_PAST = 256  # bytes between two records
_intp = types.intp
_memchr = types.ExternalFunction("memchr", _intp(_intp, types.intc, _intp))
_pread = types.ExternalFunction("pread", _intp(types.intc, _intp, _intp, types.int64))


@kernel
def scan_lines(data, last, out, ending, spaces_are_blank):
    """Lines that end in the byte ``ending``, without any carriage return before it."""
    origin, size = np.intp(data.ctypes.data), len(data)
    count = start = 0
    while start < size:
        found = _memchr(origin + start, ending, size - start)
        if not found and not last:
            break
        stop = end = found - origin if found else size
        while stop > start and (
            data[stop - 1] == CR or (spaces_are_blank and data[stop - 1] in (SPACE, TAB))
        ):
            stop -= 1
        if stop > start:
            out[count, 0], out[count, 1] = start, stop
            count += 1
        start = min(end + 1, size)
    return count, start, 0


@kernel
def scan_csv(data, last, out, delimiter, quote, fields, keep_empty, spaced):
    """Records of ``fields`` fields, or any number if that is 0. ``quote`` is -1 for none.

    A line of spaces is skipped, and so is a record of empty fields unless ``keep_empty``.
    If ``spaced``, spaces may come before an opening quote.
    """
    size = len(data)
    count = start = 0
    while start < size:
        at, seen, field = start, 1, start
        while at < size:
            byte = data[u64(at)]
            if byte in (LF, CR):
                break
            if byte == quote and at == field:
                at = _after_quoted(data, at, quote)
                if at < 0:
                    return count, start, UNCLOSED_QUOTE if last else 0
                while at < size and data[at] == SPACE and delimiter != SPACE:
                    at += 1
                if at < size and data[at] != delimiter and data[at] not in (LF, CR):
                    return count, start, TEXT_AFTER_QUOTE
                continue
            at += 1
            seen += byte == delimiter
            field = (
                at if byte == delimiter or (spaced and byte == SPACE and field == at - 1) else field
            )
        if at == size and not last:
            break
        marks = 0
        for index in range(start, at):
            byte = data[index]
            if byte in (delimiter, quote):
                marks += 1
            elif byte not in (SPACE, TAB):
                marks = -1
                break
        if marks < 0 or (marks and keep_empty and seen == fields):
            if fields and seen != fields:
                return count, start, FIELD_COUNT
            out[count, 0], out[count, 1] = start, at
            count += 1
        start = min(at + 1, size)
    return count, start, 0


@kernel
def _after_quoted(data, at, quote):
    """The position after the field whose opening quote is at ``at``, or -1 if it does not end."""
    origin, size = np.intp(data.ctypes.data), len(data)
    while True:
        found = _memchr(origin + at + 1, quote, size - at - 1)
        if not found:
            return -1
        at = found - origin + 1
        if at == size or data[at] != quote:
            return at


@kernel
def place(files, spans, places):
    """Choose a span of a buffer for each record, and return the buffer's size.

    Neighbours in a file keep their distance, so that one call reads them all.
    """
    size = 1  # a parser would drop U+FEFF from whichever record came first
    for i in range(len(spans)):
        if i and files[i] == files[i - 1]:
            gap = spans[i, 0] - spans[i - 1, 1]
            size += gap - 1 if 0 < gap <= _WORTH_READING_PAST else 0
        places[i, 0], places[i, 1] = size, size + spans[i, 1] - spans[i, 0]
        size = places[i, 1] + 1
    return size


@kernel
def fetch(descriptor, chosen, spans, places, out):
    """Read the ``chosen`` records to their places, between line feeds. False on failure."""
    origin, first = np.intp(out.ctypes.data), 0
    for k in range(len(chosen)):
        i = chosen[k]
        shift = spans[i, 0] - places[i, 0]
        if k + 1 < len(chosen) and chosen[k + 1] == i + 1:  # noqa: SIM102
            if spans[i + 1, 0] - places[i + 1, 0] == shift:
                continue
        at, stop = places[chosen[first], 0], places[i, 1]
        while at < stop:
            got = _pread(descriptor, origin + at, stop - at, at + shift)
            if got <= 0:
                return False
            at += got
        first = k + 1
    out[0] = LF
    for i in chosen:
        for at in range(places[i, 1], places[i + 1, 0] if i + 1 < len(places) else len(out)):
            out[at] = LF
    return True


@kernel
def json_extent(data, paths, seen):
    """The depth of JSON text, its number of objects, and its number of distinct paths of keys.

    It stops at a depth of ``len(paths) - 1``, or when ``seen`` is half full. That is a hash table
    of zeros, whose length is a power of two.
    """
    origin, size = np.intp(data.ctypes.data), len(data)
    at = depth = deepest = objects = keys = 0
    path = paths[0] = u64(1)
    while at < size and deepest < len(paths) - 1 and 2 * keys < len(seen):
        byte = data[u64(at)]
        at += 1
        if byte == QUOTE:
            start, escaped = at, True
            while escaped:
                found = _memchr(origin + at, QUOTE, size - at)
                if not found:
                    return deepest, objects, keys
                before = at = found - origin
                while before > start and data[before - 1] == BACKSLASH:
                    before -= 1
                escaped, at = (at - before) % 2 == 1, at + 1
            stop = at
            while at < size and data[u64(at)] <= SPACE:
                at += 1
            if at < size and data[u64(at)] == COLON:
                path = paths[depth]
                for index in range(start, stop):
                    path = (path ^ u64(data[u64(index)])) * _SPREAD
                slot = np.int64(path >> u64(40)) & len(seen) - 1
                while seen[slot] and seen[slot] != path:
                    slot = slot + 1 & len(seen) - 1
                keys += seen[slot] == 0
                seen[slot] = path
        elif byte | 0x20 == OPEN_BRACE:  # or a bracket
            depth, objects = depth + 1, objects + (byte == OPEN_BRACE)
            paths[depth], deepest = path, max(deepest, depth)
        elif byte | 0x20 == CLOSE_BRACE and depth:
            path = paths[depth]
            depth -= 1
    return deepest, objects, keys
