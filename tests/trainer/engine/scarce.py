"""Ranks that run out of memory on demand. As a program: the command line, with rank 1 short."""

import math
import os
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch

from heldout.trainer.cli import main
from heldout.trainer.engine.forward import ModelWithLoss
from heldout.trainer.training.step import Stepper


@dataclass
class Limit:
    """The most rows that fit. With `from_step` the search cannot see it coming."""

    training: float = math.inf
    validation: float = math.inf
    rank: int = 0
    from_step: int = 0

    @contextmanager
    def applied(self):
        """Yields a list of the sizes that failed."""
        forward, step, failed, now = ModelWithLoss.forward, Stepper.step, [], 0

        def limited_forward(stage, x):
            output = forward(stage, x)
            most = self.training if torch.is_grad_enabled() else self.validation
            here = int(os.environ.get("RANK", 0)) == self.rank
            if here and now >= self.from_step and len(x) > most:
                failed.append(len(x))
                raise torch.OutOfMemoryError("injected")
            return output

        def counted_step(stepper, state):
            nonlocal now
            now = state.step + 1
            return step(stepper, state)

        with (
            patch.object(ModelWithLoss, "forward", limited_forward),
            patch.object(Stepper, "step", counted_step),
        ):
            yield failed


if __name__ == "__main__":
    with Limit(training=4, rank=1, from_step=3).applied():
        main()
