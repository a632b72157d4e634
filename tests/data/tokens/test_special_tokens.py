import pytest

from tests.data.helpers import BOS, BYTES, EOS, TEMPLATE, chat, corpus_of, read, tokens_of

TOKENIZER, INST = BYTES.with_tokens(["[INST]"]), 258
TEXTS = ["plain <b>", "<|bos|>[INST]a<|eos|>", "b<|eos|>c"]


def test_a_spelled_token_stays_text_with_one_warning_that_false_silences(tmp_path, caplog):
    for option in (None, False):
        corpus = corpus_of(tmp_path, TEXTS, TOKENIZER, special_tokens=option)
        assert tokens_of(corpus) == [[BOS, *text.encode(), EOS] for text in TEXTS]
    (warning,) = caplog.messages
    assert f"in 2 documents (the first is {tmp_path}/set.jsonl:2)" in warning
    assert 'set special_tokens: true to read "<|bos|>"' in warning


def test_special_tokens_makes_them_tokens_and_doubles_neither_end(tmp_path, caplog):
    corpus = corpus_of(tmp_path, [*TEXTS[1:], "<|bos|><|eos|>"], TOKENIZER, special_tokens=True)
    assert tokens_of(corpus) == [[BOS, INST, *b"a", EOS], [BOS, *b"b", EOS, *b"c", EOS]]
    assert (corpus.targets.tolist(), corpus.utf8_bytes.tolist()) == ([3, 4], [7, 9])
    (warning,) = caplog.messages
    assert "skipped 1 null or empty" in warning


def test_a_text_file_takes_the_option(tmp_path):
    (tmp_path / "a.txt").write_text("a[INST]")
    assert tokens_of(read(tmp_path / "a.txt", TOKENIZER, special_tokens=True)) == [
        [BOS, *b"a", INST, EOS]
    ]


@pytest.mark.parametrize(
    ("record", "template", "expected"),
    [
        (
            chat("a", "[INST]"),
            TEMPLATE,
            [BOS, *b"user: a", EOS, *b"\nassistant: ", INST, EOS, *b"\n"],
        ),
        ({"prompt": "<|bos|>a", "completion": "[INST]<|eos|>"}, False, [BOS, *b"a", INST, EOS]),
    ],
)
def test_a_conversation_takes_the_option(tmp_path, caplog, record, template, expected):
    corpus = corpus_of(tmp_path, [record], TOKENIZER, chat_template=template, special_tokens=True)
    assert (tokens_of(corpus), corpus.targets.tolist(), caplog.messages) == ([expected], [2], [])
    assert INST not in corpus_of(tmp_path, [record], TOKENIZER, chat_template=template).document(0)
    assert "set special_tokens: true" in caplog.text
