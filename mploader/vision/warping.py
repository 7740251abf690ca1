"""Rotations, and affine and perspective maps, of images of any dtype and depth."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from mploader import checks
from mploader.columns.columns import Column
from mploader.imaging.motions import Motion
from mploader.imaging.resampling import for_opencv, opencv, rounded
from mploader.randomness.draws import Draws
from mploader.vision.base import (
    BlockTransform,
    Inter,
    Range,
    Size,
    colour,
    interval,
    uniforms,
)
from mploader.workers.transport import slots

_Amount = float | np.ndarray  # one for all images, or one for each
_NEAREST, _LINEAR, _CUBIC, _INVERSE_MAP = 0, 1, 2, 16  # OpenCV's flags
_LINE_BYTES, _WORTH_FETCHING = 64, range(32 << 10, 2 << 20)
_FILTERS = {Inter.NEAREST: _NEAREST, Inter.PILNEAREST: _NEAREST, Inter.LINEAR: _LINEAR}
_FILTERS |= {Inter.PILLINEAR: _LINEAR, Inter.AREA: _LINEAR}
_FILTERS |= {Inter.CUBIC: _CUBIC, Inter.PILCUBIC: _CUBIC}


def on_any_image(
    function: Callable[[np.ndarray, np.ndarray | None], np.ndarray],
    image: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill ``out`` by an OpenCV function, whatever the image's dtype and number of channels.

    ``function`` takes a source and a target. If the target is None, it allocates its result.
    """
    if image.dtype == np.uint8 and image.shape[2] <= 4:
        function(image, out)
        return
    for first in range(0, image.shape[2], 3):
        part = out[..., first : first + 3]
        result = function(for_opencv(image[..., first : first + 3]), None)
        part[...] = rounded(result, out.dtype).reshape(part.shape)


@functools.cache
def _nearest(size: int) -> Callable[..., None]:
    from mploader.kernels.image.warping import specialise

    return specialise(size)


@functools.lru_cache(64)
def _pixel(fill: tuple[int, ...], channels: int, dtype: np.dtype) -> np.ndarray:
    return np.resize(fill, channels).astype(dtype).view(np.uint8)


def inverse_maps(
    centre: Sequence[_Amount],
    degrees: _Amount = 0.0,
    shift: Sequence[_Amount] = (0, 0),
    scale: _Amount = 1.0,
    shear: ArrayLike = (0, 0),
) -> np.ndarray:
    """Return matrices (n, 2, 3) that map an output pixel's (x, y, 1) to its place in the source.

    The image is sheared, scaled and turned clockwise about ``centre``, and then shifted. Each
    argument may be one value for all images, or an array with one for each.
    """
    turn, (skew_x, skew_y) = np.radians(degrees), np.radians(shear)
    a, c = np.cos(turn - skew_y) / np.cos(skew_y), np.sin(turn - skew_y) / np.cos(skew_y)
    b, d = -a * np.tan(skew_x) - np.sin(turn), -c * np.tan(skew_x) + np.cos(turn)
    x, y = centre[0] + shift[0], centre[1] + shift[1]
    a, b, c, d = d / scale, -b / scale, -c / scale, a / scale  # its determinant was 1
    entries = np.broadcast_arrays(a, b, centre[0] - a * x - b * y, c, d, centre[1] - c * x - d * y)
    return np.stack(entries, axis=-1).reshape(-1, 2, 3)


def middle(height: _Amount, width: _Amount) -> tuple[_Amount, _Amount]:
    return (width - 1) / 2, (height - 1) / 2


