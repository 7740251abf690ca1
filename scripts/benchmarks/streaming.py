"""Streaming from a local S3 and HTTP server that adds 20 ms to each request, beside other loaders.

    python scripts/benchmarks/streaming.py [--scales 1 10] [--seconds 2] [--only NAME ...]

The data is 64 files, each of one class, with 34 MB in all at scale 1. Each peer that is installed
is measured: datasets, webdataset, litdata and mosaicml-streaming. The last two read copies in their
own formats, and mploader's tar files have an index. Every loader shuffles as its manual advises,
has two workers, and starts with an empty cache in a process that has done its imports.

Rows a second are those of the first epoch from building the dataset on, cut off at --seconds after
the first batch. A rank's bytes are in multiples of an eighth of the files.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from object_server import ObjectServer
from timing import table

import mploader as ml

FILES, FILE_ROWS, ROW_BYTES, BATCH, WORKERS = 64, 128, 4096, 64, 2
GROUP_ROWS = 256
Batches = Iterable[np.ndarray]  # the labels of each


@dataclass(frozen=True)
class Trial:
    loader: str
    server: str
    scale: int
    world: int = 1
    seconds: float = float("inf")
    variables: dict[str, str] = field(default_factory=dict)
    cache: str = ""

    def s3(self, name: str) -> str:
        return f"s3://data/{self.scale}/{name}"

    def tars(self) -> list[str]:
        return [f"{self.server}/data/{self.scale}/tar/{n:02}.tar" for n in range(FILES)]


@dataclass
class Result:
    first_s: float
    rate: float
    cpu_s: float  # for each 100,000 rows
    classes: float
    checksum: int
    fetched: int = 0


def rows_of(label: int, scale: int) -> list[bytes]:
    data = np.random.default_rng(label).bytes(FILE_ROWS * scale * ROW_BYTES)
    return [data[start : start + ROW_BYTES] for start in range(0, len(data), ROW_BYTES)]


def write_parquet(folder: Path, scale: int) -> None:
    for label in range(FILES):
        rows = rows_of(label, scale)
        columns = pa.table({"bin": rows, "cls": [label] * len(rows)})
        options = {"use_dictionary": ["cls"], "write_statistics": ["cls"], "compression": "none"}
        pq.write_table(columns, folder / f"{label:02}.parquet", GROUP_ROWS, **options)


def write_tar(folder: Path, scale: int) -> None:
    for label in range(FILES):
        with tarfile.open(folder / f"{label:02}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number, row in enumerate(rows_of(label, scale)):
                for ending, data in (("bin", row), ("cls", b"%d" % label)):
                    (member := tarfile.TarInfo(f"{label}_{number}.{ending}")).size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    command = [sys.executable, "-m", "mploader", "index", str(folder)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def each_row(scale: int) -> Iterator[dict[str, object]]:
    return ({"bin": row, "cls": label} for label in range(FILES) for row in rows_of(label, scale))


def write_litdata(folder: Path, scale: int) -> None:
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_size=FILE_ROWS * scale)
    for number, row in enumerate(each_row(scale)):
        cache[number] = row
    cache.done()
    cache.merge()


def write_mds(folder: Path, scale: int) -> None:
    from streaming import MDSWriter

    size = FILE_ROWS * scale * (ROW_BYTES + 16) + 512
    with MDSWriter(out=str(folder), columns={"bin": "bytes", "cls": "int"}, size_limit=size) as out:
        for row in each_row(scale):
            out.write(row)


def ours(rows: ml.Dataset, trial: Trial) -> Batches:
    batches = rows.shard(trial.world, 0).batch(BATCH, num_parallel_workers=WORKERS)
    return (batch["cls"] for batch in batches.create_dict_iterator(1))


def by_torch(rows: object) -> Batches:
    from torch.utils.data import DataLoader

    return (batch["cls"].numpy() for batch in DataLoader(rows, BATCH, num_workers=WORKERS))


def by_datasets(builder: str, files: str | list[str], trial: Trial) -> Batches:
    import datasets
    from datasets.distributed import split_dataset_by_node

    rows = datasets.load_dataset(
        builder, data_files=files, split="train", streaming=True, cache_dir=trial.cache
    )
    return by_torch(split_dataset_by_node(rows.shuffle(0, buffer_size=1000), 0, trial.world))


def by_webdataset(trial: Trial) -> Batches:
    import webdataset as wds

    os.environ.update(RANK="0", WORLD_SIZE=str(trial.world))
    rows = wds.WebDataset(trial.tars(), shardshuffle=FILES, nodesplitter=wds.split_by_node)
    return by_torch(rows.shuffle(1000).map(lambda row: {"bin": row["bin"], "cls": int(row["cls"])}))


def by_litdata(trial: Trial) -> Batches:
    import litdata

    os.environ.update(GLOBAL_RANK="0", WORLD_SIZE=str(trial.world), NNODES=str(trial.world))
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting
    options = {"endpoint_url": trial.server}
    rows = litdata.StreamingDataset(
        trial.s3("litdata"), trial.cache, shuffle=True, storage_options=options
    )
    loader = litdata.StreamingDataLoader(rows, batch_size=BATCH, num_workers=WORKERS)
    return (batch["cls"].numpy() for batch in loader)


def by_mosaic(trial: Trial) -> Batches:
    import streaming

    os.environ.update(RANK="0", WORLD_SIZE=str(trial.world), LOCAL_WORLD_SIZE="1")
    streaming.base.dataset.maybe_init_dist = lambda: False  # the other ranks do not run
    options = {"remote": trial.s3("mds"), "local": trial.cache, "batch_size": BATCH}
    rows = streaming.StreamingDataset(shuffle=True, **options)
    rows.streams[0]._downloader.clean_up()  # or forked workers would share its connection
    return by_torch(rows)


COLUMNS = ["bin", "cls"]
# Each has the folder that it reads, and the module that it needs.
LOADERS: dict[str, tuple[str, str, Callable[[Trial], Batches]]] = {
    "mploader, Parquet": ("parquet", "s3fs", lambda t: ours(ml.ParquetDataset(t.s3("parquet")), t)),
    "mploader, tar": ("tar", "s3fs", lambda t: ours(ml.WebDataset(t.s3("tar/*.tar"), COLUMNS), t)),
    "mploader, tar by HTTP": ("tar", "s3fs", lambda t: ours(ml.WebDataset(t.tars(), COLUMNS), t)),
    "datasets, Parquet": (
        "parquet",
        "datasets",
        lambda t: by_datasets("parquet", t.s3("parquet/*"), t),
    ),
    "datasets, tar by HTTP": ("tar", "datasets", lambda t: by_datasets("webdataset", t.tars(), t)),
    "webdataset, by HTTP": ("tar", "webdataset", by_webdataset),
    "litdata": ("litdata", "litdata", by_litdata),
    "Mosaic": ("mds", "streaming.base", by_mosaic),
}
ONE_COLUMN = "one column"
WRITERS = {"parquet": write_parquet, "tar": write_tar, "litdata": write_litdata, "mds": write_mds}
OUR_MODULES = [
    "mploader.sources.tables.parquet",
    "mploader.sources.images.shards",
    "llvmlite.binding",
]


def run(trial: Trial) -> Result:
    """One loader's first epoch, in a process of its own."""
    os.environ.update(trial.variables, MPLOADER_CACHE=trial.cache)
    multiprocessing.set_start_method("fork", force=True)
    ml.config.set_seed(0)
    began, first_s, labels = time.perf_counter(), 0.0, []
    with contextlib.redirect_stdout(sys.stderr):
        if trial.loader == ONE_COLUMN:
            batches = ours(ml.ParquetDataset(trial.s3("parquet"), "cls"), trial)
        else:
            batches = LOADERS[trial.loader][2](trial)
        for batch in batches:
            labels.append(np.array(batch))
            first_s = first_s or time.perf_counter() - began
            if (seconds := time.perf_counter() - began) > first_s + trial.seconds:
                break
    del batches  # which ends its workers, so that their time counts
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    cpu_s, rows = sum(each.ru_utime + each.ru_stime for each in used), np.concatenate(labels)
    classes = float(np.mean([len(set(batch.tolist())) for batch in labels if len(batch) == BATCH]))
    return Result(first_s, len(rows) / seconds, cpu_s / len(rows) * 1e5, classes, zlib.crc32(rows))


