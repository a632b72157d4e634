"""Finds the parts of a transformers model by their structure, as each family names them its way."""

from typing import Any

from torch import nn


def text_model(lm: Any) -> Any:
    """Returns the language model inside a vision-language model, or else the model itself."""
    kind = type(lm.config.get_text_config())
    return next((m for m in lm.modules() if type(getattr(m, "config", None)) is kind), lm)


def text_configs(lm: Any) -> list[Any]:
    """Returns each copy of the language model's config that any module reads."""
    text = lm.config.get_text_config()
    found = (text, *(getattr(module, "config", None) for module in lm.modules()))
    return list({id(config): config for config in found if type(config) is type(text)}.values())


def setting(config: Any, key: str) -> Any:
    """Returns a config's value, or None if it has none or has one for each layer."""
    try:
        return getattr(config, key, None)
    except RuntimeError:
        return None


def layers_name(lm: nn.Module) -> str | None:
    """Returns the name of the language model's stack of layers: its largest list of modules."""
    inside = set(text_model(lm).modules())
    sizes = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in lm.named_modules()
        if module in inside and isinstance(module, nn.ModuleList)
    }
    return max(sizes, key=sizes.__getitem__, default=None)


def name_of(part: nn.Module, model: nn.Module) -> str:
    return str(next(name for name, module in model.named_modules() if module is part))


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the hidden states that a layer, or a part of one, was called with."""
    return args[0] if args else kwargs.get("hidden_states")


def main_output(output: Any) -> Any:
    """Returns the hidden states from what a layer, or a part of one, returned."""
    return output[0] if isinstance(output, tuple | list) else output
