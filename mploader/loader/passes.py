"""Numbers a loader's passes, and moves on a ``DistributedSampler`` whose epoch nobody sets.

Ranks must agree without waiting for each other, so a pass counts as an epoch only if it reaches its
end, if the whole job ran a collective between two of its batches, or if there is no other rank.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TypedDict

from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

from mploader import ranks
from mploader.loader import components, torch_private
from mploader.loader.epoch_progress import EpochProgress, option, repairs

Sampler = DistributedSampler[object]


class _SamplerEpoch:
    """A sampler's present epoch. It ends when anything assigns that, even to the same number."""

    def __init__(self, sampler: Sampler, moved: bool = False) -> None:
        self.moved = moved  # by us
        self.spent_on: list[object] = []  # datasets, since two may be read in one order
        self._counters, key = _counters(sampler), id(sampler)
        self._ref = weakref.ref(sampler, lambda _, uses=_uses: uses.pop(key, None))  # type: ignore[misc]
        _uses[key] = self

    @staticmethod
    def of(sampler: Sampler) -> _SamplerEpoch | None:
        use = _uses.get(id(sampler))
        return use if use and use._counters == _counters(sampler) else None

    def is_spent_on(self, dataset: object) -> bool:
        return any(each is dataset for each in self.spent_on)

    def spend(self, dataset: object) -> None:
        if not self.is_spent_on(dataset):
            self.spent_on.append(dataset)


_uses: dict[int, _SamplerEpoch] = {}  # by the sampler's id, to outlive a loader that is rebuilt
_compared: Counter[str] = Counter()


def _counters(sampler: Sampler) -> dict[str, int]:
    """Return the sampler's counters. If one changes, it has a new order by means of its own."""
    return {name: value for name, value in vars(sampler).items() if type(value) is int}


class _EpochDescriptor:
    """Sees each assignment to ``DistributedSampler.epoch``. Reading goes to the instance."""

    def __set__(self, sampler: Sampler, epoch: int) -> None:
        vars(sampler)["epoch"] = epoch
        _uses.pop(id(sampler), None)


def _distributed_samplers(progress: EpochProgress) -> list[Sampler]:
    def wanted(value: object) -> bool:
        is_dataset = isinstance(value, Dataset) or hasattr(type(value), "__getitem__")
        return not is_dataset and hasattr(type(value), "__iter__") and components.is_part(value)

    found = (part for _, part in components.parts_of(progress.samplers[0], wanted))
    return [part for part in found if isinstance(part, DistributedSampler)]


def _shuffling(samplers: list[Sampler]) -> list[Sampler]:
    has_epoch = (each for each in samplers if type(vars(each).get("epoch")) is int)
    return [each for each in has_epoch if getattr(each, "shuffle", True)]


class Pass:
    """One loop over a loader. While it ``is_open``, it must be told of each batch."""

    def __init__(
        self, number: int, dataset: object = None, samplers: list[Sampler] | None = None
    ) -> None:
        self.number, self.is_open = number, True
        self.enough = sys.maxsize  # batches that make it an epoch
        self._dataset, self._samplers = dataset, samplers or []
        self.uses = [
            _SamplerEpoch.of(sampler) or _SamplerEpoch(sampler) for sampler in self._samplers
        ]
        self._due: list[Callable[[], None]] = []
        self._collectives: int | None = None  # when its first batch was given

    def note(self, taken: int) -> None:
        before, self._collectives = self._collectives, torch_private.collectives()
        if before is not None and before != self._collectives:
            self.count()
            self._compare_with_other_ranks()
        elif taken >= self.enough:
            self.count()

    def count(self) -> None:
        self.is_open = False
        for use in self.uses:
            use.spend(self._dataset)
        while self._due:
            self._due.pop(0)()

    def once_counted(self, action: Callable[[], None]) -> None:
        self._due.append(action)
        if not self.is_open:
            self.count()

    def _compare_with_other_ranks(self) -> None:
        """A whole pass on one rank alone looks like an epoch until the ranks work together."""
        for sampler, use in zip(self._samplers, self.uses, strict=True):
            key = f"mploader/{self._collectives}/{getattr(sampler, 'total_size', '')}"
            _compared[key] += 1
            ours = f"{sampler.epoch} {use.moved:d} {ranks.place().rank}"
            first = torch_private.first_rank_value(f"{key}/{_compared[key]}", ours)
            epoch, moved, rank = map(int, first.split())
            if epoch != sampler.epoch and (moved or use.moved):
                raise RuntimeError(
                    f"this rank's DistributedSampler is at epoch {sampler.epoch} and rank {rank}'s "
                    f"at {epoch}, so their samples overlap. One of them has made a pass over the "
                    "loader that the other has not. Call sampler.set_epoch(epoch) before each."
                )


class SavedPasses(TypedDict):
    """A ``PassCounter``, as a state holds it."""

    number: int
    counts: bool  # the pass is over, so the next has another number
    told: int | None
    epochs: list[int | None]
    samplers: list[list[int]]  # each one's epoch, and whether a pass has used that up


