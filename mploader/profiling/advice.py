"""What to change, with a bound on what each change can bring. ``trials`` measures some of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mploader.profiling.figures import Advice, Change, Figures
from mploader.profiling.traits import Traits
from mploader.workers.spans import (
    COLLATE,
    DECODE,
    DECODING,
    DEVICE,
    ENGINE,
    READ,
    TRANSFORM,
    TRANSPORT,
)

OUR_ENGINE = "Use mploader.DataLoader, or mploader run"
WORTH_SAYING = 1.1
# Past this a bound rests on the last few percent of the time, and differs severalfold by run.
LARGEST_BOUND = 10.0
SATURATED = 0.6  # of their time, above which workers are what limits the loader
DOMINANT = 0.5
_CROWDED = 0.25  # of their time spent waiting for a CPU, above which more workers cannot run
_MOST_WORKERS = 64
_WORTH_CACHING = 0.3
_CHEAP_CALL_S = 200e-6  # below this, calling for each sample costs much of the call

_Piece = tuple[str, float, Change]


@dataclass(frozen=True)
class Evidence:
    """A loader's figures, and what follows from them for both the verdict and the advice."""

    figures: Figures
    traits: Traits
    cpus: int
    stall_share: float  # of the loop's time, spent between epochs

    @property
    def workers(self) -> int:
        return len(self.figures["workers"])

    @property
    def busy(self) -> float:
        shares = [worker["busy_share"] for worker in self.figures["workers"]]
        return sum(shares) / len(shares) if shares else 1.0

    @property
    def samples(self) -> int:
        return self.figures.get("samples") or self.figures["batches"] * self.traits.batch_size

    @property
    def asleep(self) -> float:
        """The share spent asleep, of the time in which the loader was not waiting for a CPU."""
        return self.figures["asleep_share"] / max(1 - self.figures["cpu_wait_share"], 1e-3)

    @property
    def is_crowded(self) -> bool:
        return self.figures["cpu_wait_share"] > _CROWDED and self.asleep <= DOMINANT

    @property
    def shares_the_gil(self) -> bool:
        """Threads that sleep while one CPU's worth of work goes on are waiting for each other."""
        if not self.traits.uses_threads or self.workers < 2 or self.asleep < _CROWDED:
            return False
        return self.workers * self.busy * (1 - self.asleep) > SATURATED

    @property
    def is_blocked(self) -> bool:
        return self.asleep > DOMINANT and not self.shares_the_gil

    @property
    def ceiling(self) -> float:
        """Even a loader that took no time would leave the step's."""
        return 1 / max(1 - self.figures["wait_share"], 1e-3)

    def share(self, *kinds: str) -> float:
        return sum(stage["share"] for stage in self.figures["stages"] if stage["kind"] in kinds)


def advise(evidence: Evidence, kind: str, straggling_share: float) -> list[Advice]:
    """The most promising first. ``kind`` is the bottleneck's."""
    if kind == "consumer" or not evidence.figures["stages"]:
        return []
    rules = _more_workers, _processes, _keep_workers, _engine, _images, _cache, _batched_call
    pieces = [piece for rule in rules for piece in rule(evidence)]
    if kind == "straggler":
        change = "Repair, shrink or drop the slowest samples"
        pieces.append((change, _without(straggling_share), {}))
    elif kind == TRANSPORT:
        pieces.append(("Use larger batches, or fewer objects in each", evidence.ceiling, {}))
    elif kind == DEVICE:
        change = "Send fewer bytes: keep images as uint8, and cast and normalise them on the device"
        pieces.append((change, evidence.ceiling, {}))
    else:
        pieces += _largest_stage(evidence)
    most = min(evidence.ceiling, LARGEST_BOUND)
    advice = [
        Advice(change=change, speedup=min(gain, most), measured=False, setting=setting)
        for change, gain, setting in pieces
    ]
    return ranked(advice)


def ranked(advice: list[Advice]) -> list[Advice]:
    """What is worth saying, with what was measured first."""
    kept = [piece for piece in advice if piece["speedup"] >= WORTH_SAYING]
    return sorted(kept, key=lambda piece: (not piece["measured"], -piece["speedup"]))


def _without(share: float) -> float:
    """The speed-up if this share of the time went away."""
    return 1 / max(1 - share, 1e-3)


def _largest_stage(evidence: Evidence) -> Iterator[_Piece]:
    top = evidence.figures["stages"][0]
    if top["kind"] == READ and evidence.is_blocked:
        saved = min(top["share"], evidence.asleep)
        yield f"Use faster storage for {top['name']}", _without(saved), {}
    elif top["kind"] == DECODE:
        yield "Store the images at a smaller size", _without(top["share"]), {}
    elif top["kind"] != ENGINE[0] and not top["name"].endswith(", fused"):
        yield f"Speed up {top['name']}", _without(top["share"]), {}


