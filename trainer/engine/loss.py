"""Computes cross-entropy in chunks of tokens, so that a batch's logits never all exist at once.

The logits, `[tokens, vocabulary]`, are often the largest tensor in a step. So a model may return a
`Projection` in their place: its last hidden states and its output weight. The loss then computes
one chunk's logits, takes their loss and gradients, and frees them before the next chunk. It leaves
out the tokens that have no target, such as prompts and padding. A model that returns plain logits
gets PyTorch's ordinary cross-entropy.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from ...data.rows.row import NO_TARGET
from .. import devices
from ..model.interface import DeferredLogits
from ..torch_internals import assert_on_device, mark_length_as_varying

# Matmuls are faster on a round number of rows, and oneDNN makes a kernel for each shape it meets.
_TOKEN_MULTIPLE = 16


def _at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _log_partition(logits: Tensor) -> Tensor:
    return _at_least_fp32(logits).logsumexp(-1)


def _target_logits(logits: Tensor, columns: Tensor) -> Tensor:
    """Returns each token's logit for its target, or 0 if this vocabulary slice lacks the target."""
    if not logits.shape[1]:
        return _at_least_fp32(logits.new_zeros(len(logits)))
    inside = columns.clamp(0, logits.shape[1] - 1)
    return _at_least_fp32(logits.gather(1, inside[:, None])[:, 0]) * (inside == columns)


def _to_gradient(
    logits: Tensor,
    log_partition: Tensor,
    columns: Tensor,
    z_factor: Tensor | None,
    softcap: float | None,
) -> None:
    """Overwrites `logits` with the loss's gradient: their softmax minus the one-hot target."""
    is_target = torch.arange(logits.shape[1], device=logits.device) == columns[:, None]
    probabilities = (_at_least_fp32(logits) - log_partition[:, None]).exp()
    if z_factor is not None:
        probabilities *= z_factor[:, None]
    gradient = torch.where(is_target, probabilities - 1, probabilities)
    if softcap:  # the slope of tanh, from its value
        gradient *= 1 - (_at_least_fp32(logits) / softcap).square()
    logits.copy_(gradient)


def _add(total: Tensor, part: Tensor) -> None:
    total += part  # worth compiling, as eager mode makes a full-size copy when the dtypes differ


@dataclass(frozen=True)
class Kernels:
    """The steps of the chunked loss that can be compiled. By default they run eagerly."""

    log_partition: Callable[[Tensor], Tensor] = _log_partition
    to_gradient: Callable[..., None] = _to_gradient
    add: Callable[[Tensor, Tensor], None] = _add

    def compiled(self) -> "Kernels":
        return Kernels(
            _compiled_for_any_length(self.log_partition),
            _compiled_for_any_length(self.to_gradient),
            torch.compile(self.add),
        )


