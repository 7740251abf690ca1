"""The rows of the matrix: a workload, the conditions, and what is measured."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Literal

import matrix_data as data

CPUS = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Case:
    """``measure`` is one of these. All but the first run once in each of ``--repeats`` processes.

    ``rate``         samples a second over whole epochs, after a first that is not timed
    ``job``          the same from building the loader to the end of ``epochs`` epochs
    ``first batch``  the time from building the loader until each of ``ranks`` has a batch
    ``scale``        ``job`` and its memory, beside those of a tenth of the rows
    """

    title: str
    work: data.Workload
    measure: Literal["rate", "job", "first batch", "scale"] = "rate"
    mindspore: bool = False  # it could be the faster peer
    drop_in: bool = True  # ``DataLoader`` and its like apply
    workers: int | None = None  # for every loader, in place of its best number
    persistent: bool = True
    start_method: str | None = None
    step_s: float = 0.0  # of Python in the consumer, for each batch
    settle_s: float = 0.0  # before a rate is timed, if more than a run
    cold_files: bool = False
    memory_mib: int | None = None  # that each process may add to its private memory
    cold_kernels: bool = False
    ranks: int = 1
    epochs: int = 1


_SMALL = data.Vectors(32_768, 256)
_IMAGES = data.Vectors(4096, 64, 3 * 64 * 64)
_CIFAR = data.Cifar(50_000, 256)
_DECODED = {"mindspore": True, "drop_in": False}
_QUICK = {"settle_s": 0.5}  # for the millions of rows after which kernels take over
_FIRST = {"measure": "first batch", "mindspore": True}

CASES = {
    "batch-1": Case("Batches of 1", data.Vectors(2048, 1), mindspore=True),
    "batch-256": Case("Batches of 256", _SMALL, **_QUICK),
    "batch-4096": Case("Batches of 4,096", data.Vectors(32_768, 4096), **_QUICK),
    "batch-65536": Case("Batches of 65,536", data.Vectors(131_072, 65_536), **_QUICK),
    "sample-8B": Case("Samples of 8 bytes, in 1 column", data.Numbers(65_536, 256), **_QUICK),
    "sample-48KB": Case("Samples of 48 KB", _IMAGES, settle_s=0.8),
    "sample-4MB": Case("Samples of 4 MB", data.Vectors(64, 8, 1_000_000), settle_s=0.8),
    "sample-100MB": Case("Samples of 100 MB", data.Vectors(6, 1, 25_000_000), settle_s=0.8),
    "columns-500": Case("500 columns, 1,024 rows", data.Wide(1024, 256)),
    "columns-500-long": Case("500 columns, 32,768 rows", data.Wide(32_768, 256), drop_in=False),
    "strings": Case("Strings", data.Sentences(32_768, 256)),
    "ragged": Case("Ragged ids, padded", data.Tokens(16_384, 32), **_QUICK),
    "marked": Case(
        "The same, cut and marked", data.MarkedTokens(16_384, 32), drop_in=False, **_QUICK
    ),
    "windows": Case("Sliding windows", data.Windows(100_000, 256, 96), drop_in=False, **_QUICK),
    "nested": Case("Nested dicts", data.Nested(8192, 64)),
    "tensors": Case("Torch tensors", data.Tensors(32_768, 256), **_QUICK),
    "parts": Case("200 datasets, joined and shuffled", data.Parts(40_000, 256), drop_in=False),
    "jpeg": Case("JPEGs of 64 pixels", data.Thumbnails(8192, 128), **_DECODED),
    "png": Case(
        "Grey PNGs of 28 pixels", data.Thumbnails(8192, 128, "{}.png", (28, 28)), **_DECODED
    ),
    **{
        kind: Case(
            f"{kind.upper()}s of 48 pixels",
            data.Thumbnails(4096, 128, "{}." + kind, (48, 48, 3)),
            drop_in=False,
        )
        for kind in ("ppm", "tiff")
    },
    "epoch-3": Case("Epochs of 3 batches", data.Vectors(192, 64, 3072)),
    "epoch-3-anew": Case(
        "The same, new workers for each", data.Vectors(192, 64, 3072), workers=2, persistent=False
    ),
    "files": Case("100,000 small files", data.Files(100_000, 256), "job", mindspore=True),
    "files-cold": Case(
        "10,000 small files, cold page cache",
        data.Files(10_000, 256),
        "job",
        mindspore=True,
        cold_files=True,
    ),
    "over-memory": Case(
        "512 MB in 256 MB, cold page cache",
        data.Mapped(32_000, 64, 4000),
        "job",
        cold_files=True,
        memory_mib=256,
    ),
    "busy": Case("A consumer with 1 ms of Python a batch", _IMAGES, step_s=0.001, settle_s=0.8),
    "crowded": Case("4 workers a core", _IMAGES, workers=min(4 * CPUS, 32), settle_s=0.8),
    **{
        method: Case(
            f"Two epochs under {method}",
            _SMALL,
            "job",
            workers=2,
            start_method=method,
            persistent=method == "spawn",
            epochs=2,
        )
        for method in ("spawn", "forkserver")
    },
    "function": Case(
        "A Python function amid fused transforms",
        data.Cifar(50_000, 256, inverted=True),
        drop_in=False,
    ),
    "short": Case("A whole job of 1,000 samples", data.Vectors(1000, 32), "job", mindspore=True),
    "first": Case("First batch of augmented CIFAR", _CIFAR, **_FIRST),
    "first-cold": Case("The same, nothing compiled", _CIFAR, cold_kernels=True, **_FIRST),
    "first-ranks": Case("The same, 8 ranks at once", _CIFAR, cold_kernels=True, ranks=8, **_FIRST),
    "scale-array": Case("Ten times the rows in memory", data.Vectors(500_000, 256), "scale"),
    "scale-files": Case("Ten times the files", data.Files(100_000, 256), "scale", drop_in=False),
    "scale-shards": Case(
        "Ten times the shards", data.Shards(2_000_000, 256), "scale", drop_in=False
    ),
    "scale-csv": Case("Ten times the CSV", data.Table(2_000_000, 1024), "scale", drop_in=False),
}
