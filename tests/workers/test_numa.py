import os

import pytest

import mploader as ml
from mploader import ranks
from mploader.workers.platform import numa

NEAR = {*range(8), *range(16, 24)}


@pytest.mark.parametrize(
    ("listed", "allowed", "local_ranks", "workers_each", "expected"),
    [
        ("0-7,16-23\n", range(32), 1, 16, NEAR),
        ("0-7,16-23\n", range(32), 1, 17, None),
        ("0-7,16-23\n", range(32), 4, 8, NEAR),
        ("0-7,16-23\n", range(32), 4, 9, None),
        ("0-7,16-23\n", range(6, 10), 1, 2, {6, 7}),
        ("0-7,16-23\n", range(8, 16), 1, 1, None),
        ("0-31\n", range(32), 1, 4, None),
        ("\n", range(32), 1, 4, None),
    ],
)
def test_workers_are_kept_near_the_gpu_only_if_they_fit(
    listed, allowed, local_ranks, workers_each, expected, tmp_path, monkeypatch
):
    (tmp_path / "local_cpulist").write_text(listed)
    monkeypatch.setattr(ranks, "local_count", lambda: local_ranks)
    assert numa.near(tmp_path, set(allowed), workers_each * local_ranks) == expected


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
@pytest.mark.parametrize("enabled", [True, False])
def test_workers_of_both_fronts_run_on_those_cpus(enabled, tmp_path, monkeypatch):
    allowed = os.sched_getaffinity(0)
    (tmp_path / "gpu").mkdir()
    (tmp_path / "gpu" / "local_cpulist").write_text(f"{max(allowed)}\n")
    monkeypatch.setattr(numa, "_DEVICES", tmp_path)
    monkeypatch.setattr(numa, "_gpu_address", lambda: "gpu")
    ml.config.set_numa_enable(enabled)

    def cpus(_):
        return sorted(os.sched_getaffinity(0))

    ((in_pipeline,),) = ml.NumpySlicesDataset([0]).map(cpus, num_parallel_workers=1)
    (in_loader,) = ml.DataLoader([0], num_workers=1, collate_fn=cpus)
    assert set(in_pipeline) == set(in_loader) == ({max(allowed)} if enabled else allowed)
    assert os.sched_getaffinity(0) == allowed
