import collections
import io
import itertools

import numpy as np
import pytest
import torch
from bad_cases import Numbers, chunks, fail_on, image_folder
from loader_cases import assert_same
from torch.utils.data import DistributedSampler, IterableDataset, Subset, SubsetRandomSampler

import mploader as ml
from mploader import DataLoader, config

MODES = ["replace", "skip"]


@pytest.fixture(autouse=True)
def generous_limit(default_settings):
    config.set_error_samples_limit(0.5)


def values(loader):
    return [batch.tolist() for batch in loader]


def flat(loader):
    return np.hstack(values(loader)).tolist()


class Noisy(Numbers):
    def __getitem__(self, index):
        return super().__getitem__(index) + torch.rand(()) / 2


class Together(Numbers):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


class AsOne(Numbers):
    def __getitems__(self, keys):
        return torch.tensor([self[key] for key in keys])


class Large(Numbers):
    def __getitem__(self, index):
        return np.full(20_000, super().__getitem__(index))


class Stream(IterableDataset):
    def __init__(self, length, bad):
        self.length, self.bad = length, bad

    def __iter__(self):
        return map(fail_on(self.bad), range(self.length))


class StatefulStream(Stream):
    place = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.place += 1
        if self.place > self.length:
            self.place = 0
            raise StopIteration
        return fail_on(self.bad)(self.place - 1)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class StatefulSampler(StatefulStream):
    def __len__(self):
        return self.length


@pytest.mark.parametrize("fuse", [False, True])
def test_damaged_jpegs_are_an_error_or_replaced_or_skipped_and_listed(tmp_path, fuse):
    from torchvision import datasets, transforms

    files = image_folder(tmp_path)
    folder = datasets.ImageFolder(tmp_path, transforms.PILToTensor())
    options = {"batch_size": 16, "num_workers": 2, "fuse": fuse}
    with pytest.raises(OSError, match=r"index 13|013/image"):
        list(DataLoader(folder, **options))
    for mode in MODES:
        loader = DataLoader(Subset(folder, range(100)), on_error=mode, **options)
        batches = list(loader)
        kept = [number for number in range(100) if mode == "replace" or number not in (13, 57)]
        for (images, labels), own in zip(batches, chunks(kept, 16), strict=True):
            assert sorted(set(labels.tolist())) == [n for n in own if n not in (13, 57)]
            assert len(labels) == len(own)
            assert torch.equal(images, torch.stack([folder[label][0] for label in labels]))
        assert [(s.index, s.file) for s in loader.bad_samples()] == [(13, files[0]), (57, files[1])]
        assert "truncated" in loader.bad_samples()[0].cause


@pytest.mark.parametrize(
    ("kind", "size"), [(Numbers, 1), (Numbers, 4), (Together, 4), (AsOne, 4), (Large, 4)]
)
def test_every_way_of_reading_gives_the_same_for_any_workers(kind, size):
    bad = {0, 1, 8, 9, 10, 11, 13, 28}
    own = chunks(range(29), size)

    def run(mode, workers):
        collate = (lambda batch: batch) if kind is AsOne else None
        loader = DataLoader(kind(29, bad), size, None, None, None, workers, collate, on_error=mode)
        batches = [batch.reshape(len(batch), -1)[:, -1].tolist() for batch in loader]
        assert [sample.index for sample in loader.bad_samples()] == sorted(bad)
        return batches

    good = [kept for keys in own if (kept := [key for key in keys if key not in bad])]
    refilled = good if kind is AsOne else chunks(list(itertools.chain(*good)), size)
    assert run("skip", 0) == run("skip", 2) == refilled
    batches = run("replace", 0)
    assert batches == run("replace", 2)
    assert list(map(len, batches)) == list(map(len, own))
    for place, number in enumerate(itertools.chain(*batches)):
        assert number not in bad and (number == place or place in bad)


Pair = collections.namedtuple("Pair", "name number")


class Nested(Numbers):
    def __getitem__(self, index):
        n = super().__getitem__(index)
        return {"pair": Pair(str(n), n / 2), "words": ("a", str(n)), "x": np.full((2, 3), n)}, b"b"


