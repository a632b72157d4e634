"""Opens and writes safetensors files, with errors that name the file and the true cause."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .atomic import naming
from .errors import CheckpointError


@contextmanager
def open_tensors(path: Path, refusal: type[Exception] = CheckpointError) -> Iterator[Any]:
    """Raises `refusal` if the file is damaged."""
    path.open("rb").close()  # safetensors calls any file that it cannot open a missing one
    try:
        with naming(path), safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        reason = f"{error!s:.300}"  # it may quote the whole header
        raise refusal(f"{path} is a damaged safetensors file: {reason}") from error


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Writes a file for transformers or PEFT to read."""
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        # The errno comes only within the text of Rust's error, in one of two forms.
        if found := re.search(r"(?:os error|Os \{ code:) (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
        raise
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read it
