"""Each epoch has a new order, on every rank the same, and sees what the user has changed."""

import json
import os
import shutil

import numpy as np
import pytest

import mploader as ml


def numbers(count=500, **options):
    return ml.NumpySlicesDataset({"n": np.arange(count)}, **options)


def ids(rows):
    return [int(value) for row in rows for value in np.ravel(row[0])]


@pytest.mark.parametrize("seed", [None, 4])
@pytest.mark.parametrize("then", [lambda d: d.take(20), lambda d: d.map(abs).batch(7).take(3)])
def test_operators_added_in_the_epoch_loop_give_the_sources_epochs(seed, then):
    if seed:
        ml.config.set_seed(seed)
    rows = numbers()
    epochs = [ids(then(rows)) for _ in range(3)]
    for epoch, found in enumerate(epochs):
        rows.set_epoch(epoch)
        assert found == ids(rows)[: len(found)]


def test_a_dataset_that_grows_in_each_epoch_goes_on_counting():
    ml.config.set_seed(0)
    rows, orders = numbers(), set()
    for _ in range(3):
        rows = rows.filter(lambda n: True)
        orders.add(tuple(ids(rows)))
    assert len(orders) == 3


def test_set_epoch_reaches_a_dataset_that_was_built_earlier():
    rows = numbers()
    batches = rows.batch(10)
    first = ids(batches)
    rows.set_epoch(0)
    assert ids(batches) == first != ids(batches)


def test_loops_over_one_dataset_leave_its_siblings_epochs_alone():
    rows = numbers()
    train, other = rows.batch(10), rows.batch(10)
    first = ids(other)
    assert ids(other) != first == ids(train)


def test_shards_that_are_built_one_after_another_do_not_overlap():
    rows = numbers()
    for _ in range(2):
        assert sorted(n for rank in range(4) for n in ids(rows.shard(4, rank))) == list(range(500))


class Rotating:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 5

    def __iter__(self):
        return iter(np.roll(np.arange(5), -self.epoch).tolist())


def test_a_users_sampler_is_told_the_epoch_unless_the_user_tells_it():
    rows = numbers(5, sampler=(sampler := Rotating())).batch(5)
    assert [ids(rows)[0] for _ in range(3)] == [0, 1, 2]
    rows.set_epoch(4)
    assert ids(rows)[0] == 4
    for epoch in (3, 1):
        sampler.set_epoch(epoch)
        assert ids(rows)[0] == epoch


def test_a_batch_sampler_is_told_the_epoch():
    torch = pytest.importorskip("torch")
    lists = torch.utils.data.BatchSampler(Rotating(), 5, False)
    rows = ml.GeneratorDataset(list(range(5)), "n", batch_sampler=lists)
    assert [ids(rows)[0] for _ in range(3)] == [0, 1, 2]


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return iter(self.rng.permutation(50).tolist())


class OwnLists(OwnGenerator):
    def __iter__(self):
        return ([n] for n in super().__iter__())


@pytest.mark.parametrize("order", [{"sampler": OwnGenerator}, {"batch_sampler": OwnLists}])
def test_a_samplers_own_generator_follows_the_seed_and_resumes(order):
    def make():
        return ml.GeneratorDataset(list(range(50)), "n", **{k: v() for k, v in order.items()})

    rows = make().create_tuple_iterator()
    first = ids(rows)
    begun = ids([next(rows) for _ in range(20)])
    (resumed := iter(make())).load_state_dict(rows.state_dict())
    assert ids(resumed) == (rest := ids(rows))
    assert begun + rest != first


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("kind", [list, np.array])
def test_changed_weights_and_indices_show_in_the_next_epoch(kind, ahead):
    ml.config.set_prefetch_epochs(ahead)
    weights, indices = kind([1, 0, 0]), kind([0, 0])
    weighted = ml.FakeImageDataset(3, (1, 1, 3), sampler=ml.WeightedRandomSampler(weights))
    sampler = ml.WeightedRandomSampler(weights)
    drawn, listed = numbers(3, sampler=sampler), numbers(3, sampler=indices)
    before = ids(weighted)
    assert (ids(drawn), ids(listed)) == ([0, 0, 0], [0, 0])
    weights[0], weights[2], indices[1] = 0, 1, 2
    assert (ids(drawn), ids(listed)) == ([2, 2, 2], [0, 2])
    assert ids(weighted) != before
    sampler.weights[:] = [0, 1, 0]
    assert ids(drawn) == [1, 1, 1]


def test_the_length_of_a_stream_follows_its_source():
    items = list(range(10))
    evens = ml.GeneratorDataset(items, "n").filter(lambda n: n % 2 == 0)
    assert len(evens) == 5
    items += [10, 12]
    assert len(evens) == 7