@pytest.mark.parametrize("workers", [0, 2])
def test_skipping_gives_torchs_batches_of_the_good_samples_and_resumes_in_any_mode(workers):
    bad = {2, 3, 9}
    good = Subset(Nested(23), [n for n in range(23) if n not in bad])
    expected = list(torch.utils.data.DataLoader(good, 4))
    loader = DataLoader(Nested(23, bad), 4, num_workers=workers, on_error="skip")
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    assert_same(list(batches), expected)
    resumed = DataLoader(Nested(23, bad), 4, on_error="raise")
    resumed.load_state_dict(states[2])
    assert_same(list(resumed), expected[3:])


def test_batches_whose_shapes_differ_are_not_joined():
    class Growing(Numbers):
        def __getitem__(self, index):
            return np.full(index // 3 + 1, super().__getitem__(index))

    batches = values(DataLoader(Growing(6, [1]), 3, on_error="skip"))
    assert batches == [[[0], [2]], [[3, 3], [4, 4], [5, 5]]]


def test_good_samples_are_read_once_and_unbatched_ones_are_covered():
    source = Numbers(12, [5])
    assert len(flat(DataLoader(source, 4, on_error="skip"))) == 11 and source.reads == 12
    assert list(DataLoader(Numbers(4, [2]), None, on_error="skip")) == [0, 1, 3]
    assert list(DataLoader(Numbers(4, [2]), None, on_error="replace")) == [0, 1, 1, 3]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("workers", [0, 2])
def test_without_bad_samples_the_batches_are_torchs(mode, workers):
    def run(kind, **options):
        torch.manual_seed(0)
        loader = kind(Noisy(30), 4, True, num_workers=workers, **options)
        return values(loader), values(loader), torch.rand(())

    assert run(DataLoader, on_error=mode) == run(torch.utils.data.DataLoader)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [1, 3])
def test_ranks_stay_in_step_and_stand_ins_are_the_samplers_own(mode, size):
    bad = {0, 2, 4, 7}
    for rank in range(2):
        sampler = DistributedSampler(range(25), 2, rank, shuffle=False)
        batches = values(DataLoader(Numbers(25, bad), size, sampler=sampler, on_error=mode))
        assert list(map(len, batches)) == list(map(len, chunks(list(sampler), size)))
        assert set(itertools.chain(*batches)) == set(sampler) - bad
    split = SubsetRandomSampler(range(0, 25, 2))
    loader = DataLoader(Numbers(25, bad), size, sampler=split, on_error=mode)
    assert set(flat(loader)) == set(range(0, 25, 2)) - bad
    even = DataLoader(Numbers(25, bad), size, drop_last=True, on_error=mode)
    assert list(map(len, even)) == [size] * len(even)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Stream, StatefulStream])
def test_a_stream_reads_on_so_its_batches_stay_full(kind, workers):
    bad = {0, 4, 5, 10}
    loader = DataLoader(kind(11, bad), 3, num_workers=workers, on_error="skip")
    assert values(loader) == [[1, 2, 3], [6, 7, 8], [9]]
    assert [sample.index for sample in loader.bad_samples()] == sorted(bad)
    loader = DataLoader(kind(11, bad), 3, num_workers=workers, on_error="replace")
    assert values(loader) == [[1, 1, 2], [3, 6, 6], [6, 7, 8], [9, 1]]
    loader = DataLoader(kind(4, {3}), 3, num_workers=workers, on_error="skip")
    assert values(loader) == [[0, 1, 2]] and loader.bad_samples().total == 1


def test_a_generator_that_raises_is_an_error_and_not_a_short_epoch():
    class Generated(IterableDataset):
        def __iter__(self):
            yield from Stream(9, {4})

    with pytest.raises(OSError, match="a generator ends when it raises"):
        list(DataLoader(Generated(), 2, num_workers=1, on_error="skip"))


