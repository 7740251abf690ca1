import cv2
import numpy as np
import pytest
from PIL import Image

import mploader as ml
from mploader import transforms, vision
from mploader.vision import Inter

OPENCV = {
    Inter.NEAREST: cv2.INTER_NEAREST,
    Inter.LINEAR: cv2.INTER_LINEAR,
    Inter.CUBIC: cv2.INTER_CUBIC,
    Inter.AREA: cv2.INTER_AREA,
}
PILLOW = {
    Inter.PILNEAREST: Image.Resampling.NEAREST,
    Inter.PILLINEAR: Image.Resampling.BILINEAR,
    Inter.PILCUBIC: Image.Resampling.BICUBIC,
    Inter.ANTIALIAS: Image.Resampling.LANCZOS,
}


@pytest.fixture(autouse=True)
def inline(default_settings):
    ml.config.set_seed(0)
    ml.config.set_num_parallel_workers(0)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def mapped(steps, *columns):
    names = [f"c{number}" for number in range(len(columns))]
    rows = ml.GeneratorDataset(list(zip(*columns, strict=True)), names, shuffle=False)
    return list(zip(*rows.map(steps, names), strict=True))


def places(height, width):
    """Each pixel holds its own row and column."""
    return np.dstack([*np.indices((height, width)), np.full((height, width), 255)]).astype(np.uint8)


def reference(image, height, width, mode):
    if mode in OPENCV:
        return cv2.resize(np.ascontiguousarray(image), (width, height), interpolation=OPENCV[mode])
    across = Image.fromarray(image).resize((width, len(image)), PILLOW[mode])
    return np.asarray(across.resize((width, height), PILLOW[mode]))


def worst(one, other):
    assert one.shape == other.shape
    return np.abs(one.astype(float) - other).max()


@pytest.mark.parametrize("mode", [*OPENCV, *PILLOW], ids=lambda mode: mode.name)
def test_resize_is_within_rounding_of_opencv_or_pillow(mode):
    limit = 0 if "NEAREST" in mode.name else 2 if mode in (Inter.PILCUBIC, Inter.ANTIALIAS) else 1
    for seed in range(150):
        sizes = np.exp(np.random.default_rng(seed).uniform(0, 5.5, 4)).astype(int).tolist()
        image = noise(*sizes[:2], *[(3,), ()][seed % 2], seed=seed)
        result = vision.Resize(sizes[2:], mode)(image)
        assert worst(result, reference(image, *sizes[2:], mode)) <= limit, sizes


@pytest.mark.parametrize("mode", [*OPENCV, *PILLOW], ids=lambda mode: mode.name)
def test_other_dtypes_and_depths_resize_alike(mode):
    image = noise(30, 41, 6) // 2 + 64
    planes = [vision.Resize((17, 33), mode)(plane) for plane in image.transpose(2, 0, 1)]
    for dtype, depth in [("u1", 4), ("u1", 6), ("f4", 3), ("f2", 1), ("u2", 3), ("i8", 2)]:
        result = vision.Resize((17, 33), mode)(image[..., :depth].astype(dtype))
        assert result.dtype == dtype
        assert worst(result, np.dstack(planes[:depth])) <= 1.5


def test_the_portable_kernel_gives_the_same_pixels(run_script, tmp_path):
    image = noise(50, 70, 3)
    np.save(tmp_path / "image.npy", image)
    source = """
        import sys
        import numpy as np
        from mploader import vision
        np.save(sys.argv[1], vision.Resize((19, 45), "pilcubic")(np.load(sys.argv[1])))
    """
    run_script(source, tmp_path / "image.npy", env={"NUMBA_CPU_NAME": "generic"})
    expected = vision.Resize((19, 45), Inter.PILCUBIC)(image)
    np.testing.assert_array_equal(np.load(tmp_path / "image.npy"), expected)


