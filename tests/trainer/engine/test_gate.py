"""Which updates a `SpikeGate` skips, on made-up series of losses and gradient norms."""

import math
import random

import pytest
import torch

from heldout.trainer import RunError, devices
from heldout.trainer.engine.config import SpikeConfig
from heldout.trainer.engine.gate import SpikeGate
from heldout.trainer.state import SpikeHistory


def steady(count, loss=2.0, norm=1.0, targets=1000, noise=0.01):
    rng = random.Random(count)
    return [
        (loss * rng.lognormvariate(0, noise), norm * rng.lognormvariate(0, 5 * noise), targets)
        for _ in range(count)
    ]


def judge(updates, **config):
    """The steps that were blocked, and the history afterwards."""
    gate = SpikeGate(devices.of(torch.device("cpu")), SpikeConfig(**config))
    history, rows = SpikeHistory(), enumerate(torch.tensor(updates, dtype=torch.float64), 1)
    blocked = [step for step, row in rows if gate.blocks(step, row.isfinite().all(), row)]
    gate.catch_up(history)
    return blocked, history


@pytest.mark.parametrize(
    ("update", "skipped"),
    [
        ((2.5, 1, 1000), True),
        ((2, 5, 1000), True),
        ((math.nan, 1, 1000), True),
        ((2, math.inf, 1000), True),
        ((2.1, 2, 1000), False),
        ((0.5, 0.01, 1000), False),  # a fall
        ((2.5, 5, 20), False),  # a short batch is noisier
        ((9, 5, 20), True),
    ],
)
def test_only_a_far_rise_is_skipped_and_it_stays_out_of_the_range(update, skipped):
    updates = [*steady(20), update, *steady(10)]
    blocked, history = judge(updates)
    assert blocked == [21] * skipped and history.skipped == skipped
    assert history.losses == [u[0] for step, u in enumerate(updates, 1) if step not in blocked]


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.01, 0.1])
def test_ordinary_noise_is_not_skipped(noise):
    assert judge(steady(1000, noise=noise))[0] == []


def test_threshold_sets_how_far_is_too_far():
    updates = [*steady(64, noise=0.05), (3.2, 1, 1000)]
    assert judge(updates)[0] == [65] and judge(updates, threshold=20)[0] == []


def test_a_fast_fall_does_not_hide_an_early_spike():
    falling = [(2 + 3.5 * 0.9**step, 2, 1000) for step in range(30)]
    falling[9] = (5.5, 2, 1000)  # no higher than the first step's loss
    assert judge(falling)[0] == [10]


def test_an_outlier_that_came_too_early_to_judge_does_not_hide_the_next():
    bad = (9, 50, 1000)
    assert judge([*steady(2), bad, *steady(12), bad])[0] == [16]


@pytest.mark.parametrize("shift", [{"loss": 2.6}, {"norm": 15}])
def test_a_moderate_shift_that_lasts_becomes_the_new_level(shift):
    blocked, _ = judge([*steady(64), *steady(100, **shift)])
    assert blocked == list(range(65, 65 + len(blocked))) and 0 < len(blocked) <= 10


def test_a_batch_without_targets_is_no_spike_and_does_not_end_a_series():
    empty, bad = (0, 0, 0), (9, 1, 1000)
    blocked, history = judge([*steady(10), *[empty] * 10, *steady(1), bad, empty, bad])
    assert blocked == [22, 24] and len(history.losses) == 11 and history.skipped_in_a_row == 2


def test_the_error_names_the_series_however_late_it_is_read():
    bad = [(9, 1, 1000)]
    assert judge(steady(10) + bad * 2 + steady(1) + bad * 2, max_in_a_row=2)[1].skipped == 4
    with pytest.raises(RunError, match="3 updates in a row were skipped, from step 13 to step 15"):
        judge(steady(10) + bad + steady(1) + bad * 5 + steady(9) + bad * 5, max_in_a_row=2)
