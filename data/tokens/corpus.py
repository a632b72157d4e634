"""Defines `Corpus`: a source's documents as tokens, addressed by document and offset."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .cache.index import Entries as Entries
from .fingerprints import content_of, fingerprint_of
from .images.store import ImageStore
from .store import Ints as Ints
from .store import TokenStore
from .tokenizer import Tokenizer

T = TypeVar("T")

CHUNK = 1 << 18  # the documents whose index is read at once
_WORTH_REMEMBERING = 1 << 20  # tokens
_EXCERPT = 200


def key_of(content: str) -> int:
    """Returns a document's `key`."""
    digest = hashlib.sha256(content.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], "little")


class Role(IntEnum):
    """How the loss treats a token of a conversation."""

    CONTEXT = 0  # not a target
    CLOSING = 1  # a target that ends a reply's turn
    TEXT = 2  # a target in a reply's text
    OPENING = 3  # a target that the template puts before the text, such as empty reasoning


class Windows(NamedTuple):
    """Pieces of documents. A window of n pairs spans n + 1 tokens."""

    documents: Ints
    starts: Ints  # the `start` and `length` of each one's document, from the index
    lengths: Ints
    firsts: Ints  # the offset of each window's first pair within its document
    counts: Ints  # the number of pairs in each window

    def take(self, which: NDArray[Any] | slice) -> "Windows":
        return Windows(*(column[which] for column in self))

    @classmethod
    def joined(cls, parts: Sequence["Windows"]) -> "Windows":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True, eq=False)
