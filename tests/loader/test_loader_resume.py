"""Every resumed run is compared with an unbroken one, on torch's own loader unless it repairs."""

import io
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import workers_alive
from torch.utils import data

import mploader
from mploader import DataLoader
from mploader.loader.rng_state import DatasetState

pytestmark = pytest.mark.filterwarnings("ignore")
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
each_workers = pytest.mark.parametrize("workers", WORKERS, ids=["inline", "workers", "persistent"])


def noisy(number):
    draws = random.gauss(0, 1), np.random.standard_normal(), torch.rand(()).item()
    return torch.tensor([number, *draws], dtype=torch.float64)


class Noisy(data.Dataset):
    def __init__(self, length=10):
        self.length, self.read, self.rng = length, [], np.random.default_rng(1)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return noisy(index + self.rng.random() / 2)


def share(length):
    """Uneven, so that one worker ends long before the other."""
    info = data.get_worker_info()
    return list(range(length) if not info else range(2, length) if info.id else range(2))


class Stream(data.IterableDataset):
    def __iter__(self):
        numbers = share(10)
        random.shuffle(numbers)
        return map(noisy, numbers)


class Positioned(data.IterableDataset):
    """Goes on from its position, so that a replay would be noticed."""

    def __init__(self):
        self.position, self.read = 0, []

    def __iter__(self):
        for number in share(10)[self.position :]:
            self.position += 1
            self.read.append(number)
            yield noisy(number)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class WithCursor(data.IterableDataset):
    class Cursor:
        def __init__(self, read):
            self.left, self.read = share(10), read

        def __next__(self):
            if not self.left:
                raise StopIteration
            self.read.append(self.left.pop())
            return noisy(self.read[-1])

        def state_dict(self):
            return {"left": self.left}

        def load_state_dict(self, state):
            self.left = state["left"]

    def __init__(self):
        self.read = []

    def __iter__(self):
        return self.Cursor(self.read)


class Rotating(data.Sampler):
    def __init__(self):
        self.position = self.turn = 0

    def __iter__(self):
        while self.position < 10:
            self.position += 1
            yield (self.position + self.turn) % 10
        self.position, self.turn = 0, self.turn + 3

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def train(loader, epochs, save=lambda *where: None):
    """Each batch, with the epoch's number and a draw such as dropout makes."""
    seen = []
    for epoch in epochs:
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            seen.append((epoch, batch.tolist(), torch.rand(()).item()))
            save(len(seen))
        save(len(seen))
    return seen


CASES = {
    "shuffled": lambda: {"dataset": Noisy(), "shuffle": True},
    "generator": lambda: {
        "dataset": Noisy(9),
        "shuffle": True,
        "generator": torch.Generator().manual_seed(torch.initial_seed()),
    },
    "distributed": lambda: {
        "dataset": Noisy(20),
        "sampler": data.DistributedSampler(range(20), 2, 1),
    },
    "stateful sampler": lambda: {"dataset": Noisy(), "sampler": Rotating()},
    "stream": lambda: {"dataset": Stream()},
    "stateful stream": lambda: {"dataset": Positioned()},
    "stateful iterator": lambda: {"dataset": WithCursor()},
}


def check_resuming(case, workers, **ours):
    def make(kind, seed, **more):
        seed_all(seed)
        return kind(**CASES[case](), batch_size=3, **workers, **more)

    ours.setdefault("repair", False)
    expected = train(make(DataLoader if ours["repair"] else data.DataLoader, 0), range(3))
    loader = make(DataLoader, 0, **ours)
    states = [(0, loader.state_dict())]
    assert train(loader, range(3), lambda n: states.append((n, loader.state_dict()))) == expected
    steps = len(expected) // 3
    # Before any batch, inside the second epoch, after its last batch, and after its loop.
    chosen = [states[at] for at in (0, steps + 4, 2 * steps + 1, 2 * steps + 2)]
    for done, state in chosen if workers else states[:-2]:
        resumed = make(DataLoader, 99, **ours)
        resumed.load_state_dict(through_a_file(state))
        assert resumed.state_dict() == state
        random.random(), torch.rand(3)  # as building a model does
        assert train(resumed, range(expected[done][0], 3)) == expected[done:], done


