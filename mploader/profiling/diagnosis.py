"""Names the bottleneck."""

from __future__ import annotations

from mploader import tracing
from mploader.profiling.advice import DOMINANT, SATURATED, Evidence, advise
from mploader.profiling.figures import Figures, SlowSample, StageFigures
from mploader.profiling.traits import Traits
from mploader.workers.spans import DECODE, DEVICE, READ, TRANSFORM

_DEVICE_SATURATED = 0.8
_STRAGGLER_TIMES, _STRAGGLER_SHARE = 20, 0.25
_STRAGGLER_MS, _REPEATED_STRAGGLER_MS = 100, 10  # once, it may be the machine's doing


def diagnose(figures: Figures, waits: tracing.Waits, traits: Traits) -> Figures:
    from mploader.workers import system

    stall_share = waits.stalled / waits.seconds if waits.seconds else 0.0
    evidence = Evidence(figures, traits, system.usable_cpus(), stall_share)
    case = _Case(evidence, waits)
    name, kind, reason = case.bottleneck()
    advice = advise(evidence, kind, case.straggling_s / max(waits.seconds, 1e-9))
    return {"bottleneck": name, "bottleneck_kind": kind, "reason": reason, "advice": advice}


class _Case:
    def __init__(self, evidence: Evidence, waits: tracing.Waits) -> None:
        self.evidence, self.figures, self.waits = evidence, evidence.figures, waits
        self.stages = [stage for stage in self.figures["stages"] if stage["where"] != "device"]
        self.total = sum(stage["seconds"] for stage in self.stages)
        self.workers, self.busy, self.cpus = evidence.workers, evidence.busy, evidence.cpus
        self.wait_share, self.straggling_s = self.figures["wait_share"], 0.0

    def bottleneck(self) -> tuple[str, str, str]:
        if self.wait_share < tracing.KEEPING_UP:
            reason = f"The loader keeps up: the loop waits for {self.wait_share:.1%} of its time."
            return "consumer", "consumer", reason
        if not self.stages:
            return "loader", "loader", "None of its work could be seen, so only waits are known."
        if found := self._on_the_device():
            return found
        if stragglers := self._stragglers():
            first = stragglers[0]
            reason = (
                f"{len(stragglers)} sample(s) hold up their batches. The worst is "
                f"{first['sample']}, at {first['ms']:,.0f} ms."
            )
            return "straggler", "straggler", reason
        if self.busy < SATURATED and (found := self._outside_the_workers()):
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
        if self.evidence.is_blocked:
            reason += f" The loader sleeps or waits for I/O for {self.figures['asleep_share']:.0%}."
        elif self.evidence.shares_the_gil:
            reason += " The worker threads take turns at Python's GIL."
        elif self.evidence.is_crowded:
            reason += (
                f" The loader waits for a free CPU for {self.figures['cpu_wait_share']:.0%}: "
                f"{self.workers} worker(s) share {self.cpus} CPU(s) with whatever else runs here."
            )
        return top["name"], top["kind"], reason

    def _on_the_device(self) -> tuple[str, str, str] | None:
        stages = [stage for stage in self.figures["stages"] if stage["where"] == "device"]
        share = sum(stage["seconds"] for stage in stages) / max(self.waits.seconds, 1e-9)
        if share < _DEVICE_SATURATED:
            return None
        reason = f"The device's copy stream is busy for {min(share, 1):.0%} of the time."
        return stages[0]["name"], DEVICE, reason

    def _stragglers(self) -> list[SlowSample]:
        slowest = self.figures["slowest_samples"]
        listed_s = sum(sample["ms"] * sample["times"] for sample in slowest) / 1e3
        samples = self.evidence.samples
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
        if self.evidence.stall_share > DOMINANT * self.wait_share:
            reason = (
                f"{idle}, and {self.evidence.stall_share:.0%} of the time goes on starting epochs."
            )
            return "epoch start", "epoch start", reason
        if self.total < DOMINANT * self.waits.waited:
            reason = f"{idle}. The rest goes on choosing indices and handing batches over."
            return "transport", "transport", reason
        return None

    def _too_few_workers(self, top: StageFigures) -> bool:
        """Rather than one slow stage: the work is spread out, or is all there is to do."""
        spare_cpus = max(self.workers, 1) < self.cpus and not self.evidence.is_crowded
        if top["share"] < DOMINANT:
            return spare_cpus or self.evidence.is_blocked
        transforms = sum(stage["kind"] == TRANSFORM for stage in self.stages)
        alone = transforms <= 1 and top["kind"] in (READ, DECODE, TRANSFORM)
        return spare_cpus and self.workers <= 1 and alone and not self.evidence.is_blocked
