"""Works out how a global batch divides among replicas, and then into micro-batches.

A replica's part of the global batch is its local batch. In a micro-step, every replica runs one
micro-batch. All replicas run the same number of micro-steps, so that their collectives match, and
a replica that has no rows left runs filler.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from ..errors import RunError
from ..parallel.layout import Layout
from .config import BatchConfig, MicroBatchSize

# With n micro-batches, p stages idle for (p - 1) / (n + p - 1) of a step: under a fifth at n = 4p.
MICRO_STEPS_PER_STAGE = 4


@dataclass(frozen=True)
class BatchPlan:
    """How a global batch is dealt to replicas and cut into forward passes.

    Sample j goes to replica `j % replicas` and to micro-step `j // forward_size`. So a local batch
    does not depend on the micro-batch size, which can change after the samples are loaded.
    """

    global_batch_size: int
    replicas: int
    forward_size: int  # samples in one forward pass of the whole job
    auto: bool = False  # whether the micro-batch size is `auto`, so that back-off may change it
    pipeline_ranks: int = 1
    interleaved: bool = False

    @property
    def local_batch_size(self) -> int:
        """The most samples that any replica gets of one global batch."""
        return math.ceil(self.global_batch_size / self.replicas)

    @property
    def micro_batch_size(self) -> int:
        return math.ceil(self.forward_size / self.replicas)

    @property
    def idle_replicas(self) -> int:
        return max(0, self.replicas - min(self.forward_size, self.global_batch_size))

    def micro_steps(self, samples: int) -> int:
        """How many micro-steps `samples` take, counting filler that a pipeline schedule needs."""
        steps = max(math.ceil(samples / self.forward_size), self.pipeline_ranks)
        while self.interleaved and steps % (steps // self.pipeline_ranks):
            steps += 1
        return steps

    def sizes(self, samples: int) -> list[int]:
        """How many of the first `samples` each replica gets."""
        return [len(range(replica, samples, self.replicas)) for replica in range(self.replicas)]

    def split(self, sizes: Sequence[int], replica: int) -> list[slice]:
        """Returns the slice of its local batch that `replica` runs in each micro-step.

        An empty slice means filler. `sizes` is every replica's number of rows. With a user's loader
        these can differ freely, yet every replica must run the same number of micro-steps.
        """
        last = max((size - 1) * self.replicas + other for other, size in enumerate(sizes))
        edges = [
            min(sizes[replica], len(range(replica, step * self.forward_size, self.replicas)))
            for step in range(self.micro_steps(last + 1) + 1)
        ]
        return list(map(slice, edges, edges[1:]))

    def with_size(self, micro_batch_size: int) -> Self:
        return replace(self, forward_size=micro_batch_size * self.replicas)

    def capped(self, cap: int) -> Self:
        """Returns a plan that splits a local batch evenly into micro-batches of at most `cap`."""
        steps = math.ceil(self.local_batch_size / cap)
        if self.pipeline_ranks > 1:
            steps = max(steps, MICRO_STEPS_PER_STAGE * self.pipeline_ranks)
        return self.with_size(math.ceil(self.local_batch_size / steps))

    def in_passes(self, passes: int, samples: int) -> Self:
        """Shrinks an `auto` micro-batch until `samples` take about `passes` forward passes."""
        size = math.ceil(samples / (passes * self.replicas))
        return self.with_size(size) if self.auto and size < self.micro_batch_size else self

    def limited_to(self, samples: int) -> Self:
        """Returns a plan whose global batch and micro-batches are no larger than `samples` need."""
        enough = math.ceil(samples / self.replicas) * self.replicas
        return replace(
            self,
            global_batch_size=min(self.global_batch_size, samples),
            forward_size=min(self.forward_size, enough),
        )

    def describe(self) -> str:
        size = f"{'at most ' if self.auto else ''}{self.micro_batch_size}"
        steps = self.micro_steps(self.global_batch_size)
        return (
            f"global batch {self.global_batch_size} on {self.replicas} replica(s), "
            f"micro-batch {size}, {steps} micro-step(s)"
        )


def training_plan(config: BatchConfig, layout: Layout) -> BatchPlan:
    per_device, steps = config.per_device_batch_size, config.gradient_accumulation_steps
    total = config.global_batch_size
    forward = _forward_size(config.micro_batch_size, per_device, layout, "training.")
    if forward:
        # A fraction below 1 sets memory use only: each rank still adds one sample to a step.
        implied = (max(forward, layout.world_size) if per_device else forward) * (steps or 1)
        if total and steps and total != implied:
            raise RunError(
                f"training.global_batch_size is {total}, but the micro-batch and "
                f"gradient_accumulation_steps make {implied} on {layout.world_size} rank(s); "
                "remove gradient_accumulation_steps, which follows from the other two"
            )
        total = total or implied
    if not total:
        raise RunError("training.global_batch_size is required: the samples in one update")
    if steps and not forward:
        if total % (steps * layout.replicas):
            raise RunError(
                f"training.global_batch_size {total} does not split into "
                f"gradient_accumulation_steps {steps} on {layout.replicas} replica(s); "
                "remove gradient_accumulation_steps, and any global batch will work"
            )
        forward = total // steps
    plan = BatchPlan(
        total, layout.replicas, forward or total, not forward, layout.pp, layout.interleaved
    )
    return plan.capped(plan.local_batch_size) if plan.auto else plan.limited_to(total)


def validation_plan(
    global_batch_size: int, micro: MicroBatchSize, per_device: float | None, layout: Layout
) -> BatchPlan:
    forward = _forward_size(micro, per_device, layout, "validation.eval_")
    plan = BatchPlan(global_batch_size, layout.replicas, forward or global_batch_size, not forward)
    return plan.capped(plan.local_batch_size) if plan.auto else plan


def _forward_size(
    micro: MicroBatchSize, per_device: float | None, layout: Layout, prefix: str
) -> int | None:
    """Returns the samples in one forward pass of the whole job, or None if the size is `auto`."""
    if per_device is None:
        return None if micro == "auto" else micro * layout.replicas
    ranks = layout.world_size
    exact = min(per_device * ranks, sys.float_info.max)
    if abs(exact - round(exact)) > min(1e-3 * exact, 0.1):  # admits a third typed as 0.3333
        nearest = sorted({max(1, math.floor(exact)), math.ceil(exact)})
        raise RunError(
            f"{prefix}per_device_batch_size {per_device:g} on {ranks} rank(s) is {exact:g} samples "
            f"a pass, not a whole number; use {' or '.join(f'{n / ranks:.6g}' for n in nearest)}"
        )
    if micro != "auto" and micro * layout.replicas != round(exact):
        raise RunError(
            f"{prefix}micro_batch_size {micro} contradicts {prefix}per_device_batch_size "
            f"{per_device:g}; keep one of them"
        )
    return round(exact)
