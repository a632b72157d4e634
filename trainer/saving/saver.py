"""Decides when a checkpoint is written, and what goes in it besides the tensors."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ...checkpointing.checkpoint import Checkpoint
from ...checkpointing.store import CheckpointStore
from ...data.tokens.tokenizer import Tokenizer
from ..engine.engine import Engine
from ..model.saved import MODEL_FOLDER, SavedModel
from ..state import TrainState
from ..tracking.journal import Journal
from .config import CheckpointConfig
from .run_file import parse_run


@dataclass(frozen=True)
class RunDescription:
    """The recipe, model config, tokenizer and run identity that are saved in each checkpoint.

    They make the checkpoint usable on its own, and let a resume check that its recipe describes the
    same run.
    """

    recipe: str  # YAML
    run: Mapping[str, Any]  # for run.json
    model_config: Mapping[str, Any]
    model: SavedModel
    tokenizer: Tokenizer | None

    def write(self, folder: Path) -> None:
        (folder / "recipe.yaml").write_text(self.recipe, encoding="utf-8")
        (folder / "run.json").write_text(json.dumps(self.run, indent=2))
        (folder / MODEL_FOLDER).mkdir()
        if self.model_config:
            self.model.write(folder)
            (folder / MODEL_FOLDER / "config.json").write_text(
                json.dumps(self.model_config, indent=2)
            )
        if self.tokenizer:
            self.tokenizer.save(folder / MODEL_FOLDER)


def read_run(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.read("run.json", parse_run)


def save_is_due(config: CheckpointConfig, state: TrainState) -> bool:
    if state.best and state.best.step == state.step:
        return True
    if config.keep_every and state.step % config.keep_every == 0:
        return True
    if state.step == 0:  # so that a restart does not score the baseline again
        return bool(state.evaluated)
    return bool(config.save_interval and state.step % config.save_interval == 0)


@dataclass
class Saver:
    config: CheckpointConfig
    store: CheckpointStore
    engine: Engine
    description: RunDescription
    loader_state: Callable[[], Any]
    journal: Journal
    note_save: Callable[[int], None]  # is told each step, on rank 0, before it is saved
    saved: TrainState | None  # the state of the newest checkpoint
    _any_failed: Callable[[], torch.Tensor] | None = field(default=None, init=False)

    def due(self, state: TrainState) -> bool:
        return save_is_due(self.config, state) and state != self.saved

    def raise_background_failure(self) -> None:
        """Raises if a background save or the log had failed on any rank by the previous call.

        Every rank must call this at each step. The failure flag travels with the next message that
        the ranks exchange anyway, so checking needs no collective of its own but is one step late.
        """
        if self._any_failed and self._any_failed():
            self.store.wait()
            self.engine.mesh.world.from_first(self.journal.make_durable)
        failed = torch.tensor([int(self.store.failed() or self.journal.has_failed())])
        self._any_failed = self.engine.mesh.world.exchange.post(failed)

    def save(self, state: TrainState) -> None:
        if state == self.saved:
            return
        if every := self.config.keep_every:
            state.kept_steps = sorted({*state.kept_steps, *range(0, state.step + 1, every)})
        self.engine.mesh.world.from_first(lambda: self._prepare(state.step))
        # By this, a resume can tell the log that led here from another run's.
        run = {**self.description.run, "last_loss": self.journal.last_loss}
        self.store.save(
            state.step,
            self.engine.tensors(),
            state.model_dump(),
            rank_state=self.loader_state(),
            write_extra=replace(self.description, run=run).write,
            protect=state.protected_steps,
        )
        self.saved = state.model_copy(deep=True)

    def _prepare(self, step: int) -> None:
        # The log's records up to this step must be on disk before a checkpoint of it is.
        self.journal.make_durable()
        self.note_save(step)
