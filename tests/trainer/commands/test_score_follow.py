"""`heldout score --follow`, in a process of its own beside a trainer."""

import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from heldout.trainer.setup.score_book import ScoreBook
from heldout.trainer.tracking import following
from heldout.trainer.tracking.scores import read_scores
from heldout.trainer.training.step import Stepper
from tests.ranks import run_ranks
from tests.runs import changed, curves, train
from tests.trainer.command import heldout
from tests.trainer.commands.scoring import (
    assert_as_if_there,
    history,
    pair,
    places,
    score,
    with_deferred,
)
from tests.trainer.tracking.records import eventually

pytestmark = pytest.mark.slow


@contextmanager
def follower(values):
    command = [sys.executable, "-m", "heldout.trainer", "score", values["run_dir"], "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def before_step(monkeypatch, actions):
    """Makes the trainer call `actions[n]` before its update from step n."""
    step = Stepper.step

    def pausing(stepper, state):
        actions.get(state.step, lambda: None)()
        return step(stepper, state)

    monkeypatch.setattr(Stepper, "step", pausing)


def scored(values, step):
    return lambda: eventually(lambda: step in history(values, "late"))


def kept(values):
    return sorted(int(path.name[5:]) for path in Path(values["run_dir"]).glob("checkpoints/*"))


@pytest.fixture
def runs(tmp_path):
    whole, without = pair(tmp_path, checkpoint={"save_interval": 2, "keep_last": 1})
    return whole, without, with_deferred(whole, tmp_path / "deferred")


def test_a_follower_waits_for_the_run_keeps_up_and_ends_with_it(runs, monkeypatch):
    whole, without, values = runs
    train(without)
    before_step(monkeypatch, {2: scored(values, 2)})
    with follower(values) as process:
        train(values)
        assert process.wait(120) == 0
    assert_as_if_there(values, whole)
    assert curves(values) == curves(without)
    assert kept(values) == [4]


def test_a_follower_outlasts_a_pause_and_takes_up_an_edited_recipe(runs):
    whole, without, values = runs
    paused = changed(without, run_dir=values["run_dir"], training={"exit_interval": 2})
    train(paused)
    with follower(values) as process:
        eventually(Path(values["run_dir"], "scores", ".lock").exists)
        train(values)
        assert process.wait(120) == 0
    assert_as_if_there(values, whole, steps=list(history(values, "late")))
    assert {0, 4} <= history(values, "late").keys()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_follower_holds_nothing_and_is_continued(runs, monkeypatch, number):
    whole, _, values = runs

    def stop_it():
        scored(values, 2)()
        process.send_signal(number)
        assert process.wait(120) == (0 if number == signal.SIGTERM else -number)

    before_step(monkeypatch, {2: stop_it})
    with follower(values) as process:
        train(values)
    assert kept(values) == [4]
    assert places(score(values)) == [(4, "late")]
    assert_as_if_there(values, whole)


def test_a_checkpoint_that_awaits_its_score_is_pruned_only_afterwards(runs, monkeypatch):
    whole, _, values = runs
    train(changed(values, training={"exit_interval": 2}))
    store, seen = ScoreBook.store, []

    def trainer_goes_on_meanwhile(book, kind, state, *rest):
        if state.step == 0:
            train(values)
            seen.append(kept(values))
        return store(book, kind, state, *rest)

    monkeypatch.setattr(ScoreBook, "store", trainer_goes_on_meanwhile)
    monkeypatch.setattr(following, "RESTART_SECONDS", 0)
    assert places(score(values, follow=True)) == [(0, "late"), (2, "late"), (4, "late")]
    assert (seen, kept(values)) == ([[2, 4]], [4])
    assert_as_if_there(values, whole)


def test_a_follower_that_falls_behind_names_what_it_missed(runs, monkeypatch, capsys):
    _, _, values = runs
    values = changed(values, training={"train_iters": 8})
    train(changed(values, training={"exit_interval": 2}))
    store = ScoreBook.store

    def trainer_finishes_meanwhile(book, kind, state, *rest):
        if state.step == 2:
            train(values)
        return store(book, kind, state, *rest)

    monkeypatch.setattr(ScoreBook, "store", trainer_finishes_meanwhile)
    monkeypatch.setattr(following, "RESTART_SECONDS", 0)
    assert [record["step"] for record in score(values, follow=True)] == [0, 2, 8]
    assert "before the scorer reached them: 4, 6" in capsys.readouterr().out


def test_a_follower_scores_step_zero_again_when_the_run_starts_again(runs, monkeypatch):
    whole, _, values = runs
    train(changed(values, training={"exit_interval": 2}))
    store = ScoreBook.store

    def restarted_meanwhile(book, kind, state, *rest):
        if state.step == 2:
            shutil.rmtree(Path(values["run_dir"], "checkpoints"))
            train(values)
        return store(book, kind, state, *rest)

    monkeypatch.setattr(ScoreBook, "store", restarted_meanwhile)
    monkeypatch.setattr(following, "RESTART_SECONDS", 0)
    score(values, follow=True)
    assert_as_if_there(values, whole, steps=[0, 4])


def test_a_follower_ends_when_a_failed_run_is_not_restarted(runs, monkeypatch):
    _, _, values = runs
    before_step(monkeypatch, {3: lambda: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        train(values)
    monkeypatch.setattr(following, "RESTART_SECONDS", 0)
    assert heldout("score", values["run_dir"], "--follow") == 0
    assert places(read_scores(Path(values["run_dir"]))) == [(0, "late"), (2, "late")]


def follow(values):
    return score(values, follow=True)


def test_a_follower_of_two_ranks(runs, monkeypatch):
    whole, _, values = runs
    made = []
    ranks = threading.Thread(target=lambda: made.extend(run_ranks(2, follow, values)))
    ranks.start()
    before_step(monkeypatch, {2: scored(values, 2)})
    train(values)
    ranks.join()
    assert [places(records) for records in made] == [[(0, "late"), (2, "late"), (4, "late")]] * 2
    assert_as_if_there(values, whole)


def test_a_follower_of_a_finished_run_waits_for_it_to_be_made_longer(runs):
    _, _, values = runs
    train(values)
    with follower(values) as process:
        scored(values, 4)()
        train(changed(values, training={"train_iters": 6}))
        assert process.wait(120) == 0
    assert list(history(values, "late")) == [0, 4, 6]
