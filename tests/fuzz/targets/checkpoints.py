"""A checkpoint's files and folders, and a model folder's weights, with one thing wrong in them.

Most damage is sealed: the manifest is written afterwards, as a faulty writer would do it, so that
the checksums do not catch it.
"""

import json
import logging
import os
from contextlib import contextmanager

import numpy as np
import torch

from heldout.checkpointing import folders, tagged
from heldout.checkpointing.checkpoint import open_checkpoint
from heldout.checkpointing.hold import Hold
from heldout.checkpointing.lock import lock_holder, lock_run
from heldout.checkpointing.store import CheckpointStore
from heldout.trainer.errors import USER_ERRORS
from heldout.trainer.model.decoder_weights import PretrainedWeights
from heldout.trainer.model.hf.files import tensors_in
from heldout.trainer.model.saved import SavedModel
from heldout.trainer.saving.run_file import parse_run
from tests.fuzz.checkpoint_files import (
    KINDS,
    LOADER_STATE,
    assemble,
    random_array,
    read_shard,
    seal,
    split_shard,
    with_header,
    write_checkpoint,
    write_shard,
)
from tests.fuzz.mutations import mutate_bytes, mutate_json, odd_value

QUICK_CASES = 200
ODD_NAMES = ["", ".", "..", "../outside", "/", "a/../state.json", "\0", "\ud800", "x" * 300]


def case(rng, folder):
    logging.disable(logging.WARNING)
    kinds = [a_damaged_file] * 12 + [a_model_folder] * 4 + [odd_folders, an_odd_lock]
    rng.choice(kinds)(rng, folder)


def a_damaged_file(rng, folder):
    path = folder / "checkpoints" / "step-00000007"
    saved = write_checkpoint(rng, path, 7)
    shards = sorted(shard.name for shard in path.glob("*.safetensors"))
    others = ["manifest.json", "state.json", "rank-00000.json", "model.json", "run.json"]
    name = rng.choice([*others, *["tensors.json"] * 4, *[rng.choice(shards)] * 2])
    is_sealed = rng.random() < 0.85
    odd_names = ["is outside", "x" * 300, "manifest"] if name == "manifest.json" else []
    if name == "manifest.json" and is_sealed:
        seal(path, 7, lambda body: odd_manifest(rng, body))
    else:
        damage(rng, path / name)
        if is_sealed:
            seal(path, 7)

    # Of two files that disagree, either may be named.
    describes = {
        "tensors.json": [".safetensors"],
        "manifest.json": [".json", *shards, "is missing"],
    }
    with refusing_by_name(name, *describes.get(name, ()), *odd_names):
        checkpoint = open_checkpoint(path)
        loaded = load(checkpoint)
        loader_state = checkpoint.rank_state(0)
        SavedModel.read(path)
        run = checkpoint.read("run.json", parse_run)
    assert run == json.loads((path / "run.json").read_bytes()) and "data.train" in run["identity"]
    assert type(run["global_batch_size"]) is type(run.get("behaviour", 1)) is int
    assert checkpoint.state == json.loads((path / "state.json").read_bytes())
    assert checkpoint.step == checkpoint.state.get("step", 7) == 7
    assert_same(loaded, assemble(path) if is_sealed else saved)
    if name == "rank-00000.json":
        assert_tags_fit(json.loads((path / name).read_bytes()), loader_state)


def odd_folders(rng, folder):
    """Whatever else is in `checkpoints`, a resume finds the newest, and a save keeps it."""
    root = folder / "checkpoints"
    saved = write_checkpoint(rng, root / "step-00000007", 7)
    digits = ["00000003", "00000009", "000000007", "9" * 30, "7", "-0000001", "٠٠٠٠٠٠٠٩"]
    suffixes = ["", "", "", ".replaced", ".damaged", ".damaged-2", ".rescued", ".bak", "\n"]
    other = root / f"step-{rng.choice(digits)}{rng.choice(suffixes)}"
    kind = rng.choice(["file", "folder", "copy", "broken link", "loop", "pipe"])
    note = other if kind == "file" else other / "note"
    if kind == "copy":
        write_checkpoint(rng, other, 5)
    elif kind == "folder":
        other.mkdir()
    elif kind != "file":
        note = root / "step-00000007" / "note"
        make_odd_file(other, kind)
    note.write_text("mine")

    store = CheckpointStore(root, None, keep_last=1, background=False)
    with refusing_by_name(other.name.strip()):
        assert open_checkpoint(folder).step == 7
        assert_same(load(store.newest()), saved)
        store.save(8, {"w": torch.ones(1)}, {})
    assert folders.committed(root)[0].name == "step-00000008"
    assert "mine" in [path.read_text("latin-1") for path in root.rglob("*") if path.is_file()]


def an_odd_lock(rng, folder):
    lock, manifest = folder / ".lock", folder / "manifest.json"
    for path in (lock, manifest):
        if (kind := rng.choice(["bytes", "bytes", "folder", "loop", "pipe"])) == "bytes":
            path.write_bytes(mutate_bytes(rng, b"process 1 on host"))
        else:
            make_odd_file(path, kind)
    with Hold(folder), refusing_by_name(".lock"), lock_run(folder):
        holder = lock_holder(folder)
    assert holder.startswith(f"process {os.getpid()} ") or not lock.is_file()
    assert lock_holder(folder) is None


