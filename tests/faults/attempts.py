"""One start of a trainer or of its scorer, in processes of their own, perhaps with a fault."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from heldout.checkpointing import folders
from heldout.trainer.errors import USER_ERRORS, describe
from heldout.trainer.recipe.of_run import recipe_to_score
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.score import score_run
from heldout.trainer.tracking import following
from heldout.trainer.tracking.scores import read_scores
from heldout.trainer.training.step import Stepper
from tests.disks import Disk
from tests.faults.points import SCORER_PHASES, TRAINER_PHASES, Point, acting_at, counting
from tests.ranks import CONTEXT, try_ranks
from tests.runs import train

DEADLINE_SECONDS = 300  # only a hang takes this long, even on a busy machine
POLL_SECONDS = 0.05
WAITS_FOR_SCORER_AT = 3  # a tiny run could otherwise be over before its scorer had begun


@dataclass(frozen=True)
class Fault:
    """A kind that damages files is a kill here. The damage is done once every rank has ended."""

    kind: str
    point: Point
    on_all_ranks: bool = False  # for a hangup
    bytes_left: int = 0  # for a full disk


@dataclass(eq=False)
class Ending:
    """How one process ended."""

    killed: bool = False
    message: str | None = None  # the error that the command line would print
    trace: str | None = None  # of any error, shown to users or not
    steps: int = 0  # the updates that it began
    steps_at_fault: int | None = None  # None if it did not come to the fault's point
    lines: dict | None = None  # of each call of each phase, if they were counted


@dataclass(frozen=True)
class Attempt:
    values: dict
    ranks: int
    notes: Path  # a new folder, not on `disk`, for what the processes print and report
    fault: Fault | None = None
    disk: Disk | None = None
    counts_lines: bool = False

    def train(self, scorer_pid=None):
        """Returns each rank's `Ending`."""
        self.notes.mkdir(parents=True)
        options = {"deadline": DEADLINE_SECONDS} | (
            {"before": self.disk.enter} if self.disk else {}
        )
        outcomes = try_ranks(self.ranks, _train, self, scorer_pid, **options)
        return [_ending(outcome.exit_code, outcome.value, outcome.trace) for outcome in outcomes]


class Follower:
    """Does what `heldout score --follow` does, through any number of the trainer's attempts."""

    def __init__(self, attempt):
        attempt.notes.mkdir(parents=True)
        self._notes = attempt.notes
        self._process = CONTEXT.Process(target=_follow, args=(attempt, dict(os.environ)))
        self._process.start()
        self.pid = self._process.pid

    def finish(self):
        """Tells it that no trainer is coming back. Returns its `Ending`."""
        (self._notes / "over").touch()
        self._process.join(DEADLINE_SECONDS)
        assert not self._process.is_alive(), "the scorer did not end"
        code = self._process.exitcode
        return _ending(code, code or pickle.loads((self._notes / "ending").read_bytes()))

    def kill(self):
        self._process.kill()
        self._process.join()


def assert_no_error(endings):
    for ending in endings:
        assert not (ending.killed or ending.trace), ending.trace or "a process was killed"


def _ending(exit_code, ending, trace=""):
    assert exit_code in (0, -signal.SIGKILL), f"a process ended with status {exit_code} {trace}"
    return Ending(killed=True) if exit_code else ending


def _train(attempt, scorer_pid):
    ending, step, pids = Ending(), Stepper.step, [os.getpid()] * attempt.ranks
    if attempt.ranks > 1:
        dist.all_gather_object(pids, os.getpid())

    def counted_step(stepper, state):
        if scorer_pid and state.step == WAITS_FOR_SCORER_AT:
            _until(partial(_has_caught_up, Path(attempt.values["run_dir"]), scorer_pid))
        ending.steps += 1
        return step(stepper, state)

    with patch.object(Stepper, "step", counted_step):
        work = partial(train, attempt.values)
        return _run(attempt, work, TRAINER_PHASES, int(os.environ["RANK"]), pids, ending)


def _has_caught_up(run_dir, scorer_pid):
    saved = folders.committed(run_dir / "checkpoints")
    scored = {record["step"] for record in read_scores(run_dir)}
    return folders.step_of(saved[0]) in scored or not Path(f"/proc/{scorer_pid}").exists()


def _follow(attempt, environment):
    if attempt.disk:
        attempt.disk.enter()
    os.environ.update(environment)
    run_dir, is_over = Path(attempt.values["run_dir"]), (attempt.notes / "over").exists
    has_saved = partial(folders.committed, run_dir / "checkpoints")

    def stop_waiting_for_a_restart():
        _until(is_over)
        following.RESTART_SECONDS = 0

    def work():
        _until(lambda: is_over() or has_saved())
        if has_saved():
            load_recipe = partial(recipe_to_score, run_dir, [])
            score_run(run_dir, load_recipe, UserParts(), lambda records: None, follow=True)

    following.POLL_SECONDS, following.RESTART_SECONDS = POLL_SECONDS, DEADLINE_SECONDS
    threading.Thread(target=stop_waiting_for_a_restart, daemon=True).start()
    ending = _run(attempt, work, SCORER_PHASES, 0, [os.getpid()], Ending())
    (attempt.notes / "ending").write_bytes(pickle.dumps(ending))
    sys.stdout.flush()
    os._exit(0)


def _run(attempt, work, phases, rank, pids, ending):
    with (attempt.notes / f"rank-{rank}.txt").open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup it would be ignored
    fault = attempt.fault

    def act():
        ending.steps_at_fault = ending.steps
        if fault.kind == "full disk":
            attempt.disk.fill(leave=fault.bytes_left)
        elif fault.kind == "hangup":
            for pid in pids if fault.on_all_ranks else [os.getpid()]:
                os.kill(pid, signal.SIGHUP)
        else:
            os.kill(os.getpid(), signal.SIGKILL)

    with ExitStack() as stack:
        if fault and fault.point.rank == rank:
            stack.enter_context(acting_at(fault.point, act))
        if attempt.counts_lines:
            ending.lines = stack.enter_context(counting(phases))
        try:
            work()
        except Exception as error:
            ending.trace = traceback.format_exc()
            ending.message = describe(error) if isinstance(error, (*USER_ERRORS, OSError)) else None
            print(ending.trace)
    return ending


def _until(condition):
    """Whoever started this process keeps the deadline."""
    while not condition():
        time.sleep(POLL_SECONDS)
