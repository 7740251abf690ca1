"""Where torch silently repeats data we do not, and everywhere else we give its batches."""

import itertools
import multiprocessing
import os
import random
import socket
from unittest import mock

import numpy as np
import pytest
import torch
from loader_cases import Made, assert_same, transcript
from torch.utils import data
from torch.utils.data import DistributedSampler, get_worker_info

import mploader
from mploader import DataLoader
from mploader.workers.enclosing import loader_pass

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


@pytest.fixture(autouse=True)
def uninstalled():
    with mock.patch.dict(os.environ):  # the frameworks leave their settings there
        yield
    mploader.uninstall()


def flat(batches):
    return [value for batch in batches for value in batch.tolist()]


def as_in_torch(dataset, make_options=dict, stops=(None, None), **ours):
    theirs = transcript(data.DataLoader, dataset, make_options, stops)
    assert_same(transcript(DataLoader, dataset, lambda: make_options() | ours, stops), theirs)


def order(epoch, rank=0, world=2):
    sampler = DistributedSampler(range(24), world, rank)
    sampler.set_epoch(epoch)
    return list(sampler)


def sharded(rank=0, world=2, kind=DataLoader, **options):
    return kind(range(24), 3, sampler=DistributedSampler(range(24), world, rank), **options)


class Wrapper:
    def __init__(self, base):
        self.base = base

    def __iter__(self):
        return iter(data.BatchSampler(self.base, 3, False))


@pytest.mark.parametrize("options", [{}, PERSISTENT, {"num_workers": 1, "prefetch_epochs": True}])
def test_a_distributed_sampler_moves_on_unless_its_epoch_is_set(options):
    loader = sharded(**options)
    next(iter(loader))  # as one rank alone might
    assert [flat(loader), flat(loader)] == [order(0), order(1)]
    for _ in range(2):
        loader.sampler.set_epoch(1)
        assert flat(loader) == order(1)
    assert flat(loader) == order(2)


def test_a_sampler_moves_on_in_wrappers_rebuilt_loaders_and_zips():
    wrapped = DataLoader(range(24), batch_sampler=Wrapper(DistributedSampler(range(24), 2, 0)))
    rows, sampler = range(24), DistributedSampler(range(24), 2, 0)
    pair = sharded(), sharded()
    for epoch in range(3):
        assert flat(wrapped) == flat(DataLoader(rows, 3, sampler=sampler)) == order(epoch)
        assert flat(second for _, second in zip(*pair, strict=False)) == order(epoch)


def test_loops_left_early_move_on_only_if_no_rank_can_be_left_behind():
    alone, one_of_two = sharded(world=1), sharded()
    for epoch in range(3):
        assert flat(itertools.islice(alone, 2)) == order(epoch, world=1)[:6]
        assert flat(itertools.islice(one_of_two, 2)) == order(0)[:6]


def test_ranks_that_train_together_agree_or_are_told(run_script, tmp_path):
    source = """
        import itertools, os, sys, torch, torch.distributed as dist
        from torch.utils.data import DistributedSampler
        from mploader import DataLoader

        def train(loader):
            seen = []
            for batch in itertools.islice(loader, 3):
                dist.all_reduce(torch.ones(1))
                seen += batch.tolist()
            return seen

        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
        loader = DataLoader(range(40), 2, sampler=DistributedSampler(range(40)))
        expected = DistributedSampler(range(40))
        for epoch in range(3):
            if rank == 0:
                list(itertools.islice(loader, 4))
            expected.set_epoch(epoch)
            assert train(loader) == list(expected)[:6]
        if rank == 0:
            list(loader)
        batches, told = iter(loader), torch.zeros(1)
        next(batches)
        dist.barrier()
        try:
            next(batches)
        except RuntimeError as error:
            told += "overlap" in str(error)
        dist.all_reduce(told)
        if rank == 0:
            print(int(told), os.wait()[1], flush=True)
        os._exit(0)
    """
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    assert run_script(source, tmp_path, env=loopback).split() == ["1", "0"]


@pytest.mark.parametrize("options", [{}, PERSISTENT])
@pytest.mark.parametrize("steps", [1, 4, 5])
def test_a_sampler_moves_on_after_resuming(options, steps):
    loader = sharded(**options)
    flat(loader)
    seen = flat(itertools.islice(loader, steps))
    resumed = sharded(**options)
    resumed.load_state_dict(loader.state_dict())
    while len(seen) < 36:
        seen += flat(resumed)
    assert seen == order(1) + order(2) + order(3)


