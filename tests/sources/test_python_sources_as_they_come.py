"""Rows that are dicts, and arrays that stay in their store."""

import json

import numpy as np
import pytest

import mploader as ml

RECORDS = [{"ids": [n, n + 1], "label": n, "text": f"row {n}"} for n in range(4)]
SOURCES = {
    "list": lambda: RECORDS,
    "function": lambda: lambda: iter(RECORDS),
    "iterator": lambda: iter(RECORDS),
}


def as_dicts(rows):
    return [{k: v.tolist() for k, v in row.items()} for row in rows.create_dict_iterator()]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("names", [None, ["label", "ids"], ["text"]])
def test_rows_that_are_dicts_become_columns(source, names):
    rows = ml.GeneratorDataset(SOURCES[source](), names, shuffle=False, num_parallel_workers=0)
    assert as_dicts(rows) == [{name: row[name] for name in names or row} for row in RECORDS]


def test_a_dict_with_other_keys_is_one_column_or_an_error():
    ((whole,),) = ml.GeneratorDataset(RECORDS[:1], "record", num_parallel_workers=0)
    assert whole["ids"].tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"dict of \['ids', 'label', 'text'\].*'image'"):
        list(ml.GeneratorDataset(RECORDS, ["image", "label"]))
    with pytest.raises(ValueError, match="'more'"):
        list(ml.GeneratorDataset([RECORDS[0], RECORDS[1] | {"more": 1}]))
    typed = ml.GeneratorDataset(RECORDS, ["label"], ["float32"])
    with pytest.raises(TypeError, match="declared float32"):
        list(typed)


VALUES = np.arange(24, dtype="float32").reshape(8, 3)


class Stored:
    shape, dtype = VALUES.shape, VALUES.dtype

    def __getitem__(self, index):
        return VALUES[index]


@pytest.mark.parametrize("kind", ["plain", "zarr"])
def test_an_array_with_a_shape_and_no_length_is_a_source(kind, tmp_path):
    stored = Stored()
    if kind == "zarr":
        stored = pytest.importorskip("zarr").array(VALUES, chunks=(3, 3), store=tmp_path / "a")
    order = [5, 0, 5, 7, 2]
    for source, data in [(ml.GeneratorDataset, stored), (ml.NumpySlicesDataset, {"x": stored})]:
        ((batch,),) = source(data, ["x"], sampler=order, num_parallel_workers=1).batch(5)
        assert np.array_equal(batch, VALUES[order])


LINES = ['{"n": 1}', '{"n": "é"}', '"ends in a null"\0']


@pytest.mark.parametrize("make", [list, lambda lines: np.array(lines, np.dtypes.StringDType())])
def test_text_reaches_a_function_as_a_string_that_is_also_an_array(make):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 7}, unk_token="?"))

    def look(line):
        assert tokenizer.encode(line).ids == [7]
        assert (line.shape, line.ndim, line[None].shape) == ((), 0, (1,))
        assert line.item() == line.tolist() == line.reshape(1)[0] == line[()] == line[:]
        return line, json.dumps(json.loads(line.rstrip("\0")), ensure_ascii=False)

    rows = ml.NumpySlicesDataset({"line": make(LINES)}, shuffle=False, num_parallel_workers=0)
    found = [[value.item() for value in row] for row in rows.map(look, "line", ["line", "again"])]
    assert found == [[line, line.rstrip("\0")] for line in LINES]
