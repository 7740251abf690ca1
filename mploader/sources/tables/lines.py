"""Files with a line of text for each row."""

from __future__ import annotations

import numpy as np

from mploader.columns.columns import Column
from mploader.plan.source import Reader
from mploader.samplers import Shuffle
from mploader.sources.files import PathLike
from mploader.sources.filesets import Patterns, expand
from mploader.sources.streaming.source import StreamedSource, is_streamed, read_whole
from mploader.sources.tables.base import FileDataset, RecordSource
from mploader.sources.tables.streamed import LineBlocks
from mploader.sources.tables.textfiles import TextFile, check_encoding, line_scan


class LineSource(RecordSource):
    columns = ("text",)

    def open(self) -> Reader:
        def read(rows: np.ndarray) -> dict[str, Column]:
            self.damage.refuse(rows, self.where)
            return {"text": self.records(rows)}

        return read


class TextFileDataset(FileDataset):
    r"""Lines of text files, as the column ``text``: each that is not empty, without its line end.

    Args:
        dataset_files: A path, a glob pattern or a list of them. The files are read in sorted order,
            and may be compressed with gzip, Zstandard, xz or bzip2.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: ``Shuffle.GLOBAL`` or True shuffles all rows in each epoch, ``Shuffle.FILES`` only
            the order of the files, and False nothing. ``Shuffle.BLOCKS`` shuffles as at a URL.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        encoding: The encoding of the files. It is never guessed.
        index_file: What ``mploader index`` wrote, if that is not beside the files.

    Raises:
        ValueError: If a file is not text in that ``encoding``.

    Example:
        >>> with open("poem.txt", "w") as file:
        ...     print("Roses are red,", "", "violets are blue.", sep="\n", file=file)
        >>> [str(line) for (line,) in ml.TextFileDataset("poem.txt", shuffle=False)]
        ['Roses are red,', 'violets are blue.']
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
        index_file: PathLike | None = None,
    ) -> None:
        encoding = check_encoding(encoding)
        files = expand("dataset_files", dataset_files, fetch=False)
        source: LineSource | StreamedSource
        if encoding == "utf-8" and is_streamed(files, shuffle, index_file):
            source = StreamedSource(LineBlocks(files), index_file)
        else:
            read_whole(files, shuffle, index_file, "text that is not UTF-8")
            texts = [TextFile.of(file, encoding) for file in files]
            source = LineSource(texts, [line_scan(file, False) for file in texts])
        super().__init__(source, num_samples, num_parallel_workers, shuffle, num_shards, shard_id)
