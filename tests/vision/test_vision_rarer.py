"""AutoAugment, perspective and other less common transforms, beside torchvision and NumPy."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image
from test_vision_geometry import inline, mapped, noise  # noqa: F401

import mploader as ml
from mploader import vision
from mploader.randomness.draws import Draws
from mploader.vision.policies import STEPS

torchvision = pytest.importorskip("torchvision")
functional = torchvision.transforms.functional
THEIR_STEPS = "ShearX ShearY TranslateX TranslateY Rotate Brightness Color Contrast Sharpness"
THEIR_STEPS = f"{THEIR_STEPS} Posterize Solarize AutoContrast Equalize Invert"


@pytest.mark.parametrize("policy", vision.AutoAugmentPolicy)
def test_autoaugment_draws_the_published_steps_as_often_as_it_should(policy):
    theirs = torchvision.transforms.AutoAugment(
        torchvision.transforms.AutoAugmentPolicy[policy.name]
    )
    draws = Draws(np.arange(400_000).reshape(-1, 2), 0)
    for turn, (steps, magnitudes) in enumerate(vision.AutoAugment(policy).choices(draws)):
        expected = Counter()
        for name, chance, magnitude in (pair[turn] for pair in theirs.policies):
            expected[THEIR_STEPS.split().index(name), magnitude or 0] += chance / 25
        run = steps != STEPS.index("none")
        found = Counter(zip(steps[run].tolist(), magnitudes[run].tolist(), strict=True))
        shares = {step: count / len(draws) for step, count in found.items()}
        assert shares == pytest.approx(dict(+expected), abs=0.004)


def test_autoaugment_runs_both_steps_of_a_pair():
    step, image = vision.AutoAugment(), noise(8, 9, 3)
    step.pairs = np.array([[[STEPS.index("invert"), 10, 0], [STEPS.index("posterize"), 10, 9]]])
    assert np.array_equal(step(image), ~image & 0xF0)


def test_perspective_is_pillows():
    image = np.asarray(Image.fromarray(noise(6, 8, 3)).resize((64, 48)))
    points = [[0, 0], [63, 0], [63, 47], [0, 47]], [[5, 3], [60, 8], [55, 44], [2, 40]]
    expected = np.asarray(functional.perspective(Image.fromarray(image), *points))
    found = vision.Perspective(*points)(image)
    assert np.abs(found.astype(int) - expected)[10:38, 8:52].max() <= 2
    assert not found[0, 0].any()


def test_random_perspective_draws_corners_in_and_a_mask_follows():
    white = np.full((200, 40, 60, 3), 255, np.uint8)
    step = vision.WithMask([vision.RandomPerspective(0.5, 0.7, vision.Inter.NEAREST)], 0)
    images, masks = map(np.array, mapped(step, white, white[..., 0]))
    assert np.array_equal(images[..., 0], masks)
    assert masks[:, 10:30, 15:45].all()
    assert 0.2 < masks.all(axis=(1, 2)).mean() < 0.4


@pytest.mark.parametrize("vertical", [False, True])
def test_ten_crop_is_torchvisions(vertical):
    image = noise(10, 14, 3)
    expected = functional.ten_crop(Image.fromarray(image), (4, 6), vertical)
    assert np.array_equal(vision.TenCrop((4, 6), vertical)(image), expected)


def test_pad_to_size_erase_and_normalize_pad():
    image = noise(4, 5, 3)
    assert np.array_equal(vision.PadToSize((7, 8))(image), np.pad(image, [(1, 2), (1, 2), (0, 0)]))
    padded = vision.PadToSize(8, (3, 0), padding_mode=vision.Border.EDGE)(image)
    assert np.array_equal(padded, np.pad(image, [(3, 1), (0, 3), (0, 0)], "edge"))
    with pytest.raises(ValueError, match="4 x 5 does not fit"):
        vision.PadToSize(4)(image)

    erased = image.copy()
    erased[1:3, 2:] = 7, 8, 9
    assert np.array_equal(vision.Erase(1, 2, 2, 9, (7, 8, 9))(image), erased)

    expected = np.dstack([(image - [1, 2, 3]) / 4, np.zeros((4, 5))]).astype(np.float16)
    found = vision.NormalizePad([1, 2, 3], [4, 4, 4], "float16")(image)
    assert found.dtype == np.float16 and np.array_equal(found, expected)
    planar = vision.NormalizePad([1, 2, 3], [4, 4, 4], is_hwc=False)(image.transpose(2, 0, 1))
    assert np.array_equal(planar, expected.transpose(2, 0, 1))
    assert vision.ToType("int16")(image).dtype == np.int16


def test_random_lighting_spreads_along_imagenets_colours():
    (images,) = mapped(vision.RandomLighting(0.5), np.full((3000, 2, 2, 3), 128, np.uint8))
    shifts = np.array(images)[:, 0, 0] - 128.0
    assert np.abs(shifts.mean(axis=0)).max() < 1
    spreads = np.sqrt(np.linalg.eigvalsh(np.cov(shifts.T)))
    assert spreads == pytest.approx(np.array([1.148, 4.794, 55.46]) / 2, rel=0.06, abs=0.1)


def test_they_survive_json():
    steps = [vision.AutoAugment("svhn"), vision.RandomPerspective(), vision.Erase(0, 0, 2, 2)]
    steps += [vision.RandomLighting(), vision.PadToSize(12), vision.NormalizePad([0], [1])]
    rows = ml.NumpySlicesDataset({"image": noise(20, 8, 8, 3)}).map(steps)
    assert np.array_equal(list(ml.deserialize(ml.serialize(rows))), list(rows))
