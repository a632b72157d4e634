"""A small disk that really fills up or turns read-only, for a user who really is not root.

The disk is a tmpfs in a private mount namespace, so nothing is mounted on the machine, and no
privilege is needed. A process that enters the namespace also becomes an ordinary user with no
capabilities. That user owns the same files as the test, so Python and `tmp_path` stay readable,
but permissions bind it: it cannot write in a folder that `chmod` has made read-only.

    def test_a_full_disk(disk):
        disk.fill()
        outcomes = disk.try_ranks(2, train_in, disk.path / "run")
        disk.free()
"""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests import ranks

USER = 1000
_NEW_USER_NAMESPACE, _CAPABILITY_VERSION = 0x10000000, 0x20080522
_LIBC = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Disk:
    path: Path  # where the disk is, for a process that has entered
    holder: int  # the process that keeps the namespace alive

    def seen(self, path):
        """The name by which a process that has not entered, such as the test, reaches `path`."""
        return Path(f"/proc/{self.holder}/root{path}")

    def enter(self):
        """Makes this process, which must have one thread, an ordinary user who sees the disk.

        It cannot be undone. For a subprocess, give it as `preexec_fn`.
        """
        self._join()
        _check(_LIBC.unshare(_NEW_USER_NAMESPACE))
        Path("/proc/self/uid_map").write_text(f"{USER} 0 1")
        Path("/proc/self/gid_map").write_text(f"{USER} 0 1")
        header, none = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
        _check(_LIBC.capset(header, none))

    def run_ranks(self, world_size, function, *args, **options):
        return ranks.run_ranks(world_size, function, *args, before=self.enter, **options)

    def try_ranks(self, world_size, function, *args, **options):
        return ranks.try_ranks(world_size, function, *args, before=self.enter, **options)

    def fill(self, leave=0):
        """Takes all of the free space but `leave` bytes. A file takes whole pages of 4 kB."""
        self.free()
        with self._ballast().open("wb", buffering=0) as file:
            with suppress(OSError):
                while True:
                    file.write(bytes(2**20))
            file.truncate(max(0, file.tell() - leave))

    def free(self):
        self._ballast().unlink(missing_ok=True)

    def remount(self, mode):
        """`mode` is "ro" or "rw"."""
        command = ["mount", "-o", f"remount,bind,{mode}", self.path]
        subprocess.run(command, preexec_fn=self._join, check=True)

    def _ballast(self):
        has_entered = self.path.is_mount()
        return (self.path if has_entered else self.seen(self.path)) / "ballast"

    def _join(self):
        folder = Path.cwd()
        with (
            Path(f"/proc/{self.holder}/ns/user").open() as users,
            Path(f"/proc/{self.holder}/ns/mnt").open() as mounts,
        ):
            _check(_LIBC.setns(users.fileno(), 0))
            _check(_LIBC.setns(mounts.fileno(), 0))
        os.chdir(folder)


class NoDiskError(Exception):
    """This machine does not let a process have a mount namespace of its own."""


@contextmanager
def small_disk(path, megabytes=32):
    """Yields a new `Disk` at `path`. Its files are gone once the block ends."""
    if not shutil.which("unshare"):
        raise NoDiskError("this machine has no `unshare`")
    path.mkdir(parents=True, exist_ok=True)
    # `cat` ends when its input closes, so the holder does not outlive even a killed test.
    script = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && echo mounted && exec cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, path], text=True, **pipes) as sh:
        try:
            if (said := sh.stdout.readline().strip()) != "mounted":
                raise NoDiskError(f"this machine allows no private tmpfs: {said}")
            yield Disk(path.resolve(), sh.pid)
        finally:
            sh.kill()


@pytest.fixture
def disk(tmp_path):
    try:
        with small_disk(tmp_path / "disk") as mounted:
            yield mounted
    except NoDiskError as error:
        pytest.skip(str(error))


@contextmanager
def read_only(folder):
    """Takes away the permission to write in `folder` and all below it, until the block ends."""
    modes = {path: path.stat().st_mode for path in [folder, *folder.rglob("*")]}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


def _check(status):
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
