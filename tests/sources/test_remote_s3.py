"""Every file source against moto's S3 server on loopback, compared with the same local files."""

import gc
import gzip
import io
import json
import os
import struct
import subprocess
import sys
import tarfile
import urllib.request
import uuid

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import ROOT, eventually, workers_alive
from contract import assert_same_rows, check_source
from test_records_criteo import clicks, write

import mploader as ml
from mploader import criteo
from mploader.storage import object_store, ranges

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def server():
    command = [sys.executable, ROOT / "scripts/benchmarks/slow_s3.py", "5"]
    with (
        pytest.MonkeyPatch.context() as patch,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
    ):
        try:
            process.endpoint = process.stdout.readline().strip()
            assert process.endpoint.startswith("http://127.0.0.1:")
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            patch.setenv("no_proxy", "127.0.0.1")
            options = {"endpoint_url": process.endpoint, "key": "dummy", "secret": "dummy"}
            patch.setitem(fsspec.config.conf, "s3", options)
            process.s3 = fsspec.filesystem("s3", use_listings_cache=False)
            process.s3.mkdir("data")
            yield process
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def nothing_left_behind(server):
    """The server and the connections to it stay."""
    yield
    gc.collect()
    assert eventually(lambda: [p.pid for p in workers_alive()] == [server.pid])


@pytest.fixture
def upload(server):
    def copy(folder):
        prefix = f"data/{uuid.uuid4().hex}/a b"
        files = [path for path in folder.rglob("*") if path.is_file()]
        server.s3.pipe({f"{prefix}/{p.relative_to(folder)}": p.read_bytes() for p in files})
        return f"s3://{prefix}"

    return copy


def counts(server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{server.endpoint}/_counts") as answer:
        return json.load(answer)


def put(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)


def pictures(*names):
    return {name: RNG.bytes(50) for name in names}


def lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def cifar(root):
    put(root, {f"cifar-10-batches-bin/data_batch_{n}.bin": RNG.bytes(2 * 3073) for n in (1, 2)})
    return lambda at: ml.Cifar10Dataset(at, shuffle=False)


def mnist(root):
    images = gzip.compress(struct.pack(">4I", 0x803, 3, 28, 28) + RNG.bytes(3 * 784))
    labels = struct.pack(">2I", 0x801, 3) + b"\1\2\3"
    put(root, {"raw/train-images-idx3-ubyte.gz": images, "raw/train-labels-idx1-ubyte": labels})
    return lambda at: ml.MnistDataset(at, shuffle=False)


def image_folder(root):
    put(root, pictures("cat/1.jpg", "cat/deep/é+#2.PNG", "cat/.x.jpg", "cat-b/3.jpg", "dog/a.txt"))
    return lambda at: ml.ImageFolderDataset(f"{at}/", shuffle=False)


def manifest(root):
    names = "images/1.jpg", "./images/2.jpg"
    listed = lines(*({"source": name, "annotation": [{"name": name}]} for name in names))
    put(root, pictures(*names) | {"lists/a.manifest": listed})
    return lambda at: ml.ManifestDataset(f"{at}/lists/a.manifest", shuffle=False)


def celeba(root):
    put(root, pictures("img_align_celeba/1.jpg", "img_align_celeba/2.jpg"))
    put(root, {"anno/list_attr_celeba.txt": "2\nBald Young\n1.jpg 1 -1\n2.jpg -1 1\n"})
    return lambda at: ml.CelebADataset(at, shuffle=False)


def voc(root):
    box = "<xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax>"
    note = f"<annotation><object><name>%s</name><bndbox>{box}</bndbox></object></annotation>"
    put(root, {f"Annotations/{name}.xml": note % name for name in "abc"})
    put(root, pictures("JPEGImages/b.jpg", "JPEGImages/c.jpg"))
    put(root, {"ImageSets/Main/train.txt": "c\nb\n"})
    return lambda at: ml.VOCDataset(at, "Detection", shuffle=False)


def coco(root):
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in (1, 2)]
    notes = [{"image_id": n, "bbox": [n, 2, 3, 4], "category_id": 1} for n in (1, 2)]
    put(root, pictures("train/1.jpg", "train/2.jpg"))
    put(root, {"a.json": lines({"images": images, "annotations": notes})})
    return lambda at: ml.CocoDataset(f"{at}/train", f"{at}/a.json", shuffle=False)


