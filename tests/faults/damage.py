"""Damages a stopped run's files. Each function says what it did, or None if it found no file."""

import json
import shutil

from heldout.checkpointing import folders
from heldout.trainer.tracking.record import metrics_path
from heldout.trainer.tracking.scores import scores_folder


def damage_checkpoint(rng, run_dir, cache):
    saved = folders.committed(run_dir / "checkpoints")
    return _damage_a_file(rng, saved[0]) if saved else None


def damage_cache(rng, run_dir, cache):
    return _damage_a_file(rng, cache)


def tear_log(rng, run_dir, cache):
    """Leaves a log as a power cut may: its last line is cut short, perhaps with zeros after it.

    Pages reach the disk in any order, so the line's end may follow the zeros.
    """
    logs = [metrics_path(run_dir), metrics_path(scores_folder(run_dir))]
    if not (logs := [path for path in _files(run_dir) if path in logs]):
        return None
    path = rng.choice(logs)
    *lines, last = path.read_bytes().splitlines(keepends=True)
    saved = max(map(folders.step_of, folders.committed(run_dir / "checkpoints")), default=-1)
    # A record that a checkpoint rests on was synced, so only a later one can be torn.
    if last.endswith(b"\n") and path.parent == run_dir and json.loads(last)["step"] <= saved:
        lines.append(last)
        last = json.dumps(json.loads(last) | {"step": saved + 1}).encode() + b"\n"
    torn = last[: rng.randint(1, max(1, len(last) - 1))] + bytes(rng.choice([0, 0, 100]))
    if path.parent == run_dir and torn.endswith(b"\0") and rng.random() < 0.5:
        torn += last[-5:]
    path.write_bytes(b"".join([*lines, torn]))
    return f"{path.relative_to(run_dir)} torn after line {len(lines)}"


def leave_temporary_files(rng, run_dir, cache):
    """Leaves half-written copies, under the names that files have while they are replaced."""
    saved = folders.committed(run_dir / "checkpoints")
    files = [path for path in _files(run_dir) if "checkpoints" not in path.parts] + _files(cache)
    for path in files:
        content = path.read_bytes()
        path.with_name(f".{path.name}.partial").write_bytes(content[: rng.randrange(len(content))])
    for suffix in (".partial", ".removing") if saved else ():
        step = folders.step_of(saved[0]) + rng.randint(0, 2)
        copy = folders.step_folder(saved[0].parent, step).with_suffix(suffix)
        shutil.copytree(saved[0], copy, dirs_exist_ok=True)
        _damage_a_file(rng, copy)
    return f"beside {len(files)} files" if files else None


def _files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)


def _damage_a_file(rng, folder):
    if not (files := _files(folder)):
        return None
    path = rng.choice(files)
    content = path.read_bytes()
    at, half = rng.randrange(len(content)), len(content) // 2
    flipped = content[at] ^ (1 << rng.randrange(8))
    ways = {
        "a bit flipped": content[:at] + bytes([flipped]) + content[at + 1 :],
        "half zeroed": rng.choice(
            [bytes(half) + content[half:], content[:half] + bytes(len(content) - half)]
        ),
        "cut short": content[:at],
        "deleted": None,
    }
    way = rng.choice([way for way, damaged in ways.items() if damaged != content])
    if ways[way] is None:
        path.unlink()
    else:
        path.write_bytes(ways[way])
    return f"{path.relative_to(folder.parent)} {way}"


DAMAGES = {
    "damaged checkpoint": damage_checkpoint,
    "damaged cache": damage_cache,
    "torn log": tear_log,
    "leftover files": leave_temporary_files,
}
