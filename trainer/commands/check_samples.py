"""The part of `heldout check` that shows the data as the model will see it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray
from rich.table import Table
from rich.text import Text

from ...data.tokens.corpus import Corpus, Ints, Role
from ..tracking.console import Console

OPEN, CLOSE, _NEWLINE = "⟦", "⟧", "↵"
_EDGE = 40  # the tokens shown at each end of a long prompt, reply or text
_FIRST_SPANS, _LAST_SPANS = 4, 3  # the prompts and replies shown of a long conversation
_MOST_ROWS = 20
_UNDECODED = "\ufffd"  # what a part of a character decodes to


def show_samples(corpora: Mapping[str, Corpus], seq_len: int, console: Console) -> None:
    """Shows the lengths of each corpus's documents, and its first document with targets marked."""
    if not corpora:
        return
    groups = _grouped(corpora)
    console.say("Document lengths, in tokens:", "bold")
    console.table(_lengths(groups, seq_len))
    too_long = {
        corpus.is_chat for corpus in corpora.values() if corpus.length_counts[0][-1] > seq_len
    }
    if True in too_long:
        console.say(
            f"A conversation over seq_len is cut into windows of {seq_len:,} tokens. No reply is "
            "dropped, but a window does not see the one before it."
        )
    if False in too_long:
        console.say(
            "A text over seq_len continues in the next row or window, which does not see the one "
            "before it. Nothing is dropped."
        )
    legend = f"Samples, with targets between {OPEN} and {CLOSE}, and {_NEWLINE} for a newline:"
    console.say(legend, "bold")
    for (label, corpus), *_ in groups.values():
        document = corpus.first(lambda entries: entries["targets"] > 0) or 0
        console.say(visible(f"{label} ({corpus.place(document)})"), "cyan")
        console.say(f"  {_marked(corpus, document)}")


def _grouped(corpora: Mapping[str, Corpus]) -> dict[str, list[tuple[str, Corpus]]]:
    """Gives each corpus a row, unless there are many. Then the sets of a `split_by` share one."""
    families: dict[str, list[tuple[str, Corpus]]] = {}
    for label, corpus in corpora.items():
        family = label.partition("/")[0] if len(corpora) > _MOST_ROWS else label
        families.setdefault(family, []).append((label, corpus))
    rows = [
        (f"{family}/* ({len(members):,} sets)" if members[1:] else members[0][0], members)
        for family, members in families.items()
    ]
    if len(rows) > _MOST_ROWS:
        rest = [member for _, members in rows[_MOST_ROWS - 1 :] for member in members]
        rows[_MOST_ROWS - 1 :] = [(f"{len(rest):,} more", rest)]
    return dict(rows)


def _lengths(groups: Mapping[str, Sequence[tuple[str, Corpus]]], seq_len: int) -> Table:
    table = Table("data", box=None)
    for heading in ("min", "median", "95%", "max", "targets", f"over seq_len {seq_len:,}"):
        table.add_column(heading, justify="right")
    for name, members in groups.items():
        pairs, counts = np.concatenate([corpus.length_counts for _, corpus in members], axis=1)
        targets = sum(corpus.total_targets for _, corpus in members)
        lengths = np.quantile(pairs, [0, 0.5, 0.95, 1], method="inverted_cdf", weights=counts)
        table.add_row(
            Text(visible(name)),
            *(f"{int(length):,}" for length in lengths),
            f"{targets / max(pairs @ counts, 1):.1%}",
            f"{counts[pairs > seq_len].sum():,} of {counts.sum():,}",
        )
    return table


def _marked(corpus: Corpus, document: int) -> str:
    text = ""
    for is_target, pieces in groupby(_pieces(corpus, document), key=lambda piece: piece[0]):
        span = "".join(piece for _, piece in pieces)
        text += f"{OPEN}{span}{CLOSE}" if is_target else span
    return text


def _pieces(corpus: Corpus, document: int) -> Iterator[tuple[bool, str]]:
    """Yields the text to show for a document in pieces, each with whether it is a target."""
    whole = corpus.whole([document])
    tokens, is_target = corpus.tokens(whole), corpus.roles(whole) != Role.CONTEXT

    shown = np.zeros(len(is_target), bool)
    spans, repeats = _runs(is_target), corpus.image_repeats(tokens)
    for start, stop in spans[:_FIRST_SPANS] + spans[-_LAST_SPANS:]:
        places = start + np.flatnonzero(~repeats[start:stop])
        shown[places] = True
        if len(places) > 3 * _EDGE:
            shown[places[_EDGE:-_EDGE]] = False
    for start, stop in _runs(shown):
        flags = is_target[start:stop]
        if shown[start]:
            yield from _decoded(corpus, tokens[start:stop], flags, start > 0, stop < len(shown))
        elif repeats[start:stop].all():
            yield False, f"(x{stop - start + 1:,})"
        else:
            mixed = f", {flags.sum():,} of them targets" if flags.any() and not flags.all() else ""
            yield bool(flags.all()), f" …({stop - start:,} tokens{mixed})… "


def _decoded(
    corpus: Corpus, ids: Ints, is_target: NDArray[np.bool_], cut_before: bool, cut_after: bool
) -> Iterator[tuple[bool, str]]:
    """Decodes adjacent tokens together, since one alone may be a part of a character."""
    decode, specials = corpus.tokenizer.decode, corpus.tokenizer.special_ids
    text = decode(ids)
    is_special = np.isin(ids, list(specials.values()))
    spelled = re.compile("|".join(f"(?={re.escape(token)})" for token in specials) or "(?!)")
    done = 0
    for start, stop in _runs(is_target + 2 * is_special):
        end = len(decode(ids[:stop]))
        piece, done = text[done:end], end
        if cut_before and start == 0:  # A cut may fall inside a character.
            piece = piece.lstrip(_UNDECODED)
        if cut_after and stop == len(ids):
            piece = piece.rstrip(_UNDECODED)
        if not is_special[start]:
            piece = spelled.sub(r"\\", piece)  # Text that only spells a special token gets a \.
        yield bool(is_target[start]), visible(piece)


def _runs(values: NDArray[np.bool_] | Ints) -> list[tuple[int, int]]:
    """Returns the start and stop of each run of equal values."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return list(pairwise([0, *changes.tolist(), len(values)]))


def visible(text: str) -> str:
    """Spells out the characters that a terminal would act on or hide, and our own marks."""
    return "".join(
        _NEWLINE
        if character == "\n"
        else character
        if character.isprintable() and character not in (OPEN, CLOSE, _NEWLINE)
        else character.encode("unicode_escape").decode()
        for character in text
    )
