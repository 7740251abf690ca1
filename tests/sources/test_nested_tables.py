"""Parquet, Arrow and JSON lines with nulls and nesting give what pyarrow and ``json`` read."""

import json
import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import mploader as ml
from mploader.sources.tables import parquet

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
TURN = pa.struct([("role", pa.string()), ("calls", pa.list_(pa.struct([("n", pa.int8())])))])
KINDS = {
    "integer": (pa.int64(), [2**62 + 1, None, -1]),
    "flag": (pa.bool_(), [None, True, False]),
    "text": (pa.string(), ["é", None, "", "a\0"]),
    "category": (pa.dictionary(pa.int32(), pa.string()), ["a", None]),
    "ids": (pa.list_(pa.int32()), [[1, 2], None, [], [3, None]]),
    "words": (pa.large_list(pa.string()), [["a", None], [], None, ["b"]]),
    "ragged": (pa.list_(pa.list_(pa.int16())), [[[1], [2, 3]], [[4]], [None, []], [], [[5], [6]]]),
    "files": (pa.list_(pa.binary()), [[b"a\0", b""], [], [None], None, [b"xy", b"zz"]]),
    "map": (pa.map_(pa.string(), pa.list_(pa.int8())), [{"a": [1], "b": None}, {}, None]),
    "price": (pa.decimal128(38, 18), [Decimal("0.1"), None, Decimal(10**19) + Decimal("1e-8")]),
    "image": (IMAGE, [{"bytes": b"\0", "path": None}, None, {"bytes": None, "path": "p"}]),
    "turns": (pa.list_(TURN), [[{"role": "a", "calls": None}, None], None, [],
                               [{"role": None, "calls": [{"n": 1}]}]]),
}  # fmt: skip
COUNT = 60
ROWS = [
    {"n": n, **{name: values[n % len(values)] for name, (_, values) in KINDS.items()}}
    for n in range(COUNT)
]
TABLE = pa.Table.from_pylist(
    ROWS, pa.schema({"n": pa.int64(), **{name: kind for name, (kind, _) in KINDS.items()}})
)


def dicts(dataset):
    return [{k: v.tolist() for k, v in row.items()} for row in dataset.create_dict_iterator(1)]


def column(dataset, name):
    return [value.tolist() for (value,) in dataset.project([name])]


def unbatched(batches):
    return [
        dict(zip(b, row, strict=True))
        for b in dicts(batches)
        for row in zip(*b.values(), strict=True)
    ]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_parquet(folder):
    pq.write_table(TABLE[:25], folder / "a.parquet", row_group_size=7)
    pq.write_table(TABLE[25:], folder / "b.parquet")
    return ml.ParquetDataset


def as_arrow(folder):
    feather.write_feather(TABLE[:25], folder / "a.feather", chunksize=7)
    with pa.ipc.new_stream(folder / "b.arrow", TABLE.schema) as stream:
        stream.write_table(TABLE[25:], 9)
    return ml.ArrowDataset


@pytest.mark.parametrize("write", [as_parquet, as_arrow])
@pytest.mark.parametrize(("shuffle", "workers"), [(False, 0), (True, 0), (True, 2)])
def test_every_kind_of_value_is_read(tmp_path, monkeypatch, write, shuffle, workers):
    monkeypatch.setattr(parquet, "_PIECE_ROWS", 4)
    rows = write(tmp_path)(tmp_path, TABLE.column_names, None, workers, shuffle)
    assert sorted(dicts(rows), key=lambda row: row["n"]) == ROWS


