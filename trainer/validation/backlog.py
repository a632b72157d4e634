"""Works out what a run's records lack, which is what `heldout score` has to do."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ..errors import RunError
from ..tracking.measure import LOSS, Measure
from ..tracking.record import RESULT_KINDS, ROUND_KINDS, SET_KINDS, Record
from ..tracking.scores import Key, key_of
from .config import ValidationConfig
from .evaluator import FixedSet, aliases_of
from .groups import check_alike, members_of
from .records import group_fields, header


class Backlog:
    """A run's results by kind, step and set, from which it tells what has yet to be scored."""

    def __init__(self, trained: Iterable[Record], scored: Iterable[Record]) -> None:
        """Takes the trainer's records and the scorer's."""
        self._trained = {key_of(r): r for r in trained if r["kind"] in RESULT_KINDS}
        self._scored = {key_of(record): record for record in scored}
        self._trainers_latest = {(kind, name): r for (kind, _, name), r in self._trained.items()}

    def add(self, records: Iterable[Record]) -> None:
        self._scored |= {key_of(record): record for record in records}

    def scored(self) -> set[Key]:
        return set(self._scored)

    def clashes(self, entry: FixedSet) -> bool:
        """Returns whether the trainer last scored other samples under this set's name."""
        latest = self._trainers_latest.get((entry.kind, entry.name))
        return latest is not None and not _is_of(latest, entry)

    def replaced(self, sets: Iterable[FixedSet]) -> list[str]:
        """Returns the sets that the scorer last scored on other samples."""
        last = {r["set"]: r for r in self._scored.values() if r["kind"] in ROUND_KINDS}
        return [s.name for s in sets if s.name in last and not _is_of(last[s.name], s)]

    def lacks(self, step: int, entry: FixedSet) -> bool:
        own = self._scored.get(key := (entry.kind, step, entry.name))
        return key not in self._trained and not (own and _is_of(own, entry))

    def unpaired(self, sets: Iterable[FixedSet]) -> list[Record]:
        """Returns the scorer's records of `sets` that were made without a baseline."""
        contents = {entry.name: entry.fingerprint for entry in sets}
        return [
            record
            for key, record in self._scored.items()
            if _has_contents(record, contents) and record.get("delta") is None
            if key not in self._trained
        ]

    def due(self, sets: Iterable[FixedSet], step: int, is_last: bool) -> list[FixedSet]:
        """Returns the sets to score on the weights of `step`.

        One that the trainer does not score keeps to its own `eval_interval`, if it has one.
        """

        def is_wanted(entry: FixedSet) -> bool:
            is_trainers = (entry.kind, entry.name) in self._trainers_latest
            return is_last or is_trainers or step % (entry.options.eval_interval or 1) == 0

        return [s for s in sets if is_wanted(s) and self.lacks(step, s)]

    def group_members(
        self, config: ValidationConfig, stored: ValidationConfig, sets: Sequence[FixedSet]
    ) -> dict[str, list[FixedSet]]:
        """Returns the members of each group that can be averaged from `sets`.

        A group's curve must not mix two averages. So one that is in the run's `stored` recipe takes
        no added set, and one of the trainer's is left out unless its members are the same.
        """
        by_name = {entry.name: entry for entry in sets if entry.measure}
        trainers = [str(name) for kind, name in self._trainers_latest if kind in SET_KINDS]
        names = list(dict.fromkeys([*by_name, *trainers]))
        added = [source for name, source in config.declared.items() if name not in stored.declared]
        extra = {s.name for s in sets if any(s.options is source for source in added)}
        groups = {}
        for group in config.groups:
            has_curve = ("group", group) in self._trainers_latest
            is_trainers = has_curve and not config.deferred_behind(group)
            try:
                is_stored = config.groups[group] == stored.groups.get(group)
                among = [name for name in names if not (is_stored and name in extra)]
                members = members_of(group, config.groups[group].sets, among, aliases_of(sets))
            except RunError:
                if not is_trainers:
                    raise
                continue
            if set(members) <= (by_name.keys() & trainers if is_trainers else by_name.keys()):
                check_alike(group, {name: by_name[name].measure for name in members})
                groups[group] = [by_name[name] for name in members]
        return groups

    def group_records(self, group: str, members: Sequence[FixedSet], average: str) -> list[Record]:
        """Returns the group's record for each step where it is missing, or out of date."""
        contents = {entry.name: entry.fingerprint for entry in members}
        described = repr((average, sorted(contents.items())))
        fingerprint = hashlib.sha256(described.encode()).hexdigest()[:16]
        rounds: dict[int, dict[str, Record]] = defaultdict(dict)
        for record in (self._scored | self._trained).values():
            if _has_contents(record, contents):
                rounds[record["step"]][record["set"]] = record
        records = []
        for step, found in sorted(rounds.items()):
            if len(found) == len(contents) and (key := ("group", step, group)) not in self._trained:
                for member in found.values():
                    _check_can_be_averaged(member)
                record = header(
                    "group", group, step, found[members[0].name]["consumed_train_samples"]
                )
                record |= group_fields([found[name] for name in contents], average)
                record["fingerprint"] = fingerprint
                # As text, so that a loss of NaN equals itself.
                if repr(record) != repr(self._scored.get(key)):
                    records.append(record)
        return records


def in_chunks(sets: Sequence[FixedSet], rows_per_pass: int) -> list[list[FixedSet]]:
    """Divides a checkpoint's sets into runs whose results are stored together.

    A kill loses at most one. Each ends in a part-filled pass and a write, so they are not small.
    """
    sizes = [entry.samples_per_round for entry in sets]
    enough = max(32 * rows_per_pass, sum(sizes) / 16)
    chunks: list[list[FixedSet]] = []
    rows = enough
    for entry, size in zip(sets, sizes, strict=True):
        if rows >= enough and not (chunks and chunks[-1][-1].family == entry.family):
            chunks.append([])
            rows = 0
        chunks[-1].append(entry)
        rows += size
    return chunks


def _check_can_be_averaged(record: Record) -> None:
    measure = Measure.of(record)
    counts = ["documents", *(("tokens", "whole_documents") if measure == LOSS else ())]
    needed = [measure.field, "consumed_train_samples", "paired_documents", *counts]
    wrong = [name for name in needed if record.get(name) is None]
    wrong += [name for name in counts[:2] if record.get(name) == 0]
    wrong += [name for name in ("stderr", "delta", "delta_stderr") if name not in record]
    if wrong:
        raise RunError(
            f"metrics.jsonl or scores/metrics.jsonl: the record of {record['set']} at step "
            f"{record['step']} has no `{wrong[0]}`; repair or delete the line"
        )


def _has_contents(record: Record, contents: Mapping[str, str]) -> bool:
    """Returns whether a record is of one of the sets in `contents`, with the fingerprint there."""
    if record["kind"] not in SET_KINDS:
        return False
    return bool(record.get("fingerprint", "") == contents.get(record["set"]))


def _is_of(record: Record, entry: FixedSet) -> bool:
    """Returns whether a record is of the set's present contents, and of as many samples."""
    return (record.get("fingerprint"), record.get("samples")) == (
        entry.fingerprint,
        entry.samples_per_round,
    )
