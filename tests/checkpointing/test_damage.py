import hashlib
import json
import pickle
import shutil
from pathlib import Path

import pytest

from heldout.checkpointing import manifest
from heldout.checkpointing.checkpoint import open_checkpoint
from heldout.checkpointing.errors import CheckpointError
from heldout.checkpointing.rank_group import RankGroup
from tests.checkpointing.saving import check, flip_bit, make_store, my_rank, names, save, tensors_at
from tests.ranks import run_ranks

FILES = [
    "manifest.json",
    "rank-00000.json",
    "recipe.yaml",
    "state.json",
    "tensors-00000.safetensors",
    "tensors.json",
    "tokenizer/tokenizer.json",
]
HARMS = {
    "flip": flip_bit,
    "truncate": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path: path.write_bytes(b""),
    "remove": Path.unlink,
}


@pytest.fixture
def newest(tmp_path):
    store = make_store(tmp_path / "checkpoints")
    save(store, 10)
    save(store, 20)
    return store.root / "step-00000020"


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def reseal(folder, files=FILES[1:]):
    """What the author of a hostile checkpoint can do: make the checksums agree."""
    digests = {name: manifest.read_digest(folder / name) for name in files}
    manifest.write_manifest(folder, manifest.Manifest(20, digests))


def test_the_manifest_holds_the_sha256_of_every_other_file(newest):
    assert files_in(newest) == FILES
    listed = json.loads((newest / "manifest.json").read_text())["files"]
    assert {name: entry["sha256"] for name, entry in listed.items()} == {
        name: hashlib.sha256((newest / name).read_bytes()).hexdigest() for name in FILES[1:]
    }


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", FILES)
def test_harm_to_any_file_falls_back_to_the_checkpoint_before(newest, caplog, name, harm):
    root = newest.parent
    HARMS[harm](newest / name)
    with pytest.raises(CheckpointError, match=name):
        open_checkpoint(newest)
    assert check(open_checkpoint(root)) == (10, "first")
    assert names(root) == ["step-00000010", "step-00000020"]
    assert check(make_store(root).newest()) == (10, "first")
    assert names(root) == ["step-00000010", "step-00000020.damaged"]
    assert [f"step-00000020 is damaged: {name}" in text for text in caplog.messages] == [True] * 2


def test_any_flipped_bit_of_the_manifest_is_damage_and_never_a_newer_format(tmp_path):
    make_store(tmp_path).save(1, {}, {})
    path = tmp_path / "step-00000001" / "manifest.json"
    for bit in range(path.stat().st_size * 8):
        flip_bit(path, bit)
        assert isinstance(manifest.verify(path.parent, RankGroup(None, "")), manifest.Damage), bit
        flip_bit(path, bit)
    assert open_checkpoint(tmp_path).step == 1


def test_a_step_damaged_twice_is_set_aside_twice_and_outlives_retention(newest):
    store = make_store(newest.parent, keep_last=1)
    for _ in range(2):
        flip_bit(newest / "state.json")
        assert store.newest().step == 10
        save(store, 20, protect=[10])
    assert names(store.root)[2:] == ["step-00000020.damaged", "step-00000020.damaged-2"]


def test_with_no_whole_checkpoint_every_rerun_stops(newest):
    root = newest.parent
    flip_bit(newest / "state.json")
    assert make_store(root).newest().step == 10
    flip_bit(root / "step-00000010" / "tensors.json")
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"no checkpoint is whole.*10: tensors\.json"):
            make_store(root).newest()
    shutil.rmtree(root / "step-00000010")
    with pytest.raises(CheckpointError, match=r"no checkpoint is whole.*20\.damaged"):
        make_store(root).newest()


def test_a_first_save_that_never_committed_is_cleared_with_a_warning(tmp_path, caplog):
    (tmp_path / "step-00000010.partial").mkdir()
    (tmp_path / "step-00000010.partial" / "state.json").write_text("{")
    assert make_store(tmp_path).newest() is None
    assert names(tmp_path) == [] and "step-00000010.partial" in caplog.text


@pytest.mark.parametrize("same_fields", [True, False])
def test_a_newer_format_is_refused_and_left_in_place(newest, monkeypatch, same_fields):
    if same_fields:
        with monkeypatch.context() as future:
            future.setattr(manifest, "FORMAT_VERSION", 2)
            reseal(newest)
    else:
        (newest / "manifest.json").write_text('{"format_version": 2}')
    for attempt in (make_store(newest.parent).newest, lambda: open_checkpoint(newest.parent)):
        with pytest.raises(CheckpointError, match=r"step-00000020 has format 2.*upgrade heldout"):
            attempt()
    assert names(newest.parent) == ["step-00000010", "step-00000020"]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", [name for name in FILES[1:6] if name != "recipe.yaml"])
def test_a_pickle_in_place_of_a_file_does_not_run(newest, tmp_path, name):
    payload = pickle.dumps(Touch(tmp_path / "ran"))
    (newest / name).write_bytes(payload)
    reseal(newest)
    with pytest.raises(CheckpointError):
        check(open_checkpoint(newest))
    assert not (tmp_path / "ran").exists()
    pickle.loads(payload)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_a_file_outside_the_checkpoint_is_refused(newest, how):
    outside = newest.parent / "outside"
    outside.write_text("private")
    (newest / "link").symlink_to(outside)
    name = {"relative": "../outside", "absolute": str(outside), "link": "link"}[how]
    reseal(newest, [*FILES[1:], name])
    with pytest.raises(CheckpointError, match="is outside the checkpoint"):
        open_checkpoint(newest)


@pytest.mark.parametrize("name", ["state.json", "tensors.json", "tensors-00000.safetensors"])
def test_a_file_left_out_of_the_manifest_is_not_read(newest, name):
    reseal(newest, set(FILES[1:]) - {name})
    with pytest.raises(CheckpointError, match=rf"{name} is not in .*manifest"):
        check(open_checkpoint(newest))


@pytest.mark.parametrize(
    ("edit", "message"),
    [({"dtype": "pickle"}, "not a tensor type"), ({"chunks": []}, "only part of model.w")],
)
def test_an_index_that_describes_no_whole_tensor_is_refused(newest, edit, message):
    index = json.loads((newest / "tensors.json").read_text())
    index["model.w"] |= edit
    (newest / "tensors.json").write_text(json.dumps(index))
    reseal(newest)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(newest).load(tensors_at(0), None)


def harm_each_file_of_two_ranks(root):
    store, harmed = make_store(root), []
    save(store, 10)
    for name in files_in(root / "step-00000010"):
        save(store, 20)
        if my_rank() == 0:
            flip_bit(root / "step-00000020" / name)
        assert check(store.newest(), ranks=2) == (10, "first")
        harmed.append(name)
    return harmed


@pytest.mark.slow
def test_ranks_share_the_checking_and_all_fall_back(tmp_path):
    expected = sorted([*FILES, "rank-00001.json", "tensors-00001.safetensors"])
    assert run_ranks(2, harm_each_file_of_two_ranks, tmp_path) == [expected] * 2
