"""Random chains of operators, and the pipelines that they stand for."""

import functools
import random
from typing import NamedTuple

import chain_model as model
import numpy as np
from chain_model import Model, Refused

import mploader as ml

SOURCES = ["arrays", "indexed", "file", "generator"]


class Chain(NamedTuple):
    steps: list
    world: int
    remainder: str
    launched: bool  # the rank comes from RANK and WORLD_SIZE
    mode: str  # for bad samples

    @property
    def marks(self):
        return ("shard", True) in self.steps


class BadRow(Exception):
    pass


def random_chain(seed):
    rng = random.Random(seed)
    kind, size = rng.choice(SOURCES), rng.choice([1, 3, 7, 13, 16, 24, 30, 37] * 3 + [50, 300])
    world, remainder = rng.choice([1, 1, 1, 2, 3, 4]), rng.choice(["pad", "pad", "drop", "exact"])
    order = ("plain",) if kind == "generator" else random_order(rng, size)
    if kind != "generator" and world > 1 and rng.random() < 0.25:
        order, remainder = ("num_shards", rng.random() < 0.7), "pad"
    mode = rng.choice(["raise", "raise", "raise", "skip", "replace"])
    chain = Chain([("source", kind, size, order)], world, remainder, rng.random() < 0.5, mode)
    length = rng.randint(1, 7)
    due = {"fail": rng.randrange(length)} if mode != "raise" else {}
    if order[0] != "num_shards" and (world > 1 or rng.random() < 0.1):
        due["shard"] = rng.randrange(length)
    for number in range(length):
        try:
            now = Model(chain, 0)
            if "fail" in due and (number >= due["fail"] or rng.random() < 0.3):
                del due["fail"]
                if not now.batched and (ids := sorted({row.id for row in now.samples.items})):
                    chain.steps.append(("fail", rng.sample(ids, min(len(ids) // 6 + 1, 3))))
            if number == due.get("shard"):
                del due["shard"]
                marks = remainder == "pad" and not now.batched and rng.random() < 0.3
                chain.steps.append(("shard", marks))
            now = Model(chain, 0)
        except Refused:
            break
        chain.steps.append(random_step(rng, now))
    return chain._replace(world=1) if "shard" in due else chain


def random_order(rng, size, plain=True):
    some = rng.sample(range(size), rng.randint((size + 1) // 2, size))
    choices = [
        ("sequential", rng.randrange(size // 3 + 1)),
        ("num_samples", len(some)),
        ("subset", some + some[: rng.choice([0, 0, 2])]),
        ("subset_random", some),
        ("own", some),
        ("replacement",),
        ("weighted", [rng.randint(1, 3) * (n in some) for n in range(size)]),
    ]
    return rng.choice(choices + [("plain",), ("shuffle",), ("shuffle",)] * 4 * plain)


def random_step(rng, now):
    """Mostly one that is allowed after the steps of the model ``now``."""
    rows = now.batches if now.batched else now.samples
    count = rows and rows.count
    size, flag = count or 10, lambda: rng.random() < 0.5
    few, rarely = size <= 100, rng.random() < 0.05
    in_step = now.sharded and now.chain.world > 1 and now.chain.remainder != "exact"
    kind = rng.choice(SOURCES)
    shuffles = kind != "generator" and flag()
    plain = not (now.batched or now.has("mirror", "zip", "draw", "couple") or now.sharded)
    cuts = sorted(rng.sample(range(1, size), min(size - 1, rng.randint(1, 2))))
    sizes = [stop - start for start, stop in zip([0, *cuts], [*cuts, size], strict=True)]
    by_value = not in_step or rarely
    keepable = not (now.has("draw", "thin") or now.made_anew())
    choices = [
        (2, ("map", rng.choice(["workers", "workers", "here"]))),
        (3 * (not now.batched), ("draw", rng.choice(["random", "numpy", "own"]))),
        (1, ("rename",)),
        (2 * by_value, ("filter", rng.choice([2, 3, 5]))),
        (by_value and not now.has("mirror"), ("thin",)),
        (by_value and few and not now.batched, ("flat_map",)),
        (2, ("shuffle", rng.choice([4, 9, 1000]))),
        (2, ("take", rng.randint(size // 2 + 1, size + 2))),
        (2 * (not (now.faulty and now.batched)), ("skip", rng.randint(0, size // 2 + rarely))),
        (2 * few, ("repeat", rng.randint(2, 3))),
        (few and (count or 0) > 1 and not now.faulty, ("steps", rng.randint(1, 2 * size + 3))),
        (4 * (keepable or rarely), ("cache", rng.choice([None, None, 300]))),
        (2 * plain, ("concat", kind, rng.randint(1, 20), 1000 * len(now.names), shuffles)),
        (few, ("twice",)),
        (not (now.batched or now.has("mirror", "zip", "thin") or now.chain.marks), ("mirror",)),
        (now.sharded and now.chain.launched and rarely, ("shard", False)),
    ]
    if not now.batched:
        drops = rng.random() < 0.3
        how = rng.choice(["plain", "plain", "padded", "callable", "per_batch_map"])
        choices.append((5, ("batch", rng.choice([1, 2, 3, 4, 8]), drops, how)))
        choices.append((by_value, ("buckets", [rng.randint(1, 4), rng.randint(2, 4)], drops)))
    takes_sampler = now.names[-1] not in ("source", "sampler", "split") and not now.faulty
    if takes_sampler and count and not (now.batched or now.sharded) and (not now.stream or rarely):
        choices.append((2, ("sampler", random_order(rng, size, False))))
    if not now.batched and count and not now.has("twice", "thin") and not now.repeats_rows:
        allowed = not (now.sharded or now.has("repeat", "steps"))
        if len(sizes) > 1 and (allowed or rarely):
            choices.append((4, ("split", sizes, rng.randrange(len(sizes)), flag())))
    if not (now.batched or now.sharded or now.has("mirror", "zip", "shuffle", "couple")) and count:
        if rows.ordered and not now.random_order:
            choices.append((2, ("zip", kind, rng.randint(size // 2 + 1, size + 3), False)))
        if now.order_free and not now.stream:
            choices.append((3, ("zip", kind, size + (rarely and kind != "generator"), shuffles)))
        elif now.random_order and now.has("skip", "repeat") and rarely:
            choices.append((3, ("zip", kind, size, shuffles)))
    if count and not (now.batched or now.sharded or now.has("couple")):
        choices.append((1, ("couple", kind, count)))
    weights, steps = zip(*choices, strict=True)
    return rng.choices(steps, weights)[0]


class Indexed:
    def __init__(self, ids):
        self.ids = ids

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return self.ids[index], self.ids[index]


class Listed(ml.Sampler):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Drawing:
    """A draw is so large that no two are equal by chance."""

    def __init__(self, generator):
        self.generator, self.own = generator, np.random.default_rng(0)

    def __call__(self, number):
        if self.generator == "random":
            return number, random.getrandbits(62)
        draw = self.own.integers if self.generator == "own" else np.random.randint
        return number, draw(1 << 62)


SAMPLERS = {
    "sequential": ml.SequentialSampler,
    "num_samples": lambda count: ml.RandomSampler(num_samples=count),
    "subset": ml.SubsetSampler,
    "subset_random": ml.SubsetRandomSampler,
    "own": Listed,
    "replacement": lambda: ml.RandomSampler(replacement=True),
    "weighted": ml.WeightedRandomSampler,
}


class Builder:
    """Has a method for each step. It starts from new sources, whose epochs count from 0."""

    def __init__(self, chain, rank, folder):
        self.chain, self.rank, self.folder = chain, rank, folder

    def build(self):
        rows = self.source(*self.chain.steps[0][1:])
        for name, *arguments in self.chain.steps[1:]:
            rows = getattr(self, name)(rows, *arguments)
        return rows

    def source(self, kind, size, order, first=0):
        ids, (name, *arguments) = range(first, first + size), order
        if kind == "generator":
            return ml.GeneratorDataset(lambda: ((n, n) for n in ids), ["id", "x"])
        if name == "num_shards":
            options = {
                "shuffle": arguments[0],
                "num_shards": self.chain.world,
                "shard_id": self.rank,
            }
        elif name == "num_samples":
            options = {"num_samples": arguments[0]}
        elif name in SAMPLERS and kind != "file":
            options = {"sampler": SAMPLERS[name](*arguments)}
        else:
            options = {} if name == "shuffle" else {"shuffle": False}
        if kind == "indexed":
            return ml.GeneratorDataset(Indexed(ids), ["id", "x"], **options)
        if kind == "arrays":
            return ml.NumpySlicesDataset({"id": np.array(ids), "x": np.array(ids)}, **options)
        files = [self.folder / f"{first}-{size}-{half}.txt" for half in range(min(size, 2))]
        if not files[0].exists():
            for file, part in zip(files, np.array_split(ids, len(files)), strict=True):
                file.write_text("".join(f"{n}\n" for n in part))
        lines = ml.TextFileDataset(files, **options)
        if name in SAMPLERS and name != "num_samples":
            lines.use_sampler(SAMPLERS[name](*arguments))
        return lines.map(lambda text: (int(text), int(text)), "text", ["id", "x"])

    def sampler(self, rows, order):
        rows.add_sampler(SAMPLERS[order[0]](*order[1:]))
        return rows

    def map(self, rows, how):
        return rows.map(model.stirred, "x", python_multiprocessing=how == "workers")

    def draw(self, rows, generator):
        if "draw" in (names := rows.get_col_names()):
            rows = rows.project([name for name in names if name != "draw"])
        return rows.map(Drawing(generator), "id", ["id", "draw"])

    def rename(self, rows):
        rows = rows.rename(["id", "x"], ["x", "old"])
        return rows.project(rows.get_col_names()[::-1]).rename(["x", "old"], ["id", "x"])

    def fail(self, rows, ids):
        def checked(number):
            if number in ids:
                raise BadRow(int(number))
            return number

        return rows.map(checked, "id")

    def cache(self, rows, max_bytes):
        return rows.cache(max_bytes)

    def filter(self, rows, modulus):
        return rows.filter(lambda ids: model.is_kept(ids.flat[0], modulus), "id")

    def thin(self, rows):
        return rows.filter(lambda _: random.random() < 0.8, "id")

    def flat_map(self, rows):
        def expand(*values):
            row = dict(zip(rows.get_col_names(), values, strict=True))
            copies = [row | {"x": row["x"] * 4 + n} for n in range(model.copies_of(row["id"]))]
            return ml.GeneratorDataset(lambda: (tuple(c.values()) for c in copies), list(row))

        return rows.flat_map(expand)

    def shuffle(self, rows, buffer_size):
        return rows.shuffle(buffer_size)

    def take(self, rows, count):
        return rows.take(count)

    def skip(self, rows, count):
        return rows.skip(count)

    def repeat(self, rows, times):
        return rows.repeat(times)

    def steps(self, rows, count):
        return rows.repeat().take(count)

    def shard(self, rows, marks):
        place = () if self.chain.launched else (self.chain.world, self.rank)
        marker = "padding" if marks else None
        return rows.shard(*place, remainder=self.chain.remainder, padded_column=marker)

    def _other(self, kind, size, shuffles, first):
        return self.source(kind, size, ("shuffle" if shuffles else "plain",), first)

    def concat(self, rows, kind, size, first, shuffles):
        return rows + self._other(kind, size, shuffles, first)

    def twice(self, rows):
        return rows + self.map(rows, "workers")

    def mirror(self, rows):
        return rows.zip(rows.project("id").rename("id", "pair"))

    def zip(self, rows, kind, size, shuffles):
        return rows.zip(self._other(kind, size, shuffles, 0).project("id").rename("id", "pair"))

    def couple(self, rows, kind, size):
        other = self._other(kind, size, False, 0).project("id").rename("id", "partner")
        return rows.shuffle(1000).zip(other.shuffle(1000))

    def split(self, rows, sizes, part, randomize):
        return rows.split(sizes, randomize)[part]

    def _with_tokens(self, rows):
        return rows.map(lambda n: (n, np.array(model.tokens_of(n))), "id", ["id", "tokens"])

    def batch(self, rows, size, drops, how):
        if how == "padded":
            return self._with_tokens(rows).padded_batch(size, drops)
        if how == "per_batch_map":
            return rows.batch(size, drops, per_batch_map=lambda x, _: (x,), input_columns="x")
        return rows.batch(functools.partial(constant, size) if how == "callable" else size, drops)

    def buckets(self, rows, sizes, drops):
        return self._with_tokens(rows).bucket_batch_by_length(
            "tokens", [model.BOUNDARY], sizes, drop_remainder=drops
        )


def constant(value, _):
    return value
