"""Files that are cut short, replaced, rewritten or deleted under a dataset."""

import os
import signal
import time

import numpy as np
import pytest
from conftest import ROOT
from contract import EXECUTORS, check_file_source, numbers_of
from file_cases import CASES

import mploader as ml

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
        [np.asarray(ml.blocks.columns.settle(column)) for column in read(np.array([23])).values()]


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
        time.sleep(0.05)  # for the work that is done ahead
        for path in paths:
            path.write_bytes(bytes([epoch + 1]))
    paths[3].unlink()
    os.mkfifo(paths[3])
    with pytest.raises(ValueError, match=r"3\.jpg is empty"):
        list(rows)
    paths[3].unlink()
    with pytest.raises(FileNotFoundError, match=r"3\.jpg"):
        list(rows)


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
        from mploader.kernels import buserrors

        random.seed(0)
        names = "cifar10-binary", "mnist-plain", "tfrecord-plain", "mindrecord", "hdf5-plain"
        numbers, faults = np.arange(1, 41), 0
        for name, executor in itertools.product(names, ["inline", "threads", "processes"] * 2):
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
                faults += bool(buserrors.failed_rows())
            cut.join()
        print(faults)
    """
    assert int(run_script(PRELUDE + source, tmp_path)) > 0


@pytest.mark.parametrize("how", ["fault", "fault-with-faulthandler", "sent"])
def test_any_other_bus_error_still_ends_the_process(script, tmp_path, how):
    source = """
        import faulthandler, os, resource, signal, sys, numpy as np
        from mploader.sources.files import DataFile

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        path, how = sys.argv[1:]
        np.ones(9999).tofile(path)
        DataFile.at(path).map()  # its addresses are free for the user's own mapping
        if "faulthandler" in how:
            faulthandler.enable()
        theirs, ours = np.memmap(path, mode="r"), DataFile.at(path).map()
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