@pytest.mark.parametrize("count", [3, None])
def test_batch_functions_are_told_the_loops_epoch_under_a_repeat(count):
    sized = numbers(6, shuffle=False).batch(lambda info: info.get_epoch_num() + 1)
    told = numbers(2).batch(2, per_batch_map=lambda n, info: [info.get_epoch_num()] * 2)
    sized, told = sized.repeat(count).take(8), told.repeat(count).take(3)
    for epoch in range(2):
        assert {len(n) for (n,) in sized} == {epoch + 1}
        assert set(ids(told)) == {epoch}


def test_draws_after_a_filter_follow_the_seed_and_the_ranks_keep_the_same_rows():
    def share(seed, rank):
        ml.config.set_seed(seed)
        kept = numbers(100).filter(lambda n: np.random.rand() < 0.5)
        drawn = kept.map(lambda n: (n, np.random.rand()), "n", ["n", "draw"])
        return {int(n): float(draw) for n, draw in drawn.shard(2, rank, "exact")}

    first, reseeded, other = share(0, 0), share(1, 0), share(1, 1)
    assert first.keys() == reseeded.keys()
    assert not set(first.values()) & set(reseeded.values())
    assert not first.keys() & other.keys()


def write_lines(folder):
    folder.mkdir()
    for name in "ab":
        (folder / f"{name}.txt").write_text(f"{name}1\n{name}2\n")
    return lambda place: ml.TextFileDataset(str(place / "*.txt"))


