"""Whole programs under a fork server, which from 3.14 is what Python uses by default."""

import multiprocessing

import pytest

pytest.importorskip("torch")

PROGRAM = """
    import multiprocessing
    from random import random

    import torch
    from numpy.random import rand

    import mploader as ml
    from mploader import DataLoader


    class Draws(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return index, random(), rand(), torch.rand(())


    def noisy(x):
        return x + random() + rand()


    def batches(kind):
        torch.manual_seed(0)
        loader = kind(Draws(), 2, shuffle=True, num_workers=2)
        return [[column.tolist() for column in batch] for batch in loader]


    def rows(workers):
        ml.config.set_seed(0)
        source = ml.NumpySlicesDataset(range(12), num_parallel_workers=workers)
        return [float(x) for (x,) in source.map(noisy)]


    if __name__ == "__main__":
        multiprocessing.set_forkserver_preload(["torch"])
        ml.config.set_multiprocessing_start_method("forkserver")
        assert rows(2) == rows(0)
        multiprocessing.set_start_method("forkserver", force=True)
        assert batches(DataLoader) == batches(torch.utils.data.DataLoader)
        print("same")
"""


def test_functions_imported_from_the_global_generators_are_seeded_without_fork(run_script):
    assert run_script(PROGRAM) == "same\n"


@pytest.mark.skipif(
    multiprocessing.get_all_start_methods()[0] == "spawn", reason="this platform does not fork"
)
def test_a_pipeline_needs_no_main_guard(run_script):
    program = """
        import multiprocessing, os, mploader as ml

        multiprocessing.Lock()  # which settles Python's start method, as tqdm does
        rows = ml.NumpySlicesDataset(range(8), num_parallel_workers=2).map(lambda _: os.getppid())
        print({int(parent) for (parent,) in rows} == {os.getpid()})
    """
    assert run_script(program) == "True\n"


def test_a_job_for_ray_keeps_the_global_generators(run_script):
    pytest.importorskip("ray")
    program = """
        from random import random, seed
        import numpy as np
        from numpy.random import rand
        from ray import cloudpickle
        from mploader.workers.executors.ray_cluster import Portable

        def job(_):
            return random() + rand() + table.sum()

        table, draws = np.arange(9), set()
        for each in (job, cloudpickle.loads(cloudpickle.dumps(Portable(job)))):
            seed(5), np.random.seed(5)
            draws.add(each(0))
        print(len(draws))
    """
    assert run_script(program) == "1\n"
