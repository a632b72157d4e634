"""Reading a Hugging Face model's files, one tensor at a time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...data.reading.hub import fetch
from ..errors import RunError
from .names import hugging_face_name

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
GENERATION_CONFIG = "generation_config.json"
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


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


class PretrainedWeights:
    """A callable that reads one of the decoder's parameters, by name, from a pretrained model.

    The constructor checks the stored names and shapes against the decoder's, so that a mismatch is
    reported before any weight is loaded.
    """

    def __init__(self, model: str, shapes: Mapping[str, torch.Size]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        found = {}
        for path in weight_files(model):
            try:
                with safe_open(path, "pt") as file:
                    for name in list(file.keys()):
                        self._places[name] = path, name
                        found[name] = file.get_slice(name).get_shape()
            except SafetensorError as error:
                raise RunError(f"{path} is not a whole safetensors file: {error}") from error
        wanted = {hugging_face_name(name): list(shape) for name, shape in shapes.items()}
        if _HEAD in found and _HEAD not in wanted and _EMBEDDING not in found:
            # A tied weight may be stored under either of its names.
            found[_EMBEDDING], self._places[_EMBEDDING] = found.pop(_HEAD), self._places[_HEAD]
        extra = {name for name in found.keys() - wanted.keys() if not name.endswith(".inv_freq")}
        if (
            _HEAD in extra
            and _EMBEDDING in found
            and self._read(_HEAD).equal(self._read(_EMBEDDING))
        ):
            extra.remove(_HEAD)  # some tied models store both copies
        problems = [
            *(f"{name} is missing" for name in wanted if name not in found),
            *(f"{name} is extra" for name in sorted(extra)),
            *(
                f"{name} is {found[name]}, not {shape}"
                for name, shape in wanted.items()
                if found.get(name, shape) != shape
            ),
        ]
        if problems:
            raise RunError(
                f'model.from_pretrained: {len(problems)} tensor(s) of "{model}" do not match its '
                f"config.json: {'; '.join(problems[:5])}"
            )

    def __call__(self, name: str) -> Tensor:
        return self._read(hugging_face_name(name))

    def _read(self, name: str) -> Tensor:
        path, key = self._places[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor


def weight_files(model: str, *, any_form: bool = False) -> list[Path]:
    """Returns the model's safetensors files. `any_form` accepts PyTorch's older files too."""
    for name in (WEIGHTS, "pytorch_model.bin")[: 1 + any_form]:
        if single := fetch(model, name):
            return [single]
        if index := fetch(model, f"{name}.index.json"):
            shards = sorted(set(_read_json(index).get("weight_map", {}).values()))
            return [_shard(model, shard, index) for shard in shards]
    raise RunError(
        f'model.from_pretrained: "{model}" has no {WEIGHTS}; if its weights are in another '
        "form, load it with transformers and call save_pretrained"
    )


def _shard(model: str, name: str, index: Path) -> Path:
    if path := fetch(model, name):
        return path
    raise RunError(f'model.from_pretrained: "{model}" lacks {name}, which {index.name} lists')


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise RunError(f"{path} is not a JSON object: {error}") from error
