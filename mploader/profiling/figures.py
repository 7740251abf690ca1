"""The shape of what the profiler finds. ``docs/reference/command-line.md`` explains each key."""

from __future__ import annotations

from typing import TypedDict


class StageFigures(TypedDict):
    name: str
    kind: str
    where: str  # "workers", "consumer" or "device"
    seconds: float
    share: float


class WorkerFigures(TypedDict):
    worker: int
    busy_s: float
    cpu_s: float
    busy_share: float


class SlowSample(TypedDict):
    sample: str
    stage: str | None
    ms: float
    times: int


class Change(TypedDict, total=False):
    """What a piece of advice would set, where a trial can do that."""

    workers: int
    persistent_workers: bool
    fuse: bool
    engine: str
    executor: str


class Advice(TypedDict):
    change: str
    speedup: float
    measured: bool
    setting: Change


class BadSampleFigures(TypedDict):
    total: int
    samples: list[dict[str, object]]  # the fields of a ``BadSample``, and its ``text``


class MemoryReading(TypedDict):
    at_s: float
    mib: float


class RankFigures(TypedDict):
    rank: int
    samples_per_s: float
    samples: int
    batches: int
    epochs: int
    wait_share: float
    bottleneck: str


class Trial(TypedDict):
    workers: int
    prefetch: int
    executor: str
    samples_per_s: float
    runs: int


class SweepFigures(TypedDict):
    trials: list[Trial]
    best: Trial
    present_samples_per_s: float
    speedup: float
    arguments: str
    interrupted: bool


class AgainstFigures(TypedDict):
    same_batches: bool
    batches_compared: int
    first_difference: int | None
    note: str | None
    samples_per_s: dict[str, float]
    ratio: float
    ratio_min: float
    ratio_max: float
    rounds: int
    interrupted: bool


class Figures(TypedDict, total=False):
    """One loader's. Each group of keys is added by the module that is named above it."""

    # tracing
    batches: int
    seconds: float
    first_batch_s: float
    wait_s: float
    wait_share: float
    wait_p50_ms: float
    wait_p99_ms: float
    epoch_start_s: list[float]
    # watching
    loader: str
    image_kernels: str | None
    # measure
    samples_per_s: float
    mb_per_s: float
    peak_memory_mib: float
    memory: list[MemoryReading]
    worker_processes: int
    samples: int
    epochs: int
    step_ms: float
    interrupted: bool
    # analysis
    stages: list[StageFigures]
    workers: list[WorkerFigures]
    busy_s: float
    asleep_share: float
    cpu_wait_share: float
    slowest_samples: list[SlowSample]
    bad_samples: BadSampleFigures
    # diagnosis
    bottleneck: str
    bottleneck_kind: str
    reason: str
    advice: list[Advice]
    # ranks
    ranks: list[RankFigures]
    rank: int
    balance: float
    total_samples_per_s: float
    # the command
    target: str
    generated: bool
    pipeline: str
    sweep: SweepFigures
    against: AgainstFigures
