"""Picks a line of heldout's source at random, and acts when a process reaches it."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from heldout.checkpointing.store import CheckpointStore
from heldout.trainer.setup import parts, run
from heldout.trainer.setup.score_book import ScoreBook
from heldout.trainer.setup.weight_scorer import WeightScorer
from heldout.trainer.tracking.journal import Journal
from heldout.trainer.training.step import Stepper
from heldout.trainer.validation.rounds import Validator

# A phase is the calls of one function. Only the lines of the package that is named are counted.
TRAINER_PHASES = {
    "caching": (parts, "plan_job", "heldout.data.tokens."),
    "resuming": (run, "open_log", "heldout."),
    "training": (Stepper, "step", "heldout."),
    "validation": (Validator, "round", "heldout."),
    "saving": (CheckpointStore, "_write", "heldout."),
    "logging": (Journal, "write", "heldout."),
}
SCORER_PHASES = {
    "scoring": (WeightScorer, "score", "heldout."),
    "storing scores": (ScoreBook, "store", "heldout."),
}
_FIRST_RANK_ONLY = ("caching", "resuming", "logging", *SCORER_PHASES)


@dataclass(frozen=True)
class Point:
    """This line of this call of a phase, or the call's end if it is shorter."""

    phase: str
    rank: int
    call: int
    line: int


def draw_point(rng, phase, lines, calls=slice(None)):
    """Every line of `calls` is as likely. `lines` is what `counting` gave on each rank."""
    rank = 0 if phase in _FIRST_RANK_ONLY else rng.randrange(len(lines))
    counts = lines[rank][phase]
    [call] = rng.choices(range(len(counts))[calls], weights=counts[calls])
    return Point(phase, rank, call, rng.randrange(counts[call]))


@contextmanager
def counting(phases):
    """Yields, for each phase, a list that gets the number of lines that each of its calls ran."""
    lines = {phase: [] for phase in phases}

    def counted(counts, function, package):
        def call(*args, **options):
            def count():
                counts[-1] += 1

            counts.append(0)
            with _tracing(package, count):
                return function(*args, **options)

        return call

    with ExitStack() as stack:
        for phase, (owner, name, package) in phases.items():
            wrapper = counted(lines[phase], getattr(owner, name), package)
            stack.enter_context(patch.object(owner, name, wrapper))
        yield lines


def acting_at(point, act):
    """Returns a context in which this process calls `act` once, if it comes to `point`."""
    owner, name, package = (TRAINER_PHASES | SCORER_PHASES)[point.phase]
    function, calls, lines = getattr(owner, name), 0, 0

    def on_line():
        nonlocal lines
        lines += 1
        if lines == point.line + 1:
            sys.settrace(None)
            act()

    def call(*args, **options):
        nonlocal calls
        calls += 1
        if calls != point.call + 1:
            return function(*args, **options)
        with _tracing(package, on_line):
            result = function(*args, **options)
        if lines <= point.line:
            act()
        return result

    return patch.object(owner, name, call)


@contextmanager
def _tracing(package, on_line):
    def in_frame(frame, event, argument):
        if event == "line":
            on_line()
        return in_frame

    def on_call(frame, event, argument):
        return in_frame if frame.f_globals.get("__name__", "").startswith(package) else None

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)
