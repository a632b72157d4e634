"""Computes the routers' balancing loss, and counts the tokens that each expert is sent.

A router that is left alone learns to favour a few experts. The Switch Transformer's loss pushes
back: it is experts × Σ fraction × probability, where `fraction` is the share of tokens that have an
expert among their top k, and `probability` is the router's mean probability for that expert.

transformers takes both means over the whole batch, so its loss changes with how a batch is split.
Here they are taken over the real tokens of one row in one layer. A row's loss is the mean over the
layers, and counts once for each of the row's targets, as its cross-entropy does.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...errors import LoneRankError
from ..interface import Counts
from .experts import takes_choices

# What configs call the loss's coefficient.
COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


class SumsOverRow(Protocol):
    """All that is needed here of a row that CP has split among ranks."""

    def sum(self, tensor: Tensor) -> Tensor: ...


@dataclass(eq=False)
class _Routing:
    """Watches one router and its experts. The hooks only keep references, and compute nothing.

    So recomputation, which runs them again after `watching` has ended, repeats the same operators.
    """

    name: str
    experts: int
    logits_at: int | None = None  # among the router's outputs, or None if no router was found
    top_k: int | None = None  # only if no module takes the choices, which then follow the logits
    watching: bool = False
    # An entry for each call, as a model may run a layer more than once, and a stage not at all.
    logits: list[Tensor] = field(default_factory=list)
    choices: list[Tensor] = field(default_factory=list)

    def after_router(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.watching:
            self.logits.append(output if isinstance(output, Tensor) else output[self.logits_at])

    def before_experts(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if self.watching:
            self.choices.append(args[1])

    def take(self) -> tuple[list[Tensor], list[Tensor]]:
        logits, choices = self.logits, self.choices
        self.logits, self.choices, self.watching = [], [], False
        return logits, [x.topk(self.top_k).indices for x in logits] if self.top_k else choices


class Balancing:
    """Turns what the routers did between `start` and `finish` into auxiliary losses and counts."""

    def __init__(self, routings: list[_Routing], key: str, coefficient: float) -> None:
        self._routings, self._key, self._coefficient = routings, key, coefficient
        self._routers = sum(routing.logits_at is not None for routing in routings)
        self.problem: str | None = None
        if coefficient and not self._routers:
            self.problem = (
                f"the config has {key} {coefficient:g}, but the model does not publish one router "
                "logit for each token and expert, so no balancing loss is trained"
            )

    @classmethod
    def attach(cls, lm: Any, layers: nn.ModuleList) -> "Balancing | None":
        """Hooks the routers and experts in `layers`. Returns None if there are none."""
        routers = _published_routers(lm)
        routings = [r for i, layer in enumerate(layers) for r in _watch(str(i), layer, routers)]
        parts = layers.named_modules()
        has_experts = any(part in routers or name.endswith(".experts") for name, part in parts)
        if not (routings or has_experts):
            return None
        return cls(routings, *_coefficient(lm.config.get_text_config()))

    def start(self) -> None:
        for routing in self._routings:
            routing.logits, routing.choices, routing.watching = [], [], True

    def finish(self, real: Tensor, row_split: SumsOverRow | None) -> dict[str, Tensor | Counts]:
        """Returns this stage's part of `router_loss`, and the load of each of its layers.

        `real` is `[rows, width]`, and false in padding and filler. Under CP every rank of a row
        must call this, and run backward through the result.
        """
        result: dict[str, Tensor | Counts] = {}
        picked, probabilities = [], []  # sums over this rank's tokens, each [rows, experts]
        for routing in self._routings:
            logits, choices = routing.take()
            if any(chosen.shape[:-1].numel() != real.numel() for chosen in choices):
                self._refuse_partial_routing(routing)
                continue
            if choices:
                load = torch.stack([_count(chosen, real, routing.experts) for chosen in choices])
                result[f"expert_load/{routing.name}"] = Counts(load.sum((0, 1)))
            for scores in logits if self._coefficient else ():
                exact = torch.promote_types(scores.dtype, torch.float32)
                shares = scores.reshape(*real.shape, -1).softmax(-1, dtype=exact)
                top_k, experts = choices[0].shape[-1], shares.shape[-1]
                picked.append(_count(shares.topk(top_k).indices, real, experts))
                summed = torch.where(real[..., None], shares, 0).sum(1)
                probabilities.append(summed * (experts / len(logits)))
        if picked:
            loss = _row_losses(torch.cat(picked, 1), torch.cat(probabilities, 1), real, row_split)
            loss = loss * (self._coefficient / self._routers)
            result["router_loss"] = loss[:, None].expand_as(real)
        return result

    def _refuse_partial_routing(self, routing: _Routing) -> None:
        if self._coefficient:
            raise LoneRankError(
                f"the router of layer {routing.name} sees only some of the tokens, so it has no "
                f"balancing loss for each row; set {self._key} to 0 in the model's config"
            )


def _count(choices: Tensor, real: Tensor, experts: int) -> Tensor:
    """Returns how many real tokens of each row chose each expert, as `[rows, experts]`."""
    choices = choices.reshape(*real.shape, -1).long()
    # The extra column takes the padding, and any index beyond the experts, which means "none".
    choices = torch.where(real[..., None], choices.clamp(max=experts), experts).flatten(1)
    counts = choices.new_zeros(len(real), experts + 1)
    return counts.scatter_add_(1, choices, torch.ones_like(choices))[:, :experts]


def _row_losses(
    picked: Tensor, probabilities: Tensor, real: Tensor, row_split: SumsOverRow | None
) -> Tensor:
    counts = torch.cat([real.sum(1, keepdim=True), picked], 1)
    counts = (counts if row_split is None else row_split.sum(counts)).to(probabilities.dtype)
    tokens = counts[:, :1].clamp(min=1)
    losses: Tensor = (counts[:, 1:] / tokens * probabilities / tokens).sum(1)
    if row_split is not None:
        losses = _SumOverRow.apply(losses, row_split)  # type: ignore[no-untyped-call]
    return losses


class _SumOverRow(torch.autograd.Function):
    """Sums over the CP ranks in both directions, as each weighs a row by only its own targets."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, row_split: SumsOverRow) -> Tensor:
        ctx.row_split = row_split
        return row_split.sum(part)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.row_split.sum(gradient.contiguous()), None


