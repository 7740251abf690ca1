"""What the two fronts get from the scheduler that they share."""

import multiprocessing
import threading

import pytest

import mploader as ml

torch = pytest.importorskip("torch")


class Numbers:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index


class Resized:
    """Its length is set between epochs, so a guess from a copy of it is wrong."""

    def __init__(self):
        self.length = 0

    def __iter__(self):
        return iter(range(self.length))


@pytest.mark.parametrize("in_order", [True, False])
def test_work_done_ahead_for_a_longer_epoch_is_never_delivered(in_order):
    sampler = Resized()
    loader = ml.DataLoader(
        Numbers(9), sampler=sampler, num_workers=2, prefetch_epochs=True, in_order=in_order
    )
    for sampler.length in (3, 2, 2, 9, 1, 0, 4):
        found = [int(n) for n in loader]
        assert (found if in_order else sorted(found)) == list(range(sampler.length))


def test_a_pipeline_that_works_ahead_gives_whichever_epoch_is_set():
    def epochs(workers):
        ml.config.set_seed(5)
        rows = ml.NumpySlicesDataset(list(range(3)), num_parallel_workers=workers)
        for epoch in (0, 1, 2, 2, 7, 3, 4, 5):
            rows.set_epoch(epoch)
            yield [int(n) for (n,) in rows]

    ml.config.set_prefetch_epochs(True)
    ahead = list(epochs(2))
    ml.config.set_executor("inline")
    assert ahead == list(epochs(1))


def test_persistent_workers_start_again_after_a_start_that_failed():
    loader = ml.DataLoader(Numbers(3), num_workers=1, persistent_workers=True)
    iter(loader)._shutdown_workers()
    loader.multiprocessing_context = multiprocessing.get_context("spawn")
    loader.dataset.lock = threading.Lock()
    with pytest.raises(Exception, match="pickle"):
        iter(loader)
    loader.multiprocessing_context = multiprocessing.get_context("fork")
    assert [int(n) for n in loader] == [0, 1, 2]
