"""Steps that run on the device give what the workers would have, from bytes."""

import numpy as np
import pytest
import torch

import mploader as ml
from mploader import transforms, vision
from mploader.device import Uploader

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 12, 16, 3), np.uint8)
NORMALIZE = vision.Normalize([120.5, 110, 100], [58.4, 57.1, 3])
CROP, FLIP = vision.RandomCrop(10, 3, fill_value=(9, 80, 7)), vision.RandomHorizontalFlip()
CHW, BOTH = vision.HWC2CHW(), ["image", "label"]


def source(images=IMAGES, **options):
    ml.config.set_seed(5)
    labels = np.eye(len(images), dtype=np.float32)
    return ml.NumpySlicesDataset({"image": images, "label": labels}, **options)


@pytest.fixture
def crossed(monkeypatch):
    """The dtype of the images that are copied to the device, or None if none are."""
    seen, start = set(), Uploader.start

    def watched(self, batch):
        seen.add(getattr(batch["image"] if isinstance(batch, dict) else batch[0], "dtype", None))
        return start(self, batch)

    monkeypatch.setattr(Uploader, "start", watched)
    return seen


def assert_same(on_device, in_workers):
    for _ in range(2):
        for ours, theirs in zip(list(on_device), list(in_workers), strict=True):
            for tensor, array in zip(ours, theirs, strict=True):
                assert tensor.is_contiguous()
                np.testing.assert_array_equal(tensor.cpu().numpy(), array, strict=True)


RECIPES = {
    "classic": lambda d: d.map([CROP, FLIP, vision.Rescale(1 / 255, 0.1), NORMALIZE, CHW]).batch(4),
    "tensor": lambda d: d.map([vision.ToTensor(), vision.Normalize([0.4], [0.3])]).batch(4),
    "single rows": lambda d: d.map([NORMALIZE, transforms.TypeCast("float16")]),
    "geometry last": lambda d: d.map([NORMALIZE, CROP, FLIP, CHW]).batch(4),
    "geometry on planes": lambda d: d.map([vision.ToTensor(), CROP, FLIP]).batch(4),
    "on batches": lambda d: d.batch(4).map([NORMALIZE, FLIP, CHW]),
    "on both sides": lambda d: d.map(NORMALIZE).shuffle(4).batch(2).map(CHW).repeat(2).batch(5),
    "erasing": lambda d: d.map([NORMALIZE, CHW, vision.RandomErasing(0.7, value=(1, 2, 3))]).batch(
        4
    ),
    "erasing batches": lambda d: d.batch(4).map([NORMALIZE, vision.RandomErasing(1)]),
    "mixup": lambda d: (
        d.map([NORMALIZE, CHW, vision.RandomErasing()]).batch(4).map(vision.MixUpBatch(), BOTH)
    ),
    "cutmix": lambda d: (
        d.map([NORMALIZE, CHW]).batch(4).map(vision.CutMixBatch("NCHW", prob=0.8), BOTH)
    ),
    "cutmix last": lambda d: (
        d.map(NORMALIZE).batch(4).map(vision.CutMixBatch("NHWC"), BOTH).map(CHW)
    ),
    "a stream": lambda d: d.filter(lambda _, label: not label[3]).map([NORMALIZE, FLIP]).batch(4),
}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_bytes_cross_and_the_batches_are_the_workers_own(device, recipe, crossed, monkeypatch):
    on_device = recipe(source()).to_device(device, offload=True)
    monkeypatch.setattr(torch.Tensor, "cpu", None)  # nothing may come back to the host
    batches = [[*map(torch.clone, batch)] for batch in on_device]
    monkeypatch.undo()
    assert batches and crossed == {torch.uint8}
    assert_same(recipe(source()).to_device(device, offload=True), recipe(source()))


@pytest.mark.parametrize("images", [IMAGES[..., 0], IMAGES.astype("u2") * 200, IMAGES / 3])
def test_grey_and_wide_images_are_finished_alike(device, images):
    def build():
        steps = [vision.Rescale(0.3, 1), vision.ToTensor(), vision.RandomErasing()]
        return source(images).map(steps).batch(4).map(vision.MixUpBatch(), BOTH)

    assert_same(build().to_device(device, offload=True), build())


def test_it_holds_with_workers_and_after_resuming(device):
    def build(workers):
        return RECIPES["mixup"](source(num_parallel_workers=workers))

    expected, host = list(build(0)), build(0).create_dict_iterator()
    next(host)
    resumed = build(2).to_device(device, offload=True).create_dict_iterator()
    resumed.load_state_dict(host.state_dict())
    for row, (image, label) in zip(resumed, expected[1:], strict=True):
        assert np.array_equal(row["image"].cpu(), image) and np.array_equal(
            row["label"].cpu(), label
        )


