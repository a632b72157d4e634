"""Writes and verifies the manifest, which has the size and checksum of each checkpoint file."""

import errno
import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from .atomic import naming
from .errors import CheckpointError, broken_link

# `rank_group` imports torch, which a command need not wait for to find or hold a checkpoint.
if TYPE_CHECKING:
    from .rank_group import RankGroup

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Digest:
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    step: int
    files: dict[str, Digest]  # by path within the checkpoint


@dataclass(frozen=True)
class Damage:
    reason: str


_SCHEMA = TypeAdapter(Manifest)


def write_file(path: Path, parts: Iterable[bytes | memoryview]) -> Digest:
    """Writes `parts` to `path`, syncs the file to disk, and returns its size and checksum.

    The checksum is computed from the bytes in memory, so that a faulty write fails verification.
    """
    checksum = hashlib.sha256()
    with naming(path), path.open("wb") as file:
        for part in parts:
            checksum.update(part)
            file.write(part)
        file.flush()
        os.fsync(file.fileno())
        return Digest(file.tell(), checksum.hexdigest())


def read_digest(path: Path) -> Digest:
    with naming(path), path.open("rb") as file:
        return Digest(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def sync(path: Path) -> None:
    """Makes a file's content, or a folder's entries, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_file(folder / MANIFEST, [_with_checksum(_SCHEMA.dump_python(manifest))])


def verify(folder: Path, ranks: "RankGroup") -> Manifest | Damage:
    """Checks every byte of a checkpoint, and returns its manifest or what is damaged.

    Every rank must call this, because the files are divided among the ranks.
    """
    manifest = ranks.first(lambda: read_manifest(folder))
    if isinstance(manifest, Damage):
        return manifest
    files = manifest.files
    my_files = sorted(files, key=lambda name: files[name].size)[ranks.rank :: ranks.size]

    def check_my_files() -> list[str]:
        with ThreadPoolExecutor(max_workers=4) as pool:
            faults = pool.map(lambda name: _fault(folder, name, files[name]), my_files)
            return [fault for fault in faults if fault]

    faults = sorted(fault for found in ranks.each(check_my_files) for fault in found)
    if not faults:
        return manifest
    return Damage(faults[0] + (f", and {len(faults) - 1} more" if len(faults) > 1 else ""))


def _with_checksum(fields: dict[str, Any]) -> bytes:
    """Returns a manifest's text in this format version, ending in a checksum of the rest."""
    body = {"format_version": FORMAT_VERSION, "step": fields["step"], "files": fields["files"]}
    checksum = hashlib.sha256(json.dumps(body).encode()).hexdigest()
    return json.dumps(body | {"sha256": checksum}, indent=2).encode() + b"\n"


def read_manifest(folder: Path) -> Manifest | Damage:
    path = folder / MANIFEST
    if not path.is_file():
        return Damage(broken_link(path) or f"{MANIFEST} is missing")
    try:
        text = path.read_bytes()
        fields = json.loads(text)
        if fields["format_version"] > FORMAT_VERSION and not _checksum_fits_our_version(fields):
            raise CheckpointError(
                f"{folder.name} has format {fields['format_version']} in its {MANIFEST}, but this "
                f"version of heldout reads formats up to {FORMAT_VERSION}; upgrade heldout"
            )
        if text == _with_checksum(fields):
            return _SCHEMA.validate_python(fields)
    except PermissionError:
        raise  # this is not damage, so the checkpoint must not be set aside
    except OSError as error:
        return Damage(f"{MANIFEST} is unreadable ({error.strerror})")
    except (ValueError, KeyError, TypeError, RecursionError):
        return Damage(f"{MANIFEST} is unreadable")
    return Damage(f"{MANIFEST} does not match its checksum")


def _checksum_fits_our_version(fields: dict[str, Any]) -> bool:
    """Returns whether the manifest's checksum is right once its version is taken to be ours.

    This tells a flipped bit in the version number from a format that really is newer.
    """
    if not {"step", "files", "sha256"} <= fields.keys():
        return False
    return bool(json.loads(_with_checksum(fields))["sha256"] == fields["sha256"])


def _fault(folder: Path, name: str, expected: Digest) -> str | None:
    path = folder / name
    try:
        if not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
            return f"{name} is outside the checkpoint"
        if not path.is_file():
            return f"{name} is missing"
        if (size := path.stat().st_size) != expected.size:
            return f"{name} has {size} bytes instead of {expected.size}"
        return None if read_digest(path) == expected else f"{name} does not match its checksum"
    except PermissionError:
        raise
    except OSError as error:
        return f"{name} is unreadable ({error.strerror})"
    except ValueError:
        return f"{MANIFEST} lists {name!r}, which no file can be called"
