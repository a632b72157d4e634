"""Tasks by name and by YAML, their datasets, and mistakes in their keys."""

import json
import random
import sys
from pathlib import Path

import datasets
import pytest
from pydantic import ValidationError

from heldout.trainer.inference.requests import Decoding
from heldout.trainer.tasks.config import TaskSource
from tests.trainer.tasks.harness import file_task, quiz, write_jsonl
from tests.trainer.tasks.opened import (
    EOS,
    QUIZ,
    SUMS,
    bytes_with,
    expected,
    opened,
    pairs,
    refusal,
)

pytestmark = pytest.mark.slow

ARC = {
    "question": "Ice?",
    "choices": {"text": ["hot", "cold"], "label": ["A", "B"]},
    "answerKey": "B",
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("q.jsonl", quiz(4))


@pytest.fixture
def datasets_hub(hub, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    return hub


def story(n):
    return {
        "activity_label": "Tea",
        "ctx_a": f"Pot {n} [header] boils.",
        "ctx_b": "he",
        "endings": ["pours.", "flies."],
        "label": str(n % 2),
    }


def yaml(name="t.yaml", **keys):
    Path(name).write_text(json.dumps(keys))
    return name


def test_a_file_replaces_the_dataset_of_a_task_of_the_harness():
    task = opened(task="arc_easy", path=write_jsonl("arc.jsonl", [ARC]))
    assert pairs(task) == [
        ("Question: Ice?\nAnswer:", " hot"),
        ("Question: Ice?\nAnswer:", " cold"),
    ]
    assert ([metric.name for metric in task.metrics], task.watched) == (["acc", "acc_norm"], "acc")
    assert expected(task) == ["cold"]


def test_a_task_of_the_harness_processes_the_file_with_its_own_code_and_lines_are_kept():
    task = opened(task="hellaswag", path=write_jsonl("h.jsonl", map(story, range(2))))
    assert pairs(task)[2:] == [
        ("Tea: Pot 1 boils. He", " pours."),
        ("Tea: Pot 1 boils. He", " flies."),
    ]
    assert [(q.line, q.expected) for q in task.metrics[0].questions] == [
        (1, "pours."),
        (2, "flies."),
    ]
    assert "process_docs cannot use q.jsonl (KeyError" in refusal(task="hellaswag", path="q.jsonl")


def test_a_task_of_the_harness_with_examples_and_a_limit(monkeypatch):
    splits = {
        "train": datasets.Dataset.from_list([story(n) for n in range(10, 16)]),
        "validation": datasets.Dataset.from_list([story(n) for n in range(3)]),
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda path, name: splits)
    task = opened(task="hellaswag", num_fewshot=5, limit=1000)
    assert expected(task) == ["pours.", "flies.", "pours."]
    drawn = random.Random(1234).sample(range(10, 16), 6)[:5]
    assert pairs(task)[0][0].split("\n\n") == [
        *(f"Tea: Pot {n} boils. He {['pours.', 'flies.'][n % 2]}" for n in drawn),
        "Tea: Pot 0 boils. He",
    ]
    assert "only enough documents for 5" in refusal(task="hellaswag", num_fewshot=6)


def test_a_tag_has_the_metrics_of_its_tasks_and_no_aggregate():
    files = {"data_files": dict.fromkeys(["train", "test"], write_jsonl("arc.jsonl", [ARC]))}
    task = opened(task="ai2_arc", dataset_path="json", dataset_kwargs=files, metric="arc_easy/acc")
    assert [metric.name for metric in task.metrics] == [
        "arc_challenge/acc",
        "arc_challenge/acc_norm",
        "arc_easy/acc",
        "arc_easy/acc_norm",
    ]
    assert task.watched == "arc_easy/acc"
    assert '"ai2_arc" is a group' in refusal(task="ai2_arc", path="arc.jsonl")


def test_generation_kwargs_are_merged_into_those_of_the_task():
    path = write_jsonl("g.jsonl", [{"question": "1+1?", "answer": "So #### 2"}])
    keys = {"task": "gsm8k", "path": path, "num_fewshot": 0}
    task = opened(**keys, generation_kwargs={"max_new_tokens": 9})
    (prompt,) = task.prompts
    assert (prompt.max_new_tokens, prompt.stop_ids, prompt.decoding) == (9, (EOS,), Decoding())
    assert prompt.stop_texts == ("Question:", "</s>", "<|im_end|>", "<|eos|>")
    names = [metric.name for metric in task.metrics]
    assert names == ["exact_match,strict-match", "exact_match,flexible-extract"]
    assert "set do_sample: true" in refusal(**keys, generation_kwargs={"temperature": 0.5})


def test_a_task_that_the_harness_keeps_zero_shot_stays_so_with_a_warning(caplog):
    records = [{"sentence_good": f"{n} is", "sentence_bad": f"{n} are"} for n in "ab"]
    task = opened(task="blimp_causative", path=write_jsonl("b.jsonl", records), num_fewshot=1)
    assert pairs(task)[0] == ("<|bos|>", " a is")
    assert "num_fewshot is ignored" in caplog.text


def test_sampled_repeats_have_their_own_seeds_and_greedy_ones_are_asked_once():
    kwargs = {"max_gen_toks": 4, "temperature": 0.5, "top_p": 0.9}
    keys = {"path": "q.jsonl", **SUMS, "repeats": 3}
    assert len(opened(**keys).prompts) == 4
    sampled = opened(**keys | {"generation_kwargs": kwargs}).prompts
    assert len({prompt.seed for prompt in sampled}) == 12
    assert sampled[0].decoding == Decoding(temperature=0.5, top_k=50, top_p=0.9)
    assert sampled[0].stop_texts == ("\n\n", "<|eos|>")
    reseeded = opened(bytes_with(seed=1), **keys | {"generation_kwargs": kwargs}).prompts
    assert reseeded[0].seed != sampled[0].seed


def test_a_chat_template_may_come_from_a_file():
    Path("chat.jinja").write_text("{{ bos_token }}[{{ messages[-1].content }}]")
    task = opened(path="q.jsonl", **QUIZ, chat_template="chat.jinja")
    assert pairs(task)[0] == ("<|bos|>[Q: the cat 0?\nA:]", "the")


@pytest.mark.parametrize("key", ["task", "path"])
def test_the_keys_of_the_recipe_override_a_yaml_and_its_include(key):
    yaml("base.yaml", **file_task("q.jsonl", **QUIZ, description="Base. ", num_fewshot=0))
    name = yaml(include="base.yaml", task="mine", target_delimiter="_")
    task = opened(
        **{key: name},
        doc_to_text="{{label}}?",
        num_fewshot=1,
        fewshot_config={"sampler": "first_n"},
    )
    assert pairs(task)[0] == ("Base. 1?_a mat\n\n0?", "_the")


def test_a_dataset_is_loaded_by_its_keys_alone(caplog):
    Path("d").mkdir()
    write_jsonl("d/train.jsonl", quiz(5)[4:])
    write_jsonl("d/validation.jsonl", quiz(2))
    keys = {
        "dataset_path": "d",
        "dataset_name": "default",
        "validation_split": "validation",
        **QUIZ,
    }
    task = opened(
        **keys, training_split="train", num_fewshot=1, fewshot_config={"sampler": "first_n"}
    )
    assert pairs(task)[0][0] == "Q: ran on 4?\nA: blue green\n\nQ: the cat 0?\nA:"
    assert not caplog.text
    opened(**keys, fewshot_split="validation", num_fewshot=1)
    assert "a question may be among its own few-shot examples" in caplog.text
    assert 'no split "test"; set test_split to one of train, validation' in refusal(
        **keys, test_split="test"
    )
    assert 'no split "dev" for examples' in refusal(**keys, fewshot_split="dev")


def test_a_bad_label_in_a_dataset_is_shown_with_its_question():
    name = yaml(**file_task("q.jsonl", **QUIZ | {"doc_to_target": "{{label + 1}}"}))
    assert "in {'q': 'dog sat ran on 2?'" in refusal(task=name)


@pytest.mark.parametrize("state", ["without it", "stopped", "offline"])
def test_a_dataset_that_cannot_be_had_is_named(datasets_hub, monkeypatch, state):
    if state == "stopped":
        datasets_hub.stop()
    if state == "offline":
        datasets_hub.go_offline()
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    said = refusal(task="piqa")
    assert 'the dataset "baber/piqa" cannot be loaded' in said and "as path" in said
    assert ("the Hub cannot be reached" in said) == (state != "without it")


def test_without_the_harness_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    assert "pip install 'heldout[tasks]'" in refusal(task="piqa")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("helaswag", 'no task, group or tag "helaswag"; did you mean hellaswag?'),
        ("q.jsonl", "give a file of questions as path"),
        ("none.yaml", 'no file "none.yaml"'),
        ("chartqa", "images or audio"),
    ],
)
def test_a_name_that_gives_no_task_is_refused(name, said):
    assert said in refusal(task=name)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("task: a\nb: [", "t.yaml:3: not valid YAML"),
        ("- a", "cannot be read as a task's YAML"),
        ("include: t.yaml", "includes itself"),
        ("include: none.yaml", "none.yaml: cannot be read"),
        ("task: a\ndoc_to_txt: q", 'no key "doc_to_txt"; did you mean doc_to_text?'),
        ("output_type: multiple-choice", "did you mean multiple_choice?"),
        ("doc_to_text: q\ndoc_to_target: a", "it names no questions"),
        ("doc_to_text: q\ndoc_to_target: a\ndataset_path: json", "test_split is missing"),
        ("num_fewshot: '1'", "num_fewshot is '1'; give a whole number"),
        ("task: [piqa]", "add group: NAME"),
        ("group: g\ntask: [g]", "contains itself"),
        ("group: g", "has no tasks"),
        ("group: g\ntask: [{task: pica, num_fewshot: 1}]", 'no task, group or tag "pica"'),
        ("group: g\ntask: [piqa, {task: piqa, num_fewshot: 1}]", 'has "piqa" twice'),
        ("group: g\ntask: [{task: piqa, doc_to_text: '{{'}]", "quiz: piqa: doc_to_text is not"),
    ],
)
def test_a_mistake_in_a_yaml_is_refused(content, said):
    Path("t.yaml").write_text(content)
    assert said in refusal(task="t.yaml")


