"""The batch settings of the `training` section."""

from typing import Annotated, Literal

from pydantic import Field

from ...data.schema import PositiveFloat, PositiveInt, Section

MicroBatchSize = Literal["auto"] | PositiveInt


class BatchConfig(Section):
    global_batch_size: PositiveInt | None = None
    """Samples in one update. This is the experiment; the other sizes only set memory use."""
    micro_batch_size: MicroBatchSize = "auto"
    """Samples in one replica's forward pass. `auto` finds the largest that fits."""
    per_device_batch_size: PositiveFloat | None = None
    """Samples in one forward pass of the whole job, divided by its ranks. May be a fraction."""
    gradient_accumulation_steps: PositiveInt | None = None
    """Without `global_batch_size`, multiplies the step's samples. With it, must agree."""
    backoff_factor: Annotated[PositiveFloat, Field(lt=1)] = 0.9
    """What an `auto` micro-batch is multiplied by after it runs out of memory."""
    backoff_policy: str | None = None
    """`module:function` that takes the failed size and the exception, and gives the next size."""

    @property
    def sized(self) -> bool:
        """Whether a global batch is given, or follows from the other sizes."""
        fixed = self.micro_batch_size != "auto"
        return bool(self.global_batch_size or self.per_device_batch_size or fixed)
