"""A resumed run is the same run."""

import errno
import itertools
import os
import shutil
import signal
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from heldout.checkpointing import store
from heldout.trainer import CheckpointError, RunError
from heldout.trainer.engine.engine import Engine
from tests.ranks import run_ranks, try_ranks
from tests.runs import assert_same_run, changed, records, state, tensors, tiny, train, write_texts
from tests.trainer.saving.events import (
    before_step,
    folders,
    my_rank,
    said,
    saved_steps,
    train_signalled,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """Twenty steps, ten to an epoch: 40 documents of 16 pairs, in rows of 16, four at a time."""
    values = tiny(
        tmp_path_factory.mktemp("undisturbed"),
        training={"train_iters": 20, "global_batch_size": 4, "precision": "float64"},
        validation={"eval_interval": 6, "eval_iters": 1},
        checkpoint={"save_interval": 10},
    )
    write_texts(values["data"]["train"], [f"document {7 * n:06d}" for n in range(40)])
    train(values)
    return values


@pytest.fixture
def values(undisturbed, tmp_path):
    return changed(undisturbed, run_dir=tmp_path / "run")


def until(step, values):
    return changed(values, training={"exit_interval": step})


def test_stops_in_the_middle_of_an_epoch_keep_the_order_of_samples(values, undisturbed):
    for step in (13, 17):
        train(until(step, values))
        assert state(values)["step"] == step
    train(values)
    assert_same_run(values, undisturbed)


def test_the_learning_rate_goes_on_from_where_it_stopped(tmp_path):
    values = tiny(
        tmp_path,
        training={"train_iters": 100, "global_batch_size": 1, "log_interval": 25},
        optimizer={"lr": 1e-3, "schedule": "linear"},
        validation=...,
    )
    train(until(50, values))
    train(values)
    rates = {record["step"]: record["lr"] for record in records(values, "train")}
    assert rates[75] == pytest.approx(1e-3 * (1 - 74 / 100), rel=1e-12)


def test_two_ranks_then_four_then_one_train_on_the_same_samples(values, undisturbed):
    train(until(3, values), 2)
    train(until(6, values), 4)
    train(values)
    assert_same_run(values, undisturbed, 1e-10)


def test_steps_after_the_last_save_are_logged_once_and_the_baseline_is_kept(values, undisturbed):
    (outcome,) = try_ranks(1, train_signalled, values, 15)
    assert outcome.exit_code == -signal.SIGKILL
    assert (records(values)[-1]["step"], state(values)["step"]) == (14, 10)
    baseline = records(values)[:2]
    train(values)
    assert [record["step"] for record in records(values, "train")] == list(range(1, 21))
    assert records(values)[:2] == baseline  # with its timings, so it was not scored again
    assert_same_run(values, undisturbed)


def _train_with_bad_write(values, step, rank, kill):
    write_file = store.write_file

    def write(path, parts):
        if path.parent.stem == f"step-{step:08d}" and my_rank() == rank:
            if kill:
                signal.raise_signal(signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_file(path, parts)

    with patch.object(store, "write_file", write):
        train(values)


def test_a_kill_while_saving_resumes_from_the_save_before(values, undisturbed, capsys):
    try_ranks(1, _train_with_bad_write, values, 20, 0, True)
    assert folders(values)[-2:] == ["step-00000010", "step-00000020.partial"]
    train(values)
    assert "step-00000020.partial" in said(capsys)
    assert saved_steps(values) == [0, 10, 20]
    assert_same_run(values, undisturbed)


@pytest.mark.parametrize(("background", "step"), [(False, 2), (True, 2), (True, 4)])
def test_a_full_disk_on_one_rank_ends_all_and_the_run_resumes(tmp_path, background, step):
    values = tiny(tmp_path, checkpoint={"save_interval": 2, "async_save": background})
    outcomes = try_ranks(2, _train_with_bad_write, values, step, 1, False, deadline=60)
    assert all(isinstance(outcome.error, CheckpointError) for outcome in outcomes)
    (message,) = {str(outcome.error) for outcome in outcomes}
    assert "No space left on device" in message and "(on rank 1)" in message
    assert saved_steps(values) == list(range(0, step, 2))
    train(values)
    assert [record["step"] for record in records(values, "train")] == [1, 2, 3, 4]


def test_a_disk_that_fills_at_any_sync_of_the_run_loses_nothing(tmp_path):
    expected = tiny(tmp_path, training={"train_iters": 1, "micro_batch_size": 8})
    train(expected)
    fsync = os.fsync
    for point in itertools.count(step=4):
        values, calls = changed(expected, run_dir=tmp_path / str(point)), itertools.count()

        def full(descriptor, calls=calls, point=point):
            if next(calls) >= point:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        try:
            with patch.object(os, "fsync", full):
                train(values)
            break
        except (RunError, CheckpointError) as error:
            assert "No space left" in str(error)
        train(values)
        assert_same_run(values, expected)
    assert point > 20


def test_training_goes_on_during_a_background_save_which_holds_its_own_step(values, undisturbed):
    write_file, trained_on = store.write_file, threading.Event()

    def held(path, parts):
        assert path.parent.stem != "step-00000010" or trained_on.wait(60)
        return write_file(path, parts)

    with patch.object(store, "write_file", held), before_step(13, lambda _: trained_on.set()):
        train(changed(values, checkpoint={"async_save": True}))
    assert saved_steps(values) == [0, 10, 20]
    torch.testing.assert_close(
        tensors(values, "", 10), tensors(undisturbed, "", 10), rtol=0, atol=0
    )
    assert_same_run(values, undisturbed)


def test_a_run_that_fails_finishes_its_background_save_before_it_returns(values):
    write_file, returned = store.write_file, threading.Event()

    def slow(path, parts):
        if path.parent.stem == "step-00000010":
            returned.wait(0.2)
        return write_file(path, parts)

    with (
        patch.object(store, "write_file", slow),
        before_step(11, lambda _: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        train(changed(values, checkpoint={"async_save": True}))
    found = folders(values)
    returned.set()
    assert found == ["step-00000000", "step-00000010"]


def test_a_damaged_checkpoint_is_set_aside_and_its_steps_are_run_again(values, undisturbed, capsys):
    shutil.copytree(undisturbed["run_dir"], values["run_dir"])
    path = next(Path(values["run_dir"]).glob("checkpoints/step-00000020/*.safetensors"))
    path.write_bytes(path.read_bytes()[:-1])
    train(values)
    assert "step-00000020.damaged; resuming from step-00000010" in said(capsys)
    assert_same_run(values, undisturbed)


def test_with_no_whole_checkpoint_the_run_stops_and_keeps_its_records(values, undisturbed):
    shutil.copytree(undisturbed["run_dir"], values["run_dir"])
    for path in Path(values["run_dir"]).glob("checkpoints/*/state.json"):
        path.unlink()
    with pytest.raises(CheckpointError, match="no checkpoint is whole"):
        train(values)
    assert records(values) == records(undisturbed)


def test_starting_again_over_records_without_a_checkpoint_is_announced(tmp_path, capsys):
    values = tiny(tmp_path)
    train(values)
    shutil.rmtree(Path(values["run_dir"], "checkpoints"))
    train(values)
    assert "has no checkpoint, so the run starts again" in said(capsys)


def test_a_finished_run_gives_its_last_results_again_but_not_for_a_changed_set(tmp_path, capsys):
    values = tiny(tmp_path)
    results = train(values)
    assert train(values) == results
    write_texts(values["validation"]["sets"]["b"], ["other text"])
    assert train(values) == {"a": results["a"]}
    assert "step 4 was scored on other contents of b" in capsys.readouterr().out


def test_running_a_finished_run_again_changes_nothing(values, undisturbed):
    shutil.copytree(undisturbed["run_dir"], values["run_dir"])
    with patch.object(store.CheckpointStore, "save", side_effect=AssertionError("saved again")):
        train(values)
    assert records(values) == records(undisturbed)


def _train_with_bad_number(values, where):
    update = Engine.update

    def spoiled(engine, micro_batches, step, lr):
        if step == 3 and my_rank() == engine.mesh.world.size - 1:
            gradient = next(iter(engine.optimizer.gradients().values()))
            (gradient if where == "gradient" else micro_batches[0].nats).detach().fill_(torch.nan)
        norm = update(engine, micro_batches, step, lr)
        assert all(tensor.isfinite().all() for tensor in _own_shards(engine))
        return norm

    with patch.object(Engine, "update", spoiled):
        train(values)


def _own_shards(engine):
    return [getattr(t, "to_local", t.detach)() for t in engine.tensors().values()]


@pytest.mark.parametrize(("ranks", "where"), [(1, "loss"), (1, "gradient"), (2, "gradient")])
def test_a_number_that_is_not_finite_reaches_no_weight_or_checkpoint(tmp_path, ranks, where):
    values = tiny(
        tmp_path,
        training={"train_iters": 8, "log_interval": 8},  # so that the host hears of it late
        validation=...,
        checkpoint={"save_interval": 2},
    )
    for outcome in try_ranks(ranks, _train_with_bad_number, values, where, deadline=60):
        assert isinstance(outcome.error, RunError), outcome.trace
        assert "not finite at step 3" in str(outcome.error)
    assert saved_steps(values) == [2]


def test_only_the_last_checkpoints_are_kept_on_several_ranks(tmp_path):
    values = tiny(tmp_path, checkpoint={"save_interval": 1, "keep_last": 2, "async_save": True})
    run_ranks(2, train, values)
    assert saved_steps(values) == [3, 4]
