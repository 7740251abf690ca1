"""Finds which of a distributed job's processes this is."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

# The launcher nearest to the process comes first. Slurm's is the step's count, which only srun
# sets: a batch script that runs one plain process has SLURM_NTASKS too.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")


class Place(NamedTuple):
    rank: int
    world: int


def place() -> Place:
    """From ``torch.distributed`` once it is initialised, or else from the launcher's variables."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Place(distributed.get_rank(), distributed.get_world_size())
    for names in _VARIABLES:
        rank, world = (os.environ.get(name, "") for name in names)
        if rank and world:
            if not (rank.isdigit() and world.isdigit() and int(rank) < int(world)):
                raise ValueError(f"{names[0]}={rank} is not a rank of {names[1]}={world}")
            return Place(int(rank), int(world))
    return Place(0, 1)


def job() -> tuple[str, ...] | None:
    """What this job's ranks have in common and no other job has, or None for a lone process."""
    if place().world == 1:
        return None
    named = tuple(os.environ.get(name, "") for name in _JOB_VARIABLES)
    return named if any(named) else (str(os.getppid()),)
