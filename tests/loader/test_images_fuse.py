import pickle
import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torch.utils.data import Subset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

import mploader as ml

pytestmark = pytest.mark.filterwarnings("error:fuse=True")
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
BICUBIC, BILINEAR = v1.InterpolationMode.BICUBIC, v1.InterpolationMode.BILINEAR


def scene(height, width, seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="u1")
    return np.array(Image.fromarray(noise).filter(ImageFilter.GaussianBlur(0.6)))


def cifar(images, transform, kind=datasets.CIFAR10, **options):
    """The real class, less its check of the download's sums."""
    dataset = object.__new__(kind)
    datasets.VisionDataset.__init__(dataset, ".", transform=transform, **options)
    dataset.data = np.ascontiguousarray(np.transpose(images, (0, 3, 1, 2))).transpose(0, 2, 3, 1)
    dataset.targets = [number % 10 for number in range(len(images))]
    return dataset


def scenes(transform, **options):
    return cifar([scene(32, 32, seed) for seed in range(6)], transform, **options)


@pytest.fixture
def photos(tmp_path):
    kinds = ["RGB.jpg", "L.jpg", "CMYK.jpg", "P.png", "RGBA.png", "RGB.bmp"]
    for number, name in enumerate(kinds):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        image = Image.fromarray(scene(60 + 7 * number, 90 - 5 * number, number))
        image.convert(name[:-4]).save(tmp_path / "ab"[number % 2] / name)
    return tmp_path


def both(dataset, monkeypatch=None, **options):
    """Our batches and torch's. With ``monkeypatch``, ours must not come from ``__getitem__``."""
    options = {"batch_size": 4} | options
    theirs = list(torch.utils.data.DataLoader(dataset, **options))
    if monkeypatch:
        for kind in (datasets.CIFAR10, datasets.MNIST, datasets.DatasetFolder):
            monkeypatch.setattr(kind, "__getitem__", lambda self, index: 1 / 0)
    return list(ml.DataLoader(dataset, fuse=True, **options)), theirs


def assert_close(ours, theirs, largest=1e-6, mean=None):
    assert len(ours) == len(theirs)
    for mine, wanted in zip(ours, theirs, strict=True):
        assert type(mine) is type(wanted)
        assert type(mine[0]) is type(wanted[0])
        assert mine[0].is_contiguous()
        torch.testing.assert_close(mine[0], wanted[0], rtol=0, atol=largest)
        assert (mine[0].float() - wanted[0].float()).abs().mean() <= (mean or largest)
        torch.testing.assert_close(mine[1], wanted[1])


def test_cifar100_is_fused(monkeypatch):
    assert_close(*both(scenes(v1.ToTensor(), kind=datasets.CIFAR100), monkeypatch))


# Each with the largest and the mean difference from torchvision, in levels of 255.
FIXED = {
    "crop": (lambda t: t.CenterCrop((21, 23)), 0, 0),
    "wide crop": (lambda t: t.CenterCrop((35, 29)), 0, 0),
    "pad": (lambda t: t.Pad((1, 2, 3, 4), (9, 8, 7)), 0, 0),
    "padded crop": (lambda t: t.RandomCrop((38, 36), (1, 2, 3, 4), padding_mode="reflect"), 0, 0),
    "flips": (lambda t: t.Compose([t.RandomHorizontalFlip(1), t.RandomVerticalFlip(1)]), 0, 0),
    "shrink": (lambda t: t.Resize(13), 1, 0.3),
    "bicubic": (lambda t: t.Resize((45, 20), BICUBIC), 2, 0.3),
    "nearest": (lambda t: t.Resize((45, 20), v1.InterpolationMode.NEAREST), 0, 0),
    "grey": (lambda t: t.Grayscale(), 1, 0.1),
    "brightness": (lambda t: t.ColorJitter(brightness=(1.3, 1.3)), 1, 0.6),
    "contrast": (lambda t: t.ColorJitter(contrast=(0.7, 0.7)), 2, 0.7),
    "saturation": (lambda t: t.ColorJitter(saturation=(1.4, 1.4)), 2, 0.7),
    "hue": (lambda t: t.ColorJitter(hue=(0.2, 0.2)), 10, 1.5),
    "rotation": (lambda t: t.RandomRotation((20, 20), fill=9), 255, 0.5),
    "affine": (lambda t: t.RandomAffine((9, 9), None, (1.2, 1.2), (5, 5, 8, 8)), 255, 0.5),
    "blur": (lambda t: t.GaussianBlur((3, 5), (1.1, 1.1)), 2, 0.4),
    "solarize": (lambda t: t.RandomSolarize(130, 1), 0, 0),
    "posterize": (lambda t: t.RandomApply([t.RandomPosterize(3, 1), t.RandomInvert(1)], 1), 0, 0),
    "equalize": (lambda t: t.RandomChoice([t.RandomEqualize(1)]), 0, 0),
    "stretch": (lambda t: t.RandomOrder([t.RandomAutocontrast(1)]), 1, 0.6),
    "sharpen": (lambda t: t.RandomAdjustSharpness(2, 1), 2, 0.7),
}


