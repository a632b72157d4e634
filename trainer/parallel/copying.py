"""Copies a model so that any monkey patches and hooks on its modules refer to the copy.

`copy.deepcopy` shares functions. So after `block.forward = lambda x: 2 * original(x)`, a copy of
the block would run the original's weights, and its own would never be trained. `copy_model`
therefore rebuilds each function that refers to the original's modules, parameters or buffers.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ..errors import LoneRankError
from ..torch_internals import uncompiled


def copy_model(model: nn.Module, substitutes: Mapping[int, Any] | None = None) -> nn.Module:
    """Returns a deep copy of `model` whose patches and hooks refer to the copy.

    `substitutes` maps the `id` of an object to what should take its place instead of a copy.
    """
    copies = dict(substitutes or {})
    result = copy.deepcopy(model, copies)
    parts = (*model.modules(), *model.parameters(), *model.buffers())
    known = {id(part): (part, copies[id(part)]) for part in parts if id(part) in copies}
    for module in result.modules():
        vars(module).update(_redirected(dict(vars(module)), known))
    return result


def copy_modules(model: nn.Module) -> nn.Module:
    """Returns a copy of `model` that shares its parameters and buffers."""
    return copy_model(model, {id(t): t for t in (*model.parameters(), *model.buffers())})


@contextmanager
def refusing_gradients(original: nn.Module) -> Iterator[None]:
    """Raises if a parameter of `original` gets a gradient while its copy is being trained.

    This catches a patch that refers to the original in a way that `copy_model` cannot follow.
    """

    def refuse(name: str, gradient: Tensor) -> None:
        raise LoneRankError(
            f"several ranks train a copy of your model, but it used the original's {name}. Some "
            "patch or hook refers to the original; have it use `self`, or the hook's own module"
        )

    with ExitStack() as hooks:
        for name, parameter in original.named_parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(partial(refuse, name)))
        yield


def _redirected(value: Any, known: dict[int, tuple[Any, Any]]) -> Any:
    """Returns `value` with its references to the original model pointed at the copy.

    If there are no such references, the result is `value` itself. `known` maps the `id` of each
    object seen so far to that object and its replacement. Holding the object stops its `id` from
    being reused.
    """
    if id(value) not in known and (parts := _references(value)):
        known[id(value)] = value, value  # ends the recursion if a part refers back to it
        new = {key: _redirected(part, known) for key, part in parts.items()}
        if any(new[key] is not part for key, part in parts.items()):
            known[id(value)] = value, _rebuilt(value, new)
    return known.get(id(value), (value, value))[1]


def _references(value: Any) -> dict[Any, Any]:
    """Returns the objects that `value` refers to directly, under keys that `_rebuilt` reads."""
    if isinstance(value, dict):
        return value
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    if isinstance(value, MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, CellType):
        return {} if value == CellType() else {"contents": value.cell_contents}
    if isinstance(value, FunctionType) and (plain := uncompiled(value)) is not None:
        return {"uncompiled": plain}  # torch.compile's wrapper cannot be rebuilt
    if isinstance(value, FunctionType):
        names = _names(value.__code__) & value.__globals__.keys()
        return {
            "globals": {name: value.__globals__[name] for name in names},
            "closure": value.__closure__,
            "defaults": value.__defaults__,
            "keywords": value.__kwdefaults__,
            "attributes": vars(value),
        }
    return {}


def _rebuilt(value: Any, new: dict[Any, Any]) -> Any:
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update(new)
        return result
    if isinstance(value, list | tuple):
        return type(value)(new.values())
    if isinstance(value, MethodType):
        return MethodType(new["function"], new["self"])
    if isinstance(value, partial):
        return partial(new["function"], *new["args"], **new["keywords"])
    if isinstance(value, CellType):
        return CellType(new["contents"])
    if "uncompiled" in new:
        return new["uncompiled"]
    code, scope = value.__code__, value.__globals__
    if any(scope[name] is not part for name, part in new["globals"].items()):
        # torch.compile assumes one set of globals for each code object, so copy the code too.
        code, scope = code.replace(), scope | new["globals"]
    function = FunctionType(code, scope, value.__name__, new["defaults"], new["closure"])
    function.__kwdefaults__ = new["keywords"]
    vars(function).update(new["attributes"])
    return function


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
