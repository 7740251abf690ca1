"""COCO: one JSON file of boxes, outlines, keypoints or captions for a folder of images."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns.columns import Column, Ragged
from mploader.imaging.image_files import MAX_PIXELS
from mploader.imaging.outlines import POLYGON, RUNS, Outlines
from mploader.jsonfile import read_json
from mploader.samplers import Sampler
from mploader.sources.files import PathLike, folder, is_remote, resolve
from mploader.sources.images.base import FILE_NAME, Decrypt, Files, ImageDataset, ImageFiles
from mploader.sources.images.fields import Arrays, Field, Texts, TextTables
from mploader.storage.file import File

Note = dict[str, Any]
Floats = type[np.floating]
_TASKS = ("Detection", "Stuff", "Panoptic", "Keypoint", "Captioning")
_EXTRA_COLUMNS = (
    *("masks", "image_id", "image_size"),
    *("bbox", "category_id", "iscrowd", "area", "keypoints", "num_keypoints"),
)
_FREE_CELLS, _MOST_PADDING = 1 << 24, 100  # a padded table: so many cells, and so many a number
_EXACT_FLOATS = 1 << 24  # up to here, float32 holds every integer
_TASK_OF_KEY = {"segments_info": "Panoptic", "caption": "Captioning", "keypoints": "Keypoint"}


class _TooWide(ValueError):
    """A table would be nearly all padding."""


def run_lengths(text: str) -> list[int]:
    """Decode compressed counts: five bits a character, lowest first, and one for "more follow".

    Each is signed, and from the fourth on is the difference from the count two before it.
    """
    counts: list[int] = []
    value = shift = 0
    for code in text.encode("ascii"):
        code -= 48
        value |= (code & 0x1F) << shift
        shift += 5
        if not 0 <= code < 64 or shift > 64:
            raise ValueError
        if not code & 0x20:
            value -= (code & 0x10) << (shift - 4)
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    if shift:
        raise ValueError
    return counts


def _outlines(segmentation: Any) -> list[Any]:
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        return [run_lengths(counts) if isinstance(counts, str) else counts]
    is_one_polygon = segmentation and not isinstance(segmentation[0], list)
    return [segmentation] if is_one_polygon else list(segmentation)


def _numbers(
    values: Sequence[object] | np.ndarray, width: int, dtype: Floats = np.float32
) -> np.ndarray:
    table = np.array(values, dtype).reshape(len(values), width)
    if not np.isfinite(table).all():  # null becomes NaN
        raise ValueError
    return table


def _padded(rows: list[Any], fill: float, dtype: Floats = np.float32) -> np.ndarray:
    width = max(map(len, rows), default=0)
    if len(rows) * width > _FREE_CELLS + _MOST_PADDING * sum(map(len, rows)):
        raise _TooWide(f"{len(rows):,} lists padded to {width:,} numbers pass the limit")
    table = np.full((len(rows), width), fill, dtype)
    for row, values in zip(table, rows, strict=True):
        row[: len(values)] = values
    return _numbers(table, width, dtype)


def _segmentations(segmentations: list[Any]) -> np.ndarray:
    """A table that is float64 only if float32 would round a run, and so shift each later pixel."""
    table = _padded([line for each in segmentations for line in _outlines(each)], -1, np.float64)
    large, narrow = table > _EXACT_FLOATS, table.astype(np.float32)
    return narrow if (narrow[large] == table[large]).all() else table


def _mask_code(segmentations: list[Any], height: int, width: int) -> np.ndarray:
    """An image's objects as a row of ``Outlines``."""
    code = [height, width, len(segmentations)]
    for number, each in enumerate(segmentations):
        is_runs = isinstance(each, dict)
        for part in _outlines(each or []):
            if is_runs:
                counted = _whole(part).sum(dtype=np.int64)
                if counted != height * width or list(each.get("size", code[:2])) != code[:2]:
                    raise ValueError
            elif len(part) % 2:
                raise ValueError
            if is_runs or len(part) >= 6:  # fewer than three points enclose nothing
                code += (number, RUNS if is_runs else POLYGON, len(part), *part)
    return _numbers(code, 1, np.float64).ravel()


