"""Opens the sets of a comparison under both models' tokenizers, and pairs their documents."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...data.config import Source
from ...data.errors import DataError, labelled
from ...data.holdout import held_out_documents
from ...data.reading.files import holds_tokens
from ...data.tokens.corpus import Corpus
from ...data.tokens.pairing import disputed_ids, first_marked_id, keys_among, with_keys
from ...data.tokens.tokenizer import Tokenizer
from ..recipe.of_comparison import ComparisonRequest
from ..recipe.recipe import Recipe
from ..state import TrainState
from ..validation.comparison import PairedSet, SkippedSet, pair
from ..validation.sets import check_distinct
from .compared_models import ComparedModel
from .released import Precedent

Models = tuple[ComparedModel, ComparedModel]


def open_sets(request: ComparisonRequest, models: Models) -> list[PairedSet | SkippedSet]:
    """Returns the sets of the recipe, or of both runs.

    A name that means other documents in each run gives two sets, `NAME (A)` and `NAME (B)`.
    """
    found: dict[Hashable, tuple[PairedSet | SkippedSet, str | None]] = {}
    for letter, recipe in request.recipes.items():
        sets = list(_sets_of(recipe, letter, models))
        check_distinct(entry.name for entry in sets)
        for entry in sets:
            found.setdefault((entry.name, _content(entry)), (entry, letter))
    uses = Counter(entry.name for entry, _ in found.values())
    return [
        replace(entry, name=f"{entry.name} ({letter})") if uses[entry.name] > 1 else entry
        for entry, letter in found.values()
    ]


def _content(entry: PairedSet | SkippedSet) -> Hashable:
    """Identifies a set's documents and their rendering, wherever their files are."""
    if isinstance(entry, SkippedSet):
        return entry.reason
    return tuple(
        (np.sort(corpus.index["key"]).tobytes(), corpus.pairs.sum(), corpus.chat_template)
        for corpus in entry.corpora
    )


def _sets_of(
    recipe: Recipe, letter: str | None, models: Models
) -> Iterator[PairedSet | SkippedSet]:
    """`letter` is that of the run which `recipe` was made from, if it was made from one."""
    own = next((model for model in models if model.named.letter == letter), None)
    runs = [own, *models] if own else []
    new_run = Precedent()

    def opener(owner: ComparedModel | None) -> "_SetOpener":
        precedent = owner.job.precedent if owner else new_run
        return _SetOpener(models, precedent, recipe.data.cache_dir)

    for name, source in (recipe.data.train or {}).items():
        if source.holdout:
            key, set_name = recipe.training_key(name), recipe.held_out()[name]
            yield opener(own).held_out(set_name, key, source, recipe.seed, own)
    for name, source in recipe.validation.sets.items():
        owner = next((m for m in runs if name in m.named.set_names), None)
        yield from opener(owner).sets(name, f"validation.sets.{name}", source)
    if recipe.validation.test:
        yield from opener(own).sets("test", "validation.test", recipe.validation.test)


