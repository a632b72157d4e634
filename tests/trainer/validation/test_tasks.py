"""Tasks and sample prompts in a run: their records, their baselines, and the run left as it was."""

import math
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from heldout.trainer import Recipe, RunError, Trainer
from heldout.trainer.engine.engine import Engine
from heldout.trainer.validation.documents import RunDocuments
from heldout.trainer.validation.sample_sets import SampleEvaluator
from tests.quizzes import (
    PROMPTS,
    correct,
    echo,
    greedy,
    model_at,
    questions,
    quiz,
    with_tasks,
    write_rows,
)
from tests.ranks import try_ranks
from tests.runs import assert_same_run, changed, evaluate, records, state, tensors, train

pytestmark = pytest.mark.slow

KEPT = {"keep_every": 4}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    values = with_tasks(tmp_path_factory.mktemp("tasks"), checkpoint=KEPT)
    train(values)
    return values


def elsewhere(run, folder, **changes):
    return changed(run, run_dir=folder / "run", **changes)


def test_a_metric_and_its_paired_change_are_those_of_the_exported_models(run):
    path = run["validation"]["tasks"]["rising"]["path"]
    before, after = (correct(model_at(run, step), path) for step in (0, 4))
    first, _, last = records(run, "task", "rising/acc")
    assert after.mean() > before.mean()
    assert (first["value"], first["delta"]) == (pytest.approx(before.mean()), 0)
    assert last["value"] == pytest.approx(after.mean())
    assert last["stderr"] == pytest.approx(after.std(ddof=1) / math.sqrt(23))
    assert last["delta"] == pytest.approx((after - before).mean())
    assert last["delta_stderr"] == pytest.approx((after - before).std(ddof=1) / math.sqrt(23))
    assert (last["documents"], last["paired_documents"], last["consumed_samples"]) == (23, 23, 69)

    stored = RunDocuments(Path(run["run_dir"])).read("validation", 4)["rising/acc"]
    assert stored.scores.nats.tolist() == after.tolist()
    assert (set(stored.files), stored.lines) == ({path}, list(range(1, 24)))


def test_samples_are_the_greedy_text_beside_the_baselines(run):
    models = {step: model_at(run, step) for step in (0, 4)}
    for number, prompt in enumerate(PROMPTS, 1):
        found = records(run, "sample", f"samples/{number}")
        assert [(r["step"], r["prompt"]) for r in found] == [(step, prompt) for step in (0, 2, 4)]
        assert found[-1]["text"] == greedy(models[4], prompt, 6)
        assert found[-1]["baseline_text"] == found[0]["text"] == greedy(models[0], prompt, 6)


def test_tasks_and_samples_change_nothing_in_training(run, tmp_path):
    without = elsewhere(run, tmp_path, validation={"tasks": ..., "samples": ...})
    train(without)
    torch.testing.assert_close(tensors(run), tensors(without), rtol=0, atol=0)


@pytest.mark.parametrize(("ranks", "layout"), [(3, {}), (4, {"tp": 2, "pp": 2})])
def test_every_layout_gives_the_same_records_and_trains_the_same_weights(
    run, tmp_path, ranks, layout
):
    values = elsewhere(run, tmp_path, parallelism=layout)
    train(values, ranks)
    assert_same_run(values, run, tolerance=1e-5)
    without = elsewhere(values, tmp_path / "without", validation={"tasks": ..., "samples": ...})
    train(without, ranks)
    torch.testing.assert_close(tensors(values), tensors(without), rtol=0, atol=0)


def test_a_round_that_a_stop_cuts_short_is_finished_by_the_resume(run, tmp_path, monkeypatch):
    values, score = elsewhere(run, tmp_path), SampleEvaluator.score
    calls = iter([score, lambda *arguments: {}])
    with monkeypatch.context() as patch:  # the samples of step 2 are not reached
        patch.setattr(SampleEvaluator, "score", lambda *arguments: next(calls)(*arguments))
        train(changed(values, training={"exit_interval": 2}))
    assert not state(values)["round_finished"]
    train(values)
    assert_same_run(values, run)


def test_a_task_and_samples_added_on_a_resume_get_their_baseline(run, tmp_path):
    values = elsewhere(run, tmp_path, checkpoint={"keep_every": ...})
    train(changed(values, validation={"tasks": ..., "samples": ...}, training={"exit_interval": 3}))
    results = train(values)
    for name, field in (("rising/acc", "delta"), ("samples/1", "baseline_text")):
        assert results[name][field] == records(run, name=name)[-1][field]


def test_a_second_stage_pairs_its_task_with_the_first_stages_baseline(run, tmp_path):
    values = elsewhere(
        run,
        tmp_path,
        model=...,
        checkpoint={"finetune_from": run["run_dir"]},
        validation={"baseline_from": run["run_dir"]},
    )
    train(values)
    began, ended = records(values, name="rising/acc")[0], records(run, name="rising/acc")[-1]
    assert (began["value"], began["delta"]) == (ended["value"], ended["delta"])


def test_eval_gives_a_checkpoints_records_again(run):
    results = evaluate(changed(run, validation={"sets": ...}))
    last = {record["set"]: record for record in records(run) if record["kind"] != "train"}
    assert results.keys() == last.keys() - {"a"}
    for name, record in results.items():
        for key in record.keys() - {"seconds", "consumed_samples"}:
            assert record[key] == last[name][key], (name, key)