def test_install_repairs_unless_told_not_to():
    for repair, second in [(True, 1), (False, 0)]:
        mploader.install(repair=repair)
        loader = sharded(kind=data.DataLoader)
        assert [flat(loader), flat(loader)] == [order(0), order(second)]


class Owner(data.Dataset):
    def __init__(self):
        self.rngs = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        first, second, third = self.rngs
        theirs = torch.rand((), generator=third, dtype=float).item()
        return np.array([first.random(), second.random(), theirs])


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"num_workers": 2}, PERSISTENT])
def test_cloned_generators_are_reseeded_and_follow_torchs_seed(options):
    def run():
        torch.manual_seed(0)
        loader = DataLoader(dataset := Owner(), 2, **options)
        return np.array([flat(loader), flat(loader), flat(DataLoader(dataset, 2, **options))])

    draws = run()
    assert len(np.unique(draws)) == draws.size
    assert np.array_equal(draws, run())


def test_a_collate_functions_generator_is_reseeded():
    rng = np.random.default_rng(0)
    loader = DataLoader(range(4), num_workers=2, collate_fn=lambda _: rng.random())
    assert len({*loader, *loader}) == 8


def reseed(worker):
    first, second, third = get_worker_info().dataset.rngs
    first.bit_generator.advance(1000 * worker + torch.initial_seed() % 999 + 1)
    second.seed(worker)
    third.manual_seed(worker)


def test_generators_that_are_not_cloned_keep_torchs_draws():
    as_in_torch(Owner, lambda: {"num_workers": 2, "worker_init_fn": reseed})
    as_in_torch(Owner, lambda: {"num_workers": 1, "persistent_workers": True})
    as_in_torch(Owner, lambda: {"num_workers": 2}, repair=False)
    rng = torch.Generator()
    by_index = Made(lambda i: torch.rand(1, generator=rng.manual_seed(i)), 4)
    as_in_torch(lambda: by_index, lambda: {"num_workers": 2})


def share(items):
    info = get_worker_info()
    return itertools.islice(items, info.id, None, info.num_workers)


class Shuffled(data.IterableDataset):
    def __init__(self, seed=0):
        self.rng, self.jitter = np.random.default_rng(seed), random.Random(0)

    def noisy(self, number):
        return number + self.jitter.random() / 2

    def __iter__(self):
        return map(self.noisy, share(self.rng.permutation(12)))


def test_a_stream_that_shuffles_before_it_splits_keeps_each_sample_once():
    loader = DataLoader(Shuffled(), 2, num_workers=2)
    epochs = np.array([flat(loader) for _ in range(3)])
    assert (np.sort(epochs.astype(int)) == np.arange(12)).all()
    assert len(np.unique(epochs.astype(int), axis=0)) == 3
    assert len(np.unique((epochs % 1).round(9))) == epochs.size


def test_a_stream_whose_generator_has_no_seed_resumes_in_its_order():
    loader, resumed = (DataLoader(Shuffled(None), 2, num_workers=2) for _ in range(2))
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(batches)


class Offset(data.Dataset):
    offset = 0

    def set_epoch(self, epoch):
        self.offset = 100 * epoch

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.offset + index


class Reordered(Offset):
    def __init__(self):
        self.items = list(range(8))

    def set_epoch(self, epoch):
        random.shuffle(self.items)

    def __getitem__(self, index):
        return self.items[index]


@pytest.mark.parametrize("kind", [Offset, Reordered])
def test_persistent_workers_get_what_set_epoch_did(kind):
    mploader.install()
    inner = kind()
    loader = data.DataLoader(data.ConcatDataset([data.Subset(inner, range(8))]), 2, **PERSISTENT)
    for epoch in range(3):
        inner.set_epoch(epoch)
        assert flat(loader) == [inner[index] for index in range(8)]


def test_persistent_workers_get_an_assigned_epoch_and_stay():
    dataset = Made(lambda _: (dataset.epoch, os.getpid()), 1)
    for repair, expected in [(True, [0, 1]), (False, [0, 0])]:
        loader, seen = DataLoader(dataset, None, repair=repair, **PERSISTENT), []
        for dataset.epoch in range(2):
            seen += list(loader)
        assert seen == [[epoch, seen[0][1]] for epoch in expected]


