"""CRC-32C as TFRecord masks it, on the CPU's instruction or, without one, on tables."""

from __future__ import annotations

from typing import Any

import numpy as np

from mploader.kernels.compiler.bytewise import (
    LINE,
    crc_word,
    has_sse4,
    inlined,
    kernel,
    load,
    prefetch,
)

_STRIPE = 512  # three are summed side by side, since one sum waits on its own last step
_ALL, _NONE = np.int64(0xFFFFFFFF), np.int64(0)  # a plain int would get its own compiled callee


def _tables() -> tuple[np.ndarray, np.ndarray]:
    """Each byte's sum after 0 to 7 zeros, and what a stripe of zeros does to each byte of a sum."""
    byte = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        byte = byte >> 1 ^ (byte & 1) * np.uint32(0x82F63B78)
    after = [byte]
    for _ in range(_STRIPE - 1):
        after.append(byte[after[-1] & 255] ^ after[-1] >> 8)
    return np.array(after[:8]), np.array(after[:-5:-1])


_AFTER_ZEROS, _AFTER_STRIPE = _tables()


@inlined
def _word(crc: int, word: int) -> int:
    if has_sse4():
        return crc_word(crc, word)
    word, crc = word ^ crc, 0
    for byte in range(8):
        crc ^= _AFTER_ZEROS[7 - byte, word >> 8 * byte & 255]
    return crc


@kernel
def _past_stripe(crc: int) -> int:
    moved = 0
    for byte in range(4):
        moved ^= _AFTER_STRIPE[byte, crc >> 8 * byte & 255]
    return moved


@kernel
def masked_crc(data: np.ndarray, at: int, stop: int) -> int:
    """Returns the masked CRC-32C of ``data[at:stop]``. ``stop`` is at least 8."""
    crc: Any = _ALL
    while stop - at >= 3 * _STRIPE:
        second = third = _NONE
        for line in range(0, _STRIPE, LINE):
            for ahead in range(3):
                prefetch(np.int64(data.ctypes.data) + at + 3 * (_STRIPE + line) + ahead * LINE)
            for word in range(at + line, at + line + LINE, 8):
                crc = _word(crc, load(data, word, np.int64))
                second = _word(second, load(data, word + _STRIPE, np.int64))
                third = _word(third, load(data, word + 2 * _STRIPE, np.int64))
        crc = _past_stripe(_past_stripe(crc) ^ second) ^ third
        at += 3 * _STRIPE
    while stop - at >= 8:
        crc = _word(crc, load(data, at, np.int64))
        at += 8
    if at < stop:  # the last bytes, after zeros, which change no sum that is zero
        spare = 64 - 8 * (stop - at)
        last = load(data, stop - 8, np.int64) >> spare
        crc = _word(_NONE, (last ^ crc) << spare) ^ crc >> 64 - spare
    crc ^= _ALL
    return (crc >> 15 | crc << 17) + 0xA282EAD8 & _ALL