def test_sources_of_any_strides_are_read_where_they_lie():
    images = noise(4, 3, 20, 30).transpose(0, 2, 3, 1)
    for source in (images, images[:, ::-1], np.ascontiguousarray(images)[:, ::-1, 2:]):
        rows = ml.NumpySlicesDataset({"image": source}, shuffle=False)
        ((batch,),) = rows.map(vision.Resize((9, 40))).batch(4)
        assert worst(batch, np.array([reference(i, 9, 40, Inter.LINEAR) for i in source])) <= 1


def test_one_number_is_the_shorter_side_and_later_crops_fuse():
    images = [noise(37, 53, 3), noise(90, 41, 3), noise(20, 20, 3), noise(25, 60)]
    (resized,) = mapped(vision.Resize(20, Inter.PILLINEAR), images)
    assert [image.shape for image in resized] == [(20, 28, 3), (43, 20, 3), (20, 20, 3), (20, 48)]
    (cut,) = mapped([vision.Resize(20, Inter.PILLINEAR), vision.CenterCrop(16)], images)
    for whole, part in zip(resized, cut, strict=True):
        top, left = (whole.shape[0] - 16) // 2, (whole.shape[1] - 16) // 2
        np.testing.assert_array_equal(part, whole[top : top + 16, left : left + 16])


def test_resized_crop_reads_only_its_window():
    image = noise(40, 50, 3)
    result = vision.ResizedCrop(5, 7, 20, 30, (33, 11))(image)
    assert worst(result, reference(image[5:25, 7:37], 33, 11, Inter.LINEAR)) <= 1
    with pytest.raises(ValueError, match="needs 45 x 37 pixels"):
        vision.ResizedCrop(25, 7, 20, 30, 8)(image)


def test_random_resized_crop_draws_windows_as_torchvision_does():
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("torchvision.transforms").RandomResizedCrop
    torch.manual_seed(0)
    blank = torch.zeros(1, 60, 100)
    expected = np.array([theirs.get_params(blank, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    (crops,) = mapped(
        vision.RandomResizedCrop(100, interpolation="nearest"), [places(60, 100)] * 3000
    )
    corners = np.array([[crop[0, 0, :2], crop[-1, -1, :2]] for crop in crops]).astype(int)
    windows = np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0] + 1])
    levels = np.linspace(0.05, 0.95, 10)
    assert worst(np.quantile(windows, levels, axis=0), np.quantile(expected, levels, axis=0)) <= 3


def test_random_resized_crop_falls_back_to_the_middle():
    crop = vision.RandomResizedCrop((4, 8), (1, 1), (2, 2), Inter.NEAREST)
    np.testing.assert_array_equal(crop(places(100, 8)), places(100, 8)[48:52])


def test_random_resize_uses_each_filter_equally():
    image = noise(30, 30, 3)
    known = [vision.Resize(11, mode)(image).tobytes() for mode in OPENCV]
    (results,) = mapped(vision.RandomResize(11), [image] * 800)
    counts = np.bincount([known.index(result.tobytes()) for result in results])
    assert len(counts) == 4
    assert np.abs(counts - 200).max() < 50


def test_five_crop():
    image = places(9, 12)
    corners = [crop[0, 0, :2].tolist() for crop in vision.FiveCrop((5, 4))(image)]
    assert corners == [[0, 0], [0, 8], [4, 0], [4, 8], [2, 4]]


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4"])
@pytest.mark.parametrize("mode", [Inter.NEAREST, Inter.BILINEAR, Inter.BICUBIC])
def test_quarter_turns_are_exact(dtype, mode):
    for shape in [(7, 12, 3), (8, 5), (6, 6, 5)]:
        image = noise(*shape).astype(dtype)
        for turns in range(-1, 4):
            result = vision.Rotate(90 * turns, mode, expand=True)(image)
            assert result.dtype == dtype
            assert worst(result, np.rot90(image, turns)) < 0.01


def test_rotation_agrees_with_pillow():
    image = places(60, 80)
    ours = vision.Rotate(25, center=(20, 30), fill_value=(1, 2, 3))(image)
    theirs = Image.fromarray(image).rotate(25, center=(20.5, 30.5), fillcolor=(1, 2, 3))
    assert (ours != np.asarray(theirs)).any(axis=2).mean() < 0.005


