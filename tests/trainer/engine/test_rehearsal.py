import platform

import pytest
import torch

from heldout.trainer.devices.cpu import Cpu, keep_freed_memory
from heldout.trainer.engine.rehearsal import Headroom
from tests.memory import data_bytes, limit_to
from tests.ranks import run_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        torch.cuda.is_available() or platform.libc_ver()[0] != "glibc", reason="fills glibc's heap"
    ),
]


def _share_returned_after_a_failed_attempt():
    keep_freed_memory()
    limit, headroom, blocks = 2 * data_bytes(), Headroom(Cpu(torch.device("cpu"))), []
    limit_to(limit)
    headroom.hold()
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        while True:
            blocks.append(torch.empty(2**23, dtype=torch.uint8))
    del blocks[::2]  # half of the heap is free, in no piece as large as the headroom
    headroom.hold()
    before = data_bytes()
    headroom.close()
    return (before - data_bytes()) / limit


def test_the_headroom_outlasts_a_fragmented_heap_and_goes_back_to_the_system():
    share = run_ranks(1, _share_returned_after_a_failed_attempt)
    assert share == [pytest.approx(0.08, abs=0.005)]


def _hold_without_room():
    limit_to(data_bytes() + 2**22)
    with pytest.raises(MemoryError):
        Headroom(Cpu(torch.device("cpu"))).hold()


def test_no_room_for_the_headroom_is_running_out_of_memory():
    run_ranks(1, _hold_without_room)
