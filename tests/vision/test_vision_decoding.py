import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import mploader as ml
from mploader import transforms, vision


def picture(height=45, width=70, seed=0):
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 230, (5, 7, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + rng.integers(0, 24, smooth.shape, np.uint8))


def encoded(image, kind="jpeg", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def png(width, height, colour_type, scanlines, palette=None):
    header = struct.pack(">IIBBBBB", width, height, 8, colour_type, 0, 0, 0)
    packed = zlib.compress(scanlines)
    chunks = [b"IHDR" + header, b"IDAT" + packed[:5], b"IDAT" + packed[5:], b"IEND"]
    chunks[1:1] = [b"PLTE" + palette] if palette else []
    framed = [(len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("kind", "modes"),
    [
        ("jpeg", ["RGB", "L", "CMYK"]),
        ("png", ["RGB", "RGBA", "L", "LA", "P", "1"]),
        ("bmp", ["RGB", "P"]),
        ("gif", ["P"]),
        ("tiff", ["RGB", "CMYK"]),
        ("webp", ["RGB", "RGBA"]),
    ],
)
def test_every_colour_mode_gives_pillows_rgb(kind, modes):
    for mode in modes:
        for options in [{}, {"progressive": True}]:
            data = encoded(picture().convert(mode), kind, **options)
            np.testing.assert_array_equal(vision.Decode()(data), by_pillow(data), strict=True)


def test_cmyk_is_not_inverted():
    data = encoded(Image.new("RGB", (16, 16), (200, 30, 90)).convert("CMYK"), quality=100)
    assert np.abs(vision.Decode()(data).astype(int) - (200, 30, 90)).max() <= 2


@pytest.mark.parametrize("kind", ["png", "tiff"])
def test_sixteen_bits_are_scaled_or_kept(kind):
    grey = np.linspace(0, 65535, 600).astype(np.uint16).reshape(20, 30)
    data = encoded(Image.fromarray(grey), kind)
    np.testing.assert_array_equal(vision.Decode()(data), np.dstack([grey >> 8] * 3))
    np.testing.assert_array_equal(vision.Decode(mode="L")(data), grey >> 8)
    np.testing.assert_array_equal(vision.Decode(mode="stored")(data), grey, strict=True)


def test_a_palette_mask_can_keep_its_class_numbers():
    mask = picture().quantize(7)
    np.testing.assert_array_equal(vision.Decode(mode="stored")(encoded(mask, "png")), mask)


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (2, 3), (3, 1), (4, 2), (6, 4)])
@pytest.mark.parametrize("levels", [4, 256])
def test_every_png_filter_is_undone(colour_type, channels, levels):
    rng = np.random.default_rng(1)
    for width in (1, 2, 97):
        lines = rng.integers(0, levels, (200, 1 + width * channels), np.uint8)
        lines[:, 0] = rng.integers(0, 5, 200)
        palette = rng.bytes(3 * min(width + 200, 256)) if colour_type == 3 else None
        data = png(width, 200, colour_type, lines.tobytes(), palette)
        image = Image.open(io.BytesIO(data))
        for mode in ("RGB", "L", "stored"):
            expected = np.asarray(image if mode == "stored" else image.convert(mode))
            np.testing.assert_array_equal(vision.Decode(mode=mode)(data), expected, strict=True)
        crop = transforms.Compose([vision.Decode(), vision.Crop((20, 0), (50, 1))])
        np.testing.assert_array_equal(crop(data), by_pillow(data)[20:70, :1])


