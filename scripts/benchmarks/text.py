"""Text and tables beside their peers: python scripts/benchmarks/text.py [CASE...]

Needs torch, and Hugging Face datasets for the Parquet case. MindSpore lives in an environment of
its own, and is timed if --mindspore-python names that interpreter.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from timing import Rate, rate, ratio, table

LINES, WORDS, BATCH = 100_000, 50_000, 64
CSV_ROWS, PARQUET_ROWS = 500_000, 400_000
CSV_DEFAULTS = [0.0] * 10 + [""] * 2
SPECIAL = ["[PAD]", "[UNK]"]
Row = tuple[object, ...]


def write_corpus(folder: Path) -> None:
    """Lines of 5 to 40 words, drawn by Zipf's law, and a vocabulary that lacks the rare ones."""
    if (folder / "lines.txt").exists():
        return
    rng = np.random.default_rng(0)
    syllables = [a + b for a in "bcdfghklmnprstvwz" for b in ("a", "e", "i", "o", "u", "an", "er")]
    drawn = rng.integers(len(syllables), size=(2 * WORDS, 4)).tolist()
    spelled = ("".join(syllables[s] for s in row[: 1 + n % 4]) for n, row in enumerate(drawn))
    words = np.array(list(dict.fromkeys(spelled))[:WORDS], object)
    odds, lengths = 1 / np.arange(1, WORDS + 1), rng.integers(5, 41, LINES)
    text = np.split(rng.choice(words, lengths.sum(), p=odds / odds.sum()), lengths.cumsum()[:-1])
    (folder / "lines.txt").write_text(
        "".join(" ".join(line).capitalize() + " .\n" for line in text)
    )
    pieces = [*SPECIAL, ".", *words[:20_000], *syllables, *(f"##{s}" for s in syllables)]
    (folder / "vocab.txt").write_text("\n".join(dict.fromkeys(pieces)) + "\n")


def token_pipeline(module: Any, folder: Path, case: str, **workers: int) -> Any:
    """The same calls make ours and MindSpore's."""
    text = module.text
    vocab = text.Vocab.from_file(str(folder / "vocab.txt"))
    if case == "bert":
        tokenizer = text.BertTokenizer(vocab, lower_case=True)
    else:
        tokenizer = text.WhitespaceTokenizer()
    lines = module.TextFileDataset(str(folder / "lines.txt"), **workers)
    ids = lines.map([tokenizer, text.Lookup(vocab, "[UNK]")], **workers)
    return ids.padded_batch(BATCH, pad_info={}, **workers)


def best(rates: Iterator[Rate]) -> Rate:
    return max(rates, key=lambda found: found.median)


def mindspore_tokens(folder: Path, case: str) -> Rate:
    import mindspore.dataset as ds

    def with_workers(count: int) -> Rate:
        batches = token_pipeline(ds, folder, case, num_parallel_workers=count)
        return rate(lambda: batches.create_tuple_iterator(num_epochs=1, output_numpy=True))

    return best(map(with_workers, {1, min(os.cpu_count() or 1, 8)}))


def torch_rate(dataset: Any, **options: Any) -> Rate:
    """Shuffled, with no workers or one for each CPU, whichever is faster."""
    from torch.utils.data import DataLoader

    def with_workers(count: int) -> Rate:
        loader = DataLoader(
            dataset, shuffle=True, num_workers=count, persistent_workers=count > 0, **options
        )
        return rate(lambda: loader, lambda batch: len(batch["label"]))

    return best(map(with_workers, (0, os.cpu_count() or 1)))


def torch_tokens(folder: Path, case: str) -> Rate:
    import tokenizers
    import torch

    lines = (folder / "lines.txt").read_text().splitlines()
    ids = {word: n for n, word in enumerate((folder / "vocab.txt").read_text().splitlines())}
    bert = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    bert.normalizer = tokenizers.normalizers.BertNormalizer()
    bert.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()

    class Lines:
        def __len__(self) -> int:
            return len(lines)

        def __getitem__(self, row: int) -> list[int]:
            if case == "bert":
                return bert.encode(lines[row]).ids
            return [ids.get(word, 1) for word in lines[row].split()]

    def padded(rows: list[list[int]]) -> dict[str, Any]:
        batch = np.zeros((len(rows), max(map(len, rows))), np.int32)
        for target, row in zip(batch, rows, strict=True):
            target[: len(row)] = row
        return {"label": torch.from_numpy(batch)}

    return torch_rate(Lines(), batch_size=BATCH, collate_fn=padded)


def tokens(folder: Path, case: str, options: argparse.Namespace) -> Iterator[Row]:
    import mploader as ml

    write_corpus(folder)
    batches = token_pipeline(ml, folder, case)
    ours, name = rate(lambda: batches), f"lines to padded ids, {case}"
    batches.create_tuple_iterator().stop()
    peer = torch_tokens(folder, case)
    yield name, ours, "torch, tokenizing in `__getitem__`", peer, ratio(ours, peer)
    if options.mindspore_python:
        peer = Rate(*map(float, child(options.mindspore_python, "mindspore_tokens", folder, case)))
        yield name, ours, "MindSpore", peer, ratio(ours, peer)


