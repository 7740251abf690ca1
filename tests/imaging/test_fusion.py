"""The fused pass against plain NumPy, one image and one step at a time."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest
from cifar_files import write_cifar
from conftest import ROOT

import mploader as ml
from mploader import transforms, vision
from mploader.randomness.draws import Draws, mix

MODES = ["constant", "edge", "reflect", "symmetric"]


def padded(image, margin, mode, fill):
    widths = [(margin, margin)] * 2 + [(0, 0)] * (image.ndim - 2)
    return np.pad(image, widths, mode, **({"constant_values": fill} if mode == "constant" else {}))


def random_framing(rng, height, width):
    """A transform, every result that it may give for an image, and the size after it."""
    kind = rng.integers(4)
    if kind == 0:
        return vision.RandomHorizontalFlip(), lambda x: [x, x[:, ::-1]], height, width
    if kind == 1:
        return vision.RandomVerticalFlip(), lambda x: [x, x[::-1]], height, width
    margin, mode, fill = int(rng.integers(3)), MODES[rng.integers(4)], int(rng.choice([0, 9]))
    if kind == 2:
        pad = vision.Pad(margin, fill, mode)
        return (
            pad,
            lambda x: [padded(x, margin, mode, fill)],
            height + 2 * margin,
            width + 2 * margin,
        )
    slack = rng.integers(3, size=2).tolist()
    h, w = max(height + 2 * margin - slack[0], 1), max(width + 2 * margin - slack[1], 1)

    def crops(image):
        image = padded(image, margin, mode, fill)
        corners = itertools.product(range(len(image) - h + 1), range(image.shape[1] - w + 1))
        return [image[y : y + h, x : x + w] for y, x in corners]

    return vision.RandomCrop((h, w), margin, False, fill, mode), crops, h, w


def value_steps(names, channels):
    mean, std = np.float32([120.5, 3, 77, 1][:channels]), np.float32([61.3, 3, 255, 7][:channels])
    known = {
        "rescale": (
            vision.Rescale(1 / 255, -0.25),
            lambda x: x.astype("f4") * np.float32(1 / 255) - 0.25,
        ),
        "normalize": (vision.Normalize(mean, std), lambda x: (x.astype("f4") - mean) * (1 / std)),
    }
    return [
        known.get(name) or (transforms.TypeCast(name), lambda x, t=name: x.astype(t))
        for name in names
    ]


# Each of these compiles kernels of its own, so they are chosen and not drawn.
@pytest.mark.parametrize(
    ("dtype", "channels", "values", "chw"),
    [
        ("uint8", 3, ["normalize"], True),
        ("uint8", 3, [], False),
        ("uint8", 1, ["rescale", "normalize", "float16"], False),
        ("int16", 4, ["normalize", "int32"], False),
        ("float32", 2, ["normalize", "float64"], True),
        ("uint8", 5, ["rescale"], True),
        ("float16", 3, ["normalize"], False),
    ],
    ids=str,
)
def test_any_order_of_steps_equals_numpy_bit_for_bit(dtype, channels, values, chw):
    rng = np.random.default_rng(channels)
    for trial in range(25):
        height, width = int(rng.integers(1, 20)), int(rng.choice([1, 5, 16, 17, 32, 47, 64]))
        images = rng.integers(0, 256, (6, height, width, channels)).astype(dtype)
        steps = []
        for _ in range(rng.integers(4)):
            transform, results, height, width = random_framing(rng, height, width)
            steps.append((transform, results))
        places = (
            np.sort(rng.integers(len(steps) + 1, size=len(values)))[::-1]
            if trial % 2
            else [len(steps)] * len(values)
        )
        for place, (transform, result) in zip(
            places, value_steps(values, min(channels, 4))[::-1], strict=True
        ):
            steps.insert(place, (transform, lambda x, result=result: [result(x)]))
        if chw:
            steps.append((vision.HWC2CHW(), lambda x: [x.transpose(2, 0, 1)]))
        if not steps:
            continue
        dataset = ml.NumpySlicesDataset(images, shuffle=False, num_parallel_workers=0)
        for image, (actual,) in zip(images, dataset.map([step for step, _ in steps]), strict=True):
            possible = [image]
            for _, results in steps:
                possible = [result for before in possible for result in results(before)]
            assert actual.dtype == possible[0].dtype
            assert any(np.array_equal(actual, result) for result in possible), steps


def test_fused_and_unfused_give_the_same_bytes(tmp_path):
    write_cifar(tmp_path, {"data_batch_1.bin": 40, "data_batch_2.bin": 33})
    steps = [
        vision.RandomHorizontalFlip(),
        vision.RandomCrop(32, 4),
        vision.Normalize([1, 2, 3], [4, 5, 6]),
        vision.HWC2CHW(),
    ]

    def batches(between):
        ml.config.set_seed(1)
        dataset = ml.Cifar10Dataset(tmp_path, num_parallel_workers=0)
        for step in steps:
            dataset = dataset.map(step, "image").map(lambda x: x, between)
        return [image.tobytes() for image, _ in dataset.batch(16)]

    assert batches("label") == batches("image")


def test_normalize_is_within_rounding_of_a_division_for_every_byte():
    rng = np.random.default_rng(0)
    image = np.arange(256 * 3).reshape(16, 16, 3).astype(np.uint8)
    for mean, std in zip(
        rng.uniform(0, 255, (300, 3)), np.exp(rng.uniform(-6, 6, (300, 3))), strict=True
    ):
        expected = (image - mean.astype("f4")) / std.astype("f4")
        actual = transforms.Compose([vision.Normalize(mean, std), vision.HWC2CHW()])(image)
        np.testing.assert_array_max_ulp(actual, expected.transpose(2, 0, 1), 2)


def test_half_precision_rounds_as_numpy_does():
    values = np.random.default_rng(0).integers(0, 2**32, (256, 256), np.uint32).view(np.float32)
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype("f4")
    values.flat[: len(halves) - 1] = (halves[1:] + halves[:-1]) / 2  # every tie
    actual = transforms.Compose([vision.VerticalFlip(), transforms.TypeCast("float16")])(values)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(actual, values[::-1].astype(np.float16), strict=True)


def test_crops_and_flips_are_uniform_and_independent():
    grid = np.arange(9, dtype=np.uint8).reshape(1, 3, 3, 1).repeat(3, axis=3)
    steps = [vision.RandomCrop(2), vision.RandomHorizontalFlip(0.25)]
    ml.config.set_seed(0)
    dataset = ml.NumpySlicesDataset(grid.repeat(16_000, axis=0)).map(steps).batch(16_000)
    (images,) = next(iter(dataset))
    outcomes, counts = np.unique(images[:, 0, :, 0], axis=0, return_counts=True)
    expected = np.where(outcomes[:, 0] < outcomes[:, 1], 3000, 1000)
    assert len(outcomes) == 8
    assert ((counts - expected) ** 2 / expected).sum() < 24.3  # chi-square, 7 degrees, p = 0.001


def test_draws_of_neighbouring_keys_are_uncorrelated():
    draws = Draws(np.arange(40_000).repeat(2).reshape(-1, 2), mix(1))
    first, second = draws.uniform(), draws.uniform()
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:]]) - np.eye(3)).max() < 0.02


def test_images_of_different_sizes_and_whole_batches_take_the_same_transforms():
    images = [
        np.random.default_rng(n).integers(0, 256, (4 + n % 2, 5, 3), np.uint8) for n in range(4)
    ]
    steps = [vision.HorizontalFlip(), vision.Normalize([1, 2, 3], [2, 2, 2]), vision.HWC2CHW()]
    expected = [
        ((image[:, ::-1] - np.float32([1, 2, 3])) / 2).transpose(2, 0, 1) for image in images
    ]
    for (actual,), wanted in zip(
        ml.NumpySlicesDataset(images, shuffle=False).map(steps), expected, strict=True
    ):
        np.testing.assert_array_equal(actual, wanted, strict=True)
    batched = ml.NumpySlicesDataset(images[::2], shuffle=False).batch(2).map(steps)
    np.testing.assert_array_equal(next(iter(batched))[0], expected[::2])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (vision.RandomCrop(9), "needs 9 x 9 pixels, but the image has 4 x 4"),
        (vision.Normalize([1, 2], [1, 2]), r"2 means, but an image of shape \(4, 4, 3\)"),
    ],
)
def test_an_image_that_does_not_fit_is_an_error(transform, message):
    with pytest.raises(ValueError, match=message):
        list(ml.NumpySlicesDataset(np.zeros((2, 4, 4, 3), np.uint8)).map(transform))


def test_kernels_run_without_avx2_and_with_nowhere_to_cache(tmp_path, run_script):
    package = tmp_path / "site" / "mploader"
    shutil.copytree(ROOT / "mploader", package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in the folder's place stops even root from writing there.
    (package / "kernels" / "__pycache__").touch()
    (tmp_path / "home").touch()
    baseline = subprocess.check_output(["uname", "-m"], text=True).strip() == "x86_64"
    environment = {
        "PYTHONPATH": str(package.parent),
        "HOME": str(tmp_path / "home"),
        "XDG_CACHE_HOME": str(tmp_path / "home"),
        "NUMBA_CPU_NAME": "x86-64" if baseline else "generic",
        "NUMBA_CPU_FEATURES": "",
    }
    source = """
        import numpy as np, mploader
        from mploader import transforms, vision

        image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
        steps = [vision.HorizontalFlip(), vision.Normalize([1, 2, 3], [7, 9, 11]), vision.HWC2CHW()]
        actual = transforms.Compose([*steps, transforms.TypeCast("float16")])(image)
        expected = (image[:, ::-1] - np.float32([1, 2, 3])) / np.float32([7, 9, 11])
        assert np.array_equal(actual, expected.astype("float16").transpose(2, 0, 1))
        print(mploader.kernels.compiler.native.__file__)
    """
    assert run_script(source, env=environment).startswith(str(package))
