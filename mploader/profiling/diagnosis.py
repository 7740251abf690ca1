"""Names the bottleneck, and gives advice with a bound on what each piece can bring."""

from __future__ import annotations

import math
from typing import Any

from mploader import tracing
from mploader.profiling.watching import is_stream
from mploader.workers.spans import COLLATE, ENGINE, READ, TRANSFORM

_SATURATED = 0.6  # of their time, above which workers are what limits the loader
_DOMINANT = 0.5
WORTH_SAYING = 1.1
_STRAGGLER_TIMES, _STRAGGLER_SHARE = 20, 0.25
_STRAGGLER_MS, _REPEATED_STRAGGLER_MS = 100, 10  # once, it may be the machine's doing
_MOST_WORKERS = 64


def diagnose(figures: dict[str, Any], waits: tracing.Waits, loader: Any) -> dict[str, Any]:
    case = _Case(figures, waits, loader)
    name, kind, reason = case.bottleneck()
    advice = [] if kind == "consumer" else case.advice(kind)
    return {"bottleneck": name, "bottleneck_kind": kind, "reason": reason, "advice": advice}


class _Case:
    def __init__(self, figures: dict[str, Any], waits: tracing.Waits, loader: Any) -> None:
        from mploader.workers import system

        self.figures, self.waits, self.loader = figures, waits, loader
        self.stages, self.cpus = figures["stages"], system.usable_cpus()
        self.total = sum(stage["seconds"] for stage in self.stages)
        self.workers = len(figures["workers"])
        busy = [worker["busy_share"] for worker in figures["workers"]]
        self.busy = sum(busy) / len(busy) if busy else 1.0
        self.blocked = figures["asleep_share"] > _DOMINANT
        self.wait_share = figures["wait_share"]
        self.stall_share = waits.stalled / waits.seconds if waits.seconds else 0.0
        # Even a loader that took no time would leave the step's.
        self.ceiling = 1 / max(1 - self.wait_share, 1e-3)
        self.is_pipeline = hasattr(loader, "_lineage")

    def bottleneck(self) -> tuple[str, str, str]:
        if self.wait_share < tracing.KEEPING_UP:
            reason = f"The loader keeps up: the loop waits for {self.wait_share:.1%} of its time."
            return "consumer", "consumer", reason
        if not self.stages:
            return "loader", "loader", "None of its work could be seen, so only waits are known."
        if stragglers := self._stragglers():
            first = stragglers[0]
            reason = (
                f"{len(stragglers)} sample(s) hold up their batches. The worst is "
                f"{first['sample']}, at {first['ms']:,.0f} ms."
            )
            return "straggler", "straggler", reason
        if self.busy < _SATURATED and (found := self._outside_the_workers()):
            return found
        top = self.stages[0]
        if self._too_few_workers(top):
            reason = (
                f"{self.workers} worker(s), {self.busy:.0%} busy, on {self.cpus} CPUs."
                if self.workers
                else f"There are no workers, so the loop does all the work, on {self.cpus} CPUs."
            )
            return "workers", "workers", f"Too few workers. {reason}"
        reason = f"It takes {top['share']:.0%} of the loader's time."
        if self.blocked:
            reason += f" The loader sleeps or waits for I/O for {self.figures['asleep_share']:.0%}."
        return top["name"], top["kind"], reason

    def _stragglers(self) -> list[dict[str, Any]]:
        slowest = self.figures["slowest_samples"]
        listed_s = sum(sample["ms"] * sample["times"] for sample in slowest) / 1e3
        size = _batch_size(self.loader)
        samples = self.figures.get("samples") or self.figures["batches"] * size
        typical_ms = max(self.total - listed_s, 0) / max(samples, 1) * 1e3
        if len(slowest) > 1:  # where samples are few, the listed ones are most of them
            typical_ms = max(typical_ms, slowest[-1]["ms"] / 4 * (samples < 100))
        found = [
            sample
            for sample in slowest
            if sample["ms"] > _STRAGGLER_TIMES * typical_ms
            and sample["ms"] > (_STRAGGLER_MS if sample["times"] < 3 else _REPEATED_STRAGGLER_MS)
        ]
        self.straggling_s = sum(sample["ms"] * sample["times"] for sample in found) / 1e3
        return found if self.straggling_s > _STRAGGLER_SHARE * self.waits.waited else []

    def _outside_the_workers(self) -> tuple[str, str, str] | None:
        idle = f"The workers are {self.busy:.0%} busy"
        own = next((stage for stage in self.stages if stage["where"] == "consumer"), None)
        if own and own["seconds"] > 0.4 * self.waits.waited:
            return own["name"], own["kind"], f"{idle}, while the loop's own process does this."
        if self.stall_share > _DOMINANT * self.wait_share:
            reason = f"{idle}, and {self.stall_share:.0%} of the time goes on starting epochs."
            return "epoch start", "epoch start", reason
        if self.total < _DOMINANT * self.waits.waited:
            reason = f"{idle}. The rest goes on choosing indices and handing batches over."
            return "transport", "transport", reason
        return None

    def _too_few_workers(self, top: dict[str, Any]) -> bool:
        """Rather than one slow stage: the work is spread out, or is all there is to do."""
        spare_cpus = max(self.workers, 1) < self.cpus
        if top["share"] < _DOMINANT:
            return spare_cpus or self.blocked
        transforms = sum(stage["kind"] == TRANSFORM for stage in self.stages)
        alone = transforms <= 1 and top["kind"] in (READ, TRANSFORM)
        return spare_cpus and self.workers <= 1 and alone and not self.blocked

    def advice(self, kind: str) -> list[dict[str, Any]]:
        if not self.stages:
            return []
        pieces = [self._more_workers(), self._fuse(), self._cache(), self._keep_workers()]
        top = self.stages[0]
        if kind == "straggler":
            saved = min(self.straggling_s / max(self.waits.seconds, 1e-9), 0.99)
            pieces.append(("Repair, shrink or drop the slowest samples", _without(saved)))
        elif kind == "transport":
            pieces.append(("Use larger batches, or fewer objects in each", self.ceiling))
        elif top["kind"] != ENGINE[0] and not top["name"].endswith(", fused"):
            verb = "Use faster storage for" if top["kind"] == READ and self.blocked else "Speed up"
            pieces.append((f"{verb} {top['name']}", _without(top["share"])))
        bounded = [(piece[0], min(piece[1], self.ceiling)) for piece in pieces if piece]
        return [
            {"change": change, "speedup": gain, "measured": False}
            for change, gain in sorted(bounded, key=lambda piece: -piece[1])
            if gain >= WORTH_SAYING
        ]

    def _share(self, *kinds: str) -> float:
        return sum(stage["share"] for stage in self.stages if stage["kind"] in kinds)

    def _more_workers(self) -> tuple[str, float] | None:
        have = max(self.workers, 1)
        top = self.stages[0]
        streamed = self.is_pipeline and top["where"] == "consumer" and top["kind"] == READ
        # More workers would repeat a stream that does not divide itself among them.
        if self.busy < _SATURATED or streamed or is_stream(self.loader):
            return None
        # A worker that mostly waits leaves its CPU to others.
        room = int(self.cpus / (max(1 - self.figures["asleep_share"], 0.25) if self.blocked else 1))
        count = min(room, math.ceil(have * self.ceiling), _MOST_WORKERS)
        if count <= self.workers:
            return None
        call = f"num_parallel_workers={count}" if self.is_pipeline else f"num_workers={count}"
        return f"Set {call}", count / have if self.workers else count / self.wait_share

    def _fuse(self) -> tuple[str, float] | None:
        if not hasattr(self.loader, "collate_fn") or getattr(self.loader, "fuse", False):
            return None
        from mploader.loader.fuse.datasets import Fused

        if (fused := Fused.of(self.loader.dataset)) is None or fused.in_python():
            return None
        change = "Use mploader.DataLoader(..., fuse=True), which draws its own random numbers"
        return change, _without(self._share(TRANSFORM, COLLATE, READ))

    def _cache(self) -> tuple[str, float] | None:
        if not self.is_pipeline or any(getattr(d, "_cache", None) for d in self.loader._lineage()):
            return None
        decoding = sum(s["share"] for s in self.stages if s["name"].startswith("Decode"))
        saved = self._share(READ) + decoding
        place = "after Decode" if decoding else "after the source"
        change = f"Add .cache() {place}, if the rows fit in memory, for epochs after the first"
        return (change, _without(saved)) if saved > 0.3 else None

    def _keep_workers(self) -> tuple[str, float] | None:
        if not self.workers or getattr(self.loader, "persistent_workers", True):
            return None
        return "Set persistent_workers=True", _without(self.stall_share)


def _without(share: float) -> float:
    """The speed-up if this share of the time went away."""
    return 1 / max(1 - share, 0.01)


def _batch_size(loader: Any) -> int:
    if hasattr(loader, "_lineage"):
        return max(loader.get_batch_size(), 1)
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or 1
