"""What a cache holds never decides which values arrive."""

import os
import random

import numpy as np
import pytest
from PIL import Image

import mploader as ml


def numbers(count=40, **options):
    return ml.NumpySlicesDataset({"n": range(count)}, **{"shuffle": False} | options)


def flat(dataset):
    return [n for row in dataset for n in row[0].ravel().tolist()]


def until_refused(dataset, name):
    seen = []
    with pytest.raises(ValueError, match=rf"after .*{name}.*, which draws.*Call cache\(\) first"):
        seen.extend(int(row[0].flat[0]) for row in dataset)
    return seen


def jitter(n):
    return n + 0 * random.random()


def coin(n):
    return np.random.rand() < 2


def jitter_all(rows, info):
    return [jitter(n) for n in rows]


def spread(n):
    return numbers(int(jitter(40)))


def by_epoch(rows, info):
    return [n + info.get_epoch_num() for n in rows]


class Jittered:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return jitter(index)


def counting():
    yield from range(40)


def self_shuffling():
    yield from np.random.permutation(40)


class Shuffling:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(40))


DRAWING = {
    "map": ("jitter", lambda: numbers(shuffle=True).map(jitter)),
    "filter": ("coin", lambda: numbers().filter(coin)),
    "batch": ("jitter_all", lambda: numbers().batch(4, per_batch_map=jitter_all)),
    "source": ("__getitem__", lambda: ml.GeneratorDataset(Jittered(), "n")),
    "coordinator": ("jitter", lambda: numbers().map(jitter, python_multiprocessing=False)),
    "generator": ("self_shuffling", lambda: ml.GeneratorDataset(self_shuffling, "n")),
    "own generator": ("Shuffling", lambda: ml.GeneratorDataset(Shuffling(), "n")),
    "inner cache": ("jitter", lambda: numbers().map(jitter).cache().map(abs)),
    "stream": ("jitter", lambda: ml.GeneratorDataset(counting, "n").map(jitter)),
    "flat_map": ("spread", lambda: numbers(1).flat_map(spread)),
    "shuffled flat_map": ("lambda", lambda: numbers(1).flat_map(lambda _: numbers(shuffle=True))),
    "epoch": ("get_epoch_num", lambda: numbers().batch(4, per_batch_map=by_epoch)),
    "batched stream": ("coin", lambda: numbers().filter(coin).batch(4)),
}


@pytest.mark.parametrize(("workers", "budget"), [(0, None), (2, None), (0, 0)])
@pytest.mark.parametrize("kind", DRAWING)
@pytest.mark.filterwarnings("ignore:cache.. has room")
def test_draws_before_a_cache_are_refused_in_the_second_epoch(kind, workers, budget):
    ml.config.set_num_parallel_workers(workers)
    name, build = DRAWING[kind]
    rows = build().cache(budget)
    rows.set_epoch(3)

    assert rows.output_shapes()
    assert sorted(flat(rows)) == list(range(40))
    assert until_refused(rows, name) == []
    assert until_refused(build().cache(budget).repeat(2), name) == []


@pytest.mark.parametrize(("method", "workers"), [("fork", 0), ("fork", 3), ("spawn", 1)])
def test_one_row_that_draws_is_refused_in_its_place_and_never_skipped(method, workers):
    ml.config.set_multiprocessing_start_method(method)
    ml.config.set_error_samples_mode("skip")
    ml.config.set_num_parallel_workers(workers)

    def rarely(n):
        return n + 0 * np.random.randint(5) if n == 29 else n

    rows = numbers().map(rarely).cache()
    assert flat(rows) == list(range(40))
    assert until_refused(rows, "rarely") == list(range(29))


def test_work_done_ahead_hands_out_no_draw_again():
    ml.config.set_prefetch_epochs(True)
    rows = numbers(num_parallel_workers=2).map(jitter).cache()
    assert flat(rows) == list(range(40))
    assert until_refused(rows, "jitter") == []


def test_a_repeat_before_the_cache_would_repeat_the_draws_too():
    assert until_refused(numbers().map(jitter).repeat(2).cache(), "jitter") == []


def test_batch_sizes_that_are_drawn_are_refused_too():
    def sizes(info):
        return random.randint(1, 5)

    rows = numbers().batch(sizes).map(abs).cache()
    assert flat(rows) == list(range(40))
    assert until_refused(rows, "sizes") == []


def test_a_shuffled_dataset_as_a_source_would_keep_one_order():
    with pytest.raises(ValueError, match="source that is a shuffled dataset"):
        ml.GeneratorDataset(numbers(shuffle=True), "n").cache()
    assert flat(ml.GeneratorDataset(numbers(), "n").cache()) == list(range(40))


def test_a_draw_before_a_cache_depends_on_the_row_alone():
    def noisy():
        return numbers(6).map(lambda n: np.random.rand()).cache()

    alone = flat(noisy())
    ml.config.set_seed(9)
    beside = numbers(6).map(abs).rename("n", "m").zip(noisy())
    assert [float(n) for _, n in beside] == alone
    assert len(set(alone)) == 6


