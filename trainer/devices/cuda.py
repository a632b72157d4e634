"""The `Device` for computing on an NVIDIA GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor, cuda

from ..errors import RunError
from ..torch_internals import norms
from .base import AttentionKernel, Defaults, Device

BF16_CAPABILITY = (8, 0)  # for bf16 matmuls in hardware, and for FlashAttention
TRITON_CAPABILITY = (7, 0)

# Dense bf16 FLOP/s from NVIDIA's data sheets. The first match wins.
_PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}


def claim_gpu() -> torch.device | None:
    """Makes this rank's GPU the current device and returns it. Returns None if there is no GPU."""
    if not cuda.is_available():
        return None
    index = int(os.environ.get("LOCAL_RANK") or cuda.current_device())
    if index >= (count := cuda.device_count()):
        raise RunError(f"this node has {count} GPU(s); lower torchrun's --nproc-per-node")
    cuda.set_device(index)
    # Otherwise NCCL allocates each algorithm's buffers at its first use, which may be after the
    # search for a micro-batch has given that memory away.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    return torch.device("cuda", index)


def flash_attention_takes(dtype: torch.dtype, head_dim: int) -> bool:
    return dtype == torch.bfloat16 and head_dim % 8 == 0 and head_dim <= 256


class Cuda(Device):
    kind = "GPU"
    collective_backend = "nccl"
    logits_per_chunk = 2**29
    tokens_per_pass = 32_768
    queries_per_block = 1024
    groups_masked_queries = False

    @property
    def name(self) -> str:
        return cuda.get_device_name(self.location)

    @property
    def capability(self) -> tuple[int, int]:
        return cuda.get_device_capability(self.location)

    @property
    def defaults(self) -> Defaults:
        # An older card gets fp32, not fp16, because fp16 needs loss scaling, which skips updates.
        return Defaults(
            "bf16" if self.capability >= BF16_CAPABILITY else "fp32",
            compile=self.capability >= TRITON_CAPABILITY and find_spec("triton") is not None,
            async_save=True,
        )

    def limitations(self, dtype: torch.dtype, compiled: bool) -> Iterator[str]:
        card = "{} has compute capability {}.{}".format(self.name, *self.capability)
        if self.capability < BF16_CAPABILITY:
            outcome = f"the run is in {'float64' if dtype == torch.float64 else 'fp32'}"
            if dtype == torch.bfloat16:
                outcome = "bf16 is emulated, which is slower than training.precision: fp32"
            yield (
                f"{card}, and bf16 and FlashAttention need 8.0. So attention is slower, "
                f"and {outcome}"
            )
        if not self.defaults.compile:
            outcome = "training.compile: true will fail" if compiled else "nothing is compiled"
            yield f"Compiling needs Triton and compute capability 7.0 ({card}), so {outcome}"

    @property
    def has_flash_attention(self) -> bool:
        return self.capability >= BF16_CAPABILITY

    def attention_kernel(self, dtype: torch.dtype, head_dim: int) -> AttentionKernel:
        flash = self.has_flash_attention and flash_attention_takes(dtype, head_dim)
        return "varlen" if flash else "plain_tiles"

    def sum_of_squares(self, tensors: list[Tensor]) -> Tensor:
        return torch.stack(norms(tensors)).double().square().sum()

    def rng_state(self) -> list[Tensor]:
        return [torch.get_rng_state(), cuda.get_rng_state(self.location)]

    def set_rng_state(self, state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])
        cuda.set_rng_state(state[1], self.location)

    def upload(self, tensor: Tensor) -> Tensor:
        # Only a copy from pinned memory lets the host run ahead of the device.
        return tensor.contiguous().pin_memory().to(self.location, non_blocking=True)

    def host_buffer(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    def synchronize(self) -> None:
        cuda.synchronize(self.location)

    @property
    def capacity(self) -> int:
        return int(cuda.get_device_properties(self.location).total_memory)

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        block = torch.empty(size, dtype=torch.uint8, device=self.location)
        try:
            yield
        finally:
            del block

    def peak_memory(self) -> int:
        return cuda.max_memory_allocated(self.location)

    def reset_peak_memory(self, *, reset_process_peak: bool = False) -> None:
        cuda.reset_peak_memory_stats(self.location)

    def peak_flops(self, dtype: torch.dtype) -> float:
        known = [peak for model, peak in _PEAKS.items() if model in self.name]
        if known and dtype == torch.bfloat16:
            return known[0]
        return self.matmul_rate(dtype, size=4096, repeats=5)
