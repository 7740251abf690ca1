import os
import random
import threading
import time

import numpy as np
import pytest

import mploader as ml
from mploader.columns import columns


def ints(count, name="x", start=0, **options):
    return ml.NumpySlicesDataset(
        {name: range(start, start + count)}, **{"shuffle": False} | options
    )


def stream(items, names="x"):
    return ml.GeneratorDataset(lambda: iter(items), names)


def values(dataset, column=0):
    return [row[column].tolist() for row in dataset]


# Random pipelines beside a model in which a dataset is a list of rows, and a row a dict of lists.


def chunks(rows, sizes, drop):
    batches = []
    while rows:
        size = sizes(len(batches))
        if len(rows) >= size or not drop:
            batches.append(rows[:size])
        rows = rows[size:]
    return batches


def pad(vectors):
    width = max(map(len, vectors))
    return [vector + [0] * (width - len(vector)) for vector in vectors]


def collate(batches):
    return [
        {"n": [row["n"] for row in rows], "v": pad([row["v"] for row in rows])} for rows in batches
    ]


def unbatched(dataset, batches):
    """Back to one number and one vector a row, so that any operator can come next."""
    rows = [{"n": sum(b["n"]) % 97, "v": [x for v in b["v"] for x in v][-4:]} for b in batches]
    return dataset.map(lambda n, v: (n.sum() % 97, v.ravel()[-4:]), ["n", "v"]), rows


def random_source(rng):
    rows = [
        {"n": rng.randrange(97), "v": [rng.randrange(1, 9) for _ in range(rng.randint(1, 5))]}
        for _ in range(rng.randint(1, 40))
    ]
    items = [(row["n"], np.array(row["v"])) for row in rows]
    kind = rng.randrange(5)
    if kind == 0:
        return stream(items, ["n", "v"]), rows
    if kind == 1:
        return ml.GeneratorDataset(iter(items), ["n", "v"]), rows
    if kind == 2:
        return ml.GeneratorDataset(items, ["n", "v"], shuffle=False), rows
    chosen = [rng.randrange(len(rows)) for _ in rows]
    data = {name: [row[name] for row in rows] for name in "nv"}
    return ml.NumpySlicesDataset(data, sampler=chosen if kind == 3 else iter(chosen)), [
        rows[i] for i in chosen
    ]


def random_operator(rng, dataset, rows):
    k, drop = rng.randint(1, 5), rng.random() < 0.3
    match rng.randrange(15):
        case 0:
            return dataset.skip(k), rows[k:]
        case 1:
            return dataset.take(k * 6), rows[: k * 6]
        case 2:
            return dataset.repeat(k % 3 + 1), rows * (k % 3 + 1)
        case 3:
            return dataset.repeat().skip(2).take(k * 9), (rows * 50)[2 : 2 + k * 9]
        case 4:
            return dataset.filter(lambda n: n % (k + 1) > 0, "n"), [
                r for r in rows if r["n"] % (k + 1)
            ]
        case 5:
            mapped = dataset.map(lambda n: n + k, "n", python_multiprocessing=not drop)
            return mapped, [r | {"n": r["n"] + k} for r in rows]
        case 6:
            mapped = dataset.map(ml.transforms.PadEnd([k], 3), "v")
            return mapped, [r | {"v": (r["v"] + [3] * k)[:k]} for r in rows]
        case 7:
            other, more = (dataset, rows) if drop else random_source(rng)
            return dataset + other.project(["v", "n"]), rows + more
        case 8:
            other, more = (dataset, rows) if drop else random_source(rng)
            zipped = ml.zip((dataset.project("n"), other.rename("n", "m"))).project(["n", "v"])
            return zipped, [{"n": a["n"], "v": b["v"]} for a, b in zip(rows, more, strict=False)]
        case 9:
            return unbatched(
                dataset.padded_batch(k, drop), collate(chunks(rows, lambda _: k, drop))
            )
        case 10:
            batched = dataset.batch(lambda info: info.get_batch_num() % k + 1, drop, pad_info={})
            return unbatched(batched, collate(chunks(rows, lambda number: number % k + 1, drop)))
        case 11:
            batched = dataset.batch(
                k,
                per_batch_map=lambda n, info: ([x + info.get_batch_num() for x in n],),
                input_columns="n",
                pad_info={},
            )
            batches = collate(chunks(rows, lambda _: k, False))
            return unbatched(
                batched, [b | {"n": [n + i for n in b["n"]]} for i, b in enumerate(batches)]
            )
        case 12:
            waiting, batches = [[], [], []], []
            for row in rows:
                bucket = (len(row["v"]) >= 2) + (len(row["v"]) >= 4)
                waiting[bucket].append(row)
                if len(waiting[bucket]) == [k, 2, 3][bucket]:
                    batches.append(waiting[bucket])
                    waiting[bucket] = []
            batches += [] if drop else [rest for rest in waiting if rest]
            return unbatched(
                dataset.bucket_batch_by_length("v", [2, 4], [k, 2, 3], drop_remainder=drop),
                collate(batches),
            )
        case 13 if len(rows) > 1:
            cut = rng.randrange(1, len(rows))
            return dataset.split([cut, len(rows) - cut], False)[drop], [rows[:cut], rows[cut:]][
                drop
            ]
    expanded = dataset.flat_map(
        lambda n, v: ml.NumpySlicesDataset({"n": v[:2], "v": [v] * len(v[:2])}, shuffle=False)
    )
    return expanded, [{"n": x, "v": r["v"]} for r in rows for x in r["v"][:2]]


