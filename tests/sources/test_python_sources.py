import numpy as np
import pytest
from contract import assert_same_rows, check_source

import mploader as ml
from mploader.plan import replay

ROWS = [(np.arange(n, dtype=np.int16), "é" * n, n / 2) for n in range(1, 6)]
NAMES = ["vector", "text", "number"]


def generate():
    yield from ROWS


class Indexable:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index]


class Rewinding:
    def __iter__(self):
        self.index = -1
        return self

    def __next__(self):
        self.index += 1
        if self.index == len(ROWS):
            raise StopIteration
        return list(ROWS[self.index])


class NpySource(ml.Source):
    columns = ("data",)

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return len(np.load(self.path, mmap_mode="r"))

    def open(self):
        rows = np.load(self.path, mmap_mode="r")
        return lambda indices: {"data": rows[indices]}


@pytest.mark.parametrize(
    "source", [generate, Indexable(), Rewinding()], ids=["function", "indexable", "iterable"]
)
def test_generator_dataset(source):
    dataset = ml.GeneratorDataset(source, NAMES, shuffle=False)
    check_source(dataset, ROWS, {getattr(source, "__name__", type(source).__name__): source})


def test_a_generator_object_can_be_asked_about_and_repeated():
    dataset = ml.GeneratorDataset(generate(), NAMES)
    assert (dataset.output_shapes(), len(dataset)) == ([[1], [], []], 5)
    assert_same_rows(list(dataset.repeat(2)), ROWS * 2)


def test_a_generator_object_too_large_to_keep_is_read_once_and_then_refused(monkeypatch):
    monkeypatch.setattr(replay, "REPLAY_BYTES", 10_000)
    dataset = ml.GeneratorDataset((np.full(100, n) for n in range(50)), "x")
    assert dataset.output_shapes() == [[100]]
    assert [x[0] for (x,) in dataset] == list(range(50))
    with pytest.raises(RuntimeError, match="Pass the generator function"):
        list(dataset)


def test_an_iterator_that_does_not_rewind_is_an_error_and_not_an_empty_epoch():
    class Once(Rewinding):
        index = -1

        def __iter__(self):
            return self

        def __next__(self):
            self.index = min(self.index, len(ROWS) - 1)
            return super().__next__()

    with pytest.raises(RuntimeError, match="used up after one epoch"):
        list(ml.GeneratorDataset(Once(), NAMES).repeat(2))


def test_getters_do_not_advance_an_iterable():
    class Shuffling:
        def __init__(self):
            self.rng, self.epoch = np.random.default_rng(0), 0

        def __iter__(self):
            self.epoch += 1
            return iter(self.rng.permutation(9) + 100 * self.epoch)

    asked, unasked = (ml.GeneratorDataset(Shuffling(), "x").batch(9) for _ in range(2))
    assert (len(asked), asked.output_shapes(), asked.output_types()) == (1, [[9]], [np.int64])
    assert_same_rows(list(asked), list(unasked))


def test_a_stated_size_spares_the_count():
    def endless():
        while True:
            yield 1

    dataset = ml.GeneratorDataset(endless, "x")
    dataset.set_dataset_size(10)
    assert len(dataset.batch(4)) == 3
    assert len(ml.GeneratorDataset(endless, "x", num_samples=7)) == 7


def test_column_types_are_checked_and_not_cast():
    with pytest.raises(
        TypeError, match=r"'number' is declared float32, but is float64\n.*row 0 of"
    ):
        list(ml.GeneratorDataset(generate, NAMES, ["int16", "string", "float32"]))


def test_a_stream_refuses_sharding():
    with pytest.raises(ValueError, match="__getitem__"):
        ml.GeneratorDataset(generate, NAMES, num_shards=2, shard_id=0)


def test_numpy_slices_and_padded_datasets():
    check_source(
        ml.NumpySlicesDataset(tuple(map(list, zip(*ROWS, strict=True))), shuffle=False), ROWS
    )
    grid = np.arange(24, dtype=np.float32).reshape(3, 2, 4).T
    check_source(ml.NumpySlicesDataset({"grid": grid}, shuffle=False), [[row] for row in grid])
    check_source(ml.PaddedDataset([dict(zip(NAMES, row, strict=True)) for row in ROWS]), ROWS)
    with pytest.raises(ValueError, match="'a': 2, 'b': 1"):
        ml.NumpySlicesDataset({"a": [1, 2], "b": [1]})


def test_random_dataset_fills_its_schema():
    schema = ml.Schema()
    for dtype in ("uint8", "float16", "float64", "bool", "int32"):
        schema.add_column(dtype, dtype, [5, -1])
    dataset = ml.RandomDataset(40, schema, shuffle=False)
    ((bytes_, halves, doubles, flags, words),) = dataset.batch(40)
    assert [
        column.dtype.name for column in (bytes_, halves, doubles, flags, words)
    ] == dataset.get_col_names()
    means = [bytes_.mean() / 255, halves.mean(), doubles.mean(), flags.mean(), (words < 0).mean()]
    np.testing.assert_allclose(means, 0.5, atol=0.1)
    assert 0 <= halves.min() <= halves.max() < 1
    check_source(dataset, list(zip(bytes_, halves, doubles, flags, words, strict=True)))


