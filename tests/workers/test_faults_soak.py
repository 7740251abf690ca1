"""Short seeded runs of the soak. Each raises if a batch is wrong or anything is left."""

import subprocess
import sys

import pytest
import torch  # noqa: F401  (once, and not again in each child)
from conftest import ROOT
from fault_cases import both_fronts, in_child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def soak(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import soak

    return lambda *piece: in_child(lambda: soak.run_piece(*piece, 0))


@pytest.mark.parametrize(
    ("front", "method", "count"),
    [
        ("pipeline", "fork", 10),
        ("pipeline", "spawn", 1),
        ("loader", "fork", 10),
        ("loader", "forkserver", 2),
    ],
)
def test_random_faults_in_workers(soak, front, method, count):
    assert soak("faults", front, method, count).total() == count


@both_fronts
def test_ctrl_c_at_random_points(soak, front):
    assert soak("ctrl-c", front, "fork", 12).total() == 12


@both_fronts
def test_holdings_stay_flat_over_many_epochs_and_iterators(soak, front):
    assert soak("endurance", front, "fork", 1500)[-1]["batches"] >= 1500


def test_the_command_runs_its_pieces_and_sums_them_up(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    options = ["faults", "--front", "pipeline", "--method", "fork", "--count", "2"]
    out = subprocess.check_output([sys.executable, ROOT / "scripts/soak.py", *options], text=True)
    assert out.splitlines()[-1].startswith("2 passed")
