"""Finds which of a distributed job's processes this is, and which others share its machine."""

from __future__ import annotations

import multiprocessing
import os
import re
import secrets
import sys
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class Place(NamedTuple):
    rank: int
    world: int


class _Launcher(NamedTuple):
    """The names of its variables. Only the launcher itself sets ``mark``, never a user's script."""

    rank: str
    world: str
    local: tuple[str, ...]
    mark: str


_TORCH = _Launcher(
    "RANK", "WORLD_SIZE", ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), "TORCHELASTIC_RESTART_COUNT"
)
_HYDRA = _Launcher("PMI_RANK", "PMI_SIZE", ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"), "MPI_LOCALNRANKS")
# The step's count, which only srun sets: a batch script's plain process has SLURM_NTASKS too.
_SLURM = _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", (), "SLURM_TASK_PID")
# Each is started by a later one, if by any, and inherits its variables.
_LAUNCHERS = (
    _TORCH,  # torchrun, and DeepSpeed and Accelerate
    *(
        _Launcher(f"{mpi}_RANK", f"{mpi}_SIZE", (f"{mpi}_LOCAL_SIZE",), f"{mpi}_LOCAL_RANK")
        for mpi in ("OMPI_COMM_WORLD", "MV2_COMM_WORLD", "MVP_COMM_WORLD")  # Open MPI and MVAPICH
    ),
    _HYDRA,  # MPICH and Intel MPI
    _SLURM,
)
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")
_LOOPBACK = re.compile(r"localhost|127\.|\[?::1\b")
# As torchtitan and Accelerate name the dimensions of a mesh.
_DATA_DIMENSIONS = ("dp", "ddp", "fsdp", "data")
_MODEL_DIMENSIONS = ("tp", "pp", "cp", "sp")
_group_is_inherited = False


def place() -> Place:
    """From ``torch.distributed`` or ``jax.distributed`` once that is initialised, or else from the
    variables of the nearest launcher."""
    joined = []
    if torch := _torch_distributed():
        joined.append(Place(torch.get_rank(), torch.get_world_size()))
    if jax := _jax_distributed():
        joined.append(Place(jax.process_id, jax.num_processes))
    if joined:
        return max(joined, key=lambda each: each.world)
    launcher = _launcher()
    if launcher is not _TORCH and (inherited := _place_in_lightning_worker()):
        return inherited
    return _read(launcher.rank, launcher.world) if launcher else Place(0, 1)


def place_in(group: ProcessGroup | DeviceMesh) -> Place:
    """This rank's place among those of a process group, or of a mesh's data-parallel dimensions."""
    distributed = sys.modules["torch.distributed"]
    if isinstance(group, distributed.ProcessGroup):
        return Place(distributed.get_rank(group), distributed.get_world_size(group))
    mesh: Any = group
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError(f"rank {distributed.get_rank()} is not in {mesh}")
    names, rank, world = mesh.mesh_dim_names or [""] * mesh.ndim, 0, 1
    for name, index, size in zip(names, coordinate, mesh.shape, strict=True):
        if name in _MODEL_DIMENSIONS:
            continue
        if mesh.ndim > 1 and not name.startswith(_DATA_DIMENSIONS):
            raise ValueError(
                f"cannot tell whether the mesh's dimension {name!r} divides the data. Give the "
                "one that does, as in mesh['dp']."
            )
        rank, world = rank * size + index, world * size
    return Place(rank, world)


def is_group(value: object) -> TypeGuard[ProcessGroup | DeviceMesh]:
    group = getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())
    mesh = getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", ())
    return isinstance(value, (group, mesh))


def local_count() -> int:
    """How many ranks share this machine's CPUs and memory, or 1 if nothing tells."""
    launcher, jax = _launcher(), _jax_distributed()
    for name in launcher.local if launcher else ():
        if (count := os.environ.get(name, "")).isdigit():
            return int(count) or 1
    if launcher is None and _is_by_lightning():
        return _lightning_ranks_here()
    meeting_point = jax.coordinator_address if jax else os.environ.get("MASTER_ADDR", "")
    if _LOOPBACK.match(meeting_point):
        return place().world
    return _tasks_on_this_node() if launcher else 1


def may_be_pinned() -> bool:
    """Whether the launcher is one that may give each rank CPUs of its own."""
    return _launcher() not in (None, _TORCH)


def job() -> tuple[str, ...] | None:
    """What this job's ranks have in common, or None for a lone process.

    Two jobs can have the same. Use it only to share what is right for any job.
    """
    if place().world == 1:
        return None
    named = tuple(os.environ.get(name, "") for name in _JOB_VARIABLES)
    return named if any(named) else (str(os.getppid()),)