def test_they_pass_through_the_operators(tmp_path):
    rows = as_parquet(tmp_path)(tmp_path, TABLE.column_names, shuffle=False)
    cached = rows.cache()
    assert dicts(cached) == dicts(cached) == ROWS
    mixed = dicts(rows.filter(lambda n: n % 2, "n").shuffle(8))
    assert mixed != ROWS[1::2] == sorted(mixed, key=lambda row: row["n"])
    names = ["text", "words", "files", "map", "price", "image", "turns"]
    assert unbatched(rows.batch(7).project(names)) == [{k: row[k] for k in names} for row in ROWS]
    assert column(rows.map(repr, "turns"), "turns") == [repr(row["turns"]) for row in ROWS]
    assert (
        dicts(
            ml.ParquetDataset(
                rows.save(tmp_path / "out/rows.parquet", 2), TABLE.column_names, shuffle=False
            )
        )
        == ROWS
    )
    with pytest.raises(ValueError, match=r"row 1 .*'integer' is None.*Parquet"):
        rows.project(["integer"]).save(tmp_path / "rows.tfrecord")


def test_what_a_function_returns_is_saved_as_parquet(tmp_path):
    values = [None, [], [{"a": 1}], [{"b": "x"}]]
    rows = ml.NumpySlicesDataset({"n": range(4), "x": np.ones((4, 2, 3), "f4")}, shuffle=False)
    (path,) = rows.map(lambda n: values[n], "n").save(tmp_path / "a.parquet")
    table = pq.read_table(path)
    assert table["n"].to_pylist() == [None, [], [{"a": 1, "b": None}], [{"a": None, "b": "x"}]]
    ((x,),) = ml.ParquetDataset(path, "x").batch(4)
    np.testing.assert_array_equal(x, np.ones((4, 2, 3), "f4"), strict=True)
    with pytest.raises(ValueError, match=r"row 2 .*'n' has no one type"):
        rows.map(lambda n: "text" if n == 2 else n, "n").save(tmp_path / "b.parquet")


def test_padding_is_the_same_from_a_file_and_from_python(tmp_path):
    as_parquet(tmp_path)
    for name in "words", "ragged":
        read = ml.ParquetDataset(tmp_path, name, shuffle=False).take(10)
        given = ml.GeneratorDataset([(row[name],) for row in ROWS[:10]], name, shuffle=False)
        assert dicts(read.padded_batch(5)) == dicts(given.padded_batch(5))
    assert unbatched(read.batch(2)) == [{"ragged": row["ragged"]} for row in ROWS[:10]]


def test_a_null_is_nan_or_nat_or_the_fill_value(tmp_path):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "old.parquet")
    new = {
        "x": [2, 3],
        "f": pa.array([0.5, None], pa.float32()),
        "t": pa.array([5, None], pa.timestamp("ns", "UTC")),
        "v": [[1], None],
    }
    pq.write_table(pa.table(new), tmp_path / "young.parquet")
    for shuffle in False, True:
        ((x, f, t),) = ml.ParquetDataset(tmp_path, ["x", "f", "t"], shuffle=shuffle).batch(3)
        order = x.argsort()
        np.testing.assert_array_equal(f[order], np.float32([np.nan, 0.5, np.nan]), strict=True)
        np.testing.assert_array_equal(t[order], np.array(["NaT", 5, "NaT"], "M8[ns]"), strict=True)
    assert column(ml.ParquetDataset(tmp_path, shuffle=False), "v") == [None, [1], None]
    fills = {"f": 0, "t": np.datetime64(7, "ns"), "v": 0}
    filled = dicts(ml.ParquetDataset(tmp_path, shuffle=False, fill_values=fills))
    assert filled[0] | {"x": 3} == filled[2] == {"x": 3, "f": 0, "t": 7, "v": []}


def test_a_column_that_no_step_uses_is_not_read(tmp_path):
    table = pa.table({"bad": [2**40, 1], "x": [1, 2], "label": [0, 1], "y": [3, 4]})
    pq.write_table(table, tmp_path / "a.parquet")
    lines = write_lines(tmp_path / "a.jsonl", table.to_pylist())
    options = {"shuffle": False, "column_types": {"bad": "int8"}}
    for rows in ml.ParquetDataset(tmp_path, **options), ml.JsonlDataset(lines, **options):
        with pytest.raises(ValueError, match="'bad' cannot be read"):
            list(rows)
        steps = (rows + rows).filter(lambda y: y > 3, "y").map(lambda x: -x, "x").rename("x", "z")
        assert column(steps.shuffle(2).batch(2), "z") == [[-2, -2]]
        assert column(rows.split([1, 1], randomize=False)[1].shard(1, 0), "y") == [4]
        rows.use_sampler(ml.PKSampler(1))
        assert dicts(rows.project(["x"])) == [{"x": 1}, {"x": 2}]


