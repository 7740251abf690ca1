"""Files that are cut short, replaced, rewritten or deleted under a dataset."""

import gzip
import os
import pickle
import shutil
import signal
import threading

import numpy as np
import pytest
from conftest import ROOT, eventually
from contract import EXECUTORS, check_file_source, numbers_of
from file_cases import CASES

import mploader as ml
from mploader.columns.columns import materialize
from mploader.sources.images import base as images
from mploader.storage import file as files
from mploader.storage import mappings

NUMBERS = np.arange(24)
PRELUDE = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\nif True:"


@pytest.mark.parametrize("name", CASES)
def test_a_changed_file_is_an_error_and_never_a_wrong_row(name, tmp_path):
    check_file_source(CASES[name], tmp_path)


@pytest.mark.parametrize("name", ["cifar10-binary", "tfrecord-plain", "text-gzip", "tar"])
def test_the_error_names_the_record(name, tmp_path):
    path, build, _ = CASES[name](tmp_path, NUMBERS)
    read = build().source.open()
    path.unlink()
    with pytest.raises(OSError, match=rf"{path.name} has gone.*record (11|23) cannot be read"):
        [np.asarray(materialize(column)) for column in read(np.array([23])).values()]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("loader", [False, True])
def test_an_image_is_read_as_it_is_in_each_epoch(tmp_path, executor, loader):
    ml.config.set_executor(executor)
    (tmp_path / "a").mkdir()
    paths = [tmp_path / "a" / f"{number}.jpg" for number in range(6)]
    for path in paths:
        path.write_bytes(b"\0")
    dataset = ml.ImageFolderDataset(tmp_path, num_parallel_workers=2)
    rows = ml.DataLoader(dataset, None) if loader else dataset
    for epoch in range(3):
        assert list(numbers_of(rows, 0)) == [epoch] * 6
        for path in paths:
            path.write_bytes(bytes([epoch + 1]))
    paths[3].unlink()
    os.mkfifo(paths[3])
    with pytest.raises(ValueError, match=r"3\.jpg is empty"):
        list(rows)
    paths[3].unlink()
    with pytest.raises(FileNotFoundError, match=r"3\.jpg"):
        list(rows)
    ml.config.set_error_samples_mode("skip")
    ml.config.set_error_samples_limit(1.0)
    assert len(list(rows)) == 5
    paths[3].write_bytes(b"\3")
    assert list(numbers_of(rows, 0)) == [3] * 6


@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.parametrize("loader", [False, True])
@pytest.mark.parametrize("was_missing", [False, True])
def test_an_image_that_was_read_ahead_is_read_again_if_it_has_changed(
    tmp_path, monkeypatch, executor, loader, was_missing
):
    ml.config.set_executor(executor)
    ml.config.set_error_samples_mode("skip")
    ml.config.set_error_samples_limit(1.0)
    (tmp_path / "images/a").mkdir(parents=True)
    paths = [tmp_path / f"images/a/{number}.jpg" for number in range(6)]
    for path in paths:
        path.write_bytes(b"\1")
    (log := tmp_path / "log").touch()
    read_file, here = images.read_file, (os.getpid(), threading.get_ident())

    def read_and_tell(path):
        try:
            return read_file(path)
        finally:
            if (os.getpid(), threading.get_ident()) != here:
                with open(log, "a") as out:
                    print(path, file=out)

    monkeypatch.setattr(images, "read_file", read_and_tell)
    dataset = ml.ImageFolderDataset(tmp_path / "images", num_parallel_workers=1, shuffle=False)
    rows = ml.DataLoader(dataset, None) if loader else dataset
    if was_missing:
        paths[0].unlink()
    assert list(numbers_of(rows, 0)) == [1] * (6 - was_missing)
    assert eventually(lambda: "0.jpg" in log.read_text().partition("5.jpg")[2])  # the next epoch
    for path in paths:
        path.write_bytes(b"\2")
    assert list(numbers_of(rows, 0)) == [2] * 6


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", ["cifar10-binary", "mnist-plain"])
@pytest.mark.parametrize("cached", [False, True])
def test_a_lazy_column_whose_file_is_cut_after_the_read(tmp_path, name, executor, cached):
    ml.config.set_executor(executor)
    path, build, _ = CASES[name](tmp_path, NUMBERS + 1)

    def cut(label):  # the images are gathered after this
        if label == 20:
            os.truncate(path, 0)
        return label

    dataset = build(shuffle=False).map(cut, "label").map(ml.vision.HorizontalFlip(), "image")
    dataset = dataset.cache() if cached else dataset
    for _ in range(2):
        seen = []
        with pytest.raises(OSError, match=f"{path.name} has changed"):
            seen.extend(numbers_of(dataset, 0))
        assert seen == list(range(1, len(seen) + 1))


