"""Turns a run's length in epochs or tokens into a count of steps."""

import math
from fractions import Fraction

from ...data.rows.blend import TrainingRows
from ..state import TrainState
from .config import TrainingConfig


def steps_of_run(
    config: TrainingConfig,
    rows: TrainingRows | None,
    seq_len: int,
    global_batch_size: int,
    state: TrainState,
) -> int | None:
    """Returns the run's last step, which is the first to reach the length that was asked for.

    It is counted on from `state`, because a resume may change the global batch.
    """
    if config.train_tokens:
        samples = Fraction(config.train_tokens, seq_len)
    elif (epochs := config.epochs) and rows:
        each = epochs if isinstance(epochs, dict) else dict.fromkeys(rows.names, epochs)
        samples = max(Fraction(str(n)) * rows.rows_in_epoch(name) for name, n in each.items())
    else:
        return config.train_iters
    return state.step + math.ceil((samples - state.consumed_train_samples) / global_batch_size)
