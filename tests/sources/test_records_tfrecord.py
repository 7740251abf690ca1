import gzip
import itertools
import json
import os
import zlib

import numpy as np
import pytest
from contract import assert_same_rows, check_source
from record_files import column, delimited, entry, example, feature, framed, write_tfrecord

import mploader as ml
from mploader.formats import compressed
from mploader.sources.records import packed, tfrecord


def schema_of(**columns):
    schema = ml.Schema()
    for name, (kind, shape) in columns.items():
        schema.add_column(name, kind, shape)
    return schema


def numbered(folder, counts, pack=bytes):
    starts = np.cumsum([0, *counts])
    return [
        write_tfrecord(folder / f"{n}.tfrecord", [{"id": np.array([i])} for i in range(a, b)], pack)
        for n, (a, b) in enumerate(itertools.pairwise(starts))
    ]


def ids(dataset):
    return [value for (value,) in column(dataset, "id")]


def mixed_rows(count):
    rng = np.random.default_rng(0)
    return [
        {
            "values": rng.random(n % 5 * 300, np.float32),
            "ids": rng.integers(-(2**63), 2**63, n * 9) >> rng.integers(n % 3 * 18, 64, n * 9),
            "raw": [rng.bytes(n * 150) + b"\0"],
            "small": rng.integers(2**28, size=70) >> rng.integers(28, size=70),
        }
        for n in range(count)
    ]


def as_read(row):
    raw = np.frombuffer(b"".join(row["raw"]), np.uint8)
    return [row["ids"], raw, row["small"], row["values"]]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_contract(tmp_path, pack):
    rows = mixed_rows(20)
    write_tfrecord(tmp_path / "b.tfrecord", rows[8:], pack, packed=False)
    write_tfrecord(tmp_path / "a.tfrecord", rows[:8], pack)
    write_tfrecord(tmp_path / "c.tfrecord", [], pack)
    dataset = ml.TFRecordDataset(str(tmp_path / "*.tfrecord"), shuffle=False)
    assert dataset.get_col_names() == ["ids", "raw", "small", "values"]
    check_source(dataset, list(map(as_read, rows)))


def test_schema_casts_shapes_and_orders(tmp_path):
    rows = [
        {"n": np.array([i]), "m": np.arange(2 * i), "s": ["é".encode() * i], "w": [b"a", b"bc"]}
        for i in range(4)
    ]
    path = write_tfrecord(tmp_path / "data", [row | {"other": np.zeros(1)} for row in rows])
    schema = schema_of(w=("string", None), n=("int8", []), m=("float32", [-1, 2]), s=("string", []))
    expected = [
        [np.array(["a", "bc"]), np.int8(i), np.arange(2 * i, dtype="f4").reshape(-1, 2), "é" * i]
        for i in range(4)
    ]
    assert_same_rows(list(ml.TFRecordDataset(path, schema, shuffle=False)), expected)

    (tmp_path / "s.json").write_text(json.dumps(json.loads(schema.to_json()) | {"numRows": 2}))
    dataset = ml.TFRecordDataset(path, tmp_path / "s.json", ["s", "n"], shuffle=False)
    assert_same_rows(list(dataset), [["", np.int8(0)], ["é", np.int8(1)]])


def test_what_protobuf_allows(tmp_path):
    unknown = b"\x48\x05" + delimited(9, b"xyz") + b"\x55abcd" + b"\x59abcdefgh"
    split = delimited(3, delimited(1, b"\x01\x02") + b"\x08\x03" + unknown) + feature(np.array([4]))
    value_first = delimited(1, delimited(2, split) + unknown + delimited(1, b"a"))
    replaced = entry("a", feature(np.array([9])))
    later = unknown + delimited(1, replaced + unknown + entry("b", feature(np.array([5]))))
    first = example({"a": np.array([7])}) + delimited(1, entry("b", b""))
    (path := tmp_path / "data").write_bytes(
        framed(first) + framed(later + delimited(1, value_first))
    )
    dataset = ml.TFRecordDataset(path, shuffle=False)
    assert column(dataset, "a") == [[7], [1, 2, 3, 4]]
    assert column(dataset, "b") == [[], [5]]
    assert dataset.output_types() == [np.int64, np.int64]


