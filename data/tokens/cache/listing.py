"""Lists what the cache holds, and deletes it. It touches no file that it did not name itself."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from .entry import SUMMARY
from .folder import ABANDONED_SECONDS, Cache, last_changed
from .sealed_json import read_sealed

_OUR_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{32})?(\.partial|\.lock)?")

ItemKind = Literal["tokens", "unusable", "notes"]


class CacheItem(NamedTuple):
    path: Path
    kind: ItemKind  # `unusable` is damaged, left by a killed job, or in an earlier format
    size: int
    last_used: float
    origin: str | None = None
    documents: int = 0

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            if self.path.is_dir() and not self.path.is_symlink():
                shutil.rmtree(self.path)
            else:
                self.path.unlink()


def list_cache(cache: Cache) -> Iterator[CacheItem]:
    """Yields all but the drafts that a job may still be writing."""
    earlier_notes = cache.folder / "hashes"
    for folder in (cache.entries, cache.drafts, cache.notes, cache.locks, earlier_notes):
        for path in sorted(folder.iterdir()) if folder.is_dir() else ():
            with suppress(FileNotFoundError):  # a job may have just renamed it
                if _OUR_NAME.fullmatch(path.name) and (item := _item(path, cache)):
                    yield item


def _item(path: Path, cache: Cache) -> CacheItem | None:
    used = last_changed(path)
    if not path.is_dir():
        return CacheItem(path, "notes", path.stat().st_size, used)
    size = sum(file.stat().st_size for file in path.iterdir())
    if path.parent == cache.drafts and time.time() - used < ABANDONED_SECONDS:
        return None
    if path.parent == cache.entries and (summary := read_sealed(path / SUMMARY)):
        return CacheItem(path, "tokens", size, used, summary["origin"], summary["documents"])
    return CacheItem(path, "unusable", size, used)
