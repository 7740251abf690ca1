import pytest

import mploader as ml

cases = pytest.importorskip("profiling_cases")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_live_iterator_has_the_profilers_figures(workers):
    loader = cases.torch_loader("transform", ml.DataLoader, num_workers=workers)
    batches = iter(loader)
    next(batches)
    assert batches.stats()["batches"] == 1 and "stages" not in batches.stats()
    batches.close()
    with ml.profiling.record():
        batches = iter(loader)
        assert len(list(batches)) == batches.stats()["batches"] == 12
        assert batches.stats()["bottleneck"] == "blur"