def test_affine_agrees_with_torchvision():
    functional = pytest.importorskip("torchvision.transforms.functional")
    image = places(60, 80)
    ours = vision.Affine(20, (0.1, -0.2), 1.2, (10, -5), fill_value=9)(image)
    theirs = functional.affine(Image.fromarray(image), 20, [8, -12], 1.2, [10, -5], fill=9)
    assert (ours != np.asarray(theirs)).any(axis=2).mean() < 0.005


def fitted_maps(images):
    """For results of ``places(81, 81)``: where the centre came from, and each axis's direction."""
    images = np.array(images)[..., :2].astype(float)
    down, across = images[:, 50, 40] - images[:, 30, 40], images[:, 40, 50] - images[:, 40, 30]
    return images[:, 40, 40] - 40, down / 20, across / 20


def assert_uniform(values, low, high):
    levels = np.linspace(0.02, 0.98, 9)
    assert worst(np.quantile(values, levels), low + levels * (high - low)) < (high - low) * 0.06


def test_random_rotation_and_affine_draw_uniformly():
    image = places(81, 81).astype(np.float32)
    (turned,) = mapped(vision.RandomRotation((-20, 70), Inter.BILINEAR), [image] * 600)
    assert_uniform(np.degrees(np.arctan2(*fitted_maps(turned)[2].T)), -20, 70)

    affine = vision.RandomAffine(0, (0, 0.1, -0.2, 0), (0.8, 1.5), resample=Inter.BILINEAR)
    centre, down, _ = fitted_maps(mapped(affine, [image] * 600)[0])
    assert_uniform(1 / down[:, 0], 0.8, 1.5)
    assert_uniform(-centre[:, 0] / down[:, 0], -16.2, 0)
    assert_uniform(-centre[:, 1] / down[:, 0], 0, 8.1)

    (sheared,) = mapped(vision.RandomAffine(0, shear=15, resample="bilinear"), [image] * 600)
    assert_uniform(np.degrees(np.arctan(fitted_maps(sheared)[1][:, 1])), -15, 15)


