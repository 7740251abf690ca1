"""Image files whose values Pillow would change, and JPEG files that lack their end."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from mploader import vision

WIDE = np.random.default_rng(0).integers(0, 1 << 16, (3, 5, 4), np.uint16)


def png(width, bits, colour, row):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, 1, bits, colour, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"\0" + row))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def tiff(width, bits, row, photometric=1, sample_format=1):
    tags = {256: width, 257: 1, 258: bits, 262: photometric, 273: 98, 279: len(row)}
    entries = [struct.pack("<HHIH2x", k, 3, 1, v) for k, v in (tags | {339: sample_format}).items()]
    return b"II*\0\x08\0\0\0\7\0" + b"".join(entries) + bytes(4) + row


def saved(pixels, kind, **options):
    Image.fromarray(pixels).save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


FILES = {
    "1-bit PNG": (png(3, 1, 0, b"\x60"), [0, 1, 1]),
    "2-bit PNG": (png(4, 2, 0, b"\x1b"), [0, 1, 2, 3]),
    "4-bit PNG": (png(2, 4, 0, b"\x1f"), [1, 15]),
    "16-bit grey and alpha": (
        png(1, 16, 4, WIDE[0, 0, :2].astype(">u2").tobytes()),
        WIDE[0, 0, :2],
    ),
    "16-bit RGB PNG": (png(5, 16, 2, WIDE[0, :, :3].astype(">u2").tobytes()), WIDE[0, :, :3]),
    "16-bit RGBA PNG": (png(5, 16, 6, WIDE[0].astype(">u2").tobytes()), WIDE[0]),
    "16-bit RGB TIFF": (cv2.imencode(".tiff", WIDE[..., 2::-1])[1].tobytes(), WIDE[..., :3]),
    "4-bit TIFF": (tiff(2, 4, b"\x1e"), [1, 14]),
    "TIFF with white as 0": (tiff(2, 8, b"\1\2", photometric=0), [1, 2]),
    "fax": (tiff(3, 1, b"\x60", photometric=0), [0, 1, 1]),
    "signed TIFF": (tiff(2, 8, b"\xff\1", sample_format=2), [-1, 1]),
    "32-bit TIFF": (tiff(1, 32, b"\xff" * 4), [2**32 - 1]),
    "PGM up to 20": (b"P5 3 1 20\n\0\1\x14", [0, 1, 20]),
    "PGM up to 1000": (b"P5 2 1 1000\n\0\1\3\xe8", [1, 1000]),
    "16-bit PPM": (b"P6 1 1 65535\n\0\1\1\0\xff\xfe", [1, 256, 65534]),
    "PPM as text": (b"P3 1 1 999\n1 # red\n 2 998\n", [1, 2, 998]),
    "16-bit JPEG 2000": (saved(WIDE[..., 0].copy(), "jpeg2000"), WIDE[..., 0]),
}


@pytest.mark.parametrize("name", FILES)
def test_stored_gives_the_files_values(name):
    data, values = FILES[name]
    assert vision.Decode(mode="stored")(data).ravel().tolist() == np.ravel(values).tolist()


def test_stored_refuses_what_it_would_narrow():
    data = cv2.imencode(".jp2", np.tile(WIDE[..., :3], (20, 20, 1)))[1]
    with pytest.raises(ValueError, match="exactly"):
        vision.Decode(mode="stored")(data.ravel())


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_jpeg_may_lack_its_end_marker_and_nothing_more(options):
    data = saved(
        np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8), "jpeg", **options
    )
    whole = np.asarray(Image.open(io.BytesIO(data)))
    for cut in (1, 2):
        np.testing.assert_array_equal(vision.Decode()(data[:-cut]), whole)
    for size in range(data.index(b"\xff\xda"), len(data) - 2):
        with pytest.raises(ValueError, match=r"image|JPEG"):
            vision.Decode()(data[:size])
    with pytest.raises(ValueError, match=r"image|JPEG"):
        vision.Decode()(data[:-40] + bytes(4000))  # a download that stopped
