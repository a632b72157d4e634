"""Exports a checkpoint as a Hugging Face folder: its weights, tokenizer and generation settings."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from ...checkpointing.checkpoint import Checkpoint
from ...checkpointing.folders import copy_files
from ...checkpointing.tensor_files import write_tensors
from ..errors import RunError
from .architecture import FAMILIES, architecture_of
from .decoder import Decoder
from .export_adapter import write_adapter
from .export_folder import new_folder
from .hf.building import blank_lm
from .hf.configs import USES_TRANSFORMERS, load_transformers_config
from .hf.saving import as_saved, save_config
from .names import hugging_face_name
from .pretrained import GENERATION_CONFIG, INDEX, read_config
from .saved import MODEL_FOLDER, Generation, is_own_module
from .spec import saved_tokenizer
from .weights import MergedCheckpoint, Weights

SHARD_BYTES = 4 * 2**30


@dataclass(frozen=True)
class ExportOptions:
    dtype: torch.dtype | None  # None keeps that of the saved weights
    adapter: bool  # whether to write an adapter alone, instead of merging it
    weights: Weights


def export_checkpoint(
    checkpoint: Checkpoint, generation: Generation | None, out: Path, options: ExportOptions
) -> None:
    """Writes the checkpoint's model to `out`, which must be a new or empty folder.

    A user's own model has no config.json, so it is written as safetensors under its own names.
    """
    with new_folder(out) as partial:
        merged = MergedCheckpoint(checkpoint, options.weights)
        if options.adapter and not merged.saved.adapter:
            raise RunError(f"--adapter: {checkpoint.path} was not trained with model.lora")
        kinds = (kind for _, kind in merged.shapes.values() if kind.is_floating_point)
        if not (dtype := options.dtype or next(kinds, None)):
            raise RunError(f"{checkpoint.path} has no weights to export")
        described = checkpoint.path / MODEL_FOLDER
        copy_files(described, partial)
        if options.adapter:
            (partial / "config.json").unlink()  # transformers would look for a whole model
            write_adapter(merged, dtype, partial)
        elif is_own_module(checkpoint.path):
            _write_own_model(merged, dtype, partial)
        elif read_config(str(described)).get(USES_TRANSFORMERS):
            _write_transformers_model(merged, dtype, partial, options.weights.trust_remote_code)
        else:
            _write_decoder(merged, dtype, partial)
        if generation:
            _write_prompting(described, generation, partial)


def _write_prompting(described: Path, generation: Generation, out: Path) -> None:
    tokenizer = saved_tokenizer(described)
    trained = tokenizer.with_template(generation.chat_template or tokenizer.chat_template)
    trained.save(out, generation.adds_bos)
    (out / GENERATION_CONFIG).write_text(json.dumps(generation.config, indent=2) + "\n")


def _write_own_model(merged: MergedCheckpoint, dtype: torch.dtype, out: Path) -> None:
    blanks = {
        name: torch.empty(shape, dtype=dtype if kind.is_floating_point else kind, device="meta")
        for name, (shape, kind) in merged.shapes.items()
    }
    _write_shards(blanks, merged.stored, out)


def _write_transformers_model(
    merged: MergedCheckpoint, dtype: torch.dtype, out: Path, trust_remote_code: bool
) -> None:
    config = load_transformers_config(str(merged.path / MODEL_FOLDER), {}, trust_remote_code)
    lm = blank_lm(config, trust_remote_code)
    tensors = as_saved(merged.tensors_of(lm), lm, dtype)
    blanks = {key: tensor.blank() for key, tensor in tensors.items()}
    _write_shards(blanks, lambda key: tensors[key][...], out)
    save_config(lm, dtype, out)


def _write_decoder(merged: MergedCheckpoint, dtype: torch.dtype, out: Path) -> None:
    config = read_config(str(out))
    if str(config.get("model_type")) not in FAMILIES:
        path = merged.path / MODEL_FOLDER / "config.json"
        raise RunError(f"{path} has a model_type that this heldout does not know; upgrade it")
    with torch.device("meta"):
        parameters = dict(Decoder(architecture_of(config)).to(dtype).named_parameters())
    names = {hugging_face_name(name): name for name in parameters}
    blanks = {exported: parameters[name] for exported, name in names.items()}
    _write_shards(blanks, lambda exported: merged(names[exported]), out)
    config.pop("auto_map", None)  # it names code that was neither run nor copied
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
    config["architectures"] = [FAMILIES[config["model_type"]]]
    (out / "config.json").write_text(json.dumps(config, indent=2))


def _write_shards(blanks: Mapping[str, Tensor], read: Callable[[str], Tensor], out: Path) -> None:
    """Writes the weights as safetensors files, holding only one file's tensors in memory at a time.

    `blanks` are meta tensors of the shapes and dtypes to write.
    """
    split = split_state_dict_into_shards_factory(
        dict(blanks),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for filename, members in split.filename_to_tensors.items():
        tensors = {name: read(name).to(blanks[name].dtype).contiguous() for name in members}
        write_tensors(out / filename, tensors)
        del tensors  # before the next file's are read
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (out / INDEX).write_text(json.dumps(index, indent=2))