@each_workers
@pytest.mark.parametrize("case", CASES)
def test_the_rest_equals_an_unbroken_run(case, workers):
    check_resuming(case, workers)


@pytest.mark.parametrize("workers", [{"num_workers": 1}, *WORKERS[1:]], ids=str)
def test_reseeded_generators_resume_too(workers):
    check_resuming("shuffled", workers, repair=True)


@pytest.mark.parametrize("workers", WORKERS[::2], ids=["inline", "persistent"])
@pytest.mark.parametrize("case", ["generator", "stream"])
def test_a_batch_on_its_way_to_the_device_is_not_counted(case, workers):
    check_resuming(case, workers, device="cpu")


def after(loader, count):
    batches = iter(loader)
    for _ in range(count):
        next(batches)
    return through_a_file(loader.state_dict()), batches


def lists(batches):
    return [batch.tolist() for batch in batches]


def numbers(batches):
    return [int(row[0]) for batch in batches for row in batch]


@pytest.mark.parametrize("kind", [Noisy, Positioned, WithCursor])
def test_skipped_samples_are_not_read(kind):
    state, _ = after(DataLoader(kind(), 3), 2)
    loader = DataLoader(dataset := kind(), 3)
    loader.load_state_dict(state)
    assert numbers(loader) == dataset.read
    assert len(dataset.read) == 4


@pytest.mark.parametrize("kind", [Noisy, Stream])
def test_a_resumed_run_can_be_resumed_after_an_abandoned_epoch(kind):
    loader = DataLoader(kind(), 2, **WORKERS[2])
    after(loader, 1)
    state, batches = after(loader, 1)
    expected = lists(batches)[1:] + lists(loader)
    loader.load_state_dict(state)
    state, _ = after(loader, 1)
    loader.load_state_dict(state)
    assert lists(loader) + lists(loader) == expected


@pytest.mark.parametrize(("before", "now"), [(2, 0), (0, 2), (2, 1)])
def test_other_workers_get_the_same_remaining_samples(before, now):
    state, batches = after(DataLoader(Noisy(), 2, True, num_workers=before), 2)
    loader = DataLoader(Noisy(), 2, True, num_workers=now)
    loader.load_state_dict(state)
    assert numbers(loader) == numbers(batches)


class Gated(Noisy):
    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def __getitem__(self, index):
        if index == 0:
            assert self.gate.wait(30)
        return super().__getitem__(index)


def test_batches_out_of_order_are_neither_lost_nor_repeated():
    dataset = Gated(torch.multiprocessing.Event())
    loader = DataLoader(dataset, num_workers=2, in_order=False)
    batches = iter(loader)
    seen = numbers([next(batches), next(batches)])
    state = loader.state_dict()
    dataset.gate.set()
    loader.load_state_dict(state)
    assert 0 not in seen
    assert sorted(seen + numbers(loader)) == list(range(10))


def test_another_ranks_state_keeps_this_ranks_shard_and_generators():
    def make(rank):
        return DataLoader(Noisy(20), 2, sampler=data.DistributedSampler(range(20), 2, rank))

    first, second, resumed = make(0), make(1), make(1)
    first.sampler.set_epoch(4)
    second.sampler.set_epoch(4)
    state, expected = after(first, 2)[0], numbers(second)[4:]
    torch.manual_seed(5)
    with mock.patch("mploader.loader.resume.rank", lambda: 1):
        resumed.load_state_dict(state)
    assert numbers(resumed) == expected
    assert torch.initial_seed() == 5


def test_a_second_loader_does_not_rewind_the_generators():
    def make():
        return DataLoader(Noisy(), 2, True), DataLoader(Noisy(), 2)

    training, validation = make()
    state, batches = after(training, 2)
    other = validation.state_dict()
    expected = [lists(each) for each in (batches, validation, training)]
    training, validation = make()
    training.load_state_dict(state)
    validation.load_state_dict(other)
    assert [lists(each) for each in (training, validation, training)] == expected