def in_new_process(function: Callable[..., object], *arguments: object) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size * path.is_file()
    return total


class Bench:
    def __init__(self, server: ObjectServer, cache: Path, names: list[str], seconds: float) -> None:
        self.server, self.cache, self.names, self.seconds = server, cache, names, seconds

    def measure(self, trial: Trial) -> Result:
        shutil.rmtree(self.cache, ignore_errors=True)
        self.cache = Path(tempfile.mkdtemp(dir=self.cache.parent))  # Mosaic remembers a name
        self.server.taken()
        result = in_new_process(run, replace(trial, cache=str(self.cache)))
        assert isinstance(result, Result)
        return replace(result, fetched=sum(self.server.taken().values()))

    def folder(self, name: str, scale: int) -> Path:
        kind = LOADERS[name][0]
        if not (folder := self.server.folder / f"data/{scale}/{kind}").exists():
            folder.mkdir(parents=True)
            in_new_process(WRITERS[kind], folder, scale)
        return folder

    def rows(self, scale: int) -> Iterator[list[object]]:
        peers: list[Result] = []
        for name in sorted(self.names, key=lambda name: name.startswith("mploader")):
            is_ours, share = name.startswith("mploader"), bytes_in(self.folder(name, scale)) / 8
            whole = self.measure(Trial(name, self.server.url, scale, seconds=self.seconds))
            peers += [whole] * (not is_ours)
            fetched = gain = ""
            if is_ours or scale == 1:  # a peer takes too long over more
                fetched = (
                    f"{self.measure(Trial(name, self.server.url, scale, 8)).fetched / share:.2f}x"
                )
            if is_ours and peers:
                gain = f"{whole.rate / max(peer.rate for peer in peers):.1f}x"
            speed = f"{whole.first_s:.2f}", f"{whole.rate:,.0f}", gain, f"{whole.cpu_s:.1f}"
            yield [f"{scale}x", name, fetched, *speed, f"{whole.classes:.1f}"]

    def checks(self, name: str) -> Iterator[list[object]]:
        server, size = self.server, bytes_in(folder := self.folder(name, 1))
        usual = self.measure(trial := Trial(name, server.url, 1))
        if LOADERS[name][0] == "parquet":
            footers = [pq.read_metadata(path) for path in folder.iterdir()]
            chunks = (f.row_group(n).column(1) for f in footers for n in range(f.num_row_groups))
            column = sum(chunk.total_compressed_size for chunk in chunks)
            fetched = self.measure(replace(trial, loader=ONE_COLUMN, world=8)).fetched
            yield [name, f"A rank's bytes for a column of {column:,}, in {size:,}", f"{fetched:,}"]
        sizes, limit = [0], size // 20
        server.watch = lambda: sizes.append(sum(map(bytes_in, self.cache.glob("*/remote"))))
        small = self.measure(
            replace(trial, variables={"MPLOADER_REMOTE_CACHE_GB": str(limit / 1e9)})
        )
        server.watch, server.failing, server.failures = lambda: None, 0.05, 0
        failing = self.measure(trial)
        server.failing = 0
        yield [name, f"The most on disk, with a limit of {limit:,}", f"{max(sizes):,}"]
        yield [name, "Fetched with that limit", f"{small.fetched / size:.2f}x"]
        is_same = usual.checksum == small.checksum == failing.checksum
        yield [name, f"The same batches then, and with {server.failures} requests failing", is_same]


