"""A small set of files for every source and every way in which it reads them.

Each writer takes a folder and a vector of numbers below 100, one for each row. It returns the file
that holds the last of them, a function that builds the dataset, and the column that shows them.
"""

import gzip
import io
import json
import pickle
import struct
import tarfile
from unittest import mock

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from record_files import write_frame, write_tfrecord

import mploader as ml
from mploader import criteo

CASES = {}


def case(*variants):
    def register(write):
        for variant in variants or [None]:
            name = write.__name__ + (f"-{variant}" if variant else "")
            given = [variant] if variant else []
            CASES[name] = lambda folder, numbers, given=given: write(folder, numbers, *given)
        return write

    return register


def _filled(numbers, width):
    return np.repeat(np.uint8(numbers)[:, None], width, axis=1)


def _packed(data, how):
    return gzip.compress(data, mtime=0) if how in ("gzip", "streamed") else data


def _images(folder, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for row, number in enumerate(numbers):
        (folder / f"{row:03}.jpg").write_bytes(bytes([number]) * 9)
    return [f"{row:03}.jpg" for row in range(len(numbers))]


@case("binary", "pickled")
def cifar10(folder, numbers, how):
    for part, half in enumerate(np.array_split(numbers, 2), 1):
        if how == "binary":
            _filled(half, 3073).tofile(path := folder / f"data_batch_{part}.bin")
        else:
            content = {"data": _filled(half, 3072), "labels": half.tolist()}
            (path := folder / f"data_batch_{part}").write_bytes(pickle.dumps(content))
    return path, lambda **more: ml.Cifar10Dataset(folder, **more), "image"


@case()
def cifar100(folder, numbers):
    _filled(numbers, 3074).tofile(path := folder / "train.bin")
    return path, lambda **more: ml.Cifar100Dataset(folder, **more), "fine_label"


@case("plain", "gzip", "labels")
def mnist(folder, numbers, how):
    images = struct.pack(">4I", 0x803, len(numbers), 28, 28) + _filled(numbers, 784).tobytes()
    labels = struct.pack(">2I", 0x801, len(numbers)) + bytes(numbers.tolist())
    (path := folder / "train-images-idx3-ubyte").write_bytes(_packed(images, how))
    (other := folder / "train-labels-idx1-ubyte").write_bytes(labels)
    if how == "labels":
        return other, lambda **more: ml.FashionMnistDataset(folder, **more), "label"
    return path, lambda **more: ml.MnistDataset(folder, **more), "image"


@case("plain", "gzip", "streamed")
def tfrecord(folder, numbers, how):
    for part, half in enumerate(np.array_split(numbers, 2)):
        rows = [{"n": np.full(300, number)} for number in half]
        path = write_tfrecord(folder / f"{part}.tfrecord", rows, lambda data: _packed(data, how))

    def build(**more):
        held = 0 if how == "streamed" else 1 << 20
        with mock.patch("mploader.sources.records.tfrecord.HELD_BYTES", held):
            return ml.TFRecordDataset(folder / "*.tfrecord", **more)

    return path, build, "n"


@case()
def mindrecord(folder, numbers):
    rows = ml.NumpySlicesDataset(
        {"n": _filled(numbers, 300)}, shuffle=False, num_parallel_workers=0
    )
    small = {"HEADER_BYTES": 4096, "PAGE_BYTES": 16384}
    with mock.patch.multiple("mploader.formats.mindrecord_writer", **small):
        rows.save(path := folder / "data.mindrecord", overwrite=True)
    return path, lambda **more: ml.MindDataset(path, **more), "n"


@case("plain", "gzip", "lzf", "virtual")
def hdf5(folder, numbers, how):
    values = _filled(numbers, 3000)
    with h5py.File(path := folder / "data.h5", "w") as file:
        packing = {"compression": how, "chunks": (4, 3000)} if how in ("gzip", "lzf") else {}
        file.create_dataset("n", data=values, **packing)
    opened = path
    if how == "virtual":
        layout = h5py.VirtualLayout(values.shape, values.dtype)
        layout[:] = h5py.VirtualSource(path.name, "n", values.shape)
        with h5py.File(opened := folder / "whole.h5", "w") as file:
            file.create_virtual_dataset("n", layout)
    return path, lambda **more: ml.HDF5Dataset(opened, **more), "n"


@case()
def clicks(folder, numbers):
    values = np.float64(_filled(numbers, 78))
    write_frame(folder / "test_input_part_0.h5", [(list(range(78)), values)])
    path = write_frame(folder / "test_output_part_0.h5", [([0], values[:, :1])])

    def build(shuffle, num_parallel_workers):
        rows = criteo.create_dataset(folder, False, batch_size=1, data_type=criteo.DataType.H5)
        return rows.map(
            ml.transforms.TypeCast("f8"), "labels", num_parallel_workers=num_parallel_workers
        )

    return path, build, "labels"


def _lines(path, lines, how=None):
    path.write_bytes(_packed("".join(f"{line}\n" for line in lines).encode(), how))
    return path


@case("plain", "gzip")
def text(folder, numbers, how):
    for part, half in enumerate(np.array_split(numbers, 2)):
        path = _lines(folder / f"{part}.txt", [f"{number:02}" for number in half], how)
    return path, lambda **more: ml.TextFileDataset(folder / "*.txt", **more), "text"


@case()
def csv(folder, numbers):
    path = _lines(folder / "data.csv", ["n,m", *(f"{number:02},x" for number in numbers)])
    return path, lambda **more: ml.CSVDataset(path, column_defaults=[0], **more), "n"


@case("jsonl", "clue")
def objects(folder, numbers, how):
    rows = [{"sentence1": "a", "sentence2": "b", "label": f"{number:02}"} for number in numbers]
    path = _lines(folder / "train.json", map(json.dumps, rows))
    kind = ml.JsonlDataset if how == "jsonl" else ml.CLUEDataset
    return path, lambda **more: kind(path, **more), "label"


@case("ordered", "unpacked")
def parquet(folder, numbers, how):
    pq.write_table(pa.table({"n": numbers}), path := folder / "data.parquet", row_group_size=8)

    def build(**more):
        dataset = ml.ParquetDataset(path, **more)
        dataset.source.scattered = how == "unpacked"
        return dataset

    return path, build, "n"


@case()
def tar(folder, numbers):
    with tarfile.open(path := folder / "data.tar", "w") as archive:
        for row, number in enumerate(numbers):
            member = tarfile.TarInfo(f"{row:03}.cls")
            member.size = 2
            archive.addfile(member, io.BytesIO(b"%02d" % number))
    return path, lambda **more: ml.WebDataset(path, **more), "label"


@case()
def manifest(folder, numbers):
    rows = zip(_images(folder, numbers), numbers, strict=True)
    lines = [json.dumps({"source": name, "annotation": [{"name": f"{n:02}"}]}) for name, n in rows]
    path, classes = _lines(folder / "list", lines), {f"{n:02}": n for n in range(100)}
    return path, lambda **more: ml.ManifestDataset(path, class_indexing=classes, **more), "label"


@case()
def celeba(folder, numbers):
    rows = zip(_images(folder, numbers), numbers, strict=True)
    lines = [f"{name} {' '.join(f'{number:07b}')}" for name, number in rows]

    def build(**more):
        return ml.CelebADataset(folder, **more).map(
            lambda bits: bits @ 2 ** np.arange(7)[::-1], "attr"
        )

    return _lines(folder / "list_attr_celeba.txt", lines), build, "attr"


@case()
def coco(folder, numbers):
    images = [{"id": row, "file_name": name} for row, name in enumerate(_images(folder, numbers))]
    notes = [
        {"image_id": row, "bbox": [number] * 4, "category_id": 1}
        for row, number in enumerate(numbers.tolist())
    ]
    (path := folder / "notes.json").write_text(json.dumps({"images": images, "annotations": notes}))
    return path, lambda **more: ml.CocoDataset(folder, path, **more), "bbox"


@case()
def voc(folder, numbers):
    stems = [name[:-4] for name in _images(folder / "JPEGImages", numbers)]
    for place in ("ImageSets/Main", "Annotations"):
        (folder / place).mkdir(parents=True, exist_ok=True)
    _lines(folder / "ImageSets/Main/train.txt", stems)
    for stem, n in zip(stems, numbers, strict=True):
        box = f"<xmin>{n}</xmin><ymin>{n}</ymin><xmax>{2 * n}</xmax><ymax>{2 * n}</ymax>"
        note = f"<annotation><object><name>a</name><bndbox>{box}</bndbox></object></annotation>"
        path = _lines(folder / f"Annotations/{stem}.xml", [note])
    return path, lambda **more: ml.VOCDataset(folder, "Detection", **more), "bbox"


@case()
def arrow(folder, numbers):
    table = pa.table({"n": numbers})
    with pa.ipc.new_file(path := folder / "a.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=8)
    return path, lambda **more: ml.ArrowDataset(path, **more), "n"


@case()
def tokens(folder, numbers):
    rows = ml.NumpySlicesDataset({"tokens": _filled(numbers, 5).astype("u2")}, shuffle=False)
    rows.save(path := folder / "a.bin", overwrite=True)
    return path, lambda **more: ml.TokenDataset(path, **more), "tokens"
