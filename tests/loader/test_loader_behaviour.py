import copy
import gc
import inspect
import os
import pickle
import signal
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from conftest import eventually, workers_alive
from loader_cases import LARGE, SAMPLES, Made, Stream, assert_same, transcript
from torch.utils import data

import mploader
from mploader import DataLoader
from mploader.loader.iterators import SlotReserve
from mploader.workers import system

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def large(index):
    return np.full(LARGE, index, np.float32), index


def test_the_signature_and_attributes_are_torchs():
    def parameters(kind):
        return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]

    theirs = parameters(data.DataLoader)
    assert parameters(DataLoader)[: len(theirs)] == theirs
    loader = DataLoader[int](range(10), 3, num_workers=1)
    assert isinstance(loader, data.DataLoader)
    assert loader.collate_fn is data.default_collate
    assert (len(loader), loader.prefetch_factor) == (4, 2)
    batches = iter(loader)
    assert (len(batches), iter(batches)) == (4, batches)
    with pytest.raises(NotImplementedError):
        pickle.dumps(batches)
    for twin in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)):
        assert_same(list(twin), list(loader))


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "clone"},
        {"num_workers": 1, "multiprocessing_context": 3},
        {"sampler": [0], "shuffle": True},
        {"batch_size": 0},
        {"num_workers": 1, "prefetch_factor": 0},
        {"timeout": 1},
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # torch's __del__
def test_bad_arguments_fail_as_in_torch(options):
    def failure(kind):
        with pytest.raises((ValueError, TypeError, AssertionError)) as caught:
            iter(kind(range(4), **options))
        return caught.type

    assert failure(DataLoader) is failure(data.DataLoader)
    if "prefetch_factor" in options:
        gc.collect()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_take_lambdas_and_share_tensors(method):
    table, shift = torch.rand(12, 5000), torch.zeros(1).share_memory_()
    rows = list(table)  # views of one storage

    def dataset():
        return Made(
            lambda i: (rows[i] + shift, torch.rand(()), rows[0].untyped_storage().nbytes()), 12
        )

    options = {"batch_size": 4, "shuffle": True, "num_workers": 1, "persistent_workers": True}
    outcomes = []
    for kind, context in ((DataLoader, method), (data.DataLoader, "fork")):
        torch.manual_seed(0)
        shift.zero_()
        loader = kind(dataset(), multiprocessing_context=context, **options)
        first = list(loader)
        shift += 5
        outcomes.append([first, list(loader)])
    assert_same(*outcomes)


@pytest.mark.parametrize("workers", [0, 2])
def test_kept_views_are_never_overwritten_and_outlive_the_loader(workers):
    loader = DataLoader(Made(large, 40), 2, num_workers=workers)
    kept = [images[1, 2].numpy() for images, _ in loader]
    for images, _ in loader:
        images.fill_(-1)
    del loader
    gc.collect()
    assert [np.unique(view).tolist() for view in kept] == [[i] for i in range(1, 40, 2)]


def test_kept_labels_cost_no_descriptors_and_hold_no_images():
    me = psutil.Process()
    before, labels, addresses = me.num_fds(), [], set()
    for images, label in DataLoader(Made(large, 600), num_workers=1):
        labels.append(label)
        addresses.add(images.data_ptr())
        assert images.data_ptr() % 64 == label.data_ptr() % 8 == 0
    assert torch.cat(labels).tolist() == list(range(600))
    assert me.num_fds() <= before
    assert len(addresses) <= 5


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [np.random.rand, torch.rand])
def test_batches_larger_than_the_cache_are_streamed_exactly(workers, make):
    dataset = Made(lambda i: {"x": make(7, 40_001), "i": i}, 35)  # rows off the cache lines
    options = {"batch_size": 16, "shuffle": True, "num_workers": workers}
    outcomes = [transcript(k, lambda: dataset, options.copy) for k in (DataLoader, data.DataLoader)]
    assert_same(*outcomes)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_memory_of_batches_that_were_all_kept_goes_with_them(workers, monkeypatch):
    monkeypatch.setattr(SlotReserve, "_shared", None)  # an earlier loader may be alive, with slots
    loader = DataLoader(Made(lambda i: np.full(1 << 17, i), 60), num_workers=workers)
    kept = list(loader)
    assert sum(batch.sum() for batch in kept) == sum(range(60)) << 17
    del kept
    reserve = loader._mploader.reserve
    assert len(reserve.pool.trim(0)) + sum(len(m.slots) for m in reserve.idle_slots.readers) < 20