@pytest.mark.parametrize("t", [v1, v2])
@pytest.mark.parametrize("name", FIXED)
def test_pixels_are_torchvision_s(name, t, monkeypatch):
    make, largest, mean = FIXED[name]
    assert_close(*both(scenes(t.Compose([make(t), t.PILToTensor()])), monkeypatch), largest, mean)


@pytest.mark.parametrize(
    ("steps", "largest"),
    [
        ([v1.ToTensor(), v1.Normalize(MEAN, STD), v1.CenterCrop(20), v1.Pad(2)], 1e-6),
        ([v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)], 1e-6),
        ([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([9], [3])], 1e-4),
        ([v2.ToImage(), v2.Resize(11), v2.ToDtype(torch.float32, True), v2.ToPureTensor()], 0.005),
        ([v2.ToImage(), v2.Resize(11, antialias=False)], 1),
    ],
)
def test_steps_on_tensors(steps, largest, monkeypatch):
    assert_close(*both(scenes(v2.Compose(steps)), monkeypatch), largest)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_imagenet_validation_recipe(photos, workers):
    steps = [v1.Resize(40), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(MEAN, STD)]
    dataset = Subset(datasets.ImageFolder(photos, v1.Compose(steps)), [5, 0, 1, 2, 4, 3])
    ours = ml.DataLoader(dataset, 4, num_workers=workers, fuse=True)
    assert_close(list(ours), list(torch.utils.data.DataLoader(dataset, 4)), 2.1 / 255 / 0.2, 0.006)


def test_mnist(tmp_path, monkeypatch):
    (raw := tmp_path / "FashionMNIST/raw").mkdir(parents=True)
    for prefix in ("train", "t10k"):
        pixels = scene(140, 28)[..., 0].tobytes()
        header = struct.pack(">4I", 0x803, 5, 28, 28)
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(header + pixels)
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 5) + b"\1" * 5)
    steps = v1.Compose([v1.Pad(2, 7), v1.ToTensor(), v1.Normalize((0.1,), (0.3,))])
    dataset = datasets.FashionMNIST(tmp_path, transform=steps, target_transform=float)
    assert_close(*both(dataset, monkeypatch))


def ramp():
    """Red counts the rows and green the columns, so that statistics tell where a crop lay."""
    rows, columns = np.mgrid[:24, :32]
    return np.dstack([rows * 10 + 10, columns * 7 + 10, scene(24, 32)[..., 0]]).astype("u1")


RANDOM = {
    "crop": [v1.RandomCrop(24, 4), v1.RandomHorizontalFlip(0.3)],
    "crop if needed": [v1.RandomCrop((30, 28), pad_if_needed=True)],
    "resized crop": [v1.RandomResizedCrop(16, (0.2, 1), (0.5, 1.1))],
    "jitter": [v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.RandomGrayscale(0.2)],
    "affine": [v1.RandomAffine((0, 20), (0.2, 0.1), (0.8, 1), 5)],
    "erasing": [v1.PILToTensor(), v1.RandomErasing(0.7, ratio=(1, 4)), v1.RandomVerticalFlip(0.2)],
    "randaugment": [v1.RandAugment()],
    "trivial": [v1.TrivialAugmentWide(interpolation=BILINEAR)],
}


