"""How real runs end, and what `read_status` then says."""

import errno
import fcntl
import json
import os
import shutil
import signal
import socket
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from heldout.checkpointing import folders
from heldout.checkpointing.lock import lock_run
from heldout.trainer import RunError
from heldout.trainer.tracking import log, status_writer
from heldout.trainer.tracking.status import read_status
from heldout.trainer.tracking.status_file import RunStatus
from tests.ranks import try_ranks
from tests.runs import changed, save, tiny, train
from tests.trainer.command import heldout
from tests.trainer.saving.events import before_step, train_signalled
from tests.trainer.test_torchrun import DEADLINE, started, wait_until
from tests.trainer.tracking.records import eventually
from tests.trainer.tracking.servers import free_port

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[2] / "fixtures/released"
GETS_WORSE = {"optimizer": {"lr": 10.0}, "training": {"train_iters": 40}}


@pytest.fixture
def values(tmp_path):
    return tiny(tmp_path)


@pytest.fixture
def run_dir(values):
    return Path(values["run_dir"])


def standing(run_dir):
    status = read_status(run_dir)
    return status.state, status.reason


def as_an_earlier_release_left_it(run_dir):
    (run_dir / "status.json").unlink()
    return standing(run_dir)


def test_a_folder_where_no_run_has_begun_has_no_state(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "missing", tmp_path / "file"):
        assert standing(path) == (None, None)
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_a_run_is_alive_until_its_last_checkpoint_is_committed(values, run_dir):
    seen, commit, close = [], folders.commit, log.RunLog.close

    def committed(partial):
        commit(partial)
        seen.append((partial.stem, read_status(run_dir).state))

    def closed(run_log, **options):
        seen.append(("closing the log", read_status(run_dir).state))
        close(run_log, **options)

    with patch.object(folders, "commit", committed), patch.object(log.RunLog, "close", closed):
        train(changed(values, checkpoint={"async_save": True}))
    assert seen[-2:] == [("step-00000004", "alive"), ("closing the log", "finished")]
    assert standing(run_dir) == ("finished", "it reached its last step")
    assert as_an_earlier_release_left_it(run_dir) == ("finished", "it reached its last step")


@pytest.mark.parametrize(("key", "value"), [("exit_interval", 2), ("exit_duration_in_mins", 1e-9)])
def test_a_limit_pauses_the_run(values, run_dir, key, value):
    train(changed(values, training={key: value}))
    assert standing(run_dir) == ("paused", f"stopped for {key}")
    assert as_an_earlier_release_left_it(run_dir)[0] == "paused"


def test_early_stopping_finishes_the_run_and_is_named(values, run_dir):
    rule = {"early_stopping": {"set": "a", "patience": 1}}
    train(changed(values, validation=rule, **GETS_WORSE))
    expected = ("finished", "a has not improved since step 0")
    assert standing(run_dir) == as_an_earlier_release_left_it(run_dir) == expected


def test_a_passed_budget_finishes_the_run_and_is_named(values, run_dir):
    sets = values["validation"]["sets"]
    sets["b"] = {"path": sets["b"], "max_regression": 0.1}
    train(changed(values, validation={"stop_on_regression": True}, **GETS_WORSE))
    expected = ("finished", "b is past its max_regression")
    assert standing(run_dir) == as_an_earlier_release_left_it(run_dir) == expected


def test_a_run_that_only_scores_finishes(values, run_dir):
    train(changed(values, validation={"skip_train": True}))
    expected = ("finished", "validation.skip_train")
    assert standing(run_dir) == as_an_earlier_release_left_it(run_dir) == expected


def crash(stepper):
    raise ValueError("the disk caught fire")


def train_crashing(values, rank):
    with before_step(3, crash, rank):
        train(values)


def test_a_crash_keeps_its_message_and_records_it_before_the_log_closes(values, run_dir):
    seen, close = [], log.RunLog.close

    def closed(run_log, **options):
        seen.append(standing(run_dir))
        close(run_log, **options)

    with patch.object(log.RunLog, "close", closed), pytest.raises(ValueError, match="fire"):
        train_crashing(values, 0)
    assert seen == [standing(run_dir)] == [("failed", "ValueError: the disk caught fire")]
    assert as_an_earlier_release_left_it(run_dir)[0] == "failed"


def test_a_refused_resume_fails_a_paused_run_but_not_a_finished_one(values, run_dir):
    train(changed(values, training={"exit_interval": 2}))
    with pytest.raises(RunError) as refusal:
        train(changed(values, seed=99))
    assert standing(run_dir) == ("failed", str(refusal.value))
    train(values)
    finished = (run_dir / "status.json").read_bytes()
    with pytest.raises(RunError):
        train(changed(values, seed=99))
    assert (run_dir / "status.json").read_bytes() == finished

    as_an_earlier_release_left_it(run_dir)
    with pytest.raises(RunError):
        train(changed(values, seed=99))
    assert not (run_dir / "status.json").exists()


def test_the_heartbeat_goes_on_during_a_long_step(values, run_dir, monkeypatch):
    monkeypatch.setattr(status_writer, "HEARTBEAT_SECONDS", 0.01)

    def wait_for_a_beat(stepper):
        began = time.time()
        eventually(lambda: (now := read_status(run_dir)).heartbeat > began and now.step == 2)

    with before_step(3, wait_for_a_beat):
        train(values)
    assert standing(run_dir)[0] == "finished"


