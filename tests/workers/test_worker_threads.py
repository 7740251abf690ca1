"""Threads inside a worker process, ours and the user's, leave its channel and status page alone."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mploader as ml
from mploader import vision


def test_shuffled_parquet_is_right_with_a_cold_cache(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (8, 512, 2048), np.uint8)
    for n, part in enumerate(values):
        table = pa.table({"id": np.arange(512) + 512 * n, "x": [row.tobytes() for row in part]})
        pq.write_table(table, tmp_path / f"{n}.parquet", row_group_size=64)
    for _ in range(5):
        for path in tmp_path.iterdir():
            os.utime(path)  # so that it is unpacked again
        batches = list(ml.ParquetDataset(tmp_path, num_parallel_workers=2).batch(64))
        ids, x = map(np.concatenate, zip(*batches, strict=True))
        assert np.array_equal(x[np.argsort(ids)], values.reshape(-1, 2048))


def test_a_function_may_call_transforms_on_its_own_threads():
    def flipped(n):
        images = [np.full((128, 128, 3), n + k, np.uint8) for k in range(24)]
        with ThreadPoolExecutor(8) as pool:
            return np.stack(list(pool.map(vision.HorizontalFlip(), images)))[:, 5, 5, 0]

    rows = ml.NumpySlicesDataset(range(24), shuffle=False).map(flipped, num_parallel_workers=2)
    for _ in range(3):
        assert [x.tolist() for (x,) in rows] == [list(range(n, n + 24)) for n in range(24)]


@pytest.mark.parametrize("on_thread", [False, True])
def test_a_pipeline_inside_a_function_does_not_change_the_row_that_is_blamed(on_thread):
    def read_another():
        return list(ml.NumpySlicesDataset(range(50)).map(lambda x: x))

    def fatal(n):
        if n == 3:
            ThreadPoolExecutor(1).submit(read_another).result() if on_thread else read_another()
            os.kill(os.getpid(), signal.SIGKILL)
        return n

    rows = ml.NumpySlicesDataset(range(5), shuffle=False).map(fatal, num_parallel_workers=1)
    with pytest.raises(RuntimeError, match=r"It was at row 3\b"):
        list(rows)