@dataclass(frozen=True)
class _SetOpener:
    models: Models
    precedent: Precedent  # so that a run's set is read as that run read it, at the same commit
    cache_dir: Path | None

    def sets(self, name: str, key: str, source: Source) -> list[PairedSet | SkippedSet]:
        """Returns one set, or with `split_by` one for each value."""
        if isinstance(both := self._corpora(key, source), str):
            return [SkippedSet(name, both)]
        notes = self._template_notes(source, both[0])
        if not source.split_by:
            return [pair(name, *both, notes)]
        a, b = (corpus.split() for corpus in both)
        return [
            pair(f"{name}/{value}", a[value], b[value], notes)
            if value in a and value in b
            else SkippedSet(f"{name}/{value}", "one tokenizer makes no tokens of it")
            for value in sorted(a.keys() | b.keys())
        ]

    def held_out(
        self, name: str, key: str, source: Source, seed: int, owner: ComparedModel | None
    ) -> PairedSet | SkippedSet:
        """Returns a training source's held-out documents, less any that a model trained on."""
        if isinstance(both := self._corpora(key, source), str):
            return SkippedSet(name, both)
        # The count to hold out depends on the tokenizer, which may skip documents.
        chooser = owner or next((m for m in self.models if m.weights), self.models[0])
        whole = both[chooser is self.models[1]]
        keys = whole.entries(held_out_documents(whole, source.holdout or 0, seed))["key"]
        notes = self._template_notes(source, whole)
        for model, corpus in zip(self.models, both, strict=True):
            seen = self._trained_on(model, source, corpus, keys)
            if seen.all():
                return SkippedSet(name, f"{model.named.letter} was trained on these documents")
            if seen.any():
                notes.append(f"only the documents that {model.named.letter} held out too")
                keys = keys[~seen]
        a, b = (c.subset(with_keys(c, keys), c.label) for c in both)
        return pair(name, a, b, notes)

    def _trained_on(
        self, model: ComparedModel, source: Source, whole: Corpus, keys: NDArray[np.uint64]
    ) -> NDArray[np.bool_]:
        """Marks the `keys` that a run had among its training data, if it read the same files."""
        seen = np.zeros(len(keys), bool)
        if not (model.weights and (run := model.named.run)):
            return seen
        trained = TrainState.from_json(model.weights.state, model.weights.path).sources
        fingerprint = model.job.precedent.as_in_the_run(whole).fingerprint
        for name, own in (run.data.train or {}).items():
            if name in trained and trained[name].files_fingerprint == fingerprint:
                corpus = whole
            elif set(own.path) & set(source.path):
                as_that_run = replace(self, precedent=model.job.precedent)
                corpus = as_that_run.open_for(run.training_key(name), own, model)
            else:
                continue
            if own.holdout:
                corpus = corpus.without(held_out_documents(corpus, own.holdout, run.seed))
            seen |= keys_among(keys, corpus.entries(with_keys(corpus, keys))["key"])
        return seen

    def _corpora(self, key: str, source: Source) -> tuple[Corpus, Corpus] | str:
        """Returns the source as A and as B read it, or else the reason why they cannot both."""
        with labelled(key):
            is_tokenised = holds_tokens(self.precedent.revisions.source(source), key)
        if is_tokenised:
            return self._token_corpora(key, source)
        a = self.open_for(key, source, self.models[0])
        try:
            return a, self.open_for(key, source, self.models[1])
        except DataError as error:  # A could read it, so the fault is not in the files alone
            raise DataError(f"for {self.models[1].named}, {error}") from None

    def _token_corpora(self, key: str, source: Source) -> tuple[Corpus, Corpus] | str:
        """Stored ids have no text to tokenise again, so they must mean the same to both models."""
        a, b = (model.tokenizer for model in self.models)
        fewer, more = sorted(model.vocab_size for model in self.models)
        # Documents are found by their BOS and EOS. Where the models' differ, the files were written
        # with those that leave fewer tokens inside the documents.
        corpus = min(
            (self._read(key, source, tokenizer, more) for tokenizer in (a, b)),
            key=lambda corpus: corpus.total_targets - len(corpus),
        )
        disputed = disputed_ids(a, b, more)
        disputed[fewer:] = True
        if (token := first_marked_id(corpus, disputed)) is not None:
            return f"it is pre-tokenised, and id {token} is not the same token for both models"
        return replace(corpus, tokenizer=a), replace(corpus, tokenizer=b)

    def open_for(self, key: str, source: Source, model: ComparedModel) -> Corpus:
        return self._read(key, source, model.tokenizer, model.vocab_size)

    def _read(self, key: str, source: Source, tokenizer: Tokenizer, vocab_size: int) -> Corpus:
        options = {"label": key, "cache_dir": self.cache_dir, "vocab_size": vocab_size}
        return self.precedent.open_corpus(source, tokenizer, **options)

    def _template_notes(self, source: Source, corpus: Corpus) -> list[str]:
        return [
            model.template_note
            for model in self.models
            if model.borrows_template and corpus.is_chat and source.chat_template is None
        ]
