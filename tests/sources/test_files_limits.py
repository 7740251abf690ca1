"""What a file claims cannot take much memory or time, and neither can many files."""

import gc
import gzip
import io
import json
import pickle
import struct
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import ROOT
from contract import EXECUTORS, numbers_of
from file_cases import CASES
from record_files import example, framed, masked_crc, varint, write_tfrecord

import mploader as ml
from mploader.sources import perfile

CLAIMS = []


def refused(cause):
    """Registers a function that writes a file in the current folder, and builds its dataset."""
    return lambda build: CLAIMS.append((build, cause)) or build


def saved(name, content):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def bomb(unit, head=b""):
    """Of 10 GiB."""
    return gzip.compress(head) + gzip.compress(unit * ((4 << 20) // len(unit))) * 2560


@refused("inflates to over 500 times")
def text_bomb():
    return ml.TextFileDataset(saved("a.gz", bomb(b"a\n")))


@refused("inflates to over 500 times")
def endless_record():
    length = struct.pack("<Q", 10 << 30)
    return ml.TFRecordDataset(saved("a.gz", bomb(b"\0", length + masked_crc(length))))


@refused("more records than the file has bytes")
def empty_records():
    return ml.TFRecordDataset(saved("a.gz", bomb(framed(b""))[:2_000_000]))


@refused("inflates to over 500 times")
def mnist_bomb():
    saved("train-labels-idx1-ubyte", struct.pack(">2I", 0x801, 0))
    saved("train-images-idx3-ubyte.gz", bomb(b"\0", struct.pack(">4I", 0x803, 2**31, 28, 28)))
    return ml.MnistDataset(".")


@refused("cut short")
def long_record():
    length = struct.pack("<Q", 1 << 59)
    return ml.TFRecordDataset(saved("a", length + masked_crc(length) + bytes(99)))


@refused("needs 1,208,925")
def schema_shape():
    schema = ml.Schema({"columns": {"a": {"type": "int64", "shape": [2**40, 2**40]}}})
    return ml.TFRecordDataset(saved("a", framed(example({"a": np.arange(3)}))), schema)


@refused("claims 1,099,511,627,776 records")
def mindrecord_rows():
    (path,) = ml.NumpySlicesDataset({"n": [1]}).save("a.mindrecord")
    with open(path, "r+b") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        header = header.replace(b'"end_row_id":1', b'"end_row_id":%d' % 2**40)
        file.seek(0)
        file.write(len(header).to_bytes(8, "little") + header)
    return ml.MindDataset(path)


def cifar(content):
    saved("test_batch", content)
    return ml.Cifar10Dataset(".")


@refused("claims a value of")
def pickle_length():
    return cifar(b"\x80\x05\x96" + struct.pack("<Q", 1 << 34) + b".")


@refused("must hold a dict")
def pickle_memo():
    return cifar(b"\x80\x02]r\xff\xff\xff\x7f.")


@refused("unfolds to over 16 times")
def pickle_repeats():
    labels = [1]
    for _ in range(30):
        labels = [labels] * 4
    return cifar(pickle.dumps({"data": 1, "labels": labels}))


@refused("nested more than 32 deep")
def pickle_depth():
    return cifar(b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".")


@refused("values in tuples")
def pickle_key():
    return cifar(b"\x80\x02})" + b"2\x86" * 100 + b"K\x01s.")


@refused("claim 281,474,976,710,656 bytes")
def hdf5_rows():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("a", (2**46,), "f4", chunks=(1024,))
    return ml.HDF5Dataset("a.h5")


@refused("nested more than 64 deep")
def hdf5_depth():
    with h5py.File("a.h5", "w") as file:
        file.create_group("a/" * 500)
    return ml.HDF5Dataset("a.h5")


@refused("rows are kept in the file lost.h5")
def hdf5_without_its_source():
    layout = h5py.VirtualLayout((4,), "i8")
    layout[:] = h5py.VirtualSource("lost.h5", "a", (4,))
    with h5py.File("a.h5", "w") as file:
        file.create_virtual_dataset("a", layout)
    return ml.HDF5Dataset("a.h5")


def parquet_claiming(rows, **options):
    pq.write_table(pa.table({"a": range(777)}), out := io.BytesIO())
    content = out.getvalue()
    start = -8 - int.from_bytes(content[-8:-4], "little")
    footer = content[start:-8].replace(varint(2 * 777), varint(2 * rows))
    content = content[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1"
    return ml.ParquetDataset(saved("a.parquet", content), **options)


@refused("claims 1,099,511,627,776 rows")
def parquet_rows():
    return parquet_claiming(2**40)


@refused("does not hold the number of rows")
def parquet_short_group():
    return parquet_claiming(1000, shuffle=False)


@refused("does not hold the number of rows")
def parquet_short_group_shuffled():
    return parquet_claiming(1000)


@refused(None)
def parquet_long_dictionary():
    column = pa.DictionaryArray.from_arrays(np.zeros(60_000, "i4"), ["x" * 200_000])
    pq.write_table(pa.table({"a": column}), "a.parquet", store_schema=False)
    return ml.ParquetDataset("a.parquet", shuffle=False).take(2)


@refused("nested more than 64 deep")
def json_depth():
    return ml.JsonlDataset(saved("a", '{"a":' * 99 + "1" + "}" * 99))


@refused("not a JSON object")
def json_great_depth():
    return ml.JsonlDataset(saved("a", '{"a":' + "[" * 200_000 + "]" * 200_000 + "}"))


@refused("over 10,000 different keys")
def json_keys():
    return ml.JsonlDataset(saved("a", "".join(f'{{"k{n}":1}}\n' for n in range(20_000))))


@refused(None)
def json_keys_that_are_left_out():
    lines = (json.dumps({"a": '\\"{:', "m": {n: 1}}) + "\n" for n in range(20_000))
    return ml.JsonlDataset(saved("a", "".join(lines)), ["a"]).take(2)


@refused("over 100,000 columns")
def csv_columns():
    return ml.CSVDataset(saved("a", "k," * 2_000_000))


def tar_of(name, content=b""):
    with tarfile.open("a.tar", "w") as archive:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return ml.WebDataset("a.tar")


@refused("the limit is 4,096")
def tar_name():
    return tar_of("a" * 9999 + ".cls")


@refused("'npy' of row 0")
def tar_array():
    header = {"descr": "<f8", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(out := io.BytesIO(), header)
    return tar_of("a.npy", out.getvalue())


@refused("number of files")
def tar_ranges():
    return ml.WebDataset("{0..99999}-{0..99999}.tar")


@refused("padded to 100,000 numbers")
def coco_padding():
    note = {"image_id": 1, "segmentation": [[0] * 100_000] + [[0]] * 50_000}
    content = {"images": [{"id": 1, "file_name": "a"}], "annotations": [note]}
    return ml.CocoDataset(".", saved("a.json", json.dumps(content)), "Stuff")


@refused("nested too deeply")
def coco_depth():
    return ml.CocoDataset(".", saved("a.json", "[" * 200_000), encoding="utf-8")


@refused("nested too deeply")
def manifest_depth():
    return ml.ManifestDataset(saved("a", '{"a":' * 200_000))


@refused("amplification")
def xml_entities():
    path, build, _ = CASES["voc"](Path.cwd(), np.arange(1))
    levels = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    saved(path, f'<!DOCTYPE a [<!ENTITY e0 "xxxxxxxxxx">{levels}]><annotation>&e12;</annotation>')
    return build()


@refused("may have 4,294,967,296")
def sparse_image():
    (Path.cwd() / "a").mkdir()
    with open("a/a.jpg", "wb") as file:
        file.truncate(1 << 36)
    return ml.ImageFolderDataset(".")


@refused("nested too deeply")
def pipeline_depth():
    return ml.deserialize(json_filepath=saved("a.json", '{"children":[' * 200_000))


@refused("over 1000 times")
def pipeline_text():
    data = {"$type": "array", "value": ["<U1", [100_001], ["x" * 100_000] + [""] * 100_000]}
    return ml.deserialize({"mploader_format": 1, "op_type": "NumpySlicesDataset", "data": data})


def test_claims_past_the_limits_are_refused_in_little_memory_and_time(run_script, tmp_path):
    source = f"""
        import os, resource, signal, sys, psutil, pytest
        sys.path += [{str(ROOT / "tests")!r}, {str(ROOT / "tests" / "sources")!r}]
        import mploader as ml, test_files_limits
        from mploader.formats import compressed

        ml.config.set_executor("inline")
        most = psutil.Process().memory_info().vms + (3 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        for build, cause in test_files_limits.CLAIMS:
            print(build.__name__, file=sys.stderr, flush=True)
            signal.setitimer(signal.ITIMER_PROF, 30)  # of CPU, with room to compile
            os.mkdir(folder := os.path.join(sys.argv[1], build.__name__))
            os.chdir(folder)
            if cause is None:
                assert len(list(build())) == 2
                continue
            with pytest.raises(ValueError, match=cause):
                list(build())
            compressed.FREE_BYTES = 16 << 20  # the first has tried the real one
        # Not ru_maxrss, which starts at the size of the process that started this one.
        print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10)
    """
    assert int(run_script(source, tmp_path)) < 1200


def python_objects(root):
    """How many are reachable through containers and our own instances."""
    seen, waiting = {}, [root]
    while waiting:
        if id(item := waiting.pop()) not in seen:
            seen[id(item)] = item
            ours = type(item).__module__.startswith("mploader")
            if ours or isinstance(item, list | tuple | dict | set):
                waiting += (i for i in gc.get_referents(item) if not isinstance(i, type | int))
    return len(seen)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("text-plain", ml.TextFileDataset),
        ("csv", ml.CSVDataset),
        ("objects-jsonl", ml.JsonlDataset),
        ("tfrecord-plain", ml.TFRecordDataset),
        ("tfrecord-gzip", ml.TFRecordDataset),
        ("mindrecord", ml.MindDataset),
        ("hdf5-plain", ml.HDF5Dataset),
        ("parquet-ordered", ml.ParquetDataset),
        ("tar", ml.WebDataset),
    ],
)
def test_a_list_of_files_holds_no_object_for_each(tmp_path, monkeypatch, name, kind):
    """A forked worker would copy the page of each object that it touched."""
    monkeypatch.setattr(perfile, "MOST_OBJECTS", 2)
    path, _, column = CASES[name](tmp_path, np.array([7, 7]))
    few, many = (kind([path] * count, num_parallel_workers=2) for count in (3, 30))
    for rows in few, many:
        assert set(numbers_of(rows.project(column), 0)) == {7}
    assert python_objects(many.source) == python_objects(few.source)


@pytest.mark.parametrize("name", ["manifest", "celeba", "coco", "voc"])
def test_a_list_of_images_holds_no_object_for_each(tmp_path, monkeypatch, name):
    monkeypatch.setattr(perfile, "MOST_OBJECTS", 2)
    counts = []
    for rows in (3, 30):
        (tmp_path / str(rows)).mkdir()
        dataset = CASES[name](tmp_path / str(rows), np.arange(rows))[1]()
        counts.append(python_objects(next(s for s in dataset._lineage() if not s._children).source))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_an_hdf5_file_that_is_open_before_the_fork(tmp_path, method):
    ml.config.set_multiprocessing_start_method(method)
    path, build, _ = CASES["hdf5-lzf"](tmp_path, np.arange(96))
    with h5py.File(path) as file:
        assert file["n"][5, 0] == 5
        dataset = build(shuffle=False, num_parallel_workers=4 if method == "fork" else 1)
        for rows in (dataset, ml.DataLoader(dataset, None)):
            assert list(numbers_of(rows, 0)) == list(range(96))
        assert file["n"][95, 0] == 95


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_flipped_byte_in_one_of_three_tfrecord_files(tmp_path, executor):
    ml.config.set_executor(executor)
    for part in range(3):
        write_tfrecord(tmp_path / f"{part}.tfrecord", [{"n": np.full(9, part)}] * 4)
    size, content = (
        len(framed(example({"n": np.zeros(9, int)}))),
        (tmp_path / "1.tfrecord").read_bytes(),
    )
    (tmp_path / "1.tfrecord").write_bytes(content[: 3 * size - 5] + b"\0" + content[3 * size - 4 :])
    dataset = ml.TFRecordDataset(tmp_path / "*", shuffle=False, num_parallel_workers=2)
    for rows in (dataset, ml.DataLoader(dataset, None)):
        seen = []
        with pytest.raises(
            ValueError, match=rf"1\.tfrecord, record 2 at byte {2 * size}: .*checksum"
        ):
            seen.extend(numbers_of(rows, 0))
        assert seen == [0, 0, 0, 0, 1, 1]
