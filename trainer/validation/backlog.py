"""Works out what a run's records lack, which is what `heldout score` has to do."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..errors import RunError
from ..tracking.record import Record
from .config import ValidationConfig
from .decisions import members_of
from .records import group_fields, header
from .sets import FileSet


class Backlog:
    def __init__(self, trained: Iterable[Record], scored: Iterable[Record]) -> None:
        """Takes the trainer's records and the scorer's."""
        self._trained = {_key(record): record for record in trained if _is_score(record)}
        self._scored = {_key(record): record for record in scored}
        self._trainers_latest = {(kind, name): r for (kind, _, name), r in self._trained.items()}

    def add(self, records: Iterable[Record]) -> None:
        self._scored |= {_key(record): record for record in records}

    def clashes(self, entry: FileSet) -> bool:
        """Returns whether the trainer last scored other contents under this set's name."""
        latest = self._trainers_latest.get(("validation", entry.name))
        return latest is not None and latest["fingerprint"] != entry.fingerprint

    def replaced(self, sets: Iterable[FileSet]) -> list[str]:
        """Returns the sets that the scorer last scored with other contents."""
        before = {r["set"]: r["fingerprint"] for r in self._scored.values() if r["kind"] != "group"}
        return [s.name for s in sets if before.get(s.name, s.fingerprint) != s.fingerprint]

    def lacks(self, kind: str, step: int, entry: FileSet) -> bool:
        return self._lacks((kind, step, entry.name), entry.fingerprint)

    def due(self, sets: Iterable[FileSet], step: int, is_last: bool) -> list[FileSet]:
        """Returns the sets to score on the weights of `step`.

        One that the trainer does not score is thinned out by an `eval_interval` of its own.
        """

        def is_wanted(entry: FileSet) -> bool:
            thins = ("validation", entry.name) not in self._trainers_latest and not is_last
            return not (thins and step % (entry.options.eval_interval or 1))

        return [s for s in sets if is_wanted(s) and self.lacks("validation", step, s)]

    def group_members(
        self, config: ValidationConfig, sets: Sequence[FileSet]
    ) -> dict[str, list[FileSet]]:
        """Returns the members of each group that can be averaged from `sets`.

        A group of the trainer's is left out unless its members are the same, or its curve would mix
        two averages. They differ if an added set matches a pattern, or one is a user's loader.
        """
        by_name = {entry.name: entry for entry in sets}
        trainers = [name for kind, name in self._trainers_latest if kind == "validation"]
        groups = {}
        for group in config.groups:
            is_trainers = ("group", group) in self._trainers_latest
            try:
                members = members_of(group, config, list(dict.fromkeys([*by_name, *trainers])))
            except RunError:
                if not is_trainers:
                    raise
                continue
            if set(members) <= (by_name.keys() & trainers if is_trainers else by_name.keys()):
                groups[group] = [by_name[name] for name in members]
        return groups

    def group_records(self, group: str, members: Sequence[FileSet], average: str) -> list[Record]:
        """Returns the group's record for each step that has its members' and lacks its own."""
        contents = {entry.name: entry.fingerprint for entry in members}
        described = repr((average, sorted(contents.items())))
        fingerprint = hashlib.sha256(described.encode()).hexdigest()[:16]
        rounds: dict[int, dict[str, Record]] = defaultdict(dict)
        for (kind, step, name), record in (self._scored | self._trained).items():
            if kind == "validation" and record["fingerprint"] == contents.get(name):
                rounds[step][name] = record
        return [
            header("group", group, step, found[members[0].name]["consumed_train_samples"])
            | group_fields([found[name] for name in contents], average)
            | {"fingerprint": fingerprint}
            for step, found in sorted(rounds.items())
            if len(found) == len(contents) and self._lacks(("group", step, group), fingerprint)
        ]

    def _lacks(self, key: tuple[str, int, str], fingerprint: str) -> bool:
        own = self._scored.get(key)
        return key not in self._trained and not (own and own["fingerprint"] == fingerprint)


def in_chunks(sets: Sequence[FileSet], rows_per_pass: int) -> list[list[FileSet]]:
    """Divides a checkpoint's sets into runs whose results are stored together.

    A kill loses at most one. Each ends in a part-filled pass and a write, so they are not small.
    """
    sizes = [entry.schedule.samples(len(entry.rows)) for entry in sets]
    enough = max(32 * rows_per_pass, sum(sizes) / 16)
    chunks: list[list[FileSet]] = []
    rows = enough
    for entry, size in zip(sets, sizes, strict=True):
        if rows >= enough:
            chunks.append([])
            rows = 0
        chunks[-1].append(entry)
        rows += size
    return chunks


def _is_score(record: Record) -> bool:
    return record["kind"] in ("validation", "group", "test")


def _key(record: Record) -> tuple[str, int, str]:
    return record["kind"], record["step"], record["set"]
