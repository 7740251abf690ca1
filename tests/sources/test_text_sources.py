import datetime
import gzip
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import check_source

import mploader as ml
from mploader.sources.tables import parquet
from mploader.storage.cache_folders import cache_folder


def listed(dataset):
    return [[value.tolist() for value in row] for row in dataset]


def first_column(dataset):
    return [value for batch in dataset.batch(1000) for value in batch[0].tolist()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


LINES = ["first", "  ", "北京\u2028é", "😀 last"]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES).encode(),
        ("\ufeff\r\n" + "\r\n\r\n".join(LINES) + "\r\n").encode(),
        "\r".join(LINES).encode(),
        gzip.compress(b"first\n", mtime=0) + gzip.compress("\n".join(LINES[1:]).encode(), mtime=0),
    ],
)
def test_lines_however_they_were_saved(tmp_path, content):
    (path := tmp_path / "lines.txt").write_bytes(content)
    assert first_column(ml.TextFileDataset(path, shuffle=False)) == LINES


def test_lines_keep_the_contract(tmp_path):
    (tmp_path / "b.txt").write_text("\n".join(LINES[2:]), "utf-8")
    (tmp_path / "a.txt").write_text("\n".join(LINES[:2]), "utf-8")
    (tmp_path / "ab.txt").touch()
    check_source(ml.TextFileDataset(tmp_path / "*.txt", shuffle=False), [[line] for line in LINES])


def numbered(kind, folder, count=1001):
    """The numbers below ``count``, as text in two files of unequal length."""
    for name, part in (("a", range(100)), ("b", range(100, count))):
        values = list(map(str, part))
        if kind is ml.ParquetDataset:
            pq.write_table(pa.table({"n": values}), folder / name, row_group_size=64)
        elif kind is ml.JsonlDataset:
            write_jsonl(folder / name, [{"n": value} for value in values])
        else:
            lines = ["n"] * (kind is ml.CSVDataset) + values
            (folder / name).write_bytes(gzip.compress("\n".join(lines).encode()))
    return folder / "*"


@pytest.mark.parametrize("shuffle", [ml.Shuffle.GLOBAL, ml.Shuffle.FILES, False])
@pytest.mark.parametrize(
    "kind", [ml.TextFileDataset, ml.CSVDataset, ml.JsonlDataset, ml.ParquetDataset]
)
def test_shards_take_equal_steps_and_cover_every_row(tmp_path, kind, shuffle):
    files = numbered(kind, tmp_path)
    shards = [
        first_column(kind(files, shuffle=shuffle, num_shards=3, shard_id=n, num_parallel_workers=n))
        for n in range(3)
    ]
    assert [len(shard) for shard in shards] == [334] * 3
    assert {int(value) for shard in shards for value in shard} == set(range(1001))
    if shuffle is ml.Shuffle.GLOBAL:
        assert min(map(int, shards[2])) < 50 and max(map(int, shards[2])) > 950


def test_a_large_file_is_indexed_once_and_its_index_is_not_pickled(tmp_path):
    lines = [f"{n:099}" for n in range(50_000)]
    (path := tmp_path / "large.txt").write_text("\n".join(lines))
    dataset = ml.TextFileDataset(path, num_parallel_workers=2)
    assert sorted(first_column(dataset)) == lines
    assert len(shipped := pickle.dumps(dataset.source)) < 5000
    assert pickle.loads(shipped).open()(np.array([49_999]))["text"].tolist() == lines[-1:]


def test_a_file_that_changes_is_an_error_and_then_is_read_anew(tmp_path):
    (path := tmp_path / "a.txt").write_text("one\ntwo\n")
    dataset = ml.TextFileDataset(path)
    path.write_text("1\n")
    with pytest.raises(OSError, match=r"a\.txt has changed"):
        list(dataset)
    before = set(cache_folder().rglob("*.note"))
    for content in ("one", "three"):
        path.write_bytes(gzip.compress(content.encode()))
        assert first_column(ml.TextFileDataset(path)) == [content]
    assert len(set(cache_folder().rglob("*.note")) - before) == 1


def test_damaged_gzip_and_other_encodings_name_the_file(tmp_path):
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(b"line\n" * 1000)[:-20])
    with pytest.raises(ValueError, match=r"a\.gz is cut short"):
        ml.TextFileDataset(path)
    path.write_bytes("plain\n\ncafé\n".encode("cp1252"))
    with pytest.raises(ValueError, match=r"a\.gz, line 3, .*encoding="):
        ml.TextFileDataset(path)
    assert first_column(ml.TextFileDataset(path, shuffle=False, encoding="cp1252"))[1] == "café"


def test_an_error_in_a_map_names_the_line(tmp_path):
    (path := tmp_path / "a.txt").write_text("1\n\n2\nthree\n")
    with pytest.raises(ValueError, match=r"(?s)'three' is no int32.*a\.txt, line 4"):
        list(ml.TextFileDataset(path).map(ml.text.ToNumber("int32")))


