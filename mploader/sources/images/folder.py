"""Images in a folder for each class."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from mploader import progress
from mploader.samplers import Sampler
from mploader.sources.files import PathLike, entries, folder, real, refuse_broken_link
from mploader.sources.images.base import (
    IMAGE_EXTENSIONS,
    Decrypt,
    Files,
    ImageDataset,
    ImageFiles,
    endings,
    is_stray,
    number_classes,
)
from mploader.storage.remote import list_ahead

_SPLITS = ("train", "training", "val", "valid", "validation", "eval", "test", "testing")
_HELD_OUT = re.compile(
    r"(?i)(?<![a-z])(val|valid|validation|eval|dev|test|testing)(?=set|[^a-z]|$)"
)
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8")


def _listing(place: Path) -> tuple[list[str], list[str]]:
    """The sorted names of the folders, and of everything else, in ``place``."""
    folders: list[str] = []
    files: list[str] = []
    with entries(place) as listed:
        for entry in listed:
            if not is_stray(entry.name):
                (folders if entry.is_dir() else files).append(entry.name)
    for name in files:
        if "." not in name:  # it may have been a class, and the later ones would be renumbered
            refuse_broken_link(place / name)
    return sorted(folders), sorted(files)


def _images(
    root: Path, inside: str, suffixes: tuple[str, ...] | None, above: tuple[Path, ...] = ()
) -> Iterator[str]:
    """The images in the folder ``inside`` and then those deeper down, relative to ``root``."""
    place = real(root / inside)
    if place in above:  # a link back to a folder that holds it
        return
    folders, files = _listing(place)
    for name in files:
        if name.lower().endswith(suffixes or IMAGE_EXTENSIONS) or (
            not suffixes and "." not in name and _starts_like_an_image(place / name)
        ):
            yield f"{inside}/{name}"
    list_ahead(place / name for name in folders)
    for name in folders:
        yield from _images(root, f"{inside}/{name}", suffixes, (*above, place))


def _starts_like_an_image(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4).startswith(_SIGNATURES)


def _first_split(root: Path, names: Sequence[str]) -> str | None:
    """The training folder, if ``names`` are splits that hold classes and are not classes."""
    if not names or not all(name.lower() in _SPLITS for name in names):
        return None
    first = min(names, key=lambda name: _SPLITS.index(name.lower()))
    return first if _listing(root / first)[0] else None


def _training_numbers(root: Path, names: Sequence[str]) -> dict[str, int] | None:
    """Number the classes of a folder such as ``val``: those of ``train`` first, then its own."""
    if not _HELD_OUT.search(root.name):
        return None
    for word in ("train", "training", "Train", "Training", "TRAIN"):
        if (sibling := root.parent / _HELD_OUT.sub(word, root.name, 1)).is_dir():
            trained = _listing(sibling)[0]
            if set(trained).isdisjoint(names):  # as in few-shot learning
                return None
            ordered = dict.fromkeys([*trained, *names])
            return {name: label for label, name in enumerate(ordered)}
    return None


class ImageFolderDataset(ImageDataset):
    """Images in a folder for each class, with the columns ``image`` and ``label`` (int32).

    Args:
        dataset_dir: Each folder in it is a class, with the images at any depth. The classes are
            numbered by sorted name. A ``val`` or ``test`` folder keeps the numbers of the
            ``train`` folder beside it.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        extensions: The endings of the files to read, in any letter case, in place of the usual ones
            of images.
        class_indexing: The label for each folder's name. Folders that it does not name are left
            out.
        decode: Whether images are decoded to RGB. If not, each is its file's bytes.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        decrypt: A function that takes an image's path and returns its bytes.

    Raises:
        FileNotFoundError: If there are no folders, or no images in them.
        ValueError: If the folders are splits, such as ``train`` and ``val``, and not classes.

    Example:
        >>> import os
        >>> from PIL import Image
        >>> for name in ("cat", "dog"):
        ...     os.makedirs(f"pets/{name}")
        ...     Image.new("RGB", (6, 4)).save(f"pets/{name}/1.png")
        >>> pets = ml.ImageFolderDataset("pets", shuffle=False, decode=True)
        >>> [(image.shape, int(label)) for image, label in pets]
        [((4, 6, 3), 0), ((4, 6, 3), 1)]
        >>> pets.get_class_indexing()
        {'cat': 0, 'dog': 1}
    """

    recognition_rank = 9

    def __init__(
        self,
        dataset_dir: PathLike,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        extensions: Sequence[str] | None = None,
        class_indexing: Mapping[str, int] | None = None,
        decode: bool = False,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        decrypt: Decrypt | None = None,
    ) -> None:
        root = folder("dataset_dir", dataset_dir)
        names, loose = _listing(root)
        if not names:
            raise FileNotFoundError(
                f"{root} must hold a folder of images for each class, but it has no folder. "
                f"It holds {loose[:5]}{' and more' * (len(loose) > 5)}."
            )
        if not class_indexing and (split := _first_split(root, names)):
            raise ValueError(
                f"{root} holds the splits {names}, not classes. Give one of them, such as "
                f"{root / split}, or name them in class_indexing if they are classes."
            )
        trained = None if class_indexing else _training_numbers(root, names)
        self._classes = trained or number_classes(set(names), class_indexing, root)
        chosen = [name for name in names if name in self._classes]
        suffixes = endings(extensions) if extensions else None
        counts = []
        list_ahead(root / name for name in chosen)

        def every_image() -> Iterator[str]:
            for name in progress.counted(chosen, f"listing the images in {root.name}"):
                found = list(_images(root, name, suffixes, (real(root),)))
                counts.append(len(found))
                yield from found

        files = Files(root, every_image(), decrypt)
        if not sum(counts):
            raise FileNotFoundError(
                f"the folders in {root} hold no {' or '.join(suffixes or ['image'])} files; "
                f"{chosen[0]} holds {_listing(root / chosen[0])[1][:5]}. To read other kinds of "
                "file, name them in extensions."
            )
        labels = np.array([self._classes[name] for name in chosen], np.int32).repeat(counts)
        self._reads(decode, decrypt, "image")
        source = ImageFiles(files, {"label": labels})
        order = shuffle, sampler, num_shards, shard_id
        super().__init__(source, None, num_samples, num_parallel_workers, *order)

    @classmethod
    def from_path(cls, path: Path) -> ImageFolderDataset | None:
        if not path.is_dir():
            return None
        path = path / (_first_split(path, _listing(path)[0]) or "")
        for name in _listing(path)[0]:
            inner, files = _listing(path / name)
            if inner:  # as in Tiny ImageNet, where a class has the folder "images"
                files += _listing(path / name / inner[0])[1]
            if any(file.lower().endswith(IMAGE_EXTENSIONS) for file in files):
                return cls(path)
        return None
