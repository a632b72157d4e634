"""`heldout prepare`: tokenise the data ahead of a job, so that its GPUs do not wait for that.

Any number of processes may run it at once, under torchrun or as separate jobs. They share the files
through the cache's locks and need no process group, so none depends on another staying alive.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from ...data.errors import labelled
from ...data.reading.files import DataFile, find_files
from ...data.rows.packing import check_images_fit
from ...data.tokens.corpus import Corpus
from ...data.tokens.sources import help_to_prepare
from ..errors import RunError
from ..model.generation import after_training
from ..model.saved import Generation
from ..model.spec import ModelSpec
from ..recipe.recipe import Recipe
from ..setup.job import UserParts
from ..setup.planning import model_spec_of, prepare_training
from ..setup.prompted import prompted_sets
from ..setup.released import Precedent
from ..tracking.console import Console, show_warnings
from .check_tasks import tasks_of


def prepare(recipe: Recipe) -> None:
    if not ((sources := recipe.sources()) or recipe.validation.tasks):
        raise RunError("there is nothing to tokenise: give data.train or validation.sets")
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    leads_node = not int(os.environ.get("LOCAL_RANK", 0))  # Each node may have a cache of its own.
    precedent, quiet = Precedent(), Console(enabled=False)
    model_spec = model_spec_of(recipe, UserParts(), precedent=precedent)
    assert model_spec.tokenizer is not None
    with closing(Console(enabled=leads_node)) as console:
        for label, source in sources.items():
            pinned = precedent.revisions.source(source)
            with show_warnings(quiet), labelled(label):  # `_finish` gives the warnings, once
                files = find_files(pinned, label)
                done, count = help_to_prepare(
                    pinned,
                    model_spec.tokenizer,
                    label=label,
                    files=files,
                    cache_dir=recipe.data.cache_dir,
                    progress=_progress(console, label, _max_text_bytes(files)),
                    # Apart, so that ranks also share the files where locks hold only within a node.
                    begin_at=rank / ranks,
                )
            who = f"rank {rank} " * (ranks > 1)
            if count > 1:
                speaker = console if leads_node else Console()
                speaker.say(f"{label}: {who}prepared {done:,} of its {count:,} files")
        if leads_node:
            with show_warnings(console):
                _finish(recipe, model_spec, precedent, console)


def _finish(recipe: Recipe, model_spec: ModelSpec, precedent: Precedent, console: Console) -> None:
    """Waits for the files that others have claimed, and takes over those of any that was killed."""
    assert model_spec.tokenizer is not None
    corpora: dict[str, Corpus] = {}
    for label, source in recipe.sources().items():
        corpus = corpora[label] = precedent.open_corpus(
            source,
            model_spec.tokenizer,
            label=label,
            cache_dir=recipe.data.cache_dir,
            vocab_size=model_spec.vocab_size,
            progress=_progress(console, label, None),
        )
        check_images_fit(corpus, recipe.data.seq_len, label)
        images = f", {corpus.total_images:,} images" if corpus.has_images else ""
        console.say(f"{label}: {len(corpus):,} documents, {corpus.total_targets:,} tokens{images}")
    trained = {name: corpora[recipe.training_key(name)] for name in recipe.data.train or {}}
    if trained:
        prepare_training(recipe, trained)
    if recipe.validation.tasks:  # which also downloads their datasets
        before = model_spec.generation() or Generation()
        generation = after_training(before, model_spec.tokenizer, trained.values())
        for task in tasks_of(prompted_sets(recipe, model_spec, generation, precedent.revisions)):
            console.say(f"validation.tasks.{task.task_name}: {task.size:,} questions")


def _max_text_bytes(files: Sequence[DataFile]) -> int | None:
    """Returns an upper bound on the files' bytes of text, or None if any is compressed."""
    if any(file.compression or file.format in ("parquet", "arrow") for file in files):
        return None
    return sum(file.path.stat().st_size for file in files)


def _progress(console: Console, label: str, total: int | None) -> Callable[[int], None]:
    done, started = 0, time.perf_counter()

    def advance(size: int) -> None:
        nonlocal done
        done += size
        console.tokenising(label, done, total, time.perf_counter() - started)

    return advance
