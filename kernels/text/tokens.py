"""Splits packed UTF-8 into words, and numbers words. See ``strings`` for the layout."""

# mypy: disable-error-code="no-untyped-def"

import numpy as np

from mploader.kernels.compiler.jit import kernel

u64 = np.uint64
_FNV_PRIME, _GOLDEN = u64(0x100000001B3), u64(0x9E3779B97F4A7C15)
_WIDE_SPACES = (0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000)  # besides U+2000 to U+200A


@kernel
def split_words(data, spans, ideographs, out, counts):
    """Write the span of each run between white space, or an empty span for a string without any.

    With ``ideographs``, only ASCII is white space, and each common Chinese character is a word.
    ``out`` needs a row for every two bytes and one for every string. Returns the rows written.
    """
    count = 0
    for i in range(len(spans)):
        before = count
        at = start = spans[i, 0]
        stop = spans[i, 1]
        while at < stop:
            byte = data[u64(at)]
            if 32 < byte < 0xC2:
                at += 1
                continue
            size, alone = (1 if byte == 32 or 9 <= byte <= 13 else 0), False
            if byte >= 0xE0 and byte < 0xF0 and at + 2 < stop:
                point = (byte & 15) << 12 | (data[at + 1] & 63) << 6 | data[at + 2] & 63
                alone = ideographs and 0x4E00 <= point <= 0x9FFF
                space = 0x2000 <= point <= 0x200A or point in _WIDE_SPACES
                size = 3 if alone or (space and not ideographs) else 0
            elif byte == 0xC2 and not ideographs and at + 1 < stop:
                size = 2 if data[at + 1] in (0x85, 0xA0) else 0
            if not size:
                at += 1
                continue
            if at > start:
                out[count, 0], out[count, 1] = start, at
                count += 1
            if alone:
                out[count, 0], out[count, 1] = at, at + size
                count += 1
            at = start = at + size
        if stop == start and count == before:
            start = stop = spans[i, 0]
        if stop > start or count == before:
            out[count, 0], out[count, 1] = start, stop
            count += 1
        counts[i] = count - before
    return count


@kernel
def number_words(data, spans, seed, table, words, bounds, known, adding, out):
    """Write each string's number among the ``known`` words, which are between ``bounds``.

    ``table`` hashes them: its size is a power of two, and -1 marks a free place. A new string
    gets -1, or if ``adding`` the next number. Returns how many strings were done before ``words``
    or ``bounds`` was full, and how many words are now known.
    """
    mask = u64(len(table) - 1)
    for i in range(len(spans)):
        start, size = u64(spans[i, 0]), u64(spans[i, 1] - spans[i, 0])
        code = u64(seed)
        for k in range(size):
            code = (code ^ u64(data[start + k])) * _FNV_PRIME
        place = (code * _GOLDEN >> u64(32)) & mask
        number = table[place]
        while number >= 0:
            first = u64(bounds[u64(number)])
            if u64(bounds[u64(number + 1)]) - first == size:
                difference = 0
                for k in range(size):
                    difference |= words[first + k] ^ data[start + k]
                if not difference:
                    break
            place = (place + u64(1)) & mask
            number = table[place]
        if number < 0 and adding:
            first = u64(bounds[known])
            if known + 1 == len(bounds) or first + size > u64(len(words)):
                return i, known
            for k in range(size):
                words[first + k] = data[start + k]
            table[place] = number = known
            known += 1
            bounds[known] = first + size
        out[i] = number
    return len(spans), known
