"""Images that have tripped other loaders, through a pipeline and through ``DataLoader``."""

import io
import struct
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from jpeg_files import by_pillow, photo
from PIL import Image, ImageFile, ImageOps
from torchvision import datasets
from torchvision import transforms as tv

import mploader as ml
from mploader import transforms, vision

WAYS = ["pipeline", "pipeline in DataLoader", "fuse"]


def saved(root, files):
    (root / "class").mkdir()
    for name, data in files.items():
        (root / "class" / name).write_bytes(data)
    return sorted((root / "class").iterdir())


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def middles(root, way, size, **options):
    """The middle of each image in the folder, with its channels last."""
    if way == "fuse":
        dataset = datasets.ImageFolder(root, tv.Compose([tv.CenterCrop(size), tv.PILToTensor()]))
        loader = ml.DataLoader(dataset, 3, num_workers=2, fuse=True)
        return torch.cat([images for images, _ in loader]).permute(0, 2, 3, 1).numpy()
    steps = [vision.Decode(**options), vision.CenterCrop(size)]
    rows = ml.ImageFolderDataset(root, shuffle=False, num_parallel_workers=2).map(steps, "image")
    batches = rows.batch(3) if way == "pipeline" else ml.DataLoader(rows, 3)
    return np.concatenate([images for images, _ in batches])


@pytest.mark.parametrize("way", WAYS)
def test_every_colour_mode_in_one_folder_gives_pillows_rgb(tmp_path, way):
    image = Image.fromarray(photo(100, 120))
    kinds = {"jpeg": ["RGB", "CMYK", "L"], "png": ["P", "RGBA", "LA", "1"]}
    files = {f"{m}.{kind}": encoded(image.convert(m), kind) for kind in kinds for m in kinds[kind]}
    files["misnamed.jpeg"] = files["RGBA.png"]
    expected = [np.asarray(Image.open(path).convert("RGB")) for path in saved(tmp_path, files)]
    np.testing.assert_array_equal(middles(tmp_path, way, 40), np.stack(expected)[:, 30:70, 40:80])


@pytest.mark.parametrize(
    ("way", "options"), [*((w, {}) for w in WAYS), *((w, {"apply_exif": True}) for w in WAYS[:2])]
)
def test_every_decoder_turns_an_image_only_on_request(tmp_path, way, options):
    (exif := Image.Exif())[0x0112] = 6
    image = Image.fromarray(photo(40, 100))
    files = {
        "kernels.jpg": encoded(image, "jpeg", exif=exif, quality=98),
        "progressive.jpg": encoded(image, "jpeg", exif=exif, progressive=True),
        "cmyk.jpg": encoded(image.convert("CMYK"), "jpeg", exif=exif),
        "plain.png": encoded(image, "png", exif=exif),
    }
    opened = [Image.open(io.BytesIO(path.read_bytes())) for path in saved(tmp_path, files)]
    shown = np.stack(
        [(ImageOps.exif_transpose(i) if options else i).convert("RGB") for i in opened]
    )
    expected = shown[:, 40:60, 10:30] if options else shown[:, 10:30, 40:60]
    np.testing.assert_array_equal(middles(tmp_path, way, 20, **options), expected)


class Decoded(torch.utils.data.Dataset):
    def __init__(self, log):
        self.log = log

    def __len__(self):
        return 16

    def __getitem__(self, number):
        with open(self.log, "a") as file:
            print(number, file=file)
        return photo(20, 20, number), number


