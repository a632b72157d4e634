"""`heldout check --gpu-memory`: estimate each rank's memory, and suggest a layout that fits."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import get_args

from rich.table import Table
from torch import nn

from ...data.rows.heaviest_batch import heaviest_batch
from ..devices.base import Defaults
from ..engine.batch_plan import BatchPlan, training_plan
from ..engine.memory_estimate import Peak, Sizes, Trained, peak_memory
from ..engine.muon import Muon
from ..engine.optimizer import parameter_groups
from ..engine.rehearsal import HEADROOM
from ..errors import RunError
from ..model.names import embedding_and_head
from ..parallel.blocks import Execution
from ..parallel.config import Recompute
from ..parallel.layout import Layout, possible_layouts
from ..setup.job import Job
from ..tracking.console import Console
from ..training.config import TrainingConfig

RECENT_GPU = Defaults("bf16", compile=True, async_save=True)
OUTSIDE_TORCH = 1e9  # bytes allowed for CUDA's context and NCCL's communicators
GPUS_IN_A_NODE = 8  # TP is too slow across nodes to suggest
MOST_CP = 16  # every CP rank holds whole rows' keys and values, so more saves little
MOST_DOUBLINGS = 6  # how many times the rank count is doubled in search of a layout that fits


@dataclass(frozen=True)
class MemoryEstimate:
    layout: Layout
    execution: Execution
    plan: BatchPlan
    peaks: list[Peak]  # by pipeline rank

    @property
    def highest(self) -> float:
        return max(peak.total for peak in self.peaks)


class Estimator:
    def __init__(self, job: Job, model: nn.Module) -> None:
        """`model` may be on the meta device."""
        self._job, self._shapes = job, job.row_shapes(training=True)
        self.widths = job.model_spec.widths(model)
        blocks = list(job.model_spec.plan.blocks(model))
        self._layers = max(1, len(blocks))
        self._in_blocks = sum(p.numel() for block in blocks for p in block.parameters())
        self._others = sum(p.numel() for p in model.parameters()) - self._in_blocks
        experts = job.model_spec.plan.experts
        held = (p for m in (experts(model) if experts else ()) for p in m.parameters(recurse=False))
        self._in_experts = sum(p.numel() for p in held)
        in_blocks = sum(map(_trained_size, blocks))
        groups = parameter_groups(model, job.model_spec, job.recipe.optimizer)
        matrices = [model.get_parameter(name) for name in groups.get(Muon, ())]
        self._trained = Trained(
            in_blocks / max(1, self._in_blocks),
            (_trained_size(model) - in_blocks) / self._others,
            head=bool(_trained_size(embedding_and_head(model)[1])),
            has_base=job.model_spec.has_base,
            by_muon=sum(p.numel() for p in matrices) / _trained_size(model),
            largest_matrix=max((p.shape[-2:].numel() for p in matrices), default=0),
        )

    def at(self, layout: Layout, execution: Execution, plan: BatchPlan) -> MemoryEstimate:
        model_spec, seq_len = self._job.model_spec, self._job.recipe.data.seq_len
        unpacked = not model_spec.isolates_documents
        batch = heaviest_batch(self._shapes, plan.micro_batch_size, seq_len, unpacked=unpacked)
        if unpacked and (rows := batch.unpacked()):
            batch = rows[0]
        assert self.widths is not None
        model = self.widths, self._layers, self._in_blocks / self._layers, self._others
        shape = len(batch), batch.width, len(batch.offsets()) - 1
        sizes = Sizes(*model, self._trained, *shape, self._in_experts / self._layers)
        peaks = [peak_memory(sizes, layout, plan, execution, rank) for rank in range(layout.pp)]
        return MemoryEstimate(layout, execution, plan, peaks)

    def within(
        self, room: float, layout: Layout, execution: Execution, plan: BatchPlan
    ) -> MemoryEstimate:
        """Estimates the memory of `plan`, first fitting an `auto` micro-batch to `room` bytes.

        An `auto` micro-batch shrinks to the largest size that fits, or to 1 if none does.
        """
        if plan.auto:
            sizes = range(1, plan.micro_batch_size + 1)
            cap = bisect_right(
                sizes,
                room,
                key=lambda size: self.at(layout, execution, plan.with_size(size)).highest,
            )
            plan = plan.capped(max(1, cap))
        return self.at(layout, execution, plan)

    def alternatives(
        self, room: float, execution: Execution, ranks: int
    ) -> Iterator[MemoryEstimate]:
        """Yields the configurations of `ranks` ranks that fit in `room` bytes, best first.

        Each has an `auto` micro-batch. The recipe's own layout comes first, with at least as much
        recomputation as the recipe asks for. Next come the layouts that leave no replica idle,
        ordered by least CP, then PP, TP and recomputation. Layouts with idle replicas come last.
        """
        job, model = self._job, self._job.model_spec.divisibility
        assert job.train_plan is not None
        batch = job.train_plan.global_batch_size
        unsplit = [o for o in possible_layouts(ranks, model) if o.tp <= GPUS_IN_A_NODE]
        layouts = [replace(o, cp=cp) for cp in range(1, MOST_CP + 1) for o in unsplit]
        layouts = [layout for layout in layouts if not layout.problem(model)]
        layouts.sort(key=lambda layout: layout.replicas > batch)
        for layout in [job.layout] * (ranks == job.layout.world_size) + layouts:
            plan = training_plan(TrainingConfig(global_batch_size=batch), layout)
            modes = get_args(Recompute)
            for recompute in modes[
                modes.index(execution.recompute) if layout is job.layout else 0 :
            ]:
                variant = replace(execution, recompute=recompute)
                if self.at(layout, variant, plan.with_size(1)).highest <= room:
                    yield self.within(room, layout, variant, plan)


def _trained_size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad)


def show_memory(job: Job, model: nn.Module, capacity: int, console: Console) -> None:
    """Prints each rank's estimated memory in training, on GPUs of `capacity` bytes.

    If the recipe does not fit, raises `RunError` with overrides that would, if there are any.
    """
    estimator, execution = Estimator(job, model), job.execution(RECENT_GPU)
    if job.train_plan is None or estimator.widths is None:
        reason = "the model's config has unusual names" if job.train_plan else "nothing is trained"
        console.say(f"Memory: no estimate, because {reason}.")
        return
    room = max(0, (1 - HEADROOM) * capacity - OUTSIDE_TORCH)
    estimate = estimator.within(room, job.layout, execution, job.train_plan)
    precision: str = job.recipe.training.precision
    if precision == "auto":
        precision = f"{RECENT_GPU.precision} (for a T4 or V100, add training.precision=fp32)"
    console.say(
        f"Memory in training, {'' if estimator.widths.native else 'roughly '}estimated for "
        f"{precision}, {'compiled' if execution.compile else 'not compiled'}, at "
        f"{'the auto' if estimate.plan.auto else 'a'} micro-batch of "
        f"{estimate.plan.micro_batch_size}:"
    )
    console.table(_by_rank(estimate))
    card = f"the {room / 1e9:.1f} GB that tensors can have of {capacity / 1e9:.1f} GB"
    if estimate.highest > room:
        raise RunError(f"that does not fit in {card}. {_remedy(job, estimator, room, execution)}")
    console.say(f"That fits in {card}.")


def _remedy(job: Job, estimator: Estimator, room: float, execution: Execution) -> str:
    ranks = job.layout.world_size
    for count in (ranks << doublings for doublings in range(MOST_DOUBLINGS + 1)):
        if other := next(estimator.alternatives(room, execution, count), None):
            more = [f"--world-size {count}"] * (count > ranks)
            return (
                f"{f'Nothing fits on {ranks} rank(s). ' if more else ''}This does, with "
                f"{other.highest / 1e9:.1f} GB at a micro-batch of {other.plan.micro_batch_size}:"
                f"\n  {' '.join(more + _overrides(job, other))}"
            )
    return f"Nothing fits on up to {count} ranks. Try larger cards, or a shorter data.seq_len"


def _by_rank(estimate: MemoryEstimate) -> Table:
    table, each = Table("ranks", box=None), estimate.layout.world_size // estimate.layout.pp
    for heading in ("weights and optimizer", "activations", "gradients and buffers", "peak GB"):
        table.add_column(heading, justify="right")
    for index, peak in enumerate(estimate.peaks):
        ranks = f"{index * each}" + (f" to {(index + 1) * each - 1}" if each > 1 else "")
        table.add_row(ranks, *(f"{part / 1e9:.2f}" for part in (*peak, peak.total)))
    return table


def _overrides(job: Job, other: MemoryEstimate) -> list[str]:
    """Returns the overrides that turn the recipe into `other`, keeping the global batch size."""
    same_layout = other.layout == job.layout
    wanted: dict[str, dict[str, object]] = {
        "parallelism": {
            "tp": other.layout.tp,
            "pp": other.layout.pp,
            "cp": other.layout.cp,
            "ep": other.layout.ep,
            "dp_replicate": other.layout.dp_replicate,
            "virtual_stages": other.layout.virtual_stages,
            "pp_schedule": job.recipe.parallelism.pp_schedule if same_layout else None,
        },
        "training": {
            "activation_checkpointing": other.execution.recompute,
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
