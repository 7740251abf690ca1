"""Reads on in the user's iterator after it has raised. Both fronts use it."""

from __future__ import annotations

import copy
import inspect
import itertools
import traceback
from collections.abc import Iterator
from typing import Generic, TypeVar

from mploader.plan.bad_samples.policy import BadSamplePolicy, Fault, given_up, is_samples_fault

T = TypeVar("T")


class SkipErrors(Generic[T]):
    """Goes on with an iterator after it raises, and adds each of those samples to ``found``."""

    def __init__(self, items: Iterator[T], policy: BadSamplePolicy, found: list[Fault]) -> None:
        self._items, self._policy, self._found = items, policy, found
        self._numbers = itertools.count(1)
        self.holds_samples = False  # which the iterator has given and we have not

    def __iter__(self) -> Iterator[T]:
        # No variable keeps a sample, and no ``iter`` is called, which might rewind the user's own.
        items = itertools.compress(map(next, itertools.repeat(self._items)), self._numbers)
        first: list[T] = []  # stands in for bad samples at the very end
        while True:
            try:
                if self._policy.replaces and not first:
                    for item in itertools.islice(items, 1):
                        first.append(copy.deepcopy(item))
                        yield item
                yield from items
                return
            except Exception as error:
                faults, following = self._past(error, items)
            self._found += faults
            if not (following or first) and self._policy.replaces:
                faults[-1].raise_after_all("every sample is bad.")
            self.holds_samples = True
            for _ in faults if self._policy.replaces else ():
                yield copy.deepcopy((following or first)[0])
            self.holds_samples = False
            if not following:
                return
            if self._policy.replaces and not first:
                first.append(copy.deepcopy(following[0]))
            yield following.pop()

    def _past(self, error: Exception, items: Iterator[T]) -> tuple[list[Fault], list[T]]:
        """Returns the run of faults that begins with ``error``, and any sample that follows it."""
        faults: list[Fault] = []
        while is_samples_fault(error):
            if len(faults) + 1 >= self._policy.in_a_row:
                raise given_up(error, self._policy.too_many_in_a_row)
            faults.append(Fault(error, next(self._numbers) - 1))
            try:
                following = list(itertools.islice(items, 1))
            except Exception as another:
                error = another
                continue
            if not following and _left_a_generator(error):
                raise given_up(
                    error,
                    "a generator ends when it raises, and its later samples would be lost. Catch "
                    "the error inside it, or move the step that fails out of it, as into a map.",
                )
            return faults, following
        raise error


def _left_a_generator(error: Exception) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    theirs = (frame for frame in frames if frame.f_globals is not globals())
    return any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame in theirs)
