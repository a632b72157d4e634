"""The recipe's `checkpoint` section."""

from typing import Literal

from ...data.schema import Name, PositiveInt, Section, UserPath


class CheckpointConfig(Section):
    save_interval: PositiveInt | None = None
    """Steps between checkpoints. One is also written after the baseline and at every clean stop."""
    keep_last: PositiveInt | None = 3
    """How many of the newest checkpoints to keep. null keeps all."""
    keep_every: PositiveInt | None = None
    """Save step 0 and each multiple of this number, and never delete those checkpoints."""
    async_save: Literal["auto"] | bool = "auto"
    """Write in the background. `auto` is on for a GPU."""
    keep_best: Name | None = None
    """A validation set, task or group. The step where it is at its best is saved and kept."""
    finetune_from: UserPath | None = None
    """A checkpoint or run folder whose weights, and nothing else, start this run."""
    branch_from: UserPath | None = None
    """A checkpoint or run folder that this run continues, with its optimizer, data and history."""
