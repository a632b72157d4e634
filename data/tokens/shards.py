"""Divides a source into shards, and finds, builds or mends each one's cache entry.

A shard is one data file, so that a new or changed file is the only one to be tokenised. Processes
that open a source together share the work: each takes the next shard that no other has claimed.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..errors import DataError
from ..reading.files import DataFile
from .cache.checked_file import DamageError
from .cache.entry import CacheEntry, Summary
from .cache.folder import USE_RESOLUTION_SECONDS, Cache, hash_file, key_for, stamp

T = TypeVar("T")

# An entry is several files, so a source of very many small files gets one for each run of them.
_MOST_SMALL_SHARDS = 2000
_SMALL_BYTES = 1 << 18
_FILES_IN_A_RUN = 256  # on average
_MOST_WARNINGS = 3  # for a source; clearing the cache would give one for every file

logger = logging.getLogger(__name__)


class Draft(NamedTuple):
    """An entry to be written. Its writer fills `folder`, and then calls `finish`."""

    files: Sequence[DataFile]
    folder: Path
    finish: Callable[[Summary], None]


def runs_of(files: Sequence[DataFile], cache: Cache) -> list[list[DataFile]]:
    """Returns the files of each shard.

    A file's content says whether it ends a run, so that a change to one moves no other run's ends.
    """
    is_small = [not file.holds_tokens and stamp(file.path)[0] < _SMALL_BYTES for file in files]
    if sum(is_small) <= _MOST_SMALL_SHARDS:
        return [[file] for file in files]
    runs: list[list[DataFile]] = []
    goes_on = False
    for file, small in zip(files, is_small, strict=True):
        if not (small and goes_on):
            runs.append([])
        runs[-1].append(file)
        goes_on = small and int(cache.content_hash(file.path), 16) % _FILES_IN_A_RUN > 0
    return runs


@dataclass(slots=True, eq=False)
class Shard:
    files: Sequence[DataFile]
    builder: "ShardBuilder" = field(repr=False)
    variant: str | None = None  # a further input, which the data files do not show
    hashes: Sequence[str] = ()  # of `paths`
    entry: CacheEntry = field(init=False, repr=False)
    _marked_at: float = field(init=False, default_factory=time.time)

    @property
    def paths(self) -> list[Path]:
        """Its data files, and then any Megatron index."""
        indexes = [f.path.with_suffix(".idx") for f in self.files if f.format == "megatron"]
        return [file.path for file in self.files] + indexes

    def read(self, function: Callable[[CacheEntry], T]) -> T:
        """Returns `function(entry)`. If that meets damage, the entry is mended first."""
        if time.time() - self._marked_at > USE_RESOLUTION_SECONDS:
            self._marked_at = time.time()
            self.builder.cache.mark_as_used(self.entry.summary.key)
        try:
            return function(self.entry)
        except DamageError as damage:
            try:
                return self.builder.mend_and_read(self, function, damage)
            except DataError as error:
                raise DataError(f"{self.builder.label}: {error}") from None


class ShardBuilder:
    """Gives the shards of one source their cache entries, building those that are missing."""

    def __init__(
        self, cache: Cache, inputs: object, write: Callable[[Iterable[Draft]], None], label: str
    ) -> None:
        """`inputs` is all that decides an entry besides its files.

        `write` writes each draft, and may begin the next before it has finished the last.
        """
        self.cache, self.label = cache, label
        self._inputs, self._write = key_for(inputs), write
        self.files_prepared = self._mended = 0
        self._cwd = Path.cwd()  # A program may move to another folder in mid-run.

    def open(self, shards: Sequence[Shard]) -> None:
        """Gives every shard its entry."""
        for shard in self.build(shards, wait=False):
            # One at a time, since a process that waited while it held a claim could deadlock.
            self.build([shard], wait=True)

    def build(self, shards: Sequence[Shard], *, wait: bool) -> list[Shard]:
        """Finds or builds entries. Returns the shards that it left, as they are in hand."""
        while True:
            left: list[Shard] = []
            begun: dict[Shard, ExitStack] = {}
            try:
                self._write(self._drafts(shards, wait, left, begun))
                return left
            except OSError as error:
                # A node that finishes an entry takes away the other nodes' drafts of it.
                if not any(self._find(shard, self.cache.content_hash) for shard in begun):
                    raise self.cache.write_error(error) from None
            finally:
                for stack in begun.values():
                    stack.close()

    def mend_and_read(
        self, shard: Shard, function: Callable[[CacheEntry], T], damage: DamageError
    ) -> T:
        """Builds an entry again from its files, if they are still as they were."""
        files = [file._replace(path=self._cwd / file.path) for file in shard.files]
        again, before = Shard(files, self, shard.variant), shard.entry.summary
        with self.cache.claim(self._work(again)):
            # Another process that met the same damage may have mended it.
            entry = self.cache.load(before.key, shard.entry.token_file)
            if entry and entry.summary.content == before.content:
                shard.entry = entry
                with suppress(DamageError):
                    return function(entry)
            self._refuse_changed(again, shard.hashes)
            self._warn(shard, damage)
            self.cache.discard(before.key)  # for the next start too, if this job ends
        self.build([again], wait=True)
        if again.entry.summary.content != before.content:
            raise DataError(
                f"{shard.files[0].path} no longer gives the tokens that were prepared, and their "
                "cache entry is damaged; restore any images that it names"
            )
        shard.entry = again.entry
        try:
            return function(shard.entry)
        except DamageError as lasting:
            raise DataError(f"{lasting}, even after it was built again; check the disk") from None

    def _warn(self, shard: Shard, damage: DamageError) -> None:
        self._mended += 1
        if self._mended > _MOST_WARNINGS:
            return
        # A token file that is as it was has failed a damaged checksum.
        where = f"in {shard.entry.folder}" if shard.files[0].holds_tokens else damage
        logger.warning(
            f"{self.label}: the token cache is damaged or was cleared ({where}), so "
            f"{shard.files[0].path} is being prepared again"
            + ". Any further files will be too, with no warning"
            * (self._mended == _MOST_WARNINGS),
            extra={"lone_rank": True},
        )

    def _refuse_changed(self, shard: Shard, hashes: Sequence[str]) -> None:
        for path, expected in zip(shard.paths, hashes, strict=True):
            if hash_file(path) != expected:
                needed = "" if shard.files[0].holds_tokens else ", and its cache entry is damaged"
                raise DataError(
                    f"{path} has changed since it was prepared{needed}. No result rests on the "
                    "change; restore the file, and run the same command again"
                )

    def _drafts(
        self, shards: Sequence[Shard], wait: bool, left: list[Shard], begun: dict[Shard, ExitStack]
    ) -> Iterator[Draft]:
        """Claims shards only as the writer is ready for them. `begun` holds the unfinished ones."""

        def finish(shard: Shard, folder: Path, stamps: list[list[int]], summary: Summary) -> None:
            summary.key, summary.origin = self._key(shard), str(self._cwd / shard.files[0].path)
            entry = CacheEntry(str(folder), summary, self._token_file(shard))
            entry.seal()  # which reads a token file once more, so the stamps come after it
            for path, before in zip(shard.paths, stamps, strict=True):
                if stamp(path) != before:
                    raise DataError(f"{path} changed while it was read; wait until it is complete")
            shard.entry = self.cache.publish(entry)
            begun.pop(shard).close()
            self.files_prepared += len(shard.files)

        for shard in shards:
            if self._find(shard, self.cache.known_hash):
                continue
            with ExitStack() as stack:
                # The claim comes before the hash, so that hashing is shared too.
                if not stack.enter_context(self.cache.claim(self._work(shard), wait=wait)):
                    left.append(shard)
                    continue
                stamps = [stamp(path) for path in shard.paths]
                if self._find(shard, self.cache.content_hash):
                    continue
                if any(other.hashes == shard.hashes for other in begun):
                    left.append(shard)  # a copy of a file that is being prepared
                    continue
                folder = stack.enter_context(self.cache.draft(self._key(shard)))
                begun[shard] = stack.pop_all()
            yield Draft(shard.files, folder, partial(finish, shard, folder, stamps))

    def _find(self, shard: Shard, hash_of: Callable[[Path], str | None]) -> bool:
        """Gives the shard its hashes and its entry, and returns whether it could."""
        paths = shard.paths
        shard.hashes = list(filter(None, map(hash_of, paths)))
        if len(shard.hashes) == len(paths) and (
            entry := self.cache.load(self._key(shard), self._token_file(shard))
        ):
            shard.entry = entry
            return True
        return False

    def _key(self, shard: Shard) -> str:
        formats = [(file.format, file.compression) for file in shard.files]
        return key_for([self._inputs, shard.hashes, formats, shard.variant])

    def _work(self, shard: Shard) -> object:
        return self._inputs, str((self._cwd / shard.files[0].path).resolve())

    def _token_file(self, shard: Shard) -> str | None:
        return str(self._cwd / shard.files[0].path) if shard.files[0].holds_tokens else None