class Whole(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


class Sized(Whole):
    def __len__(self):
        return 8


def seed_numpy(worker):
    np.random.seed(torch.initial_seed() % 2**32)


REPEATED = {
    "plain": Whole(lambda: range(8)),
    "endless": Whole(itertools.count),
    "augmented": Whole(lambda: (n + torch.rand(()) for n in range(8))),
    "shuffled": Whole(lambda: np.random.default_rng().permutation(8)),
    "sized": Sized(lambda: (n + random.random() for n in range(8))),
    "only asks its number": Whole(lambda: range(8 + 0 * get_worker_info().id)),
}


@pytest.mark.parametrize("name", REPEATED)
def test_a_stream_that_every_worker_repeats_is_an_error(name):
    options = {"batch_size": 2, "num_workers": 2, "worker_init_fn": seed_numpy}
    steps = 2 if name in ("plain", "endless", "sized") else 9
    with pytest.raises(RuntimeError, match=r"(?s)whole of .*get_worker_info"):
        list(itertools.islice(DataLoader(REPEATED[name], **options), steps))
    assert len(list(itertools.islice(DataLoader(REPEATED[name], repair=False, **options), 8))) == 8


class Synthetic(data.IterableDataset):
    def __iter__(self):
        for _ in range(6):
            yield random.randrange(2)


def test_a_stream_that_differs_by_worker_is_no_error():
    def endless():
        while True:
            yield random.randrange(2)

    part = {}
    options = {"batch_size": None, "num_workers": 2}
    as_in_torch(Synthetic, lambda: options)
    as_in_torch(lambda: Whole(endless), lambda: options, stops=[20])
    as_in_torch(lambda: Whole(lambda: share(sorted([*range(6)] * 2))), lambda: options)
    as_in_torch(
        lambda: Whole(lambda: [0, 1, part["worker"] + random.random()]),
        lambda: options | {"worker_init_fn": lambda worker: part.update(worker=worker)},
    )
    queue = multiprocessing.SimpleQueue()
    for number in range(8):
        queue.put(number)
    queued = Sized(lambda: (queue.get() + random.random() / 2 for _ in range(4)))
    assert sorted(map(int, DataLoader(queued, **options))) == list(range(8))
    queue.close()


def test_repairs_reach_the_loaders_that_accelerate_builds():
    accelerate = pytest.importorskip("accelerate")
    mploader.install()
    prepare = accelerate.Accelerator(cpu=True).prepare
    loader = prepare(data.DataLoader(Offset(), 2, **PERSISTENT))
    assert [flat(loader)[0] for _ in range(3)] == [0, 100, 200]
    loader = prepare(data.DataLoader(Owner(), 2, num_workers=2))
    assert len(np.unique([flat(loader), flat(loader)])) == 2 * 8 * 3
    with pytest.raises(RuntimeError, match="whole of Whole"):
        list(prepare(data.DataLoader(REPEATED["plain"], 2, num_workers=2)))


@pytest.mark.parametrize(
    "options", [{"num_workers": 2}, PERSISTENT, {"num_workers": 2, "prefetch_epochs": True}]
)
def test_workers_know_the_number_of_the_pass(options):
    def build():
        return DataLoader(Made(lambda _: loader_pass(), 4), **options)

    loader, resumed = build(), build()
    assert [flat(loader), flat(loader)] == [[0] * 4, [1] * 4]
    loader.set_epoch(7)
    assert flat(loader) == [7] * 4
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [flat(resumed), flat(resumed)] == [[8] * 3, [9] * 4]
    assert loader_pass() is None


def test_workers_that_are_threads_work_as_in_torch(run_script):
    source = """
        import multiprocessing.context, os, queue, sys, threading, torch, mploader
        from torch.utils import data

        class Thread(threading.Thread):
            pid = property(id)

        class Queue(queue.Queue):
            close = cancel_join_thread = lambda self: None

        class Context(multiprocessing.context.SpawnContext):
            Process, Queue = Thread, Queue

        threading.excepthook = sys.unraisablehook = lambda _: None
        mploader.install()
        sampler = data.DistributedSampler(range(8), 1, 0)
        options = {"num_workers": 2, "multiprocessing_context": Context()}
        loader = data.DataLoader(range(8), None, sampler=sampler, **options)
        print(list(loader), list(loader), sep="\\n", flush=True)
        os._exit(0)
    """
    expected = [torch.randperm(8, generator=torch.Generator().manual_seed(n)) for n in range(2)]
    assert run_script(source).splitlines() == [str(each.tolist()) for each in expected]


def test_too_many_workers_are_refused_before_any_starts():
    with pytest.raises(ValueError, match="at most 1024"):
        DataLoader(range(4), num_workers=8192)
    mploader.install()
    with pytest.raises(ValueError, match="at most 1024"):
        iter(data.DataLoader(range(4), num_workers=8192))
