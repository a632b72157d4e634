"""The `optimizer` section, and the batch sizes and spike limits of the `training` section."""

import math
from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ...data.schema import (
    FITS_A_FLOAT,
    Count,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Proportion,
    Section,
)

MAX_BATCH_SAMPLES = 10_000_000
MAX_BATCH_TOKENS = 10_000_000_000
MAX_RATE = 1e30  # Far above it, one update with a finite gradient overflows fp32 weights.

BatchCount = Annotated[PositiveInt, Field(le=MAX_BATCH_SAMPLES)]
MicroBatchSize = Literal["auto"] | PositiveInt
Ratio = Annotated[NonNegativeFloat, Field(le=1)]
_RATIOS = {"min_lr_ratio": "min_lr", "warmup_ratio": "warmup_iters", "decay_ratio": "decay_iters"}


class BatchConfig(Section):
    global_batch_size: BatchCount | None = None
    """Samples in one update. This is the experiment; the other sizes only set memory use."""
    micro_batch_size: MicroBatchSize = "auto"
    """Samples in one replica's forward pass. `auto` finds the largest that fits."""
    per_device_batch_size: PositiveFloat | None = None
    """Samples in one forward pass of the whole job, divided by its ranks. May be a fraction."""
    gradient_accumulation_steps: BatchCount | None = None
    """Micro-batches per update. If `global_batch_size` is also set, the sizes must agree."""
    backoff_factor: Annotated[PositiveFloat, Field(lt=1)] = 0.9
    """What an `auto` micro-batch is multiplied by after it runs out of memory."""
    backoff_policy: str | None = None
    """`module:function` that takes the failed size and the exception, and gives the next size."""

    @property
    def sized(self) -> bool:
        """Whether a global batch is given, or follows from the other sizes."""
        fixed = self.micro_batch_size != "auto"
        return bool(self.global_batch_size or self.per_device_batch_size or fixed)

    def oversized(self, seq_len: int) -> str | None:
        """Returns an error message if an update is over a limit, even on a single rank."""
        keys = ["global_batch_size"]
        if not self.global_batch_size:
            forward = "per_device_batch_size" if self.per_device_batch_size else "micro_batch_size"
            keys = [forward, "gradient_accumulation_steps"]
        sizes = {key: size for key in keys if (size := getattr(self, key)) not in (None, "auto")}
        samples = math.prod(sizes.values())
        product = " × ".join(f"training.{key}" for key in sizes)
        if samples > MAX_BATCH_SAMPLES:
            return f"{product}: is over the limit of {MAX_BATCH_SAMPLES:,} samples in an update"
        if samples * seq_len > MAX_BATCH_TOKENS:
            return (
                f"{product} × data.seq_len: is over the limit of {MAX_BATCH_TOKENS:,} tokens in an "
                f"update (got {samples * seq_len:,.0f})"
            )
        return None


class SpikeConfig(Section):
    threshold: PositiveFloat = 6.0
    """How many standard deviations above its recent level a loss or gradient norm may be."""
    max_in_a_row: Count = 10
    """The most updates that may be skipped in a row. One more stops the run."""


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """`muon` uses Muon for the hidden matrices, and AdamW for the other parameters."""
    lr: Annotated[NonNegativeFloat, Field(le=MAX_RATE)] = 3e-4
    """The peak learning rate. Muon's updates are scaled so that it serves AdamW and Muon alike."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate that a decaying schedule heads for."""
    min_lr_ratio: Ratio | None = None
    """`min_lr` as a fraction of `lr`."""
    betas: tuple[Proportion, Proportion] = (0.9, 0.95)
    """AdamW's betas."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    momentum: Proportion | None = None
    """Muon's momentum. By default 0.95."""
    weight_decay: NonNegativeFloat = 0.1
    """Applied to matrices and embeddings, not to norms and biases."""
    grad_clip: NonNegativeFloat | None = 1.0
    """The largest gradient norm. 0 or null turns clipping off."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """What follows the warm-up. `wsd` holds the peak, then decays linearly."""
    warmup_iters: Annotated[NonNegativeInt, FITS_A_FLOAT] = 0
    """Steps over which the rate rises linearly to its peak."""
    warmup_ratio: Ratio | None = None
    """`warmup_iters` as a fraction of the run's steps, rounded up."""
    decay_iters: PositiveInt | None = None
    """The length of `wsd`'s decay. By default a fifth of `train_iters`."""
    decay_ratio: Annotated[PositiveFloat, Field(le=1)] | None = None
    """`decay_iters` as a fraction of the run's steps, rounded up."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.momentum is not None and self.name != "muon":
            raise ValueError("momentum is for name: muon; AdamW's is the first of its betas")
        for ratio, absolute in _RATIOS.items():
            if getattr(self, ratio) is not None and getattr(self, absolute):
                raise ValueError(f"{ratio} and {absolute} set the same thing; keep one")
        for key in ("decay_iters", "decay_ratio"):
            if getattr(self, key) and self.schedule != "wsd":
                raise ValueError(f"{key} is for schedule: wsd, not {self.schedule}")
        for key in ("min_lr", "min_lr_ratio"):
            if getattr(self, key) and self.schedule == "constant":
                raise ValueError(f"{key} has no effect with schedule: constant; remove one of them")
        if self.lr * self.weight_decay > MAX_RATE:
            raise ValueError(f"lr × weight_decay is over the limit of {MAX_RATE:g}")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr})")
        return self

    def without_ratios(self, train_iters: int) -> Self:
        """Returns the same schedule with each ratio turned into steps or a learning rate."""
        values: dict[str, object] = dict.fromkeys(_RATIOS)
        for key, absolute in _RATIOS.items():
            if (ratio := getattr(self, key)) is not None:
                # In floats, 0.07 × 100 is a little over 7, and would round up to 8.
                steps = math.ceil(Fraction(str(ratio)) * train_iters)
                values[absolute] = ratio * self.lr if absolute == "min_lr" else steps
        return self.model_copy(update=values)
