"""Attention written out one document at a time in float64, and problems to compare kernels on."""

from itertools import accumulate, pairwise

import torch

from heldout.trainer.model.masked_attention import AttentionOptions

HEADS, KV_HEADS, HEAD_DIM = 4, 2, 8
# Each case has `AttentionOptions`' fields, with True for sinks, and perhaps the values' dim.
CASES = {
    "plain": {},
    "own-token": {"window": 1},
    "window": {"window": 13, "scale": 0.2},
    "long-window": {"window": 4096},
    "softcap": {"softcap": 1.5, "window": 30},
    "sinks": {"sinks": True, "window": 30},
    "narrow-values": {"value_dim": 4, "sinks": True},
    "wide-values": {"value_dim": 16},
    "everything": {"softcap": 2.0, "sinks": True, "scale": 0.5, "value_dim": 4},
}


def one_document(query, key, value, options, kept=1):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (options.scale or query.shape[2] ** -0.5)
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    visible = torch.ones(len(query), len(query)).tril().triu(1 - (options.window or len(query)))
    powers = scores.exp() * visible
    sinks = 0 if options.sinks is None else options.sinks.exp()[:, None, None]
    weights = powers / (powers.sum(-1, keepdim=True) + sinks)
    return torch.einsum("hqk,khd->qhd", weights * kept, value)


class Problem:
    """Random inputs for rows that hold documents of these lengths, and what attention must give."""

    def __init__(self, lengths, device="cpu", dtype=torch.float64, value_dim=HEAD_DIM, **options):
        generator, size = torch.Generator().manual_seed(0), (len(lengths), sum(lengths[0]))
        shapes = [(HEADS, HEAD_DIM), (KV_HEADS, HEAD_DIM), (KV_HEADS, value_dim)]
        # Transposed, as transformers' models have them.
        inputs = [torch.randn(size[0], h, size[1], d, generator=generator) for h, d in shapes]
        inputs = [x.transpose(1, 2) for x in inputs]
        if options.pop("sinks", False):
            inputs.append(torch.randn(HEADS, generator=generator))
        self.inputs = [x.to(device, dtype).requires_grad_() for x in inputs]
        self.options = AttentionOptions(**options, sinks=[*self.inputs, None][3])
        self.positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
        self.positions = self.positions.to(device)
        self.offsets = torch.tensor([0, *accumulate(n for row in lengths for n in row)]).int()

    def expected(self):
        exact = [x.cpu().double() for x in self.inputs]
        options = self.options._replace(sinks=[*exact, None][3])
        parts = [
            one_document(*(x.flatten(0, 1)[start:end] for x in exact[:3]), options)
            for start, end in pairwise(self.offsets.tolist())
        ]
        return torch.cat(parts).unflatten(0, self.positions.shape)

    def gradients(self, output):
        return torch.autograd.grad(output.sin().sum(), self.inputs)
