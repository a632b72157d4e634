"""The `Device` for computing on the CPU."""

import ctypes
import mmap
import platform
import resource
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..torch_internals import onednn_matmul
from .base import AttentionKernel, Defaults, Device

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

# MKL leaves AVX-512 unused on AMD's CPUs, so there fp32 goes to oneDNN. On Intel's, MKL is faster.
_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)


class Cpu(Device):
    name = "cpu"
    kind = "CPU"
    defaults = Defaults("fp32", compile=False, async_save=False, compile_long_runs=True)
    collective_backend = "gloo"
    logits_per_chunk = 3 * 2**23
    tokens_per_pass = 1024
    queries_per_block = 64
    groups_masked_queries = True

    def attention_kernel(self, dtype: torch.dtype, head_dim: int) -> AttentionKernel:
        return "fused_tiles"

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if not _prefers_onednn(left):
            return left @ right
        if not left.is_contiguous() and left.numel() > right.numel():  # oneDNN would copy `left`
            return self.matmul(right.T, left.T).T
        if not (right.is_contiguous() or right.T.is_contiguous()):
            return left @ right  # given gaps between rows, oneDNN is 200 times slower
        return onednn_matmul(left, right)

    def add_product(
        self, total: Tensor, left: Tensor, right: Tensor, add: Callable[[Tensor, Tensor], None]
    ) -> None:
        if _prefers_onednn(left):
            add(total, self.matmul(left, right))
        else:
            super().add_product(total, left, right, add)

    def sum_of_squares(self, tensors: list[Tensor]) -> Tensor:
        # The CPU's norm keeps one running fp32 sum, which loses precision on a large tensor.
        # Taking the norm of each row keeps those sums short.
        return torch.stack([t.norm(dim=-1).double().square().sum() for t in tensors]).sum()

    def rng_state(self) -> list[Tensor]:
        return [torch.get_rng_state()]

    def set_rng_state(self, state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def host_buffer(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")

    def synchronize(self) -> None:
        pass

    @property
    def capacity(self) -> int:
        return max(0, resource.getrlimit(resource.RLIMIT_DATA)[0])

    def reserve(self, size: int) -> mmap.mmap:
        try:  # mmap and not a tensor, because malloc may keep a freed tensor's memory
            return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError from error

    def reclaim(self) -> None:
        # glibc seldom fits an aligned block into a hole of the same size, so its heap would grow.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def peak_memory(self) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def reset_peak_memory(self, *, reset_process_peak: bool = False) -> None:
        if reset_process_peak and (linux := Path("/proc/self/clear_refs")).exists():
            linux.write_text("5")

    def peak_flops(self, dtype: torch.dtype) -> float:
        # Other processes, such as dashboards, may be starting and competing for the CPU. So some
        # of the matmuls are small enough to finish within one scheduler time slice.
        return max(self.matmul_rate(dtype, size, repeats=12) for size in (256, 512))


def keep_freed_memory() -> None:
    """Tells glibc's malloc to keep freed memory for reuse, if this machine has no GPU.

    By default glibc unmaps every large tensor that is freed, so each step would page-fault that
    memory in again. The setting affects the whole process, so only heldout's own commands use it.
    """
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _prefers_onednn(x: Tensor) -> bool:
    return _ONEDNN and x.dtype == torch.float32 and not _memory_is_limited()


def _memory_is_limited() -> bool:
    """Whether the process has a memory limit, under which oneDNN is unsafe.

    Once oneDNN has failed to allocate memory for a kernel, it never creates another kernel.
    """
    limits = resource.RLIMIT_DATA, resource.RLIMIT_AS
    return any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits)