@pytest.mark.parametrize("name", ["cifar10-binary", "tfrecord-plain", "mindrecord", "hdf5-plain"])
def test_getters_and_samplers_on_a_file_that_is_cut_once_it_is_mapped(tmp_path, name, monkeypatch):
    mapped = mappings.mapped

    def map_and_cut(file, *more):
        data = mapped(file, *more)
        os.truncate(file.name, 0)
        return data

    for ask in (
        lambda dataset: dataset.output_shapes(),
        lambda dataset: list(dataset.batch(2, num_parallel_workers=1)),  # which is warmed up here
        lambda dataset: dataset.source.labels("label") or dataset.output_types(),
    ):
        dataset = CASES[name](tmp_path, NUMBERS)[1]()
        with monkeypatch.context() as patch, pytest.raises(OSError, match="has changed"):
            patch.setattr(mappings, "mapped", map_and_cut)
            ask(dataset)


@pytest.mark.parametrize("name", ["cifar10-binary", "text-gzip"])
def test_workers_that_are_not_forked(tmp_path, name):
    ml.config.set_multiprocessing_start_method("forkserver")
    path, build, _ = CASES[name](tmp_path, NUMBERS)
    dataset = build(shuffle=False, num_parallel_workers=1)
    assert list(numbers_of(dataset, 0)) == NUMBERS.tolist()
    os.truncate(path, 0)
    with pytest.raises(OSError, match=f"{path.name} has changed"):
        list(dataset)


def test_a_copy_that_is_removed_names_its_original(tmp_path):
    path, build, _ = CASES["text-gzip"](tmp_path, NUMBERS)
    dataset = build()
    os.unlink(dataset.source.files[1].path)
    with pytest.raises(OSError, match=f"the copy of {path} at .* has gone"):
        list(dataset)
    assert sorted(numbers_of(build(), 0)) == NUMBERS.tolist()


def test_small_files_are_read_when_no_more_can_be_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr("mploader.storage.sigbus.MOST_MAPPINGS", 0)
    _, build, _ = CASES["tfrecord-plain"](tmp_path, NUMBERS)
    assert sorted(numbers_of(build(num_parallel_workers=0), 0)) == NUMBERS.tolist()


def test_every_source_of_files_has_a_case():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py") if _checks(path))
    plain = ml.SourceDataset.from_path.__func__
    for name in ml.__all__:
        if getattr(getattr(getattr(ml, name), "from_path", None), "__func__", plain) is not plain:
            assert f"ml.{name}" in tests, f"give {name} to check_file_source"


def _checks(path):
    return "check_file_source" in path.read_text() or path.name == "file_cases.py"


def test_permissions_and_links_are_not_changes(tmp_path):
    path, build, _ = CASES["tfrecord-plain"](tmp_path, NUMBERS)
    dataset = build(shuffle=False)
    path.chmod(0o400)
    assert list(numbers_of(dataset, 0)) == NUMBERS.tolist()
    os.link(path, tmp_path / "backup")
    assert list(numbers_of(dataset, 0)) == NUMBERS.tolist()


def test_a_file_cut_at_any_moment_never_kills_the_training_process(run_script, tmp_path):
    source = """
        import faulthandler, itertools, os, pathlib, random, threading, numpy as np, mploader as ml
        from contract import numbers_of
        from file_cases import CASES
        from mploader.storage import sigbus

        random.seed(0)
        names = "cifar10-binary", "mnist-plain", "tfrecord-plain", "mindrecord", "hdf5-plain"
        numbers, faults = np.arange(1, 41), 0
        for name, executor in itertools.product(names, ["inline", "threads", "processes"]):
            ml.config.set_executor(executor)
            (folder := pathlib.Path(sys.argv[1], name)).mkdir(exist_ok=True)
            path, build, column = CASES[name](folder, numbers)
            dataset = build(shuffle=False).repeat().batch(4000)
            rows = iter(dataset.project(column))
            next(rows)
            faulthandler.disable(), faulthandler.enable()  # which takes over the signal
            next(rows)
            cut = threading.Timer(random.uniform(0, 0.01), os.truncate, [path, 100])
            cut.start()
            try:
                for (batch,) in rows:
                    assert (batch.reshape(100, 40, -1) == numbers[:, None]).all()
            except OSError as error:
                assert f"{path.name} has changed" in str(error), error
                faults += bool(sigbus.failed_rows())
            cut.join()
        print(faults)
    """
    assert int(run_script(PRELUDE + source, tmp_path)) > 0


@pytest.mark.parametrize("how", ["fault", "fault-with-faulthandler", "sent"])
def test_any_other_bus_error_still_ends_the_process(script, tmp_path, how):
    source = """
        import faulthandler, os, resource, signal, sys, numpy as np
        from mploader.storage.file import File

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        path, how = sys.argv[1:]
        np.ones(9999).tofile(path)
        File.at(path).map()  # its addresses are free for the user's own mapping
        if "faulthandler" in how:
            faulthandler.enable()
        theirs, ours = np.memmap(path, mode="r"), File.at(path).map()
        os.truncate(path, 0)
        print(ours.sum(), flush=True)
        os.kill(os.getpid(), signal.SIGBUS) if how == "sent" else theirs.sum()
    """
    process = script(source, tmp_path / "file", how)
    out, err = process.communicate(timeout=60)
    assert (out, process.returncode) == ("0\n", -signal.SIGBUS)
    assert err.count("Fatal Python error") == ("faulthandler" in how)


