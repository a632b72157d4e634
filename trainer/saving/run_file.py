"""Parses a checkpoint's `run.json`, so that its readers can rely on the type of each value."""

import json
from typing import Any

from pydantic import BaseModel, Field

from ..tracking.lineage import Origin


class _Identity(BaseModel):
    train: Any = Field(alias="data.train")


class _RunFile(BaseModel):
    """The keys with a default are those that some released version did not write."""

    identity: _Identity
    global_batch_size: int
    train_iters: int | None = None
    behaviour: int = 1
    revisions: dict[str, str] = {}
    packs_sets: bool | None = None
    compiles: dict[str, bool] | None = None
    baseline_from: str | None = None
    baseline: Origin | None = None
    last_loss: tuple[int, str] | None = None


def parse_run(text: bytes) -> dict[str, Any]:
    """Returns the values as they were written, or raises ValueError."""
    _RunFile.model_validate_json(text, strict=True)
    return dict(json.loads(text))
