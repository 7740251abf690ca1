import copy
import os
import pickle
import time

import numpy as np
import pytest
from cifar_files import write_cifar

import mploader as ml
from mploader import config, profiling, tracing, vision
from mploader.profiling import advice, recorder, sweep
from mploader.profiling.measure import Loop, profile, trial
from mploader.workers import spans

torch = pytest.importorskip("torch")
cases = pytest.importorskip("profiling_cases")
transforms, data = cases.transforms, torch.utils.data
# How long ``blur`` sleeps. A busy machine can only lengthen that, so tests use it as a lower bound.
SLEEP_S = 0.02


def names(figures):
    return {stage["name"] for stage in figures["stages"]}


def recorded_s(result, stage):
    return sum(
        s for each in result.records for (_, name), s in each.stages.items() if name == stage
    )


def slow_rows():
    return ml.NumpySlicesDataset(np.arange(24), num_parallel_workers=2).map(cases.blur).batch(4)


def test_an_iterator_always_knows_its_waits():
    with ml.NumpySlicesDataset(np.arange(1000)).batch(10).create_tuple_iterator() as rows:
        assert (rows.stats()["batches"], rows.stats()["bottleneck"]) == (0, None)
        for _ in range(7):
            next(rows)
        assert rows.stats()["batches"] == 7
        rows.load_state_dict(rows.state_dict())
        assert len(list(rows)) + len(list(rows)) + 7 == rows.stats()["batches"] == 200
    config.set_executor("inline")  # so that no row can be ready before it is asked for
    with slow_rows().create_dict_iterator() as rows:
        list(rows)
        figures = rows.stats()
    assert figures["first_batch_s"] >= 4 * SLEEP_S
    assert figures["epoch_start_s"] == [figures["first_batch_s"]]
    assert "stages" not in figures


def test_in_a_recording_each_iterator_has_its_own_stages():
    with profiling.record() as recording:
        rows, batches = iter(slow_rows()), iter(cases.torch_loader("collate", ml.DataLoader))
        for _ in range(5):
            next(rows), next(batches)
        assert "blur" in names(rows.stats()) and "collation (pad_slowly)" not in names(rows.stats())
        rows.stop(), batches.close()
    tasks = recording.records()
    assert {task.loader for task in tasks} >= {1, 2}
    assert recording.records(2) == [task for task in tasks if task.loader == 2]
    by_name = {figures["loader"].split()[0]: figures for figures in recording.stats()}
    assert [figures["batches"] for figures in by_name.values()] == [5, 5]
    assert "collation (pad_slowly)" in names(by_name["DataLoader"]) - names(
        by_name["NumpySlicesDataset"]
    )


def test_a_recording_leaves_nothing_in_place():
    def probed():
        methods = data.DataLoader.__iter__, cases.Files.__getitem__
        return spans.listener, methods, recorder.path

    before = probed()
    with profiling.record():
        list(cases.torch_loader("none", num_workers=0))
        path = recorder.path
        assert os.stat(path).st_mode & 0o077 == 0
        with pytest.raises(RuntimeError, match="already"):
            profiling.record().start()
    assert probed() == before and not os.path.exists(path)


@pytest.mark.parametrize("how", ["fork", "spawn", "threads", "inline"])
def test_stages_come_back_from_every_executor_and_add_up(how):
    (
        config.set_executor
        if how in ("threads", "inline")
        else config.set_multiprocessing_start_method
    )(how)

    def blur(value):
        time.sleep(SLEEP_S)
        return value

    rows = ml.NumpySlicesDataset(np.arange(24), num_parallel_workers=1).map(blur).batch(4)
    result = profile(rows, Loop(epochs=1))
    assert "blur" in names(result.figures)
    assert recorded_s(result, "blur") >= 24 * SLEEP_S
    in_workers = [s["seconds"] for s in result.figures["stages"] if s["where"] == "workers"]
    assert sum(in_workers) == pytest.approx(result.figures["busy_s"])
    assert len(result.figures["workers"]) == (how != "inline")


def test_work_that_is_put_off_is_named_after_its_transforms(tmp_path):
    write_cifar(tmp_path, {"data_batch_1.bin": 200})
    steps = [vision.RandomCrop(32, 4), vision.Normalize([1, 2, 3], [4, 5, 6])]
    rows = ml.Cifar10Dataset(tmp_path).map(steps, "image").batch(10)
    figures = profile(rows, Loop(epochs=3, device="cpu")).figures
    assert {"RandomCrop + Normalize, fused", "collation", "device copy"} <= names(figures)


def test_a_generator_is_read_in_the_consumer():
    def lines():
        for number in range(20):
            yield cases.blur(number)

    result = profile(ml.GeneratorDataset(lines, ["n"]).batch(2), Loop(epochs=1))
    places = {stage["name"]: stage["where"] for stage in result.figures["stages"]}
    assert places["reading (GeneratorDataset(lines))"] == "consumer"
    assert recorded_s(result, "reading (GeneratorDataset(lines))") >= 20 * SLEEP_S