@pytest.mark.parametrize("way", WAYS[:2])
def test_a_cache_decodes_each_sample_once_and_what_follows_still_varies(tmp_path, way):
    rows = ml.GeneratorDataset(Decoded(tmp_path / "log"), ["image", "n"], num_parallel_workers=4)
    rows = rows.cache().map(vision.RandomCrop(8), "image")
    batches = rows.batch(4) if way == "pipeline" else ml.DataLoader(rows, 4)
    epochs = [
        {int(n): np.asarray(i).tobytes() for batch in batches for i, n in zip(*batch, strict=True)}
        for _ in range(3)
    ]
    assert Counter((tmp_path / "log").read_text().split()) == {str(n): 1 for n in range(16)}
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert sum(epochs[0][n] != epochs[1][n] for n in range(16)) > 12


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_or_empty_file_is_named(tmp_path, way, kept):
    data = by_pillow(photo(200, 200))
    saved(tmp_path, {"a.jpg": data, "cut.jpg": data[: int(kept * len(data))], "z.jpg": data})
    with pytest.raises((ValueError, OSError)) as caught:
        middles(tmp_path, way, 8)
    assert "cut.jpg" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *[("jpeg", mode, {}) for mode in ("RGB", "L", "CMYK")],
        ("jpeg", "RGB", {"progressive": True}),
        ("jpeg", "RGB", {"restart_marker_rows": 1}),
        *[("png", mode, {}) for mode in ("RGB", "P")],
        *[(kind, "RGB", {}) for kind in ("bmp", "gif", "tiff", "webp", "ppm", "jpeg2000", "avif")],
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_truncated_image_raises_though_the_crop_is_whole(
    monkeypatch, kind, mode, options, lenient
):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)  # as some libraries set it
    data = encoded(Image.fromarray(photo(160, 120)).convert(mode), kind, **options)
    cuts = [data[: len(data) * share // 100] for share in (1, 50, 97)]
    cuts += [cut + b"\xff\xd9" for cut in cuts if kind == "jpeg"]  # closed, as by a repair tool
    for result in ("RGB", "L", "stored"):
        steps = transforms.Compose([vision.Decode(mode=result), vision.Crop((0, 0), 8)])
        assert steps(data).shape[:2] == (8, 8)
        for cut in cuts:
            with pytest.raises(ValueError, match=r"cannot|not an image"):
                steps(cut)


@pytest.mark.parametrize("kind", ["png", "gif"])
def test_damage_that_pillow_was_told_to_ignore_still_raises(monkeypatch, kind):
    data = encoded(Image.fromarray(photo(160, 120)), kind)
    middle = len(data) // 2
    damaged = data[:middle] + b"\xff" * 2000 + data[middle + 2000 :]
    with pytest.raises(OSError):
        Image.open(io.BytesIO(damaged)).load()
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(ValueError, match="cannot decode"):
        vision.Decode()(damaged)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


def test_other_threads_keep_pillows_leniency_while_we_decode(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    cut = encoded(Image.fromarray(photo(160, 120)), "bmp")[:-5000]

    def ours(_):
        with pytest.raises(ValueError, match="truncated"):
            vision.Decode()(cut)

    with ThreadPoolExecutor(3) as threads:
        failures = threads.map(ours, range(300))
        assert all(Image.open(io.BytesIO(cut)).load() for _ in range(300))
        assert len(list(failures)) == 300
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


def test_claimed_sizes_are_refused_under_a_cap_on_memory_and_time(tmp_path, run_script):
    image = Image.fromarray(photo(64, 64))
    jpeg, bmp, gif, png, tiff = (encoded(image, k) for k in ("jpeg", "bmp", "gif", "png", "tiff"))
    at, files = jpeg.index(b"\xff\xc0") + 5, {}
    for side in (13_000, 60_000):  # under the limit, and over it
        sizes = [struct.pack("<HHII", tag, 4, 1, n) for n in (64, side) for tag in (256, 257)]
        files |= {
            f"{side}.jpg": jpeg[:at] + side.to_bytes(2) * 2 + jpeg[at + 4 :],
            f"{side}.png": png[:16] + side.to_bytes(4) * 2 + png[24:],
            f"{side}.bmp": bmp[:18] + struct.pack("<ii", side, side) + bmp[26:],
            f"{side}.ppm": b"P6 %d %d 255 abc" % (side, side),
            f"{side}.tif": tiff.replace(sizes[0], sizes[2]).replace(sizes[1], sizes[3]),
        }
    files["padded.jpg"] = files["60000.jpg"] + bytes(4 << 20)
    files["60000.gif"] = gif[:6] + b"\x60\xea" * 2 + gif[10:]
    saved(tmp_path, files)
    source = """
        import pathlib, resource, sys
        import psutil
        from PIL import Image
        from mploader.vision import Decode
        Image.init()
        Image.MAX_IMAGE_PIXELS = None  # as many programs do
        room = psutil.Process().memory_info().vms + (100 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        seconds = int(sum(psutil.Process().cpu_times()[:2])) + 3
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        for path in pathlib.Path(sys.argv[1]).iterdir():
            try:
                Decode()(path.read_bytes())
            except ValueError as error:
                print(error)
    """
    errors = run_script(source, tmp_path / "class").splitlines()
    assert len(errors) == len(files)
    assert all("13000 x 13000" in error or "60000 x 60000" in error for error in errors)
