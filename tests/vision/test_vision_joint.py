"""An image's boxes, masks, keypoints and labels move with it, and its views share one decode."""

import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_masks
from torchvision import tv_tensors
from torchvision.transforms import v2

import mploader as ml
from mploader import transforms, vision
from mploader.imaging.encoded import EncodedImages

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
FLIP = vision.HorizontalFlip()
COLUMNS = {"boxes": "bbox", "masks": "masks", "keypoints": "keypoints", "labels": "category_id"}
EXTRA = ["masks", "keypoints", "image_id"]


def drawn(polygons, height, width):
    return coco_masks.decode(coco_masks.merge(coco_masks.frPyObjects(polygons, height, width)))


def extent(mask):
    ys, xs = np.nonzero(mask)
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])


def corners(boxes):
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def write_coco(folder, images, notes):
    (folder / "a.json").write_text(json.dumps({"images": images, "annotations": notes}))
    return folder, folder / "a.json"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Up to three diamonds an image. Each is painted in the channel that is its category."""
    folder, rng, images, notes = tmp_path_factory.mktemp("coco"), np.random.default_rng(0), [], []
    for number in range(24):
        height, width = rng.integers(60, 90, 2).tolist()
        pixels = np.zeros((height, width, 3), np.uint8)
        for channel in range(number % 4):
            across, down = rng.integers(10, 20, 2).tolist()
            x, y = rng.integers((across, down), (width - across, height - down)).tolist()
            outline = [[x - across, y, x, y - down, x + across, y, x, y + down]]
            pixels[..., channel] = 255 * (mask := drawn(outline, height, width))
            if number % 3 == 0:
                runs = coco_masks.encode(mask)
                outline = runs | {"counts": runs["counts"].decode()}
            note = {"id": len(notes), "image_id": 100 + number, "category_id": channel}
            note |= {"bbox": [x - across, y - down, 2 * across, 2 * down], "segmentation": outline}
            notes.append(note | {"keypoints": [x, y, 2, 0, 0, 0]})
        Image.fromarray(pixels).save(folder / (name := f"{number}.png"))
        images.append({"id": 100 + number, "file_name": name, "height": height, "width": width})
    return write_coco(folder, images, notes)


def coco(files, workers=0):
    return ml.CocoDataset(*files, num_parallel_workers=workers, shuffle=False, extra_columns=EXTRA)


def with_pixel_masks(rows):
    return rows.map(lambda masks: masks, "masks")


def assert_equal_rows(found, expected):
    for row, other in zip(found, expected, strict=True):
        for value, wanted in zip(row, other, strict=True):
            np.testing.assert_array_equal(value, wanted, strict=True)


def random_steps(seed):
    rng = np.random.default_rng(seed)
    choices = [
        vision.ScaleJitter(80, (0.7, 1.6)),
        vision.RandomShortestSize([60, 90], 110),
        vision.RandomCrop(50, (1, 2, 3, 4), pad_if_needed=True),
        vision.RandomResizedCrop((60, 70), (0.3, 1)),
        vision.CenterCrop((56, 100)),
        vision.Pad((5, 0, 9, 3)),
        vision.RandomHorizontalFlip(),
        vision.RandomVerticalFlip(),
        vision.RandomRotation(180, "bilinear", expand=bool(seed % 2)),
        vision.RandomAffine(20, (-0.3, 0.3, -0.3, 0.3), (0.8, 1.3), 10, "bilinear"),
        vision.RandomPerspective(0.3, 0.8, "bilinear"),
        vision.RandomZoomOut(side_range=(1, 1.5)),
        vision.RandomIoUCrop(0.5),
        vision.Resize((70, 64), "pillinear"),
    ]
    first, second, third, fourth = (choices[n] for n in rng.integers(len(choices), size=4))
    either = transforms.RandomChoice([second, transforms.Compose([third, FLIP])])
    return [choices[seed % len(choices)], either, transforms.RandomApply([first]), fourth]


def grown(mask, steps):
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * steps + 1,) * 2, np.uint8)) > 0


@pytest.mark.parametrize("seed", range(14))
def test_boxes_stay_on_their_masks_and_masks_on_their_objects(files, seed):
    ml.config.set_seed(seed)
    joint, seen = vision.Joint([vision.Decode(), *random_steps(seed)], **COLUMNS), 0
    for rows in coco(files), with_pixel_masks(coco(files)):
        for image, boxes, labels, crowds, masks, points, _ in rows.map(joint):
            assert len(boxes) == len(labels) == len(crowds) == len(points)
            assert masks.shape == (len(boxes), *image.shape[:2])
            objects = zip(corners(boxes), labels[:, 0], masks, points, strict=True)
            for box, channel, mask, (x, y, visible, *unlabelled) in objects:
                painted, seen = image[..., channel], seen + 1
                assert np.abs(box - extent(mask)).max() < 4
                assert not (mask & ~grown(painted > 0, 2)).any()
                assert not ((painted > 200) & ~grown(mask, 3)).any()
                assert unlabelled == [0, 0, 0]
                if visible:
                    assert grown(mask, 2)[int(y - 1e-3), int(x - 1e-3)]
                else:
                    assert x == y == 0
    assert seen > 20


def test_only_what_falls_outside_is_dropped(files):
    steps = [vision.Decode(), vision.RandomCrop(25), vision.PadToSize(60, 9)]
    for rows in coco(files), with_pixel_masks(coco(files)):
        for image, _, labels, _, masks, _, _ in rows.map(vision.Joint(steps, **COLUMNS)):
            assert labels[:, 0].tolist() == np.flatnonzero(image.any(axis=(0, 1))).tolist()
            np.testing.assert_array_equal(255 * masks, image.transpose(2, 0, 1)[labels[:, 0]])


def test_a_policy_moves_boxes_as_it_moves_masks(files):
    joint = vision.Joint([vision.Decode(), vision.RandAugment(2, 20)], **COLUMNS)
    pairs = zip(coco(files).map(joint), with_pixel_masks(coco(files)).map(joint), strict=True)
    for row in (row for pair in pairs for row in pair):
        for box, mask in zip(corners(row[1]), row[4], strict=True):
            assert np.abs(box - extent(mask)).max() < 3


def test_masks_have_the_pixels_of_pycocotools_and_are_drawn_after_the_geometry(tmp_path):
    rng = np.random.default_rng(0)
    Image.new("RGB", (40, 30)).save(tmp_path / "a.png")
    outlines = [
        [rng.uniform(0, 30, 2 * rng.integers(3, 9)).round(n % 3).tolist() for _ in range(1 + n % 2)]
        for n in range(60)
    ]
    outside = [[(3 * np.array(part) - 20).tolist() for part in parts] for parts in outlines]

    def dataset(segmentations):
        note = {"image_id": "a", "category_id": 1, "bbox": [0, 0, 40, 30]}
        image = {"id": "a", "file_name": "a.png", "height": 30, "width": 40}
        paths = write_coco(tmp_path, [image], [note | {"segmentation": s} for s in segmentations])
        extra = ["masks", "image_id", "image_size"]
        rows = ml.CocoDataset(*paths, num_parallel_workers=0, decode=True, extra_columns=extra)
        return rows.project(["image", *extra])

    ((_, masks, name, size),) = dataset([*outlines, *outside, []])
    expected = [drawn(parts, 30, 40) for parts in outlines + outside]
    np.testing.assert_array_equal(masks, [*expected, np.zeros((30, 40), np.uint8)], strict=True)
    assert (name, size.tolist()) == ("a", [30, 40])
    ((_, masks, _, _),) = dataset(outlines).map(vision.Joint([vision.Resize(120)], masks="masks"))
    large = [[(4 * np.array(part)).tolist() for part in parts] for parts in outlines]
    np.testing.assert_array_equal(masks, [drawn(parts, 120, 160) for parts in large])

    for bad in [[1, 2, 3]], [[0, 0, 1, None, 2, 2]], {"counts": [5, 5]}, {"counts": [-1, 1201]}, 7:
        with pytest.raises(ValueError, match=r"a\.json: 'segmentation' must be polygons"):
            dataset([outlines[0], bad])


@pytest.mark.parametrize("box_format", ["xywh", "xyxy", "cxcywh"])
@pytest.mark.parametrize(
    "ours, theirs",
    [
        (FLIP, v2.functional.horizontal_flip),
        (vision.Crop((11, 20), (30, 25)), lambda x: v2.functional.crop(x, 11, 20, 30, 25)),
        (vision.Pad((1, 2, 3, 4)), v2.Pad((1, 2, 3, 4))),
        (vision.CenterCrop(30), v2.CenterCrop(30)),
        (vision.Resize(120), v2.Resize(120)),
        (vision.ScaleJitter(160, (1, 1)), v2.ScaleJitter((160, 160), (1, 1))),
        (vision.Rotate(90, expand=True), lambda x: v2.functional.rotate(x, 90, expand=True)),
        (
            vision.Affine(9, (0, 0), 0.8, 5),
            lambda x: v2.functional.affine(x, 9, [0, 0], 0.8, [5, 0]),
        ),
    ],
)
def test_boxes_and_masks_are_those_of_torchvision(ours, theirs, box_format):
    given = torch.tensor([[8.0, 7, 15, 16], [22.5, 15, 40, 31], [35, 30, 66, 52]])
    masks = np.zeros((3, 60, 80), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, given.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    boxes = tv_tensors.BoundingBoxes(given, format="XYXY", canvas_size=(60, 80))
    boxes = v2.ConvertBoundingBoxFormat(box_format.upper())(boxes)
    moved = {"boxes": theirs(boxes), "masks": theirs(tv_tensors.Mask(masks))}
    expected = v2.SanitizeBoundingBoxes()(moved | {"labels": torch.arange(3)})
    options = {"box_format": box_format, "fit_boxes": False}
    joint = vision.Joint([ours], "x", "b", "m", labels="n", **options)
    _, boxes, masks, labels = joint(np.zeros((60, 80, 3), np.uint8), boxes.numpy(), masks, range(3))
    assert labels.tolist() == expected["labels"].tolist()
    np.testing.assert_allclose(boxes, expected["boxes"], atol=1e-3)
    assert (masks != expected["masks"].numpy()).mean() < 1e-3


def test_keypoints_change_sides_in_a_mirror_and_are_unlabelled_outside():
    image, points = np.zeros((10, 20), np.uint8), np.array([[[2, 3, 2], [8, 4, 1], [15, 5, 2]]])
    steps = [vision.Crop((0, 0), 10), vision.Pad((0, 0, 10, 0)), FLIP]
    joint = vision.Joint(steps, keypoints="points", flip_pairs=[(0, 1)])
    expected = np.float32([[[12, 4, 1], [18, 3, 2], [0, 0, 0]]])
    for shape in (1, 3, 3), (1, 9), (3, 3):
        assert_equal_rows([joint(image, points.reshape(shape))[1:]], [[expected.reshape(shape)]])
    assert joint(image, points[..., :2])[1].tolist() == [[[12, 4], [18, 3], [5, 5]]]
    twice = vision.Joint([FLIP, vision.VerticalFlip()], keypoints="points", flip_pairs=[(0, 1)])
    assert twice(image, points)[1][0, :, 2].tolist() == [2, 1, 2]
    labelled = vision.Joint(steps, keypoints="points", labels="label")
    assert labelled(image, points.transpose(1, 0, 2), ["a", "b", "c"])[2].tolist() == ["a", "b"]


def test_classes_and_objects_have_their_own_fills_and_keep_their_dtypes():
    image, classes = np.full((2, 3, 3), 9, np.uint8), np.full((2, 3), 2**40)
    steps = [vision.ToTensor(), vision.Pad((1, 0, 0, 0)), vision.Normalize([1], [1])]
    joint = vision.Joint(steps, masks=["classes", "objects"], fill_value=255)
    image, classes, objects = joint(image, classes, np.ones((1, 2, 3), bool))
    assert (image.shape, classes[0].tolist()) == ((3, 2, 4), [255, *[2**40] * 3])
    np.testing.assert_array_equal(objects, np.array([[[0, 1, 1, 1]] * 2], bool), strict=True)


def test_small_hidden_and_unlabelled_boxes():
    image, boxes = np.zeros((10, 20), np.uint8), [[0, 0, 2, 9], [7, 0, 9, 9], [12, 0, 5, 5]]
    crop = [vision.Crop((0, 0), 10)]
    for options, kept in ({}, [0, 1]), ({"min_size": 3}, [1]), ({"min_visibility": 0.5}, [0]):
        joint = vision.Joint(crop, boxes="b", labels="n", **options)
        assert joint(image, boxes, range(3))[2].tolist() == kept
    alone = vision.Joint(crop, boxes="b", output_format="xyxy")
    assert alone(image, boxes)[1].tolist() == [[0, 0, 2, 9], [7, 0, 10, 9], [0, 0, 0, 0]]
    nothing = vision.Joint(crop, "x", "b", "m", "k", "n")(image, [], [], [], [])
    assert [value.shape for value in nothing] == [(10, 10), (0, 4), (0, 10, 10), (0,), (0,)]


def test_an_iou_crop_holds_the_centres_of_its_boxes_and_overlaps_one():
    places = np.dstack(np.mgrid[:50, :60][::-1]).astype(np.float32)
    boxes = np.float32([[5, 5, 30, 25], [35, 28, 22, 20]])
    rows = ml.GeneratorDataset(
        [(places, boxes, [0, 1])] * 80, ["image", "b", "n"], num_parallel_workers=0
    )
    joint = vision.Joint([vision.RandomIoUCrop(sampler_options=[0.5])], boxes="b", labels="n")
    for image, found, kept in rows.map(joint):
        near, far, centres = image[0, 0], image[-1, -1] + 1, boxes[:, :2] + boxes[:, 2:] / 2
        assert kept.tolist() == np.flatnonzero(((near < centres) & (centres < far)).all(1)).tolist()
        shared = found[:, 2:].prod(axis=1)
        assert (shared / (image[..., 0].size + boxes[kept, 2:].prod(axis=1) - shared)).max() >= 0.5


def test_results_do_not_depend_on_workers_caches_batches_or_saving(files):
    steps = [vision.Decode(), vision.ScaleJitter(64), vision.RandomCrop(64, pad_if_needed=True)]
    joint = vision.Joint(steps, **COLUMNS, output_format="xyxy")
    ml.config.set_seed(1)

    def rows(dataset):
        return list(dataset.create_tuple_iterator(num_epochs=1))

    expected = rows(coco(files).map(joint))
    assert_equal_rows(rows(ml.deserialize(ml.serialize(coco(files).map(joint)))), expected)
    assert_equal_rows(rows(coco(files).cache().map(joint)), expected)
    streams = [coco(files, workers).filter(lambda n: n % 5, "image_id") for workers in (0, 2)]
    assert_equal_rows(*(rows(stream.map(joint)) for stream in streams))
    batches = coco(files).map(joint).jagged_batch(5, ["bbox", "category_id", *EXTRA[:2], "iscrowd"])
    for number, batch in enumerate(batches):
        own = expected[5 * number :][:5]
        for column in 1, 4:
            assert batch[column]["lengths"].tolist() == [len(row[column]) for row in own]
            assert_equal_rows(
                [[batch[column]["values"]]], [[np.concatenate([r[column] for r in own])]]
            )


def test_steps_beside_joint_touch_the_image_and_formats_are_followed(files):
    inside = vision.Joint([vision.Decode(), FLIP, vision.ToTensor()], **COLUMNS)
    beside = [vision.Decode(), vision.Joint([FLIP], **COLUMNS), vision.ToTensor()]
    assert_equal_rows(coco(files).map(beside), coco(files).map(inside))
    first = vision.Joint([vision.Decode(), FLIP], **COLUMNS, output_format="xyxy")
    back = coco(files).map(first).map(vision.Joint([FLIP], **COLUMNS, output_format="xywh"))
    assert_equal_rows(back, coco(files).map(vision.Decode()))
    with pytest.raises(ValueError, match="these boxes are 'xyxy'"):
        coco(files).map(first).map(vision.Joint([FLIP], **COLUMNS, box_format="xywh"))


def test_what_joint_cannot_keep_in_line_is_refused(files):
    image, box, joint = (
        np.zeros((9, 9, 3), np.uint8),
        [[1, 1, 2, 2]],
        vision.Joint([FLIP], **COLUMNS),
    )
    mask, point = np.ones((1, 9, 9), np.uint8), np.ones((1, 1, 3))
    for values, words in (
        ((box, np.ones((2, 9, 9)), point, [1]), "an entry for each of the 1 boxes"),
        ((box, np.ones((1, 8, 9)), point, [1]), r"masks must be \(9, 9\)"),
        ((box, mask, np.ones((1, 5, 4)), [1]), "keypoints must be"),
        ((box, mask, point, [1, 2]), "labels needs an entry"),
        (([[5, 5, -1, 2]], mask, point, [1]), "no side below 0"),
    ):
        with pytest.raises(ValueError, match=words):
            joint(image, *values)
    rows = coco(files).map(vision.Decode())
    to_corners = vision.Joint([FLIP], **COLUMNS, output_format="xyxy")
    for make, words in (
        (lambda: list(rows.map(vision.Joint([FLIP], boxes="bbox"))), "'masks' are not moved"),
        (lambda: list(rows.map(vision.Joint([vision.Invert()], boxes="bbox"))), "in 'masks'"),
        (lambda: list(rows + rows.map(to_corners)), "would mix boxes"),
        (lambda: list(rows.project("masks").jagged_batch(4, "masks")), "cannot join items"),
        (lambda: list(rows.map(vision.RandomIoUCrop()).project("image")), "inside a Joint"),
        (lambda: rows.map([joint, FLIP]), "must be inside Joint"),
        (lambda: rows.padded_batch(2).map(joint), "before batch"),
        (lambda: rows.map(vision.Joint([FLIP], boxes="box")), "box"),
        (lambda: rows.map(vision.Joint([FLIP], boxes="masks")), "column of masks as its boxes"),
    ):
        with pytest.raises(ValueError, match=words):
            make()
    with pytest.raises(TypeError, match="cannot tell"):
        vision.Joint([np.fliplr], boxes="bbox")


@pytest.mark.parametrize("fill", [7, (1, 2, 3)])
def test_padding_images_of_several_sizes_at_their_source_changes_no_pixel(files, fill):
    steps = [
        vision.Resize(50),
        transforms.RandomApply([vision.Pad((30, 1, 2, 30), fill)]),
        vision.RandomCrop((20, 70), 3, True, 9),
        vision.CenterCrop((25, 15)),
        vision.Resize(31),
    ]
    images = coco(files).project("image").map(vision.Decode())
    # Floats are padded once they are computed. Each list has as many steps, and so the same draws.
    fused = [steps[0], vision.ToNumpy(), *steps[1:-1], vision.ToNumpy(), steps[-1]]
    plain = [steps[0], vision.ToType("float32"), *steps[1:-1], vision.ToType("uint8"), steps[-1]]
    assert_equal_rows(images.map(fused), images.map(plain))


def test_views_share_one_decode_and_neither_draws_nor_changes(files, monkeypatch):
    reader, decoded = EncodedImages.reader, []
    monkeypatch.setattr(
        EncodedImages, "reader", lambda s, *a: decoded.append(len(s)) or reader(s, *a)
    )
    crop, names = vision.RandomCrop(30), ["negative", "same", "first", "second"]
    views = vision.Views([vision.Invert(), lambda image: image, crop, [crop]])
    images = coco(files).project("image").map(vision.Decode())
    plain = [image for (image,) in images]
    decoded.clear()
    found = list(images.map(views, "image", names))
    assert sum(decoded) == len(plain)
    assert_equal_rows([row[:2] for row in found], [(255 - image, image) for image in plain])
    assert sum((first != second).any() for _, _, first, second in found) > 12
    ml.config.set_seed(1)
    saved = images.map(vision.Views([crop, [crop, vision.ToTensor()]]), "image", names[:2])
    assert_equal_rows(ml.deserialize(ml.serialize(saved)), saved)
    with pytest.raises(ValueError, match="gives 4 column"):
        images.map(views, "image", names[:3])


def test_a_random_blur_is_torchvisions_at_a_uniform_sigma():
    image = np.random.default_rng(0).integers(256, size=(30, 30, 3), dtype=np.uint8)
    for size, sigma in (9, 0.4), (9, 2.0), (None, 1.3):
        planes = torch.from_numpy(image).permute(2, 0, 1)
        expected = v2.functional.gaussian_blur(planes, size or 23, sigma).permute(1, 2, 0).numpy()
        found = vision.RandomGaussianBlur(size, (sigma, sigma))(image)
        assert np.abs(found.astype(int) - expected).max() <= 2
    dots = np.zeros((800, 1, 41), np.float32)
    dots[..., 20] = 1
    blur = vision.RandomGaussianBlur(sigma=(1, 3), prob=0.5)
    rows = ml.NumpySlicesDataset(dots, num_parallel_workers=0).map(blur)
    sigmas = np.sqrt([row[0] @ np.arange(-20, 21) ** 2 for (row,) in rows])
    assert abs((sigmas > 0).mean() - 0.5) < 0.06
    np.testing.assert_allclose(np.quantile(sigmas[sigmas > 0], [0, 0.5, 1]), [1, 2, 3], atol=0.15)
