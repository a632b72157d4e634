"""Describes a model before it is built, whether it is native, from transformers or a user's own.

All three kinds become a `ModelSpec`, so a job can be checked and planned without loading weights.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from ...data.tokens.tokenizer import Tokenizer, load_tokenizer
from ..errors import RunError
from ..parallel.layout import Divisibility
from ..parallel.mesh import Mesh
from ..parallel.plan import ParallelPlan
from .architecture import Architecture, Widths
from .pretrained import read_config, text_part
from .saved import Generation, SavedModel


@dataclass(frozen=True)
class ModelSpec:
    """How to build and divide a model, and what is known of it before it is built."""

    build: Callable[[], nn.Module]  # a new instance at each call, which reads no weights from files
    plan: ParallelPlan
    divisibility: Divisibility
    identity: dict[str, Any]  # what must match for a checkpoint to be loaded into this model
    isolates_documents: bool  # whether attention stays inside each document of a packed row
    tokenizer: Tokenizer | None
    config: dict[str, Any] = field(default_factory=dict)  # a config.json; empty for a user's model
    vocab_size: int | None = None
    widths: Callable[[nn.Module], Widths | None] = lambda model: None
    arch: Architecture | None = None  # for the native decoder
    check_weights: Callable[[], object] = lambda: None
    # The settings that a resume must keep, but that a second stage may change, by recipe key.
    changes: dict[str, Any] = field(default_factory=dict)
    has_base: bool = False  # whether checkpoints leave out the frozen weights
    # Whether the job's checkpoint is loaded as it is. If not, the model is built from it instead.
    loads_checkpoint: bool = True
    extends_vocabulary: bool = False  # whether it adds tokens to those of the job's checkpoint
    trains_token: Callable[[int], bool] = lambda token: True  # False if its row is frozen
    saved: Callable[[], SavedModel] = SavedModel
    generation: Callable[[], Generation | None] = lambda: None  # as it is before this job trains
    # Raises on every rank if the plan turns out not to be exact on these ranks.
    check_layout: Callable[[Mesh], None] = lambda mesh: None
    sees_images: bool = False
    idle_share: float = 0  # of the weights, in experts that a token is not sent to
    recomputes: bool = True  # False if recomputation would change its gradient
    notes: tuple[str, ...] = ()  # for the user, one line each


def tokenizer_for(spec: str | None, config: dict[str, Any]) -> Tokenizer:
    if spec is None:
        raise RunError(
            "data.tokenizer is required for a model built from sizes: a hub id, a path or `bytes`"
        )
    bos, eos = (config.get(f"{role}_token_id") for role in ("bos", "eos"))
    bos, eos = (next(iter(ids), None) if isinstance(ids, list) else ids for ids in (bos, eos))
    tokenizer = load_tokenizer(spec, bos_id=bos, eos_id=eos)
    _ = tokenizer.chat_template  # fetched now, so that no checkpoint waits on the network
    return tokenizer


def saved_tokenizer(folder: Path) -> Tokenizer:
    """Returns the tokenizer in a checkpoint's model folder, with the BOS and EOS of its config."""
    return tokenizer_for(str(folder), text_part(read_config(str(folder))))
