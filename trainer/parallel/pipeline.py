"""Runs micro-batches through a model whose stages are on different ranks (pipeline parallelism).

Training uses torch's 1F1B schedules, which overlap the micro-batches so that every stage has work.
Scoring has no backward pass, so the ranks take turns in step: in each, a rank runs one stage on one
micro-batch, sends the result on, and receives its next input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from .layout import Layout
from .sharding import ShardedModel
from .stage import HasBatch


def forward_turn(micro_batch: int, stage: int, layout: Layout) -> int:
    """Returns the turn in which a stage scores a micro-batch. No rank has two in one turn.

    Interleaved stages go round the ranks several times, so the micro-batches enter in waves of one
    for each rank, and a wave goes all the way before the next follows it.
    """
    wave, place = divmod(micro_batch, layout.pp)
    return wave * layout.stages + place + stage


class Pipeline:
    def __init__(self, model: ShardedModel) -> None:
        self._model, self._mesh = model, model.mesh
        indices = self._mesh.layout.stages_on(self._mesh.pipeline_rank)
        self._stages = dict(zip(indices, model.stages, strict=True))
        self._schedule: Any = None
        self._shape: tuple[int, ...] = ()

    def train(self, micro_batches: Sequence[HasBatch]) -> None:
        inputs = [micro_batch.batch.inputs for micro_batch in micro_batches]
        # A schedule's shapes are fixed when it is built.
        if (shape := (len(micro_batches), *inputs[0].shape)) != self._shape:
            self._schedule, self._shape = self._new_schedule(len(micro_batches), inputs[0]), shape
        for stage in self._stages.values():
            stage.queue.extend(micro_batches)
        arguments = [torch.cat(inputs)] if 0 in self._stages else []
        # The last stage returns the loss itself, so the schedule's target is a placeholder.
        self._schedule.step(
            *arguments, target=torch.empty(len(micro_batches)), return_outputs=False
        )

    def score(self, micro_batches: Sequence[HasBatch]) -> Tensor:
        """Runs micro-batches forward, each one a stage behind the one before it.

        Unlike a torch schedule, this accepts any shapes and keeps no outputs. It returns this
        rank's latest.
        """
        layout, group, me = self._mesh.layout, self._mesh.pipeline, self._mesh.pipeline_rank
        turns = {
            forward_turn(number, index, layout): (micro_batch, index)
            for number, micro_batch in enumerate(micro_batches)
            for index in self._stages
        }
        received = None
        for turn in range(-1, max(turns) + 1):
            messages: list[tuple[Callable[..., Any], Tensor, int]] = []
            if turn in turns:
                micro_batch, index = turns[turn]
                output, received = self._stages[index].run(micro_batch, received), None
                if not self._stages[index].last:
                    messages.append((dist.isend, output, me + 1))
            if turn + 1 in turns and turns[turn + 1][1] > 0:
                received = self._activations(turns[turn + 1][0].batch.inputs)
                messages.append((dist.irecv, received, me - 1))
            # Posted together, as with interleaved stages every rank sends before any receives.
            operations = [
                dist.P2POp(operation, tensor, group=group, group_peer=peer % layout.pp)
                for operation, tensor, peer in messages
            ]
            for work in dist.batch_isend_irecv(operations) if operations else ():
                work.wait()
        return output

    def rehearse(self, micro_batches: Sequence[HasBatch]) -> None:
        """Uses as much memory as `train` would, without communicating with any other rank.

        When gradients are disabled, it uses as much as `score` would.
        """
        layout, training = self._mesh.layout, torch.is_grad_enabled()
        for unit in self._model.fsdp_units:
            unit.set_requires_gradient_sync(False)
            unit.set_reshard_after_backward(False)
        waiting = 2 * layout.pp if layout.interleaved else layout.pp - self._mesh.pipeline_rank
        # A schedule keeps all that it receives; an interleaved one, also all that it sends.
        copies = 2 if training and layout.interleaved else 1
        buffers = [
            self._activations(micro_batch.batch.inputs).zero_()
            for index, stage in self._stages.items()
            for micro_batch in micro_batches
            for _ in range(copies * ((index > 0) + (not stage.last)))
        ]
        turns = [micro_batches[:waiting] if training else micro_batches]
        if training and (len(micro_batches) > waiting or layout.interleaved):
            # Run one micro-batch first, as gradients already exist when the most are in flight.
            turns.insert(0, micro_batches[:1])
        for together in turns:
            outputs = [
                stage.run(micro_batch, buffers[0].detach().requires_grad_() if index else None)
                for index, stage in self._stages.items()
                for micro_batch in together
            ]
            while training and outputs:
                output = outputs.pop()
                output.backward(torch.ones_like(output))

    def _activations(self, inputs: Tensor) -> Tensor:
        plan, (rows, width) = self._model.plan, inputs.shape
        assert plan.hidden_size is not None
        width //= self._mesh.layout.tp if plan.sequence_parallel else 1
        return inputs.new_empty(rows, width, plan.hidden_size, dtype=self._model.stages[0].dtype)

    def _new_schedule(self, micro_steps: int, inputs: Tensor) -> Any:
        hidden = self._activations(inputs).requires_grad_()
        exact = torch.promote_types(hidden.dtype, torch.float32)
        loss = hidden.new_zeros((), dtype=exact).requires_grad_()
        stages: list[Any] = [
            # With its shapes given, a stage runs no extra forward pass to find them.
            PipelineStage(
                stage,
                index,
                self._mesh.layout.stages,
                self._mesh.device.location,
                input_args=(hidden if index else inputs,),
                output_args=(loss if stage.last else hidden,),
                group=self._mesh.pipeline,
            )
            for index, stage in self._stages.items()
        ]
        options: dict[str, Any] = {"loss_fn": lambda total, _: total, "scale_grads": False}
        if len(stages) > 1:
            return ScheduleInterleaved1F1B(stages, micro_steps, **options)
        return Schedule1F1B(stages[0], micro_steps, **options)
