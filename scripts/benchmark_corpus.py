#!/usr/bin/env python3
"""Measure what a prepared corpus costs a rank, from a million documents to a hundred million.

    scripts/benchmark_corpus.py [--kinds tokens text chat] [--files 10 1000] [--tokenizer ID]

Each file has 100,000 documents. `tokens` are that many different token files, of short documents so
that they fit a small disk. `text` and `chat` are pieces of Python's standard library: one file is
tokenised, and is listed under that many names. Each figure comes from a fresh process, with the
files in the page cache. Scratch files take 3 GB. Linux only.
"""

import argparse
import json
import logging
import os
import re
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
from benchmark_data import fresh

from heldout.data.config import Source
from heldout.data.rows.blend import TrainingRows
from heldout.data.tokens.cache.checked_file import CheckedFile
from heldout.data.tokens.corpus import Corpus
from heldout.data.tokens.sources import open_corpus
from heldout.data.tokens.tokenizer import Tokenizer, load_tokenizer

DOCUMENTS = 100_000  # in a file
SEQ_LEN = 2048
BATCH_DOCUMENTS = 1024

logging.disable(logging.WARNING)  # Every process would say that some conversations are cut.


def pieces(count: int) -> Iterator[str]:
    """Yields texts of varied length, with a mean of some 650 characters."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(module.read_text(encoding="utf-8") for module in modules)
    rng = np.random.default_rng(0)
    for start, size in zip(
        rng.integers(0, len(text) - 99, count), rng.lognormal(6, 1, count), strict=True
    ):
        yield text[start : start + int(size) + 20]


def write(folder: Path, kind: str, files: int, tokenizer: Tokenizer) -> None:
    if kind == "tokens":
        for number in range(files):
            rng = np.random.default_rng(number)
            ends = np.cumsum(rng.integers(2, 17, DOCUMENTS))
            ids = rng.integers(100, 30_000, ends[-1], np.uint16)
            ids[ends - 1] = tokenizer.eos_id
            ids.tofile(folder / f"{number:04}.bin")
        return
    texts = pieces(DOCUMENTS)
    records = ({"prompt": t[: len(t) // 3], "completion": t[len(t) // 3 :]} for t in texts)
    with (folder / "0000.jsonl").open("w") as file:
        for record in records if kind == "chat" else ({"text": text} for text in texts):
            file.write(json.dumps(record) + "\n")
    for number in range(1, files):
        (folder / f"{number:04}.jsonl").symlink_to("0000.jsonl")


def corpus_in(
    folder: Path, files: int, tokenizer: Tokenizer, progress: Callable[[int], None] | None = None
) -> Corpus:
    paths = sorted(map(str, folder.glob("0*")))[:files]
    options = {"dtype": "uint16"} if paths[0].endswith(".bin") else {"special_tokens": False}
    source = Source.model_validate({"path": paths, **options})
    cache = folder / "cache"
    return open_corpus(source, tokenizer, label="data", cache_dir=cache, progress=progress)


def rows_of(corpus: Corpus) -> TrainingRows:
    assert corpus.fingerprint  # as a run needs it
    return TrainingRows({"a": corpus}, {}, seq_len=SEQ_LEN, seed=0, mask_documents=True)


def prepare(folder: Path, files: int, spec: str) -> tuple[float, float]:
    """Seconds for the files, and for the pass over the whole index."""
    tokenizer, started = load_tokenizer(spec), time.perf_counter()
    corpus_in(folder, 1, tokenizer)
    corpus, opened = corpus_in(folder, files, tokenizer), time.perf_counter()
    rows_of(corpus)
    return opened - started, time.perf_counter() - opened


def as_a_rank(folder: Path, files: int, spec: str, epochs: float) -> tuple[float, float, float]:
    """Seconds from opening to the row so far in, seconds for an epoch to turn, and peak MB."""
    tokenizer, started = load_tokenizer(spec), time.perf_counter()
    rows = rows_of(corpus_in(folder, files, tokenizer))
    in_an_epoch = 1 / rows.epochs(1)["a"]
    rows[int(epochs * in_an_epoch)]
    first = time.perf_counter() - started
    rows.shapes(10**9)
    last = int((int(epochs) + 1) * in_an_epoch + 0.01) - 1
    rows[last]
    started = time.perf_counter()
    rows[last + 1], rows[last + 2]
    turn = time.perf_counter() - started
    # Nothing of a corpus is mapped, so what the peak gains is private memory.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert peak
    return first, turn, int(peak[1]) * 1024 / 1e6


def reading(folder: Path, files: int, spec: str) -> tuple[float, float]:
    """Microseconds to build a row, and those of them that go to checksums."""
    rows = rows_of(corpus_in(folder, files, load_tokenizer(spec)))
    rows[0]
    started, count = time.perf_counter(), 500
    for i in range(count):
        rows[i]
    whole, checking, checksums = time.perf_counter() - started, 0.0, CheckedFile._checksums_of

    def timed(file: CheckedFile, pages: memoryview, first: int) -> bytes:
        nonlocal checking
        started = time.perf_counter()
        found = checksums(file, pages, first)
        checking += time.perf_counter() - started
        return found

    with patch.object(CheckedFile, "_checksums_of", timed):
        for i in range(count):
            rows[i]
    return whole / count * 1e6, checking / count * 1e6


def mixing(folder: Path, files: int, spec: str) -> dict[int, float]:
    """For a corpus sorted into so many topics: the variance of their shares, over a shuffle's."""
    corpus = corpus_in(folder, files, load_tokenizer(spec))
    rows, seen = rows_of(corpus), []
    for first in range(0, int(1 / rows.epochs(1)["a"]), int(0.25 / rows.epochs(1)["a"]))[:4]:
        documents: dict[int, None] = {}
        for i in range(first, 2 * first + 10**6):
            documents |= dict.fromkeys(rows[i].document_ids.tolist())
            if len(documents) > 25 * BATCH_DOCUMENTS:
                break
        seen += list(documents)[: 25 * BATCH_DOCUMENTS]

    def ratio(topics: int) -> float:
        batches = (np.array(seen) * topics // len(corpus)).reshape(-1, BATCH_DOCUMENTS)
        shares = (np.bincount(batch, minlength=topics) / BATCH_DOCUMENTS for batch in batches)
        variance = np.mean([np.square(share - 1 / topics).sum() for share in shares])
        return round(float(variance / ((1 - 1 / topics) / BATCH_DOCUMENTS)), 3)

    return {topics: ratio(topics) for topics in (20, 1000, 100_000)}


def index_bytes(folder: Path) -> float:
    """All that the cache holds but tokens and roles, for each document of its entries."""
    files = [path for path in (folder / "cache").rglob("*") if path.is_file()]
    others = [path for path in files if path.name not in ("tokens.bin", "roles.bin")]
    entries = sum(path.name == "index.bin" for path in files)
    return sum(path.stat().st_size for path in others) / (entries * DOCUMENTS)


def one_changed_file(spec: str) -> str:
    tokenizer, texts, sizes = load_tokenizer(spec), pieces(10_020), list[int]()

    def tokenised(*numbers: int) -> str:
        for number in numbers:
            lines = [json.dumps({"text": next(texts)}) + "\n" for _ in range(10)]
            Path(scratch, f"{number:05}.jsonl").write_text("".join(lines))
        sizes.clear()
        started = time.perf_counter()
        corpus_in(Path(scratch), 2000, tokenizer, sizes.append)
        return f"{len(sizes):,} tokenised, in {time.perf_counter() - started:.2f} s"

    with tempfile.TemporaryDirectory() as scratch:
        changes = {"new": range(1000), "one added": [1000], "one changed": [7]}
        return "; ".join(f"{name}: {tokenised(*files)}" for name, files in changes.items())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    kinds = ["tokens", "text", "chat"]
    parser.add_argument("--kinds", nargs="*", choices=kinds, default=kinds)
    parser.add_argument("--files", type=int, nargs="+", default=[10, 1000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    spec = args.tokenizer
    print(f"{spec}, seq_len {SEQ_LEN}, {os.cpu_count()} cores")
    print(f"1,000 small files. {fresh(one_changed_file, spec)}", flush=True)

    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as scratch:
            write(folder := Path(scratch), kind, max(args.files), load_tokenizer(spec))
            time.sleep(2)  # The hash of a file that was just written is not remembered.
            for files in args.files:
                own = folder, files, spec
                prepared, planned = fresh(prepare, *own)
                firsts, turns, peaks = zip(
                    *(fresh(as_a_rank, *own, e) for e in (0, 0.6, 7.3)), strict=True
                )
                row, checking = fresh(reading, *own)
                print(
                    f"{kind}, {files * DOCUMENTS:,} documents: prepared in {prepared:.1f} s, and "
                    f"{planned:.1f} s for the pass; first row {firsts[0]:.2f} s, after a resume "
                    f"{max(firsts[1:]):.2f} s, turn of an epoch {max(turns):.2f} s; peak "
                    f"{max(peaks):.0f} MB; index {index_bytes(folder):.1f} bytes a document; a "
                    f"row takes {row:.0f} µs, with {checking:.0f} µs of checksums",
                    flush=True,
                )
            if kind == "tokens":
                print(f"variance of a topic's share, by topics: {fresh(mixing, *own)}", flush=True)


if __name__ == "__main__":
    main()
