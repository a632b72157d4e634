"""Whole runs with `training.skip_spikes`, and bad batches planted in them."""

import itertools
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from heldout.data.rows.segments import Blend
from heldout.trainer import Recipe, RunError, Trainer, TrainState
from heldout.trainer.engine.engine import Engine
from heldout.trainer.state import SpikeHistory
from heldout.trainer.training.shifts import shift_is_expected
from heldout.trainer.training.step import Stepper
from tests.ranks import run_ranks, try_ranks
from tests.runs import (
    assert_same_run,
    changed,
    records,
    state,
    tensors,
    tiny,
    train,
    write_texts,
)
from tests.trainer.engine.test_engine import LR, pretrained
from tests.trainer.saving.events import my_rank, said, saved_steps

pytestmark = pytest.mark.slow

STEPS = 20


def skipping(folder, **changes):
    values = tiny(folder, training={"train_iters": STEPS, "skip_spikes": True}, validation=...)
    return changed(values, **changes)


@contextmanager
def planted(garbage=(), nan=()):
    """At `garbage` steps the targets are a byte in no text; at `nan` steps one gradient is NaN."""
    step, accumulate, now = Stepper.step, Engine.accumulate, [0]

    def noted(stepper, state):
        now[0] = state.step + 1
        return step(stepper, state)

    def spoiled(engine, local_batch, plan):
        if now[0] in garbage:
            local_batch.batch.targets.fill_(0)
        micro_batches = accumulate(engine, local_batch, plan)
        if now[0] in nan and my_rank() == engine.mesh.world.size - 1:
            next(iter(engine.optimizer.gradients().values())).fill_(torch.nan)
        return micro_batches

    with patch.object(Stepper, "step", noted), patch.object(Engine, "accumulate", spoiled):
        yield


def train_planted(values, garbage=(), nan=()):
    with planted(garbage, nan):
        train(values)


def skipped_steps(values):
    totals = itertools.pairwise([0, *(r["skipped"] for r in records(values, "train"))])
    return [step for step, (before, now) in enumerate(totals, 1) if now > before]


def test_a_run_equals_a_plain_loop_that_omits_the_bad_batch_even_once_turned_off(tmp_path):
    training = {"train_iters": STEPS, "skip_spikes": True, "exit_interval": 14}
    model, values = pretrained(
        tmp_path, False, data={"train": ...}, training=training, validation=...
    )
    rows = torch.randint(97, 103, (STEPS, 8, 17), generator=torch.Generator().manual_seed(0))
    rows[9, :, 1:] = 0
    batches = [(batch[:, :-1], batch[:, 1:]) for batch in rows]
    for each in (values, changed(values, training={"skip_spikes": False})):
        Trainer(Recipe.model_validate(each), train_loader=batches).train()

    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for index, (inputs, targets) in enumerate(batches):
        if index != 9:
            for group in optimizer.param_groups:
                group["lr"] = LR * (1 - index / STEPS)
            F.cross_entropy(model(inputs).logits.transpose(1, 2), targets).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert skipped_steps(values) == [10] and state(values)["consumed_train_samples"] == 8 * STEPS
    assert state(values)["spikes"] == SpikeHistory(skipped=1).model_dump()
    ours = tensors(values)["model.norm.weight"]
    torch.testing.assert_close(ours, model.model.norm.weight.data, rtol=0, atol=2e-6)


@pytest.mark.parametrize("precision", ["fp32", "float64"])
def test_a_skipped_update_leaves_weights_and_moments_as_they_were(tmp_path, capsys, precision):
    training = {"precision": precision, "log_interval": 50}
    values = skipping(tmp_path, training=training, checkpoint={"keep_every": 3})
    train_planted(values, garbage=[13, 14], nan=[1, 15])
    torch.testing.assert_close(tensors(values, "", 15), tensors(values, "", 12), rtol=0, atol=0)
    assert records(values)[-1]["skipped"] == 4
    output = said(capsys)
    assert "steps 13-14: the loss was far above" in output
    assert "step 15: the loss or gradient was not finite" in output


