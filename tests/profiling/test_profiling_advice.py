"""What the profiler counts, and whether its advice fits the cause."""

import io
import os
import time
import warnings

import numpy as np
import pytest

import mploader as ml
from mploader import config, profiling
from mploader.profiling import advice, trials
from mploader.profiling.measure import Loop, measure, profile
from mploader.workers import spans
from mploader.workers.platform import scheduling

torch = pytest.importorskip("torch")
cases = pytest.importorskip("profiling_cases")
data = torch.utils.data


def changes(figures):
    return " | ".join(piece["change"] for piece in figures["advice"])


def recorded_s(result, prefix):
    stages = (stage for record in result.records for stage in record.stages.items())
    return sum(seconds for (_, name), seconds in stages if name.startswith(prefix))


class Busy(data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index % 8 == 0:
            time.sleep(1e-4)  # as a lock or a page fault would
        end = time.thread_time() + 0.005
        while time.thread_time() < end:
            pass
        return index


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize("has_schedstat", [True, False])
def test_waiting_for_a_cpu_is_not_sleep(monkeypatch, has_schedstat):
    if not has_schedstat:
        monkeypatch.setattr(scheduling, "_SCHEDSTAT", os.path.join(os.devnull, "absent"))
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        with warnings.catch_warnings(action="ignore"):
            figures = profile(ml.DataLoader(Busy(), 8, num_workers=3), Loop(epochs=1)).figures
    finally:
        os.sched_setaffinity(0, cpus)
    assert figures["asleep_share"] < 0.3 < figures["cpu_wait_share"]
    assert "free CPU" in figures["reason"]
    assert "storage" not in changes(figures) and "num_workers" not in changes(figures)


class SlowFile(io.FileIO):
    """A JPEG whose header is at hand, and whose pixels are on slow storage."""

    delay_s = 0.0

    def read(self, size):
        time.sleep(self.delay_s)
        return super().read(size)


class Photos(data.Dataset):
    def __init__(self, path, decode):
        self.path, self.decode = path, decode

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.decode(self.path).shape


@pytest.fixture
def jpeg(tmp_path):
    from PIL import Image

    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(noise).save(path := str(tmp_path / "a.jpg"))
    return path


def test_decoding_is_told_from_the_reading_that_happens_inside_it(jpeg):
    from PIL import Image, ImageFile

    def decode(path):
        with SlowFile(path) as file:
            image = Image.open(file)
            file.delay_s = 0.02
            return np.asarray(image)

    load = ImageFile.ImageFile.load
    result = profile(data.DataLoader(Photos(jpeg, decode), 2), Loop(epochs=1))
    assert recorded_s(result, "decoding (Pillow)") > 0
    assert recorded_s(result, "reading") >= 4 * 0.015
    assert ImageFile.ImageFile.load is load


@pytest.mark.parametrize("library", ["OpenCV", "torchvision"])
def test_other_decoders_have_their_stage_and_a_pipeline_is_advised(jpeg, library, monkeypatch):
    import cv2
    from torchvision.io import decode_image

    monkeypatch.setattr(advice, "WORTH_SAYING", 0)
    decode = decode_image if library == "torchvision" else lambda path: cv2.imread(path)
    result = profile(ml.DataLoader(Photos(jpeg, decode), 2), Loop(epochs=2))
    assert recorded_s(result, f"decoding ({library})") > 0
    assert "ReadFile" in changes(result.figures) and "fuse" not in changes(result.figures)
    assert result.figures["image_kernels"].startswith("off, because ")


class Augmented(data.Dataset):
    def __init__(self, path):
        steps = cases.transforms
        sometimes = steps.RandomApply([steps.RandomHorizontalFlip()])
        chain = [steps.RandomResizedCrop(16), sometimes, steps.ToTensor(), torch.clone]
        self.path, self.transform = path, steps.Compose(chain)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        from PIL import Image

        return self.transform(Image.open(self.path).convert("RGB"))


def test_the_image_kernels_stay_on_under_the_probes_and_give_the_same_batches(jpeg):
    def epoch(loader):
        torch.manual_seed(0)
        return torch.cat(list(loader))

    dataset = Augmented(jpeg)
    with profiling.record() as recording:
        probed = epoch(ml.DataLoader(dataset, 2, fuse=True))
    assert torch.equal(probed, epoch(ml.DataLoader(dataset, 2, fuse=True)))
    (figures,) = recording.stats()
    names = {stage["name"] for stage in figures["stages"]}
    assert {"RandomResizedCrop + RandomHorizontalFlip + ToTensor, fused", "clone"} <= names
    assert "decoding (mploader)" in names and "decoding (Pillow)" in names  # the headers
    assert figures["image_kernels"] == "on"


def test_cheap_calls_for_each_sample_are_to_be_batched(monkeypatch):
    class Numbers(data.Dataset):
        def __len__(self):
            return 4000

        def __getitem__(self, index):
            return sum(range(500))

    def double(value):
        return value * 2

    monkeypatch.setattr(advice, "_CHEAP_CALL_S", 1.0)  # however busy the machine is
    loader = ml.DataLoader(Numbers(), 100)
    assert "__getitems__" in changes(profile(loader, Loop(epochs=1)).figures)
    config.set_executor("inline")
    rows = ml.NumpySlicesDataset(np.arange(40_000)).map(double).batch(100)
    assert "Call double once for a batch" in changes(profile(rows, Loop(epochs=1)).figures)


def test_a_bound_does_not_hang_on_the_last_few_percent():
    loader = data.DataLoader(cases.Files(8, transform=cases.blur), 2)
    bounds = {a["change"]: a["speedup"] for a in profile(loader, Loop(epochs=1)).figures["advice"]}
    assert 1 < bounds["Speed up blur"] <= advice.LARGEST_BOUND


def test_each_kind_of_trial_runs_the_changed_loader_and_useless_advice_goes(monkeypatch):
    from mploader.loader.epoch_progress import fuses

    def trial(loader, loop, workers):
        ours = type(iter(loader)).__module__.startswith("mploader")
        assert measure(loader, Loop(epochs=1), with_memory=False).figures["samples"] == 8
        return 1 + ours + 2 * fuses(loader) + 10 * (loader.num_workers - 1)

    monkeypatch.setattr(trials, "trial", trial)
    settings = {"engine": "mploader"}, {"fuse": True}, {"workers": 2}, {"persistent_workers": True}
    pieces = [{"change": "", "speedup": 9, "measured": False, "setting": s} for s in settings]
    loader = data.DataLoader(cases.Files(8), 4, num_workers=1)
    found = trials.measured(loader, pieces, Loop(1), lambda *_: None)
    assert [(*piece["setting"], piece["speedup"]) for piece in found] == [
        ("workers", 11),
        ("fuse", 4),
        ("engine", 2),
    ]


def join(rows):
    return {"values": torch.cat(rows), "total": torch.tensor([len(rows)])}


class Tokens(data.IterableDataset):
    def __iter__(self):
        return iter([torch.ones(100)] * 21)


@pytest.mark.parametrize("kind", [data.DataLoader, ml.DataLoader])
@pytest.mark.parametrize(
    "options",
    [
        {"dataset": [torch.ones(100)] * 21, "batch_size": 8, "num_workers": 1},
        {"dataset": [torch.ones(100)] * 21, "batch_sampler": [[0], list(range(1, 21))]},
        {"dataset": Tokens(), "batch_size": 8},
    ],
)
def test_samples_that_are_joined_are_counted_one_by_one(kind, options):
    loader = kind(collate_fn=join, **options)
    result = profile(loader, Loop(epochs=1))
    assert result.figures["samples"] == 21 and loader.collate_fn is join
    assert recorded_s(result, "collation (join)") > 0


def test_a_pipelines_joined_samples_are_counted_too():
    def joined(tokens, labels, info):
        return np.concatenate(tokens), labels

    rows = ml.NumpySlicesDataset({"tokens": np.ones((21, 100)), "label": np.arange(21)})
    batches = rows.batch(8, per_batch_map=joined, input_columns=["tokens", "label"])
    assert measure(batches, Loop(epochs=1)).figures["samples"] == 21


class Stream:
    """Stands for a CUDA stream, whose clock the test moves."""

    now_ms, done_ms = 0.0, -1.0

    def record_event(self, event):
        event.stream, event.at_ms = self, self.now_ms
        return event


class Event:
    def __init__(self, enable_timing=False):
        assert enable_timing

    def query(self):
        return self.at_ms <= self.stream.done_ms

    def elapsed_time(self, end_event):
        assert self.query() and end_event.query()  # CUDA refuses otherwise
        return end_event.at_ms - self.at_ms


def test_the_device_copy_is_timed_by_its_events_once_they_have_passed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Event", Event)
    stream = Stream()
    with profiling.record() as recording:
        for copy_ms in (30, 50):
            with spans.listener.on_device(spans.DEVICE_COPY, stream):
                stream.now_ms += copy_ms
        assert recording.records() == []
        stream.done_ms = stream.now_ms
    first, second = recording.records()
    assert [first.stages, second.stages] == [{spans.DEVICE_COPY: 0.03}, {spans.DEVICE_COPY: 0.05}]
    assert second.start >= first.end


def test_a_saturated_bus_is_the_bottleneck(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Event", Event)
    stream = Stream()

    class Copied:
        def __iter__(self):
            for number in range(4):
                with spans.listener.on_device(spans.DEVICE_COPY, stream):
                    began = time.perf_counter()
                    time.sleep(0.05)
                    stream.now_ms += (time.perf_counter() - began) * 1e3
                    stream.done_ms = stream.now_ms
                with spans.span(spans.COLLATION):
                    batch = [number]
                yield batch

    monkeypatch.setattr("mploader.profiling.diagnosis._DEVICE_SATURATED", 0.1)
    figures = profile(Copied(), Loop(epochs=1)).figures
    assert (figures["bottleneck"], figures["stages"][0]["where"]) == ("device copy", "device")
    assert "uint8" in changes(figures) and figures["workers"] == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_copy_is_timed_on_the_gpu():
    rows = ml.NumpySlicesDataset(np.zeros((64, 1 << 18), np.float32)).batch(8)
    stages = profile(rows, Loop(epochs=2, device="cuda")).figures["stages"]
    assert [stage["name"] for stage in stages if stage["where"] == "device"] == ["device copy"]
