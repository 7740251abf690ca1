"""What Python code gives for each row arrives as it was."""

import collections
import copy
import enum
import gc
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

import mploader as ml
from mploader.columns import columns
from mploader.columns.builder import RowWriter

Pair = collections.namedtuple("Pair", "first second")
Colour = enum.IntEnum("Colour", "red green")
GRID = np.arange(48, dtype=np.float32).reshape(6, 8)
VALUES = [
    lambda n: n,
    lambda n: -(2**63) + n,
    lambda n: 2**63 + n,
    lambda n: n % 2 == 0,
    lambda n: n / 3,
    lambda n: complex(n, 1),
    lambda n: Colour(1 + n % 2),
    *(lambda n, code=code: np.dtype(code).type(n % 100) for code in "?bBhiLefdgFD"),
    lambda n: np.timedelta64(n, "ms"[n % 2]),
    lambda n: "é" * (n % 4),
    lambda n: np.str_(n),
    lambda n: np.array(n),
    lambda n: np.array(["a" * (1 + n % 2)]),
    lambda n: np.array(["long enough to be kept apart" * n], np.dtypes.StringDType()),
    lambda n: [n, 1.5],
    lambda n: [7] * (n % 3 + 1),
    lambda n: bytes([65 + n]),
    lambda n: torch.tensor(n),
    lambda n: torch.from_numpy(GRID)[n % 6],
    lambda n: torch.from_numpy(GRID)[: n % 3, 1],
    lambda n: np.arange(n),
    lambda n: GRID[n % 6],
    lambda n: GRID[n % 6, ::-1],
    lambda n: GRID[n % 6].astype(">f4"),
    lambda n: GRID[n % 6].view(np.int32),
    lambda n: GRID[n % 6, :7],
    lambda n: GRID[n % 6, :0],
    lambda n: GRID[n % 6].reshape(2, 4),
    lambda n: GRID[n % 6].reshape(4, 2),
    lambda n: GRID[n % 6].reshape(4, 2).T,
    lambda n: np.full(5000, n),
    lambda n: {"a": n, "b": GRID[n % 6]},
    lambda n: {"b": GRID[n % 6], "a": n},
    lambda n: {"a": n / 2, "b": {"c": str(n)}},
    lambda n: {"a": n},
    lambda n: collections.OrderedDict(a=n),
]


def described(value):
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    array = np.asarray(value)
    return "text" if array.dtype.kind in "UT" else array.dtype.str, array.shape, array.tolist()


def written(rows, **options):
    writer = RowWriter(len(rows), **options)
    add = writer.add
    for row in rows:
        add(row)
    assert writer.count == len(rows)
    return [list(map(described, columns.rows(column))) for column in writer.finish()]


def test_a_value_of_any_kind_may_follow_any_other():
    for usual in VALUES:
        for odd in VALUES:
            values = [usual(0), usual(1), usual(2), odd(3), usual(4), odd(5)]
            assert written(values) == [list(map(described, values))]


def test_rows_of_any_sequence_are_split_into_columns():
    rng = random.Random(0)
    for _ in range(300):
        makers, kinds = rng.choices(VALUES, k=2), [tuple, tuple, list, Pair._make]
        rows = [rng.choice(kinds)([make(n) for make in makers]) for n in range(8)]
        expected = [list(map(described, column)) for column in zip(*rows, strict=True)]
        assert written(rows, several=(tuple, list)) == expected


def test_a_list_is_one_value_unless_it_comes_from_a_source():
    assert written([[1], [2], (3,), [4]]) == [list(map(described, [[1], [2], 3, [4]]))]
    assert written([[1], [2], 3, [4]], several=(tuple, list)) == [[*map(described, [1, 2, 3, 4])]]


@pytest.mark.parametrize("odd", [(1,), (1, 2, 3), 1, (1, {0}), (1, {"a": {0}})])
def test_a_bad_row_raises_and_leaves_the_rows_before_it(odd):
    writer = RowWriter(4)
    add = writer.add
    for n in range(3):
        add((n, {"a": n}))
    with pytest.raises((ValueError, TypeError), match=r"values for 2 column|got \{0"):
        add(odd)
    first, second = map(columns.rows, writer.finish())
    assert first == [row["a"] for row in second] == [0, 1, 2]


def test_more_rows_than_there_is_room_for_are_refused():
    add = RowWriter(3).add
    with pytest.raises(IndexError):
        collections.deque(map(add, GRID))


def test_no_reference_is_kept_or_lost():
    array, text, number = np.ones(3), "".join(["te", "xt"]), 2**40 + len(VALUES)
    tensor, ragged = torch.ones(2), np.ones(2)
    row = array, {text: number, "inner": {"text": text}}, tensor, ragged
    watched = row, array, text, number, row[1], tensor, ragged
    before = [*map(sys.getrefcount, watched)]
    gc.disable()
    try:
        writer = RowWriter(1002)
        add = writer.add
        add((*row[:3], array))
        collections.deque(map(add, [row] * 1000), 0)
        with pytest.raises(TypeError):
            add((array, {text: number, "inner": {"text": {0}}}, tensor, ragged))
        memory = weakref.ref(writer.finish()[0].base)
        copied = weakref.ref(writer.finish()[3][-1])
        del writer, add
        assert memory() is copied() is None
    finally:
        gc.enable()
    assert [*map(sys.getrefcount, watched)] == before


def test_a_buffer_that_the_source_reuses_is_copied_at_once():
    def generate():
        row = [np.zeros(3), {"n": 0}]
        for n in range(200):
            row[0][:] = row[1]["n"] = n
            yield row

    rows = ml.GeneratorDataset(generate, ["x", "fields"]).batch(50)
    expected = [copy.deepcopy(row) for row in generate()]
    batches = list(rows)
    np.testing.assert_array_equal(np.vstack([x for x, _ in batches]), [x for x, _ in expected])
    assert np.hstack([fields["n"] for _, fields in batches]).tolist() == list(range(200))


def test_a_short_job_without_workers_loads_no_compiler():
    program = """if True:
        import sys, mploader
        rows = mploader.GeneratorDataset(range(1000), ["n"], num_parallel_workers=0)
        print(sum(int(n.sum()) for n, in rows.batch(32)), "llvmlite" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "499500 False\n"
