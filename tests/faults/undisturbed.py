"""The runs that rounds are compared with. Each is trained once, and counts the lines it runs."""

import pickle
import shutil
from dataclasses import dataclass, replace

from filelock import FileLock

from tests.faults.attempts import Attempt, Fault, Follower, assert_no_error
from tests.faults.points import Point
from tests.faults.recipes import LAYOUTS, recipe
from tests.runs import state


@dataclass(frozen=True)
class Undisturbed:
    values: dict
    ranks: int
    lines: list  # for each rank, of each call of each phase; rank 0's include the scorer's

    @property
    def is_followed(self):
        return "scoring" in self.lines[0]


def undisturbed(folder, run, layout):
    found = _once(folder / f"{run}-{layout}", _train, run, layout)
    found.lines[0]["resuming"] = _once(folder / "resume", _lines_of_a_resume)
    return found


def _once(home, make, *args):
    """The first process to ask calls `make`, and the others read its result."""
    result = home / "result.pickle"
    with FileLock(f"{home}.lock"):
        if not result.exists():
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
            result.write_bytes(pickle.dumps(make(home, *args)))
    return pickle.loads(result.read_bytes())


def _train(home, run, layout):
    values, ranks = recipe(home, run, layout), LAYOUTS[layout][0]
    endings = Attempt(values, ranks, home / "trainer", counts_lines=True).train()
    assert_no_error(endings)
    lines = [ending.lines for ending in endings]
    if run == "followed":
        scorer = Follower(Attempt(values, 1, home / "scorer", counts_lines=True)).finish()
        assert_no_error([scorer])
        lines[0] |= scorer.lines
    assert run != "steered" or len(state(values)["blend"]) > 3
    return Undisturbed(values, ranks, lines)


def _lines_of_a_resume(home):
    """A new run has no records to undo, so it passes through far fewer of these lines."""
    kill = Fault("kill", Point("saving", 0, 2, 0))
    killed = Attempt(recipe(home, "plain", "one"), 1, home / "killed", kill)
    killed.train()
    [ending] = replace(killed, notes=home / "resumed", fault=None, counts_lines=True).train()
    assert_no_error([ending])
    return ending.lines["resuming"]
