"""Turns a run's length in epochs or tokens into a count of steps."""

import math
from fractions import Fraction

from ...data.rows.blend import TrainingRows
from ...data.schema import MAX_COUNT
from ..errors import RunError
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
        samples = max(_rows_for_epochs(rows, name, count) for name, count in each.items())
    else:
        return config.train_iters
    steps = state.step + math.ceil((samples - state.consumed_train_samples) / global_batch_size)
    if steps > MAX_COUNT:
        raise RunError(f"training.{config.length_key}: is over the limit of {MAX_COUNT:,} steps")
    return steps


def _rows_for_epochs(rows: TrainingRows, name: str, epochs: float) -> Fraction:
    if (count := rows.rows_for_epochs(name, Fraction(str(epochs)))) is None:
        raise RunError(
            f"training.epochs: the weight of {name} is 0 for good before it has {epochs:g} "
            "epoch(s); count another source's epochs, or use train_iters"
        )
    return count
