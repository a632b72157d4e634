"""When rounds run, what they count, and how that survives a resume."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from heldout.trainer import DataError, RunError
from heldout.trainer.loop import Loop
from tests.runs import changed, evaluate, records, state, tensors, texts, tiny, train, write_texts
from tests.trainer.validation.slow_scorer import save_llama

pytestmark = pytest.mark.slow


def steps(values, name, kind="validation"):
    return [record["step"] for record in records(values, kind, name)]


def counters(values):
    return state(values)["consumed_valid_samples_per_set"]


def test_rounds_follow_the_interval_from_its_start_and_end_the_run_once(tmp_path):
    values = tiny(tmp_path, training={"train_iters": 7}, validation={"start_eval_at_iter": 3})
    sets = values["validation"]["sets"]
    sets["b"] = {"path": sets["b"], "eval_interval": 7}
    values["validation"]["test"] = sets["a"]
    train(values)
    assert (steps(values, "a"), steps(values, "b")) == ([0, 4, 6, 7], [0, 7])
    [test] = records(values, "test")
    assert (test["step"], test["delta"]) == (7, None)
    assert test["loss"] == pytest.approx(records(values, name="a")[-1]["loss"], abs=1e-5)
    before = records(values)
    train(values)
    assert records(values) == before


def test_a_pause_adds_no_round_and_a_resume_no_baseline(tmp_path):
    values = tiny(tmp_path, training={"exit_interval": 3})
    values["validation"]["test"] = values["validation"]["sets"]["a"]
    train(values)
    assert (steps(values, "a"), steps(values, "test", "test")) == ([0, 2], [])
    train(values)
    assert (steps(values, "a"), steps(values, "test", "test")) == ([0, 2, 4], [4])


def test_a_run_shortened_to_its_checkpoint_still_ends_with_every_set_scored(tmp_path):
    values = tiny(tmp_path, training={"exit_interval": 2})
    sets = values["validation"]["sets"]
    sets["b"] = {"path": sets["b"], "eval_interval": 100}
    train(values)
    train(changed(values, training={"train_iters": 2}))
    assert steps(values, "a") == steps(values, "b") == [0, 2]


def test_a_fixed_window_gives_one_value_in_every_round_and_after_a_resume(tmp_path):
    window = {"eval_iters": 1, "eval_global_batch_size": 3, "eval_window": "fixed"}
    values = tiny(
        tmp_path,
        optimizer={"lr": 0},
        training={"train_iters": 3, "exit_interval": 2},
        validation={"eval_interval": 1, **window},
    )
    train(values)
    train(values)
    rounds = records(values, name="a")
    assert [record["consumed_samples"] for record in rounds] == [3, 6, 9, 12]
    assert len({(record["loss"], record["tokens"]) for record in rounds}) == 1
    assert rounds[0]["total_samples"] > 3


def test_each_set_goes_on_from_its_own_counter_in_any_order(tmp_path):
    capped = {"eval_iters": 2, "eval_global_batch_size": 2, "eval_at_step_zero": False}
    whole = tiny(tmp_path, (9,) * 5, validation=capped)
    values = changed(whole, run_dir=tmp_path / "paused", training={"exit_interval": 2})
    train(values)
    assert counters(values) == dict.fromkeys("abcde", 4)
    assert state(values)["consumed_valid_samples"] == 20
    train(changed(values, validation={"sets": dict(reversed(whole["validation"]["sets"].items()))}))
    train(whole)
    assert counters(values) == dict.fromkeys("abcde", 8)
    assert [r["set"] for r in records(values, "validation")] == list("abcdeedcba")
    for name in "abcde":
        ours, theirs = records(values, name=name)[-1], records(whole, name=name)[-1]
        assert ours["tokens"] == theirs["tokens"]
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5)


def test_a_new_or_changed_set_starts_afresh_and_a_removed_one_is_dropped(tmp_path, capsys):
    capped = {"eval_iters": 1, "eval_global_batch_size": 2, "eval_window": "fixed"}
    values = tiny(tmp_path, (9, 9, 9), validation=capped, training={"exit_interval": 2})
    train(values)
    sets = values["validation"]["sets"]
    write_texts(sets["b"], texts(9, seed="other"))
    sets["renamed"] = sets.pop("c")
    results = train(values)
    assert counters(values) == {"a": 6, "b": 2, "renamed": 2}
    assert results["b"]["delta"] is results["renamed"]["delta"] is None
    out = capsys.readouterr().out
    for warning in ("renamed: not in the checkpoint", "b: changed since", "c: no longer in"):
        assert out.count(f"warning: validation set {warning}") == 1


def test_a_restart_from_step_zero_gives_only_new_and_changed_sets_a_baseline(tmp_path, monkeypatch):
    values = tiny(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Loop, "train_step", lambda self: 1 / 0)
        train(values)
    [untouched] = records(values, name="a")
    sets = values["validation"]["sets"]
    sets["new"] = write_texts(sets["b"], texts(5, seed="other"))
    results = train(values)
    assert records(values, name="a")[0] == untouched
    for name in ("a", "b", "new"):
        first, _, last = records(values, name=name)
        assert first["documents"] == last["documents"]
        assert results[name]["delta"] == pytest.approx(last["loss"] - first["loss"])


def test_a_set_can_override_the_cap_either_way(tmp_path):
    values = tiny(tmp_path, (9, 9, 9), validation={"eval_iters": 1, "eval_global_batch_size": 2})
    sets = values["validation"]["sets"]
    sets["b"] = {"path": sets["b"], "eval_iters": None}
    sets["c"] = {"path": sets["c"], "eval_iters": 1000}
    results = evaluate(values)
    assert results["a"]["samples"] == 2
    for name in "bc":
        assert results[name]["samples"] == results[name]["total_samples"] > 2
        assert results[name]["documents"] == 9


@pytest.mark.parametrize("ranks", [1, 2])
def test_validation_never_changes_training(tmp_path, ranks):
    always = tiny(tmp_path, validation={"eval_interval": 1, "eval_micro_batch_size": 3})
    never = changed(always, run_dir=tmp_path / "never", validation=...)
    train(always, ranks)
    train(never, ranks)
    assert steps(always, "a") == [0, 1, 2, 3, 4] and not records(never, "validation")
    torch.testing.assert_close(tensors(always, ""), tensors(never, ""), rtol=0, atol=0)


def test_a_set_with_no_documents_is_refused_by_name_before_anything_is_logged(tmp_path):
    values = tiny(tmp_path)
    write_texts(values["validation"]["sets"]["b"], ["", None])
    with pytest.raises(DataError, match=r"validation\.sets\.b: no documents"):
        train(values)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_round_of_masked_targets_leaves_a_gap_in_that_set_alone(tmp_path, capsys):
    values = tiny(tmp_path, validation={"eval_global_batch_size": 1})
    chat = tmp_path / "chat.jsonl"
    chat.write_text(json.dumps({"prompt": "a" * 20, "completion": "bc"}))  # the reply is in row 2
    values["validation"]["sets"]["chat"] = {"path": str(chat), "eval_iters": 1}
    train(values)
    assert (steps(values, "chat"), steps(values, "a")) == ([2], [0, 2, 4])
    assert "chat has no result at step 4" in capsys.readouterr().out


def test_a_non_finite_loss_is_reported_for_the_set_that_has_it(tmp_path):
    save_llama(tmp_path / "llama")
    weights = load_file(tmp_path / "llama/model.safetensors")
    weights["model.embed_tokens.weight"][ord("z")] = math.nan
    save_file({k: v.clone() for k, v in weights.items()}, tmp_path / "new.safetensors")
    (tmp_path / "new.safetensors").replace(tmp_path / "llama/model.safetensors")
    values = tiny(tmp_path) | {"model": {"from_pretrained": str(tmp_path / "llama")}}
    write_texts(values["validation"]["sets"]["b"], ["a" * 15, "az"])
    results = evaluate(values)
    assert math.isnan(results["b"]["loss"]) and results["b"]["tokens"] == 19
    assert math.isfinite(results["a"]["loss"])


def suite(tmp_path, **validation):
    domains = {"news": texts(4, 1), "c++": texts(2, 2), "law": texts(3, 3)}
    rows = [{"text": text, "domain": d} for d, documents in domains.items() for text in documents]
    (tmp_path / "suite.jsonl").write_text("\n".join(map(json.dumps, rows[::2] + rows[1::2])))
    sets = {"suite": {"path": str(tmp_path / "suite.jsonl"), "split_by": "domain"}}
    return domains, tiny(tmp_path, validation={"sets": sets, **validation})


def test_split_by_scores_each_value_as_its_own_file_would_be(tmp_path):
    groups = {"all": ["suite/*"], "pooled": {"sets": ["suite/*"], "average": "micro"}}
    domains, values = suite(tmp_path, groups=groups)
    apart = {d: write_texts(tmp_path / f"{d}.jsonl", documents) for d, documents in domains.items()}
    apart["together"] = str(tmp_path / "suite.jsonl")
    alone = evaluate(changed(values, validation={"sets": apart, "groups": ...}))
    results = evaluate(values)
    assert list(results) == ["suite/c++", "suite/law", "suite/news", "all", "pooled"]
    for domain, documents in domains.items():
        assert results[f"suite/{domain}"]["documents"] == len(documents)
        assert results[f"suite/{domain}"]["loss"] == pytest.approx(alone[domain]["loss"], abs=1e-5)
    assert results["pooled"]["loss"] == pytest.approx(alone["together"]["loss"], abs=1e-5)
    macro = sum(alone[domain]["loss"] for domain in domains) / 3
    assert results["all"]["loss"] == pytest.approx(macro, abs=1e-5)


def test_split_by_is_refused_where_one_set_was_promised(tmp_path):
    with pytest.raises(RunError, match="split_by makes 3 sets"):
        evaluate(suite(tmp_path, multiple_validation_sets=False)[1])


def test_a_weight_on_a_set_is_ignored_with_a_warning(tmp_path, capsys):
    values = tiny(tmp_path, (3,))
    sets = values["validation"]["sets"]
    sets["weighted"] = {"path": sets["a"], "weight": 5}
    results = evaluate(values)
    assert list(results) == ["a", "weighted"]  # and no combined loss
    assert results["weighted"]["loss"] == pytest.approx(results["a"]["loss"], abs=1e-5)
    assert "validation.sets.weighted: weight is ignored" in capsys.readouterr().out


def test_skip_train_scores_and_logs_once_without_training_keys(tmp_path):
    values = tiny(tmp_path, training=..., data={"train": ...}, validation={"skip_train": True})
    values["validation"]["test"] = values["validation"]["sets"]["a"]
    for _ in range(2):
        assert list(train(values)) == ["a", "b", "test"]
        logged = [(record["kind"], record["step"]) for record in records(values)]
        assert logged == [("validation", 0), ("validation", 0), ("test", 0)]


def test_skip_train_scores_a_runs_checkpoint_and_leaves_it_resumable(tmp_path):
    values = tiny(tmp_path, training={"exit_interval": 3})
    train(values)
    results = train(changed(values, validation={"skip_train": True}))
    assert results["a"]["step"] == state(values)["step"] == 3
    assert results["a"]["delta"] == pytest.approx(evaluate(values)["a"]["delta"], abs=1e-9)
    train(values)
    assert steps(values, None, "train") == [1, 2, 3, 4]


def test_a_real_run_fills_tensorboard_and_writes_its_report(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    values = tiny(tmp_path, logging=..., training={"exit_interval": 2})
    train(values)
    train(values)
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    for tag, kind, name, field in (
        ("train/loss", "train", None, "loss"),
        ("validation/a/loss", "validation", "a", "loss"),
        ("validation/b/perplexity", "validation", "b", "perplexity"),
        ("validation/b/delta", "validation", "b", "delta"),
    ):
        logged = {record["step"]: record[field] for record in records(values, kind, name)}
        assert [point.step for point in events.Scalars(tag)] == list(logged)
        assert {p.step: p.value for p in events.Scalars(tag)} == pytest.approx(logged, rel=1e-6)
    page = Path(values["run_dir"], "report.html").read_text()
    assert f"−{-records(values, name='a')[-1]['delta']:.4f}" in page
    assert any(text in page for text in texts(7, seed="a") if len(text) > 10)