def test_asking_starts_no_worker_and_gives_a_small_fresh_dict():
    before = workers_alive()
    loader = DataLoader(Noisy(10**5), 2, True, num_workers=2)
    state = loader.state_dict()
    assert workers_alive() == before
    state.clear()
    assert loader.state_dict()
    torch.save(after(loader, 3)[0], file := io.BytesIO())
    assert file.tell() < 100_000


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("random", lambda: random.gauss(0, 1)),
        ("random", lambda: random.getrandbits(32 * 624)),
        ("numpy", np.random.standard_normal),
        ("numpy", lambda: np.random.rand(312)),
        ("torch", lambda: torch.randn(1)),
        ("torch", lambda: torch.randn(1, dtype=torch.float64)),
        ("torch", lambda: torch.rand(624)),
    ],
)
def test_only_what_has_moved_travels(name, draw):
    """Also a spare normal deviate, and a whole turn that ends at the same position."""
    dataset_state = DatasetState(range(3))
    dataset_state.start()
    for _ in range(3):
        assert dataset_state.moved() is None
        draw()
        assert list(dataset_state.moved()) == [name]


def test_a_failing_state_dict_of_the_dataset_falls_back_to_replay():
    class Unsure(Stream):
        def state_dict(self):
            raise NotImplementedError

        load_state_dict = None

    loader = DataLoader(Unsure(), 2, num_workers=1)
    state, batches = after(loader, 0)
    expected = lists(batches)
    loader.load_state_dict(state)
    assert lists(loader) == expected


