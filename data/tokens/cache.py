"""Caches tokenised data on disk, so that a source is tokenised only once.

Each entry is a folder named by a hash of its inputs, so changed inputs get a new entry and nothing
needs invalidating. An entry is built in a temporary folder and then renamed, so other processes see
it either whole or not at all.
"""

import hashlib
import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from ..errors import DataError

# Increase this whenever a code change makes the same files and options give a different entry.
_VERSION = 4
_HASH_BLOCK = 1 << 26
_WORTH_REMEMBERING = 1 << 20
CLOCK_TICK_NS = 2 * 10**9  # the coarsest timestamp resolution among file systems
_ABANDONED_SECONDS = 3600  # a partial entry idle for this long is assumed to be a killed job's
_SUMMARY = "summary.json"


@dataclass
class Summary:
    """The metadata of a cache entry, which is saved as JSON beside the entry's arrays."""

    dtypes: list[str] = field(default_factory=list)  # the dtype of each token file
    offsets: list[int] = field(default_factory=list)  # each token file's header size, in bytes
    content: str = ""
    highest_id: int = 0
    groups: list[str] = field(default_factory=list)
    skipped: int = 0
    first_skipped: tuple[int, int] | None = None  # file number, line
    stop_ids: list[int] = field(default_factory=list)  # the tokens that end replies
    # For each thing to warn of: the advice, the count of documents, and the first's file and line.
    notices: dict[str, tuple[str, int, int, int]] = field(default_factory=dict)


def stamp(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]


class Cache:
    def __init__(self, folder: Path | None) -> None:
        chosen = folder or os.environ.get("HELDOUT_CACHE") or "~/.cache/heldout"
        self.folder = Path(chosen).expanduser().absolute()

    def content_hash(self, path: Path) -> str:
        """Returns a hash of the file's content.

        The hash of a large file is remembered until the file's size, inode or timestamps change.
        """
        state = stamp(path)
        if state[0] < _WORTH_REMEMBERING:
            return _hash_file(path, state[0])
        memo = self.folder / "hashes" / _key([str(path.resolve()), state])
        with suppress(OSError):
            if len(known := memo.read_text()) == 64:
                return known
        started = time.time_ns()
        digest = _hash_file(path, state[0])
        # A second write within one tick of the clock would leave the times as they are.
        if started - state[2] > CLOCK_TICK_NS and stamp(path) == state:
            with suppress(OSError):  # A filled cache may be read-only.
                memo.parent.mkdir(parents=True, exist_ok=True)
                memo.write_text(digest)
        return digest

    def entry(self, inputs: object, build: Callable[[Path], Summary]) -> tuple[Path, Summary]:
        """Returns the folder and summary of the entry for `inputs`, building it if necessary.

        One process builds a missing or damaged entry, while the others wait on a file lock. The
        lock only saves work, and correctness does not depend on it. If it holds only within a node,
        as on Lustre with `localflock`, each node builds in its own folder and the first to finish
        is used.
        """
        folder = self.folder / "tokens" / _key([_VERSION, inputs])
        if summary := _load(folder):
            return folder, summary
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                summary = _load(folder) or _build(folder, build)
        except OSError as error:
            if not (summary := _load(folder)):  # a build fails if another node finished first
                raise DataError(
                    f"cannot write the token cache in {self.folder} ({error.strerror or error}); "
                    "set data.cache_dir or HELDOUT_CACHE to a writable folder with room"
                ) from None
        return folder, summary


def _build(folder: Path, build: Callable[[Path], Summary]) -> Summary:
    _remove_attempts(folder, untouched_for=_ABANDONED_SECONDS)
    partial = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
    partial.mkdir()
    try:
        summary = build(partial)
        _seal(partial, summary)
        if not folder.exists():
            partial.rename(folder)  # fails if another node published the entry first
        elif not _load(folder):
            # Repair the damaged entry file by file, with the summary last, so that another node
            # that is also repairing it never finds a file missing.
            for path in sorted(partial.iterdir(), key=lambda path: path.name == _SUMMARY):
                path.replace(folder / path.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    _remove_attempts(folder, untouched_for=-math.inf)
    return summary


def _remove_attempts(folder: Path, untouched_for: float) -> None:
    """Removes the partial builds of an entry that have been idle for `untouched_for` seconds.

    Such a build may still be running on another node.
    """
    for attempt in folder.parent.glob(f"{folder.name}.*partial"):
        with suppress(OSError):
            touched = max(path.stat().st_mtime for path in (attempt, *attempt.iterdir()))
            if time.time() - touched > untouched_for:
                # Rename it first, so that its builder cannot publish a half-deleted folder.
                doomed = attempt.rename(folder.with_suffix(f".{uuid.uuid4().hex}.partial"))
                shutil.rmtree(doomed)


def _key(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def _hash_file(path: Path, size: int) -> str:
    """Hashes a file. A large file's blocks are hashed in parallel, and those hashes combined."""

    def block(start: int) -> bytes:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            file.seek(start)
            for _ in range(start, min(start + _HASH_BLOCK, size), 1 << 20):
                digest.update(file.read(1 << 20))
        return digest.digest()

    if size <= _HASH_BLOCK:
        return block(0).hex()
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256(b"".join(pool.map(block, range(0, size, _HASH_BLOCK)))).hexdigest()


def _seal(folder: Path, summary: Summary) -> None:
    sizes = {}
    for path in folder.iterdir():
        sizes[path.name] = path.stat().st_size
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    (folder / _SUMMARY).write_text(json.dumps({"sizes": sizes, **asdict(summary)}))


def _load(folder: Path) -> Summary | None:
    try:
        saved = json.loads((folder / _SUMMARY).read_bytes())
        sizes = saved.pop("sizes")
        whole = all((folder / name).stat().st_size == size for name, size in sizes.items())
        return Summary(**saved) if whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
