"""The classification tasks of CLUE, the Chinese language understanding benchmark."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

from mploader import checks
from mploader.samplers import Shuffle
from mploader.sources.filesets import Patterns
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
    """The keys of a CLUE ``task`` as columns, sorted. Ids and indexes are uint32, the rest text.

    ``task`` is "AFQMC", "TNEWS", "IFLYTEK", "CMNLI", "WSC" or "CSL". ``usage`` is "train", "eval"
    or "test", which has no label. For the order and the shards see ``TextFileDataset``.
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
                dataset_files, encoding, Choice(list(types), types, None), list(keys)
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
