import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from heldout.checkpointing.errors import CheckpointError
from heldout.checkpointing.lock import lock_holder, lock_run, lock_scoring

JOB = """
import os, pathlib, sys
from heldout.checkpointing.lock import lock_run
with lock_run(pathlib.Path(sys.argv[1])):
    if worker := os.fork():
        print(worker, flush=True)
    sys.stdin.read()
"""


def start_job(run_dir):
    command = [sys.executable, "-c", JOB, run_dir]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


def test_a_live_job_blocks_and_a_killed_one_does_not_though_its_worker_lives(tmp_path):
    with start_job(tmp_path) as job:
        worker = int(job.stdout.readline())
        holder = f"in use by process {job.pid} on "
        with pytest.raises(CheckpointError, match=holder), lock_run(tmp_path):
            pass
        job.kill()
        assert job.wait() == -signal.SIGKILL
        with lock_run(tmp_path):
            os.kill(worker, 0)  # raises if the worker is gone


def test_a_refused_attempt_in_the_same_process_does_not_release_the_lock(tmp_path):
    with lock_run(tmp_path):
        with pytest.raises(CheckpointError, match="in use"), lock_run(tmp_path):
            pass
        assert f"in use by process {os.getpid()}" in start_job(tmp_path).communicate()[1]


def test_an_error_releases_the_lock_and_leaves_no_name_behind(tmp_path):
    run_dir = tmp_path / "new" / "run"
    with pytest.raises(OSError, match="mine"), lock_run(run_dir):
        raise OSError("mine")
    assert (run_dir / ".lock").read_text() == ""
    assert start_job(run_dir).communicate()[1] == ""


def test_a_run_dir_that_cannot_be_made_gets_a_short_message(tmp_path):
    (tmp_path / "file").touch()
    message = r"^run_dir: cannot write to .*run: Not a directory; a file stands where"
    with pytest.raises(CheckpointError, match=message), lock_run(tmp_path / "file" / "run"):
        pass


def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, caplog):
    def unsupported(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    with lock_run(tmp_path):
        assert "No locks available" in caplog.text


def test_one_scorer_at_a_time_works_beside_the_trainer(tmp_path):
    with start_job(tmp_path) as trainer:
        trainer.stdout.readline()
        with lock_scoring(tmp_path / "scores"):
            message = "is already being scored by this process .* `heldout score`"
            with pytest.raises(CheckpointError, match=message), lock_scoring(tmp_path / "scores"):
                pass


def test_asking_who_holds_the_lock_neither_takes_nor_releases_it(tmp_path, monkeypatch):
    assert lock_holder(tmp_path) is None and not list(tmp_path.iterdir())
    with lock_run(tmp_path, "a test"):
        assert lock_holder(tmp_path).endswith(", for a test")
        assert "in use by process" in start_job(tmp_path).communicate()[1]

    monkeypatch.delattr(fcntl, "lockf")
    with start_job(tmp_path) as job:
        job.stdout.readline()
        assert lock_holder(tmp_path).startswith(f"process {job.pid} on ")
        job.kill()
        job.wait()
        assert lock_holder(tmp_path) is None
