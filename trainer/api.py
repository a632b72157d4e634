"""`Trainer`, the entry point for training and scoring from Python."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from .engine.search import BackoffPolicy
from .errors import RunError
from .parallel.plan import ParallelPlan
from .recipe.recipe import Recipe
from .setup.evaluate import default_checkpoint, score_weights
from .setup.job import UserParts
from .setup.loaders import Loader, LoaderContext, Loaders
from .setup.run import train
from .setup.score import score_run
from .state import TrainState
from .tracking.following import require_run
from .tracking.output import printable_errors
from .tracking.record import Record


class Trainer:
    """Runs a recipe, in one process or on every rank of a torchrun job.

    Args:
        model: your own module, in place of the recipe's `model`.
        plan: how to divide `model` among ranks; needed for TP, PP or a model on the meta device.
        train_loader: this replica's batches, in place of `data.train`; or a function that takes
            a `LoaderContext` and returns them.
        validation_loaders: one loader, a list or a name -> loader mapping, scored after the
            recipe's sets; or a function that takes a `LoaderContext` and returns one of these.
        backoff_policy: a function that takes the micro-batch size that ran out of memory and the
            exception, and returns the next size to try.
    """

    def __init__(
        self,
        recipe: Recipe,
        *,
        model: nn.Module | None = None,
        plan: ParallelPlan | None = None,
        train_loader: Loader | Callable[[LoaderContext], Loader] | None = None,
        validation_loaders: Loaders | Callable[[LoaderContext], Loaders] | None = None,
        backoff_policy: BackoffPolicy | None = None,
    ) -> None:
        self.recipe = recipe
        self.state = TrainState()
        """The run's step and counters when `train` last returned."""
        self._user = UserParts(model, plan, train_loader, validation_loaders, backoff_policy)

    @printable_errors()
    def train(self) -> dict[str, Record]:
        """Starts or resumes the run. Returns the latest record of each set that it scored."""
        self.state, records = train(self.recipe, self._user)
        return _by_name(records)

    @printable_errors()
    def evaluate(self, checkpoint: str | Path | None = None) -> dict[str, Record]:
        """Scores every set without changing the run. Returns each set's record, on every rank.

        By default it scores the newest checkpoint in `run_dir`. If there is none, it scores the
        weights that the run would start from.
        """
        path = Path(checkpoint) if checkpoint else default_checkpoint(self.recipe)
        return _by_name(score_weights(self.recipe, self._user, path))

    @printable_errors()
    def score(self, *, follow: bool = False) -> list[Record]:
        """Scores the run's kept checkpoints on the sets that they lack, as `heldout score` does.

        Sets from your own loaders are left out. Returns the new records, on every rank.
        """
        if self.recipe.run_dir is None:
            raise RunError("run_dir: is required to score; give the run's folder")
        require_run(self.recipe.run_dir, follow=follow)
        records: list[Record] = []
        user = replace(self._user, train_loader=None, validation_loaders=None)
        score_run(self.recipe.run_dir, lambda: self.recipe, user, records.extend, follow=follow)
        return records


def _by_name(records: list[Record]) -> dict[str, Record]:
    """Keys records by set name. The test set is "test", or "validation.test" if that is taken."""
    taken = {record["set"] for record in records if record["kind"] != "test"}
    test = "validation.test" if "test" in taken else "test"
    return {test if record["kind"] == "test" else record["set"]: record for record in records}
