import json
import shutil

import pytest

from heldout.trainer.tracking.config import LoggingConfig
from heldout.trainer.tracking.ledger import Ledger
from heldout.trainer.tracking.mirror import MirrorSpec
from tests.trainer.tracking.records import validation

NO_DASHBOARDS = LoggingConfig(tensorboard=False)


def opened(run_dir):
    """The run's id, and whether the dashboard is taken to have the first round."""
    ledger = Ledger(MirrorSpec("comet", NO_DASHBOARDS, "follow", run_dir))
    unsent = list(ledger.take_unsent(validation(0)))
    ledger.save()
    return ledger.run_id, not unsent


def edit_ledger(run_dir, edit):
    [path] = run_dir.glob("dashboards/*.json")
    saved = json.loads(path.read_text())
    edit(saved)
    path.write_text(json.dumps(saved))


def test_ledger_passes_on_the_rest_of_a_round_that_was_cut_short(tmp_path):
    spec = MirrorSpec("comet", NO_DASHBOARDS, "follow", tmp_path)
    first = Ledger(spec)
    assert list(first.take_unsent(validation(2)[:1])) == validation(2)[:1]
    first.save()
    assert list(Ledger(spec).take_unsent(validation(2))) == validation(2)[1:]


def test_only_another_destination_or_another_recipe_from_scratch_is_a_new_run(tmp_path):
    def run_id(project, lr, from_scratch):
        spec = MirrorSpec("comet", NO_DASHBOARDS, "follow", tmp_path, {"lr": lr}, from_scratch)
        return Ledger(spec, project).run_id

    first = run_id("a", 1, from_scratch=True)
    assert run_id("a", 1, from_scratch=True) == first
    assert run_id("a", 2, from_scratch=False) == first
    assert run_id("b", 2, from_scratch=False) != first
    assert run_id("a", 3, from_scratch=True) != first


@pytest.mark.parametrize("original_moves", [False, True])
def test_a_copy_is_a_new_run_and_the_original_goes_on(tmp_path, original_moves):
    original = tmp_path / "a"
    first, _ = opened(original)
    copy = shutil.copytree(original, tmp_path / "copy")
    if original_moves:
        original = original.rename(tmp_path / "moved")
    second, sent = opened(copy)
    assert second != first and not sent
    assert (opened(original), opened(copy)) == ((first, True), (second, True))


def test_a_link_or_a_backup_restored_in_place_is_the_same_run(tmp_path):
    first, _ = opened(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "backup")
    shutil.rmtree(tmp_path / "a")
    (tmp_path / "backup").rename(tmp_path / "a")
    assert opened(tmp_path / "a") == (first, True)
    (tmp_path / "a").rename(tmp_path / "b")
    (tmp_path / "a").symlink_to("b")
    assert opened(tmp_path / "a") == opened(tmp_path / "b") == (first, True)


@pytest.mark.parametrize("moved", [False, True])
def test_on_another_file_system_a_move_goes_on_and_a_copy_does_not(tmp_path, moved):
    first, _ = opened(tmp_path / "a")
    edit_ledger(tmp_path / "a", lambda saved: saved["home"].update(device=-1))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    if moved:
        shutil.rmtree(tmp_path / "a")
    assert (opened(tmp_path / "b")[0] == first) == moved


def test_a_ledger_that_notes_no_folder_goes_on_and_notes_it_from_then_on(tmp_path):
    first, _ = opened(tmp_path / "a")
    edit_ledger(tmp_path / "a", lambda saved: saved.pop("home"))
    assert opened(tmp_path / "a") == (first, True)
    assert opened(shutil.copytree(tmp_path / "a", tmp_path / "b"))[0] != first
