"""The ways of writing `validation.tasks` and `validation.samples`, and overriding them."""

import pytest

from heldout.trainer import Recipe, RunError

BASE = ["data.seq_len=8"]


def given(*overrides):
    return Recipe.load(None, [*BASE, *overrides]).resolved()["validation"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["validation.tasks=[piqa, arc_easy]"],
        ["validation.tasks=piqa,arc_easy"],
        ["validation.tasks={piqa: null, arc_easy: {}}"],
        ["validation.tasks=[piqa]", "validation.tasks.arc_easy=arc_easy"],
        ["validation.tasks=[piqa, mmlu, arc_easy]", "validation.tasks.mmlu=null"],
    ],
)
def test_every_way_of_naming_the_harnesss_tasks_is_the_same(overrides):
    assert given(*overrides)["tasks"] == {
        "piqa": {"task": "piqa"},
        "arc_easy": {"task": "arc_easy"},
    }


def test_an_override_adds_a_key_to_a_task_or_samples_written_in_short():
    found = given(
        "validation={tasks: {few: piqa}, samples: [Hello]}",
        "validation.tasks.few.num_fewshot=2",
        "validation.samples.max_new_tokens=3",
    )
    assert found["tasks"] == {"few": {"task": "piqa", "num_fewshot": 2}}
    assert found["samples"] == {"prompts": ["Hello"], "max_new_tokens": 3}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("validation.tasks=[piqa, piqa]", "validation.tasks: piqa is listed twice"),
        ("validation.tasks={path: quiz.jsonl}", "give the task a name"),
        ("validation.tasks.a.doc_to_choice={{options}}", "put quotes around a template"),
        ("validation.tasks.a.doc_to_text=Q: why: {{q}}", "put quotes around a value that holds"),
        ("validation.samples=[Question: why?]", "put quotes around a text that holds a colon"),
        ("validation.tasks.piqa=null", "there is no such task to remove"),
        ("validation.tasks.piqa.num_fewshots=2", "unknown key; did you mean num_fewshot"),
        ("validation.tasks.piqa.max_regression=0.1", "task piqa: max_regression needs eval_at"),
        ("validation={sets: {piqa: a.txt}, tasks: [piqa]}", "task piqa has the name of a set"),
        (
            "validation={sets: {a: a.txt}, tasks: {piqa: {deferred: true}}, groups: {all: ['*']}}",
            "groups.all: a and piqa cannot be averaged",
        ),
    ],
)
def test_a_mistake_names_its_key(override, message):
    with pytest.raises(RunError, match=message):
        given(override)


@pytest.mark.parametrize("watched", ["piqa", "piqa/acc_norm"])
def test_no_rule_may_watch_a_deferred_task(watched):
    training = [
        "run_dir=run",
        "data.train=a.txt",
        "training={train_iters: 1, global_batch_size: 1}",
    ]
    rules = ["validation.tasks.piqa.deferred=true", f"checkpoint.keep_best={watched}"]
    with pytest.raises(RunError, match="keep_best: piqa is deferred"):
        Recipe.load(None, [*BASE, *training, *rules]).check_for_training()
