"""The recipe's `parallelism` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ...data.schema import PositiveFloat, PositiveInt, Section

MAX_TIMEOUT_MINUTES = 10**12  # about the longest `timedelta`

Recompute = Literal["none", "selective", "full"]  # the kinds of activation checkpointing


class ParallelismConfig(Section):
    tp: PositiveInt = 1
    """Tensor-parallel ranks, with sequence parallelism."""
    pp: PositiveInt = 1
    """Pipeline ranks."""
    cp: PositiveInt = 1
    """Context-parallel ranks, which each take a part of every row."""
    ep: PositiveInt = 1
    """Expert-parallel ranks, which each hold some of every layer's experts. Adds no ranks."""
    dp_replicate: PositiveInt = 1
    """Copies of the sharded model. FSDP shards each copy over the ranks that remain."""
    virtual_stages: PositiveInt = 1
    """Pipeline stages on each pipeline rank."""
    pp_schedule: Literal["1f1b", "interleaved"] | None = None
    """By default `1f1b`, or `interleaved` when there are virtual stages."""
    distributed_timeout_minutes: Annotated[PositiveFloat, Field(le=MAX_TIMEOUT_MINUTES)] = 10.0
    """How long ranks wait for a dead or stuck one before they end the job."""

    @model_validator(mode="after")
    def _pipeline_options_apply(self) -> Self:
        if self.pp == 1 and (self.virtual_stages > 1 or self.pp_schedule):
            raise ValueError("virtual_stages and pp_schedule need pp above 1")
        if self.pp_schedule and (self.pp_schedule == "interleaved") != (self.virtual_stages > 1):
            raise ValueError(
                "pp_schedule 1f1b needs virtual_stages: 1, and interleaved needs 2 or more"
            )
        return self
