"""The answers that MindSpore gave on real files, where that corpus lies beside the checkout."""

import os
import subprocess
import sys

import pytest
from conftest import ROOT


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "selection",
    [
        ["-k", "cifar,python-sources,operators,samplers,getters,transforms,serialize"],
        ["-k", "records,text-sources,text"],
        ["-k", "vision-sources,vision-transforms"],
        ["--cases", "beyond.py"],
    ],
    ids=lambda selection: selection[1],
)
def test_results_equal_the_recorded_ones(corpus, selection):
    result = subprocess.run(
        [sys.executable, "check.py", *selection],
        cwd=corpus.parent,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
