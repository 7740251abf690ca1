"""Random chains of operators give what a plain-Python model says, however they are run.

``MPLOADER_CHAINS=0:10000`` chooses the seeds, and ``MPLOADER_CHAINS=17:18`` repeats one chain.
"""

import json
import os
import random
import warnings

import pytest
from chain_cases import BadRow, Builder, random_chain
from chain_model import Model, Refused, Sample, bucket_of, tokens_of

from mploader import config

SEEDS = range(*map(int, os.environ.get("MPLOADER_CHAINS", "0:125").split(":")))
GROUP = 25
MODES = {"raise": "RETURN", "skip": "SKIP", "replace": "REPLACE"}
KEEP_POSITIONS = ("map", "draw", "rename", "batch", "dropping")


def samples_in(step):
    ids, xs = (step[name].reshape(-1).tolist() for name in ("id", "x"))
    pairs = step["pair"].reshape(-1).tolist() if "pair" in step else [None] * len(ids)
    if "tokens" in step:
        tokens = [tokens_of(number) for number in ids]
        width = max(map(len, tokens))
        assert step["tokens"].tolist() == [row + [0] * (width - len(row)) for row in tokens]
    return tuple(Sample(*values) for values in zip(ids, xs, pairs, strict=True))


def column(steps, name):
    return [value for step in steps for value in step[name].reshape(-1).tolist()]


def exactly(steps):
    """Equal only if the bytes are."""
    return [[(name, a.dtype.str, a.shape, a.tolist()) for name, a in s.items()] for s in steps]


