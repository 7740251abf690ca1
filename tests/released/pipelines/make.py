"""Writes the files beside it: iterator states, pipeline files and saved datasets.

Each comes with the rows that followed. Run it with the code of commit b4a3af5 on ``PYTHONPATH``.
Its test imports the cases from here.
"""

import contextlib
import json
import lzma
import random
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import mploader as ml
from mploader import transforms, vision
from mploader.config import ErrorSamplesMode

RUNS = Path(__file__).with_name("runs.json.xz")
SAVED = Path(__file__).with_name("saved.tar.xz")
SAVED_AS = {"rows.tfrecord": 4, "rows.tfrecord.gz": 1, "rows.mindrecord": 2, "rows.h5": 2}  # files
ROWS = 24
SAVED_ROWS = {
    "n": np.arange(ROWS),
    "hash": np.arange(ROWS * 3).reshape(ROWS, 3) + (1 << 60),
    "score": np.arange(ROWS, dtype=np.float32) / 8,
    "word": [f"wört {n}" for n in range(ROWS)],
}


def noisy(n):
    return n, np.array([random.random(), np.random.rand()])


def is_kept(n):
    return n % 5 != 2


def is_lucky(n):
    return random.random() < 0.7


def doubled(n):
    return n * 2


def with_tokens(n):
    return n, np.arange(n % 6 + 1)


def checked(n):
    if n in (3, 17):
        raise OSError("the file is cut short")
    return n


def twins(n):
    return ml.NumpySlicesDataset({"n": [n, n + 100]})


def stamped(n, info):
    return ([value + 100 * info.get_batch_num() + 10_000 * info.get_epoch_num() for value in n],)


def growing(info):
    return 2 + (info.get_batch_num() + info.get_epoch_num()) % 3


def counting():
    yield from range(ROWS)


class Indexed:
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return noisy(index)


class Owner:
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __call__(self, n):
        return n + self.rng.random()


class Drawn(ml.Sampler):
    def __iter__(self):
        return iter(np.random.permutation(self.dataset_size).tolist())


def numbers(name="n", count=ROWS, **options):
    return ml.NumpySlicesDataset({name: np.arange(count)}, **options)


def stream(name="n"):
    return ml.GeneratorDataset(counting, name)


def draw(rows):
    return rows.map(noisy, "n", ["n", "draw"])


def images():
    pixels = np.arange(ROWS * 48, dtype=np.uint8).reshape(ROWS, 4, 4, 3)
    steps = [vision.RandomCrop(2), vision.RandomHorizontalFlip(), transforms.TypeCast("int32")]
    return ml.NumpySlicesDataset({"image": pixels}).map(steps)


def records(**options):
    return ml.TFRecordDataset("rows-*.tfrecord", columns_list=["n"], **options)


def passing_over(mode, rows):
    ml.config.set_error_samples_mode(mode)
    return draw(rows.map(checked)).batch(4)