def test_decimals_are_exact(tmp_path):
    cents = [Decimal(n).scaleb(-2) for n in (1999, 7, 123456789012345)]
    hashes = [Decimal(10**30 + n) for n in range(3)]
    table = {
        "cents": pa.array(cents, pa.decimal128(15, 2)),
        "id": pa.array(hashes, pa.decimal128(38)),
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    rows = ml.ParquetDataset(tmp_path, shuffle=False)
    assert [Decimal(repr(value)) for value in column(rows, "cents")] == cents
    assert column(rows, "id") == hashes


@pytest.mark.parametrize("shuffle", [False, True])
def test_tensors_have_their_shape(tmp_path, shuffle):
    values = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)
    flat = pa.FixedSizeListArray.from_arrays(values.ravel(), 24)
    for axes, given in (None, values), ([1, 2, 0], values.transpose(0, 2, 3, 1)):
        kind = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=axes)
        tensors = pa.ExtensionArray.from_storage(kind, flat)
        pq.write_table(pa.table({"x": tensors}), tmp_path / "a.parquet")
        ((x,),) = ml.ParquetDataset(tmp_path, shuffle=shuffle).batch(2)
        np.testing.assert_array_equal(x[x[:, 0, 0, 0].argsort()], given, strict=True)


@pytest.mark.parametrize("shuffle", [False, True])
def test_folders_give_columns_and_hidden_ones_no_rows(tmp_path, shuffle):
    root = tmp_path / "run=1" / "table"
    table = pa.table({"x": [1, 2, 3], "year": [2024, -1, None], "zip": ["007", "a/b é", "7"]})
    pq.write_to_dataset(table, root, partition_cols=["year", "zip"])
    for hidden in "_temporary/0", ".staging", "year=2024/_delta_log":
        (root / hidden).mkdir(parents=True)
        pq.write_table(table, root / hidden / "part.parquet")

    def read(files, *names):
        return sorted(dicts(ml.ParquetDataset(files, *names, shuffle=shuffle)), key=str)

    every = table.to_pylist()
    assert read(root) == read(root / "**/*.parquet") == read(root / "*") == every
    assert read([root / "year=2024", root / "year=-1"]) == every[:2]
    assert read(root / "year=-1") == [{"x": 2, "zip": "a/b é"}]
    assert read(root / "year=-1", ["run", "year"]) == [{"run": 1, "year": -1}]
    assert len(ml.ParquetDataset.from_path(root)) == 3


def test_a_folder_that_datasets_saved_gives_the_files_that_it_lists(tmp_path):
    (folder := tmp_path / "train").mkdir()
    for name in "data-00000-of-00001.arrow", "cache-1f.arrow":
        with pa.ipc.new_stream(folder / name, TABLE.schema) as stream:
            stream.write_table(TABLE)
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
    (folder / "state.json").write_text(json.dumps(state))
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train"]}')
    assert len(ml.ArrowDataset(folder)) == COUNT
    with pytest.raises(ValueError, match=r"splits \['train'\]"):
        ml.ArrowDataset(tmp_path)
    (cut := folder / "cache-1f.arrow").write_bytes(cut.read_bytes()[:-99])
    with pytest.raises(ValueError, match=r"cache-1f\.arrow is damaged, cut short"):
        ml.ArrowDataset(cut)


def turn(role, content=None, tool_calls=None):
    return {"role": role, "content": content, "tool_calls": tool_calls}


CALL = [{"function": {"name": "clock", "arguments": "{}"}}]
CHATS = [[turn("user", "hi")], [turn("user", "time?"), turn("bot", None, CALL)], []]


