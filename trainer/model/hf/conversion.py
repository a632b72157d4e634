"""Turns the tensors in a model's files into those of its transformers class, one at a time.

The two often differ: a file may have older names, or a matrix for each expert where the class has
one stack of them. transformers publishes these rules for each family, and runs them all at once in
`from_pretrained`. Here they are first run on meta tensors, which gives every name and shape, and
then on real ones only when a weight is asked for.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .lazy import Block, LazyTensor, stacked

_ALIGNMENT = "Force16BytesAlignment"


def converted(stored: Mapping[str, LazyTensor], lm: Any) -> dict[str, LazyTensor]:
    """Returns the stored tensors as `lm` has them. One that it has no place for keeps its shape."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    rules: list[Any] = get_model_conversion_mapping(lm)
    converters: list[Any] = [rule for rule in rules if isinstance(rule, WeightConverter)]
    for rule in converters:  # older versions end some with this, which only copies a whole tensor
        rule.operations = [o for o in rule.operations if type(o).__name__ != _ALIGNMENT]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    wanted, prefix = lm.state_dict(), lm.base_model_prefix

    tensors: dict[str, LazyTensor] = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(stored, key=dot_natural_key):  # so that expert 2 comes before expert 10
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:  # the file already has the class's name
            name, pattern = key, None
        if pattern is None or name not in wanted or not by_pattern[pattern].operations:
            tensors[name] = stored[key]
        else:
            conversion = conversions.setdefault(name, _Conversion(name, by_pattern[pattern], lm))
            conversion.sources.setdefault(pattern, []).append(stored[key])
    for conversion in conversions.values():
        tensors |= conversion.results()
    return tensors


@dataclass
class _Conversion:
    """One use of a converter: the stored tensors that make one weight, or a few."""

    first_name: str
    converter: Any
    lm: Any
    sources: dict[str, list[LazyTensor]] = field(default_factory=dict)  # by the converter's pattern

    def results(self) -> dict[str, LazyTensor]:
        try:
            blanks = self._run(lambda tensors: [tensor.blank() for tensor in tensors])
        except (RuntimeError, ValueError):  # the parts do not fit, so the result has no shape
            blanks = {self.first_name: torch.empty(0, device="meta")}
        by_expert = self._keeps_experts_apart()
        return {
            name: stacked(blank.shape, blank.dtype, partial(self._read_expert, name))
            if by_expert
            else LazyTensor(blank.shape, blank.dtype, partial(self._read_whole, name))
            for name, blank in blanks.items()
        }

    def _read_whole(self, name: str, block: Block) -> Tensor:
        return self._run(lambda tensors: [tensor[...] for tensor in tensors])[name][block]

    def _read_expert(self, name: str, expert: int) -> Tensor:
        def pick(tensors: list[LazyTensor]) -> list[Tensor]:
            is_stack = len(tensors[0].shape) == 3
            return [tensors[0][(slice(expert, expert + 1),)] if is_stack else tensors[expert][...]]

        return self._run(pick)[name][0]

    def _keeps_experts_apart(self) -> bool:
        """Whether each expert of the result is made from that stored expert alone."""
        from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose

        first, *others = self.converter.operations
        shape = next(iter(self.sources.values()))[0].shape
        if isinstance(first, MergeModulelist) and first.dim == 0 and len(shape) == 2:
            return all(isinstance(other, Concatenate) and other.dim > 0 for other in others)
        if isinstance(first, Transpose) and {first.dim0, first.dim1} == {1, 2} and not others:
            # It may leave a stack alone if that has the right shape, which one expert never has.
            return len(shape) == 3 and shape != self.lm.get_parameter(self.first_name).shape
        return False

    def _run(self, pick: Callable[[list[LazyTensor]], list[Tensor]]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        converter.collected_tensors.update({key: pick(t) for key, t in self.sources.items()})
        results = converter.convert(self.first_name, model=self.lm, config=self.lm.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}
