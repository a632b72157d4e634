"""Each attention path against one document at a time, written out with softmax."""

from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch

from heldout.trainer import Batch
from heldout.trainer.model import attention
from heldout.trainer.model.architecture import Rope
from tests.stand_in.gpu import stand_in_gpu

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
    metadata = attention.attention_metadata(
        positions.to(device), offsets, Rope(), HEAD_DIM, window, dtype
    )
    metadata = metadata._replace(
        cos=torch.ones_like(metadata.cos), sin=torch.zeros_like(metadata.sin)
    )
    flat = [x.cpu().double().flatten(0, 1) for x in tensors]
    expected = by_document(*flat, [0, 1, 141, 150, 300, 600], window).view(shapes[0])
    return tensors, metadata, expected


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
    assert_attends(*problem(window, device, dtype), tolerance)


def assert_attends(tensors, metadata, expected, tolerance):
    output = attention.attend(*tensors, metadata).cpu().double()
    torch.testing.assert_close(output, expected, rtol=0, atol=tolerance)
    ours, theirs = (torch.autograd.grad(x.sin().sum(), tensors) for x in (output, expected))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("window", [None, 1, 130, 4096])
@pytest.mark.parametrize("kernel", ["varlen", "masked"])
def test_a_gpus_kernels_are_asked_for_the_same_attention(kernel, window):
    with stand_in_gpu(exact_flash=kernel == "varlen"):
        tensors, metadata, expected = problem(window)
        assert metadata.kernel == kernel
        assert_attends(tensors, metadata, expected, 1e-12)


@pytest.mark.parametrize(
    ("limit", "launches"), [(65_535, [(5, 300)]), (2, [(2, 140), (2, 150), (1, 300)])]
)
def test_each_launch_is_told_its_own_longest_document(monkeypatch, limit, launches):
    monkeypatch.setattr(attention, "DOCUMENTS_PER_LAUNCH", limit)
    with stand_in_gpu(exact_flash=True) as gpu:
        assert_attends(*problem(130), 1e-12)
    assert gpu.launches == launches


@pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_more_documents_than_one_launch_can_take(device):
    with stand_in_gpu() if device == "stand-in" else nullcontext():
        location = "cpu" if device == "stand-in" else device
        positions = torch.arange(2).repeat(70, 1000)  # 70,000 documents of two tokens
        offsets = Batch(positions, positions, positions, positions).offsets()
        metadata = attention.attention_metadata(
            positions.to(location), offsets, Rope(), 8, None, torch.bfloat16
        )
        value = torch.randint(8, (70, 2000, 1, 8)).to(location, torch.bfloat16).requires_grad_()
        alike = torch.zeros_like(value)  # so that each token averages those that it sees
        output = attention.attend(alike, alike, value, metadata)
        output.sum().backward()
    assert output[:, 0::2].equal(value[:, 0::2])
    assert output[:, 1::2].equal((value[:, 0::2] + value[:, 1::2]) / 2)
    assert (value.grad[:, 0::2] == 1.5).all() and (value.grad[:, 1::2] == 0.5).all()
