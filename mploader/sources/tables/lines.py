"""Files with a line of text for each row."""

from __future__ import annotations

import numpy as np

from mploader.blocks.columns import Column
from mploader.plan.source import Reader
from mploader.samplers import Shuffle
from mploader.sources.filesets import Patterns, expand
from mploader.sources.tables.base import FileDataset, RecordSource
from mploader.sources.tables.textfiles import TextFile, check_encoding, line_scan


class LineSource(RecordSource):
    columns = ("text",)

    def open(self) -> Reader:
        def read(rows: np.ndarray) -> dict[str, Column]:
            self.damage.refuse(rows, self.where)
            return {"text": self.records(rows)}

        return read


class TextFileDataset(FileDataset):
    """The column ``text``: each line that is not empty, without its line end.

    ``dataset_files`` is a path, a glob pattern or a list of them; the files are read in sorted
    order, and may be gzipped. ``shuffle`` is a ``Shuffle`` or a bool. Each of ``num_shards`` gets
    the same number of rows, and at most ``num_samples``.
    """

    recognition_rank = 9  # many kinds of data come with a .txt file
    suffixes = (".txt", ".text")

    def __init__(
        self,
        dataset_files: Patterns,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: Shuffle | bool = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        encoding: str = "utf-8",
    ) -> None:
        encoding = check_encoding(encoding)
        files = [TextFile.of(file, encoding) for file in expand("dataset_files", dataset_files)]
        source = LineSource(files, [line_scan(file, False) for file in files])
        super().__init__(source, num_samples, num_parallel_workers, shuffle, num_shards, shard_id)