# Those that name files are built in the folder that holds the saved datasets.
EXACT = {
    "shuffled arrays": lambda: draw(numbers()).batch(4),
    "indexed object": lambda: ml.GeneratorDataset(Indexed(), ["n", "draw"]).batch(5),
    "own generator": lambda: numbers().map(Owner()).batch(4),
    "random transforms": lambda: images().batch(4),
    "shuffle and repeat": lambda: draw(numbers().shuffle(8).repeat(2)).batch(5),
    "take and skip": lambda: draw(numbers(shuffle=False).skip(3).take(15).shuffle(4)),
    "take of shuffled": lambda: draw(numbers().take(10)),
    "concat": lambda: draw(numbers() + numbers(count=7)).batch(4),
    "stream": lambda: draw(stream()).batch(4),
    "shuffled stream": lambda: draw(stream().shuffle(6)).repeat(2).batch(5),
    "filter": lambda: draw(numbers().filter(is_kept)).batch(4),
    "random filter": lambda: draw(numbers().filter(is_lucky)).batch(3),
    "flat_map": lambda: draw(numbers().flat_map(twins)).batch(5),
    "buckets": lambda: (
        draw(numbers()).map(with_tokens, "n", ["n", "tokens"])
    ).bucket_batch_by_length("tokens", [4], [3, 4]),
    "padded batches": lambda: numbers().map(with_tokens, "n", ["n", "tokens"]).padded_batch(4),
    "shard": lambda: draw(numbers().shard(2, 1)).batch(3),
    "marked shard": lambda: draw(numbers().shard(5, 4, padded_column="padding")),
    "exact shard": lambda: draw(numbers().shard(5, 1, "exact")),
    "num_shards": lambda: draw(numbers(num_shards=2, shard_id=1)).batch(3),
    "draws before a shard": lambda: draw(numbers()).shard(2, 1).batch(3),
    "draws in a stream before a shard": lambda: draw(stream()).shard(2, 1).batch(3),
    "random filter before a shard": lambda: draw(numbers().filter(is_lucky)).shard(2, 1),
    "cache": lambda: draw(numbers().map(doubled).cache()).batch(4),
    "cached filter": lambda: draw(numbers().filter(is_kept).cache()).batch(4),
    "cached stream": lambda: draw(stream().map(doubled).cache().shuffle(6)).batch(4),
    "cached batches": lambda: draw(numbers(shuffle=False).batch(4).cache().shuffle(4)),
    "cached shard": lambda: draw(numbers().shard(2, 1).map(doubled).cache()).batch(3),
    "skipping": lambda: passing_over(ErrorSamplesMode.SKIP, numbers()),
    "skipping in a stream": lambda: passing_over(ErrorSamplesMode.SKIP, stream()),
    "replacing": lambda: passing_over(ErrorSamplesMode.REPLACE, numbers()),
    "weighted sampler": lambda: draw(numbers(sampler=ml.WeightedRandomSampler(range(ROWS)))),
    "subset sampler": lambda: draw(numbers(sampler=ml.SubsetRandomSampler(range(5, 20)))),
    "own sampler": lambda: draw(numbers(sampler=Drawn())).batch(4),
    "list as a sampler": lambda: draw(numbers(sampler=[5, 3, 3, 9, 1, 20, 7])),
    "per_batch_map": lambda: numbers().batch(5, per_batch_map=stamped),
    "per_batch_map and repeat": lambda: numbers().batch(5, per_batch_map=stamped).repeat(2),
    "callable size and repeat": lambda: numbers().batch(growing).repeat(2),
    "unshuffled split": lambda: draw(numbers(shuffle=False).split([16, 8])[0]).batch(3),
    "split in runs": lambda: draw(numbers(shuffle=False).split([0.5, 0.5], False)[1].shuffle(4)),
    "split of a stream": lambda: draw(stream().split([16, 8])[0]).batch(3),
    "split of a filter": lambda: draw(numbers(shuffle=False).filter(is_kept).split([0.6, 0.4])[0]),
    "zip": lambda: draw(numbers(shuffle=False).zip(stream("m"))).shuffle(8).batch(4),
    "zip of shuffled sources": lambda: draw(numbers().zip(numbers("m"))).batch(4),
    "TFRecord": lambda: draw(records()).batch(4),
    "TFRecord by files": lambda: draw(records(num_shards=2, shard_id=1)).batch(3),
    "TFRecord by rows": lambda: draw(records(num_shards=3, shard_id=1)).batch(3),
    "TFRecord by shuffled files": lambda: records(
        shuffle=ml.Shuffle.FILES, num_shards=2, shard_id=0, shard_equal_rows=False
    ),
    "MindRecord": lambda: draw(ml.MindDataset("rows.mindrecord0", ["n"])).batch(4),
    "HDF5": lambda: draw(ml.HDF5Dataset("rows-*.h5", ["n"])).batch(4),
}
WRONG = {
    "split of shuffled rows": lambda: draw(numbers().split([16, 8])[0]).batch(3),
    "split of a shuffle": lambda: numbers(shuffle=False).shuffle(8).split([16, 8], False)[1],
    "misaligned zip": lambda: numbers().zip(numbers("m", shuffle=False)).batch(4),
    "zip of two shuffles": lambda: (
        numbers(shuffle=False).shuffle(8).zip(numbers("m", shuffle=False).shuffle(8)).batch(4)
    ),
}
# Saved on two ranks, and resumed on three.
ELASTIC = {
    "shard": lambda world, rank: draw(numbers().shard(world, rank)).batch(2),
    "draws before a shard": lambda world, rank: draw(numbers()).shard(world, rank, "drop").batch(2),
    "num_shards": lambda world, rank: draw(numbers(num_shards=world, shard_id=rank)).repeat(2),
}
FILES = {
    name: (EXACT | WRONG)[name]
    for name in (
        *("shuffled arrays", "random transforms", "shuffle and repeat", "concat", "filter"),
        *("shuffled stream", "flat_map", "buckets", "marked shard", "num_shards", "cache"),
        *("weighted sampler", "per_batch_map", "unshuffled split", "split of a stream", "zip"),
        *("zip of shuffled sources", "TFRecord", "MindRecord", "HDF5", *WRONG),
    )
}
FUNCTIONS = {
    function.__name__: function
    for function in (noisy, is_kept, doubled, with_tokens, twins, stamped, counting)
}
# A pipeline in a DataLoader, with its ``shuffle``.
LOADERS = {
    "no shuffle given": (lambda: draw(numbers()), None),
    "shuffled already": (lambda: draw(numbers()), True),
    "shuffled by the loader": (lambda: draw(numbers(shuffle=False)), True),
    "in order": (lambda: draw(numbers(shuffle=False)), False),
    "shuffle=False was ignored": (lambda: draw(numbers()), False),
    "shuffle=True was ignored": (lambda: numbers() + numbers(count=8, shuffle=False), True),
}


