"""Tokens and recommenders beside their peers: python scripts/benchmarks/tokens.py [CASE...]

The peers are grain, datasets with torch and zstandard, and pyarrow. GPT-2's tokenizer is fetched
by huggingface_hub unless --tokenizer names a tokenizer.json. With --cpu, everything runs in one
process and the rates are for a second of CPU.
"""

from __future__ import annotations

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv, parquet
from timing import Rate, ratio, table

import mploader as ml
from mploader import text, transforms

LENGTH, BATCH, TABLE_BATCH, BUCKETS = 1024, 8, 4096, 1_000_000
DENSE, SPARSE = [f"I{n}" for n in range(13)], [f"C{n}" for n in range(26)]
LISTS = [f"ids{n}" for n in range(8)]
Epoch = Callable[[], Iterable[int]]  # gives the tokens or rows of each batch
Row = tuple[object, ...]
options = argparse.Namespace()


def rate(epoch: Epoch, seconds: float = 0.6) -> Rate:
    """The median of three runs after an untimed one. A run is whole epochs, unless one is long."""
    clock = time.process_time if options.cpu else time.perf_counter

    def run(least: float) -> float:
        count, began = 0, clock()
        while clock() - began < least:
            for size in epoch():
                count += size
                if clock() - began > 3 * least:
                    break
        return count / (clock() - began)

    run(seconds / 3)
    return Rate.of([run(seconds) for _ in range(3)])


def token_files(folder: Path) -> Iterator[Row]:
    import grain

    rng, corpora = np.random.default_rng(0), []
    for name, count in (("web", 70_000), ("code", 30_000)):
        lengths = rng.lognormal(np.log(300), 1, count).astype(int).clip(1, 8 * LENGTH)
        tokens = rng.integers(50_000, size=lengths.sum(), dtype=np.uint16)
        documents = np.split(tokens, lengths.cumsum()[:-1])
        rows = ml.GeneratorDataset(documents, "tokens", shuffle=False, num_parallel_workers=0)
        (path,) = rows.save(folder / f"{name}.bin")
        corpora.append((path, np.append(0, lengths.cumsum())))

    class Documents:
        def __init__(self, path: str, bounds: np.ndarray, longest: int) -> None:
            self.tokens = np.asarray(np.memmap(path, np.uint16, "r"))
            self.bounds, self.longest = bounds.tolist(), longest

        def __len__(self) -> int:
            return len(self.bounds) - 1

        def __getitem__(self, row: int) -> dict[str, np.ndarray]:
            tokens = self.tokens[self.bounds[row] : self.bounds[row + 1]]
            return {"tokens": tokens[: self.longest].astype(np.int32)}

    for split in (True, False):
        mixed = ml.mix([ml.TokenDataset(path) for path, _ in corpora], [0.7, 0.3])
        packed = (
            mixed.pack(LENGTH) if split else mixed.pack(LENGTH, split=False, too_long="truncated")
        )
        batches = packed.batch(BATCH)
        sources = [Documents(*corpus, 8 * LENGTH if split else LENGTH) for corpus in corpora]
        shuffled = [grain.MapDataset.source(source).shuffle(seed=0) for source in sources]
        theirs = grain.MapDataset.mix(shuffled, [0.7, 0.3]).to_iter_dataset(grain.ReadOptions(0, 0))
        lengths_wanted = {"tokens": LENGTH}
        if split:
            pack = grain.experimental.ConcatThenSplitIterDataset
            theirs = pack(theirs, length_struct=lengths_wanted)
        else:
            pack = grain.experimental.FirstFitPackIterDataset
            theirs = pack(theirs, length_struct=lengths_wanted, num_packing_bins=256)
        theirs = theirs.batch(BATCH)
        ours = rate(lambda batches=batches: (batch[0].size for batch in batches))
        peer = rate(lambda theirs=theirs: (batch["tokens"].size for batch in theirs))
        name = "joined and cut" if split else "whole documents"
        yield (
            f"Token files, mixed and packed, {name} (tokens)",
            ours,
            "Grain",
            peer,
            ratio(ours, peer),
        )


