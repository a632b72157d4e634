"""Finds a batch size that fits in memory, by trying smaller sizes until one does.

Nothing here needs a running trainer, so `find_batch_size` can be used on its own.
"""

import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..devices import release_memory
from ..errors import RunError
from .config import BatchConfig

BackoffPolicy = Callable[[int, BaseException], int]

_OUT_OF_MEMORY = (
    "DefaultCPUAllocator: can't allocate memory",
    "CUDA error: out of memory",
    "CUDA out of memory",
    "CUDA driver error: out of memory",  # this and the next: loading a compiled kernel
    "Triton Error [CUDA]: out of memory",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "Cuda failure 2 'out of memory'",  # this and the next three: NCCL, by version and call
    "Cuda failure 'out of memory'",
    "Failed to CUDA calloc",
    "Failed to CUDA malloc",
    "_STATUS_ALLOC_FAILED",  # cuBLAS, cuDNN, cuSPARSE and cuSOLVER
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "std::bad_alloc",
)


class NothingFitsError(RunError):
    """Even a batch of one runs out of memory."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Returns whether `error` is a failure to allocate that a smaller batch might avoid."""
    if isinstance(error, NothingFitsError):
        return False
    while error is not None:  # pipelining wraps the error in its own
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        if isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY):
            return True
        if _is_failed_call(error):
            return True
        error = error.__cause__
    return False


def _is_failed_call(error: BaseException) -> bool:
    """Python 3.11 raises this in place of `MemoryError` when it cannot grow its call stack."""
    is_unexplained = str(error) == "error return without exception set"
    return sys.version_info < (3, 12) and isinstance(error, SystemError) and is_unexplained


@contextmanager
def allocating_the_model() -> Iterator[None]:
    """Explains running out of memory for the weights, where no smaller batch would help."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise NothingFitsError(
            "out of memory for the model's weights and any optimizer state, before a batch has "
            "run. Use more ranks or a smaller model or, to train, model.lora; "
            "`heldout check --gpu-memory` suggests a layout"
        ) from error


def shrink_by(factor: float) -> BackoffPolicy:
    return lambda size, error: max(1, int(size * factor))


def policy_of(config: BatchConfig) -> BackoffPolicy:
    if config.backoff_policy is None:
        return shrink_by(config.backoff_factor)
    if config.backoff_factor != BatchConfig().backoff_factor:
        raise RunError("training.backoff_policy replaces backoff_factor; keep one of them")
    # Unlike `python -m`, a console script does not import from the working directory.
    sys.path.append(str(Path.cwd()))
    try:
        policy: BackoffPolicy = pkgutil.resolve_name(config.backoff_policy)
    except (ImportError, AttributeError, ValueError) as error:
        raise RunError(f"training.backoff_policy: {error}; write it as module:function") from error
    if not callable(policy):
        raise RunError(f"training.backoff_policy: {config.backoff_policy} is not a function")
    return policy


def next_size(policy: BackoffPolicy, failed: int, error: BaseException) -> int:
    """Asks `policy` which size to try after `failed`, and checks that the answer is smaller."""
    if failed == 1:
        raise NothingFitsError(
            "out of memory at a micro-batch of 1. Try training.activation_checkpointing: full, "
            "a shorter data.seq_len, more ranks, or parallelism.tp or parallelism.pp"
        ) from error
    size = policy(failed, error)
    if not hasattr(size, "__index__") or not 1 <= size < failed:
        raise RunError(
            f"the back-off policy gave {size!r} after {failed} failed; "
            f"it must give a whole number from 1 to {failed - 1}"
        ) from error
    return operator.index(size)


def find_batch_size(
    attempt: Callable[[int], object], start: int, policy: BackoffPolicy | None = None
) -> int:
    """Returns the first size, from `start` down, at which `attempt(size)` has enough memory.

    After each failure `policy(size, error)` gives the next size: by default, 0.9 times the last.
    Errors that are not about memory pass through.
    """
    size = start
    while True:
        try:
            attempt(size)
            return size
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            size = next_size(policy or shrink_by(BatchConfig().backoff_factor), size, error)
        # Inside the `except` block, the traceback would still hold the attempt's tensors.
        release_memory()