def test_default_collate_in_a_custom_collate_makes_no_file_in_dev_shm():
    def collate(samples):
        batch = data.default_collate(samples)
        return batch, "/dev/shm/torch" in Path("/proc/self/maps").read_text()

    gc.collect()
    inherited = "/dev/shm/torch" in Path("/proc/self/maps").read_text()
    dataset = Made(lambda i: (*large(i), torch.ones(2)), 8)
    for batch, used_shm in DataLoader(dataset, 4, num_workers=1, collate_fn=collate):
        assert used_shm == inherited
        assert not batch[0].is_shared()
        assert torch.equal(batch[0][:, 0, 0, 0].long(), batch[1])


@pytest.mark.parametrize(("persistent", "expected"), [(False, [0, 1]), (True, [0, 0])])
def test_only_new_workers_see_changes_to_the_dataset(persistent, expected):
    dataset = Made(lambda _: dataset.size, 1)
    loader, seen = DataLoader(dataset, num_workers=1, persistent_workers=persistent), []
    for dataset.size in range(2):
        seen += [batch.item() for batch in loader]
    assert seen == expected
    assert len(workers_alive()) == persistent
    loader._iterator = None  # as Lightning does
    assert not workers_alive()


def test_a_script_ends_cleanly_with_live_iterators_and_few_descriptors(run_script):
    out = run_script(
        """
        import resource, torch
        from mploader import DataLoader

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        rows = torch.arange(1500.0)[:, None].expand(-1, 10_000)
        kept = list(DataLoader(rows, **options))
        live = iter(DataLoader(rows, persistent_workers=True, **options))
        print(sum(int(batch[0, -1]) for batch in kept), int(next(live).sum()))
        """
    )
    assert out.split() == [str(sum(range(1500))), "0"]


def test_worker_info_is_torchs():
    def describe(_):
        info = data.get_worker_info()
        return info.id, info.num_workers, info.seed, torch.initial_seed(), torch.get_num_threads()

    options = {"num_workers": 2, "batch_size": None}
    both = [
        transcript(k, lambda: Made(describe, 3), options.copy)
        for k in (DataLoader, data.DataLoader)
    ]
    assert_same(*both)


def test_two_iterators_of_one_loader_are_independent():
    loader = DataLoader(Made(large, 12), 2, num_workers=2)
    pairs = list(zip(loader, loader, strict=True))
    assert_same([first for first, _ in pairs], list(data.DataLoader(Made(large, 12), 2)))
    assert_same(*zip(*pairs, strict=True))


def test_out_of_order_batches_overtake_a_slow_one(tmp_path):
    def make(index):
        assert index or eventually((tmp_path / "go").exists)
        return index

    seen = []
    for batch in DataLoader(Made(make, 20), None, num_workers=2, in_order=False):
        seen.append(batch)
        if len(seen) == 18:
            (tmp_path / "go").touch()
    assert seen[-2:] == [0, 2]
    assert sorted(seen) == list(range(20))
    stream = Stream(SAMPLES["int"])
    unordered = DataLoader(stream, None, num_workers=3, in_order=False)
    assert sorted(unordered) == sorted(data.DataLoader(stream, None, num_workers=3))


