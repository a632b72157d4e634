"""Opens a recipe's source as a `Corpus`, using the token cache."""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ..config import Source
from ..errors import DataError, labelled
from ..reading.files import DataFile, find_files
from .cache.folder import Cache, key_for
from .corpus import Corpus
from .documents import DocumentReader
from .images.store import ImageStore
from .shards import Shard, ShardBuilder, runs_of
from .store import TokenStore
from .token_files import index_token_files
from .tokenising import MOST_NOTICES, Progress, tokenise, too_many_groups
from .tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def open_corpus(
    source: Source,
    tokenizer: Tokenizer,
    *,
    label: str,
    cache_dir: Path | None = None,
    vocab_size: int | None = None,
    progress: Progress | None = None,
) -> Corpus:
    """Returns the source's documents as a corpus, tokenising them first if they are not cached.

    `label` is the source's key in the recipe, and starts every message. `vocab_size` is the size of
    the model's vocabulary. `progress` is called after each batch with the bytes of text tokenised
    in it.
    """
    corpus, warnings = read_corpus(
        DocumentReader, source, tokenizer, label, cache_dir, vocab_size, progress
    )
    for warning in warnings:
        logger.warning(warning)
    return corpus


def help_to_prepare(
    source: Source,
    tokenizer: Tokenizer,
    *,
    label: str,
    files: Sequence[DataFile] = (),
    cache_dir: Path | None = None,
    progress: Progress | None = None,
    begin_at: float = 0,
) -> tuple[int, int]:
    """Prepares the files that are neither cached nor claimed by another process, waiting for none.

    It begins that fraction of the way through them. Returns how many it prepared, and of how many.
    `files` saves listing the source's files again, if the caller has done so.
    """
    with labelled(label):
        files, cache = files or find_files(source, label), Cache(cache_dir)
        _, shards = _shards(DocumentReader, source, files, tokenizer, label, cache, progress)
        first, builder = int(begin_at * len(shards)), shards[0].builder
        builder.build(shards[first:] + shards[:first], wait=False)
    return builder.files_prepared, len(files)


def read_corpus(
    reader_class: type[DocumentReader],
    source: Source,
    tokenizer: Tokenizer,
    label: str,
    cache_dir: Path | None,
    vocab_size: int | None,
    progress: Progress | None,
) -> tuple[Corpus, list[str]]:
    """Returns the corpus as a reader of this class reads it, and the warnings to give of it."""
    with labelled(label):
        files, cache = find_files(source, label), Cache(cache_dir)
        text, shards = _shards(reader_class, source, files, tokenizer, label, cache, progress)
        corpus = _open(text, shards, tokenizer, label)
        if not len(corpus):
            skipped = sum(summary.skipped for summary in corpus.store.summaries)
            cause = f" (all {skipped:,} are null or empty)" if skipped else ""
            raise DataError(
                f"no documents in {', '.join(source.path)}{cause}; add some, or remove the source"
            )
        _check_ids(corpus, vocab_size or tokenizer.vocab_size)
    return corpus, [f"{label}: {warning}" for warning in _warnings(corpus)]


def _shards(
    reader_class: type[DocumentReader],
    source: Source,
    files: Sequence[DataFile],
    tokenizer: Tokenizer,
    label: str,
    cache: Cache,
    progress: Progress | None,
) -> tuple[DocumentReader | None, list[Shard]]:
    """Returns the reader of the source's text, if it is text, and its shards, not yet opened."""
    runs = runs_of(files, cache)
    inputs: list[object] = [source.reading_options() | {"chat_template": None}]
    inputs.append(tokenizer.fingerprint)
    text = None if files[0].holds_tokens else reader_class(files, source, tokenizer)
    if text is None:
        write = partial(index_token_files, dtype=source.dtype, tokenizer=tokenizer)
    else:
        processor = tokenizer.image_processor if text.is_chat else None
        if processor and any(_holds_images(text, run, cache, inputs) for run in runs):
            text.read_images()
        inputs += [text.cache_key(), text.reads_images and processor and processor.cache_key()]
        write = partial(tokenise, reader=text, progress=progress)
    builder = ShardBuilder(cache, inputs, write, label)
    return text, [Shard(run, builder) for run in runs]