def test_a_task_does_not_make_a_small_sets_micro_batch_larger(run):
    def plans(values):
        with mock.patch.object(Engine, "score", autospec=True, side_effect=Engine.score) as score:
            evaluate(changed(values, validation={"eval_micro_batch_size": 8}))
        return [call.args[2].micro_batch_size for call in score.call_args_list]

    alone = plans(changed(run, validation={"tasks": ..., "samples": ...}))
    assert plans(run) == alone == [records(run, name="a")[0]["samples"]]


def test_a_task_keeps_to_its_own_interval_and_ignores_eval_iters(tmp_path):
    tasks = {"rising": quiz(tmp_path, "rising", eval_interval=3, limit=10)}
    values = with_tasks(tmp_path, tasks, validation={"eval_iters": 1, "eval_global_batch_size": 2})
    train(values)
    found = records(values, name="rising/acc")
    assert [(r["step"], r["documents"]) for r in found] == [(0, 10), (3, 10), (4, 10)]


def test_a_metric_that_is_no_mean_has_a_change_but_no_paired_interval(tmp_path):
    keys = {"output_type": "loglikelihood", "metric_list": ["perplexity"]}
    task = {k: v for k, v in echo(tmp_path, **keys).items() if k != "generation_kwargs"}
    values = with_tasks(tmp_path, {"echo": task}, validation={"groups": {"all": ["echo"]}})
    group = train(values)["all"]
    first, *_, last = records(values, name="echo/perplexity")
    assert last["delta"] == pytest.approx(last["value"] - first["value"])
    assert last["delta"] < 0
    assert (last["delta_stderr"], last["delta_low"], last["paired_documents"]) == (None, None, 0)
    assert not last["higher_is_better"]
    assert "no paired interval" in last["note"]
    assert group["note"] == last["note"]


def test_unfinished_answers_are_warned_of_once_and_kept_as_they_were_written(tmp_path, capfd):
    first_letter = [{"function": "regex", "regex_pattern": "([a-e])"}, {"function": "take_first"}]
    task = echo(tmp_path, filter_list=[{"name": "letter", "filter": first_letter}])
    values = with_tasks(tmp_path, {"echo": task}, checkpoint=KEPT)
    train(values)
    assert capfd.readouterr().out.count("echo: 5 of 5 answers were still going") == 1
    stored = RunDocuments(Path(values["run_dir"])).read("validation", 4)["echo/exact_match,letter"]
    assert stored.written[0] == greedy(model_at(values, 4), "a =", 5) != stored.answers[0]


def test_questions_longer_than_seq_len_are_cut_and_counted(tmp_path, capfd):
    rows = questions(5, rising=True)
    rows[1]["q"] = rows[3]["q"] = "abcde" * 20
    task = quiz(tmp_path, "rising") | {"path": write_rows(tmp_path / "long.jsonl", rows)}
    record = evaluate(with_tasks(tmp_path, {"long": task}))["long/acc"]
    assert (record["documents"], record["cut_documents"]) == (5, 2)
    assert "validation.tasks.long: 2 of 5 questions do not fit" in capfd.readouterr().out


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(259, 259)

    def forward(self, tokens):
        return self.table(tokens)


def test_your_own_module_answers_tasks_and_samples(tmp_path):
    torch.manual_seed(0)
    values, model = with_tasks(tmp_path, model=...), Bigram()
    results = Trainer(Recipe.model_validate(values), model=model).evaluate()
    table = model.table.weight.detach().log_softmax(-1).numpy()

    def likelihood(option):
        ids = list(f"? {option}".encode())
        return table[ids[:-1], ids[1:]].sum()

    rows = questions(23, rising=True, seed="rising")
    right = [np.argmax(list(map(likelihood, row["options"]))) == row["label"] for row in rows]
    assert results["rising/acc"]["value"] == pytest.approx(np.mean(right))
    ids = [ord("c")]
    for _ in range(6):
        ids.append(int(table[ids[-1]].argmax()))
    assert results["samples/1"]["text"] == bytes(ids[1:]).decode(errors="replace")


def test_a_model_that_gives_nan_has_no_accuracy_and_is_never_the_best(tmp_path):
    model = Bigram()
    model.table.weight.data.fill_(math.nan)
    values = with_tasks(tmp_path, {"rising": quiz(tmp_path, "rising")}, model=...)
    values = changed(values, validation={"skip_train": True}, checkpoint={"keep_best": "rising"})
    trainer = Trainer(Recipe.model_validate(values), model=model)
    assert math.isnan(trainer.train()["rising/acc"]["value"])
    assert trainer.state.best is None


def _train_on_own_questions(values):
    task = values["validation"]["tasks"]["rising"]
    task["limit"] = 5 + torch.distributed.get_rank()
    train(values)


def test_ranks_that_disagree_on_a_task_all_say_so(tmp_path):
    outcomes = try_ranks(2, _train_on_own_questions, with_tasks(tmp_path), deadline=120)
    assert all(isinstance(outcome.error, RunError) for outcome in outcomes)
    (message,) = {str(outcome.error) for outcome in outcomes}
    assert "rising/acc" in message
