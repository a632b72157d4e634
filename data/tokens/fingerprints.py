"""Works out a corpus's fingerprint, by which checkpoints and records know its content.

A small corpus is hashed whole, once. For a large one that would take hours whenever a file was
added, so its fingerprint is put together from its shards' `remainders`. Either way it depends only
on the documents and the tokenizer. Runs store fingerprints, so nothing here may change.
"""

import hashlib
from typing import TYPE_CHECKING

import numpy as np

from .remainders import joined
from .store import TokenStore

if TYPE_CHECKING:
    from .corpus import Corpus

_LARGE_DOCUMENTS, _LARGE_TOKENS = 1 << 22, 1 << 30
_DOCUMENTS_AT_ONCE = 1024


def fingerprint_of(corpus: "Corpus") -> str:
    def compute() -> str:
        digest = hashlib.sha256((corpus.tokenizer.fingerprint + content_of(corpus)).encode())
        if corpus.members is not None or not _is_large(corpus):
            for _, entries in corpus.chunks():
                digest.update(corpus.pairs_of(entries).tobytes())
            for _, entries in corpus.chunks():
                digest.update(entries["utf8_bytes"].tobytes())
        if corpus.images and corpus.has_images:
            digest.update(corpus.images.processor.fingerprint.encode())
        return digest.hexdigest()

    return corpus.remember(["fingerprint", corpus.tokenizer.fingerprint], compute)


def content_of(corpus: "Corpus") -> str:
    """Returns a digest of the stored tokens, roles and images, and of which documents are used."""
    if corpus.members is not None:
        return corpus.content or _own_content(corpus)
    return corpus.remember("content", lambda: _stored_content(corpus) + _choice(corpus))


def _is_large(corpus: "Corpus") -> bool:
    store = corpus.store
    is_large = len(store) > _LARGE_DOCUMENTS or store.first_token[-1] > _LARGE_TOKENS
    return bool(is_large) and not corpus.in_one_piece


def _stored_content(corpus: "Corpus") -> str:
    store = corpus.store
    if store.in_place:
        hashes = [shard.hashes[0] for shard in store.shards]
        hashes += [index for shard in store.shards for index in shard.hashes[1:]]
        return "".join(hashes + [summary.dtype for summary in store.summaries])
    if _is_large(corpus):
        streams = zip(*(summary.remainders for summary in store.summaries), strict=True)
        return " ".join("{} {}".format(*joined(pieces)) for pieces in streams)
    return _hash_of_store(store, corpus.is_chat) + (
        corpus.images.content() if corpus.images else ""
    )


def _hash_of_store(store: TokenStore, is_chat: bool) -> str:
    tokens, roles = hashlib.sha256(), hashlib.sha256()
    for shard in range(len(store.shards)):
        for stretch in store.stretches(shard):
            tokens.update(store.tokens(*stretch).data)
            if is_chat:
                roles.update(store.roles(*stretch).data)
    return tokens.hexdigest() + roles.hexdigest()


def _choice(corpus: "Corpus") -> str:
    if not len(corpus.excluded):
        return ""
    if _is_large(corpus):
        return " without " + hashlib.sha256(corpus.excluded.astype("<i8").tobytes()).hexdigest()
    kept = hashlib.sha256()
    for documents, _ in corpus.chunks():
        kept.update(corpus.stored_numbers(documents).astype("<i8").tobytes())
    return kept.hexdigest()


def _own_content(corpus: "Corpus") -> str:
    """Hashes only a `split`'s own tokens, so that an edit to one leaves the others as they were."""
    tokens, roles = hashlib.sha256(), hashlib.sha256()
    step = 1 if corpus.images else _DOCUMENTS_AT_ONCE  # Each document is followed by its images.
    for first in range(0, len(corpus), step):
        entries = corpus.index[first : first + step]
        spans = np.array(entries["start"]), entries["start"] + entries["length"]
        tokens.update(corpus.store.tokens(*spans).data)
        if corpus.is_chat:
            roles.update(corpus.store.roles(*spans).data)
        if corpus.images:
            tokens.update(corpus.images.digests(entries["start"][0]))
    return tokens.hexdigest() + roles.hexdigest()
