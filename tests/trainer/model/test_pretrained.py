import gc
from itertools import accumulate

import pytest
import torch
from safetensors.torch import load_file, save_file

from heldout.trainer import Recipe, RunError, Trainer
from tests.ranks import run_ranks
from tests.runs import SIZES, changed, evaluate, train
from tests.trainer.model.folders import edit_config, loss_on_set_a, starting_from, write_model

pytestmark = pytest.mark.slow
HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"


def edit_weights(folder, edit):
    weights = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.pop(NORM), f"{NORM} is missing"),
        (lambda w: w.update(score=torch.ones(2)), "score is extra"),
        (lambda w: w.update({NORM: torch.ones(1)}), rf"{NORM} is \[1\], not \[16\]"),
        (lambda w: w.update({HEAD: w[EMBEDDING] + 1}), f"{HEAD} is extra"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_named(tmp_path, edit, message):
    write_model(folder := tmp_path / "model", "llama", tie_word_embeddings=True)
    edit_weights(folder, edit)
    with pytest.raises(RunError, match=message):
        evaluate(starting_from(folder))


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: w.update({HEAD: w[EMBEDDING].clone()}),
        lambda w: w.update({HEAD: w.pop(EMBEDDING)}),
        lambda w: w.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}),
        lambda w: w.update({name: tensor.double() for name, tensor in w.items()}),
    ],
)
def test_other_ways_to_store_the_same_model_give_the_same_loss(tmp_path, edit):
    reference = write_model(folder := tmp_path / "model", "llama", tie_word_embeddings=True)
    edit_weights(folder, edit)
    assert evaluate(starting_from(folder))["a"]["loss"] == loss_on_set_a(reference)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"hidden_act": "gelu"}, "implement hidden_act: gelu"),
        ({"attention_dropout": 0.1}, "implement attention_dropout"),
        ({"use_sliding_window": True}, "implement use_sliding_window"),
        ({"layer_types": ["sliding_attention"] * 2}, "implement layer_types"),
        ({"quantization_config": {"bits": 4}}, "implement quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "implement rope_type: yarn"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "implement rope_type: dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"max_position_embeddings": 8}, "past the model's context of 8"),
        ({"vocab_size": 200}, "258 tokens, but the model's vocabulary has 200"),
    ],
)
def test_a_config_that_the_decoder_would_get_wrong_is_refused(tmp_path, option, message):
    write_model(folder := tmp_path / "model", "qwen2")
    edit_config(folder, **option)
    with pytest.raises(RunError, match=message):
        evaluate(starting_from(folder))


def test_a_tokenizer_too_large_for_pretrained_weights_is_not_told_to_resize_them(tmp_path):
    write_model(folder := tmp_path / "model", "llama", sizes=SIZES | {"vocab_size": 100})
    with pytest.raises(RunError, match=r"vocabulary has 100; use the model's own tokenizer$"):
        evaluate(starting_from(folder))


def test_a_cut_or_absent_shard_is_named(tmp_path):
    write_model(folder := tmp_path / "model", "llama", "20KB")
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(RunError, match=f"{shard.name} is a damaged safetensors file"):
        evaluate(starting_from(folder))
    shard.unlink()
    with pytest.raises(RunError, match=f"lacks {shard.name}"):
        evaluate(starting_from(folder))


def peaks_until_the_first_batch(recipes, file_sizes):
    """The most bytes of tensors alive at once while each recipe's model is built and filled."""
    peaks = []
    for values in recipes:
        profile = torch.profiler.profile(profile_memory=True)

        def loader(profile=profile):
            profile.stop()
            yield torch.ones(1, 2).long()

        gc.collect()
        profile.start()
        Trainer(Recipe.model_validate(values), validation_loaders=loader()).evaluate()
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        events = [e for e in events if abs(e.nbytes()) not in file_sizes]  # mapped, not read
        peaks.append(
            max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
        )
    return peaks


def test_no_rank_holds_the_whole_model_when_initialising_importing_or_loading(tmp_path):
    sizes = SIZES | {"num_hidden_layers": 4, "intermediate_size": 512}
    model = write_model(tmp_path / "model", "llama", sizes=sizes)
    whole = sum(parameter.nbytes for parameter in model.parameters())
    loaded = starting_from(tmp_path / "model", training={"train_iters": 1}, validation=...)
    train(loaded)
    loaded["validation"] = {"eval_micro_batch_size": 1}
    imported = changed(loaded, run_dir=...)
    initialised = changed(imported, data={"tokenizer": "bytes"}) | {"model": sizes}
    files = {path.stat().st_size for path in tmp_path.rglob("*.safetensors")}
    for peaks in run_ranks(2, peaks_until_the_first_batch, [initialised, imported, loaded], files):
        assert all(whole / 2 <= peak < 0.8 * whole for peak in peaks), (peaks, whole)
