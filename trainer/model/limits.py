"""Refuses a model that no machine could run, before anything is built from its config.

Building even a weightless model takes time for each layer and expert, and torch overflows on a
large enough shape.
"""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import RunError

MAX_LAYERS = 10_000
MAX_EXPERTS = 100_000
MAX_WIDTH = 100_000_000  # also of the vocabulary, and the number of heads
MAX_PARAMETERS = 10**14

# Each family has its own names for its sizes.
_LIMITS = {
    r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth": MAX_LAYERS,
    r"(\w+_)?(n|num)_(\w+_)?experts(_per_tok)?": MAX_EXPERTS,
    r"(\w+_)?((hidden|intermediate|vocab|state)_size|dim|heads?|rank)|n_embd|n_inner|d_model": (
        MAX_WIDTH
    ),
}


def check_sizes(config: Mapping[str, Any], where: str) -> None:
    """Checks a config, or overrides of one, and its parts. `where` goes before a key's name."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            check_sizes(value, f"{where}{key}.")
        for pattern, limit in _LIMITS.items() if isinstance(value, int | float) else ():
            if value > limit and re.fullmatch(pattern, key):
                raise RunError(f"{where}{key}: is over the limit of {limit:,} (got {value!r:.60})")


def check_parameters(count: int) -> None:
    if count > MAX_PARAMETERS:
        raise RunError(
            f"model: its sizes make {count:.3g} parameters, over the limit of {MAX_PARAMETERS:,}; "
            "check hidden_size, intermediate_size, num_hidden_layers, the heads and vocab_size"
        )
