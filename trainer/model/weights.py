"""Reads a plain model's weights, one at a time, from wherever they are kept.

A checkpoint may hold an adapter, whose base may be another such checkpoint. Reading it here gives
the weights of one ordinary model: the base with the adapter merged in, and the added tokens' rows.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpointing.checkpoint import Checkpoint, open_checkpoint
from ..errors import RunError
from .architecture import Architecture, architecture_of
from .base import BaseFinder
from .decoder import Decoder, initial_weight
from .decoder_weights import PretrainedWeights
from .hf.building import blank_lm
from .hf.configs import USES_TRANSFORMERS, load_transformers_config
from .hf.lazy import Block, LazyTensor
from .hf.stored import stored_weights, tied_names
from .pretrained import read_config
from .saved import MODEL_FOLDER, SavedModel, WeightSource
from .transforms import lora
from .transforms.added_tokens import DELTAS, with_new_rows

Reader = Callable[[str], Tensor]
LazyReader = Callable[[str], LazyTensor | None]


@dataclass(frozen=True)
class Weights:
    """Reads a `WeightSource`, for either kind of model."""

    finder: BaseFinder
    trust_remote_code: bool

    def of_decoder(self, source: WeightSource, arch: Architecture) -> Reader:
        with torch.device("meta"):
            model = Decoder(replace(arch, vocab_size=source.vocab_size))
        shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        stored: Reader | None = None
        if source.pretrained:
            stored = PretrainedWeights(source.pretrained, shapes)
        elif source.checkpoint:
            stored = MergedCheckpoint(open_checkpoint(source.checkpoint), self)

        def read(name: str) -> Tensor:
            if stored:
                value = stored(name)
            else:
                value = initial_weight(name, shapes[name], arch.init_std, source.seed)
            by_token = name in ("embed_tokens.weight", "lm_head.weight")
            return with_new_rows(value, range(*source.new_rows)) if by_token else value

        return read

    def of_transformers(self, source: WeightSource, config: Any) -> LazyReader:
        """The reader takes the wrapper's names. It gives None for what the source does not hold."""
        config = copy.deepcopy(config)
        config.get_text_config().vocab_size = source.vocab_size
        lm = blank_lm(config, self.trust_remote_code)
        stored: dict[str, LazyTensor] = {}
        if source.pretrained:
            stored = stored_weights(source.pretrained, lm)
        elif source.checkpoint:
            stored = MergedCheckpoint(open_checkpoint(source.checkpoint), self).tensors_of(lm)
        if stored and (new := range(*source.new_rows)):
            layers = lm.get_input_embeddings(), lm.get_output_embeddings()
            by_token = {id(parameter) for layer in layers for parameter in layer.parameters()}
            for name, parameter in lm.named_parameters(remove_duplicate=False):
                if id(parameter) in by_token:
                    # An adapter holds no bias, so spare ones stay as PEFT will find them.
                    rows = new if parameter.ndim > 1 else range(source.vocab_size, new.stop)
                    stored[name] = _with_new_rows(stored[name], rows)
        return {f"lm.{name}": tensor for name, tensor in stored.items()}.get


class MergedCheckpoint:
    """A callable that reads a checkpoint's weight, by name, as a plain model would have it."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        self._checkpoint, self._weights, self.path = checkpoint, weights, checkpoint.path
        self.saved = SavedModel.read(checkpoint.path)
        self.base = self.saved.base and weights.finder.find(self.saved.base)
        self.shapes = {
            key.removeprefix("model."): shape_and_dtype
            for key, shape_and_dtype in checkpoint.shapes().items()
            if key.startswith("model.")
        }

    def __call__(self, name: str) -> Tensor:
        value = self.stored(name) if name in self.shapes else self._read_base(name)
        layer, _, kind = name.rpartition(".")
        if (
            kind == "weight"
            and (adapter := self.saved.adapter)
            and f"{layer}.{lora.A}" in self.shapes
        ):
            a, b = self.stored(f"{layer}.{lora.A}"), self.stored(f"{layer}.{lora.B}")
            value = lora.merged(value, a, b, adapter.lora_alpha / adapter.r, adapter.fan_in_fan_out)
        if kind == "weight" and f"{layer}.{DELTAS}" in self.shapes:
            deltas = self.stored(f"{layer}.{DELTAS}")
            value = value.to(deltas.dtype).index_add(0, torch.tensor(self.saved.token_ids), deltas)
        return value

    def stored(self, name: str) -> Tensor:
        shape, dtype = self.shapes[name]
        value = torch.empty(shape, dtype=dtype)
        self._checkpoint.load({f"model.{name}": value}, None)
        return value

    def tensors_of(self, lm: nn.Module) -> dict[str, LazyTensor]:
        """Returns a transformers model's weights by its own names, a tied one under each."""

        def read(name: str, shape: torch.Size, block: Block) -> Tensor:
            if (value := self(name)).shape != shape:  # a block of it might fit all the same
                raise RunError(
                    f"{self.path} is for another model: its {name} is {list(value.shape)}, "
                    f"not {list(shape)}"
                )
            return value[block]

        tensors: dict[str, LazyTensor] = {}
        state = lm.state_dict()
        for names in tied_names(lm):
            name, like = f"lm.{names[0]}", state[names[0]]
            if name not in self.shapes and self.base is None:
                self._missing(name)
            lazy = LazyTensor(like.shape, like.dtype, partial(read, name, like.shape))
            tensors |= dict.fromkeys(names, lazy)
        return tensors

    @cached_property
    def _read_base(self) -> Reader:
        folder, weights = str(self.path / MODEL_FOLDER), self._weights
        if self.base is None:
            return self._missing
        if not (values := read_config(folder)).get(USES_TRANSFORMERS):
            return weights.of_decoder(self.base, architecture_of(values))
        config = load_transformers_config(folder, {}, weights.trust_remote_code)
        read = weights.of_transformers(self.base, config)
        return lambda name: lazy[...] if (lazy := read(name)) else self._missing(name)

    def _missing(self, name: str) -> Tensor:
        raise RunError(f"{self.path} is for another model: it has no weight {name}")


def _with_new_rows(stored: LazyTensor, new: range) -> LazyTensor:
    shape = torch.Size([max(stored.shape[0], new.stop), *stored.shape[1:]])

    def read(block: Block) -> Tensor:
        if block[0].indices(shape[0])[1] <= new.start:
            return stored[block]
        return with_new_rows(stored[...], new)[block]  # their mean needs every row

    return LazyTensor(shape, torch.float32, read)
