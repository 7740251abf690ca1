"""The keys of each batch, and torch's plain shuffle without a Python integer for each."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from mploader.randomness.draws import mix
from mploader.randomness.seeding import PrivateRandomness

T = TypeVar("T")
# The keys of a batch as 64-bit integers. A class of our own would be slow to pickle.
PackedKeys = bytearray
_SPARE_FIRST, _SPARE_RECENT = 8, 4


class Request(NamedTuple):
    """A batch's keys, others of its sampler to stand in if all of them are bad, and its seed."""

    keys: Any
    spares: tuple[object, ...] = ()
    seed: int = 0
    pass_number: int = 0

    def __repr__(self) -> str:
        return repr(self.keys)


def without_rewind(iterator: Iterator[T]) -> Iterator[T]:
    """The same items. Calling ``iter`` on the user's own iterator might rewind it."""
    return map(next, itertools.repeat(iterator))


def with_spares(
    batches: Iterator[Any], batched: bool, known: Sequence[Sequence[object]] = ()
) -> Iterator[tuple[Request, list[tuple[object, ...]]]]:
    """Each batch with a key of each of the last few, and the epoch's first keys.

    Beside it is what must be ``known`` to go on from the next without going through the earlier.
    """

    def heads(keys: Any, count: int) -> list[object]:
        if batched and type(keys) is PackedKeys:
            return unpacked(keys[: 8 * count])
        found = itertools.islice(keys, count) if batched else [keys]
        return [key.item() if isinstance(key, np.integer) else key for key in found]

    batches = without_rewind(batches)
    if batched:
        batches = (keys if hasattr(keys, "__len__") else list(keys) for keys in batches)
    recent, first = map(tuple, known or ((), ()))
    ahead: list[object] = []
    for keys in () if first else batches:
        ahead.append(keys)
        if len(first := (*first, *heads(keys, _SPARE_FIRST - len(first)))) == _SPARE_FIRST:
            break
    for keys in itertools.chain(ahead, batches):
        task = Request(keys, recent + first)
        recent = (*heads(keys, 1), *recent)[:_SPARE_RECENT]
        yield task, [recent, first]


def begun_with(seed: int, batches: Iterator[object]) -> Iterator[object]:
    """A sampler draws its order when it is first asked. Make that follow ``seed`` alone."""
    batches = without_rewind(batches)
    with PrivateRandomness(mix(seed)):
        first = list(itertools.islice(batches, 1))
    yield from first
    yield from batches


def unpacked(keys: object) -> Any:
    """The keys as the sampler would have given them."""
    if type(keys) is Request:
        keys = keys.keys
    return memoryview(keys).cast("q").tolist() if type(keys) is PackedKeys else keys


def checksum(keys: object) -> int | None:
    """Return a checksum of a batch's keys that is the same in any process.

    It is None unless they are integers or strings.
    """
    given = unpacked(keys)
    listed = given if type(given) in (list, tuple) else [given]
    if not all(isinstance(key, int | str | np.integer) for key in listed):
        return None
    return zlib.crc32(" ".join(sorted(map(str, listed))).encode(errors="replace"))


def fast_batches(sampler: object, iterator: Iterator[object]) -> Iterator[object]:
    """Return the batch sampler's fresh ``iterator``, or a quicker one that equals it."""
    if (
        type(sampler) is BatchSampler
        and type(sampler.sampler) is RandomSampler
        and not sampler.sampler.replacement
        and _agrees_with_torch(BatchSampler.__iter__, RandomSampler.__iter__)
    ):
        return _shuffled_batches(sampler)
    return map(_listed_if_bytearray, iterator)


def is_self_contained(sampler: object) -> bool:
    """Whether asking this batch sampler for keys changes nothing that a worker inherits."""
    if type(sampler) is not BatchSampler:
        return False
    inner: object = sampler.sampler
    return type(inner) is DistributedSampler or (
        type(inner) is RandomSampler and inner.generator is None
    )


def _listed_if_bytearray(keys: object) -> object:
    return list(keys) if type(keys) is PackedKeys else keys


def _shuffled_batches(batches: Any) -> Iterator[PackedKeys]:
    size, rest = batches.batch_size, np.empty(0, np.int64)
    for order in _permutations(batches.sampler):
        if len(rest):
            order = np.concatenate([rest, order])
        whole = len(order) - len(order) % size
        for start in range(0, whole, size):
            yield PackedKeys(order[start : start + size].data)
        rest = order[whole:]
    if len(rest) and not batches.drop_last:
        yield PackedKeys(rest.data)


def _permutations(sampler: RandomSampler) -> Iterator[np.ndarray]:
    """Makes the draws of ``RandomSampler``, each at the moment that it would."""
    length, generator = len(sampler.data_source), sampler.generator
    ours = generator is None
    if ours:
        seed = int(torch.empty((), dtype=torch.int64).random_().item())
        generator = torch.Generator().manual_seed(seed)
    for _ in range(sampler.num_samples // length):
        yield torch.randperm(length, generator=generator).cpu().numpy()
    if sampler.num_samples % length or not ours:  # even if unused, it moves the user's generator
        last = torch.randperm(length, generator=generator).cpu().numpy()
        yield last[: sampler.num_samples % length]


@functools.cache
def _agrees_with_torch(*methods: Callable[..., object]) -> bool:
    """A release of torch may shuffle another way, and a library may patch these ``methods``."""
    if not all(method.__module__ == RandomSampler.__module__ for method in methods):
        return False
    outcomes = []
    for iterate in (iter, _shuffled_batches):
        generator = torch.Generator().manual_seed(0)
        with torch.device("cpu"):
            sampler = BatchSampler(RandomSampler(range(7), generator=generator), 3, False)
            keys = list(map(unpacked, iterate(sampler)))
            outcomes.append((keys, torch.randperm(7, generator=generator).tolist()))
    return outcomes[0] == outcomes[1]
