"""Finds a Hugging Face model's files, and reads its configs."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...checkpointing.atomic import naming
from ...data.reading.hub import fetch
from ..errors import RunError

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
GENERATION_CONFIG = "generation_config.json"
_LONGEST_FILE_NAME = 255  # bytes


def read_config(model: str) -> dict[str, Any]:
    path = fetch(model, "config.json")
    if path is None and fetch(model, "adapter_config.json"):
        raise RunError(
            f'model.from_pretrained: "{model}" is an adapter; give a model that has it merged in, '
            "or the run that trained it as checkpoint.finetune_from"
        )
    if path is None:
        raise RunError(
            f'model.from_pretrained: "{model}" has no config.json; give a Hugging Face folder or '
            "hub id, or start from a run's weights with checkpoint.finetune_from"
        )
    return _read_json(path)


def text_part(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the language model's part of a config, which for most models is all of it."""
    return dict(config.get("text_config") or config)


def read_generation_config(model: str) -> dict[str, Any]:
    path = fetch(model, GENERATION_CONFIG)
    return _read_json(path) if path else {}


def weight_files(model: str, *, any_form: bool = False) -> dict[Path, set[str]]:
    """Returns the model's safetensors files. `any_form` accepts PyTorch's older files too.

    With each come the tensors that the index lists in it. Another file may hold a stale copy.
    """
    for name in (WEIGHTS, "pytorch_model.bin")[: 1 + any_form]:
        if single := fetch(model, name):
            return {single: set()}
        if index := fetch(model, f"{name}.index.json"):
            return {_shard(model, shard, index): keys for shard, keys in _by_shard(index).items()}
    raise RunError(
        f'model.from_pretrained: "{model}" has no {WEIGHTS}; if its weights are in another '
        "form, load it with transformers and call save_pretrained"
    )


def _by_shard(index: Path) -> dict[str, set[str]]:
    places = _read_json(index).get("weight_map")
    if not (places and isinstance(places, dict) and all(type(v) is str for v in places.values())):
        raise RunError(f'{index} has no "weight_map" from the names of tensors to those of files')
    shards = defaultdict(set)
    for key, shard in places.items():
        if len(shard.encode(errors="replace")) > _LONGEST_FILE_NAME:
            raise RunError(f"{index} lists a file whose name is too long: {shard[:40]}...")
        shards[shard].add(key)
    return dict(sorted(shards.items()))


def _shard(model: str, name: str, index: Path) -> Path:
    is_local = Path(model).expanduser().is_dir()  # a user's own index may share another's files
    if not is_local and (Path(name).is_absolute() or ".." in Path(name).parts):
        raise RunError(f'{index} lists {name}, which is outside "{model}"')
    if path := fetch(model, name):
        return path
    raise RunError(f'model.from_pretrained: "{model}" lacks {name}, which {index.name} lists')


def _read_json(path: Path) -> dict[str, Any]:
    try:
        with naming(path):
            return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError, RecursionError) as error:
        raise RunError(f"{path} is not a JSON object: {error}") from error
