"""The classification tasks of CLUE, the Chinese language understanding benchmark."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

from mploader import checks
from mploader.samplers import Shuffle
from mploader.sources.filesets import Patterns, expand
from mploader.sources.tables.base import FileDataset
from mploader.sources.tables.fields import Choice
from mploader.sources.tables.jsonlines import JsonSource

_SPANS = "target.span1_index target.span1_text target.span2_index target.span2_text"
# The keys in every file of a task, those in "train" and "eval" only, and those in "test" only.
_KEYS = {
    "AFQMC": ("sentence1 sentence2", "label", "id"),
    "TNEWS": ("keywords sentence", "label label_desc", "id"),
    "IFLYTEK": ("sentence", "label label_des", "id"),
    "CMNLI": ("sentence1 sentence2", "label", "id"),
    "WSC": (f"idx text {_SPANS}", "label", ""),
    "CSL": ("abst id keyword", "label", ""),
}
_NUMBERS = ("id", "idx", "span1_index", "span2_index")


def _keys(task: str, usage: str) -> dict[str, str]:
    """The JSON key of each column, in the order of the columns' names."""
    always, labelled, test = _KEYS[task]
    keys = f"{always} {test if usage == 'test' else labelled}".split()
    return dict(sorted((key.removeprefix("target."), key) for key in keys))


class CLUEDataset(FileDataset):
    """Rows of the CLUE benchmark's JSON files, with a task's keys as columns, sorted by name.

    Ids and indexes are uint32, and the rest are text.

    Args:
        dataset_files: A path, a glob pattern or a list of them. The files are read in sorted order,
            and may be compressed with gzip, Zstandard, xz or bzip2.
        task: "AFQMC", "TNEWS", "IFLYTEK", "CMNLI", "WSC" or "CSL".
        usage: "train", "eval" or "test", which has no label.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: ``Shuffle.GLOBAL`` or True shuffles all rows in each epoch, ``Shuffle.FILES`` only
            the order of the files, and False nothing.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        encoding: The encoding of the files. It is never guessed.

    Raises:
        ValueError: If a line lacks a key that ``task`` and ``usage`` call for.

    Example:
        >>> with open("train.json", "w") as file:
        ...     print('{"sentence1": "Hi", "sentence2": "Hello", "label": "1"}', file=file)
        >>> (row,) = ml.CLUEDataset("train.json", "AFQMC").create_dict_iterator()
        >>> {name: str(value) for name, value in row.items()}
        {'label': '1', 'sentence1': 'Hi', 'sentence2': 'Hello'}
    """

    recognition_rank = 6
    suffixes = (".json",)

    def __init__(
        self,
        dataset_files: Patterns,
        task: str = "AFQMC",
        usage: str = "train",
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: Shuffle | bool = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        encoding: str = "utf-8",
    ) -> None:
        checks.choice("usage", usage, ("train", "test", "eval"))
        keys = _keys(checks.choice("task", task, _KEYS), usage)
        types = {key: "uint32" if name in _NUMBERS else str for name, key in keys.items()}
        try:
            source = JsonSource(
                expand("dataset_files", dataset_files),
                encoding,
                Choice(list(types), types, None, optional=False),
                list(keys),
            )
        except ValueError as error:
            error.add_note(f"The files were read with task={task!r} and usage={usage!r}.")
            raise
        super().__init__(source, num_samples, num_parallel_workers, shuffle, num_shards, shard_id)

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        return {"dataset_files" if key == "dataset_dir" else key: v for key, v in saved.items()}

    @classmethod
    def from_path(cls, path: Path) -> CLUEDataset | None:
        file = path / "train.json" if path.is_dir() else path
        first: set[str] = set()
        if file.suffix.lower() == ".json":
            with contextlib.suppress(OSError, ValueError, TypeError), open(file, "rb") as stream:
                first = set(json.loads(stream.readline(1 << 20)))
        for task in _KEYS:
            for usage in ("train", "test"):
                if first == {key.partition(".")[0] for key in _keys(task, usage).values()}:
                    return cls(file, task, usage)
        return None
