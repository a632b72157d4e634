"""Real torchrun agents and workers, all on loopback."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from heldout.trainer.tracking.record import read_records
from tests.runs import assert_same_run, changed, records, save, state, tiny, train
from tests.trainer.tracking.servers import free_port

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[2] / "scripts"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # as if activated
DEADLINE = 240


@contextmanager
def started(command, log, **variables):
    environment = {**os.environ, "PATH": PATH, "CUDA_VISIBLE_DEVICES": "", **variables}
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(DEADLINE)
        print(log.read_text())


def launched(recipe, log, *overrides, **variables):
    return started(
        [SCRIPTS / "launch.sh", recipe, *overrides], log, GRACE_SECONDS="60", **variables
    )


def wait_until(condition, process):
    end = time.monotonic() + DEADLINE
    while not condition():
        assert process.poll() is None and time.monotonic() < end
        time.sleep(0.1)


def test_plain_torchrun_brings_back_a_job_that_ran_out_of_memory(tmp_path):
    expected = tiny(
        tmp_path,
        training={"global_batch_size": 16, "precision": "float64"},
        checkpoint={"save_interval": 2},
    )
    values = changed(expected, run_dir=tmp_path / "restarted")
    command = [
        *("torchrun", "--nproc-per-node=2", "--max-restarts=1"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}"),
        *("-m", "tests.trainer.engine.scarce", "train", save(values, tmp_path / "recipe.yaml")),
    ]
    with started(command, tmp_path / "log") as torchrun:
        assert torchrun.wait(DEADLINE) == 0
    assert "error: rank 1 ran out of memory at a micro-batch of 8" in (tmp_path / "log").read_text()
    assert [record["micro_batch_size"] for record in records(values, "train")] == [8, 8, 4, 4]
    train(expected)
    assert_same_run(values, expected, 1e-10)


def test_the_launcher_restarts_a_killed_rank_and_passes_on_a_signal(tmp_path):
    values = tiny(
        tmp_path,
        training={"train_iters": 100_000},
        validation={"eval_interval": ...},
        checkpoint={"save_interval": 2},
    )
    run_dir, log = Path(values["run_dir"]), tmp_path / "log"

    def step():
        return max((record["step"] for record in read_records(run_dir)), default=0)

    with launched(save(values, tmp_path / "recipe.yaml"), log, NPROC_PER_NODE="2") as torchrun:
        wait_until(lambda: step() >= 3, torchrun)
        first_rank = int(re.match(r"process (\d+)", (run_dir / ".lock").read_text())[1])
        os.kill(first_rank, signal.SIGKILL)
        baseline, reached = read_records(run_dir)[:2], step()
        wait_until(lambda: step() >= reached + 3, torchrun)
        torchrun.send_signal(signal.SIGUSR1)
        torchrun.wait(DEADLINE)
    assert f"Stopping at step {step()} for SIGUSR1" in log.read_text()
    assert records(values)[:2] == baseline
    expected = changed(values, run_dir=tmp_path / "expected", training={"exit_interval": step()})
    train(expected, 2)
    assert_same_run(values, expected)


def test_two_agents_as_two_nodes_resume_and_finish_a_run(tmp_path):
    expected = tiny(tmp_path)
    values = changed(expected, run_dir=tmp_path / "nodes", training={"exit_interval": 2})
    recipe = save(values, tmp_path / "recipe.yaml")
    train(values, 2)
    assert state(values)["step"] == 2
    node = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_PORT": str(free_port())}
    node |= {"MASTER_ADDR": "127.0.0.1", "PET_LOCAL_ADDR": "127.0.0.1"}
    with (
        launched(recipe, tmp_path / "first", **node) as first,
        launched(recipe, tmp_path / "second", **node) as second,
    ):
        assert (first.wait(DEADLINE), second.wait(DEADLINE)) == (0, 0)
    assert state(values)["step"] == 4
    train(expected, 2)
    assert_same_run(values, expected)


def test_the_slurm_script_gives_every_node_the_first_nodes_address(tmp_path):
    programs = {
        "scontrol": r"printf 'node1\nnode2\n'",
        "srun": 'shift; exec "$@"',
        "torchrun": 'echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" "$@"',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "node[1-2]", "JOB_NUM_NODES": "2", "JOB_ID": "7", "CPUS_PER_TASK": "4"}
    environment = {f"SLURM_{key}": value for key, value in slurm.items()}
    recipe = save(tiny(tmp_path), tmp_path / "recipe.yaml")
    line = subprocess.check_output(
        ["bash", SCRIPTS / "slurm.sbatch", recipe, "seed=1"],
        cwd=SCRIPTS.parent,
        env={**environment, "PATH": f"{tmp_path}{os.pathsep}{PATH}"},
        text=True,
    )
    assert line.startswith("300 --nnodes 2 ") and line.endswith(f" train {recipe} seed=1\n")
    assert "--rdzv-endpoint node1:29500 --rdzv-id 7" in line


def test_the_launcher_does_not_restart_for_a_mistake_in_the_recipe(tmp_path):
    recipe, log = save(tiny(tmp_path), tmp_path / "recipe.yaml"), tmp_path / "log"
    with launched(recipe, log, "optimizer.lr=fast", NPROC_PER_NODE="2") as process:
        assert process.wait(DEADLINE) == 1
    assert log.read_text() == "error: optimizer.lr: expected a number (got 'fast')\n"
