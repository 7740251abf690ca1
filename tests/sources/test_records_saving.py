"""``save`` to each format, and the MindRecord source, whose files it makes."""

import contextlib
import gzip
import json
import os
import sqlite3
import struct

import h5py
import numpy as np
import pytest
from contract import assert_same_rows, check_source
from record_files import column, dataset_of, example, framed

import mploader as ml
from mploader.formats import mindrecord_writer

NAMES = ["data.mindrecord", "data.tfrecord", "data.h5"]
SOURCES = dict(zip(NAMES, (ml.MindDataset, ml.TFRecordDataset, ml.HDF5Dataset), strict=True))


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(mindrecord_writer, "HEADER_BYTES", 16 << 10)
    monkeypatch.setattr(mindrecord_writer, "PAGE_BYTES", 4 << 10)


def every_type(count):
    rng = np.random.default_rng(0)
    return [
        {
            "bytes": np.frombuffer(rng.bytes(n * 30) + bytes(n % 2), np.uint8),
            "double": np.float64(n / 7),
            "floats": rng.random((n % 3, 2), np.float32),
            "id": np.int32(n),
            "ints": rng.integers(-(2**31), 2**31, 50, np.int32)
            >> rng.integers(32, size=50, dtype="i4"),
            "long": np.int64((-1) ** n * 3**n),
            "longs": rng.integers(-(2**63), 2**63, n) >> rng.integers(64, size=n),
            "text": "é" * (9 * n),
        }
        for n in range(count)
    ]


def numbers(count):
    return ml.NumpySlicesDataset(
        {"id": np.arange(count), "label": np.arange(count) % 3}, shuffle=False
    )


def test_mindrecord_contract(tmp_path):
    rows = every_type(40)
    paths = dataset_of(rows).save(tmp_path / "data", 3)
    assert sorted(os.listdir(tmp_path)) == [f"data{n}{end}" for n in "012" for end in ("", ".db")]
    check_source(ml.MindDataset(paths[1], shuffle=False), [list(row.values()) for row in rows])


def test_mindrecord_bytes_and_index_follow_the_format(tmp_path):
    row = {"a": np.array([1, -300, 2**20, -(2**40), 0]), "b": np.array([0.5], "f4"), "n": 7}
    (path,) = dataset_of([row, row]).save(tmp_path / "data")
    content = (tmp_path / "data").read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    with contextlib.closing(sqlite3.connect(f"{path}.db")) as index:
        _, page, start, stop, label = index.execute(
            "SELECT ROW_ID, PAGE_ID_BLOB, PAGE_OFFSET_BLOB, PAGE_OFFSET_BLOB_END, n_0 FROM INDEXES"
        ).fetchall()[1]
    packed = struct.pack(">I2B", 5, 0b00011011, 0) + struct.pack("<bhiqb", *row["a"])
    blob = struct.pack(">Q", len(packed)) + packed + struct.pack(">Q", 4) + struct.pack("<f", 0.5)
    at = header["header_size"] + page * header["page_size"]
    assert content[at + start : at + stop] == struct.pack("<Q", len(blob)) + blob
    assert label == 7


def test_finding_shards(tmp_path):
    paths = numbers(22).save(tmp_path / "data", 11)
    assert [os.path.basename(path) for path in paths[9:]] == ["data09", "data10"]
    for name in (paths[4], tmp_path / "data", tmp_path / "data*"):
        assert column(ml.MindDataset(name, shuffle=False), "id") == list(range(22))
    assert column(ml.MindDataset([paths[3], paths[1]], shuffle=False), "id") == [6, 7, 2, 3]
    assert len(ml.MindDataset.from_path(tmp_path)) == 22
    os.remove(paths[7])
    with pytest.raises(FileNotFoundError, match="data07, which is missing"):
        ml.MindDataset(paths[0])


def test_mindrecord_samplers_and_padding(tmp_path):
    path = numbers(10).save(tmp_path / "data", 2)[0]
    drawn = column(ml.MindDataset(path, ["id"], sampler=ml.PKSampler(2)), "id")
    assert [row % 3 for row in drawn] == [0, 0, 1, 1, 2, 2]
    assert column(ml.MindDataset(path, shuffle=ml.Shuffle.FILES), "id")[:2] in ([0, 1], [5, 6])

    def shard(number, **options):
        options = {"padded_sample": {"id": -1}, "num_padded": 2} | options
        return column(ml.MindDataset(path, "id", num_shards=3, shard_id=number, **options), "id")

    assert sorted(row for n in range(3) for row in shard(n)) == [-1, -1, *range(10)]
    with pytest.raises(ValueError, match="do not divide into 3"):
        shard(0, num_padded=1)
    with pytest.raises(ValueError, match=r"in padded_sample, 'id' holds 0\.5"):
        shard(0, padded_sample={"id": 0.5})


def test_a_cut_mindrecord_file_is_refused(tmp_path):
    (path,) = dataset_of(every_type(20)).save(tmp_path / "data")
    for size in (os.path.getsize(path) - 1, 20_000, 100, 3):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=r"data is .*(cut short|not a MindRecord)"):
            ml.MindDataset(path)