def test_gaussian_blur_is_the_stated_convolution():
    image = noise(20, 25, 3)
    expected = np.pad(image.astype(float), [(3, 3), (1, 1), (0, 0)], "reflect")
    for axis, size, sigma in [(1, 3, 0.8), (0, 7, 1.4)]:
        weights = np.exp(-((np.arange(size) - size // 2) ** 2) / (2 * sigma**2))
        windows = np.lib.stride_tricks.sliding_window_view(expected, size, axis)
        expected = windows @ weights / weights.sum()
    assert worst(vision.GaussianBlur((3, 7))(image), expected) <= 1.5
    assert worst(vision.GaussianBlur((3, 7), (0.8, 1.4))(image.astype("f4")), expected) < 0.01


def test_several_columns_share_each_draw():
    images = [noise(20 + n, 30, 3, seed=n) for n in range(30)]
    steps = [vision.RandomCrop(18), vision.RandomHorizontalFlip(), vision.RandomResizedCrop(9)]
    first, second = mapped(steps, images, [image[..., 1] for image in images])
    np.testing.assert_array_equal(np.array(first)[..., 1], second)
    np.testing.assert_array_equal(*vision.RandomRotation(90)(images[0], images[0]))
    with pytest.raises(ValueError, match="one size"):
        vision.RandomCrop(8)(images[0], images[1])


def test_a_mask_follows_its_image_and_keeps_its_classes():
    blocks = np.random.default_rng(0).choice([10, 100, 200], (40, 3, 4))
    masks = blocks.repeat(20, axis=1).repeat(20, axis=2)
    steps = [
        vision.RandomResizedCrop(48),
        transforms.RandomApply([vision.RandomRotation(30, Inter.BILINEAR, fill_value=255)]),
        vision.RandomCrop(44, 4, fill_value=255),
        vision.RandomVerticalFlip(),
        vision.Invert(),
        vision.ToTensor(),
    ]
    images = [np.dstack([mask] * 3).astype(np.uint8) for mask in masks]
    images, moved = map(np.array, mapped(vision.WithMask(steps, fill_value=255), images, masks))
    assert (moved.dtype, np.unique(moved).tolist()) == (masks.dtype, [10, 100, 200, 255])
    assert (np.abs(255 - images[:, 0] * 255 - moved) < 45).mean() > 0.97
    with pytest.raises(TypeError, match="cannot tell"):
        vision.WithMask([lambda image: image])


def test_a_policy_moves_a_mask_but_does_not_recolour_it():
    mask = np.zeros((64, 64), np.int64)
    mask[16:40, 20:50] = 7
    image = np.dstack([mask * 30] * 3).astype(np.uint8)
    images, masks = mapped(vision.WithMask([vision.RandAugment(1)]), [image] * 100, [mask] * 100)
    moved = [pair for pair in zip(images, masks, strict=True) if (pair[1] != mask).any()]
    assert 20 < len(moved) < 55
    for image, mask in moved:
        np.testing.assert_array_equal(image[..., 0], mask * 30)


WITH_BOXES = [
    vision.ResizeWithBBox((90, 50)),
    vision.RandomResizeWithBBox(70),
    vision.RandomCropWithBBox(40),
    vision.RandomCropWithBBox((80, 30), (1, 2, 3, 4), pad_if_needed=True),
    vision.RandomResizedCropWithBBox(50),
    vision.RandomHorizontalFlipWithBBox(),
    vision.RandomVerticalFlipWithBBox(),
]


@pytest.mark.parametrize("transform", WITH_BOXES, ids=repr)
def test_boxes_and_their_labels_stay_on_their_objects(transform):
    rng, images, tables = np.random.default_rng(0), [], []
    for number in range(60):
        images.append(np.zeros((60 + number % 3, 80, 3), np.uint8))
        tables.append(rng.integers([0, 0, 8, 8], [60, 40, 20, 20], (number % 4, 4)))
        for channel, (x, y, width, height) in enumerate(tables[-1]):
            images[-1][y : y + height, x : x + width, channel] = 255
    labels = [np.arange(len(boxes)) for boxes in tables]
    for image, boxes, kept in zip(*mapped(transform, images, tables, labels), strict=True):
        assert set(np.flatnonzero(image.max(axis=(0, 1)) > 200)) <= set(kept)
        for (x, y, width, height), channel in zip(boxes, kept, strict=True):
            ys, xs = np.nonzero(image[..., channel] > 127)
            if min(width, height) > 2:
                found = np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
                assert worst(found, np.array([x, y, x + width, y + height])) <= 1.01


def test_a_box_is_dropped_only_with_its_label():
    crop, image = vision.RandomResizedCropWithBBox(10, (1, 1), (1, 1)), noise(10, 50, 3)
    boxes = np.float32([[0, 0, 5, 5, 7], [18, 2, 5, 5, 8]])
    assert crop(image, boxes)[1].tolist() == [[0, 2, 3, 5, 8]]
    assert crop(image, boxes[:, :4])[1].tolist() == [[0, 0, 0, 0], [0, 2, 3, 5]]
    with pytest.raises(ValueError, match="an entry for each"):
        crop(image, boxes, [1, 2, 3])


def test_bounding_box_augment_changes_a_share_of_the_boxes_and_nothing_else():
    boxes = np.float32([[1, 2, 4, 3], [10, 8, 30, 4]])
    steps = vision.BoundingBoxAugment(transforms.Compose([vision.Resize(9), vision.Invert()]), 0.3)
    images, same = mapped(steps, [np.zeros((12, 16, 3), np.uint8)] * 600, [boxes] * 600)
    images = np.array(images)
    first, second = images[:, 2, 1, 0] == 255, images[:, 8, 10, 0] == 255
    expected = np.zeros_like(images)
    expected[first, 2:5, 1:5] = expected[second, 8:, 10:] = 255
    np.testing.assert_array_equal(images, expected)
    np.testing.assert_array_equal(same[0], boxes)
    assert (
        worst(np.mean([first, second, first & second], axis=1), np.array([0.3, 0.3, 0.09])) < 0.06
    )
