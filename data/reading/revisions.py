"""Pins the models and datasets that a run takes from the Hugging Face Hub to commits.

A branch moves when its owner pushes. A run records the commit that each branch named at its start,
so that it reads the same files when it is resumed.
"""

from collections.abc import Mapping
from pathlib import Path

from ..config import Source
from ..errors import DataError
from .hub import HUB_ID, HubRepo, resolve_commit, split_revision
from .hub_datasets import is_hub_path, named_file, parse_hub_path


class Revisions:
    """The commits of one run. `commits` maps each `NAME@REVISION` to its commit, as plain JSON."""

    def __init__(self, recorded: Mapping[str, str] | None = None) -> None:
        """`recorded` is the `commits` of an earlier start, which are used without a request."""
        self.commits: dict[str, str] = dict(recorded or {})

    def model(self, name: str, revision: str | None = None) -> str:
        """Returns `ORG/NAME@COMMIT` for a hub model or tokenizer, and any other name unchanged."""
        repo, own = split_revision(name)
        is_local = name == "bytes" or name.endswith(".json") or Path(name).expanduser().exists()
        if is_local and revision:
            raise DataError(
                f'model.revision is for a model on the Hub, but "{name}" is local; remove it'
            )
        if is_local or not HUB_ID.fullmatch(repo):
            return name  # If it is a wrong path, the code that reads it says so.
        if own and revision and own != revision:
            raise DataError(
                f'model.revision is "{revision}", but "{name}" names another; remove one of them'
            )
        return str(self._pin(HubRepo(repo, revision or own or "main")))

    def source(self, source: Source) -> Source:
        """Returns the source with each of its `hf://` paths at a commit."""
        return source.model_copy(update={"path": tuple(map(self._path, source.path))})

    def _path(self, path: str) -> str:
        if not is_hub_path(path):
            return path
        repo, inside = parse_hub_path(path)
        return f"{self._pin(repo, named_file(inside))}/{inside}".removesuffix("/")

    def _pin(self, repo: HubRepo, known_file: str | None = None) -> HubRepo:
        if str(repo) not in self.commits:
            commit = resolve_commit(repo, known_file)
            if commit == repo.revision:
                return repo  # Pinning a name twice records nothing more.
            self.commits[str(repo)] = commit
        return repo._replace(revision=self.commits[str(repo)])
