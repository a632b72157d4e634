"""Lists the tensors in a pretrained model's files, under the names that they have there.

Only the files' headers are read. A tensor is mapped into memory while it is in use, so the pages
that a rank touches are the operating system's cache, which all ranks share.
"""

import pickle
import zipfile
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...errors import RunError
from ..pretrained import weight_files
from .lazy import Block, LazyTensor


def tensors_in(model: str) -> dict[str, LazyTensor]:
    """`model` is a folder or a hub id."""
    tensors: dict[str, LazyTensor] = {}
    for path in weight_files(model, any_form=True):
        tensors |= _in_safetensors(path) if path.suffix == ".safetensors" else _in_pickle(path)
    return tensors


def _in_safetensors(path: Path) -> dict[str, LazyTensor]:
    def read(key: str, block: Block) -> Tensor:
        with safe_open(path, "pt") as file:  # opened each time, so that the pages are let go
            mapped: Tensor = file.get_tensor(key)
        return mapped[block]

    try:
        with safe_open(path, "pt") as file:
            mapped = ((key, file.get_tensor(key)) for key in list(file.keys()))
            return {key: LazyTensor(t.shape, t.dtype, partial(read, key)) for key, t in mapped}
    except SafetensorError as error:
        raise RunError(f"{path} is a damaged safetensors file: {error}") from error


def _in_pickle(path: Path) -> dict[str, LazyTensor]:
    try:  # The format from before PyTorch 1.6 is no zip file, and cannot be mapped.
        mapped = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise RunError(
            f"{path} is a damaged file, or holds more than tensors; fetch it again"
        ) from error
    return {key: LazyTensor(t.shape, t.dtype, t.__getitem__) for key, t in mapped.items()}