class Trial:
    """One chain, with every check that applies to it."""

    def __init__(self, seed, folder, monkeypatch):
        self.chain, self.rng = random_chain(seed), random.Random(f"trial {seed}")
        self.folder, self.monkeypatch = folder, monkeypatch
        self.seed, self.seed_step = seed, self.rng.randrange(2)  # ranks may have their own
        self.parts = {}

    def build(self, rank, workers=0, chain=None, seed=None):
        chain = chain or self.chain
        for name, value in {"RANK": rank, "WORLD_SIZE": chain.world}.items():
            self.monkeypatch.setenv(name, str(value))
            if not chain.launched:
                self.monkeypatch.delenv(name)
        config.set_seed(self.seed + rank * self.seed_step if seed is None else seed)
        config.set_num_parallel_workers(workers)
        config.set_executor(self.rng.choice(["auto", "processes"]) if workers else "auto")
        config.set_error_samples_mode(config.ErrorSamplesMode[MODES[chain.mode]])
        config.set_error_samples_limit(share=1.0, in_a_row=10_000)
        return Builder(chain, rank, self.folder).build()

    def epochs(self, rank, workers=0):
        with self.build(rank, workers).create_dict_iterator() as iterator:
            return [list(iterator), list(iterator)]

    def read_parts(self, number):
        """With another seed and epoch, and no bad samples, none of which may matter."""
        if number not in self.parts:
            *before, (_, sizes, _, randomize) = self.chain.steps[: number + 1]
            steps = [("fail", []) if step[0] == "fail" else step for step in before]
            rows = self.build(0, chain=self.chain._replace(steps=steps, world=1), seed=1 << 30)
            self.parts[number] = []
            for epoch, part in enumerate(rows.split(sizes, randomize)):
                part.set_epoch(5 + epoch)
                self.parts[number] += [[samples_in(row)[0] for row in part.create_dict_iterator()]]
        return self.parts[number]

    def run(self):
        """Returns whether the chain gave rows, and was not refused."""
        ranks = range(self.chain.world)
        try:
            outline = Model(self.chain, 0).finish()
        except Refused as refusal:
            with pytest.raises(ValueError, match=f"{refusal}|cache.. (comes after|cannot keep)"):
                self.epochs(0)
            return False
        if outline.warns:
            warnings.filterwarnings("ignore", ".* comes after sharding")
        if any(Model(self.chain, rank).may_starve for rank in ranks):
            return False
        warnings.filterwarnings("ignore", "cache.. has room for only")
        try:
            runs = [self.epochs(rank) for rank in ranks]
        except (BadRow, ValueError) as error:
            if isinstance(error, BadRow) or "no good sample" in str(error):
                assert any(model.may_all_be_bad for model in self.models())
            elif not any(text in str(error) for text in outline.possible_refusals):
                raise
            return False
        models = self.models()
        if outline.cached_draws:  # an error as soon as a row has been drawn for
            assert not any(map(any, runs))
        together = Model(self.chain, None, self.read_parts).finish()
        for epoch in range(2):
            self.check_rows(models, together, [run[epoch] for run in runs])
        self.check_draws(outline, runs)
        rank = self.rng.choice(ranks)
        self.check_new_order(models[rank], *runs[rank])
        self.check_one_epoch(rank, outline, runs[rank])
        if workers := self.rng.choice([0] * 12 + [1, 1, 2, 3]):
            assert [*map(exactly, self.epochs(rank, workers))] == [*map(exactly, runs[rank])]
        self.check_resuming(rank, *runs[rank])
        if outline.sharded and not outline.faulty:
            self.check_other_ranks(outline, [run[0] for run in runs])
        return True

    def models(self):
        return [Model(self.chain, n, self.read_parts).finish() for n in range(self.chain.world)]

    def check_rows(self, models, together, ranks):
        for model, steps in zip(models, ranks, strict=True):
            model.check([samples_in(step) for step in steps])
            if model.has("buckets"):
                assert all(len({*map(bucket_of, step["id"])}) == 1 for step in steps)
        steps = [step for steps in ranks for step in steps]
        samples = [sample for step in steps for sample in samples_in(step)]
        if self.chain.marks:
            marks = column(steps, "padding")
            samples = [sample for sample, mark in zip(samples, marks, strict=True) if not mark]
        if together.sharded:
            together.check([samples])
        if self.chain.remainder != "exact" and not together.warns:
            assert len({len(steps) for steps in ranks}) == 1, "the ranks take unequal steps"

    def check_draws(self, outline, runs):
        if not outline.has("draw"):
            return
        owners = {}
        for run in runs:
            for epoch, steps in enumerate(run):
                draws = column(steps, "draw")
                for draw, number in zip(draws, column(steps, "id"), strict=True):
                    assert owners.setdefault(draw, (epoch, number)) == (epoch, number)
                if not (outline.copies_draws or outline.faulty):
                    assert len(set(draws)) == len(draws), "a row got the same draw twice"

    def check_new_order(self, model, first, second):
        if len({int(step["id"].flat[0]) for step in first} & model.mixed) >= 12:
            assert column(first, "id") != column(second, "id"), "two epochs have one order"
            if model.has("couple"):
                assert column(first, "id") != column(first, "partner"), "two shuffles went alike"

    def check_one_epoch(self, rank, outline, run):
        """``len`` counts bad samples too, and does not use up the epoch that was set."""
        rows, epoch = self.build(rank), self.rng.randrange(2)
        rows.set_epoch(epoch)
        assert outline.faulty or len(rows) == len(run[epoch])
        if epoch:
            with rows.create_dict_iterator() as iterator:
                assert exactly(iterator) == exactly(run[epoch])

    def check_resuming(self, rank, first, second):
        """Stop up to twice in the first epoch. The state brings its seed with it."""
        stops = sorted(self.rng.randint(0, len(first)) for _ in range(self.rng.randint(1, 2)))
        state, done = None, 0
        for stop in stops:
            with self.resumed(rank, state) as iterator:
                steps = [next(iterator) for _ in range(stop - done)]
                assert exactly(steps) == exactly(first[done:stop]), f"stops: {stops}"
                state, done = json.dumps(iterator.state_dict()), stop
        with self.resumed(rank, state, self.rng.choice([0] * 37 + [1, 2, 3])) as iterator:
            rest = list(iterator)
            # After an epoch's last step, the next loop is the next epoch, or for a rank that
            # cannot know that the others have finished, an empty one.
            if done < len(first) or not first or (not rest and self.chain.remainder == "exact"):
                assert exactly(rest) == exactly(first[done:]), f"stops: {stops}"
                rest = list(iterator) if second else []
            assert exactly(rest) == exactly(second), f"stops: {stops}"

    def resumed(self, rank, state, workers=0, chain=None):
        rows = self.build(rank, workers, chain, seed=None if state is None else 1 << 31)
        iterator = rows.create_dict_iterator()
        if state is not None:
            iterator.load_state_dict(json.loads(state))
        return iterator

    def check_other_ranks(self, outline, ranks):
        """Other ranks get the rows that none has had, in the order that one rank would give."""
        names = [step[0] for step in self.chain.steps]
        after = self.chain.steps[names.index("shard") + 1 if "shard" in names else 1 :]
        shortest = min(map(len, ranks))
        if shortest < 2 or any(step[0] not in KEEP_POSITIONS for step in after):
            return
        stop, saver = self.rng.randrange(1, shortest), self.rng.randrange(len(ranks))
        with self.resumed(saver, None) as iterator:
            for _ in range(stop):
                next(iterator)
            state = json.dumps(iterator.state_dict())
        world = self.rng.choice([n for n in range(1, 5) if n != self.chain.world])
        chain = self.chain._replace(world=world)
        _, kind, _, order = self.chain.steps[0]
        if outline.stream or (kind, order[0]) == ("file", "num_shards"):
            try:  # only some streams can, and then their rows are checked like any others
                self.resumed(0, state, chain=chain).stop()
            except ValueError as error:
                if "the middle of an epoch on" not in str(error):
                    raise
                return
        if outline.has("batch") and names.index("batch") < len(names) - len(after):
            return
        unbatched = [step for step in chain.steps if step[0] != "batch"]
        with self.resumed(0, None, chain=chain._replace(steps=unbatched, world=1)) as iterator:
            order = [samples_in(step)[0] for step in iterator]
        had = sum(step["id"].size for steps in ranks for step in steps[:stop])
        left = order[had:]
        count = {"pad": -(-len(left) // world), "drop": len(left) // world}.get(chain.remainder)
        for rank in range(world):
            share = left[rank::world][:count]
            size, drops = next((s[1:3] for s in after if s[0] == "batch"), (1, False))
            expected = len(share) if count is None else count
            if not (expected := expected - expected % size * drops):
                continue
            with self.resumed(rank, state, chain=chain) as iterator:
                found = [sample for step in iterator for sample in samples_in(step)]
            assert len(found) == expected, f"rank {rank} of {world}, after {stop} steps"
            assert found[: len(share)] == share[:expected], f"rank {rank} of {world}, after {stop}"


@pytest.mark.parametrize("first", SEEDS[::GROUP])
def test_random_chains_agree_with_the_model(first, tmp_path, monkeypatch):
    seeds, refused = range(first, min(first + GROUP, SEEDS.stop)), 0
    for seed in seeds:
        trial = Trial(seed, tmp_path, monkeypatch)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                refused += not trial.run()
        except BaseException as error:
            error.add_note(f"MPLOADER_CHAINS={seed}:{seed + 1} is {trial.chain}")
            raise
    assert refused <= GROUP // 3
