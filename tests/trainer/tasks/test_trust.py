"""No code runs unless asked, and what does run leaves the process as it was."""

import json
import logging
import random
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import lm_eval.utils
import numpy as np
import pytest
import torch

from heldout.data.errors import DataError
from heldout.trainer.tasks.isolation import isolated
from heldout.trainer.tasks.trust import refuse_code_in_config
from tests.trainer.tasks.harness import file_task, quiz, write_jsonl
from tests.trainer.tasks.opened import QUIZ, SUMS, graded, opened, pairs, refusal

pytestmark = pytest.mark.slow

ASKS_FOR_TRUST = "set trust_remote_code: true"
NOISY = """
import logging, pathlib, random, sys, warnings
import numpy, torch
pathlib.Path("ran").touch()

def noise():
    print("out")
    print("err", file=sys.stderr)
    warnings.warn("warned")
    logging.basicConfig(level=logging.DEBUG)
    return f"{random.random():.3f} {numpy.random.rand():.3f} {torch.rand(1).item():.3f}"

def text(doc):
    return noise()

def results(doc, responses):
    return {"acc": len(noise())}

def load(**metadata):
    import datasets
    return {"test": datasets.Dataset.from_list([{"q": metadata["word"], "a": "b"}])}
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("q.jsonl", quiz(2))
    Path("noisy.py").write_text(NOISY)
    Path("base.yaml").write_text(json.dumps(file_task("q.jsonl", **QUIZ, task="base")))
    Path("code.yaml").write_text(
        "include: base.yaml\ntask: code\n"
        "doc_to_text: !function noisy.text\nprocess_results: !function noisy.results\n"
    )


@pytest.mark.parametrize(
    "content",
    [
        "include: code.yaml",
        "include: [code.yaml]\ndoc_to_text: q",
        "group: g\ntask: [code]",
    ],
)
def test_a_function_in_a_yaml_is_not_imported_without_trust(content):
    Path("t.yaml").write_text(content)
    said = refusal(task="t.yaml")
    assert "code.yaml:3: !function runs Python code" in said and ASKS_FOR_TRUST in said
    assert not Path("ran").exists()
    opened(task="t.yaml", trust_remote_code=True)
    assert Path("ran").exists()


def test_the_key_of_the_task_wins_over_that_of_the_model():
    assert ASKS_FOR_TRUST in refusal(task="code.yaml", trusted=True, trust_remote_code=False)
    assert len(opened(task="code.yaml", trusted=True).continuations) == 6


def test_a_yaml_may_include_the_code_of_the_harness():
    original = Path(lm_eval.utils.__file__).parent / "tasks/hellaswag/hellaswag.yaml"
    Path("t.yaml").write_text(f"include: {original}\ntask: mine\ntarget_delimiter: _")
    story = {"activity_label": "A", "ctx_a": "b", "ctx_b": "c", "endings": ["d", "e"], "label": 0}
    task = opened(task="t.yaml", path=write_jsonl("h.jsonl", [story]))
    assert pairs(task)[0] == ("A: b C", "_d")


def test_a_task_that_runs_what_the_model_writes_needs_trust_even_if_a_yaml_says_not():
    assert "unsafe_code" in refusal(task="humaneval")
    original = Path(lm_eval.utils.__file__).parent / "tasks/humaneval/humaneval.yaml"
    Path("t.yaml").write_text(f"include: {original}\nunsafe_code: false")
    assert "unsafe_code" in refusal(task="t.yaml")


@pytest.mark.parametrize(
    "line",
    [
        "use_prompt: 'promptsource:*'",
        "dataset_path: pandas",
        "metric_list: [{metric: rouge}]",
        "metric_list: [{metric: exact_match, hf_evaluate: true}]",
    ],
)
def test_other_ways_to_run_code_need_trust(line):
    Path("t.yaml").write_text(f"include: base.yaml\n{line}")
    assert ASKS_FOR_TRUST in refusal(task="t.yaml")


def test_a_metric_of_the_evaluate_library_is_used_with_trust(monkeypatch):
    def load(name):
        if name != "length":
            raise FileNotFoundError(name)
        return SimpleNamespace(compute=lambda references, predictions: {name: len(predictions[0])})

    def keys(name):
        entry = {"metric": name, "aggregation": "mean"}
        return {"path": "q.jsonl", **SUMS, "metric_list": [entry], "trusted": True}

    monkeypatch.setitem(sys.modules, "evaluate", SimpleNamespace(load=load))
    assert graded(opened(**keys("length")), texts=["a", "abcd"])["length"].value == 2.5
    assert 'the metric "lost" cannot be loaded' in refusal(**keys("lost"))


@pytest.mark.parametrize("key", ["metadata", "dataset_kwargs"])
def test_a_task_that_would_load_a_tokenizer_with_its_code_needs_trust(key):
    config = {"custom_dataset": print, "metadata": {}, key: {"tokenizer": "org/name"}}
    with pytest.raises(DataError, match=ASKS_FOR_TRUST):
        refuse_code_in_config(config)


def test_the_script_of_a_dataset_is_never_run():
    keys = {"dataset_path": "noisy.py", "dataset_kwargs": {"trust_remote_code": True}}
    assert "cannot be loaded" in refusal(**keys, test_split="test", **QUIZ)
    assert not Path("ran").exists()


def test_metadata_reaches_the_code_of_a_task():
    Path("t.yaml").write_text("custom_dataset: !function noisy.load\ntest_split: test")
    task = opened(task="t.yaml", trusted=True, metadata={"word": "hi"}, **SUMS)
    assert bytes(task.prompts[0].tokens.tolist()) == b"hi ="


@pytest.mark.parametrize(
    "key", ["doc_to_text", "doc_to_choice", "doc_to_target", "description", "gen_prefix"]
)
def test_a_template_cannot_reach_python(key):
    said = refusal(path="q.jsonl", **QUIZ | {key: "{{ q.__class__.__name__ }}"})
    assert "'__class__' of 'str' object is unsafe" in said


def process_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
        list(logging.root.handlers),
        [logging.getLogger(name).level for name in ("", "lm_eval", "datasets")],
        (sys.stdout, sys.stderr, lm_eval.utils.env),
    )


def test_opening_and_grading_are_silent_repeatable_and_leave_no_trace(
    capfd, caplog, recwarn, monkeypatch
):
    opened(task="base.yaml")
    assert not caplog.records
    monkeypatch.setattr(logging.root, "handlers", [])  # or `basicConfig` would do nothing
    before = process_state()
    task = opened(task="code.yaml", trusted=True)
    assert graded(task, [-1.0] * 6)["acc"].value == 17
    assert process_state() == before
    assert capfd.readouterr() == ("", "") and not recwarn.list
    random.random(), np.random.rand(), torch.rand(1)
    assert pairs(opened(task="code.yaml", trusted=True)) == pairs(task)


def test_other_threads_and_whoever_kept_the_stream_are_still_heard(capsys):
    with isolated():
        print("hidden")
        kept = sys.stdout
        thread = threading.Thread(target=print, args=("thread",))
        thread.start()
        thread.join()
    print("later", file=kept)
    assert capsys.readouterr().out == "thread\nlater\n"
