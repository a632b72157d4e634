"""What generated tokens say, and the seeds of those that are sampled."""

from collections.abc import Iterable, Sequence

from .fingerprints import digest
from .task import Prompting


def without_stop_id(tokens: Sequence[int], prompting: Prompting) -> Sequence[int]:
    return tokens[:-1] if len(tokens) and tokens[-1] in prompting.stop_ids else tokens


def cut_at(text: str, stop_texts: Iterable[str]) -> str:
    for stop in stop_texts:
        text = text.partition(stop)[0]
    return text


def graded_text(
    tokens: Sequence[int], prompting: Prompting, stop_texts: Iterable[str], think_end: str | None
) -> str:
    """Returns the text that the harness grades: no reasoning, special tokens or stop text."""
    special = prompting.tokenizer.special_ids
    kept = list(without_stop_id(tokens, prompting))
    # The end of the reasoning is looked for as an id if it has no text, or was given as one.
    end_id = int(think_end) if think_end and think_end.isdecimal() else special.get(think_end or "")
    if end_id in kept:
        kept = kept[len(kept) - kept[::-1].index(end_id) :]
    hidden = set(special.values())
    text = prompting.decode([token for token in kept if token not in hidden])
    if think_end:
        text = (text.rpartition(think_end)[2] if end_id is None else text).lstrip()
    return cut_at(text, stop_texts)


def seed_of(prompting: Prompting, *place: object) -> int:
    """Returns the seed of one sampled answer, from the run's and whatever tells it from others."""
    return int(digest(prompting.seed, *place)[:15], 16)
