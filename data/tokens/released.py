"""Reads a source as the first release did, for the runs that were begun under it."""

from collections.abc import Callable
from pathlib import Path

from ..config import Source
from .corpus import Corpus
from .sources import open_corpus
from .tokenizer import Tokenizer


def open_as_released(
    source: Source,
    tokenizer: Tokenizer,
    *,
    label: str,
    cache_dir: Path | None = None,
    vocab_size: int | None = None,
    progress: Callable[[int], None] | None = None,
) -> tuple[Corpus, str | None]:
    """Returns the corpus as the release read it, and what a new run would do differently."""
    corpus = open_corpus(
        source,
        tokenizer,
        label=label,
        cache_dir=cache_dir,
        vocab_size=vocab_size,
        progress=progress,
    )
    return corpus, None
