"""Making something happen at a chosen point of a run, and reading what the run then said."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from heldout.trainer.training.step import Stepper
from tests.runs import train


def my_rank():
    return int(os.environ.get("RANK", 0))


@contextmanager
def before_step(number, action, rank=0):
    step = Stepper.step

    def preceded(stepper, state):
        if state.step + 1 == number and my_rank() == rank:
            action(stepper)
        return step(stepper, state)

    with patch.object(Stepper, "step", preceded):
        yield


def train_signalled(values, step, number=signal.SIGKILL, rank=0):
    with before_step(step, lambda _: signal.raise_signal(number), rank):
        train(values)


def folders(values):
    return sorted(path.name for path in Path(values["run_dir"], "checkpoints").iterdir())


def saved_steps(values):
    return [int(name.removeprefix("step-")) for name in folders(values)]


def said(capsys):
    return " ".join("".join(capsys.readouterr()).split())
