"""Where a run came from, which its folder records in `lineage.json`."""

import codecs
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from ...checkpointing.atomic import naming, replacing
from ..errors import RunError

_NOT_THE_MODEL = {"runs", "is_guess"}


def lineage_path(run_dir: Path) -> Path:
    return run_dir / "lineage.json"


class Origin(BaseModel):
    """A model that changes are measured from, and how to build it again."""

    model: dict[str, Any] | None  # a recipe's `model` section; None for a user's own module
    tokenizer: str | None = None
    seed: int = 0
    revisions: dict[str, str] = {}  # the commits that its names on the Hub stood for
    checkpoint: Path | None = None  # its weights, if they are not the section's own
    digest: str | None = None  # of those weights or of a local model, to notice a replacement
    scoring: dict[str, Any] = {}  # the tokenizer's fingerprint and seq_len, by recipe key
    is_guess: bool = False  # made from the recipe of a later checkpoint, which may have been edited
    runs: list[Path] = []  # those that may hold its scores, or its weights as their step 0

    def is_same_model(self, other: "Origin") -> bool:
        return self.model_dump(exclude=_NOT_THE_MODEL) == other.model_dump(exclude=_NOT_THE_MODEL)

    @property
    def key(self) -> str:
        """A name for the model, for files that must not be taken for another origin's."""
        fields = self.model_dump(mode="json", exclude=_NOT_THE_MODEL, exclude_defaults=True)
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:12]

    def also_of(self, run_dir: Path | None) -> Self:
        runs = [*self.runs, run_dir.absolute()] if run_dir else self.runs
        return self.model_copy(update={"runs": runs})


class Branch(BaseModel):
    step: Annotated[int, Field(ge=0, lt=2**63)]
    parent: Path


class Lineage(BaseModel):
    start: Origin | None = None  # this run's step 0
    branches: list[Branch] = []  # each point where its history left another run's, oldest first
    baseline_from: str | None = None  # as the recipe gave it
    baseline: Origin | None = None  # where that led
    run_dirs: list[Path] = []  # the names that its folder has had in its recipes

    @property
    def step_zero(self) -> Origin:
        return self.start or Origin(model=None)

    @property
    def origin(self) -> Origin:
        return self.baseline or self.step_zero

    def baseline_record(self) -> dict[str, Any]:
        """Returns the values for a checkpoint's run.json, which `with_baseline` takes back."""
        return self.model_dump(mode="json", include={"baseline_from", "baseline"})

    def with_baseline(self, record: Mapping[str, Any]) -> Self:
        given = {key: record.get(key) for key in ("baseline_from", "baseline")}
        return self.model_validate(self.model_dump() | given)

    def branched(self, step: int, parent: Path | None) -> Self:
        """Returns the lineage of a branch of this run, whose folder is `parent`."""
        earlier = [branch for branch in self.branches if branch.step < step]
        changes = {
            "start": self.start and self.start.also_of(parent),
            "branches": [*earlier, Branch(step=step, parent=parent.absolute())] if parent else [],
            "run_dirs": [],
        }
        return self.model_copy(update=changes)

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        path = lineage_path(run_dir)
        with naming(path):
            text = path.read_bytes().removeprefix(codecs.BOM_UTF8) if path.exists() else b"{}"
        try:
            return cls.model_validate_json(text)
        except ValidationError:
            raise RunError(
                f"{path} cannot be read; restore it, or delete it to go on without it"
            ) from None

    def write(self, run_dir: Path) -> None:
        with replacing(lineage_path(run_dir)) as file:
            file.write(self.model_dump_json(indent=2).encode())
