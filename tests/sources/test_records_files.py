"""What the file sources share: finding files, ordering their rows, and keeping their indexes."""

import os

import numpy as np
import pytest

import mploader as ml
from mploader.plan.base import OrderSeed
from mploader.samplers import Population
from mploader.sources.filesets import FileSampler, expand
from mploader.storage import derived
from mploader.storage.file import File

COUNTS = [5, 0, 9, 3, 6]


def test_expand(tmp_path):
    for name in ("b.x", "a.x", "[c].y"):
        (tmp_path / name).touch()
    found = expand("files", [tmp_path / "[c].y", str(tmp_path / "*.x")])
    assert [os.path.basename(file.path) for file in found] == ["[c].y", "a.x", "b.x"]
    for given, error in (
        (tmp_path / "*.z", FileNotFoundError),
        (tmp_path, OSError),
        ([], TypeError),
    ):
        with pytest.raises(error, match="files"):
            expand("files", given)


@pytest.mark.parametrize("shuffle", [mode for mode in ml.Shuffle if mode.name != "BLOCKS"])
@pytest.mark.parametrize(
    ("options", "lengths", "distinct"),
    [
        ({}, [8, 8, 8], 23),
        ({"remainder": "drop"}, [7, 7, 7], 21),
        ({"remainder": "spread", "within_files": True}, [7, 8, 8], 23),
        ({"equal_rows": False}, [8, 6, 9], 23),
        (
            {"equal_rows": False, "runs": [np.array([n // 2, n - n // 2]) for n in COUNTS]},
            [8, 6, 9],
            23,
        ),
    ],
)
def test_shards_cover_the_rows_with_keys_of_their_own(shuffle, options, lengths, distinct):
    rows, keys = [], []
    for shard, length in enumerate(lengths):
        sampler = FileSampler(COUNTS, shuffle, None, 3, shard, **options)
        order = sampler.order(Population(23, OrderSeed(1), None))
        assert order.length == length
        rows += order.rows(np.arange(length), 4).tolist()
        assert order.rows(np.arange(length)[::-1], 4).tolist() == rows[: -length - 1 : -1]
        keys += order.unsharded(np.arange(length)).tolist()
    assert len(set(rows) & set(range(23))) == distinct
    assert len(set(keys)) == len(keys)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLOADER_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "data" / "file").parent.mkdir()
    path.write_bytes(b"\1" * (4 << 20))
    return path


def first_byte(path, scans):
    def scan():
        scans.append(path)
        return np.fromfile(path, np.uint8, 1)

    return derived.cached_index(File.at(path), "test", scan).tolist()


def test_an_index_is_kept_but_never_stale(data):
    scans, before = [], data.stat()
    assert first_byte(data, scans) == first_byte(data, scans) == [1]
    assert len(scans) == 1
    with open(data, "r+b") as file:
        file.write(b"\2")
    while data.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock is coarse
        data.touch()
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first_byte(data, scans) == [2]
    assert os.listdir(data.parent) == ["file"]
    (kept,) = derived.cache_folder().rglob("*.npy")
    kept.write_bytes(kept.read_bytes()[:-1])
    assert first_byte(data, scans) == [2]


def test_of_ranks_that_start_at_once_one_scans(data, run_script):
    source = """
        import os, sys, time, numpy as np
        from mploader.storage.file import File
        from mploader.storage.derived import cached_index
        def scan():
            os.write(1, b"scan ")
            time.sleep(0.2)
            return np.arange(1000)
        os.fork(), os.fork()
        os.write(1, b"%d " % cached_index(File.at(sys.argv[1]), "test", scan).sum())
    """
    assert sorted(run_script(source, data).split()) == ["499500"] * 4 + ["scan"]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"a": {"rank": 1}}, "needs a name and a 'type'"),
        ({"a": {"type": "integer8"}}, "must be a NumPy dtype"),
        ({"a": {"type": "int8", "shape": [-1, -1]}}, "one -1"),
        ([{"name": "a", "type": "int8"}] * 2, "twice"),
    ],
)
def test_a_wrong_schema_is_refused(columns, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        ml.Schema({"columns": columns})
