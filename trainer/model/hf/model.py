"""Makes a transformers model one that the engine can run, on any layout.

The model's own `forward` always runs, so no family is written out here. `Shortcuts` says which
faster ways are taken inside it, and `probe.py` finds those that leave a model's numbers alone.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....data.rows.row import NO_DOCUMENT
from ...parallel.context import RowSplit
from ...parallel.plan import repeated_blocks
from ..interface import CachingModel, Counts, DeferredLogits
from ..kv_cache import CachedAttention
from . import attention, vision
from .anatomy import layers_name, text_configs, text_model
from .longrope import choose_per_window, original_context
from .mixers import Mixers
from .routers import Balancing
from .stages import Reached, Relay, StageParts, keep_layers

Output = Tensor | DeferredLogits


class LogitScaling(NamedTuple):
    """What a model does to the output of its head: it multiplies it, and may then cap it."""

    scale: float
    softcap: float | None


@dataclass(frozen=True)
class Shortcuts:
    """The faster ways that a model is run in. By default it takes none."""

    attention: bool = False  # heldout's kernels, in place of its own
    packing: bool = False  # several documents in a row
    mixers: tuple[str, ...] = ()  # the parts of its layers that must then run on each one alone
    logits: LogitScaling | None = None  # if known, the loss computes the logits in chunks
    caching: bool = False  # a KV cache and shared prefixes, for inference


class TransformersModel(CachingModel):
    def __init__(
        self, lm: Any, shortcuts: Shortcuts, *, rope_per_window: bool = True, balances: bool = True
    ) -> None:
        """Changes `lm`. The options are false only for runs that an earlier version began."""
        super().__init__()
        self.lm, self.shortcuts, self.isolates_documents = lm, shortcuts, shortcuts.packing
        self.layers_name = layers_name(lm)
        layers: Any = lm.get_submodule(self.layers_name) if self.layers_name else nn.ModuleList()
        self.depth = len(layers)
        self._configs = text_configs(lm)
        self._own_attention = self._configs[-1]._attn_implementation
        self._short_context = original_context(lm.config.to_dict())
        context = self._short_context if rope_per_window else None
        self._long_ropes = choose_per_window(lm, context) if context else []
        self._mixers = Mixers(layers, shortcuts.mixers) if shortcuts.mixers else None
        self.balancing = Balancing.attach(lm, layers) if balances else None
        self.relay: Relay | None = None  # if this is one stage of a pipeline
        self.is_first = self.is_last = True
        self.attention_window: int | None = None  # for the probe
        if shortcuts.logits:
            lm.get_output_embeddings().register_forward_pre_hook(_stop_at_head)
        attention.register()

    @property
    def attention_implementation(self) -> str:
        return attention.IMPLEMENTATION if self.shortcuts.attention else str(self._own_attention)

    def blocks(self) -> list[nn.Module]:
        """Returns the language model's layers, which every rank runs, whatever is in its batch."""
        return repeated_blocks(text_model(self.lm))

    def keep_layers(self, parts: StageParts, kept: range, outputs: int) -> None:
        assert self.layers_name
        self.relay = keep_layers(self.lm, self.layers_name, parts, kept, outputs)
        self.is_first, self.is_last = kept.start == 0, kept.stop == self.depth

    def extra_names(self) -> set[str]:
        return vision.extra_names(self.lm)

    def can_cache(self, length: int) -> bool:
        # Past LongRoPE's short context, a token's keys depend on how long its sequence gets.
        return self.shortcuts.caching and length <= (self._short_context or length)

    def forward(
        self,
        x: Tensor,
        inputs: Tensor,
        positions: Tensor,
        host_offsets: Tensor,
        document_ids: Tensor,
        window_lengths: Tensor,
        row_split: RowSplit | None = None,
        cached: CachedAttention | None = None,
        step_has_extras: bool = False,
        **extras: Tensor,
    ) -> tuple[Output, Mapping[str, Tensor | Counts]]:
        """`x` is `inputs` or, after a pipeline's first stage, hidden states."""
        ours = self.shortcuts.attention or cached is not None
        # The public `set_attn_implementation` walks the whole model, too slowly for each token.
        for config in self._configs:
            config._attn_implementation = attention.IMPLEMENTATION if ours else self._own_attention
        for rope in self._long_ropes:
            rope.window_lengths = window_lengths if cached is None else None
        if self._mixers:
            self._mixers.prepare(positions, host_offsets)
        if balancing := self.balancing if self.training else None:
            balancing.start()

        arguments = {"input_ids": inputs}
        if cached is not None or self.shortcuts.packing:
            arguments["position_ids"] = positions if cached is None else cached.positions
        packed = positions if self.shortcuts.packing else None
        images = vision.image_arguments(self.lm, extras, inputs, packed, self.is_first)
        with ExitStack() as stack:
            if step_has_extras and self.is_first:
                stack.enter_context(vision.reaching_tower(self.lm))
            if ours:
                # Without a mask, transformers would wait for the device to look for documents.
                arguments["attention_mask"] = torch.ones_like(positions)
                # SDPA ignores a soft cap, so a model that runs on it is trained without one.
                caps = self._own_attention != "sdpa"
                options = row_split, cached, bool(images), caps, self.attention_window
                stack.enter_context(
                    attention.attending_to(attention.Rows(positions, host_offsets, *options))
                )
            output = self._run(x, arguments | images)
        if cached is not None and self.is_last and isinstance(output, Tensor):
            output = output[:, cached.wanted]
        return output, balancing.finish(document_ids != NO_DOCUMENT, row_split) if balancing else {}

    def _run(self, x: Tensor, arguments: dict[str, Tensor]) -> Output:
        if self.relay:
            self.relay.received = x
        try:
            logits: Tensor = self.lm(**arguments, use_cache=False, return_dict=True).logits
            return logits
        except Reached as end:
            return self._deferred(end.hidden) if self.is_last else end.hidden
        finally:
            if self.relay:
                self.relay.received = self.relay.sent = None

    def _deferred(self, hidden: Tensor) -> DeferredLogits:
        assert self.shortcuts.logits
        head, (scale, softcap) = self.lm.get_output_embeddings(), self.shortcuts.logits
        bias = head.bias
        if scale != 1:
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        if torch.is_autocast_enabled(device := hidden.device.type):  # as it would for the head
            hidden = hidden.to(torch.get_autocast_dtype(device))
        return DeferredLogits(hidden, head.weight, bias, softcap)


def _stop_at_head(head: nn.Module, args: tuple[Tensor, ...]) -> None:
    raise Reached(args[0])