class _Masks(Arrays):
    def __getitem__(self, rows: np.ndarray) -> Column:
        codes = super().__getitem__(rows)
        assert isinstance(codes, Ragged)
        return Outlines(codes)


def _whole(values: Sequence[object], truncate: bool = False) -> np.ndarray:
    numbers = np.array(values, np.float64).reshape(len(values))
    if not ((numbers >= 0) & (numbers < 2**32) & (truncate | (numbers % 1 == 0))).all():
        raise ValueError
    return numbers.astype(np.uint32)


def _strings(values: list[Any]) -> list[str]:
    if not all(isinstance(value, str) for value in values):
        raise ValueError
    return values


def _names_in(root: Path, urls: list[str]) -> list[str]:
    """LVIS names its images by URLs that end in ``train2017/1.jpg``, in several such folders."""

    @functools.cache
    def place(split: str) -> str:
        if (root / split).is_dir():
            return f"{split}/"
        is_beside = root.name != split and not is_remote(root) and (root.parent / split).is_dir()
        return f"../{split}/" * is_beside

    parts = (f"./{url}".split("/") for url in urls)
    return [place(split) + name for *_, split, name in parts]


def _is_named_by_url(root: Path, image: Note) -> bool:
    """Early LVIS files have a ``file_name`` too, which is that of an older release of COCO."""
    if "coco_url" not in image or "file_name" not in image:
        return "coco_url" in image
    (name,) = _names_in(root, [str(image["coco_url"])])
    return not (root / str(image["file_name"])).is_file() and (root / name).is_file()


