"""Each kind of model in one process, against transformers on one request at a time."""

import pytest

from tests.runs import SIZES
from tests.trainer.inference.asking import (
    SEQ_LEN,
    ask,
    assert_answers,
    opened,
    recipe_for,
    some_continuations,
    some_prompts,
)
from tests.trainer.model.folders import write_model

pytestmark = pytest.mark.slow

THROUGH_TRANSFORMERS = {"implementation": "transformers"}
WINDOW = {"sliding_window": 5}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
OPTIONS = {
    "gemma": {"head_dim": 4},
    "gemma2": MIXED | {"head_dim": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3},
    "gemma3_text": MIXED | {"head_dim": 4, "query_pre_attn_scalar": 3},
    "gpt_oss": MIXED | {"head_dim": 4, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"attention_multiplier": 0.3, "logits_scaling": 2.0},
    "mistral": WINDOW,
    "mixtral": WINDOW | {"num_local_experts": 4},
    "olmo3": MIXED,
    "phi3": WINDOW,
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": MIXED | {"use_sliding_window": True, "head_dim": 4},
    "qwen3_moe": WINDOW
    | {"use_sliding_window": True, "num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 8},
    "smollm3": MIXED | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
}


def assert_like_transformers(values, reference, **options):
    requests = some_continuations(reference), some_prompts()
    assert_answers(ask(values, *requests), reference, *requests, **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"tie_word_embeddings": True}), ("mistral", WINDOW), ("qwen3", {"head_dim": 8})],
)
def test_the_native_decoder_answers_as_transformers_does(tmp_path, family, options):
    reference = write_model(folder := tmp_path / "model", family, **options)
    assert_like_transformers(recipe_for(folder), reference)


@pytest.mark.parametrize("family", [*OPTIONS, "gpt_neox", "llama", "olmo2", "phi"])
def test_each_family_that_takes_the_cache_answers_as_it_does_with_its_own(tmp_path, family):
    reference = write_model(folder := tmp_path / "model", family, **OPTIONS.get(family, {}))
    values = recipe_for(folder, THROUGH_TRANSFORMERS)
    with opened(values) as (_, engine):
        assert engine.can_cache(SEQ_LEN)
    assert_like_transformers(values, reference)


def test_any_other_family_runs_whole_sequences(tmp_path):
    sizes = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"}
    reference = write_model(folder := tmp_path / "model", "bloom", sizes=sizes)
    assert_like_transformers(recipe_for(folder), reference)


@pytest.mark.parametrize("context", [12, SEQ_LEN])
def test_longrope_takes_the_factors_for_each_sequence_s_own_length(tmp_path, context):
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [4.0, 9.0]}
    lengths = {"original_max_position_embeddings": context, "max_position_embeddings": 4 * SEQ_LEN}
    reference = write_model(folder := tmp_path / "model", "phi3", rope_parameters=rope, **lengths)
    assert_like_transformers(recipe_for(folder), reference, use_cache=False)
