"""The one forward pass that training, validation and inference all run, on every layout."""

from typing import Any

import torch
from torch import Tensor, nn

from ...data.rows.row import NO_TARGET
from ..model.interface import Counts, batch_arguments, split_output
from ..parallel.stage import Stage
from .loss import Kernels, cross_entropy
from .micro_batch import MicroBatch


class ModelWithLoss(Stage):
    """Runs one stage of the model and, on the last stage, the loss.

    Each target's nats and the sums of any auxiliary losses are stored on the `MicroBatch`. If
    that has a `readout`, the last stage returns its result, and there are no losses.
    """

    def __init__(
        self,
        model: nn.Module,
        last: bool,
        dtype: torch.dtype,
        kernels: Kernels,
        z_weight: float = 0.0,
    ) -> None:
        super().__init__(model, last, dtype)
        self.kernels, self.z_weight = kernels, z_weight
        self.arguments = batch_arguments(model)

    def forward(self, x: Tensor) -> Tensor:
        micro_batch: MicroBatch = self.queue.popleft()
        batch = micro_batch.batch
        arguments: dict[str, Any] = {name: micro_batch.argument(name) for name in self.arguments}
        if micro_batch.cached is not None:
            arguments["cached"] = micro_batch.cached
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            result = self.model(x, **arguments, **micro_batch.extras)
        output, aux = split_output(result)
        if self.last and micro_batch.readout:
            return micro_batch.readout(output)
        if self.last:
            z_weight = self.z_weight if torch.is_grad_enabled() else 0.0
            output, nats, z_loss = cross_entropy(
                output, batch.targets, self.kernels, micro_batch.scored, z_weight
            )
            if z_loss is not None:
                micro_batch.add_aux("z_loss", z_loss.double())
            if micro_batch.row_split:
                nats = micro_batch.row_split.gather(nats.detach())
            if micro_batch.repack is not None:
                nats = torch.where(micro_batch.repack >= 0, nats.flatten()[micro_batch.repack], 0)
            micro_batch.nats = nats[: micro_batch.rows]
        else:
            assert isinstance(output, Tensor)
            output = output.to(self.dtype).contiguous()
        if torch.is_grad_enabled() and not output.requires_grad:
            output.requires_grad_()  # backward also runs where all that took part is frozen
        for name, value in aux.items():
            if isinstance(value, Counts):
                micro_batch.counts[name] = value.values
                continue
            present = batch.targets != NO_TARGET  # under CP, each rank adds its own tokens' part
            if value.ndim == 0:
                total = value.double() * present.sum()
            else:
                total = torch.where(present, value, 0).sum(dtype=torch.float64)
            micro_batch.add_aux(name, total.detach())
            output = _AttachAuxLoss.apply(output, total)  # type: ignore[no-untyped-call]
        assert isinstance(output, Tensor)
        return output


class _AttachAuxLoss(torch.autograd.Function):
    """Attaches an auxiliary loss to a stage's output, so that backward minimises that loss too.

    This lets any stage add a loss without sending it down the pipeline. The objective is a plain
    sum until the update divides it, so the gradient of each auxiliary loss is 1.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float64)
