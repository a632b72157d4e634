"""Opens a recipe's source as a `Corpus`, using the token cache."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ..config import Source
from ..errors import DataError
from ..reading.files import find_files
from .cache import Cache, Summary, stamp
from .corpus import INDEX, Corpus
from .documents import DocumentReader
from .images.store import ImageStore
from .mapped_file import MappedFile
from .token_files import first_id_outside, write_index
from .tokenising import Tokenising
from .tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def open_corpus(
    source: Source,
    tokenizer: Tokenizer,
    *,
    label: str,
    cache_dir: Path | None = None,
    vocab_size: int | None = None,
    progress: Callable[[int], None] | None = None,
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


def read_corpus(
    reader_class: type[DocumentReader],
    source: Source,
    tokenizer: Tokenizer,
    label: str,
    cache_dir: Path | None,
    vocab_size: int | None,
    progress: Callable[[int], None] | None,
) -> tuple[Corpus, list[str]]:
    """Returns the corpus as a reader of this class reads it, and the warnings to give of it."""
    try:
        corpus, summary = _open(reader_class, source, tokenizer, label, Cache(cache_dir), progress)
        if not len(corpus):
            cause = f" (all {summary.skipped:,} are null or empty)" if summary.skipped else ""
            raise DataError(
                f"no documents in {', '.join(source.path)}{cause}; add some, or remove the source"
            )
        _check_ids(corpus, summary, vocab_size or tokenizer.vocab_size)
    except DataError as error:
        raise DataError(f"{label}: {error}") from None
    except OSError as error:
        raise DataError(f"{label}: cannot read a file: {error}") from None
    return corpus, [f"{label}: {warning}" for warning in _warnings(corpus, summary)]


def _warnings(corpus: Corpus, summary: Summary) -> Iterator[str]:
    if summary.first_skipped:
        file, line = summary.first_skipped
        yield (
            f"skipped {summary.skipped:,} null or empty "
            f"document{'s' * (summary.skipped > 1)} (the first is {corpus.files[file]}:{line})"
        )
    unit = "conversation" if corpus.is_chat else "document"
    for what, (advice, count, file, line) in summary.notices.items():
        yield (
            f"in {count:,} {unit}{'s' * (count > 1)} (the first is {corpus.files[file]}:{line}), "
            f"{what}; {advice}"
        )


def _open(
    reader_class: type[DocumentReader],
    source: Source,
    tokenizer: Tokenizer,
    label: str,
    cache: Cache,
    progress: Callable[[int], None] | None,
) -> tuple[Corpus, Summary]:
    files = find_files(source, label)
    paths = [file.path for file in files]
    paths += [file.path.with_suffix(".idx") for file in files if file.format == "megatron"]
    stamps = [stamp(path) for path in paths]
    in_place = files[0].format in ("megatron", "tokens")
    text = None if in_place else reader_class(files, source, tokenizer)

    def build(folder: Path) -> Summary:
        if text:
            summary = Tokenising(text).write(folder, progress)
        else:
            summary = write_index(folder, files, source.dtype, tokenizer)
            summary.content = "".join(hashes + summary.dtypes)
        for path, before in zip(paths, stamps, strict=True):
            if stamp(path) != before:
                raise DataError(f"{path} changed while it was read; wait until it is complete")
        return summary

    hashes = [cache.content_hash(path) for path in paths]
    inputs: dict[str, object] = {
        "files": hashes,
        "formats": [(file.format, file.compression) for file in files],
        "options": source.reading_options(),
        "reader": reader_class.__name__,
        "tokenizer": tokenizer.fingerprint,
    }
    processor = tokenizer.image_processor if text and text.is_chat else None
    if text and processor and _holds_images(text, cache, inputs):
        text.read_images()
    if text and processor and text.reads_images:
        inputs["processor"] = processor.cache_key()
    # A template may use the special tokens by name, so they are among its inputs.
    template = text and text.template and [text.template, tokenizer.special_tokens]
    inputs["options"] = source.reading_options() | {"chat_template": template}
    folder, summary = cache.entry(inputs, build)
    images = ImageStore.find(folder, paths, processor) if processor else None
    # The data files do not show that an image's own file has changed, so that is a further input.
    if images and (changes := images.changes()):
        folder, summary = cache.entry(inputs | {"images": changes}, build)
        images = ImageStore.find(folder, paths, images.processor)

    token_paths = [folder / "tokens.bin"] if text else [file.path.absolute() for file in files]
    corpus = Corpus(
        label=label,
        tokenizer=tokenizer,
        index=MappedFile(folder / "index.bin", INDEX).array,
        files=[str(file.path) for file in files],
        shards=[
            MappedFile(path, np.dtype(dtype), offset)
            for path, dtype, offset in zip(
                token_paths, summary.dtypes, summary.offsets, strict=True
            )
        ],
        roles=MappedFile(folder / "roles.bin", np.dtype("u1")) if text and text.is_chat else None,
        groups=summary.groups,
        content=summary.content,
        chat_template=text.template if text else None,
        stop_ids=tuple(summary.stop_ids),
        images=images,
    )
    if len(corpus):
        # Map the files at once, so that the run survives if someone clears the cache.
        for mapped in filter(None, [*corpus.shards, corpus.roles]):
            _ = mapped.array
    return corpus, summary


def _holds_images(reader: DocumentReader, cache: Cache, inputs: object) -> bool:
    """The answer is cached too, as it takes reading all of a source that has none."""

    def look(_: Path) -> Summary:
        return Summary(content="images" * reader.holds_images())

    return bool(cache.entry(["holds images", inputs], look)[1].content)


def _check_ids(corpus: Corpus, summary: Summary, vocab_size: int) -> None:
    is_signed = any(shard.dtype.kind == "i" and shard.dtype.itemsize < 4 for shard in corpus.shards)
    if summary.highest_id < vocab_size and not is_signed:
        return
    for number, shard in enumerate(corpus.shards):
        if (place := first_id_outside(shard.array, vocab_size)) is None:
            continue
        index = corpus.index
        if len(corpus.shards) > 1:
            index = index[index["file"] == number]
        entry = index[max(int(np.searchsorted(index["start"], place, "right")) - 1, 0)]
        raise DataError(
            f"{corpus.files[entry['file']]}:{entry['line']}: token id {shard.array[place]} is "
            f"outside the vocabulary of {vocab_size:,}; check that the data and the model have "
            "the same tokenizer, and a raw file's dtype"
        )
