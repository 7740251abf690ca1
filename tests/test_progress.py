"""Long work shows on the terminal of the first rank, and nowhere else."""

import gzip
import io
import sys

import numpy as np
import pytest

import mploader as ml
from mploader import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def shown(monkeypatch):
    """Gives a function that returns what some work writes to a stderr, were all work long."""
    for name in ("_FIRST_DRAW_S", "_REDRAW_S", "_FIRST_LINE_S"):
        monkeypatch.setattr(progress, name, 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")

    def run(work, stream=Terminal):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream())
            work()
            return sys.stderr.getvalue()

    return run


def numbers():
    return ml.NumpySlicesDataset({"n": range(6)}, num_parallel_workers=0)


def test_saving_is_shown_with_its_name_as_text_and_then_erased(shown, tmp_path):
    text = shown(lambda: numbers().save(tmp_path / "[red]\x1b[2J.h5"))
    assert r"saving [red]\x1b[2J.h5" in text and "100%" in text
    assert "\x1b[2J" not in text and text.endswith("\x1b[2K")


def test_unpacking_and_indexing_are_shown_the_first_time(shown, tmp_path):
    path = tmp_path / "lines.txt.gz"
    path.write_bytes(gzip.compress((b"a" * 1023 + b"\n") * 5000, 0))
    first, second = (shown(lambda: ml.TextFileDataset(path)) for _ in range(2))
    assert "unpacking lines.txt.gz (5 MiB)" in first and "indexing lines.txt.gz (5 MiB)" in first
    assert "lines.txt.gz" not in second


def test_a_compile_is_shown(shown, monkeypatch, tmp_path):
    from mploader.kernels.compiler.jit import kernel

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))

    def double(n):
        return 2 * n

    assert "compiling double" in shown(lambda: kernel(double)(1))
    assert shown(lambda: kernel(double)(1)) == ""


def test_a_cache_reports_in_whole_lines_until_it_is_full(shown):
    rows = numbers().map(np.square).cache()
    assert shown(lambda: list(rows)).endswith("mploader: filling the cache: 6 rows, 0 MiB\n")
    assert shown(lambda: list(rows)) == ""


def test_a_file_and_the_other_ranks_get_nothing(shown, monkeypatch, tmp_path):
    def work():
        rows = numbers().map(np.square).cache()
        assert len(list(rows)) == 6
        rows.save(tmp_path / "rows.h5", overwrite=True)

    assert shown(work, io.StringIO) == ""
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert shown(work) == ""
    monkeypatch.setenv("RANK", "0")
    assert "saving rows.h5" in shown(work)


def test_a_failure_takes_the_display_down(shown):
    def work():
        with pytest.raises(ZeroDivisionError):
            for number in progress.counted([1, 0], "dividing"):
                assert 1 / number

    text = shown(work)
    assert "50%" in text and text.endswith("\x1b[2K")
