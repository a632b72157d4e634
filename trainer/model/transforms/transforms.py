"""Changes a plain model before it is sharded: freezes weights, and adds the ones to train instead.

A transform only adds parameters, under names of its own. Sharding, the optimizer and checkpoints
then treat them like any others.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ...errors import RunError
from ...parallel.plan import ParallelPlan
from ..config import LoraConfig
from ..names import hugging_face_name
from ..saved import Adapter
from . import added_tokens, lora

_ADDED = (lora.A, lora.B, added_tokens.DELTAS, added_tokens.IDS)


def is_added(name: str) -> bool:
    """Returns whether a transform added the tensor of this name."""
    return name.rpartition(".")[2] in _ADDED


@dataclass(frozen=True)
class Transforms:
    freeze: tuple[str, ...]
    lora: LoraConfig | None
    token_ids: tuple[int, ...]  # of the added tokens, in order
    seed: int

    @property
    def changes_anything(self) -> bool:
        return bool(self.freeze or self.lora or self.token_ids)

    def apply(self, model: nn.Module) -> nn.Module:
        self._freeze(model)
        if config := self.lora:
            chosen = lora.linear_layers(model, config.targets).values()
            layers = [layer for layer in chosen if layer.get_parameter("weight").requires_grad]
            if not layers:
                raise RunError("model.freeze covers every layer in model.lora.targets; narrow it")
            model.requires_grad_(False)
            for layer in layers:
                lora.add_adapter(layer, config.rank, self._alpha / config.rank, config.dropout)
        if self.token_ids:
            added_tokens.add_token_deltas(model, self.token_ids)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise RunError("model.freeze covers every weight, so nothing is left to train")
        for name, tensor in chain(model.named_parameters(), model.named_buffers()):
            if is_added(name) and not tensor.is_meta:
                tensor.detach().copy_(self._initial_value(name, tensor))
        return model

    def extend(self, plan: ParallelPlan) -> ParallelPlan:
        """Returns a plan that also starts and divides the tensors that `apply` adds."""

        def initialize(others: Callable[[str, Tensor], Tensor], name: str, like: Tensor) -> Tensor:
            return (self._initial_value if is_added(name) else others)(name, like)

        def after_tensor(model: nn.Module) -> None:
            if plan.after_tensor:
                plan.after_tensor(model)
            _place_added_parameters(model)

        own = plan.initialize and partial(initialize, plan.initialize)
        return replace(plan, initialize=own, after_tensor=after_tensor)

    def adapter_of(self, model: nn.Module) -> Adapter | None:
        """Describes the adapter that `apply` gave to `model`, in PEFT's terms."""
        if self.lora is None:
            return None
        modules = {hugging_face_name(name): module for name, module in model.named_modules()}
        adapted = [name for name, module in modules.items() if hasattr(module, lora.A)]
        # Servers expect names such as q_proj, so use those if they choose the same layers.
        endings = sorted({name.rpartition(".")[2] for name in adapted})
        alike = [name for name in modules if name.rpartition(".")[2] in endings]
        return Adapter(
            r=self.lora.rank,
            lora_alpha=self._alpha,
            lora_dropout=self.lora.dropout,
            target_modules=endings if alike == adapted else adapted,
            fan_in_fan_out=lora.is_transposed(modules[adapted[0]]),
        )

    @property
    def _alpha(self) -> float:
        assert self.lora is not None
        return self.lora.alpha or 2 * self.lora.rank

    def _freeze(self, model: nn.Module) -> None:
        named = model.named_parameters(remove_duplicate=False)  # a tied weight has two names
        parameters = {hugging_face_name(name): parameter for name, parameter in named}
        for pattern in self.freeze:
            # The start of a name may be left out, and a module's name stands for all its weights.
            spellings = [f"{start}{pattern}{end}" for start in ("", "*.") for end in ("", ".*")]
            if not (found := [n for n in parameters if any(fnmatchcase(n, p) for p in spellings)]):
                first, second, *_, last = parameters
                raise RunError(
                    f'model.freeze: "{pattern}" matches no parameter. They have names such as '
                    f"{first}, {second} and {last}; * stands for any text"
                )
            for name in found:
                parameters[name].requires_grad_(False)

    def _initial_value(self, name: str, like: Tensor) -> Tensor:
        if name.endswith(added_tokens.IDS):
            return torch.tensor(self.token_ids)
        if name.endswith(added_tokens.DELTAS):
            return torch.zeros(like.shape)
        return lora.initial_value(name, like.shape, self.seed)


def _place_added_parameters(model: nn.Module) -> None:
    """A TP style divides all of a layer's parameters as it does the weight, which suits no adapter.

    The model is still on the meta device, so there are no values to keep.
    """
    for layer in model.modules():
        for name, placement in chain(
            lora.tensor_parallel_placements(layer), added_tokens.tensor_parallel_placements(layer)
        ):
            old = layer.get_parameter(name)
            assert isinstance(old, DTensor) and old.is_meta
            blank = torch.empty(old.shape, dtype=old.dtype, device="meta")
            placed = distribute_tensor(blank, old.device_mesh, [placement], src_data_rank=None)
            layer.register_parameter(name, nn.Parameter(placed))
