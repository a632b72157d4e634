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
        _check(gpu, q, k, v, starts, k_starts, max_q, max_k, dropout)
        gpu.launches.append((len(starts) - 1, max_q))
        output, log_sums = np.empty(q.shape), np.empty(q.shape[:2])
        with np.errstate(all="ignore"):  # a rehearsal's values mean nothing
            for at, _, _, _, values, scores in _by_length(
                q, k, v, starts, k_starts, causal, options
            ):
                sums = np.logaddexp.reduce(scores, -1, keepdims=True)
                output[at] = _contract("dhqk,dkhc->dqhc", np.exp(scores - sums), values)
                log_sums[at] = sums[..., 0].swapaxes(1, 2)
        by_head = torch.empty(q.shape[1], len(q), dtype=torch.promote_types(q.dtype, torch.float32))
        return _like(q, output), _like(by_head, log_sums.T), *(torch.empty(0) for _ in range(3))

    def backward(
        grad, q, k, v, out, lse, starts, k_starts, max_q, max_k, dropout, *rest, **options
    ):
        """Like the real one, it trusts the output and the log-sums that it is given."""
        _check(gpu, q, k, v, starts, k_starts, max_q, max_k, dropout)
        assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous() and out.dtype == q.dtype
        # The real kernel sums the queries' gradient in fp32, with 128 spare tokens for a document.
        gpu.use_briefly(4 * (len(q) + 128 * (len(starts) - 1)) * q[0].numel())
        for_q, (for_k, for_v) = np.empty(q.shape), np.empty((2, len(k), *q.shape[1:]))
        groups = _by_length(q, k, v, starts, k_starts, rest[0], options)
        with np.errstate(all="ignore"):
            grad, log_sums, scale = _array(grad), _array(lse).T, _scale(q, options)
            means = (grad * _array(out)).sum(-1)
            for at, k_at, queries, keys, values, scores in groups:
                sums, mean = (x[at].swapaxes(1, 2)[..., None] for x in (log_sums, means))
                weights = np.exp(scores - sums)
                for_v[k_at] = _contract("dhqk,dqhc->dkhc", weights, grad[at])
                for_weights = _contract("dqhc,dkhc->dhqk", grad[at], values)
                for_scores = weights * (for_weights - mean) * scale
                for_q[at] = _contract("dhqk,dkhc->dqhc", for_scores, keys)
                for_k[k_at] = _contract("dhqk,dqhc->dkhc", for_scores, queries)
        shared = (x.reshape(len(k), k.shape[1], -1, k.shape[2]).sum(2) for x in (for_k, for_v))
        return _like(q, for_q), *(_like(k, x) for x in shared)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    return library


def _check(gpu, q, k, v, starts, k_starts, max_q, max_k, dropout):
    assert gpu.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer"
    assert gpu.exact_flash or (q.dtype == torch.bfloat16 and q.shape[2] % 8 == 0)
    assert q.dtype == k.dtype == v.dtype and q.stride(2) == k.stride(2) == v.stride(2) == 1
    assert q.shape[2] == k.shape[2] and k.shape == v.shape and not dropout
    assert len(starts) == len(k_starts) <= GRID_LIMIT + 1
    for offsets, tokens, longest in ((starts, q, max_q), (k_starts, k, max_k)):
        assert offsets.dtype == torch.int32 and (offsets[0], offsets[-1]) == (0, len(tokens))
        assert longest >= offsets.diff().max(), "tokens past the maximum would get no result"


def _scale(q, options):
    return options.get("scale") or q.shape[2] ** -0.5


def _by_length(q, k, v, starts, k_starts, causal, options):
    """The sequences of each shape together: their tokens' indices, inputs and masked scores."""
    left, right = options.get("window_size_left", -1), options.get("window_size_right", -1)
    q, k, v = (_array(x).repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    offsets = np.stack([starts.numpy(), k_starts.numpy()], 1)
    lengths = np.diff(offsets, axis=0)
    for queries, keys in np.unique(lengths, axis=0):
        first = offsets[:-1][(lengths == (queries, keys)).all(1)]
        at, k_at = first[:, :1] + np.arange(queries), first[:, 1:] + np.arange(keys)
        back = np.arange(keys - queries, keys)[:, None] - np.arange(keys)  # the last ones line up
        visible = (back >= 0) if causal else (right < 0) | (-back <= right)
        visible &= (left < 0) | (back <= left)
        scores = _contract("dqhc,dkhc->dhqk", q[at], k[k_at]) * _scale(q, options)
        yield at, k_at, q[at], k[k_at], v[k_at], np.where(visible, scores, -np.inf)


def _array(tensor):
    """In float64, without taking any memory from torch's allocator."""
    if tensor.dtype == torch.bfloat16:
        bits = tensor.detach().view(torch.int16).numpy().astype(np.int32) << 16
        return bits.view(np.float32).astype(np.float64)
    return tensor.detach().numpy().astype(np.float64)


def _like(tensor, values):
    return torch.empty_like(tensor).copy_(torch.from_numpy(values))