def test_steps_stay_in_the_workers_if_told_or_needed(device, crossed):
    for rows in [
        source().map(NORMALIZE, offload=False).batch(4),
        source().map(NORMALIZE).map(np.negative).batch(4),
        source().map([NORMALIZE, vision.RandomErasing(value="random")]).batch(4),
        source().map(NORMALIZE).padded_batch(4),
    ]:
        list(rows.to_device(device, offload=True))
    list(source().map(NORMALIZE).to_device(device, offload=False))
    mixed = RECIPES["mixup"](source()).to_device(device, offload=True)
    list(mixed.create_tuple_iterator(["image"], num_epochs=1))
    assert crossed == {torch.float32}


def test_the_device_refuses_what_a_worker_would(device):
    planes = source(IMAGES.transpose(0, 3, 1, 2)).map([vision.Rescale(1, 0), CHW])
    with pytest.raises(ValueError, match="channels first"):
        list(planes.to_device(device, offload=True))
    large = ml.NumpySlicesDataset([300]).map(transforms.TypeCast("int8"), offload=True)
    with pytest.raises(ValueError, match="cannot hold 300"):
        list(large.to_device(device))


@pytest.mark.parametrize("recipe", ["classic", "mixup"])
@pytest.mark.parametrize("offload", [False, True])
def test_bfloat16_and_channels_last(device, recipe, offload):
    options = {"dtype": torch.bfloat16, "channels_last": True, "offload": offload}
    ours = list(RECIPES[recipe](source()).to_device(device, **options))
    for (image, label), (expected, _) in zip(ours, RECIPES[recipe](source()), strict=True):
        assert image.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(image.cpu(), torch.from_numpy(expected).bfloat16())
        assert label.dtype == torch.float32


@pytest.mark.parametrize("recipe", ["classic", "mixup", "on batches"])
def test_a_cache_on_the_device_sends_no_image(device, recipe, crossed):
    def build(where):
        return RECIPES[recipe](source().map(np.flipud).cache(device=where).shard(2, 1))

    assert_same(build(device).to_device(device), build(None))
    assert crossed == {None}


def test_a_cache_on_the_device_follows_the_data_and_serves_a_loader(device):
    images = IMAGES.copy()
    loader = ml.DataLoader(source(images, shuffle=False).cache(device=device), 10, device=device)
    for _ in range(2):
        ((found, _),) = loader
        assert np.array_equal(found.cpu(), images)
        images[3] += 1


def test_a_cache_on_the_device_says_what_it_cannot_do(device):
    cached = source().cache(device=device)
    for match, use in {
        "must end in to_device": lambda: list(cached),
        "images of one size": lambda: list(cached.map(vision.Resize(4)).to_device(device)),
        "cannot come before Filter": lambda: cached.filter(np.any, "label").to_device(device),
        "shard": lambda: source().shard(2, 0).cache(device=device),
    }.items():
        with pytest.raises(ValueError, match=match):
            use()


def test_bytes_cross_by_default_to_any_device_but_the_cpu(device, crossed):
    elsewhere = "meta" if device == "cpu" else device
    images, _ = next(iter(ml.DataLoader(RECIPES["classic"](source()), device=elsewhere)))
    assert (images.dtype, images.shape, crossed) == (torch.float32, (4, 3, 10, 10), {torch.uint8})
    list(RECIPES["classic"](source()).to_device("cpu"))
    assert crossed == {torch.uint8, torch.float32}


@pytest.mark.parametrize("layout", [None, "NHWC", "NCHW"])
def test_clips_are_mixed_as_each_of_their_frames_would_be(layout, device):
    mixer = vision.CutMixBatch(layout) if layout else vision.MixUpBatch()
    frame = (3, 6, 8) if layout == "NCHW" else (6, 8, 3)
    clips = np.random.default_rng(0).random((4, 2, *frame), np.float32)

    def mixed(images):
        ml.config.set_seed(0)
        rows = ml.NumpySlicesDataset({"x": images, "y": np.eye(4)}, shuffle=False)
        return rows.batch(4).map(mixer, ["x", "y"])

    frames = [next(iter(mixed(clips[:, n]))) for n in range(2)]
    expected = np.stack([images for images, _ in frames], axis=1)
    assert not np.array_equal(expected, clips)
    ((on_device, their_labels),) = mixed(clips).to_device(device, offload=True)
    for images, labels in *mixed(clips), (on_device.cpu(), their_labels.cpu()):
        assert np.allclose(images, expected) and np.allclose(labels, frames[0][1])
