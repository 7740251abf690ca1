"""The states, pipeline files and datasets that commit b4a3af5 wrote give the rows that it gave."""

import json
import lzma
import tarfile

import numpy as np
import pytest
from released.pipelines import make

import mploader as ml

RUNS = json.loads(lzma.decompress(make.RUNS.read_bytes()))
# These finish their epoch as it was begun, and follow today's rules from the next.
CHANGE_AFTERWARDS = {
    "draws in a stream before a shard",
    "random filter before a shard",
    "per_batch_map and repeat",
    "callable size and repeat",
    "TFRecord by shuffled files",
}
WHAT_WAS_WRONG = {
    "split of shuffled rows": "split cut a shuffled order",
    "split of a shuffle": "split cut a shuffled order",
    "misaligned zip": "zip paired rows that did not belong together",
    "zip of two shuffles": "shuffled one by one were zipped in the same order",
    "shuffle=False was ignored": "DataLoader ignored its shuffle argument",
    "shuffle=True was ignored": "DataLoader ignored its shuffle argument",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with tarfile.open(make.SAVED) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("saved"), filter="data")
    return folder


@pytest.fixture(autouse=True)
def among_saved_datasets(saved, monkeypatch):
    monkeypatch.chdir(saved)


def iterator(name):
    return (make.EXACT | make.WRONG)[name]().create_tuple_iterator()


def check_resuming(build, run, next_epoch_too=True):
    """The state has the seed, so the one that is set must not matter."""
    _, second, third = run["epochs"]
    assert run["states"]
    for saved in run["states"]:
        make.start(99)
        steps = build()
        steps.load_state_dict(saved["state"])
        if rest := second[saved["done"] :]:
            assert make.listed(steps) == rest
        if next_epoch_too:
            assert (make.listed(steps) or make.listed(steps)) == third


@pytest.mark.parametrize("name", make.EXACT)
def test_a_released_state_resumes_exactly(name):
    check_resuming(lambda: iterator(name), RUNS["states"][name], name not in CHANGE_AFTERWARDS)


@pytest.mark.parametrize("name", make.EXACT)
def test_a_released_state_may_be_saved_again_in_its_epoch(name):
    run = RUNS["states"][name]
    make.start(99)
    steps = iterator(name)
    steps.load_state_dict(run["states"][0]["state"])
    next(steps)
    again = {"done": 2, "state": json.loads(json.dumps(steps.state_dict()))}
    check_resuming(lambda: iterator(name), run | {"states": [again]}, next_epoch_too=False)


@pytest.mark.parametrize("name", make.ELASTIC)
def test_a_released_state_resumes_on_other_ranks(name):
    run = RUNS["ranks"][name]
    for rank, epochs in enumerate(run["ranks"]):
        make.start(7)
        steps = make.ELASTIC[name](3, rank).create_tuple_iterator()
        steps.load_state_dict(run["state"])
        assert [make.listed(steps), make.listed(steps)] == epochs


@pytest.mark.parametrize("name", make.WRONG)
def test_a_state_of_wrong_rows_says_so(name):
    steps = iterator(name)
    for saved in RUNS["states"][name]["states"]:
        with pytest.raises(ValueError, match=f"rows were wrong.*{WHAT_WAS_WRONG[name]}"):
            steps.load_state_dict(saved["state"])


@pytest.mark.parametrize("name", [name for name in make.FILES if name != "misaligned zip"])
def test_a_released_pipeline_file_gives_its_rows_and_resumes(name):
    run = RUNS["files"][name]

    def build():
        return ml.deserialize(run["file"], functions=make.FUNCTIONS).create_tuple_iterator()

    make.start(7)
    steps = build()
    assert [make.listed(steps) for _ in run["epochs"]] == run["epochs"]
    check_resuming(build, run)


def test_a_file_of_a_misaligned_zip_pairs_its_rows_and_refuses_its_state():
    run = RUNS["files"]["misaligned zip"]
    assert any(n != m for n, m in run["epochs"][0])
    steps = ml.deserialize(run["file"]).create_tuple_iterator()
    pairs = [pair for n, m in make.listed(steps) for pair in zip(n, m, strict=True)]
    assert sorted(pairs) == [(n, n) for n in range(make.ROWS)]
    with pytest.raises(ValueError, match=WHAT_WAS_WRONG["misaligned zip"]):
        steps.load_state_dict(run["states"][0]["state"])


@pytest.mark.parametrize("name", make.LOADERS)
def test_a_released_state_of_a_pipeline_in_a_loader(name):
    pytest.importorskip("torch")
    run = RUNS["loaders"][name]
    if name in WHAT_WAS_WRONG:
        with pytest.raises(ValueError, match=f"rows were wrong.*{WHAT_WAS_WRONG[name]}"):
            check_resuming(lambda: make.loader(name), run)
    else:
        check_resuming(lambda: make.loader(name), run)


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        (ml.TFRecordDataset, "rows-*.tfrecord"),
        (ml.TFRecordDataset, "rows.tfrecord.gz"),
        (ml.MindDataset, "rows.mindrecord0"),
        (ml.HDF5Dataset, "rows-*.h5"),
    ],
)
def test_a_released_dataset_opens(kind, files):
    rows = list(kind(files, shuffle=False).create_dict_iterator())
    for name, values in make.SAVED_ROWS.items():
        found = [row[name] for row in rows]
        if found[0].dtype == np.uint8:  # TFRecord does not tell text from bytes
            found = [np.array(value.tobytes().decode()) for value in found]
        assert np.ravel(found).tolist() == np.ravel(values).tolist()