class Corpus:
    """The tokenised documents of one source, or some of them.

    A plain document is stored without its BOS and EOS, and `tokens` adds them. A conversation is
    stored with all its special tokens.

    `index`, and the arrays that come from it, hold every document in memory. They are for
    validation sets. A training source may be of any size, so its readers use `entries` or `chunks`.
    """

    label: str
    tokenizer: Tokenizer
    store: TokenStore = field(repr=False)
    is_chat: bool = False
    chat_template: str | None = None  # the template that rendered the conversations
    stop_ids: Sequence[int] = ()  # the special tokens that end their replies
    images: ImageStore | None = None  # those of the whole source, of which this may be a part
    # A corpus is all of the store but `excluded`, unless it is only its `members`.
    excluded: Ints = field(default_factory=lambda: np.empty(0, np.int64), repr=False)
    members: Entries | None = field(default=None, repr=False)
    content: str | None = None  # a digest of which documents the `members` were chosen from
    in_one_piece: bool = False  # whether it is shuffled and hashed whole, however large it is

    def __len__(self) -> int:
        return len(self.store) - len(self.excluded) if self.members is None else len(self.members)

    def entries(self, documents: NDArray[Any] | Sequence[int]) -> Entries:
        """Returns the index of these documents."""
        numbers = np.asarray(documents, np.int64)
        if self.members is not None or "index" in vars(self):
            return self.index[numbers]
        if (np.diff(numbers) >= 0).all():
            return self._read_entries(numbers)
        rising, places = np.unique(numbers, return_inverse=True)
        return self._read_entries(rising)[places]

    def chunks(self, documents: Ints | None = None) -> Iterator[tuple[Ints, Entries]]:
        """Yields these documents, or all, with their index, a bounded number at a time."""
        count = len(self) if documents is None else len(documents)
        for first in range(0, count, CHUNK):
            places = np.arange(first, min(first + CHUNK, count))
            some = places if documents is None else documents[places]
            yield some, self.entries(some)

    def remember(self, question: object, answer: Callable[[], T]) -> T:
        """Returns `answer()`, as JSON would. One that goes through a whole source is cached."""
        if self.members is not None or self.store.first_token[-1] < _WORTH_REMEMBERING:
            return answer()
        return self.store.cache.remember([self.cache_key, question], answer)

    @cached_property
    def cache_key(self) -> str:
        chosen = self.excluded if self.members is None else self.members["start"]
        kind = f"{self.store.key} {self.members is None} {self.in_one_piece}"
        return hashlib.sha256(kind.encode() + chosen.tobytes()).hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self)

    @cached_property
    def total_targets(self) -> int:
        whole = sum(summary.targets for summary in self.store.summaries)
        return self._total(whole, lambda entries: entries["targets"])

    @cached_property
    def total_images(self) -> int:
        if (images := self.images) is None:
            return 0
        return self._total(len(images), lambda entries: images.counts(entries["start"]))

    @property
    def has_images(self) -> bool:
        return self.total_images > 0

    @cached_property
    def length_counts(self) -> tuple[Ints, Ints]:
        """Each number of pairs that a document has, in rising order, and how many have it."""

        def count() -> list[list[int]]:
            lengths = counts = np.empty(0, np.int64)
            for _, entries in self.chunks():
                new, times = np.unique(self.pairs_of(entries), return_counts=True)
                lengths, places = np.unique(np.r_[lengths, new], return_inverse=True)
                counts = np.bincount(places, np.r_[counts, times]).astype(np.int64)
            return [lengths.tolist(), counts.tolist()]

        lengths, counts = np.array(self.remember("lengths", count), np.int64)
        return lengths, counts

    @cached_property
    def index(self) -> Entries:
        return self._read_entries(np.arange(len(self))) if self.members is None else self.members

    @cached_property
    def pairs(self) -> Ints:
        return self.pairs_of(self.index)

    @cached_property
    def targets(self) -> Ints:
        return np.array(self.index["targets"], np.int64)

    @cached_property
    def utf8_bytes(self) -> Ints:
        return np.array(self.index["utf8_bytes"], np.int64)

    def pairs_of(self, entries: Entries) -> Ints:
        """Returns the number of input and target pairs in each document, including masked ones."""
        return np.asarray(entries["length"] + (-1 if self.is_chat else 1), np.int64)

    def image_counts(self, starts: Ints) -> Ints:
        """Returns how many images there are in the documents that start at these places."""
        return self.images.counts(starts) if self.images else np.zeros(len(starts), np.int64)

    def image_repeats(self, tokens: Ints) -> NDArray[np.bool_]:
        """Marks the image tokens that follow another, which are no use to show."""
        repeats = np.zeros(len(tokens), bool)
        if self.images is not None:
            is_image = tokens == self.images.processor.image_id
            repeats[1:] = is_image[1:] & is_image[:-1]
        return repeats

    def first(self, condition: Callable[[Entries], NDArray[np.bool_]]) -> int | None:
        """Returns the first document that meets a condition, if any does."""
        for documents, entries in self.chunks():
            if (found := condition(entries)).any():
                return int(documents[found.argmax()])
        return None

    def origins(
        self, documents: NDArray[Any] | Sequence[int]
    ) -> tuple[list[str | None], list[int | None]]:
        """Returns each document's file, and its 1-based line or record number in that file."""
        entries = self.entries(documents)
        return [self.store.files[i] for i in entries["file"].tolist()], entries["line"].tolist()

    def place(self, document: int) -> str:
        (file,), (line,) = self.origins([document])
        return f"{file}:{line}"

    def excerpt(self, i: int) -> str:
        (entry,) = self.entries([i])
        most = 4 * _EXCERPT + self.is_chat  # a character has 4 bytes at most
        count = entry["length"] if self.images else min(entry["length"], most)
        tokens = self.store.tokens(np.array([entry["start"]]), np.array([entry["start"] + count]))
        return self.tokenizer.decode(tokens[~self.image_repeats(tokens)][:most])[:_EXCERPT]

    def split(self) -> dict[str, "Corpus"]:
        """Returns one corpus for each value of the `split_by` field, in sorted order."""
        numbers = {value: k for k, value in enumerate(sorted(set(self.store.groups)))}
        groups = np.array([numbers[value] for value in self.store.groups])[self.index["group"]]
        ends = np.cumsum(np.bincount(groups, minlength=len(numbers)))
        parts = np.split(np.argsort(groups, kind="stable"), ends[:-1])
        return {
            value: replace(
                self, label=f"{self.label}/{value}", members=self.index[part], content=None
            )
            for value, part in zip(numbers, parts, strict=True)
            if len(part)
        }

    def subset(self, documents: Ints, label: str) -> "Corpus":
        """Returns a corpus of these documents alone, with their index in memory."""
        chosen = hashlib.sha256(np.asarray(documents, "<i8").tobytes()).hexdigest()
        content = content_of(self) + chosen
        return replace(self, label=label, members=self.entries(documents), content=content)

    def without(self, documents: Ints) -> "Corpus":
        """Returns a whole source less these documents, which must be in rising order."""
        assert self.members is None and not len(self.excluded)
        return replace(self, excluded=documents) if len(documents) else self

    def stored_numbers(self, documents: Ints) -> Ints:
        """Returns the documents' numbers in the store, where the excluded ones count too."""
        return documents + self._kept_before_excluded.searchsorted(documents, "right")

    def whole(
        self, documents: NDArray[Any] | Sequence[int], entries: Entries | None = None
    ) -> Windows:
        """Returns one window for all of each document. `entries` saves reading the index again."""
        numbers = np.asarray(documents, np.int64)
        starts, lengths, pairs = np.empty((3, len(numbers)), np.int64)
        for here in (slice(at, at + CHUNK) for at in range(0, len(numbers), CHUNK)):
            some = self.entries(numbers[here]) if entries is None else entries[here]
            starts[here], lengths[here] = some["start"], some["length"]
            pairs[here] = self.pairs_of(some)
        return Windows(numbers, starts, lengths, np.zeros(len(numbers), np.int64), pairs)

    def document(self, i: int) -> Ints:
        """Returns all the tokens of document i, including the special ones."""
        return self.tokens(self.whole([i]))

    def tokens(self, windows: Windows) -> Ints:
        """Returns the `count + 1` tokens of each window, joined."""
        _, starts, lengths, firsts, counts = windows
        if self.is_chat:
            return self.store.tokens(starts + firsts, starts + firsts + counts + 1).astype(np.int64)
        bos, eos = _places_of_bos_and_eos(windows)
        tokens = np.empty(counts.sum() + len(counts), np.int64)
        is_stored = np.ones(len(tokens), bool)
        tokens[bos], tokens[eos] = self.tokenizer.bos_id, self.tokenizer.eos_id
        is_stored[bos] = is_stored[eos] = False
        spans = np.maximum(firsts - 1, 0), np.minimum(firsts + counts, lengths)
        tokens[is_stored] = self.store.tokens(starts + spans[0], starts + spans[1])
        return tokens

    def roles(self, windows: Windows) -> NDArray[np.uint8]:
        """Returns the `Role` of each of those tokens. In plain text, BOS is the only context."""
        _, starts, _, firsts, counts = windows
        if self.is_chat:
            return self.store.roles(starts + firsts, starts + firsts + counts + 1)
        bos, eos = _places_of_bos_and_eos(windows)
        roles = np.full(counts.sum() + len(counts), Role.TEXT, np.uint8)
        roles[bos], roles[eos] = Role.CONTEXT, Role.CLOSING
        return roles

    def tokens_at(self, entries: Entries, offsets: Ints) -> Ints:
        """Returns one token of each document. In a plain document, offset 0 is the BOS."""
        starts, lengths = entries["start"], entries["length"]
        if self.is_chat:
            return self.store.tokens_at(starts + offsets)
        tokens = self.store.tokens_at(starts + np.clip(offsets, 1, lengths) - 1)
        tokens[offsets == 0] = self.tokenizer.bos_id
        tokens[offsets > lengths] = self.tokenizer.eos_id
        return tokens

    @cached_property
    def _kept_before_excluded(self) -> Ints:
        return self.excluded - np.arange(len(self.excluded))

    def _read_entries(self, documents: Ints) -> Entries:
        return self.store.entries(self.stored_numbers(documents))

    def _total(self, whole: int, count: Callable[[Entries], NDArray[Any]]) -> int:
        """Sums `count` over the documents, given its sum over the whole store."""
        if self.members is not None:
            return int(count(self.members).sum())
        return whole - int(count(self.store.entries(self.excluded)).sum())


def _places_of_bos_and_eos(windows: Windows) -> tuple[Ints, Ints]:
    """Returns where they fall among the joined tokens of windows of plain text."""
    _, _, lengths, firsts, counts = windows
    ends = np.cumsum(counts + 1)
    return (ends - counts - 1)[firsts == 0], ends[firsts + counts > lengths] - 1
