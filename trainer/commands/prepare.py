"""`heldout prepare`: tokenise the data ahead of a job, so that its GPUs do not wait for that."""

import time
from collections.abc import Callable
from contextlib import closing, suppress

from ...data.config import Source
from ...data.errors import DataError
from ...data.reading.files import find_files
from ...data.rows.packing import check_images_fit
from ..errors import RunError
from ..model.generation import after_training
from ..model.saved import Generation
from ..recipe.recipe import Recipe
from ..setup.job import UserParts
from ..setup.planning import model_spec_of
from ..setup.prompted import prompted_sets
from ..setup.released import Precedent
from ..tracking.console import Console, show_warnings
from .check_tasks import tasks_of


def prepare(recipe: Recipe) -> None:
    if not ((sources := recipe.sources()) or recipe.validation.tasks):
        raise RunError("there is nothing to tokenise: give data.train or validation.sets")
    precedent = Precedent()
    model_spec = model_spec_of(recipe, UserParts(), precedent=precedent)
    assert model_spec.tokenizer is not None
    sizes = {label: _max_text_bytes(source, label) for label, source in sources.items()}
    with closing(Console()) as console, show_warnings(console):
        trained = []
        for label, source in sources.items():
            corpus = precedent.open_corpus(
                source,
                model_spec.tokenizer,
                label=label,
                cache_dir=recipe.data.cache_dir,
                vocab_size=model_spec.vocab_size,
                progress=_progress(console, label, sizes[label]),
            )
            check_images_fit(corpus, recipe.data.seq_len, label)
            images = f", {corpus.image_counts.sum():,} images" if corpus.has_images else ""
            console.say(
                f"{label}: {len(corpus):,} documents, {corpus.targets.sum():,} tokens{images}"
            )
            trained += [corpus] if label.startswith("data.train") else []
        if recipe.validation.tasks:  # which also downloads their datasets
            before = model_spec.generation() or Generation()
            generation = after_training(before, model_spec.tokenizer, trained)
            for task in tasks_of(
                prompted_sets(recipe, model_spec, generation, precedent.revisions)
            ):
                console.say(f"validation.tasks.{task.task_name}: {task.size:,} questions")


def _max_text_bytes(source: Source, label: str) -> int | None:
    """Returns an upper bound on a source's bytes of text, or None if its files are compressed."""
    # Stay quiet here, because `open_corpus` will report the same warnings and errors.
    with show_warnings(Console(enabled=False)), suppress(DataError):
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