def test_many_features_with_similar_names(tmp_path):
    row = {f"{n}{'_same_ending' * (n % 2)}": np.array([n]) for n in range(300)}
    (read,) = ml.TFRecordDataset(write_tfrecord(tmp_path / "d", [row])).create_dict_iterator(1)
    assert {name: value.tolist() for name, value in read.items()} == {
        name: value.tolist() for name, value in row.items()
    }


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"other": np.array([1, 2])}, "it has no feature 'id'"),
        ({"id": np.array([1, 2, 3])}, r"'id' has 3 value\(s\), but its shape \[2\] needs 2"),
        ({"id": np.array([1, 2**31])}, "'id' holds 2147483648, which does not fit int32"),
        ({"id": np.array([-(2**31) - 1, 0])}, "'id' holds -2147483649, which does not fit int32"),
        ({"id": np.array([1.0, 2.0])}, "'id' should hold integers"),
    ],
)
def test_a_wrong_record_is_named_after_the_good_ones_are_given(tmp_path, bad, cause):
    good = {"id": np.array([2**31 - 1, -(2**31)])}
    path = write_tfrecord(tmp_path / "data", [good] * 5 + [bad, good])
    rows = iter(ml.TFRecordDataset(path, schema_of(id=("int32", [2])), shuffle=False))
    assert [next(rows)[0].tolist() for _ in range(5)] == [good["id"].tolist()] * 5
    with pytest.raises(ValueError, match=rf"data, record 5 at byte \d+: {cause}"):
        next(rows)


@pytest.mark.parametrize(("kind", "value"), [("uint8", 256), ("uint64", -1), ("bool", 2)])
def test_no_cast_wraps(tmp_path, kind, value):
    path = write_tfrecord(tmp_path / "data", [{"id": np.array([value])}])
    with pytest.raises(ValueError, match=f"holds {value}, which does not fit {kind}"):
        list(ml.TFRecordDataset(path, schema_of(id=(kind, None))))


@pytest.mark.parametrize("texts", [[b"\xff", b"a"], [b"a\xc3", b"\xa9"]])
def test_text_must_be_utf8(tmp_path, texts):
    path = write_tfrecord(tmp_path / "data", [{"s": [text]} for text in [b"", b"ok", *texts]])
    dataset = ml.TFRecordDataset(path, schema_of(s=("string", [])), shuffle=False)
    with pytest.raises(ValueError, match=r"record 2 at byte \d+: 's' is not UTF-8"):
        list(dataset.batch(4))
    raw = ml.TFRecordDataset(path, schema_of(s=("S", [])), shuffle=False)
    assert column(raw, "s")[2:] == texts


def test_every_flipped_byte_and_every_cut_is_an_error(tmp_path):
    (path,) = numbered(tmp_path, [3])
    whole = path.read_bytes()
    size = len(whole) // 3
    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]
        for content in [flipped, whole[:at]] if at % size else [flipped]:
            path.write_bytes(content)
            with pytest.raises(ValueError, match=rf"0\.tfrecord, record {at // size} at byte"):
                list(ml.TFRecordDataset(path))


def test_checksums_can_be_skipped(tmp_path):
    (path,) = numbered(tmp_path, [3])
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    assert ids(ml.TFRecordDataset(path, shuffle=False, verify_checksums=False)) == [0, 1, 2]


def test_a_file_cut_while_it_is_read_is_an_error(tmp_path):
    (path,) = numbered(tmp_path, [500])
    rows = iter(ml.TFRecordDataset(path, num_parallel_workers=0))
    next(rows)
    os.truncate(path, 10)
    with pytest.raises(OSError, match="has changed since"):
        list(rows)


def test_compression_is_detected_and_a_wrong_statement_refused(tmp_path):
    (path,) = numbered(tmp_path, [3], zlib.compress)
    assert ids(ml.TFRecordDataset(path, shuffle=False)) == [0, 1, 2]
    with pytest.raises(ValueError, match="it is ZLIB"):
        ml.TFRecordDataset(path, compression_type="GZIP")
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ValueError, match=r"0\.tfrecord is cut short.*record 2"):
        ml.TFRecordDataset(path)


def test_a_length_that_looks_like_zlib(tmp_path):
    rows = [{"x": [bytes(size)]} for size in range(340, 380)]
    row = next(row for row in rows if len(example(row)) == 0x178)
    assert len(list(ml.TFRecordDataset(write_tfrecord(tmp_path / "data", [row])))) == 1


def test_shuffles(tmp_path):
    files = numbered(tmp_path, [10] * 6)
    whole = ml.TFRecordDataset(files)
    one, two = ids(whole), ids(whole)
    assert one != two
    assert sorted(one) == sorted(two) == list(range(60))
    by_file = ml.TFRecordDataset(files, shuffle=ml.Shuffle.FILES)
    epochs = np.array([ids(by_file) for _ in range(4)]).reshape(4, 6, 10)
    assert (np.diff(epochs) == 1).all()
    assert len(np.unique(epochs, axis=0)) > 1


