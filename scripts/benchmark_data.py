#!/usr/bin/env python3
"""Measure tokenising speed and memory, and how soon a large corpus gives its first row.

    scripts/benchmark_data.py [--megabytes 100 1000] [--tokens 1000000000] [--tokenizer ID]

The text is Python's standard library, repeated. Each figure comes from a fresh process, with the
files in the operating system's page cache. Scratch files take about twice the text, or 2 bytes
a token.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tokenizers

from heldout.data.config import Source
from heldout.data.rows.blend import TrainingRows
from heldout.data.tokens.corpus import Corpus
from heldout.data.tokens.sources import open_corpus
from heldout.data.tokens.tokenizer import Tokenizer, load_tokenizer

T = TypeVar("T")

DOCUMENT_CHARACTERS = 4000
DOCUMENT_TOKENS = 1000
BARE_MEGABYTES = 100  # Its speed does not depend on the size, so a larger file is sampled.


def documents() -> Iterator[str]:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(module.read_text(encoding="utf-8") for module in modules)
    for start in itertools.cycle(range(0, len(text), DOCUMENT_CHARACTERS)):
        yield text[start : start + DOCUMENT_CHARACTERS]


def write_text(path: Path, size: int) -> None:
    with path.open("w") as file:
        for text in itertools.islice(documents(), size // DOCUMENT_CHARACTERS):
            file.write(json.dumps({"text": text}) + "\n")


def write_tokens(path: Path, count: int, spec: str) -> None:
    tokenizer = load_tokenizer(spec)
    ids = np.arange(min(tokenizer.vocab_size, 1 << 16), dtype=np.uint16)
    ordinary = np.setdiff1d(ids, [tokenizer.bos_id, tokenizer.eos_id])
    block = np.random.default_rng(0).choice(ordinary, 1000 * DOCUMENT_TOKENS)
    block[DOCUMENT_TOKENS - 1 :: DOCUMENT_TOKENS] = tokenizer.eos_id
    with path.open("wb") as file:
        for start in range(0, count, len(block)):
            block[: count - start].tofile(file)


def bare_speed(size: int, spec: str) -> float:
    """MB/s of the library's fastest batch call, on text in memory, with the result thrown away."""
    backend = tokenizers.Tokenizer.from_buffer(load_tokenizer(spec).definition)
    count = min(size, BARE_MEGABYTES * 10**6) // DOCUMENT_CHARACTERS
    texts = list(itertools.islice(documents(), count))
    started = time.perf_counter()
    for start in range(0, count, 1000):
        backend.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)
    seconds = time.perf_counter() - started
    return sum(len(text.encode()) for text in texts) / 1e6 / seconds


def open_in(path: Path, tokenizer: Tokenizer) -> Corpus:
    source = Source(path=(str(path),), dtype="uint16" if path.suffix == ".bin" else None)
    return open_corpus(source, tokenizer, label=path.name, cache_dir=path.parent / "cache")


def prepare(path: Path, spec: str) -> tuple[float, float, float]:
    """Seconds, MB/s, and peak resident MB."""
    tokenizer = load_tokenizer(spec)
    started = time.perf_counter()
    corpus = open_in(path, tokenizer)
    seconds = time.perf_counter() - started
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    return seconds, int(corpus.utf8_bytes.sum()) / 1e6 / seconds, peak


def start_up(path: Path, spec: str) -> tuple[float, int]:
    """Seconds from opening the source to its first training row, and its tokens."""
    tokenizer = load_tokenizer(spec)
    started = time.perf_counter()
    corpus = open_in(path, tokenizer)
    TrainingRows({"a": corpus}, {"a": None}, seq_len=2048, seed=0, mask_documents=True)[0]
    return time.perf_counter() - started, corpus.total_targets


def fresh(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000], help="of text")
    parser.add_argument("--tokens", type=int, default=10**9, help="for start-up; 0 skips it")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    spec = args.tokenizer
    print(f"{spec}, {os.cpu_count()} cores", flush=True)

    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch) / "text.jsonl"
            write_text(path, megabytes * 10**6)
            bare = fresh(bare_speed, megabytes * 10**6, spec)
            seconds, speed, peak = fresh(prepare, path, spec)
            again, tokens = fresh(start_up, path, spec)
        print(
            f"{megabytes} MB of text ({tokens:,} tokens): {seconds:.1f} s, {speed:.2f} MB/s, "
            f"{speed / bare:.0%} of the bare tokenizer's {bare:.2f} MB/s, peak {peak:.0f} MB; "
            f"first row from the cache in {again:.2f} s",
            flush=True,
        )

    if args.tokens:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch) / "tokens.bin"
            fresh(write_tokens, path, args.tokens, spec)
            first, tokens = fresh(start_up, path, spec)
            again, _ = fresh(start_up, path, spec)
        print(
            f"{tokens:,} pre-tokenised tokens: first row in {first:.2f} s, "
            f"and in {again:.2f} s once indexed"
        )


if __name__ == "__main__":
    main()
