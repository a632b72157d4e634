"""A round starts a run, disturbs it once or twice, lets it finish, and compares the result.

The seed fixes the kind of run, its layout and its faults. Only the timing of threads and of a
scorer differs between two plays of a round.
"""

import pickle
import random
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from heldout.checkpointing import folders
from heldout.trainer.tracking.status import read_status
from tests.disks import small_disk
from tests.faults.attempts import Attempt, Fault, Follower
from tests.faults.comparison import assert_nothing_lost
from tests.faults.damage import DAMAGES
from tests.faults.points import SCORER_PHASES, draw_point
from tests.faults.recipes import LAYOUTS, RUNS
from tests.runs import changed, records, state

FAULTS = ["kill", "hangup", "full disk", *DAMAGES]
# The first seven seeds have every run and every fault. The lengths of the turns, 20 and 11, have no
# common factor, so every pair of the two comes up in 220 seeds. Costly runs have fewer turns.
RUN_TURNS = [*RUNS, *["plain", "steered", "lora"] * 3, "plain", "tasks", "tasks", "followed"]
FAULT_TURNS = [*FAULTS, "kill", "hangup", "full disk", "kill"]
LOOP_PHASES = ["training", "validation", "saving", "logging"]


@dataclass(frozen=True)
class Undisturbed:
    values: dict
    ranks: int
    lines: list  # for each rank, of each call of each phase; rank 0's include the scorer's

    @property
    def is_followed(self):
        return "scoring" in self.lines[0]


@dataclass
class Round:
    """`folder` holds the undisturbed runs, which rounds in several processes may share."""

    folder: Path
    seed: int
    landed: list = field(default_factory=list)  # each fault that struck, and what it did

    def __post_init__(self):
        self._rng = random.Random(self.seed)
        self.run = RUN_TURNS[self.seed % len(RUN_TURNS)]
        self.layout = self._rng.choice(RUNS[self.run][1])
        self.first_fault = FAULT_TURNS[self.seed % len(FAULT_TURNS)]
        self.files = self.folder / f"round-{self.seed}"

    def play(self):
        """Raises if the run loses anything, or answers a fault wrongly."""
        expected = _undisturbed(self.folder, self.run, self.layout)
        faults = self._draw_faults(expected)
        own = self.files / "own"
        values = changed(
            expected.values,
            run_dir=own / "run",
            data={"cache_dir": str(own / "cache")},
            checkpoint={"async_save": self._rng.random() < 0.5},
        )
        with ExitStack() as stack:
            disk = None
            if any(fault.kind == "full disk" for fault in faults):
                disk = stack.enter_context(small_disk(own))
                stack.callback(shutil.copytree, disk.seen(own), own, dirs_exist_ok=True)
            job = _Job(values, expected, self.files, disk)
            stack.callback(job.close)
            for fault in faults:
                if effect := job.disturb(fault, self._rng):
                    self.landed.append((fault, effect))
            job.finish()
        assert self.landed, f"none of {faults} landed"
        assert_nothing_lost(own / "run", Path(expected.values["run_dir"]))

    def _draw_faults(self, expected):
        rng, faults = self._rng, []
        kinds = [self.first_fault] + [rng.choice(FAULT_TURNS)] * (rng.random() < 0.4)
        for kind in kinds:
            needs_files = kind in DAMAGES
            phases = [*LOOP_PHASES]
            if kind != "hangup":  # before the loop nothing is unsaved, and a hangup only kills
                phases += ["resuming"] * 2 if faults else ["caching"] * (not needs_files)
            if expected.is_followed and not faults and not needs_files and rng.random() < 0.6:
                phases = list(SCORER_PHASES)
            phase = rng.choice(phases)
            if faults:  # the resumed run has less to do, so aim at its start
                calls = slice(1)
            else:
                calls = slice(len(expected.lines[0][phase]) // 2 * needs_files, None)
            point = draw_point(rng, phase, expected.lines, calls)
            faults.append(Fault(kind, point, rng.random() < 0.5, 4096 * rng.choice([0, 0, 1, 5])))
        return faults


class _Job:
    """Starts one run again and again, as a user would, and checks how each attempt ends."""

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
            return self._check_full_disk(endings)
        _assert_no_error([e for e in endings if not (target.killed and e in struck)])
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
        _assert_no_error([*trainers, *filter(None, [scorer])])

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
        return failed[0].message.replace(f"{self._home}/", "") if failed else None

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


def _assert_no_error(endings):
    for ending in endings:
        assert not (ending.killed or ending.trace), ending.trace or "a process was killed"


def _undisturbed(folder, run, layout):
    """Trains it on first use, and counts the lines that it runs."""
    home = folder / f"{run}-{layout}"
    done = home / "undisturbed.pickle"
    with FileLock(folder / f"{home.name}.lock"):
        if not done.exists():
            shutil.rmtree(home, ignore_errors=True)
            done.write_bytes(pickle.dumps(_train_undisturbed(home, run, layout)))
    return pickle.loads(done.read_bytes())


def _train_undisturbed(home, run, layout):
    ranks, parallelism = LAYOUTS[layout]
    home.mkdir()
    values = changed(
        RUNS[run][0](home), parallelism=parallelism, data={"cache_dir": str(home / "cache")}
    )
    endings = Attempt(values, ranks, home / "trainer", counts_lines=True).train()
    _assert_no_error(endings)
    lines = [ending.lines for ending in endings]
    if run == "followed":
        scorer = Follower(Attempt(values, 1, home / "scorer", counts_lines=True)).finish()
        _assert_no_error([scorer])
        lines[0] |= scorer.lines
    assert run != "steered" or len(state(values)["blend"]) > 3
    return Undisturbed(values, ranks, lines)
