from pathlib import Path

import pytest

from heldout.trainer import Recipe, RunError
from heldout.trainer.recipe.messages import SYNONYMS

BASE = "data: {seq_len: 8}\n"
SPELLINGS = [
    "validation: {sets: a.jsonl, multiple_validation_sets: false}",
    "validation: {sets: {path: a.txt, format: txt}}",
    "validation: {sets: [a.jsonl, [b.jsonl, c.jsonl], {path: d.jsonl}]}",
    "validation: {sets: [a.jsonl, b.jsonl], validation_set_names: [path, 2024]}",
    "validation: {sets: {007: a, 1.10: b, no: c, 2024-01-01: d, 'a: #b': e, 日本語: f}}",
    "validation: {eval_iters: 2, sets: {a: {path: a, eval_iters: null}, b: b}, test: t.jsonl}",
    "validation: {sets: {a: a}, groups: {g: [a], h: {sets: ['*'], average: micro}}}",
    "validation: {sets: null, loader_options: {a: {eval_interval: 3}}}",
    "validation: {eval_iters: null, eval_window: rolling, early_stopping: {set: 0}}",
    "training:\noptimizer: {lr: 1e-4, eps: 1e-20, grad_clip: null}\ncheckpoint: {keep_last: null}",
    "training: {activation_checkpointing: true, micro_batch_size: auto, profile: {}}",
    "logging: {wandb: {}, mlflow: {tracking_uri: 'sqlite:///a.db'}}\nrun_dir: '007'",
    "model: {from_pretrained: a/b, rope_scaling: {rope_type: linear, factor: 2}}",
]
TRAINING_SPELLINGS = [
    "a.jsonl",
    "[a.jsonl, b.jsonl]",
    "{path: a.jsonl, format: jsonl, chat_template: false}",
    "{a: a.jsonl, b: [b.jsonl]}",
    "{a: {path: a.jsonl, weight: 3}, b: {path: b.jsonl, weight: 1}}",
]
RECIPES = [BASE + text for text in SPELLINGS] + [
    f"data: {{seq_len: 8, train: {source}}}" for source in TRAINING_SPELLINGS
]


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Recipe.load(tmp_path / "recipe.yaml", overrides)

    return load


@pytest.mark.slow
@pytest.mark.parametrize("text", RECIPES)
def test_a_saved_recipe_loads_back_as_the_same_run(load, text):
    recipe = load(text)
    again = load(recipe.to_yaml())
    assert again == recipe
    assert again.to_yaml() == recipe.to_yaml()
    for name, options in recipe.validation.sets.items():
        assert again.validation.iters_of(again.validation.sets[name]) == (
            recipe.validation.iters_of(options)
        )


@pytest.mark.parametrize(
    ("section", "names"),
    [
        ("{sets: a.jsonl}", ["0"]),
        ("{sets: [a.jsonl, b.jsonl]}", ["0", "1"]),
        ("{sets: [a.jsonl, b.jsonl], validation_set_names: [z, 2024]}", ["z", "2024"]),
        ("{sets: {z: a, 007: b, 1.10: c, no: d}}", ["z", "007", "1.10", "no"]),
    ],
)
def test_sets_are_named_as_typed_and_in_order(load, section, names):
    assert list(load(f"{BASE}validation: {section}").validation.sets) == names


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{sets: [a, b], validation_set_names: [x, x]}", "duplicate names: x"),
        ("{sets: {x: a, x: b}}", 'line 2: .*duplicate key "x"'),
        ("{sets: [a, b], validation_set_names: [x]}", r"1 name\(s\) for 2 set\(s\)"),
        ("{sets: {x: a}, validation_set_names: [y]}", "already have names"),
        ("{sets: [a, b], multiple_validation_sets: false}", "there are 2 sets"),
        ("{sets: [a], validation_set_names: [x], multiple_validation_sets: false}", "needs mul"),
        ("{full_validation: true, eval_iters: 2}", "keep one"),
        ("{full_validation: true, sets: {x: {path: a, eval_iters: 2}}}", "keep one"),
        ("{full_validation: false}", "needs eval_iters"),
        ("{sets: {x: {path: a, eval_window: fixed}}}", "no effect without eval_iters"),
        ("{sets: {x: {path: a, max_regression: 0.1}}}", "needs eval_at_step_zero"),
        ("{sets: {x: a}, stop_on_regression: true}", "needs a set with max_regression"),
        ("{sets: {x: a}, start_eval_at_iter: 5}", "no effect without eval_interval"),
        ("{sets: {x: , y: b}}", r"validation\.sets\.x: expected a mapping, such as \{path"),
        ("{sets: {x: {path: a, eval_iter: 1}}}", r"sets\.x\.eval_iter: .*mean eval_iters\?"),
        ("{test: [a, b]}", "there is one test set"),
        ("{test: {path: a, split_by: b}}", "cannot have split_by"),
        ("{eval_interval: true}", "expected a number, got true"),
    ],
)
def test_validation_options_that_conflict_or_would_be_ignored_are_refused(load, section, message):
    with pytest.raises(RunError, match=message):
        load(f"{BASE}validation: {section}")


def test_a_rate_may_be_written_with_an_exponent_but_not_as_a_word(load):
    assert load(BASE + "optimizer: {lr: 1e-4}").optimizer.lr == 0.0001
    assert load(BASE, "optimizer.lr=1e-4").optimizer.lr == 0.0001
    for value in ("fast", ".nan", "-1"):
        with pytest.raises(RunError, match=r"^optimizer\.lr: "):
            load(f"{BASE}optimizer: {{lr: {value}}}")