class TwoPart(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


@pytest.mark.parametrize(
    ("error", "kind"), [(KeyError("lost"), KeyError), (TwoPart("lost", 2), RuntimeError)]
)
def test_a_workers_error_comes_at_its_turn_and_the_iterator_goes_on(error, kind):
    def make(index):
        if index == 3:
            raise error
        return index

    batches = iter(DataLoader(Made(make, 6), 2, num_workers=2))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(kind, match=r"(?s)worker process 1.*raise error.*lost.*index 3") as caught:
        next(batches)
    assert type(caught.value.__cause__) is type(error)
    assert [batch.tolist() for batch in batches] == [[4, 5]]
    with pytest.raises(type(error)) as caught:
        list(DataLoader(Made(make, 6), 2))
    assert caught.value is error


def test_a_failing_worker_init_fn_and_an_unpicklable_batch_are_errors():
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        list(DataLoader(range(4), num_workers=1, worker_init_fn=lambda number: 1 / number))
    dataset = Made(lambda i: i or threading.Lock(), 4)
    batches = iter(DataLoader(dataset, None, num_workers=1, prefetch_factor=1))
    with pytest.raises(TypeError, match="lock"):
        next(batches)
    assert list(batches) == [1, 2, 3]


@pytest.mark.parametrize("fatal", [signal.SIGKILL, signal.SIGSEGV])
def test_a_dead_worker_is_an_error_with_its_sample_and_signal(fatal):
    def make(index):
        time.sleep(60 * (index == 0))  # the batch that is being waited for
        return os.kill(os.getpid(), fatal) if index == 7 else index

    batches = iter(DataLoader(Made(make), 4, num_workers=2))
    with pytest.raises(mploader.WorkerDied, match=rf"worker 1 .*{fatal.name}.* index 7") as caught:
        next(batches)
    assert fatal == signal.SIGKILL or "in make" in str(caught.value)
    assert not workers_alive()
    with pytest.raises(RuntimeError, match="were stopped"):
        next(batches)


def test_a_timeout_shows_the_sample_and_the_stack():
    def stall(index):
        time.sleep(60 * (index == 7))
        return index

    with pytest.raises(RuntimeError, match=r"(?s)timed out .* Worker 1 .* index 7.* in stall"):
        list(DataLoader(Made(stall), 4, num_workers=2, timeout=1))


def test_a_persistent_loader_works_again_after_ctrl_c(tmp_path):
    def make(index):
        if index == 9 and not (tmp_path / "sent").exists():
            (tmp_path / "sent").touch()
            time.sleep(0.2)
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(60)
        return index

    loader = DataLoader(Made(make), None, num_workers=2, persistent_workers=True)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    assert list(loader) == list(range(23))


def test_auto_follows_the_cpus_and_the_kind_of_dataset(monkeypatch):
    monkeypatch.setattr(system, "usable_cpus", lambda: 3)
    datasets = Made(large), Stream(large), data.TensorDataset(torch.ones(4))
    assert [DataLoader(d, num_workers="auto").num_workers for d in datasets] == [3, 1, 0]
    assert len(list(DataLoader(range(4), num_workers="auto", persistent_workers=True))) == 4
    assert len(list(DataLoader(datasets[2], num_workers="auto", persistent_workers=True))) == 4
    with pytest.raises(ValueError, match="'many'"):
        DataLoader(range(4), num_workers="many")


class Pinnable:
    def __init__(self, samples):
        self.samples, self.thread = samples, None

    def pin_memory(self):
        if self.samples == [5]:
            raise MemoryError
        self.thread = threading.current_thread().name
        return self


@pytest.mark.parametrize(("workers", "in_order"), [(0, True), (2, True), (2, False)])
def test_batches_are_pinned_off_the_training_thread(monkeypatch, workers, in_order):
    accelerator = torch.accelerator
    monkeypatch.setattr(accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # which torch 2.6 asks
    monkeypatch.setattr(accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(accelerator, "set_device_index", lambda _: None)
    options = {"num_workers": workers, "in_order": in_order, "pin_memory": True}
    batches, seen, threads = iter(DataLoader(range(12), collate_fn=Pinnable, **options)), [], set()
    for _ in range(12):
        time.sleep(0.01)
        try:
            seen += (batch := next(batches)).samples
            threads.add(batch.thread)
        except MemoryError:
            seen.append(5)
    assert next(batches, None) is None
    assert (seen if in_order else sorted(seen)) == list(range(12))
    assert threads == {"mploader-pin_0" if workers else "MainThread"}


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_pinning_without_an_accelerator_only_warns_as_torch_does(recwarn):
    said = []
    for kind in (data.DataLoader, DataLoader):
        warnings.simplefilter("always")
        assert len(list(kind(range(3), pin_memory=True, num_workers=1))) == 3
        said.append([str(each.message) for each in recwarn if "accelerator" in str(each.message)])
        recwarn.clear()
    assert said[0] == said[1]


def numbers():
    columns = {"x": np.arange(20, dtype=np.float32).reshape(10, 2), "y": np.arange(10)}
    return mploader.NumpySlicesDataset(columns, shuffle=False)


def test_a_pipeline_gives_its_own_batches_as_tensors():
    table = data.TensorDataset(torch.arange(20.0).view(10, 2), torch.arange(10))
    for loader in (
        DataLoader(numbers().batch(4)),
        DataLoader(numbers().batch(4), None, num_workers="auto"),
        DataLoader(numbers(), 4),
        DataLoader(numbers(), 4, collate_fn=data.default_collate),
    ):
        assert len(loader) == 3
        assert_same(list(loader), list(data.DataLoader(table, 4)))
    for collate_fn in (None, list):
        loader = DataLoader(numbers(), 4, drop_last=True, collate_fn=collate_fn)
        assert len(loader) == len(list(loader)) == 2


def test_a_pipeline_takes_the_loaders_shuffle_and_workers():
    pipeline = numbers().map(lambda x: np.int64(os.getpid()), "x")
    loader = DataLoader(pipeline, 10, shuffle=True, num_workers=2)
    (pids, first), (_, second) = *loader, *loader
    assert os.getpid() not in pids
    assert sorted(first.tolist()) == list(range(10))
    assert not torch.equal(first, second)
    with pytest.raises(ValueError, match="sampler, timeout cannot apply"):
        DataLoader(pipeline, sampler=[0], timeout=3)
    with pytest.raises(ValueError, match="its own batches"):
        DataLoader(pipeline.batch(2), 5)
