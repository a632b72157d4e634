"""Each attention path against one document at a time, written out with softmax."""

import inspect
from itertools import pairwise

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.varlen import varlen_attn

from heldout.trainer import Batch
from heldout.trainer.model import attention
from heldout.trainer.model.architecture import Rope

LENGTHS = [[1, 140, 9, 150], [300]]  # documents in each row; they cross the query blocks
HEADS, KV_HEADS, HEAD_DIM = 4, 2, 8


def one_document(query, key, value, window):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / HEAD_DIM**0.5
    visible = torch.ones(len(query), len(query)).tril().triu(1 - (window or len(query))).bool()
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


def by_document(query, key, value, offsets, window):
    parts = [one_document(query[a:b], key[a:b], value[a:b], window) for a, b in pairwise(offsets)]
    return torch.cat(parts)


def problem(window, device="cpu", dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 300, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    tensors = [
        torch.randn(s, generator=generator).to(device, dtype).requires_grad_() for s in shapes
    ]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in LENGTHS])
    offsets = Batch(positions, positions, positions, positions).offsets()
    span = attention.span_of(
        positions.to(device), offsets.to(device), Rope(), HEAD_DIM, window, dtype
    )
    span = span._replace(cos=torch.ones_like(span.cos), sin=torch.zeros_like(span.sin))
    flat = [x.cpu().double().flatten(0, 1) for x in tensors]
    expected = by_document(*flat, [0, 1, 141, 150, 300, 600], window).view(shapes[0])
    return tensors, span, offsets, expected


@pytest.mark.parametrize("window", [None, 1, 130])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float64, 1e-12),
        pytest.param("cuda", torch.float32, 1e-4, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 0.08, marks=pytest.mark.gpu),
    ],
)
def test_attention_stays_inside_a_document_and_its_window(window, device, dtype, tolerance):
    tensors, span, _, expected = problem(window, device, dtype)
    output = attention.attend(*tensors, span).cpu().double()
    torch.testing.assert_close(output, expected, rtol=0, atol=tolerance)
    ours, theirs = (torch.autograd.grad(x.sin().sum(), tensors) for x in (output, expected))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("window", [None, 1, 130, 4096])
def test_varlen_kernel_is_asked_for_the_same_attention(monkeypatch, window):
    """The kernel is CUDA's alone, so its documented meaning stands in for it here."""

    def as_documented(*args, **options):
        call = inspect.signature(varlen_attn).bind(*args, **options).arguments
        offsets, (left, right) = call["cu_seq_q"], call["window_size"]
        assert offsets.dtype == torch.int32 and offsets.equal(call["cu_seq_k"]) and right == 0
        assert min(call["max_q"], call["max_k"]) >= offsets.diff().max()
        assert call.get("enable_gqa") or call["key"].shape[1] == HEADS
        return by_document(call["query"], call["key"], call["value"], offsets.tolist(), left + 1)

    monkeypatch.setattr(attention, "varlen_attn", as_documented)
    tensors, _, offsets, expected = problem(window)
    torch.testing.assert_close(attention.attend_varlen(*tensors, offsets, window), expected)


def test_torch_accepts_the_varlen_call_forward_and_backward():
    with FakeTensorMode():
        shapes = [(2, 300, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]
        tensors = [torch.empty(s, dtype=torch.bfloat16, requires_grad=True) for s in shapes]
        output = attention.attend_varlen(*tensors, torch.empty(6, dtype=torch.int32), 130)
        gradients = torch.autograd.grad(output.sum(), tensors)
    assert [tuple(x.shape) for x in (output, *gradients)] == [shapes[0], *shapes]
