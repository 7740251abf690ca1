"""Transforms act on the right axes and on the right columns, or are refused."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import mploader as ml
from mploader import transforms, vision

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (4, 12, 16, 3), np.uint8)
PLANES = IMAGES.transpose(0, 3, 1, 2)
VARIED = [RNG.integers(0, 256, (12 + n, 16 - n, 3), np.uint8) for n in range(4)]
FLIP = vision.HorizontalFlip()
SCALED = PLANES / np.float32(255)


def source(*columns, names="x"):
    ml.config.set_seed(3)
    rows = list(zip(*columns, strict=True))
    return ml.GeneratorDataset(rows, names.split(), shuffle=False, num_parallel_workers=0)


def column(dataset, number=0):
    return [row[number] for row in dataset]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


STEPS = [
    vision.RandomHorizontalFlip(),
    vision.VerticalFlip(),
    vision.RandomCrop(9, 2, fill_value=(1, 2, 3)),
    vision.CenterCrop(7),
    vision.Resize((5, 9)),
    vision.RandomResizedCrop(6),
    vision.RandomRotation(30, expand=True),
    vision.GaussianBlur(3),
    vision.RandomColorAdjust(0.4, 0.4, 0.4, 0.1),
    vision.RandAugment(),
    vision.Grayscale(),
    vision.Normalize([1, 2, 3], [4, 5, 6]),
    vision.NormalizePad([1, 2, 3], [4, 5, 6]),
    vision.RandomErasing(1.0, value=(1, 2, 3)),
    vision.CutOut(4),
    vision.Erase(1, 2, 3, 4),
    transforms.RandomOrder([FLIP, vision.Pad(1)]),
]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_a_step_after_the_channels_have_moved_gives_the_same_image(step):
    for images in IMAGES, VARIED:
        last = column(source(images).map([vision.ToNumpy(), step]))
        first = column(source(images).map([vision.HWC2CHW(), step]))
        assert_same(first, [image.transpose(2, 0, 1) for image in last])


@pytest.mark.parametrize(
    "between",
    [
        lambda rows: rows,
        lambda rows: rows.rename("x", "y").project("y"),
        lambda rows: rows.cache(),
        lambda rows: rows.take(2) + rows.skip(2),
        lambda rows: rows.zip(source(range(4), names="n")),
        lambda rows: rows.filter(lambda x: True).map(transforms.TypeCast("f4")),
        lambda rows: rows.map(lambda x: x + 0, num_parallel_workers=2),
        lambda rows: rows.map(transforms.Duplicate(), "x", ["a", "b"]).project("b"),
    ],
)
def test_the_layout_is_known_in_a_later_map(between):
    rows = between(source(IMAGES).map(vision.ToTensor()))
    assert_same(column(rows.map(FLIP)), SCALED[..., ::-1])
    assert_same(column(rows.batch(4).map(FLIP)), [SCALED[..., ::-1]])


def test_the_layout_is_known_whatever_the_shape():
    cubes = RNG.random((2, 6, 6, 6), np.float32)
    steps = [vision.HWC2CHW(), vision.HWC2CHW(), FLIP]
    expected = cubes.transpose(0, 3, 1, 2)[..., ::-1]
    assert_same(column(source(cubes).map(steps)), expected)
    assert_same(map(transforms.Compose(steps), cubes), expected)
    with pytest.raises(ValueError, match="cannot tell where"):
        list(source(cubes).map([vision.HWC2CHW(), np.copy, FLIP]))


def test_rows_of_either_layout_are_each_flipped_sideways():
    sometimes = transforms.RandomApply([vision.HWC2CHW()])
    rows = column(source([IMAGES[0]] * 16).map([sometimes, FLIP]))
    assert {row.shape for row in rows} == {(3, 12, 16), (12, 16, 3)}
    assert_same(rows, [PLANES[0, ..., ::-1] if len(r) == 3 else IMAGES[0, :, ::-1] for r in rows])


def test_five_crops_clips_and_grey_batches_keep_their_axes():
    five = source(IMAGES).map([vision.HWC2CHW(), vision.FiveCrop(5)], "x", list("abcde"))
    assert_same(column(five, 1), PLANES[..., :5, -5:])
    assert_same(column(source([IMAGES]).map([vision.ToTensor(), FLIP])), [SCALED[..., ::-1]])
    grey = IMAGES[..., 0].repeat(2, axis=0)
    assert_same(column(source(grey).batch(8).map([FLIP, vision.HWC2CHW()])), [grey[..., ::-1]])


@pytest.mark.parametrize("shape", [(3, 12, 16), (1, 8, 8), (8, 3, 12, 16), (3, 8, 16, 16)])
@pytest.mark.parametrize("step", [FLIP, vision.Resize(4), vision.Invert(), vision.ToTensor()])
def test_data_that_arrives_with_its_channels_first_is_refused(shape, step):
    array = np.zeros(shape, np.uint8)
    with pytest.raises(ValueError, match="channels first"):
        list(source([array]).map(step))
    with pytest.raises(ValueError, match="channels first"):
        step(array)


def test_an_offloaded_step_knows_the_layout():
    steps = [vision.ToTensor(), vision.Normalize([1, 2, 3], [1, 2, 4]), vision.HWC2CHW()]
    ((found,),) = source(IMAGES).map(steps, offload=True).batch(4).to_device("cpu")
    means, stds = np.float32([[1, 2, 3], [1, 2, 4]])[..., None, None]
    np.testing.assert_allclose(found, (SCALED - means) / stds, 1e-6)


# Boxes and masks

BOXES = np.float32([[1, 2, 4, 3], [9, 6, 6, 5]])


def scene(count, dtype=np.uint8):
    """An image whose channel n is the mask of box n."""
    image = np.zeros((12, 16, 3), np.uint8)
    for n, (x, y, width, height) in enumerate(BOXES[:count].astype(int)):
        image[y : y + height, x : x + width, n] = 1
    return image, BOXES[:count], image.transpose(2, 0, 1)[:count].astype(dtype), np.arange(count)


def scenes(dtype=np.uint8):
    rows = [scene(n % 3, dtype) for n in range(18)]
    return source(*zip(*rows, strict=True), names="image bbox masks label")


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.int64])
@pytest.mark.parametrize(
    "step",
    [
        vision.RandomHorizontalFlipWithBBox(),
        vision.RandomCropWithBBox(6, 1),
        vision.ResizeWithBBox((24, 48), vision.Inter.NEAREST),
        vision.RandomResizedCropWithBBox(20, interpolation=vision.Inter.NEAREST),
    ],
)
def test_instance_masks_move_and_are_dropped_with_their_boxes(step, dtype):
    rows = scenes(dtype)
    for image, boxes, masks, labels in rows.map(step, rows.get_col_names()):
        assert len(boxes) == len(labels)
        assert_same([masks], [image.transpose(2, 0, 1)[labels].astype(dtype)])


@pytest.mark.parametrize("way", [vision.WithMask, lambda steps: steps])
def test_instance_masks_move_without_boxes(way):
    steps = [vision.RandomCrop(10), FLIP, vision.Resize(15, vision.Inter.NEAREST)]
    for image, _, masks, labels in scenes().map(way(steps), ["image", "masks"]):
        assert_same([masks], [image.transpose(2, 0, 1)[labels]])


def test_a_mask_follows_an_image_whose_channels_are_first():
    steps = [vision.WithMask([vision.ToTensor(), vision.RandomCrop(9)]), vision.Rescale(255, 0)]
    for image, mask in source(IMAGES, IMAGES[..., 0], names="x m").map(steps, ["x", "m"]):
        assert_same([mask], [np.rint(image[0]).astype(np.uint8)])


def test_one_mask_for_all_boxes_moves_too():
    image, boxes, masks, _ = scene(2)
    _, _, mask = vision.RandomHorizontalFlipWithBBox(1.0)(image, boxes, masks[1])
    assert_same([mask], [masks[1, :, ::-1]])


def test_a_mask_keeps_ids_of_any_size():
    mask = 2**62 + 1 + IMAGES[0, ..., 0].astype(np.int64) % 2
    for step in vision.Resize(20), vision.Rotate(30), vision.RandomPerspective(prob=1):
        _, moved = vision.WithMask([step])(IMAGES[0], mask)
        assert set(moved.ravel().tolist()) - {0} == {2**62 + 1, 2**62 + 2}
    with pytest.raises(ValueError, match="cannot hold 255"):
        vision.WithMask([vision.Pad(1)], 255)(IMAGES[0], mask > 0)


def test_steps_for_pixels_leave_boxes_and_labels_alone():
    names = ["image", "bbox", "masks", "label"]
    finish = [vision.Invert(), vision.ToTensor(), vision.Normalize([0.5] * 3, [0.5] * 3)]
    moved = scenes().map(vision.RandomHorizontalFlipWithBBox(1.0), names)
    together = scenes().map([vision.RandomHorizontalFlipWithBBox(1.0), *finish], names)
    for found in together, moved.map(finish, names):
        for row, expected in zip(found, moved.map(finish, "image"), strict=True):
            assert_same(row, expected)


@pytest.mark.parametrize("step", [FLIP, vision.Resize(8), vision.ToTensor(), vision.Rescale(2, 0)])
def test_boxes_beside_an_image_are_not_taken_for_one(step):
    with pytest.raises(ValueError, match="WithBBox"):
        list(scenes().map(step, ["image", "bbox"]))
    with pytest.raises(ValueError, match="WithBBox"):
        list(scenes().padded_batch(3).map(step, ["image", "bbox"]))


def test_what_cannot_follow_an_image_is_refused():
    image, boxes, _, _ = scene(2)
    with pytest.raises(ValueError, match="would not move"):
        vision.ResizeWithBBox(6)(image, boxes, np.zeros((2, 17, 3)))
    with pytest.raises(ValueError, match="holds boxes"):
        scenes().map([vision.ResizeWithBBox(6), FLIP], ["image", "bbox"])
    with pytest.raises(ValueError, match="cannot tell whether a mask"):
        vision.WithMask([FLIP])(image, np.zeros((7, 6, 8), np.uint8))


def coco_in(tmp_path):
    Image.fromarray(scene(2)[0]).save(tmp_path / "a.png")
    notes = [
        {"id": n, "image_id": 1, "category_id": 1, "bbox": b} for n, b in enumerate(BOXES.tolist())
    ]
    content = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": notes}
    (tmp_path / "a.json").write_text(json.dumps(content | {"categories": [{"id": 1, "name": "a"}]}))
    return ml.CocoDataset(tmp_path, tmp_path / "a.json", decode=True, num_parallel_workers=0)


def voc_in(tmp_path):
    for folder in "JPEGImages", "SegmentationClass", "ImageSets/Segmentation":
        (tmp_path / folder).mkdir(parents=True)
    Image.fromarray(IMAGES[0]).save(tmp_path / "JPEGImages/a.jpg")
    Image.fromarray(scene(2)[2][0] * 9).save(tmp_path / "SegmentationClass/a.png")
    (tmp_path / "ImageSets/Segmentation/train.txt").write_text("a\n")
    rows = ml.VOCDataset(tmp_path, num_parallel_workers=0).map(vision.Decode(), "image")
    return rows.map(vision.Decode(mode="stored"), "target")


def test_the_boxes_and_masks_of_a_source_are_known(tmp_path):
    coco, voc = coco_in(tmp_path), voc_in(tmp_path)
    assert_same(column(coco.map(vision.ToTensor(), ["image", "bbox"]), 1), [BOXES])
    assert_same(column(coco.map(vision.Rescale(2, 0), "bbox"), 1), [BOXES * 2])
    with pytest.raises(ValueError, match="holds boxes"):
        coco.map(FLIP, "bbox")
    resize = vision.Resize((17, 23))
    together = voc.map([resize, vision.ToTensor()], ["image", "target"])
    for rows in together, voc.map(resize, "image").map(resize, "target"):
        ((_, mask),) = rows
        assert (mask.shape, set(np.unique(mask))) == ((17, 23), {0, 9})


def test_an_image_is_not_delivered_with_annotations_left_behind(tmp_path):
    coco, voc, flip = coco_in(tmp_path), voc_in(tmp_path), vision.RandomHorizontalFlip()
    boxed = scenes().map(vision.RandomHorizontalFlipWithBBox(), ["image", "bbox"])
    for rows in (
        coco.map(FLIP),
        coco.map(v2.Resize(5)).rename("bbox", "b").batch(1),
        coco.map([transforms.RandomApply([FLIP]), np.copy]),
        voc.map(flip, "image").map(flip, "target"),
        voc.map(vision.Resize(8), "image").map(vision.Resize(9), "target"),
        boxed.map(vision.Resize(8), "image"),
    ):
        with pytest.raises(ValueError, match="not moved with it"):
            list(rows)
    with pytest.raises(ValueError, match="not moved with it"):
        coco.map(FLIP).save(tmp_path / "saved")
    cropped = coco.map(vision.RandomCropWithBBox(5), ["image", "bbox", "category_id"])
    with pytest.raises(ValueError, match="entries in 'iscrowd'"):
        list(cropped)


def test_annotations_that_are_moved_dropped_or_the_users_are_delivered(tmp_path):
    coco, voc = coco_in(tmp_path), voc_in(tmp_path)
    either = transforms.RandomChoice([vision.ResizeWithBBox(8), vision.RandomCropWithBBox(5)])
    names = coco.get_col_names()
    for rows in (
        coco.map(FLIP).project(["image", "category_id"]),
        coco.map(FLIP).map(lambda x: x, "bbox"),
        coco.map(either, names).map(vision.ToTensor()).map(transforms.PadEnd([9, 4]), "bbox"),
        coco.map(vision.RandomCropWithBBox(5), names[:2]),
        coco.map(vision.ResizeWithBBox(8), names[:2]).take(1) + coco.skip(1),
        voc.map(vision.WithMask([transforms.RandomApply([FLIP])]), ["image", "target"]),
        voc.map(transforms.RandomOrder([FLIP, vision.RandomCrop(5)]), ["image", "target"]),
    ):
        assert len(list(rows)) == 1


# torchvision


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize(
    "holder",
    [
        lambda module, step: step,
        lambda module, step: [np.copy, step],
        lambda module, step: module.Compose([module.Lambda(np.copy), step]),
        lambda module, step: module.RandomApply(torch.nn.ModuleList([step]), 1.0),
        lambda module, step: torch.nn.Sequential(step),
        lambda module, step: transforms.RandomChoice([step]),
    ],
)
def test_torchvision_acts_on_arrays_of_either_layout(module, holder):
    steps = holder(module, module.RandomHorizontalFlip(1.0))
    assert_same(column(source(IMAGES).map(steps)), IMAGES[:, :, ::-1])
    assert_same(column(source(IMAGES[..., 0]).map(steps)), IMAGES[:, :, ::-1, 0])
    assert_same(column(source(IMAGES).map(vision.ToTensor()).map(steps)), SCALED[..., ::-1])


def test_torchvisions_usual_lists_give_what_they_give_for_pillows_images():
    normalize, floats = ([0.5] * 3, [0.2] * 3), v2.ToDtype(torch.float32, scale=True)
    for steps in (
        v1.Compose([v1.CenterCrop(8), v1.ToTensor(), v1.Normalize(*normalize)]),
        v2.Compose([v2.CenterCrop(8), v2.ToImage(), floats, v2.Normalize(*normalize)]),
    ):
        expected = [steps(Image.fromarray(image)).numpy() for image in IMAGES]
        assert_same(column(source(IMAGES).map(steps)), expected)
        assert_same(column(source(IMAGES).map([steps, FLIP])), [e[..., ::-1] for e in expected])


def test_torchvision_takes_several_columns_only_once_they_are_wrapped():
    pairs, flip = source(IMAGES, IMAGES[..., 0], names="x m"), v2.RandomHorizontalFlip(1.0)
    with pytest.raises(TypeError, match="tv_tensors"):
        list(pairs.map(flip, ["x", "m"]))
    steps = [lambda x, m: (v2.functional.to_image(x), tv_tensors.Mask(m)), flip]
    assert_same(column(pairs.map(steps, ["x", "m"]), 1), IMAGES[:, :, ::-1, 0])
    labelled = source(IMAGES, range(4), names="x n").map(flip, ["x", "n"])
    assert_same(column(labelled), IMAGES[:, :, ::-1])
    assert column(labelled, 1) == [0, 1, 2, 3]
