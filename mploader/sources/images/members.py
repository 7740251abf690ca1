"""Which column each member of a WebDataset sample goes to, and how it is read."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Sequence

import numpy as np

from mploader.sources.images.base import IMAGE_EXTENSIONS, is_stray

KEY = "__key__"
ABSENT = -1  # the size of a member that a sample lacks
IMAGES = tuple(suffix[1:] for suffix in IMAGE_EXTENSIONS)
INTEGERS = ("cls", "cls2", "class", "label", "index", "id")
_TEXTS = ("txt", "text", "caption", "transcript", "json")
_MOST_ENDINGS = 1000


def is_stray_name(name: bytes) -> bool:
    return is_stray(os.fsdecode(name))


def default_columns(indexes: list[np.ndarray], endings: set[str]) -> dict[str, list[str]]:
    """A column for each ending. Kinds of picture share ``image``, unless a sample has both."""
    if len(endings) > _MOST_ENDINGS:
        raise ValueError(
            f"the members have over {_MOST_ENDINGS:,} different endings, which is the limit. "
            "Name those to read in columns_list."
        )

    def are_alternatives(endings: list[str]) -> bool:
        for index in indexes:
            ours = index[np.isin(index["ending"], list(map(os.fsencode, endings)))]
            samples, kinds = ours["sample"], ours["ending"]
            if ((samples[1:] == samples[:-1]) & (kinds[1:] != kinds[:-1])).any():
                return False
        return True

    pictures: list[str] = []
    for ending in filter(endings.__contains__, IMAGES):
        pictures += [ending] * (not pictures or are_alternatives([*pictures, ending]))
    columns = {"image": pictures} if pictures else {}
    for ending in sorted(endings.difference(pictures), key=lambda e: (e != "cls", e)):
        columns.setdefault("label" if ending == "cls" else ending, []).append(ending)
    return columns


def kind_of(endings: Sequence[str]) -> str:
    """The part after the last dot decides how a member is read, as in "left.depth.npy"."""
    return endings[0].rpartition(".")[2]


def parser(kind: str) -> Callable[[np.ndarray], np.ndarray | str]:
    if kind in INTEGERS:
        return lambda data: np.array(int(data.tobytes()), np.int32)
    if kind in _TEXTS:
        return lambda data: data.tobytes().decode("utf-8-sig")
    if kind == "npy":
        return lambda data: np.lib.format.read_array(io.BytesIO(data.data), allow_pickle=False)
    return as_bytes


def as_bytes(data: np.ndarray) -> np.ndarray:
    return data


def extents(index: np.ndarray, endings: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The offset and size of each sample's member with such an ending, and how many it has."""
    samples = int(index["sample"][-1]) + 1 if len(index) else 0
    ours = index[np.isin(index["ending"], list(map(os.fsencode, endings)))]
    found = np.full((samples, 2), ABSENT)
    found[ours["sample"]] = np.column_stack([ours["offset"], ours["size"]])
    return found, np.bincount(ours["sample"], minlength=samples)


def miscounted(counts: np.ndarray, endings: Sequence[str], required: bool) -> dict[int, str]:
    """What is wrong with each sample that has too many of these members, or too few."""
    named = " or ".join(endings)
    return {
        row: f"it has {counts[row]} members that end in {named}, and must have one"
        for row in np.flatnonzero((counts > 1) | (counts < required)).tolist()
    }
