"""What only a GPU can show: copies that are still under way when memory is wanted again."""

import gc

import numpy as np
import pytest

import mploader as ml
from mploader import device
from mploader.workers import pagelocks

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

COUNT = 200
SLOW_CYCLES = 10_000_000


class Filled:
    """Row n is 8 MB of n."""

    def __len__(self):
        return COUNT

    def __getitem__(self, n):
        return (np.full(2_000_000, n, np.int32),)


def pipeline(workers=4):
    return ml.GeneratorDataset(Filled(), ["x"], shuffle=False, num_parallel_workers=workers)


def extremes(batches, slow=False):
    """Nothing here waits for the GPU, so it falls far behind when it is slow."""
    found = []
    for (x,) in batches:
        torch.cuda._sleep(SLOW_CYCLES * slow)
        x = x.to("cuda", non_blocking=True)
        found.append(torch.stack([x.amin(1), x.amax(1)], 1))
    return torch.cat(found).tolist()


EXPECTED = [[n, n] for n in range(COUNT)]
LOADERS = {
    "pipeline": lambda: pipeline().batch(2).to_device("cuda"),
    "pipeline, no workers": lambda: pipeline(0).batch(2).to_device("cuda"),
    "pipeline in a loader": lambda: ml.DataLoader(pipeline(), 2, num_workers=4, device="cuda"),
    "device": lambda: ml.DataLoader(Filled(), 2, num_workers=4, device="cuda"),
    "device, no workers": lambda: ml.DataLoader(Filled(), 2, device="cuda"),
    "pin_memory": lambda: ml.DataLoader(Filled(), 2, num_workers=4, pin_memory=True),
    "pin_memory, no workers": lambda: ml.DataLoader(Filled(), 2, pin_memory=True),
    "the user's own copy": lambda: ml.DataLoader(Filled(), 2, num_workers=4),
}


@pytest.mark.parametrize("slow", [False, True])
@pytest.mark.parametrize("way", LOADERS)
def test_no_batch_is_overwritten_while_its_copy_is_under_way(way, slow):
    loader = LOADERS[way]()
    assert [extremes(loader, slow) for _ in range(2)] == [EXPECTED] * 2


def test_slow_copies_hold_their_batches():
    batches = iter(pipeline().batch(2).to_device("cuda"))

    def delayed():
        for batch in batches:
            with torch.cuda.stream(device._copy_stream(batch[0].device)):
                torch.cuda._sleep(SLOW_CYCLES)
            yield batch

    assert extremes(delayed()) == EXPECTED


def unchanging():
    """A pipeline that keeps its workers, and so its slots, between loops."""
    rows = ml.NumpySlicesDataset([[n] for n in range(COUNT)], shuffle=False, num_parallel_workers=4)
    steps = [ml.transforms.TypeCast("int32"), ml.transforms.PadEnd([2_000_000], -1)]
    return rows.map(steps).batch(2)


def test_the_users_own_copies_are_safe_from_memory_that_to_device_has_locked():
    dataset, expected = unchanging(), [[-1, n] for n in range(COUNT)]
    on_device = dataset.to_device("cuda")
    assert extremes(on_device) == expected
    assert extremes(dataset.create_tuple_iterator(None, 1, False), slow=True) == expected


def test_two_device_datasets_share_their_locks_which_end_with_the_dataset():
    dataset, expected = unchanging(), [[-1, n] for n in range(COUNT)]
    both = [dataset.to_device("cuda") for _ in range(2)]
    assert [extremes(each) for each in both * 2] == [expected] * 4
    assert pagelocks._locks
    del dataset, both
    gc.collect()
    assert not pagelocks._locks


def test_a_loop_left_early_and_a_fork_in_the_middle_of_another_lose_nothing():
    first, second = LOADERS["pipeline"](), LOADERS["device"]()
    next(iter(second))
    batches = iter(first)
    begun = [next(batches) for _ in range(20)]
    assert extremes(second, slow=True) == EXPECTED
    assert extremes([*begun, *batches]) == EXPECTED


def test_arrays_beside_the_tensors_are_safe_to_copy_too():
    def collate(rows):
        stacked = np.stack([row for (row,) in rows])
        return torch.from_numpy(stacked) if stacked[0, 0] % 3 else stacked

    loader = ml.DataLoader(Filled(), 2, num_workers=4, collate_fn=collate, device="cuda")
    assert extremes(([torch.as_tensor(x)] for x in loader), slow=True) == EXPECTED


def test_pinned_batches_are_pinned():
    loader = ml.DataLoader(
        [{"x": torch.ones(9999), "s": "a"}] * 4, 2, pin_memory=True, num_workers=2
    )
    assert [(b["x"].is_pinned(), b["s"]) for b in loader] == [(True, ["a", "a"])] * 2


def test_a_helper_feeds_the_gpu():
    helper = ml.DatasetHelper(pipeline().batch(2))
    assert extremes(helper) == EXPECTED
    assert next(iter(ml.DatasetHelper(pipeline().batch(2))))[0].is_cuda
