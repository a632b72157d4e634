"""Lists the tensors in a pretrained model's files, under the names that they have there.

Only the files' headers are read. A tensor is mapped into memory while it is in use, so the pages
that a rank touches are the operating system's cache, which all ranks share.
"""

import zipfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ....checkpointing.tensor_files import open_tensors
from ...errors import RunError
from ..pretrained import weight_files
from .lazy import Block, LazyTensor


def tensors_in(model: str, *, any_form: bool = True) -> dict[str, LazyTensor]:
    """Returns a model's stored tensors by name, without reading them.

    `model` is a folder or a hub id. Without `any_form`, only safetensors files will do.
    """
    tensors: dict[str, LazyTensor] = {}
    for path, listed in weight_files(model, any_form=any_form).items():
        found = _in_safetensors(path) if path.suffix == ".safetensors" else _in_pickle(path)
        tensors |= {key: t for key, t in found.items() if key in listed or key not in tensors}
    return tensors


def _in_safetensors(path: Path) -> dict[str, LazyTensor]:
    def read(key: str, block: Block) -> Tensor:
        with open_tensors(path, RunError) as file:  # opened each time, so that the pages are let go
            mapped: Tensor = file.get_tensor(key)
        return mapped[block]

    with open_tensors(path, RunError) as file:
        mapped = ((key, file.get_tensor(key)) for key in list(file.keys()))
        return {key: LazyTensor(t.shape, t.dtype, partial(read, key)) for key, t in mapped}


def _in_pickle(path: Path) -> dict[str, LazyTensor]:
    path.open("rb").close()  # a file that may not be read is not a damaged one
    try:  # The format from before PyTorch 1.6 is no zip file, and cannot be mapped.
        mapped = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {key: LazyTensor(t.shape, t.dtype, t.__getitem__) for key, t in mapped.items()}
    except Exception as error:  # a malformed pickle can raise any kind
        raise RunError(
            f"{path} is a damaged file, or holds more than tensors; fetch it again"
        ) from error
