"""Acts on a round's results: picks the best checkpoint and decides whether to stop early.

A set's `max_regression` is its forgetting budget: how much worse than its baseline it may get. A
step can be the best only if every set with a budget was scored at that step and was within it. The
history that these rules need is kept in `TrainState`, so it survives a resume.
"""

import hashlib
import logging
import math
from collections.abc import Mapping

from ..errors import RunError
from ..state import LowestLoss, TrainState
from ..tracking.measure import LOSS, Measure, regression
from ..tracking.record import Record
from .config import ValidationConfig
from .groups import check_alike, members_of, no_such_set
from .schedule import Schedule

log = logging.getLogger(__name__)


class Decisions:
    """Applies `keep_best`, early stopping and the forgetting budgets to each round's results."""

    def __init__(
        self,
        config: ValidationConfig,
        keep_best: str | None,
        schedules: Mapping[str, Schedule],
        budgets: Mapping[str, float],
        measures: Mapping[str, Measure] = {},
        aliases: Mapping[str, str] = {},
    ) -> None:
        """Takes the sets that have a number, which is a loss unless `measures` has the set.

        `aliases` has the set that a rule watches if it names a task.
        """
        keep_best = keep_best and aliases.get(keep_best, keep_best)
        if stopping := config.early_stopping:
            stopping = stopping.model_copy(update={"set": aliases.get(stopping.set, stopping.set)})
        config = config.model_copy(update={"early_stopping": stopping})
        self._config, self._keep_best, self._budgets = config, keep_best, budgets
        self._schedules, self._measures = schedules, measures
        if config.skip_train and not (schedules or config.has_work):
            raise RunError("validation.skip_train leaves nothing to do; name validation.sets")
        if warning := config.idle_options(len(schedules)):
            log.warning(warning)
        self.members = {
            name: members_of(name, group.sets, list(schedules), aliases)
            for name, group in config.groups.items()
        }
        for name, members in self.members.items():
            check_alike(name, {member: measures.get(member, LOSS) for member in members})
        known = {name: [name] for name in schedules} | self.members
        watched = {f"validation.sets.{name}.max_regression": name for name in budgets}
        if keep_best:
            watched["checkpoint.keep_best"] = keep_best
        if config.early_stopping:
            watched["validation.early_stopping"] = config.early_stopping.set
        for key, name in watched.items():
            if name not in known:
                raise RunError(f"{key}: {no_such_set(name, list(known))}")
            if rolling := [member for member in known[name] if schedules[member].rolling]:
                raise RunError(
                    f"{key}: {rolling[0]} has a rolling window, so its rounds are not comparable; "
                    "use eval_window: fixed, or remove eval_iters"
                )

    def forget_changed(self, state: TrainState, changed: set[str]) -> None:
        """On a resume, drops the lowest losses and regressions that no longer apply.

        A lowest loss is dropped if the recipe no longer watches that set or group, or if it covers
        different samples. The best is also dropped unless it is known to meet the present budgets.
        `changed` names the sets that were added, changed or removed.
        """

        def kept(lowest: LowestLoss | None, name: str | None) -> LowestLoss | None:
            if lowest is None or lowest.name != name:
                return None
            members = self.members.get(name, [name])
            if lowest.basis == self._basis(name) and changed.isdisjoint(members):
                return lowest
            log.warning("%s no longer covers the same samples, so its best so far is reset", name)
            return None

        stopping = self._config.early_stopping
        state.best = kept(state.best, self._keep_best)
        changes = state.best.changes if state.best else None
        if changes is not None and self._over_budget(
            dict.fromkeys(self._budgets, math.nan) | changes
        ):
            self._forget_best(state)
        state.plateau = kept(state.plateau, stopping.set if stopping else None)
        state.regressions = {n: d for n, d in state.regressions.items() if n not in changed}

    def forget_baseline(self, state: TrainState) -> None:
        """Drops what was decided by budgets that are now measured from another baseline."""
        state.regressions = {}
        if self._budgets:
            self._forget_best(state)

    def _forget_best(self, state: TrainState) -> None:
        if state.best:
            log.warning(
                "Step %d may be past a budget now, so keep_best starts again", state.best.step
            )
            state.best = None

    def observe(
        self, state: TrainState, results: Mapping[str, Record], earlier: Mapping[str, Record] = {}
    ) -> None:
        """Updates the best step, the early-stopping count and the regressions in `state`.

        If the round was reopened, `earlier` has the results already observed at this same step.
        """
        checked = self._regressions(results)
        for name in [name for name in self._budgets if name in results and name not in checked]:
            log.warning(
                "%s has no baseline, so its max_regression cannot be checked%s",
                *(name, " and this step cannot be the best" if self._keep_best else ""),
            )
        state.regressions |= checked
        over = self._over_budget(checked)
        for name in over:
            log.warning("%s is %s", name, past_budget(results[name], self._budgets[name]))
        everything = {**earlier, **results}
        if self._may_be_best(everything) and not self._may_be_best(earlier):
            state.best = self._lowest(state.best, everything[str(self._keep_best)], 0)
            if state.best and state.best.step == state.step:
                state.best.changes = self._regressions(everything)
        if (stopping := self._config.early_stopping) and stopping.set in results:
            state.plateau = self._lowest(state.plateau, results[stopping.set], stopping.min_delta)

    def reason_to_stop(self, state: TrainState) -> str | None:
        stopping, plateau = self._config.early_stopping, state.plateau
        if stopping and plateau and plateau.rounds_since >= stopping.patience:
            return f"{plateau.name} has not improved since step {plateau.step}"
        if self._config.stop_on_regression and (over := self._over_budget(state.regressions)):
            return f"{over[0]} is past its max_regression"
        return None

    def _may_be_best(self, results: Mapping[str, Record]) -> bool:
        deltas = self._regressions(results)
        all_checked = len(deltas) == len(self._budgets)
        return self._keep_best in results and all_checked and not self._over_budget(deltas)

    def _regressions(self, results: Mapping[str, Record]) -> dict[str, float]:
        """Returns how much worse each set with a budget has got, if it has a baseline."""
        found = {name: regression(results[name]) for name in self._budgets if name in results}
        return {name: amount for name, amount in found.items() if amount is not None}

    def _over_budget(self, deltas: Mapping[str, float]) -> list[str]:
        # `not <=`, so that a NaN is over any budget.
        return [name for name, most in self._budgets.items() if not deltas.get(name, 0) <= most]

    def _lowest(
        self, before: LowestLoss | None, result: Record, margin: float
    ) -> LowestLoss | None:
        name, measure = result["set"], Measure.of(result)
        loss = measure.badness(value := result[measure.field])
        if loss < (before.loss - margin if before else math.inf):
            metric = {} if measure == LOSS else {"metric": measure.name, "value": value}
            basis = self._basis(name)
            return LowestLoss(name=name, step=result["step"], loss=loss, basis=basis, **metric)
        if before and before.step == result["step"]:  # a group recomputed at the same step
            return before
        return before and before.model_copy(update={"rounds_since": before.rounds_since + 1})

    def _basis(self, name: str) -> str:
        """Hashes what a loss is measured over: its sets, their caps, average and direction."""
        group, members = self._config.groups.get(name), self.members.get(name, [name])
        windows = sorted((m, self._schedules[m].limit) for m in members)
        described = repr((group and group.average, windows))
        described += "higher" * self._measures.get(members[0], LOSS).higher_is_better
        return hashlib.sha256(described.encode()).hexdigest()[:16]


def past_budget(record: Record, budget: float) -> str:
    """Says how far a set is on the worse side of its baseline."""
    measure = Measure.of(record)
    unit, side = " nats" * (measure == LOSS), "below" if measure.higher_is_better else "above"
    amount = measure.badness(record["delta"])
    return f"{amount:.4f}{unit} {side} its baseline, past its max_regression of {budget:g}"