def is_installed(module: str) -> bool:
    spec = importlib.util.find_spec(module.partition(".")[0])
    return spec is not None and spec.origin != __file__


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of loaders' names")
    arguments = parser.parse_args()
    sys.path.append(sys.path.pop(0))  # Mosaic's package has this file's name
    chosen = (name for name in LOADERS if name.startswith(tuple(arguments.only)))
    names = [name for name in chosen if is_installed(LOADERS[name][1])]
    with tempfile.TemporaryDirectory() as folder, ObjectServer(Path(folder), 0.02) as server:
        os.environ.update(
            dict.fromkeys(["AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"], server.url),
            **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy"),
            **dict.fromkeys(["HF_HUB_OFFLINE", "LITDATA_DISABLE_VERSION_CHECK"], "1"),
            AWS_EC2_METADATA_DISABLED="true",
            AWS_DEFAULT_REGION="us-east-1",
            no_proxy="127.0.0.1",
            HF_HOME=f"{folder}/hub",
            MPLOADER_CACHE=f"{folder}/c",
        )
        imports = [*OUR_MODULES, "pyarrow.parquet", *(LOADERS[name][1] for name in names)]
        multiprocessing.set_forkserver_preload(["torch.utils.data", *imports])
        bench = Bench(server, Path(folder, "cache"), names, arguments.seconds)
        header = ["Size", "Loader", "Bytes of a rank of 8", "First batch (s)", "Rows/s"]
        header += ["Against the best peer", "CPU s per 100,000 rows", f"Classes in {BATCH} rows"]
        table(header, (row for scale in arguments.scales for row in bench.rows(scale)))
        checked = [name for name in ("mploader, Parquet", "mploader, tar") if name in names]
        if checked:
            rows = (row for name in checked for row in bench.checks(name))
            table(["Loader", "Measure", "Result"], rows)


if __name__ == "__main__":
    main()
