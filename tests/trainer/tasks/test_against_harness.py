"""Our requests and metrics beside those of `simple_evaluate` on the same transformers model."""

import json
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pytest

from heldout.trainer.tasks.trust import HARNESS_TASKS
from tests.trainer.tasks.harness import (
    CHAT_TEMPLATE,
    answer_plainly,
    file_task,
    prompting_of,
    quiz,
    run_harness,
    tiny_model,
    write_jsonl,
)
from tests.trainer.tasks.opened import QUIZ, SUMS, opened, refusal

pytestmark = pytest.mark.slow

RUN_KEYS = ("limit", "apply_chat_template", "fewshot_as_multiturn", "system_instruction")
MODEL_KEYS = ("think_end_token", "add_bos_token")
CHAT = {"apply_chat_template": True}
WRITE = SUMS | {"generation_kwargs": {"until": ["\n", "a"], "max_gen_toks": 8}}
LAST_WORD = {"output_type": "loglikelihood", "doc_to_text": "q", "doc_to_target": " {{a}}"}
ROLLING = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q"}
FIRST_LETTER = [{"function": "regex", "regex_pattern": "([a-z])"}, {"function": "take_first"}]


def metrics(*names):
    return {"metric_list": [{"metric": name} for name in names]}


def assert_same(task, folder, seq_len, theirs):
    likelihoods, answers = answer_plainly(folder, task, prompting_of(folder, seq_len))
    ours = [(r.context.tolist(), r.tokens.tolist()) for r in task.continuations]
    assert ours == [(a[-(seq_len + 1 - len(b)) :], b) for a, b in theirs.pairs]
    assert {tuple(p.tokens.tolist()) for p in task.prompts} == set(map(tuple, theirs.prompts))
    if theirs.likelihoods:
        np.testing.assert_allclose(likelihoods, theirs.likelihoods, atol=1e-4, rtol=0)
    grades = task.grade(likelihoods, answers)
    assert [metric.name for metric in task.metrics] == list(grades)
    values = {name: grade.value for name, grade in grades.items()}
    assert values == pytest.approx(theirs.metrics, rel=1e-5)
    assert {name: grade.stderr for name, grade in grades.items()} == pytest.approx(theirs.stderrs)
    for metric in task.metrics:
        grade = grades[metric.name]
        assert len(grade.answers) == len(metric.questions)
        assert metric.is_mean == (grade.per_question is not None)
        if metric.is_mean:
            assert len(grade.per_question) == len(metric.questions)
            assert grade.per_question.mean() == pytest.approx(grade.value)
        if metric.is_mean and metric.name in theirs.per_question:
            assert grade.per_question.tolist() == theirs.per_question[metric.name]
    return grades


def compare(folder, path, keys, seq_len=160):
    task = opened(prompting_of(folder, seq_len), path=path, **keys)
    config = {key: keys[key] for key in keys.keys() - {*RUN_KEYS, *MODEL_KEYS}}
    theirs = run_harness(
        folder,
        file_task(path, **config),
        seq_len=seq_len,
        model_args={key: keys[key] for key in MODEL_KEYS if key in keys},
        **{key: keys[key] for key in RUN_KEYS if key in keys},
    )
    return task, assert_same(task, folder, seq_len, theirs), theirs


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "quiz.jsonl", quiz(6))


CHOICE_CASES = {
    "zero-shot": {},
    "few-shot": {"num_fewshot": 2, "description": "Of {{a}}.\n", "system_instruction": "Be red."},
    "first examples": {"num_fewshot": 2, "fewshot_config": {"sampler": "first_n"}, "limit": 0.4},
    "delimiters": {
        "num_fewshot": 1,
        "target_delimiter": "\n",
        "fewshot_delimiter": "|",
        "limit": 4,
    },
    "trailing space": {"doc_to_text": "{{q}} is  ", "target_delimiter": ""},
    "no context": {"doc_to_text": ""},
    "spelled BOS": {"doc_to_text": "<|bos|>{{q}}<|end|>"},
    "text as target": {"doc_to_target": "a", "doc_to_choice": "options", "num_fewshot": 1},
    "choices as contexts": {"doc_to_text": "label", "doc_to_target": "q", "num_fewshot": 1},
    "several targets": {"doc_to_target": "{{[0, label]}}"},
    "other metrics": metrics("acc_mutual_info", "acc_bytes", "mcc", "brier_score", "exact_match"),
    "chat": CHAT | {"num_fewshot": 2, "system_instruction": "Be red."},
    "chat in one turn": CHAT | {"num_fewshot": 2, "fewshot_as_multiturn": False},
    "chat with a prefix": CHAT | {"num_fewshot": 1, "gen_prefix": "It is"},
}


