"""A kill or a full disk at each file operation of a save."""

import errno
import io
import itertools
import os
import signal
from contextlib import contextmanager

import pytest

from heldout.checkpointing.checkpoint import open_checkpoint
from heldout.checkpointing.errors import CheckpointError
from tests.checkpointing.saving import check, make_store, my_rank, names, save, tensors_at, world
from tests.ranks import run_ranks, try_ranks

pytestmark = pytest.mark.slow

WRITES = [(io, "open"), (os, "fsync"), (os, "mkdir"), (os, "rename")]
REMOVALS = [(os, "unlink"), (os, "rmdir")]


@contextmanager
def before_each(operations, action):
    def wrap(name, real):
        def call(*args, **kwargs):
            action(name, args)
            return real(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in operations:
            patch.setattr(module, name, wrap(name, getattr(module, name)))
        yield


def save_until_killed(root, step, victim, point, background):
    store, count = make_store(root, keep_last=1, background=background), itertools.count()

    def kill(name, args):
        if my_rank() == victim and next(count) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    save(store, 10)
    with before_each(WRITES + REMOVALS, kill):
        save(store, step, "second")


@pytest.mark.parametrize(
    ("ranks", "victim", "step", "background"),
    [(1, 0, 20, False), (1, 0, 10, True), (2, 0, 20, False), (2, 1, 20, True)],
)
def test_a_kill_anywhere_leaves_the_old_checkpoint_or_the_new(
    tmp_path, ranks, victim, step, background
):
    seen = []
    # One process covers every operation of rank 0; with a peer, a sample shows that none hangs.
    for point in itertools.count(step=5 if (ranks, victim) == (2, 0) else 1):
        root = tmp_path / str(point)
        outcomes = try_ranks(ranks, save_until_killed, root, step, victim, point, background)
        if outcomes[victim].exit_code == 0:
            break
        assert outcomes.pop(victim).exit_code == -signal.SIGKILL
        assert all("another rank died" in str(survivor.error) for survivor in outcomes)
        for folder in root.glob("step-????????"):
            check(open_checkpoint(folder), ranks)
        read_only = check(open_checkpoint(root), ranks)
        store = make_store(root, keep_last=1)
        seen.append(check(store.newest(), ranks))
        assert seen[-1] == read_only
        save(store, 20, "rerun")
        assert names(root) == ["step-00000020"] and check(store.newest()) == (20, "rerun")
    stages = [stage for stage, _ in itertools.groupby(seen)]
    assert stages == ([(10, "first"), (step, "second")] if victim == 0 else [(10, "first")])


def fill_the_disk_at_each_write(folder, victim, step, background):
    results = []
    for point in itertools.count():
        root, count = folder / str(point), itertools.count()
        store = make_store(root, keep_last=1, background=background)

        def fill(name, args, count=count, point=point):
            if my_rank() == victim and next(count) >= point and args[1:2] != ("rb",):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        save(store, 10)
        message = None
        with before_each(WRITES, fill):
            try:
                save(store, step, "second")
            except CheckpointError as error:
                message = str(error)
        results.append((message, check(store.newest(), ranks=2)))
        save(store, 30)
        assert names(root) == ["step-00000030"]
        if message is None:  # every write has had its turn
            return results


@pytest.mark.parametrize(
    ("victim", "step", "background"), [(0, 20, True), (0, 10, False), (1, 20, False), (1, 20, True)]
)
def test_a_full_disk_on_one_rank_stops_all_and_loses_nothing(tmp_path, victim, step, background):
    results, peer = run_ranks(2, fill_the_disk_at_each_write, tmp_path, victim, step, background)
    assert results == peer
    assert results[0][1] == (10, "first")
    assert results.pop() == (None, (step, "second"))
    for message, survivor in results:
        assert "No space left on device" in message and message.endswith(f"(on rank {victim})")
        assert survivor in [(10, "first"), (step, "second")]


def test_everything_is_synced_before_the_commit_and_the_commit_before_any_removal(tmp_path):
    store, events = make_store(tmp_path, keep_last=1), []
    save(store, 10)

    def record(name, args):
        events.append(os.fstat(args[0]).st_ino if name == "fsync" else name)

    with before_each([(os, "fsync"), (os, "rename")], record):
        save(store, 20)
    folder = tmp_path / "step-00000020"
    commit, removal = [i for i, event in enumerate(events) if event == "rename"]
    assert {path.stat().st_ino for path in [folder, *folder.rglob("*")]} <= set(events[:commit])
    assert tmp_path.stat().st_ino in events[commit:removal]


def refusals(root):
    store, rank = make_store(root, background=True), my_rank()
    save(store, 1)
    weight = tensors_at(1)["model.w"]
    attempts = [
        lambda: store.save(2, {}, {}, rank_state={"file": object() if rank else 0}),
        lambda: store.save(2, {"w": weight[rank:]}, {}),
        lambda: store.save(2, {"w": [1.0] if rank else weight}, {}),
        lambda: store.newest().load({"typo" if rank else "model.w": weight}, world()),
        lambda: save(make_store(root / f"node-{rank}"), 2),
    ]
    messages = []
    for attempt in attempts:
        with pytest.raises(CheckpointError) as caught:
            attempt()
        messages.append(str(caught.value))
    return messages


def test_a_mistake_on_one_rank_raises_one_message_on_all(tmp_path):
    messages, peer = run_ranks(2, refusals, tmp_path)
    expected = ["state['file']", "disagree on the shape", "w has type list", "typo", "ranks share"]
    for text, message, theirs in zip(expected, messages, peer, strict=True):
        assert text in message and message == theirs.replace("node-1", "node-0")
