"""The native decoder against transformers, family by family."""

import pytest
import torch

from heldout.data.rows.batch import Batch
from heldout.trainer import Recipe
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import model_spec_of
from tests.ranks import run_ranks
from tests.runs import SIZES, changed, evaluate, tensors, tiny, train
from tests.trainer.model.folders import (
    edit_config,
    exported,
    loss_on_set_a,
    starting_from,
    write_model,
)

pytestmark = pytest.mark.slow
TOKENS = torch.randint(258, (2, 49), generator=torch.Generator().manual_seed(0))
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # the waves fall in all three of its bands
}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 1e-3}),
    "llama3": ("llama", {"head_dim": 16, "rope_parameters": {**LLAMA3, "rope_theta": 5e5}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "smollm2": ("llama", {"tie_word_embeddings": True, "rope_theta": 1e5}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral3": ("mistral", {"sliding_window": None, "head_dim": 8}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_theta": 1e6}),
    "qwen3": ("qwen3", {"head_dim": 8}),
}


@torch.no_grad()
def assert_same_logits(values, reference, weights=None):
    spec = model_spec_of(Recipe.model_validate(values), UserParts())
    assert spec.arch is not None
    decoder = spec.build()
    named = dict(decoder.named_parameters())
    state = {
        n: weights[f"model.{n}"] if weights else spec.plan.initialize(n, p)
        for n, p in named.items()
    }
    batch = Batch.of(TOKENS)
    arguments = (batch.inputs, batch.positions, batch.offsets())
    hidden, weight = torch.func.functional_call(decoder, state, arguments)
    torch.testing.assert_close(hidden @ weight.T, reference(batch.inputs).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("spelling", ["new and single", "old and sharded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_imported_logits_are_those_of_transformers(tmp_path, family, spelling):
    (model_type, options), folder = FAMILIES[family], tmp_path / "model"
    reference = write_model(folder, model_type, "20KB" if "old" in spelling else "1GB", **options)
    if "old" in spelling:
        assert len(list(folder.glob("*.safetensors"))) > 1
        scaling = dict(reference.config.rope_parameters)
        theta, kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
        old = {"rope_theta": theta, "rope_scaling": {"type": kind, **scaling} if scaling else None}
        gone = dict.fromkeys(("rope_parameters", "dtype", "layer_types"), ...)
        edit_config(folder, torch_dtype="float32", **old, **gone)
    assert_same_logits(starting_from(folder), reference)


@pytest.mark.parametrize("family", FAMILIES)
def test_exported_logits_are_those_of_the_trained_decoder(tmp_path, family):
    model_type, options = FAMILIES[family]
    write_model(tmp_path / "model", model_type, **options)
    values = starting_from(tmp_path / "model", training={"train_iters": 1}, validation=...)
    train(values)
    assert_same_logits(values, exported(tmp_path / "run", tmp_path / "out"), tensors(values))


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_model_built_from_sizes_means_the_same_to_transformers(tmp_path, model_type):
    values = tiny(tmp_path, training={"train_iters": 1}, validation=...)
    values["model"] = {**SIZES, "model_type": model_type, "num_key_value_heads": None}
    train(values)
    assert_same_logits(values, exported(tmp_path / "run", tmp_path / "out"), tensors(values))


def losses(recipes):
    return [evaluate(values)["a"]["loss"] for values in recipes]


def test_import_under_tp_and_pp_gives_the_loss_of_transformers(tmp_path):
    recipes, expected = [], []
    for family in ("llama3", "biased", "mistral", "qwen2", "qwen3"):
        (model_type, options), folder = FAMILIES[family], tmp_path / family / "model"
        expected.append(loss_on_set_a(write_model(folder, model_type, "20KB", **options)))
        changes = {"parallelism": {"tp": 2, "pp": 2}, "validation": {"eval_micro_batch_size": 8}}
        recipes.append(changed(starting_from(folder), **changes))
    assert run_ranks(4, losses, recipes) == [expected] * 4
