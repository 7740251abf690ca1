import collections
import itertools

import numpy as np
import pytest
from contract import assert_same_rows

import mploader as ml
from mploader import transforms as t


def unique(vector):
    distinct = list(dict.fromkeys(vector.tolist()))
    places = [distinct.index(value) for value in vector]
    return (
        np.array(distinct),
        np.int32(places),
        np.int32([places.count(n) for n in range(len(distinct))]),
    )


CASES = [
    (t.TypeCast("float16"), lambda v: v.astype("float16")),
    (t.TypeCast(str), lambda v: np.array([str(x) for x in v])),
    (t.OneHot(5), lambda v: np.eye(5, dtype=np.int64)[v if len(v) > 1 else v[0]]),
    (t.OneHot(5, 0.5), lambda v: np.eye(5)[v if len(v) > 1 else v[0]] * 0.5 + 0.1),
    (t.Fill(-2), lambda v: v * 0 - 2),
    (t.Slice(slice(None, None, -2)), lambda v: v[::-2]),
    (t.Slice([-1, 0]), lambda v: v[[-1, 0]]),
    (t.Slice(0), lambda v: v[:1]),
    (t.PadEnd([3], 9), lambda v: np.array([*v, 9, 9][:3])),
    (t.Concatenate(0, np.array([7]), [8, 9]), lambda v: np.array([7, *v, 8, 9])),
    (t.Mask(t.Relational.LE, 2, "float32"), lambda v: np.float32([x <= 2 for x in v])),
    (t.Duplicate(), lambda v: (v, v)),
    (t.Unique(), unique),
    (
        t.Compose([t.Duplicate(), lambda a, b: (a + 1, b), t.Concatenate()]),
        lambda v: np.array([*v + 1, *v]),
    ),
    (t.RandomApply([t.Fill(1), abs], 1.0), lambda v: v * 0 + 1),
    (t.RandomApply([t.Fill(1)], 0.0), lambda v: v),
]


@pytest.mark.parametrize(("transform", "model"), CASES, ids=[case[0].label for case in CASES])
@pytest.mark.parametrize("lengths", [(4, 5), (1, 7)], ids=["uniform", "ragged"])
def test_a_transform_gives_the_same_in_a_pipeline_and_on_one_array(transform, model, lengths):
    rng = np.random.default_rng(0)
    vectors = [rng.integers(0, 5, rng.integers(*lengths)) for _ in range(40)]

    def as_rows(results):
        return [result if isinstance(result, tuple) else (result,) for result in results]

    expected = as_rows(map(model, vectors))
    assert_same_rows(as_rows(map(transform, vectors)), expected)
    dataset = ml.NumpySlicesDataset(vectors, shuffle=False, num_parallel_workers=0)
    assert_same_rows(list(dataset.map(transform, None, list("abc")[: len(expected[0])])), expected)


@pytest.mark.parametrize("shape", [[4, 3], [4, None], [None, 3], [-1, 2], [2, 5], [0, 3]])
@pytest.mark.parametrize("widths", [(3, 4), (2, 5)], ids=["alike", "varied"])
def test_matrices_of_any_length_are_padded(shape, widths):
    rng = np.random.default_rng(0)
    rows = [rng.random((rng.integers(7), rng.integers(*widths))) for _ in range(12)]

    def padded(row, largest):
        size = [have if n in (None, -1) else n for n, have in zip(shape, largest, strict=True)]
        return np.pad(row, (0, 9), constant_values=-1)[: size[0], : size[1]]

    dataset = ml.NumpySlicesDataset({"x": rows}, shuffle=False)
    assert_same_rows(list(dataset.map(t.PadEnd(shape, -1))), [[padded(r, r.shape)] for r in rows])
    if -1 not in shape and 0 not in shape:
        groups = [rows[:5], rows[5:10], rows[10:]]
        batches = [[padded(r, np.max([r.shape for r in g], axis=0)) for r in g] for g in groups]
        found = dataset.padded_batch(5, pad_info={"x": (shape, -1)})
        assert_same_rows(list(found), [[np.array(batch)] for batch in batches])


