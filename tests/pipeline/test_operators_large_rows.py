"""Rows large enough to be copied in bulk, or to travel as numbers."""

import numpy as np
import psutil
import pytest
from conftest import eventually

import mploader as ml
from mploader.columns import bulk_copy
from mploader.engine.scheduler import Scheduler
from mploader.plan.by_reference import SendByReference

VALUES = np.random.default_rng(0).integers(0, 1000, (60, 5003), np.int32)
OTHERS = VALUES[::-1].copy()


def rows(values=VALUES, workers=2, names=("x", "n")):
    data = dict(zip(names, (values, np.arange(len(values))), strict=True))
    return ml.NumpySlicesDataset(data, shuffle=False, num_parallel_workers=workers)


def spoil_and_keep_odd(x, n):
    x[:] = -1
    return n % 2 == 1


def sends_references(dataset):
    plans = dataset._plan(dataset._context()).walk()
    return any(isinstance(s, SendByReference) for p in plans for s in getattr(p, "stages", ()))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_filtered_rows_are_gathered_by_the_workers(workers, method):
    ml.config.set_multiprocessing_start_method(method)
    both = rows(workers=workers) + rows(OTHERS, workers)
    dataset = both.filter(spoil_and_keep_odd).skip(1).repeat(2).batch(7)
    expected = np.tile(np.concatenate([VALUES, OTHERS])[3::2], (2, 1))
    assert sends_references(dataset)
    batches = [x for x, _ in dataset]
    assert [len(x) for x in batches] == [7] * 16 + [6]
    np.testing.assert_array_equal(np.concatenate(batches), expected)
    batches[0][:] = 0
    assert VALUES.min() == 0 < VALUES[3].max()


@pytest.mark.parametrize(
    "batched",
    [
        lambda d: d.shuffle(9).batch(4),
        lambda d: d.batch(4, per_batch_map=lambda x, n, _: (x[::-1], n[::-1])),
        lambda d: d.bucket_batch_by_length(["n"], [30], [3, 4], int),
        lambda d: d.rename("x", "y").padded_batch(5, pad_info={"y": ([5010], 7)}),
        lambda d: ml.zip((d, rows(names=("y", "m")))).batch(lambda info: info.batch + 1),
    ],
)
def test_each_row_stays_with_its_label(batched):
    dataset = batched(rows().filter(lambda n: n % 3 > 0, "n"))
    assert sends_references(dataset)
    seen = []
    for x, n, *_ in dataset:
        np.testing.assert_array_equal(x[:, :5003], VALUES[n])
        seen += n.tolist()
    assert sorted(seen) == [n for n in range(60) if n % 3]


@pytest.mark.parametrize(("count", "size"), [(1, 9_000_001), (7, 2_048_577), (1999, 9001)])
@pytest.mark.parametrize("cpus", [1, 2, 9])
def test_threads_that_share_a_copy_write_each_byte_and_end(monkeypatch, count, size, cpus):
    monkeypatch.setattr(bulk_copy, "_cpus", lambda: cpus)
    source = np.random.default_rng(size).integers(1, 256, (count, size), np.uint8)[::-1]
    threads = psutil.Process().num_threads()
    for copy, rows in (
        (bulk_copy.copy_rows, list(source)),
        (bulk_copy.copy_from, np.array([row.ctypes.data for row in source])),
    ):
        target = np.zeros(source.size + 70, np.uint8)
        copy(rows, target[3:-67].reshape(count, size))
        assert np.array_equal(target, np.pad(source.ravel(), (3, 67)))
    assert eventually(lambda: psutil.Process().num_threads() <= threads)


def test_a_thread_that_outlives_the_main_one_can_still_copy_large_batches(run_script):
    source = """
        import threading, numpy as np, mploader as ml

        def train():
            threading.main_thread().join()
            print(sum(int(x.sum()) for x, in batches))

        batches = ml.NumpySlicesDataset(np.ones((32, 1 << 20), np.uint8), num_parallel_workers=0)
        batches = batches.batch(16)
        threading.Thread(target=train).start()
    """
    assert int(run_script(source)) == 32 << 20


