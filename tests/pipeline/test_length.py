"""``list()`` asks for a dataset's length once it has an iterator, and so may the user."""

import numpy as np
import pytest

import mploader as ml
from mploader.pipeline import base


def noting(calls, count=50):
    def generate():
        for n in range(count):
            calls.append(n)
            yield n

    return generate


def numbers(rows):
    return [int(n) for (n,) in rows]


@pytest.mark.parametrize("collect", [list, tuple, sorted, lambda rows: [*rows]])
@pytest.mark.parametrize("one_shot", [False, True])
def test_collecting_a_stream_reads_it_once(collect, one_shot):
    calls, tests = [], []
    source = noting(calls)() if one_shot else noting(calls)
    rows = ml.GeneratorDataset(source, "n", num_parallel_workers=0)
    evens = rows.filter(lambda n: tests.append(int(n)) or n % 2 == 0)
    assert numbers(collect(evens)) == list(range(0, 50, 2))
    assert calls == tests == list(range(50))


def test_len_after_iter_is_the_length_and_leaves_the_loop_its_rows():
    calls = []
    rows = ml.GeneratorDataset(noting(calls), "n")
    iterator, length, again = (ask(rows) for ask in (iter, len, len))
    assert (length, again, numbers(iterator)) == (50, 50, list(range(50)))
    assert calls == list(range(50))
    assert len(rows) == 50


def test_collecting_gives_the_epochs_that_loops_give():
    def build():
        ml.config.set_seed(3)
        return ml.GeneratorDataset(noting([]), "n").shuffle(20)

    rows = build()
    looped = [numbers(rows) for _ in range(3)]
    rows = build()
    assert [numbers(list(rows)) for _ in range(3)] == looped != [looped[0]] * 3


def test_an_iterator_that_was_counted_saves_and_loads_its_place():
    rows = ml.NumpySlicesDataset({"n": range(60)}, shuffle=False).filter(lambda n: n % 3 > 0)
    expected, iterator = [n for n in range(60) if n % 3], iter(rows)
    assert len(rows) == 40
    assert numbers(next(iterator) for _ in range(7)) == expected[:7]
    resumed = iter(rows)
    resumed.load_state_dict(iterator.state_dict())
    assert len(rows) == 40
    assert numbers(resumed) == numbers(iterator) == expected[7:]


def test_a_failure_comes_after_the_rows_before_it():
    def generate():
        yield from range(5)
        raise OSError("cut short")

    rows, found = ml.GeneratorDataset(generate, "n"), []
    with pytest.raises(OSError, match="cut short"):
        found.extend(rows)
    assert numbers(found) == list(range(5))
    with pytest.raises(TypeError, match=r"cannot be counted.*cut short"):
        [ask(rows) for ask in (iter, len)]


def test_a_generator_too_large_to_keep_is_still_read_once(monkeypatch):
    monkeypatch.setattr(base, "_READ_AHEAD_BYTES", 100)
    calls = []
    rows = ml.GeneratorDataset(noting(calls), "n")
    assert numbers(list(rows)) == calls == list(range(50))
    with pytest.raises(TypeError, match=r"Call len\(\) before iter\(\)"):
        [ask(rows) for ask in (iter, len)]
    assert len(rows) == 50


def test_a_filter_too_large_to_keep_is_counted_apart_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(base, "_READ_AHEAD_BYTES", 100)
    rows = ml.NumpySlicesDataset({"n": np.arange(60)}, shuffle=False).filter(lambda n: n % 3 > 0)
    iterator, length = (ask(rows) for ask in (iter, len))
    assert (length, numbers(iterator)) == (40, [n for n in range(60) if n % 3])
    assert "see each row twice" in caplog.text


@pytest.mark.parametrize("device", [None, "cpu"])
def test_list_of_a_loader_reads_a_stream_once(device):
    pytest.importorskip("torch")
    passes = []

    def numbers():
        passes.append(None)
        yield from range(6)

    rows = ml.GeneratorDataset(numbers, "n", num_parallel_workers=0)
    loader = ml.DataLoader(rows, batch_size=4, device=device)
    assert [n.tolist() for (n,) in list(loader)] == [[0, 1, 2, 3], [4, 5]] and len(passes) == 1


def test_counting_a_loaders_open_loop_moves_neither_its_state_nor_its_epoch():
    pytest.importorskip("torch")

    def loader():
        rows = ml.NumpySlicesDataset({"n": range(20)}, num_parallel_workers=0)
        return ml.DataLoader(rows.filter(lambda n: n > 0), batch_size=19)

    ml.config.set_seed(0)
    plain, counted, resumed = loader(), loader(), loader()
    epochs = [[n.tolist() for (n,) in plain] for _ in range(4)]
    batches = iter(counted)
    assert len(counted) == 1
    resumed.load_state_dict(counted.state_dict())
    assert [n.tolist() for (n,) in resumed] == [n.tolist() for (n,) in batches] == epochs[0]
    batches = iter(counted)
    assert len(counted) == 1
    counted.dataset.set_epoch(3)
    assert [n.tolist() for (n,) in batches] == epochs[3]
