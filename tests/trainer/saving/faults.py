"""Kills real runs at random lines of heldout's source, and checks that they lose nothing."""

import os
import random
import signal
import sys
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import torch

from heldout.checkpointing.store import CheckpointStore
from heldout.trainer.setup import run
from heldout.trainer.tracking.journal import Journal
from heldout.trainer.training.step import Stepper
from heldout.trainer.validation.documents import DocumentStore
from heldout.trainer.validation.rounds import Validator
from tests.ranks import run_ranks, try_ranks
from tests.runs import (
    assert_same_run,
    changed,
    records,
    state,
    tensors,
    texts,
    tiny,
    train,
    write_texts,
)

PHASES = {
    "training": (Stepper, "step"),
    "validation": (Validator, "round"),
    "saving": (CheckpointStore, "_write"),
    "logging": (Journal, "write"),
    "resuming": (run, "open_log"),
}
FIRST_KILLS = ["training", "validation", "saving", "logging"]
LAYOUTS = {"one": (1, {}), "fsdp": (2, {}), "tp": (2, {"tp": 2}), "pp": (2, {"pp": 2})}
ROUNDS_OF_A_KIND = 4  # plain and steered runs take turns, and each is killed in every phase
TURNS = ["one", "fsdp", "one", "tp", "pp"]  # five against four phases, so every pair comes up


@dataclass(frozen=True)
class Kill:
    """At this line of this call of a phase, or at the call's end if it is shorter."""

    phase: str
    rank: int
    call: int
    line: int


def _train_traced(values, kill):
    """Returns how many lines each call of each phase ran, unless `kill` ends the process."""
    lines = {phase: [] for phase in PHASES}

    def traced(phase, function):
        def call(*args):
            here = phase, int(os.environ["RANK"]), len(lines[phase])
            doomed = kill is not None and (kill.phase, kill.rank, kill.call) == here
            lines[phase].append(0)

            def trace(frame, event, argument):
                if not frame.f_globals.get("__name__", "").startswith("heldout."):
                    return None
                lines[phase][-1] += event == "line"
                if doomed and lines[phase][-1] > kill.line:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace

            sys.settrace(trace if doomed or kill is None else None)
            try:
                result = function(*args)
            finally:
                sys.settrace(None)
            if doomed:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    with ExitStack() as stack:
        for phase, (owner, name) in PHASES.items():
            stack.enter_context(patch.object(owner, name, traced(phase, getattr(owner, name))))
        _train_quietly(values)
    return lines


def _train_quietly(values):
    with redirect_stdout(StringIO()):
        train(values)


class Faults:
    """Keeps each layout's undisturbed run, for all rounds to compare with."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._undisturbed = {}
        self._values = changed(
            tiny(folder),
            data={"cache_dir": str(self._folder / "cache")},
            training={"train_iters": 5, "global_batch_size": 4, "micro_batch_size": 2},
            validation={"eval_iters": 2, "eval_micro_batch_size": 2, "groups": {"all": ["a", "b"]}},
            checkpoint={"save_interval": 2, "keep_last": 2},
        )

        self._steered = _steered(self._values, self._folder)

    def round(self, seed):
        """Kills a run once or twice and lets it finish. Returns the layout and the kills."""
        rng, layout = random.Random(seed), TURNS[seed % len(TURNS)]
        ranks, steered = LAYOUTS[layout][0], bool(seed // ROUNDS_OF_A_KIND % 2)
        expected, lines = self._reference(layout, steered)
        background = {"async_save": rng.random() < 0.5}
        values = changed(expected, run_dir=self._folder / f"round-{seed}", checkpoint=background)

        kills = [_draw(rng, FIRST_KILLS[seed % len(FIRST_KILLS)], lines, first_call=False)]
        if rng.random() < 0.5:
            kills.append(_draw(rng, rng.choice(list(PHASES)), lines, first_call=True))
        landed = []
        for kill in kills:
            outcomes = try_ranks(ranks, _train_traced, values, kill, deadline=120)
            if outcomes[kill.rank].exit_code == -signal.SIGKILL:
                landed.append(kill)
            else:  # a resume may have no such work left
                assert landed and not any(o.exit_code for o in outcomes), (kill, outcomes)
        run_ranks(ranks, _train_quietly, values)
        _assert_nothing_lost(values, expected)
        return layout + " steered" * steered, landed

    def _reference(self, layout, steered):
        if (name := layout + "-steered" * steered) not in self._undisturbed:
            ranks, parallelism = LAYOUTS[layout]
            values = self._steered if steered else self._values
            values = changed(values, run_dir=self._folder / name, parallelism=parallelism)
            self._undisturbed[name] = values, run_ranks(ranks, _train_traced, values, None)
            assert not steered or len(state(values)["blend"]) > 3
        return self._undisturbed[name]


def _steered(values, folder):
    """The same run with a steered source, a scheduled one, and `skip_spikes`."""
    weights = {"train": 1, "replay": 0.1, "late": {0: 0, 4: 1}}
    paths = {
        "train": values["data"]["train"],
        "replay": write_texts(folder / "replay.jsonl", ["xyz" * n for n in range(1, 9)]),
        "late": write_texts(folder / "late.jsonl", texts(9, seed="late")),
    }
    kept = write_texts(folder / "kept.jsonl", ["zyx" * n for n in range(1, 4)])
    kept = {"path": kept, "eval_iters": None, "max_regression": 0, "protected_by": "replay"}
    return changed(
        values,
        data={"train": {name: {"path": paths[name], "weight": w} for name, w in weights.items()}},
        training={"train_iters": 7, "skip_spikes": True},
        validation={"sets": values["validation"]["sets"] | {"kept": kept}},
    )


def _draw(rng, phase, lines, first_call):
    rank = 0 if phase in ("logging", "resuming") else rng.randrange(len(lines))
    counts = lines[rank][phase]
    call = 0 if first_call else rng.choices(range(len(counts)), weights=counts)[0]
    return Kill(phase, rank, call, rng.randrange(counts[call]))


def _assert_nothing_lost(values, expected):
    points = Counter((r["kind"], r["step"], r.get("set")) for r in records(values))
    assert set(points.values()) == {1}
    assert_same_run(values, expected)
    assert state(values) == state(expected)
    moments = [tensors(each, "optimizer.") for each in (values, expected)]
    torch.testing.assert_close(*moments, rtol=0, atol=0)
    assert _document_scores(values) == _document_scores(expected)


def _document_scores(values):
    store = DocumentStore(Path(values["run_dir"]))
    return {
        (step, name): (scored.scores.document.tolist(), scored.scores.nats.tolist())
        for step in range(values["training"]["train_iters"] + 1)
        for name, scored in store.read("validation", step).items()
    }
