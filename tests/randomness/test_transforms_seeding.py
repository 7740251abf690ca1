"""What a function draws from the global generators follows from its row alone."""

import random

import numpy as np
import pytest
import torch

from mploader.randomness import mt19937_state, seeding
from mploader.randomness.draws import scramble

SEEDS = scramble(np.arange(3000), 7)


def draw():
    """The normal deviates come in pairs, so each of these leaves a spare one."""
    normals = random.gauss(), np.random.normal(), torch.randn(1).item()
    uniforms = random.random(), np.random.rand(), torch.rand(1).item()
    return *normals, *uniforms


def draws(seeds):
    with seeding.seeded_rows(seeds) as rows:
        return np.array([draw() for _ in rows])


@pytest.fixture(params=["by the kernel", "by NumPy", "through their functions"])
def either_way(request, monkeypatch):
    assert mt19937_state.global_views()
    assert mt19937_state.torch_view(torch.default_generator)
    monkeypatch.setattr(seeding, "KERNEL_ROWS", 0 if request.param == "by the kernel" else 10**9)
    if request.param == "through their functions":
        monkeypatch.setattr(mt19937_state, "global_views", lambda: None)


def test_draws_follow_the_row_and_are_independent(either_way):
    values = draws(SEEDS)
    np.testing.assert_array_equal(draws(SEEDS[:40][::-3]), values[:40][::-3])
    both = np.hstack([values[1:], values[:-1]])
    assert np.abs(np.corrcoef(both.T) - np.eye(12)).max() < 0.08
    np.testing.assert_allclose(values.mean(axis=0), [0] * 3 + [0.5] * 3, atol=0.07)
    np.testing.assert_allclose(values.std(axis=0), [1] * 3 + [12**-0.5] * 3, rtol=0.06)


@pytest.mark.parametrize("every", [1, 3])
def test_the_kernel_changes_no_draw(every):
    def long_draws(preloaded):
        with seeding.seeded_rows(SEEDS[:50], preloaded) as rows:
            return [
                (draw(), random.randbytes(3000), np.random.bytes(3000), torch.rand(700).tolist())
                for number, _ in enumerate(rows)
                if number % every == 0
            ]

    assert long_draws(True) == long_draws(False)


@pytest.mark.parametrize("normal", [random.gauss, np.random.normal, lambda: torch.randn(1).item()])
def test_a_spare_deviate_of_one_generator_never_reaches_the_next_row(either_way, normal):
    with seeding.seeded_rows(SEEDS[[0, 1, 1, 0]]) as rows:
        first, second, second_again, first_again = (normal() for _ in rows)
    assert first == first_again != second == second_again


def test_torch_reports_the_seed_of_the_row(either_way):
    with seeding.seeded_rows(SEEDS[:3]) as rows:
        assert [torch.initial_seed() for _ in rows] == SEEDS[:3].tolist()


def test_the_generators_go_on_as_if_nothing_had_happened(either_way):
    def sequence(interrupt):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        private, found = seeding.PrivateRandomness(5), [draw()]
        interrupt()
        with seeding.seeded_rows(SEEDS[:1]) as rows:
            found += [(draw(), interrupt(), draw()) for _ in rows]
        for _ in range(2):
            with private:
                found.append(draw())
            interrupt()
        return [*found, draw()]

    assert sequence(lambda: None) == sequence(lambda: draws(SEEDS[5:8]) is None or None)
