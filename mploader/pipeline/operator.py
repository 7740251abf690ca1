"""Records each operator call, so that a pipeline can be printed, saved and built again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from mploader.pipeline import holdout
from mploader.pipeline.steps import Step, Trait

Method = TypeVar("Method", bound=Callable[..., Any])

# The only methods that a pipeline file can name.
OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(name: str, traits: Trait = Trait.NONE) -> Callable[[Method], Method]:
    """Marks a method that returns a new dataset. Other datasets come in its ``datasets``."""

    def mark(method: Method) -> Method:
        @functools.wraps(method)
        def record(self: object, *args: object, **kwargs: object) -> object:
            dataset = method(self, *args, **kwargs)
            dataset._step = Step(name, method, (args, kwargs), traits)
            if name in ("Skip", "Take"):
                holdout.note(dataset)
            return dataset

        OPERATORS[name] = record
        return cast(Method, record)

    return mark
