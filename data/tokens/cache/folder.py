"""Defines `Cache`, the folder in which processes share what they have worked out from data files.

Everything in it is named by a hash of its inputs, so changed inputs get a new name and nothing
needs invalidating. An entry is built as a draft and then renamed, so other processes see it either
whole or not at all. Locks only save work, and correctness does not depend on them. Where a lock
holds only within a node, as on Lustre with `localflock`, the first draft to be finished is kept.
"""

import hashlib
import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar, cast

from filelock import FileLock, Timeout

from ...errors import DataError
from .entry import SUMMARY, CacheEntry
from .sealed_json import read_sealed, write_sealed

T = TypeVar("T")

# Increase this whenever a code change makes the same files and options give a different entry.
_VERSION = 6
_HASH_BLOCK = 1 << 26
_WORTH_REMEMBERING = 1 << 20
CLOCK_TICK_NS = 2 * 10**9  # the coarsest timestamp resolution among file systems
ABANDONED_SECONDS = 3600  # a draft that is idle for this long is taken to be a killed job's
USE_RESOLUTION_SECONDS = 3600


def stamp(path: Path) -> list[int]:
    with reading(path):
        stat = path.stat()
    return [stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]


def key_for(inputs: object) -> str:
    return hashlib.sha256(json.dumps([_VERSION, inputs], sort_keys=True).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: Path | None) -> None:
        chosen = folder or os.environ.get("HELDOUT_CACHE") or "~/.cache/heldout"
        self.folder = Path(chosen).expanduser().absolute()
        self.entries, self.drafts = self.folder / "tokens", self.folder / "drafts"
        self.notes, self.locks = self.folder / "notes", self.folder / "locks"

    def known_hash(self, path: Path) -> str | None:
        """Returns a hash of the file's content if that is quick: it is small, or was hashed before.

        A hash is remembered until the file's size, inode or timestamps change.
        """
        state = stamp(path)
        if state[0] < _WORTH_REMEMBERING:
            return hash_file(path)
        return cast(str | None, self._note([str(path.resolve()), state]))

    def content_hash(self, path: Path) -> str:
        if known := self.known_hash(path):
            return known
        started, state = time.time_ns(), stamp(path)
        digest = hash_file(path)
        # A second write within one tick of the clock would leave the times as they are.
        if started - state[2] > CLOCK_TICK_NS and stamp(path) == state:
            self._write_note([str(path.resolve()), state], digest)
        return digest

    def remember(self, inputs: object, compute: Callable[[], T]) -> T:
        """Returns what `compute` gives, which must be JSON. Only the first process runs it."""
        if (known := self._note(inputs)) is None:
            with self.claim(inputs):
                if (known := self._note(inputs)) is None:
                    known = compute()
                    self._write_note(inputs, known)
        return cast(T, known)

    @contextmanager
    def claim(self, work: object, *, wait: bool = True) -> Iterator[bool]:
        """Locks a piece of work. Without `wait`, it gives False if another process has the lock."""
        with ExitStack() as stack:
            claimed = True
            try:
                self.locks.mkdir(parents=True, exist_ok=True)
                lock = FileLock(self.locks / key_for(work))
                stack.enter_context(lock.acquire(blocking=wait))
            except Timeout:
                claimed = False
            except OSError:
                pass  # A filled cache may be read-only. If it must be written, that will say so.
            yield claimed

    def load(self, key: str, token_file: str | None) -> CacheEntry | None:
        if entry := CacheEntry.load(self.entries / key, token_file):
            self.mark_as_used(key)
        return entry

    def mark_as_used(self, key: str) -> None:
        _mark_as_used(self.entries / key / SUMMARY)

    def discard(self, key: str) -> None:
        """Has the next process that opens this entry build it again."""
        try:
            (self.entries / key / SUMMARY).unlink(missing_ok=True)
        except OSError as error:
            raise self.write_error(error) from None

    @contextmanager
    def draft(self, key: str) -> Iterator[Path]:
        """Gives an empty folder in which to build an entry, and removes it unless published."""
        self._remove_drafts(key, idle_for=ABANDONED_SECONDS)
        draft = self._new_draft(key)
        draft.mkdir(parents=True)
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def publish(self, draft: CacheEntry) -> CacheEntry:
        key, token_file = draft.summary.key, draft.token_file
        folder = self.entries / key
        self.entries.mkdir(exist_ok=True)
        if not folder.exists():
            Path(draft.folder).rename(folder)  # fails if another node published the entry first
        elif other := CacheEntry.load(folder, token_file):
            return other
        else:
            # Mend the damaged entry file by file, with the summary last, so that another node
            # that is also mending it never finds a file missing.
            for path in sorted(Path(draft.folder).iterdir(), key=lambda p: p.name == SUMMARY):
                path.replace(folder / path.name)
        self._remove_drafts(key, idle_for=-math.inf)
        return CacheEntry(str(folder), draft.summary, token_file)

    def write_error(self, error: OSError) -> DataError:
        return DataError(
            f"cannot write the token cache in {self.folder} ({error.strerror or error}); set "
            "data.cache_dir or HELDOUT_CACHE to a writable folder with room, or free some with "
            "`heldout cache`"
        )

    def _note(self, inputs: object) -> object:
        path = self.notes / key_for(inputs)
        if (value := read_sealed(path)) is not None:
            _mark_as_used(path)
        return value

    def _write_note(self, inputs: object, value: object) -> None:
        with suppress(OSError):  # A note only saves time.
            self.notes.mkdir(parents=True, exist_ok=True)
            write_sealed(self.notes / key_for(inputs), value)

    def _new_draft(self, key: str) -> Path:
        return self.drafts / f"{key}.{uuid.uuid4().hex}"

    def _remove_drafts(self, key: str, idle_for: float) -> None:
        """Removes an entry's idle drafts. One may still be in the making, on another node."""
        for draft in self.drafts.glob(f"{key}.*"):
            with suppress(OSError):
                if time.time() - last_changed(draft) > idle_for:
                    # Rename it first, so that its builder cannot publish a half-deleted folder.
                    shutil.rmtree(draft.rename(self._new_draft(key)))


def last_changed(path: Path) -> float:
    """Returns when a file, or a folder or any file in it, was last written or marked as used."""
    return max(each.stat().st_mtime for each in (path, *path.glob("*")))


def _mark_as_used(path: Path) -> None:
    with suppress(OSError):
        if time.time() - path.stat().st_mtime > USE_RESOLUTION_SECONDS:
            os.utime(path)


def hash_file(path: Path) -> str:
    """Hashes a file. A large file's blocks are hashed in parallel, and those hashes combined."""
    size = stamp(path)[0]

    def block(start: int) -> bytes:
        digest = hashlib.sha256()
        with reading(path), path.open("rb") as file:
            file.seek(start)
            for _ in range(start, min(start + _HASH_BLOCK, size), 1 << 20):
                digest.update(file.read(1 << 20))
        return digest.digest()

    if size <= _HASH_BLOCK:
        return block(0).hex()
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256(b"".join(pool.map(block, range(0, size, _HASH_BLOCK)))).hexdigest()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Tells a failure to read the user's file from a failure to write the cache."""
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read {path} ({error.strerror or error})") from None
