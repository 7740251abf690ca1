"""Writes a dataset to files."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from mploader import checks, progress
from mploader.columns.block import Block
from mploader.columns.casts import BadRow
from mploader.formats.hdf5_writer import HDF5Writer
from mploader.formats.megatron import MegatronWriter
from mploader.formats.mindrecord_writer import MindRecordWriter
from mploader.formats.parquet_writer import ParquetWriter
from mploader.formats.tfrecord_writer import TFRecordWriter
from mploader.formats.writers import FileWriter
from mploader.pipeline import holdout
from mploader.pipeline.base import Pipeline
from mploader.pipeline.forms import check_annotations
from mploader.plan.base import ENDLESS
from mploader.storage.object_store import concurrently
from mploader.storage.remote import RemotePath, is_url, look_up

_WRITERS: dict[str, type[FileWriter]] = {
    "mindrecord": MindRecordWriter,
    "tfrecord": TFRecordWriter,
    "hdf5": HDF5Writer,
    "parquet": ParquetWriter,
    "tokens": MegatronWriter,
}
_SUFFIXES = {
    "tfrecords": "tfrecord",
    "tfrec": "tfrecord",
    "h5": "hdf5",
    "hdf": "hdf5",
    "bin": "tokens",
}
_COMPRESSIONS = {".gz": "GZIP", ".zlib": "ZLIB"}
_MOST_FILES = 1000
_UPLOADS_AT_ONCE = 4  # each sends several parts at once
_WRITE_BYTES = 4 << 20  # small blocks are gathered, since each write opens its file


class Saving(Pipeline):
    """The methods that write a dataset to files."""

    def save(
        self,
        file_name: str | os.PathLike[str],
        num_files: int = 1,
        file_type: str | None = None,
        *,
        compression_type: str | None = None,
        overwrite: bool = False,
    ) -> list[str]:
        """Write one epoch to MindRecord, TFRecord, HDF5, Parquet or token files; return the paths.

        The files get their names only when all are complete. A terminal shows the progress.

        Args:
            file_name: The path or URL to write. Several files get numbers added to it. For a URL,
                they are made in the temporary folder and then uploaded.
            num_files: The number of files to divide the rows among.
            file_type: "mindrecord", "tfrecord", "hdf5", "parquet", which alone holds nulls and
                nesting, or "tokens" for the ``.bin`` and ``.idx`` that ``TokenDataset`` and
                Megatron read. By default it follows the name's suffixes, or is MindRecord.
            compression_type: "GZIP" or "ZLIB" for TFRecord and HDF5, and "GZIP" for Parquet. By
                default it follows the name's suffixes.
            overwrite: Whether files of those names may be replaced.

        Raises:
            FileExistsError: If a file is there already, and ``overwrite`` is False.
            ValueError: If the dataset is empty or endless, or the format cannot hold a row exactly.

        Example:
            >>> import os
            >>> paths = ml.NumpySlicesDataset({"n": range(6)}).save("rows.tfrecord", num_files=2)
            >>> [os.path.basename(path) for path in paths]
            ['rows-00000-of-00002.tfrecord', 'rows-00001-of-00002.tfrecord']
            >>> len(ml.TFRecordDataset(paths))
            6
        """
        target = _target(os.fspath(file_name))
        count = checks.integer("num_files", num_files, 1, _MOST_FILES)
        kind, compression = _format(target.name, file_type, compression_type)
        names = kind.names(target.name, count)
        # A shard is what readers look for, so it comes after what it needs.
        every = [other for name in names for other in kind.companions(name)] + names
        overwrite = checks.flag("overwrite", overwrite)
        _check_free([target.parent / name for name in every], overwrite)
        if target.is_dir():
            raise IsADirectoryError(f"file_name {target} is a folder; name a file in it")
        if near := target.parent if isinstance(target, Path) else None:
            near.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=near) as folder:
            self._write(kind([Path(folder, name) for name in names], compression), target)
            files = [Path(folder, name) for name in every]
            if isinstance(target, RemotePath):
                _upload(files, target.parent, overwrite)
            else:
                with _naming(target):
                    _publish(files, target.parent, overwrite)
        return [str(target.parent / name) for name in names]

    def _write(self, writer: FileWriter, target: Path | RemotePath) -> None:
        check_annotations(self)
        context = self._context()
        plan = self._plan(context)
        if (total := plan.length) == ENDLESS:
            raise ValueError("this dataset never ends. Save it before repeat(), or take() some.")
        done = 0
        holdout.check(self, context.seed, epoch := self._epochs.upcoming(self))
        session = self._session(context, plan)
        with closing(session), progress.task(f"saving {target.name}", total) as task:
            for block in _gathered(session.blocks(epoch)):
                numbers, count = np.arange(done, done + len(block)), len(writer.paths)
                files = (
                    np.minimum(numbers * count // total, count - 1) if total else numbers % count
                )
                for file in np.unique(files).tolist():
                    chosen = np.flatnonzero(files == file)
                    rows = block if len(chosen) == len(block) else block.take(chosen)
                    try:
                        with _naming(target):
                            writer.add(file, {name: rows.columns[name] for name in self._columns})
                    except BadRow as error:
                        origin = context.origins.describe(int(rows.origins[error.position]))
                        raise ValueError(
                            f"cannot save row {numbers[chosen[error.position]]} ({origin}): {error}"
                        ) from None
                done += len(block)
                task.update(done)
        if not done:
            raise ValueError("the dataset is empty, so it has no types to save")
        with _naming(target):
            writer.finish()


def _target(name: str) -> Path | RemotePath:
    if not is_url(name := name.removeprefix("file://")):
        return Path(name).expanduser().absolute()
    target = RemotePath.of(name)
    if target.store.is_web:
        raise ValueError(f"cannot save to {target}: a web server takes no uploads")
    if name.endswith("/") or target.parent is target:
        raise IsADirectoryError(f"file_name {target} is a folder; name a file in it")
    return target


@contextmanager
def _naming(target: Path | RemotePath) -> Iterator[None]:
    """Adds the path to the error of a failed write, which would not name its file."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise OSError(
            error.errno, f"{target} was not saved, and nothing was changed: {cause}"
        ) from error


