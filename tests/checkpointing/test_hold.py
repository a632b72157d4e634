import errno
import fcntl
import subprocess
import sys

import pytest
import torch

from heldout.checkpointing import checkpoint as reading
from heldout.checkpointing.checkpoint import open_checkpoint
from heldout.checkpointing.errors import CheckpointError
from heldout.checkpointing.hold import Hold
from tests.checkpointing.saving import check, make_store, names, save, tensors_at

HOLDER = """
import sys, pathlib
from heldout.checkpointing.hold import Hold
hold = Hold(pathlib.Path(sys.argv[1]))
print(hold.too_late, "torch" in sys.modules, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def store(tmp_path):
    store = make_store(tmp_path, keep_last=1)
    save(store, 1)
    return store


@pytest.mark.parametrize("ending", ["released", "dropped"])
def test_an_open_checkpoint_is_pruned_only_once_its_reader_is_done(store, ending):
    checkpoint = open_checkpoint(store.root)
    save(store, 2)
    save(store, 3)
    assert names(store.root) == ["step-00000001", "step-00000003"]
    assert check(checkpoint) == (1, "first")
    if ending == "released":
        checkpoint.release()
    else:
        del checkpoint
    save(store, 4)
    assert names(store.root) == ["step-00000004"]


def test_a_killed_reader_holds_nothing(store):
    command = [sys.executable, "-c", HOLDER, store.root / "step-00000001"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert reader.stdout.readline() == b"False False\n"
        save(store, 2)
        assert names(store.root) == ["step-00000001", "step-00000002"]
        reader.kill()
    save(store, 3)
    assert names(store.root) == ["step-00000003"]


def test_one_reader_leaving_does_not_end_anothers_hold(store):
    first, second = open_checkpoint(store.root), open_checkpoint(store.root)
    del first
    save(store, 2)
    assert check(second) == (1, "first")


def test_the_checkpoint_that_a_run_resumed_from_is_pruned_as_usual(store):
    resumed = store.newest()
    save(store, 2)
    assert (resumed.step, names(store.root)) == (1, ["step-00000002"])


def test_the_next_is_opened_if_the_newest_is_pruned_before_it_is_held(store, monkeypatch, caplog):
    def overtaken(folder):
        if folder.name == "step-00000001":
            save(store, 2)
        return Hold(folder)

    monkeypatch.setattr(reading, "Hold", overtaken)
    assert check(open_checkpoint(store.root)) == (2, "first")
    assert not caplog.records


def test_other_weights_saved_in_its_place_are_not_taken_for_its_own(store):
    checkpoint = open_checkpoint(store.root)
    save(store, 1, note="the same tensors")
    checkpoint.load(tensors_at(0), None)
    store.save(1, tensors_at(7), {})
    with pytest.raises(CheckpointError, match="replaced while it was open"):
        checkpoint.load(tensors_at(0), None)


def test_a_file_system_without_locks_still_reads_and_prunes(store, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    checkpoint, loaded = open_checkpoint(store.root), tensors_at(0)
    checkpoint.load(loaded, None)
    torch.testing.assert_close(loaded, tensors_at(1))
    save(store, 2)
    assert names(store.root) == ["step-00000002"]