def generated(workers=2):
    def generate():
        return ((row, n, {"half": row[: 2000 + n]}) for n, row in enumerate(VALUES))

    return ml.GeneratorDataset(generate, ["x", "n", "more"], num_parallel_workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
def test_workers_are_not_sent_large_columns_that_they_only_carry(monkeypatch, workers):
    sent, result = [], Scheduler.result
    monkeypatch.setattr(
        Scheduler, "result", lambda s, task: sent.append(task.work.block.nbytes) or result(s, task)
    )
    dataset = generated(workers).filter(lambda n: n % 3 > 0, "n").rename("x", "y")
    dataset = dataset.map(lambda n: (n, -n), "n", ["n", "x"]).project(["y", "n", "more", "x"])
    found = list(dataset)
    assert [n for _, n, _, _ in found] == [n for n in range(60) if n % 3]
    for y, n, more, x in found:
        np.testing.assert_array_equal(y, VALUES[n])
        np.testing.assert_array_equal(more["half"], VALUES[n, : 2000 + n])
        assert x == -n
    assert 0 < sum(sent) < VALUES[0].nbytes


def test_a_column_is_sent_if_a_later_step_reads_it_under_another_name():
    dataset = generated().map(abs, "n").rename("x", "y").map(np.negative, "y").project("y")
    np.testing.assert_array_equal([y for (y,) in dataset], -VALUES)


def test_the_rows_before_a_failure_get_their_large_columns():
    found = []
    with pytest.raises(OSError, match="damaged"):
        found.extend(generated().filter(odd_but_not_nine, "n"))
    np.testing.assert_array_equal([x for x, _, _ in found], VALUES[1:9:2])


@pytest.mark.parametrize(
    "batched",
    [
        lambda d: d.shuffle(9).batch(4),
        lambda d: d.map(abs, "n").batch(4),
        lambda d: d.map(np.copy, "x").shuffle(9).batch(4),
        lambda d: d.bucket_batch_by_length(["x"], [9], [3, 4]),
        lambda d: d.padded_batch(5, pad_info={"x": ([5010], 7)}),
        lambda d: d.split([60])[0].batch(7),
    ],
)
def test_a_generator_may_fill_one_buffer_again_and_again(batched):
    def generate():
        buffer = np.empty_like(VALUES[0])
        for n, row in enumerate(VALUES):
            buffer[:] = row
            yield buffer, n

    x, n = map(
        np.concatenate, zip(*batched(ml.GeneratorDataset(generate, ["x", "n"])), strict=True)
    )
    np.testing.assert_array_equal(x[:, :5003], VALUES[n])
    assert sorted(n) == list(range(60))
    assert (x[:, 5003:] == 7).all()


def odd_but_not_nine(n):
    if n == 9:
        raise OSError("damaged")
    return n % 2 == 1


@pytest.mark.parametrize("mode", ["SKIP", "REPLACE"])
def test_rows_that_travel_as_numbers_survive_bad_samples(mode):
    ml.config.set_error_samples_mode(ml.config.ErrorSamplesMode[mode])
    x, n = map(np.concatenate, zip(*rows().filter(odd_but_not_nine, "n").batch(4), strict=True))
    np.testing.assert_array_equal(x, VALUES[n])
    assert set(n) == set(range(1, 60, 2)) - {9}


def test_rows_that_travel_as_numbers_can_be_cached():
    dataset = rows().filter(lambda n: n % 2 == 1, "n").batch(4).cache()
    for _ in range(3):
        np.testing.assert_array_equal(np.concatenate([x for x, _ in dataset]), VALUES[1::2])


def test_shuffled_rows_that_travel_as_numbers_can_be_cached():
    dataset = rows().shuffle(60).filter(lambda n: n % 2 == 1, "n").batch(4).cache()
    for _ in range(3):
        x, n = map(np.concatenate, zip(*dataset, strict=True))
        np.testing.assert_array_equal(x, VALUES[n])
        assert sorted(n) == list(range(1, 60, 2))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_may_mix_rows_that_travel_as_numbers_with_others(workers):
    in_memory = rows(workers=workers).filter(lambda n: n < 30, "n")
    streamed = generated(workers).project(["x", "n"]).skip(30)
    dataset = (in_memory + streamed).shuffle(20).batch(7)
    assert sends_references(dataset)
    x, n = map(np.concatenate, zip(*dataset, strict=True))
    np.testing.assert_array_equal(x, VALUES[n])
    assert sorted(n) == list(range(60))
