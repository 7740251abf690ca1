import gzip
import tracemalloc
import zlib

import numpy as np
import pytest

from mploader.formats import compressed
from mploader.formats.compressed import Inflated, access_points

CONTENT = np.random.default_rng(0).integers(97, 105, 1_500_000, np.uint8).tobytes()
PACKINGS = {
    "gzip": lambda data: gzip.compress(data, 1),
    "zlib": lambda data: zlib.compress(data, 1),
    "stored": lambda data: gzip.compress(data, 0),
    "members": lambda data: b"".join(
        gzip.compress(data[at : at + 70_001], 1) + gzip.compress(b"") + bytes(at % 3)
        for at in range(0, len(data), 70_001)
    ),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_any_range_is_the_content(tmp_path, monkeypatch, packing):
    monkeypatch.setattr(compressed, "SPACING", 100_000)
    path = tmp_path / "data"
    path.write_bytes(PACKINGS[packing](CONTENT))
    seen = []
    reader = Inflated(str(path), access_points(str(path), seen.append))

    assert b"".join(seen) == CONTENT == reader.read(0, 1 << 40)
    assert reader.size == len(CONTENT)
    assert len(reader.starts) > 1
    rng = np.random.default_rng(1)
    for start in [*reader.starts, *rng.integers(len(CONTENT), size=40), len(CONTENT)]:
        for length in (0, 1, 7, int(rng.integers(200_000))):
            assert reader.read(start, start + length) == CONTENT[start : start + length]
            start += length


def test_empty_content(tmp_path):
    (path := tmp_path / "data").write_bytes(gzip.compress(b""))
    assert Inflated(str(path), access_points(str(path))).read(0, 10) == b""


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_every_cut_and_a_bad_checksum_name_the_file(tmp_path, pack):
    whole, path = pack(CONTENT[:200]), tmp_path / "data"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="data is cut short"):
            access_points(str(path))
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(ValueError, match=r"data is damaged.*incorrect"):
        access_points(str(path))
    path.write_bytes(whole + b"more")
    with pytest.raises(ValueError, match=r"data (is damaged|has other data)"):
        access_points(str(path))


def test_memory_does_not_follow_the_content(tmp_path):
    (path := tmp_path / "data").write_bytes(gzip.compress(bytes(40 << 20), 1))
    tracemalloc.start()
    try:
        reader = Inflated(str(path), access_points(str(path)))
        assert sum(map(len, reader.pieces(5))) == (40 << 20) - 5
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()
