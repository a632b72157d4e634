import shutil
from pathlib import Path

import numpy as np
import pytest

from heldout.data.errors import DataError
from heldout.data.tokens.tokenizer import load_tokenizer
from tests.data.helpers import BOS, EOS, read, texts_of, tokens_of

MEGATRON = Path(__file__).parent / "megatron"


def raw(path, ids, dtype="uint16"):
    np.array(ids, dtype).tofile(path)
    return path


@pytest.mark.parametrize("name", ["narrow", "narrow.bin", "narrow.idx", "narrow.*"])
def test_megatron_documents_get_only_the_bos_or_eos_that_they_lack(name, caplog):
    corpus = read(MEGATRON / name)
    assert tokens_of(corpus) == [[BOS, *text, EOS] for text in (b"ab", b"cde", b"f", b"g")]
    assert corpus.targets.tolist() == [3, 4, 2, 2]
    assert corpus.utf8_bytes.tolist() == [0, 0, 0, 0]
    assert corpus.origins([3]) == ([str(MEGATRON / "narrow.bin")], [5])
    assert "skipped 1 null or empty" in caplog.text


def test_id_70000_is_read_back_or_refused_by_the_vocabulary():
    both = [MEGATRON / "narrow", MEGATRON / "wide"]
    corpus = read(both, vocab_size=70_001)
    assert tokens_of(corpus)[3:] == [[BOS, 103, EOS], [BOS, 97, 70_000, EOS], [BOS, 98, EOS]]
    assert corpus.tokens_at(corpus.entries([4, 0, 5]), np.array([2, 1, 1])).tolist() == [
        70_000,
        97,
        98,
    ]
    with pytest.raises(DataError, match=r"wide\.bin:1: token id 70000 is outside"):
        read(both, vocab_size=70_000)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("narrow.bin", lambda data: data[:-2], "has 20 bytes, but its .idx describes 22"),
        ("narrow.idx", lambda data: data[:-8], "cut short"),
        ("narrow.idx", lambda data: b"", "not a Megatron index"),
        ("narrow.idx", lambda data: data[:34] + b"\x09" + data[35:], "do not add up"),
    ],
)
def test_a_damaged_megatron_pair_is_refused(tmp_path, name, damage, cause):
    for path in MEGATRON.glob("narrow.*"):
        shutil.copy(path, tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(DataError, match=cause):
        read(tmp_path)


@pytest.mark.parametrize("eos_serves_as_bos", [False, True])
@pytest.mark.parametrize("layout", ["ab>c>", "ab>c", "<ab<c", "<ab><c>"])
def test_raw_documents_are_found_wherever_the_separators_stand(tmp_path, layout, eos_serves_as_bos):
    bos = EOS if eos_serves_as_bos else BOS
    ids = [{"<": bos, ">": EOS}.get(c, ord(c)) for c in layout]
    tokenizer = load_tokenizer("bytes", bos_id=bos, eos_id=EOS)
    corpus = read(raw(tmp_path / "a.npy", ids), tokenizer, dtype="uint16")
    assert tokens_of(corpus) == [[bos, 97, 98, EOS], [bos, 99, EOS]]


def test_other_files_in_a_folder_are_not_taken_for_tokens(tmp_path):
    raw(tmp_path / "a.bin", [97, EOS])
    (tmp_path / "meta.pkl").write_bytes(b"b\0")
    assert texts_of(read(tmp_path, dtype="uint16")) == ["a"]


def test_a_header_is_never_read_as_tokens(tmp_path):
    ids = np.array([BOS, 97, 98, BOS, 99], np.uint16)
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, len(ids)
    (tmp_path / "llmc.bin").write_bytes(header.tobytes() + ids.tobytes())
    np.save(tmp_path / "a.npy", ids.astype(np.int64))
    assert texts_of(read(tmp_path)) == ["ab", "c", "ab", "c"]
    with pytest.raises(DataError, match="holds int64, not uint16"):
        read(tmp_path, dtype="uint16")


@pytest.mark.parametrize(
    ("ids", "written", "stated", "cause"),
    [
        ([97], "uint16", None, "set dtype"),
        ([97] * 3, "uint16", "uint32", "not a whole number of uint32"),
        ([97] * 64, "uint32", "uint16", "set dtype wider"),
        ([97, EOS, -1], "int32", "int32", r"a\.bin:2: token id -1"),
        ([], "uint16", "uint16", "no documents"),
    ],
)
def test_a_wrong_raw_file_is_refused(tmp_path, ids, written, stated, cause):
    with pytest.raises(DataError, match=cause):
        read(raw(tmp_path / "a.bin", ids, written), dtype=stated)


@pytest.mark.parametrize("chunk", [1, 3, 7, 1000])
@pytest.mark.parametrize("dtype", ["uint16", "int64"])
def test_a_documents_key_depends_only_on_its_ids(tmp_path, monkeypatch, chunk, dtype):
    monkeypatch.setattr("heldout.data.tokens.token_files._CHUNK", chunk)
    documents = [[1, 2, 3], [], [1, 2, 3, 0], list(range(20)), [1, 2, 3], [9]]
    ids = [token for document in documents for token in (BOS, *document, EOS)][:-1]
    keys = read(raw(tmp_path / "a.bin", ids, dtype), dtype=dtype).index["key"]
    assert keys.tolist() == [
        (len(d) + sum(token * 0x9E3779B97F4A7C15**k for k, token in enumerate(d, 1))) % 2**64
        for d in documents
        if d
    ]
