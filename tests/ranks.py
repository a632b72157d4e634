"""Runs a function on several real gloo ranks, forked from a server that has torch loaded."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])
# The server is a new interpreter, which finds `tests` only through the environment.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)


@dataclass
class Outcome:
    """How one rank ended. A rank that was killed has only an exit code."""

    exit_code: int
    value: object = None
    error: BaseException | None = None
    trace: str = ""


def run_ranks(world_size, function, *args, deadline=180, before=None):
    """Each rank's return value. Any failure fails the test."""
    outcomes = try_ranks(world_size, function, *args, deadline=deadline, before=before)
    failures = [
        f"rank {r}: {o.trace or o.exit_code}" for r, o in enumerate(outcomes) if o.exit_code
    ]
    assert not failures, "\n".join(failures)
    return [outcome.value for outcome in outcomes]


def try_ranks(world_size, function, *args, deadline=180, before=None):
    """Each rank's `Outcome`. Only a hang fails the test.

    Each rank calls `before` first, while it has only one thread.
    """
    with tempfile.TemporaryDirectory() as folder:
        shared = (world_size, Path(folder), dict(os.environ), Path.cwd(), before, function, args)
        ranks = [CONTEXT.Process(target=_rank, args=(rank, *shared)) for rank in range(world_size)]
        for process in ranks:
            process.start()
        end = time.monotonic() + deadline
        try:
            while running := [process for process in ranks if process.is_alive()]:
                ended = wait([p.sentinel for p in running], max(0, end - time.monotonic()))
                assert ended, f"{len(running)} of {world_size} ranks still ran after {deadline} s"
        finally:
            for process in ranks:
                process.kill()
                process.join()
        reports = [Path(folder, f"{rank}.pickle") for rank in range(world_size)]
        return [
            Outcome(process.exitcode, **(pickle.loads(path.read_bytes()) if path.exists() else {}))
            for process, path in zip(ranks, reports, strict=True)
        ]


def _rank(rank, world_size, folder, environment, cwd, before, function, args):
    import torch
    import torch.distributed as dist

    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.chdir(cwd)
    torch.set_num_threads(1)
    if sys.platform == "linux":
        # Gloo's socket thread spins on a lock. With more ranks than cores, it must not preempt
        # the thread that holds that lock.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        if before:
            before()
        if world_size > 1:
            store = f"file://{folder}/store"
            dist.init_process_group("gloo", store, rank=rank, world_size=world_size)
        report = {"value": function(*args)}
    except BaseException as error:
        report = {"error": error, "trace": traceback.format_exc()}
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(report))
    sys.stdout.flush()
    # Exit at once: a failed rank's peers are waiting in a collective until its sockets close.
    os._exit(int("error" in report))