class Warping(BlockTransform, abstract=True):
    """The base of the warps, which have a filter and a colour for what lies outside the source."""

    moves_pixels = True

    def __init__(self, resample: Inter | str, fill_value: Size) -> None:
        self.filter = _FILTERS[checks.choice("the interpolation", Inter(resample), _FILTERS)]
        self.fill = colour("fill_value", fill_value)

    def for_mask(self, fill: int) -> Self:
        return self.but(filter=_NEAREST, fill=(fill,) * 3)

    def preload(self) -> None:
        super().preload()
        image = np.zeros((1, 1, 3), np.uint8)
        self.warp(image, np.eye(2, 3), image.copy())

    def warp(self, image: np.ndarray, inverse: np.ndarray, out: np.ndarray) -> None:
        """Warp one image. All three arrays must be contiguous.

        Args:
            image: The source, (height, width, channels).
            inverse: The matrix (2, 3) from an output pixel's (x, y, 1) to its place in the source.
            out: The array to fill.
        """
        if image.nbytes in _WORTH_FETCHING:  # in order, as the CPU cannot foresee a slanting path
            image.reshape(-1).view(np.uint8)[::_LINE_BYTES].max()
        if self.filter == _NEAREST:
            fill = _pixel(self.fill, image.shape[2], image.dtype)
            _nearest(len(fill))(image.view(np.uint8), inverse, fill, out.view(np.uint8))
            return
        function, size = opencv().warpAffine, (out.shape[1], out.shape[0])
        options = self.filter | _INVERSE_MAP, 0, (*self.fill, self.fill[0])
        on_any_image(lambda source, to: function(source, inverse, size, to, *options), image, out)

    def warp_all(self, images: np.ndarray, inverses: np.ndarray, sizes: np.ndarray) -> Column:
        """Warp a block of images.

        Args:
            images: The sources, (images, height, width, channels).
            inverses: The matrix that ``warp`` takes for each image, or one for all.
            sizes: The height and width of each result, or one pair for all.
        """
        count, channels = len(images), images.shape[3]
        out: np.ndarray | list[np.ndarray]
        if (sizes == sizes[0]).all():
            out = slots.empty((count, *sizes[0].tolist(), channels), images.dtype)
        else:
            out = [np.empty((*size, channels), images.dtype) for size in sizes.tolist()]
        for row in zip(images, np.resize(inverses, (count, 2, 3)), out, strict=True):
            self.warp(*row)
        return out


