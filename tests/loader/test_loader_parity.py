import random
from functools import partial

import numpy as np
import pytest
import torch
from loader_cases import LARGE, SAMPLES, Made, MadeTogether, Stream, assert_same, transcript
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map

from mploader import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def check(make_dataset, make_options=None, stops=(None, None), **options):
    make_options = make_options or (lambda: options)
    theirs = transcript(data.DataLoader, make_dataset, make_options, stops)
    assert_same(transcript(DataLoader, make_dataset, make_options, stops), theirs)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_sample_structure_collates_as_in_torch(name):
    check(lambda: Made(SAMPLES[name]), batch_size=4, shuffle=True)
    check(lambda: Stream(SAMPLES[name]), batch_size=4)
    if name != "mappings":  # a proxy does not pickle, and torch then hangs
        check(lambda: Made(SAMPLES[name], 10), None, [None], batch_size=4, num_workers=1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("odd", [np.asarray, np.asfortranarray, np.float64, np.transpose])
def test_batches_too_large_for_the_cache_collate_as_in_torch(workers, odd):
    table = np.random.default_rng(0).random((9, 1024, 1025), np.float32)
    samples = [*table[:5], odd(table[5]), *table[6:]]
    check(lambda: samples, None, [None], batch_size=4, num_workers=workers)


def reseed(worker):
    np.random.seed(torch.initial_seed() % 1000 + worker)


def with_extras(samples):
    return {"batch": data.default_collate(samples), "draw": torch.rand(2), "count": len(samples)}


def generated_options(seed, is_stream):
    pick = random.Random(seed).choice
    options = {"num_workers": pick([0, 0, 1, 2, 3]), "batch_size": pick([1, 4, 5, 23, 40, None])}
    options["generator"] = generator = pick([None, torch.Generator().manual_seed(seed)])
    if options["batch_size"]:
        options |= {"drop_last": pick([False, True]), "collate_fn": pick([None, None, with_extras])}
    if options["num_workers"]:
        options["persistent_workers"] = pick([False, True])
        options["prefetch_factor"] = pick([None, 1, 3])
        options["worker_init_fn"] = pick([None, reseed])
    if is_stream:
        return options
    sampler = pick(
        [
            None,
            None,
            data.RandomSampler(range(23), num_samples=pick([9, 46, 50]), generator=generator),
            data.RandomSampler(range(23), True, 35, generator),
            data.WeightedRandomSampler(range(1, 24), 20, generator=generator),
            data.SubsetRandomSampler([3, 1, 4, 15, 9, 2], generator),
        ]
    )
    if sampler is None:
        return options | {"shuffle": pick([False, True, True])}
    if options["batch_size"] and pick([False, True]):
        sizes = options.pop("batch_size"), options.pop("drop_last")
        return options | {"batch_sampler": data.BatchSampler(sampler, *sizes)}
    return options | {"sampler": sampler}


@pytest.mark.parametrize("seed", range(32))
def test_generated_combinations_of_arguments_give_torchs_batches_and_draws(seed):
    pick = random.Random(-seed).choice
    make = SAMPLES[pick(["pair", "large array", "large tensor", "nested", "large view"])]
    shapes = [Made, Made, MadeTogether, Stream, lambda m: data.Subset(Made(m, 50), range(2, 48, 2))]
    dataset = pick(shapes)(make)
    is_stream = isinstance(dataset, Stream)
    # How far a stream's workers get after a break depends on timing, in torch too.
    stops = (None, None) if is_stream else (pick([None, 2]), None)
    check(lambda: dataset, partial(generated_options, seed, is_stream), stops)


def table():
    return torch.rand(23, 3000)


IN_MEMORY = {
    "tensors": lambda: data.TensorDataset(table(), torch.arange(23), table().bfloat16()),
    "strided": lambda: data.TensorDataset(torch.rand(5, 23).T, table()[:, ::2], table()[:, 0]),
    "channels last": lambda: torch.rand(23, 3, 9, 9).contiguous(memory_format=torch.channels_last),
    "with grad": lambda: data.TensorDataset(table().requires_grad_()),
    "array": lambda: table().numpy(),
    "fortran": lambda: np.asfortranarray(table().numpy()),
    "vector": lambda: np.arange(23, dtype=np.int16),
    "split": lambda: data.random_split(data.TensorDataset(table()), [15, 8])[0],
    "subsets": lambda: data.Subset(data.Subset(table(), torch.randperm(23)), np.arange(-9, 9)),
    "negative": lambda: data.Subset(table().numpy(), [-1, 3, -23, 5, 7]),
    "outside": lambda: data.Subset(table().numpy(), [1, 2, 3, 4, 23]),
    "stacked": lambda: data.StackDataset(a=table(), b=list(range(23))),
    "joined": lambda: data.TensorDataset(table()) + data.TensorDataset(table()),
}


@pytest.mark.parametrize("name", IN_MEMORY)
def test_data_in_memory_is_gathered_as_torch_collates_it(name):
    check(IN_MEMORY[name], batch_size=4, shuffle=True)
    check(IN_MEMORY[name], batch_size=4)


def test_a_tensor_dataset_is_not_read_sample_by_sample_unless_subclassed():
    class Doubled(data.TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    check(lambda: Doubled(table()), batch_size=4)
    check(IN_MEMORY["tensors"], batch_size=4, shuffle=True, num_workers=2)
    with torch.profiler.profile() as profile:
        next(iter(DataLoader(IN_MEMORY["split"](), 8)))
    names = [event.name for event in profile.events()]
    assert names.count("aten::index_select") == 1
    assert "aten::stack" not in names
    assert any(name.startswith("enumerate(DataLoader)") for name in names)


ALIASES = {
    "itself": lambda buffer: buffer,
    "a view": lambda buffer: buffer[:],
    "a tensor over it": torch.from_numpy,
    "through a memoryview": lambda buffer: np.asarray(memoryview(buffer)),
}
TENSOR_ALIASES = {
    "itself": lambda tensor: tensor,
    "a view": lambda tensor: tensor[:],
    "detached": lambda tensor: tensor.detach(),
    "an array over it": lambda tensor: tensor.numpy(),
    "its storage": lambda tensor: torch.empty(0).set_(tensor.untyped_storage()),
}


@pytest.mark.parametrize(
    ("zeros", "alias"),
    [(np.zeros, a) for a in ALIASES.values()] + [(torch.zeros, a) for a in TENSOR_ALIASES.values()],
)
def test_a_reused_buffer_gives_equal_rows_as_in_torch(zeros, alias):
    buffer = zeros(LARGE)

    def refill(index):
        buffer[:] = index
        return alias(buffer), index

    batch, _ = next(iter(DataLoader(Made(refill), 4)))
    assert batch.unique().tolist() == [3]


def test_a_sample_changed_through_its_container_or_storage_is_copied_late():
    kept, storages = [], []

    def make(index):
        for sample in kept:
            sample["x"] += 1
        kept.append({"x": np.zeros(LARGE)})
        return kept[-1]

    def make_tensor(index):
        for storage in storages:
            storage.fill_(0)
        tensor = torch.ones(LARGE)
        storages.append(tensor.untyped_storage())
        return tensor

    assert next(iter(DataLoader(Made(make), 3)))["x"][:, 0, 0, 0].tolist() == [2, 1, 0]
    assert next(iter(DataLoader(Made(make_tensor), 3)))[:, 0, 0, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("kind", [int, torch.Tensor, type(None)])
def test_a_changed_collation_rule_is_followed(monkeypatch, kind):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: len(batch))
    for name in ("large array", "none"):
        check(partial(Made, SAMPLES[name]), batch_size=4)
    check(IN_MEMORY["tensors"], batch_size=4)


def test_a_default_device_is_followed():
    with torch.device("meta"):
        generator = torch.Generator()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "empty", partial(torch.empty, device="cpu"))  # for the seed
            batches = iter(DataLoader([(np.ones(3), 1)], generator=generator))
        assert [column.device.type for column in next(batches)] == ["meta", "meta"]


class Tagged(torch.Tensor):
    pass


def test_a_custom_collate_may_return_any_tensor():
    def unusual(_):
        big = torch.rand(4, 3, 60, 60)
        return [
            big.contiguous(memory_format=torch.channels_last),
            big[:, :, 1:],
            torch.rand(3, 4).T,
            torch.rand(3, 4)[:, 1:],
            torch.arange(3).expand(4, 3),
            big.as_subclass(Tagged),
            big.to(torch.complex64).conj(),
            torch.rand(3, requires_grad=True),
            torch.tensor(True),
            big.half(),
            np.arange(30_000),
            [torch.rand(size) for size in (0, 1, 20_000)],
        ]

    def run(kind):
        torch.manual_seed(0)
        return list(kind(range(4), 2, num_workers=1, collate_fn=unusual))

    ours, theirs = run(DataLoader), run(data.DataLoader)
    assert_same(ours, theirs)
    assert [t.stride() for t in ours[0][:5]] == [t.stride() for t in theirs[0][:5]]
    (sparse,) = DataLoader([0], num_workers=1, collate_fn=lambda _: torch.eye(3).to_sparse())
    assert torch.equal(sparse.to_dense(), torch.eye(3))


@pytest.mark.parametrize("workers", [0, 2])
def test_datapipes_are_seeded_and_sharded_as_in_torch(workers):
    def pipe():
        return data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()

    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    check(pipe, batch_size=3, shuffle=True, **options)


def test_keys_may_be_any_object():
    words = {"a": 1, "b": 2, ("c", 0): 3}
    check(lambda: words, sampler=list(words), batch_size=2, num_workers=1)
    batches = data.BatchSampler(data.RandomSampler(range(23)), 4, False)
    check(IN_MEMORY["tensors"], sampler=batches, batch_size=None)
    check(IN_MEMORY["array"], batch_sampler=torch.arange(8).view(2, 4), num_workers=1)
    check(IN_MEMORY["array"], batch_sampler=[[True, False], [], (1, 2)])
