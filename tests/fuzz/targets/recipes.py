"""Recipes and overrides. A whole one must give its values, however its YAML is written.

A damaged one may be refused. Any recipe that loads must be stored as text that loads as itself.
"""

import io
import json

from ruamel.yaml import YAML

from heldout.trainer import Recipe, RunError
from tests.fuzz.mutations import mutate_bytes, mutate_json, odd_value

QUICK_CASES = 50

NAMES = ["a", "007", "1.10", "no", "null", "2024-01-01", "a: #b", "日本語", "~", "<<"]
ODD_YAML = [
    *("!!binary aGk=", "!!set {a}", "!!omap [a: 1, a: 2]", "!!pairs [a]", "!!bool maybe"),
    *("!!int ''", "!!float ''", "!!str [a]", "!!map a", "!!python/name:os.sep", "!x y", "="),
    *("&a [*a]", "*a", "&a a", "{<<: a}", "{<<: [{a: 1}, 2]}", "{[a]: 1}", "{? {a: 1}: 1}"),
    *(
        "1e400",
        "1e-400",
        "-.inf",
        ".nan",
        "0x" + "f" * 4000,
        "9" * 5000,
        "0o8",
        "1_0",
        "1:30",
        "._",
    ),
    *('"\\UFFFFFFFF"', '"\\ud800"', '"\\0"', "2024-13-45", "~nobody/x", "|\n", "{{x}}", "1e30"),
    *("%YAML 1.1\n---", "%YAML 1.9\n---", "---\n---", "[" * 30, "0.0000001T", ""),
]


def case(rng, folder):
    values = some_recipe(rng)
    damage = rng.choice([None, "value", "value", "bytes", "yaml", "override", "override"])
    given, overrides = json.loads(json.dumps(values)), []
    if damage == "value":
        given = mutate_json(rng, given)
    elif damage == "override":
        overrides = [odd_override(rng, values) for _ in range(rng.randint(1, 2))]
    elif damage is None:  # The same recipe, with some of it on the command line.
        for section in ("optimizer", "training", "parallelism"):
            key = rng.choice(list(given[section]))
            overrides.append(f"{section}.{key}={json.dumps(given[section].pop(key))}")
    text = written(rng, given)
    if damage == "yaml":
        lines = text.split("\n")
        at = rng.randrange(len(lines))
        lines[at] = "".join(lines[at].rpartition(": ")[:2]) + rng.choice(ODD_YAML)
        text = "\n".join(lines)
    data = text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))
    (folder / "given.yaml").write_bytes(mutate_bytes(rng, data) if damage == "bytes" else data)
    (folder / "overrides.json").write_text(json.dumps(overrides))

    try:
        recipe = Recipe.load(folder / "given.yaml", overrides)
        recipe.check_for_training()
    except RunError as error:
        assert damage, f"a whole recipe was refused: {error}"
        raise
    if not damage:
        assert_holds(recipe.resolved(), values)
    (folder / "stored.yaml").write_text(recipe.to_yaml(), encoding="utf-8")
    try:
        stored = Recipe.load(folder / "stored.yaml")
    except RunError as error:
        raise AssertionError(f"the stored recipe is refused: {error}") from None
    assert repr(stored.model_dump()) == repr(recipe.model_dump())  # NaN does not equal itself


def some_recipe(rng):
    def count():
        return rng.choice([1, 2, 64, 1000])

    def source(**options):
        return {"path": [rng.choice(NAMES) + ".jsonl", "*.csv"], **options}

    template = '{{ messages }} "é"\t\\ \n  #' * rng.choice([1, 100])
    sets = {name: source(chat_template=template) for name in rng.sample(NAMES, 2)}
    task = {
        "task": "piqa",
        "limit": 0.5,
        "repeats": count(),
        "generation_kwargs": {"until": ["\n"]},
    }
    return {
        "run_dir": rng.choice(NAMES[:-2]),
        "seed": rng.choice([0, 10**30]),
        "model": {
            "hidden_size": count(),
            "num_hidden_layers": count(),
            "config": {"rope_theta": 1e6},
            "rope_scaling": {"rope_type": "linear", "factor": 2},
            "lora": {"rank": count(), "targets": ["*proj"]},
            "add_tokens": ["<plan>"],
        },
        "data": {
            "seq_len": count(),
            "train": {"a": source(weight={"0": 1, "800": 0.5}), "b": source(weight=2, holdout=0.1)},
        },
        "training": {"train_tokens": count(), "global_batch_size": count(), "skip_spikes": True},
        "optimizer": {"lr": rng.random() / 1e6, "betas": [0.9, 0.99], "warmup_ratio": 0.1},
        "validation": {
            "sets": sets,
            "tasks": {"quiz": task},
            "samples": {"prompts": [rng.choice(NAMES), [{"role": "user", "content": "Hi"}]]},
            "groups": {"all": {"sets": list(sets)}},
            "eval_interval": rng.choice([count(), 10**9]),
        },
        "parallelism": {"tp": count(), "distributed_timeout_minutes": rng.choice([0.5, 1e9])},
        "checkpoint": {"keep_last": rng.choice([None, count()])},
        "logging": {"wandb": {"project": rng.choice(NAMES)}},
    }


def written(rng, values):
    if rng.random() < 0.5:
        return json.dumps(values, indent=1)
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = rng.choice([False, None]), 10**6
    yaml.dump(values, text)
    return text.getvalue()


def odd_override(rng, values):
    parts = []
    while isinstance(values, dict | list) and (not parts or rng.random() < 0.8):
        parts.append(rng.choice(list(values if isinstance(values, dict) else range(len(values)))))
        values = values[parts[-1]]
    parts += rng.choice([[]] * 8 + [[""], ["0"], ["path"], ["9" * 5000], ["a"] * 2000, ["²"]])
    value = rng.choice([json.dumps(odd_value(rng)), rng.choice(ODD_YAML), "null"])
    return f"{'.'.join(map(str, parts))}={value}"


def assert_holds(found, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value)
    else:
        assert found == expected
