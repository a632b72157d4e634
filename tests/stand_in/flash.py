"""FlashAttention's two variable-length kernels in NumPy, with the limits that the real ones have.

They sit under torch's own `varlen_attn`, so its operators, autograd and tracing are the real ones.
"""

from functools import partial

import numpy as np
import torch

GRID_LIMIT = 65_535
_contract = partial(np.einsum, optimize=True)


def register(gpu):
    """Returns the library that holds the kernels. They are there until it is destroyed."""

    def forward(q, k, v, starts, k_starts, max_q, max_k, dropout, causal, debug, **options):
        _check(gpu, q, k, v, starts, k_starts, min(max_q, max_k), dropout)
        gpu.launches.append((len(starts) - 1, max_q))
        output = np.empty(q.shape)
        for index, _, _, values, weights, _ in _by_length(q, k, v, starts, causal, options):
            output[index] = _contract("dhqk,dkhc->dqhc", weights, values)
        log_sums = torch.zeros(q.shape[1], len(q))  # the backward kernel here does not need them
        return _like(q, output), log_sums, *(torch.empty(0) for _ in range(3))

    def backward(
        grad, q, k, v, out, lse, starts, k_starts, max_q, max_k, dropout, *rest, **options
    ):
        _check(gpu, q, k, v, starts, k_starts, min(max_q, max_k), dropout)
        # The real kernel sums the queries' gradient in fp32, with 128 spare tokens for a document.
        gpu.use_briefly(4 * (len(q) + 128 * (len(starts) - 1)) * q[0].numel())
        grad, (for_q, for_k, for_v) = _array(grad), np.empty((3, *q.shape))
        groups = _by_length(q, k, v, starts, rest[0], options)
        for index, queries, keys, values, weights, scale in groups:
            for_v[index] = _contract("dhqk,dqhc->dkhc", weights, grad[index])
            for_weights = _contract("dqhc,dkhc->dhqk", grad[index], values)
            mean = (for_weights * weights).sum(-1, keepdims=True)
            for_scores = weights * (for_weights - mean) * scale
            for_q[index] = _contract("dhqk,dkhc->dqhc", for_scores, keys)
            for_k[index] = _contract("dhqk,dqhc->dkhc", for_scores, queries)
        shared = (x.reshape(len(k), k.shape[1], -1, k.shape[2]).sum(2) for x in (for_k, for_v))
        return _like(q, for_q), *(_like(k, x) for x in shared)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    return library


def _check(gpu, q, k, v, starts, k_starts, longest, dropout):
    assert gpu.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer"
    assert gpu.exact_flash or (q.dtype == torch.bfloat16 and q.shape[2] % 8 == 0)
    assert q.dtype == k.dtype == v.dtype and q.stride(2) == k.stride(2) == v.stride(2) == 1
    assert starts.dtype == torch.int32 and starts.equal(k_starts) and not dropout
    assert (starts[0], starts[-1]) == (0, len(q)) and len(starts) - 1 <= GRID_LIMIT
    assert longest >= starts.diff().max(), "tokens past max_q would get no output"


def _by_length(q, k, v, starts, causal, options):
    """The documents of each length together: their tokens' indices, inputs and softmax."""
    left, right = options.get("window_size_left", -1), options.get("window_size_right", -1)
    scale = options.get("scale") or q.shape[2] ** -0.5
    q, k, v = (_array(x).repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    starts, lengths = starts.numpy()[:-1], np.diff(starts.numpy())
    for length in np.unique(lengths):
        index = starts[lengths == length, None] + np.arange(length)
        back = np.arange(length)[:, None] - np.arange(length)
        visible = (back >= 0) if causal else (right < 0) | (-back <= right)
        visible &= (left < 0) | (back <= left)
        scores = _contract("dqhc,dkhc->dhqk", q[index], k[index]) * scale
        with np.errstate(all="ignore"):  # a rehearsal's values mean nothing
            scores = np.where(visible, scores, -np.inf)
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            weights /= weights.sum(-1, keepdims=True)
        yield index, q[index], k[index], v[index], weights, scale


def _array(tensor):
    """In float64, without taking any memory from torch's allocator."""
    if tensor.dtype == torch.bfloat16:
        bits = tensor.detach().view(torch.int16).numpy().astype(np.int32) << 16
        return bits.view(np.float32).astype(np.float64)
    return tensor.detach().numpy().astype(np.float64)


def _like(tensor, values):
    return torch.empty_like(tensor).copy_(torch.from_numpy(values))
