"""What a loader's latest pass has delivered. It outlives the iterator, and keeps no worker."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, TypedDict

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from mploader import ranks
from mploader.loader import rng_state, sampling
from mploader.loader.rng_state import DatasetState, Rng, RngSnapshot

_MOST_SAMPLERS = 8
installed = {"repair": True, "fuse": False}  # as ``install`` was told

# A pass's place, as a state holds it. Between epochs it has only the first four keys, and with
# persistent workers the next three. Early states lack some of the others.
Position = TypedDict(
    "Position",
    {
        "under_way": bool,
        "own": RngSnapshot,
        "epochs": list[int | None],
        "place": RngSnapshot,
        "seeds": list[Any],
        "latest": list[RngSnapshot],
        "reseeds": bool,
        "taken": int,
        "extra": list[int],
        "turn": int,
        "opening": RngSnapshot,
        "first": RngSnapshot,
        "counts": list[int],
        "openings": list[RngSnapshot],
        "left over": object,
        "first place": RngSnapshot,
        "keys": int | None,
        "shard": list[int],
    },
    total=False,
)


def option(loader: DataLoader[object], name: str) -> Any:
    """One of our own arguments. After ``install``, another class may mean something else by it."""
    return vars(loader).get(name) if "_device" in vars(loader) else None


def repairs(loader: DataLoader[object]) -> bool:
    return installed["repair"] and option(loader, "repair") is not False


def fuses(loader: DataLoader[object]) -> bool:
    return installed["fuse"] or option(loader, "fuse") is True


def is_seeded(loader: DataLoader[object]) -> bool:
    """Whether each batch gets a seed of its own. A pipeline's rows have theirs already."""
    asked = option(loader, "seed_batches") or option(loader, "prefetch_epochs")
    return bool(asked or fuses(loader)) and not isinstance(loader.dataset, IterableDataset)


def samplers_of(loader: DataLoader[object]) -> list[Any]:
    return samplers_within(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)


def samplers_within(outer: object) -> list[Any]:
    """The one that gives each batch's keys, and then those inside it."""
    found = [outer]
    while len(found) < _MOST_SAMPLERS:
        held = getattr(found[-1], "__dict__", {})
        inner = held.get("batch_sampler", held.get("sampler"))
        if inner is None:
            break
        found.append(inner)
    return found