def start(seed):
    ml.config.set_seed(seed)
    ml.config.set_num_parallel_workers(0)
    ml.config.set_error_samples_mode(ErrorSamplesMode.RETURN)


def listed(steps):
    return [[column.tolist() for column in step] for step in steps]


def loader(name):
    pipeline, shuffle = LOADERS[name]
    return ml.DataLoader(pipeline(), batch_size=4, shuffle=shuffle)


def record(steps):
    """Three epochs, and states from the second: after its first step, half-way, and at its end."""
    epochs, states = [listed(steps), []], {}
    for step in steps:
        epochs[1] += listed([step])
        states[len(epochs[1])] = steps.state_dict()
    count = len(epochs[1])
    kept = [{"done": done, "state": states[done]} for done in sorted({1, count // 2, count})]
    return {"epochs": [*epochs, listed(steps)], "states": kept}


def record_ranks(build):
    saving = build(2, 1).create_tuple_iterator()
    for _ in range(3):
        next(saving)
    state, ranks = saving.state_dict(), []
    for rank in range(3):
        resumed = build(3, rank).create_tuple_iterator()
        resumed.load_state_dict(state)
        ranks.append([listed(resumed), listed(resumed)])
    return {"state": state, "ranks": ranks}


def record_all():
    runs = {"states": {}, "ranks": {}, "files": {}, "loaders": {}}
    for name, build in (EXACT | WRONG).items():
        start(7)
        runs["states"][name] = record(build().create_tuple_iterator())
    for name, build in ELASTIC.items():
        start(7)
        runs["ranks"][name] = record_ranks(build)
    for name, build in FILES.items():
        start(7)
        saved = ml.serialize(build())
        loaded = ml.deserialize(saved, functions=FUNCTIONS)
        runs["files"][name] = {"file": saved, **record(loaded.create_tuple_iterator())}
    for name in LOADERS:
        start(7)
        runs["loaders"][name] = record(loader(name))
    return runs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for file_name, count in SAVED_AS.items():
            ml.NumpySlicesDataset(SAVED_ROWS, shuffle=False).save(file_name, count)
        with tarfile.open(SAVED, "w:xz", preset=1) as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path)
        RUNS.write_bytes(lzma.compress(json.dumps(record_all()).encode()))
