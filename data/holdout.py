"""Sets part of a training source aside as a validation set.

Every document draws a number from a hash of its content and the seed, and those with the lowest
numbers are held out. So the choice does not depend on the order or format of the files, and copies
of a document draw the same number. Finding the copies reads the whole source, so the choice is
cached.
"""

import hashlib
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from .errors import DataError
from .leaks import HashSet, KnownDocuments
from .rows.shuffle import scramble
from .tokens.corpus import Corpus, Ints

logger = logging.getLogger(__name__)

_NONE = np.empty(0, np.int64)


def hold_out(
    corpora: Mapping[str, Corpus], amounts: Mapping[str, float], seed: int
) -> tuple[dict[str, Corpus], dict[str, Corpus]]:
    """Returns every source's training documents, and the held-out ones of those in `amounts`.

    An amount below 1 is a fraction of the source's documents, and any other is a count. No source
    trains on a copy of a document that any source holds out.
    """
    chosen = {
        name: held_out_documents(corpora[name], amount, seed) for name, amount in amounts.items()
    }
    held = {
        name: corpora[name].subset(documents, f"{corpora[name].label}.holdout")
        for name, documents in chosen.items()
    }
    training = {}
    for name, corpus in corpora.items():
        left_out = chosen.get(name, _NONE)
        if others := [part for other, part in held.items() if other != name]:
            left_out = np.union1d(left_out, _removed_copies(corpus, left_out, others))
        training[name] = corpus.without(left_out)
    return training, held


def held_out_documents(corpus: Corpus, amount: float, seed: int) -> Ints:
    """Returns the documents that `amount` holds out of one source, in rising order."""
    count = int(amount * len(corpus) + 0.5) if amount < 1 else int(amount)
    asked = f"{corpus.label}: holdout {amount:.12g} of {len(corpus):,} document(s)"
    if count == 0:
        raise DataError(f"{asked} holds out none; raise it, or give a count")
    if count >= len(corpus):
        raise DataError(f"{asked} leaves none to train on; lower it, or add documents")

    def choose() -> list[int]:
        chosen = new = _lowest_draws(corpus, count, seed)
        # Different texts may give equal tokens, as when the tokenizer normalises them.
        while len(new):
            new = _copies(corpus, chosen, [corpus.subset(new, corpus.label)])
            chosen = np.union1d(chosen, new)
        return list(chosen.tolist())

    chosen = np.array(corpus.remember(["holdout", count, seed], choose), np.int64)
    if len(chosen) == len(corpus):
        raise DataError(
            f"{asked} leaves none to train on, as the rest are copies of those; lower it, or add "
            "different documents"
        )
    if not corpus.entries(chosen)["targets"].any():
        raise DataError(f"{asked} holds out no assistant reply to score; raise it")
    return chosen


def _lowest_draws(corpus: Corpus, count: int, seed: int) -> Ints:
    """Returns the `count` documents that draw the lowest numbers, and any that tie with them."""
    salt = np.uint64(int.from_bytes(hashlib.sha256(f"holdout {seed}".encode()).digest()[:8]))
    lowest, draws, limit = _NONE, np.empty(0, np.uint64), np.iinfo(np.uint64).max
    for documents, entries in corpus.chunks():
        drawn = scramble(entries["key"] ^ salt)
        lowest = np.concatenate([lowest, documents[drawn <= limit]])
        draws = np.concatenate([draws, drawn[drawn <= limit]])
        if len(draws) >= count:
            limit = np.partition(draws, count - 1)[count - 1]
            lowest, draws = lowest[draws <= limit], draws[draws <= limit]
    return lowest


def _removed_copies(corpus: Corpus, own: Ints, held: Sequence[Corpus]) -> Ints:
    """Finds and reports the training documents that another source holds out."""
    question = ["copies", hashlib.sha256(own.tobytes()).hexdigest(), [h.cache_key for h in held]]
    found = corpus.remember(question, lambda: _copies(corpus, own, held).tolist())
    if len(found) + len(own) == len(corpus):
        raise DataError(
            f"{corpus.label}: every document is held out, here or by another source, which leaves "
            "none to train on; remove this source, or lower holdout"
        )
    if found:
        logger.warning(
            f"{corpus.label}: not training on {len(found):,} document(s) that another source "
            f"holds out (the first is {corpus.place(found[0])})"
        )
    return np.array(found, np.int64)


def _copies(corpus: Corpus, apart_from: Ints, held: Sequence[Corpus]) -> Ints:
    """Returns the other documents that have the content or the tokens of one in `held`."""
    keys = HashSet(np.concatenate([part.index["key"] for part in held]))
    known, found = KnownDocuments(held), []
    for documents, entries in corpus.chunks():
        is_other = np.ones(len(documents), bool)
        here = slice(*apart_from.searchsorted([documents[0], documents[-1] + 1]))
        is_other[apart_from[here] - documents[0]] = False
        same = is_other & keys.holds(entries["key"])
        rest = is_other & ~same
        found += documents[same].tolist()
        found += [document for document, _ in known.copies(corpus, documents[rest], entries[rest])]
    return np.array(sorted(found), np.int64)
