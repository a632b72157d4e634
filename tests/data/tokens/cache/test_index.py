import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.data.tokens.cache.entry import TOKENS, CacheEntry, Summary
from heldout.data.tokens.cache.index import BLOCK, INDEX, IndexWriter, decode, read_blocks
from tests.data.helpers import TEMPLATE, chat, corpus_of

pytestmark = pytest.mark.slow


@given(seed=st.integers(0, 99), count=st.integers(1, 700), bits=st.sampled_from([3, 17, 50]))
def test_any_part_of_an_index_reads_back_as_it_was_written(tmp_path_factory, seed, count, bits):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("entry")
    entries = np.zeros(count, INDEX)
    for name in ("length", "targets", "utf8_bytes", "line"):
        entries[name] = rng.integers(0, 2**bits, count)
    entries["file"], entries["group"] = rng.integers(0, 2 ** min(bits, 30), (2, count))
    entries["start"] = np.cumsum(entries["length"] + rng.integers(0, 3, count)) - entries["length"]
    entries["key"] = rng.integers(0, 2**64, count, np.uint64)

    entry = CacheEntry(str(folder), Summary(dtype="<u2"), None)
    writer = IndexWriter(folder, entry.summary)
    for part in np.split(entries, np.sort(rng.integers(0, count, 3))):
        writer.add(part)
    writer.close()
    (folder / TOKENS).touch()
    entry.seal()

    wanted = np.unique(rng.integers(0, count, rng.choice([1, 3, 2 * count])))
    blocks, places = np.unique(wanted // BLOCK, return_inverse=True)
    found = decode(
        read_blocks(entry, blocks.tolist()), len(blocks), places * BLOCK + wanted % BLOCK
    )
    assert found.tolist() == entries[wanted].tolist()
    assert entry.summary.documents == count


@pytest.mark.parametrize("is_chat", [False, True])
def test_all_but_the_tokens_takes_at_most_16_bytes_a_document(tmp_path, is_chat):
    sizes = np.random.default_rng(0).lognormal(5, 1, (3000, 2)).astype(int) + 1
    texts = [("é" * a, f"{k}" + "x" * b) for k, (a, b) in enumerate(sizes)]
    records = [chat(*pair) if is_chat else "".join(pair) for pair in texts]
    corpus_of(tmp_path, records, **{"chat_template": TEMPLATE} if is_chat else {})
    files = [path for path in Path(os.environ["HELDOUT_CACHE"]).rglob("*") if path.is_file()]
    index = [path for path in files if path.name not in ("tokens.bin", "roles.bin")]
    assert 8 < sum(path.stat().st_size for path in index) / len(records) <= 16
