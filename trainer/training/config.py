"""The recipe's `training` section."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ...data.schema import (
    MAX_COUNT,
    Count,
    Name,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Section,
)
from ..engine.config import BatchConfig, SpikeConfig
from ..parallel.config import Recompute

Precision = Literal["bf16", "fp32", "float64"]
Epochs = Annotated[PositiveFloat, Field(le=MAX_COUNT)]
_THOUSANDS = {"K": 1, "M": 2, "B": 3, "T": 4}


class ProfileConfig(Section):
    start: PositiveInt = 3
    """The first step to trace."""
    steps: PositiveInt = 2
    """How many steps to trace."""


class TrainingConfig(BatchConfig):
    train_iters: Count | None = None
    """Updates in the run. With no length at all, your own loader runs for one epoch."""
    epochs: Epochs | dict[Name, Epochs] | None = None
    """The run's length in passes over the data. In a weighted blend, write `{SOURCE: passes}`."""
    train_tokens: Count | None = None
    """The run's length in tokens, such as `10B`. Each sample counts as `seq_len` tokens."""
    precision: Literal["auto"] | Precision = "auto"
    """`auto` is bf16 from compute capability 8.0, else fp32. bf16 keeps fp32 weights and sums."""
    compile: Literal["auto"] | bool = "auto"
    """Compile each block and the loss. `auto` is on for a GPU, and for a long run on a CPU."""
    activation_checkpointing: Recompute | bool = "none"
    """Recompute each block (`full` or true), or all but its matmuls and attention (`selective`)."""
    z_loss: NonNegativeFloat = 0.0
    """Weight of the squared log-partition in the objective. Logged apart, never in a set's loss."""
    skip_spikes: bool | SpikeConfig = False
    """Skip an update whose loss or gradient norm is not finite or is far above its recent range."""
    log_interval: PositiveInt = 1
    """Steps between training records. The native decoder waits for the GPU only at these steps."""
    exit_interval: PositiveInt | None = None
    """Save and exit whenever the step is a multiple of this number."""
    exit_duration_in_mins: PositiveFloat | None = None
    """Save and exit this long after the job started."""
    profile: ProfileConfig | None = None
    """Write a `torch.profiler` trace of some steps to `run_dir/profile/`."""

    @field_validator("train_tokens", mode="before")
    @classmethod
    def _with_a_suffix(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMBT]?)", value.strip().upper())):
            raise ValueError(f"expected a count such as 500000, 300M or 1.5B, got {value!r:.60}")
        return Decimal(match[1]) * 1000 ** _THOUSANDS.get(match[2], 0)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        lengths = [key for key in ("train_iters", "epochs", "train_tokens") if getattr(self, key)]
        if len(lengths) > 1:
            raise ValueError(
                f"{' and '.join(lengths)} each set the run's length; keep one, and set the rest "
                "to null"
            )
        return self

    @property
    def has_length(self) -> bool:
        return bool(self.train_iters or self.epochs or self.train_tokens)

    @property
    def length_key(self) -> str:
        return "epochs" if self.epochs else "train_tokens" if self.train_tokens else "train_iters"

    @property
    def spikes(self) -> SpikeConfig | None:
        setting = self.skip_spikes
        return (SpikeConfig() if setting else None) if isinstance(setting, bool) else setting

    @property
    def recompute(self) -> Recompute:
        setting = self.activation_checkpointing
        return ("full" if setting else "none") if isinstance(setting, bool) else setting