def write_text(folder: Path, tokenizer: Any) -> list[str]:
    """Documents of the vocabulary's own words, drawn by Zipf's law, in four compressed files."""
    rng, texts = np.random.default_rng(0), []
    pieces = tokenizer.decode_batch([[n] for n in range(256, tokenizer.get_vocab_size())])
    words = np.array([piece for piece in pieces if piece[1:].isalpha() and piece[0] == " "], object)
    odds = 1 / np.arange(1, len(words) + 1)
    for file in range(4):
        lengths = rng.lognormal(np.log(300), 1, 600).astype(int) + 1
        drawn = rng.choice(words, lengths.sum(), p=odds / odds.sum())
        own = ["".join(part) + "." for part in np.split(drawn, lengths.cumsum()[:-1])]
        with pa.output_stream(folder / f"web{file}.jsonl.zst", "zstd") as out:
            out.write("".join(json.dumps({"text": each}) + "\n" for each in own).encode())
        texts += own
    return texts


def compressed_text(folder: Path) -> Iterator[Row]:
    import datasets
    import tokenizers
    import torch
    from huggingface_hub import hf_hub_download

    path = options.tokenizer or hf_hub_download("openai-community/gpt2", "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    texts, pattern = write_text(folder, tokenizer), str(folder / "*.jsonl.zst")
    rows = ml.JsonlDataset(pattern).map(text.Tokenizer(path, eos_token=0), "text", "tokens")
    batches = rows.pack(LENGTH).batch(BATCH)
    ours = rate(lambda: (batch[0].size for batch in batches), 1.5)

    def packed(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        encoded = tokenizer.encode_batch_fast(batch["text"])
        ids = [*itertools.chain.from_iterable([*each.ids, 0] for each in encoded)]
        return {"ids": [ids[at : at + LENGTH] for at in range(0, len(ids) - LENGTH + 1, LENGTH)]}

    stream = datasets.load_dataset("json", data_files=pattern, split="train", streaming=True)
    stream = stream.map(packed, batched=True, remove_columns="text").with_format("torch")
    workers = 0 if options.cpu else 2
    loader = torch.utils.data.DataLoader(stream, BATCH, num_workers=workers)
    peer = rate(lambda: (batch["ids"].numel() for batch in loader), 1.5)
    name = "`.jsonl.zst` to packed GPT-2 tokens"
    yield f"{name} (tokens)", ours, "`datasets` streaming", peer, ratio(ours, peer)

    def alone() -> Iterator[int]:
        for start in range(0, len(texts), 100):
            yield sum(map(len, tokenizer.encode_batch_fast(texts[start : start + 100]))) + 100

    # The bound is that of every core doing nothing but tokenise.
    one_core, cores = rate(alone), workers or 1
    bound = Rate(one_core.median * cores, one_core.spread)
    yield "The same", ours, "The tokenizer alone", bound, f"{ours.median / bound.median:.0%}"


def write_criteo(path: Path, rows: int = 400_000) -> None:
    rng = np.random.default_rng(0)
    cells = {"label": pa.array(rng.integers(2, size=rows))}
    for name in DENSE:
        counts = rng.lognormal(2, 2, rows).astype(np.int64).clip(0, 10**6) - 2
        cells[name] = pa.array(counts, mask=rng.random(rows) < 0.2)
    ids = pa.array([f"{n:08x}" for n in rng.integers(1 << 32, size=100_000)])
    for name in SPARSE:
        cells[name] = ids.take(
            pa.array(rng.integers(len(ids), size=rows), mask=rng.random(rows) < 0.1)
        )
    layout = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    csv.write_csv(pa.table(cells), path, layout)


def criteo_in_pyarrow(path: Path) -> Iterator[tuple[np.ndarray, ...]]:
    digits = np.zeros(256, np.uint8)
    digits[[*b"0123456789abcdef"]] = range(16)

    def hashed(column: pa.Array) -> np.ndarray:
        ids = compute.fill_null(column, b"00000000")
        nibbles = digits[np.frombuffer(ids.buffers()[1], np.uint8, 8 * len(ids), 8 * ids.offset)]
        bits = (nibbles[::2] << 4 | nibbles[1::2]).view(">u4").astype(np.uint64)
        bits += 0x9E3779B97F4A7C15
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        return ((bits ^ bits >> 31) % BUCKETS).view(np.int64)

    types = dict.fromkeys(["label", *DENSE], pa.int32()) | dict.fromkeys(SPARSE, pa.string())
    reading = csv.ReadOptions(
        use_threads=not options.cpu, block_size=4 << 20, column_names=[*types]
    )
    converting = csv.ConvertOptions(check_utf8=False, column_types=types, strings_can_be_null=True)
    for block in csv.open_csv(path, reading, csv.ParseOptions(delimiter="\t"), converting):
        counts = np.stack([block[name].fill_null(0).to_numpy() for name in DENSE], 1)
        dense = np.log1p(counts.clip(0).astype(np.float32))
        sparse = np.stack([hashed(block[name].cast(pa.binary(8))) for name in SPARSE], 1)
        whole = sparse, dense, block["label"].to_numpy()
        for start in range(0, len(block), TABLE_BATCH):
            yield tuple(column[start : start + TABLE_BATCH] for column in whole)


def criteo(folder: Path) -> Iterator[Row]:
    write_criteo(path := folder / "train.txt")
    defaults = dict.fromkeys(["label", *DENSE], 0)
    rows = ml.CSVDataset(path, "\t", defaults, [*defaults, *SPARSE], shuffle=False, fill_empty=True)
    rows = rows.map([transforms.Stack(), transforms.Log1p(minimum=0)], DENSE, "dense")
    steps = [transforms.Stack(), text.ParseHex(), transforms.HashBuckets(BUCKETS)]
    batches = rows.map(steps, SPARSE, "sparse").batch(TABLE_BATCH)
    for column, expected in zip(next(iter(batches)), next(criteo_in_pyarrow(path)), strict=True):
        np.testing.assert_array_equal(column, expected)
    ours = rate(lambda: (len(batch[0]) for batch in batches))
    peer = rate(lambda: (len(batch[0]) for batch in criteo_in_pyarrow(path)))
    name = "Raw Criteo to dense and hashed batches (rows)"
    yield name, ours, "pyarrow and NumPy", peer, ratio(ours, peer)


def jagged(folder: Path, rows: int = 400_000) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    cells = {"label": pa.array(rng.integers(2, size=rows))}
    for name in LISTS:
        bounds = np.append(0, (rng.zipf(2, rows) - 1).clip(0, 500).cumsum())
        cells[name] = pa.ListArray.from_arrays(bounds, rng.integers(BUCKETS, size=bounds[-1]))
    parquet.write_table(pa.table(cells), path := folder / "clicks.parquet", row_group_size=50_000)
    batches = ml.ParquetDataset(path, shuffle=True).jagged_batch(TABLE_BATCH)
    ours = rate(lambda: (len(batch[0]) for batch in batches))
    whole = parquet.read_table(path).combine_chunks().to_batches()[0]

    def in_memory() -> Iterator[int]:
        order = rng.permutation(rows)
        for start in range(0, rows, TABLE_BATCH):
            batch = whole.take(order[start : start + TABLE_BATCH])
            for name in LISTS:
                batch[name].values.to_numpy(), np.diff(batch[name].offsets.to_numpy())
            yield len(batch["label"].to_numpy())

    peer = rate(in_memory)
    name = "Jagged batches from shuffled Parquet (rows)"
    yield name, ours, "pyarrow in memory", peer, ratio(ours, peer)


CASES = {"packing": token_files, "text": compressed_text, "criteo": criteo, "jagged": jagged}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--tokenizer", help="the path of a tokenizer.json")
    parser.add_argument("--cpu", action="store_true", help="use one process, and count CPU time")
    parser.parse_args(namespace=options)
    if options.cpu:
        ml.config.set_executor("inline")
    with tempfile.TemporaryDirectory() as folder:
        rows = (row for name in options.cases or CASES for row in CASES[name](Path(folder)))
        table(["Work, a second", "mploader", "Peer", "Its rate", "Ratio"], rows)


if __name__ == "__main__":
    main()
