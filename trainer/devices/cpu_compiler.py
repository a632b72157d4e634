"""Finds out whether `torch.compile` works on this machine's CPU."""

import re

import torch
from torch import Tensor


def why_compiling_fails() -> str | None:
    """Compiles and runs a tiny function. Returns what went wrong in one line, or None.

    Inductor needs a C++ compiler that is recent enough, its OpenMP, Python's headers and a cache
    folder to load code from. Only trying covers them all, and most of the seconds that it takes go
    on setting inductor up, which compiling the model would have to do anyway.
    """
    try:
        torch.compile(_doubled)(torch.ones(2, device="cpu"))
    except Exception as error:  # each missing part raises another kind
        text = str(error).strip() or type(error).__name__
        from_compiler = re.search(r"\berror: (.+)", text)
        return (from_compiler[1] if from_compiler else text.splitlines()[0])[:200]
    return None


def _doubled(values: Tensor) -> Tensor:
    return 2 * values