def webdataset(root):
    for shard in range(2):
        with tarfile.open(root / f"0{shard}.tar", "w") as tar:
            for name, data in (pictures("a.jpg") | {"a.cls": b"%d" % shard}).items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return lambda at: ml.WebDataset(f"{at}/{{00..01}}.tar", shuffle=False)


def save(path, files=2):
    ml.NumpySlicesDataset({"x": np.arange(24).reshape(8, 3)}, shuffle=False).save(path, files)


def tfrecord(root):
    save(root / "a.tfrecord")
    save(root / "b.tfrecord.gz", 1)
    put(root, {"s.json": lines({"columns": {"x": {"type": "int64", "rank": 1, "shape": [3]}}})})
    return lambda at: ml.TFRecordDataset(f"{at}/*tfrecord*", f"{at}/s.json", shuffle=False)


def mindrecord(root):
    save(root / "a.mindrecord")
    return lambda at: ml.MindDataset(f"{at}/a.mindrecord", shuffle=False)


def hdf5(root):
    save(root / "a.h5")
    return lambda at: ml.HDF5Dataset(f"{at}/a*", shuffle=False)


def text(root):
    put(root, {"a.txt": "1\n2\n", "x/y/b.txt": gzip.compress(b"3\n"), ".c.txt": "4", "d.txt": ""})
    return lambda at: ml.TextFileDataset(f"{at}/**/*.txt", shuffle=False)


def csv(root):
    put(root, {"a.csv": "x,y\n1,2\n", "b.csv": "x,y\n3,4\n"})
    return lambda at: ml.CSVDataset([f"{at}/b.csv", f"{at}/a.csv"], shuffle=False)


def clue(root):
    put(root, {"train.json": lines({"sentence1": "a", "sentence2": "b", "label": "1"})})
    return lambda at: ml.CLUEDataset(f"{at}/train.json", shuffle=False)


def jsonl(root):
    put(root, {"a.jsonl": lines({"x": 1}, {"x": 2})})
    return lambda at: ml.JsonlDataset(f"{at}/?.jsonl", shuffle=False)


def parquet(root):
    for number, name in enumerate(["a.parquet", "day=1/b.parquet", "_c.parquet"]):
        put(root, {name: b""})
        pq.write_table(pa.table({"x": [number, 7]}), root / name)
    return lambda at: ml.ParquetDataset(at, shuffle=False)


@pytest.mark.parametrize(
    "make",
    [
        *(cifar, mnist, image_folder, manifest, celeba, voc, coco, webdataset),
        *(tfrecord, mindrecord, hdf5, text, csv, clue, jsonl, parquet),
    ],
)
def test_a_url_reads_as_the_path_does(tmp_path, upload, make):
    build = make(tmp_path)
    expected = list(build(str(tmp_path)))
    assert expected
    dataset = build(upload(tmp_path))
    if make in (image_folder, tfrecord):
        check_source(dataset, expected)
    else:
        assert_same_rows(list(dataset), expected)


@pytest.mark.parametrize("kind", list(criteo.DataType))
def test_criteo(tmp_path, upload, kind):
    write(tmp_path, kind, clicks(40), [20], "test")
    local, remote = (
        list(criteo.create_dataset(at, False, 1, 10, kind, 2))
        for at in (tmp_path, upload(tmp_path))
    )
    assert len(local) == 4
    assert_same_rows(remote, local)


def test_a_local_manifest_may_list_urls(tmp_path, upload):
    put(tmp_path, files := pictures("1.jpg", "x/2.jpg"))
    url = upload(tmp_path)
    put(tmp_path, {"list": lines(*({"source": f"{url}/{name}"} for name in files))})
    rows = ml.ManifestDataset(tmp_path / "list", shuffle=False)
    assert [image.tobytes() for image, _ in rows] == list(files.values())


