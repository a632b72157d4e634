"""Fetches files from a local folder or the Hugging Face Hub, through the Hub client's cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import DataError

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
COMMIT = re.compile(r"[0-9a-f]{40}")
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
# Small files of which a repository has at least one. Asking for a file reveals a branch's commit,
# and works with a mirror that serves no API.
_PROBES = {"model": ("config.json", "tokenizer.json"), "dataset": (".gitattributes",)}


class HubRepo(NamedTuple):
    """A repository on the Hub, at a branch, tag or commit."""

    name: str
    revision: str = "main"
    kind: Literal["model", "dataset"] = "model"

    def __str__(self) -> str:
        return f"{'hf://datasets/' if self.kind == 'dataset' else ''}{self.name}@{self.revision}"


def split_revision(location: str) -> tuple[str, str | None]:
    """Splits `ORG/NAME@REVISION` in two. A local path has no revision, whatever its name."""
    name, _, revision = location.partition("@")
    if revision and HUB_ID.fullmatch(name) and not Path(location).expanduser().exists():
        return name, revision
    return location, None


def fetch(location: str, filename: str) -> Path | None:
    """Returns the local path of a model's or tokenizer's file, or None if it has no such file.

    `location` is a folder, a hub id, or a hub id with `@REVISION`.
    """
    folder = Path(location).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if folder.exists():
        raise DataError(f'"{location}" is a file; give the folder that holds {filename}')
    name, revision = split_revision(location)
    if not HUB_ID.fullmatch(name):
        raise DataError(f'no folder "{location}" (looked in {Path.cwd()})')
    return download(HubRepo(name, revision or "main"), filename)


def download(repo: HubRepo, filename: str) -> Path | None:
    """Returns the file's path in the cache, or None if the repository does not have it.

    A commit never changes, so what the cache knows of one is not asked again.
    """
    from huggingface_hub import constants, errors, hf_hub_download

    with explained_refusals(repo):
        if COMMIT.fullmatch(repo.revision) and _is_known_missing(repo, filename):
            return None
        try:
            return Path(
                hf_hub_download(repo.name, filename, repo_type=repo.kind, revision=repo.revision)
            )
        except errors.LocalEntryNotFoundError as error:
            # A mirror's 404 lacks the header by which the client tells a missing file from an
            # outage.
            status = http_status(error.__cause__)
            if status == 404:
                return None
            if status in (401, 403):
                raise _refused(repo, status) from None
            if _is_known_missing(repo, filename):
                return None
            if constants.HF_HUB_OFFLINE and cached_snapshot(repo):
                return None  # Offline, assume that the repository has only the downloaded files.
            raise unreachable(repo, f"its {filename}") from None
        except errors.EntryNotFoundError:
            return None


def resolve_commit(repo: HubRepo, known_file: str | None = None) -> str:
    """Returns the commit that a revision names, or offline, the one that it named when last seen.

    This usually takes one request. `known_file` is asked for if the usual small files are missing.
    """
    if COMMIT.fullmatch(repo.revision):
        return repo.revision
    probes = [*_PROBES[repo.kind], *filter(None, [known_file])]
    with explained_refusals(repo):
        # A downloaded file goes first, because the client falls back on it without a network.
        ordered = sorted(probes, key=lambda name: not isinstance(_cached(repo, name), str))
    for name in ordered:
        if path := download(repo, name):
            # The cache keeps each commit's files in a folder of its name.
            return path.parents[name.count("/")].name
    if commit := _cached_commit(repo):  # The Hub names the commit even for a missing file.
        return commit
    raise DataError(
        f"{_subject(repo)} the Hub has no {' or '.join(probes)} for it at revision "
        f'"{repo.revision}"; check the name and the revision'
    )


def cached_snapshot(repo: HubRepo) -> Path | None:
    """Returns the folder of the files that have been downloaded at this revision, if any have."""
    commit = _cached_commit(repo)
    folder = _cache_folder(repo) / "snapshots" / commit if commit else None
    return folder if folder and folder.is_dir() else None


@contextmanager
def explained_refusals(repo: HubRepo) -> Iterator[None]:
    """Turns the Hub client's errors into messages that say what to do."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise DataError(
            f'"{repo.name}" is gated: accept its terms on the Hub, then {_LOG_IN}'
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        what = "a dataset"
        if repo.kind == "model":
            what = f"a folder (looked in {Path.cwd()}) or a repository"
        raise DataError(
            f'"{repo.name}" is not {what} on the Hub; if it is private, {_LOG_IN}'
        ) from None
    except errors.RevisionNotFoundError:
        raise DataError(
            f'"{repo.name}" has no revision "{repo.revision}" on the Hub; give one of its '
            "branches, tags or commits"
        ) from None
    except OSError as error:
        if (status := http_status(error)) in (401, 403):
            raise _refused(repo, status) from None
        raise DataError(f'cannot download from "{repo}": {error}') from None


def unreachable(repo: HubRepo, what: str) -> DataError:
    at = "" if repo.revision == "main" else f" at revision {repo.revision}"
    return DataError(
        f"{_subject(repo)} {what}{at} is not downloaded, and the Hub cannot be reached; "
        "connect, give a folder, or set HF_HUB_OFFLINE=1 to use only what is downloaded"
    )


def http_status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _refused(repo: HubRepo, status: int | None) -> DataError:
    return DataError(
        f"{_subject(repo)} the Hub refuses it (HTTP {status}); check the name, or {_LOG_IN}"
    )


def _subject(repo: HubRepo) -> str:
    """Starts a message. A model's name may be a misspelt folder, so it says where we looked."""
    if repo.kind == "dataset":
        return f'dataset "{repo.name}":'
    return f'"{repo.name}" is not a folder (looked in {Path.cwd()}), and'


def _cached(repo: HubRepo, filename: str) -> object:
    """Returns the file's path if it is cached, a marker if it is known not to exist, or None."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(repo.name, filename, revision=repo.revision, repo_type=repo.kind)


def _is_known_missing(repo: HubRepo, filename: str) -> bool:
    return not isinstance(_cached(repo, filename), str | None)


def _cached_commit(repo: HubRepo) -> str | None:
    if COMMIT.fullmatch(repo.revision):
        return repo.revision
    ref = _cache_folder(repo) / "refs" / repo.revision
    return ref.read_text().strip() if ref.is_file() else None


def _cache_folder(repo: HubRepo) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"{repo.kind}s--{repo.name.replace('/', '--')}"
