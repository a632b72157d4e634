"""The recipe's `training` section."""

from typing import Literal

from ...data.schema import PositiveFloat, PositiveInt, Section
from ..engine.config import BatchConfig
from ..parallel.config import Recompute

Precision = Literal["bf16", "fp32", "float64"]


class ProfileConfig(Section):
    start: PositiveInt = 3
    """The first step to trace."""
    steps: PositiveInt = 2
    """How many steps to trace."""


class TrainingConfig(BatchConfig):
    train_iters: PositiveInt | None = None
    """Updates in the run. Optional only with your own loader, which then runs for one epoch."""
    precision: Literal["auto"] | Precision = "auto"
    """`auto` is bf16 from compute capability 8.0, else fp32. bf16 keeps fp32 weights and sums."""
    compile: Literal["auto"] | bool = "auto"
    """Compile each block and the loss. `auto` is on for a GPU that Triton supports."""
    activation_checkpointing: Recompute | bool = "none"
    """Recompute each block (`full` or true), or all but its matmuls and attention (`selective`)."""
    log_interval: PositiveInt = 1
    """Steps between training records. The native decoder waits for the GPU only at these steps."""
    exit_interval: PositiveInt | None = None
    """Save and exit whenever the step is a multiple of this number."""
    exit_duration_in_mins: PositiveFloat | None = None
    """Save and exit this long after the job started."""
    profile: ProfileConfig | None = None
    """Write a `torch.profiler` trace of some steps to `run_dir/profile/`."""

    @property
    def recompute(self) -> Recompute:
        setting = self.activation_checkpointing
        return ("full" if setting else "none") if isinstance(setting, bool) else setting
