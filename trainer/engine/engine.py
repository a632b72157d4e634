"""Runs forward and backward for any model and layout. Training and validation share this path.

A training step is `accumulate` and then `update`. Losses and gradients are summed, not averaged,
over micro-batches and replicas, and `update` divides once by the step's count of targets. So every
target has the same weight, however the batch was split.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from ...data.rows.batch import Batch, LocalBatch
from ..errors import RunError
from ..model.interface import can_cache, takes_document_bounds
from ..model.kv_cache import CachedAttention
from ..parallel.blocks import Execution
from ..parallel.context import CHUNKS_PER_RANK, RowSplit
from ..parallel.pipeline import Pipeline
from ..parallel.sharding import ShardedModel, local_shard
from ..state import TrainState
from .batch_plan import MICRO_STEPS_PER_STAGE, BatchPlan
from .extras import ExtraInputs
from .gate import Gate
from .micro_batch import MicroBatch, Readout
from .optimizer import Optimizer
from .tally import Tally

PACKED_PIPELINE = (
    "under PP, a model must keep packed documents apart, and this one cannot (your own module "
    "can, if it takes `positions`); set data.mask_documents: false, or use no parallelism.pp"
)
# The most of a device's free memory that generation may fill with weights that are ready to use.
READY_WEIGHTS_SHARE = 1 / 3


class Engine:
    """Trains and scores this rank's part of the model, one local batch at a time.

    Only `catch_up` and `auxiliary` wait for the device. The other methods just queue work.
    """

    def __init__(
        self,
        model: ShardedModel,
        optimizer: Optimizer | None,
        gate: Gate,
        execution: Execution,
        seq_len: int,
    ) -> None:
        self.model, self.mesh, self._optimizer, self.gate = model, model.mesh, optimizer, gate
        self._pipeline = Pipeline(model) if self.mesh.layout.pp > 1 else None
        self.seq_len = seq_len
        self._isolates_documents = takes_document_bounds(model.stages[0].model)
        self._extras = ExtraInputs(model.stages[0].model, self.mesh)
        self._fixed_shapes = execution.compile or self._pipeline is not None
        group, layout = self.mesh.context, self.mesh.layout
        self._row_split = RowSplit(group, self.mesh.cp_rank, layout.cp) if group else None
        # CP cuts a row into equal chunks, and sequence parallelism divides a rank's part again.
        self._width_unit = layout.cp * math.lcm(layout.tp, CHUNKS_PER_RANK if group else 1)

    @property
    def optimizer(self) -> Optimizer:
        assert self._optimizer is not None, "this engine was built only to score"
        return self._optimizer

    @property
    def reports_loss(self) -> bool:
        """Whether this rank reports its replica's loss. Exactly one rank of each replica does."""
        return self.model.stages[-1].last and self.mesh.tp_rank == self.mesh.cp_rank == 0

    def _micro_batches(self, local_batch: LocalBatch, plan: BatchPlan) -> list[MicroBatch]:
        """Cuts the local batch into micro-batches on the device, adding filler where needed."""
        parts = plan.split(local_batch.sizes, self.mesh.replica)
        return [self._micro_batch(local_batch.batch[part], plan.micro_batch_size) for part in parts]

    def _micro_batch(self, batch: Batch, micro_batch_size: int) -> MicroBatch:
        counts, repack = batch.targets_per_row().tolist(), None
        if not self._isolates_documents and (unpacked := batch.unpacked()):
            if self._pipeline:
                raise RunError(PACKED_PIPELINE)
            batch, repack = unpacked
            shape = len(batch), batch.width
        elif self._fixed_shapes:
            shape = micro_batch_size, self.seq_len
        else:
            shape = max(1, len(batch)), batch.width
        width = math.ceil(shape[1] / self._width_unit) * self._width_unit
        if repack is not None:
            repack += (repack // batch.width).clamp(min=0) * (width - batch.width)
        batch = batch.padded(shape[0], width)
        row_split = self._row_split and self._row_split.balanced_for(batch.positions)
        micro_batch = MicroBatch.of(batch, counts, self.mesh.device, repack, row_split)
        micro_batch.extras = self._extras.of(batch)
        if self.mesh.rehearsal:  # a real row may have more targets than the made-up one
            micro_batch.scored = None
        return micro_batch

    def accumulate(self, local_batch: LocalBatch, plan: BatchPlan) -> list[MicroBatch]:
        """Runs forward and backward on each micro-batch. Every rank must call this.

        Afterwards the parameters hold the gradient of the loss summed over all replicas.
        """
        self.optimizer.clear_gradients()
        micro_batches = self._micro_batches(local_batch, plan)
        step_has_extras = self._extras.on_any_rank(local_batch.batch)
        for micro_batch in micro_batches:
            micro_batch.step_has_extras = step_has_extras
        if self._pipeline:
            self._pipeline.train(micro_batches)
            self.model.sum_tied_gradients()
            return micro_batches
        for micro_batch in micro_batches:
            for unit in self.model.fsdp_units:  # all-reduce across model copies only once a step
                unit.set_requires_all_reduce(micro_batch is micro_batches[-1], recurse=False)
            self.model.stages[0].run(micro_batch).backward()
        return micro_batches

    def update(self, micro_batches: Sequence[MicroBatch], step: int, lr: float) -> Tensor:
        """Divides the gradients by the global count of targets, clips them and updates the weights.

        The gate may leave the update out. Returns the gradient's norm before clipping. Every rank
        must call this.
        """
        self.model.equalise_unsplit_gradients()
        totals = torch.zeros(4, dtype=torch.float64, device=self.mesh.device.location)
        # `auxiliary` is only checked to be finite, so it may count a value on several ranks.
        squares, nats, auxiliary, targets = totals
        squares += self.optimizer.sum_of_squares()
        for micro_batch in micro_batches:
            auxiliary += sum(micro_batch.aux.values())
            if micro_batch.nats is not None and self.reports_loss:
                nats += micro_batch.nats.sum(dtype=torch.float64)
        targets += sum(micro_batch.targets for micro_batch in micro_batches) * self.reports_loss
        self.mesh.world.sum_on_device(totals)

        norm: Tensor = squares.sqrt() / targets.clamp(min=1)
        earlier_updates = step - 1 - self.gate.skipped
        measured = torch.stack([nats / targets.clamp(min=1), norm, targets])
        skip = self.gate.blocks(step, totals.isfinite().all(), measured)
        self.optimizer.step(lr, targets, norm, skip, earlier_updates)
        return norm

    def catch_up(self, state: TrainState) -> None:
        """Waits for the updates so far, and notes in `state` those that were skipped.

        Raises on every rank if they stopped the run. So call this before scoring or saving.
        """
        self.gate.catch_up(state.spikes)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """The context in which to call `score` and `infer`: eval mode, with no gradients.

        Afterwards it restores the RNG, the sharding and the modes, so training is not affected.
        """
        rng_state = self.mesh.device.rng_state()
        modes = [(m, m.training) for stage in self.model.stages for m in stage.modules()]
        for stage in self.model.stages:
            stage.eval()
        try:
            with torch.no_grad():  # not inference_mode, which breaks FSDP2
                yield
        finally:
            self.mesh.device.set_rng_state(rng_state)
            for module, training in modes:
                module.training = training
            for unit in self.model.fsdp_units:
                unit.reshard()  # FSDP2 leaves the root unsharded after a no-grad forward

    def free_bytes(self) -> float:
        """Returns the memory that the weights and the optimizer leave, if there is a limit."""
        moments = self._optimizer.moments if self._optimizer else {}
        tensors = *self.model.parameters.values(), *moments.values()
        return (self.mesh.device.capacity or math.inf) - sum(local_shard(t).nbytes for t in tensors)

    @contextmanager
    def weights_kept_ready(self) -> Iterator[None]:
        """Gathers and casts the weights once for many small passes, if every rank has room to.

        Use it inside `scoring`. Every rank must call this.
        """
        device, layout = self.mesh.device, self.mesh.layout
        values = sum(parameter.numel() for parameter in self.model.parameters.values())
        needed = values * self.model.stages[0].dtype.itemsize / layout.tp
        if self.mesh.world.highest(int(needed > READY_WEIGHTS_SHARE * self.free_bytes())):
            yield
            return
        # Autocast keeps the weights that it has cast until its outermost context ends.
        with self.model.kept_gathered(), torch.autocast(device.location.type, enabled=False):
            yield

    def score(self, local_batch: LocalBatch, plan: BatchPlan) -> list[MicroBatch]:
        micro_batches = self._micro_batches(local_batch, plan)
        self._forward(micro_batches)
        return micro_batches

    @property
    def passes_at_once(self) -> int:
        """How many forward passes keep every rank busy, if no rank waits for all between them."""
        return MICRO_STEPS_PER_STAGE * self.mesh.layout.pp if self._pipeline else 1

    def can_cache(self, length: int) -> bool:
        """Whether `infer` takes a `CachedAttention` for sequences of up to `length` tokens."""
        return can_cache(self.model.stages[0].model, length)

    def infer(
        self, batch: Batch, cached: CachedAttention | None, readout: Readout
    ) -> Tensor | None:
        """Runs one forward pass of any shape, and returns what `readout` makes of its output.

        A rank without the last stage gets None. Every rank must call this equally often. CP does
        not split these rows: each of its ranks runs them whole.
        """
        tp = self.mesh.layout.tp
        batch = batch.padded(len(batch), math.ceil(batch.width / tp) * tp)
        micro_batch = MicroBatch.of(batch, [0] * len(batch), self.mesh.device, None)
        micro_batch.cached, micro_batch.readout = cached, readout
        output = self._forward([micro_batch])
        return output if self.model.stages[-1].last else None

    def _forward(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Returns this rank's output for the last of them."""
        if self._pipeline:
            return self._pipeline.score(micro_batches)
        return [self.model.stages[0].run(micro_batch) for micro_batch in micro_batches][-1]

    def rehearse(self, local_batch: LocalBatch, plan: BatchPlan, training: bool) -> None:
        """Uses the memory that `accumulate` or `score` would, but needs no other pipeline rank."""
        with nullcontext() if training else self.scoring():
            if self._pipeline:
                self._pipeline.rehearse(self._micro_batches(local_batch, plan))
            else:
                (self.accumulate if training else self.score)(local_batch, plan)

    def auxiliary(self, sums: Iterable[Mapping[str, Tensor]], targets: int) -> dict[str, float]:
        """Returns each auxiliary loss per target, from the sums of every stage and replica.

        Every rank must call this.
        """
        mine = Tally()
        for named in sums if self.mesh.tp_rank == 0 else ():
            for name, total in named.items():
                mine.add(name, float(total), 0)
        tally = Tally.merged(self.mesh.world.gather(mine))
        for name in list(tally.totals):  # count the targets once, however many stages added a sum
            tally.add(name, 0, targets)
        return tally.means()

    def tensors(self) -> dict[str, Tensor]:
        """Returns the weights and moments for a checkpoint, named the same on every layout."""
        moments = self._optimizer.moments if self._optimizer else {}
        return self.weights() | {f"optimizer.{name}": t for name, t in moments.items()}

    def weights(self) -> dict[str, Tensor]:
        return {f"model.{name}": tensor for name, tensor in self.model.weights().items()}
