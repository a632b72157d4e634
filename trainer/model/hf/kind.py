"""Makes the `ModelSpec` of a transformers model, from its config and what the probe finds."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from ....data.tokens.tokenizer import Tokenizer
from ...errors import RunError
from ...parallel.layout import Divisibility
from ...parallel.mesh import Mesh
from ...parallel.plan import ParallelPlan
from ..decoder_plan import layers_of_stage
from ..limits import check_parameters
from ..saved import WeightSource
from ..spec import ModelSpec
from ..weights import Weights
from .anatomy import setting
from .building import blank_lm, sees_images
from .configs import causal_part, describe, left_out_vision, widths_of
from .experts import expert_limits, expert_modules, prepare_experts
from .longrope import original_context
from .miniature import miniature
from .model import TransformersModel
from .probe import Findings, probe
from .routers import COEFFICIENTS
from .stages import stage_parts
from .tensor_check import check_tensor_plan
from .tensor_plan import complete_styles, published_plan, split_widths, tensor_styles

_IDS = ("bos_token_id", "eos_token_id")
_SIZES = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
_PROBED: dict[object, Findings] = {}  # as a command may plan one model several times


@dataclass(frozen=True)
class ModelRules:
    """What a run's first version settled of its transformers model. The defaults are today's."""

    rope_per_window: bool = True
    balances_experts: bool = True
    # If given, only these were packed. A model whose results follow the batch's shape stays so.
    packed_families: Collection[str] | None = None
    adapter_has_dropout: bool = False

    def packs(self, config: Mapping[str, Any]) -> bool:
        """A model with its own code (`auto_map`) could claim any family's name."""
        return config["model_type"] in (self.packed_families or ()) and not config.get("auto_map")


@dataclass(frozen=True)
class TransformersKind:
    """A model that runs through transformers. Its counterpart is `NativeKind`, in `plain.py`."""

    config: Any
    origin: str
    overrides: dict[str, Any]
    rules: ModelRules
    seq_len: int

    @property
    def text_config(self) -> dict[str, Any]:
        text = self.config.get_text_config()
        return {key: setting(text, key) for key in (*_SIZES, *_IDS, "pad_token_id")}

    def like_stored(self, stored: Mapping[str, Any]) -> "TransformersKind":
        """Leaves out the vision tower if the checkpoint that has this config.json did."""
        return replace(self, config=causal_part(self.config)) if left_out_vision(stored) else self

    def spec(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        weights: Weights,
        source: Callable[[], WeightSource],
    ) -> ModelSpec:
        config, trusted, rules = copy.deepcopy(self.config), weights.trust_remote_code, self.rules
        config.get_text_config().vocab_size = vocab_size
        described = describe(config, self.origin)
        found = _under_rules(_probed(config, trusted, self.seq_len), config, rules)

        def build() -> TransformersModel:
            prepare_experts(lm := blank_lm(config, trusted))
            options = {"rope_per_window": rules.rope_per_window, "balances": rules.balances_experts}
            return TransformersModel(lm, found.shortcuts, **options)

        def check_layout(mesh: Mesh) -> None:
            if (tp := mesh.layout.tp) > 1:
                small = partial(miniature, config, trusted, tp)
                check_tensor_plan(lambda: TransformersModel(small(), found.shortcuts), mesh)

        try:
            blank = build()
        except (ArithmeticError, MemoryError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0] or "out of memory"
            raise RunError(
                f'model: transformers cannot build "{self.origin}" ({reason:.300}); check the '
                "sizes in its config.json and in model.config"
            ) from error
        check_parameters(sum(weight.numel() for weight in blank.parameters()))
        reader = cache(lambda: weights.of_transformers(source(), config))
        # A resume may change the balancing loss's weight, as it may the learning rate.
        free = (*_IDS, *(COEFFICIENTS if rules.balances_experts else ()))
        return ModelSpec(
            build,
            _plan(blank, found, reader),
            _divisibility(blank, found),
            {key: self.text_config[key] for key in _SIZES} | {"vocab_size": vocab_size},
            found.shortcuts.packing,
            tokenizer,
            described,
            vocab_size,
            widths_of,
            check_weights=reader,
            changes={"model.config": _without(self.overrides, free) or None},
            check_layout=check_layout,
            sees_images=sees_images(config),
            idle_share=_idle_share(blank),
            recomputes=found.recomputes,
            notes=_notes(blank, found),
        )


