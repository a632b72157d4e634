"""Presents a dataset on the Hugging Face Hub as paths, so that files are chosen before download.

A dataset's paths are spelled `hf://datasets/ORG/NAME[@REVISION]/PATH`, as in `datasets` and pandas.
"""

import hashlib
import json
import logging
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from ..errors import DataError
from .hub import (
    HubRepo,
    cached_snapshot,
    download,
    explained_refusals,
    http_status,
    resolve_commit,
    unreachable,
)

logger = logging.getLogger(__name__)

_DATASET_PATH = re.compile(
    r"hf://datasets/(?P<name>\w[\w.-]*/\w[\w.-]*)"
    r"(@(?P<revision>refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(/+(?P<inside>.*))?"
)
_WILDCARD = re.compile(r"[*?[]")
_MEGATRON_HALVES = {".bin": ".idx", ".idx": ".bin"}
_PARALLEL_DOWNLOADS = 8

Parts = tuple[str, ...]


def is_hub_path(path: str) -> bool:
    return path.startswith("hf://")


def parse_hub_path(path: str) -> tuple[HubRepo, str]:
    """Returns the dataset that an `hf://` path names, and the path or glob inside it."""
    match = _DATASET_PATH.fullmatch(path)
    if not match or ".." in (match["inside"] or "").split("/"):
        raise DataError(
            f'"{path}" is not a path in a dataset; write hf://datasets/ORG/NAME/PATH, or '
            "hf://datasets/ORG/NAME@REVISION/PATH"
        )
    revision = unquote(match["revision"] or "main")  # A branch's own slash is written as %2F.
    if revision == "~parquet":
        revision = "refs/convert/parquet"
    return HubRepo(match["name"], revision, "dataset"), match["inside"] or ""


def named_file(inside: str) -> str | None:
    """Returns a path inside a dataset if it looks like one file's, and not a folder's or a glob."""
    path = PurePosixPath(inside)
    return str(path) if path.suffix and not _WILDCARD.search(inside) else None


@dataclass(frozen=True, order=True)
class HubPath:
    """A path in a dataset at one commit, with the methods of `Path` that choosing files needs."""

    parts: Parts
    repo: HubRepo
    # The names in each folder that was listed. A file has an entry too, with no names.
    tree: Mapping[Parts, set[str]] = field(compare=False, repr=False)

    def __str__(self) -> str:
        return "/".join([str(self.repo), *self.parts])

    def __truediv__(self, name: str) -> "HubPath":
        return replace(self, parts=self.parts + PurePosixPath(name).parts)

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def parent(self) -> "HubPath":
        return replace(self, parts=self.parts[:-1])

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_suffix(self, suffix: str) -> "HubPath":
        return self.parent / (self.name.removesuffix(self.suffix) + suffix)

    def exists(self) -> bool:
        return self.parts in self.tree

    def is_dir(self) -> bool:
        return bool(self.tree.get(self.parts))

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def iterdir(self) -> Iterator["HubPath"]:
        return (self / name for name in self.tree.get(self.parts, ()))

    def glob(self, pattern: str) -> Iterator["HubPath"]:
        """Matches as the `glob` module does: `*` stays in one folder, and skips hidden names."""
        first, _, rest = pattern.partition("/")
        if first == "**" and rest:  # It may stand for no folder at all.
            yield from self.glob(rest)
        for child in self.iterdir():
            hidden = child.name.startswith(".") and not first.startswith(".")
            if fnmatchcase(child.name, first) and not hidden:
                if not rest:
                    yield child
                if first == "**" or rest:
                    yield from child.glob(pattern if first == "**" else rest)

    def expand(self) -> Iterator["HubPath"]:
        """Yields the paths that this one matches as a glob."""
        return replace(self, parts=()).glob("/".join(self.parts))

    def read_bytes(self) -> bytes:
        return self.download().read_bytes()

    def download(self) -> Path:
        if path := download(self.repo, "/".join(self.parts)):
            return path
        raise DataError(
            f"{self} is not downloaded, and the Hub did not supply it; connect, and unset "
            "HF_HUB_OFFLINE"
        )


