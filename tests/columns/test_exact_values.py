"""Integers, bytes and text arrive as they were given, or the error names the column and row."""

import numpy as np
import pytest

import mploader as ml
from mploader import transforms

BIG, HUGE = 2**62 + 1, 2**63 + 12345


def rows_of(values, workers=0):
    rows = [(value,) for value in values]
    return ml.GeneratorDataset(rows, "x", shuffle=False, num_parallel_workers=workers)


def streamed(values):
    return ml.GeneratorDataset(lambda: ((value,) for value in values), "x")


def mapped(values):
    numbers = ml.NumpySlicesDataset({"x": np.arange(len(values))}, shuffle=False)
    return numbers.map(lambda n: values[n], num_parallel_workers=2)


def cached(values):
    list(rows := rows_of(values).cache())
    return rows


def listed(dataset):
    return [value.tolist() for (value,) in dataset]


def told(dataset):
    with pytest.raises((ValueError, TypeError)) as caught:
        list(dataset)
    return " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


EXACT = [
    [HUGE, BIG, 5],
    [np.uint64(BIG), np.int64(-BIG), True],
    [[HUGE, 1], [2, 3], [np.uint64(7), -1 + 2]],
    [[np.uint64(BIG), -1], [2, 3]],
    [b"\1\0", b"\1\0\0\0", b"", b"ab"],
    [b"\0\0", b"ab"],
    [b"", b""],
    [[b"a\0", b"bcd"], [b"e", b""]],
    ["a\0", "", "bc"],
    [["a\0", "b"], ["c", "\0\0"]],
]


@pytest.mark.parametrize("source", [rows_of, streamed, mapped, cached])
def test_rows_and_batches_hold_the_values_given(source):
    for values in EXACT:
        rows = source(values)
        assert listed(rows) == values
        ((batch,),) = rows.batch(len(values)).map(lambda batch: batch)
        assert batch.tolist() == values
        assert batch.dtype.kind != "f"


@pytest.mark.parametrize("value", [b"", b"\0", b"a\0\0", b"\0a"])
def test_a_row_of_bytes_has_their_length_however_it_is_read(value):
    (row,), _ = rows_of([value, b"much longer"])
    assert row.item() == row.tobytes() == value


def test_text_in_a_dict_keeps_its_final_null():
    ((row,),) = rows_of([{"a": "x\0"}])
    assert row["a"].item() == "x\0"


@pytest.mark.parametrize(
    "values",
    [[-1, HUGE], [0.5, BIG], [[0.5], [BIG]], [[1, 2], [BIG, 0.5]], [[1, 2], [0.5, BIG]],
     [[1, 2], [-1, HUGE]], [1, 2**64], [["a", "b"], ["c", 1]], ["a", b"b"]],
)  # fmt: skip
def test_values_that_no_dtype_holds_are_refused_with_their_row(values):
    assert "row 1" in told(rows_of(values).batch(2))


def test_small_integers_still_go_with_floats():
    assert listed(rows_of([1, 2.5, 2**60]).batch(3)) == [[1, 2.5, 2**60]]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_empty_list_takes_the_dtype_of_its_batch(workers):
    rows = rows_of([[], [BIG], [], [], [3, 4], []], workers)
    ways = rows.padded_batch(2, pad_info={"x": ([2], -1)}), rows.map(transforms.PadEnd([2], -1))
    for batches in ways[0], ways[1].batch(2):
        assert {batch.dtype for (batch,) in batches} == {np.dtype(np.int64)}
        assert listed(batches) == [[[-1, -1], [BIG, -1]], [[-1, -1]] * 2, [[3, 4], [-1, -1]]]
    ((boxes,),) = rows_of([[], np.ones((1, 4), np.float32)]).padded_batch(2)
    assert (boxes.dtype, boxes.shape) == (np.float32, (2, 1, 4))
    assert listed(rows_of([[], ["a"]]).padded_batch(2)) == [[[""], ["a"]]]


def test_an_empty_list_takes_any_filler():
    assert listed(rows_of([[1], []]).map(transforms.Fill(BIG))) == [[BIG], []]


def test_concatenate_keeps_integers():
    join = transforms.Concatenate(prepend=[1], append=[])
    joined = rows_of([[BIG], [], [HUGE, 2]]).map(join)
    assert listed(joined) == [[1, BIG], [1], [1, HUGE, 2]]
    assert {row.dtype.kind for (row,) in joined} == {"i", "u"}
    assert "row 1" in told(rows_of([[1], [HUGE]]).map(transforms.Concatenate(append=[-1])))
    assert "row 1" in told(rows_of([[1], [BIG, 2]]).map(transforms.Concatenate(append=[0.5])))


@pytest.mark.parametrize(
    ("dtype", "value"), [("i8", 0.5), ("?", -100), ("f4", 2**24 + 1), ("f2", -1e9), ("u1", -1)]
)
def test_a_filler_that_the_column_would_change_is_refused(dtype, value):
    rows = rows_of([np.ones(1, dtype), np.ones(2, dtype)])
    assert "cannot hold" in told(rows.padded_batch(2, pad_info={"x": (None, value)}))
    assert "cannot hold" in told(rows.map(transforms.PadEnd([3], value)))
    assert "cannot hold" in told(rows.map(transforms.Fill(value)))


def test_a_cast_does_not_wrap_an_integer_around():
    assert listed(rows_of([1, 2**31 - 1]).map(transforms.TypeCast("i4"))) == [1, 2**31 - 1]
    assert "row 1" in told(rows_of([1, 2**31]).map(transforms.TypeCast("i4")))


def test_bytes_are_saved_whole_or_refused(tmp_path):
    rows_of([b"", b"ab"]).save(tmp_path / "whole")
    found = ml.MindDataset(tmp_path / "whole", shuffle=False)
    assert [value.tobytes() for (value,) in found] == [b"", b"ab"]
    with pytest.raises(ValueError, match="null"):
        rows_of([b"ab", b"a\0"]).save(tmp_path / "cut")
