"""Full disks, read-only folders, and other users of the machine."""

import errno
import gzip
import os
import shutil
import stat
import tempfile
import warnings
from pathlib import Path

import pytest
from conftest import ROOT

import mploader as ml
from mploader.storage.cache_folders import cache_folder

PRELUDE = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\nif True:"
NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}  # under a limit on size, it would be cut short
OTHER_USER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def everything(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def places(tmp_path, monkeypatch):
    """A cache and a temporary folder of this test's own."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("MPLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path


def test_reading_goes_on_when_the_disk_is_full(run_script, places):
    source = """
        import gzip, pathlib, resource, warnings, fsspec, numpy as np, pytest, mploader as ml
        from contract import numbers_of
        from file_cases import CASES
        from mploader.formats import compressed
        from mploader.storage import derived

        derived._WORTH_KEEPING_BYTES, compressed.SPACING = 0, 1000  # as for large files
        root, numbers, built = pathlib.Path(sys.argv[1]), np.arange(24), {}
        for name, write in CASES.items():
            (root / name).mkdir(parents=True)
            built[name] = write(root / name, numbers)[1:]
        objects = fsspec.filesystem("memory")
        objects.pipe({f"/a/b/{n:02}.jpg": bytes([n]) * 999 for n in numbers})
        objects.pipe("/a.txt", b"line\\n" * 99)

        sys.dont_write_bytecode = True  # the limit would leave cut .pyc files in the checkout
        resource.setrlimit(resource.RLIMIT_FSIZE, (30, 30))
        for executor in ("inline", "threads"):
            ml.config.set_executor(executor)
            for name, (build, column) in built.items():
                if name == "text-gzip":
                    continue
                with warnings.catch_warnings(record=True, action="always") as warned:
                    dataset = build(shuffle=False, num_parallel_workers=2).project(column)
                    assert list(numbers_of(dataset, 0)) == numbers.tolist(), name
                said = ["come slowly" in str(warning.message) for warning in warned]
                assert set(said) == ({True} if name == "parquet-unpacked" else set()), name
        images = ml.ImageFolderDataset("memory://a", shuffle=False)
        assert list(numbers_of(images, 0)) == numbers.tolist()
        with pytest.raises(OSError, match="fetching memory://.*a.txt.*MPLOADER_CACHE"):
            ml.TextFileDataset("memory://a.txt", encoding="latin-1")  # which is not streamed
        with pytest.raises(OSError, match=r"0\\.txt could not be unpacked.*MPLOADER_CACHE"):
            built["text-gzip"][0]()
    """
    run_script(PRELUDE + source, places / "data", env=NO_BYTECODE)
    assert everything(places / "cache") == ["v1/remote/ledger"]
    assert not everything(places / "temporary")


def test_a_copy_goes_to_the_temporary_folder_when_the_cache_is_full(places, monkeypatch):
    (path := places / "a.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
    synced = []

    def fsync(descriptor):
        if os.pread(descriptor, 3, 0) == b"one":  # the copy, and not the note about it
            synced.append(descriptor)
            if len(synced) == 1:
                raise OSError(errno.EDQUOT, "over quota")

    monkeypatch.setattr(os, "fsync", fsync)
    for _ in range(2):
        assert [str(line) for (line,) in ml.TextFileDataset(path, shuffle=False)] == ["one", "two"]
    assert len(synced) == 2
    assert not everything(places / "cache")


def test_a_save_that_fills_the_disk_changes_nothing(run_script, tmp_path):
    source = """
        import os, pathlib, resource, sys, numpy as np, pytest, mploader as ml

        os.chdir(sys.argv[1])
        ml.config.set_executor("inline")
        values = np.random.default_rng(0).integers(2**60, size=(300, 400))
        rows = ml.NumpySlicesDataset({"x": values, "n": np.arange(300)}, shuffle=False)
        names = "a.tfrecord", "a.tfrecord.gz", "a.h5", "a.h5.gz", "a.mindrecord"
        for name in names:
            rows.take(1).save(name)
        ml.serialize(rows.take(1).project("n"), "a.json")

        def state():
            return {name: (s := os.stat(name))[:2] + (s.st_mtime_ns,) for name in os.listdir()}

        before = state()
        sys.dont_write_bytecode = True  # the limit would leave cut .pyc files in the checkout
        for limit in (500_000, 5000, 100):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            for name in names:
                with pytest.raises(OSError, match=f"{name} was not saved"):
                    rows.save(name, overwrite=True)
        with pytest.raises(OSError, match="a.json"):
            ml.serialize(ml.NumpySlicesDataset(range(99)), "a.json")
        assert state() == before
    """
    (tmp_path / "out").mkdir()
    run_script(source, tmp_path / "out", env=NO_BYTECODE)


def test_a_save_that_is_interrupted_while_naming_its_files_keeps_the_old_ones(
    tmp_path, monkeypatch
):
    old, new = (ml.NumpySlicesDataset({"n": [n, n]}, shuffle=False) for n in (1, 2))
    first, _ = old.save(tmp_path / "a.mindrecord", 2)
    os.chmod(first, 0o600)
    before, replace = everything(tmp_path), os.replace

    def replace_but_the_last(source, target):
        if str(target).endswith("mindrecord1"):
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace_but_the_last)
        new.save(tmp_path / "a.mindrecord", 2, overwrite=True)
    assert (everything(tmp_path), [n for (n,) in ml.MindDataset(first)]) == (before, [1, 1])
    new.save(tmp_path / "a.mindrecord", 2, overwrite=True)
    assert (everything(tmp_path), [n for (n,) in ml.MindDataset(first)]) == (before, [2, 2])
    assert stat.S_IMODE(os.stat(first).st_mode) == 0o600


@pytest.fixture
def public():
    """A folder that any user can reach, with a copy of the package."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        unwanted = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "mploader", folder / "site/mploader", ignore=unwanted)
        yield folder
        for place in (folder, *folder.rglob("*")):
            place.chmod(0o755)


# Root ignores modes. Python's own files may be root's alone, so everything is imported first.
DROP_ROOT = f"""
    if os.geteuid() == 0:
        os.setgroups([]), os.setgid({OTHER_USER}), os.setuid({OTHER_USER})
"""


def test_nothing_need_be_writable_but_the_temporary_folder(run_script, public):
    for name in ("home", "data", "temporary"):
        (public / name).mkdir()
    (public / "data/a.gz").write_bytes(gzip.compress(b"line\n" * 1_000_000, 1))
    for place in public.rglob("*"):
        place.chmod(0o555)
    (public / "temporary").chmod(0o1777)
    source = f"""
    import os, sys, encodings.latin_1, concurrent.futures.thread, filelock, numba, numpy as np
    import multiprocessing.popen_fork, threadpoolctl, xopen, mploader as ml
    ml.declared.import_builtins()
    numba.njit(lambda x: x.sum())(np.ones(1))
    {DROP_ROOT}
    os.chdir(sys.argv[1])
    for executor in ("inline", "threads", "processes"):
        ml.config.set_executor(executor)
        batches = ml.TextFileDataset("a.gz", num_samples=6).batch(3)
        assert [lines.tolist() for (lines,) in batches] == [["line"] * 3] * 2
    """
    env = {"HOME": str(public / "home"), "TMPDIR": str(public / "temporary")}
    env |= {"PYTHONPATH": str(public / "site"), "PYTHONDONTWRITEBYTECODE": "1"}
    run_script(source, public / "data", env=env | {"MPLOADER_CACHE": "", "XDG_CACHE_HOME": ""})
    (cache,) = (public / "temporary").iterdir()
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    assert {path.suffix for path in cache.rglob("*") if path.is_file()} == {
        "",
        ".kernel",
        ".note",
        ".npy",
    }


def test_a_missing_home_is_not_made(places, monkeypatch):
    monkeypatch.delenv("MPLOADER_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.chdir(places)
    for home in (places / "missing", "~"):
        monkeypatch.setenv("HOME", str(home))
        assert cache_folder().parent == places / "temporary"
    assert os.listdir(places) == ["temporary"]


def test_a_kept_kernel_is_run_only_if_it_is_whole_current_and_trusted(tmp_path, monkeypatch):
    from mploader.kernels.compiler import jit, store

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    monkeypatch.setattr(store, "_HERE", tmp_path)
    (tmp_path / "inner.py").write_text("")
    text = "def twice(x):\n    return 2 * x\n"
    (source := tmp_path / "outer.py").write_text(text)

    def compiles():
        store._stamp.cache_clear()
        exec(compile(text, str(source), "exec"), space := {"__name__": __name__})
        twice = jit.kernel(space["twice"])
        assert twice(4) == 8
        return bool(twice.stats.cache_misses)

    assert [compiles(), compiles()] == [True, False]
    (kept,) = tmp_path.rglob("*.kernel")
    spoilers = [
        lambda: os.truncate(kept, 999),
        lambda: kept.chmod(0o666),
        lambda: (tmp_path / "inner.py").write_text("changed = True"),
        lambda: (kept.unlink(), os.mkfifo(kept)),
    ] + [lambda: os.chown(kept, OTHER_USER, -1)] * (os.geteuid() == 0)
    for spoil in spoilers:
        spoil()
        assert [compiles(), compiles()] == [True, False]

    def no_room(*_):
        raise OSError(errno.ENOSPC, "full")

    kept.unlink()
    monkeypatch.setattr(os, "replace", no_room)
    assert [compiles(), compiles()] == [True, True]
    assert not os.listdir(kept.parent)


@pytest.mark.parametrize(
    "change",
    [
        "del caching.NullCache",
        "del compiler.CompileResult._rebuild",
        "del compiler.CompileResult._reduce",
    ],
)
def test_kernels_run_when_numbas_private_classes_change(run_script, tmp_path, change):
    source = f"""
        import numba
        from numba.core import caching, compiler, dispatcher

        numba.njit(lambda: 0)()
        {change}
        from mploader.kernels.compiler.jit import kernel

        def twice(x):
            return 2 * x

        for compiled in (kernel(twice), kernel(twice)):
            print(compiled(4), len(compiled.stats.cache_misses))
    """
    assert run_script(source, env={"NUMBA_CACHE_DIR": str(tmp_path)}).split() == ["8", "1"] * 2


def _open_folder(root):
    (root / "cache/v1").mkdir(parents=True)
    (root / "cache/v1").chmod(0o1777)


def _their_folder(root):
    (root / "cache/v1").mkdir(parents=True)
    os.chown(root / "cache/v1", OTHER_USER, -1)


def _their_link(root):
    (root / "ours").mkdir(0o700)
    (root / "cache").mkdir()
    (root / "cache/v1").symlink_to(root / "ours")
    os.lchown(root / "cache/v1", OTHER_USER, -1)


@pytest.mark.parametrize(
    "expose",
    [_open_folder] + [pytest.param(way, marks=as_root) for way in (_their_folder, _their_link)],
)
def test_a_cache_that_others_could_change_is_passed_over(places, expose):
    expose(places)
    (path := places / "a.gz").write_bytes(gzip.compress(b"secret\n"))
    with pytest.warns(UserWarning, match="other user.*Set MPLOADER_CACHE"):
        assert [str(line) for (line,) in ml.TextFileDataset(path)] == ["secret"]
    assert {name.split("/")[0] for name in everything(places)} == {"a.gz", "temporary"}


def test_a_taken_name_in_the_temporary_folder_is_passed_over(places, monkeypatch):
    _open_folder(places)
    (taken := places / f"temporary/mploader-{os.geteuid()}-v1").mkdir()
    taken.chmod(0o777)
    with pytest.warns(UserWarning):
        folder = cache_folder()
    assert folder != taken
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_only_its_user_can_read_the_cache(places):
    (places / "real/v1").mkdir(0o755, parents=True)
    (places / "cache").symlink_to("real")
    (path := places / "a.gz").write_bytes(gzip.compress(b"secret\n" * 700_000, 1))
    umask = os.umask(0)
    try:
        with warnings.catch_warnings(action="error"):
            ml.TextFileDataset(path)
    finally:
        os.umask(umask)
    kept = [places / "real/v1", *(places / "real/v1").rglob("*")]
    assert len(kept) > 6
    assert not [place for place in kept if place.stat().st_mode & 0o077]


@as_root
def test_an_entry_of_another_user_is_made_again(places):
    (path := places / "a.gz").write_bytes(gzip.compress(b"true\n"))
    copy = Path(ml.TextFileDataset(path).source.files[0].path)
    copy.write_text("false\n")
    os.chown(copy, OTHER_USER, -1)
    assert [str(line) for (line,) in ml.TextFileDataset(path)] == ["true"]