def open_hub_path(path: str, label: str) -> HubPath:
    """Returns the path, which may be a glob or not exist, with the files around it listed.

    A file that is named in full needs no listing, which suits a mirror that serves no API.
    """
    repo, inside = parse_hub_path(path)
    file = named_file(inside)
    repo = repo._replace(revision=resolve_commit(repo, file))
    parts = PurePosixPath(inside).parts
    if file and (found := download(repo, file)) and found.is_file():
        files = [file]
        if other := _MEGATRON_HALVES.get(found.suffix):
            half = file.removesuffix(found.suffix) + other
            files += [half] if download(repo, half) else []
        return HubPath(parts, repo, _tree(files))
    literal = tuple(takewhile(lambda part: not _WILDCARD.search(part), parts))
    files = _files_under(repo, literal, label)
    if not files and parts and literal == parts:  # It is not a folder, so look beside it.
        files = _files_under(repo, parts[:-1], label)
    return HubPath(parts, repo, _tree(files))


def download_all(paths: Sequence[HubPath]) -> list[Path]:
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        return list(pool.map(HubPath.download, paths))


def _tree(files: Iterable[str]) -> dict[Parts, set[str]]:
    tree: dict[Parts, set[str]] = {}
    for file in files:
        parts = PurePosixPath(file).parts
        tree.setdefault(parts, set())
        for depth, name in enumerate(parts):
            tree.setdefault(parts[:depth], set()).add(name)
    return tree


def _files_under(repo: HubRepo, folder: Parts, label: str) -> list[str]:
    """Lists every file below a folder, asking the Hub only once for each commit.

    The list is kept, because the downloaded files alone cannot show that a glob's are all there.
    """
    from huggingface_hub import constants

    name = hashlib.sha256("/".join([str(repo), *folder]).encode()).hexdigest()[:32]
    kept = Path(constants.HF_ASSETS_CACHE) / "heldout" / "listings" / f"{name}.json"
    with suppress(OSError, ValueError):
        return list(json.loads(kept.read_bytes()))
    if constants.HF_HUB_OFFLINE and (snapshot := cached_snapshot(repo)):
        found = [path for path in snapshot.joinpath(*folder).rglob("*") if path.is_file()]
        if found:
            logger.warning(
                f"{label}: offline, so only the downloaded files of {repo} are read; "
                "the dataset may have more"
            )
        return [path.relative_to(snapshot).as_posix() for path in found]
    files = _ask_for_files(repo, "/".join(folder))
    with suppress(OSError):  # The cache may be read-only.
        kept.parent.mkdir(parents=True, exist_ok=True)
        partial = kept.with_suffix(f".{uuid.uuid4().hex}.partial")
        partial.write_text(json.dumps(files))
        partial.replace(kept)
    return files


def _ask_for_files(repo: HubRepo, folder: str) -> list[str]:
    from huggingface_hub import HfApi, errors
    from huggingface_hub.hf_api import RepoFile

    with explained_refusals(repo):
        try:
            entries = HfApi().list_repo_tree(
                repo.name,
                folder or None,
                recursive=True,
                revision=repo.revision,
                repo_type="dataset",
            )
            return [entry.path for entry in entries if isinstance(entry, RepoFile)]
        except errors.EntryNotFoundError:
            return []
        except errors.HfHubHTTPError as error:
            if type(error) is errors.HfHubHTTPError and http_status(error) == 404:
                raise DataError(
                    f'the server does not list the files of "{repo.name}", as a mirror may not; '
                    "give each file's whole path, and check its spelling"
                ) from None
            raise
        # Connection errors have no common class: it depends on the client's HTTP library.
        except Exception as error:
            raise DataError(f"{unreachable(repo, 'its list of files')} ({error})") from None