def test_a_mapping_that_fails_is_an_error_though_its_file_looks_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLOADER_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "a.txt").write_text(("x" * 99 + "\n") * 50_000)
    dataset = ml.TextFileDataset(path, num_parallel_workers=0)
    (index,) = (tmp_path / "cache").rglob("*.npy")
    os.truncate(index, 0)
    with pytest.raises(OSError, match=r"a\.txt could not be read"):
        next(iter(dataset))
    del dataset


@pytest.mark.parametrize(("pairs", "read_between"), [(1, False), (1, True), (200_000, False)])
@pytest.mark.parametrize("cover", ["chmod", "link"])
def test_a_new_mode_or_link_does_not_hide_a_rewrite(tmp_path, pairs, cover, read_between):
    (path := tmp_path / "lines.txt").write_text("aaa\nbbbbb\n" * pairs)
    os.utime(path, (0, 0))
    rows = ml.TextFileDataset(path, shuffle=False).take(2)
    path.chmod(0o600) if cover == "chmod" else os.link(path, tmp_path / "backup")
    if read_between:
        assert [str(line) for (line,) in rows] == ["aaa", "bbbbb"]
    path.write_text("ccccc\nddd\n" * pairs)
    os.utime(path, (0, 0))
    with pytest.raises(OSError, match=r"lines\.txt has changed"):
        list(rows)


@pytest.mark.parametrize("pairs", [1, 200_000])
@pytest.mark.parametrize("under_ray", [False, True])
def test_a_replica_on_another_machine_must_have_the_same_bytes(
    tmp_path, monkeypatch, pairs, under_ray
):
    def replace(text):
        (copy := tmp_path / "copy").write_text(
            "aaa\nbbbbb\n" * (pairs // 2) + text * -(-pairs // 2)
        )
        copy.replace(path)

    path = tmp_path / "lines.txt"
    replace("aaa\nbbbbb\n")
    os.link(path, tmp_path / "original")  # so that no replica gets its inode
    ml.config.set_executor("ray" if under_ray else "inline")
    rows = ml.TextFileDataset(path, shuffle=False).take(2)
    ml.config.set_executor("inline")
    monkeypatch.setattr(files, "_MACHINE", "another")
    replace("aaa\nbbbbb\n")
    if under_ray or pairs == 1:
        assert [str(line) for (line,) in rows] == ["aaa", "bbbbb"]
    else:
        with pytest.raises(OSError, match="nothing shows that it has the same bytes"):
            list(rows)
    replace("ccccc\nddd\n")
    with pytest.raises(OSError, match=r"lines\.txt (has changed|is a copy)"):
        list(rows)


def on_another_machine(tmp_path, monkeypatch, value):
    """``value`` as it arrives where the cache is empty and each file is a fresh copy."""
    pickled = pickle.dumps(value)
    ml.config.set_executor("inline")
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    shutil.copytree(
        (tmp_path / "data").rename(tmp_path / "first"), tmp_path / "data", copy_function=shutil.copy
    )
    monkeypatch.setattr(files, "_MACHINE", "another")
    return pickle.loads(pickled)


@pytest.mark.parametrize("most_objects", [1, 100])
def test_another_machine_unpacks_its_own_copies(tmp_path, monkeypatch, most_objects):
    monkeypatch.setenv("MPLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("mploader.sources.perfile.MOST_OBJECTS", most_objects)
    (data := tmp_path / "data").mkdir()
    (data / "a.json").write_bytes(gzip.compress(b'[{"n": 1}, {"n": 2}]'))  # a copy of a copy
    (data / "b.json").write_bytes(b'{"n": 3}')
    rows = ml.JsonlDataset(f"{data}/*", shuffle=False)
    assert [int(n) for (n,) in on_another_machine(tmp_path, monkeypatch, rows)] == [1, 2, 3]


def test_a_large_file_may_have_replicas_though_ray_is_chosen_late(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (path := tmp_path / "data/a").write_bytes(b"ab" * 600_000)
    file = files.File.at(path)
    ml.config.set_executor("ray")
    file = on_another_machine(tmp_path, monkeypatch, file)
    assert file.read_ranges([(1, 3)]) == [b"ba"]
    path.write_bytes(b"ba" * 600_000)
    with pytest.raises(OSError, match="has changed"):
        file.read_ranges([(1, 3)])


def test_ranges_of_a_local_file_are_of_one_version(tmp_path):
    (path := tmp_path / "a").write_bytes(b"0123456789")
    file = files.File.at(path)
    assert file.read_ranges([(7, 10), (2, 2), (0, 8)]) == [b"789", b"", b"01234567"]
    with pytest.raises(ValueError, match="has 10 bytes"):
        file.read_ranges([(7, 11)])
    path.write_bytes(b"9876543210")
    assert files.File.at(path).version != file.version
    with pytest.raises(OSError, match="has changed"):
        file.read_ranges([(0, 1)])