@pytest.mark.parametrize("name", RANDOM)
def test_the_distribution_is_torchvision_s(name, monkeypatch):
    torch.manual_seed(0)
    steps = RANDOM[name] + [v1.PILToTensor()] * (name != "erasing")
    count = 800
    batches = both(cifar([ramp()] * count, v1.Compose(steps)), monkeypatch, batch_size=count)
    ours, theirs = (torch.nn.functional.avg_pool2d(b[0][0].float(), 4) for b in batches)
    for statistic in (lambda x: x, lambda x: (x - theirs.mean(0)).abs()):
        mine, wanted = statistic(ours), statistic(theirs)
        error = ((mine.var(0) + wanted.var(0)) / count).sqrt()
        assert ((mine.mean(0) - wanted.mean(0)).abs() < 4.5 * error + 1.5).all()


def test_draws_follow_torch_s_seed_and_differ_between_batches_and_epochs():
    dataset = cifar([ramp()] * 16, v1.Compose([v1.RandomCrop(8), v1.ToTensor()]))

    def two_epochs(seed):
        torch.manual_seed(seed)
        loader = ml.DataLoader(dataset, 4, num_workers=2, fuse=True)
        return [images.numpy().tobytes() for _ in range(2) for images, _ in loader]

    first = two_epochs(1)
    assert len(set(first)) == 8
    assert first == two_epochs(1) != two_epochs(2)


def mirror(image):
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def test_other_steps_run_in_python_and_are_named_once(monkeypatch):
    steps = [v1.Pad(2), mirror, v1.ToTensor(), v1.Lambda(torch.sqrt), v1.Normalize(MEAN, STD)]
    dataset = scenes(v1.Compose(steps))
    theirs = list(torch.utils.data.DataLoader(dataset, 4))
    monkeypatch.setattr(v1.Normalize, "forward", None)  # ours takes over again after each
    monkeypatch.setattr(v1.ToTensor, "__call__", None)
    loader = ml.DataLoader(dataset, 4, fuse=True)
    with pytest.warns(UserWarning, match="no kernel for mirror, Lambda as given") as said:
        assert_close(list(loader), theirs, 1e-5)
        assert_close(list(loader), theirs, 1e-5)
    assert len(said) == 1


def test_a_subclass_that_reads_its_own_way_is_left_alone():
    class Inverted(datasets.CIFAR10):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return 1 - image, label

    dataset = scenes(v1.ToTensor())
    dataset.__class__ = Inverted
    with pytest.warns(UserWarning, match="changes nothing for this Inverted"):
        assert_close(*both(dataset))


def test_other_collations_keys_and_a_changed_transform(photos):
    dataset = datasets.ImageFolder(photos, v1.ToTensor())
    assert_close(*both(dataset, batch_size=None), 1.1 / 255)
    ours, theirs = both(dataset, collate_fn=lambda samples: [s[0].shape for s in samples])
    assert ours == theirs

    dataset = scenes(v1.ToTensor())
    assert_close(*both(dataset, sampler=[-1, 0]))
    with pytest.raises(IndexError):
        list(ml.DataLoader(dataset, sampler=[6], fuse=True))
    loader = pickle.loads(pickle.dumps(ml.DataLoader(dataset, 2, fuse=True)))
    assert next(iter(loader))[0].dtype == torch.float32
    loader.dataset.transform = v1.PILToTensor()
    assert next(iter(loader))[0].dtype == torch.uint8


def test_a_damaged_file_is_named(photos):
    (photos / "a/RGB.jpg").write_bytes((photos / "a/RGB.jpg").read_bytes()[:1500])
    dataset = datasets.ImageFolder(photos, v1.Compose([v1.Resize((8, 8)), v1.ToTensor()]))
    with pytest.raises(OSError, match=r"a/RGB\.jpg"):
        list(ml.DataLoader(dataset, 6, fuse=True))
