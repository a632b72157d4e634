"""Gives each rank some of a layer's experts, and sends the tokens to them (expert parallelism, EP).

Every rank routes its own tokens. One all-to-all takes a copy of each token to the ranks that hold
its experts, and a second brings the results back to be weighted and summed. The ranks first tell
each other how many tokens are coming, so an expert has no capacity and no token is dropped. The
price is that the host waits for those counts once in each layer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Shard, distribute_tensor

from .mesh import Mesh

# A rehearsal has no real routing, so it supposes that a rank is sent this many times its share.
REHEARSED_IMBALANCE = 2


def shard_experts(experts: nn.Module, mesh: Mesh) -> None:
    """Leaves this rank its run of the experts, and makes `experts` exchange tokens when called."""
    for name, whole in list(experts.named_parameters(recurse=False)):
        # Every rank already has the same weights, so none are sent.
        shard = distribute_tensor(
            whole.detach(), mesh.expert_parallel, [Shard(0)], src_data_rank=None
        )
        setattr(experts, name, nn.Parameter(shard, whole.requires_grad))
    # The sizes depend on the routing, so a compiled block runs this part eagerly.
    experts.forward = torch.compiler.disable(_Dispatcher(experts, mesh).forward)


class _Dispatcher:
    def __init__(self, experts: Any, mesh: Mesh) -> None:
        self._experts = experts
        self._compute: Callable[..., Tensor] = experts.forward
        self._ranks: int = mesh.layout.ep
        self._held: int = experts.num_experts // self._ranks
        self._group = None if mesh.rehearsal else mesh.expert_parallel.get_group()

    def forward(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Takes `[tokens, hidden_size]`, and two of `[tokens, top_k]`. Every rank must call it."""
        experts, top_k = self._ranks * self._held, choices.shape[-1]
        ordered, order = choices.flatten().sort(stable=True)
        bounds = torch.searchsorted(ordered, torch.arange(experts + 1, device=ordered.device))
        leaving = bounds.diff().view(self._ranks, self._held)
        arriving = self._exchange_counts(leaving)
        sent, received = torch.stack([leaving, arriving]).sum(2).tolist()
        order = order[: sum(sent)]  # an index beyond the experts means "none", and sorts last

        tokens = self._exchange(hidden.flatten(0, -2)[order // top_k], sent, received)
        held = torch.arange(self._held, device=order.device).repeat(self._ranks)
        owners = held.repeat_interleave(arriving.flatten(), output_size=sum(received))
        results = self._exchange(self._run_held(tokens, owners), received, sent)

        by_choice: Tensor = results.new_zeros(choices.numel(), results.shape[1])
        by_choice = by_choice.index_copy_(0, order, results).unflatten(0, weights.shape)
        return (by_choice * weights[..., None]).sum(-2).to(hidden.dtype)

    def _run_held(self, tokens: Tensor, owners: Tensor) -> Tensor:
        count = len(tokens)
        if not count:
            # With a token of zeros, the backward pass still reaches the weights and the exchange.
            tokens = torch.cat([tokens, tokens.new_zeros(1, tokens.shape[1])])
            owners = owners.new_zeros(1)
        with self._as_if_whole():
            results = self._compute(tokens, owners[:, None], tokens.new_ones(len(tokens), 1))
        return results[:count].to(tokens.dtype)

    @contextmanager
    def _as_if_whole(self) -> Iterator[None]:
        """Inside, the module looks as if this rank's experts were all that there are."""
        named = self._experts.named_parameters(recurse=False)
        local = {name: weight.to_local() for name, weight in named}
        attributes = vars(self._experts)  # which Python looks at before a module's parameters
        attributes.update(local, num_experts=self._held)
        try:
            yield
        finally:
            attributes["num_experts"] = self._held * self._ranks
            for name in local:
                del attributes[name]

    def _exchange_counts(self, leaving: Tensor) -> Tensor:
        """Returns how many tokens each rank sends to each expert here, as `[ranks, held]`."""
        if self._group is None:
            even_share = (leaving.sum() + leaving.numel() - 1) // leaving.numel()
            return (REHEARSED_IMBALANCE * even_share).expand_as(leaving)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=self._group)
        return arriving

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result: Tensor = _AllToAll.apply(rows, sent, received, self._group)  # type: ignore[no-untyped-call]
        return result


class _AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to each rank `r`. Their gradients return by the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, *ctx.way_back), None, None, None


def _all_to_all(
    rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None
) -> Tensor:
    arrived = rows.new_empty(sum(received), rows.shape[1])
    if group is None:  # a rehearsal
        return arrived.zero_()
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived
