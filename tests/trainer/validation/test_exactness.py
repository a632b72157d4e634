"""Real scoring against the slow scorer."""

import copy
import math
import random

import pyarrow.parquet as pq
import pytest

from heldout.trainer import Recipe, Trainer
from tests.ranks import run_ranks
from tests.runs import changed, evaluate, records, tensors, texts, tiny, train, write_texts
from tests.trainer.validation.slow_scorer import expected, losses, save_llama

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return str(folder), save_llama(folder)


def pretrained(folder, saved, sets, seq_len=16, **validation):
    values = tiny(folder, counts=(), data={"seq_len": seq_len}, validation=validation)
    values["model"] = {"from_pretrained": saved[0]}
    values["validation"]["sets"] = {
        name: write_texts(folder / f"{name}.jsonl", documents) for name, documents in sets.items()
    }
    return values


def assert_fields(record, fields):
    assert {key: record[key] for key in fields} == pytest.approx(fields, abs=1e-5)
    assert record["perplexity"] == pytest.approx(math.exp(fields["loss"]), rel=1e-5)


def evaluate_each(recipes):
    return [evaluate(values) for values in recipes]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_target_is_scored_exactly_once_whatever_the_sizes(tmp_path, saved, ranks):
    rng, trials, recipes = random.Random(ranks), [], []
    for trial in range(8 // ranks):
        seq_len = rng.choice([1, 2, 5, 16, 33])
        sets = {
            f"set{index}": texts(
                rng.randint(1, 6), rng.random(), longest=rng.randint(1, 3 * seq_len)
            )
            for index in range(rng.randint(1, 3))
        }
        sets["edges"] = [
            "a" * length for length in (seq_len - 1, seq_len, 2 * seq_len - 1) if length
        ]
        sizes = {
            "eval_global_batch_size": rng.randint(1, 9),
            "eval_micro_batch_size": rng.choice([1, 2, 5, "auto"]),
        }
        trials.append((sets, seq_len))
        recipes.append(pretrained(tmp_path / str(trial), saved, sets, seq_len, **sizes))
    found = evaluate_each(recipes) if ranks == 1 else run_ranks(ranks, evaluate_each, recipes)[0]
    for (sets, seq_len), results in zip(trials, found, strict=True):
        assert list(results) == list(sets)
        for name, documents in sets.items():
            assert_fields(results[name], expected(saved[1], documents, seq_len))


@pytest.mark.parametrize("micro", [1, 2, 3])
def test_loss_weighs_targets_and_not_rows(tmp_path, saved, micro):
    documents = ["a", "bcdea"]
    short, long = (losses(saved[1], text, 6) for text in documents)
    values = pretrained(tmp_path, saved, {"s": documents}, 6, eval_micro_batch_size=micro)
    record = evaluate(values)["s"]
    assert (record["samples"], record["tokens"]) == (2, 8)
    assert record["loss"] == pytest.approx(sum(short + long) / 8, abs=1e-5)
    assert abs(record["loss"] - (sum(short) / 2 + sum(long) / 6) / 2) > 1e-3


@pytest.mark.parametrize(("count", "ranks"), [(5, 2), (3, 4)])
def test_set_that_does_not_divide_among_the_ranks_is_scored_once(tmp_path, saved, count, ranks):
    documents = [letter * 15 for letter in "abcde"[:count]]  # a row each
    values = pretrained(tmp_path, saved, {"s": documents}, eval_micro_batch_size=1)
    record = evaluate(values, ranks)["s"]
    assert record["samples"] == record["consumed_samples"] == count
    assert_fields(record, expected(saved[1], documents, 16))


def test_padding_is_no_target_but_the_closing_eos_is(tmp_path, saved):
    sets = {"five": ["abcd"], "three": ["ab"]}
    results = evaluate(pretrained(tmp_path, saved, sets, 128))
    assert [record["tokens"] for record in results.values()] == [5, 3]
    for name, documents in sets.items():
        assert_fields(results[name], expected(saved[1], documents, 128))


def test_every_round_covers_all_the_ranks_shards(tmp_path, saved):
    documents = ["a" * 15, "é" * 7 + "d"]
    values = pretrained(tmp_path, saved, {"s": documents}, eval_micro_batch_size=1)
    values = changed(values, optimizer={"lr": 0}, training={"train_iters": 3})
    train(values, ranks=2)
    rounds = records(values, "validation")
    assert [record["step"] for record in rounds] == [0, 2, 3]
    for record in rounds:
        assert_fields(record, expected(saved[1], documents, 16))


def test_a_documents_score_is_the_same_whatever_is_packed_before_it(tmp_path, saved):
    sets = {"alone": ["abc"], "after_one": ["eeeeee", "abc"], "after_two": ["dada", "é b c", "abc"]}
    values = pretrained(tmp_path, saved, sets, skip_train=True)
    assert {record["samples"] for record in train(values).values()} == {1}
    rows = pq.read_table(tmp_path / "run/documents/validation-step-00000000.parquet").to_pylist()
    assert len(rows) == 6
    for row in rows:
        alone = losses(saved[1], sets[row["set"]][row["line"] - 1], 16)
        assert row["file"] == str(tmp_path / f"{row['set']}.jsonl")
        assert (row["nats"], row["targets"]) == (pytest.approx(sum(alone), abs=1e-5), len(alone))


def test_deltas_stay_paired_after_a_resume_on_another_layout(tmp_path, saved):
    sets = {"many": texts(9, "many"), "one": ["abc abc"]}
    values = pretrained(tmp_path, saved, sets)
    values = changed(values, training={"exit_interval": 2})
    train(values)
    train(changed(values, parallelism={"tp": 2}, validation={"eval_micro_batch_size": 3}), ranks=2)
    assert [record["step"] for record in records(values, name="many")] == [0, 2, 4]
    for step in (2, 4):
        model = copy.deepcopy(saved[1])
        model.load_state_dict(
            {_hf_name(k, model): v for k, v in tensors(values, step=step).items()}
        )
        for record in (r for r in records(values, "validation") if r["step"] == step):
            assert_fields(record, expected(model, sets[record["set"]], 16, baseline=saved[1]))
            assert abs(record["delta"]) > 0.01
    rescored = Trainer(Recipe.model_validate(values)).evaluate()["many"]
    assert_fields(rescored, expected(model, sets["many"], 16, baseline=saved[1]))


def _hf_name(key, model):
    key = key.removeprefix("model.")
    return key if key in model.state_dict() else f"model.{key}"


def test_a_capped_round_pairs_only_the_documents_that_both_rounds_scored_whole(tmp_path, saved):
    documents = [letter * 15 for letter in "abcde"]  # a row each
    values = pretrained(tmp_path, saved, {"s": documents}, eval_iters=2, eval_global_batch_size=1)
    values = changed(values, optimizer={"lr": 0})
    train(values)
    rounds, seen = records(values, "validation"), []
    for record in rounds:
        path = tmp_path / f"run/documents/validation-step-{record['step']:08d}.parquet"
        scored = [documents[line - 1] for line in pq.read_table(path)["line"].to_pylist()]
        assert_fields(record, expected(saved[1], scored, 16))
        seen += scored
    assert len(seen) == 6 and set(seen) == set(documents)
    assert [record["paired_documents"] for record in rounds] == [2, 0, 1]
    assert [(r["delta"], r["delta_stderr"]) for r in rounds] == [(0, 0), (None, None), (0, None)]


def test_a_document_scored_in_part_counts_for_the_loss_alone(tmp_path, saved):
    text = "a" * 15 + "b" * 16  # two full windows
    values = pretrained(tmp_path, saved, {"s": [text]}, eval_iters=1, eval_global_batch_size=1)
    record, each = evaluate(values)["s"], losses(saved[1], text, 16)
    assert record["loss"] in [pytest.approx(sum(w) / 16, abs=1e-5) for w in (each[:16], each[16:])]
    assert (record["documents"], record["whole_documents"], record["tokens"]) == (1, 0, 16)
    assert record["bits_per_byte"] is record["stderr"] is None
