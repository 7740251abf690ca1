"""Our JPEG kernels beside libjpeg-turbo, which Pillow uses."""

import io
import os

import cv2
import numpy as np
import pytest
from jpeg_files import by_opencv, by_pillow, decoded, made_up, photo, segment, with_comment
from PIL import Image

from mploader import transforms, vision
from mploader.columns import columns
from mploader.columns.block import blamed
from mploader.imaging import jpeg, jpeg_baseline
from mploader.imaging.encoded import EncodedImages
from mploader.imaging.jpeg_index import ScanIndex
from mploader.imaging.regions import Regions

# For a long run, raise this and set NUMBA_BOUNDSCHECK=1, which checks the vector code too.
ROUNDS = int(os.environ.get("MPLOADER_FUZZ_ROUNDS", "400"))

OURS = {
    "4:4:4": lambda h, w: by_pillow(photo(h, w), subsampling=0),
    "4:2:2": lambda h, w: by_pillow(photo(h, w), subsampling=1),
    "4:2:0": lambda h, w: by_pillow(photo(h, w), subsampling=2),
    "4:4:0": lambda h, w: by_opencv(photo(h, w), 440),
    "grey": lambda h, w: by_pillow(photo(h, w), "L"),
    "optimised": lambda h, w: by_pillow(photo(h, w), optimize=True, quality=90),
    "quality 1": lambda h, w: by_pillow(photo(h, w), quality=1),
    "quality 100": lambda h, w: by_pillow(photo(h, w), quality=100, subsampling=0),
    "extremes": lambda h, w: by_pillow(photo(h, w) // 128 * 255, quality=100, optimize=True),
    "restarts": lambda h, w: by_pillow(photo(h, w), restart_marker_blocks=3),
    "restart rows": lambda h, w: by_pillow(photo(h, w), restart_marker_rows=1, subsampling=1),
    "odd codes": lambda h, w: made_up(h, w, [0x22, 0x11, 0x11], seed=h),
    "FFmpeg's 4:2:2": lambda h, w: made_up(h, w, [0x22, 0x12, 0x12], 1),
    "FFmpeg's 4:4:4": lambda h, w: made_up(h, w, [0x12, 0x12, 0x12], 5),
    "wide colour": lambda h, w: made_up(h, w, [0x22, 0x21, 0x21]),
    "grey with factors": lambda h, w: made_up(h, w, [0x22], 2),
    "trailing bytes": lambda h, w: by_pillow(photo(h, w)) + b"\xff\xda and more",
}
OTHERS = {
    "progressive": lambda h, w: by_pillow(photo(h, w), progressive=True),
    "4:1:1": lambda h, w: by_opencv(photo(h, w), 411),
    "CMYK": lambda h, w: by_pillow(photo(h, w), "CMYK"),
    "RGB": lambda h, w: by_pillow(photo(h, w), keep_rgb=True),
    "16-bit steps": lambda h, w: by_pillow(photo(h, w), qtables=[[300] * 64] * 2),
    "uneven colour": lambda h, w: made_up(h, w, [0x22, 0x21, 0x11]),
    "fill bytes": lambda h, w: by_pillow(photo(h, w))[:-2] + b"\xff\xff\xd9",
}


@pytest.fixture
def index(monkeypatch):
    """It takes files of any size, with marks close together."""
    monkeypatch.setattr(jpeg_baseline, "LEAST_INDEXED_BYTES", 0)
    monkeypatch.setattr(jpeg_baseline, "MARK_BYTES", 200)
    index = ScanIndex(32 << 20)
    index.open()
    yield index
    index._arena = None


def by_kernels(data, window, index):
    """None if they leave the file to another decoder. Nothing round the window may change."""
    files, (top, left, bottom, right) = [np.frombuffer(data, np.uint8)], window
    framed = np.full((bottom - top + 2, right - left, 3), 77, np.uint8)
    cut = np.array([[top, left, bottom - top, right - left]])
    decode = jpeg_baseline.decoder(
        files, jpeg_baseline.read_headers(files), cut, [window], [0], 3, index
    )
    done = decode(0, 1, framed.ravel(), framed.strides[0])
    assert (framed[[0, -1]] == 77).all()
    return framed[1:-1] if done else None


def random_window(rng, height, width):
    (top, bottom), (left, right) = (sorted(rng.integers(0, n, 2).tolist()) for n in (height, width))
    return top, left, bottom + 1, right + 1


def part(image, window):
    return image[window[0] : window[2], window[1] : window[3]]


@pytest.mark.parametrize("kind", OURS)
def test_any_window_has_the_pixels_of_a_full_decode(kind, index):
    rng = np.random.default_rng(0)
    for height, width in [(1, 5), (2, 6), (16, 16), (17, 33), (47, 31), (50, 290), (64, 48)]:
        data = OURS[kind](height, width)
        whole, windows = decoded(data), [random_window(rng, height, width) for _ in range(10)]
        if height in (47, 64):  # each edge in every place, for the colours just beyond it
            windows += [w for y in range(height) for w in [(y, 0, height, 9), (0, 3, y + 1, 9)]]
            windows += [w for x in range(width) for w in [(0, x, 9, width), (20, 0, 30, x + 1)]]
        for window in [(0, 0, height, width), *windows]:
            for known in (None, index):
                assert np.array_equal(by_kernels(data, window, known), part(whole, window)), window


@pytest.mark.parametrize("kind", ["grey", "grey with factors", "4:2:0"])
def test_any_window_in_grey_is_as_pillow_converts_it(kind, index):
    rng, data = np.random.default_rng(0), OURS[kind](47, 75)
    whole = np.asarray(Image.open(io.BytesIO(data)).convert("L"))
    for window in [random_window(rng, 47, 75) for _ in range(30)]:
        np.testing.assert_array_equal(outcome(data, window, index, "L"), part(whole, window))


def test_every_colour_is_converted_as_libjpeg_does():
    levels = np.arange(0, 256, dtype=np.uint8)
    for luma in (0, 130, 255):
        planes = np.dstack(np.broadcast_arrays(np.uint8(luma), levels[:, None], levels))
        data = by_pillow(planes, quality=100, subsampling=0, keep_rgb=True)
        data = data.replace(b"R\x11\0G\x11\0B", b"\1\x11\0\2\x11\0\3").replace(b"Adobe", b"Other")
        data = data.replace(b"\3R\0G\0B\0", b"\3\1\0\2\0\3\0")
        np.testing.assert_array_equal(by_kernels(data, (0, 0, 256, 256), None), decoded(data))


@pytest.mark.parametrize("kind", OTHERS)
def test_unusual_files_take_the_plain_path(kind):
    data = OTHERS[kind](53, 70)
    assert by_kernels(data, (5, 7, 40, 50), None) is None
    crop = transforms.Compose([vision.Decode(), vision.Crop((5, 7), (35, 43))])
    np.testing.assert_array_equal(crop(data), decoded(data)[5:40, 7:50])


@pytest.mark.parametrize("width", range(1, 7))
def test_the_narrowest_images(width):
    data = by_pillow(photo(20, width))
    np.testing.assert_array_equal(transforms.Compose([vision.Decode()])(data), decoded(data))


@pytest.mark.parametrize("filter_", list(vision.Inter))
@pytest.mark.parametrize("size", [40, 150, 420])
def test_a_crop_after_a_resize_decodes_all_that_the_filter_reaches(filter_, size):
    data = by_pillow(photo(200, 260))
    for corner in [(0, 0), (size // 3, size // 2), (size - 13, size - 13)]:
        steps = [vision.Resize((size, size), filter_), vision.Crop(corner, 13)]
        expected = steps[1](steps[0](decoded(data)))
        np.testing.assert_array_equal(transforms.Compose([vision.Decode(), *steps])(data), expected)


def test_the_portable_vector_code_gives_the_same_pixels(run_script, tmp_path):
    for number, kind in enumerate(["4:2:0", "4:4:4", "grey"]):
        (tmp_path / f"{number}.jpg").write_bytes(OURS[kind](40, 75))
    source = """
        import pathlib, sys
        import numpy as np
        from PIL import Image
        from mploader import vision
        (decode := vision.Decode()).preload()
        for path in pathlib.Path(sys.argv[1]).glob("*.jpg"):
            expected = Image.open(path).convert("RGB")
            print(np.array_equal(decode(path.read_bytes()), expected))
    """
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    assert run_script(source, tmp_path, env=generic).split() == ["True"] * 3


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        scan = max(data.find(b"\xff\xda"), 30)
        at = int(rng.integers(2, scan + 14 if rng.random() < 0.5 else len(data)))
        match rng.integers(8):
            case 0:
                del data[at : at + rng.integers(1, 300)]
            case 1:
                data[at:at] = rng.choice([0, 0xD0, 0xD1, 0xD9, 0xFF], 4).astype(np.uint8).tobytes()
            case 2:
                data[at:-2] = bytes([rng.choice([0, 0x7F, 0xFE])]) * int(rng.integers(3000))
            case _:
                data[at : at + 1] = bytes([data[at % len(data)] ^ 1 << int(rng.integers(8))])
        data += bytes(max(scan + 50 - len(data), 0))
    return with_comment(bytes(data))


def opened(files, index, mode="RGB"):
    files = [np.frombuffer(data, np.uint8) for data in files]
    return Regions.whole(EncodedImages.of(files, np.arange(len(files)), mode, index=index))


def outcome(data, window, index, mode="RGB"):
    top, left, bottom, right = window
    try:
        return (
            opened([data], index, mode).crop(top, left, bottom - top, right - left).materialize()[0]
        )
    except ValueError as error:
        assert not isinstance(error.__cause__, IndexError)
        return None


@pytest.mark.parametrize("resized", [False, True])
def test_files_of_every_kind_may_follow_one_another(index, resized):
    rng, makers = np.random.default_rng(3), [*OURS.values(), *OTHERS.values()]
    makers += [lambda h, w: cv2.imencode(".png", photo(h, w))[1].tobytes()]
    files = [make(*rng.integers(5, 70, 2).tolist()) for make in makers * 2]
    for _ in range(4):
        chosen = [files[number] for number in rng.integers(len(files), size=80)]
        wholes = list(map(decoded, chosen))
        windows = np.array([random_window(rng, *whole.shape[:2]) for whole in wholes])
        cut = *windows[:, :2].T, *(windows[:, 2:] - windows[:, :2]).T
        halves = [opened(chosen[:30], index), opened(chosen, index).take(np.arange(30, 80))]
        ours, plain = columns.concat(halves).crop(*cut), Regions.of(wholes).crop(*cut)
        if resized:
            ours, plain = (each.resize(20, 24, "linear") for each in (ours, plain))
        for image, expected in zip(ours.rows(), plain.rows(), strict=True):
            np.testing.assert_array_equal(image, expected)


def test_a_damaged_file_among_sound_ones_is_the_one_blamed(index):
    files = [OURS["optimised"](40, 40 + number) for number in range(9)]
    files[5] = files[5][:-200]
    with pytest.raises(ValueError, match="cannot decode") as raised:
        opened(files, index).crop(1, 1, 9, 9).materialize()
    assert blamed(raised.value) == {"step": "Decode", "origin": 5}


def test_no_cut_or_changed_header_is_read_past_its_end(index):
    rng, data = np.random.default_rng(4), OURS["restarts"](20, 20)
    end = data.index(b"\xff\xda") + 14
    files = [np.frombuffer(data[:size], np.uint8).copy() for size in range(end + 1)]
    assert not jpeg_baseline.read_headers(files)[:, 0].any()
    files = np.tile(np.frombuffer(data, np.uint8), (20 * ROUNDS, 1))
    files[np.arange(len(files)), rng.integers(end, size=len(files))] = rng.integers(
        256, size=len(files)
    )
    for file, (height, width, *_) in zip(
        files, jpeg_baseline.read_headers(files).tolist(), strict=True
    ):
        if 0 < height * width < 10_000:
            assert jpeg.read_frame(file.data)[:2] == (height, width)
            by_kernels(file, (0, 0, height, width), index)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_has_one_outcome_whatever_the_crop_and_the_index(index):
    rng, closed, ours, refused = np.random.default_rng(1), ScanIndex(), 0, 0
    files = [make(35, 52) for make in OURS.values()]
    for _ in range(ROUNDS):
        data = mutated(rng, files[rng.integers(len(files))])
        try:
            height, width, _ = opened([data], closed).row_shape
        except ValueError:
            continue
        whole = outcome(data, (0, 0, height, width), closed)
        for known in (closed, index, index):
            window = random_window(rng, height, width)
            expected = None if whole is None else part(whole, window)
            assert np.array_equal(outcome(data, window, known), expected)
        refused += whole is None
        ours += by_kernels(data, window, index) is not None
    assert min(ours, refused) > ROUNDS // 10


def test_wrong_marks_cannot_lead_out_of_bounds(index):
    rng, data = np.random.default_rng(2), OURS["restarts"](90, 200)
    by_kernels(data, (0, 0, 1, 1), index)
    words = index._arena.writable_words
    marks, wrong = (
        words[words[: index._start + index._heads].max() // 8 + 4 : index._arena.used // 8],
        0,
    )
    for _ in range(ROUNDS // 5):
        marks[:] = rng.integers(-(2**63), 2**63, len(marks)) >> rng.choice([0, 14, 16])
        window = random_window(rng, 90, 200)
        wrong += not np.array_equal(by_kernels(data, window, index), part(decoded(data), window))
    assert wrong > ROUNDS // 10


def test_too_many_scans_are_refused():
    data = by_pillow(photo(300, 300), progressive=True)
    last = data.rindex(b"\xff\xda")
    for padding in (b"", segment(0xFE, b"\xff\xd9")):
        with pytest.raises(ValueError, match="more than 500 scans"):
            vision.Decode()(data[:-2] + padding + data[last : last + 12] * 600 + b"\xff\xd9")
    np.testing.assert_array_equal(vision.Decode()(data + b"\xff\xda\0\2" * 600), decoded(data))


def test_one_whole_image_does_not_load_the_compiler(run_script, tmp_path):
    (tmp_path / "a.jpg").write_bytes(by_pillow(photo(200, 200)))
    source = """
        import sys
        from mploader import vision
        print(*vision.Decode()(open(sys.argv[1], "rb").read()).shape, "numba" in sys.modules)
    """
    assert run_script(source, tmp_path / "a.jpg").split() == ["200", "200", "3", "False"]


def test_no_damage_reaches_outside_an_array(run_script, tmp_path):
    """The tests of damage again, with kernels that raise at any access out of bounds."""
    source = """
        import sys
        import numpy as np, pytest
        from mploader.kernels.records.checksums import masked_crc
        with pytest.raises(IndexError):  # the checks are on
            masked_crc(np.zeros(15, np.uint8), 0, 16)
        chosen = "past_its_end or one_outcome or wrong_marks or any_window_has"
        sys.exit(pytest.main([*sys.argv[1:], "-qx", "-k", chosen, "-p", "no:cacheprovider"]))
    """
    arguments = __file__, "--basetemp", tmp_path / "inner"
    assert f"{len(OURS) + 3} passed" in run_script(
        source, *arguments, env={"NUMBA_BOUNDSCHECK": "1"}
    )
