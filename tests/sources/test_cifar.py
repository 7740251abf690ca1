import os
import pickle
import re

import numpy as np
import pytest
from cifar_files import write_cifar
from contract import assert_same_rows, check_source

import mploader as ml

FILES = {"data_batch_1.bin": 7, "data_batch_2.bin": 3, "test_batch.bin": 5}


def rows_of(images, labels):
    return [[image, *label] for image, label in zip(images, labels, strict=True)]


@pytest.mark.parametrize(
    ("usage", "part"), [("train", slice(10)), ("test", slice(10, 15)), (None, slice(15))]
)
def test_rows_are_counted_from_the_files(tmp_path, usage, part):
    expected = rows_of(*write_cifar(tmp_path, FILES))[part]
    (tmp_path / "batches.meta.txt").write_text("cat\n")
    (tmp_path / "._data_batch_1.bin").write_bytes(b"left by a Mac")
    check_source(ml.Cifar10Dataset(tmp_path, usage, shuffle=False), expected)


def test_cifar100_has_two_labels(tmp_path):
    expected = rows_of(*write_cifar(tmp_path, {"test.bin": 2, "train.bin": 6}, 2))
    dataset = ml.Cifar100Dataset(tmp_path, shuffle=False)
    assert dataset.get_col_names() == ["image", "coarse_label", "fine_label"]
    check_source(dataset, expected)


@pytest.mark.parametrize("protocol", [0, 2, 3, 4, 5])
@pytest.mark.parametrize("order", "CF")
def test_the_pickled_layout_reads_as_the_binary_one(tmp_path, protocol, order):
    images, labels = write_cifar(tmp_path, {"unused": 4}, 2)
    data = np.asarray(images.transpose(0, 3, 1, 2).reshape(4, -1), order=order)
    content = {
        b"data": data,
        b"coarse_labels": labels[:, 0].tolist(),
        "fine_labels": list(labels[:, 1]),
    }
    (tmp_path / "cifar-100-python").mkdir()
    (tmp_path / "cifar-100-python/train").write_bytes(pickle.dumps(content, protocol))
    dataset = ml.Cifar100Dataset(tmp_path, "train", shuffle=False)
    assert_same_rows(list(dataset), rows_of(images, labels))


def test_a_python_2_pickle_reads(tmp_path):
    def string(value):
        return b"T" + len(value).to_bytes(4, "little") + value

    images, labels = write_cifar(tmp_path, {"unused": 1})
    dtype = (
        b"cnumpy\ndtype\n" + string(b"u1") + b"K\0K\1\x87R(K\3" + string(b"|") + b"NNNK\0K\0K\0tb"
    )
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + string(b"b") + b"\x87R"
    )
    array += (
        b"(K\1K\1M\0\x0c\x86"
        + dtype
        + b"\x89"
        + string(images.transpose(0, 3, 1, 2).tobytes())
        + b"tb"
    )
    content = string(b"data") + array + string(b"labels") + b"]K" + bytes([labels[0, 0]]) + b"a"
    (tmp_path / "test_batch").write_bytes(b"\x80\2}(" + content + b"u.")
    check_source(ml.Cifar10Dataset(tmp_path, shuffle=False), rows_of(images, labels))


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Trap(), "labels": [0]}))
    with pytest.raises(ValueError, match=r"data_batch_1 .* asks to run \w+\.mkdir"):
        ml.Cifar10Dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a whole pickle"),
        (pickle.dumps({"data": np.zeros((2, 3072), "u1"), "labels": [1, 2]})[:-99], "whole pickle"),
        (pickle.dumps([1]), "must hold a dict"),
        (pickle.dumps({"labels": [1]}), "has no 'data'"),
        (pickle.dumps({"data": np.zeros((2, 9), "u1"), "labels": [1, 2]}), r"\(2, 9\)"),
        (pickle.dumps({"data": np.zeros((2, 3072), "u1"), "labels": [1]}), "2 images"),
    ],
    ids=range(6),
)
def test_a_bad_pickle_is_named_with_the_cause(tmp_path, content, cause):
    (tmp_path / "data_batch_1").write_bytes(content)
    with pytest.raises(ValueError, match=f"data_batch_1.*{cause}"):
        ml.Cifar10Dataset(tmp_path)


def test_bad_folders_are_named_with_the_cause(tmp_path):
    path = re.escape(str(tmp_path))
    with pytest.raises(FileNotFoundError, match=f"{path}/none does not exist"):
        ml.Cifar10Dataset(tmp_path / "none")
    write_cifar(tmp_path, {"test_batch.bin": 2})
    with pytest.raises(FileNotFoundError, match=f"{path} has no .*'train'.*test_batch.bin"):
        ml.Cifar10Dataset(tmp_path, "train")
    os.truncate(tmp_path / "test_batch.bin", 4000)
    with pytest.raises(
        ValueError, match=f"{path}/test_batch.bin has 4,000 bytes.*record 1 has only 927"
    ):
        ml.Cifar10Dataset(tmp_path)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_cut_short_after_building_is_an_error_and_no_crash(tmp_path, workers):
    write_cifar(tmp_path, {"test_batch.bin": 50})
    dataset = ml.Cifar10Dataset(tmp_path, num_parallel_workers=workers).batch(5)
    assert len(list(dataset)) == 10
    os.truncate(tmp_path / "test_batch.bin", 10)
    with pytest.raises(OSError, match=r"test_batch\.bin has changed"):
        for _ in range(20):  # some epochs were read ahead
            list(dataset)


def test_pk_sampler_uses_the_coarse_label_of_cifar100(tmp_path):
    _, labels = write_cifar(tmp_path, {"train.bin": 60}, 2)
    dataset = ml.Cifar100Dataset(tmp_path, sampler=ml.PKSampler(2))
    assert [int(row[1]) for row in dataset] == np.repeat(np.unique(labels[:, 0]), 2).tolist()
