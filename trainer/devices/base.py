"""What the trainer asks of the device that it computes on."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

# `varlen` is FlashAttention over each document. The others compute the scores a tile at a time:
# with SDPA's CPU kernel, or with plain matmuls, which can run anything.
AttentionKernel = Literal["varlen", "fused_tiles", "plain_tiles"]


@dataclass(frozen=True)
class Defaults:
    """What `auto` means in the recipe's settings of these names."""

    precision: Literal["bf16", "fp32"]
    compile: bool  # for every job
    async_save: bool
    compile_long_runs: bool = False  # for a run that repays it, where there is a C++ compiler


@dataclass(frozen=True)
class Device(ABC):
    location: torch.device

    kind: ClassVar[str]  # for messages and checkpoints
    collective_backend: ClassVar[str]
    # How many logits the chunked loss holds at once. Smaller chunks save memory but cost time,
    # because each one reads and writes the output weight's whole gradient.
    logits_per_chunk: ClassVar[int]
    # Past this many tokens, a forward pass without gradients gets no faster for each token.
    tokens_per_pass: ClassVar[int]
    # For attention over a prefix tree. Larger blocks take fewer kernels, but mask more scores.
    queries_per_block: ClassVar[int]
    # Whether SDPA's fused kernel takes a mask together with fewer key heads than query heads.
    groups_masked_queries: ClassVar[bool]

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def defaults(self) -> Defaults: ...

    def limitations(self, dtype: torch.dtype, compiled: bool) -> Iterator[str]:
        """Yields a message for the user about each thing that this device cannot do in this run."""
        return iter(())

    # Computing

    @property
    def has_flash_attention(self) -> bool:
        return False

    @abstractmethod
    def attention_kernel(self, dtype: torch.dtype, head_dim: int) -> AttentionKernel:
        """Returns the fastest kernel for attention that has neither a soft cap nor dropout."""

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def add_product(
        self, total: Tensor, left: Tensor, right: Tensor, add: Callable[[Tensor, Tensor], None]
    ) -> None:
        """Computes `total += left @ right`, summing in `total`'s dtype.

        Where `addmm_` is not used, `add` does the `+=`. The caller may pass a compiled function.
        """
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            add(total, self.matmul(left, right))

    @abstractmethod
    def sum_of_squares(self, tensors: list[Tensor]) -> Tensor:
        """Returns the sum of the squares of all elements, as a float64 scalar on the device."""

    @abstractmethod
    def rng_state(self) -> list[Tensor]:
        """Returns the state of every random generator that a forward pass can draw from."""

    @abstractmethod
    def set_rng_state(self, state: list[Tensor]) -> None: ...

    # Copying to and from the host

    @abstractmethod
    def upload(self, tensor: Tensor) -> Tensor:
        """Moves a host tensor to this device, without waiting for the work that is queued there."""

    @abstractmethod
    def host_buffer(self, like: Tensor) -> Tensor:
        """Returns an empty host tensor that a non-blocking copy from this device can fill."""

    @abstractmethod
    def synchronize(self) -> None: ...

    # Memory, in bytes

    @property
    @abstractmethod
    def capacity(self) -> int:
        """The most memory that this process can have on the device, or 0 if no limit is known."""

    @abstractmethod
    def reserve(self, size: int) -> AbstractContextManager[object]:
        """Holds `size` bytes, so that nothing else can use them until the `with` block ends."""

    def reclaim(self) -> None:  # noqa: B027
        """Makes the memory of tensors that were just freed count as free, if it does not yet."""

    @abstractmethod
    def peak_memory(self) -> int: ...

    @abstractmethod
    def reset_peak_memory(self, *, reset_process_peak: bool = False) -> None:
        """Starts measuring `peak_memory` afresh.

        On a CPU the peak is the process's maximum resident size, which other programs read too. So
        it is reset only if `reset_process_peak` is true, and then only on Linux.
        """

    # Speed

    @abstractmethod
    def peak_flops(self, dtype: torch.dtype) -> float:
        """Returns the FLOP/s that count as 100% MFU: the data sheet's if known, else measured."""

    def matmul_rate(self, dtype: torch.dtype, size: int, repeats: int) -> float:
        """Times a square matmul `repeats` times, and returns the FLOP/s of the fastest run."""
        matrix, seconds = torch.ones(size, size, dtype=dtype, device=self.location), []
        for _ in range(repeats):
            self.synchronize()
            started = time.perf_counter()
            torch.mm(matrix, matrix)
            self.synchronize()
            seconds.append(time.perf_counter() - started)
        return 2 * size**3 / min(seconds)
