"""Which parameters Muon takes, in each kind of model."""

import re

import pytest
import torch
from torch import nn

from heldout.trainer import Recipe
from heldout.trainer.model.hidden_matrices import hidden_matrices
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from tests.runs import tiny

ATTENTION = {f"self_attn.{letter}_proj" for letter in "qkvo"}
MLP = {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}
VOCABULARY = 258  # of the `bytes` tokenizer


def endings(names):
    """The last two parts of each name, without layer numbers."""
    plain = (re.sub(r"\.\d+|\.weight$", "", name) for name in names)
    return {".".join(name.split(".")[-2:]) for name in plain}


def found(values, model=None):
    spec = plan_job(Recipe.model_validate(values), 1, UserParts(model), training=True).model_spec
    return hidden_matrices(spec.build(), spec)


def test_in_the_native_decoder_they_are_the_layers_projections(tmp_path):
    # The MLP is as wide as the vocabulary, so a shape alone cannot find the head.
    model = {"tie_word_embeddings": False, "intermediate_size": 259}
    assert endings(found(tiny(tmp_path, model=model))) == ATTENTION | MLP


@pytest.mark.slow
def test_adapters_are_among_them_and_added_tokens_are_not(tmp_path):
    from tests.trainer.model.folders import starting_from, write_model

    write_model(tmp_path / "model", "llama")
    model = {"lora": {"rank": 2, "targets": ["q_proj"]}, "add_tokens": ["<a>", "<b>"]}
    names = found(starting_from(tmp_path / "model", model=model))
    assert endings(names) == ATTENTION | MLP | {"q_proj.lora_A", "q_proj.lora_B"}


STACKS = {"experts.gate_up_proj", "experts.down_proj"}
SHARED = {name.replace("mlp", "shared_expert") for name in MLP}
MIXER = {"mixer.in_proj", "mixer.x_proj", "mixer.dt_proj", "mixer.out_proj"}
TOWER = {"self_attn.out_proj", "mlp.fc1", "mlp.fc2"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("gpt2", {}, {"attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"}),
        ("gpt_oss", {}, ATTENTION | STACKS),  # the experts' biases have two dimensions
        ("qwen2_moe", {}, ATTENTION | STACKS | SHARED),  # its router is called `gate`
        ("cohere", {"use_qk_norm": True}, ATTENTION | MLP),  # its norms have two dimensions
        ("mamba", {}, MIXER),  # not its convolution or its table of decay rates
        (
            "llava",
            {},
            ATTENTION | MLP | TOWER | {f"multi_modal_projector.linear_{n}" for n in (1, 2)},
        ),
    ],
)
def test_in_a_transformers_model(family, options, expected):
    import transformers

    from heldout.trainer.model.hf.model import Shortcuts, TransformersModel

    sizes = {"num_hidden_layers": 1, "tie_word_embeddings": False, **options}
    auto = transformers.AutoModelForCausalLM
    if family == "llava":
        auto = transformers.AutoModelForImageTextToText
        text, vision = {"model_type": "llama"}, {"model_type": "clip_vision_model"}
        sizes = {"text_config": text | sizes, "vision_config": vision | sizes}
    with torch.device("meta"):
        lm = auto.from_config(transformers.AutoConfig.for_model(family, **sizes))
    assert endings(hidden_matrices(TransformersModel(lm, Shortcuts()), None)) == expected


class Parts(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        raise AssertionError("finding the matrices runs nothing")


def table():
    return nn.Embedding(VOCABULARY, 8)


def tied():
    model = Parts(tokens=table(), head=nn.Linear(8, VOCABULARY), hidden=nn.Linear(8, 8))
    model.head.weight = model.tokens.weight
    return model


def wide_block():
    return Parts(up=nn.Linear(8, VOCABULARY), down=nn.Linear(VOCABULARY, 8))


OWN = {
    "sequential": (
        lambda: nn.Sequential(table(), nn.Linear(8, 300), nn.Linear(300, VOCABULARY)),
        {"1.weight"},
    ),
    "padded head": (
        lambda: nn.Sequential(table(), nn.Linear(8, 8), nn.Linear(8, 320)),
        {"1.weight"},
    ),
    "tied": (tied, {"hidden.weight"}),
    "head first, and blocks as wide as it": (
        lambda: Parts(out=nn.Linear(8, VOCABULARY), t=table(), b=nn.ModuleList([wide_block()])),
        {"b.0.up.weight", "b.0.down.weight"},
    ),
    "no head": (
        lambda: Parts(tokens=table(), up=nn.Linear(8, 512), down=nn.Linear(512, 8)),
        {"up.weight", "down.weight"},
    ),
    "torch's layers": (
        lambda: Parts(
            tokens=table(),
            places=nn.Parameter(torch.zeros(16, 8)),
            convolution=nn.Conv1d(8, 8, 3),
            attention=nn.MultiheadAttention(8, 2),
            recurrent=nn.GRU(8, 8),
            out=nn.Linear(8, VOCABULARY),
        ),
        {"attention.in_proj_weight", "attention.out_proj.weight"}
        | {"recurrent.weight_ih_l0", "recurrent.weight_hh_l0"},
    ),
    "a list of experts": (
        lambda: Parts(
            tokens=table(),
            chooser=nn.Linear(8, 2),
            experts=nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]),
            out=nn.Linear(8, VOCABULARY),
        ),
        {"experts.0.weight", "experts.1.weight"},
    ),
}


@pytest.mark.parametrize("case", OWN)
def test_in_a_users_own_module(tmp_path, case):
    build, expected = OWN[case]
    assert found(tiny(tmp_path, model=...), build()) == expected
