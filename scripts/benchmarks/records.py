"""Record files beside tf.data and h5py, and the memory that the Criteo loaders take.

    python scripts/benchmarks/records.py [CASE...] [--tfdata-python PATH]

Both loaders verify checksums and shuffle. tf.data interleaves the files, shuffles in a buffer and
parses whole batches. Without --tfdata-python, ours is timed alone.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from timing import Rate, rate, ratio, table

FILES, LINES, BATCH_ROWS = 4, 1000, 16_000
BERT = {"input_ids": 128, "input_mask": 128, "segment_ids": 128, "masked_lm_ids": 20, "next": 1}
CLICKS = {"feat_ids": 39 * LINES, "feat_vals": 39 * LINES, "label": LINES}
# The records, their number, and the batch size.
CASES = {
    "bert": ("bert", 100_000, 256),
    "bert-gzip": ("bert", 100_000, 256),
    "images": ("images", 1000, 64),
    "criteo-gzip": ("criteo", 192, 16),
    "criteo-cold": ("criteo", 1024, 16),
}


def clicks(rows: int) -> dict[str, np.ndarray]:
    """13 dense fields, and 26 whose ids are mostly small."""
    rng = np.random.default_rng(0)
    ids = (200_000 ** rng.random((rows, 39), np.float32)).astype(np.int32)
    values = np.ones((rows, 39), np.float32)
    ids[:, :13], values[:, :13] = np.arange(13), rng.random((rows, 13))
    return dict(zip(CLICKS, (ids, values, np.float32(rng.random((rows, 1)) < 0.25)), strict=True))


def records(kind: str, count: int) -> Any:
    import mploader as ml

    rng = np.random.default_rng(0)
    if kind == "images":
        sizes = rng.integers(50_000, 150_000, count)
        rows = [(np.frombuffer(rng.bytes(size), np.uint8), size % 1000) for size in sizes]
        return ml.GeneratorDataset(rows, ["image", "label"], num_parallel_workers=0)
    if kind == "bert":
        tops = {name: 30_000 if name in ("input_ids", "masked_lm_ids") else 2 for name in BERT}
        columns = {name: rng.integers(tops[name], size=(count, n)) for name, n in BERT.items()}
    else:
        columns = {name: c.reshape(count, -1) for name, c in clicks(count * LINES).items()}
    return ml.NumpySlicesDataset(columns, num_parallel_workers=0)


def ours(case: str, paths: list[str]) -> Iterable[Any]:
    import mploader as ml

    kind, _, batch = CASES[case]
    if kind == "images":  # they differ in length, so they are given one by one
        return ml.TFRecordDataset(paths, columns_list=["label", "image"])
    schema = ml.Schema()
    for name, width in (BERT if kind == "bert" else CLICKS).items():
        schema.add_column(name, "float32" if name in ("feat_vals", "label") else "int32", [width])
    return ml.TFRecordDataset(paths, schema).batch(batch)


def tfdata(case: str, paths: list[str]) -> Iterable[Any]:
    import tensorflow as tf

    (kind, _, batch), auto = CASES[case], tf.data.AUTOTUNE
    fixed = tf.io.FixedLenFeature
    features = {"label": fixed([], tf.int64), "image": fixed([], tf.string)}
    if kind != "images":
        features = {
            name: fixed([width], tf.float32 if name in ("feat_vals", "label") else tf.int64)
            for name, width in (BERT if kind == "bert" else CLICKS).items()
        }

    def parse(serialized: Any) -> Any:
        parsed = tf.io.parse_example(serialized, features).values()
        return tuple(tf.cast(c, tf.int32) if c.dtype == tf.int64 else c for c in parsed)

    files = tf.data.TFRecordDataset(paths, "GZIP" * ("gzip" in case), num_parallel_reads=FILES)
    return files.shuffle(4 * batch).batch(batch).map(parse, auto).prefetch(auto)


def measure(loader: Callable[..., Iterable[Any]], case: str, paths: list[str]) -> Rate:
    """Records a second. A cold run is one epoch of a new loader, from building it to the end."""
    if "cold" not in case:
        dataset = loader(case, paths)
        return rate(lambda: dataset)
    rates = []
    for _ in range(4):
        for path in paths:
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began = time.perf_counter()
        rates.append(sum(len(b[0]) for b in loader(case, paths)) / (time.perf_counter() - began))
    return Rate(median := float(np.median(rates[1:])), float(np.ptp(rates[1:])) / median)


def child(python: str, *arguments: object) -> Any:
    command = [python, __file__, "--child", json.dumps(arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def tfrecord_row(case: str, folder: Path, peer_python: str | None) -> list[object]:
    name = f"{case}.tfrecord{'.gz' * ('gzip' in case)}"
    paths = records(*CASES[case][:2]).save(folder / name, FILES)
    mine = Rate(*child(sys.executable, "ours", case, paths))
    if not peer_python:
        return [case, mine, "tf.data", "-", "-"]
    peer = Rate(*child(peer_python, "tfdata", case, paths))
    return [case, mine, "tf.data", peer, ratio(mine, peer)]


def hdf5_row(folder: Path) -> list[object]:
    """The peer reads whole chunks in a random order, and shuffles within every 16 of them."""
    import h5py

    import mploader as ml

    rows, chunk, rng = 256_000, 1000, np.random.default_rng()
    with h5py.File(path := folder / "chunked.h5", "w") as file:
        for name, values in clicks(rows).items():
            file.create_dataset(name, data=values, chunks=(chunk, values.shape[1]), compression=1)

    def by_hand() -> Iterator[list[np.ndarray]]:
        with h5py.File(path) as file:
            for starts in rng.permutation(np.arange(0, rows, chunk)).reshape(-1, 16):
                order = rng.permutation(16 * chunk)
                yield [np.vstack([d[s : s + chunk] for s in starts])[order] for d in file.values()]

    dataset = ml.HDF5Dataset(path).batch(BATCH_ROWS)
    mine, peer = rate(lambda: dataset), rate(by_hand)
    return ["hdf5-gzip", mine, "h5py", peer, ratio(mine, peer)]


def write_frame(path: Path, values: np.ndarray) -> None:
    """As ``DataFrame(values).to_hdf(path, key="fixed")``."""
    import h5py

    with h5py.File(path, "w") as file:
        frame = file.create_group("fixed")
        frame.attrs.update(pandas_type="frame", nblocks=1)
        frame["axis0"] = frame["block0_items"] = np.arange(values.shape[1])
        frame.create_dataset("block0_values", data=values, dtype="f8").attrs["transposed"] = 1


def memory_rows(folder: Path, rows: int = 512_000) -> Iterator[list[object]]:
    """The larger set is ten links to each file of the smaller."""
    (one := folder / "1").mkdir()
    (ten := folder / "10").mkdir()
    ids, values, labels = clicks(rows).values()
    write_frame(one / "train_input_part_0.h5", np.hstack([ids, values]))
    write_frame(one / "train_output_part_0.h5", labels)
    for name in ("train_0.tfrecord", "train_input_part.mindrecord0"):
        records("criteo", rows // LINES).save(one / name)
    for path in one.iterdir():
        for copy in range(10):
            os.link(path, ten / path.name.replace("0", str(copy)))
    for kind in ("TFRECORD", "MINDRECORD", "H5"):
        yield [kind, *(child(sys.executable, "memory", kind, str(data)) for data in (one, ten))]


def peak_memory(kind: str, folder: str) -> int:
    """MiB of anonymous and shared memory in this process and its workers, counted once."""
    import psutil

    from mploader import criteo

    peak, me = 0, psutil.Process()
    dataset = criteo.create_dataset(folder, True, 1, BATCH_ROWS, criteo.DataType[kind])
    for step, _ in enumerate(dataset.repeat().take(640)):
        if step % 64 == 63:
            reports = (Path(f"/proc/{p.pid}/smaps_rollup") for p in [me, *me.children(True)])
            lines = [line.split() for report in reports for line in report.read_text().splitlines()]
            peak = max(peak, sum(int(f[1]) for f in lines if f[0] in ("Pss_Anon:", "Pss_Shmem:")))
    return peak >> 10


def main() -> None:
    names = [*CASES, "hdf5-gzip", "memory"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(names)}")
    parser.add_argument("--tfdata-python", help="a Python that has TensorFlow")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        role, *given = json.loads(options.child)
        if role == "memory":
            return print(peak_memory(*given))
        found = measure(ours if role == "ours" else tfdata, *given)
        return print(json.dumps([found.median, found.spread]))
    if unknown := set(options.cases) - set(names):
        parser.error(f"there is no case {unknown.pop()}")
    cases = options.cases or names
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(MPLOADER_CACHE=str(folder / "cache"), TF_CPP_MIN_LOG_LEVEL="2")
        if timed := [case for case in cases if case != "memory"]:
            rows = (
                tfrecord_row(c, folder, options.tfdata_python) if c in CASES else hdf5_row(folder)
                for c in timed
            )
            table(["Case", "mploader, records/s", "Peer", "Peer, records/s", "Ratio"], rows)
        if "memory" in cases:
            table(
                ["Criteo format", "MiB, 512,000 rows", "MiB, ten times that"], memory_rows(folder)
            )
    return None


if __name__ == "__main__":
    main()
