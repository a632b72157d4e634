"""A number that no machine could run is refused against a limit. One that means never runs."""

import json

import pytest

from heldout.trainer import Recipe, RunError, Trainer
from heldout.trainer.commands.check import check
from tests import runs

COUNT = "9,223,372,036,854,775,807"
NO_LENGTH, NO_BATCH = "training.train_iters=null", "training.global_batch_size=null"
GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 259}
LLAMA = {"model_type": "llama", **runs.SIZES}


def load(folder, overrides, **changes):
    path = runs.save(runs.tiny(folder, **changes), folder / "recipe.yaml")
    return Recipe.load(path, overrides.split())


@pytest.mark.parametrize(
    ("others", "key", "value", "limit"),
    [
        ("", "training.global_batch_size", "1e12", "10,000,000"),
        ("", "training.global_batch_size", "1e30", "10,000,000"),
        ("data.seq_len=8192", "training.global_batch_size", "2e6", "10,000,000,000 tokens"),
        (NO_BATCH, "training.micro_batch_size", "1e12", "10,000,000 samples"),
        (NO_BATCH, "training.per_device_batch_size", "1e308", "10,000,000 samples"),
        (
            f"{NO_BATCH} training.micro_batch_size=4000",
            *("training.gradient_accumulation_steps", "4000", "10,000,000 samples"),
        ),
        ("", "training.train_iters", "1e30", COUNT),
        (NO_LENGTH, "training.epochs", "1e30", COUNT),
        (NO_LENGTH, "training.epochs.train", "1e30", COUNT),
        (NO_LENGTH, "training.train_tokens", "99999999T", COUNT),
        ("", "training.skip_spikes.max_in_a_row", "1e30", COUNT),
        ("", "optimizer.lr", "1e300", r"1e\+30"),
        ("", "data.seq_len", "1e9", "16,777,216"),
        ("", "model.num_hidden_layers", "1000000", "10,000"),
        ("", "model.vocab_size", "1e30", "100,000,000"),
        ("", "parallelism.distributed_timeout_minutes", "1e30", "1,000,000,000,000"),
        ("", "validation.tasks.piqa.repeats", "1e12", "1,000,000"),
        ("", "optimizer.warmup_iters", 10**400, r"1\.8e\+308"),
        ("", "validation.eval_global_batch_size", 10**400, r"1\.8e\+308"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_recipe_alone_is_enough_to_refuse_it(tmp_path, others, key, value, limit):
    with pytest.raises(RunError, match=rf"{key}[^:]*: is over the limit of {limit}( \(|$| in)"):
        load(tmp_path, f"{others} {key}={value}").check_for_training()


def test_a_weight_decay_that_would_overflow_the_weights_is_refused(tmp_path):
    with pytest.raises(RunError, match=r"lr × weight_decay is over the limit of 1e\+30"):
        load(tmp_path, "optimizer.weight_decay=1e40")


def test_epochs_that_make_too_many_steps_are_refused(tmp_path):
    with pytest.raises(RunError, match=f"training.epochs: is over the limit of {COUNT} steps"):
        check(load(tmp_path, f"{NO_LENGTH} training.epochs=9e18"), 1)


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        (LLAMA | {"num_hidden_layers": 10**12}, "", r"config\.json .*num_hidden_layers: .* 10,000"),
        (LLAMA, "num_hidden_layers=1e6", r"^model\.config\.num_hidden_layers: .* 10,000"),
        (LLAMA | {"hidden_size": 10**8}, "", r"6e\+16 parameters, over the limit"),
        (LLAMA, "num_attention_heads=0", "num_attention_heads must be a whole number above 0"),
        (LLAMA, f"rope_theta={10**400}", r"rope_theta: is over the limit of 1\.8e\+308"),
        (LLAMA, f"rms_norm_eps={10**30}", f"rms_norm_eps is over the limit of {COUNT}"),
        (GPT2, "n_layer=1000000", r"^model\.config\.n_layer: .* 10,000"),
        (GPT2 | {"text_config": {"num_experts": 10**9}}, "", "text_config.num_experts: .* 100,000"),
        (
            GPT2 | {"bos_token_id": 256, "eos_token_id": 257},
            f"n_positions={10**18}",
            "transformers cannot build .* check the sizes",
        ),
        (GPT2 | {"n_head": "two"}, "", "cannot build .*n_head"),
    ],
    ids=range(10),
)
def test_a_models_config_is_held_to_the_limits(tmp_path, config, override, message):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(json.dumps(config))
    overrides = f"model.from_pretrained={model} {override and 'model.config.'}{override}"
    with pytest.raises(RunError, match=message):
        check(load(tmp_path, overrides, model=...), 1)


def test_a_layout_is_suggested_for_any_number_of_ranks(tmp_path):
    with pytest.raises(RunError, match=r"These would work: \{cp: 2\}, \{cp: 4\}, \{cp: 5\}"):
        check(load(tmp_path, "parallelism.cp=3"), 10**30)


@pytest.mark.parametrize("never", ["1e9", "1e30"])
def test_numbers_that_mean_never_or_all_still_run(tmp_path, never):
    keys = {
        "training": "log_interval exit_duration_in_mins micro_batch_size profile.start",
        "optimizer": "grad_clip warmup_iters",
        "validation": "eval_interval eval_iters eval_global_batch_size early_stopping.patience",
        "checkpoint": "save_interval keep_last keep_every",
        "model": "max_position_embeddings",
    }
    overrides = [f"{s}.{key}={never}" for s, names in keys.items() for key in names.split()]
    overrides += [f"seed={never}", "validation.early_stopping.set=a", "training.exit_interval=2"]
    overrides += ["training.train_iters=1e12", "parallelism.distributed_timeout_minutes=1e9"]
    overrides += ["validation.eval_window=fixed"]
    Trainer(recipe := load(tmp_path, " ".join(overrides))).train()
    assert runs.state({"run_dir": recipe.run_dir})["step"] == 2
    assert Recipe.load(recipe.run_dir / "recipe.yaml").validation == recipe.validation


@pytest.mark.slow
def test_the_longest_run_and_the_longest_timeout_run_on_two_ranks(tmp_path):
    training = {"train_iters": 10**18, "exit_interval": 3, "log_interval": 1}
    longest = {"distributed_timeout_minutes": 1e12}
    runs.train(values := runs.tiny(tmp_path, training=training, parallelism=longest), ranks=2)
    assert runs.state(values)["step"] == 3
