import pickle

import numpy as np
import pytest
from conftest import ROOT
from record_files import dataset_of, write_frame, write_tfrecord

import mploader as ml
from mploader import criteo
from mploader.criteo import DataType
from mploader.sources.records import hdf5

LINES = 2


def clicks(count):
    """Row ``n`` starts with the id ``n``."""
    rng = np.random.default_rng(0)
    ids = rng.integers(-(2**31), 2**31, (count, 39), np.int32) >> rng.integers(
        32, size=39, dtype="i4"
    )
    ids[:, 0] = np.arange(count)
    return ids, rng.random((count, 39), np.float32), rng.integers(2, size=(count, 1)).astype("f4")


def write(folder, kind, columns, cuts, usage="train", **options):
    for n, (ids, vals, label) in enumerate(zip(*(np.split(c, cuts) for c in columns), strict=True)):
        if kind is DataType.H5:
            inputs = [(range(78), np.hstack([ids, vals]))]
            write_frame(folder / f"{usage}_input_part_{9 + n}.h5", inputs, **options)
            write_frame(folder / f"{usage}_output_part_{9 + n}.h5", [([0], label)], **options)
            continue
        packed = (c.reshape(len(ids) // LINES, -1) for c in (ids, vals, label))
        rows = [
            {"feat_ids": i, "feat_vals": v, "label": y} for i, v, y in zip(*packed, strict=True)
        ]
        if kind is DataType.TFRECORD:
            write_tfrecord(folder / f"{usage}_{n}.tfrecord", rows)
        else:
            dataset_of(rows).save(folder / f"{usage}_input_part.mindrecord{n}")


def read(batches, columns):
    """The numbers of each batch's rows, which must be whole and right."""
    numbers = []
    for batch in batches:
        numbers.append(batch[0][:, 0].tolist())
        for values, expected in zip(batch, columns, strict=True):
            np.testing.assert_array_equal(values, expected[numbers[-1]], strict=True)
    return numbers


def joined(batches):
    return [row for batch in batches for row in batch]


@pytest.mark.parametrize("kind", DataType)
def test_epochs(tmp_path, kind):
    columns, total = clicks(62), 62 if kind is DataType.H5 else 56
    write(tmp_path, kind, columns, [10, 40])
    write(tmp_path, kind, clicks(20), [6], "test")
    test = read(criteo.create_dataset(tmp_path, False, 1, 10, kind, LINES), clicks(20))
    assert test == [[*range(10)], [*range(10, 20)]]

    ml.config.set_seed(3)
    train = criteo.create_dataset(tmp_path, True, 2, 8, kind, LINES)
    batches = read(train, columns)
    assert (len(train), train.get_batch_size(), train.is_shuffled()) == (len(batches), 8, True)
    first, second = joined(batches)[:total], joined(batches)[total:]
    assert len(set(first)) == len(set(second)) == len(second) == total
    assert sorted(first) != first != second
    ml.config.set_num_parallel_workers(2)
    assert read(pickle.loads(pickle.dumps(train)), columns) == batches


@pytest.mark.parametrize("kind", DataType)
@pytest.mark.parametrize(("ranks", "size"), [(3, 4), (4, 2), (5, 12)])
def test_ranks_take_equal_steps_over_different_rows(tmp_path, kind, ranks, size):
    columns = clicks(62)
    write(tmp_path, kind, columns, [4, 50])
    shares = []
    for rank in range(ranks):
        ml.config.set_seed(rank)
        dataset = criteo.create_dataset(tmp_path, True, 1, size, kind, LINES, ranks, rank)
        shares.append(read(dataset, columns))
        assert len(shares[-1]) == len(dataset) == len(shares[0]) > 0
    rows = joined(joined(shares))
    assert len(set(rows)) == len(rows)
    assert len(rows) == (62 if kind is DataType.H5 else 62 // ranks // size * size * ranks)


@pytest.mark.parametrize("options", [{"layout": "table"}, {"compression": "gzip"}])
def test_h5_generator(tmp_path, monkeypatch, options):
    monkeypatch.setattr(hdf5, "HELD_BYTES", 0)
    columns = clicks(60)
    write(tmp_path, DataType.H5, columns, [10, 20, 30, 40, 50], **options)
    parts = criteo.H5Dataset(tmp_path)
    assert parts.data_size == 60

    def epoch(**order):
        batches = read(parts.batch_generator(7, **order), columns)
        assert list(map(len, batches)) == [7] * 8 + [4]
        assert sorted(joined(batches)) == list(range(60))
        return np.reshape(joined(batches), (6, 10))

    assert (np.diff(epoch().ravel()) == 1).all()
    blocks = [epoch(shuffle_block=True) for _ in range(3)]
    assert (np.diff(blocks) == 1).all()
    assert len(np.unique(blocks, axis=0)) > 1
    rows = epoch(random_sample=True)
    assert (np.diff(rows) != 1).any()
    assert "compression" in options or (rows // 10 == np.arange(6)[:, None]).all()


@pytest.mark.parametrize("stored", ["f8", "f4", "i8", "u4", ">f8"])
def test_h5_ids_of_any_type_fit_or_are_an_error(tmp_path, stored):
    ids, vals, label = clicks(20)
    ids = abs(ids >> 8)
    ids[:, 0] = np.arange(20)

    def epoch(stored_ids):
        blocks = [(range(39, 78), vals), (range(39), stored_ids)]
        write_frame(tmp_path / "test_input_part_0.h5", blocks, range(78))
        write_frame(tmp_path / "test_output_part_0.h5", [([0], label.astype(stored))])
        return read(criteo.H5Dataset(tmp_path, False).batch_generator(8), (ids, vals, label))

    assert joined(epoch(ids.astype(stored))) == list(range(20))
    for place, value in enumerate([2**31, 1.5, np.nan, -(2**32)][: 4 if "f" in stored else 1]):
        wrong = ids.astype(stored)
        wrong[13, 38 - 12 * place] = value
        with pytest.raises(ValueError, match=r"part_0\.h5, row 13: 'ids' holds .*not fit int32"):
            epoch(wrong)


@pytest.mark.parametrize("kind", DataType)
def test_an_id_too_large_is_named(tmp_path, kind):
    ids, vals, label = clicks(8)
    ids = ids.astype(np.int64)
    ids[5, 20] = 2**31
    write(tmp_path, kind, (ids, vals, label), [2])
    with pytest.raises(ValueError, match=r"(record 1|row 3).*holds 2147483648.*not fit int32"):
        list(criteo.create_dataset(tmp_path, True, 1, 4, kind, LINES))


def test_mistakes(tmp_path):
    write(tmp_path, DataType.TFRECORD, clicks(8), [4], "latest_train")
    (tmp_path / "latest_train_0.tfrecord.idx").write_text("0 100\n")
    with pytest.raises(ValueError, match=r"batch_size \(5\) must be a multiple"):
        criteo.create_dataset(tmp_path, batch_size=5, line_per_sample=LINES)
    with pytest.raises(ValueError, match=r"has 78 value\(s\), but line_per_sample=1") as error:
        list(criteo.create_dataset(tmp_path, batch_size=1, line_per_sample=1))
    assert ".tfrecord, record" in error.value.__notes__[-1]
    with pytest.raises(FileNotFoundError, match="'test' and 'tfrecord'"):
        criteo.create_dataset(tmp_path, train_mode=False)
    write(tmp_path, DataType.H5, clicks(8), [4])
    (tmp_path / "train_output_part_10.h5").unlink()
    with pytest.raises(FileNotFoundError, match=r"no train_output_part_10\.h5"):
        criteo.H5Dataset(tmp_path)


@pytest.mark.parametrize("stream", [False, True])
def test_flatten_any_widths_after_any_dataset(stream):
    a, b = np.arange(60).reshape(5, 12), np.arange(15.0).reshape(5, 3)
    records = ml.NumpySlicesDataset({"a": a, "other": a, "b": b}, shuffle=False)
    records = records.filter(lambda *_: True) if stream else records
    flat = records.flatten(6, {"b": 1, "a": 4}, 3, {"a": "uint8"})
    batches = list(ml.deserialize(ml.serialize(flat)) if not stream else flat)
    assert [x.shape for x, _ in batches] == [(6, 1), (6, 1), (3, 1)]
    for number, expected in enumerate([b.reshape(-1, 1), a.reshape(-1, 4).astype("u1")]):
        np.testing.assert_array_equal(
            np.vstack([x[number] for x in batches]), expected, strict=True
        )


def test_the_example_learns(run_script):
    source = (ROOT / "examples/wide_and_deep.py").read_text()
    out = run_script(source, "--rows", 20_000, env={"OMP_NUM_THREADS": "1"})
    assert float(out.split("AUC ")[-1]) > 0.65
