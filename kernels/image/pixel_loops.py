"""The loops of the fused pass: over images, over the runs that make up a row, and over rows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mploader.kernels.compiler.assembly import Function, Word
from mploader.kernels.image.pixel_program import ARGUMENT_COUNT, FILL, PixelProgram
from mploader.kernels.image.pixel_vectors import Emitter

_IMAGE_BYTES, _RUN_BYTES = 5 * 8, 4 * 8  # of a row in each of those tables
_SMALL_AREA = 4096  # a whole image of this size is fetched while the one before is converted


class Pass:
    """Writes the function that ``pixels.specialise`` describes."""

    def __init__(self, name: str, program: PixelProgram) -> None:
        self.code, self.program = Function(name, ARGUMENT_COUNT), program
        self.images, self.count, self.out, self.source_row, self.plane, *rest = self.code.arguments
        self.ys, self.xs, self.height, self.width, self.operands, self.colour, self.runs = rest
        source_size, self.target_size = (
            np.dtype(d).itemsize for d in (program.source, program.target)
        )
        self.source_pixel = source_size * (1 if program.planar_source else program.channels)
        self.target_pixel = self.target_size * (1 if program.planar_target else program.channels)
        self.area = self.height * self.width
        self.target_plane = self.area * self.target_size
        # Runs of pixels are listed upward from the middle of ``runs``, and runs of fill downward.
        self.low, self.high = self.code.variable(0), self.code.variable(0)

    def text(self) -> str:
        code = self.code
        start, along = code.variable(0), code.variable(0)  # no image has a step of 0
        with code.each(0, self.count) as number:
            image = self.images + number * _IMAGE_BYTES
            target = self.out + number * self.target_plane * self.program.channels
            following = self.images + (number + 1).at_most(self.count - 1) * _IMAGE_BYTES
            within = 1024 if self.program.whole else self.source_row * image[2] * 3
            ahead = (self.area > _SMALL_AREA).choose(within, following[0] - image[0])
            if self.program.whole:
                self._convert_line(image[0], target, self.area, code.variable(1), ahead)
            else:
                with code.when(start.differs(image[3]) | along.differs(image[4])):
                    start.set(image[3])
                    along.set(image[4])
                    self._cut_row(start.get(), along.get())
                with code.each(self.low, self.high.get()) as run:
                    self._convert_run(image, self.runs + run * _RUN_BYTES, ahead, target)
        code.builder.fence("seq_cst")  # or streamed stores may be seen after the announcement
        return code.finish()

    def _cut_row(self, start: Word, along: Word) -> None:
        """List a row's runs: of fill, or of neighbouring pixels in either direction."""
        code, width, lanes = self.code, self.width, self.program.lanes
        self.low.set(width)
        self.high.set(width)
        x = code.variable(0)
        with code.loop() as only_while:
            only_while(x < width)
            first, second = (self.xs[start + at * along] for at in (x, (x + 1).at_most(width - 1)))
            fills, backward = first.equals(FILL), (first > 0) & second.equals(first - 1)
            step, length = fills.choose(0, backward.choose(-1, 1)), code.variable(1)
            with code.loop() as goes_on:
                goes_on(x + length < width)
                found = self.xs[start + (x + length) * along]
                goes_on(found.equals(first + length * step) & (fills | found.differs(FILL)))
                length.set(length + 1)
            # Fill is written first, so a short run of it can spill over as a whole vector.
            spills = fills & (length < lanes) & (width > lanes - 1)
            run = self.runs + fills.choose(self.low - 1, self.high) * _RUN_BYTES
            run[0], run[1] = (
                spills.choose(x.at_most(width - lanes), x),
                spills.choose(lanes, length),
            )
            run[2], run[3] = first, step
            self.low.set(self.low - fills.choose(1, 0))
            self.high.set(self.high + fills.choose(0, 1))
            x.set(x + length)

    def _convert_run(self, image: Word, run: Word, ahead: Word, out: Word) -> None:
        """One run, in every row of an image."""
        place, length, step = run[0], run[1], run[3]
        column, y_start, y_along = image[0] + run[2] * self.source_pixel, image[1], image[2]
        with self.code.each(0, self.height) as y:
            line = self.ys[y_start + y * y_along]
            source = column + line * self.source_row
            target = out + (y * self.width + place) * self.target_pixel
            self._convert_line(source, target, length, line.equals(FILL).choose(0, step), ahead)

    def _convert_line(
        self, source: Word, target: Word, length: Word, way: Word, ahead: Word
    ) -> None:
        """``way`` is 1 or -1 along the source, or 0 for fill."""
        if self.program.streaming:
            self._by_vector(source, target, length, way, ahead)
            return
        with self.code.either(length < self.program.lanes) as (short, long):
            with short:
                self._by_pixel(source, target, length, way)
            with long:
                self._by_vector(source, target, length, way, ahead)

    def _by_pixel(self, source: Word, target: Word, length: Word, way: Word) -> None:
        emit, plane = Emitter(self.code, self.program, 1), self.target_plane.value
        with self.code.each(0, length) as index:
            to = (target + index * self.target_pixel).value
            with self.code.either(way.equals(0)) as (filled, moved):
                with filled:
                    emit.store(emit.fill(self.colour), to, plane)
                with moved:
                    at = source + index * way * self.source_pixel
                    emit.store(emit.move(at, self.plane, False, self.operands), to, plane)

    def _by_vector(self, source: Word, target: Word, length: Word, way: Word, ahead: Word) -> None:
        code, lanes, plane = self.code, self.program.lanes, self.target_plane.value
        emit, last = Emitter(code, self.program, lanes), length - lanes

        def each_vector(condition: Word, write: Callable[[Word, Word], None]) -> None:
            with code.when(condition):
                index = code.variable(0)
                with code.loop() as only_while:
                    write(index, target + index * self.target_pixel)
                    only_while(index < last)
                    index.set((index + lanes).at_most(last))  # the last overlaps the one before

        def move(at: Word, to: Word, backward: bool) -> None:
            emit.prefetch((at + ahead).value, self.plane.value)
            write = emit.stream if self.program.streaming else emit.store
            write(emit.move(at, self.plane, backward, self.operands), to.value, plane)

        pixel = self.source_pixel
        each_vector(way > 0, lambda i, to: move(source + i * pixel, to, False))
        if self.program.whole:
            return
        each_vector(way < 0, lambda i, to: move(source - (i + lanes - 1) * pixel, to, True))
        each_vector(
            way.equals(0), lambda _, to: emit.store(emit.fill(self.colour), to.value, plane)
        )
