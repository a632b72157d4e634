"""Grades and fingerprints, against values worked out by hand."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.trainer.tasks.harness import file_task, quiz, write_jsonl
from tests.trainer.tasks.opened import BOS, EOS, QUIZ, SUMS, bytes_with, graded, opened

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
SHORT_OR_LONG = [{"q": "?", "options": ["a", "long"], "label": label} for label in (0, 1, 1)]
STRIP = [{"function": "remove_whitespace"}, {"function": "take_first"}]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def file(records, name="q.jsonl"):
    return write_jsonl(name, records)


def test_each_metric_has_its_own_choices_and_a_round_does_not_affect_the_next():
    task = opened(path=file(SHORT_OR_LONG), **QUIZ)
    first = graded(task, [-1, -2, -1, -2, -3, -2])
    assert graded(task, [0, -9] * 3)["acc"].per_question.tolist() == [1, 0, 0]
    acc, norm = first["acc"], first["acc_norm"]
    assert (acc.answers, acc.per_question.tolist()) == (["a", "a", "long"], [1, 0, 1])
    assert (norm.answers, norm.per_question.tolist()) == (["long"] * 3, [0, 1, 1])
    assert (acc.value, acc.stderr) == pytest.approx((2 / 3, 1 / 3))


def test_metrics_are_in_the_order_of_metric_list_and_one_question_has_no_stderr():
    task = opened(path=file(SHORT_OR_LONG), **QUIZ, metric_list=["acc_norm", "f1", "acc"], limit=1)
    assert [(m.name, m.is_mean) for m in task.metrics] == [
        ("acc_norm", True),
        ("f1", False),
        ("acc", True),
    ]
    assert task.watched == "acc_norm"
    assert [grade.stderr for grade in graded(task, [-1, -2]).values()] == [None] * 3


def test_an_answer_is_cut_at_its_stop_text_and_compared_exactly_unless_filtered():
    keys = {"path": file([{"q": "1+1", "a": 2}] * 3), **SUMS}
    texts = ["2\n3", " 2", "22"]
    grade = graded(opened(**keys), texts=texts)["exact_match"]
    assert (grade.answers, grade.per_question.tolist()) == (["2", " 2", "22"], [1, 0, 0])
    stripped = opened(**keys, filter_list=[{"name": "bare", "filter": STRIP}])
    assert graded(stripped, texts=texts)["exact_match,bare"].per_question.tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("think_end", "tokens"),
    [
        ("</t>", [*b"a</t>b</t> 2", EOS]),
        ("<|bos|>", [*b"a", BOS, *b"b", BOS, *b" 2"]),
        (33, list(b"a! 2")),
        (None, [BOS, *b"2", EOS]),
    ],
)
def test_reasoning_and_special_tokens_are_not_graded(think_end, tokens):
    task = opened(path=file([{"q": "1+1", "a": 2}]), **SUMS, think_end_token=think_end)
    assert task.grade([], [tokens])["exact_match"].answers == ["2"]


@pytest.mark.parametrize("order", [1, -1])
def test_some_questions_may_have_several_right_answers(order):
    records = [{"q": "x", "a": "ab"}, {"q": "y", "a": ["c", 4]}][::order]
    task = opened(path=file(records), **SUMS)
    assert graded(task, texts=["ab", "4"][::order])["exact_match"].value == 1
    assert graded(task, texts=["a", "d"][::order])["exact_match"].value == 0


def test_a_written_answer_may_be_one_of_the_choices():
    keys = QUIZ | {"output_type": "generate_until", "generation_kwargs": {"max_gen_toks": 8}}
    grades = graded(opened(path=file(SHORT_OR_LONG), **keys), texts=["a", "a", "long"])
    assert grades["exact_match"].per_question.tolist() == [1, 0, 1]


def test_sampled_answers_can_be_put_to_a_vote():
    vote = [{"function": "majority_vote"}, {"function": "take_first"}]
    keys = SUMS | {"generation_kwargs": {"temperature": 1}, "repeats": 3}
    path = file([{"q": "x", "a": 2}, {"q": "y", "a": 3}])
    task = opened(path=path, **keys, filter_list=[{"name": "vote", "filter": vote}])
    assert graded(task, texts="122344")["exact_match,vote"].answers == ["2", "4"]


def test_a_perplexity_that_overflows_is_infinite():
    keys = {"output_type": "loglikelihood_rolling", "doc_to_target": "q"}
    grades = graded(opened(path=file([{"q": "a" * 400}]), **keys), [-800.0])
    assert grades["word_perplexity"].value == math.inf
    assert grades["bits_per_byte"].value == pytest.approx(2 / math.log(2))


def test_an_even_group_weighs_the_questions_of_a_small_task_more():
    for name, count in (("one", 1), ("three", 3)):
        keys = file_task(file(SHORT_OR_LONG[:count], f"{name}.jsonl"), **QUIZ, task=name)
        Path(f"{name}.yaml").write_text(json.dumps(keys))
    Path("g.yaml").write_text(
        "group: g\ntask: [one, three]\naggregate_metric_list: [{metric: acc, weight_by_size: no}]"
    )
    grade = graded(opened(task="g.yaml"), [-1, -2] * 4)["acc"]
    assert grade.value == pytest.approx((1 + 1 / 3) / 2)
    assert grade.per_question == pytest.approx([2, 2 / 3, 0, 0])


def test_a_long_question_is_shown_by_its_two_ends():
    task = opened(path=file([{"q": f"start{'x' * 900}end", "a": 1}]), **SUMS)
    (question,) = task.metrics[0].questions
    assert len(question.excerpt) == 400 and question.was_cut
    assert question.excerpt.startswith("start") and question.excerpt.endswith("end =")


def fingerprint(records=None, prompting=None, name="q.jsonl", **keys):
    task = opened(prompting or bytes_with(), path=file(records or quiz(3), name), **keys)
    return task.metrics[0].fingerprint


def test_a_fingerprint_changes_with_the_questions_the_tokens_and_the_grading():
    first, *rest = quiz(3)
    kwargs = SUMS["generation_kwargs"]
    found = [
        fingerprint(**QUIZ),
        fingerprint([first | {"label": 1}, *rest], **QUIZ),
        fingerprint([first | {"q": "Other?"}, *rest], **QUIZ),
        fingerprint([*rest, first], **QUIZ),
        fingerprint(prompting=bytes_with(adds_bos=True), **QUIZ),
        fingerprint(prompting=bytes_with(seq_len=20), **QUIZ),
        fingerprint(**QUIZ, limit=2),
        fingerprint(**QUIZ, num_fewshot=1),
        fingerprint(**QUIZ, metric_list=["acc_norm"]),
        fingerprint(**QUIZ, metric_list=[{"metric": "acc", "aggregation": "median"}]),
        fingerprint(**SUMS),
        fingerprint([first | {"a": "other"}, *rest], **SUMS),
        fingerprint(**SUMS | {"generation_kwargs": kwargs | {"until": ["."]}}),
        fingerprint(**SUMS | {"generation_kwargs": kwargs | {"max_gen_toks": 15}}),
        fingerprint(**SUMS, think_end_token="</t>"),
        fingerprint(**SUMS, metric_list=[{"metric": "exact_match", "ignore_case": True}]),
        fingerprint(**SUMS, filter_list=[{"name": "none", "filter": STRIP}]),
    ]
    assert len(set(found)) == len(found)


def test_a_fingerprint_ignores_what_cannot_change_the_result():
    same = fingerprint(**QUIZ)
    assert fingerprint([record | {"id": 1} for record in quiz(3)], name="b.json", **QUIZ) == same
    assert fingerprint(prompting=bytes_with(seq_len=400, seed=5), **QUIZ) == same
    assert fingerprint(**QUIZ, metric_list=["acc", "mcc"], metric="mcc", limit=100) == same


def test_the_fingerprint_of_own_code_follows_its_text_but_not_its_process_or_folder():
    code = "def helper(): return {}\ndef results(doc, responses): return dict(acc=helper())"
    for folder, value in (("a", 1), ("b", 1), ("c", 0)):
        Path(folder).mkdir()
        Path(folder, "code.py").write_text(code.format(value))
        Path(folder, "t.yaml").write_text(
            "doc_to_text: q\ndoc_to_target: a\nprocess_results: !function code.results\n"
            "metric_list: [{metric: acc, x: 1, y: 2, z: 3}]"
        )
    script = (
        "from tests.trainer.tasks.opened import opened\n"
        "print(opened(task='b/t.yaml', path='q.jsonl', trusted=True).metrics[0].fingerprint)"
    )
    here, edited = (fingerprint(task=f"{folder}/t.yaml", trusted=True) for folder in "ac")
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": "7"}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == here + "\n"
    )
    assert edited != here