RECORDS = [
    {
        "id": 1,
        "x": 1,
        "on": True,
        "day": "2024-01-02",
        "tags": ["a", "字"],
        "m": [[1, 2]],
        "o": {"k": "v"},
    },
    {
        "id": 2,
        "x": 2.5,
        "on": False,
        "day": "2024-01-03",
        "tags": ["b"],
        "m": [[3], [4]],
        "o": {"k": ""},
    },
    {"o": {"k": "w"}, "id": 3, "x": -1, "on": True, "day": "2024-01-04", "tags": ["c"], "m": [[5]]},
]
VALUES = [
    [r["id"], float(r["x"]), r["on"], r["day"], r["tags"], r["m"], r["o"]["k"]] for r in RECORDS
]


def test_jsonl_keeps_the_contract(tmp_path):
    dataset = ml.JsonlDataset(write_jsonl(tmp_path / "a.jsonl", RECORDS), shuffle=False)
    assert dataset.get_col_names() == ["id", "x", "on", "day", "tags", "m", "o.k"]
    check_source(dataset, VALUES)


def test_jsonl_types_hold_every_line_of_every_file(tmp_path):
    write_jsonl(
        tmp_path / "a", [{"x": 1, "h": 2**64 - 1, "pad": "p" * 100}] * 12_000 + [{"x": 1.9, "h": 1}]
    )
    write_jsonl(tmp_path / "b", [{"X": 2, "h": 3, "odd": 1}, {"X": 3, "h": 4, "odd": "mixed"}])
    rows = listed(ml.JsonlDataset(tmp_path / "*", ["x", "H"], shuffle=False).skip(11_999))
    assert rows == [[1.0, 2**64 - 1], [1.9, 1], [2.0, 3], [3.0, 4]]


@pytest.mark.parametrize(
    ("third", "cause"),
    [
        ('{"a": 1', "not a JSON object"),
        ("[1]", "not a JSON object"),
        ("null", "not a JSON object"),
        ('{"a": 1} {"a": 2}', "not a JSON object"),
        ('{"a": "1"}', "cannot be read as int32"),
        ('{"a": 1.9}', "cannot be read as int32"),
    ],
)
def test_a_bad_json_line_is_named(tmp_path, third, cause):
    (path := tmp_path / "a.jsonl").write_text(
        f'\ufeff{{"a": 1}}\r\n \r\n{third}\r\n{{"a": 1}}', "utf-8"
    )
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3: .*{cause}"):
        list(ml.JsonlDataset(path, column_types={"a": "int32"}))


def test_the_nan_that_python_writes_is_read(tmp_path):
    path = write_jsonl(tmp_path / "a", [{"x": 1}, {"x": float("nan")}, {"x": -float("inf")}])
    np.testing.assert_array_equal(
        first_column(ml.JsonlDataset(path, shuffle=False)), [1, np.nan, -np.inf]
    )


def test_nulls_are_filled_when_asked(tmp_path):
    path = write_jsonl(tmp_path / "a", [{"a": 1, "s": "x", "v": [1, None], "z": None}, {"a": None}])
    fills = {"a": -1, "s": "?", "v": 0, "z": 0.5}
    dataset = ml.JsonlDataset(path, shuffle=False, fill_values=fills)
    assert listed(dataset) == [[1, "x", [1, 0], 0.5], [-1, "?", [], 0.5]]
    with pytest.raises(ValueError, match="int64 cannot hold"):
        ml.JsonlDataset(path, fill_values={"a": 0.5})
    with pytest.raises(ValueError, match=r"no column 'sss'; it has \['a', 's'"):
        ml.JsonlDataset(path, ["a", "sss"])


CLUE = {
    "AFQMC": {"sentence1": "一", "sentence2": "二"},
    "CMNLI": {"sentence1": "一", "sentence2": "二"},
    "TNEWS": {"sentence": "一", "keywords": ""},
    "IFLYTEK": {"sentence": "一"},
    "CSL": {"id": 7, "abst": "一", "keyword": ["甲", "乙"]},
    "WSC": {
        "idx": 7,
        "text": "一",
        "span1_index": 0,
        "span1_text": "甲",
        "span2_index": 4,
        "span2_text": "他",
    },
}


@pytest.mark.parametrize("usage", ["train", "test"])
@pytest.mark.parametrize("task", CLUE)
def test_clue_tasks(tmp_path, task, usage):
    described = {"TNEWS": {"label_desc": "d"}, "IFLYTEK": {"label_des": "d"}}.get(task, {})
    test_only = {} if task == "WSC" else {"id": 7}
    row = CLUE[task] | ({"label": "1", **described} if usage == "train" else test_only)
    spans = {key: value for key, value in row.items() if key.startswith("span")}
    saved = {k: v for k, v in row.items() if k not in spans} | ({"target": spans} if spans else {})
    path = write_jsonl(tmp_path / "data.json", [saved] * 2)
    dataset = ml.CLUEDataset(path, task, usage, shuffle=False)
    assert dataset.get_col_names() == sorted(row) == ml.CLUEDataset.from_path(path).get_col_names()
    expected = [np.uint32(v) if isinstance(v, int) else v for _, v in sorted(row.items())]
    if (task, usage) == ("WSC", "train"):
        check_source(dataset, [expected] * 2)
    assert listed(dataset) == [[value for _, value in sorted(row.items())]] * 2


