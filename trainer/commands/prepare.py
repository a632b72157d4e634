"""`heldout prepare`: tokenise now, so that the job's GPUs do not wait for it."""

import time
from collections.abc import Callable
from contextlib import closing, suppress

from ...data.config import Source
from ...data.errors import DataError
from ...data.reading.files import find_files
from ...data.tokens.sources import open_corpus
from ..errors import RunError
from ..recipe.recipe import Recipe
from ..setup.job import UserParts, model_spec_of
from ..tracking.console import Console, show_warnings


def prepare(recipe: Recipe) -> None:
    if not (sources := recipe.sources()):
        raise RunError("there is nothing to tokenise: give data.train or validation.sets")
    model_spec = model_spec_of(recipe, UserParts())
    assert model_spec.tokenizer is not None
    sizes = {label: _most_text(source, label) for label, source in sources.items()}
    with closing(Console()) as console, show_warnings(console):
        for label, source in sources.items():
            corpus = open_corpus(
                source,
                model_spec.tokenizer,
                label=label,
                cache_dir=recipe.data.cache_dir,
                vocab_size=model_spec.vocab_size,
                progress=_progress(console, label, sizes[label]),
            )
            console.say(f"{label}: {len(corpus):,} documents, {corpus.targets.sum():,} tokens")


def _most_text(source: Source, label: str) -> int | None:
    """A bound on the bytes of text in a source. Compressed files give none."""
    with show_warnings(Console(enabled=False)), suppress(DataError):  # open_corpus says it again
        files = find_files(source, label)
        if not any(file.compression or file.format in ("parquet", "arrow") for file in files):
            return sum(file.path.stat().st_size for file in files)
    return None


def _progress(console: Console, label: str, total: int | None) -> Callable[[int], None]:
    done, started = 0, time.perf_counter()

    def advance(size: int) -> None:
        nonlocal done
        done += size
        console.tokenising(label, done, total, time.perf_counter() - started)

    return advance