@pytest.mark.parametrize(("workers", "count"), [(0, 250), (1, 10), (3, 10)])
def test_random_pipelines_equal_the_list_model(workers, count):
    ml.config.set_num_parallel_workers(workers)
    for seed in range(1000 * workers, 1000 * workers + count):
        rng = random.Random(seed)
        dataset, rows = random_source(rng)
        for _ in range(rng.randint(1, 5)):
            dataset, rows = random_operator(rng, dataset, rows)
        assert dataset.get_dataset_size() == len(rows), (seed, dataset)
        iterator = dataset.create_dict_iterator(num_epochs=2)
        for _ in range(2):
            assert [{k: v.tolist() for k, v in row.items()} for row in iterator] == rows, (
                seed,
                dataset,
            )


def test_random_pipelines_with_shuffles_and_draws_are_the_same_on_any_workers():
    def output(seed, workers):
        ml.config.set_seed(seed)
        ml.config.set_num_parallel_workers(workers)
        rng = random.Random(seed)
        dataset, rows = random_source(rng)
        for _ in range(3):
            if rng.random() < 0.7:
                dataset = dataset.map(lambda v: v + np.random.randint(9), "v")
            dataset, rows = random_operator(rng, dataset, rows)
        dataset = dataset.shuffle(rng.choice([2, 7, 100]))
        return [values(dataset, 1) for _ in range(2)]

    for seed in range(15):
        assert output(seed, 0) == output(seed, 3), seed


@pytest.mark.parametrize("kernel", [False, True])
def test_large_rows_take_their_own_paths_to_the_same_results(monkeypatch, kernel):
    monkeypatch.setattr(columns, "_KERNEL_BYTES", 0 if kernel else 1 << 40)
    data = np.random.default_rng(0).integers(0, 99, (9, 3, 2999), np.int16)
    rows = ml.NumpySlicesDataset(data, "x", shuffle=False, num_parallel_workers=2)
    wide, thin = np.pad(data, [(0, 0), (0, 1), (0, 2)], constant_values=-1), data[:, :2]
    for dataset, expected in [
        (rows.batch(4), data),
        (rows.filter(lambda x: True).batch(lambda info: 2), data),
        (
            rows.map(lambda x: x.T).map(ml.transforms.TypeCast("f4")).batch(4),
            data.transpose(0, 2, 1).astype("f4"),
        ),
        (rows.map(ml.transforms.TypeCast("f4")).batch(4), data.astype("f4")),
        (rows.batch(4, per_batch_map=lambda x, _: [v[:2] for v in x]), thin),
        (rows.padded_batch(4, pad_info={"x": ([4, 3001], -1)}), wide),
        (rows.bucket_batch_by_length("x", [2], [1, 4], pad_info={"x": ([2, None], 0)}), thin),
    ]:
        np.testing.assert_array_equal(
            np.concatenate([x for (x,) in dataset]), expected, strict=True
        )


