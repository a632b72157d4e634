"""The experiments of the probe. Each runs a miniature in two ways, and compares the results.

The reference is each document alone, run as transformers runs it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ...parallel.blocks import Execution, wrap_forward
from ...parallel.copying import copy_modules
from .anatomy import first_tensor, main_output
from .attention import Visibility
from .miniature import Skipped, as_arguments, sample_documents
from .mixers import kind_of
from .model import LogitScaling, Shortcuts, TransformersModel
from .stages import StageParts

_TOLERANCE = 1e-4  # of the largest value. Rounding stays far below it, and a fault far above.


def same(actual: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    limit = tolerance * expected.abs().max()
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= limit)


class Trials:
    """`lm` is a miniature. A trial may raise, as a model may do anything with its arguments."""

    def __init__(self, lm: Any) -> None:
        self.lm = lm
        self.short, self.long, self.other = sample_documents(lm, (5, 14, 14))
        self.plain = self.model(Shortcuts())
        self.expected = [self.logits(self.plain, [d])[0] for d in (self.short, self.long)]
        if not all(logits.isfinite().any() for logits in self.expected):
            raise ValueError("its logits are not finite")

    def model(self, shortcuts: Shortcuts) -> TransformersModel:
        return TransformersModel(copy_modules(self.lm), shortcuts, balances=False).eval()

    def logits(self, model: nn.Module, *rows: Sequence[Tensor]) -> Tensor:
        output: Tensor = model(**as_arguments(rows))[0]
        return output

    def is_causal(self) -> bool:
        padded = self.logits(self.plain, [self.short, self.other], [self.long, self.short])
        firsts = padded[0, : len(self.short)], padded[1, : len(self.long)]
        return same(torch.cat(firsts), torch.cat(self.expected), 10 * _TOLERANCE)

    def attends_alike(self) -> bool:
        model = self.model(Shortcuts(attention=True))
        calls = self.calls(model)
        alike = same(self.logits(model, [self.long])[0], self.expected[1])
        return alike and any(_attends(args, kwargs) for _, _, args, kwargs in calls)

    def packs(self, shortcuts: Shortcuts) -> bool:
        rows = [self.short, self.long], [self.long, self.short]
        expected = torch.stack([torch.cat(self.expected), torch.cat(self.expected[::-1])])
        return same(self.logits(self.model(shortcuts), *rows), expected)

    def tokens_meet_only_in_attention(self) -> bool:
        """With a window of one token, no token may then affect another."""
        model = self.model(Shortcuts(attention=True))
        model.attention_window = 1
        changed = torch.where(torch.arange(len(self.long)) % 2 == 0, self.other, self.long)
        before, after = self.logits(model, [self.long], [changed])[:, 1::2]
        return same(after, before)

    def attends_once_in_each_module(self) -> bool:
        """A KV cache keeps one set of keys for each module."""
        model, seen = self.model(Shortcuts(attention=True)), _SeenModules()
        seen.positions = (arguments := as_arguments([[self.long]]))["positions"]
        model(**arguments, cached=seen)
        return len(seen.modules) == len(set(seen.modules))

    def calls(self, model: TransformersModel) -> list[tuple[str, nn.Module, Any, Any]]:
        """Returns a list that gains each call to a part of a layer: its kind, it, its arguments."""
        calls: list[tuple[str, nn.Module, Any, Any]] = []
        for layer in self.layers(model):
            for name, part in layer.named_children():
                part.register_forward_pre_hook(
                    lambda m, args, kwargs, n=name: calls.append((kind_of(n, m), m, args, kwargs)),
                    with_kwargs=True,
                )
        return calls

    def layers(self, model: TransformersModel) -> list[nn.Module]:
        return list(model.lm.get_submodule(model.layers_name)) if model.layers_name else []

    def mixers(self, attention: bool) -> tuple[str, ...]:
        """Finds the parts, other than attention, through which one token changes later ones."""
        model, found = self.model(Shortcuts(attention)), set()
        calls = self.calls(model)
        self.logits(model, [self.long])
        for kind, part, args, kwargs in list(calls):
            hidden = first_tensor(args, kwargs)
            by_token = isinstance(hidden, Tensor) and hidden.shape[:2] == (1, len(self.long))
            if not by_token or _attends(args, kwargs):
                continue
            outputs = []
            for value in (hidden, torch.cat([hidden[:, :1].flip(-1), hidden[:, 1:]], dim=1)):
                given = (
                    ((value, *args[1:]), kwargs)
                    if args
                    else ((), kwargs | {"hidden_states": value})
                )
                outputs.append(main_output(part(*given[0], **given[1])))
            if outputs[0].shape[:2] == hidden.shape[:2] and not same(*(o[:, 1:] for o in outputs)):
                found.add(kind)
        return tuple(sorted(found))

    def scaling(self) -> LogitScaling | None:
        """Has the head return known values, and works out what the model then does to them."""
        model = self.model(Shortcuts())
        if type(head := model.lm.get_output_embeddings()) is not nn.Linear:
            return None
        tiny, huge = 2.0**-30, 2.0**40
        ramp = torch.linspace(-100, 100, head.out_features, dtype=torch.float64)
        known = torch.stack([ramp, torch.full_like(ramp, tiny), torch.full_like(ramp, huge)])
        head.register_forward_hook(lambda *_: known[None].clone())
        result = self.logits(model, [self.short[:3]])[0].double()
        scale, limit = float(result[1, 0] / tiny), float(result[2, 0])
        found = LogitScaling(float(f"{scale:.15g}"), limit if limit < scale * huge / 2 else None)
        hidden, weight, bias, cap = self.logits(self.model(Shortcuts(logits=found)), [self.long])

        def capped(logits: Tensor) -> Tensor:
            return (logits / cap).tanh() * cap if cap else logits

        logits = capped(nn.functional.linear(hidden, weight, bias))[0]
        fits = same(result[0], capped(ramp * scale)) and same(logits, self.expected[1])
        return found if fits else None

    def recomputes(self, shortcuts: Shortcuts) -> bool:
        gradients: list[Tensor] = []
        for execution in (Execution(), Execution(recompute="full")):
            model = self.model(shortcuts)
            for block in model.blocks():
                wrap_forward(block, execution)
            embedding = model.lm.get_input_embeddings()
            embedding.weight = nn.Parameter(embedding.weight.detach())
            with torch.enable_grad():
                # Two passes before either's backward, as in a pipeline.
                rows = [self.short, self.long], [self.long, self.short]
                total = torch.cat([self.logits(model, row) for row in rows]).logsumexp(-1).sum()
                gradients += torch.autograd.grad(total, embedding.weight)
        return same(gradients[1], gradients[0])

    def draws_random_numbers(self) -> bool:
        before = torch.get_rng_state()
        self.logits(self.model(Shortcuts()).train(), [self.short])
        return not before.equal(torch.get_rng_state())

    def layer_outputs(self) -> int:
        outputs: list[Any] = []
        first = self.layers(self.plain)[0]
        with first.register_forward_hook(lambda *call: outputs.append(call[2])):
            self.logits(self.plain, [self.short])
        return len(outputs[0]) if isinstance(outputs[0], tuple | list) else 0

    def runs_in_stages(self, shortcuts: Shortcuts, parts: StageParts, outputs: int) -> bool:
        layers, arguments = self.layers(self.plain), as_arguments([[self.long]])
        starts = [index for index, layer in enumerate(layers) if not isinstance(layer, Skipped)]
        sent = 1, len(self.long), self.lm.config.get_text_config().hidden_size
        for start, stop in pairwise([*starts, len(layers)]):
            stage = self.model(shortcuts)
            stage.keep_layers(parts, range(start, stop), outputs)
            arguments["x"] = stage(**arguments)[0]
            if not stage.is_last and arguments["x"].shape != sent:
                return False
        return same(arguments["x"][0], self.expected[1])


class _SeenModules:
    """Stands in for a `CachedAttention`, and notes the modules that call it."""

    wanted, positions = slice(None), torch.empty(0)

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, _: Any) -> Tensor:
        self.modules.append(layer)
        return value.new_zeros(*query.shape[:3], value.shape[3])


def _attends(args: Any, kwargs: Any) -> bool:
    return any(isinstance(value, Visibility) for value in (*args, *kwargs.values()))