def test_overrides_add_change_and_remove_sets(load):
    text = BASE + "validation: {sets: {a: &same {path: a}, b: *same, c: c, d: d}}"
    changes = ["a.eval_iters=2", "c.text_field=body", "d=null", "e=*.jsonl", "b.eval_iters=null"]
    config = load(text, "validation.eval_iters=9", *(f"validation.sets.{c}" for c in changes))
    sets = config.validation.sets
    found = {n: (s.path, config.validation.iters_of(s), s.text_field) for n, s in sets.items()}
    assert found == {
        "a": (("a",), 2, None),
        "b": (("a",), None, None),
        "c": (("c",), 9, "body"),
        "e": (("*.jsonl",), 9, None),
    }


def test_an_override_reaches_into_a_list(load):
    text = BASE + "validation: {sets: [a, b]}\noptimizer: {betas: [0.8, 0.9]}"
    recipe = load(text, "validation.sets.1.eval_iters=2", "optimizer.betas.1=0.99")
    assert (recipe.validation.sets["1"].eval_iters, recipe.optimizer.betas) == (2, (0.8, 0.99))
    with pytest.raises(RunError, match="the list has 2 entries"):
        load(text, "validation.sets.2=c")


def test_removing_a_set_that_is_not_there_is_refused(load):
    with pytest.raises(RunError, match=r"no such set to remove; did you mean Wiki\?"):
        load(BASE + "validation: {sets: {Wiki: a}}", "validation.sets.wikki=null")


def test_run_dir_may_start_at_home(load):
    assert load(BASE + "run_dir: ~/runs/a").run_dir == Path.home() / "runs/a"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_is_the_same_recipe(load, encoding):
    text = BASE + "validation:\n  sets:\n    français: é.jsonl\n"
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text)


def test_a_rejected_credential_is_not_shown(load):
    with pytest.raises(RunError) as caught:
        load(BASE + "logging: {wandb: {api_key: hunter2}, mlflow: {tracking_uri: [hunter2]}}")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("key", sorted(set(SYNONYMS.values())))
def test_every_suggested_key_exists(load, key):
    *sections, name = key.split(".")
    values = load(BASE + "model: {lora: true}").model_dump()
    for section in sections:
        values = values[section]
    assert name in values


ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 12)
)
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 10)}]}}\n" for n in range(1, 12)
)
LONG_ALIASES = (  # 90,000 copies of the text
    f"a: &a {'x' * 50_000}\nb: &b [{', '.join(['*a'] * 300)}]\nc: [{', '.join(['*b'] * 300)}]"
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("#" * 2_000_001, "2,000,000 bytes", id="size"),
        pytest.param("a: " + "[" * 21 + "]" * 21, "20 levels", id="depth"),
        pytest.param("a:\n" + "- " * 2000 + "x", "20 levels", id="recursion"),
        pytest.param("a: &a [*a]", "20 levels", id="cycle"),
        pytest.param(ALIASES, "200,000 values", id="aliases"),
        pytest.param(MERGES, "200,000 values", id="merges"),
        pytest.param(LONG_ALIASES, r"recipe\.yaml, line 1: .* 50,000,000 characters", id="text"),
        pytest.param(f"a: 1\nseed: {'9' * 5000}", "line 2: .* 4,300 digits", id="digits"),
    ],
)
def test_a_recipe_past_a_limit_is_refused(load, text, message):
    with pytest.raises(RunError, match=message):
        load(text)


def test_an_endless_file_is_not_read_to_its_end():
    with pytest.raises(RunError, match="2,000,000 bytes"):
        Recipe.load("/dev/zero")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=!!bool maybe", "^seed: not valid YAML"),
        ("seed=!!int ''", "^seed: not valid YAML"),
        ("seed=!!omap [a: 1, a: 2]", "^seed: not valid YAML"),
        ('seed="\\UFFFFFFFF"', "^seed: not valid YAML"),
        ("seed=%YAML 1.9\n---", "^seed: not valid YAML"),
        (f"seed={LONG_ALIASES}", "^seed, line 1: .* 50,000,000 characters"),
        ("seed" + ".a" * 2000 + "=1", "20 levels"),
        (f"optimizer.betas.{'9' * 5000}=1", "the list has 2 entries"),
        (f"optimizer.{'x' * 5000}=1", "unknown key"),
    ],
    ids=range(9),
)
def test_an_odd_override_is_refused_briefly(load, override, message):
    with pytest.raises(RunError, match=message) as caught:
        load(BASE + "optimizer: {betas: [0.8, 0.9]}", override)
    assert len(str(caught.value)) < 500


def test_a_template_that_many_sets_share_is_stored_once(load):
    template = "{{ messages }}" * 1000
    sets = {f"s{n}": {"path": "a", "chat_template": template} for n in range(200)}
    recipe = Recipe.model_validate({"data": {"seq_len": 8}, "validation": {"sets": sets}})
    assert recipe.to_yaml().count(template) == 1
    assert load(recipe.to_yaml()) == recipe


def test_a_stored_recipe_keeps_long_texts_and_infinities(load):
    prompts = [f"{'a' * n} \\t\\\\ \\n  #' é " * 30 for n in range(40)]
    prompts += [f"{'a' * n}\t\\ \n  #' é " * 30 for n in range(40)]
    model = {"rope_scaling": {"rope_type": "linear", "factor": float("inf")}}
    values = {"data": {"seq_len": 8}, "model": model, "validation": {"samples": prompts}}
    recipe = Recipe.model_validate(values)
    assert load(recipe.to_yaml()) == recipe


def test_ten_thousand_sets_are_the_limit():
    def recipe(count):
        return Recipe.model_validate(
            {"data": {"seq_len": 8}, "validation": {"sets": ["a"] * count}}
        )

    assert len(recipe(10_000).validation.sets) == 10_000
    with pytest.raises(ValueError, match="at most 10000"):
        recipe(10_001)
