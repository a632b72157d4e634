"""Runs one training step, from fetching the batch to updating the weights, and records it."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from ..engine.backoff import Backoff
from ..engine.batch_plan import BatchPlan
from ..engine.engine import Engine
from ..engine.micro_batch import MicroBatch, row_totals
from ..engine.tally import Tally, count_shares
from ..state import SpikeHistory, TrainState
from ..tracking.record import Record
from .config import TrainingConfig
from .dropout import watching_for_dropout
from .meter import Meter
from .schedule import learning_rate
from .seeds import derived_seed
from .shifts import shift_is_expected
from .streams import Stream


@dataclass
class Stepper:
    config: TrainingConfig
    engine: Engine
    stream: Stream
    backoff: Backoff
    meter: Meter
    seed: int
    _first_step: bool = field(default=True, init=False)

    def step(self, state: TrainState) -> list[Record]:
        """Trains on the next global batch and advances `state`. Every rank must call this.

        Returns one record every `log_interval` steps and at `train_iters`, and otherwise none. If
        the data has run out, it sets `state.data_ended` and makes no update.
        """
        with self.meter.timing("data"):
            local_batch = self.stream.next()
        if local_batch is None:
            state.data_ended = True
            return []
        engine, mesh, step = self.engine, self.engine.mesh, state.step + 1

        def accumulate(plan: BatchPlan) -> list[MicroBatch]:
            # Each step reseeds dropout, so there is no RNG state to save or to disturb.
            seed = derived_seed(self.seed, step, mesh.replica, mesh.pipeline_rank)
            torch.manual_seed(seed + mesh.cp_rank)
            with watching_for_dropout(mesh.world) if self._first_step else nullcontext():
                return engine.accumulate(local_batch, plan)

        lr = learning_rate(engine.optimizer.config, step, self.config.train_iters)
        self._prepare_gate(state, lr)
        micro_batches, self._first_step = self.backoff.run(accumulate), False
        grad_norm = engine.update(micro_batches, step, lr)
        if engine.reports_loss:
            self.meter.count(
                sum(m.targets for m in micro_batches), local_batch.batch.inputs.numel()
            )
        first = state.consumed_train_samples
        state.advance(sum(local_batch.sizes))
        if step % self.config.log_interval and step != self.config.train_iters:
            return []
        engine.catch_up(state)
        record = {"kind": "train", "step": step, "grad_norm": float(grad_norm), "lr": lr}
        record["skipped"] = state.spikes.skipped
        return [record | self._measurements(micro_batches, first, state.consumed_train_samples)]

    def _prepare_gate(self, state: TrainState, lr: float) -> None:
        if self._first_step:
            self.engine.gate.restore(state.spikes)
        if self.config.spikes is None:  # the range would be stale if the option came back on
            state.spikes = SpikeHistory(skipped=state.spikes.skipped)
            return
        if shift_is_expected(state, lr):
            self.engine.gate.forget_range()
        state.spikes.lr = lr

    def _measurements(
        self, micro_batches: Sequence[MicroBatch], first: int, consumed: int
    ) -> Record:
        engine, mine = self.engine, Tally()
        if engine.reports_loss:
            sums, counts = row_totals(micro_batches)
            sources = self.stream.sources(first, consumed - first) or [""] * len(counts)
            for source, nats, count in zip(sources, sums.tolist(), counts, strict=True):
                mine.add(source, nats, count)
        memory, largest = engine.mesh.device.peak_memory() / 1e9, max(m.rows for m in micro_batches)
        # The ranks of a TP group run the same tokens, so only one of them counts.
        counted = [m.counts for m in micro_batches if engine.mesh.tp_rank == 0]
        lengths = {name: len(values) for named in counted for name, values in named.items()}
        report = mine, memory, largest, lengths, *self.meter.take_counts()
        everyone = engine.mesh.world.gather(report)
        tallies, memories, sizes, all_lengths, targets, tokens = zip(*everyone, strict=True)

        tally = Tally.merged(tallies)
        nats, count = tally.overall()
        record: Record = {
            "loss": nats / count if count else None,
            "tokens": count,
            "consumed_samples": consumed,
            "consumed_tokens": consumed * engine.seq_len,
            "micro_batch_size": max(sizes),
            "peak_memory_gb": max(memories),
            **self.meter.reading(sum(targets), sum(tokens)),
        }
        if aux := engine.auxiliary([m.aux for m in micro_batches], count):
            record["aux"] = aux
        record |= count_shares(counted, all_lengths, engine.mesh.world)
        if progress := self.stream.progress(consumed):
            losses = tally.means()
            record["sources"] = {n: {"loss": losses.get(n), **p} for n, p in progress.items()}
        return record
