"""The token cache: folders named by what went into them, which appear whole or not at all."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from .errors import DataError

# Raise it whenever the same files and options would give another entry.
_VERSION = 1
_HASH_BLOCK = 1 << 26
_WORTH_REMEMBERING = 1 << 20
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest that file systems have


@dataclass
class Summary:
    """What an entry knows beyond its arrays."""

    dtypes: list[str] = field(default_factory=list)  # of each token file
    offsets: list[int] = field(default_factory=list)  # and the bytes of its header
    content: str = ""
    highest_id: int = 0
    groups: list[str] = field(default_factory=list)
    skipped: int = 0
    first_skipped: tuple[int, int] | None = None  # file number, line


def stamp(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]


class Cache:
    def __init__(self, folder: Path | None) -> None:
        chosen = folder or os.environ.get("HELDOUT_CACHE") or "~/.cache/heldout"
        self.folder = Path(chosen).expanduser().absolute()

    def content_hash(self, path: Path) -> str:
        """A large file is read again only once its size, inode or times have changed."""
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
        if started - state[2] > _CLOCK_TICK_NS and stamp(path) == state:
            with suppress(OSError):  # A filled cache may be read-only.
                memo.parent.mkdir(parents=True, exist_ok=True)
                memo.write_text(digest)
        return digest

    def entry(self, inputs: object, build: Callable[[Path], Summary]) -> tuple[Path, Summary]:
        """One process builds a missing or damaged entry, while the others wait for it."""
        folder = self.folder / "tokens" / _key([_VERSION, inputs])
        if summary := _load(folder):
            return folder, summary
        partial = folder.with_suffix(".partial")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if summary := _load(folder):
                    return folder, summary
                for leftover in (folder, partial):
                    shutil.rmtree(leftover, ignore_errors=True)
                partial.mkdir()
                try:
                    summary = build(partial)
                    _seal(partial, summary)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        except OSError as error:
            raise DataError(
                f"cannot write the token cache in {self.folder} ({error.strerror or error}); "
                "set data.cache_dir or HELDOUT_CACHE to a writable folder with room"
            ) from None
        return folder, summary


def _key(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def _hash_file(path: Path, size: int) -> str:
    """A hash of the hashes of its blocks, which all cores can work on."""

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
    (folder / "summary.json").write_text(json.dumps({"sizes": sizes, **asdict(summary)}))


def _load(folder: Path) -> Summary | None:
    try:
        saved = json.loads((folder / "summary.json").read_bytes())
        sizes = saved.pop("sizes")
        whole = all((folder / name).stat().st_size == size for name, size in sizes.items())
        return Summary(**saved) if whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