def _without(overrides: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """A vision-language model has its coefficient under `text_config`."""
    parts = {k: _without(v, COEFFICIENTS) for k, v in overrides.items() if k == "text_config"}
    kept = {**overrides, **parts}
    return {k: v for k, v in kept.items() if k not in keys and parts.get(k) != {}}


def _idle_share(blank: TransformersModel) -> float:
    """Returns the share of the weights that belong to experts that a token is not sent to."""
    chosen = setting(blank.lm.config.get_text_config(), "num_experts_per_tok")
    stacks = [weight for module in expert_modules(blank) for weight in module.parameters()]
    idle = sum(w.numel() * (1 - chosen / len(w)) for w in stacks) if type(chosen) is int else 0
    return idle / sum(weight.numel() for weight in blank.parameters())


def _probed(config: Any, trusted: bool, seq_len: int) -> Findings:
    if (key := (type(config), config.to_json_string(), seq_len)) not in _PROBED:
        _PROBED[key] = probe(config, trusted, seq_len)
    return _PROBED[key]


def _under_rules(found: Findings, config: Any, rules: ModelRules) -> Findings:
    if rules.packed_families is None:
        return found
    # The shapes of the batch decide dropout's masks, and LongRoPE's factors if they follow it.
    follows_batch = not rules.rope_per_window and original_context(config.to_dict())
    if not (found.draws_random_numbers or rules.adapter_has_dropout or follows_batch):
        return found
    shortcuts = replace(found.shortcuts, attention=False, packing=rules.packs(config.to_dict()))
    reason = "this run keeps the attention that an earlier heldout began it with"
    return replace(found, shortcuts=replace(shortcuts, mixers=()), no_cp_reason=reason)


def _plan(blank: TransformersModel, found: Findings, reader: Callable[[], Any]) -> ParallelPlan:
    buffers, lm = dict(blank.named_buffers(remove_duplicate=False)), blank.lm
    persistent = blank.state_dict().keys()

    def initialize(name: str, like: Tensor) -> Any:
        stored = reader()(name) if name in persistent else None
        return buffers[name] if stored is None else stored

    def keep_stage(model: nn.Module, stage: int, stages: int) -> None:
        parts = stage_parts(lm, blank.layers_name)
        assert isinstance(model, TransformersModel) and not isinstance(parts, str)
        model.keep_layers(parts, layers_of_stage(model.depth, stage, stages), found.layer_outputs)

    def blocks(model: Any) -> list[nn.Module]:
        # Layers that fail to recompute, as reversible ones do, may also go round FSDP's hooks.
        return list(model.blocks()) if found.recomputes or found.failure else []

    return ParallelPlan(
        blocks=blocks,
        tensor=tensor_styles,
        keep_stage=keep_stage,
        hidden_size=getattr(lm.config.get_text_config(), "hidden_size", None),
        initialize=initialize,
        after_tensor=complete_styles,
        experts=expert_modules,
    )


def _divisibility(blank: TransformersModel, found: Findings) -> Divisibility:
    text, no_tp_reason = blank.lm.config.get_text_config(), found.failure
    if not published_plan(text):
        no_tp_reason = f"{text.model_type} publishes no tensor-parallel plan (base_model_tp_plan)"
    widths = {} if no_tp_reason else split_widths(blank)
    splits_keys = any(name.endswith(".k_proj") for name in widths)
    experts, no_ep_reason = expert_limits(blank.lm)
    return Divisibility(
        kv_heads=setting(text, "num_key_value_heads") if splits_keys else None,
        layers=blank.depth,
        no_tp_reason=no_tp_reason,
        no_pp_reason=found.failure or found.no_pp_reason,
        no_cp_reason=found.failure or found.no_cp_reason,
        no_ep_reason=no_ep_reason,
        experts=experts,
        split_widths=tuple(sorted(set(widths.values()))),
    )


def _notes(blank: TransformersModel, found: Findings) -> tuple[str, ...]:
    """Tells the user of the slower ways that the model takes, in one line."""
    shortcuts, notes = found.shortcuts, []
    taken = {
        "takes one document to a row": not shortcuts.packing,
        f"runs {' and '.join(shortcuts.mixers)} on each document alone": shortcuts.mixers,
        "keeps its own attention": not (shortcuts.attention or shortcuts.mixers),
        "computes all its logits at once": not shortcuts.logits,
        "is never recomputed": not found.recomputes,
    }
    if ways := ", ".join(way for way, is_taken in taken.items() if is_taken):
        why = f", because {found.failure}" if found.failure else ""
        notes.append(f"To stay exact, {blank.lm.config.model_type} {ways}{why}. That is slower")
    if blank.balancing and blank.balancing.problem:
        notes.append(blank.balancing.problem)
    return tuple(notes)
