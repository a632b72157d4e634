"""What may change when a run is resumed, and starting a new run from its weights."""

import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from heldout.trainer import RunError, TrainState
from tests.ranks import try_ranks
from tests.runs import changed, records, state, tensors, texts, tiny, train, write_texts
from tests.trainer.saving.events import before_step, said

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    values = tiny(tmp_path_factory.mktemp("halfway"))
    train(changed(values, training={"exit_interval": 2}))
    return values


@pytest.fixture
def values(halfway, tmp_path):
    return changed(halfway, run_dir=shutil.copytree(halfway["run_dir"], tmp_path / "run"))


def assert_refused(values, key, **changes):
    files = [Path(values["run_dir"], name) for name in ("recipe.yaml", "metrics.jsonl")]
    before = [path.read_bytes() for path in files]
    with pytest.raises(RunError, match=rf"its past: .*{re.escape(key)}\S* \(was .*finetune_from"):
        train(changed(values, **changes))
    assert [path.read_bytes() for path in files] == before


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("seed", {"seed": 1}),
        ("data.seq_len", {"data": {"seq_len": 8}}),
        ("model", {"model": {"hidden_size": 32}}),
        ("model", {"model": {"num_attention_heads": 2, "num_key_value_heads": 1}}),  # same shapes
    ],
)
def test_a_change_to_the_past_is_refused_with_the_way_forward(values, key, changes):
    assert_refused(values, key, **changes)


def test_other_training_data_is_refused_but_the_same_data_may_move(values, tmp_path):
    other = write_texts(tmp_path / "other.jsonl", texts(41))
    with pytest.raises(
        RunError, match=r"data.train has changed .* 16 of its samples.*finetune_from"
    ):
        train(changed(values, data={"train": other}))
    train(changed(values, data={"train": write_texts(tmp_path / "moved.jsonl", texts(40))}))
    assert state(values)["step"] == 4


def test_a_global_batch_that_would_follow_the_rank_count_is_refused(tmp_path):
    sizes = {"global_batch_size": ..., "micro_batch_size": 2, "exit_interval": 2}
    values = tiny(tmp_path, training=sizes)
    train(values)
    for outcome in try_ranks(2, train, values, deadline=60):
        assert "set training.global_batch_size: 2" in str(outcome.error)


def test_other_changes_are_shown(values, capsys):
    train(changed(values, optimizer={"lr": 0.005}))
    assert "optimizer.lr, from 0.01 to 0.005" in said(capsys)


@pytest.mark.parametrize(("schedule", "warned"), [("cosine", True), ("constant", False)])
def test_a_longer_run_is_fine_and_warns_if_the_rates_change(values, capsys, schedule, warned):
    train(changed(values, training={"train_iters": 5}, optimizer={"schedule": schedule}))
    assert state(values)["step"] == 5
    assert ("curve changes from step 3" in said(capsys)) == warned


def test_a_run_cannot_be_made_shorter_than_it_already_is(values):
    with pytest.raises(RunError, match="already at step 2"):
        train(changed(values, training={"train_iters": 1}))


def test_a_second_job_on_a_live_run_is_refused_on_every_rank(values):
    outcomes = []
    with before_step(3, lambda _: outcomes.extend(try_ranks(2, train, values, deadline=60))):
        train(values)
    assert ["is in use by process" in str(outcome.error) for outcome in outcomes] == [True, True]
    assert [record["step"] for record in records(values, "train")] == [1, 2, 3, 4]


def test_a_newer_state_format_is_refused():
    with pytest.raises(RunError, match=r"format 2.*upgrade heldout"):
        TrainState.from_json({"format_version": 2})


@pytest.mark.parametrize("ranks", [1, 2])
def test_fine_tuning_takes_only_the_weights_and_gets_its_own_baseline(halfway, tmp_path, ranks):
    values = changed(
        halfway,
        run_dir=tmp_path,
        model=...,
        seed=5,
        data={"tokenizer": ...},
        training={"exit_interval": 2},
        checkpoint={"finetune_from": halfway["run_dir"]},
    )
    train(values, ranks)
    torch.testing.assert_close(tensors(values, step=0), tensors(halfway), rtol=0, atol=0)
    assert not any(moment.any() for moment in tensors(values, "optimizer.", step=0).values())
    baseline, parent = records(values, name="a")[0], records(halfway, name="a")[-1]
    assert (baseline["step"], baseline["consumed_samples"]) == (0, baseline["samples"])
    assert baseline["loss"] == pytest.approx(parent["loss"], abs=1e-5)

    train(changed(values, checkpoint={"finetune_from": str(tmp_path / "deleted-since")}))
    assert (state(values)["step"], state(values)["consumed_train_samples"]) == (4, 32)


def test_fine_tuning_another_models_weights_is_refused(halfway, tmp_path):
    start = {"finetune_from": halfway["run_dir"]}
    with pytest.raises(RunError, match=r"another model: .*was 16, now 32"):
        train(changed(halfway, run_dir=tmp_path, model={"hidden_size": 32}, checkpoint=start))


def test_another_tokenizer_is_refused(values, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "?": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    assert_refused(values, "data.tokenizer", data={"tokenizer": str(tmp_path)})


def test_other_starting_weights_are_not_taken_for_applied(values, tmp_path, capsys):
    train(changed(values, checkpoint={"finetune_from": str(tmp_path / "other")}))
    assert "A resume keeps its own weights" in said(capsys)


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_baseline_is_named_and_a_missing_one_is_scored_again(values, damage):
    path = Path(values["run_dir"], "documents/validation-step-00000000.parquet")
    nats = pq.ParquetFile(path).metadata.row_group(0).column(3)
    content = bytearray(path.read_bytes())
    content[nats.data_page_offset - 4] ^= 1  # among the values, in the page before
    path.write_bytes(content if damage == "flipped" else content[:100])
    with pytest.raises(RunError, match=r"step-00000000\.parquet cannot be read"):
        train(values)
    path.unlink()
    result, first = train(values)["a"], records(values, "validation", "a")[0]
    assert result["delta"] == pytest.approx(result["loss"] - first["loss"], abs=1e-6)