def _compiled_for_any_length(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Each batch has another count of targets, which must not make the kernel compile again."""
    graph = torch.compile(kernel)

    def compiled(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor):
                mark_length_as_varying(argument)
        return graph(*arguments)

    return compiled


class Losses(NamedTuple):
    objective: Tensor  # what is differentiated: the sum of the other two
    nats: Tensor  # of each position, and 0 where there is no target
    z_loss: Tensor | None  # summed over the targets


class VocabularySlice(NamedTuple):
    """This rank's part of a `Projection`, as plain tensors. Without TP it is the whole."""

    hidden: Tensor  # of every token
    weight: Tensor  # the rows from `first_token` on
    first_token: int
    widest: int  # the most rows that any rank has
    group: dist.ProcessGroup | None  # the ranks that have the other slices
    bias: Tensor | None
    softcap: float | None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = devices.of(hidden.device).matmul(hidden, self.weight.T)
        if self.bias is not None:
            logits += self.bias
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits


def vocabulary_slice(projection: DeferredLogits) -> VocabularySlice:
    """Every TP rank must call this."""
    hidden, weight, bias, softcap = projection
    if not isinstance(weight, DTensor):
        return VocabularySlice(hidden, weight, 0, len(weight), None, bias, softcap)
    mesh = weight.device_mesh
    assert weight.placements[0].is_shard(0), "TP must divide a Projection's weight by row"
    if not isinstance(hidden, DTensor):  # without sequence parallelism, each rank has it whole
        hidden = DTensor.from_local(hidden, mesh, [Replicate()], run_check=False)
    widest = math.ceil(len(weight) / mesh.size())  # the last slices may be narrower, or empty
    hidden = hidden.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    first_token = widest * mesh.get_local_rank()
    rows, bias = weight.to_local(), bias.to_local() if isinstance(bias, DTensor) else bias
    return VocabularySlice(hidden, rows, first_token, widest, mesh.get_group(), bias, softcap)


def tokens_to_score(targets: Tensor) -> Tensor:
    """Returns the places, in the flattened rows, of every target and of a few tokens besides.

    Give it the host's copy of `targets`, so that counting them does not wait for a GPU.
    """
    absent = targets.flatten() == NO_TARGET
    count = max(1, len(absent) - int(absent.sum()))
    return absent.argsort(stable=True)[: math.ceil(count / _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE]


def cross_entropy(
    output: Tensor | DeferredLogits,
    targets: Tensor,
    kernels: Kernels,
    scored: Tensor | None = None,
    z_weight: float = 0.0,
) -> Losses:
    """Computes deferred logits only at the places `scored`, which by default are all of them.

    The z-loss of a target is `z_weight` times the square of its softmax's log-partition.
    """
    if isinstance(output, Tensor):
        logits = _at_least_fp32(output.full_tensor() if isinstance(output, DTensor) else output)
        nats = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        total, nats = nats.sum(), nats.detach().view_as(targets)
        if not z_weight:
            return Losses(total, nats, None)
        counted = torch.where(targets != NO_TARGET, logits.logsumexp(-1), 0)
        z_loss = z_weight * counted.square().sum()
        return Losses(total + z_loss, nats, z_loss.detach())

    # A target past the vocabulary would match no logit, and get a wrong but plausible loss.
    assert_on_device(targets.max() < len(output.weight), "a target is past the model's vocabulary")
    mine, tokens = vocabulary_slice(output), targets.numel()
    device = devices.of(mine.hidden.device)
    # Each chunk has a collective, so their size must not depend on this rank's own slice. Nor does
    # it depend on the count of targets, so fewer targets never take more memory.
    size = math.ceil(tokens / math.ceil(tokens * mine.widest / device.logits_per_chunk))
    scored = torch.arange(tokens, device=targets.device) if scored is None else scored
    with torch.autocast(device.location.type, enabled=False):
        total, nats, z_loss = _ChunkedCrossEntropy.apply(  # type: ignore[no-untyped-call]
            mine.hidden.flatten(0, 1),
            mine.weight,
            mine.bias,
            mine,
            targets.flatten(),
            scored.split(size),
            z_weight,
            kernels,
            torch.is_grad_enabled(),
        )
    return Losses(total, nats.view_as(targets), z_loss if z_weight else None)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes each chunk's gradients in `forward`, so that its logits are never computed twice.

    `backward` only scales the stored gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mine: VocabularySlice,  # has the same tensors, which autograd cannot see in it
        targets: Tensor,
        chunks: Sequence[Tensor],  # the places of each one's tokens
        z_weight: float,
        kernels: Kernels,
        training: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        device = devices.of(hidden.device)
        mine = mine._replace(weight=weight.to(hidden.dtype))
        nats = _at_least_fp32(hidden.new_zeros(len(hidden)))
        z_loss = nats.new_zeros(())
        if training:
            ctx.hidden_gradient = torch.zeros_like(hidden)
            ctx.weight_gradient = ctx.bias_gradient = None
            if ctx.needs_input_grad[1]:  # a frozen head saves a third of the work
                ctx.weight_gradient = torch.zeros_like(weight, dtype=nats.dtype)
            if bias is not None and bias.requires_grad:
                ctx.bias_gradient = torch.zeros_like(bias, dtype=nats.dtype)

        for chunk in chunks:
            states, wanted = hidden[chunk], targets[chunk]
            present, columns = wanted != NO_TARGET, wanted - mine.first_token
            logits = mine.logits(states)
            log_partition, picked = kernels.log_partition(logits), _target_logits(logits, columns)
            if mine.group is not None:
                log_partition, picked = _across_vocabulary(log_partition, picked, mine.group)
            nats[chunk] = torch.where(present, log_partition - picked, 0)
            z_factor = None
            if z_weight:  # the log-partition's own gradient is the softmax
                counted = torch.where(present, log_partition, 0)
                z_loss += z_weight * counted.square().sum()
                z_factor = 1 + 2 * z_weight * counted
            if training:
                # An infinite partition zeroes the gradient where there is no target.
                log_partition = torch.where(present, log_partition, torch.inf)
                kernels.to_gradient(logits, log_partition, columns, z_factor, mine.softcap)
                ctx.hidden_gradient[chunk] = device.matmul(logits, mine.weight)
                if ctx.bias_gradient is not None:
                    ctx.bias_gradient += logits.sum(0, dtype=nats.dtype)
                if ctx.weight_gradient is not None:
                    device.add_product(ctx.weight_gradient, logits.T, states, kernels.add)
            del logits  # before the next chunk's are made
        ctx.mark_non_differentiable(nats, z_loss)
        return nats.sum() + z_loss, nats, z_loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        stored = ctx.hidden_gradient, ctx.weight_gradient, ctx.bias_gradient
        gradients = [None if gradient is None else gradient.mul_(scale) for gradient in stored]
        del ctx.hidden_gradient, ctx.weight_gradient, ctx.bias_gradient
        return *gradients, *[None] * 6


def _across_vocabulary(
    log_partition: Tensor, picked: Tensor, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    """Combines the TP ranks' results for their vocabulary slices. All of `group` must call this."""
    parts = picked.new_zeros(group.size(), 2, len(picked))
    parts[group.rank()] = torch.stack([log_partition, picked])
    dist.all_reduce(parts, group=group)
    return parts[:, 0].logsumexp(0), parts[:, 1].sum(0)
