"""A block of image files, decoded together where that is quicker than one at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NoReturn, Self

import numpy as np

from mploader.columns.columns import Selection
from mploader.imaging import jpeg, jpeg_baseline
from mploader.imaging.image_files import MAX_PIXELS, EncodedImage
from mploader.imaging.jpeg_baseline import HEIGHT, WIDTH
from mploader.imaging.jpeg_index import ScanIndex
from mploader.imaging.regions import Reader
from mploader.storage.whole_files import FileNames


class EncodedImages:
    """Image files whose headers have been read, and which are decoded only when they are needed.

    ``found`` has a row for each of ``files`` from ``read_headers``: its size, its address
    and its length. ``origins`` and ``names`` name the files in errors.

    Each file that is not for our kernels has one of ``pictures``, and the others have None.
    """

    def __init__(
        self,
        files: list[np.ndarray],
        found: np.ndarray,
        pictures: list[EncodedImage | None],
        origins: np.ndarray,
        depth: tuple[int, ...],
        index: ScanIndex | None,
        names: FileNames,
    ) -> None:
        self.files, self.found, self.pictures, self.origins = files, found, pictures, origins
        self.depth, self.index, self.names = depth, index, names

    @classmethod
    def of(
        cls,
        files: list[np.ndarray],
        origins: np.ndarray,
        mode: str = "RGB",
        apply_exif: bool = False,
        index: ScanIndex | None = None,
        names: FileNames | None = None,
    ) -> EncodedImages:
        """Reads the files' headers. Our JPEG kernels load slowly, so they need an ``index`` too."""
        depth, names = (3,) if mode == "RGB" else (), names or FileNames()
        found = jpeg_baseline.read_headers(files, math.prod(depth) * (index is not None))
        pictures: list[EncodedImage | None] = [None] * len(files)
        for number, (height, width, _, _, _, length) in enumerate(found.tolist()):
            ours = 0 < height * width <= min(jpeg.PIXELS_PER_BYTE * length, MAX_PIXELS)
            if apply_exif or not ours:
                with names.blaming("Decode", origins[number]):
                    picture = EncodedImage(files[number], mode, apply_exif)
                if picture.turned or not ours:
                    pictures[number], found[number] = picture, 0
        return cls(files, found, pictures, origins, depth, index, names)

    def __reduce__(self) -> NoReturn:
        raise TypeError("its survey holds addresses, so decode the images before copying them")

    def __len__(self) -> int:
        return len(self.files)

    def sizes(self) -> np.ndarray:
        sizes = self.found[:, HEIGHT : WIDTH + 1].copy()
        if others := [picture.shape[:2] for picture in self.pictures if picture]:
            sizes[sizes[:, 0] == 0] = others
        return sizes

    def take(self, selection: Selection) -> EncodedImages:
        chosen = np.arange(len(self))[selection].tolist()
        files, pictures = [self.files[n] for n in chosen], [self.pictures[n] for n in chosen]
        found, origins = self.found[selection], self.origins[selection]
        return EncodedImages(files, found, pictures, origins, self.depth, self.index, self.names)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> EncodedImages:
        files = [file for part in parts for file in part.files]
        pictures = [picture for part in parts for picture in part.pictures]
        found = np.concatenate([part.found for part in parts])
        origins = np.concatenate([part.origins for part in parts])
        index = next((part.index for part in parts if part.index), None)
        names = FileNames(pair for part in parts for pair in part.names.items())
        return cls(files, found, pictures, origins, parts[0].depth, index, names)

    def reader(self, windows: np.ndarray, needed: np.ndarray, offsets: np.ndarray) -> Reader:
        channels, places = math.prod(self.depth), (windows, needed, offsets)
        decode = jpeg_baseline.decoder(self.files, self.found, *places, channels, self.index)

        def read(first: int, stop: int, out: np.ndarray, origin: int) -> None:
            while first < stop:
                if self.pictures[first] or (first := decode(first, stop, out, origin)) < stop:
                    top, left, height, width = windows[first].tolist()
                    pixels = self._pixels(first, int(needed[first, 2]))
                    part = pixels[top : top + height, left : left + width]
                    target = out[origin + int(offsets[first]) :][: height * width * channels]
                    target.reshape(height, width, *self.depth)[: len(part)] = part
                    first += 1

        return read

    def _pixels(self, number: int, rows: int) -> np.ndarray:
        with self.names.blaming("Decode", self.origins[number]):
            mode = "RGB" if self.depth else "L"
            return (self.pictures[number] or EncodedImage(self.files[number], mode)).pixels(rows)


@functools.cache
def preload() -> None:
    """Load both JPEG decoders."""
    noise = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    files = [np.frombuffer(jpeg.simplejpeg().encode_jpeg(noise), np.uint8)]
    window, zero = np.array([[0, 0, 8, 8]]), np.zeros(1, np.int64)
    EncodedImages.of(files, zero, index=ScanIndex()).reader(window, window, zero)(
        0, 1, noise.ravel(), 0
    )
