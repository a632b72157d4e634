"""Makes the `ModelSpec` of a user's own module."""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import RunError
from ..parallel.copying import copy_model
from ..parallel.layout import Divisibility
from ..parallel.plan import ParallelPlan
from .config import ModelConfig
from .interface import extra_arguments, takes_document_bounds
from .spec import ModelSpec, tokenizer_for

log = logging.getLogger(__name__)


def from_module(
    model: nn.Module,
    plan: ParallelPlan,
    section: ModelConfig,
    tokenizer_spec: str | None,
    seed: int,
) -> ModelSpec:
    """Returns the spec of a user's own model."""
    settings = section.settings()
    if section.from_pretrained or settings.keys() - {"bos_token_id", "eos_token_id", "vocab_size"}:
        raise RunError("model: the recipe describes a model and Trainer was given one; keep one")
    if changes := section.changes():
        raise RunError(f"model.{changes[0]} is for a recipe's model; change your own one yourself")
    if plan.initialize is None and any(p.is_meta for p in model.parameters()):
        raise RunError("a model on the meta device needs a ParallelPlan with `initialize`")
    if plan.initialize:
        plan = replace(plan, initialize=partial(_seeded_value, plan.initialize, seed, set()))
    no_stages = "give Trainer a ParallelPlan with `keep_stage` and `hidden_size`"
    return ModelSpec(
        partial(copy_model, model),
        plan,
        Divisibility(
            no_tp_reason=None if plan.tensor else "give Trainer a ParallelPlan with `tensor`",
            no_pp_reason=None if plan.keep_stage and plan.hidden_size else no_stages,
            no_cp_reason="heldout cannot split the attention of your own module",
            no_ep_reason="heldout cannot find the experts of your own module",
        ),
        {"tensors": _digest({name: list(t.shape) for name, t in model.state_dict().items()})},
        takes_document_bounds(model),
        tokenizer_for(tokenizer_spec, settings) if tokenizer_spec else None,
        vocab_size=section.vocab_size,
        sees_images="pixel_values" in extra_arguments(model),
    )


def _seeded_value(
    initialize: Callable[[str, Tensor], Tensor],
    seed: int,
    warned: set[str],
    name: str,
    like: Tensor,
) -> Tensor:
    """Calls a user's `initialize` with the RNG seeded by the tensor's name, and checks the result.

    Each pipeline stage asks for different tensors, so a single stream of random numbers would give
    different weights on different layouts.
    """
    torch.manual_seed(int(_digest([seed, name]), 16))
    value = initialize(name, like)
    if not isinstance(value, Tensor) or value.is_meta or value.shape != like.shape:
        raise RunError(
            f"the plan's initialize must return a real tensor of {list(like.shape)} for {name}; "
            "the one that it is given is on the meta device"
        )
    whole_numbers = not (like.is_floating_point() or like.is_complex())
    if whole_numbers and name not in warned and not value.to(like.dtype).to(value).equal(value):
        warned.add(name)
        log.warning("the plan's initialize gave %s values that %s cannot hold", name, like.dtype)
    return value


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