class _Affine(Warping):
    @abstractmethod
    def maps(self, draws: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrices and the new sizes that ``warp_all`` takes.

        Args:
            draws: The source of each image's random numbers.
            sizes: The height and width of each image, or one pair for all.
        """

    def images(self, draws: Draws, images: np.ndarray) -> Column:
        return self.warp_all(images, *self.maps(draws, np.array([images.shape[1:3]])))

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        return [Motion.warping(*self.maps(draws, sizes))]


class _Rotation(_Affine):
    def __init__(
        self, resample: Inter | str, expand: bool, center: Sequence[float] | None, fill_value: Size
    ) -> None:
        super().__init__(resample, fill_value)
        self.expand = checks.flag("expand", expand)
        self.centre = None if center is None else _pair("center", center)

    @abstractmethod
    def angles(self, draws: Draws) -> np.ndarray:
        """Return the degrees to turn anticlockwise: one for each image, or one for all.

        Args:
            draws: The source of each image's random numbers.
        """

    def maps(self, draws: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        degrees, (height, width) = self.angles(draws), sizes.T
        centre = middle(height, width)
        if not self.expand:
            return inverse_maps(self.centre or centre, -degrees), sizes
        cos, sin = np.abs([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
        extents = np.array([height * cos + width * sin, width * cos + height * sin])
        shift = (extents[1] - width) / 2, (extents[0] - height) / 2
        return inverse_maps(centre, -degrees, shift), np.rint(extents.T).astype(int)


def _pair(name: str, value: object, most: float = 1e30) -> tuple[float, ...]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (x, y), but it is {value!r}")
    return tuple(checks.number(name, item, -most, most) for item in value)


def _either_way(name: str, value: Range) -> tuple[float, float]:
    if isinstance(value, list | tuple):
        return interval(name, value)
    return -checks.number(name, value, 0, 1e30), value  # type: ignore[return-value]


class Rotate(_Rotation):
    """Turns an image anticlockwise by a fixed angle.

    Args:
        degrees: The angle. A negative one turns clockwise.
        resample: The filter: any ``Inter`` but ``ANTIALIAS``.
        expand: Whether the result grows to hold the whole image. If not, it keeps its size and the
            corners are cut off.
        center: The point (x, y) to turn about, in pixels from the top left. None means the middle.
            It makes no difference with ``expand``.
        fill_value: The colour of what comes into view: a level from 0 to 255, or (red, green,
            blue).

    Example:
        >>> vision.Rotate(90, expand=True)(np.uint8([[1, 2, 3], [4, 5, 6]])).tolist()
        [[3, 6], [2, 5], [1, 4]]
    """

    saved_names: ClassVar = {"degree": "degrees"}

    def __init__(
        self,
        degrees: float,
        resample: Inter | str = Inter.NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill_value: Size = 0,
    ) -> None:
        super().__init__(resample, expand, center, fill_value)
        self.degrees = checks.number("degrees", degrees, -1e30, 1e30)

    def angles(self, draws: Draws) -> np.ndarray:
        return np.array([self.degrees])


class RandomRotation(_Rotation):
    """Turns an image anticlockwise by a random angle.

    Args:
        degrees: The range (least, most) to draw the angle from. One number means up to that far
            either way.
        resample: The filter: any ``Inter`` but ``ANTIALIAS``.
        expand: Whether the result grows to hold the whole image. If not, it keeps its size and the
            corners are cut off.
        center: The point (x, y) to turn about, in pixels from the top left. None means the middle.
            It makes no difference with ``expand``.
        fill_value: The colour of what comes into view: a level from 0 to 255, or (red, green,
            blue).

    Example:
        >>> vision.RandomRotation((170, 190))(np.uint8([[1, 2], [3, 4]])).tolist()
        [[4, 3], [2, 1]]
    """

    random = True

    def __init__(
        self,
        degrees: Range,
        resample: Inter | str = Inter.NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill_value: Size = 0,
    ) -> None:
        super().__init__(resample, expand, center, fill_value)
        self.degrees = _either_way("degrees", degrees)

    def angles(self, draws: Draws) -> np.ndarray:
        return draws.uniform(*self.degrees)


class RandomAffine(_Affine):
    """Shears, scales, turns and then shifts an image by random amounts. It keeps its size.

    Args:
        degrees: The range (least, most) of the clockwise angle. One number means up to that far
            either way.
        translate: The range of the shift, in shares of the width and height from -1 to 1: (least x,
            most x) or (least x, most x, least y, most y). Unlike in torchvision, two numbers shift
            along x alone. None means no shift.
        scale: The range (least, most) of the factor, which is above 0. None means 1.
        shear: The range of the shear in degrees: (least x, most x) or (least x, most x, least y,
            most y). One number means up to that far either way along x. None means no shear.
        resample: The filter: any ``Inter`` but ``ANTIALIAS``.
        fill_value: The colour of what comes into view: a level from 0 to 255, or (red, green,
            blue).

    Example:
        >>> right = vision.RandomAffine(0, translate=(0.2, 0.3))
        >>> right(np.uint8([[1, 2, 3, 4]])).tolist()
        [[0, 1, 2, 3]]
    """

    random = True
    saved_names: ClassVar = {f"{name}_range": name for name in ("translate", "scale", "shear")}
    saved_names |= {"shear_ranges": "shear", "scale_": "scale"}

    def __init__(
        self,
        degrees: Range,
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: Range | None = None,
        resample: Inter | str = Inter.NEAREST,
        fill_value: Size = 0,
    ) -> None:
        super().__init__(resample, fill_value)
        if shear is not None and not isinstance(shear, list | tuple):
            shear = _either_way("shear", shear)
        self.ranges = [
            _either_way("degrees", degrees),
            *_along_both("translate", translate, 1),
            interval("scale", (1, 1) if scale is None else scale, 1e-6),
            *_along_both("shear", shear, 180),
        ]

    def maps(self, draws: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        height, width = sizes.T
        degrees, x, y, scale, *shear = (
            draws.uniform(low, high) if low < high else low for low, high in self.ranges
        )
        shift = x * width, y * height
        inverses = inverse_maps(
            middle(height, width), degrees, shift, scale, np.broadcast_arrays(*shear)
        )
        return inverses, sizes


def _along_both(name: str, value: object, most: float) -> list[tuple[float, float]]:
    value = (0, 0) if value is None else value
    if not isinstance(value, list | tuple) or len(value) not in (2, 4):
        raise TypeError(f"{name} must be 2 or 4 numbers, but it is {value!r}")
    return [interval(name, pair or (0, 0), -most, most) for pair in (value[:2], value[2:])]


class Affine(RandomAffine):
    """Shears, scales, turns and then shifts an image by fixed amounts. It keeps its size.

    Args:
        degrees: The clockwise angle, about the middle.
        translate: The shift (right, down), in shares of the width and height from -1 to 1.
        scale: The factor to enlarge by, above 0.
        shear: The shear in degrees, from -180 to 180: (x, y), or one number for x alone.
        resample: The filter: any ``Inter`` but ``ANTIALIAS``.
        fill_value: The colour of what comes into view: a level from 0 to 255, or (red, green,
            blue).

    Example:
        >>> vision.Affine(0, (0.5, 0), 1, 0, fill_value=9)(np.uint8([[1, 2, 3, 4]])).tolist()
        [[9, 9, 1, 2]]
    """

    random = False

    def __init__(
        self,
        degrees: float,
        translate: Sequence[float],
        scale: float,
        shear: Range,
        resample: Inter | str = Inter.NEAREST,
        fill_value: Size = 0,
    ) -> None:
        x, y = _pair("translate", translate, 1)
        across, down = _pair("shear", shear if isinstance(shear, list | tuple) else (shear, 0))
        ranges = (degrees, degrees), (x, x, y, y), (scale, scale), (across, across, down, down)
        super().__init__(*ranges, resample, fill_value)


class _Projecting(Warping):
    @abstractmethod
    def corners(self, draws: Draws, sizes: np.ndarray) -> np.ndarray:
        """Return an array (images, 2, 4, 2): four points (x, y) of the source, and where they go.

        Args:
            draws: The source of each image's random numbers.
            sizes: The height and width of each image, or one pair for all.
        """

    def _inverses(self, draws: Draws, sizes: np.ndarray) -> list[np.ndarray | None]:
        """The matrix from each result's pixels to its source's, or None if nothing moves."""
        # A pixel's middle lies half a step from its corner.
        points = self.corners(draws, sizes).astype(np.float32) - 0.5
        solve = opencv().getPerspectiveTransform
        return [None if (starts == ends).all() else solve(ends, starts) for starts, ends in points]

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        inverses = [np.eye(3) if each is None else each for each in self._inverses(draws, sizes)]
        return [Motion.warping(np.array(inverses), sizes)]

    def images(self, draws: Draws, images: np.ndarray) -> np.ndarray:
        cv2, (height, width) = opencv(), images.shape[1:3]
        options = self.filter | _INVERSE_MAP, 0, (*self.fill, self.fill[0])

        def project(inverse: np.ndarray, source: np.ndarray, to: np.ndarray | None) -> np.ndarray:
            return cv2.warpPerspective(source, inverse, (width, height), to, *options)

        def pick(image: np.ndarray, inverse: np.ndarray) -> np.ndarray:
            """OpenCV would round 64-bit ids, so it moves their places instead."""
            places = np.arange(height * width, dtype=np.float64).reshape(height, width)
            found = cv2.warpPerspective(places, inverse, (width, height), None, *options[:2], -1)
            fill = np.resize(self.fill, (1, image.shape[2])).astype(image.dtype)
            return np.vstack([image.reshape(height * width, -1), fill])[found.astype(np.int64)]

        are_ids = self.filter == _NEAREST and images.dtype in (np.int64, np.uint64)
        out = slots.empty(images.shape, images.dtype)
        inverses = self._inverses(draws, np.array([[height, width]]))
        for image, inverse, target in zip(images, inverses, out, strict=True):
            if inverse is None:
                target[...] = image
            elif are_ids:
                target[...] = pick(image, inverse)
            else:
                on_any_image(functools.partial(project, inverse), image, target)
        return out


class Perspective(_Projecting):
    """Warps an image so that four points move to four others. What comes into view is black.

    Args:
        start_points: Four points (x, y), in pixels from the image's top left corner.
        end_points: Where each of them goes. The image keeps its size.
        interpolation: The filter: any ``Inter`` but ``ANTIALIAS``.

    Example:
        >>> corners, mirrored = [(0, 0), (2, 0), (2, 2), (0, 2)], [(2, 0), (0, 0), (0, 2), (2, 2)]
        >>> vision.Perspective(corners, mirrored)(np.uint8([[1, 2], [3, 4]])).tolist()
        [[2, 1], [4, 3]]
    """

    def __init__(
        self,
        start_points: Sequence[Sequence[int]],
        end_points: Sequence[Sequence[int]],
        interpolation: Inter | str = Inter.BILINEAR,
    ) -> None:
        super().__init__(interpolation, 0)
        given = {"start_points": start_points, "end_points": end_points}
        for name, points in given.items():
            if not isinstance(points, list | tuple) or len(points) != 4:
                raise TypeError(f"{name} must be four points (x, y), but it is {points!r}")
        self.points = np.array([[_pair(name, point) for point in given[name]] for name in given])

    def corners(self, draws: Draws, sizes: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.points, (len(draws), 2, 4, 2))


class RandomPerspective(_Projecting):
    """Warps an image by moving each corner a random way inwards. What comes into view is black.

    Args:
        distortion_scale: The most that a corner moves along each axis, as a share from 0 to 1 of
            its way to the middle.
        prob: The probability, from 0 to 1, that an image is changed.
        interpolation: The filter: any ``Inter`` but ``ANTIALIAS``.

    Example:
        >>> vision.RandomPerspective(0.3, prob=1)(np.zeros((32, 48, 3), np.uint8)).shape
        (32, 48, 3)
    """

    random = True

    def __init__(
        self,
        distortion_scale: float = 0.5,
        prob: float = 0.5,
        interpolation: Inter | str = Inter.BICUBIC,
    ) -> None:
        super().__init__(interpolation, 0)
        self.scale = checks.number("distortion_scale", distortion_scale, 0, 1)
        self.prob = checks.number("prob", prob, 0, 1)

    def corners(self, draws: Draws, sizes: np.ndarray) -> np.ndarray:
        sides, size = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]), sizes[:, None, ::-1]
        shares = uniforms(draws, 8).T.reshape(-1, 4, 2) * draws.chance(self.prob)[:, None, None]
        ends = (sides + (0.5 - sides) * shares * self.scale) * size
        return np.stack(np.broadcast_arrays(sides * size, ends), axis=1)