def write_images(folder):
    for name in ("cat/a.png", "dog/b.png"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_bytes(b"not decoded")
    return ml.ImageFolderDataset


@pytest.mark.parametrize("write", [write_lines, write_images])
def test_a_state_fits_moved_files_but_not_renamed_ones(tmp_path, write):
    make = write(tmp_path / "old")
    rows = iter(make(tmp_path / "old"))
    next(rows)
    state, rest = rows.state_dict(), [row[-1].tolist() for row in rows]
    moved = shutil.move(tmp_path / "old", tmp_path / "new")
    (resumed := iter(make(moved))).load_state_dict(state)
    assert [row[-1].tolist() for row in resumed] == rest
    file = next(moved.rglob("b.*"))
    file.rename(file.with_stem("c"))
    with pytest.raises(ValueError, match=r"b\.(txt|png).*c\.(txt|png)"):
        iter(make(moved)).load_state_dict(state)


def test_a_state_refuses_a_file_of_another_size(tmp_path):
    make = write_lines(folder := tmp_path / "lines")
    state = iter(make(folder)).state_dict()
    (folder / "a.txt").write_text("longer\nlines\n")
    with pytest.raises(ValueError, match=r"12 bytes.*19 bytes"):
        iter(make(folder)).load_state_dict(state)


IN_A_WORKER = """
    import json, sys
    import torch
    import mploader as ml

    class Wrapped(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows = ml.NumpySlicesDataset({"n": range(40)})

        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return (int(n) for i, (n,) in enumerate(self.rows) if i % 2 == worker.id)

    if __name__ == "__main__":
        found = []
        for kind, options in [
            (ml.DataLoader, {}),
            (ml.DataLoader, {"persistent_workers": True}),
            (ml.DataLoader, {"multiprocessing_context": "spawn"}),
            (torch.utils.data.DataLoader, {"multiprocessing_context": "fork"}),
        ]:
            loader = kind(Wrapped(), batch_size=None, num_workers=2, **options)
            found.append([list(loader) for _ in range(2)])
        print(json.dumps(found))
"""


def test_a_pipeline_in_a_loaders_workers_has_one_new_order_in_each_epoch(run_script):
    pytest.importorskip("torch")
    for first, second in json.loads(run_script(IN_A_WORKER)):
        assert sorted(first) == sorted(second) == list(range(40))
        assert first != second


TWO_RANKS = """
    import json, os, sys
    import torch, torch.distributed as dist
    import mploader as ml

    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
    ml.config.set_num_parallel_workers(0)
    gradient = torch.zeros(1)  # kept, or torch 2.6 can hang as it frees one and ends the group

    def pipeline(count):
        return ml.NumpySlicesDataset({"n": range(count)}).shard().batch(5)

    def epoch(rows, steps=None, trains=True):
        seen = []
        for step, (n,) in enumerate(rows, 1):
            seen += n.tolist()
            if trains:
                dist.all_reduce(gradient)
            if step == steps:
                break
        return seen

    found = {}
    rows = pipeline(100)
    if rank == 0:
        next(iter(rows))
    found["looked at"] = [epoch(rows), epoch(rows)]
    rows = pipeline(110)
    found["left early"] = [epoch(rows, 5), epoch(rows, 5), epoch(rows, 5, False), epoch(rows)]
    rows = pipeline(120)
    if rank == 0:
        epoch(rows, trains=False)
    dist.barrier()
    try:
        iter(rows).__next__()
    except RuntimeError as error:
        found["error"] = str(error)
    dist.barrier()

    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(ml.DataLoader(pipeline(130)))
    found["accelerate"] = [epoch(prepared), epoch(prepared)]
    print(json.dumps(found))
    dist.destroy_process_group()
"""


def test_ranks_agree_on_the_epoch_or_fail(script, tmp_path):
    pytest.importorskip("accelerate")
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(os.getpid() % 60_000)}
    job |= {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [script(TWO_RANKS, tmp_path, env=job | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    outputs = [rank.communicate(timeout=150) for rank in ranks]
    assert all(rank.returncode == 0 for rank in ranks), outputs
    first, second = (json.loads(out.splitlines()[-1]) for out, _ in outputs)
    assert "Call set_epoch" in first.pop("error", "") + second.pop("error", "")
    for (name, epochs), count in zip(first.items(), (100, 110, 130), strict=True):
        assert len({tuple(epoch[:5]) for epoch in epochs}) == len(epochs), name
        assert not any(set(a) & set(b) for a, b in zip(epochs, second[name], strict=True)), name
        assert sorted(epochs[-1] + second[name][-1]) == list(range(count)), name


class TestAPipelineInALoader:
    @pytest.fixture(autouse=True)
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.mark.parametrize(
        "make", [numbers, lambda: numbers().batch(9), lambda: numbers(shuffle=False).shuffle(9)]
    )
    def test_shuffle_false_gives_the_sources_order(self, make):
        rows = make()
        assert ids(ml.DataLoader(rows, shuffle=False)) == list(range(500))
        assert ids(rows) != list(range(500))

    def test_shuffle_false_refuses_a_sampler_that_draws(self):
        with pytest.raises(ValueError, match="draws rows at random"):
            ml.DataLoader(numbers(sampler=ml.RandomSampler(True)), shuffle=False)

    def test_shuffle_true_mixes_the_parts_of_a_concat(self):
        both = numbers() + numbers().map(lambda n: n + 500)
        assert max(ids(ml.DataLoader(both, 50, shuffle=True))[:50]) >= 500
        with pytest.raises(ValueError, match="shuffle in the pipeline"):
            ml.DataLoader(both.batch(50), shuffle=True)

    def test_it_follows_torchs_seed(self, torch):
        def epochs(seed, loader=None):
            torch.manual_seed(seed)
            loader = loader or ml.DataLoader(numbers(), 50, shuffle=True)
            return ids(loader), ids(loader)

        first, kept = epochs(1), ml.DataLoader(numbers(), 50, shuffle=True)
        assert first[0] != first[1]
        assert epochs(1) == first != epochs(2)
        assert epochs(1, kept) == epochs(1, kept) == first

    def test_two_loaders_have_their_own_orders(self, torch):
        torch.manual_seed(0)
        pairs = zip(ml.DataLoader(numbers(), 50), ml.DataLoader(numbers(), 50), strict=True)
        assert not any(torch.equal(a, b) for (a,), (b,) in pairs)

    def test_accelerates_skipping_loader_passes_on_the_epoch(self):
        accelerate = pytest.importorskip("accelerate")
        ml.config.set_seed(0)
        loader = ml.DataLoader(numbers(), 50)
        second = [ids(loader) for _ in range(2)][1]
        resumed = accelerate.skip_first_batches(ml.DataLoader(numbers(), 50), 3)
        resumed.set_epoch(1)
        assert ids(resumed) == second[150:]


def test_an_endless_repeat_within_another_has_new_epochs():
    rows = numbers().repeat().take(10).repeat().take(10)
    assert ids(rows) != ids(rows)


def test_a_rank_with_nothing_to_repeat_says_so():
    odd = numbers(8, shuffle=False, num_parallel_workers=0).shard(2, 0).filter(lambda n: n % 2)
    with pytest.raises(ValueError, match="no rows to repeat"):
        list(odd.repeat().take(5))


def test_no_draw_comes_again_after_a_cache_of_several_passes():
    kept = ml.GeneratorDataset(lambda: iter(range(4)), "n").repeat(2).take(8).cache()
    drawn = kept.map(lambda _: np.random.rand(), num_parallel_workers=0)
    assert len({float(draw) for _ in range(3) for (draw,) in drawn}) == 24
