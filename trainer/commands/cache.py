"""`heldout cache`: show what the token cache holds, or clear it."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from ...data.errors import labelled
from ...data.reading.files import find_files
from ...data.tokens.cache.folder import Cache
from ...data.tokens.cache.listing import CacheItem, list_cache
from ..recipe.recipe import Recipe
from ..tracking.console import Console

_MOST_FILES = 5  # A folder with more gets one line for them all.
_NAMES = {
    "unusable": "(damaged, abandoned or in an earlier format)",
    "notes": "(hashes, plans and locks)",
}


def cache(
    recipe: Recipe | None, folder: Path | None, clear: bool, unused_for: float | None, as_json: bool
) -> None:
    store = Cache(folder or (recipe.data.cache_dir if recipe else None))
    items = list(list_cache(store))
    if recipe:
        files = _files_of(recipe)
        items = [item for item in items if item.origin and Path(item.origin).resolve() in files]
    if unused_for is not None:
        items = [item for item in items if time.time() - item.last_used >= unused_for * 86400]

    console, size = Console(enabled=not as_json), decimal(sum(item.size for item in items))
    if items:
        console.table(_table(items))
    for item in items:
        if clear:
            item.delete()
        if as_json:
            print(json.dumps(item._asdict() | {"path": str(item.path)}))
    console.say(f"Deleted {size} from {store.folder}" if clear else f"{size} in {store.folder}")


def _files_of(recipe: Recipe) -> set[Path]:
    files: set[Path] = set()
    for label, source in recipe.sources().items():
        with labelled(label):
            files.update(file.path.resolve() for file in find_files(source, label))
    return files


def _table(items: Sequence[CacheItem]) -> Table:
    in_folder = Counter(Path(origin).parent for origin in {i.origin for i in items} if origin)
    lines: dict[str, list[CacheItem]] = defaultdict(list)
    for item in items:
        if item.origin is None:
            lines[_NAMES[item.kind]].append(item)
        else:
            folder = Path(item.origin).parent
            lines[f"{folder}/" if in_folder[folder] > _MOST_FILES else item.origin].append(item)
    table = Table(box=None)
    table.add_column("made from", overflow="fold")
    for heading in ("entries", "documents", "size", "last used"):
        table.add_column(heading, justify="right", no_wrap=True)
    for name, members in sorted(lines.items(), key=lambda line: -sum(i.size for i in line[1])):
        documents = sum(item.documents for item in members)
        table.add_row(
            Text(name),
            f"{len(members):,}",
            f"{documents:,}" if members[0].origin else "",
            decimal(sum(item.size for item in members)),
            date.fromtimestamp(max(item.last_used for item in members)).isoformat(),
        )
    return table
