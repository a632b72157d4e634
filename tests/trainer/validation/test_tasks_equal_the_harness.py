"""A whole job's answers and metrics, on each layout, against the harness on transformers."""

from unittest import mock

import pytest

from heldout.trainer.inference.inference import Inference
from heldout.trainer.validation.task_sets import TaskSet
from tests.ranks import run_ranks
from tests.runs import evaluate, records, train, write_texts
from tests.trainer.command import heldout
from tests.trainer.tasks.harness import file_task, quiz, run_harness, tiny_model, write_jsonl

pytestmark = pytest.mark.slow

SEQ_LEN = 56  # which cuts some of the questions
CHOICES = {
    "doc_to_text": "Q: {{q}}\nA:",
    "doc_to_choice": "{{options}}",
    "doc_to_target": "{{label}}",
    "num_fewshot": 2,
}
WRITING = {
    "doc_to_text": "Q: {{q}}\nA:",
    "doc_to_target": "{{a}}",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6},
}
TASKS = {"choices": CHOICES, "chat": CHOICES | {"apply_chat_template": True}, "writing": WRITING}


def by_the_harness(model, path, keys, **options):
    keys = dict(keys)
    options["apply_chat_template"] = keys.pop("apply_chat_template", False)
    return run_harness(model, file_task(path, **keys), seq_len=SEQ_LEN, **options)


def recipe(model, path):
    return {
        "model": {"from_pretrained": model},
        "data": {"seq_len": SEQ_LEN},
        "validation": {"tasks": {name: {"path": path, **keys} for name, keys in TASKS.items()}},
    }


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    model, path = tiny_model(folder / "model"), write_jsonl(folder / "quiz.jsonl", quiz(7))
    return recipe(model, path), {n: by_the_harness(model, path, k) for n, k in TASKS.items()}


def answered(values):
    """The records, the likelihood of every request, and the answers by set."""
    likelihoods, answers = [], {}
    ask, grade = Inference.likelihoods, TaskSet.score_of

    def asking(*arguments):
        likelihoods.extend(found := ask(*arguments))
        return found

    def grading(entry, result):
        answers[entry.name] = list(result.answers)
        return grade(entry, result)

    with (
        mock.patch.object(Inference, "likelihoods", asking),
        mock.patch.object(TaskSet, "score_of", grading),
    ):
        return evaluate(values), likelihoods, answers


@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (3, {}), (2, {"tp": 2}), (2, {"pp": 2})])
def test_each_request_and_each_metric_equals_the_harnesss(reference, ranks, layout):
    values, theirs = reference
    values = values | {"parallelism": layout}
    results, likelihoods, answers = (
        answered(values) if ranks == 1 else run_ranks(ranks, answered, values)[0]
    )
    expected = [each for name in TASKS for each in theirs[name].likelihoods]
    assert len(expected) == 2 * 7 * 3
    assert [each[0] for each in likelihoods] == pytest.approx([e[0] for e in expected], abs=1e-4)
    assert [each[1] for each in likelihoods] == [each[1] for each in expected]
    assert answers["writing/exact_match"] == theirs["writing"].texts
    assert results["chat/acc"]["cut_documents"] > 0
    assert {name: (r["value"], r["stderr"]) for name, r in results.items()} == {
        f"{name}/{metric}": (value, result.stderrs[metric])
        for name, result in theirs.items()
        for metric, value in result.metrics.items()
    }


def test_a_run_is_prompted_as_its_base_was_although_its_export_adds_bos(tmp_path):
    model, path = tiny_model(tmp_path / "model"), write_jsonl(tmp_path / "quiz.jsonl", quiz(7))
    keys = {"output_type": "loglikelihood", "doc_to_text": "{{q}}", "doc_to_target": " {{a}}"}
    keys["metric_list"] = [{"metric": "perplexity"}]
    values = recipe(model, path) | {
        "run_dir": str(tmp_path / "run"),
        "data": {"seq_len": SEQ_LEN, "train": write_texts(tmp_path / "t.jsonl", ["the cat sat"])},
        "training": {"train_iters": 1, "global_batch_size": 1},
        "validation": {"eval_at_step_zero": True, "tasks": {"quiz": {"path": path, **keys}}},
    }
    train(values)
    assert heldout("export", values["run_dir"], tmp_path / "out") == 0
    before, after = (record["value"] for record in records(values, "task"))
    base = by_the_harness(model, path, keys)
    tuned = by_the_harness(tmp_path / "out", path, keys, model_args={"add_bos_token": False})
    assert before == pytest.approx(base.metrics["perplexity"], rel=1e-4)
    assert after == pytest.approx(tuned.metrics["perplexity"], rel=1e-4)
    assert evaluate(values)["quiz/perplexity"]["value"] == after

    export = evaluate(
        values | {"run_dir": None, "model": {"from_pretrained": str(tmp_path / "out")}}
    )
    as_it_is = by_the_harness(tmp_path / "out", path, keys).metrics["perplexity"]
    assert export["quiz/perplexity"]["value"] == pytest.approx(as_it_is, rel=1e-4)
    assert as_it_is != pytest.approx(after, rel=1e-3)
