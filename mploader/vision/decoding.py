"""From the bytes of a file to pixels, and between arrays and Pillow's images."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.builder import as_value
from mploader.columns.columns import Column, LazyColumn, Selection
from mploader.columns.plain import boxed
from mploader.extras import require
from mploader.imaging import encoded
from mploader.imaging.image_files import MODES, EncodedImage
from mploader.imaging.jpeg_index import ScanIndex
from mploader.imaging.regions import Regions
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform
from mploader.transforms.combinators import Compose
from mploader.transforms.forms import Layout
from mploader.transforms.python import PythonFunctions
from mploader.transforms.reading import file_bytes, names_of
from mploader.vision.base import ImageTransform


class PillowImages(LazyColumn):
    """A column of arrays that become Pillow's images when a Python function is given them."""

    def __init__(self, images: Column) -> None:
        self.images, self.row_shape = images, columns.row_shape(images)
        self.dtype = getattr(images, "dtype", np.dtype(np.uint8))

    def __len__(self) -> int:
        return len(self.images)

    def take(self, selection: Selection) -> Column:
        return PillowImages(columns.take(self.images, selection))

    @classmethod
    def join(cls, parts: Sequence[PillowImages]) -> Column:
        return cls(columns.concat([part.images for part in parts]))

    def materialize(self) -> Column:
        return columns.materialize(self.images)

    def rows(self) -> list[object]:
        convert = require("PIL.Image", "vision").fromarray
        return [convert(a[..., 0] if a.shape[2:] == (1,) else a) for a in columns.rows(self.images)]

    def arguments(self) -> Iterator[object]:
        return iter(self.rows())


class _Conversion(ImageTransform):
    suits_masks = True

    def uniform(self, draws: Draws, *values: Column) -> Column:
        return self.column(draws, values[0])


def _on_pillow(steps: list[Transform], held: bool = False) -> tuple[list[Transform], bool]:
    """Return ``steps`` as they act on Pillow's images, and whether their results are still such.

    ``held`` says that the first step's input is a ``PillowImages`` column already.
    """
    adapted: list[Transform] = []
    for number, step in enumerate(steps):
        still = getattr(step, "keeps_pillow", False)
        if isinstance(step, ImageTransform):
            step = step.for_pillow()
        elif isinstance(step, PythonFunctions) and not (held and number == 0):
            step = Compose([ToPIL(), step])
        elif hasattr(step, "transforms"):
            twin: Any = copy.copy(step)
            chains = [twin.transforms] if type(twin) is Compose else [[t] for t in twin.transforms]
            results = [_on_pillow(chain) for chain in chains]
            twin.transforms = [part for parts, _ in results for part in parts]
            step, still = twin, all(kept for _, kept in results)
        adapted.append(step)
        if not still:
            return adapted + steps[number + 1 :], False
    return adapted, True


def _is_plain(row: object) -> bool:
    """Whether a row is a null or a list, and so is not the bytes of one file."""
    if not isinstance(row, np.ndarray):
        return False
    return row.dtype.kind == "O" or (row.dtype.kind in "SV" and row.size > 1)