class Annotations:
    """The file's images in its order, and the annotations of each."""

    def __init__(self, root: Path, path: Path, task: str, encoding: str | None) -> None:
        self.path, self.task = path, task
        content = read_json(path, encoding)
        images, notes, self.categories = (
            self._section(content, key) for key in ("images", "annotations", "categories")
        )
        if not images:
            raise ValueError(f"{path} lists no 'images'")
        if _is_named_by_url(root, images[0]):
            urls = [str(self._get(image, "coco_url", "an image")) for image in images]
            self.names = _names_in(root, urls)
        else:
            names = (str(self._get(image, "file_name", "an image")) for image in images)
            self.names = [name.replace("\\", "/") for name in names]
        groups: dict[str, list[Note]] = {}  # tools write an id as 7 in one list and "7" in another
        for image in images:
            if (key := str(self._get(image, "id", "an image"))) in groups:
                raise ValueError(f"{path} has two images with the id {key}")
            groups[key] = []
        for note in notes:
            if (group := groups.get(str(self._get(note, "image_id")))) is None:
                raise ValueError(
                    f"{path}: annotation {note.get('id')} is of image {note['image_id']!r}, which "
                    "is not among the 'images'"
                )
            group += self._section(note, "segments_info", True) if task == "Panoptic" else [note]
        self.images, self.groups = images, list(groups.values())
        self.counts = [len(group) for group in self.groups]
        self.notes = [note for group in self.groups for note in group]

    def _section(self, content: object, key: str, needed: bool = False) -> list[Note]:
        if not isinstance(content, dict):
            raise ValueError(f"{self.path} must be an object with 'images' and 'annotations'")
        for other in () if key in content else content:
            if other.strip().lower() == key:
                raise ValueError(f"{self.path} has {other!r}, which must be spelt {key!r}")
        found = (self._get(content, key) if needed else content.get(key)) or []
        if not isinstance(found, list) or not all(isinstance(item, dict) for item in found):
            raise ValueError(f"{self.path}: {key!r} must be a list of objects")
        return found

    def _get(self, note: Note, key: str, kind: str = "an annotation") -> Any:
        if key not in note:
            fits = next((task for k, task in _TASK_OF_KEY.items() if k in note), self.task)
            raise ValueError(
                f"{self.path}: {kind} (id {note.get('id')}) has no {key!r}, only {list(note)}."
                + f" It looks made for task={fits!r}." * (fits != self.task)
            )
        return note[key]

    def _converted(
        self, notes: list[Note], key: str, convert: Callable[[list[Any]], Any], wanted: str
    ) -> Any:
        """Convert the values of ``key`` all at once, and one by one only to find a bad one."""
        optional = key == "iscrowd"
        values = [note.get(key) or 0 if optional else self._get(note, key) for note in notes]
        try:
            return convert(values)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            if len(notes) > 1 or isinstance(error, _TooWide):
                for note in notes if len(notes) > 1 else ():
                    self._converted([note], key, convert, wanted)
                first = f"from annotation {notes[0].get('id')} on"
                raise ValueError(f"{self.path}: in {key!r}, {first}, {error}") from None
        raise ValueError(
            f"{self.path}: {key!r} must be {wanted}, but in annotation {notes[0].get('id')} it is "
            f"{values[0]!r:.80}"
        )

    def vectors(self, key: str, width: int) -> Field:
        values = self._converted(self.notes, key, lambda v: _numbers(v, width), f"{width} numbers")
        return Arrays.tables(values, self.counts, width, np.float32)

    def integers(self, key: str) -> Field:
        is_area = key == "area"  # that of a polygon has a fraction
        values = self._converted(self.notes, key, lambda v: _whole(v, is_area), "a whole number")
        return Arrays.tables(values, self.counts, 1, np.uint32)

    def columns(self) -> dict[str, Field]:
        if self.task == "Captioning":
            texts = [self._converted(g, "caption", _strings, "a string") for g in self.groups]
            return {"captions": TextTables(texts)}
        if self.task == "Stuff":
            wanted = "polygons or run lengths"
            tables = [
                self._converted(g, "segmentation", _segmentations, wanted) for g in self.groups
            ]
            return {"segmentation": Arrays.of(tables), "iscrowd": self.integers("iscrowd")}
        if self.task == "Keypoint":
            return self._keypoints()
        keys = ["category_id", "iscrowd"] + ["area"] * (self.task == "Panoptic")
        found = {"bbox": self.vectors("bbox", 4), **{key: self.integers(key) for key in keys}}
        self._check_categories()
        return found

    def extra(self, name: str) -> Field:
        if name == "image_id":
            ids = [image["id"] for image in self.images]
            are_numbers = all(type(each) is int and abs(each) < 2**63 for each in ids)
            return np.array(ids, np.int64) if are_numbers else Texts(map(str, ids))
        if name == "image_size":
            return np.array(self._sizes(), np.int64)
        if name == "masks":
            return _Masks.of(list(map(self._masks, self.groups, self._sizes())))
        if "keypoints" in name:
            return self._keypoints()[name]
        return self.vectors(name, 4) if name == "bbox" else self.integers(name)

    def _sizes(self) -> list[tuple[int, int]]:
        sizes = []
        for image in self.images:
            given = [self._get(image, key, "an image") for key in ("height", "width")]
            try:
                height, width = _whole(given).tolist()
            except (ValueError, TypeError):
                height = width = 0
            if not 0 < height * width <= MAX_PIXELS:
                raise ValueError(
                    f"{self.path}: image {image['id']} has the height and width {given!r:.80}, "
                    f"which must be whole numbers that make 1 to {MAX_PIXELS:,} pixels"
                )
            sizes.append((height, width))
        return sizes

    def _masks(self, notes: list[Note], size: tuple[int, int]) -> np.ndarray:
        wanted = f"polygons, or run lengths for an image of {size[0]} x {size[1]}"
        code: np.ndarray = self._converted(
            notes, "segmentation", lambda values: _mask_code(values, *size), wanted
        )
        return code

    def _check_categories(self) -> None:
        listed = self._converted(self.categories, "id", _whole, "a whole number")
        used = self._converted(self.notes, "category_id", _whole, "a whole number")
        for place in np.flatnonzero(~np.isin(used, listed))[:1] if len(listed) else ():
            raise ValueError(
                f"{self.path}: annotation {self.notes[place].get('id')} has the category_id "
                f"{used[place]}, which is not among the 'categories'"
            )

    def _keypoints(self) -> dict[str, Field]:
        """The keypoint columns. A category with fewer points is padded with unlabelled ones."""
        table = self._converted(self.notes, "keypoints", lambda v: _padded(v, 0), "numbers")
        for values, note in zip(table, self.notes, strict=True):
            if "num_keypoints" not in note:
                note["num_keypoints"] = np.count_nonzero(values[2::3])
        keypoints = Arrays.tables(table, self.counts, table.shape[1], np.float32)
        return {"keypoints": keypoints, "num_keypoints": self.integers("num_keypoints")}

    def classes(self) -> dict[str, list[int]]:
        keys = ["id"] + ["isthing"] * (self.task == "Panoptic")
        numbers = [self._converted(self.categories, key, _whole, "a whole number") for key in keys]
        names = [str(self._get(category, "name", "a category")) for category in self.categories]
        rows: list[list[int]] = np.column_stack(numbers).tolist()
        ids: dict[str, set[int]] = {}
        for name, row in zip(names, rows, strict=True):
            ids.setdefault(name, set()).add(row[0])
        classes = {}
        for name, row in zip(names, rows, strict=True):
            key = name  # categories that share a name are told apart by their ids
            while key in ids and (key != name or len(ids[name]) > 1):
                key = f"{key} ({row[0]})"
            classes[key] = row
        return classes


