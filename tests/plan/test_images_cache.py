import gzip
import io
import os
import signal
from collections import Counter

import numpy as np
import pytest
from contract import assert_same_rows
from PIL import Image

import mploader as ml
from mploader import transforms, vision
from mploader.workers.platform import memory
from mploader.workers.transport.arena import Arena


class Calls:
    """Counts the calls that any process makes, in a file."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def note(self, number):
        with open(self.path, "a") as file:
            file.write(f"{int(number)}\n")

    def square(self, x):
        self.note(x)
        return x * x

    def counts(self):
        return Counter(map(int, self.path.read_text().split()))


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls")


def numbers(count, **options):
    return ml.NumpySlicesDataset({"x": np.arange(count)}, **{"shuffle": False} | options)


def epoch(dataset):
    return [row[0].tolist() for row in dataset]


def pictures(root, sizes):
    rng = np.random.default_rng(0)
    (root / "a").mkdir()
    for number, size in enumerate(sizes):
        Image.fromarray(rng.integers(256, size=(*size, 3), dtype="u1")).save(
            root / f"a/{number:03}.png"
        )
    return root


@pytest.mark.parametrize(("method", "workers"), [("fork", 0), ("fork", 3), ("spawn", 2)])
def test_each_row_is_computed_once_though_the_order_changes(calls, method, workers):
    ml.config.set_multiprocessing_start_method(method)
    data = numbers(200, shuffle=True).map(calls.square, num_parallel_workers=workers).cache()
    orders = [epoch(data) for _ in range(3)]

    assert all(sorted(order) == [x * x for x in range(200)] for order in orders)
    assert orders[0] != orders[1] != orders[2]
    assert calls.counts() == dict.fromkeys(range(200), 1)
    assert data.cache_info().rows == 200


@pytest.mark.parametrize("sizes", [[(40, 50)] * 12, [(30 + n, 60 - n) for n in range(12)]])
@pytest.mark.parametrize("budget", [None, 30_000, 0])
def test_a_cache_changes_no_batch(tmp_path, sizes, budget):
    ml.config.set_seed(5)
    decoded = ml.ImageFolderDataset(pictures(tmp_path, sizes), decode=True)
    steps = [vision.RandomResizedCrop(16), vision.RandomHorizontalFlip()]
    cached = decoded.cache(budget).map(steps, "image", num_parallel_workers=2).batch(5)
    plain = decoded.map(steps, "image").batch(5)

    epochs = [list(cached) for _ in range(3)]
    for batches in epochs:
        assert_same_rows(batches, list(plain))
    assert not np.array_equal(epochs[0][0][0], epochs[1][0][0])
    info = cached.cache_info()
    assert info.rows == 12 if budget is None else info.rows <= budget // 5400
    assert info.bytes <= info.max_bytes


def test_rows_that_do_not_fit_are_computed_again(calls):
    def heavy(x):
        calls.note(x)
        return np.full(1000, x)

    data = numbers(100, shuffle=True).map(heavy, num_parallel_workers=2).cache(400_000)
    for _ in range(3):
        assert sorted(row[0].sum() for row in data) == [1000 * x for x in range(100)]
    times = Counter(calls.counts().values())
    assert times.keys() == {1, 3}
    assert 45 <= times[1] == data.cache_info().rows < 50


def test_files_are_not_read_again(tmp_path):
    data = ml.ImageFolderDataset(pictures(tmp_path, [(9, 9)] * 3), shuffle=False).cache()
    first = list(data)
    for path in tmp_path.glob("a/*"):
        path.unlink()
    assert_same_rows(list(data), first)


VALUES = {
    "scalar": lambda n: np.float16(n),
    "vector": lambda n: np.arange(3) + n,
    "short": lambda n: np.arange(n % 4, dtype=np.int16),
    "boxes": lambda n: np.full((n % 3, 4), n, np.float32),
    "long": lambda n: np.full(2000 + n, n, np.uint8),
    "image": lambda n: np.full((40, 50, 3), n, np.uint8),
    "images": lambda n: np.full((40 + n, 50, 3), n, np.uint8),
    "planes": lambda n: np.full((3, 40 + n, 50 + n), n, np.float32),
    "flags": lambda n: np.full((40 + n, 50), n % 2, bool),
    "dtypes": lambda n: np.array([n], ["i1", "f8", "c8"][n % 3]),
    "ranks": lambda n: np.full((30,) * (n % 4), n),
    "nothing": lambda n: np.zeros((0, 4)),
    "text": lambda n: "é" * n,
    "words": lambda n: np.array(["a" * n, "b"]),
    "bytes": lambda n: np.array(b"x" * (n + 1)),
}


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("budget", [None, 400, 40_000])
def test_any_value_comes_back_and_changing_it_does_not_change_the_cache(kind, budget):
    make = VALUES[kind]
    source = numbers(20, shuffle=True, num_parallel_workers=0)
    data = source.map(lambda n: (n, make(int(n))), "x", ["x", "value"]).cache(budget)

    def spoil(value):
        value[...] = np.zeros((), value.dtype)
        return value

    for _ in range(2):
        rows = sorted(data, key=lambda row: row[0])
        assert_same_rows(rows, [(n, make(n)) for n in range(20)])
        for row in rows:
            spoil(row[1])
        list(data.map(spoil, "value"))


def test_dicts_and_pillow_images_keep_their_form():
    data = numbers(3).map(lambda x: {"twice": x * 2}).cache()
    assert [[row[0]["twice"] for row in data] for _ in range(2)] == [[0, 2, 4]] * 2

    Image.new("RGB", (5, 4)).save(file := io.BytesIO(), "PNG")
    encoded = ml.NumpySlicesDataset({"x": np.frombuffer(file.getvalue(), "u1")[None]})
    widths = encoded.map(vision.Decode(to_pil=True)).cache().map(lambda image: image.width)
    assert epoch(widths) == epoch(widths) == [5]


SHAPES = {
    "filter": lambda s, f: s(30, shuffle=True).map(f).filter(lambda x: x % 2 == 0),
    "filter and shuffle": lambda s, f: s(30).map(f).filter(lambda x: x > 9).shuffle(8),
    "filter and take": lambda s, f: s(30).map(f).filter(lambda x: x > 9).take(5),
    "repeat": lambda s, f: s(30, shuffle=True).map(f).repeat(2),
    "take": lambda s, f: s(30, shuffle=True).take(10).map(f),
    "concat": lambda s, f: s(30, shuffle=True).map(f) + s(5),
    "zip": lambda s, f: s(30, shuffle=True).map(f).zip(s(30).rename("x", "y")),
    "batch": lambda s, f: s(30, shuffle=True).map(f).batch(4),
    "batch and map": lambda s, f: s(30).map(f).batch(4).map(lambda x: x + 1).shuffle(2),
    "buckets": lambda s, f: (
        s(30, shuffle=True).map(f).bucket_batch_by_length("x", [99], [2, 3], lambda x: x)
    ),
    "shard": lambda s, f: s(30, shuffle=True, num_shards=2, shard_id=1).map(f),
    "shard()": lambda s, f: s(30, shuffle=True).map(f).shard(4, 3),
    "marked shard": lambda s, f: s(30, shuffle=True).map(f).shard(4, 3, padded_column="pad"),
    "shard of a stream": lambda s, f: (
        ml.GeneratorDataset(lambda: iter(range(30)), "x").shuffle(7).map(f).shard(4, 3)
    ),
    "batch sizes": lambda s, f: s(30, shuffle=True).map(f).batch(lambda i: i.get_batch_num() + 1),
    "batch sizes and map": lambda s, f: s(30).map(f).batch(lambda _: 7).map(np.sum),
    "split": lambda s, f: s(30, shuffle=True).map(f).split([20, 10])[0],
    "sampler": lambda s, f: s(30, shuffle=None, sampler=Backwards()).map(f),
    "coordinator": lambda s, f: s(30, shuffle=True).map(f, python_multiprocessing=False),
    "generator": lambda s, f: ml.GeneratorDataset(lambda: iter(range(30)), "x").map(f),
    "generator and shuffle": lambda s, f: (
        ml.GeneratorDataset(lambda: iter(range(30)), "x").shuffle(7).map(f)
    ),
    "indexable": lambda s, f: ml.GeneratorDataset(list(range(30)), "x").map(f),
    "flat_map": lambda s, f: s(1).flat_map(lambda _: s(30)).map(f),
    "cache": lambda s, f: s(30, shuffle=True).cache().map(f),
}


class Backwards(ml.Sampler):
    def __iter__(self):
        return reversed(range(self.dataset_size))


@pytest.mark.parametrize("shape", SHAPES)
def test_it_works_after(calls, shape):
    ml.config.set_seed(1)
    ml.config.set_num_parallel_workers(0)
    plain = SHAPES[shape](numbers, lambda x: x * x)
    cached = SHAPES[shape](numbers, calls.square).cache()

    assert [epoch(cached) for _ in range(3)] == [epoch(plain) for _ in range(3)]
    assert set(calls.counts().values()) == {1}
    assert cached.get_dataset_size() == plain.get_dataset_size()


def test_transforms_after_a_stream_s_cache_draw_anew():
    rows = ml.GeneratorDataset(lambda: iter(range(64)), "x").cache()
    data = rows.map(transforms.RandomApply([lambda x: -x]))
    assert len({tuple(epoch(data)) for _ in range(3)}) == 3


def test_a_stream_of_images_gives_the_same_batches_cached():
    ml.config.set_seed(2)

    def images():
        for n in range(10):
            yield np.random.default_rng(n).integers(256, size=(120 + n, 130, 3), dtype="u1")

    source = ml.GeneratorDataset(images, "image")
    steps = [vision.RandomResizedCrop(16), vision.Invert()]
    cached = source.cache().shuffle(4).map(steps, num_parallel_workers=1).batch(4)
    plain = source.shuffle(4).map(steps, num_parallel_workers=0).batch(4)
    for _ in range(2):
        assert_same_rows(list(cached), list(plain))
    assert cached.cache_info().rows == 10


def test_a_stream_that_is_left_early_or_does_not_fit_is_read_again(calls):
    def rows():
        calls.note(0)
        yield from (np.full(100, n) for n in range(500))

    whole = [[n] * 100 for n in range(500)]
    data = ml.GeneratorDataset(rows, "x").cache()
    next(iter(data))
    assert epoch(data) == epoch(data) == whole
    assert calls.counts()[0] == 2

    small = ml.GeneratorDataset(rows, "x").cache(10_000)
    with pytest.warns(UserWarning, match="room for only"):
        assert epoch(small) == epoch(small) == whole


def test_a_function_s_own_draws_are_the_same_kept_or_not():
    def noisy(budget):
        return epoch(numbers(50).map(lambda x: np.random.rand()).cache(budget))

    assert len({tuple(noisy(budget)) for budget in (None, 600, 0)}) == 1


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz"])
def test_a_shuffled_table(tmp_path, calls, name):
    text = b"x,word\n" + b"".join(b"%d,w%d\n" % (n, n) for n in range(50))
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    data = ml.CSVDataset(tmp_path / name, column_defaults=[0, ""]).map(calls.square).cache()
    epochs = [
        [(int(x), str(w)) for batch in data.batch(8) for x, w in zip(*batch, strict=True)]
        for _ in "ab"
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [(n * n, f"w{n}") for n in range(50)]
    assert set(calls.counts().values()) == {1}


def test_resuming_with_an_empty_cache_gives_the_same_rows():
    def build():
        ml.config.set_seed(3)
        rows = numbers(40, shuffle=True).map(np.square).shard(2, 1).cache()
        return rows.map(transforms.RandomApply([np.negative])).batch(4)

    data = build()
    epoch(data)
    batches = data.create_tuple_iterator()
    next(batches)
    state = batches.state_dict()
    rest = epoch(batches)
    resumed = build().create_tuple_iterator()
    resumed.load_state_dict(state)
    assert epoch(resumed) == rest
    assert len(rest) == 4


def test_another_sampler_empties_the_cache():
    source = numbers(8)
    data = source.batch(2).map(lambda x: x.sum()).cache()
    assert epoch(data) == [1, 5, 9, 13]
    source.use_sampler([7, 6, 5, 4, 3, 2, 1, 0])
    assert epoch(data) == [13, 9, 5, 1]


def test_what_cannot_be_kept_is_refused_at_once():
    flip = transforms.Compose([vision.RandomHorizontalFlip()])
    with pytest.raises(ValueError, match="after RandomHorizontalFlip, which is random"):
        numbers(4).map(flip).batch(2).cache()
    with pytest.raises(ValueError, match="each epoch makes them from other rows"):
        numbers(4, shuffle=True).batch(2).map(np.sum).cache()
    with pytest.raises(ValueError, match="before sync_wait"):
        numbers(4).sync_wait("a").cache()


def test_an_error_names_the_file(tmp_path):
    (pictures(tmp_path, [(9, 9)] * 3) / "a/001.png").write_bytes(b"not a picture")
    with pytest.raises(ValueError, match=r"001\.png"):
        list(ml.ImageFolderDataset(tmp_path, decode=True).cache())


def test_a_worker_killed_while_it_writes_leaves_no_wrong_row(tmp_path, monkeypatch):
    write, marker, parent = os.pwrite, tmp_path / "died", os.getpid()

    def die_half_way(descriptor, data, offset):
        if os.getpid() != parent and len(data) > 5000 and not marker.exists():
            marker.touch()
            write(descriptor, data[: len(data) // 2], offset)
            os.kill(os.getpid(), signal.SIGKILL)
        return write(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", die_half_way)
    ml.config.set_multiprocessing_start_method("fork")
    data = numbers(60).map(lambda x: np.full(1000, x + 1), num_parallel_workers=2).cache()
    assert epoch(data) == epoch(data) == [[x + 1] * 1000 for x in range(60)]
    assert marker.exists()


def test_processes_never_claim_the_same_bytes():
    count, arena = 20_000, Arena(1 << 20)
    children = []
    for number in (1, 2, 3):
        if not (pid := os.fork()):
            for _ in range(count):
                arena.writable_words[arena.claim(8) // 8] = number
            os._exit(0)
        children.append(pid)
    for pid in children:
        os.waitpid(pid, 0)
    assert np.bincount(arena.words)[1:].tolist() == [count] * 3


def test_the_budget_respects_the_container(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 8000000 kB\n",
        "proc/self/cgroup": "0::/pod/job\n",
        "groups/pod/job/memory.max": "max\n",
        "groups/pod/memory.max": "5000\n",
        "groups/pod/memory.current": "4000\n",
        "groups/pod/memory.stat": "anon 3300\ninactive_file 500\nactive_file 200\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available(tmp_path / "proc", tmp_path / "groups") == 1700
    assert memory.available(tmp_path / "proc", tmp_path / "none") == 8000000 << 10


def test_it_stops_growing_when_memory_runs_short(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 1 << 30)
    data = numbers(40, num_parallel_workers=0).map(lambda x: np.full(1 << 17, x)).cache(1 << 40)
    assert data.cache_info().max_bytes == 3 << 28
    monkeypatch.setattr(memory, "available", lambda: 1 << 20)
    assert [row[0][-1] for row in data] == list(range(40))
    assert 0 < data.cache_info().rows <= 16


def test_it_is_saved_and_loaded():
    data = numbers(4).cache(1000)
    assert epoch(ml.deserialize(ml.serialize(data))) == [0, 1, 2, 3]