@pytest.mark.parametrize("workers", [0, 2])
def test_chat_rows_come_as_members_or_whole(tmp_path, workers):
    saved = [[{k: v for k, v in t.items() if v} for t in chat] for chat in CHATS]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": chat, "n": 1} for chat in saved])
    rows = ml.JsonlDataset(path, shuffle=False, num_parallel_workers=workers)
    assert column(rows, "messages.content") == [["hi"], ["time?", None], []]
    assert column(rows, "messages.tool_calls.function.name") == [[None], [None, ["clock"]], []]
    assert unbatched(rows.batch(2)) == dicts(rows)
    assert column(rows, "messages") == CHATS == column(rows.batch(3), "messages")[0]
    assert dicts(rows.map(json.dumps, "messages")) == [
        {"messages": json.dumps(chat), "n": 1} for chat in CHATS
    ]
    assert sorted(map(len, column(ml.mix([rows, rows.take(3)]), "messages"))) == [0, 0, 1, 1, 2, 2]
    assert dicts(rows.filter(lambda chat: len(chat) == 1, "messages")) == dicts(rows)[:1]
    with pytest.raises(ValueError, match=r"'messages', which is here the columns.*columns_list"):
        rows.map(lambda role: role, "messages.role").project(["messages"])


def test_json_values_of_several_kinds_keep_their_own(tmp_path):
    records = [
        {"a": 1, "parts": [{"c": "hi"}], "never": None, "nulls": [None], "empty": {}},
        {"a": "x", "parts": [{"c": [{"t": 2**70}]}], "never": None, "nulls": [], "empty": {}},
        {"a": None, "parts": None, "never": None, "nulls": [None, None], "empty": None},
    ]
    write_lines(tmp_path / "1.jsonl", records[:1])
    write_lines(tmp_path / "2.jsonl", records)
    rows = ml.JsonlDataset(tmp_path / "*.jsonl", list(records[0]), shuffle=False)
    assert dicts(rows) == records[:1] + records
    texts = ml.JsonlDataset(tmp_path / "2.jsonl", shuffle=False, column_types={"a": str})
    assert column(texts, "a") == ["1", "x", None]


def test_json_floats_are_nan_where_absent_and_never_round_an_integer(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"o": {"x": 0.5}}, {}, {"o": {"x": 2**53 + 1}}])
    rows = ml.JsonlDataset(path, shuffle=False)
    assert math.isnan(column(rows.take(2), "o.x")[1])
    with pytest.raises(ValueError, match=r"line 3: 'o.x' holds .* rounded"):
        column(rows, "o")


def test_a_null_goes_with_any_type_until_it_is_stacked(tmp_path):
    first = ml.JsonlDataset(write_lines(tmp_path / "a", [{}, {"n": 1, "ids": [1]}]), shuffle=False)
    second = ml.JsonlDataset(write_lines(tmp_path / "b", [{"n": 2, "ids": [2, 3]}]))
    assert column(first + second, "n") == [None, 1, 2]
    buckets = (first + second).project(["ids"]).bucket_batch_by_length("ids", [2], [2, 2])
    assert column(buckets, "ids") == [[[0], [1]], [[2, 3]]]
    with pytest.raises(ValueError, match=r"'n' at row 0: it is null"):
        list(first.project("n").batch(1))


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("is_dictionary", [False, True])
def test_a_compressed_arrow_batch_may_not_state_any_size(tmp_path, writer, is_dictionary):
    numbers = pa.array(range(12_345))
    table = pa.table({"n": numbers.dictionary_encode() if is_dictionary else numbers})
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with writer(path := tmp_path / "a.arrow", table.schema, options=options) as file:
        file.write(table)
    assert len(ml.ArrowDataset(path)) == 12_345
    stated, absurd = ((size).to_bytes(8, "little") for size in (8 * 12_345, 1 << 40))
    path.write_bytes(path.read_bytes().replace(stated, absurd))
    with pytest.raises(ValueError, match=r"a\.arrow has a compressed record batch of 1,099,"):
        ml.ArrowDataset(path)
