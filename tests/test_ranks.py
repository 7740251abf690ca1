"""Which rank a process is under each launcher, and what the ranks on a machine share."""

import json
import os
import socket
import subprocess
import sys

import pytest
from conftest import ROOT

import mploader as ml
from mploader import ranks


def variables(text):
    return dict(pair.split("=") for pair in text.split())


def share():
    return [int(n) for (n,) in ml.NumpySlicesDataset({"n": range(4)}, shuffle=False).shard()]


SRUN = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_NODEID=0 "
PROMPT = SRUN + "SLURM_PTY_PORT=40000 "
MPICH = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALNRANKS=2 "
TORCHRUN = "RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 "


@pytest.mark.parametrize(
    ("given", "rows", "local"),
    [
        (MPICH, [3], 2),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_SIZE=2", [1, 3], 2),
        ("RANK=2 WORLD_SIZE=4 LOCAL_SIZE=2", [2], 2),  # DeepSpeed
        ("RANK=2 WORLD_SIZE=4 MASTER_ADDR=127.0.0.1", [2], 4),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", [0, 1, 2, 3], 2),  # Lightning, before its group
        (SRUN + MPICH, [3], 2),
        (SRUN + TORCHRUN, [1], 4),
        (MPICH + TORCHRUN, [1], 4),
        (SRUN + "SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_NODEID=2", [0, 2], 3),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_NTASKS_PER_NODE=8", [0, 1, 2, 3], 1),  # sbatch
        (PROMPT, [0, 1, 2, 3], 1),
        (PROMPT + "PMI_RANK=0 PMI_SIZE=2", [0, 1, 2, 3], 1),
        (PROMPT + "PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=4", [0], 4),
        (PROMPT + TORCHRUN, [1], 4),
        (PROMPT + "SLURM_PROCID=1", [1, 3], 1),
    ],
)
def test_the_nearest_launcher_gives_the_rank(monkeypatch, given, rows, local):
    for name, value in variables(given).items():
        monkeypatch.setenv(name, value)
    assert (share(), ranks.local_count()) == (rows, local)


@pytest.mark.parametrize(
    ("options", "terminal", "world"), [("-i", True, 1), ("", True, 2), ("", False, 2)]
)
def test_only_a_command_at_srun_s_prompt_is_alone(tmp_path, options, terminal, world):
    program = "from mploader import ranks; print(ranks.place().world)"
    line = f"export SLURM_TASK_PID=$$; {sys.executable} -c '{program}' > {tmp_path}/world; true"
    ours, theirs = os.openpty()
    with open(ours, "rb"), open(theirs, "rb"):
        subprocess.run(
            ["setsid", "-w", *["-c"] * terminal, "bash", "--norc", *options.split(), "-c", line],
            stdin=theirs if terminal else subprocess.DEVNULL,
            stderr=theirs,
            env=os.environ | variables(PROMPT) | {"PYTHONPATH": str(ROOT), "HISTFILE": ""},
            check=True,
        )
    assert int((tmp_path / "world").read_text()) == world


def test_a_spawned_worker_of_a_rank_that_lightning_started_knows_the_rank(run_script):
    source = """
        import multiprocessing
        from mploader import ranks

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(*ranks.place(), *pool.apply(ranks.place))
    """
    given = variables("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2")
    assert run_script(source, env=given).split() == ["0", "1", "1", "2"]


def test_jax_gives_the_rank(script):
    found = subprocess.run([sys.executable, "-c", "import jax"], capture_output=True, check=False)
    if found.returncode:
        pytest.skip("JAX is not installed")
    source = """
        import sys, jax, mploader as ml

        rows = ml.NumpySlicesDataset({"n": range(4)}, shuffle=False).shard()
        alone = len(rows)
        jax.distributed.initialize(
            sys.argv[1], 2, int(sys.argv[2]),
            cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1],
        )
        print(alone, *[n for (n,) in rows], ml.ranks.local_count())
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    given = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path}
    processes = [script(source, address, rank, env=given) for rank in range(2)]
    printed = [process.communicate(timeout=100)[0].split() for process in processes]
    assert printed == [["4", "0", "2", "2"], ["4", "1", "3", "2"]]


# Each rank builds its caches, tells what they hold already, reads them, and stays alive.
RANK = """
    import json, os, sys, numpy as np, mploader as ml
    from mploader import transforms

    rank = int(sys.argv[1])
    if sys.argv[2:]:
        import torch.distributed as dist

        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        input()

    def rows(values=range(8), **options):
        return ml.NumpySlicesDataset({"n": values}, shuffle=False, **options)

    forms = {
        "built-in": lambda: rows().map(transforms.TypeCast("float32")).cache().shard(),
        "batch": lambda: rows().shard().batch(2).cache(),
        "shuffled batch": lambda: rows([7] * 8).shuffle(8).shard().batch(2).cache(),
        "num_shards": lambda: rows(range(10, 18), num_shards=2, shard_id=rank).batch(2).cache(),
        "mapped batch": lambda: rows().shard().batch(2).map(transforms.TypeCast("int8")).cache(),
        "padded": lambda: rows(range(20, 28)).shard(padded_column="padded").cache(),
        "other data": lambda: rows(range(100 * rank, 100 * rank + 4)).cache(999),
        "other array": lambda: rows(np.arange(4) + 100 * rank).cache(),
        "other transform": lambda: rows(range(4)).map(transforms.Fill(rank)).cache(),
        "function": lambda: rows(range(4)).map(lambda n: n + int(sys.argv[1])).cache(),
    }
    built = {name: forms[name]() for name in sorted(forms, reverse=rank == 1)}
    held = {name: data.cache_info().rows for name, data in built.items()}
    seen = {name: [int(n) for row in data for n in row[0].flat] for name, data in built.items()}
    print(json.dumps([{name for name in held if held[name]}, seen], default=sorted), flush=True)
    input()
"""
SHARED = ["built-in", "shuffled batch"]


def check(process, rank, shared):
    held, seen = json.loads(process.stdout.readline() or process.stderr.read())
    ours = list(range(rank, 8, 2))
    assert seen == {
        **dict.fromkeys(["built-in", "batch", "mapped batch"], ours),
        "shuffled batch": [7] * 4,
        "num_shards": [10 + n for n in ours],
        "padded": [20 + n for n in ours],
        "other data": [100 * rank + n for n in range(4)],
        "other array": [100 * rank + n for n in range(4)],
        "other transform": [rank] * 4,
        "function": [rank + n for n in range(4)],
    }
    assert held == shared


@pytest.mark.parametrize(
    ("given", "shared"),
    [("TORCHELASTIC_RESTART_COUNT=0", SHARED), ("SLURM_JOB_ID=7 MASTER_PORT=29500", [])],
)
def test_ranks_share_only_what_is_proved_the_same(script, given, shared):
    for rank in range(2):
        process = script(RANK, rank, env=variables(f"{given} RANK={rank} WORLD_SIZE=2"))
        check(process, rank, shared if rank else [])


def test_a_process_group_shares_and_another_in_the_same_allocation_does_not(script, tmp_path):
    pytest.importorskip("torch")
    given = variables("SLURM_JOB_ID=7 GLOO_SOCKET_IFNAME=lo")
    jobs = [[script(RANK, rank, tmp_path / job, env=given) for rank in range(2)] for job in "ab"]
    for processes in jobs:
        for rank, process in enumerate(processes):
            print(file=process.stdin, flush=True)
            check(process, rank, SHARED if rank else [])