@pytest.mark.parametrize(
    ("saved", "loader", "message"),
    [
        (DataLoader(Noisy()), DataLoader(Noisy(11)), "length was 10, and is now 11"),
        (DataLoader(Noisy(), 2), DataLoader(Noisy(), 5), "batch_size was 2, and is now 5"),
        (DataLoader(Noisy()), DataLoader(Noisy(), shuffle=True), "RandomSampler"),
        (DataLoader(Stream()), DataLoader(Stream(), num_workers=2), "num_workers was 0"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(saved, loader, message):
    state, _ = after(saved, 1)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    with pytest.raises(ValueError, match="version 3"):
        saved.load_state_dict(state | {"mploader_loader_state": 3})
    with pytest.raises(ValueError, match="not the state"):
        saved.load_state_dict({"epoch": 1})


@pytest.mark.parametrize(
    "options",
    [{}, {"device": "cpu"}, {"collate_fn": data.default_collate, "drop_last": True}],
    ids=["plain", "device", "collated"],
)
def test_a_pipeline_uses_its_own_state(options):
    def make():
        return DataLoader(mploader.NumpySlicesDataset({"n": range(10)}).shuffle(10), 3, **options)

    loader, seen, states = make(), [], []
    for _ in range(3):
        for (batch,) in loader:
            seen.append(batch.tolist())
            states.append((len(seen), loader.state_dict()))
        states.append((len(seen), loader.state_dict()))
    for done, state in states[: len(loader) + 2]:
        resumed = make()
        resumed.load_state_dict(through_a_file(state))
        assert resumed.state_dict() == state
        rest = [batch.tolist() for (batch,) in resumed]
        assert len(rest) == len(loader) - done % len(loader)
        rest += [batch.tolist() for (batch,) in resumed]
        assert rest == seen[done : done + len(rest)]


@pytest.fixture
def framework():
    with mock.patch.dict(os.environ):  # the frameworks leave their settings there
        yield
    mploader.uninstall()
    assert not hasattr(data.DataLoader, "state_dict")


@pytest.mark.parametrize(
    ("case", "workers"), [("generator", 0), ("distributed", 2), ("stream", 0), ("stream", 2)]
)
def test_lightnings_checkpoints(case, workers, tmp_path, framework):
    lightning = pytest.importorskip("lightning")
    Checkpoint = lightning.pytorch.callbacks.ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(4, 1), []

        def training_step(self, batch):
            self.seen.append((self.current_epoch, batch.tolist()))
            return self.layer(batch.float()).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(seed, callbacks=(), path=None):
        seed_all(seed)
        model = Model()
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            logger=False,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = DataLoader(**CASES[case](), batch_size=3, num_workers=workers)
        trainer.fit(model, loader, ckpt_path=path, weights_only=True)
        return model.seen

    each_step = Checkpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    expected = fit(0, [each_step, Checkpoint(tmp_path, "{epoch}", save_top_k=-1)])
    steps = len(expected) // 3
    assert fit(9, path=tmp_path / "epoch=0.ckpt") == expected[steps:]
    for done in (2, steps + 1):
        assert fit(9, path=tmp_path / f"step={done}.ckpt") == expected[done:]
    if case != "stream":
        assert fit(9, path=tmp_path / f"step={steps}.ckpt") == expected[steps:]


@pytest.mark.parametrize(("case", "workers"), [("shuffled", 0), ("shuffled", 2), ("stream", 2)])
def test_accelerates_checkpoints(case, workers, tmp_path, framework):
    accelerate = pytest.importorskip("accelerate")
    mploader.install()

    def prepare(seed):
        seed_all(seed)
        accelerator = accelerate.Accelerator(cpu=True)
        loader = accelerator.prepare(DataLoader(**CASES[case](), batch_size=3, num_workers=workers))
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    accelerator, loader = prepare(0)
    expected = train(loader, range(3), lambda done: accelerator.save_state(tmp_path / str(done)))
    for done in (1, 3, 4, 6):
        accelerator, loader = prepare(9)
        accelerator.load_state(tmp_path / str(done))
        assert train(loader, range(expected[done][0], 3)) == expected[done:], done


class Counting:
    """Each epoch begins at 0, whatever state was loaded."""

    place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class OwnIterator(Counting, data.IterableDataset):
    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place == 10:
            raise StopIteration
        self.place += 1
        return self.place - 1


class LateRewinder(Counting, data.IterableDataset):
    def __iter__(self):
        for self.place in range(1, 11):
            yield self.place - 1


@pytest.mark.parametrize("kind", [OwnIterator, LateRewinder])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("role", ["stream", "sampler", "sampler of batches"])
def test_what_rewinds_when_it_is_opened_resumes_at_its_place(kind, workers, role):
    def make():
        if role == "stream":
            return DataLoader(kind(), None, num_workers=workers)
        size = None if role == "sampler" else 1
        return DataLoader(
            range(10), size, sampler=kind(), drop_last=bool(size), num_workers=workers
        )

    state, _ = after(make(), 7)
    resumed = make()
    resumed.load_state_dict(state)
    assert [list(map(int, resumed)) for _ in range(2)] == [[7, 8, 9], list(range(10))]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_gives_another_order_on_resuming_is_refused(workers):
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000))

    loader = DataLoader(range(1000), 8, sampler=Unseeded(), num_workers=workers)
    loader.load_state_dict(after(loader, 2)[0])
    with pytest.raises(ValueError, match="does not give the order"):
        iter(loader)


def test_accelerates_count_of_epochs_is_resumed(tmp_path, framework):
    accelerate = pytest.importorskip("accelerate")
    mploader.install()

    def prepare():
        options = accelerate.DataLoaderConfiguration(use_seedable_sampler=True, data_seed=1)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=options)
        loader = accelerator.prepare(data.DataLoader(range(12), 3, True))
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    accelerator, loader = prepare()
    expected = train(loader, range(4), lambda done: accelerator.save_state(tmp_path / str(done)))
    for done in (8, 9):
        accelerator, loader = prepare()
        accelerator.load_state(tmp_path / str(done))
        assert train(loader, range(2, 4)) == expected[done:], done


def test_a_generator_that_worker_init_fn_makes_is_resumed():
    def give_one(worker):
        data.get_worker_info().dataset.rng = np.random.default_rng(worker + 5)

    loader = DataLoader(Noisy(), 2, num_workers=2, worker_init_fn=give_one)
    state, batches = after(loader, 2)
    expected = lists(batches)
    loader.load_state_dict(state)
    assert lists(loader) == expected
