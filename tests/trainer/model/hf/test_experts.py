"""Finding a model's experts, and running them."""

import pytest
import torch
from torch import nn

from heldout.trainer.model.hf.experts import expert_limits, expert_modules, prepare_experts
from tests.trainer.model.hf.mixtures import mixture


def test_routed_experts_are_found_and_shared_ones_are_not():
    lm = mixture("deepseek_v3")
    assert expert_modules(lm) == [lm.model.layers[1].mlp.experts]
    assert expert_limits(lm) == (4, None)


def test_ep_is_refused_with_the_reason():
    assert expert_limits(mixture("llama")) == (None, "the model has no experts")
    _, reason = expert_limits(mixture("llama4_text", num_local_experts=2, intermediate_size_mlp=8))
    assert reason.startswith("model.layers.0.feed_forward.experts (Llama4TextExperts) does not")


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 8), (torch.float32, 7), (torch.float64, 8)]
)
def test_experts_run_in_any_precision_and_width(dtype, width):
    ours, plain = (mixture("gpt_oss", intermediate_size=width).to(dtype) for _ in range(2))
    prepare_experts(ours)
    plain.set_experts_implementation("eager")
    inputs = torch.arange(9)[None]
    torch.testing.assert_close(ours(inputs).logits, plain(inputs).logits)


def test_experts_multiply_in_bf16_under_autocast():
    lm, seen = mixture("mixtral"), []
    prepare_experts(lm)
    activation = lm.model.layers[0].mlp.experts.act_fn
    activation.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        lm(torch.arange(9)[None])
    assert seen == [torch.bfloat16]


class FirstOfTwo(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))

    def forward(self, x):
        return self.experts[0](x), None


def test_separate_expert_with_no_token_gets_a_zero_gradient():
    block, x = FirstOfTwo(), torch.ones(2)
    prepare_experts(block)
    output, _ = block(x)
    output.sum().backward()
    assert torch.equal(output, block.experts[0](x))
    assert [p.grad.unique().tolist() for p in block.parameters()] == [[1], [1], [0], [0]]