def plain_bitmaps(width):
    pixels = np.random.default_rng(width).integers(256, size=(5, width, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    bmp = encoded(image, "bmp")
    yield bmp
    yield bmp[:22] + struct.pack("<i", -5) + bmp[26:]  # from the top down
    yield bmp[:10] + struct.pack("<II", 150, 124) + bmp[18:54] + bytes(96) + bmp[54:] + b"more"
    yield from (encoded(each, "ppm") for each in (image, image.convert("L"), image.convert("1")))
    yield b"P6 # made by 3 4\r\n %d\t#\n5\n255\n" % width + b"\n#" + pixels.tobytes()
    yield b"P5\n%d 5\n100\n" % width + (pixels[..., 0] % 101).tobytes()


@pytest.mark.parametrize("width", [1, 2, 3, 4, 37])
def test_uncompressed_files_give_pillows_pixels(width):
    for data in plain_bitmaps(width):
        image = Image.open(io.BytesIO(data))
        for mode in ("RGB", "L", "stored"):
            expected = np.asarray(image if mode == "stored" else image.convert(mode))
            if mode == "stored" and image.mode == "1":
                expected = (~expected).astype(np.uint8)  # in the file, 1 is black
            elif mode == "stored" and b"\n100\n" in bytes(data[:12]):
                expected = np.frombuffer(data[-5 * width :], np.uint8).reshape(5, width)
            found = vision.Decode(mode=mode)(data)
            np.testing.assert_array_equal(found, expected, strict=True)
            assert found.flags.writeable
        crop = transforms.Compose([vision.Decode(), vision.Crop((1, 0), (2, 1))])
        np.testing.assert_array_equal(crop(data), by_pillow(data)[1:3, :1])


@pytest.mark.filterwarnings("ignore")
def test_a_changed_bitmap_header_gives_pillows_pixels_or_an_error():
    rng, decoded = np.random.default_rng(0), 0
    for data in [*plain_bitmaps(7)] * 150:
        changed = bytearray(data)
        changed[rng.integers(min(len(data), 54))] = rng.choice(list(b"\0\1\4\x18\xff 15#\n"))
        try:
            found = vision.Decode()(changed)
        except ValueError:
            continue
        decoded += 1
        np.testing.assert_array_equal(found, by_pillow(changed), strict=True)
    assert decoded > 300


def test_a_damaged_palette_is_an_error():
    data = png(2, 1, 3, b"\0\0\1", b"abcdef")
    with pytest.raises(ValueError, match="sound header"):
        vision.Decode()(data.replace(b"abcdef", b"abcdeg"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_exif_orientation_is_applied_only_on_request(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(picture(), kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(vision.Decode()(data), by_pillow(data))
    np.testing.assert_array_equal(vision.Decode(apply_exif=True)(data), upright)


@pytest.mark.parametrize(
    "options",
    [
        {"subsampling": 0},
        {"subsampling": 1},
        {"subsampling": 2},
        {"optimize": True},
        {"progressive": True},
        {"restart_marker_blocks": 3},
        {"kind": "png"},
    ],
    ids=str,
)
def test_decoding_only_a_crop_changes_no_pixel(options):
    data = encoded(picture(53, 37), **options)
    whole = by_pillow(data)
    for bottom in range(1, 54):
        crop = vision.Crop((bottom // 2, 3), (bottom - bottom // 2, 30))
        cut = transforms.Compose([vision.Decode(), crop])(data)
        np.testing.assert_array_equal(cut, whole[bottom // 2 : bottom, 3:33])


def test_harmless_oddities_are_accepted():
    data = encoded(picture())
    tables = data.index(b"\xff\xdb")
    for odd in (
        data + b"trailing bytes",
        data[:-2] + bytes(40) + data[-2:],
        data[:tables] + b"\xff\xff" + data[tables:],
        data[:tables] + b"junk" + data[tables:],
    ):
        np.testing.assert_array_equal(vision.Decode()(odd), by_pillow(data))


def test_bytes_come_in_any_form():
    data = encoded(picture(), "bmp") + bytes(3)
    for form in (bytearray(data), np.frombuffer(data, np.uint8), np.array([data]), np.array(data)):
        np.testing.assert_array_equal(vision.Decode()(form), picture())
    with pytest.raises(TypeError, match="decoded already"):
        vision.Decode()(np.asarray(picture()))
    with pytest.raises(ValueError, match="Decode"):
        vision.Resize(8)(np.frombuffer(data, np.uint8))


def damaged_files():
    jpeg, plain = encoded(picture(200, 90)), encoded(picture(200, 90), "png")
    size_at = jpeg.index(b"\xff\xc0") + 5
    bmp = encoded(picture(), "bmp")
    return {
        "empty": (b"", "empty"),
        "text": (b"<html>404</html>", "not an image"),
        "half jpeg": (jpeg[: len(jpeg) // 2], "cannot decode"),
        "jpeg header": (jpeg[:100], "header"),
        "half png": (plain[: len(plain) // 2], "cannot decode"),
        "changed png": (plain[:5000] + b"oops" + plain[5004:], "cannot decode"),
        "absurd jpeg": (jpeg[:size_at] + b"\xf0\0\xf0\0" + jpeg[size_at + 4 :], "61440 x 61440"),
        "absurd png": (png(10**6, 10**6, 2, b"\0"), "1000000 x 1000000"),
        "absurd bmp": (bmp[:18] + struct.pack("<ii", 10**5, 10**5) + bmp[26:], "exceeds limit"),
    }


@pytest.mark.parametrize("name", damaged_files())
def test_a_damaged_file_is_an_error_that_names_it(name, tmp_path):
    data, cause = damaged_files()[name]
    (tmp_path / "cats").mkdir()
    for number in range(5):
        (tmp_path / "cats" / f"{number}.jpg").write_bytes(encoded(picture(seed=number)))
    (tmp_path / "cats" / "3.jpg").write_bytes(data)
    steps = [vision.Decode(), vision.Crop((0, 0), 8), vision.Resize(4), vision.ToTensor()]
    dataset = ml.ImageFolderDataset(tmp_path).map(steps, "image", num_parallel_workers=2)
    with pytest.raises(ValueError, match=cause) as caught:
        list(dataset.batch(5))
    assert "3.jpg" in " ".join([str(caught.value), *caught.value.__notes__])


def test_a_hole_in_a_jpeg_is_not_filled_with_grey():
    data = encoded(picture(200, 90))
    with pytest.raises(ValueError, match=r"(?i)premature end"):
        vision.Decode()(data[:2000] + data[4000:])


def test_corrupted_files_decode_or_raise_value_error():
    rng, failures = np.random.default_rng(2), 0
    decode = transforms.Compose([vision.Decode(), vision.RandomResizedCrop(8)])
    for kind in ("jpeg", "png"):
        for _ in range(300):
            data = np.frombuffer(encoded(picture(20, 24), kind), np.uint8).copy()
            data[rng.integers(0, 700, 2)] = rng.integers(0, 256, 2)
            try:
                assert decode(data).shape == (8, 8, 3)
            except ValueError:
                failures += 1
    assert 200 < failures < 600


@pytest.mark.parametrize(("workers", "method"), [(0, "fork"), (2, "fork"), (2, "spawn")])
def test_the_fused_recipe_equals_its_steps_done_apart(tmp_path, workers, method):
    (tmp_path / "cats").mkdir()
    for number in range(21):
        image = picture(40 + 7 * number, 150 - 5 * number, number)
        image = image.convert(["RGB", "L", "CMYK"][number % 3])
        (tmp_path / "cats" / f"{number}.jpg").write_bytes(encoded(image))
    mean, std = np.float32([120, 110, 100]), np.float32([60, 61, 62])

    def load(*last):
        ml.config.set_seed(3)
        dataset = ml.ImageFolderDataset(tmp_path).map(vision.Decode(), "image")
        dataset = dataset.map(
            [vision.RandomResizedCrop(160), vision.RandomHorizontalFlip()], "image"
        )
        for step in last:
            dataset = dataset.map(step, "image")
        return np.concatenate([images for images, _ in dataset.batch(8)])

    ml.config.set_num_parallel_workers(0)
    expected = ((load() - mean) * (1 / std)).transpose(0, 3, 1, 2)
    ml.config.set_num_parallel_workers(workers)
    ml.config.set_multiprocessing_start_method(method)
    fused = load(vision.Normalize(mean, std), vision.HWC2CHW())
    np.testing.assert_array_equal(fused, expected, strict=True)


def test_crop_decode_resize_of_the_whole_image_is_pillows_decoding():
    data = encoded(picture(48, 48))
    whole = vision.RandomCropDecodeResize(48, scale=(1, 1), ratio=(1, 1))
    np.testing.assert_array_equal(whole(np.frombuffer(data, np.uint8)), by_pillow(data))
    part = vision.RandomCropDecodeResize(48, scale=(0.2, 0.3))(np.frombuffer(data, np.uint8))
    assert part.shape == (48, 48, 3)
    assert (part != by_pillow(data)).mean() > 0.5


def test_steps_after_to_pil_act_as_on_pillows_images():
    data, seen = encoded(picture()), []

    def mirror(image):
        seen.append(image.size)
        return ImageOps.mirror(image)

    maybe = transforms.RandomApply([vision.Resize((9, 14))], 1.0)
    steps = transforms.Compose([vision.Decode(to_pil=True), maybe, mirror, vision.ToNumpy()])
    result = transforms.Compose([steps])(data)
    expected = Image.fromarray(by_pillow(data)).resize((14, 9), Image.Resampling.BILINEAR)
    assert seen == [(14, 9)]
    assert np.abs(result.astype(int) - ImageOps.mirror(expected)).max() <= 1
    assert vision.ToPIL()(np.zeros((2, 3, 1), np.uint8)).mode == "L"


@pytest.mark.parametrize("before", ["", "import cv2; cv2.blur(np.ones((2000, 2000)), (9, 9))"])
def test_opencv_threads_do_not_hang_a_forked_worker(run_script, before):
    printed = run_script(f"""
        import numpy as np
        import mploader as ml
        from mploader import vision
        {before}
        blur = vision.GaussianBlur(9)
        rows = ml.NumpySlicesDataset(np.ones((6, 900, 900), np.uint8), ["image"])
        for step in (lambda image: blur(image), blur):
            print(sum(x.mean() for x, in rows.map(step, "image", num_parallel_workers=2)))
    """)
    assert printed.split() == ["6.0", "6.0"]


@pytest.mark.parametrize("stored", ["RGB", "L", "CMYK"])
def test_a_jpeg_in_each_mode_is_as_pillow_gives_it(stored):
    data = encoded(picture(120, 130).convert(stored), quality=95)
    image = Image.open(io.BytesIO(data))
    for mode, expected in {"L": image.convert("L"), "stored": image}.items():
        for decode in (vision.Decode(mode=mode), transforms.Compose([vision.Decode(mode=mode)])):
            np.testing.assert_array_equal(decode(data), np.asarray(expected), strict=True)
