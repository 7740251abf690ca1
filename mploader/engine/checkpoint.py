"""What every saved state has, whichever front saved it: a version, a rank and an identity."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

State = dict[str, Any]

VERSION = 1


@dataclass(frozen=True)
class Envelope:
    """One front's states. Their version is under ``key``, which also tells whose they are."""

    key: str
    saver: str  # what has such a state, for errors
    kind: str  # what the identity is of

    def wrap(self, rank: int, contents: Mapping[str, object]) -> State:
        return {self.key: VERSION, "rank": rank, **contents}

    @contextlib.contextmanager
    def reading(self, state: object) -> Iterator[None]:
        """Refuse a state of another front or version, or without a key that the block reads."""
        if not isinstance(state, Mapping) or self.key not in state:
            raise ValueError(f"this is not the state of {self.saver}: {state!r:.100}")
        if state[self.key] != VERSION:
            raise ValueError(
                f"the state has version {state[self.key]!r}, and we read version {VERSION}"
            )
        try:
            yield
        except KeyError as error:
            raise ValueError(f"the state has lost its key {error}") from None

    def check_identity(self, parts: Iterable[tuple[str | None, object, object]]) -> None:
        """Raises unless the parts agree.

        Each is a name or None, a saved value and the value here.
        """
        for name, saved, here in parts:
            if saved != here:
                difference = (
                    f"{name} was {saved}, and is now {here}"
                    if name
                    else f"it had {saved}, where this has {here}"
                )
                raise ValueError(f"the state is of another {self.kind}: {difference}")


PIPELINE = Envelope("mploader_state", "a pipeline's iterator", "pipeline")
LOADER = Envelope("mploader_loader_state", "a DataLoader over a dataset", "loader")
