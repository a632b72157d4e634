"""A run's progress: its step and counters, which each checkpoint saves as `state.json`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, NonNegativeInt, ValidationError, computed_field

from ..data.rows.segments import Segment
from .errors import RunError

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


class LowestLoss(BaseModel):
    """The best result that a set or group has had."""

    name: str
    step: int
    loss: float  # for a metric where higher is better, its negative
    metric: str | None = None  # the name and the value of a task's metric
    value: float | None = None
    rounds_since: int = 0
    basis: str = ""  # a digest of which sets and windows the loss covers
    changes: dict[str, float] | None = None  # for keep_best: each budgeted set's regression then


class TrainedSource(BaseModel):
    first_name: str  # seeds its shuffle, so that a new name changes no sample
    fingerprint: str  # of the documents that are trained on
    files_fingerprint: str  # of those and any that are held out
    file_hashes: str = ""  # a short one for each file, with spaces between, to say which changed


class SteeredRound(BaseModel, frozen=True):
    step: int
    change: float  # from the baseline, with the sign at which lower is better
    share: float  # of the set's source, in the update before


class SteeredSet(BaseModel):
    rounds: list[SteeredRound] = []  # in this stage
    wanted: float | None = None  # the share that it last asked for
    next_look: int | None = None  # the step of an extra round, while it is in danger


class SpikeHistory(BaseModel):
    """What `skip_spikes` remembers of the updates so far."""

    losses: list[float] = []  # of the latest updates that were made, oldest first
    grad_norms: list[float] = []
    targets: list[float] = []
    lr: float = 0  # of the latest step
    skipped: int = 0
    skipped_in_a_row: int = 0
    series_began: int = 0  # the first step of those in a row


class TrainState(BaseModel):
    format_version: int = FORMAT_VERSION
    step: NonNegativeInt = 0
    consumed_train_samples: NonNegativeInt = 0
    consumed_valid_samples_per_set: dict[str, NonNegativeInt] = {}
    set_fingerprints: dict[str, str] = {}

    sources: dict[str, TrainedSource] = {}  # retired ones too, as they may come back
    blend: list[Segment] = []
    stage_began: int = 0  # the step after which the recipe's blend or steering last changed
    steered_shares: dict[str, float] = {}  # by source
    steering: dict[str, SteeredSet] = {}

    # What is already done at this step, so that nothing is logged twice.
    evaluated: list[str] = []
    round_finished: bool = False
    tested: bool = False
    # The results that groups and decisions have not seen: those of a round that a stop cut short,
    # and those scored only for steering, which count if the step turns out to be the last.
    unfinished_round: dict[str, dict[str, Any]] = {}

    data_ended: bool = False  # a user's training loader has run out and will not restart
    best: LowestLoss | None = None  # for keep_best
    plateau: LowestLoss | None = None  # for early_stopping
    regressions: dict[str, float] = {}  # how much worse each set with a budget last was
    kept_steps: list[int] = []  # for keep_every, so that they stay if the recipe changes
    spikes: SpikeHistory = SpikeHistory()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def consumed_valid_samples(self) -> int:
        return sum(self.consumed_valid_samples_per_set.values())

    @property
    def protected_steps(self) -> list[int]:
        """The steps whose checkpoints `keep_last` does not prune."""
        return [*self.kept_steps, self.best.step] if self.best else self.kept_steps

    @classmethod
    def from_json(cls, values: Mapping[str, Any], checkpoint: Path | None = None) -> Self:
        """`checkpoint` is the folder that the values came from, for errors to name."""
        name = f"the checkpoint {checkpoint}" if checkpoint else "the checkpoint"
        if not isinstance(values, Mapping):
            raise RunError(_unreadable(name, "it is no JSON object"))
        version = values.get("format_version", FORMAT_VERSION)
        if type(version) is int and FORMAT_VERSION < version < 2**31:
            raise RunError(
                f"{name} has format {version}, and this heldout reads formats up to "
                f"{FORMAT_VERSION}; upgrade heldout"
            )
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))[:200]
            raise RunError(_unreadable(name, f"{field}: {first['msg'][:200]}")) from None

    def advance(self, samples: int) -> None:
        self.step += 1
        self.consumed_train_samples += samples
        self.evaluated, self.round_finished, self.tested = [], False, False
        self.unfinished_round = {}

    def covers(self, record: Mapping[str, Any]) -> bool:
        """Returns whether a logged record is for work that this state counts as already done."""
        if record["step"] != self.step:
            return bool(record["step"] < self.step)
        if record["kind"] in ("validation", "task", "sample"):
            return record["set"] in self.evaluated
        done = dict.fromkeys(("group", "steering"), self.round_finished)
        # A change of blend is logged as the next step begins, so after any checkpoint of this one.
        return (done | {"test": self.tested, "blend": False}).get(record["kind"], True)

    def match_sets(self, fingerprints: Mapping[str, str], *, warn: bool) -> set[str]:
        """Matches the saved validation counters to the current sets, given as name -> fingerprint.

        A set keeps its counter only if its name and content are unchanged. Returns the names of the
        sets that were added, changed or removed.
        """
        saved, before = self.consumed_valid_samples_per_set, self.set_fingerprints
        new = [name for name in fingerprints if name not in saved]
        changed = [name for name, now in fingerprints.items() if before.get(name, now) != now]
        removed = [name for name in saved if name not in fingerprints]
        for names, fate in (
            (new, "not in the checkpoint, so the counter starts at 0"),
            (changed, "changed since the checkpoint, so the counter starts at 0"),
            (removed, "no longer in the recipe, so the counter is dropped"),
        ):
            if names and warn:
                log.warning("validation set %s: %s", ", ".join(names), fate)
        self.consumed_valid_samples_per_set = {
            name: 0 if name in changed else saved.get(name, 0) for name in fingerprints
        }
        self.set_fingerprints = dict(fingerprints)
        if self.step == 0:  # no update has been made, so a changed set can still get a baseline
            self.evaluated = [name for name in self.evaluated if name not in changed]
        return {*new, *changed, *removed}


def _unreadable(checkpoint: str, reason: str) -> str:
    return f"the state.json of {checkpoint} cannot be read ({reason}); use another checkpoint"
