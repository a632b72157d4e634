"""Tokenises a source's records, and writes them as a cache entry.

Batches are tokenised on other threads, while the calling thread reads records and writes results.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..config import Source
from ..errors import DataError, RecordError
from ..reading.conversations import messages_of, tools_of
from ..reading.files import DataFile
from ..reading.limits import MAX_DOCUMENT_CHARACTERS, MAX_SPLIT_VALUES
from ..reading.readers import read_records
from ..reading.records import Fields, candidate_fields, choose_fields, group_of, text_of
from .cache import Summary
from .chat import ChatEncoder, find_template
from .corpus import INDEX, Role
from .tokenizer import Tokenizer

# These bound memory: an encoding takes about a hundred bytes a token, and a kilobyte a document.
_BATCH_BYTES = 1 << 21
_BATCH_DOCUMENTS = 8192
_BYTES_IN_FLIGHT = 3 * _BATCH_BYTES

# Cached because a `ChatEncoder` copies the tokenizer, which is slower than tokenising a small set.
_chat_encoder = lru_cache(maxsize=1)(ChatEncoder)


@dataclass
class _Batch:
    documents: list[Any] = field(default_factory=list)  # texts, or conversations
    facts: list[tuple[int, int, int, int]] = field(default_factory=list)  # bytes, line, file, group
    keys: list[int] = field(default_factory=list)
    size: int = 0


class _Encoded(NamedTuple):
    ids: NDArray[Any]
    roles: NDArray[np.uint8]
    entries: NDArray[np.void]


class Tokenising:
    """The job of tokenising one source. The constructor reads only the first record.

    `write` then reads and tokenises the whole source, and is needed only if it is not cached.
    """

    def __init__(self, files: Sequence[DataFile], source: Source, tokenizer: Tokenizer) -> None:
        self._files, self._source, self._tokenizer = files, source, tokenizer
        self._columns = [name for fields in candidate_fields(source) for name in fields if name]
        self._columns += [source.split_by] if source.split_by else []
        self._fields = self._first_fields()
        self.template = None if self._fields.text else find_template(source, tokenizer)
        if self._fields.messages and self.template is None:
            raise DataError(
                "holds conversations, but the tokenizer has no chat template; set chat_template "
                "to a Jinja file, or use an instruction-tuned model's tokenizer"
            )
        self._dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
        self._summary = Summary(dtypes=[self._dtype.str], offsets=[0])
        self._groups: dict[str, int] = {}
        self._chat: ChatEncoder | None = None

    @property
    def is_chat(self) -> bool:
        return not self._fields.text

    @property
    def template_inputs(self) -> object:
        """The chat template and the special tokens that it may use, which join the cache key."""
        return self.template and [self.template, self._tokenizer.special_tokens]

    def write(self, folder: Path, progress: Callable[[int], None] | None) -> Summary:
        if self.is_chat:
            self._chat = _chat_encoder(self._tokenizer, self.template)
            self._columns.append("tools")
        summary, written = self._summary, 0
        token_digest, role_digest = hashlib.sha256(), hashlib.sha256()
        with (
            (folder / "tokens.bin").open("wb") as tokens,
            (folder / "index.bin").open("wb") as index,
        ):
            for size, batch in self._encoded():
                batch.entries["start"] += written
                written += len(batch.ids)
                # Text can give no tokens, if the tokenizer drops all of its characters.
                empty = batch.entries["length"] < (2 if self.is_chat else 1)
                for entry in batch.entries[empty]:
                    self._skip(int(entry["file"]), int(entry["line"]))
                index.write(batch.entries[~empty].tobytes())
                tokens.write(batch.ids.data)
                token_digest.update(batch.ids.data)
                if self.is_chat:
                    with (folder / "roles.bin").open("ab") as roles:
                        roles.write(batch.roles.data)
                    role_digest.update(batch.roles.data)
                    closing = batch.roles == Role.CLOSING
                    last = batch.ids[closing & ~np.r_[closing[1:], False]].tolist()
                    enders = {*self._tokenizer.special_ids.values(), self._tokenizer.eos_id}
                    summary.stop_ids = sorted({*summary.stop_ids, *enders.intersection(last)})
                summary.highest_id = max(summary.highest_id, int(batch.ids.max(initial=0)))
                if progress:
                    progress(size)
        summary.content = token_digest.hexdigest() + role_digest.hexdigest()
        summary.groups = list(self._groups)
        return summary

    def _first_fields(self) -> Fields:
        for file in self._files:
            if file.format == "text":
                break
            for line, record in read_records(file, self._source, self._columns):
                try:
                    if record is not None:
                        return choose_fields(record, self._source)
                except RecordError as error:
                    raise DataError(f"{file.path}:{line}: {error}") from None
        return Fields(text="text")

    def _encoded(self) -> Iterator[tuple[int, _Encoded]]:
        # Encode several batches at once, so that no core waits for a batch's longest document.
        pending: deque[tuple[int, Future[_Encoded]]] = deque()
        with ThreadPoolExecutor(3) as pool:
            for batch in self._batches():
                while len(pending) > 2 or sum(size for size, _ in pending) > _BYTES_IN_FLIGHT:
                    size, oldest = pending.popleft()
                    yield size, oldest.result()
                pending.append((batch.size, pool.submit(self._encode, batch)))
            for size, future in pending:
                yield size, future.result()

    def _batches(self) -> Iterator[_Batch]:
        batch = _Batch()
        for number, file in enumerate(self._files):
            for line, record in read_records(file, self._source, self._columns):
                try:
                    self._add(batch, record, number, line)
                except RecordError as error:
                    raise DataError(f"{file.path}:{line}: {error}") from None
                if batch.size >= _BATCH_BYTES or len(batch.documents) >= _BATCH_DOCUMENTS:
                    yield batch
                    batch = _Batch()
        if batch.documents:
            yield batch

    def _add(self, batch: _Batch, record: Any, file: int, line: int) -> None:
        conversation = None
        if self._chat is None:
            text = text_of(record, self._fields, self._source)
        elif messages := messages_of(record, self._fields):
            conversation = self._chat.render(messages, tools_of(record))
            text = conversation.text
        else:
            text = None
        if not text:
            self._skip(file, line)
            return
        size = _utf8_size(text, self._files[file])
        group = self._group(record, self._source.split_by) if self._source.split_by else 0
        batch.documents.append(conversation or text)
        batch.facts.append((conversation.utf8_bytes if conversation else size, line, file, group))
        whole = json.dumps([messages, tools_of(record)], sort_keys=True) if conversation else text
        batch.keys.append(int.from_bytes(hashlib.sha256(whole.encode()).digest()[:8], "little"))
        batch.size += size

    def _group(self, record: Any, name: str) -> int:
        group = self._groups.setdefault(group_of(record, name), len(self._groups))
        if group >= MAX_SPLIT_VALUES:
            raise RecordError(
                f'split_by field "{name}" has more than {MAX_SPLIT_VALUES:,} values, the limit; '
                "choose a field that names a domain"
            )
        return group

    def _skip(self, file: int, line: int) -> None:
        self._summary.skipped += 1
        self._summary.first_skipped = self._summary.first_skipped or (file, line)

    def _encode(self, batch: _Batch) -> _Encoded:
        index = np.zeros(len(batch.documents), INDEX)
        index["utf8_bytes"], index["line"], index["file"], index["group"] = np.array(batch.facts).T
        index["key"] = np.array(batch.keys, np.uint64)
        if self._chat is None:
            ids, lengths = self._tokenizer.encode(batch.documents)
            roles = np.empty(0, np.uint8)
            index["targets"] = np.add(lengths, 1)
        else:
            ids, lengths, roles = self._chat.encode(batch.documents)
            so_far = np.concatenate([[0], np.cumsum(roles != Role.CONTEXT)])
            index["targets"] = np.diff(so_far[np.cumsum(lengths)], prepend=0)
        index["length"], index["start"] = lengths, np.cumsum(lengths) - lengths
        return _Encoded(ids.astype(self._dtype), roles, index)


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