def test_a_status_that_cannot_be_written_does_not_stop_training(values, run_dir, capsys):
    with patch.object(RunStatus, "write", side_effect=OSError(errno.ENOSPC, "No space left")):
        train(values)
    assert capsys.readouterr().out.count("Cannot write status.json") == 1
    assert standing(run_dir)[0] == "finished"


def test_a_killed_trainer_has_failed_even_while_sync_holds_the_lock(values, run_dir):
    (outcome,) = try_ranks(1, train_signalled, values, 3, deadline=90)
    assert outcome.exit_code == -signal.SIGKILL
    state, reason = standing(run_dir)
    assert state == "failed" and "SIGKILL" in reason

    copy = shutil.copytree(run_dir, run_dir.with_name("copy"))
    assert as_an_earlier_release_left_it(copy) == (state, reason)
    seen = []
    with patch.object(log, "sync", lambda *arguments: seen.append(standing(run_dir))):
        assert heldout("sync", run_dir) == 0
    assert seen == [(state, reason)]


def test_another_ranks_failure_is_the_reason(values, run_dir):
    try_ranks(2, train_crashing, values, 1, deadline=90)
    assert standing(run_dir) == ("failed", "rank 1: ValueError: the disk caught fire")
    try_ranks(2, train_signalled, values, 2, signal.SIGKILL, 1, deadline=90)
    state, reason = standing(run_dir)
    assert state == "failed" and reason.startswith("another rank was killed")


def test_under_torchrun_a_run_is_alive_and_then_paused_by_a_signal(values, run_dir, tmp_path):
    endless = changed(values, training={"train_iters": 100_000}, validation={"eval_interval": ...})
    command = [
        *("torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"),
        *(f"--master-port={free_port()}", "-m", "heldout.trainer", "train"),
        save(endless, tmp_path / "recipe.yaml"),
    ]
    with started(command, tmp_path / "log") as torchrun:
        wait_until(lambda: standing(run_dir) == ("alive", None), torchrun)
        wait_until(lambda: '"train"' in (run_dir / "metrics.jsonl").read_text(), torchrun)
        assert standing(run_dir) == ("alive", None)
        torchrun.terminate()
        torchrun.wait(DEADLINE)
    assert standing(run_dir) == ("paused", "stopped for SIGTERM")


def beating(run_dir, host, seconds_ago):
    RunStatus(state="alive", host=host, heartbeat=time.time() - seconds_ago).write(run_dir)
    return standing(run_dir)


def test_a_run_on_another_host_is_judged_by_its_heartbeat(tmp_path):
    assert beating(tmp_path, "node-7", 30) == ("alive", None)
    state, reason = beating(tmp_path, "node-7", 3630)
    assert state == "failed" and reason.startswith("no heartbeat from node-7 for 1:0")


def test_so_is_one_on_a_file_system_without_locks(tmp_path):
    (tmp_path / ".lock").touch()
    with patch.object(fcntl, "fcntl", side_effect=OSError(errno.ENOLCK, "No locks available")):
        assert beating(tmp_path, socket.gethostname(), 30)[0] == "alive"
        assert beating(tmp_path, socket.gethostname(), 3600)[0] == "failed"


def test_a_silent_trainer_that_holds_the_lock_is_alive(tmp_path):
    with lock_run(tmp_path):
        state, reason = beating(tmp_path, socket.gethostname(), 3600)
    assert state == "alive" and "suspended" in reason


def test_a_trainer_that_has_just_taken_the_lock_is_alive(tmp_path):
    RunStatus(state="paused", job="an earlier one").write(tmp_path)
    with lock_run(tmp_path):
        assert standing(tmp_path) == ("alive", "starting")


def test_a_trainer_that_ends_during_the_question_was_not_killed(tmp_path):
    def ends(folder):
        RunStatus(state="finished").write(folder)

    with patch("heldout.trainer.tracking.status.lock_holder", ends):
        assert beating(tmp_path, socket.gethostname(), 0) == ("finished", None)


@pytest.mark.parametrize("name", ["blend", "experts", "misread", "program", "text"])
def test_a_released_run_that_stopped_half_way_is_paused(name):
    status = read_status(RELEASED / name / "run")
    assert (status.state, status.step, status.train_iters) == ("paused", 4, 8)


def test_a_released_trainer_is_judged_by_its_lock_or_else_by_its_log(tmp_path):
    run_dir = shutil.copytree(RELEASED / "text/run", tmp_path / "run")
    with lock_run(run_dir):
        assert standing(run_dir)[0] == "alive"
    (run_dir / ".lock").write_text("process 1 on node-7 since 2025-01-01 00:00:00+00:00")
    assert standing(run_dir)[0] == "alive"
    for name in (".lock", "metrics.jsonl"):
        os.utime(run_dir / name, (0, 0))
    assert standing(run_dir)[0] == "failed"


@pytest.mark.parametrize("text", ["", "{", "[]", json.dumps({"state": "bored"})])
def test_a_damaged_status_file_is_passed_over(tmp_path, text):
    run_dir = shutil.copytree(RELEASED / "text/run", tmp_path / "run")
    (run_dir / "status.json").write_text(text)
    assert standing(run_dir)[0] == "paused"
