"""Ranks end with their torchrun, and nothing else ends with its parent."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import pytest

from heldout.trainer.errors import RunError
from heldout.trainer.parallel import joining
from heldout.trainer.tracking.record import read_records
from tests.runs import changed, save, state, tiny, train
from tests.trainer.test_torchrun import DEADLINE, PATH, SCRIPTS, launched, wait_until

pytestmark = pytest.mark.slow

# Starts a worker as torchrun does, without the seconds that torch takes to import.
AGENT = """
import os, subprocess, sys
job = {"TORCHELASTIC_RUN_ID": "job", "LOCAL_RANK": "0"} if sys.argv[1] == "torchrun" else {}
subprocess.Popen(sys.argv[2:], env=os.environ | job, start_new_session=True).wait()
"""
RANK = """
import os, signal, subprocess, sys
from heldout.trainer.parallel.launcher import end_with_torchrun
signal.signal(signal.SIGUSR1, lambda *_: None)
print(os.getpid(), flush=True)
input()
has_parent = end_with_torchrun()
subprocess.Popen(["sleep", "600"])
print("ready" if has_parent else "orphan", flush=True)
for line in sys.stdin:
    print(line.strip(), flush=True)
"""


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return children + [below for child in children for below in descendants(child)]


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def assert_all_end(pids):
    end = time.monotonic() + 60
    while (left := list(filter(is_running, pids))) and time.monotonic() < end:
        time.sleep(0.05)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left


@contextmanager
def worker(parent="torchrun", wrapper=()):
    """Yields the rank's parent, the rank's id, and a function that gets the rank's next line."""
    command = [sys.executable, "-c", AGENT, parent, *wrapper, sys.executable, "-c", RANK]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}

    def answer(line=""):
        print(line, file=agent.stdin, flush=True)
        return agent.stdout.readline().strip()

    with subprocess.Popen(command, text=True, **pipes) as agent:
        group = os.getpgid(rank := int(agent.stdout.readline()))
        try:
            yield agent, rank, answer
        finally:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; sleep 600', "sh"]])
def test_a_stopped_rank_ends_with_its_children_and_any_script_that_runs_it(wrapper):
    with worker(wrapper=wrapper) as (agent, rank, answer):
        assert answer() == "ready"
        family = descendants(agent.pid)
        os.kill(rank, signal.SIGSTOP)
        agent.kill()
        assert_all_end(family)
        assert agent.stdout.read().startswith("error: torchrun has gone")


def test_a_rank_that_was_told_to_save_is_given_the_time(monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "5")
    with worker() as (agent, rank, answer):
        assert answer() == "ready"
        family = descendants(agent.pid)
        os.killpg(rank, signal.SIGUSR1)
        agent.kill()
        time.sleep(1.5)
        assert answer("saving") == "saving"
        assert_all_end(family)


def test_each_stop_signal_gives_the_time_anew(monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3")
    with worker() as (agent, rank, answer):
        assert answer() == "ready"
        os.killpg(rank, signal.SIGUSR1)
        time.sleep(3.5)
        os.killpg(rank, signal.SIGUSR1)
        agent.kill()
        time.sleep(1)
        assert answer("saving") == "saving"


def test_a_signal_that_asks_for_no_save_gives_no_time(monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    with worker(wrapper=["nohup"]) as (agent, rank, answer):
        assert answer() == "ready"
        family = descendants(agent.pid)
        for number in (signal.SIGCONT, signal.SIGHUP):
            os.killpg(rank, number)
        agent.kill()
        assert_all_end(family)


@pytest.mark.parametrize("is_told_to_stop", [False, True])
def test_what_a_worker_leaves_behind_goes_on_unless_the_job_was_stopped(
    monkeypatch, is_told_to_stop
):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    with worker(wrapper=["sh", "-c", '"$@"; true', "sh"]) as (agent, rank, answer):
        assert answer() == "ready"
        script = os.getsid(rank)
        if is_told_to_stop:
            os.killpg(script, signal.SIGUSR1)
            assert_all_end([rank])
        else:
            os.kill(script, signal.SIGKILL)
            agent.wait()
            time.sleep(1)
            assert answer("alive") == "alive"


def test_an_orphan_is_refused_only_as_one_of_several_ranks(monkeypatch):
    monkeypatch.setattr(joining, "end_with_torchrun", lambda: False)
    with joining.join(timeout := timedelta(seconds=5)) as world:
        assert world.size == 1
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RunError, match="torchrun has gone while"), joining.join(timeout):
        pass


def test_a_process_whose_torchrun_went_while_it_was_starting_knows_it_and_goes_on():
    with worker() as (agent, rank, answer):
        agent.kill()
        agent.wait()
        if "PPid:\t1\n" not in Path(f"/proc/{rank}/status").read_text():
            pytest.skip("process 1 does not adopt orphans here")
        assert (answer(), answer("alive")) == ("orphan", "alive")


def test_a_process_that_torchrun_did_not_start_outlives_its_parent():
    with worker(parent="shell") as (agent, rank, answer):
        assert answer() == "ready" and len(descendants(rank)) == 1  # its `sleep`, and no watchdog
        agent.kill()
        time.sleep(1)
        assert answer("alive") == "alive"


def test_killing_torchrun_ends_its_ranks_and_dashboards_and_frees_the_run(tmp_path):
    values = tiny(
        tmp_path,
        training={"train_iters": 100_000},
        validation={"eval_interval": ...},
        checkpoint={"save_interval": 2},
        logging={"tensorboard": True},
    )
    run_dir, log = Path(values["run_dir"]), tmp_path / "log"
    with launched(save(values, tmp_path / "recipe.yaml"), log, NPROC_PER_NODE="2") as torchrun:
        wait_until(lambda: any(r["step"] > 4 for r in read_records(run_dir)), torchrun)
        family = descendants(torchrun.pid)
        os.kill(family[1], signal.SIGSTOP)  # so that the other rank is stuck in a collective
        torchrun.kill()
        assert_all_end(family)
    assert len(family) >= 5  # two ranks, their watchdogs, and the dashboard's worker
    assert log.read_text().count("error: torchrun has gone") == 1
    saved = state(values)["step"]
    train(changed(values, training={"exit_interval": 1}, logging={"tensorboard": False}))
    assert state(values)["step"] == saved + 1


@pytest.mark.parametrize("prefix", [[], ["nohup"]])
def test_the_launcher_has_torchrun_pass_on_a_hangup_except_under_nohup(tmp_path, prefix):
    (tmp_path / "torchrun").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "torchrun").chmod(0o755)
    line = subprocess.check_output(
        [*prefix, SCRIPTS / "launch.sh", save(tiny(tmp_path), tmp_path / "recipe.yaml")],
        env={**os.environ, "PATH": f"{tmp_path}{os.pathsep}{PATH}"},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        text=True,
        timeout=DEADLINE,
    )
    assert "SIGUSR1" in line and ("SIGHUP" in line) == (not prefix)