RESUMED = {
    "shuffled": lambda: {"dataset": Noisy(14, {2, 3, 9, 13}), "shuffle": True},
    "in order": lambda: {"dataset": Noisy(14, {0, 6, 7, 12, 13})},
    "a sampler's state": lambda: {
        "dataset": Noisy(14, {0, 6, 7, 13}),
        "sampler": StatefulSampler(14, ()),
    },
    "stream": lambda: {"dataset": Stream(14, {0, 5, 6, 13})},
    "a stream's state": lambda: {"dataset": StatefulStream(14, {0, 5, 6, 7})},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("size", "workers"), [(1, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("case", RESUMED)
def test_the_rest_equals_an_unbroken_run(case, size, workers, mode):
    def build():
        return DataLoader(**RESUMED[case](), batch_size=size, num_workers=workers, on_error=mode)

    torch.manual_seed(0)
    loader, whole, states = build(), [], []
    for batch in loader:
        whole.append(batch.tolist())
        torch.save(loader.state_dict(), file := io.BytesIO())
        states.append(file.getvalue())
    for done in [2] if workers else range(len(whole)):
        resumed = build()
        resumed.load_state_dict(torch.load(io.BytesIO(states[done]), weights_only=True))
        rest = values(resumed)
        assert rest == whole[done + 1 :] if whole[done + 1 :] else len(rest) > 3


def test_config_reaches_loaders_without_on_error_and_installed_ones():
    loader = DataLoader(Numbers(6, [2]), 3, num_workers=1, persistent_workers=True)
    with pytest.raises(OSError, match="rotten"):
        list(loader)
    config.set_error_samples_mode(config.ErrorSamplesMode.SKIP)
    assert flat(loader) == flat(loader) == [0, 1, 3, 4, 5]
    assert [(sample.index, sample.times) for sample in loader.bad_samples()] == [(2, 2)]
    with pytest.raises(OSError, match="rotten"):
        list(DataLoader(Numbers(6, [2]), on_error="raise"))
    with pytest.raises(ValueError, match="on_error must be one of"):
        DataLoader(Numbers(6), on_error="ignore")
    ml.install()
    try:
        assert flat(torch.utils.data.DataLoader(Numbers(6, [2]), 3)) == [0, 1, 3, 4, 5]
    finally:
        ml.uninstall()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"device": "cpu"}])
def test_a_pipeline_takes_the_loaders_mode_and_keeps_its_own(options):
    rows = ml.GeneratorDataset(Numbers(10, [4]), ["n"], shuffle=False).batch(3)
    loader = DataLoader(rows, on_error="skip", **options)
    batches = iter(loader)
    assert [next(batches)[0].tolist() for _ in range(2)] == [[0, 1, 2], [3, 5, 6]]
    resumed = DataLoader(rows, on_error="skip")
    resumed.load_state_dict(loader.state_dict())
    assert [n.tolist() for (n,) in resumed] == [n.tolist() for (n,) in batches] == [[7, 8, 9]]
    assert loader.bad_samples()[0].index == 4
    with pytest.raises(OSError, match="rotten"):
        list(rows)


@pytest.mark.parametrize("mode", MODES)
def test_limits_and_faults_that_are_not_the_samples(mode):
    config.set_error_samples_limit(0.02)
    assert len(values(DataLoader(Numbers(100, [7, 50]), 10, on_error=mode))) == 10
    for kind in (Numbers, Stream):
        with pytest.raises(OSError, match="3 bad samples are more than 2% of 100"):
            list(DataLoader(kind(100, [7, 50, 80]), 10, num_workers=1, on_error=mode))

    everything = range(10**4)
    for kind, size in [(Numbers, 1), (Numbers, 256), (Stream, 4)]:
        with pytest.raises(OSError, match=r"row \d{1,2} is rotten"):
            list(DataLoader(kind(10**7, everything), size, on_error=mode))
    for error in (MemoryError, KeyboardInterrupt, ImportError):
        with pytest.raises(error):
            list(DataLoader(Numbers(100, [50], error), 8, on_error=mode))
    with pytest.raises(IndexError):
        list(DataLoader(list(range(100)), 8, sampler=range(101), on_error=mode))
    with pytest.raises(RuntimeError, match="equal size"):
        list(DataLoader([torch.zeros(1 + (n == 5)) for n in range(100)], 8, on_error=mode))


def test_samples_that_wait_for_a_full_batch_outlast_an_error_in_the_next():
    class Uneven(Numbers):
        def __getitem__(self, index):
            return np.full(1 + (index == 4), super().__getitem__(index))

    batches = iter(DataLoader(Uneven(9, [1]), 3, on_error="skip"))
    with pytest.raises(RuntimeError, match="equal size"):
        next(batches)
    assert values(batches) == [[[0], [2], [6]], [[7], [8]]]


@pytest.mark.parametrize("mode", MODES)
def test_both_fronts_end_at_a_long_run_of_bad_samples_that_begins_a_batch(mode):
    config.set_error_samples_mode(mode)
    config.set_error_samples_limit(0.5, in_a_row=5)
    source = Numbers(40, range(8, 14))
    for batches in (
        DataLoader(source, 8),
        ml.GeneratorDataset(source, "n", shuffle=False).batch(8),
    ):
        with pytest.raises(OSError, match="5 samples or 3 batches in a row"):
            list(batches)
