import json
import shutil
import threading
import time

import pytest
import torch

from heldout.checkpointing.checkpoint import open_checkpoint
from heldout.checkpointing.errors import CheckpointError
from heldout.checkpointing.folders import expired
from heldout.checkpointing.index import DTYPES
from tests.checkpointing.saving import check, make_store, names, save, tensors_at

either_way = pytest.mark.parametrize("background", [False, True])


def test_a_new_run_has_no_checkpoint(tmp_path):
    assert make_store(tmp_path / "checkpoints").newest() is None


@either_way
def test_every_dtype_and_shape_comes_back_exactly(tmp_path, background):
    grid = torch.arange(15).view(3, 5)
    tensors = {name: (grid * 1.37).to(dtype) for name, dtype in DTYPES.items()} | {
        "transposed": grid.T,
        "strided": grid.flatten()[::2],
        "one strided": grid[:1, 3],
        "scalar": torch.tensor(0.1, dtype=torch.float64),
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(grid / 7),
    }
    store = make_store(tmp_path, background=background)
    store.save(0, tensors, {})
    checkpoint = store.newest()
    assert checkpoint.shapes() == {key: (t.shape, t.dtype) for key, t in tensors.items()}
    loaded = {key: torch.zeros_like(t, requires_grad=t.requires_grad) for key, t in tensors.items()}
    checkpoint.load(loaded, None)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert checkpoint.rank_state(0) is None


def test_state_is_plain_json_and_no_file_names_this_machine(tmp_path):
    save(make_store(tmp_path), 50)
    text = (tmp_path / "step-00000050" / "state.json").read_text()
    assert text == json.dumps({"step": 50, "note": "first"}, indent=2) + "\n"
    for path in tmp_path.rglob("*.*"):
        assert tmp_path.name.encode() not in path.read_bytes()


def test_a_subset_loads_into_another_dtype(tmp_path):
    save(make_store(tmp_path), 1)
    weight = torch.zeros(3, 4, dtype=torch.bfloat16)
    open_checkpoint(tmp_path).load({"model.w": weight}, None)
    assert weight.flatten().tolist() == list(range(1, 13))


@pytest.mark.parametrize(
    ("key", "message"),
    [("model.x", "lacks the tensor model.x"), ("model.w", r"w has shape \[3, 4\], not \[4, 3\]")],
)
def test_another_models_tensors_are_refused_by_name(tmp_path, key, message):
    save(make_store(tmp_path), 1)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path).load({key: torch.zeros(4, 3)}, None)


def test_a_background_save_holds_the_values_at_the_call(tmp_path):
    store, go_on = make_store(tmp_path, background=True), threading.Event()
    save(store, 0)
    store._writer.submit(go_on.wait, 30)
    tensors, state, loader = tensors_at(1), {"seen": [1]}, [torch.zeros(1)]
    store.save(1, tensors, state, rank_state=loader)
    for tensor in [*tensors.values(), *loader]:
        tensor.add_(100)
    state["seen"].append(2)
    assert names(tmp_path) == ["step-00000000"] and not store.failed()
    go_on.set()
    checkpoint = store.newest()
    checkpoint.load(tensors, None)
    torch.testing.assert_close(tensors, tensors_at(1), rtol=0, atol=0)
    assert (checkpoint.state, checkpoint.rank_state(0)[0].item()) == ({"seen": [1]}, 0)


def test_saves_in_quick_succession_do_not_mix_and_may_change_their_keys(tmp_path):
    store = make_store(tmp_path, background=True)
    saves = [{"a": torch.ones(2)}, {"a": torch.zeros(2)}, {"a": torch.ones(3)}, tensors_at(3)]
    for step, tensors in enumerate(saves):
        store.save(step, tensors, {})
    store.wait()
    for folder, tensors in zip(names(tmp_path), saves, strict=True):
        checkpoint = open_checkpoint(tmp_path / folder)
        loaded = {key: torch.empty(shape) for key, (shape, _) in checkpoint.shapes().items()}
        checkpoint.load(loaded, None)
        torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)


def test_a_failed_background_save_shows_without_waiting_and_stops_the_next(tmp_path):
    store = make_store(tmp_path, background=True)
    store.save(1, tensors_at(1), {}, write_extra=lambda folder: (folder / "no" / "x").touch())
    deadline = time.monotonic() + 30
    while not store.failed():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    with pytest.raises(CheckpointError, match=r"cannot save .*step-00000001: .*No such file"):
        save(store, 2)
    assert names(tmp_path) == []


@either_way
def test_saving_a_step_again_replaces_it(tmp_path, background):
    store = make_store(tmp_path, keep_last=1, background=background)
    save(store, 10)
    save(store, 10, "second")
    assert names(tmp_path) == ["step-00000010"]
    assert check(store.newest()) == (10, "second")


@pytest.mark.parametrize(
    ("keep_last", "protect", "gone"),
    [(None, [], []), (2, [], [20, 10]), (1, [10], [30, 20]), (9, [], [])],
)
def test_expired_steps(keep_last, protect, gone):
    assert expired([20, 40, 10, 30], keep_last, protect) == gone


def test_retention_keeps_the_newest_the_protected_and_other_peoples_files(tmp_path):
    (tmp_path / "step-00000001-copy").mkdir()
    store = make_store(tmp_path, keep_last=2)
    for step in (10, 20, 30, 10**8):
        save(store, step, protect=[10])
    kept = ["step-00000001-copy", "step-00000010", "step-00000030", "step-100000000"]
    assert names(tmp_path) == kept
    assert store.newest().step == 10**8


def test_retention_never_removes_the_checkpoint_just_written(tmp_path):
    store = make_store(tmp_path, keep_last=1)
    save(store, 20)
    save(store, 10)
    assert names(tmp_path) == ["step-00000010", "step-00000020"]


def test_retention_leaves_a_checkpoint_that_was_moved_and_linked(tmp_path):
    root = tmp_path / "checkpoints"
    store = make_store(root, keep_last=1)
    save(store, 10)
    (root / "step-00000010").symlink_to((root / "step-00000010").rename(tmp_path / "archive"))
    assert check(store.newest()) == (10, "first")
    save(store, 20)
    assert names(root) == ["step-00000020"]
    assert check(open_checkpoint(tmp_path / "archive")) == (10, "first")


def test_a_checkpoint_opens_by_any_of_its_folders(tmp_path):
    root = tmp_path / "run" / "checkpoints"
    for step in (10, 20):
        save(make_store(root), step)
    copy = shutil.copytree(root / "step-00000010", tmp_path / "best")
    paths = [root.parent, root, root / "step-00000010", copy]
    assert [check(open_checkpoint(path))[0] for path in paths] == [20, 20, 10, 10]


def test_opening_the_wrong_folder_says_so(tmp_path):
    with pytest.raises(CheckpointError, match="no such folder"):
        open_checkpoint(tmp_path / "typo")
    with pytest.raises(CheckpointError, match="holds no checkpoint"):
        open_checkpoint(tmp_path)
