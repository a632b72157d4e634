"""Finds each weight of a transformers model in a pretrained model's files, without reading it.

This does the work of `from_pretrained`, but builds nothing, so a rank can read just its shards. It
is also stricter: where transformers would fill a tensor at random or leave one unused, and only log
it, this raises.
"""

import logging
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import RunError
from .conversion import converted
from .files import tensors_in
from .lazy import LazyTensor
from .quantized import dequantized

# Old files store these constants beside the weights. A model now computes them.
_CONSTANTS = (r"\.masked_bias$", r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")

log = logging.getLogger(__name__)


def stored_weights(model: str, lm: Any) -> dict[str, LazyTensor]:
    """Returns the parameters and persistent buffers of `lm`, which may be on the meta device.

    `model` is a folder or a hub id. A tied weight is listed under each of its names.
    """
    found, wanted = converted(dequantized(tensors_in(model), model), lm), lm.state_dict()
    unused = _without(found.keys() - wanted.keys(), _CONSTANTS)
    unexpected = _without(unused, lm._keys_to_ignore_on_load_unexpected)
    mismatched = [
        f"{name} is {list(found[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in found and found[name].shape != tensor.shape
    ]
    ties = tied_names(lm)
    absent = [names[0] for names in ties if not found.keys() & names]
    missing = _without(absent, lm._keys_to_ignore_on_load_missing)
    problems = {"missing": missing, "unexpected": unexpected, "mismatched": mismatched}
    for problem, names in problems.items():
        if names:
            raise RunError(
                f'model.from_pretrained: "{model}" has {problem} tensors: {sorted(names)[:5]}'
            )

    # Such as a head that predicts further tokens, which some servers use to decode faster.
    if left_out := sorted(name for name in unused if name.endswith(".weight")):
        log.warning(
            '"%s" has %d weight(s) that transformers does not load, such as %s. They are not '
            "trained, and an export will lack them",
            *(model, len(left_out), left_out[0]),
        )

    found |= {name: _computed(lm, name) for name in absent}
    weights: dict[str, LazyTensor] = {}
    for names in ties:
        first, *copies = (name for name in names if name in found)
        for name in copies:
            if not found[name][...].equal(found[first][...]):
                raise RunError(
                    f'model.from_pretrained: the config of "{model}" ties {name} to {first}, but '
                    "its files have different values; set model.config.tie_word_embeddings: false"
                )
        weights |= dict.fromkeys(names, found[first])
    return weights


def tied_names(lm: nn.Module) -> list[list[str]]:
    """Returns the names of each tensor in the model's state. Only a tied weight has several."""
    names: dict[int, list[str]] = {}
    for name, tensor in lm.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def _without(names: Iterable[str], patterns: Iterable[str] | None) -> list[str]:
    return [name for name in names if not any(re.search(p, name) for p in patterns or ())]


@torch.no_grad()
def _computed(lm: Any, name: str) -> LazyTensor:
    """Returns a tensor that the family lets its files omit, such as a table of sinusoids."""
    path, _, kind = name.rpartition(".")
    module = lm.get_submodule(path)
    value: Tensor = getattr(module, kind)
    if value.is_meta:
        setattr(module, kind, nn.Parameter(torch.zeros_like(value, device="cpu")))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # every rank must get the same values
            lm._init_weights(module)
        value = getattr(module, kind).detach()
    return LazyTensor(value.shape, value.dtype, value.__getitem__)