class PassCounter:
    """All of one loader's passes."""

    def __init__(self) -> None:
        self.latest = Pass(0)
        self.told: int | None = None  # by the loader's ``set_epoch``
        self._epochs: list[int | None] = []  # of the samplers and the dataset, at the last start
        self._samplers: list[Sampler] = []
        self._set_since_loading: list[Sampler] = []
        self._told_since_loading: int | None = None

    def begin(
        self, loader: DataLoader[object], progress: EpochProgress, resuming: bool = False
    ) -> Pass:
        """Begin a pass, before the sampler is opened. If ``resuming``, the saved pass goes on."""
        distributed, dataset = _distributed_samplers(progress), loader.dataset
        self._samplers = samplers = self._watched(loader, distributed)
        told, self.told, number = self.told, None, self.latest.number
        if resuming:
            self._set_since_loading += [each for each in samplers if not _SamplerEpoch.of(each)]
            self._told_since_loading = told
        else:
            for sampler in samplers:
                if (use := _SamplerEpoch.of(sampler)) and use.is_spent_on(dataset):
                    sampler.set_epoch(sampler.epoch + 1)
                    _SamplerEpoch(sampler, moved=True)
            was, self._epochs = self._epochs, progress.epochs()
            pairs = zip(self._epochs, was + [0] * len(self._epochs), strict=False)
            changed = [now for now, before in pairs if now is not None and now != (before or 0)]
            numbers = [told, *(each.epoch for each in samplers), *changed]
            number = next((n for n in numbers if n is not None), number + (not self.latest.is_open))
        counted = resuming and not self.latest.is_open
        self.latest = Pass(number, dataset, [] if resuming else samplers)
        self.latest.enough = _batches_for_epoch(loader, progress, distributed, bool(samplers))
        if counted:
            self.latest.count()
        return self.latest

    def resumed(self, dataset: object) -> Pass:
        """Return the pass to go on with.

        Call it once the samplers are back in the saved pass, which may have set their epochs.
        """
        was, self.latest = self.latest, Pass(self.latest.number, dataset, self._samplers)
        self.latest.enough = was.enough
        if not was.is_open:
            self.latest.count()
        return self.latest

    def nothing_was_left(self) -> None:
        """Note that the saved pass was over, so an epoch set after loading is for the next."""
        self.told = self._told_since_loading
        for sampler in self._set_since_loading:
            _uses.pop(id(sampler), None)

    @staticmethod
    def _watched(loader: DataLoader[object], distributed: list[Sampler]) -> list[Sampler]:
        samplers = _shuffling(distributed) if repairs(loader) else []
        if samplers and "epoch" not in vars(DistributedSampler):
            DistributedSampler.epoch = _EpochDescriptor()  # type: ignore[assignment]
        return samplers

    def save(self, dataset: object, finished: bool) -> SavedPasses:
        uses = ((each.epoch, _SamplerEpoch.of(each)) for each in self._samplers)
        return {
            "number": self.latest.number,
            "counts": finished or not self.latest.is_open,
            "told": self.told,
            "epochs": self._epochs,
            "samplers": [
                [epoch, bool(use and (finished or use.is_spent_on(dataset)))] for epoch, use in uses
            ],
        }

    def load(
        self, loader: DataLoader[object], progress: EpochProgress, saved: SavedPasses | None
    ) -> None:
        """Restore the counts, once the epochs are set. An early state has nothing ``saved``."""
        PassCounter.__init__(self)
        self._samplers = self._watched(loader, _distributed_samplers(progress))
        if saved is None:
            self._epochs = progress.epochs()
            self.latest = Pass(next(filter(None, self._epochs), 0))
            uses = [[each.epoch, False] for each in self._samplers]
        else:
            self.latest, self.told = Pass(saved["number"]), saved["told"]
            self.latest.is_open, self._epochs = not saved["counts"], saved["epochs"]
            uses = saved["samplers"]
        for sampler, (epoch, spent) in zip(self._samplers, uses, strict=False):
            if sampler.epoch != epoch:
                sampler.set_epoch(epoch)
            _SamplerEpoch(sampler).spent_on += [loader.dataset] * spent


def _batches_for_epoch(
    loader: DataLoader[object], progress: EpochProgress, distributed: list[Sampler], shuffles: bool
) -> int:
    """A look at the first batch leaves a sampler's order for the loop that follows it."""
    look = 2 if option(loader, "_device") is not None and loader.num_workers else 1
    if ranks.place().world == 1 and all(getattr(s, "num_replicas", 1) == 1 for s in distributed):
        return look + 1 if shuffles else 1
    # A loop that counts its steps, or a zip, never asks for more than the last batch.
    if all(type(s) is BatchSampler or isinstance(s, DistributedSampler) for s in progress.samplers):
        with contextlib.suppress(TypeError, NotImplementedError):
            return max(len(progress.samplers[0]), look + 1)
    return sys.maxsize