def test_a_run_with_no_skips_is_the_run_without_the_option(tmp_path):
    on = skipping(tmp_path)
    off = changed(on, run_dir=tmp_path / "off", training={"skip_spikes": False})
    late = changed(on, run_dir=tmp_path / "late")
    for values in (on, off, changed(late, training={"skip_spikes": False, "exit_interval": 7})):
        train(values)
    train(late)
    assert_same_run(on, off)
    assert_same_run(late, off)
    assert skipped_steps(on) == [] and len(state(late)["spikes"]["losses"]) == STEPS - 7


@pytest.mark.parametrize("log_interval", [1, 9])
def test_a_resume_within_a_series_of_skips_is_the_same_run(tmp_path, log_interval):
    whole = skipping(tmp_path, training={"log_interval": log_interval})
    paused = changed(whole, run_dir=tmp_path / "paused", training={"exit_interval": 13})
    train_planted(whole, garbage=[12, 13, 14])
    train_planted(paused, garbage=[12, 13, 14])
    assert state(paused)["spikes"]["skipped_in_a_row"] == 2
    train_planted(paused, garbage=[12, 13, 14])
    assert_same_run(paused, whole)
    assert state(paused) == state(whole) and state(whole)["spikes"]["skipped"] == 3


@pytest.mark.parametrize("parallelism", [{}, {"tp": 2}, {"pp": 2}], ids=str)
def test_every_layout_skips_the_same_steps(tmp_path, parallelism):
    alone = skipping(tmp_path, training={"train_iters": 14})
    values = changed(alone, run_dir=tmp_path / "ranks", parallelism=parallelism)
    train_planted(alone, [12], [3])
    run_ranks(2, train_planted, values, [12], [3], deadline=90)
    assert skipped_steps(values) == skipped_steps(alone) == [3, 12]
    for key, expected in state(alone)["spikes"].items():
        assert state(values)["spikes"][key] == pytest.approx(expected, rel=1e-4)


def test_too_many_in_a_row_stop_every_rank_and_the_advice_works(tmp_path):
    training = {"skip_spikes": {"max_in_a_row": 2}, "log_interval": 50}
    values = skipping(tmp_path, training=training, checkpoint={"save_interval": 4})
    for _ in range(2):  # the second time from the checkpoint within the series
        for outcome in try_ranks(2, train_planted, values, (), [4, 5, 6], deadline=90):
            assert isinstance(outcome.error, RunError), outcome.trace
            assert "from step 4 to step 6" in str(outcome.error)
        assert saved_steps(values) == [4]
    train_planted(changed(values, training={"skip_spikes": {"max_in_a_row": 3}}), nan=[4, 5, 6])
    assert (state(values)["step"], state(values)["spikes"]["skipped"]) == (STEPS, 3)


def test_a_new_source_with_a_far_higher_loss_is_trained_on(tmp_path):
    values = skipping(tmp_path, training={"train_iters": 30})
    new = write_texts(tmp_path / "new.jsonl", ["XYZ" * n for n in range(5, 40)])
    values["data"]["train"] = {
        "old": {"path": values["data"]["train"], "weight": {0: 1, 15: 0}},
        "new": {"path": new, "weight": {0: 0, 15: 1}},
    }
    train_planted(values, garbage=[28])
    losses = [record["loss"] for record in records(values, "train")]
    assert losses[15] > 1.5 * losses[14] and skipped_steps(values) == [28]


@pytest.mark.parametrize(
    ("share", "start", "lr", "expected"),
    [
        (0.5, 80, 1e-3, True),
        (0.12, 80, 1e-3, False),
        (0.5, 72, 1e-3, False),  # the move was a step ago
        (0.1, 80, 2e-3, False),
        (0.1, 80, 1e-2, True),
    ],
)
def test_a_large_move_by_steering_or_a_higher_rate_is_expected_to_shift(share, start, lr, expected):
    weights = {"a": 0.9, "b": 0.1}
    blend = Blend().changed(0, weights).changed(start, weights, {"a": 1 - share, "b": share})
    now = TrainState(
        step=10, consumed_train_samples=80, blend=blend.segments, spikes=SpikeHistory(lr=1e-3)
    )
    assert shift_is_expected(now, lr) == expected
