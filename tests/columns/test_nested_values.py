"""Nulls and nesting pass through every operator, and reach functions as plain values."""

from collections import UserDict
from decimal import Decimal

import numpy as np
import pytest

import mploader as ml
from mploader import text, transforms
from mploader.columns import columns
from mploader.columns.layout import Encoded, Lists, Numbers, Structs
from mploader.columns.nested import Nested, column_of

CHATS = [
    [{"role": "user", "content": "hi"}, {"role": "bot", "calls": [{"name": "clock", "n": 1}]}],
    [{"role": "user", "content": None}],
]
KINDS = [
    CHATS,
    [None, "a", None, "b"],
    [["a", None], ["b"], None],
    [[[1], [2, 3]], [[4, 5]], [[], [6]]],
    [Decimal("0.1"), None],
]


def rows_of(values):
    return ml.GeneratorDataset([(value,) for value in values], "x", shuffle=False)


def listed(dataset):
    return [value.tolist() for (value,) in dataset]


def mapped(values):
    numbers = ml.NumpySlicesDataset({"x": np.arange(len(values))}, shuffle=False)
    return numbers.map(lambda n: values[n], num_parallel_workers=2)


def cached(values):
    list(rows := rows_of(values).cache())
    return rows


def in_memory(values):
    return ml.NumpySlicesDataset({"x": values}, shuffle=False)


@pytest.mark.parametrize("source", [rows_of, mapped, cached, in_memory])
def test_rows_and_batches_hold_the_values_given(source):
    for values in KINDS:
        assert listed(rows := source(values)) == values
        assert listed(rows.batch(len(values))) == [values]


def test_a_stream_shuffles_them():
    values = [value for values in KINDS for value in values] * 20
    shuffled = listed(mapped(values).filter(lambda _: True).shuffle(64))
    assert shuffled != values and sorted(map(repr, shuffled)) == sorted(map(repr, values))


def test_functions_get_plain_values():
    values = [CHATS[0], None, [[1], [2, 3]]]
    rows = rows_of(values)
    assert listed(rows.map(repr)) == list(map(repr, values))
    assert listed(rows.filter(lambda value: value is None)) == [None]
    assert listed(rows.batch(3, per_batch_map=lambda rows, _: [repr(rows)])) == [[repr(values)]]
    assert listed(rows_of([{"a": None}]).map(repr)) == ["{'a': None}"]


def test_a_value_is_copied_when_it_is_returned():
    reused = [{"n": np.zeros(1)}]

    def fill(n):
        reused[0]["n"][:] = n
        return reused

    assert [row[0]["n"].tolist() for row in listed(rows_of([1, 2]).map(fill))] == [[1], [2]]


def test_a_null_is_stacked_as_nan_or_nat_and_never_as_an_integer():
    def batch(values):
        return next(iter(rows_of(values).batch(len(values))))[0]

    np.testing.assert_array_equal(
        batch([np.float32(1), None]), np.float32([1, np.nan]), strict=True
    )
    np.testing.assert_array_equal(batch([[0.5, None], None]), [[0.5, np.nan], [np.nan] * 2])
    assert np.isnat(batch([np.datetime64("2024-01-01"), None])).tolist() == [False, True]
    for values in [1, None], [True, None], [[1, 2], [3, None]], [[1], None]:
        with pytest.raises(ValueError, match=r"column 'x' at row 1: .*null.*Filter"):
            batch(values)


def test_padding_fills_every_axis_and_takes_a_null_list_for_an_empty_one():
    def padded(values, value):
        return listed(rows_of(values).padded_batch(9, pad_info={"x": (None, value)}))[0]

    assert padded([[[1], [2, 3]], None, [[4]]], -1) == [
        [[1, -1], [2, 3]],
        [[-1, -1], [-1, -1]],
        [[4, -1], [-1, -1]],
    ]
    assert padded([["a", None], ["b"]], "<pad>") == [["a", "<pad>"], ["b", "<pad>"]]
    assert padded([None, "a"], None) == [None, "a"]
    assert padded(CHATS, None) == CHATS


@pytest.mark.parametrize("step", [transforms.TypeCast("f4"), text.WhitespaceTokenizer()])
def test_a_transform_says_what_to_do_about_a_null(step):
    with pytest.raises(TypeError, match=r"None.*fill_values"):
        list(rows_of([None]).map(step))


def test_a_tree_becomes_arrays_once_its_plain_rows_are_gone():
    valid = np.array([True, False, True])
    column = column_of(Lists(Numbers(np.arange(3)), np.array([2, 0, 1])).with_nulls(valid))
    assert [row.tolist() for row in columns.rows(column)] == [[0, 1], None, [2]]
    assert type(columns.take(column, np.array([2, 0]))) is columns.Ragged


def test_trees_are_cut_and_joined():
    items = Structs({"b": Encoded.of([b"a\0", b"", b"c"]), "n": Numbers(np.arange(3))}, 3)
    column = column_of(Lists(items, np.array([1, 0, 2])))
    joined = columns.concat([columns.take(column, slice(2, 3)), columns.take(column, np.arange(2))])
    assert type(joined) is Nested
    assert list(columns.arguments(joined)) == [
        [{"b": b"", "n": 1}, {"b": b"c", "n": 2}],
        [{"b": b"a\0", "n": 0}],
        [],
    ]


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_output_columns_choose_among_the_keys_that_a_function_returns(kind):
    def encode(n):
        return kind(mask=[1] * int(n), word="w" * int(n), ids=[7] * int(n), other=None)

    numbers = ml.NumpySlicesDataset({"n": [1, 2]}, shuffle=False)
    ((ids, mask, word),) = numbers.map(encode, "n", ["ids", "mask", "word"]).padded_batch(2)
    assert (ids.tolist(), mask.tolist()) == ([[7, 0], [7, 7]], [[1, 0], [1, 1]])
    assert word.tolist() == ["w", "ww"]
    with pytest.raises(ValueError, match=r"has the keys .* lacks \['labels'\]"):
        list(numbers.map(encode, "n", ["ids", "labels"]))
