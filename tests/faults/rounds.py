"""A round starts a run, disturbs it once or twice, lets it finish, and compares the result.

The seed fixes the kind of run, its layout and its faults. Only the timing of threads and of a
scorer differs between two plays of a round.
"""

import random
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tests.disks import small_disk
from tests.faults.attempts import Fault
from tests.faults.comparison import assert_nothing_lost
from tests.faults.damage import DAMAGES
from tests.faults.points import SCORER_PHASES, draw_point
from tests.faults.recipes import RUNS
from tests.faults.supervisor import Supervisor
from tests.faults.undisturbed import undisturbed
from tests.runs import changed

FAULTS = ["kill", "hangup", "full disk", *DAMAGES]
# The first seven seeds have every run and every fault. The lengths of the turns, 20 and 11, have no
# common factor, so every pair of the two comes up in 220 seeds. Costly runs have fewer turns.
RUN_TURNS = [*RUNS, *["plain", "steered", "lora"] * 3, "plain", "tasks", "tasks", "followed"]
FAULT_TURNS = [*FAULTS, "kill", "hangup", "full disk", "kill"]
LOOP_PHASES = ["training", "validation", "saving", "logging"]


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
        expected = undisturbed(self.folder, self.run, self.layout)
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
            supervisor = Supervisor(values, expected, self.files, disk)
            stack.callback(supervisor.close)
            for fault in faults:
                if effect := supervisor.disturb(fault, self._rng):
                    self.landed.append((fault, effect))
            supervisor.finish()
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