@pytest.mark.parametrize("form", ["large", "dict"])
def test_a_row_that_comes_twice_and_does_not_fit_is_two_values(form):
    def make(n):
        value = np.zeros((200 + n, 200, 3), np.uint8)
        return value if form == "large" else {"image": value}

    def brighten(value):
        image = value if form == "large" else value["image"]
        image += 10
        return image.max()

    rows = numbers(4, shuffle=None, sampler=[0, 1, 1, 2, 1, 1, 3, 3] * 4, num_parallel_workers=0)
    assert flat(rows.map(make).cache(1000).map(brighten)) == [10] * 32


def test_the_index_takes_memory_only_for_rows_that_were_read(run_script):
    source = """
        import psutil, mploader as ml

        rows = ml.GeneratorDataset(range(50_000_000), "n", shuffle=False, num_parallel_workers=0)
        rows, before = rows.cache(2 << 30), psutil.Process().memory_info().rss
        next(iter(rows.batch(32)))
        print(rows.cache_info().rows, psutil.Process().memory_info().rss - before)
    """
    kept, grown = map(int, run_script(source).split())
    assert kept >= 32
    assert grown < 150 << 20


SHAPES = {
    "rows": lambda rows: rows,
    "function": lambda rows: rows.map(lambda n: n),
    "batches": lambda rows: rows.batch(4).map(lambda n: n),
    "stream": lambda rows: rows.filter(lambda n: n >= 0).batch(4),
    "two caches": lambda rows: rows.cache().map(lambda n: n),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_one_changed_value_of_an_array_is_seen_in_the_next_epoch(shape, workers):
    values = np.arange(2000)[::2]
    source = ml.NumpySlicesDataset({"n": values}, shuffle=False, num_parallel_workers=workers)
    rows = SHAPES[shape](source).cache()
    for _ in range(2):
        assert flat(rows) == flat(rows) == values.tolist()
        values[777] += 1


@pytest.mark.parametrize("ahead", [False, True])
def test_a_memory_map_that_is_rewritten_is_seen(tmp_path, ahead):
    ml.config.set_prefetch_epochs(ahead)
    np.save(path := tmp_path / "n.npy", np.zeros(1000, int))
    values = np.load(path, mmap_mode="r")
    rows = ml.NumpySlicesDataset({"n": values}, num_parallel_workers=2).map(abs).cache()
    for epoch in range(4):
        assert sum(flat(rows)) == epoch
        np.load(path, mmap_mode="r+")[777] += 1


def test_draws_are_told_apart_on_threads():
    ml.config.set_executor("threads")
    steady = numbers(400, num_parallel_workers=2).map(abs).cache(0)
    for _ in range(2):
        assert [int(n) + 0 * np.random.rand() for (n,) in steady] == list(range(400))
    rows = numbers(num_parallel_workers=2).map(jitter).cache()
    assert flat(rows) == list(range(40))
    assert until_refused(rows, "jitter") == []


@pytest.mark.parametrize("kind", ["list", "stream"])
def test_a_source_that_grows_is_seen_though_all_of_it_was_cached(kind):
    class Stream:
        def __len__(self):
            return len(values)

        def __iter__(self):
            return iter(values)

    values = [0, 1, 2]
    rows = ml.GeneratorDataset(values if kind == "list" else Stream(), "n", shuffle=False).cache()
    assert flat(rows) == flat(rows) == [0, 1, 2]
    values.insert(0, 7)
    assert flat(rows) == [7, 0, 1, 2]


@pytest.mark.parametrize("shape", ["rows", "batches"])
def test_an_image_that_is_replaced_is_read_again(tmp_path, shape):
    def save(number, value):
        Image.new("RGB", (1, 1), (value,) * 3).save(path := tmp_path / f"a/{number}.png")
        os.utime(path, (value, value))

    (tmp_path / "a").mkdir()
    for number in range(4):
        save(number, number)
    source = ml.ImageFolderDataset(tmp_path, decode=True, shuffle=False, num_parallel_workers=1)
    rows = SHAPES[shape](source).cache()
    assert flat(rows)[::3] == flat(rows)[::3] == [0, 1, 2, 3]
    save(2, 99)
    assert flat(rows)[::3] == [0, 1, 99, 3]


def not_five(n):
    if n == 5:
        raise OSError("damaged")
    return n


@pytest.mark.parametrize("after", [lambda rows: rows, lambda rows: rows.map(abs).shuffle(2)])
@pytest.mark.parametrize(
    "source", [lambda: numbers(12), lambda: ml.GeneratorDataset(lambda: iter(range(12)), "n")]
)
def test_cached_batches_follow_the_mode_for_bad_samples(source, after):
    ml.config.set_num_parallel_workers(0)
    ml.config.set_error_samples_limit(0.5)
    plain = after(source().map(not_five).batch(4))
    cached = after(source().map(not_five).batch(4)).cache()
    for mode in ("skip", "skip", "replace", "skip"):
        ml.config.set_error_samples_mode(mode)
        assert sorted(flat(cached)) == sorted(flat(plain))
    ml.config.set_error_samples_mode("return")
    with pytest.raises(OSError, match="damaged"):
        flat(cached)


def test_cached_batches_follow_a_loader_s_own_mode_for_bad_samples():
    pytest.importorskip("torch")
    ml.config.set_error_samples_limit(0.5)
    batches = numbers(12).map(not_five).batch(4).cache()
    assert flat(ml.DataLoader(batches, None, on_error="skip")) == [*range(5), *range(6, 12)]
