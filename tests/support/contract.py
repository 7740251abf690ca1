"""What every source must do. Each source's tests call ``check_source`` with files of their own,
and ``check_file_source`` if it reads files."""

import itertools
import json
import os
import pickle
import re
import shutil
import time
from unittest import mock

import numpy as np
import pytest

import mploader as ml
from mploader.storage.file import File


def assert_same_rows(actual, expected):
    """Rows are sequences of values. Strings may differ in width, and nothing else may."""
    assert len(actual) == len(expected)
    for number, (row, wanted_row) in enumerate(zip(actual, expected, strict=True)):
        assert len(row) == len(wanted_row)
        for value, wanted in zip(row, map(np.asarray, wanted_row), strict=True):
            assert isinstance(value, np.ndarray)
            assert value.flags.writeable
            assert value.shape == wanted.shape, f"row {number}"
            text = wanted.dtype.kind in "SU"
            np.testing.assert_array_equal(value, wanted, f"row {number}", strict=not text)


def _unordered(rows):
    return sorted(rows, key=lambda row: [repr(np.asarray(value).tolist()) for value in row])


def check_source(dataset, expected, functions=None):
    """``dataset`` is built with ``shuffle=False``; ``expected`` are its rows, found another way."""
    assert dataset.get_dataset_size() == len(expected)
    assert dataset.output_shapes() == [list(np.shape(value)) for value in expected[0]]
    first = list(dataset)
    assert_same_rows(first, expected)

    for row in first:  # rows are the user's to change
        for value in row:
            value[...] = np.zeros((), value.dtype)
    assert_same_rows(list(dataset), expected)

    names = dataset.get_col_names()
    in_workers = dataset.map(lambda *row: row, names, num_parallel_workers=2)
    assert_same_rows(list(in_workers), expected)
    assert_same_rows(list(dataset.skip(1).repeat(2)), expected[1:] * 2)
    assert_same_rows(_unordered(dataset.shuffle(4)), _unordered(expected))
    assert_same_rows(list(dataset.batch(1)), [[np.asarray(v)[None] for v in r] for r in expected])

    saved = json.loads(json.dumps(ml.serialize(dataset)))
    loaded = ml.deserialize(saved, functions=functions)
    assert ml.compare(loaded, dataset)
    assert_same_rows(list(loaded), expected)
    if not functions:
        assert_same_rows(list(pickle.loads(pickle.dumps(dataset))), expected)

    if isinstance(dataset, ml.SourceDataset):  # any order, with repeats, in a process of its own
        chosen = np.random.default_rng(0).integers(len(expected), size=2 * len(expected))
        loaded.use_sampler(chosen) if not functions else dataset.use_sampler(chosen)
        method = ml.config.current().start_method
        ml.config.set_multiprocessing_start_method("forkserver")
        try:
            sampled = (dataset if functions else loaded).batch(1, num_parallel_workers=1)
            rows = [[value[0, ...] for value in row] for row in sampled]
        finally:
            ml.config.set_multiprocessing_start_method(method)
        assert_same_rows(rows, [expected[index] for index in chosen])


def _truncate(path):
    os.truncate(path, 1)


def _replace(path):
    path.with_name("new").write_bytes(path.read_bytes()[::-1])
    shutil.copystat(path, path.with_name("new"))
    path.with_name("new").replace(path)


def _rewrite(path):
    """In place, and with its size and modification time as they were."""
    before, content = path.stat(), path.read_bytes()
    with open(path, "r+b") as file:
        file.write(bytes(byte ^ 1 for byte in content))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = _truncate, _replace, _rewrite, os.unlink
EXECUTORS = "inline", "threads", "processes"


def numbers_of(rows, place):
    """The number that fills one column of each row."""
    for row in rows:
        (number,) = {int(value) for value in np.ravel(np.asarray(row[place]))}
        yield number


def _assert_refused(rows, place, numbers, path):
    """The rows before the error are right, and it comes before the first row that has changed."""
    seen = []
    with pytest.raises(OSError, match=f"{re.escape(path.name)} has (changed|gone)"):
        seen.extend(numbers_of(rows, place))
    assert seen == numbers[: min(len(seen), len(numbers) - 1)].tolist()


def check_file_source(write, folder):
    """A file that changes gives an error that names it, and never a wrong row or a dead process.

    See ``file_cases`` for ``write``. The changes come in turn between two epochs, for each executor
    with and without ``DataLoader``, and then each in the middle of a read.
    """
    numbers = np.arange(10, 34)
    for turn, (executor, loader) in enumerate(itertools.product(EXECUTORS, (False, True))):
        ml.config.set_executor(executor)
        path, build, column = write(folder, numbers := numbers + 1)  # over the last run's files
        dataset = build(shuffle=False, num_parallel_workers=0 if executor == "inline" else 2)
        place = dataset.get_col_names().index(column)
        rows = ml.DataLoader(dataset, None) if loader else dataset
        assert list(numbers_of(rows, place)) == numbers.tolist()
        time.sleep(0.01)  # for the work that is done ahead
        CHANGES[(turn + len(path.name)) % len(CHANGES)](path)
        _assert_refused(rows, place, numbers, path)

    ml.config.set_executor("inline")
    for change in CHANGES:
        path, build, _ = write(folder, numbers := numbers + 1)
        dataset, waiting = build(shuffle=False, num_parallel_workers=0), [change]

        def check_then_change(file, *record, check=File.check, waiting=waiting, path=path):
            check(file, *record)
            if file.path == str(path) and waiting:
                waiting.pop()(path)

        with mock.patch.object(File, "check", check_then_change):
            _assert_refused(dataset.repeat(2), place, np.tile(numbers, 2), path)