def _format(
    name: str, file_type: str | None, compression: str | None
) -> tuple[type[FileWriter], str | None]:
    suffixes = [suffix.lower() for suffix in Path(name).suffixes]
    implied = _COMPRESSIONS.get(suffixes[-1]) if suffixes else None
    kinds = (_SUFFIXES.get(suffix[1:], suffix[1:]) for suffix in reversed(suffixes))
    kind = str(file_type or next((k for k in kinds if k in _WRITERS), "mindrecord")).lower()
    kind = checks.choice("file_type", _SUFFIXES.get(kind, kind), _WRITERS)
    if compression is None:
        return _WRITERS[kind], implied
    chosen = str(compression).upper() or None
    return _WRITERS[kind], checks.choice("compression_type", chosen, (None, "GZIP", "ZLIB"))


def _gathered(blocks: Iterator[Block]) -> Iterator[Block]:
    waiting, size = [], 0
    for block in blocks:
        waiting.append(block)
        size += block.nbytes
        if size >= _WRITE_BYTES:
            yield Block.concat(waiting)
            waiting, size = [], 0
    if waiting:
        yield Block.concat(waiting)


def _check_free(paths: Sequence[Path | RemotePath], overwrite: bool) -> None:
    look_up(paths)
    for path in reversed(paths):
        if path.is_dir():
            raise IsADirectoryError(f"cannot save to {path}, which is a folder")
        if not overwrite and (os.path.lexists(path) if isinstance(path, Path) else path.exists()):
            raise FileExistsError(f"{path} exists. Give overwrite=True to replace it.")


def _upload(files: Sequence[Path], folder: RemotePath, overwrite: bool) -> None:
    """Make objects of finished files. If an upload fails, all is as it was before."""
    store, targets = folder.store, [folder / file.name for file in files]
    _check_free(targets, overwrite)
    # No object is touched until all that replace them have arrived.
    old = [target.key for target in targets if target.exists()]
    prefix = f".unfinished-{os.urandom(4).hex()}-" if old else ""
    keys = {file: (folder / f"{prefix}{file.name}").key for file in files}
    try:
        with progress.waiting(f"uploading to {folder}"):
            concurrently(lambda file: store.upload(str(file), keys[file]), files, _UPLOADS_AT_ONCE)
    except BaseException:
        with suppress(OSError):
            concurrently(store.remove, keys.values(), _UPLOADS_AT_ONCE)
        raise
    if old:
        concurrently(store.remove, old, _UPLOADS_AT_ONCE)  # so that old and new never make one set
        moves = zip(keys.values(), (target.key for target in targets), strict=True)
        concurrently(lambda move: store.move(*move), moves, _UPLOADS_AT_ONCE)


def _publish(files: Sequence[Path], folder: Path, overwrite: bool) -> None:
    """Give finished files their names. If that fails part way, all is as it was before."""
    targets = [folder / file.name for file in files]
    for file, target in zip(files, targets, strict=True):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
        if overwrite and target.is_file():
            shutil.copymode(target, file)
    _check_free(targets, overwrite)
    if len(files) == 1:
        return _rename(files[0], targets[0], overwrite)
    aside = Path(tempfile.mkdtemp(prefix="replaced-", dir=files[0].parent))
    try:
        for old in filter(os.path.lexists, reversed(targets)) if overwrite else ():
            old.rename(aside / old.name)  # first, so that old and new files never make one set
        for file, target in zip(files, targets, strict=True):
            _rename(file, target, overwrite)
    except BaseException:
        for file, target in zip(files, targets, strict=True):
            if not file.exists():
                target.unlink()
        for old in aside.iterdir():
            old.rename(folder / old.name)
        raise


def _rename(file: Path, target: Path, overwrite: bool) -> None:
    if not overwrite:
        try:
            os.link(file, target)  # unlike a rename, it fails if another process was quicker
        except FileExistsError:
            raise
        except OSError:  # a file system without links
            pass
        else:
            return file.unlink()
    return os.replace(file, target)