class CocoDataset(ImageDataset):
    """Images with annotations in COCO's format.

    The first column is ``image``. The others depend on ``task``, and have a row for each of the
    image's n annotations:

    * "Detection": ``bbox`` (float32, n x 4: x, y, width, height), ``category_id`` and ``iscrowd``
      (uint32, n x 1). "Panoptic" adds ``area``.
    * "Stuff": ``segmentation`` (float32: each polygon or list of run lengths, padded with -1) and
      ``iscrowd``. It is float64 if float32 would round one of the file's run lengths.
    * "Keypoint": ``keypoints`` (float32) and ``num_keypoints``.
    * "Captioning": ``captions`` (n x 1).

    ``extra_columns`` adds to those. ``masks`` is uint8 (n x height x width), with pycocotools'
    pixels. ``vision.Joint`` moves the polygons and draws them only afterwards.

    Args:
        dataset_dir: The folder of the images.
        annotation_file: The JSON file of the annotations.
        task: "Detection", "Panoptic", "Stuff", "Keypoint" or "Captioning".
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        decode: Whether images are decoded to RGB. If not, each is its file's bytes.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        extra_columns: Columns to add after the task's: any of "masks", "image_id", "image_size"
            (the height and width that the file states), "bbox", "category_id", "iscrowd", "area",
            "keypoints" and "num_keypoints".
        extra_metadata: Whether to add ``_meta-filename``, the image's name without its ending.
        decrypt: A function that takes an image's path and returns its bytes.
        encoding: The encoding of the annotation file, if it is not UTF-8, UTF-16 or UTF-32.

    Raises:
        ValueError: If the annotations cannot be read, lack what the columns need, or use a
            category that they do not list.

    Example:
        >>> import json
        >>> from PIL import Image
        >>> Image.new("RGB", (8, 8)).save("a.jpg")
        >>> box = {"id": 1, "image_id": 1, "category_id": 5, "bbox": [1, 2, 3, 4], "iscrowd": 0}
        >>> images, kinds = [{"id": 1, "file_name": "a.jpg"}], [{"id": 5, "name": "cat"}]
        >>> with open("boxes.json", "w") as file:
        ...     json.dump({"images": images, "annotations": [box], "categories": kinds}, file)
        >>> ((image, bbox, category_id, iscrowd),) = ml.CocoDataset(".", "boxes.json")
        >>> bbox.tolist(), category_id.tolist()
        ([[1.0, 2.0, 3.0, 4.0]], [[5]])
    """

    recognition_rank = -1  # other sources read JSON too

    def __init__(
        self,
        dataset_dir: PathLike,
        annotation_file: PathLike,
        task: str = "Detection",
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        decode: bool = False,
        sampler: Sampler | Iterable[int] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        extra_columns: checks.Names | None = None,
        extra_metadata: bool = False,
        decrypt: Decrypt | None = None,
        encoding: str | None = None,
    ) -> None:
        task = checks.choice("task", str(task).capitalize(), _TASKS)
        extra = checks.names("extra_columns", extra_columns) if extra_columns else ()
        for name in extra:
            checks.choice("each of extra_columns", name, _EXTRA_COLUMNS)
        root = folder("dataset_dir", dataset_dir)
        file = File.at(path := resolve(annotation_file))
        found = file.verified(lambda: Annotations(root, path, task, encoding))
        fields, self._classes = found.columns(), found.classes()
        fields |= {name: found.extra(name) for name in extra if name not in fields}
        if checks.flag("extra_metadata", extra_metadata):
            fields[FILE_NAME] = Texts(os.path.splitext(name)[0] for name in found.names)
        self._reads(decode, decrypt, "image")
        source = ImageFiles(Files(root, found.names, decrypt), fields, [file])
        order = shuffle, sampler, num_shards, shard_id
        super().__init__(source, None, num_samples, num_parallel_workers, *order)

    @classmethod
    def from_path(cls, path: Path) -> CocoDataset | None:
        """Return the dataset of an annotation file that has its images nearby, or else None.

        Args:
            path: The annotation file, or a folder that has one.
        """
        files = [*path.glob("*.json"), *path.glob("[aA]nnotations/*.json")] or [path]
        files.sort(key=lambda f: ("instances" not in f.name, "train" not in f.name, f.name))
        for file in files[:8]:
            if file.suffix.lower() == ".json" and (guess := _guess(file)):
                root, _, task, extra = guess
                with contextlib.suppress(ValueError):  # the task's own columns may still be sound
                    return cls(root, file, task, extra_columns=extra)
                return cls(root, file, task)
        return None


def _guess(file: Path) -> tuple[Path, Path, str, list[str]] | None:
    """The images' folder, the file, the task, and the other columns that it seems to have."""
    with file.open("rb") as stream:
        start = stream.read(1 << 16)
    if not any(
        key in start for key in (b'"file_name"', b'"image_id"', b'"coco_url"', b'"supercategory"')
    ):
        return None
    try:
        content = read_json(file)
        image, note = content["images"][0], (content.get("annotations") or [{}])[0]
        first = image.get("file_name") or "/".join(image["coco_url"].split("/")[-2:])
    except (ValueError, TypeError, LookupError, AttributeError):
        return None
    task = next((task for key, task in _TASK_OF_KEY.items() if key in note), "Detection")
    keys = {"bbox": "bbox", "category_id": "category_id", "masks": "segmentation"}
    extra = [name for name, key in keys.items() if note.get(key) not in (None, [])]
    homes = file.absolute().parents[:2]
    for pattern in ("*", "images/*"):
        for place in (place for home in homes for place in (home, *sorted(home.glob(pattern)))):
            if os.path.isfile(place / first):
                return place, file, task, extra
    raise FileNotFoundError(f"{file} is COCO annotations, but its image {first} is not nearby")