def test_an_aggregate_of_no_metric_is_refused():
    yaml("one.yaml", **file_task("q.jsonl", **QUIZ))
    name = yaml(group="g", task=["own"], aggregate_metric_list=[{"metric": "acc_nrm"}])
    assert 'none of the tasks of "g" has the metric acc_nrm' in refusal(task=name)


def steps(*functions):
    return {"filter_list": [{"name": "f", "filter": list(functions)}]}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"doc_to_text": "q"}, "doc_to_target is missing"),
        (SUMS | {"output_type": "multiple_choice"}, "doc_to_choice is missing"),
        (QUIZ | {"doc_to_text": "{{q"}, "doc_to_text is not a valid Jinja template"),
        (QUIZ | {"doc_to_text": "{{q | shout}}"}, "No filter named 'shout'"),
        (QUIZ | {"doc_to_text": "{{q + 1}}"}, "q.jsonl:1: doc_to_text fails (TypeError"),
        (QUIZ | {"description": "{{topic}}"}, "q.jsonl:1: UndefinedError: 'topic' is undefined"),
        (QUIZ | {"metric": "acc_nrm"}, 'no metric "acc_nrm"; it has acc, acc_norm; did you mean'),
        (QUIZ | {"metric_list": ["acc_nrm"]}, "did you mean acc_norm?"),
        (QUIZ | {"metric_list": ["acc", "bleu"]}, "no metric bleu for multiple_choice"),
        (QUIZ | {"metric_list": ["f1"]}, "the metric f1 cannot be computed"),
        (QUIZ | {"metric_list": [{"name": "acc"}]}, "{metric: NAME}"),
        (QUIZ | {"metric_list": [{"metric": "acc", "aggregation": "avg"}]}, 'aggregation "avg"'),
        (QUIZ | {"metric_list": [{"metric": "acc", "higher_is_better": "no"}]}, "true or false"),
        (QUIZ | {"fewshot_config": {"sampler": "first"}}, "did you mean first_n?"),
        (QUIZ | {"fewshot_config": {"sample": []}}, 'no fewshot_config key "sample"'),
        (QUIZ | {"apply_chat_template": True}, "the tokenizer has no chat template"),
        (QUIZ | {"think_end_token": "x"}, "think_end_token is for a task in which the model"),
        (QUIZ | {"generation_kwargs": {}}, "set output_type: generate_until"),
        (SUMS | {"metric_list": ["acc"]}, "the metric acc cannot be computed"),
        (SUMS | {"metric_list": [{"metric": "exact_match", "ignore_cas": 1}]}, "cannot grade"),
        (SUMS | {"filter_list": [{"name": "f"}]}, "write each of filter_list as"),
        (SUMS | steps({"function": "regexp"}), "did you mean regex?"),
        (SUMS | steps({"function": "regex", "regex_pattern": "("}), "filter_list fails"),
        (SUMS | {"generation_kwargs": {"max_gen_toks": 512}}, "lower generation_kwargs.max_gen"),
        (SUMS | {"generation_kwargs": {"untill": "."}}, "did you mean until?"),
        (SUMS | {"generation_kwargs": {"top_p": 2}}, "generation_kwargs.top_p: "),
        (SUMS | {"generation_kwargs": {"num_beams": 2}}, "beam search is not supported"),
        (SUMS | {"generation_kwargs": {"do_sample": True}}, "needs a temperature above 0"),
    ],
)
def test_a_mistake_in_the_keys_is_refused(keys, said):
    assert said in refusal(path="q.jsonl", **keys)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({}, "give task"),
        ({"task": "a", "path": "t.yaml"}, "give the task's YAML as task"),
        ({"path": "q.jsonl", "test_split": "a"}, "path and test_split do not go together"),
        ({"task": "a", "delimiter": ";"}, "delimiter is for files of questions"),
        ({"task": "a", "limit": 1.5}, "a fraction below 1 or a whole count"),
        ({"task": "a", "fewshot_as_multiturn": True}, "needs apply_chat_template"),
        ({"task": "a", "apply_chat_template": True, "chat_template": False}, "contradict"),
    ],
)
def test_keys_that_do_not_go_together_are_refused_with_the_recipe(keys, said):
    with pytest.raises(ValidationError, match=said):
        TaskSource.model_validate(keys)