class EpochProgress:
    """The place of a pass.

    The first ``taken`` batches have been delivered, and so have those in ``extra``, out of order.
    """

    def __init__(self, loader: DataLoader[object]) -> None:
        self.size, self.persistent = loader.num_workers, loader.persistent_workers
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.samplers = samplers_of(loader)
        self.dataset_state = None if self.size else DatasetState(loader.dataset, loader.collate_fn)
        self.identity: dict[str, dict[str, object]] | None = (
            None  # found when a state is first asked for
        )
        self._loader_generator = loader.generator
        self._epoch_holders = list(self.samplers)
        if hasattr(type(loader.dataset), "set_epoch"):
            self._epoch_holders.append(loader.dataset)
        self._stateful = {
            str(depth): sampler
            for depth, sampler in enumerate(self.samplers)
            if rng_state.is_stateful(sampler)
        }
        self.seeds: list[int | None] = []  # the workers', and a datapipe's
        self.latest: list[RngSnapshot] = [{} for _ in range(self.size)]  # never changed in place
        self.openings: list[RngSnapshot] = []
        self.under_way = False
        self.offers_spares = False
        self.reseeds = repairs(loader)  # the workers' generators
        self.order_seed: int | None = None  # in place of the global generators, for the sampler
        self._clear()

    def _clear(self) -> None:
        self.taken = self.turn = self._given_before = 0
        self.extra: set[int] = set()
        self.last_keys: object = None  # of the last batch taken, if they come in order
        self._last_checksum: int | None = None  # of those, in a loaded state
        self.left_over: object = None  # samples of a taken batch that are to begin the next
        self.counts = [0] * self.size
        self.opening: RngSnapshot = {}  # just before the sampler or the stream was opened
        self.first: RngSnapshot = {}  # just before it was first asked
        self._places: dict[int, RngSnapshot] = {}  # of a stateful sampler, by the keys it has given
        self._first_place: RngSnapshot = {}

    def workers_begin(self) -> None:
        self.openings = [
            snapshot | {"spent": False, "first state": None} for snapshot in self.latest
        ]
        self.latest = list(self.openings)

    def generators(self) -> dict[str, Rng]:
        found: dict[str, Rng] = (
            {"generator": self._loader_generator} if self._loader_generator else {}
        )
        for depth, sampler in enumerate(self.samplers):
            for name, value in getattr(sampler, "__dict__", {}).items():
                if type(value) in rng_state.GENERATORS:
                    found[f"sampler {depth}.{name}"] = value
        return found

    def epochs(self) -> list[int | None]:
        """What ``set_epoch`` has set, on each sampler and on the dataset."""
        epochs = (getattr(holder, "epoch", None) for holder in self._epoch_holders)
        return [epoch if type(epoch) is int else None for epoch in epochs]

    def set_epochs(self, epochs: list[int | None]) -> None:
        for holder, now, epoch in zip(self._epoch_holders, self.epochs(), epochs, strict=False):
            if epoch is None or now in (None, epoch):
                continue
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(epoch)
            else:
                with contextlib.suppress(AttributeError):  # a property, of something further in
                    holder.epoch = epoch

    def own_snapshot(self) -> RngSnapshot:
        return {name: rng_state.state_of(rng) for name, rng in self.generators().items()}

    def open(self) -> None:
        """Note the state just before a pass opens its sampler."""
        self._clear()
        self.under_way = True
        whole = (
            self.dataset_state.snapshot()
            if self.dataset_state and self.is_stream
            else rng_state.global_snapshot()
        )
        self.opening = whole | self.own_snapshot() | {"epochs": self.epochs()}
        self.opening["place"] = self._place()

    def note_first(self) -> None:
        self.first = rng_state.global_snapshot() | self.own_snapshot() | {"epochs": self.epochs()}

    def _place(self, iterator: object = None) -> RngSnapshot:
        holders = self._stateful | ({"iterator": iterator} if iterator else {})
        return {name: rng_state.pickle_state(holder) for name, holder in holders.items()}

    def load_place(self, place: RngSnapshot) -> None:
        for name, sampler in self._stateful.items():
            if place.get(name) is not None:
                sampler.load_state_dict(rng_state.deep_copy(place[name]))

    def keys(self, iterator: Iterator[object], batched: bool) -> Iterator[object]:
        """The keys of each batch, from the sampler's fresh ``iterator``."""
        outer = self.samplers[0]
        keys = sampling.without_rewind(iterator)
        keys = sampling.fast_batches(outer, keys) if batched else keys
        own = iterator if iterator is not outer and rng_state.is_stateful(iterator) else None
        if self.order_seed is not None:
            keys = sampling.begun_with(self.order_seed, keys)
        if own or self._stateful:
            keys = self._noting_places(keys, own)
        return self._noting_spares(keys, batched) if self.offers_spares else keys

    def _noting_spares(self, keys: Iterator[object], batched: bool) -> Iterator[object]:
        """A sampler with a state is not drawn again on resuming, so its spares are in its place."""
        known = self._places.get(self._given_before, {}).get("spares", ())
        spared = sampling.with_spares(keys, batched, known)
        for given, (task, known) in enumerate(spared, self._given_before + 1):
            if given in self._places:
                self._places[given]["spares"] = known
            yield task

    def _noting_places(self, keys: Iterator[object], own: object) -> Iterator[object]:
        """A sampler runs ahead of the batches, so its state is kept until each is delivered."""
        outer, given = self.samplers[0], self._given_before
        for batch in keys:
            given += 1
            place = self._places[given] = self._place(own)
            if given == 1:
                self._first_place = dict(place)
            # A short batch has run the sampler to its end, where it may have rewound itself.
            if type(outer) is BatchSampler and len(sampling.unpacked(batch)) < outer.batch_size:
                place["spent"] = True
            for delivered in [number for number in self._places if number < self.taken]:
                del self._places[delivered]
            yield batch

    def deliver(self, worker: int, number: int | None) -> None:
        """Count a batch.

        ``number`` is the batch's place in the sampler's order, unless they come in order.
        """
        self.counts[worker] += 1
        self.turn = worker + 1
        if number is None:
            self.taken += 1
            return
        self.extra.add(number)
        while self.taken in self.extra:
            self.extra.remove(self.taken)
            self.taken += 1

    def absorb(self, worker: int, moved: RngSnapshot) -> None:
        if initial := moved.pop("born", None):  # a generator that has no seed would be another
            self.openings = [
                (initial[0] if number == worker else initial[1]) | snapshot
                for number, snapshot in enumerate(self.openings)
            ]
        self.latest[worker] = self.latest[worker] | moved

    def position(self, finished: bool = False) -> Position:
        """All of the state but the global generators, which belong to the moment of saving."""
        under_way = self.under_way and not finished
        where: Position = {"under_way": under_way, "own": self.own_snapshot()}
        where["epochs"] = self.epochs()
        where["place"] = self._places.get(self.taken, {}) if under_way else self._place()
        if under_way or (self.persistent and self.seeds):
            where |= {"seeds": self.seeds, "latest": list(self.latest), "reseeds": self.reseeds}
        if under_way:
            where |= {"taken": self.taken, "extra": sorted(self.extra), "turn": self.turn}
            where |= {"opening": self.opening, "first": self.first, "counts": list(self.counts)}
            where["openings"] = self.openings if self.is_stream else []
            where |= {"left over": self.left_over, "first place": self._first_place}
            known = self.last_keys is not None and not self.is_stream
            where["keys"] = sampling.checksum(self.last_keys) if known else self._last_checksum
            where["shard"] = self._shard()
        return where

    def _shard(self) -> list[int]:
        """Which rank's keys the samplers give, with or without a process group."""
        held = (getattr(sampler, "__dict__", {}) for sampler in self.samplers)
        named = (each.get("rank", each.get("process_index")) for each in held)
        return [ranks.place().rank, *(rank for rank in named if type(rank) is int)]

    def adopt(self, where: Position) -> None:
        """Carry on from a saved ``position``."""
        self.latest, self.reseeds = list(where["latest"]), where.get("reseeds", False)
        self.under_way = where["under_way"]
        if self.under_way:
            self.taken, self.extra, self.turn = where["taken"], set(where["extra"]), where["turn"]
            self.opening, self.first = where["opening"], where["first"]
            self.counts, self.openings = list(where["counts"]), where["openings"]
            self._places, self.left_over = {self.taken: where["place"]}, where["left over"]
            self._first_place = where.get("first place", {})
            self._last_checksum = where.get("keys") if where.get("shard") == self._shard() else None

    def remaining_keys(self, batched: bool) -> Iterator[object]:
        """The sampler as it was after ``taken`` batches: by its own state, or drawn again."""
        place = self._places[self.taken]
        if place and None not in place.values() and (keys := self._keys_at(place, batched)):
            return keys
        self._restore(self.opening)
        self.load_place(self.opening["place"])
        self._given_before = 0
        keys = self.keys(iter(self.samplers[0]), batched)
        if self.first:
            self._restore(self.first)
        skipped = 0 if self.is_stream else self.taken
        last = deque(enumerate(itertools.islice(keys, skipped), 1), maxlen=1)
        if (found := last[0][0] if last else 0) < skipped:
            raise ValueError(f"the state is {skipped} batches in, but the sampler gives {found}")
        if last and self._last_checksum not in (None, sampling.checksum(last[0][1])):
            raise ValueError(
                "the sampler does not give the order that the state was saved in, so samples "
                "would be lost and repeated. Give it a random generator of its own as an "
                "attribute, or state_dict and load_state_dict."
            )
        if self.first and not skipped:  # its order is drawn when it is first asked
            return itertools.chain(list(itertools.islice(keys, 1)), keys)
        return keys

    def _keys_at(self, place: RngSnapshot, batched: bool) -> Iterator[object] | None:
        """Resume the sampler by its own state. Return None if that begins the epoch again."""
        self._restore(self.opening)
        self.load_place(place)
        if place.get("spent"):
            return iter(())
        outer = self.samplers[0]
        # One that is its own iterator may rewind when it is opened, so that comes first.
        if type(outer) is BatchSampler and isinstance(outer.sampler, Iterator):
            inner = sampling.without_rewind(iter(outer.sampler))
            iterator: Any = iter(BatchSampler(inner, outer.batch_size, outer.drop_last))
        else:
            iterator = iter(outer)
        for name, sampler in self._stateful.items():
            if isinstance(sampler, Iterator):
                rng_state.load_if_moved(sampler, place[name])
        if "iterator" in place:
            iterator.load_state_dict(rng_state.deep_copy(place["iterator"]))
        self._given_before = self.taken
        keys = self.keys(iterator, batched)
        if not self.first:
            return keys
        self._restore(self.first)
        head = list(itertools.islice(keys, 1))  # its order is drawn when it is first asked
        now, first = self._places.get(self.taken + 1, {}), self._first_place
        if self.taken and first and all(rng_state.same(now.get(k), first[k]) for k in first):
            return None
        return itertools.chain(head, keys)

    def _restore(self, snapshot: RngSnapshot) -> None:
        rng_state.set_generators(snapshot, self.generators())
        self.set_epochs(snapshot["epochs"])
