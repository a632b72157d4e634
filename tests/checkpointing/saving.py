"""Small checkpoints whose every value follows from the step."""

import torch
import torch.distributed as dist

from heldout.checkpointing.store import CheckpointStore


def world():
    return dist.group.WORLD if dist.is_initialized() else None


def my_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def make_store(root, keep_last=None, background=False):
    group = dist.new_group(backend="gloo") if dist.is_initialized() else None
    return CheckpointStore(root, group, keep_last=keep_last, background=background)


def tensors_at(step):
    return {"model.w": torch.arange(12.0).view(3, 4) + step, "model.b": torch.full([5], step / 4)}


def write_extra(folder):
    (folder / "recipe.yaml").write_text("seed: 0\n")
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer" / "tokenizer.json").write_text("{}")


def save(store, step, note="first", protect=()):
    store.save(
        step,
        tensors_at(step),
        {"step": step, "note": note},
        rank_state=(step, my_rank()),
        write_extra=write_extra,
        protect=protect,
    )
    store.wait()


def check(checkpoint, ranks=1):
    """Asserts that a checkpoint holds what `save` gave it, and returns its step and note."""
    step = checkpoint.step
    loaded = tensors_at(-1)
    checkpoint.load(loaded, None)
    torch.testing.assert_close(loaded, tensors_at(step), rtol=0, atol=0)
    assert checkpoint.state["step"] == step
    assert [checkpoint.rank_state(r) for r in range(ranks)] == [(step, r) for r in range(ranks)]
    assert (checkpoint.path / "tokenizer" / "tokenizer.json").read_text() == "{}"
    return step, checkpoint.state["note"]


def names(root):
    return sorted(path.name for path in root.iterdir())


def flip_bit(path, bit=None):
    data = bytearray(path.read_bytes())
    byte, shift = divmod(len(data) * 8 - 16 if bit is None else bit, 8)
    data[byte] ^= 1 << shift
    with path.open("r+b") as file:
        file.write(data)
