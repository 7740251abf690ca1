import os
import pickle

import h5py
import numpy as np
import pytest
from contract import assert_same_rows, check_source
from record_files import column, write_frame

import mploader as ml
from mploader.formats import hdf5, hdf5_rows
from mploader.sources.records import hdf5 as hdf5_source
from mploader.sources.records import packed

STORAGES = [
    {},
    {"chunks": (4, 3, 2)},
    {"chunks": (5, 2, 1), "compression": "gzip", "shuffle": True},
]


def test_contract_over_files_stored_in_different_ways(tmp_path):
    values, expected = np.random.default_rng(0).random((3, 11, 3, 2)), []
    for part, options in enumerate(STORAGES):
        ids, words = np.arange(11, dtype=">i2") + part, [f"é{n}" * n for n in range(11)]
        pairs = np.array([(n % 2, b"ab"[: n % 3]) for n in ids], [("on", "?"), ("tag", "S2")])
        with h5py.File(tmp_path / f"{part}.h5", "w", userblock_size=512 * (part == 0)) as file:
            file.create_dataset("group/values", data=values[part], **options)
            file["ids"], file["pairs"], file["words"], file["version"] = ids, pairs, words, 3
        expected += zip(
            values[part],
            ids.astype("i2"),
            pairs["on"],
            pairs["tag"].astype(str),
            words,
            strict=True,
        )
    dataset = ml.HDF5Dataset(tmp_path / "*.h5", shuffle=False)
    assert dataset.get_col_names() == ["group/values", "ids", "pairs/on", "pairs/tag", "words"]
    check_source(dataset, expected)


@pytest.mark.parametrize("shuffle", [False, True])
def test_large_gzip_chunks_with_edges_and_a_gap(tmp_path, shuffle):
    values = np.random.default_rng(0).integers(1000, size=(9000, 25)).astype(">i4")
    values[4000:] = 7
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        options = {"chunks": (400, 10), "compression": "gzip", "shuffle": shuffle, "fillvalue": 7}
        stored = file.create_dataset("x", values.shape, values.dtype, **options)
        stored[:4000], stored[7200:] = values[:4000], values[7200:]
    assert np.array_equal(next(iter(ml.HDF5Dataset(path, shuffle=False).batch(9000)))[0], values)


def test_a_dataset_of_array_type(tmp_path):
    values = np.arange(12).reshape(4, 3)
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        for name, compression in (("a", None), ("b", "gzip")):
            file.create_dataset(name, (4,), ("i8", (3,)), compression=compression)[...] = values
    assert_same_rows(list(ml.HDF5Dataset(path, shuffle=False)), [[row, row] for row in values])


def test_what_was_never_written_is_the_fill_value(tmp_path):
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file.create_dataset("chunked", (6,), "i4", chunks=(2,), fillvalue=7)[2:4] = 1
        file.create_dataset("plain", (6,), "i4", fillvalue=8)
        layout = h5py.VirtualLayout((6,), "i4")
        layout[:] = h5py.VirtualSource(file["chunked"])
        file.create_virtual_dataset("virtual", layout)
    with h5py.File(path):  # the user may have it open
        rows = np.array(list(ml.HDF5Dataset(path, shuffle=False))).T.tolist()
    assert rows == [[7, 7, 1, 1, 7, 7], [8] * 6, [7, 7, 1, 1, 7, 7]]


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_a_frame_has_its_columns_in_its_own_order(tmp_path, layout, options):
    whole, real = np.arange(40, dtype="i4").reshape(20, 2), np.arange(20, dtype="f4")[:, None] / 2
    blocks = [(["c", "a"], whole), (["b"], real)]
    path = write_frame(tmp_path / "data.h5", blocks, ["a", "b", "c"], layout, **options)
    expected = list(zip(whole[:, 1], real[:, 0], whole[:, 0], strict=True))
    assert_same_rows(list(ml.HDF5Dataset(path, shuffle=False)), expected)
    assert (
        column(ml.HDF5Dataset(path, "frame", shuffle=False), "frame") == np.array(expected).tolist()
    )


