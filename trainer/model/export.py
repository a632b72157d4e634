"""Exports a checkpoint's weights as a Hugging Face folder."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file

from ...checkpointing.checkpoint import Checkpoint
from ..errors import RunError
from .architecture import FAMILIES
from .pretrained import INDEX, read_config, stored_name
from .transformers_model import (
    USES_TRANSFORMERS,
    build_transformers_model,
    load_transformers_config,
)

MODEL_FOLDER = "model"  # the folder in a checkpoint that holds config.json and the tokenizer
SHARD_BYTES = 4 * 2**30


def export_checkpoint(
    checkpoint: Checkpoint, out: Path, dtype: torch.dtype | None, trust_remote_code: bool
) -> None:
    """Writes the checkpoint's model to `out`, which must be a new or empty folder.

    A user's own model has no config.json, so it is written as safetensors under its own names.
    """
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise RunError(f"{out} is not an empty folder; export to a new one")
    stored = {
        key.removeprefix("model."): torch.empty(shape, dtype=kind, device="meta")
        for key, (shape, kind) in checkpoint.shapes().items()
        if key.startswith("model.")
    }
    dtype = dtype or next(t.dtype for t in stored.values() if t.is_floating_point())
    stored = {name: t.to(dtype) if t.is_floating_point() else t for name, t in stored.items()}

    described, out = checkpoint.path / MODEL_FOLDER, out.resolve()
    partial = out.with_name(f".{out.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(described, partial, copy_function=shutil.copyfile)
    if not (described / "config.json").exists():
        _write_shards(checkpoint, stored, {name: name for name in stored}, partial)
    elif read_config(str(described)).get(USES_TRANSFORMERS):
        config = load_transformers_config(str(described), {}, trust_remote_code)
        model = build_transformers_model(config, None, trust_remote_code).to(dtype)
        weights = model.state_dict()
        checkpoint.load({f"model.{name}": weights[name] for name in stored}, None)
        model.lm.save_pretrained(partial)  # type: ignore[operator]
    else:
        _write_shards(checkpoint, stored, {stored_name(name): name for name in stored}, partial)
        config = read_config(str(described))
        config.pop("auto_map", None)  # it names code that was neither run nor copied
        config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
        config["architectures"] = [FAMILIES[config["model_type"]]]
        (partial / "config.json").write_text(json.dumps(config, indent=2))
    partial.replace(out)


def _write_shards(
    checkpoint: Checkpoint, stored: Mapping[str, torch.Tensor], names: Mapping[str, str], out: Path
) -> None:
    """Writes the weights as safetensors files, holding only one file's tensors in memory at a time.

    `names` maps each exported name to the tensor's name in the checkpoint.
    """
    split = split_state_dict_into_shards_factory(
        {exported: stored[name] for exported, name in names.items()},
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for filename, members in split.filename_to_tensors.items():
        tensors = {name: torch.empty_like(stored[names[name]], device="cpu") for name in members}
        checkpoint.load({f"model.{names[name]}": t for name, t in tensors.items()}, None)
        save_file(tensors, out / filename, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (out / INDEX).write_text(json.dumps(index, indent=2))