def proven_job() -> tuple[object, ...] | None:
    """What this job's ranks on this machine have in common, and no other job can have.

    It is None for a lone process, and for ranks with neither a launcher nor a process group.
    """
    if (named := job()) is None:
        return None
    launcher = _launcher()
    if launcher and launcher.mark in os.environ and _read(launcher.rank, launcher.world) == place():
        return os.getppid(), os.environ.get(_TORCH.mark), *named
    if store := group_store():
        # The first rank to come leaves its token, so that none waits for another.
        return (store.compare_set("mploader/job", "", secrets.token_hex(16)),)
    return None


def group_store() -> Store | None:
    """The store of the process group, if this process has one of its own."""
    torch = _torch_distributed()
    return (
        torch.distributed_c10d._get_default_store() if torch and not _group_is_inherited else None
    )


def _torch_distributed() -> Any:
    """The module, if it has a process group. Another thread may still be importing it."""
    module = sys.modules.get("torch.distributed")
    return module if getattr(module, "is_initialized", bool)() else None


def _jax_distributed() -> Any:
    """JAX's record of its job. The public ``jax.process_index()`` would start the devices."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return state if state is not None and state.client is not None else None


def _launcher() -> _Launcher | None:
    for launcher in _LAUNCHERS:
        if os.environ.get(launcher.rank) and os.environ.get(launcher.world):
            # srun sets PMI_RANK as well, for programs that use MPI.
            by_srun = launcher is _SLURM or (launcher is _HYDRA and _HYDRA.mark not in os.environ)
            return None if by_srun and _is_in_srun_shell() else launcher
    return None


def _read(*names: str) -> Place:
    rank, world = (os.environ[name] for name in names)
    if not (rank.isdigit() and world.isdigit() and int(rank) < int(world)):
        raise ValueError(f"{names[0]}={rank} is not a rank of {names[1]}={world}")
    return Place(int(rank), int(world))


def _is_in_srun_shell() -> bool:
    """Whether this was typed at the prompt of ``srun --pty``, so that no other task runs it.

    The variables do not tell: ``srun --pty python train.py`` has them too, and so has each step
    that is started from the prompt. But only a prompt has a terminal, and gives each command a
    process group of its own.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get(_SLURM.rank) != "0":
        return False
    if not (task := os.environ.get(_SLURM.mark, "")).isdigit() or hasattr(sys, "ps1"):
        return True
    try:
        has_terminal = os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
        return has_terminal and os.getpgid(int(task)) != os.getpgrp()
    except OSError:  # a container hides the task
        return os.isatty(0)


def _is_by_lightning() -> bool:
    return all(map(os.environ.get, ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE")))


def _lightning_ranks_here() -> int:
    """Count Lightning's ranks on this machine.

    Its launcher names no count, but gives every machine equally many ranks, in a run.
    """
    local, world = _read("LOCAL_RANK", "WORLD_SIZE")
    if node := int(os.environ["NODE_RANK"]):
        return max((place().rank - local) // node, local + 1)
    if _LOOPBACK.match(os.environ.get("MASTER_ADDR", "localhost")):
        return world
    cuda = getattr(sys.modules.get("torch"), "cuda", None)  # it starts one rank for each GPU
    return min(max(cuda.device_count() if cuda else 0, local + 1), world)


def _place_in_lightning_worker() -> Place | None:
    """Lightning's launcher sets no ``RANK``, and a spawned worker lacks its rank's process group.

    The ranks themselves count as alone until they have that group, as the first of them must.
    """
    if not _is_by_lightning() or multiprocessing.parent_process() is None:
        return None
    if os.environ["NODE_RANK"] != "0":
        raise RuntimeError(
            "this process cannot tell its rank, since it has neither a process group nor RANK. "
            "Set os.environ['RANK'] to the trainer's global_rank before any worker starts."
        )
    return _read("LOCAL_RANK", "WORLD_SIZE")


def _tasks_on_this_node() -> int:
    """Slurm writes the counts 4, 4, 4, 2 as "4(x3),2"."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_NTASKS_PER_NODE")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed or "1")
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    return max(counts[int(node) :][:1] or counts if node.isdigit() else counts, default=1) or 1


def _after_fork() -> None:
    """The connection to the group's store is the parent's, and must not be used from here."""
    global _group_is_inherited
    _group_is_inherited = _torch_distributed() is not None


os.register_at_fork(after_in_child=_after_fork)
