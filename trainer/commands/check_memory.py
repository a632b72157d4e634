"""`heldout check --gpu-memory`: what each rank will need, and a layout that fits."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import get_args

from rich.table import Table
from torch import nn

from ...data.crowding import heaviest_batch
from ..batching.estimate import Peak, Sizes, peak_memory
from ..batching.plan import BatchPlan, training_plan
from ..batching.rehearsal import HEADROOM
from ..devices.base import Defaults
from ..job import Job
from ..parallel.blocks import Execution
from ..parallel.layout import Layout
from ..tracking.console import Console
from ..training.config import Recompute, TrainingConfig

RECENT_GPU = Defaults("bf16", compile=True, async_save=True)
OUTSIDE_TORCH = 1e9  # bytes allowed for CUDA's context and NCCL's communicators
GPUS_IN_A_NODE = 8  # TP is too slow across nodes to suggest


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    how: Execution
    plan: BatchPlan
    peaks: list[Peak]  # by pipeline rank

    @property
    def highest(self) -> float:
        return max(peak.total for peak in self.peaks)


class Estimator:
    def __init__(self, job: Job, model: nn.Module) -> None:
        """`model` may be on the meta device."""
        self._job, self._shapes = job, job.row_shapes(training=True)
        self.widths = job.blueprint.widths(model)
        blocks = list(job.blueprint.plan.blocks(model))
        self._layers = max(1, len(blocks))
        self._in_blocks = sum(p.numel() for block in blocks for p in block.parameters())
        self._others = sum(p.numel() for p in model.parameters()) - self._in_blocks

    def at(self, layout: Layout, how: Execution, plan: BatchPlan) -> Estimate:
        blueprint, seq_len = self._job.blueprint, self._job.recipe.data.seq_len
        unpacked = not blueprint.isolates_documents
        batch = heaviest_batch(self._shapes, plan.micro_batch_size, seq_len, unpacked=unpacked)
        if unpacked and (rows := batch.unpacked()):
            batch = rows[0]
        assert self.widths is not None
        model = self.widths, self._layers, self._in_blocks / self._layers, self._others
        sizes = Sizes(*model, len(batch), batch.width, len(batch.offsets()) - 1)
        peaks = [peak_memory(sizes, layout, plan, how, rank) for rank in range(layout.pp)]
        return Estimate(layout, how, plan, peaks)

    def within(self, room: float, layout: Layout, how: Execution, plan: BatchPlan) -> Estimate:
        """With an `auto` size, at the largest that fits, or at 1 if none does."""
        if plan.auto:
            sizes = range(1, plan.micro_batch_size + 1)
            cap = bisect_right(
                sizes, room, key=lambda size: self.at(layout, how, plan.with_size(size)).highest
            )
            plan = plan.capped(max(1, cap))
        return self.at(layout, how, plan)

    def alternatives(self, room: float, how: Execution, batch_size: int) -> Iterator[Estimate]:
        """Those that fit: first with no idle replica, then the least PP, TP and recomputing."""
        ranks, model = self._job.layout.world_size, self._job.blueprint.divisibility
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        layouts = [Layout(ranks, tp, pp) for pp in divisors for tp in divisors]
        layouts = [o for o in layouts if o.tp <= GPUS_IN_A_NODE and not o.problem(model)]
        for layout in sorted(layouts, key=lambda layout: layout.replicas > batch_size):
            plan = training_plan(TrainingConfig(global_batch_size=batch_size), layout)
            for recompute in get_args(Recompute):
                variant = replace(how, recompute=recompute)
                if self.at(layout, variant, plan.with_size(1)).highest <= room:
                    yield self.within(room, layout, variant, plan)


def show_memory(job: Job, model: nn.Module, capacity: float, console: Console) -> None:
    estimator, how = Estimator(job, model), job.execution(RECENT_GPU)
    if job.train_plan is None or estimator.widths is None:
        reason = "the model's config has unusual names" if job.train_plan else "nothing is trained"
        console.say(f"Memory: no estimate, because {reason}.")
        return
    room = max(0, (1 - HEADROOM) * capacity - OUTSIDE_TORCH)
    estimate = estimator.within(room, job.layout, how, job.train_plan)
    precision = job.recipe.training.precision.replace("auto", RECENT_GPU.precision)
    console.say(
        f"Memory in training, {'' if estimator.widths.native else 'roughly '}estimated for "
        f"{precision}, {'compiled' if how.compile else 'not compiled'}, at a micro-batch of "
        f"{estimate.plan.micro_batch_size}:"
    )
    console.table(_by_rank(estimate))
    card = f"the {room / 1e9:.1f} GB that tensors can have of {capacity / 1e9:g} GB"
    if estimate.highest <= room:
        console.say(f"That fits in {card}.")
        return
    console.say(f"That does not fit in {card}.", "yellow")
    other = next(estimator.alternatives(room, how, job.train_plan.global_batch_size), None)
    if other is None:
        console.say("No layout of these ranks fits. Try more ranks, or a shorter data.seq_len.")
        return
    console.say(
        f"This does, with {other.highest / 1e9:.1f} GB at a micro-batch of "
        f"{other.plan.micro_batch_size}:\n  {' '.join(_overrides(job, other))}"
    )


def _by_rank(estimate: Estimate) -> Table:
    table, each = Table("ranks", box=None), estimate.layout.world_size // estimate.layout.pp
    for heading in ("weights and optimizer", "activations", "gradients and buffers", "peak GB"):
        table.add_column(heading, justify="right")
    for index, peak in enumerate(estimate.peaks):
        ranks = f"{index * each}" + (f" to {(index + 1) * each - 1}" if each > 1 else "")
        table.add_row(ranks, *(f"{part / 1e9:.2f}" for part in (*peak, peak.total)))
    return table


def _overrides(job: Job, other: Estimate) -> list[str]:
    """What turns the recipe into `other`, with the same global batch."""
    wanted: dict[str, dict[str, object]] = {
        "parallelism": {
            "tp": other.layout.tp,
            "pp": other.layout.pp,
            "dp_replicate": 1,
            "virtual_stages": 1,
            "pp_schedule": None,
        },
        "training": {
            "activation_checkpointing": other.how.recompute,
            "global_batch_size": other.plan.global_batch_size,
            "micro_batch_size": "auto",
            "per_device_batch_size": None,
            "gradient_accumulation_steps": None,
        },
    }
    now = job.recipe.resolved()
    return [
        f"{section}.{key}={'null' if value is None else value}"
        for section, values in wanted.items()
        for key, value in values.items()
        if value != now[section][key]
    ]