def test_a_slow_row_is_named_by_its_file_before_and_within_a_flat_map(tmp_path):
    def tokenize(line):
        time.sleep(0.2 * (str(line) == "7"))
        return [int(str(line))] * 2

    def embed(token):
        time.sleep(0.2 * (token == 3))
        return token

    (path := tmp_path / "corpus.txt").write_text("".join(f"{n}\n" for n in range(10)))
    rows = ml.TextFileDataset(path, shuffle=False).map(tokenize)
    rows = rows.flat_map(lambda ids: ml.NumpySlicesDataset({"id": ids}).map(embed)).batch(4)
    figures = profile(rows, Loop(epochs=1)).figures
    slowest = {each["stage"]: each["sample"] for each in reversed(figures["slowest_samples"])}
    assert "line 8" in slowest["tokenize"] and "line 4" in slowest["embed"]
    assert all(str(path) in sample for sample in slowest.values()) and "flat_map" in names(figures)


class Curious(cases.Files):
    def __getitem__(self, index):
        step = self.transform.transforms[0]
        step.p = index % 2
        assert isinstance(step, transforms.RandomHorizontalFlip)
        assert pickle.loads(pickle.dumps(step)).p == copy.deepcopy(step).p == index % 2
        return self.transform(torch.rand(3, 8, 8)), index


@pytest.mark.parametrize("kind", [data.DataLoader, ml.DataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_probes_reach_inside_and_change_no_batch(kind, workers):
    inner = torch.nn.Sequential(transforms.RandomErasing(1.0))
    first = Curious(8, transform=transforms.Compose([transforms.RandomHorizontalFlip(), inner]))
    second = cases.Files(8, transform=lambda image: image + torch.rand(1))
    dataset = data.Subset(data.ConcatDataset([first, second]), range(1, 16))

    def epochs():
        torch.manual_seed(0)
        loader = kind(dataset, 3, True, num_workers=workers)
        return [[part.tolist() for part in batch] for _ in range(3) for batch in loader]

    with profiling.record() as recording:
        probed = epochs()
        assert type(inner[0]) is transforms.RandomErasing
    assert probed == epochs()
    found = names(recording.stats()[0])
    assert {"RandomHorizontalFlip", "RandomErasing", "collation", "reading (Curious)"} <= found
    assert any(name.startswith("lambda at test_profiling_recording.py:") for name in found)


def test_spawned_torch_workers_are_probed():
    loader = cases.torch_loader("transform", num_workers=1, multiprocessing_context="spawn")
    assert recorded_s(profile(loader, Loop(epochs=1)), "blur") >= len(loader.dataset) * SLEEP_S


def test_fusion_is_advised_and_survives_the_probes(tmp_path, monkeypatch):
    from PIL import Image
    from torchvision.datasets import ImageFolder

    # Advice is given whatever share of the time it would save.
    monkeypatch.setattr(advice, "WORTH_SAYING", 0)
    monkeypatch.setattr(tracing, "KEEPING_UP", 0)
    (tmp_path / "cat").mkdir()
    for number in range(12):
        Image.new("RGB", (40, 40)).save(tmp_path / "cat" / f"{number}.png")
    dataset = ImageFolder(tmp_path, transforms.ToTensor())
    figures = profile(data.DataLoader(dataset, 3), Loop(epochs=2)).figures
    assert any("fuse=True" in piece["change"] for piece in figures["advice"])
    assert figures["slowest_samples"][0]["sample"].startswith(str(tmp_path / "cat"))
    figures = profile(ml.DataLoader(dataset, 3, fuse=True), Loop(epochs=2)).figures
    assert not any("fuse=True" in piece["change"] for piece in figures["advice"])


def test_an_error_keeps_its_function_and_row():
    def invert(value):
        return 1 // int(value)

    with pytest.raises(ZeroDivisionError) as caught:
        profile(ml.NumpySlicesDataset([1, 0], shuffle=False).map(invert), Loop(epochs=1))
    assert "invert" in caught.value.__notes__[0] and "row 1" in caught.value.__notes__[0]
    assert recorder.path is None


def test_a_sweep_of_a_pipeline_gives_code_and_restores_the_settings(monkeypatch):
    def rated_by_workers(loader, loop, workers):
        """The trial is run, but its rate is made up: a measured one would vary."""
        trial(loader, loop, workers)
        return 1.0 + workers

    monkeypatch.setattr(sweep, "trial", rated_by_workers)
    monkeypatch.setattr(sweep, "_MOST_WORKERS", 4)
    rows = ml.NumpySlicesDataset(np.arange(4000), num_parallel_workers=1).map(cases.blur).batch(2)
    found = sweep.sweep(rows, Loop(seconds=0.05))
    assert {each["executor"] for each in found["trials"]} == {"processes", "threads"}
    assert found["best"]["workers"] == 4 and config.current().workers is None
    exec(found["arguments"], {"mploader": ml})
    assert config.get_num_parallel_workers() == found["best"]["workers"]


def test_a_sweep_never_repeats_a_stream():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(1000))

    found = sweep.sweep(ml.DataLoader(Stream(), 10, num_workers=1), Loop(seconds=0.05))
    assert {each["workers"] for each in found["trials"]} == {1}
