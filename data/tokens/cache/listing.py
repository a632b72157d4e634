"""Lists what the cache holds, and deletes it. It touches no file that it did not name itself."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from .entry import SUMMARY
from .folder import ABANDONED_SECONDS, Cache, last_changed
from .sealed_json import read_sealed

_OUR_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{32})?(\.partial|\.lock)?")
_OUR_FILE = re.compile(
    r"(tokens|roles|index|index_ends|checksums|images|image_bytes)\.bin|summary(\.json)?"
)

ItemKind = Literal["tokens", "unusable", "notes"]


class CacheItem(NamedTuple):
    path: Path
    kind: ItemKind  # `unusable` is damaged, left by a killed job, or in an earlier format
    size: int
    last_used: float
    origin: str | None = None
    documents: int = 0

    def delete(self) -> None:
        for file in _files(self.path):
            file.unlink(missing_ok=True)
        with suppress(OSError):  # It may be a file, or still hold one of the user's.
            self.path.rmdir()


def list_cache(cache: Cache) -> Iterator[CacheItem]:
    """Yields all but the drafts that a job may still be writing."""
    earlier_notes = cache.folder / "hashes"
    for folder in (cache.entries, cache.drafts, cache.notes, cache.locks, earlier_notes):
        for path in sorted(folder.iterdir()) if folder.is_dir() else ():
            with suppress(FileNotFoundError):  # a job may have just renamed it
                if _OUR_NAME.fullmatch(path.name) and (item := _item(path, cache)):
                    yield item


def _files(path: Path) -> list[Path]:
    return [p for p in path.iterdir() if _OUR_FILE.fullmatch(p.name)] if path.is_dir() else [path]


def _item(path: Path, cache: Cache) -> CacheItem | None:
    used = last_changed(path)
    if not path.is_dir():
        return CacheItem(path, "notes", path.stat().st_size, used)
    size = sum(file.stat().st_size for file in _files(path))
    if path.parent == cache.drafts and time.time() - used < ABANDONED_SECONDS:
        return None
    if path.parent == cache.entries and (summary := read_sealed(path / SUMMARY)):
        return CacheItem(path, "tokens", size, used, summary["origin"], summary["documents"])
    return CacheItem(path, "unusable", size, used)