def a_model_folder(rng, folder):
    keys = ["model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"]
    arrays = {key: random_array(rng, (3, 2), "F32") for key in keys}
    places = {key: f"part-{rng.randrange(2)}.safetensors" for key in keys}
    for name in sorted(set(places.values())):
        stale = {key: arrays[key] + 1 for key in keys if rng.random() < 0.2}
        write_shard(folder / name, stale | {k: arrays[k] for k in keys if places[k] == name})
    index = folder / "model.safetensors.index.json"
    if rng.random() < 0.2:
        index.write_text(json.dumps({"weight_map": places | {keys[0]: rng.choice(ODD_NAMES)}}))
    else:
        index.write_text(json.dumps({"weight_map": places}))
        damage(rng, rng.choice([index, folder / places[keys[0]]]))

    with refusing_by_name(".safetensors", "config.json"):
        if rng.random() < 0.5:
            loaded = {key: lazy[...] for key, lazy in tensors_in(str(folder)).items()}
        else:
            names = {key.removeprefix("model."): key for key in keys}
            read = PretrainedWeights(str(folder), dict.fromkeys(names, torch.Size([3, 2])))
            loaded = {key: read(name) for name, key in names.items()}
    listed = dict(json.loads(index.read_bytes()))["weight_map"]
    for key in loaded.keys() & listed.keys():
        if key in (shard := read_shard(folder / listed[key])):
            assert_same({key: loaded[key]}, {key: shard[key]})


@contextmanager
def refusing_by_name(*names):
    try:
        yield
    except USER_ERRORS as error:
        assert any(name in str(error) for name in names), f"no file is named: {error}"
        assert "Error: " not in str(error), f"an exception was only passed on: {error}"
        raise


def load(checkpoint):
    """Allocates by the index's shapes, as an export does."""
    tensors = {key: torch.zeros(shape, dtype=t) for key, (shape, t) in checkpoint.shapes().items()}
    checkpoint.load(tensors, None)
    return tensors


def assert_same(tensors, arrays):
    assert tensors.keys() == arrays.keys()
    for key, array in arrays.items():
        found = tensors[key].numpy()
        assert (found.shape, found.dtype) == (array.shape, array.dtype), key
        assert found.tobytes() == array.tobytes(), key


def assert_tags_fit(written, value):
    """Checks that no container was made out of a string or cut short."""
    if isinstance(written, list):
        for pair in zip(written, value, strict=True):
            assert_tags_fit(*pair)
    elif isinstance(written, dict) and "tuple" in written:
        assert isinstance(written["tuple"], list)
        assert_tags_fit(written["tuple"], value)
    elif isinstance(written, dict) and "dict" in written:
        assert all(isinstance(pair, list) for pair in written["dict"])
        if len(value) == len(written["dict"]):
            assert_tags_fit(written["dict"], list(value.items()))
    elif not isinstance(written, dict):
        assert repr(written) == repr(value)


def odd_manifest(rng, body):
    if rng.random() < 0.3:
        body["files"][rng.choice(ODD_NAMES)] = body["files"]["state.json"]
        return body
    return mutate_json(rng, body)


def damage(rng, path):
    choice = rng.random()
    if choice < 0.25:
        path.write_bytes(mutate_bytes(rng, path.read_bytes()))
    elif path.suffix == ".safetensors" and choice < 0.6:
        write_shard(path, {key: misshapen(rng, a) for key, a in read_shard(path).items()})
    elif path.suffix == ".safetensors":
        header, data = split_shard(path)
        path.write_bytes(with_header(json.dumps(mutate_json(rng, header)).encode(), data))
    elif path.name == "tensors.json" and choice < 0.6:
        path.write_text(json.dumps(odd_index(rng, json.loads(path.read_bytes()))))
    elif path.name == "rank-00000.json" and choice < 0.6:
        state = json.loads(tagged.dumps(rng.choice(LOADER_STATE[7][2:])))
        ((tag, inner),) = state.items()
        content = tagged.loads(json.dumps(inner).encode())
        vast = content.replace(b"(2, 3), }" + b" " * 12, b"(2, 3000000000000), }")
        content = rng.choice([vast, mutate_bytes(rng, content)])
        path.write_text(json.dumps({tag: json.loads(tagged.dumps(content))}))
    else:
        path.write_text(json.dumps(mutate_json(rng, json.loads(path.read_bytes()))))


def misshapen(rng, array):
    larger = np.stack([array, array]).reshape(-1, *array.shape[1:]) if array.size else array
    return rng.choice([array, array.T, array.reshape(-1), larger, array.astype("<f2")])


def odd_index(rng, index):
    """Makes a change that keeps every type right."""
    entry = index[rng.choice(list(index))]
    chunks, dims = entry["chunks"], len(entry["shape"])
    match rng.choice(["overlap", "one file", "vast", "turned", "dtype", "empty"]):
        case "overlap" if chunks:
            chunks[0]["offsets"] = chunks[-1]["offsets"]
        case "one file" if chunks:
            chunks[0]["rank"] = chunks[-1]["rank"]
        case "vast":
            entry["shape"] = [rng.choice([10**4, 10**9, 2**62])] * dims
            entry["chunks"] = [{"rank": 0, "offsets": [0] * dims, "sizes": entry["shape"]}]
        case "turned":
            for numbers in (entry["shape"], *(c[f] for c in chunks for f in ("offsets", "sizes"))):
                numbers.reverse()
        case "dtype":
            entry["dtype"] = rng.choice(list(KINDS))
        case _:
            entry["shape"], entry["chunks"] = [0, odd_value(rng)], []
    return index


def make_odd_file(path, kind):
    if kind == "pipe":
        os.mkfifo(path)
    elif kind == "folder":
        path.mkdir()
    else:
        path.symlink_to(path.name if kind == "loop" else "nowhere")
