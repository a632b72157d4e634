"""Moves what a user made out of the way, where heldout is about to delete or replace it."""

import itertools
import os
from pathlib import Path

from .manifest import MANIFEST, Digest, Manifest, read_digest

_ALWAYS_HASHED_BYTES = 1 << 20


def unused(path: Path) -> Path:
    """Returns `path`, or if that is taken, the first free one of `path-2`, `path-3` and so on."""
    numbered = (path.with_name(f"{path.name}-{n}") for n in itertools.count(2))
    return next(p for p in itertools.chain([path], numbered) if not os.path.lexists(p))


def not_as_saved(folder: Path, manifest: Manifest) -> list[Path]:
    """Returns the files, links and folders of a checkpoint that were added or changed later."""
    saved = {folder / name: digest for name, digest in manifest.files.items()}
    saved_folders = {parent for path in saved for parent in path.parents}
    saved_at = (folder / MANIFEST).stat().st_mtime_ns

    def within(parent: Path) -> list[Path]:
        found = []
        for path in sorted(parent.iterdir()):
            if path.is_symlink():
                found.append(path)
            elif path.is_dir():
                found += within(path) if path in saved_folders else [path] * any(path.iterdir())
            elif path not in saved or _has_changed(path, saved[path], saved_at):
                found.append(path)
        return found

    # NFS keeps a deleted file that is still open under a name that begins with ".nfs".
    return [p for p in within(folder) if p != folder / MANIFEST and not p.name.startswith(".nfs")]


def _has_changed(path: Path, saved: Digest, saved_at: int) -> bool:
    if not path.is_file() or (now := path.stat()).st_size != saved.size:
        return True
    # Tensors take long to hash, so a large file is trusted unless it is newer than the manifest.
    is_trusted = now.st_size > _ALWAYS_HASHED_BYTES and now.st_mtime_ns <= saved_at
    return not is_trusted and read_digest(path) != saved
