"""The executor whose workers are those of a Ray cluster. Importing it loads Ray."""

from __future__ import annotations

import gc
import io
import pickle
import uuid
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import ray

from mploader.workers.errors import Failure
from mploader.workers.executors.base import (
    WORKER_BYTES,
    Executor,
    Job,
    StallPolicy,
    Ticket,
    log_stall,
)
from mploader.workers.platform import inheritance
from mploader.workers.transport import job_pickle, slots

_RETRIES = 3  # a lost node takes all its tasks with it, through no fault of theirs
_JOBS_KEPT = 4
_started: dict[str, Callable[[object], object]] = {}  # in a Ray worker, by job


def _pack(value: object) -> tuple[bytes, list[np.ndarray]]:
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickled, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def _unpack(packed: tuple[bytes, list[np.ndarray]]) -> object:
    """Ray's arrays are read-only views of its store, so they are copied out."""
    copies = [slots.empty(buffer.shape, np.uint8) for buffer in packed[1]]
    for copy, buffer in zip(copies, packed[1], strict=True):
        copy[:] = buffer
    return pickle.loads(packed[0], buffers=[copy.data for copy in copies])


class _Pickler(ray.cloudpickle.CloudPickler):
    """Notes the arrays that mploader's own objects hold, which workers only read."""

    def __init__(self, file: io.BytesIO) -> None:
        self.buffers: list[pickle.PickleBuffer] = []
        self.only_read: set[int] = set()  # their addresses
        self._seen: dict[int, object] = {}
        super().__init__(file, 5, buffer_callback=self.buffers.append)

    def reducer_override(self, value: object) -> Any:
        held = gc.get_referents(value) if type(value).__module__.startswith("mploader.") else []
        while held:
            if isinstance(item := held.pop(), np.ndarray):
                self.only_read.add(item.ctypes.data)
            elif type(item) in (dict, list, tuple) and id(item) not in self._seen:
                self._seen[id(item)] = item
                held += gc.get_referents(item)
        return job_pickle.global_generator(value) or super().reducer_override(value)


class Portable:
    """Unpickles as ``job``. Ray's own pickle would copy the global random generators."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __reduce__(self) -> tuple[object, ...]:
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(self._job)
        buffers = [np.frombuffer(buffer.raw(), np.uint8) for buffer in pickler.buffers]
        copied = [b.flags.writeable and b.ctypes.data not in pickler.only_read for b in buffers]
        return _load, (file.getvalue(), buffers, copied)


def _load(pickled: bytes, buffers: list[np.ndarray], copied: list[bool]) -> Any:
    """A node's workers share Ray's read-only store. What the user's code may write to is copied."""
    own = (b.copy() if is_copied else b for b, is_copied in zip(buffers, copied, strict=True))
    return pickle.loads(pickled, buffers=[buffer.data for buffer in own])


def _run(
    name: str, job: list[Any], task: tuple[bytes, list[np.ndarray]]
) -> tuple[bytes, list[np.ndarray]]:
    """Run a task in a Ray worker. ``job`` is in a list so that Ray fetches it only when we ask."""
    try:
        if name not in _started:
            for old in list(_started)[: 1 - _JOBS_KEPT]:
                del _started[old]
            start = ray.get(job[0])
            inheritance.limit_native_threads()
            _started[name] = start(0)
        return _pack(_started[name](_unpack(task)))
    except Exception as error:
        return _pack(Failure(error, 0))


class RayExecutor(Executor):
    """Runs up to ``size`` tasks at once, by default one for each CPU of the cluster."""

    in_process = False

    def __init__(self, job: Job, size: int | None, policy: StallPolicy, most_tasks: int) -> None:
        if not ray.is_initialized():
            raise RuntimeError("the ray executor needs a cluster: call ray.init() first")
        resources = ray.cluster_resources()
        cpus = int(resources.get("CPU", 0))
        if not cpus:
            raise RuntimeError("the Ray cluster has no CPUs to run on")
        # Ray queues tasks that have no CPU, but their results would overflow its store.
        fitting = max(int(resources.get("object_store_memory", 0)) // WORKER_BYTES, cpus)
        self.size, self._policy = min(size or cpus, fitting, most_tasks), policy
        self._name, self._job = uuid.uuid4().hex, [ray.put(Portable(job))]
        self._remote = ray.remote(max_retries=_RETRIES, scheduling_strategy="SPREAD")(_run)

    def submit(self, task: object, worker: int | None = None) -> Ticket:
        ticket = Ticket(task)
        ticket.outcome = self._remote.remote(self._name, self._job, _pack(task))
        return ticket

    def ready(self, ticket: Ticket) -> bool:
        return bool(ray.wait([ticket.outcome], timeout=0)[0])

    def result(self, ticket: Ticket) -> object:
        reference, ticket.outcome = ticket.outcome, None
        waited_s, due_s = 0.0, self._policy.warning_s
        while not ray.wait([reference], timeout=due_s - waited_s)[0]:
            waited_s, due_s = due_s, 2 * due_s
            log_stall("the Ray cluster", waited_s, "on a block, or has no CPU free for it", "")
        value = _unpack(ray.get(reference))
        if type(value) is Failure:
            raise value.rebuild()
        return value

    def discard(self, tickets: Collection[Ticket]) -> None:
        for ticket in tickets:
            ticket.outcome = None