@pytest.mark.parametrize("case", CHOICE_CASES)
def test_multiple_choice(model, path, case):
    compare(model, path, QUIZ | CHOICE_CASES[case])


@pytest.mark.parametrize(
    "keys",
    [
        QUIZ,
        QUIZ | CHAT,
        QUIZ | {"add_bos_token": False},
        QUIZ | CHOICE_CASES["no context"],
        QUIZ | CHOICE_CASES["spelled BOS"],
        WRITE,
        ROLLING,
    ],
)
def test_a_tokenizer_that_adds_bos(model_with_bos, path, keys):
    compare(model_with_bos, path, keys)


def test_a_long_question_is_cut_from_the_left_and_marked(model_with_bos, path):
    task, _, theirs = compare(model_with_bos, path, QUIZ, seq_len=14)
    too_long = np.reshape([len(a) + len(b) > 15 for a, b in theirs.pairs], (6, 3)).any(1)
    assert 0 < too_long.sum() < 6
    assert [question.was_cut for question in task.metrics[0].questions] == too_long.tolist()


@pytest.mark.parametrize("keys", [LAST_WORD, LAST_WORD | CHAT])
def test_loglikelihood(model, path, keys):
    task, _, _ = compare(model, path, keys)
    kinds = [(m.name, m.is_mean, m.higher_is_better) for m in task.metrics]
    assert kinds == [("perplexity", False, False), ("acc", True, True)]


def test_a_rolling_text_is_scored_in_windows_and_not_cut(model, path):
    task, _, _ = compare(model, path, ROLLING, seq_len=3)
    assert len(task.continuations) > 12
    assert not any(question.was_cut for question in task.metrics[0].questions)


@pytest.mark.parametrize(
    ("keys", "seq_len"),
    [
        ({}, 64),
        ({"num_fewshot": 2}, 20),
        ({"think_end_token": "e"}, 64),
        (CHAT | {"num_fewshot": 1, "gen_prefix": "It is "}, 160),
    ],
)
def test_generated_text(model, path, keys, seq_len):
    task, grades, theirs = compare(model, path, WRITE | keys, seq_len)
    assert grades["exact_match"].answers == theirs.texts
    assert len(set(theirs.texts)) > 2
    assert all(question.was_cut == (seq_len == 20) for question in task.metrics[0].questions)


def test_filters_and_metrics_of_generated_text(model, tmp_path, path):
    records = quiz(6)
    for record, text in zip(records[:2], compare(model, path, WRITE)[2].texts, strict=False):
        record["a"] = text  # so that some are right
    filters = [
        {"name": "whole", "filter": [{"function": "majority_vote"}, {"function": "take_first"}]},
        {"name": "letter", "filter": FIRST_LETTER},
    ]
    keys = WRITE | metrics("exact_match", "chrf") | {"filter_list": filters, "repeats": 2}
    _, grades, _ = compare(model, write_jsonl(tmp_path / "some.jsonl", records), keys)
    assert list(grades) == ["exact_match,whole", "chrf,whole", "exact_match,letter", "chrf,letter"]
    assert grades["exact_match,whole"].per_question.tolist() == [1, 1, 0, 0, 0, 0]


def test_a_template_that_trims_and_refuses_a_system_message(tmp_path, path, caplog):
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    template = refusing + CHAT_TEMPLATE.replace("m.content", "m.content | trim")
    folder = tiny_model(tmp_path / "model", chat_template=template)
    compare(folder, path, QUIZ | CHAT | {"description": "Hello.", "gen_prefix": "It is "})
    assert "the chat template refuses a system message" in caplog.text


