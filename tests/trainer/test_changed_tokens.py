"""A run whose tokens change on disk ends as if they had not, or stops and names the file."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist

from heldout.trainer import DataError, RunError
from heldout.trainer.training.step import Stepper
from tests.data.tokens.cache.test_damage import cached_files, damage, token_file
from tests.ranks import run_ranks, try_ranks
from tests.runs import assert_same_run, changed, curves, texts, tiny, train, write_texts
from tests.trainer.saving.events import said

pytestmark = pytest.mark.slow

STEPS = {"train_iters": 8}


def _train_and_damage(values, paths, kind):
    step = Stepper.step

    def then_damage(stepper, state):
        records = step(stepper, state)
        if state.step == 2 and not int(os.environ.get("RANK", 0)):
            for path in paths or [p for p in cached_files() if p.name == "tokens.bin"]:
                damage(Path(path), kind)
        if state.step == 2 and dist.is_initialized():
            dist.barrier()
        return records

    with patch.object(Stepper, "step", then_damage):
        train(values)


def test_a_cache_half_zeroed_between_resumes_is_rebuilt(tmp_path, capfd):
    train(expected := tiny(tmp_path, run_dir=tmp_path / "whole"))
    train(values := tiny(tmp_path, training={"exit_interval": 2}))
    for path in cached_files():
        if path.name == "tokens.bin":
            damage(path, "half zeroed")
    capfd.readouterr()
    train(values)
    assert_same_run(values, expected)
    assert said(capfd).count("the token cache is damaged") == 3


def test_ranks_that_meet_the_same_damage_in_mid_run_end_bit_identical(tmp_path):
    train(expected := tiny(tmp_path, run_dir=tmp_path / "whole", training=STEPS), ranks=2)
    run_ranks(2, _train_and_damage, values := tiny(tmp_path, training=STEPS), [], "cut short")
    assert_same_run(values, expected)


def on_token_files(folder, **changes):
    paths = [str(token_file(folder / f"{k}.bin", texts(20, seed=k))) for k in range(2)]
    data = {"train": {"path": paths, "dtype": "uint16"}}
    return tiny(
        folder, data=data, training=STEPS, checkpoint={"save_interval": 2}, **changes
    ), paths


@pytest.mark.parametrize("kind", ["all zeroed", "cut short"])
def test_a_token_file_that_changes_in_mid_run_stops_it_until_it_is_restored(tmp_path, kind):
    values, (_, path) = on_token_files(tmp_path)
    train(expected := changed(values, run_dir=tmp_path / "whole"))
    whole = Path(path).read_bytes()
    with pytest.raises(DataError, match=f"^data.train: {path} has changed since it was prepared"):
        _train_and_damage(values, [path], kind)
    assert curves(values) == curves(expected)[: len(curves(values))]

    token_file(Path(path), texts(20, seed="other"))
    with pytest.raises(RunError, match=rf"has changed since the checkpoint \(in {path}\)"):
        train(values)
    Path(path).write_bytes(whole)
    train(values)
    assert_same_run(values, expected)


def test_a_changed_token_file_ends_every_rank(tmp_path):
    values, paths = on_token_files(tmp_path)
    outcomes = try_ranks(2, _train_and_damage, values, paths, "cut short", deadline=90)
    assert all(outcome.exit_code == 1 for outcome in outcomes)
    assert any("bin has changed since it was prepared" in str(o.error) for o in outcomes)


def test_a_refused_resume_names_the_text_file_that_changed_or_counts_the_lost(tmp_path):
    (folder := tmp_path / "text").mkdir()
    paths = [write_texts(folder / f"{k}.jsonl", texts(9, seed=k)) for k in range(5)]
    train(values := tiny(tmp_path, data={"train": str(folder)}, training={"exit_interval": 2}))
    write_texts(paths[3], ["other"])
    with pytest.raises(RunError, match=rf"since the checkpoint \(in {paths[3]}\)"):
        train(values)
    Path(paths[3]).unlink()
    with pytest.raises(RunError, match=r"since the checkpoint \(it has lost 1 file"):
        train(values)