def _holds_images(
    reader: DocumentReader, files: Sequence[DataFile], cache: Cache, inputs: object
) -> bool:
    """The answer is cached too, as it takes reading all of a file that has none."""
    contents = [(cache.content_hash(file.path), file.format, file.compression) for file in files]
    question = ["holds images", key_for([inputs, type(reader).__name__, reader.fields, contents])]
    return cache.remember(question, partial(reader.holds_images, files))


def _open(
    text: DocumentReader | None, shards: list[Shard], tokenizer: Tokenizer, label: str
) -> Corpus:
    builder = shards[0].builder
    builder.open(shards)
    store = TokenStore(shards)
    if text is None:
        return Corpus(label, tokenizer, store)

    images = None
    if text.reads_images and (processor := tokenizer.image_processor):
        images = ImageStore(store, processor)
        # The data files do not show that an image's file has changed, so that is a further input.
        if changes := images.changes():
            for shard, variant in changes.items():
                shard.variant = variant
            builder.open(list(changes))
            images = ImageStore(store := TokenStore(shards), processor)
    summaries = store.summaries
    text.refuse_unseen(set.intersection(*(set(summary.unseen_fields) for summary in summaries)))
    if problem := too_many_groups(len(set(store.groups)), text.source.split_by):
        raise DataError(problem)
    last = {token for summary in summaries for token in summary.last_in_replies}
    inside = {token for summary in summaries for token in summary.inside_replies}
    return Corpus(
        label,
        tokenizer,
        store,
        is_chat=text.is_chat,
        chat_template=text.template,
        # Stopping at a token that also ends a reply's reasoning would cut the answer off.
        stop_ids=tuple(sorted(last - inside or last)),
        images=images or None,
    )


def _warnings(corpus: Corpus) -> Iterator[str]:
    store, skipped, first_skipped = corpus.store, 0, None
    notices: dict[str, tuple[str, int, str]] = {}
    for shard, summary in zip(store.shards, store.summaries, strict=True):
        skipped += summary.skipped
        if summary.first_skipped and not first_skipped:
            file, line = summary.first_skipped
            first_skipped = f"{shard.files[file].path}:{line}"
        for what, (advice, count, file, line) in summary.notices.items():
            advice, before, first = notices.get(
                what, (advice, 0, f"{shard.files[file].path}:{line}")
            )
            notices[what] = advice, before + count, first
    if skipped:
        yield (
            f"skipped {skipped:,} null or empty "
            f"document{'s' * (skipped > 1)} (the first is {first_skipped})"
        )
    unit = "conversation" if corpus.is_chat else "document"
    for what, (advice, count, first) in list(notices.items())[:MOST_NOTICES]:
        yield f"in {count:,} {unit}{'s' * (count > 1)} (the first is {first}), {what}; {advice}"


def _check_ids(corpus: Corpus, vocab_size: int) -> None:
    store = corpus.store
    for number, summary in enumerate(store.summaries):
        for start, stop in store.stretches(number) if summary.highest_id >= vocab_size else ():
            tokens = store.tokens(start, stop)
            if len(bad := np.flatnonzero((tokens < 0) | (tokens >= vocab_size))):
                raise DataError(
                    f"{_place_of_token(store, number, start[0] + bad[0])}: token id "
                    f"{tokens[bad[0]]} is outside the vocabulary of {vocab_size:,}; check that the "
                    "data and the model have the same tokenizer, and a raw file's dtype"
                )


def _place_of_token(store: TokenStore, shard: int, token: int) -> str:
    def entry(document: int) -> np.void:
        found: np.void = store.entries(np.array([document]))[0]
        return found

    if not (documents := range(*store.first_document[shard : shard + 2])):
        return str(store.shards[shard].files[0].path)
    after = bisect_right(documents, token, key=lambda document: entry(document)["start"])
    found = entry(documents[max(after - 1, 0)])
    return f"{store.files[found['file']]}:{found['line']}"
