"""Tokenises data files, and writes each as a cache entry.

Batches are tokenised on other threads, while the calling thread reads records and writes results.
The next file is begun before the last is finished, so that small files keep all the cores busy too.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from ..errors import DataError, Notice, RecordError
from ..reading.files import DataFile
from ..reading.limits import MAX_DOCUMENT_CHARACTERS, MAX_SPLIT_VALUES
from ..reading.records import group_of, has_field
from .batch_encoder import BatchEncoder, DocumentBatch, EncodedBatch
from .cache.entry import ROLES, TOKENS, Summary
from .cache.index import IndexWriter
from .chat.template import SPECIAL
from .corpus import key_of
from .documents import DocumentReader
from .images.store import ImageWriter, LoadedImage
from .remainders import NOTHING, extended
from .shards import Draft

Progress = Callable[[int], None]

_BATCHES_IN_FLIGHT = 3  # full ones; several, so that no core waits for a batch's longest document
_STEPS_IN_FLIGHT = 64  # each unfinished file holds a lock
MOST_NOTICES = 30  # Every record might have a field of a new name.


def tokenise(drafts: Iterable[Draft], reader: DocumentReader, progress: Progress | None) -> None:
    steps: deque[tuple[float, Callable[[], None]]] = deque()  # in order, each with its fullness

    def make_room() -> None:
        while len(steps) >= _STEPS_IN_FLIGHT or sum(n for n, _ in steps) >= _BATCHES_IN_FLIGHT:
            steps.popleft()[1]()

    def write(job: Tokenising, size: int, encoded: Future[EncodedBatch]) -> None:
        job.write(encoded.result())
        if progress:
            progress(size)

    with ThreadPoolExecutor(max(_BATCHES_IN_FLIGHT, os.cpu_count() or 1)) as pool:
        for draft in drafts:
            job = Tokenising(reader, draft)
            for batch in job.batches():
                make_room()
                encoded = pool.submit(job.encoder.encode, batch)
                steps.append((batch.fullness, partial(write, job, batch.size, encoded)))
            steps.append((0, job.finish))
            make_room()
        for _, step in steps:
            step()


def too_many_groups(count: int, field: str | None) -> str | None:
    if count <= MAX_SPLIT_VALUES:
        return None
    return (
        f'split_by field "{field}" has more than {MAX_SPLIT_VALUES:,} values, the limit; '
        "choose a field that names a domain"
    )


class Tokenising:
    """Reads the files of one cache entry in batches, and writes each once it has been encoded."""

    def __init__(self, reader: DocumentReader, draft: Draft) -> None:
        self._reader, self._source = reader, reader.source
        self._draft, self._files = draft, draft.files
        self.encoder = BatchEncoder(reader, draft.files)
        self._chat = self.encoder.chat
        self._summary = Summary(dtype=self.encoder.dtype.str, remainders=[NOTHING] * 3)
        self._index = IndexWriter(draft.folder, self._summary)
        self._images = ImageWriter(draft.folder)
        self._groups: dict[str, int] = {}
        self._unseen = set(reader.listed_fields)
        (draft.folder / TOKENS).touch()

    def batches(self) -> Iterator[DocumentBatch]:
        batch = DocumentBatch()
        for number, file in enumerate(self._files):
            for line, record in self._reader.records(file):
                try:
                    self._add(batch, record, number, line)
                except RecordError as error:
                    raise DataError(f"{file.path}:{line}: {error}") from None
                except RecursionError:
                    raise DataError(
                        f"{file.path}:{line}: the record is nested too deeply"
                    ) from None
                if batch.fullness >= 1:
                    yield batch
                    batch = DocumentBatch()
        if batch.texts:
            yield batch

    def write(self, batch: EncodedBatch) -> None:
        summary, folder = self._summary, self._draft.folder
        batch.entries["start"] += summary.tokens
        summary.tokens += len(batch.ids)
        # Text can give no tokens, if the tokenizer drops all of its characters.
        empty = batch.entries["length"] < (2 if self._chat else 1)
        for entry in batch.entries[empty]:
            self._skip(int(entry["file"]), int(entry["line"]))
        self._index.add(kept := batch.entries[~empty])
        self._images.add(batch.entries, batch.images)
        with (folder / TOKENS).open("ab") as tokens:
            tokens.write(batch.ids.data)
        if self._chat:
            with (folder / ROLES).open("ab") as roles:
                roles.write(batch.roles.data)
            last, inside = self._chat.markers_of(batch.ids, batch.roles)
            summary.last_in_replies = sorted(last.union(summary.last_in_replies))
            summary.inside_replies = sorted(inside.union(summary.inside_replies))
        summary.highest_id = max(summary.highest_id, int(batch.ids.max(initial=0)))
        # A key covers its document's images.
        documents = np.column_stack([kept["length"].astype("<u8"), kept["key"]])
        streams = zip(summary.remainders, (batch.ids, batch.roles, documents), strict=True)
        summary.remainders = [extended(head, more.tobytes()) for head, more in streams]

    def finish(self) -> None:
        self._index.close()
        self._summary.groups, self._summary.unseen_fields = list(self._groups), sorted(self._unseen)
        self._draft.finish(self._summary)

    def _add(self, batch: DocumentBatch, record: Any, file: int, line: int) -> None:
        if self._unseen:
            self._unseen = {name for name in self._unseen if not has_field(record, name)}
        document = self._reader.document(record)
        if document and document.notices:
            self._count(document.notices, file, line)
        if not document or not document.text:
            self._skip(file, line)
            return
        text = document.text
        size = scored = _utf8_size(text, self._files[file])
        if self._chat:
            said = "".join(text[reply.start : reply.stop] for reply in document.replies)
            scored = len(said.replace(SPECIAL, "").encode())
        group = self._group(record, self._source.split_by) if self._source.split_by else 0
        batch.texts.append(text)
        batch.replies.append(document.replies)
        batch.facts.append((scored, line, file, group))
        images = [LoadedImage.of(value, self._files[file].path) for value in document.images]
        batch.keys.append(key_of(document.content + "".join(i.digest.hex() for i in images)))
        batch.images.append(images)
        batch.image_bytes += sum(len(image.content) for image in images)
        batch.size += size

    def _count(self, notices: Sequence[Notice], file: int, line: int) -> None:
        counted = self._summary.notices
        for what, advice in dict(notices).items():
            if what in counted or len(counted) < MOST_NOTICES:
                advice, count, *first = counted.get(what, (advice, 0, file, line))
                counted[what] = (advice, count + 1, first[0], first[1])

    def _group(self, record: Any, name: str) -> int:
        group = self._groups.setdefault(group_of(record, name), len(self._groups))
        if problem := too_many_groups(group + 1, name):
            raise RecordError(problem)
        return group

    def _skip(self, file: int, line: int) -> None:
        self._summary.skipped += 1
        self._summary.first_skipped = self._summary.first_skipped or (file, line)


def _utf8_size(text: str, file: DataFile) -> int:
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        advice = "set documents: paragraph or line, or a separator"
        raise RecordError(
            f"a document is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; "
            + (advice if file.format == "text" else "divide it")
        )
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        raise RecordError(
            f"the text is not valid Unicode: it holds the lone surrogate "
            f"{text[error.start]!a}; correct or remove this record"
        ) from None
