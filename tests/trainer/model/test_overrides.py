"""`model.config`, LongRoPE and a tokenizer that is larger than the model."""

import json

import pytest
from transformers import AutoModelForCausalLM

from heldout.data.tokens.tokenizer import load_tokenizer
from heldout.trainer import DataError, RunError
from tests.runs import SIZES, changed, evaluate, records, train, write_texts
from tests.trainer.model.folders import (
    edit_config,
    exported,
    loss_on_set_a,
    starting_from,
    write_model,
)
from tests.trainer.model.transforms.test_lora import GPT2, NO_DROPOUT

pytestmark = pytest.mark.slow

LINEAR = {"rope_type": "linear", "factor": 3.0}
STRETCHED = {"rope_parameters": LINEAR | {"rope_theta": 50.0}}


@pytest.mark.parametrize(
    ("family", "model", "in_file"),
    [
        ("llama", {"config": {"rms_norm_eps": 0.1}}, {"rms_norm_eps": 0.1}),
        ("llama", {"config": STRETCHED}, STRETCHED),
        ("gemma", {"config": STRETCHED}, STRETCHED),
        ("gemma", {"config": {"rope_scaling": LINEAR}, "rope_theta": 50}, STRETCHED),
        ("gemma", {"config": {"rms_norm_eps": 1}}, {"rms_norm_eps": 1.0}),
    ],
)
def test_an_override_does_what_an_edit_of_the_file_does(tmp_path, family, model, in_file):
    before = write_model(folder := tmp_path / "model", family, head_dim=4)
    values = starting_from(folder, model)
    last = train(values)["a"]["loss"]
    edit_config(folder, **in_file)
    first = records(values, "validation")[0]["loss"]
    assert first == loss_on_set_a(AutoModelForCausalLM.from_pretrained(folder))
    assert first != loss_on_set_a(before)
    assert last == loss_on_set_a(exported(tmp_path / "run", tmp_path / "out"))


@pytest.mark.parametrize(
    ("family", "options", "config"),
    [
        ("gpt2", {"sizes": GPT2}, dict.fromkeys(NO_DROPOUT, 0)),
        ("llama", {"attention_dropout": 0.1}, {"attention_dropout": 0}),
    ],
)
def test_an_override_turns_dropout_off(tmp_path, capsys, family, options, config):
    write_model(folder := tmp_path / "model", family, **options)
    train(starting_from(folder, {"config": config}))
    assert "random numbers" not in capsys.readouterr().out


@pytest.mark.parametrize("family", ["llama", "gemma"])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"attention_droput": 0}, "no such key; did you mean attention_dropout"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps: expected a number"),
        ({"intermediate_size": 8}, "do not match its config.json|mismatched tensors"),
    ],
)
def test_an_override_that_cannot_work_is_refused(tmp_path, family, config, message):
    write_model(folder := tmp_path / "model", family)
    with pytest.raises(RunError, match=message):
        train(starting_from(folder, {"config": config}))


def long_rope_model(folder, family="phi3"):
    """Its original context is 24. The texts have from 2 to about 45 tokens."""
    factors = {"short_factor": [1.0, 1.5], "long_factor": [4.0, 9.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 24}
    sizes = {"max_position_embeddings": 128, "original_max_position_embeddings": 24}
    return write_model(folder, family, rope_parameters=rope | factors, **sizes)


@pytest.mark.parametrize("family", ["phi3", "llama"])  # a document to a row, and packed
@pytest.mark.parametrize(("seq_len", "micro_batch_size"), [(24, 4), (25, 4), (128, 1), (128, 8)])
def test_long_rope_scores_each_window_as_if_alone(tmp_path, family, seq_len, micro_batch_size):
    model = long_rope_model(folder := tmp_path / "model", family)
    values = starting_from(
        folder,
        {"implementation": "transformers"},
        data={"seq_len": seq_len},
        validation={"eval_micro_batch_size": micro_batch_size},
    )
    assert evaluate(values)["a"]["loss"] == loss_on_set_a(model, seq_len)


def test_long_rope_trains_alike_at_any_micro_batch(tmp_path):
    long_rope_model(folder := tmp_path / "model")
    losses = []
    for size in (1, 8):
        changes = {"data": {"seq_len": 32}, "training": {"micro_batch_size": size}}
        train(values := starting_from(folder, run_dir=tmp_path / str(size), **changes))
        losses.append([record["loss"] for record in records(values)])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_token_past_the_embedding_matters_only_if_the_data_has_it(tmp_path, family):
    model = write_model(folder := tmp_path / "model", family, sizes=SIZES | {"vocab_size": 258})
    load_tokenizer("bytes").with_tokens(["<image>"]).save(folder)
    values = starting_from(folder)
    assert evaluate(values)["a"]["loss"] == loss_on_set_a(model)

    path = write_texts(tmp_path / "images.jsonl", ["no image here", "see <image>"])
    using = changed(values, data={"train": {"path": path, "special_tokens": True}})
    with pytest.raises(DataError, match=r"images\.jsonl:2"):
        train(using)
    train(changed(using, model={"add_tokens": "<image>"}))
    exported(tmp_path / "run", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == 259
