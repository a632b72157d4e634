"""Whatever a user puts in `checkpoints`, or changes there, outlives pruning and saving again."""

import os
import shutil

import pytest
import torch

from heldout.checkpointing import rescue
from heldout.checkpointing.checkpoint import open_checkpoint
from heldout.checkpointing.errors import CheckpointError
from heldout.checkpointing.manifest import read_digest
from tests.checkpointing.saving import check, flip_bit, make_store, names, save


@pytest.fixture
def store(tmp_path):
    store = make_store(tmp_path / "checkpoints", keep_last=1)
    save(store, 10)
    return store


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


@pytest.mark.parametrize("next_step", [10, 20])
def test_added_and_edited_files_are_moved_out_before_a_checkpoint_goes(
    store, tmp_path, caplog, next_step
):
    old = store.root / "step-00000010"
    (old / "hf").mkdir()
    (tmp_path / "elsewhere").write_text("linked")
    (old / "link").symlink_to(tmp_path / "elsewhere")
    mine = {"notes.md": "good", "hf/config.json": "[]", "tokenizer/extra.txt": "more"}
    mine["recipe.yaml"] = "seed: 1\n"  # as long as what was saved
    for name, text in mine.items():
        (old / name).write_text(text)
    os.utime(old / "recipe.yaml", (0, 0))  # as a copy that keeps its date would be
    save(store, next_step, "second")
    assert set(names(store.root)) == {f"step-{next_step:08d}", "step-00000010.rescued"}
    assert contents(old.with_suffix(".rescued")) == mine | {"link": "linked"}
    (message,) = caplog.messages
    assert "notes.md" in message and str(old.with_suffix(".rescued")) in message
    assert check(store.newest()) == (next_step, "second")


def test_a_second_rescue_does_not_replace_the_first(store):
    for note in ("first", "second"):
        (store.root / "step-00000010" / "note").write_text(note)
        save(store, 10)
    assert contents(store.root / "step-00000010.rescued") == {"note": "first"}
    assert contents(store.root / "step-00000010.rescued-2") == {"note": "second"}


def test_a_copied_checkpoint_that_nobody_changed_is_pruned_in_silence(store, tmp_path, caplog):
    copy = make_store(shutil.copytree(store.root, tmp_path / "copy"), keep_last=1)
    save(copy, 20)
    assert names(copy.root) == ["step-00000020"] and not caplog.messages


@pytest.mark.parametrize("later", [0, 1])
def test_pruning_reads_a_large_file_only_if_it_is_newer_than_the_manifest(
    tmp_path, monkeypatch, later
):
    store, read = make_store(tmp_path, keep_last=1), []
    store.save(10, {"model.w": torch.zeros(300_000)}, {"step": 10})
    store.wait()
    (shard,) = tmp_path.glob("*/*.safetensors")
    saved_at = shard.with_name("manifest.json").stat().st_mtime_ns
    os.utime(shard, ns=(0, saved_at + later * 10**9))  # this moves its ctime, as `chmod` does
    monkeypatch.setattr(rescue, "read_digest", lambda path: read.append(path) or read_digest(path))
    save(store, 20)
    assert (shard.name in [path.name for path in read]) == bool(later)
    assert names(store.root) == ["step-00000020"]


@pytest.mark.parametrize("next_step", [10, 20])
@pytest.mark.parametrize("harm", [flip_bit, os.unlink])
def test_a_folder_with_no_sound_manifest_is_set_aside_whole(store, caplog, next_step, harm):
    old = store.root / "step-00000010"
    harm(old / "manifest.json")
    before = names(old)
    save(store, next_step)
    assert names(old.with_suffix(".damaged")) == before
    assert "is kept as step-00000010.damaged" in caplog.text


def test_a_checkpoint_copied_to_a_later_steps_name_is_not_taken_for_that_step(store, caplog):
    shutil.copytree(store.root / "step-00000010", store.root / "step-00000099")
    save(make_store(store.root), 20)
    with pytest.raises(CheckpointError, match="is that of step 10"):
        open_checkpoint(store.root / "step-00000099")
    assert check(store.newest()) == (20, "first")
    assert "It is now step-00000099.damaged" in caplog.text


def test_a_link_that_is_pruned_is_said_to_leave_its_files(store, tmp_path, caplog):
    old = store.root / "step-00000010"
    old.symlink_to(old.rename(tmp_path / "archive"))
    save(store, 20)
    assert f"its files stay in {tmp_path / 'archive'}" in caplog.text
    assert check(open_checkpoint(tmp_path / "archive")) == (10, "first")


def test_a_step_whose_link_leads_nowhere_is_named_and_its_link_kept(store, tmp_path, caplog):
    for _ in range(2):
        (store.root / "step-00000020").symlink_to(tmp_path / "unmounted")
        assert store.newest().step == 10
    assert f"is a link to {tmp_path}/unmounted, which cannot be reached" in caplog.text
    assert names(store.root)[1:] == ["step-00000020.damaged", "step-00000020.damaged-2"]


def test_checkpoints_on_storage_that_is_not_mounted_do_not_make_a_new_run(tmp_path):
    (tmp_path / "checkpoints").symlink_to("unmounted")
    with pytest.raises(CheckpointError, match="checkpoints is a link to unmounted"):
        make_store(tmp_path / "checkpoints").newest()