def _more_workers(evidence: Evidence) -> Iterator[_Piece]:
    traits, have = evidence.traits, max(evidence.workers, 1)
    top = evidence.figures["stages"][0]
    streamed = traits.is_pipeline and top["where"] == "consumer" and top["kind"] == READ
    # More workers would repeat a stream that does not divide itself among them.
    if evidence.busy < SATURATED or streamed or traits.is_stream:
        return
    if evidence.is_crowded or evidence.shares_the_gil:
        return
    # A worker that mostly waits leaves its CPU to others.
    room = int(evidence.cpus / (max(1 - evidence.asleep, 0.25) if evidence.is_blocked else 1))
    count = min(room, math.ceil(have * evidence.ceiling), _MOST_WORKERS)
    if count > evidence.workers and (traits.is_pipeline or traits.is_loader):
        argument = "num_parallel_workers" if traits.is_pipeline else "num_workers"
        gain = count / have if evidence.workers else count / evidence.figures["wait_share"]
        yield f"Set {argument}={count}", gain, {"workers": count}


def _processes(evidence: Evidence) -> Iterator[_Piece]:
    if evidence.shares_the_gil:
        change = 'Call mploader.config.set_executor("processes"): the threads wait for the GIL'
        yield change, min(evidence.workers, evidence.cpus), {"executor": "processes"}


def _keep_workers(evidence: Evidence) -> Iterator[_Piece]:
    if evidence.traits.restarts_workers:
        gain = _without(evidence.stall_share)
        yield "Set persistent_workers=True", gain, {"persistent_workers": True}


def _image_share(evidence: Evidence) -> float:
    """Return the share of the work that our image kernels can take over."""
    steps = evidence.traits.library_steps | {"decoding (Pillow)", DECODING[1]}
    shares = ((stage["name"], stage["share"]) for stage in evidence.figures["stages"])
    return sum(share for name, share in shares if name in steps or name.endswith(", fused"))


def _engine(evidence: Evidence) -> Iterator[_Piece]:
    if evidence.traits.on_torch:
        yield OUR_ENGINE, _our_gain(evidence), {"engine": "mploader"}


def _our_gain(evidence: Evidence) -> float:
    """If all that our engine and kernels can take over took no time."""
    return _without(_image_share(evidence) + evidence.share(COLLATE, TRANSPORT))


def _images(evidence: Evidence) -> Iterator[_Piece]:
    traits = evidence.traits
    fusable = traits.is_loader and bool(traits.library_steps)
    if fusable and not traits.fuses:
        change = "Use mploader.DataLoader(..., fuse=True), which draws its own random numbers"
        yield change, _our_gain(evidence), {"fuse": True}
    elif not fusable and (decoding := evidence.share(DECODE)):
        change = "Use a pipeline that decodes with transforms.ReadFile() and vision.Decode()"
        yield change, _without(decoding), {}


def _cache(evidence: Evidence) -> Iterator[_Piece]:
    if not evidence.traits.is_pipeline or evidence.traits.is_cached:
        return
    stages = evidence.figures["stages"]
    decoding = sum(stage["share"] for stage in stages if stage["name"].startswith("Decode"))
    if (saved := evidence.share(READ) + decoding) > _WORTH_CACHING:
        place = "after Decode" if decoding else "after the source"
        change = f"Add .cache() {place}, if the rows fit in memory, for epochs after the first"
        yield change, _without(saved), {}


def _batched_call(evidence: Evidence) -> Iterator[_Piece]:
    top, traits = evidence.figures["stages"][0], evidence.traits
    cpu_s = top["seconds"] * (1 - evidence.figures["cpu_wait_share"])
    if evidence.is_blocked or cpu_s > _CHEAP_CALL_S * evidence.samples:
        return
    if traits.reads_one_by_one and top["kind"] == READ:
        change = (
            "Read a whole batch in one call: give the dataset a __getitems__(indices), or use a "
            "pipeline such as NumpySlicesDataset"
        )
        yield change, _without(top["share"]), {}
    elif traits.is_pipeline and traits.batch_size > 1:
        called = {sample["stage"] for sample in evidence.figures["slowest_samples"]}
        stages = [s for s in evidence.figures["stages"] if s["name"] in called]
        if function := next((s for s in stages if s["kind"] == TRANSFORM), None):
            change = f"Call {function['name']} once for a batch, with batch(..., per_batch_map=)"
            yield change, _without(function["share"] + evidence.share(COLLATE)), {}
