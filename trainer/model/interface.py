"""What any model is given and what it returns, whether it is ours, transformers' or a user's."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import RunError


class Projection(NamedTuple):
    """Logits that are not computed yet: `hidden @ weight.T`. Return one for the chunked loss."""

    hidden: Tensor  # [rows, seq_len, hidden_size]
    weight: Tensor  # [vocabulary, hidden_size]


def batch_arguments(model: nn.Module) -> set[str]:
    """What `forward` asks for by name. A model that asks for any keeps documents apart."""
    asked = inspect.signature(model.forward).parameters.keys()
    return asked & {"positions", "document_ids", "offsets", "host_offsets"}


def split_output(result: Any) -> tuple[Tensor | Projection, Mapping[str, Tensor]]:
    """What `forward` returned, as its main output and its auxiliary losses by name."""
    if isinstance(result, Tensor | Projection):
        return result, {}
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        return result[0], result[1]
    raise RunError(
        "a model must return logits, or (logits, {name: auxiliary loss}); "
        f"got {type(result).__name__}"
    )