def test_shards(tmp_path):
    files = numbered(tmp_path, [10, 10, 3])

    def shards(count, **options):
        options["num_shards"] = count
        return [ids(ml.TFRecordDataset(files, shard_id=n, **options)) for n in range(count)]

    whole_files = [[*range(10), 20, 21, 22], [*range(10, 20)]]
    assert list(map(sorted, shards(2, shard_equal_rows=False))) == whole_files
    with pytest.warns(UserWarning, match="10 to 13 rows"):
        assert shards(2, shuffle=False) == whole_files
    assert shards(2, shuffle=False, shard_equal_rows=True) == [[*range(12)], [*range(12, 23), 0]]
    one, two = shards(2)
    assert len(one) == len(two) == 12
    assert {*one, *two} == set(range(23))
    with pytest.raises(ValueError, match="shard_equal_rows=True"):
        shards(4, shuffle=False)
    assert [len(shard) for shard in shards(4)] == [6] * 4


def test_large_compressed_data_is_shuffled_and_sharded_as_a_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord, "HELD_BYTES", 0)
    monkeypatch.setattr(packed, "_MIXED_BYTES", 10_000)
    monkeypatch.setattr(compressed, "SPACING", 2000)

    def members(data):
        return b"".join(gzip.compress(data[at : at + 999]) for at in range(0, len(data), 999))

    files = numbered(tmp_path, [1500, 0, 900], members)
    numbered(tmp_path, [1500])  # the first is plain
    assert ids(ml.TFRecordDataset(files, shuffle=False)) == list(range(2400))
    orders = []
    for workers in (0, 2):
        ml.config.set_seed(1)
        orders.append(ids(ml.TFRecordDataset(files, num_parallel_workers=workers)))
    assert orders[0] == orders[1]
    assert sorted(orders[0]) == list(range(2400))
    assert (np.diff(orders[0]) == 1).mean() < 0.05
    assert np.ptp(orders[0][:100]) > 800
    parts = [ml.TFRecordDataset(files, num_shards=3, shard_id=n) for n in range(3)]
    assert [len(part) for part in parts] == [800] * 3
    assert sorted(row for part in parts for row in ids(part)) == list(range(2400))
    parts[0].use_sampler([2000, 3, 2000, 1600])
    assert ids(parts[0]) == [2000, 3, 2000, 1600]


def test_more_files_than_may_be_open(tmp_path, monkeypatch):
    monkeypatch.setattr("mploader.storage.mappings.MOST_KEPT", 2)
    dataset = ml.TFRecordDataset(numbered(tmp_path, [4] * 9), num_parallel_workers=0)
    assert sorted(ids(dataset)) == sorted(ids(dataset)) == list(range(36))


@pytest.mark.parametrize("equal_rows", [True, False])
def test_very_many_files_are_mixed_some_at_a_time(tmp_path, monkeypatch, equal_rows):
    monkeypatch.setattr("mploader.sources.filesets.MOST_MIXED_FILES", 40)
    files = numbered(tmp_path, [8] * 103 + [0])
    ml.config.set_seed(0)
    dataset = ml.TFRecordDataset(files, num_parallel_workers=0)
    first, second = ids(dataset), ids(dataset)
    assert sorted(first) == sorted(second) == list(range(824))
    early = [{row // 8 for row in epoch[:70]} for epoch in (first, second)]
    assert all(9 <= len(some) <= 11 for some in early)
    assert len(early[0] & early[1]) < 5
    assert np.mean(np.diff(np.array(first) // 8) == 0) < 0.2
    shards = [
        ids(ml.TFRecordDataset(files, num_shards=2, shard_id=n, shard_equal_rows=equal_rows))
        for n in range(2)
    ]
    assert sorted(shards[0] + shards[1]) == list(range(824))


def test_a_dropped_column_is_not_decoded(tmp_path):
    rows = [{"id": np.array([0]), "x": np.array([1])}, {"id": np.array([1])}]
    dataset = ml.TFRecordDataset(write_tfrecord(tmp_path / "data", rows), shuffle=False)
    assert ids(dataset.project("id")) == [0, 1]


def test_recognised_by_content(tmp_path):
    numbered(tmp_path, [2, 3])
    (tmp_path / "notes.txt").write_text("not a record file")
    assert len(ml.TFRecordDataset.from_path(tmp_path)) == 5
    assert ml.TFRecordDataset.from_path(tmp_path / "notes.txt") is None
    with pytest.raises(ValueError, match="or is not TFRecord"):
        ml.TFRecordDataset(tmp_path / "notes.txt")
