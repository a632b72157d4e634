"""Runs the parts of a layer that carry a state from token to token on each document alone.

Linear attention, state-space layers and convolutions take no mask, so in a packed row they would
read the document before. Each of these *mixers* instead gets a batch with one document in each row.
Documents of about the same length share a call, so padding at most doubles its work. The rest of
the model still runs on the packed rows.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import devices
from .anatomy import main_output

_KEYWORD = "document_groups"


class DocumentGroups(NamedTuple):
    shape: tuple[int, ...]  # of the packed rows
    groups: list[Tensor]  # each is [documents, longest], of places in the flattened rows
    places: Tensor  # of each token in the groups, flattened and joined


def kind_of(name: str, part: nn.Module) -> str:
    """Names a part of a layer. The class is included, as a hybrid may give one name to several."""
    return f"{name} ({type(part).__name__})"


class Mixers:
    """Makes the parts of `layers` that are of these `kinds` keep documents apart."""

    def __init__(self, layers: Iterable[nn.Module], kinds: Collection[str]) -> None:
        self.next: DocumentGroups | None = None  # of the forward pass that is running
        self.current: DocumentGroups | None = None  # of the layer that is running, maybe again
        for layer in layers:
            mixers = [part for name, part in layer.named_children() if kind_of(name, part) in kinds]
            for mixer in mixers:
                mixer.forward = _ByDocument(mixer.forward, self)
            if mixers:  # the groups are an argument, so that recomputation finds the same ones
                layer.register_forward_pre_hook(self._pass_groups, with_kwargs=True)
                layer.forward = _TakingGroups(layer.forward, self)

    def prepare(self, positions: Tensor, host_offsets: Tensor) -> None:
        """Groups the documents of the next forward pass."""
        starts, lengths = host_offsets[:-1].long(), host_offsets.diff().long()
        if len(lengths) == len(positions):  # no row is packed
            self.next = None
            return
        upload, groups, taken = devices.of(positions.device).upload, [], 0
        places, sizes = torch.empty(positions.numel(), dtype=torch.int64), lengths.log2().ceil()
        for size in sizes.unique():
            first, length = starts[sizes == size, None], lengths[sizes == size, None]
            columns = torch.arange(int(length.max()))
            group, real = first + columns.minimum(length - 1), columns < length
            places[group[real]] = taken + real.flatten().nonzero()[:, 0]
            groups.append(upload(group))
            taken += group.numel()
        self.next = DocumentGroups(tuple(positions.shape), groups, upload(places))

    def _pass_groups(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {_KEYWORD: self.next}


class _Patch:
    """Takes the place of a module's `forward`. Unlike a closure, it follows a copy of the model."""

    def __init__(self, forward: Callable[..., Any], mixers: Mixers) -> None:
        self.forward, self.mixers = forward, mixers


class _TakingGroups(_Patch):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.mixers.current = kwargs.pop(_KEYWORD)
        return self.forward(*args, **kwargs)


class _ByDocument(_Patch):
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # the shapes differ in every batch
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (documents := self.mixers.current) is None:
            return self.forward(*args, **kwargs)

        def taken(value: Any, group: Tensor) -> Any:
            if type(value) is tuple:
                return tuple(taken(member, group) for member in value)
            if not isinstance(value, Tensor) or value.shape[:2] != documents.shape:
                return value
            return value.flatten(0, 1).index_select(0, group.flatten()).unflatten(0, group.shape)

        outputs = [
            self.forward(*taken(args, group), **{k: taken(v, group) for k, v in kwargs.items()})
            for group in documents.groups
        ]
        joined = torch.cat([main_output(output).flatten(0, 1) for output in outputs])
        packed = joined.index_select(0, documents.places).unflatten(0, documents.shape)
        return (packed, *outputs[0][1:]) if isinstance(outputs[0], tuple) else packed
