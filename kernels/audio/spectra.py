"""A kernel from a signal to its spectrogram: window, Fourier transform, power and filter bank.

Each lane of a vector holds one frame, so the transform needs no shuffles, and a group of frames
stays in the cache from its samples to its bands. It is Stockham's form of the FFT, on half as many
complex numbers as there are samples.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path

from llvmlite import ir

from mploader.kernels.compiler import native
from mploader.kernels.compiler.assembly import Function, Word

MOST_LANES = 16
_ARGUMENT_COUNT = 11
_RADICES = (4, 2, 3, 5, 7)
_FLOAT, _INDEX, _FLOAT_BYTES = ir.FloatType(), ir.IntType(32), 4


def _radices(length: int) -> list[int] | None:
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def suits(n_fft: int, frames: int) -> bool:
    """Whether there is a kernel for so many frames of this length."""
    return min(n_fft, frames) >= MOST_LANES and n_fft % 2 == 0 and bool(_radices(n_fft // 2))


@functools.cache
def spectra(n_fft: int, squared: bool) -> Callable[..., None]:
    """The kernel ``(signal, hop, frames, window, roots, bands, spans, weights, one, other, out)``.

    Arrays are given by address, and are float32 unless said otherwise. ``window`` is halved, and
    ``roots`` is the complex64 ``exp(-2j * pi * k / n_fft)`` for each k below ``n_fft``. Each band
    is a weighted sum of magnitudes, or of their squares. Its row of the int64 ``spans`` has its
    first bin and the one after its last, and the bands' ``weights`` lie end to end. ``one`` and
    ``other`` are scratch space of ``n_fft * MOST_LANES`` values, and ``out`` is (bands, frames).
    """
    name = f"spectra_{n_fft}_{int(squared)}"
    return native.load(
        name, _ARGUMENT_COUNT, lambda: _Spectra(name, n_fft, squared).text(), Path(__file__)
    )


class _Floats:
    """A vector in the generated code. Python's operators emit its arithmetic."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: _Floats) -> _Floats:
        return _Floats(self.builder, self.builder.fadd(self.value, other.value))

    def __sub__(self, other: _Floats) -> _Floats:
        return _Floats(self.builder, self.builder.fsub(self.value, other.value))

    def __mul__(self, other: _Floats | float) -> _Floats:
        kind = self.value.type
        factor = other.value if isinstance(other, _Floats) else kind([other] * kind.count)
        return _Floats(self.builder, self.builder.fmul(self.value, factor))

    def shuffled(self, other: _Floats, picks: list[int]) -> _Floats:
        mask = ir.VectorType(_INDEX, len(picks))(picks)
        return _Floats(self.builder, self.builder.shuffle_vector(self.value, other.value, mask))


class _Complex:
    def __init__(self, real: _Floats, imag: _Floats) -> None:
        self.real, self.imag = real, imag

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: _Complex | float) -> _Complex:
        if not isinstance(other, _Complex):
            return _Complex(self.real * other, self.imag * other)
        real = self.real * other.real - self.imag * other.imag
        return _Complex(real, self.real * other.imag + self.imag * other.real)

    def minus_i_times(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.imag, self.imag - other.real)

    def plus_i_times(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.imag, self.imag + other.real)


