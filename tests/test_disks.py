import errno
import os
import shutil

import pytest

from tests.disks import USER, read_only

pytestmark = pytest.mark.slow


def write(folder, size):
    try:
        (folder / f"rank-{os.environ['RANK']}").write_bytes(bytes(size))
    except OSError as error:
        return error.errno
    return os.geteuid(), shutil.disk_usage(folder).total


def test_the_disk_really_refuses_a_user_who_is_not_root(disk, tmp_path):
    disk.fill(leave=8192)
    assert disk.run_ranks(2, write, disk.path, 4096) == [(USER, 32 * 2**20)] * 2
    assert disk.run_ranks(1, write, disk.path, 4097) == [errno.ENOSPC]
    disk.free()
    disk.remount("ro")
    assert disk.run_ranks(1, write, disk.path, 1) == [errno.EROFS]
    disk.remount("rw")
    with read_only(disk.seen(disk.path)):
        assert disk.run_ranks(1, write, disk.path, 1) == [errno.EACCES]
    assert disk.run_ranks(1, write, disk.path, 2**20) == [(USER, 32 * 2**20)]
    assert not any(disk.path.iterdir())
