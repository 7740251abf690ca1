"""Counts that need no reading of the data: our own index, and the files that other tools write."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mploader.sources.files import PathLike, resolve
from mploader.sources.streaming.blocks import Block, BlockFormat
from mploader.storage.file import File
from mploader.storage.object_store import OBJECTS_AT_ONCE, concurrently

INDEX_NAME = ".mploader-index.json"  # hidden, so that no pattern takes it for data
_MARK, _VERSION = "mploader index", 1
_SIDECARS = ("sizes.json", "_info.json", "dataset_info.json")
_MOST_FOLDERS = 64  # that are searched, beside the one that holds them all
_TFDS_NAME = re.compile(r".*-(?P<split>[^-]+)\.tfrecord-(?P<shard>\d+)-of-(?P<shards>\d+)")


def common_folder(files: Sequence[File]) -> Path | None:
    """The deepest folder that holds all the files."""
    folder = _folder_of(files[0])
    for each in [folder, *folder.parents]:
        if all(str(file.path).startswith(str(each).rstrip("/") + "/") for file in files):
            return each
    return None


def _folder_of(file: File) -> Path:
    return resolve(file.path).parent


def index_text(form: BlockFormat, blocks: Sequence[Sequence[Block]], earlier: Path | None) -> str:
    """An index of the files: each one's size, and the end and the rows of each of its blocks.

    It keeps what the index at ``earlier`` says of other files, such as another split's.
    """
    others: Mapping[str, object] = {}
    with contextlib.suppress(ValueError):
        if earlier and isinstance(content := _json_if_any(earlier), dict):
            others = _entries(earlier, content, form.name)
    start = len(str(common_folder(form.files) or "").rstrip("/")) + 1
    files = {
        str(file.path)[start:]: {
            "size": file.size,
            "ends": [block.stop for block in own],
            "rows": [block.rows for block in own],
        }
        for file, own in zip(form.files, blocks, strict=True)
    }
    index = {"format": _MARK, "version": _VERSION, "kind": form.name, "files": {**others, **files}}
    return json.dumps(index, separators=(",", ":")) + "\n"


def stated_blocks(
    form: BlockFormat, pieces: Sequence[list[Block]], index_file: PathLike | None
) -> list[list[Block] | None]:
    """The counted blocks of each file that an index or a sidecar describes, and else None."""
    files = form.files
    found: list[list[Block] | None] = [None] * len(files)

    def add(path: Path, content: object, is_beside: bool) -> None:
        folder = str(path.parent).rstrip("/") + "/"
        is_ours = isinstance(content, dict) and content.get("format") == _MARK
        entries = _entries(path, content, form.name) if is_ours else _sidecar_counts(content, files)
        for number, file in enumerate(files):
            names = [str(file.path).removeprefix(folder)] if is_beside else _endings(file)
            entry = next((entries[name] for name in names if name in entries), None)
            if entry is not None and found[number] is None:
                found[number] = _blocks(entry, file, pieces[number])

    if index_file is not None:
        add(path := resolve(index_file), _json_of(path), False)
        if None in found:
            raise ValueError(
                f"index_file {path} does not describe {files[found.index(None)].path} as it is "
                "now. Run `mploader index` again."
            )
        return found
    if any(file.remote and file.remote.store.is_web and "?" in file.remote.key for file in files):
        return found  # a signature is for one object
    folders = list(dict.fromkeys(map(_folder_of, files)))
    folders = folders[: len(folders) * (len(folders) <= _MOST_FOLDERS)]
    folders = list(dict.fromkeys([*folders, *filter(None, [common_folder(files)])]))
    paths = [folder / name for name in (INDEX_NAME, *_SIDECARS) for folder in folders]
    *contents, statistics = concurrently(
        _json_if_any, [*paths, _statistics_of(files[0])], OBJECTS_AT_ONCE
    )
    for path, content in zip(paths, contents, strict=True):
        if content is not None and None in found:
            add(path, content, True)
    if None in found and statistics is not None:
        each = concurrently(_json_if_any, map(_statistics_of, files), OBJECTS_AT_ONCE)
        for number, content in enumerate(each):
            if found[number] is None and isinstance(content, dict):
                found[number] = _blocks(content.get("successes"), files[number], pieces[number])
    return found


def _statistics_of(file: File) -> Path:
    """img2dataset writes one of these beside each shard."""
    return _folder_of(file) / f"{posixpath.splitext(resolve(file.path).name)[0]}_stats.json"


def _endings(file: File) -> list[str]:
    parts = str(file.path).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _json_of(path: Path) -> object:
    file = File.at(path)
    try:
        return json.loads(file.read_ranges([(0, file.size)])[0])
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}). Run `mploader index` again.") from None


def _json_if_any(path: Path) -> object:
    """A server may refuse, or give a page, for a name that it lacks."""
    with contextlib.suppress(PermissionError, ValueError):
        return _json_of(path) if path.is_file() else None
    return None


def _entries(path: Path, index: object, kind: str) -> Mapping[str, object]:
    assert isinstance(index, dict)
    if index.get("version") != _VERSION or not isinstance(index.get("files"), dict):
        raise ValueError(
            f"{path} is an index of version {index.get('version')!r:.20}, and this mploader reads "
            f"version {_VERSION}. Upgrade mploader, or run `mploader index` again."
        )
    return index["files"] if index.get("kind") == kind else {}


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 48


def _blocks(entry: object, file: File, pieces: list[Block]) -> list[Block] | None:
    """What an index's entry or a count says of a file, unless it cannot be right."""
    if isinstance(entry, int) and _is_count(entry):
        return [pieces[0]._replace(rows=entry)] if len(pieces) == 1 else None
    if not isinstance(entry, dict) or entry.get("size") != file.size:
        return None
    ends, rows = entry.get("ends"), entry.get("rows")
    if not (isinstance(ends, list) and isinstance(rows, list) and len(ends) == len(rows)):
        return None
    if not all(map(_is_count, ends + rows)) or ends != sorted(ends) or ends[-1:] != [file.size]:
        return None
    return [Block(a, b, b - a, n) for a, b, n in zip([0, *ends], ends, rows, strict=False)]


def _sidecar_counts(content: object, files: Sequence[File]) -> Mapping[str, object]:
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        if isinstance(content, dict):
            return dict(_listed_counts(content, files))
    return {}


def _listed_counts(content: dict, files: Sequence[File]) -> Iterator[tuple[str, object]]:  # type: ignore[type-arg]
    splits = content.get("splits")
    if "shardlist" in content:  # wids
        for shard in content["shardlist"]:
            yield posixpath.basename(shard["url"]), shard["nsamples"]
    elif isinstance(splits, dict):  # timm
        for split in splits.values():
            yield from zip(split["filenames"], split["shard_lengths"], strict=True)
    elif isinstance(splits, list):  # TensorFlow Datasets
        lengths = {split["name"]: split.get("shardLengths", ()) for split in splits}
        for name in (posixpath.basename(str(file.path)) for file in files):
            if (match := _TFDS_NAME.fullmatch(name)) and match["split"] in lengths:
                own, shard = lengths[match["split"]], int(match["shard"])
                if shard < len(own) == int(match["shards"]):
                    yield name, int(own[shard])
    else:  # OpenCLIP
        yield from content.items()
