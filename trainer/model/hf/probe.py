"""Finds which shortcuts leave a model's numbers as they are, by trying each on a miniature of it.

No family is trusted by its name. A shortcut is taken only if its trial gives the numbers that
transformers alone gives, and a trial that raises counts as a no.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from ...errors import RunError
from .building import sees_images
from .miniature import miniature
from .model import Shortcuts
from .stages import stage_parts
from .trials import Trials

T = TypeVar("T")


@dataclass(frozen=True)
class Findings:
    """What the probe found. The defaults are safe for any model."""

    shortcuts: Shortcuts
    recomputes: bool = False  # whether a recomputed layer gives the same gradient
    draws_random_numbers: bool = True  # in training, as dropout does
    layer_outputs: int = 0  # the length of the tuple that a layer returns, or 0 for a tensor
    no_pp_reason: str | None = None
    no_cp_reason: str | None = None
    failure: str | None = None  # why nothing could be tried


def probe(config: Any, trust_remote_code: bool, seq_len: int) -> Findings:
    """Raises if padding or a neighbour would change a document's loss, even with no shortcut."""
    with torch.no_grad(), torch.random.fork_rng([]):
        # A model is not refused for what it does only past a length that this run never reaches.
        for cut_below in (math.inf, seq_len):
            try:
                trials = Trials(miniature(config, trust_remote_code, cut_below=cut_below))
            except Exception as error:  # a model's code may raise anything
                failure = f"a small copy of it did not run ({briefly(error)})"
                return Findings(Shortcuts(), failure=failure)
            if _attempt(trials.is_causal) is not False:
                return _findings(trials)
    raise RunError(
        f"model.from_pretrained: in this {config.model_type} model, a token's logits depend on "
        "later tokens or on other rows, so its loss would not be exact"
    )


def briefly(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:120]


def _findings(trials: Trials) -> Findings:
    attention = bool(_attempt(trials.attends_alike))
    # If so, and positions keep documents apart, tokens can be run in any order and on any rank.
    only_attends = attention and _attempt(trials.tokens_meet_only_in_attention)
    mixers = None if only_attends else _attempt(trials.mixers, attention)
    shortcuts = _best_packing(trials, attention, mixers or ())
    by_token = bool(only_attends and shortcuts.packing)
    no_cp_reason = "it does not take heldout's attention on packed rows"
    if mixers and (attention or shortcuts.mixers):
        no_cp_reason = f"its {' and '.join(mixers)} layers must see a whole document"
    caching = by_token and bool(_attempt(trials.attends_once_in_each_module))
    outputs = _attempt(trials.layer_outputs) or 0
    return Findings(
        replace(shortcuts, logits=_attempt(trials.scaling), caching=caching),
        bool(_attempt(trials.recomputes, shortcuts)),
        _attempt(trials.draws_random_numbers) is not False,
        outputs,
        _why_no_pipeline(trials, shortcuts, outputs),
        None if by_token else no_cp_reason,
    )


def _best_packing(trials: Trials, attention: bool, mixers: tuple[str, ...]) -> Shortcuts:
    if sees_images(trials.lm.config) and not attention:
        return Shortcuts()  # with images, its own masks would no longer find the documents
    options = dict.fromkeys(Shortcuts(attention, True, apart) for apart in ((), mixers))
    return next((o for o in options if _attempt(trials.packs, o)), Shortcuts(attention))


def _why_no_pipeline(trials: Trials, shortcuts: Shortcuts, outputs: int) -> str | None:
    parts = stage_parts(trials.lm, trials.plain.layers_name)
    if isinstance(parts, str):
        return parts
    if _attempt(trials.runs_in_stages, shortcuts, parts, outputs):
        return None
    return "its layers pass on more than the hidden states that its pipeline plan names"


def _attempt(trial: Callable[..., T], *args: Any) -> T | None:
    try:
        return trial(*args)
    except Exception:
        return None
