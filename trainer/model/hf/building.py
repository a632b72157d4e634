"""Builds a transformers model from its config alone, with no memory for its weights."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


def sees_images(config: Any) -> bool:
    """Whether this is the config of a vision-language model."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    is_composite = config.get_text_config() is not config and not config.is_encoder_decoder
    return is_composite and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def blank_lm(config: Any, trust_remote_code: bool) -> Any:
    """Returns the model with its parameters on the meta device.

    Its buffers are real, because files do not store those that the constructor computes.
    """
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    auto: Any = AutoModelForImageTextToText if sees_images(config) else AutoModelForCausalLM
    hook: Any = _on_meta  # torch's annotation forgets that a hook may return a replacement
    with register_module_parameter_registration_hook(hook), torch.random.fork_rng([]):
        # From a copy of the config, because building changes it.
        lm = auto.from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code
        )
    for parameter in lm.parameters():  # as `from_pretrained` does, even for a table of sinusoids
        parameter.requires_grad_(parameter.is_floating_point())
    return lm


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    if parameter.is_meta:  # it is being tied
        return parameter
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)