def _small_transform(values: list[_Complex]) -> list[_Complex]:
    """The Fourier transform of 2 or 4 values, or of an odd number."""
    first, count = values[0], len(values)
    if count == 2:
        return [first + values[1], first - values[1]]
    if count == 4:
        (a, b), (c, d) = _small_transform(values[::2]), _small_transform(values[1::2])
        return [a + c, b.minus_i_times(d), a - c, b.plus_i_times(d)]
    half = range(1, count // 2 + 1)
    sums = [values[n] + values[-n] for n in half]
    differences = [values[n] - values[-n] for n in half]
    results = [sum(sums, first)] * count
    for k in half:
        angles = [math.tau * k * n / count for n in half]
        even = sum((s * math.cos(angle) for s, angle in zip(sums, angles, strict=True)), first)
        odd, *rest = (d * math.sin(angle) for d, angle in zip(differences, angles, strict=True))
        odd = sum(rest, odd)
        results[k], results[-k] = even.minus_i_times(odd), even.plus_i_times(odd)
    return results


class _Spectra(Function):
    def __init__(self, name: str, n_fft: int, squared: bool) -> None:
        super().__init__(name, _ARGUMENT_COUNT)
        self.signal, self.hop, self.frames, self.window, self.roots = self.arguments[:5]
        self.bands, self.spans, self.weights, self.one, self.other, self.out = self.arguments[5:]
        self.n_fft, self.squared = n_fft, squared
        self.lanes = MOST_LANES if "+avx512f" in native.cpu()[1].split(",") else MOST_LANES // 2
        self.vector = ir.VectorType(_FLOAT, self.lanes)

    def text(self) -> str:
        lanes, source, target = self.lanes, self.one, self.other
        with self.each(0, (self.frames + lanes - 1) // lanes) as group:
            first = (group * lanes).at_most(self.frames - lanes)  # the last may overlap
            self._window(first, source)
            stride = 1
            for radix in _radices(self.n_fft // 2) or ():
                self._stage(radix, stride, source, target)
                source, target, stride = target, source, stride * radix
            self._magnitudes(source, target)
            self._filter(target, first)
        return self.finish()

    def _load(self, array: Word, index: Word) -> _Floats:
        pointer = (array + index * _FLOAT_BYTES).pointer(self.vector)
        return _Floats(self.builder, self.builder.load(pointer, align=_FLOAT_BYTES))

    def _store(self, array: Word, index: Word, floats: _Floats) -> None:
        pointer = (array + index * _FLOAT_BYTES).pointer(self.vector)
        self.builder.store(floats.value, pointer, align=_FLOAT_BYTES)

    def _in_all_lanes(self, array: Word, index: Word) -> _Floats:
        number = self.builder.load((array + index * _FLOAT_BYTES).pointer(_FLOAT))
        one = _Floats(
            self.builder, self.builder.insert_element(self.vector(None), number, _INDEX(0))
        )
        return one.shuffled(one, [0] * self.lanes)

    def _complex(self, array: Word, index: Word) -> _Complex:
        return _Complex(*(self._load(array, (index * 2 + part) * self.lanes) for part in (0, 1)))

    def _root(self, index: Word) -> _Complex:
        return _Complex(*(self._in_all_lanes(self.roots, index * 2 + part) for part in (0, 1)))

    def _window(self, first: Word, target: Word) -> None:
        """Reads squares of frames by samples, and transposes them."""
        lanes, half = self.lanes, self.lanes // 2
        zips = [[n + s for n in range(at, at + half) for s in (0, lanes)] for at in (0, half)]
        with self.each(0, -(-self.n_fft // lanes)) as square:
            start = (square * lanes).at_most(self.n_fft - lanes)
            window = self._load(self.window, start)
            starts = ((first + lane) * self.hop + start for lane in range(lanes))
            rows = [self._load(self.signal, index) * window for index in starts]
            for _ in range(half.bit_length()):
                rows = [rows[n].shuffled(rows[n + half], z) for n in range(half) for z in zips]
            for number, row in enumerate(rows):
                self._store(target, (start + number) * lanes, row)

    def _stage(self, radix: int, stride: int, source: Word, target: Word) -> None:
        count = self.n_fft // 2 // stride // radix
        with self.each(0, count) as p:
            roots = {k: self._root(p * (2 * stride * k)) for k in range(1, radix) if count > 1}
            with self.each(0, stride) as q:
                values = [self._complex(source, q + (p + k * count) * stride) for k in range(radix)]
                for k, value in enumerate(_small_transform(values)):
                    value = value * roots[k] if k in roots else value
                    index = (q + (p * radix + k) * stride) * 2
                    self._store(target, index * self.lanes, value.real)
                    self._store(target, (index + 1) * self.lanes, value.imag)

    def _magnitudes(self, source: Word, target: Word) -> None:
        """Separates the even and the odd samples' transforms, and joins them for two bins."""
        half = self.n_fft // 2
        with self.each(0, half // 2 + 1) as k:
            mirror = k * -1 + half
            low, high = (
                self._complex(source, k),
                self._complex(source, k.equals(0).choose(0, mirror)),
            )
            even = _Complex(low.real + high.real, low.imag - high.imag)
            odd = _Complex(low.real - high.real, low.imag + high.imag) * self._root(k)
            for index, value in ((k, even.minus_i_times(odd)), (mirror, even.plus_i_times(odd))):
                power = value.real * value.real + value.imag * value.imag
                if not self.squared:
                    power.value = self.call(f"llvm.sqrt.v{self.lanes}f32", self.vector, power.value)
                self._store(target, index * self.lanes, power)

    def _filter(self, magnitudes: Word, first: Word) -> None:
        builder, weight = self.builder, self.variable(0)
        with builder.goto_entry_block():
            total = builder.alloca(self.vector)
        with self.each(0, self.bands) as band:
            builder.store(self.vector(None), total)
            with self.each(self.spans[band * 2], self.spans[band * 2 + 1]) as k:
                term = self._load(magnitudes, k * self.lanes) * self._in_all_lanes(
                    self.weights, weight
                )
                builder.store(builder.fadd(builder.load(total), term.value), total)
                weight.set(weight + 1)
            self._store(self.out, band * self.frames + first, _Floats(builder, builder.load(total)))