def test_a_third_partys_source(tmp_path):
    data = np.arange(12.0).reshape(6, 2)
    np.save(tmp_path / "rows.npy", data)
    source = NpySource(tmp_path / "rows.npy")
    check_source(
        ml.SourceDataset(source, shuffle=False), [[row] for row in data], {"NpySource": source}
    )
    with pytest.raises(ValueError, match=r"asked for 1 rows of \['other'\] returned \{'data': 1\}"):
        list(ml.SourceDataset(source, "other"))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("in_workers", [False, True])
def test_a_batch_sampler_lists_each_batch(workers, in_workers):
    source = [(np.arange(n % 3), n) for n in range(7)]
    options = {"num_parallel_workers": workers, "python_multiprocessing": in_workers}

    def build(lists, collate_fn=None):
        return ml.GeneratorDataset(
            source, ["x", "n"], batch_sampler=lists, collate_fn=collate_fn, **options
        )

    stacked = build(iter([[1, 4], [5, 2, 2]]))
    assert len(stacked) == 2
    for _ in range(2):
        assert [[x.tolist(), n.tolist()] for x, n in stacked] == [
            [[[0], [0]], [1, 4]],
            [[[0, 1]] * 3, [5, 2, 2]],
        ]
    joined = build([[0, 1, 2], [6]] * 50, lambda x, n: (np.concatenate(x), sum(n)))
    assert [(x.tolist(), int(n)) for x, n in joined] == [([0, 0, 1], 3), ([], 6)] * 50


def test_a_row_listed_twice_gets_new_draws_and_a_seed_repeats_them():
    class Noise:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return np.random.rand()

    def draws(workers):
        ml.config.set_seed(3)
        lists = [[0, 0, 1]] * 9
        rows = ml.GeneratorDataset(Noise(), "x", num_parallel_workers=workers, batch_sampler=lists)
        return [value for _ in range(2) for (x,) in rows for value in x.tolist()]

    assert draws(0) == draws(3)
    assert len(set(draws(0))) == 54


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_sampler": [[0]], "shuffle": False}, "decides the order"),
        ({"collate_fn": max}, "needs a batch_sampler"),
        ({"batch_sampler": [[0], [3]]}, "row number 3, but there are 3 rows"),
        ({"batch_sampler": [[]]}, "empty batch"),
        ({"batch_sampler": [0, 1]}, "must give integer row numbers"),
    ],
)
def test_a_mistaken_batch_sampler_is_named(options, message):
    with pytest.raises((ValueError, IndexError, TypeError), match=message):
        list(ml.GeneratorDataset([1, 2, 3], "n", **options))


def plain(value):
    return {k: plain(v) for k, v in value.items()} if isinstance(value, dict) else value.tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_dicts_keep_their_values_whatever_their_neighbours_are(workers):
    def record(n):
        inner = {"name": "é" * (n % 3), "big": 2**63 if n == 150 else n}
        return {"v": [n] * (n % 4 + 1), "inner": inner} | ({"more": 1.5} if n % 97 == 50 else {})

    def source():
        return ((record(n), n) for n in range(300))

    rows = ml.GeneratorDataset(source, ["d", "n"], num_parallel_workers=workers)
    rows = rows.map(lambda d: d, "d").shuffle(40)
    assert {int(n): plain(d) for d, n in rows} == {n: record(n) for n in range(300)}
    for d, n in rows.filter(lambda n: n % 97 != 50 and n != 150, "n").padded_batch(7):
        records, width = [record(k) for k in n.tolist()], max(n % 4) + 1
        assert plain(d) == {
            "v": [r["v"] + [0] * (width - len(r["v"])) for r in records],
            "inner": {key: [r["inner"][key] for r in records] for key in ("name", "big")},
        }


def test_an_iterable_cannot_be_asked_to_shuffle():
    with pytest.raises(ValueError, match=r"\.shuffle\(buffer_size\)"):
        ml.GeneratorDataset(lambda: range(5), "x", shuffle=True)


@pytest.mark.parametrize("kind", ["function", "iterable"])
def test_an_iterator_that_is_handed_out_again_is_not_an_empty_epoch(kind):
    numbers = (n for n in range(5))
    holder = type("Holder", (), {"__iter__": lambda _: numbers})()
    rows = ml.GeneratorDataset(holder if kind == "iterable" else lambda: numbers, "x")
    assert [int(x) for (x,) in rows] == list(range(5))
    with pytest.raises(RuntimeError, match="used up"):
        next(iter(rows))


def test_missing_values_do_not_become_numbers():
    pa = pytest.importorskip("pyarrow")
    for column in (np.ma.masked_less(np.arange(4), 1), pa.array([2**62 + 1, None])):
        with pytest.raises(ValueError, match="missing values"):
            ml.NumpySlicesDataset({"x": column})


@pytest.mark.parametrize(
    "values",
    [[2**63 + 5, 2**62 + 1, 5], [2**62 + 1, 0.5], [[2**62 + 1], []], [b"a\0", b"", b"abc"]],
)
def test_the_values_of_a_list_arrive_exact(values):
    rows = ml.NumpySlicesDataset({"x": values}, shuffle=False)
    assert [x.tolist() for (x,) in rows] == values