@pytest.mark.parametrize("weight_by_size", [True, False])
def test_a_group_with_a_subgroup_a_tag_and_a_task_of_its_own(model, tmp_path, weight_by_size):
    def config(name, count, **keys):
        path = write_jsonl(tmp_path / f"{name}.jsonl", quiz(count + 3)[3:])
        return file_task(path, **QUIZ, task=name, **keys)

    aggregate = {"aggregate_metric_list": [{"metric": "acc", "weight_by_size": weight_by_size}]}
    files = {
        "small": config("small", 3),
        "large": config("large", 7, tag="tagged", num_fewshot=1),
        "other": config("other", 4, tag="tagged"),
        "inner": {"group": "inner", "task": ["tagged"], **aggregate},
        "outer": {
            "group": "outer",
            "task": [{"task": "small", "description": "So: "}, "inner", config("inline", 5)],
            **aggregate,
        },
    }
    for name, keys in files.items():
        Path(tmp_path, f"{name}.yaml").write_text(json.dumps(keys))
    task = opened(prompting_of(model, 64), task=str(tmp_path / "outer.yaml"))
    theirs = run_harness(model, "outer", seq_len=64, include_path=tmp_path)
    grades = assert_same(task, model, 64, theirs)
    assert list(grades)[:5] == ["acc", "small/acc", "small/acc_norm", "inner/acc", "large/acc"]
    assert task.watched == "acc" and len(task.metrics[0].questions) == 19


@pytest.fixture
def gpqa(tmp_path, monkeypatch):
    fields = ["Correct Answer", *(f"Incorrect Answer {n}" for n in (1, 2, 3))]
    records = [
        {"Question": each["q"], **dict(zip(fields, [*each["options"], "no"], strict=True))}
        for each in quiz(6)
    ]
    file, load = write_jsonl(tmp_path / "gpqa.jsonl", records), datasets.load_dataset

    def load_anew(path, name):  # or the first shuffle would be read back from the cache
        return load("json", data_files=file, cache_dir=tempfile.mkdtemp(dir=tmp_path))

    monkeypatch.setattr(datasets, "load_dataset", load_anew)


def test_a_task_that_shuffles_its_choices_with_the_global_generator(model, gpqa):
    task = opened(prompting_of(model, 400), task="gpqa_main_zeroshot", limit=0.6)
    yaml = HARNESS_TASKS / "gpqa/zeroshot/gpqa_main_zeroshot.yaml"
    assert_same(task, model, 400, run_harness(model, yaml, seq_len=400, limit=0.6))


def test_a_task_that_shuffles_with_a_generator_of_its_own_opens_alike_each_time(model, gpqa):
    prompting = prompting_of(model, 400)
    tasks = [opened(prompting, task="gpqa_main_n_shot", num_fewshot=1) for _ in range(2)]
    yaml = HARNESS_TASKS / "gpqa/n_shot/gpqa_main_n_shot.yaml"
    theirs = run_harness(model, yaml, seq_len=400, num_fewshot=1)
    for task in tasks:
        assert [(r.context.tolist(), r.tokens.tolist()) for r in task.continuations] == theirs.pairs


def test_a_task_that_is_a_python_class(model, monkeypatch):
    records = [{"text": each["q"], "value": "e"} for each in quiz(4)]
    splits = {"validation": datasets.Dataset.from_list(records)}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, name: splits)
    kwargs = {"max_gen_toks": 8}
    task = opened(prompting_of(model, 64), task="squad_completion", generation_kwargs=kwargs)
    yaml = HARNESS_TASKS / "squad_completion/squad_completion.yaml"
    assert_same(task, model, 64, run_harness(model, yaml, seq_len=64, gen_kwargs=kwargs))
    assert task.metrics[0].is_mean
    assert "decides its doc_to_text" in refusal(task="squad_completion", doc_to_text="q")


def test_a_task_with_its_own_code(model, tmp_path, path):
    (tmp_path / "code.py").write_text(
        "def choices(doc):\n"
        "    return doc['options']\n"
        "def text(doc):\n"
        "    return doc['q']\n"
        "def shuffled(docs):\n"
        "    return docs.shuffle(seed=3)\n"
        "def results(doc, responses):\n"
        "    return {'first': float(responses[doc['label']][0] > -3 * len(doc.pop('a')))}\n"
    )
    keys = file_task(path, doc_to_target="label", output_type="multiple_choice")
    keys["metric_list"] = [{"metric": "first", "aggregation": "mean", "higher_is_better": False}]
    lines = [f"{key}: {json.dumps(value)}" for key, value in keys.items()]
    functions = {"doc_to_text": "text", "doc_to_choice": "choices"}
    functions |= {"process_docs": "shuffled", "process_results": "results"}
    lines += [f"{key}: !function code.{name}" for key, name in functions.items()]
    (yaml := tmp_path / "own.yaml").write_text("\n".join(lines))
    task = opened(prompting_of(model, 64), task=str(yaml), trusted=True)
    theirs = run_harness(model, yaml, seq_len=64)
    assert_same(task, model, 64, theirs)
    assert_same(task, model, 64, theirs)  # though its code changes each document
    assert not task.metrics[0].higher_is_better
