"""What a chain of operators must give, in plain Python that knows nothing of mploader.

Where nothing is random, the model knows the sequence. After a random step it knows which rows can
come, how often, and usually how many. Each step is a tuple of a name and its arguments.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

BOUNDARY = 3  # between the two buckets


class Refused(Exception):
    """The chain is an error with this in its message."""


class Sample(NamedTuple):
    id: int
    x: int
    pair: int | None = None
    bad: bool = False


def stirred(x):
    return (x * 3 + 1) % 1_000_003


def is_kept(number, modulus):
    return number % modulus != 1


def copies_of(number):
    return (1, 2, 0, 3)[number % 4]


def tokens_of(number):
    return [number + 1] * (number % 5 + 1)


def bucket_of(number):
    return int(len(tokens_of(number)) >= BOUNDARY)


def varies_order(name, *arguments):
    """As a cache sees it, which takes the fixed choice of a random split for a shuffle."""
    if name in ("source", "sampler"):
        order = arguments[-1]
        return order[0] not in ("plain", "sequential", "subset") and order != ("num_shards", False)
    return name in ("shuffle", "couple") or (name in ("concat", "zip", "split") and arguments[-1])


@dataclass(frozen=True)
class Bag:
    """Each of ``items`` comes at most as often as it is listed, but for ``spare`` further copies.

    If it is ``whole`` they all come, and if ``ordered``, exactly as listed. None is a stand-in.
    """

    items: list
    count: int | None
    ordered: bool = True
    whole: bool = True
    spare: float = 0

    @classmethod
    def of(cls, items):
        return cls(list(items), len(items))

    def map(self, function):
        return replace(self, items=[item and function(item) for item in self.items])

    def expand(self, function):
        items = [new for item in self.items for new in function(item)]
        count = len(items) if self.whole and not self.spare and self.count is not None else None
        return replace(self, items=items, count=count, spare=self.spare * 3)

    def filter(self, predicate):
        return replace(
            self.expand(lambda item: [item] if predicate(item) else []), spare=self.spare
        )

    def shuffled(self):
        return replace(self, ordered=False)

    def some(self, count=None, spare=0):
        whole = self.whole and count is not None and count == self.count and not spare
        return Bag(self.items, count, False, whole, self.spare + spare)

    def window(self, start, stop):
        if self.ordered:
            return Bag.of(self.items[start:stop])
        return self.some(None if self.count is None else len(range(self.count)[start:stop]))

    def pick(self, positions):
        if self.ordered:
            return Bag.of([self.items[position] for position in positions])
        return self.some(len(positions), len(positions) - len(set(positions)))

    def __add__(self, other):
        return Bag(
            self.items + other.items,
            None if None in (self.count, other.count) else self.count + other.count,
            self.ordered and other.ordered,
            self.whole and other.whole,
            self.spare + other.spare,
        )

    def repeat(self, times):
        return self if times == 1 else self + self.repeat(times - 1)

    def share(self, rank, world, remainder):
        """With ``rank`` None, the rows of all ranks together."""
        over = world - 1 if self.count is None else -self.count % world
        spare = over * (remainder == "pad")
        if rank is None:
            whole = self.whole and not (over and remainder == "drop")
            return Bag(self.items, None, False, whole, self.spare + spare)
        if self.count is None:
            return self.some(None, min(spare, 1))
        total = {"pad": self.count + over, "drop": self.count // world * world, "exact": self.count}
        return self.pick([n % self.count for n in range(rank, total[remainder], world)])

    def check(self, found):
        assert self.count in (None, len(found)), f"{len(found)} came, and not {self.count}"
        listed, came = Counter(filter(None, self.items)), Counter(found)
        assert not came.keys() - listed.keys(), f"not ours: {came.keys() - listed.keys()}"
        if self.ordered:
            assert [item and got for item, got in zip(self.items, found, strict=True)] == self.items
        spare = self.spare + self.items.count(None)
        assert (came - listed).total() <= spare, f"repeated: {came - listed}"
        assert not (self.whole and listed - came), f"lost: {listed - came}"


class Model:
    """One rank's epoch, or with ``rank`` None that of all ranks together.

    ``read_parts(n)`` gives the samples in each part of the split that is step ``n``. The model
    cannot foresee a random division, so it checks that one, and then holds the chain to it.
    """

    def __init__(self, chain, rank, read_parts=None):
        self.chain, self.rank, self.read_parts = chain, rank, read_parts
        self.samples = Bag.of([])
        self.batches = None  # a bag of tuples of samples, or of sizes where only those are known
        self.names = []  # of the steps so far
        self.stream = self.batched = self.sharded = self.faulty = False
        self.random_order = False
        self.order_free = True  # the rows are those that sources read in order would give
        self.repeats_rows = self.copies_draws = False
        self.mixed = set()  # ids that have been through a shuffle of many
        self.warns = self.may_starve = False
        self.possible_refusals = []  # messages, where the rows decide whether it is an error
        self.uneven = None  # what would give ranks unequal steps
        self.cached_draws = False
        self.may_all_be_bad = False  # which is an error in any mode
        for name, *arguments in chain.steps:
            getattr(self, name)(*arguments)
            self.names.append(name)

    def finish(self):
        if self.uneven and self.chain.remainder != "exact":
            if "shard" in self.names or self.chain.launched:
                raise Refused("comes after sharding")
            self.warns = True
        if not self.batched:
            self._close_gaps()
        return self

    def has(self, *names):
        return any(name in self.names for name in names)

    # Sources

    def source(self, kind, size, order):
        self.samples = Bag.of([Sample(n, n) for n in range(size)])
        self.stream = kind == "generator"
        if kind == "file" and order == ("num_shards", False) and self.rank is not None:
            run = -(-size // self.chain.world)  # a file's shard is one run of its rows
            self.samples = self.samples.pick([(self.rank * run + n) % size for n in range(run)])
            self.sharded, self.order_free = True, False
        else:
            self._choose(*order)

    def sampler(self, order):
        if self.stream:
            raise Refused("needs rows that can be read in any order")
        self._choose(*order)

    def _choose(self, name, argument=None):
        rows, size = self.samples, self.samples.count
        if name in ("shuffle", "num_samples", "subset_random", "replacement", "weighted"):
            self._mix()
        if name == "shuffle":
            rows = rows.shuffled()
        elif name == "num_samples":
            rows = rows.shuffled().window(0, argument)
        elif name == "sequential":
            rows = rows.window(argument, None)
        elif name in ("subset", "own"):
            rows, self.stream = rows.pick(argument), name == "own"
            self.repeats_rows |= len(set(argument)) < len(argument)
        elif name == "subset_random":
            rows = rows.pick(argument).shuffled()
        elif name == "replacement":
            rows, self.repeats_rows = rows.some(size, size), True
        elif name == "weighted":
            rows = rows.pick([n for n in range(size) if argument[n]]).some(size, size)
            self.repeats_rows = True
        elif name == "num_shards":
            if argument:
                self._mix()
            rows = (rows.shuffled() if argument else rows).share(self.rank, self.chain.world, "pad")
            self.sharded = True
        self.samples = rows
        self.order_free &= name in ("plain", "shuffle")
        self.copies_draws |= self.has("draw") and self.repeats_rows

    def _mix(self):
        self.random_order = True
        if ((self.batches or self.samples).count or 0) >= 12 and (self.batches or not self.batched):
            self.mixed |= {sample.id for sample in self.samples.items if sample}

    # Operators

    def map(self, how):
        def change(sample):
            return sample._replace(x=stirred(sample.x))

        self.samples = self.samples.map(change)
        if self.batches:
            self.batches = self.batches.map(
                lambda batch: batch if isinstance(batch, int) else tuple(map(change, batch))
            )
        self.stream |= how == "here"

    def draw(self, generator):
        pass

    def rename(self):
        pass

    def fail(self, ids):
        self.samples = self.samples.map(lambda s: s._replace(bad=s.id in ids))
        self.faulty = True
        self._note_if_all_bad()
        # A stream counts for each dataset of a concat on its own. Their ids are 1,000 apart.
        sources = [{s.id // 1000 for s in self.samples.items if s.bad == bad} for bad in (1, 0)]
        self.may_all_be_bad |= self.stream and bool(sources[0] - sources[1])

    def cache(self, max_bytes):
        self.cached_draws |= self.has("draw", "thin")
        self.possible_refusals += ["cache() comes after"] * self.cached_draws
        self.possible_refusals += ["cache() cannot keep"] * (self.cached_draws or self.made_anew())

    def made_anew(self):
        """Whether work follows a step that joins or cuts rows whose order varies."""
        varies = cut = joined = False
        for name, *arguments in self.chain.steps[: len(self.names)]:
            how = arguments[-1] if name == "batch" else None
            marks = (name, *arguments) == ("shard", True)
            by_value = name in ("filter", "thin", "flat_map", "buckets")
            works = by_value or name in ("map", "draw", "fail", "twice") or how == "padded"
            if (joined and works) or (cut and by_value):
                return True
            if varies and (name in ("flat_map", "buckets") or how in ("callable", "per_batch_map")):
                return True
            varies |= varies_order(name, *arguments)
            joined |= varies and (name in ("batch", "zip", "mirror", "couple") or marks)
            cut |= varies and name in ("take", "skip", "steps", "shard", "split")
        return False

    def filter(self, modulus):
        self._decide_by_value()
        if not self.batched:
            self.samples = self.samples.filter(lambda s: is_kept(s.id, modulus))
            return
        self.samples = self.samples.some()
        if self.batches and not any(isinstance(batch, int) for batch in self.batches.items):
            self.batches = self.batches.filter(lambda batch: is_kept(batch[0].id, modulus))
        else:
            self.batches = None

    def thin(self):
        """A filter that draws."""
        self._decide_by_value()
        self.samples, self.batches, self.order_free = self.samples.some(), None, False

    def flat_map(self):
        self._decide_by_value()
        self.samples = self.samples.expand(
            lambda s: [s._replace(x=s.x * 4 + n) for n in range(copies_of(s.id))]
        )
        self.copies_draws |= self.has("draw")

    def _decide_by_value(self):
        self.stream = True
        self.uneven = self.uneven or (self.sharded and self.chain.world > 1)
        if self.faulty:  # a stand-in's values may decide
            good = self.samples.filter(lambda sample: sample and not sample.bad)
            self.samples = Bag(good.items, None, False, good.whole, math.inf)
            self.batches = None

    def shuffle(self, buffer_size):
        self._mix()
        self._arrange(Bag.shuffled, Bag.shuffled)

    def take(self, count):
        self._arrange(lambda rows: rows.window(0, count), Bag.some)
        self.order_free = False

    def skip(self, count):
        self._arrange(lambda rows: rows.window(count, None), Bag.some)
        self.order_free = False

    def repeat(self, times):
        self._arrange(lambda rows: rows.repeat(times), lambda rows: rows.repeat(times))
        self.order_free = False

    def steps(self, count):
        """``repeat().take(count)``."""
        rows = self.batches if self.batched else self.samples
        self.may_starve |= not (rows and rows.count)
        self.repeat(count)
        self.take(count)
        self.uneven = None

    def shard(self, marks):
        if self.sharded:
            raise Refused("sharded already")
        world, remainder = self.chain.world, self.chain.remainder
        if marks and self.rank is None:  # the reader leaves out what is marked
            remainder = "exact"

        def of_batches(samples):
            if self.rank is None and remainder != "drop":
                spare = math.inf if remainder == "pad" else samples.spare
                return Bag(samples.items, None, False, samples.whole, spare)
            return samples.some(None, math.inf if remainder == "pad" and self.rank is None else 0)

        self._arrange(lambda rows: rows.share(self.rank, world, remainder), of_batches)
        self.sharded, self.order_free = True, False
        if self.batched and self.faulty:  # a rank may get only batches that are wholly bad
            count = self.batches.count if self.batches else None
            self.may_all_be_bad |= (count or 0) <= self.samples.items.count(None)

    def _arrange(self, of_rows, of_batches):
        """Apply a step that goes by position: ``of_batches`` is what it does to their samples."""
        if not self.batched:
            self.samples = of_rows(self.samples)
            return
        self.samples, self.batches = (
            of_batches(self.samples),
            self.batches and of_rows(self.batches),
        )
        if self.faulty and self._skips():  # batches may now be short, or hold stand-ins
            self.samples = replace(self.samples, count=None, ordered=False, spare=math.inf)
            self.batches = None
            if self.has("dropping"):
                self.samples = self.samples.some()

    def concat(self, kind, size, first, shuffles):
        other = Bag.of([Sample(n, n) for n in range(first, first + size)])
        self.samples += other.shuffled() if shuffles else other
        self.stream |= kind == "generator"
        self.random_order |= shuffles

    def twice(self):
        """The dataset, and then a map of it."""
        samples, batches = self.samples, self.batches
        self.map("workers")
        self.samples, self.batches = samples + self.samples, batches and batches + self.batches
        if self.batched:
            self._arrange(lambda rows: rows, lambda rows: rows)

    def mirror(self):
        """The dataset beside its own ids."""
        self.samples = self.samples.map(lambda sample: sample._replace(pair=sample.id))
        self.order_free = False

    def zip(self, kind, size, shuffles):
        """Beside a source that counts from 0. Neither has had a ``shuffle()``."""
        rows, random = self.samples, shuffles or self.random_order
        if random and not self.order_free:
            raise Refused("zip would pair rows that do not belong together")
        if random and rows.count != size:
            raise Refused("zip was given shuffled datasets of")
        pairs = Bag.of([sample._replace(pair=n) for n, sample in enumerate(rows.items[:size])])
        self.samples, self.order_free = pairs.shuffled() if random else pairs, False
        self.stream |= kind == "generator"
        if random:
            self._mix()

    def couple(self, kind, size):
        """Beside a source of its length, after a ``shuffle()`` of each."""
        self.shuffle(size)
        self.stream |= kind == "generator"
        self.order_free = False

    def split(self, sizes, part, randomize):
        if self.sharded:
            raise Refused("split before sharding")
        if self.has("repeat", "steps") and (randomize or self.random_order):
            raise Refused("the parts of a split would share")
        steps = self.chain.steps[1 : len(self.names)]
        chosen_by_user = any(step[0] == "sampler" and step[1][0] == "own" for step in steps)
        self.possible_refusals += ["now has other rows"] * (chosen_by_user and self.random_order)
        start, rows = sum(sizes[:part]), self.samples
        if not randomize and (rows.ordered or self.order_free):
            ours = Bag.of(rows.items[start : start + sizes[part]])
        elif self.read_parts:
            listed = {sample._replace(bad=False): sample for sample in rows.items}
            parts = self.read_parts(len(self.names))
            assert [len(each) for each in parts] == sizes
            parts = [[listed.get(sample, sample) for sample in each] for each in parts]
            rows.shuffled().check([sample for each in parts for sample in each])
            ours, self.order_free = Bag.of(parts[part]), False
        else:
            ours, self.order_free = rows.some(sizes[part]), False
        self.samples = ours.shuffled() if self.random_order else ours
        if self.random_order and not self.stream:  # a stream keeps the shuffles that it has
            self._mix()

    def batch(self, size, drops, how):
        leaves_gaps = how == "callable" and self.faulty and self._skips()
        self._close_gaps()
        rows = self.samples
        self.batched, self.order_free = True, False
        self.stream |= how == "callable"
        if rows.count is not None:
            kept = rows.count - rows.count % size * drops
            self.samples = rows.window(0, kept)
            groups = [tuple(rows.items[n : min(n + size, kept)]) for n in range(0, kept, size)]
            sizes = [min(size, kept - n) for n in range(0, kept, size)]
            self.batches = Bag.of(groups if rows.ordered and None not in rows.items else sizes)
        elif drops:
            self.samples = rows.some()
        self.names += ["dropping"] * drops
        if leaves_gaps:  # a batch may be short, or hold stand-ins
            self.samples = Bag(rows.items, None, False, rows.whole and not drops, math.inf)
            self.batches = None
        last = 0 if drops else 1 if rows.count is None else rows.count % size
        if None in rows.items and 0 < last <= min(rows.items.count(None) + rows.spare, size - 1):
            # If all of a short batch is bad, a full one stands in for it.
            self.samples = Bag(rows.items, None, False, self.samples.whole, math.inf)
            self.batches = None

    def buckets(self, sizes, drops):
        self._decide_by_value()
        self._close_gaps()
        rows, waiting, groups = self.samples, ([], []), []
        for sample in rows.items:
            (bucket := waiting[number := bucket_of(sample.id)]).append(sample)
            if len(bucket) == sizes[number]:
                groups.append(tuple(bucket))
                bucket.clear()
        groups += [tuple(bucket) for bucket in waiting if bucket and not drops]
        if rows.ordered:
            self.batches = Bag.of(groups)
        elif rows.whole and not rows.spare:
            self.batches = Bag.of([len(group) for group in groups]).shuffled()
        self.samples = rows.some() if drops else rows.shuffled()
        self.batched, self.order_free = True, False
        self.names += ["dropping"] * drops

    # Bad samples

    def _skips(self):
        if self.rank is None and self.chain.marks:  # stand-ins are marked too
            return True
        in_step = self.chain.world > 1 and self.chain.remainder != "exact"
        return self.chain.mode == "skip" and not in_step

    def _note_if_all_bad(self):
        rows = self.samples
        bad = sum(sample.bad for sample in rows.items)
        self.may_all_be_bad |= self.faulty and (
            bad == len(rows.items) if rows.whole else (rows.count or 0) <= bad + rows.spare
        )

    def _close_gaps(self):
        self._note_if_all_bad()
        if self._skips():
            self.samples = self.samples.filter(lambda sample: not sample.bad)
        else:
            self.samples = self.samples.map(lambda sample: None if sample.bad else sample)

    def check(self, steps):
        """``steps`` holds a tuple of samples for each row or batch that came."""
        self.samples.check([sample for step in steps for sample in step])
        if self.batches and self.rank is not None:
            by_size = any(isinstance(batch, int) for batch in self.batches.items)
            self.batches.check([len(step) for step in steps] if by_size else steps)
