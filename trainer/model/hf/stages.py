"""Cuts a transformers model into pipeline stages, by the plan that its config publishes.

Every stage runs the model's own `forward`, which makes the masks and the rotary tables as usual.
The modules of other stages are replaced by stand-ins. Those before the stage return what it
received from the previous one, and those after it end the pass with what it must send.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...errors import LoneRankError
from .anatomy import first_tensor, name_of, text_model


class Reached(Exception):
    """Ends a forward pass early, at a module whose input is all that is wanted."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


@dataclass
class Relay:
    """What a stage's stand-ins share during one forward pass."""

    received: Tensor | None = None
    sent: Tensor | None = None


@dataclass(frozen=True)
class StageParts:
    """The names of the modules that only the first stage or only the last stage has."""

    first: tuple[str, ...]
    last: tuple[str, ...]


def stage_parts(lm: Any, layers: str | None) -> StageParts | str:
    """Reads the config's plan. Returns the reason if it gives no way to cut this model."""
    config = lm.config.get_text_config()
    decoder, _, stack = (layers or "").rpartition(".")
    order = list(getattr(config, "base_model_pp_plan", None) or ())
    if stack not in order or lm.get_output_embeddings() is None:
        return f"{config.model_type} publishes no pipeline plan (base_model_pp_plan)"
    modules, at = dict(lm.named_modules()), order.index(stack)
    first, last = (
        [full for name in names if (full := f"{decoder}.{name}") in modules]
        for names in (order[:at], order[at + 1 :])
    )
    last.append(name_of(lm.get_output_embeddings(), lm))
    if (text := text_model(lm)) is not lm:  # the vision tower and its projector
        owner = name_of(text, lm).rpartition(".")[0]
        beside = lm.get_submodule(owner).named_children()
        names = [f"{owner}.{name}".lstrip(".") for name, module in beside if module is not text]
        first += [name for name in names if name not in last]
    placed = tuple(f"{name}." for name in (*first, layers, *last))
    if left := [name for name, _ in lm.named_parameters() if not name.startswith(placed)]:
        return f"{config.model_type}'s pipeline plan gives no stage to {left[0]}"
    return StageParts(tuple(first), tuple(last))


def keep_layers(lm: nn.Module, layers: str, parts: StageParts, kept: range, outputs: int) -> Relay:
    """Replaces all that the stage with the layers `kept` lacks.

    `outputs` is the length of the tuple that a layer returns, or 0 if it returns a tensor.
    """
    relay, stack = Relay(), lm.get_submodule(layers)
    assert isinstance(stack, nn.ModuleList)

    def replace(names: Sequence[str], kind: type["_StandIn"], outputs: int) -> None:
        for name in names:
            lm.set_submodule(name, kind(lm.get_submodule(name), relay, outputs))

    names = [f"{layers}.{index}" for index in range(len(stack))]
    replace(names[: kept.start], _Earlier, outputs)
    replace(names[kept.stop :], _Later, outputs)
    replace(parts.first if kept.start else (), _Earlier, 0)
    replace(parts.last if kept.stop < len(stack) else (), _End, 0)
    return relay


class Placeholder(nn.Module):
    """Has no weights, but keeps the settings of the module that it replaces, for others to read."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        settings = vars(original).items()
        vars(self).update({k: v for k, v in settings if k[0] != "_" and not callable(v)})


class _StandIn(Placeholder):
    def __init__(self, original: nn.Module, relay: Relay, outputs: int) -> None:
        super().__init__(original)
        self.relay, self.outputs = relay, outputs

    def as_output(self, hidden: Tensor | None) -> Any:
        return (hidden, *[None] * (self.outputs - 1)) if self.outputs else hidden


class _Earlier(_StandIn):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.as_output(self.relay.received)


class _Later(_StandIn):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = first_tensor(args, kwargs)
        # Qwen3-VL adds to the hidden states between its first layers, which only images show.
        if self.relay.sent is not None and hidden is not self.relay.sent:
            raise LoneRankError(
                "this model changes its hidden states between the layers of a later pipeline "
                "stage, as some do with images; use fewer stages, or no parallelism.pp"
            )
        self.relay.sent = hidden
        return self.as_output(hidden)


class _End(_Later):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise Reached(super().forward(*args, **kwargs))
