"""Writes a checkpoint's adapter in PEFT's format."""

import json
import logging
from pathlib import Path

import torch

from ...checkpointing.tensor_files import write_tensors
from ...data.reading.hub import split_revision
from .names import hugging_face_name
from .transforms import lora
from .transforms.added_tokens import DELTAS
from .weights import MergedCheckpoint

_PREFIX = "base_model.model."

log = logging.getLogger(__name__)


def write_adapter(merged: MergedCheckpoint, dtype: torch.dtype, out: Path) -> None:
    saved, base = merged.saved, merged.base
    assert saved.adapter and base
    tensors, token_layers = {}, {}
    for name in merged.shapes:
        layer, _, kind = name.rpartition(".")
        exported = hugging_face_name(layer)
        if kind in (lora.A, lora.B):
            tensors[f"{_PREFIX}{exported}.{kind}.weight"] = merged.stored(name)
        elif kind == DELTAS:  # despite its name, PEFT's tensor replaces the tokens' rows
            rows = merged(f"{layer}.weight")[list(saved.token_ids)]
            tensors[f"{_PREFIX}{exported}.token_adapter.trainable_tokens_delta"] = rows
            token_layers[exported] = saved.token_ids
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    write_tensors(out / "adapter_model.safetensors", tensors)

    origin, revision = split_revision(base.pretrained) if base.pretrained else (None, None)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin,
        "revision": revision,
        "inference_mode": True,
        **saved.adapter.model_dump(),
        **({"trainable_token_indices": token_layers} if token_layers else {}),
    }
    (out / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    if base.checkpoint:
        log.warning(
            "The adapter's base is %s; export that too, and load it on that", base.checkpoint
        )
    elif not base.pretrained:
        log.warning("The adapter's base was drawn from a seed, so only a merged export has it")
    # Dropout does not matter outside training.
    if overridden := [key for key in saved.overridden if "drop" not in key]:
        log.warning(
            "An adapter holds no config, and the run changed %s; do the same to its base",
            ", ".join(overridden),
        )