def test_small_objects_are_fetched_together_and_once(tmp_path, upload, server):
    put(tmp_path, files := pictures(*(f"a/{n:02}.jpg" for n in range(48))))
    url = upload(tmp_path)
    counts(server)
    for _ in range(2):
        batches = ml.ImageFolderDataset(url, shuffle=False).batch(1, num_parallel_workers=2)
        assert b"".join(images.tobytes() for images, _ in batches) == b"".join(files.values())
    seen = counts(server)
    assert seen["gets"] == 48
    assert seen["at_once"] > 2


def test_a_large_object_is_fetched_in_ranges(tmp_path, upload, server, monkeypatch):
    monkeypatch.setattr(object_store, "RANGE_BYTES", 4096)
    put(tmp_path, {"data_batch_1.bin": RNG.bytes(20 * 3073)})
    url = upload(tmp_path)
    counts(server)
    remote, local = (list(ml.Cifar10Dataset(at, shuffle=False)) for at in (url, tmp_path))
    assert_same_rows(remote, local)
    assert counts(server)["gets"] == 16


def wide_table(root):
    """Three columns of 800 KB that do not compress, and one of 80 KB, in four row groups."""
    columns = {name: RNG.integers(1 << 62, size=(10_000, 10)) for name in "abc"}
    columns["n"] = RNG.integers(1 << 62, size=10_000)
    table = pa.table({name: values.tolist() for name, values in columns.items()})
    pq.write_table(table, root / "a.parquet", row_group_size=2500, use_dictionary=["n"])
    return columns


@pytest.mark.parametrize(("shuffle", "workers"), [(False, 0), (False, 2), (True, 2)])
def test_one_parquet_column_is_read_without_fetching_the_others(
    tmp_path, upload, server, monkeypatch, shuffle, workers
):
    monkeypatch.setattr(ranges, "BLOCK_BYTES", 150_000)
    ml.config.set_executor("processes" if workers else "inline")
    expected = wide_table(tmp_path)["b"].tolist()
    footer = pq.read_metadata(tmp_path / "a.parquet")
    column_bytes = sum(footer.row_group(n).column(1).total_compressed_size for n in range(4))
    url, tail_bytes = upload(tmp_path), 4096  # which are read to find the footer
    counts(server)
    for fetched in (column_bytes + tail_bytes, 0):
        dataset = ml.ParquetDataset(url, "b", shuffle=shuffle, num_parallel_workers=workers)
        rows = [row for (batch,) in dataset.batch(500) for row in batch.tolist()]
        assert sorted(rows) == sorted(expected) if shuffle else rows == expected
        assert counts(server)["bytes"] == fetched


def test_parquet_may_be_larger_than_the_cache(tmp_path, upload, monkeypatch):
    monkeypatch.setattr(ranges, "BLOCK_BYTES", 150_000)
    columns, url = wide_table(tmp_path), upload(tmp_path)
    monkeypatch.setenv("MPLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MPLOADER_REMOTE_CACHE_GB", "0.002")
    dataset = ml.ParquetDataset(url, shuffle=False, num_parallel_workers=0)
    assert_same_rows(list(dataset.batch(10_000)), [list(columns.values())])
    assert 0 < sum(map(os.path.getsize, tmp_path.glob("cache/*/remote/??/*"))) <= 2_000_000


@pytest.mark.parametrize("shuffle", [False, True])
def test_parquet_that_changes_after_its_footer_is_read_is_no_bad_sample(
    tmp_path, upload, server, shuffle
):
    ml.config.set_error_samples_mode("skip")
    ml.config.set_error_samples_limit(1.0)
    wide_table(tmp_path)
    dataset = ml.ParquetDataset(url := upload(tmp_path), "a", shuffle=shuffle)
    content = bytearray((tmp_path / "a.parquet").read_bytes())
    content[50_000] ^= 1
    server.s3.pipe(f"{url}/a.parquet", bytes(content))
    with pytest.raises(OSError, match=r"a\.parquet has changed since"):
        next(iter(dataset))


def test_a_changed_object_is_never_taken_for_the_old_one(tmp_path, upload, server):
    put(tmp_path, {"a/1.jpg": b"old", "a.txt": gzip.compress(b"old")})
    url = upload(tmp_path)
    unread = ml.ImageFolderDataset(url)
    assert [str(line) for (line,) in ml.TextFileDataset(f"{url}/a.txt")] == ["old"]
    server.s3.pipe({f"{url}/a/1.jpg": b"new", f"{url}/a.txt": gzip.compress(b"new")})
    with pytest.raises(OSError, match=f"{url}/a/1.jpg has changed since"):
        list(unread)
    assert [str(line) for (line,) in ml.TextFileDataset(f"{url}/a.txt")] == ["new"]
    assert [image.tobytes() for image, _ in ml.ImageFolderDataset(url)] == [b"new"]


