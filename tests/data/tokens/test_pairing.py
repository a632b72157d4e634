import pytest

from heldout.data.tokens import pairing
from heldout.data.tokens.pairing import TokenAgreement, altered_documents, token_agreement
from heldout.data.tokens.tokenizer import load_tokenizer
from tests.data.helpers import BYTES, corpus_of

TEXTS = ["one", "two words", "a longer text than a chunk holds", "last"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(pairing, "_TOKENS_AT_ONCE", 8)


@pytest.mark.parametrize(
    ("tokenizer", "expected"),
    [
        (BYTES, TokenAgreement.TARGETS),
        (load_tokenizer("bytes", bos_id=1, eos_id=257), TokenAgreement.TARGETS),
        (load_tokenizer("bytes", bos_id=256, eos_id=2), TokenAgreement.TEXT),
        (BYTES.with_tokens(["unused"]), TokenAgreement.TARGETS),
        (BYTES.with_tokens(["last"]), TokenAgreement.NONE),
    ],
)
def test_tokens_are_compared_up_to_the_last_document(tmp_path, tokenizer, expected):
    a, b = (corpus_of(tmp_path, TEXTS, each, special_tokens=True) for each in (BYTES, tokenizer))
    assert token_agreement(a, b) == expected


def test_a_spelled_bos_or_eos_is_not_taken_for_altered_text(tmp_path):
    texts = ["<|bos|>one<|eos|>", " two<|eos|>", "thrée"]
    assert altered_documents(corpus_of(tmp_path, texts, special_tokens=True)) == (0, 3)


def test_only_ids_in_the_documents_are_disputed(tmp_path):
    a, b = BYTES.with_tokens(["last"]), BYTES.with_tokens(["other"])
    disputed = pairing.disputed_ids(a, b, 260)
    assert disputed.nonzero()[0].tolist() == [258]
    with_it, without = (corpus_of(tmp_path, t, a, special_tokens=True) for t in (TEXTS, TEXTS[:3]))
    assert pairing.first_marked_id(with_it, disputed) == 258
    assert pairing.first_marked_id(without, disputed) is None
