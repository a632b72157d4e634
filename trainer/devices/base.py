"""What the trainer asks of the device that it computes on."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

# `varlen` is FlashAttention over each document. The others are SDPA with a mask: in one call, or
# in blocks of queries.
AttentionKernel = Literal["varlen", "masked", "blocks"]


@dataclass(frozen=True)
class Defaults:
    """What `auto` means in the recipe's settings of these names."""

    precision: Literal["bf16", "fp32"]
    compile: bool
    async_save: bool


@dataclass(frozen=True)
class Device(ABC):
    location: torch.device

    collective_backend: ClassVar[str]
    # Logits that the loss holds at once. Each chunk also reads and writes the weight's gradient.
    logits_per_chunk: ClassVar[int]

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def defaults(self) -> Defaults: ...

    def limitations(self, dtype: torch.dtype, compiled: bool) -> Iterator[str]:
        """What a user should be told that this device cannot do, in a run with these settings."""
        return iter(())

    # Computing

    @abstractmethod
    def attention_kernel(self, dtype: torch.dtype, head_dim: int) -> AttentionKernel: ...

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def add_product(
        self, total: Tensor, left: Tensor, right: Tensor, add: Callable[[Tensor, Tensor], None]
    ) -> None:
        """`total += left @ right`, summed in `total`'s type. `add` may be a compiled `+=`."""
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            add(total, self.matmul(left, right))

    @abstractmethod
    def sum_of_squares(self, tensors: list[Tensor]) -> Tensor:
        """In float64, and left on the device."""

    @abstractmethod
    def rng_state(self) -> list[Tensor]:
        """Of every generator that a forward pass can draw from."""

    @abstractmethod
    def set_rng_state(self, state: list[Tensor]) -> None: ...

    # Copying to and from the host

    @abstractmethod
    def upload(self, tensor: Tensor) -> Tensor:
        """A host tensor on this device, without waiting for the work that is queued there."""

    @abstractmethod
    def host_buffer(self, like: Tensor) -> Tensor:
        """An empty host tensor that a non-blocking copy from this device can fill."""

    @abstractmethod
    def synchronize(self) -> None: ...

    # Memory, in bytes

    @property
    @abstractmethod
    def capacity(self) -> int:
        """0 if no limit is known."""

    @abstractmethod
    def reserve(self, size: int) -> AbstractContextManager[object]:
        """Keeps memory from everything else until the block ends."""

    @abstractmethod
    def peak_memory(self) -> int: ...

    @abstractmethod
    def reset_peak_memory(self, *, even_for_observers: bool = False) -> None:
        """A CPU's peak is the process's own, which other programs read. It is kept by default."""

    # Speed

    @abstractmethod
    def peak_flops(self, dtype: torch.dtype) -> float:
        """What MFU is a share of: the data sheet's figure if we know it, or a matmul's rate."""

    def matmul_rate(self, dtype: torch.dtype, size: int, repeats: int) -> float:
        """The FLOP/s of the fastest of some square matmuls."""
        matrix, seconds = torch.ones(size, size, dtype=dtype, device=self.location), []
        for _ in range(repeats):
            self.synchronize()
            started = time.perf_counter()
            torch.mm(matrix, matrix)
            self.synchronize()
            seconds.append(time.perf_counter() - started)
        return 2 * size**3 / min(seconds)