def test_downloads_larger_than_the_cache(tmp_path, upload, monkeypatch):
    values = RNG.integers(1 << 60, size=(12, 2000))
    ml.NumpySlicesDataset({"x": values}, shuffle=False).save(tmp_path / "a.h5", 6)
    url = upload(tmp_path)
    monkeypatch.setenv("MPLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MPLOADER_REMOTE_CACHE_GB", "0.00015")
    ml.config.set_executor("inline")  # each further reader may hold files past the limit
    with pytest.warns(UserWarning, match="fetched again and again"):
        dataset = ml.HDF5Dataset(f"{url}/*", shuffle=False)
    assert_same_rows(list(dataset), [[row] for row in values])
    assert 0 < sum(map(os.path.getsize, tmp_path.glob("cache/*/remote/??/*"))) <= 150_000


def test_errors_name_the_url(tmp_path, upload):
    put(tmp_path, {"data_batch_1.bin": b"short", "a.h5": b"not HDF5"})
    url = upload(tmp_path)
    with pytest.raises(ValueError, match=f"^{url}/data_batch_1.bin has 5 bytes"):
        ml.Cifar10Dataset(url)
    with pytest.raises(ValueError, match=f"^{url}/a.h5 is damaged"):
        ml.HDF5Dataset(f"{url}/a.h5")
    with pytest.raises(FileNotFoundError, match=f"{url}/absent does not exist"):
        ml.ImageFolderDataset(f"{url}/absent")
    with pytest.raises(FileNotFoundError, match=r"s3://no-bucket/\*.csv matches no file"):
        ml.CSVDataset("s3://no-bucket/*.csv")
    with pytest.raises(IsADirectoryError, match=f"{url} is a folder"):
        ml.CSVDataset(url)
    with pytest.raises(ValueError, match="s4://a/b cannot be read"):
        ml.CSVDataset("s4://a/b")


def numbered(start):
    return ml.NumpySlicesDataset({"n": range(start, start + 6)}, shuffle=False)


@pytest.mark.parametrize(
    ("suffix", "source"), [("parquet", ml.ParquetDataset), ("mindrecord", ml.MindDataset)]
)
def test_saving_to_a_url(tmp_path, server, suffix, source):
    url = f"s3://data/{uuid.uuid4().hex}"
    urls = numbered(0).save(f"{url}/a[1].{suffix}", 2)
    assert [int(n) for (n,) in source(urls, shuffle=False)] == list(range(6))
    with pytest.raises(FileExistsError, match=f"^{url}/a"):
        numbered(10).save(f"{url}/a[1].{suffix}", 2)
    assert numbered(20).save(f"{url}/a[1].{suffix}", 2, overwrite=True) == urls
    assert [int(n) for (n,) in source(urls, shuffle=False)] == list(range(20, 26))
    numbered(0).save(tmp_path / f"a[1].{suffix}", 2)
    assert sorted(map(os.path.basename, server.s3.ls(url))) == sorted(os.listdir(tmp_path))


def test_an_upload_that_fails_changes_nothing(server, monkeypatch):
    url = f"s3://data/{uuid.uuid4().hex}"
    numbered(0).save(f"{url}/a.parquet", 2)
    before, upload = server.s3.cat(server.s3.ls(url)), object_store.Store.upload

    def refuse_the_second(store, path, key):
        if "00001-of" in key:
            raise PermissionError("no room")
        upload(store, path, key)

    monkeypatch.setattr(object_store.Store, "upload", refuse_the_second)
    for name in "ab":
        with pytest.raises(PermissionError, match="no room"):
            numbered(10).save(f"{url}/{name}.parquet", 2, overwrite=True)
    assert server.s3.cat(server.s3.ls(url)) == before
    with pytest.raises(ValueError, match="takes no uploads"):
        numbered(0).save(f"{server.endpoint}/a.parquet")