def test_version_2_stores_integers_as_they_are(tmp_path):
    values, path = np.array([5, -70_000], np.int32), tmp_path / "data"
    dataset_of([{"x": values.view(np.float32)}]).save(path)
    content = path.read_bytes().replace(b'"3.0"', b'"2.0"').replace(b'"float32"', b'"int32"  ')
    path.write_bytes(content)
    assert_same_rows(list(ml.MindDataset(path)), [[values]])


@pytest.mark.parametrize("name", ["data.tfrecord", "data.tfrecord.gz"])
def test_tfrecord_bytes_follow_the_format(tmp_path, name):
    rows = [{k: v for k, v in row.items() if k != "double"} for row in every_type(12)[1:]]
    rows = [row | {"floats": np.ones((2, 2), "f4")} for row in rows]
    dataset_of(rows).save(tmp_path / name)
    content = (tmp_path / name).read_bytes()
    stored = [
        row | {"bytes": [row["bytes"].tobytes()], "text": [row["text"].encode()]} for row in rows
    ]
    expected = b"".join(framed(example(row)) for row in stored)
    assert (gzip.decompress(content) if name.endswith("gz") else content) == expected


@pytest.mark.parametrize("compression", [None, "GZIP"])
def test_hdf5_is_read_by_h5py_and_by_us(tmp_path, compression):
    rows = [row | {"floats": np.full((2, 3), row["id"], "f2")} for row in every_type(12)]
    rows[:6] = [row | {"longs": np.arange(3)} for row in rows[:6]]
    paths = dataset_of(rows).save(tmp_path / "data.h5", 2, compression_type=compression)
    with h5py.File(paths[1]) as file:
        assert file["ints"].compression == (compression and "gzip")
        assert np.array_equal(file["ints"], [row["ints"] for row in rows[6:]])
        assert file["text"].asstr()[0] == rows[6]["text"]
    dataset = ml.HDF5Dataset(paths, list(rows[0]), shuffle=False)
    assert_same_rows(list(dataset), [list(row.values()) for row in rows])


@pytest.mark.parametrize("name", NAMES)
def test_a_stream_and_more_files_than_rows(tmp_path, name):
    paths = numbers(5).filter(lambda n: n > 1, "id").save(tmp_path / name, 4)
    assert len(paths) == 4
    assert np.ravel(column(SOURCES[name](paths, shuffle=False), "id")).tolist() == [2, 3, 4]


@pytest.mark.parametrize("name", NAMES)
def test_nothing_is_overwritten_unasked(tmp_path, name):
    numbers(3).save(tmp_path / name)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        numbers(4).save(tmp_path / name)
    with pytest.raises(ZeroDivisionError):
        numbers(4).map(lambda n: 1 // (int(n) - 3)).save(tmp_path / name, overwrite=True)
    assert len(SOURCES[name](tmp_path / name)) == 3
    numbers(5).save(tmp_path / name, overwrite=True)
    assert len(SOURCES[name](tmp_path / name)) == 5
    assert {path.removesuffix(".db") for path in os.listdir(tmp_path)} == {name}


def test_a_killed_save_leaves_nothing_under_its_name(tmp_path, script):
    (folder := tmp_path / "out").mkdir()
    process = script(
        """
        import os, sys, numpy as np, mploader as ml
        def rows():
            for n in range(40):
                yield (np.zeros(1 << 18, np.float32),)
            os.kill(os.getpid(), 9)
        ml.config.set_executor("inline")
        ml.GeneratorDataset(rows, ["x"]).save(sys.argv[1])
        """,
        folder / "data.h5",
    )
    assert process.wait(60) == -9
    (left,) = folder.iterdir()
    assert left.name.startswith(".unfinished-")
    assert (left / "data.h5").stat().st_size > 1 << 20


@pytest.mark.parametrize(
    ("name", "good", "bad", "cause"),
    [
        ("data.mindrecord", np.uint64(1), np.uint64(2**63), "does not fit int64"),
        ("data.mindrecord", np.zeros((1, 2)), np.zeros((1, 3)), "only the first size may vary"),
        ("data.mindrecord", np.zeros(1), np.zeros(999), "a page has"),
        ("data.mindrecord", 1, 1.5, "in an earlier row it is int64"),
        ("data.tfrecord", 0.5, 0.1, "TFRecord's only float"),
        ("data.tfrecord", "a", "\ud800", "cannot be UTF-8"),
        ("data.h5", np.zeros((1, 2)), np.zeros((2, 2)), "only a vector"),
        ("data.h5", "a", "a\0b", "null character"),
    ],
)
def test_a_row_that_cannot_be_stored_is_an_error(tmp_path, name, good, bad, cause):
    with pytest.raises(ValueError, match=f"cannot save row 2 .*{cause}"):
        dataset_of([{"x": value} for value in (good, good, bad, good)]).save(tmp_path / name)
    assert not os.listdir(tmp_path)


def test_what_has_no_end_or_no_rows_is_refused(tmp_path):
    with pytest.raises(ValueError, match="never ends"):
        numbers(3).repeat().save(tmp_path / "data")
    with pytest.raises(ValueError, match="is empty"):
        numbers(3).skip(3).save(tmp_path / "data")
