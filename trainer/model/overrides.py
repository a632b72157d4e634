"""Applies a recipe's overrides to a `config.json`, and refuses any that would do nothing."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from ..errors import RunError, did_you_mean


def overridden(
    config: Mapping[str, Any],
    overrides: Mapping[str, Any],
    known: Collection[str] = (),
    key: str = "model.config",
) -> dict[str, Any]:
    """Returns `config` with `overrides`. `known` are the keys that the file need not have."""
    result = dict(config)
    for name, value in overrides.items():
        old = config.get(name)
        if name not in config and name not in known:
            inside = [k for k, v in config.items() if isinstance(v, dict) and name in v]
            hint = f"; did you mean {key}.{inside[0]}.{name}?" if inside else ""
            raise RunError(
                f"{key}.{name}: the model's config has no such key"
                + (hint or did_you_mean(name, [*config, *known]))
            )
        if None not in (old, value) and _kind(old) != _kind(value) and "token_id" not in name:
            raise RunError(f"{key}.{name}: expected {_kind(old)}, such as {old!r:.60}")
        if name.endswith("_config") and isinstance(old, dict) and value:  # a part of the model
            value = overridden(old, value, key=f"{key}.{name}")
        elif name == "rope_parameters" and old and value:
            value = _merged(old, value)
        elif isinstance(old, float) and value is not None:
            if abs(value) > sys.float_info.max:
                raise RunError(f"{key}.{name}: is over the limit of {sys.float_info.max:.3g}")
            value = float(value)  # transformers checks the types
        result[name] = value
    return result


def with_rope_parameters(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `overrides` with `rope_theta` and `rope_scaling` spelt as in transformers 5."""
    result = dict(overrides)
    parameters = dict(result.pop("rope_scaling", None) or {})
    if "rope_scaling" in overrides:
        parameters.setdefault("rope_type", parameters.pop("type", "default"))
    if "rope_theta" in result:
        parameters["rope_theta"] = result.pop("rope_theta")
    if parameters:
        result["rope_parameters"] = parameters | (result.get("rope_parameters") or {})
    return result


def with_classic_keys(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `with_rope_parameters`, for the native decoder."""
    result = dict(overrides)
    if isinstance(result.get("rope_parameters"), dict):
        parameters = dict(result.pop("rope_parameters"))
        if "rope_theta" in parameters:
            result["rope_theta"] = parameters.pop("rope_theta")
        if parameters:
            result["rope_scaling"] = parameters
    return result


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    if not all(isinstance(value, dict) for value in old.values()):
        retyped = new.get("rope_type", old.get("rope_type")) != old.get("rope_type")
        kept = ("rope_theta", "partial_rotary_factor") if retyped else old
        return {name: old[name] for name in kept if name in old} | new
    if unknown := new.keys() - old.keys():  # the model has a RoPE for each type of layer
        raise RunError(f"model.config.rope_parameters: set {min(unknown)} under {' or '.join(old)}")
    return old | {layers: _merged(old[layers], values) for layers, values in new.items()}


def _kind(value: object) -> str:
    kinds = {bool: "true or false", str: "text", list: "a list", tuple: "a list", dict: "a mapping"}
    return kinds.get(type(value), "a number")