def test_frames_written_by_pandas(corpus):
    fixed, table = (
        ml.HDF5Dataset(corpus / f"ctr/h5_{layout}/mixed_dtypes.h5", shuffle=False)
        for layout in ("fixed", "table")
    )
    assert fixed.get_col_names() == ["id", "val", "label", "id2", "flag"]
    assert fixed.output_types() == [np.int32, np.float32, np.int64, np.int32, bool]
    assert_same_rows(list(table), list(fixed))


def test_no_pickle_is_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = write_frame(tmp_path / "data.h5", [(["a"], np.zeros((3, 1)))], layout="table")
    with h5py.File(path, "r+") as file:
        file["frame"].attrs["non_index_axes"] = np.bytes_(pickle.dumps(Marker(), 0))
    with pytest.raises(ValueError, match=r"data\.h5.*asks to run posix\.mkdir"):
        ml.HDF5Dataset(path)

    path = write_frame(path, [(["a"], np.zeros((1, 1))), (["b"], np.zeros((1, 1)))])
    with h5py.File(path, "r+") as file:
        del file["frame/block1_values"]
        objects = file.create_dataset("frame/block1_values", (1,), h5py.vlen_dtype("u1"))
        objects[0], objects.attrs["PSEUDOATOM"] = (
            np.frombuffer(pickle.dumps(Marker()), "u1"),
            "object",
        )
    with pytest.raises(ValueError, match="'b' is stored as a pickle"):
        ml.HDF5Dataset(path)
    assert column(ml.HDF5Dataset(path, "a"), "a") == [0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("held", [0, 1 << 20])
def test_a_shuffle_inflates_each_chunk_about_once(tmp_path, monkeypatch, held):
    monkeypatch.setattr(hdf5, "_SLAB_BYTES", 1)
    monkeypatch.setattr(hdf5_source, "HELD_BYTES", held)
    monkeypatch.setattr(packed, "_MIXED_BYTES", 8000)
    reads, read = [], hdf5_rows.read_slab
    monkeypatch.setattr(hdf5_rows, "read_slab", lambda *given: reads.append(1) or read(*given))
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file.create_dataset("id", data=np.arange(5000), chunks=(100,), compression="gzip")
    order = column(ml.HDF5Dataset(path, num_parallel_workers=0), "id")
    assert 50 <= len(reads) <= 60
    assert sorted(order) == list(range(5000))
    assert len({row // 100 for row in order[:50]}) > 5
    shards = [column(ml.HDF5Dataset(path, num_shards=4, shard_id=n), "id") for n in range(4)]
    assert np.array_equal(np.sort(shards, axis=None), np.arange(5000))


def test_errors_name_the_file_and_the_cause(tmp_path):
    with h5py.File(one := tmp_path / "one.h5", "w") as file:
        x = file.create_dataset("x", data=np.arange(9000), chunks=(3000,), compression="gzip")
        file["y"], chunk = np.zeros(2), x.id.get_chunk_info(0).byte_offset
    with h5py.File(two := tmp_path / "two.h5", "w") as file:
        file["x"] = np.zeros(3, "f4")
    with pytest.raises(ValueError, match=r"one\.h5, the datasets differ in length"):
        ml.HDF5Dataset(one)
    with pytest.raises(ValueError, match=r"two\.h5, 'x' is float32 \[\], but in .* int64"):
        ml.HDF5Dataset([one, two], "x")
    with pytest.raises(ValueError, match=r"two\.h5, columns_list names the column 'y'"):
        ml.HDF5Dataset([one, two], "y")
    with open(one, "r+b") as file:
        file.seek(chunk + 20)
        file.write(b"damage")
    with pytest.raises(ValueError, match=r"one\.h5, row 0: its chunk of '/x' is damaged"):
        list(ml.HDF5Dataset(one, "x", shuffle=False))
    assert len(ml.HDF5Dataset.from_path(two)) == 3
    os.truncate(two, os.path.getsize(two) - 1)
    with pytest.raises(ValueError, match=r"two\.h5 is damaged, is cut short"):
        ml.HDF5Dataset(two)
