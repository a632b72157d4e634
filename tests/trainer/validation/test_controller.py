"""The controller, on simulated sets whose right share is known."""

import math
import random
from dataclasses import dataclass
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.data.rows.segments import Segment
from heldout.trainer import TrainState
from heldout.trainer.validation.controller import allot
from heldout.trainer.validation.schedule import Schedule
from heldout.trainer.validation.steering import Protection, Steering

INTERVAL, STEPS = 20, 800


@dataclass
class Simulated:
    """A set whose change heads for `budget` at the share `right`, and is linear in its logit."""

    budget: float
    right: float
    slope: float  # nats for one logit
    lag: float  # steps to go 63% of the way
    noise: float = 0.0
    source: str = "old"
    change: float = 0.0

    def step(self, share):
        goal = self.budget + self.slope * (logit(self.right) - logit(share))
        self.change += (1 - math.exp(-1 / self.lag)) * (goal - self.change)


def logit(share):
    return math.log(share / (1 - share))


def simulate(sets, weights, seed=0):
    """Returns the decisions, and each set's true change and each source's share at every step."""
    schedule, rng = Schedule(INTERVAL, baseline=True), random.Random(seed)
    steering = Steering({n: Protection(s.source, s.budget, schedule) for n, s in sets.items()})
    state, decisions, history = TrainState(), [], []
    steering.forget_changed(state, set())
    for _ in range(STEPS + 1):
        results = {
            name: {"delta": each.change + rng.gauss(0, each.noise) * bool(state.step)}
            for name, each in sets.items()
            if schedule.due(state.step, False) or steering.looks_early(name, state)
        }
        decisions += steering.observe(state, results)
        shares = weights | state.steered_shares
        shares["new"] = 1 - sum(share for name, share in shares.items() if name != "new")
        state.blend = [Segment(start=0, weights=shares, unsteered=weights)]
        for each in sets.values():
            each.step(shares[each.source])
        history.append({name: each.change for name, each in sets.items()} | shares)
        state.advance(1)
    return decisions, history


def start_at(share):
    return {"old": share, "new": 1 - share}


@pytest.mark.slow
@pytest.mark.parametrize("start", [0.01, 0.7])
@pytest.mark.parametrize("lag", [5, 40, 200])
@pytest.mark.parametrize(("budget", "slope"), [(0.2, 0.1), (0.02, 0.01), (0.02, 0.1), (0, 0.05)])
def test_it_finds_the_share_without_tuning(start, lag, budget, slope):
    _, history = simulate({"a": Simulated(budget, 0.2, slope, lag)}, start_at(start))
    assert max(point["a"] for point in history[-100:]) <= budget
    # Within half a logit of the most that the budget allows, and no more than 0.7 of one past it.
    assert history[-1]["a"] > budget - 0.5 * slope
    assert max(point["a"] for point in history) < budget + 0.7 * slope


def test_it_raises_the_share_before_the_budget_is_passed():
    decisions, history = simulate({"a": Simulated(0.1, 0.3, 0.15, 40)}, start_at(0.02))
    first = next(decision for decision in decisions if decision["action"] == "raise")
    assert first["step"] < INTERVAL and history[first["step"]]["a"] < 0.1
    assert max(point["a"] for point in history) < 0.12  # unsteered, it would reach 0.56


@pytest.mark.parametrize("seed", range(5))
def test_it_does_not_chase_noise(seed):
    """Answering each round's noise in full would move the share by 0.25 logits a round."""
    _, history = simulate({"a": Simulated(0.2, 0.2, 0.1, 10, noise=0.02)}, start_at(0.25), seed)
    logits = [logit(point["old"]) for point in history[200::INTERVAL]]
    moves = [abs(after - before) for before, after in pairwise(logits)]
    assert sum(moves) / len(moves) < 0.08
    assert max(point["a"] for point in history[200:]) < 0.2 + 0.02


def test_a_source_serves_its_neediest_set_and_each_source_is_steered_apart():
    sets = {
        "easy": Simulated(0.1, 0.05, 0.1, 10),
        "hard": Simulated(0.1, 0.25, 0.1, 10),
        "other": Simulated(0.05, 0.1, 0.05, 30, source="second"),
    }
    _, history = simulate(sets, {"old": 0.02, "second": 0.4, "new": 0.58})
    assert all(history[-1][name] <= each.budget for name, each in sets.items())
    assert 0.25 < history[-1]["old"] < 0.33 and 0.1 < history[-1]["second"] < 0.15


def test_a_set_with_room_leaves_its_source_a_floor():
    decisions, history = simulate({"a": Simulated(0.5, 0.0001, 0.05, 10)}, start_at(0.3))
    assert history[-1]["old"] == 0.01
    assert not any(decision["out_of_reach"] for decision in decisions)


@pytest.mark.parametrize("slope", [0.1, 0.002])
def test_a_budget_that_no_share_can_hold_is_reported(slope):
    right = 0.99 if slope == 0.1 else 1 - 1e-15
    decisions, history = simulate({"a": Simulated(0.1, right, slope, 10)}, start_at(0.05))
    assert history[-1]["new"] == pytest.approx(0.1)
    first = next(decision for decision in decisions if decision["out_of_reach"])
    assert first["step"] <= 8 * INTERVAL and "no share of old can hold it" in first["reason"]
    assert decisions[-1]["out_of_reach"]


SHARES = st.lists(st.floats(0, 1), min_size=1, max_size=6)


@given(wanted=SHARES, others=st.floats(0.1, 0.9))
def test_every_source_keeps_a_floor(wanted, others):
    wanted = {str(i): share for i, share in enumerate(wanted)}
    recipe = dict.fromkeys(wanted, (1 - others) / len(wanted)) | {"new": others}
    shares = allot(wanted, recipe)
    assert min(shares.values()) >= 0.01 and sum(shares.values()) <= 0.9 + 1e-8
    if min(wanted.values()) >= 0.01 and sum(wanted.values()) <= 0.9:
        assert shares == pytest.approx(wanted, abs=1e-8)


def test_sources_that_are_all_steered_share_the_whole_blend():
    assert allot({"a": 0.9, "b": 0.0}, {"a": 0.5, "b": 0.5}) == {"a": 0.99, "b": 0.01}
    assert allot({"a": 0.7, "b": 0.7}, {"a": 0.5, "b": 0.5}) == {"a": 0.5, "b": 0.5}