def mixed_table(count):
    numbers = range(count)
    columns = {
        "n": pa.array(numbers, pa.int16()),
        "text": pa.array([f"é{n}" * (n % 3) for n in numbers], pa.large_string()),
        "kind": pa.array([f"k{n % 2}" for n in numbers]).dictionary_encode(),
        "ids": [list(range(n % 4)) for n in numbers],
        "words": [["w", f"字{n}"][: n % 3] for n in numbers],
        "fixed": pa.array([[n, 0.5] for n in numbers], pa.list_(pa.float32(), 2)),
        "image": [{"bytes": bytes([n % 256, 0]), "path": "p"} for n in numbers],
        "day": [datetime.date(2024, 1, 1 + n % 28) for n in numbers],
        "on": [n % 2 == 0 for n in numbers],
    }
    rows = [
        [
            *(np.int16(n), f"é{n}" * (n % 3), f"k{n % 2}", np.arange(n % 4)),
            *(np.array(["w", f"字{n}"][: n % 3], str), np.float32([n, 0.5])),
            *(np.uint8([n % 256, 0]), "p", np.datetime64(f"2024-01-{1 + n % 28:02}"), n % 2 == 0),
        ]
        for n in numbers
    ]
    return pa.table(columns), rows


def test_parquet_keeps_the_contract(tmp_path):
    table, rows = mixed_table(30)
    pq.write_table(table[:20], tmp_path / "a.parquet", row_group_size=7)
    pq.write_table(table[20:], tmp_path / "b.parquet", compression="gzip")
    (tmp_path / "_SUCCESS").touch()
    check_source(ml.ParquetDataset(tmp_path, shuffle=False), rows)


def test_shuffled_parquet_gives_the_rows_that_are_there(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_PIECE_ROWS", 16)
    table, _ = mixed_table(500)
    pq.write_table(table[:300], tmp_path / "a.parquet", row_group_size=70)
    other = table[300:].set_column(5, "FIXED", table["fixed"][300:].cast(pa.list_(pa.float32())))
    pq.write_table(other, tmp_path / "b.parquet")
    in_order = listed(ml.ParquetDataset(tmp_path, shuffle=False, num_parallel_workers=2))
    assert [row[0] for row in in_order] == list(range(500))
    for dataset in (
        ml.ParquetDataset(tmp_path),
        ml.ParquetDataset(tmp_path, shuffle=False).shuffle(9),
    ):
        shuffled = listed(dataset)
        assert shuffled != in_order == sorted(shuffled)


def test_parquet_in_order_leaves_no_copy_and_decodes_only_chosen_columns(tmp_path):
    maps = pa.array([[("k", 1)]] * 2, pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"A": [1, None], "map": maps}), path := tmp_path / "a.parquet")
    before = set(cache_folder().rglob("*.note"))
    with pytest.raises(ValueError, match=r"(?s)'a' at row 1: .*null.*record 1 of .*a\.parquet"):
        list(ml.ParquetDataset(path, "a", shuffle=False).batch(2))
    options = {"fill_values": {"a": 9}, "column_types": {"a": np.float32}}
    (batch,) = ml.ParquetDataset(path, "a", shuffle=False, **options).batch(2)
    np.testing.assert_array_equal(batch[0], np.float32([1, 9]), strict=True)
    assert set(cache_folder().rglob("*.note")) == before


@pytest.mark.parametrize("shuffle", [False, True])
def test_damaged_parquet_is_named(tmp_path, shuffle):
    pq.write_table(
        pa.table({"a": range(999)}), path := tmp_path / "a.parquet", write_page_checksum=True
    )
    content = bytearray(path.read_bytes())
    content[1000] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.parquet, row group 0, is damaged"):
        list(ml.ParquetDataset(path, shuffle=shuffle))
    path.write_bytes(content[:-10])
    with pytest.raises(ValueError, match=r"a\.parquet is damaged, cut short"):
        ml.ParquetDataset(path)


def test_files_are_recognised_by_name(tmp_path):
    (tmp_path / "a.TSV").write_text("a\tb\n1\t2\n")
    assert ml.CSVDataset.from_path(tmp_path).get_col_names() == ["a", "b"]
    for kind in (ml.TextFileDataset, ml.JsonlDataset, ml.ParquetDataset, ml.CLUEDataset):
        assert kind.from_path(tmp_path) is None
