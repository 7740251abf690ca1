"""Documents whose every token tells where it is from, and loops over several ranks at once."""

import itertools
import json

import numpy as np

import mploader as ml

STEP = 10_000  # token i of document d is d * STEP + i + 1


def documents(count, longest=40, first=0, seed=0):
    lengths = np.random.default_rng(seed).integers(0, longest, count)
    return [(first + d) * STEP + 1 + np.arange(n, dtype=np.int32) for d, n in enumerate(lengths)]


def in_memory(docs, **options):
    """Rows with positions, whose lengths are learnt only by computing them."""
    numbers = ml.NumpySlicesDataset({"tokens": np.arange(len(docs))}, **options)
    return numbers.map(lambda number: docs[number])


def in_file(docs, path, **options):
    if not path.exists():
        in_memory(docs, shuffle=False, num_parallel_workers=0).save(path)
    return ml.TokenDataset(path, **options)


def plain(row):
    return [
        {k: v.tolist() for k, v in c.items()} if isinstance(c, dict) else c.tolist() for c in row
    ]


def listed(rows, count=None):
    return [plain(row) for row in itertools.islice(rows, count)]


def tokens_in(rows):
    """Those of the first column, without padding."""
    return [token for row in rows for token in np.ravel(row[0]).tolist() if token]


def run_ranks(build, world, states=None, steps=None):
    """What each rank of ``build(world, rank)`` gives in so many steps, and its state after them."""
    given, saved = [], []
    for rank in range(world):
        with build(world, rank).create_tuple_iterator() as iterator:
            if states is not None:
                iterator.load_state_dict(states)
            given.append(listed(iterator, steps))
            saved.append(json.loads(json.dumps(iterator.state_dict())))
    return given, saved


def in_turn(ranks):
    return [row for step in itertools.zip_longest(*ranks) for row in step if row is not None]


def check_resuming(build, places):
    """At each place, and again a little later, a new pipeline gives exactly the rest."""
    whole = listed(build())
    for place in places:
        (_,), (state,) = run_ranks(lambda *_: build(), 1, None, place)
        (some,), (state,) = run_ranks(lambda *_: build(), 1, state, 2)
        (rest,), _ = run_ranks(lambda *_: build(), 1, state)
        assert place + 2 < len(whole)
        assert some + rest == whole[place:], place