def write_csv(path: Path, times: int) -> None:
    import pyarrow as pa
    import pyarrow.csv

    rng = np.random.default_rng(0)
    columns: dict[str, Any] = {f"x{n}": rng.normal(0, 100, CSV_ROWS).round(4) for n in range(10)}
    columns["city"] = rng.choice(["Lagos", "Lima", "Oslo", "Shenzhen", "San Francisco"], CSV_ROWS)
    columns["token"] = [f"u{n:08x}" for n in rng.integers(0, 2**32, CSV_ROWS).tolist()]
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    body = path.read_bytes().partition(b"\n")[2]
    with open(path, "ab") as out:
        out.writelines([body] * (times - 1))


def csv(folder: Path, case: str, options: argparse.Namespace) -> Iterator[Row]:
    import pyarrow.csv

    import mploader as ml

    write_csv(path := folder / "table.csv", 1)
    types = pyarrow.csv.ConvertOptions(column_types={f"x{n}": "float32" for n in range(10)})

    def whole_file() -> Iterator[list[np.ndarray]]:
        columns = [c.to_numpy() for c in pyarrow.csv.read_csv(path, convert_options=types)]
        for start in range(0, CSV_ROWS, 1024):
            yield [column[start : start + 1024] for column in columns]

    batches = ml.CSVDataset(path, ",", CSV_DEFAULTS, shuffle=False).batch(1024)
    ours = rate(lambda: batches)
    batches.create_tuple_iterator().stop()
    peer = rate(whole_file)
    yield "CSV in order", ours, "pyarrow, whole file in memory", peer, ratio(ours, peer)


def csv_peak_mib(path: Path, order: str) -> tuple[int]:
    """The most memory (PSS) that this process and its workers hold during one epoch."""
    import psutil

    import mploader as ml

    peak, me = 0, psutil.Process()
    batches = ml.CSVDataset(path, ",", CSV_DEFAULTS, shuffle=order == "shuffled").batch(1024)
    for number, _ in enumerate(batches):
        if number % 200 == 0:
            peak = max(peak, sum(p.memory_full_info().pss for p in [me, *me.children(True)]))
    return (peak >> 20,)


def csv_memory(folder: Path, case: str, options: argparse.Namespace) -> Iterator[Row]:
    write_csv(path := folder / "large.csv", 10)
    for order in ("in order", "shuffled"):
        (peak,) = child(sys.executable, "csv_peak_mib", path, order)
        yield f"CSV of {path.stat().st_size >> 20} MiB, {order}", f"peak {peak} MiB", "", "", ""
    path.unlink()


def parquet(folder: Path, case: str, options: argparse.Namespace) -> Iterator[Row]:
    import datasets
    import pyarrow as pa
    import pyarrow.parquet

    import mploader as ml

    rng, path = np.random.default_rng(0), folder / "table.parquet"
    features = rng.random(PARQUET_ROWS * 32, np.float32)
    columns = {
        "features": pa.FixedSizeListArray.from_arrays(features, 32),
        "label": rng.integers(10, size=PARQUET_ROWS),
        "weight": rng.random(PARQUET_ROWS, np.float32),
        "user": [f"u{n:08x}" for n in rng.integers(0, 2**32, PARQUET_ROWS).tolist()],
    }
    pyarrow.parquet.write_table(pa.table(columns), path, row_group_size=20_000)
    batches = ml.ParquetDataset(path).batch(256)
    ours = rate(lambda: batches)
    batches.create_tuple_iterator().stop()
    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_parquet(str(path), cache_dir=str(folder / "datasets"))
    peer = torch_rate(rows.with_format("torch"), batch_size=256)
    yield "Parquet, shuffled", ours, "datasets under torch's loader", peer, ratio(ours, peer)


def child(python: str, function: str, path: Path, argument: str) -> list[str]:
    """What one of this file's functions returns in a process of its own."""
    command = [python, __file__, "--call", function, str(path), argument]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.splitlines()[-1].split()


CASES: dict[str, Callable[[Path, str, argparse.Namespace], Iterator[Row]]] = {
    "csv": csv,
    "csv-memory": csv_memory,
    "whitespace": tokens,
    "bert": tokens,
    "parquet": parquet,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--mindspore-python", metavar="PATH")
    parser.add_argument("--call", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        result = globals()[options.call[0]](Path(options.call[1]), options.call[2])
        print(*(result if isinstance(result, tuple) else (result.median, result.spread)))
        return
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MPLOADER_CACHE=folder, HF_HOME=folder, HF_HUB_OFFLINE="1", GLOG_v="3")
        os.environ.update(HF_DATASETS_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
        cases = options.cases or CASES
        rows = (row for case in cases for row in CASES[case](Path(folder), case, options))
        table(["Case", "mploader, rows/s", "Peer", "Peer, rows/s", "Ratio"], rows)


if __name__ == "__main__":
    main()
