import math
import resource

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from heldout.trainer.devices import cpu
from heldout.trainer.engine.loss import Kernels, cross_entropy
from heldout.trainer.model.interface import DeferredLogits
from tests.memory import data_bytes, limit_to
from tests.ranks import run_ranks

ROWS, WIDTH, VOCABULARY = 3, 11, 37


def problem(dtype):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(ROWS, WIDTH, 4, generator=generator, dtype=torch.float64)
    weight = torch.randn(VOCABULARY, 4, generator=generator, dtype=torch.float64)
    targets = torch.randint(VOCABULARY, (ROWS, WIDTH), generator=generator)
    targets[1], targets[2, 7:] = -100, -100
    return hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), targets


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.results = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.names.append(str(function))
        if isinstance(result, torch.Tensor):
            self.results.append(result)
        return result


@pytest.fixture(params=[False, True], ids=["MKL", "oneDNN"])
def either_library(request, monkeypatch):
    monkeypatch.setattr(cpu, "_ONEDNN", request.param and torch.backends.mkldnn.is_available())


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("chunk", [1, 5, 1000])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 0.06)]
)
def test_chunked_loss_and_gradients_equal_the_plain_ones(monkeypatch, chunk, dtype, tolerance):
    monkeypatch.setattr(cpu.Cpu, "logits_per_chunk", chunk * VOCABULARY)
    hidden, weight, targets = problem(dtype)
    total, nats, _ = cross_entropy(DeferredLogits(hidden, weight), targets, Kernels())
    gradients = torch.autograd.grad(total / 2, (hidden, weight))

    logits = hidden.double() @ weight.double().T
    expected = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    torch.testing.assert_close(nats.double(), expected, rtol=0, atol=tolerance)
    wanted = torch.autograd.grad(expected.sum() / 2, (hidden, weight))
    torch.testing.assert_close(gradients, wanted, rtol=0, atol=tolerance)


@pytest.mark.usefixtures("either_library")
def test_all_the_logits_never_exist_at_once(monkeypatch):
    monkeypatch.setattr(cpu.Cpu, "logits_per_chunk", 5 * VOCABULARY)
    hidden, weight, targets = problem(torch.float32)
    with Calls() as calls:
        cross_entropy(DeferredLogits(hidden, weight), targets, Kernels())[0].backward()
    assert max(x.numel() for x in calls.results) == 5 * VOCABULARY


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("width", "products"), [(4, 3), (3, 1)], ids=["whole", "sliced"])
def test_onednn_is_not_given_a_weight_with_gaps(monkeypatch, width, products):
    monkeypatch.setattr(cpu, "_ONEDNN", True)
    hidden, weight, targets = problem(torch.float32)
    with Calls() as calls:
        cross_entropy(DeferredLogits(hidden[..., :width], weight[:, :width]), targets, Kernels())
    # Of the three products, only the weight's gradient does not read the weight.
    assert sum(name.startswith("mkldnn") for name in calls.names) == products


def test_non_finite_value_counts_at_a_target_and_not_in_padding():
    hidden, weight, targets = problem(torch.float32)
    with torch.no_grad():
        hidden[0, 0] = hidden[1, 0] = torch.nan
        nats = cross_entropy(DeferredLogits(hidden, weight), targets, Kernels()).nats
    assert nats.isnan().nonzero().tolist() == [[0, 0]]


def test_target_past_the_vocabulary_is_an_error():
    hidden, weight, targets = problem(torch.float32)
    targets[0, 0] = VOCABULARY
    with pytest.raises(RuntimeError, match="past the model's vocabulary"):
        cross_entropy(DeferredLogits(hidden, weight), targets, Kernels())


def _score_new_shapes_with_little_memory():
    cpu._ONEDNN = torch.backends.mkldnn.is_available()  # on any processor
    hidden, weight, targets = torch.ones(1, 300, 64), torch.ones(64, 64), torch.zeros(1, 300).long()

    def score(width):
        output = DeferredLogits(hidden[:, :width], weight)
        return cross_entropy(output, targets[:, :width], Kernels())[0].item() / width

    score(300)
    limit_to(data_bytes() + 2**24)
    means = [score(width) for width in range(100, 300)]
    limit_to(resource.RLIM_INFINITY)
    return means


@pytest.mark.slow
def test_new_shapes_need_no_new_kernels_under_a_memory_limit():
    (means,) = run_ranks(1, _score_new_shapes_with_little_memory)
    assert means == pytest.approx([math.log(64)] * 200, abs=1e-5)