class Decode(_Conversion):
    """Decodes the bytes of an image file, by default to uint8 RGB of shape (height, width, 3).

    It reads JPEG, PNG, BMP, GIF, TIFF, WebP, PPM, AVIF and JPEG 2000, which it tells by their
    content. Alpha is dropped. If a crop follows, only that part of a JPEG is decoded.

    A list of files gives (files, height, width, 3), or a list if their sizes differ. A null stays
    None.

    Args:
        to_pil: Whether later steps act as after ``ToPIL``, so that a function gets Pillow's images.
        apply_exif: Whether to turn the image upright as its EXIF orientation says.
        mode: "RGB", "L" for grey, or "stored" for the file's own values, such as a mask's class
            numbers, 16 bits or alpha.

    Raises:
        TypeError: When it runs, if a row is not ``bytes`` or a uint8 vector.
        ValueError: When it runs, if the file is damaged, too large or in no known format.

    Example:
        >>> from PIL import Image
        >>> Image.new("RGB", (3, 2), "red").save("red.bmp")
        >>> image = vision.Decode()(np.fromfile("red.bmp", np.uint8))
        >>> image.shape, image[0, 0].tolist()
        ((2, 3, 3), [255, 0, 0])
    """

    reads_axes, gives = False, Layout.LAST

    def __init__(self, to_pil: bool = False, apply_exif: bool = False, mode: str = "RGB") -> None:
        self.to_pil = checks.flag("to_pil", to_pil)
        self.apply_exif = checks.flag("apply_exif", apply_exif)
        self.mode = checks.choice("mode", mode, MODES)
        self._index: ScanIndex | None = ScanIndex()

    def preload(self) -> None:
        """Load the decoders, and share the index of JPEG files with workers that start later.

        A pipeline does this itself. Call it once if your own ``__getitem__`` calls this object.
        """
        require("PIL.Image", "vision").init()
        encoded.preload()
        if self._index is not None:
            self._index.open()

    def __call__(self, *values: object) -> Any:
        """Decode one file outside a pipeline.

        Unless ``preload`` has been called it uses libjpeg-turbo, which is quicker to load than the
        JPEG kernels and gives the same pixels.

        Args:
            values: The file's contents, as ``bytes`` or a uint8 vector.
        """
        return Transform.__call__(self if self._index else self.but(_index=None), *values)

    def followed_by(self, steps: list[Transform]) -> list[Transform]:
        return _on_pillow(steps, held=True)[0] if self.to_pil else steps

    def for_mask(self, fill: int) -> Decode:
        return self.but(mode="stored", to_pil=False)

    def column_of(self, value: object) -> Column:
        is_list = isinstance(value, list) and not all(isinstance(item, int) for item in value)
        return [boxed(value) if is_list else file_bytes(value)]

    def column(self, draws: Draws, images: Column) -> Column:
        rows = columns.rows(images)
        if any(map(_is_plain, rows)):
            return self._decoded_lists(draws, rows)
        if self._index is not None:
            self._index.expect(len(images))
        files, names = [*map(file_bytes, rows)], names_of(images)
        decoded: Column
        if self.mode == "stored":
            decoded = []
            for file, origin in zip(files, draws.origins, strict=True):
                with names.blaming("Decode", origin):
                    decoded.append(EncodedImage(file, self.mode, self.apply_exif).pixels().copy())
        else:
            options = self.mode, self.apply_exif, self._index, names
            decoded = Regions.whole(encoded.EncodedImages.of(files, draws.origins, *options))
        return PillowImages(decoded) if self.to_pil else decoded

    def _decoded_lists(self, draws: Draws, rows: Sequence[np.ndarray]) -> Column:
        """Decode rows that may be null, or lists of files. A list of one size is one array."""
        if self.to_pil:
            raise TypeError("Decode(to_pil=True) takes one file a row, and no list or null")

        def decode(value: object, own: Draws) -> object:
            if isinstance(value, dict) and "bytes" in value:  # an image of Hugging Face's
                value = value["bytes"]
            if value is None:
                return None
            if isinstance(value, list):
                return [decode(item, own) for item in value]
            return columns.rows(columns.materialize(self.column(own, [file_bytes(value)])))[0]

        values = (row.tolist() if _is_plain(row) else row for row in rows)
        return [as_value(decode(v, draws.take(slice(n, n + 1)))) for n, v in enumerate(values)]

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        if saved.get("rgb") is False:
            raise ValueError("Decode gives RGB; for BGR, follow it with ConvertColor")
        return super().from_mindspore({k: v for k, v in saved.items() if k != "rgb"}, dialect)


class ToPIL(_Conversion):
    """Makes the later steps of its list work as they would on Pillow's images.

    Resizes then use Pillow's filters, and the next function of your own is given a
    ``PIL.Image.Image``. Iterators still give arrays.

    Example:
        >>> steps = transforms.Compose([vision.ToPIL(), lambda image: image.size])
        >>> [int(side) for side in steps(np.zeros((2, 5, 3), np.uint8))]
        [5, 2]
    """

    keeps_pillow = False  # it sees to the steps after it itself
    gives = Layout.LAST

    def followed_by(self, steps: list[Transform]) -> list[Transform]:
        return _on_pillow(steps, held=True)[0]

    def preload(self) -> None:
        require("PIL.Image", "vision")

    def column(self, draws: Draws, images: Column) -> Column:
        return images if isinstance(images, PillowImages) else PillowImages(images)


class ToNumpy(_Conversion):
    """Ends the effect of ``ToPIL``, so that later steps are given arrays again.

    Example:
        >>> steps = transforms.Compose([vision.ToPIL(), vision.ToNumpy(), lambda image: image.size])
        >>> int(steps(np.zeros((2, 5, 3), np.uint8)))
        30
    """

    keeps_pillow = reads_axes = False

    def column(self, draws: Draws, images: Column) -> Column:
        return images.images if isinstance(images, PillowImages) else images
