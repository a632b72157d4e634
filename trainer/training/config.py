"""The `training` and `optimizer` sections."""

from typing import Literal, Self

from pydantic import model_validator

from ...data.schema import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Proportion,
    Section,
)
from ..engine.config import BatchConfig

Precision = Literal["bf16", "fp32", "float64"]
Recompute = Literal["none", "selective", "full"]


class ProfileConfig(Section):
    start: PositiveInt = 3
    """The first step to trace."""
    steps: PositiveInt = 2
    """How many steps to trace."""


class TrainingConfig(BatchConfig):
    train_iters: PositiveInt | None = None
    """Updates in the run. Only a run on your own loader may leave it out, to make one pass."""
    precision: Literal["auto"] | Precision = "auto"
    """`auto` is bf16 from compute capability 8.0, else fp32. bf16 keeps fp32 weights and sums."""
    compile: Literal["auto"] | bool = "auto"
    """Compile each block and the loss. `auto` is on for a GPU that Triton supports."""
    activation_checkpointing: Recompute | bool = "none"
    """Recompute each block (`full` or true), or all but its matmuls and attention (`selective`)."""
    log_interval: PositiveInt = 1
    """Steps between training records. Only at these does the native decoder wait for a GPU."""
    exit_interval: PositiveInt | None = None
    """Save and exit at each multiple of this step."""
    exit_duration_in_mins: PositiveFloat | None = None
    """Save and exit this long after the job started."""
    profile: ProfileConfig | None = None
    """Write a `torch.profiler` trace of some steps to `run_dir/profile/`."""

    @property
    def recompute(self) -> Recompute:
        setting = self.activation_checkpointing
        return ("full" if setting else "none") if isinstance(setting, bool) else setting


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 3e-4
    """AdamW's peak learning rate."""
    min_lr: NonNegativeFloat = 0.0
    """The rate that a decaying schedule heads for."""
    betas: tuple[Proportion, Proportion] = (0.9, 0.95)
    """AdamW's betas."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.1
    """Applied to matrices and embeddings, not to norms and biases."""
    grad_clip: NonNegativeFloat | None = 1.0
    """The largest gradient norm. 0 or null turns clipping off."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """What follows the warm-up. `wsd` holds the peak, then decays linearly."""
    warmup_iters: NonNegativeInt = 0
    """Steps over which the rate rises linearly to its peak."""
    decay_iters: PositiveInt | None = None
    """The length of `wsd`'s decay. By default a fifth of `train_iters`."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.decay_iters and self.schedule != "wsd":
            raise ValueError(f"decay_iters is for schedule: wsd, not {self.schedule}")
        if self.min_lr and self.schedule == "constant":
            raise ValueError("min_lr has no effect with schedule: constant; remove one of them")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr})")
        return self