def _coefficient(config: Any) -> tuple[str, float]:
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for key in COEFFICIENTS:
            if value := getattr(part, key, None):
                return key, float(value)
    return COEFFICIENTS[0], 0.0


def _published_routers(lm: Any) -> dict[nn.Module, int]:
    """Maps each module that transformers takes router logits from to their place in its output."""
    routers = {}
    for model in lm.modules():
        published = getattr(model, "can_record_outputs", {}).get("router_logits") or []
        for recorder in published if isinstance(published, list) else [published]:
            kind: Any = getattr(recorder, "target_class", recorder)
            within = (getattr(recorder, "layer_name", None) or "").strip(".")
            place = getattr(recorder, "index", 1)  # transformers' default, for a bare class
            for name, module in model.named_modules() if isinstance(kind, type) else ():
                if isinstance(module, kind) and (not within or f".{within}." in f".{name}."):
                    routers[module] = place
    return routers


def _watch(name: str, layer: nn.Module, routers: dict[nn.Module, int]) -> Iterator[_Routing]:
    """Hooks each set of experts in a layer. A second set in layer 3 is named `3.1`."""
    for number, (router, experts) in enumerate(_pairs(layer, routers)):
        routing = _Routing(f"{name}.{number}" if number else name, (experts or router).num_experts)
        if router is not None:
            routing.logits_at = routers[router]
            router.register_forward_hook(routing.after_router)
        if experts is None:
            routing.top_k = router.top_k
        else:
            experts.register_forward_pre_hook(routing.before_experts)
        yield routing


def _pairs(layer: nn.Module, routers: dict[nn.Module, int]) -> Iterator[tuple[Any, Any]]:
    """Yields each router with the experts beside it. Either is None if it cannot be found."""
    unpaired = [module for module in layer.modules() if module in routers]
    for parent in layer.modules():
        for experts in filter(takes_choices, parent.children()):
            router = next((module for module in parent.modules() if module in unpaired), None)
            unpaired = [module for module in unpaired if module is not router]
            yield router, experts
    for router in unpaired:
        # With no experts to watch, it must be plain: one logit for each, and the top k chosen.
        outputs = {len(weight) for weight in router.parameters()}
        if hasattr(router, "top_k") and outputs == {getattr(router, "num_experts", None)}:
            yield router, None
