"""What every source must do. Each source's tests call ``check_source`` with files of their own."""

import json
import pickle

import numpy as np

import mploader as ml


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
