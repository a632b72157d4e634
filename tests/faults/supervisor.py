"""Starts one run again and again, as a user would, and checks how each attempt ends."""

import shutil
from pathlib import Path

from heldout.checkpointing import folders
from heldout.trainer.tracking.status import read_status
from tests.faults.attempts import Attempt, Follower, assert_no_error
from tests.faults.damage import DAMAGES
from tests.faults.points import SCORER_PHASES
from tests.runs import records, state


class Supervisor:
    def __init__(self, values, expected, notes, disk):
        self._values, self._expected, self._notes, self._disk = values, expected, notes, disk
        self._home = Path(values["run_dir"]).parent
        seen = disk.seen(self._home) if disk else self._home
        self._run_dir, self._cache = seen / "run", seen / "cache"
        self._attempts, self._follower = 0, None

    def disturb(self, fault, rng):
        """Returns what the fault did, or None if the run had no such work left, or no such file."""
        trainers, scorer = self._attempt(fault)
        struck = [scorer] if fault.point.phase in SCORER_PHASES else trainers
        target, endings = struck[fault.point.rank], [*trainers, *filter(None, [scorer])]
        if fault.kind == "full disk":
            self._disk.free()
            outcome = self._check_full_disk(endings)
            return None if target.steps_at_fault is None else outcome
        assert_no_error([e for e in endings if not (target.killed and e in struck)])
        if fault.kind == "hangup" and target.steps_at_fault is not None:
            return "stopped" if target is scorer else self._check_hangup(target)
        if not target.killed or fault.kind == "kill":
            return "killed" if target.killed else None
        effect = DAMAGES[fault.kind](rng, self._run_dir, self._cache)
        saved = folders.committed(self._run_dir / "checkpoints")
        if fault.kind == "damaged checkpoint" and len(saved) == 1:
            self._start_again_without(saved[0])
        return effect

    def finish(self):
        trainers, scorer = self._attempt(None)
        assert_no_error([*trainers, *filter(None, [scorer])])

    def close(self):
        if self._follower:
            self._follower.kill()

    def _attempt(self, fault):
        """Returns how each rank of the trainer ended, and how the scorer did if it has."""
        on_scorer = fault is not None and fault.point.phase in SCORER_PHASES
        if self._expected.is_followed and not self._follower:
            self._follower = Follower(self._next("scorer", fault if on_scorer else None))
        attempt = self._next("trainer", None if on_scorer else fault)
        trainers, scorer = attempt.train(self._follower and self._follower.pid), None
        # The scorer stays up while its trainer is stopped and started again.
        if self._follower and (on_scorer or not fault or fault.kind not in ("kill", "hangup")):
            scorer, self._follower = self._follower.finish(), None
        return trainers, scorer

    def _next(self, name, fault):
        self._attempts += 1
        notes = self._notes / f"{self._attempts}-{name}"
        return Attempt(self._values, self._expected.ranks, notes, fault, self._disk)

    def _check_full_disk(self, endings):
        """Every process must have finished, or ended with an error that says where and why."""
        failed = [ending for ending in endings if ending.trace]
        assert not any(ending.killed for ending in endings)
        for ending in failed:
            message = ending.message or ""
            assert str(self._home) in message and "no space left" in message.lower(), ending.trace
        if not failed:
            return "finished"
        return failed[0].message.replace(f"{self._home}/", "").partition(";")[0]

    def _check_hangup(self, target):
        """The run must have saved all its work, with at most one more update."""
        run = {"run_dir": self._run_dir}
        step, status = state(run)["step"], read_status(self._run_dir)
        assert target.steps <= target.steps_at_fault + 1
        assert step == max((record["step"] for record in records(run)), default=0)
        is_last = step == self._values["training"]["train_iters"]
        assert "SIGHUP" in status.reason or (is_last and status.state == "finished"), status
        return f"{status.state} at step {step}"

    def _start_again_without(self, only_checkpoint):
        """With no whole checkpoint the trainer must refuse, until the user has removed it."""
        for ending in self._next("trainer", None).train():
            assert only_checkpoint.name in (ending.message or ""), ending
        shutil.rmtree(only_checkpoint.parent)
