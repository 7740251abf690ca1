"""Which dataset each row of a mix comes from. It is arithmetic on the row's position."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from mploader.plan.base import ENDLESS, Phases
from mploader.randomness.draws import mix, scramble

_LARGEST_DENOMINATOR = 1 << 30  # so that products fit int64
_PROBES = 64


def _chosen(positions: np.ndarray, share: Fraction, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Chooses a ``share`` of all positions. Returns whether each is, and how many before it are.

    One is drawn from each run of ``1 / share``, so counts are never a row off. Taking the first of
    each would give some ranks the same dataset at every turn.
    """
    if share > Fraction(1, 2):
        is_other, others = _chosen(positions, 1 - share, seed)
        return ~is_other, positions - others
    if not share:
        return np.zeros(len(positions), bool), np.zeros_like(positions)
    above, below = share.as_integer_ratio()
    periods, inside = np.divmod(positions, below)
    run = inside * above // below
    start, stop = -(-run * below // above), -(-(run + 1) * below // above)
    before = periods * above + run
    drawn = start + (scramble(before, seed) >> 1).view(np.int64) % (stop - start)
    return inside == drawn, before + (inside > drawn)


class MixSchedule:
    """The first dataset takes its share of the positions, the next of the rest, and so on."""

    def __init__(self, phases: Phases) -> None:
        self.phases, self.size = phases, len(phases[0][1])
        self._starts = np.array([start for start, _ in phases])
        self._shares = [_shares_of_the_rest(weights) for _, weights in phases]
        self._before = [np.zeros(self.size, np.int64)]  # each dataset's rows before each phase
        for phase, (start, stop) in enumerate(itertools.pairwise(self._starts)):
            self._before.append(self._in_phase(phase, np.array([stop - start]))[1][:, 0])

    def _in_phase(self, phase: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        datasets = np.full(len(positions), -1)
        counts = np.empty((self.size, len(positions)), np.int64)
        for number, share in enumerate(self._shares[phase]):
            is_its, counts[number] = _chosen(positions, share, mix(number))
            datasets[is_its & (datasets < 0)] = number
            positions = positions - counts[number]
        return datasets, counts + self._before[phase][:, None]

    def _at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if len(self._starts) == 1:
            return self._in_phase(0, positions)
        phases = self._starts.searchsorted(positions, "right") - 1
        datasets, counts = np.empty_like(positions), np.empty((self.size, len(positions)), np.int64)
        for phase in np.unique(phases).tolist():
            its = phases == phase
            inside = positions[its] - self._starts[phase]
            datasets[its], counts[:, its] = self._in_phase(phase, inside)
        return datasets, counts

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The dataset of each position, and how many rows that has given before."""
        datasets, counts = self._at(positions)
        return datasets, counts[datasets, np.arange(len(positions))]

    def counts(self, position: int) -> np.ndarray:
        """The rows that each dataset has given before ``position``."""
        return self._at(np.array([position]))[1][:, 0]

    def end(self, lengths: Sequence[int], stop: str) -> int:
        """The rows until the "first" or the "last" of datasets with these lengths is used up.

        The last does not wait for a dataset whose weight has become 0 for good.
        """
        if stop == "never":
            return ENDLESS
        needed, retired = np.array(lengths)[:, None], np.zeros((self.size, 1), np.int64)
        for (_, weights), end in zip(self.phases, [*self._starts[1:], ENDLESS], strict=True):
            retired[np.array(weights) > 0] = end
        low, high = 0, ENDLESS
        while high - low > 1:
            probes = np.arange(low, high, max((high - low) // _PROBES, 1))[1:]
            used_up = (self._at(probes)[1] >= needed) & (retired > 0)
            over = used_up.any(0) if stop == "first" else (used_up | (probes >= retired)).all(0)
            low, high = int(probes[~over].max(initial=low)), int(probes[over].min(initial=high))
        return high


def _shares_of_the_rest(weights: Sequence[float]) -> list[Fraction]:
    exact = [Fraction(weight) for weight in weights]
    rests = [*itertools.accumulate(reversed(exact))][::-1]
    shares = (w / rest if rest else Fraction(1) for w, rest in zip(exact, rests, strict=True))
    return [share.limit_denominator(_LARGEST_DENOMINATOR) for share in shares]


def before(phases: Phases, position: int) -> Phases:
    """The phases that decide the rows before ``position``."""
    return [phase for phase in phases if phase[0] < position]


def spliced(earlier: Phases, position: int, later: Phases) -> Phases:
    """Join ``earlier`` up to ``position``, and ``later`` from there on."""
    now = before(later, position + 1)[-1][1]
    rest = [phase for phase in later if phase[0] > position]
    return without_repeats([*before(earlier, position), (position, now), *rest])


def without_repeats(phases: Phases) -> Phases:
    return [next(alike) for _, alike in itertools.groupby(phases, lambda phase: phase[1])]
