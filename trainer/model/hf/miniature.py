"""Makes a small stand-in for a model, on which to try a shortcut in a moment.

It has the model's own classes, hidden size and heads. But it runs only the first and last layer of
each kind, with narrow MLPs and a few tokens, and its random weights share their memory. Windows and
other lengths are cut, so that a short row is enough to pass them.
"""

import copy
import math
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from .anatomy import layers_name
from .building import blank_lm
from .stages import Placeholder

TOKENS = 256
_LENGTH, _MLP_WIDTH = 4, 32
_LENGTH_KEYS = re.compile(r"window(_size)?$|chunk_size|floor_scale|index_topk")
_MLP_KEYS = re.compile(r"intermediate_size|ffn_(hidden_size|dim)|n_inner")
# The most values that a stack of matrices, such as a layer's experts, may have of its own.
LARGE = 2**20


def miniature(
    config: Any, trust_remote_code: bool, tp: int = 1, cut_below: float = math.inf
) -> Any:
    """Returns the stand-in, in eval mode.

    `tp` divides the width of its MLPs. Only lengths under `cut_below` are cut.
    """
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for key, value in vars(text).items():
        if type(value) is int and _LENGTH_KEYS.search(key) and value < cut_below:
            vars(text)[key] = min(value, _LENGTH)
        elif type(value) is int and _MLP_KEYS.search(key):
            vars(text)[key] = min(value, _MLP_WIDTH * tp)
    lm = blank_lm(config, trust_remote_code)
    lm.set_experts_implementation("eager")  # the others would copy experts that share memory
    if name := layers_name(lm):
        _skip_repeats(lm.get_submodule(name), text)
    _fill(lm)
    return lm.eval()


def sample_documents(lm: Any, lengths: Sequence[int]) -> list[Tensor]:
    """Returns token ids, none of which the config gives a meaning.

    There are few different ones, as a model that picks its best keys may break ties by padding.
    """
    config, text = lm.config, lm.config.get_text_config()
    special = [
        v for c in (config, text) for k, v in vars(c).items() if k.endswith(("_id", "index"))
    ]
    ids = torch.tensor([i for i in range(min(TOKENS, text.vocab_size)) if i not in special][-6:])
    chosen = torch.randint(len(ids), (sum(lengths),), generator=torch.Generator().manual_seed(0))
    return list(ids[chosen].split(list(lengths)))


def as_arguments(rows: Sequence[Sequence[Tensor]]) -> dict[str, Tensor]:
    """Packs each row's documents, and returns the arguments of `TransformersModel.forward`."""
    lengths = [len(document) for row in rows for document in row]
    columns = {
        "x": [document for row in rows for document in row],
        "positions": [torch.arange(length) for length in lengths],
        "document_ids": [torch.full([length], index) for index, length in enumerate(lengths)],
        "window_lengths": [torch.full([length], length) for length in lengths],
    }
    packed = {name: torch.cat(parts).view(len(rows), -1) for name, parts in columns.items()}
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return packed | {"inputs": packed["x"], "host_offsets": offsets}


class Skipped(Placeholder):
    """Takes a layer's place, and returns its input in the form that the first layer returned."""

    def __init__(self, original: nn.Module, form: "_Form") -> None:
        super().__init__(original)
        self.form = form

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (hidden_states, *self.form.rest) if self.form.is_tuple else hidden_states


class _Form:
    is_tuple, rest = False, ()

    def record(self, layer: nn.Module, args: Any, output: Any) -> None:
        self.is_tuple = isinstance(output, tuple | list)
        self.rest = tuple(output[1:]) if self.is_tuple else ()


def _skip_repeats(layers: nn.ModuleList, config: Any) -> None:
    settings = vars(config).values()
    by_layer = [v for v in settings if isinstance(v, list | tuple) and len(v) == len(layers)]
    by_layer = [values for values in by_layer if list(values) != list(range(len(layers)))]
    kinds = [
        (_structure(layer), repr([values[index] for values in by_layer]))
        for index, layer in enumerate(layers)
    ]
    form = _Form()
    for index, kind in enumerate(kinds):
        if kind in kinds[:index] and kind in kinds[index + 1 :]:
            layers[index] = Skipped(layers[index], form)
        else:
            layers[index].register_forward_hook(form.record)


def _structure(layer: nn.Module) -> object:
    """Returns what two layers of one kind share: their classes and their switches."""
    return tuple(
        (
            name,
            type(module),
            *(v for v in vars(module).values() if isinstance(v, bool | str | None)),
        )
        for name, module in layer.named_modules()
    )


def _fill(lm: Any) -> None:
    generator, head = torch.Generator().manual_seed(0), lm.get_output_embeddings()
    matrices: dict[tuple[int, ...], Tensor] = {}
    filled: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied

    def random(shape: tuple[int, ...]) -> Tensor:
        if len(shape) < 2:
            return 0.5 + 0.5 * torch.rand(shape, generator=generator)
        if shape not in matrices:
            stack = len(shape) == 3 and shape[0] * shape[1] * shape[2] > LARGE
            size = (shape[0] + shape[1], shape[2]) if stack else shape
            values = torch.randn(size, generator=generator).mul_(max(1, shape[-1]) ** -0.5)
            # Each matrix of a stack starts one row after the one before.
            matrices[shape] = values.as_strided(shape, (shape[2], shape[2], 1)) if stack else values
        return matrices[shape]

    tables = [module for module in lm.modules() if isinstance(module, nn.Embedding)]
    by_token = {weight for module in (*tables, head) if module for weight in module.parameters()}
    for table in tables:
        if table.num_embeddings > TOKENS:
            table.register_forward_pre_hook(_wrap_ids)
            table.padding_idx = None
    for module in lm.modules():
        for name, blank in module.named_parameters(recurse=False):
            shape = tuple(blank.shape)
            if blank not in filled:
                value = random((min(TOKENS, shape[0]), *shape[1:]) if blank in by_token else shape)
                filled[blank] = nn.Parameter(value.to(blank.dtype), requires_grad=False)
            setattr(module, name, filled[blank])


def _wrap_ids(table: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Some models look up ids of their own, which may be past the rows that are left."""
    is_ids = args and type(table).forward is nn.Embedding.forward
    return (args[0] % TOKENS,) if is_ids else None
