"""What every model is given and must return, be it native, from transformers or a user's own."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import RunError

_BOUNDS = {"positions", "document_ids", "offsets", "host_offsets"}
_OTHERS = {"window_lengths", "row_split", "inputs", "step_has_extras"}


class Projection(NamedTuple):
    """Logits that are not computed yet: `hidden @ weight.T`.

    Return this from a model in place of logits, and the loss is computed in chunks, so that the
    logits are never all in memory at once.
    """

    hidden: Tensor  # [rows, seq_len, hidden_size]
    weight: Tensor  # [vocabulary, hidden_size]


class DeferredLogits(NamedTuple):
    """A `Projection` as the engine takes it, with what some families do to their logits."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None  # [vocabulary]
    softcap: float | None = None  # a logit x becomes softcap * tanh(x / softcap)


class Counts(NamedTuple):
    """Stands among a model's auxiliary losses for counts that are only summed and logged."""

    values: Tensor


class CachingModel(nn.Module, ABC):
    """A model whose `forward` takes `cached`, a `CachedAttention` to use in place of its own.

    Given that, it defers its logits, or else returns those of only the tokens `cached.wanted`.
    """

    isolates_documents = True  # whether it can take packed rows

    def extra_names(self) -> set[str]:
        return set()

    @abstractmethod
    def can_cache(self, length: int) -> bool:
        """Whether `cached` gives the right result for sequences of up to `length` tokens."""


def can_cache(model: nn.Module, length: int) -> bool:
    return isinstance(model, CachingModel) and model.can_cache(length)


def batch_arguments(model: nn.Module) -> set[str]:
    """Returns the names of the optional batch tensors that the model's `forward` takes."""
    return _later_arguments(model) & {*_BOUNDS, *_OTHERS}


def extra_arguments(model: nn.Module) -> set[str]:
    """Returns the names under which the model takes a batch's further tensors, such as images."""
    if isinstance(model, CachingModel):
        return model.extra_names()
    return _later_arguments(model) - batch_arguments(model)


def _later_arguments(model: nn.Module) -> set[str]:
    return set(list(inspect.signature(model.forward).parameters)[1:])


def takes_document_bounds(model: nn.Module) -> bool:
    """A model that asks where packed documents start is trusted to keep them apart."""
    if isinstance(model, CachingModel):
        return model.isolates_documents
    return bool(batch_arguments(model) & _BOUNDS)


def split_output(result: Any) -> tuple[Tensor | DeferredLogits, Mapping[str, Tensor | Counts]]:
    """Splits what `forward` returned into the main output and the auxiliary losses by name."""
    aux: Mapping[str, Tensor | Counts] = {}
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        result, aux = result
    if isinstance(result, Tensor):
        return result, aux
    if isinstance(result, Projection | DeferredLogits):
        return DeferredLogits(*result), aux
    raise RunError(
        "a model must return logits, or (logits, {name: auxiliary loss}); "
        f"got {type(result).__name__}"
    )
