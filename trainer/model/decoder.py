"""A Llama-style decoder in plain single-device PyTorch, with Hugging Face's parameter names.

Parallelism is applied from outside, by the plan in `decoder_plan.py`.
"""

import hashlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parallel.context import RowSplit
from .architecture import Architecture
from .attention import AttentionMetadata, attend, attention_metadata
from .interface import CachingModel, Projection
from .kv_cache import CachedAttention


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        exact = x.to(torch.promote_types(x.dtype, torch.float32))
        scaled = exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + self.eps)
        return scaled.to(x.dtype) * self.weight.to(x.dtype)


class Attention(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width, kv_width = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
        self.head_dim = arch.head_dim
        self.q_proj = nn.Linear(arch.hidden_size, width, bias=arch.qkv_bias)
        self.k_proj = nn.Linear(arch.hidden_size, kv_width, bias=arch.qkv_bias)
        self.v_proj = nn.Linear(arch.hidden_size, kv_width, bias=arch.qkv_bias)
        self.o_proj = nn.Linear(width, arch.hidden_size, bias=arch.output_bias)
        self.q_norm = RMSNorm(arch.head_dim, arch.norm_eps) if arch.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(arch.head_dim, arch.norm_eps) if arch.qk_norm else nn.Identity()

    def forward(self, x: Tensor, *, metadata: AttentionMetadata) -> Tensor:
        heads = (-1, self.head_dim)  # -1, because under TP a rank has only some of the heads
        query = self.q_norm(self.q_proj(x).unflatten(-1, heads))
        key = self.k_norm(self.k_proj(x).unflatten(-1, heads))
        value = self.v_proj(x).unflatten(-1, heads)
        output: Tensor = self.o_proj(attend(query, key, value, metadata, self).flatten(2))
        return output


class MLP(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(arch.hidden_size, arch.intermediate_size, bias=arch.mlp_bias)
        self.up_proj = nn.Linear(arch.hidden_size, arch.intermediate_size, bias=arch.mlp_bias)
        self.down_proj = nn.Linear(arch.intermediate_size, arch.hidden_size, bias=arch.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class Block(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.self_attn = Attention(arch)
        self.post_attention_layernorm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.mlp = MLP(arch)

    def forward(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), metadata=metadata)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class Decoder(CachingModel):
    """The whole decoder, or one pipeline stage of it.

    A stage holds only its own layers, and the other parts that it lacks are None. Layers keep their
    index in the whole model, so a parameter has the same name on every layout.
    """

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        embedding = nn.Embedding(arch.vocab_size, arch.hidden_size)
        head = nn.Linear(arch.hidden_size, arch.vocab_size, bias=False)
        if arch.tied:
            head.weight = embedding.weight
        self.embed_tokens: nn.Embedding | None = embedding
        self.layers = nn.ModuleDict({str(index): Block(arch) for index in range(arch.layers)})
        self.norm: RMSNorm | None = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.lm_head: nn.Linear | None = head

    def can_cache(self, length: int) -> bool:
        return True

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        host_offsets: Tensor,
        cached: CachedAttention | None = None,
        row_split: RowSplit | None = None,
    ) -> Tensor | Projection:
        arch, device = self.arch, x.device.type
        if self.embed_tokens is not None:
            x = self.embed_tokens(x)
        if torch.is_autocast_enabled(device):  # autocast leaves an embedding in fp32
            x = x.to(torch.get_autocast_dtype(device))
        window = arch.sliding_window
        metadata = attention_metadata(
            positions, host_offsets, arch.rope, arch.head_dim, window, x.dtype, cached, row_split
        )
        for block in self.layers.values():
            x = block(x, metadata)
        if self.norm is None or self.lm_head is None:
            return x
        return Projection(self.norm(x), self.lm_head.weight)


def initial_weight(name: str, shape: torch.Size, std: float, seed: int) -> Tensor:
    """Returns a parameter's initial value, unsharded.

    The random numbers depend only on the name and the seed, so every layout starts alike.
    """
    if name.endswith(".bias"):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.ones(shape)
    return torch.empty(shape).normal_(std=std, generator=generator_for(name, seed))


def generator_for(name: str, seed: int) -> torch.Generator:
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest))