def test_skip_reads_nothing_that_it_skips():
    read = []

    class Watched:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            read.append(index)
            return index

    dataset = ml.GeneratorDataset(Watched(), "x", shuffle=False, num_parallel_workers=0)
    batches = dataset.map(lambda x: x).repeat(3).batch(2).skip(10**9 + 5).take(2)
    assert values(batches) == [[10, 11], [12, 13]]
    assert read == [10, 11, 12, 13]


def test_a_stream_is_read_once_while_its_maps_use_every_worker():
    started = []

    def generate():
        started.append(1)
        yield from range(60)

    dataset = ml.GeneratorDataset(generate, "x", num_parallel_workers=3)
    rows = list(dataset.map(lambda x: time.sleep(0.005) or (x, os.getpid()), "x", ["x", "pid"]))
    assert [int(x) for x, _ in rows] == list(range(60))
    assert len({int(pid) for _, pid in rows} - {os.getpid()}) == 3
    assert started == [1]


def test_the_shuffle_buffer_is_a_real_buffer():
    ml.config.set_seed(0)
    for item in (lambda n: n), (lambda n: np.full(2000, n)):
        dataset = stream([item(n) for n in range(3000)]).shuffle(50)
        order = [int(row[0].flat[0]) for row in dataset]
        assert sorted(order) == list(range(3000))
        assert all(row < place + 50 for place, row in enumerate(order))
        assert 40 < np.std(np.arange(3000) - order) < 60  # each stays for a geometric time
        assert [int(row[0].flat[0]) for row in dataset] != order


@pytest.mark.parametrize("randomize", [True, False])
@pytest.mark.parametrize("kind", ["indexed", "shuffle", "stream"])
def test_parts_of_a_split_never_overlap_in_any_epoch_or_under_any_seed(kind, randomize):
    def parts():
        source = {
            "indexed": ints(50, shuffle=True),
            "shuffle": ints(50).shuffle(5),
            "stream": stream(range(50)).shuffle(9),
        }
        return source[kind].split([0.7, 0.3], randomize)

    train, test = parts()
    epochs = [values(train) for _ in range(3)]
    ml.config.set_seed(77)
    held_out = values(parts()[1])
    assert sorted(held_out) == sorted(values(test))
    assert all(sorted(epoch + held_out) == list(range(50)) for epoch in epochs)
    assert epochs[0] != epochs[1]


def test_zipped_shuffles_stay_aligned_and_their_augmentations_do_not():
    left, right = ints(40, "a", shuffle=True), ints(40, "b", shuffle=True)
    assert all(a == b for a, b in ml.zip((left, right)))
    noisy = left.map(lambda x: np.random.rand())
    assert all(a != b for a, b in noisy.zip(noisy.rename("a", "b")))
    assert len(set(values((left + left).repeat(2).map(lambda x: np.random.rand())))) == 160


def test_dict_and_string_columns_are_batched():
    rows = [({"id": n, "more": {"tag": "t" * n}}, "word"[:n]) for n in range(1, 5)]
    for source in (ml.GeneratorDataset(rows, ["d", "s"], shuffle=False), stream(rows, ["d", "s"])):
        _, (d, s) = source.batch(2)
        assert (d["id"].tolist(), d["more"]["tag"].tolist(), s.tolist()) == (
            [3, 4],
            ["ttt", "tttt"],
            ["wor", "word"],
        )


def test_a_source_may_reuse_its_buffer_and_a_function_may_change_its_input():
    def refill():
        buffer = np.zeros(3)
        for buffer[:] in range(5):
            yield buffer

    def double(x):
        x *= 2
        return x

    data = np.arange(5.0).repeat(3).reshape(5, 3)
    for source in (
        ml.GeneratorDataset(refill(), "x"),
        ml.NumpySlicesDataset(data, shuffle=False, num_parallel_workers=0),
    ):
        assert (
            values(source.map(double))
            == values(source.map(double))
            == [[2.0 * n] * 3 for n in range(5)]
        )


def test_a_predicate_cannot_change_the_rows():
    dataset = ml.NumpySlicesDataset([[1, 2]]).filter(lambda x: x.fill(0) or True)
    assert values(dataset) == [[1, 2]]


