"""Sets part of a training source aside as a validation set.

Every document draws a number from a hash of its content and the seed, and those with the lowest
numbers are held out. So the choice does not depend on the order or format of the files, and copies
of a document draw the same number.
"""

import hashlib
import logging
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from .errors import DataError
from .leaks import find_copies, is_among
from .rows.shuffle import scramble
from .tokens.corpus import Corpus

logger = logging.getLogger(__name__)

Mask = NDArray[np.bool_]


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
        name: corpora[name].subset(np.flatnonzero(mask), f"{corpora[name].label}.holdout")
        for name, mask in chosen.items()
    }
    training = {}
    for name, corpus in corpora.items():
        kept = ~chosen[name] if name in chosen else np.ones(len(corpus), bool)
        if others := [part for other, part in held.items() if other != name]:
            kept &= ~_removed_copies(corpus, kept, others)
        training[name] = corpus if kept.all() else corpus.subset(np.flatnonzero(kept), corpus.label)
    return training, held


def held_out_documents(corpus: Corpus, amount: float, seed: int) -> Mask:
    """Marks the documents that `amount` holds out of one source."""
    count = int(amount * len(corpus) + 0.5) if amount < 1 else int(amount)
    asked = f"{corpus.label}: holdout {amount:.12g} of {len(corpus):,} document(s)"
    if count == 0:
        raise DataError(f"{asked} holds out none; raise it, or give a count")
    if count >= len(corpus):
        raise DataError(f"{asked} leaves none to train on; lower it, or add documents")

    salt = int.from_bytes(hashlib.sha256(f"holdout {seed}".encode()).digest()[:8])
    draws = scramble(corpus.index["key"] ^ np.uint64(salt))
    chosen: Mask = draws <= np.partition(draws, count - 1)[count - 1]
    # Different texts may give equal tokens, as when the tokenizer normalises them.
    new = chosen
    while new.any():
        new = _copies(corpus, ~chosen, [corpus.subset(np.flatnonzero(new), corpus.label)])
        chosen = chosen | new

    if chosen.all():
        raise DataError(
            f"{asked} leaves none to train on, as the rest are copies of those; lower it, or add "
            "different documents"
        )
    if not corpus.index["targets"][chosen].any():
        raise DataError(f"{asked} holds out no assistant reply to score; raise it")
    return chosen


def _removed_copies(corpus: Corpus, kept: Mask, held: Sequence[Corpus]) -> Mask:
    """Finds and reports the training documents that another source holds out."""
    copies = _copies(corpus, kept, held)
    if copies.sum() == kept.sum():
        raise DataError(
            f"{corpus.label}: every document is held out, here or by another source, which leaves "
            "none to train on; remove this source, or lower holdout"
        )
    if copies.any():
        (file,), (line,) = corpus.origins(np.flatnonzero(copies)[:1])
        logger.warning(
            f"{corpus.label}: not training on {copies.sum():,} document(s) that another source "
            f"holds out (the first is {file}:{line})"
        )
    return copies


def _copies(corpus: Corpus, among: Mask, held: Sequence[Corpus]) -> Mask:
    """Marks the documents in `among` that have the content or the tokens of one in `held`."""
    keys = np.concatenate([part.index["key"] for part in held])
    copies = among & is_among(corpus.index["key"], keys)
    rest = np.flatnonzero(among & ~copies)
    copies[find_copies(corpus, rest, held)] = True
    return copies
