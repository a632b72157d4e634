"""Starting a job whose data is slow to prepare, or whose ranks may open few files."""

import os
import resource
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist

from heldout.data.tokens.cache.folder import Cache
from heldout.data.tokens.tokenising import Tokenising
from heldout.trainer import DataError, RunError
from heldout.trainer.parallel import heartbeat, open_files
from heldout.trainer.parallel.joining import join
from tests.data.helpers import no_lock
from tests.ranks import run_ranks, try_ranks
from tests.runs import changed, records, tiny, train

pytestmark = pytest.mark.slow

TIMEOUT = 6  # seconds


def _train_with_slow_tokenising(values, slow_rank, shared_cache):
    """Returns how many sources this rank tokenised. No rank's lock holds against another's."""
    write, built = Tokenising.finish, []

    def slow(*args):
        built.append(True)
        time.sleep(1.5 * TIMEOUT if dist.get_rank() == slow_rank and len(built) == 1 else 0)
        return write(*args)

    if not shared_cache:
        os.environ["HELDOUT_CACHE"] += f"/node-{dist.get_rank()}"
    with (
        patch.object(Tokenising, "finish", slow),
        patch.object(Cache, "claim", no_lock),
    ):
        train(values)
    return len(built)


@pytest.mark.parametrize(("slow_rank", "shared", "built"), [(0, True, [3, 0]), (1, False, [3, 3])])
def test_tokenising_may_take_longer_than_the_timeout(tmp_path, slow_rank, shared, built):
    values = tiny(tmp_path, parallelism={"distributed_timeout_minutes": TIMEOUT / 60})
    assert run_ranks(2, _train_with_slow_tokenising, values, slow_rank, shared) == built
    assert len(records(values, "train")) == 4


def _prepare(fate):
    def work():
        if dist.get_rank() == 1 and fate == "dies":
            os._exit(9)
        if dist.get_rank() == 1:
            threading.Event().wait(TIMEOUT + 4)

    with patch.object(heartbeat, "STUCK_SECONDS", 0), join(timedelta(seconds=TIMEOUT / 2)) as world:
        world.first_then_others("preparing", work)


@pytest.mark.parametrize(
    ("fate", "message"), [("dies", "another rank died"), ("blocks", "rank 1 has been stuck")]
)
def test_nobody_waits_for_a_rank_that_is_dead_or_stuck_and_not_slow(fate, message):
    first, _ = try_ranks(2, _prepare, fate, deadline=60)
    assert isinstance(first.error, RunError) and message in str(first.error)


def _all_block():
    with (
        patch.object(heartbeat, "STUCK_SECONDS", 0),
        join(timedelta(seconds=TIMEOUT / 2)) as world,
        world.together("waiting for a subprocess"),
    ):
        threading.Event().wait(TIMEOUT)
    return world.gather(world.rank)


def test_ranks_that_are_all_blocked_for_as_long_hold_nobody_up():
    assert run_ranks(2, _all_block) == [[0, 1]] * 2


def test_a_bad_file_is_read_by_one_rank_and_reported_by_all(tmp_path):
    values = tiny(tmp_path)
    Path(values["data"]["train"]).write_text('{"text": "a"}\n{"text": \n')
    outcomes = try_ranks(2, train, values, deadline=60)
    assert all(isinstance(outcome.error, DataError) for outcome in outcomes)
    (message,) = {str(outcome.error) for outcome in outcomes}
    assert message.startswith("data.train: ") and "train.jsonl:2" in message


def open_now():
    return len(list(Path("/proc/self/fd").iterdir()))


def _sockets_of_the_host_groups():
    before = open_now()
    with join(timedelta(minutes=1)) as world:
        for_saving = world.new_host_group()
        for group in (world.host, for_saving):
            dist.barrier(group)
        return open_now() - before


@pytest.mark.parametrize("ranks", [2, 5])
def test_the_count_of_sockets_is_gloos_own(ranks):
    assert set(run_ranks(ranks, _sockets_of_the_host_groups)) == {open_files.sockets_needed(ranks)}


def _train_with_no_file_to_spare(values):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_now() + 2, hard))
    train(values)


def test_a_job_raises_a_soft_limit_that_is_too_low(tmp_path):
    values = changed(tiny(tmp_path), training={"train_iters": 1})
    run_ranks(2, _train_with_no_file_to_spare, values)
    assert len(records(values, "train")) == 1


def _limits_for_512_ranks(hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    open_files.raise_limit(512)
    return resource.getrlimit(resource.RLIMIT_NOFILE)


def test_512_ranks_take_what_the_hard_limit_allows_or_say_that_it_is_too_low():
    assert run_ranks(1, _limits_for_512_ranks, 2048) == [(2048, 2048)]
    (outcome,) = try_ranks(1, _limits_for_512_ranks, 1024)
    assert isinstance(outcome.error, RunError)
    assert "at least 1,094 open files, but the hard limit here is 1,024" in str(outcome.error)