def test_padding_of_several_dimensions_and_of_text():
    rows = [
        (np.ones((1, 3), np.int8), np.array(["a"])),
        (np.ones((2, 1), np.int8), np.array(["bb", "c"])),
    ]
    ((grid, words),) = stream(rows, ["g", "w"]).padded_batch(
        2, pad_info={"g": ([None, 2], -1), "w": (None, "<pad>")}
    )
    np.testing.assert_array_equal(
        grid, np.int8([[[1, 1], [-1, -1]], [[1, -1], [1, -1]]]), strict=True
    )
    assert words.tolist() == [["a", "<pad>"], ["bb", "c"]]


@pytest.mark.parametrize("workers", [0, 2])
def test_sync_wait_lets_each_update_reach_the_next_batch(workers):
    state = {"add": 0}
    dataset = ints(8, num_parallel_workers=workers).sync_wait("step", 2, state.update)
    dataset = dataset.map(lambda x: x + state["add"]).batch(2)
    assert dataset.get_dataset_size() == 4
    seen = []
    for (x,) in dataset:
        seen.append(x.tolist())
        if len(seen) == 2:
            dataset.sync_update("step", data={"add": 100})
    assert seen == [[0, 1], [2, 3], [104, 105], [106, 107]]
    ml.config.set_callback_timeout(1)
    with pytest.raises(RuntimeError, match=r"Call sync_update\('step'\)"):
        list(dataset)


def test_sync_update_may_come_from_another_thread():
    dataset = ints(2).sync_wait("go")
    rows = iter(dataset)
    next(rows)
    timer = threading.Timer(0.1, dataset.sync_update, ["go"])
    timer.start()
    assert next(rows)[0] == 1
    timer.join()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda d: d.map(abs, "lable"), ValueError, "'lable'.*Did you mean 'label'"),
        (lambda d: d.map(ml.transforms.Duplicate()), ValueError, "gives 2 column"),
        (lambda d: d.map(ml.transforms.OneHot), TypeError, "call it to make one"),
        (lambda d: d.map(abs, "x", "label"), ValueError, "'label' twice"),
        (lambda d: d.batch(0), ValueError, "batch_size must be at least 1, but it is 0"),
        (lambda d: d.batch(2.0), TypeError, "integer, but it is 2.0"),
        (lambda d: d.take(0), ValueError, "at least 1"),
        (lambda d: d.rename(["x"], ["a", "b"]), ValueError, "one name for each"),
        (lambda d: d.zip(d), ValueError, "'x' twice"),
        (lambda d: d + d.project("x"), ValueError, "cannot concat"),
        (lambda d: d.split([1, 1]), ValueError, "add up to 2, but there are 4 rows"),
        (lambda d: d.split([0.99, 0.01]), ValueError, "leave a part empty"),
        (lambda d: d.padded_batch(2, pad_info={"y": (None, 0)}), ValueError, "column 'y'"),
        (lambda d: d.bucket_batch_by_length("x", [3, 2], [1, 1, 1]), ValueError, "rising"),
        (lambda d: d.flat_map(lambda *row: row), TypeError, "must return a Dataset"),
        (lambda d: d.sync_update("none"), ValueError, "'none'"),
    ],
)
def test_mistakes_are_reported_when_the_pipeline_is_built(build, error, message):
    with pytest.raises(error, match=message):
        build(ints(4).zip(ints(4, "label")))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: stream([np.ones(2), np.ones(2), np.ones(2), np.ones(3)]).batch(2),
            r"'x': row 2 has shape \(2,\) but row 3 has shape \(3,\)",
        ),
        (lambda: stream([1, "a"]).batch(2), "row 0 has dtype int64 but row 1"),
        (lambda: ints(2).map(lambda x: (x, x)), r"gave 2 value\(s\) for the columns \['x'\]"),
        (lambda: ints(2).map(lambda x: {0}), r"but got \{0"),
        (lambda: ints(2).filter(lambda x: None), "must return True or False"),
        (
            lambda: stream([np.ones(1, "u1"), np.ones(2, "u1")]).padded_batch(
                2, pad_info={"x": (None, -1)}
            ),
            "uint8 cannot hold -1",
        ),
        (
            lambda: ints(2) + ints(2).map(ml.transforms.TypeCast("f4")),
            "int64 in dataset 0 but float32",
        ),
    ],
)
def test_mistakes_in_the_data_are_reported_with_their_values(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(build())
