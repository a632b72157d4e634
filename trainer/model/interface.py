"""What every model is given and must return, be it native, from transformers or a user's own."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import RunError


class Projection(NamedTuple):
    """Logits that are not computed yet: `hidden @ weight.T`.

    Return this from a model in place of logits, and the loss is computed in chunks, so that the
    logits are never all in memory at once.
    """

    hidden: Tensor  # [rows, seq_len, hidden_size]
    weight: Tensor  # [vocabulary, hidden_size]


def batch_arguments(model: nn.Module) -> set[str]:
    """Returns the names of the optional batch tensors that the model's `forward` takes.

    A model that takes any of them is trusted to keep packed documents apart.
    """
    asked = inspect.signature(model.forward).parameters.keys()
    return asked & {"positions", "document_ids", "offsets", "host_offsets"}


def split_output(result: Any) -> tuple[Tensor | Projection, Mapping[str, Tensor]]:
    """Splits what `forward` returned into the main output and the auxiliary losses by name."""
    if isinstance(result, Tensor | Projection):
        return result, {}
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        return result[0], result[1]
    raise RunError(
        "a model must return logits, or (logits, {name: auxiliary loss}); "
        f"got {type(result).__name__}"
    )