@pytest.mark.parametrize("form", ["packed", "from Python"])
@pytest.mark.parametrize("inner", [(), (2,)])
def test_rows_of_any_length_are_sliced_as_numpy_would(form, inner):
    rng = np.random.default_rng(0)
    rows = [rng.integers(99, size=(n, *inner), dtype="i2") for n in rng.integers(9, size=30)]
    dataset = ml.NumpySlicesDataset({"x": rows}, shuffle=False, num_parallel_workers=0)
    dataset = dataset if form == "packed" else dataset.map(np.copy)
    for ends in itertools.product([None, 0, 2, 20, -1, -3, -20], repeat=2):
        found = dataset.map(t.Slice(slice(*ends)))
        assert_same_rows(list(found), [[row[slice(*ends)]] for row in rows])


@pytest.mark.parametrize("count", [5, 3000])
def test_vectors_of_any_length_and_dtype_are_joined(count):
    rng = np.random.default_rng(0)
    data = {
        "a": [rng.integers(99, size=n, dtype="u1") for n in rng.integers(20, size=count)],
        "b": rng.integers(-99, 0, (count, 2), dtype="i2"),
        "c": [rng.random(n, "f4") for n in rng.integers(3, size=count)],
    }
    joined = t.Concatenate(0, np.int8([1]), np.int8([2, 3]))
    found = ml.NumpySlicesDataset(data, shuffle=False).map(joined, list(data), ["x"])
    rows = zip(*data.values(), strict=True)
    assert_same_rows(list(found), [[np.float32([1, *a, *b, *c, 2, 3])] for a, b, c in rows])


def test_a_duplicate_is_a_copy():
    for first, second in ml.NumpySlicesDataset([[1, 2]] * 3).map(t.Duplicate(), None, ["a", "b"]):
        first += 1
        assert second.tolist() == [1, 2]


def append(digit):
    return t.Concatenate(append=[digit])


@pytest.mark.parametrize(
    ("transform", "shares"),
    [
        (t.RandomApply([append(1), append(2)], 0.3), {"0": 0.7, "012": 0.3}),
        (
            t.RandomChoice([append(1), lambda v: v + 5, t.RandomApply([append(2)])]),
            {"01": 1 / 3, "5": 1 / 3, "02": 1 / 6, "0": 1 / 6},
        ),
        (
            t.RandomOrder([append(1), append(2), append(3)]),
            dict.fromkeys(["0123", "0132", "0213", "0231", "0312", "0321"], 1 / 6),
        ),
    ],
    ids=["apply", "choice", "order"],
)
def test_random_combinators_follow_their_distributions(transform, shares):
    ml.config.set_seed(0)
    dataset = ml.NumpySlicesDataset(np.zeros((3000, 1), np.int64), num_parallel_workers=0).map(
        transform
    )
    counts = collections.Counter("".join(map(str, v)) for (v,) in dataset)
    assert {key: count / 3000 for key, count in counts.items()} == pytest.approx(shares, abs=0.03)
    assert {"".join(map(str, transform([0]))) for _ in range(80)} == set(shares)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: t.OneHot(3)(-1), "labels from 0 to 2, but one is -1"),
        (lambda: t.OneHot(3)(1.0), "integer labels"),
        (lambda: t.Fill("a")(np.ones(2)), "float64 cannot be filled with 'a'"),
        (lambda: t.Slice([5])(np.ones(2)), r"size 2, too small for \[5\]"),
        (lambda: t.PadEnd([2])(np.ones((2, 2))), r"shape \(2, 2\) to \[2\]"),
        (lambda: t.Concatenate()(np.ones((2, 2))), "joins vectors"),
        (lambda: t.Mask("like", 1), "not a Relational"),
        (lambda: t.TypeCast("single precision"), "must be a NumPy dtype"),
        (lambda: t.Unique()(np.ones(2), np.ones(2)), "takes 1 column"),
    ],
)
def test_bad_input_is_an_error_with_its_values(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()
