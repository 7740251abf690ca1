"""Machine code is made once, kept on disk, and never trusted if it is damaged."""

import os
import subprocess
import sys

from conftest import ROOT

FLIP = """
import sys
import numpy as np
from mploader import vision

image = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
assert np.array_equal(vision.HorizontalFlip()(image), image[:, ::-1])
assert "numba" not in sys.modules
print("compiled" if "mploader.kernels.image.pixel_loops" in sys.modules else "loaded")
"""


def at_once(source, count, cache):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", source]
    ranks = [subprocess.Popen(command, env=environment, stdout=-1, text=True) for _ in range(count)]
    return sorted(rank.communicate()[0].strip() for rank in ranks)


def test_of_ranks_that_start_together_one_compiles_and_none_loads_numba(tmp_path):
    assert at_once(FLIP, 3, tmp_path) == ["compiled", "loaded", "loaded"]


def test_damaged_machine_code_is_made_again(tmp_path):
    at_once(FLIP, 1, tmp_path)
    (path,) = tmp_path.rglob("*.kernel")
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert at_once(FLIP, 2, tmp_path) == ["compiled", "loaded"]
