"""Cuts documents into windows, and packs whole windows into rows.

A window is a piece of a document, at most `seq_len` long, and a short document is a single window.
Packing several windows into a row saves the compute that padding would waste. A window is never
split to fill a row, so the context of each target does not depend on how the rows were packed.
"""

import logging

import numpy as np

from ..errors import DataError
from ..tokens.corpus import Corpus, Windows
from ..tokens.store import run_bounds
from .best_fit import best_fit
from .heaviest_batch import ImageRow, RowShapes
from .row import Row, read_row
from .shuffle import permutation

logger = logging.getLogger(__name__)


def check_images_fit(corpus: Corpus, seq_len: int, label: str) -> None:
    """Refuses to cut a conversation with images, as a later window would not see them."""
    if not corpus.has_images:
        return
    count, first, longest = _too_long(corpus, seq_len, with_images=True)
    if count:
        raise DataError(
            f"{label}: {count:,} conversation(s) with images do not fit seq_len {seq_len}, and "
            f"cannot be cut (the first is {corpus.place(first)}); raise data.seq_len to "
            f"{longest}, give an image fewer tokens with data.image_processor, or "
            "remove those records"
        )


def check_conversations_fit(corpus: Corpus, seq_len: int, label: str) -> None:
    check_images_fit(corpus, seq_len, label)
    count, first, longest = _too_long(corpus, seq_len, with_images=False)
    if count:
        logger.warning(
            f"{label}: {count:,} of {len(corpus):,} conversations do not fit seq_len {seq_len} "
            f"(the first is {corpus.place(first)}; the longest needs {longest:,}). Each is cut "
            "into windows: no reply is dropped, but a window does not see the one before it."
        )


def _too_long(corpus: Corpus, seq_len: int, *, with_images: bool) -> list[int]:
    """Returns how many documents do not fit a row, the first of them, and the most pairs in one."""

    def survey() -> list[int]:
        count, first, longest = 0, len(corpus), 0
        for documents, entries in corpus.chunks():
            pairs = corpus.pairs_of(entries)
            is_long = pairs > seq_len
            if with_images:
                is_long &= corpus.image_counts(entries["start"]) > 0
            count += int(is_long.sum())
            first = int(documents[is_long].min(initial=first))
            longest = int(pairs[is_long].max(initial=longest))
        return [count, first, longest]

    return corpus.remember(["too long", seq_len, with_images], survey)


def cut_windows(whole: Windows, seq_len: int) -> Windows:
    """Cuts whole documents into windows of at most `seq_len` pairs, and returns them in order."""
    each = -(-whole.counts // seq_len)
    windows = whole.take(np.repeat(np.arange(len(each)), each))
    firsts = (np.arange(each.sum()) - np.repeat(np.cumsum(each) - each, each)) * seq_len
    return windows._replace(firsts=firsts, counts=np.minimum(windows.counts - firsts, seq_len))


class ValidationRows:
    """The rows of a validation set.

    The rows and their order depend only on the set, `seq_len` and `pack`.
    """

    def __init__(self, corpus: Corpus, seq_len: int, *, pack: bool = True, label: str = "") -> None:
        self.corpus = corpus
        self.seq_len = seq_len
        pairs = corpus.pairs
        if corpus.is_chat:
            check_conversations_fit(corpus, seq_len, label or corpus.label)
        windows = cut_windows(corpus.whole(np.arange(len(corpus))), seq_len)
        is_last = windows.firsts + windows.counts == pairs[windows.documents]

        # Only a document's last window can share a row, as its earlier windows fill a row each.
        # A shared row forms a group with the earlier windows of its documents, which come just
        # before it, so that any run of consecutive rows holds mostly whole documents. The groups
        # are shuffled, because packing sorts by length and files are often sorted too.
        if pack:
            mixed = permutation(len(corpus), "documents")
            shared = np.empty(len(corpus), np.int64)
            shared[mixed] = best_fit(windows.counts[is_last][mixed], seq_len)
        else:
            shared = np.arange(len(corpus))
        groups = permutation(int(shared.max()) + 1, "rows")[shared][windows.documents]
        order = np.lexsort((is_last, groups))
        self._windows = windows.take(order)
        self._bounds = run_bounds(np.where(is_last[order], groups[order], len(corpus) + order))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, i: int) -> Row:
        i = range(len(self))[i]
        windows = self._windows.take(slice(self._bounds[i], self._bounds[i + 1]))
        return read_row(self.corpus, windows, self.seq_len)

    def shapes(self) -> RowShapes:
        images = ImageRow.among(self.corpus, self._windows, self._bounds, self.seq_len)
        return RowShapes.of(self._windows.counts, self._bounds)._replace(images=images)
