import colorsys
import json
from collections import Counter

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import mploader as ml
from mploader import vision
from mploader.vision import ImageBatchFormat, Inter

RNG = np.random.default_rng(0)
IMAGE = RNG.integers([30, 0, 90], [200, 120, 256], (23, 31, 3)).astype(np.uint8)


@pytest.fixture(autouse=True)
def inline(default_settings):
    ml.config.set_seed(0)
    ml.config.set_num_parallel_workers(0)


def many(transform, image=IMAGE, count=1000):
    rows = ml.NumpySlicesDataset({"image": np.broadcast_to(image, (count, *image.shape))})
    return next(iter(rows.map(transform).batch(count)))[0]


def shares(results, *known):
    """How often each of ``known`` occurs. Nothing else may."""
    counts = Counter(result.tobytes() for result in results)
    found = [counts[image.tobytes()] for image in known]
    assert sum(found) == len(results)
    return [count / len(results) for count in found]


def assert_uniform(values, low, high):
    levels = np.linspace(0.02, 0.98, 9)
    expected = low + levels * (high - low)
    assert np.quantile(values, levels) == pytest.approx(expected, abs=(high - low) * 0.06)


@pytest.mark.parametrize(
    ("transform", "pillow", "limit"),
    [
        (vision.Invert(), ImageOps.invert, 0),
        (vision.Posterize(3), lambda i: ImageOps.posterize(i, 3), 0),
        (vision.Solarize(99.5), lambda i: ImageOps.solarize(i, 100), 0),
        (
            vision.Solarize((50, 99)),
            lambda i: i.point(lambda v: 255 - v if 50 <= v < 100 else v),
            0,
        ),
        (vision.AutoContrast(), ImageOps.autocontrast, 1),
        (vision.AutoContrast(7, [30, 255]), lambda i: ImageOps.autocontrast(i, 7, [30, 255]), 1),
        (vision.AdjustBrightness(1.4), lambda i: ImageEnhance.Brightness(i).enhance(1.4), 1),
        (vision.AdjustContrast(1.7), lambda i: ImageEnhance.Contrast(i).enhance(1.7), 1),
        (vision.AdjustSaturation(1.8), lambda i: ImageEnhance.Color(i).enhance(1.8), 2),
        (vision.AdjustSharpness(1.8), lambda i: ImageEnhance.Sharpness(i).enhance(1.8), 1),
        (vision.AdjustGamma(0.6, 0.9), lambda i: i.point(lambda v: 229.5 * (v / 255) ** 0.6), 1),
        (vision.RandomGrayscale(1.0), lambda i: i.convert("L").convert(i.mode), 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_tones_agree_with_pillow(transform, pillow, limit):
    for image in (IMAGE, IMAGE[..., 0], IMAGE[:1, :1], np.full((5, 6, 3), 77, np.uint8)):
        before, result = image.copy(), transform(image)
        assert (result.dtype, result.shape) == (np.uint8, image.shape)
        assert np.abs(result.astype(int) - pillow(Image.fromarray(image))).max() <= limit
        np.testing.assert_array_equal(image, before)


def test_equalize_is_opencvs_for_each_channel():
    for image in (IMAGE, IMAGE[..., :1], np.dstack([IMAGE, IMAGE[..., 0] * 0 + 9]), IMAGE[:1, :2]):
        expected = np.dstack([cv2.equalizeHist(plane.copy()) for plane in image.transpose(2, 0, 1)])
        assert np.abs(vision.Equalize()(image).astype(int) - expected).max() <= 1


def test_hue_turns_the_colour_wheel():
    hsv = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in IMAGE.reshape(-1, 3) / 255])
    expected = np.array([colorsys.hsv_to_rgb((h - 0.3) % 1, s, v) for h, s, v in hsv]) * 255
    assert np.abs(vision.AdjustHue(-0.3)(IMAGE).reshape(-1, 3) - expected).mean() < 1.5


def test_channel_conversions():
    grey = vision.ConvertColor("COLOR_RGB2GRAY")(IMAGE)
    assert np.abs(grey - IMAGE @ [0.299, 0.587, 0.114]).max() < 0.6
    np.testing.assert_array_equal(vision.Grayscale(3)(IMAGE), np.dstack([grey] * 3))
    np.testing.assert_array_equal(
        vision.ConvertColor("COLOR_GRAY2RGB")(grey), np.dstack([grey] * 3)
    )
    np.testing.assert_array_equal(vision.ConvertColor("COLOR_RGB2BGRA")(IMAGE)[..., 2::-1], IMAGE)
    np.testing.assert_array_equal(
        vision.ToTensor()(grey), grey[None] / np.float32(255), strict=True
    )


def test_floats_are_refused_where_their_range_would_be_a_guess():
    with pytest.raises(TypeError, match="before Rescale"):
        vision.RandomColorAdjust(0.4)(IMAGE / 255)


@pytest.mark.parametrize(
    ("sometimes", "always"),
    [
        (vision.RandomInvert(0.3), vision.Invert()),
        (vision.RandomEqualize(0.3), vision.Equalize()),
        (vision.RandomAutoContrast(2, prob=0.3), vision.AutoContrast(2)),
        (vision.RandomAdjustSharpness(2, 0.3), vision.AdjustSharpness(2)),
        (vision.RandomGrayscale(0.3), vision.Grayscale(3)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_chances(sometimes, always):
    assert shares(many(sometimes), always(IMAGE), IMAGE) == pytest.approx([0.3, 0.7], abs=0.05)


def test_random_levels():
    posters = [IMAGE & mask for mask in (0xC0, 0xE0, 0xF0)]
    assert shares(many(vision.RandomPosterize((2, 4))), *posters) == pytest.approx(
        [1 / 3] * 3, abs=0.05
    )
    ramp = np.arange(256, dtype=np.uint8)[None]
    suns = [
        np.where((a <= ramp) & (ramp <= b), ~ramp, ramp) for a, b in [(9, 10), (9, 255), (10, 255)]
    ]
    found = shares(many(vision.RandomSolarize((9, 10)), ramp), *suns)
    assert found == pytest.approx([0.5, 0.25, 0.25], abs=0.05)


@pytest.mark.parametrize(
    ("transform", "none", "low", "high"),
    [
        (vision.RandomColorAdjust(brightness=0.4), vision.AdjustBrightness(0), 0.6, 1.4),
        (vision.RandomColorAdjust(contrast=(0.2, 1)), vision.AdjustContrast(0), 0.2, 1),
        (vision.RandomColorAdjust(saturation=0.5), vision.AdjustSaturation(0), 0.5, 1.5),
        (vision.RandomColor(), vision.AdjustSaturation(0), 0.1, 1.9),
        (vision.RandomSharpness(), vision.AdjustSharpness(0), 0.1, 1.9),
    ],
    ids=lambda value: type(value).__name__,
)
def test_factors_are_uniform(transform, none, low, high):
    image = IMAGE // 3 + 70
    origin = none(image).astype(float)
    way = (image - origin).ravel()
    assert_uniform(
        (many(transform, image) - origin).reshape(1000, -1) @ way / (way @ way), low, high
    )


def test_colour_adjustments_come_in_any_order():
    bright, hue = vision.AdjustBrightness(1.8), vision.AdjustHue(0.1)
    results = many(vision.RandomColorAdjust((1.8, 1.8), hue=(0.1, 0.1)))
    orders = shares(results, bright(hue(IMAGE)), hue(bright(IMAGE)))
    assert orders == pytest.approx([0.5, 0.5], abs=0.05)
    reds = many(vision.RandomColorAdjust(hue=0.2), np.uint8([[[255, 0, 0]]]))[:, 0, 0]
    assert_uniform([(colorsys.rgb_to_hsv(*rgb / 255)[0] + 0.5) % 1 for rgb in reds], 0.3, 0.7)


def test_cutout_centres_a_square_on_any_pixel():
    holes = many(vision.CutOut(5), np.ones((20, 30, 3), np.uint8), 6000) == 0
    assert holes[..., 0].sum(axis=(1, 2)).max() == 25
    down, across = (np.convolve(np.ones(n), np.ones(5), "same") / n for n in (20, 30))
    assert np.abs(holes.mean(axis=(0, 3)) - np.outer(down, across)).max() < 0.012
    assert (vision.CutOut(3, is_hwc=False)(np.ones((3, 9, 9))) == 0).all(axis=0).any()
    with pytest.raises(ValueError, match="is_hwc=False"):
        vision.CutOut(3)(np.ones((3, 9, 9)))


@pytest.mark.parametrize("axis", [0, 2])
def test_random_erasing_fills_one_rectangle(axis):
    image = np.moveaxis(np.zeros((3, 40, 50), np.float32), 0, axis)
    erase = vision.RandomErasing(0.7, (0.05, 0.2), (0.5, 2), (1, 2, 3))
    results = np.moveaxis(many(erase, image), axis + 1, 3)
    hit = results[..., 0] == 1
    np.testing.assert_array_equal(results, hit[..., None] * [1, 2, 3])
    heights, widths = hit.any(axis=2).sum(axis=1), hit.any(axis=1).sum(axis=1)
    np.testing.assert_array_equal(hit.sum(axis=(1, 2)), heights * widths)
    erased = heights > 0
    assert erased.mean() == pytest.approx(0.7, abs=0.05)
    assert_uniform((heights * widths)[erased] / 2000, 0.05, 0.2)
    assert_uniform(np.log2(widths[erased] / heights[erased]), -1, 1)


def test_random_erasing_with_noise_and_in_place():
    image = np.zeros((3, 60, 60), np.float32)
    vision.RandomErasing(1, value="random")(image)
    assert not image.any()
    vision.RandomErasing(1, (0.3, 0.3), value="random", inplace=True)(image)
    assert (image[image != 0].mean(), image[image != 0].std()) == pytest.approx((0, 1), abs=0.08)


def test_uniform_augment_and_subpolicies():
    flips = [vision.Invert(), vision.HorizontalFlip(), vision.VerticalFlip()]
    once = [flip(IMAGE) for flip in flips]
    twice = [flips[index - 1](image) for index, image in enumerate(once)]
    found = shares(many(vision.UniformAugment(flips, 2), count=2000), IMAGE, *once, *twice)
    assert found == pytest.approx([1 / 4] + [1 / 6] * 3 + [1 / 12] * 3, abs=0.03)
    policy = [[(flips[0], 1.0), (flips[1], 0.5)], [(flips[2], 0.2)]]
    found = shares(many(vision.RandomSelectSubpolicy(policy)), once[0], twice[1], once[2], IMAGE)
    assert found == pytest.approx([0.25, 0.25, 0.1, 0.4], abs=0.04)


@pytest.mark.parametrize(
    ("name", "arguments", "magnitudes"),
    [("RandAugment", (1, 9), [9]), ("TrivialAugmentWide", (3,), [0, 1, 2])],
)
def test_policies_give_torchvisions_steps_equally_often(name, arguments, magnitudes):
    module = pytest.importorskip("torchvision.transforms.autoaugment")
    image = cv2.resize(IMAGE[:8, :8], (96, 80))
    size = (31, (80, 96)) if name == "RandAugment" else (3,)
    expected = []
    for step, (amounts, _) in (space := getattr(module, name)()._augmentation_space(*size)).items():
        for amount in amounts[magnitudes].tolist() if amounts.ndim else [0.0] * len(magnitudes):
            for sign in (1, -1 if space[step][1] else 1):
                nearest = module.InterpolationMode.NEAREST
                result = module._apply_op(
                    Image.fromarray(image), step, sign * amount, nearest, None
                )
                expected.append(np.asarray(result, np.float32)[::3, ::3].ravel())
    results = many(getattr(vision, name)(*arguments), image, 1400)[:, ::3, ::3].reshape(1400, -1)
    near = np.array([np.abs(results - known).mean(axis=1) < 3 for known in expected])
    assert near.any(axis=0).all()
    due = [np.mean([np.abs(a - b).mean() < 3 for b in expected]) for a in expected]
    assert near.mean(axis=1) == pytest.approx(due, abs=0.04)


def mixed(transform, images):
    labels = np.eye(8, dtype=np.int32)[np.arange(len(images)) % 8]
    rows = ml.NumpySlicesDataset({"image": images, "label": labels}, shuffle=False).batch(8)
    return map(np.array, zip(*rows.map(transform, ["image", "label"]), strict=True))


@pytest.mark.parametrize("dtype", ["u1", "f4", "f2"])
def test_mixup_blends_images_as_it_blends_labels(dtype):
    eight = RNG.integers(0, 256, (8, 4, 5, 3)).astype(dtype)
    images, labels = mixed(vision.MixUpBatch(), np.tile(eight, (400, 1, 1, 1)))
    assert (images.dtype, labels.dtype) == (dtype, np.float32)
    assert np.abs(images - np.tensordot(labels, eight.astype(float), 1)).max() < 0.51
    assert_uniform(labels[:, 0, 0], 0, 1)
    assert (labels[:, 0, 1:] > 0).mean(axis=0) == pytest.approx([1 / 7] * 7, abs=0.06)


@pytest.mark.parametrize("layout", list(ImageBatchFormat))
def test_cutmix_labels_follow_the_area(layout):
    shape = (3, 20, 30) if layout is ImageBatchFormat.NCHW else (20, 30, 3)
    flat = np.broadcast_to((np.arange(1600) % 8)[:, None, None, None], (1600, *shape))
    images, labels = mixed(vision.CutMixBatch(layout, prob=0.6), flat.astype(np.float32))
    areas = [
        np.bincount(image.astype(int).ravel(), minlength=8) for image in np.concatenate(images)
    ]
    np.testing.assert_allclose(np.concatenate(labels), np.array(areas) / 1800, atol=1e-6)
    assert (labels.max(axis=2) < 1).mean() == pytest.approx(0.6, abs=0.04)
    with pytest.raises(ValueError, match="needs ImageBatchFormat"):
        vision.CutMixBatch(1 - layout)(images[0], labels[0])
    with pytest.raises(ValueError, match="OneHot"):
        vision.CutMixBatch(layout)(images[0], np.arange(8))


RANDOM = [
    vision.RandomCrop(60),
    vision.RandomCrop(90, 3, pad_if_needed=True),
    vision.RandomResizedCrop(20, interpolation=Inter.PILCUBIC),
    vision.RandomResize(20),
    vision.RandomRotation(40, expand=True),
    vision.RandomAffine(20, (-0.1, 0.1), (0.9, 1.1), 5, Inter.BICUBIC),
    vision.RandomColorAdjust(0.4, 0.4, 0.4, 0.1),
    vision.RandomSolarize(),
    vision.RandomGrayscale(0.5),
    vision.RandomErasing(value="random"),
    vision.CutOut(9, 2),
    vision.RandAugment(),
    vision.TrivialAugmentWide(),
    vision.UniformAugment([vision.Equalize(), vision.RandomSharpness(), vision.Resize(80)]),
    vision.RandomSelectSubpolicy([[(vision.RandomColor(), 0.5)], [(vision.Rotate(9), 0.5)]]),
]


@pytest.mark.parametrize("transform", RANDOM, ids=lambda value: type(value).__name__)
def test_a_row_does_not_depend_on_its_block_and_survives_saving(transform):
    images = RNG.integers(0, 256, (12, 80, 90, 3), np.uint8)
    sources = [ml.NumpySlicesDataset({"image": i}, shuffle=False) for i in (images, images[:, 9:])]
    dataset, before = sources[0] + sources[1], images.copy()
    dataset = dataset.shuffle(24).map(transform)

    def rows(pipeline):
        ml.config.set_seed(5)
        return [(image.shape, image.tobytes()) for (image,) in pipeline]

    whole = rows(dataset)
    assert [rows(dataset.skip(n).take(1))[0] for n in range(1, 9)] == whole[1:9]
    assert rows(ml.deserialize(json.loads(json.dumps(ml.serialize(dataset))))) == whole
    assert len(set(whole)) == 24
    np.testing.assert_array_equal(images, before)


def test_frames_of_one_row_share_its_draw():
    clip = np.stack([IMAGE] * 3)
    for transform in (vision.RandomResizedCrop(9), vision.RandomColor(), vision.RandomRotation(50)):
        results = many(transform, clip, 5)
        assert (results == results[:, :1]).all()
        assert (results[0] != results[1]).any()


@pytest.mark.parametrize(
    ("name", "saved", "same"),
    [
        ("Resize", {"interpolation": 1, "size": [9]}, vision.Resize(9, Inter.NEAREST)),
        ("Resize", {"interpolation": 4, "size": [9, 8]}, vision.Resize((9, 8), Inter.PILCUBIC)),
        (
            "Resize",
            {"c_size": [9], "py_size": 9, "implementation": 1, "interpolation": 1},
            vision.Resize(9, Inter.ANTIALIAS),
        ),
        ("Crop", {"coordinates": [2, 1], "size": [3, 4]}, vision.Crop((1, 2), (3, 4))),
        (
            "RandomRotation",
            {"center": [], "degrees": [30.0, 30.0], "fill_value": [0, 0, 0], "resample": 0},
            vision.Rotate(30, Inter.BILINEAR),
        ),
        (
            "RandomSelectSubpolicy",
            {"policy": [[{"prob": 1.0, "tensor_op": {"tensor_op_name": "Invert"}}]]},
            vision.Invert(),
        ),
    ],
)
def test_mindspores_saved_forms_load(tmp_path, name, saved, same):
    (tmp_path / "cats").mkdir()
    Image.fromarray(IMAGE).save(tmp_path / "cats" / "one.png")
    steps = [("Decode", {"rgb": True, "device_target": "CPU"}), (name, saved)]
    node = {
        "op_type": "Map",
        "operations": [{"tensor_op_name": n, "tensor_op_params": p} for n, p in steps],
        "children": [{"op_type": "ImageFolderDataset", "dataset_dir": str(tmp_path)}],
    }
    ((image, _),) = ml.deserialize(node)
    np.testing.assert_array_equal(image, same(IMAGE))
