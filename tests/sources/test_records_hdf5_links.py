"""HDF5 files with links, virtual datasets, C's strings and datasets that cannot be read."""

import h5py
import numpy as np
import pytest
from h5py import h5d, h5s, h5t

import mploader as ml


def table(dataset):
    rows = list(dataset.create_dict_iterator(1))
    return {name: [row[name].tolist() for row in rows] for name in rows[0]}


@pytest.mark.parametrize("workers", [0, 2])
def test_links_are_columns(tmp_path, workers):
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file["data"], file["group/text"] = [5, 6], ["a", "bc"]
        file.create_dataset("group/z", data=[7, 8], compression="gzip")
    with h5py.File(path := tmp_path / "main.h5", "w") as file:
        file["data"] = [1, 2]
        file["hard"], file["soft"] = file["data"], h5py.SoftLink("/data")
        file["external"] = h5py.ExternalLink("part.h5", "/data")
        file["far"] = h5py.ExternalLink("part.h5", "/group")
        file["g/up"], file["dangling"] = h5py.SoftLink("/"), h5py.SoftLink("/gone")
    dataset = ml.HDF5Dataset(path, shuffle=False, num_parallel_workers=workers)
    own = {name: [1, 2] for name in ("data", "hard", "soft")}
    assert table(dataset) == own | {"external": [5, 6], "far/text": ["a", "bc"], "far/z": [7, 8]}
    (tmp_path / "part.h5").unlink()
    with pytest.raises(OSError, match=r"part\.h5 has gone"):
        table(dataset)
    with pytest.raises(ValueError, match=r"'external' links to /data in part\.h5"):
        ml.HDF5Dataset(path)
    assert table(ml.HDF5Dataset(path, ["soft"], shuffle=False)) == {"soft": [1, 2]}


def test_links_cannot_multiply_without_limit(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        group = file.create_group("a")
        for _ in range(10):
            inner = group.create_group("0")
            group.update({str(n): inner for n in range(1, 50)})
            group = inner
    with pytest.raises(ValueError, match="over 10,000 paths"):
        ml.HDF5Dataset(path)


@pytest.mark.parametrize(
    ("second", "error"), [({"x": [3, 4]}, None), ({}, "no such dataset"), ({"x": [3]}, "too small")]
)
def test_a_virtual_dataset_needs_all_its_rows(tmp_path, second, error):
    layout, outer = h5py.VirtualLayout((4,), "i8"), h5py.VirtualLayout((4,), "i8")
    for number, content in enumerate([{"x": [1, 2]}, second]):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.update(content)
        layout[2 * number : 2 * number + 2] = h5py.VirtualSource(f"{number}.h5", "x", (2,))
    outer[:] = h5py.VirtualSource(".", "inner", (4,))
    with h5py.File(path := tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("inner", layout)
        file.create_virtual_dataset("x", outer)
    if error:
        with pytest.raises(ValueError, match=rf"1\.h5.*{error}"):
            ml.HDF5Dataset(path, ["x"])
    else:
        assert table(ml.HDF5Dataset(path, ["x"], shuffle=False)) == {"x": [1, 2, 3, 4]}


def test_a_string_of_c_ends_at_its_null(tmp_path):
    values = np.array([b"giraffe", b"cat\0ffe"], "S8")
    (text := h5t.C_S1.copy()).set_size(8)
    (record := h5t.create(h5t.COMPOUND, 8)).insert(b"name", 0, text)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["padded"] = values
        for name, kind in ((b"name", text), (b"record", record)):
            made = h5d.create(file.id, name, kind, h5s.create_simple((2,)))
            made.write(h5s.ALL, h5s.ALL, values, kind)
    cut = ["giraffe", "cat"]
    expected = {"name": cut, "padded": ["giraffe", "cat\0ffe"], "record/name": cut}
    assert table(ml.HDF5Dataset(path, shuffle=False)) == expected


def test_an_unreadable_dataset_harms_only_those_who_ask(tmp_path):
    (wide := h5t.STD_I64LE.copy()).set_size(16)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"] = [1, 2]
        h5d.create(file.id, b"wide", wide, h5s.create_simple((2,)))
        file.create_group("frame").attrs["pandas_type"] = "frame"
    assert table(ml.HDF5Dataset(path, ["x"], shuffle=False)) == {"x": [1, 2]}
    with pytest.raises(ValueError, match="'wide' cannot be read"):
        ml.HDF5Dataset(path)
