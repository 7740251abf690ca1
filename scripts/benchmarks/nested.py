"""Times nested columns beside pyarrow and Hugging Face ``datasets``, and at ten times the size.

The JSON rows need ``datasets``, and are left out without it.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from timing import rate, ratio, table

import mploader as ml

BATCH = 256
WORDS = ["the", "of", "and", "a", "to", "in", "is", "you", "that", "it", "was", "with", "they"]


def write_parquet(path: Path, count: int) -> Path:
    """Rows of a label and 1 to 128 token ids."""
    rng = np.random.default_rng(0)
    bounds = np.concatenate([[0], rng.integers(1, 129, count).cumsum()])
    ids = pa.ListArray.from_arrays(bounds, rng.integers(0, 50_000, bounds[-1], np.int32))
    pq.write_table(pa.table({"ids": ids, "label": rng.integers(0, 10, count)}), path, 50_000)
    return path


def write_chats(path: Path, count: int) -> Path:
    """Conversations of 2 to 8 turns. In one of five, a turn calls a tool and has no content."""
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, rng.integers(5, 60))) for _ in range(1000)]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    with open(path, "w") as file:
        for number, turns in enumerate(rng.integers(2, 9, count).tolist()):
            messages = [
                {"role": ("user", "assistant")[turn % 2], "content": texts[(number + turn) % 1000]}
                for turn in range(turns)
            ]
            messages[1:2] = messages[1:2] if number % 5 else [call]
            print(json.dumps({"id": number, "messages": messages}), file=file)
    return path


def taken(whole: pa.Table) -> Iterator[tuple[np.ndarray, ...]]:
    """Shuffled batches of a table in memory, as labels, values and offsets. They are not padded."""
    order = np.random.permutation(len(whole))
    for first in range(0, len(order), BATCH):
        batch = whole.take(order[first : first + BATCH])
        ids = batch["ids"].chunk(0)
        yield batch["label"].to_numpy(), ids.values.to_numpy(), ids.offsets.to_numpy()


def taken_and_padded(whole: pa.Table) -> Iterator[tuple[np.ndarray, ...]]:
    for labels, values, offsets in taken(whole):
        lengths = np.diff(offsets)
        ids = np.zeros((len(labels), lengths.max()), values.dtype)
        ids[np.arange(ids.shape[1]) < lengths[:, None]] = values
        yield ids, labels


def padded_parquet(path: Path) -> ml.Dataset:
    return ml.ParquetDataset(path).padded_batch(BATCH)


def batched_chats(path: Path) -> ml.Dataset:
    return ml.JsonlDataset(path, ["id", "messages"], shuffle=False).batch(BATCH)


CASES: dict[str, tuple[Callable[[Path, int], Path], Callable[[Path], ml.Dataset]]] = {
    "Parquet": (write_parquet, padded_parquet),
    "JSON lines": (write_chats, batched_chats),
}


def speeds(parquet: Path, chats: Path) -> Iterator[list[object]]:
    def row(
        name: str, ours: ml.Dataset, peer: Callable[[], object], **more: object
    ) -> list[object]:
        mine, theirs = rate(lambda: ours, **more), rate(peer, **more)
        return [name, mine, theirs, ratio(mine, theirs)]

    whole, ours = pq.read_table(parquet).combine_chunks(), padded_parquet(parquet)
    yield row("Shuffled Parquet, padded, beside `take` alone", ours, lambda: taken(whole))
    yield row("The same, beside `take` and padding", ours, lambda: taken_and_padded(whole))
    if importlib.util.find_spec("datasets") is None:
        return
    import datasets

    stream = datasets.load_dataset("json", data_files=str(chats), split="train", streaming=True)
    yield row(
        "Chat rows as dicts, in batches, beside `datasets` streaming",
        batched_chats(chats),
        lambda: ([batch["id"]] for batch in stream.iter(BATCH)),
    )
    one = {"samples_in": lambda _: 1}
    rows = ml.JsonlDataset(chats, ["id", "messages"], shuffle=False)
    yield row("The same, a row at a time", rows, lambda: stream, **one)
    members = ml.JsonlDataset(chats, shuffle=False)
    yield row("A row at a time, with a column for each member", members, lambda: stream, **one)


def first_epoch(case: str, path: Path) -> None:
    """Print the seconds to build a dataset and read it, and the most memory of its own it held."""
    ml.config.set_num_parallel_workers(0)
    process, most = psutil.Process(), 0
    for _ in CASES[case][1](path.with_stem("warm-up")):  # so that compiling is not counted
        pass
    began = time.perf_counter()
    for number, _ in enumerate(CASES[case][1](path)):
        if number % 50 == 0:
            memory = process.memory_info()
            most = max(most, memory.rss - getattr(memory, "shared", 0))
    print(json.dumps([time.perf_counter() - began, most]))


def growth(folder: Path, counts: dict[str, int]) -> Iterator[list[object]]:
    for case, count in counts.items():
        write = CASES[case][0]
        write(folder / f"warm-up.{case[:4]}", 5000)
        for rows in count // 10, count:
            path = write(folder / f"{rows}.{case[:4]}", rows)
            command = [sys.executable, __file__, "--first-epoch", case, str(path)]
            seconds, held = json.loads(subprocess.check_output(command))
            size = path.stat().st_size
            yield [case, f"{rows:,}", f"{size / 1e6:.0f}", f"{seconds:.2f}", f"{held / 1e6:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of Parquet")
    parser.add_argument("--chats", type=int, default=200_000)
    parser.add_argument("--first-epoch", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_epoch:
        return first_epoch(options.first_epoch[0], Path(options.first_epoch[1]))
    with tempfile.TemporaryDirectory() as name:
        folder, counts = Path(name), {"Parquet": options.rows, "JSON lines": options.chats}
        os.environ.update(HF_HOME=str(folder / "hf"), HF_HUB_OFFLINE="1")
        table(
            ["First epoch, no workers", "Rows", "File, MB", "Seconds", "Memory, MB"],
            growth(folder, counts),
        )
        print()
        files = (folder / f"{count}.{case[:4]}" for case, count in counts.items())
        table(["Rows a second", "mploader", "Peer", "Ratio"], speeds(*files))
    return None


if __name__ == "__main__":
    main()
