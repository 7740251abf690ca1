"""Six planted faults, on each engine. Only the verdict is asserted, never a time."""

import pytest

torch = pytest.importorskip("torch")
cases = pytest.importorskip("profiling_cases")

import mploader as ml  # noqa: E402
from mploader.profiling.measure import Loop, profile  # noqa: E402

LOADERS = {
    "torch": cases.torch_loader,
    "ours": lambda fault: cases.torch_loader(fault, ml.DataLoader),
    "pipeline": cases.pipeline,
}


@pytest.mark.parametrize("engine", LOADERS)
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("storage", "reading"),
        ("transform", "blur"),
        ("collate", "pad_slowly"),
        ("straggler", "straggler"),
        ("workers", "workers"),
        ("consumer", "consumer"),
    ],
)
def test_a_planted_fault_is_named(engine, fault, named):
    loop = Loop(epochs=1, step_ms=150 * (fault == "consumer"))
    figures = profile(LOADERS[engine](fault), loop).figures
    assert named in figures["bottleneck"], figures
    changes = " ".join(piece["change"] for piece in figures["advice"])
    assert bool(changes) == (fault != "consumer")
    if fault == "workers":
        assert "workers=" in changes
    if fault == "straggler":
        expected = "row 29 of" if engine == "pipeline" else "photos/29.jpg"
        assert figures["slowest_samples"][0]["sample"].startswith(expected)
