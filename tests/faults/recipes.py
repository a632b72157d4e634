"""The kinds of run that the fault test disturbs, and the layouts of each."""

from tests.quizzes import PROMPTS, echo, quiz
from tests.runs import SIZES, changed, texts, tiny, write_texts
from tests.trainer.model.folders import write_model
from tests.trainer.model.hf.mixtures import FAMILIES

LAYOUTS = {  # the number of ranks, and the recipe's `parallelism`
    "one": (1, {}),
    "fsdp": (2, {}),
    "tp": (2, {"tp": 2}),
    "pp": (2, {"pp": 2}),
    "cp": (2, {"cp": 2}),
    "cp+fsdp": (4, {"cp": 2}),
    "ep": (2, {"ep": 2}),
    "ep+cp": (2, {"ep": 2, "cp": 2}),
}
_USUAL = ["one"] * 12 + [
    "fsdp",
    "fsdp",
    "tp",
    "pp",
]  # the cheaper a layout, the more often it comes


def recipe(folder, run, layout):
    """Writes the run's files in `folder`. Only a pipeline needs a second layer."""
    sizes = SIZES | {"num_hidden_layers": 2 if layout == "pp" else 1}
    values, cache = RUNS[run][0](folder, sizes), str(folder / "cache")
    return changed(values, parallelism=LAYOUTS[layout][1], data={"cache_dir": cache})


def plain(folder, sizes):
    return changed(
        tiny(folder, model=sizes),
        training={"train_iters": 5, "global_batch_size": 4, "micro_batch_size": 2},
        validation={"eval_iters": 2, "eval_micro_batch_size": 2, "groups": {"all": ["a", "b"]}},
        checkpoint={"save_interval": 2, "keep_last": 2},
    )


def steered(folder, sizes):
    """A run with a steered source, a scheduled one, and `skip_spikes`."""
    values = plain(folder, sizes)
    weights = {"train": 1, "replay": 0.1, "late": {0: 0, 4: 1}}
    paths = {
        "train": values["data"]["train"],
        "replay": write_texts(folder / "replay.jsonl", ["xyz" * n for n in range(1, 9)]),
        "late": write_texts(folder / "late.jsonl", texts(9, seed="late")),
    }
    kept = write_texts(folder / "kept.jsonl", ["zyx" * n for n in range(1, 4)])
    kept = {"path": kept, "eval_iters": None, "max_regression": 0, "protected_by": "replay"}
    return changed(
        values,
        data={"train": {name: {"path": paths[name], "weight": w} for name, w in weights.items()}},
        training={"train_iters": 7, "skip_spikes": True},
        validation={"sets": values["validation"]["sets"] | {"kept": kept}},
    )


def lora(folder, sizes):
    return changed(_pretrained(folder, sizes, "llama"), model={"lora": {"rank": 2, "dropout": 0.1}})


def tasks(folder, sizes):
    """A run with a multiple-choice task, a generated one, and samples."""
    asked = {"quiz": quiz(folder, "rising", limit=6), "echo": echo(folder, limit=3)}
    samples = {"prompts": PROMPTS, "max_new_tokens": 3}
    return changed(
        plain(folder, sizes), data={"seq_len": 32}, validation={"tasks": asked, "samples": samples}
    )


def experts(folder, sizes):
    return _pretrained(folder, sizes, "mixtral", **FAMILIES["mixtral"])


def followed(folder, sizes):
    """A run with a set that is left to a scorer.

    It keeps every step, so that the scorer misses none, and a hangup's save gives it no extra one.
    """
    values = plain(folder, sizes)
    late = {"path": write_texts(folder / "late.jsonl", texts(9, seed="late")), "deferred": True}
    sets = values["validation"]["sets"] | {"late": late}
    kept = {"save_interval": 1, "keep_last": None}
    return changed(values, validation={"sets": sets}, checkpoint=kept)


def _pretrained(folder, sizes, family, **options):
    write_model(folder / "model", family, sizes=sizes, **options)
    model = {"from_pretrained": str(folder / "model")}
    return changed(plain(folder, sizes), data={"tokenizer": ...}) | {"model": model}


RUNS = {  # the function that writes its files and returns its recipe, and its layouts
    "plain": (plain, _USUAL),
    "steered": (steered, _USUAL),
    "lora": (lora, _USUAL),
    "tasks": (tasks, _USUAL),
    "cp": (plain, ["cp"] * 7 + ["cp+fsdp"]),
    "ep": (experts, ["ep", "ep", "ep+cp"]),
    "followed": (followed, _USUAL),
}
