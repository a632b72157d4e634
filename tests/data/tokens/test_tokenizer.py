import json

import pytest
import tokenizers

from heldout.data.errors import DataError
from heldout.data.tokens.tokenizer import load_tokenizer
from tests.data.helpers import BYTES, corpus_of, tokens_of


def save_words(folder, size=4, added=()):
    vocab = {"<s>": 0, "</s>": 1} | {f"w{i}": i for i in range(2, size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token="w2"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(list(added))
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    backend.save(str(folder / "tokenizer.json"))
    return str(folder)


def test_saved_bytes_tokenizer_is_a_real_one_with_the_same_ids(tmp_path):
    BYTES.save(tmp_path)
    loaded = load_tokenizer(str(tmp_path))
    text = "".join(map(chr, range(0x800))) + "日本 🙂 <|eos|>"
    assert loaded.encode([text])[0].tolist() == list(text.encode())
    assert BYTES.encode([text])[0].tolist() == list(text.encode())
    assert loaded.decode(text.encode()) == text
    assert (loaded.bos_id, loaded.eos_id, loaded.vocab_size) == (256, 257, 258)
    assert loaded.fingerprint == BYTES.fingerprint


def test_the_models_ids_win_and_eos_serves_as_bos(tmp_path):
    folder = save_words(tmp_path)
    named = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(named))
    loaded = [load_tokenizer(folder, **ids) for ids in ({}, {"eos_id": 3}, {"bos_id": 2})]
    assert [(t.bos_id, t.eos_id) for t in loaded] == [(0, 1), (3, 3), (2, 1)]
    assert len({t.fingerprint for t in loaded}) == 3


@pytest.mark.parametrize(("around", "adds_bos"), [("$A", False), ("$A |", False), ("| $A", True)])
def test_whether_a_tokenizer_adds_bos_is_found_without_a_word_that_it_lacks(
    tmp_path, around, adds_bos
):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"|": 0, "GATC": 1}))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=around, special_tokens=[("|", 0)]
    )
    backend.save(path := str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(path, eos_id=0).adds_bos == adds_bos


def test_a_missing_or_impossible_eos_names_the_key(tmp_path):
    folder = save_words(tmp_path)
    with pytest.raises(DataError, match=r"set model\.eos_token_id"):
        load_tokenizer(folder)
    with pytest.raises(DataError, match=r"model\.eos_token_id is 4"):
        load_tokenizer(folder, eos_id=4)


def test_saved_truncation_and_padding_are_off_and_special_spellings_stay_text(tmp_path):
    tokenizer = load_tokenizer(save_words(tmp_path) + "/tokenizer.json", bos_id=0, eos_id=1)
    assert tokens_of(corpus_of(tmp_path, ["w3 w3 x</s> w3"], tokenizer)) == [[0, 3, 3, 2, 3, 1]]


def test_a_document_that_gives_no_tokens_is_skipped(tmp_path, caplog):
    tokenizer = load_tokenizer(save_words(tmp_path), bos_id=0, eos_id=1)
    assert tokens_of(corpus_of(tmp_path, [" ", "w3"], tokenizer)) == [[0, 3, 1]]
    assert "skipped 1 null or empty document " in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("size", "added"), [(70_001, []), (70_000, ["w70000"])])
def test_id_70000_is_read_back(tmp_path, size, added):
    tokenizer = load_tokenizer(save_words(tmp_path, size, added), bos_id=0, eos_id=1)
    assert tokenizer.vocab_size == 70_001
    assert tokens_of(corpus_of(tmp_path, ["w5 w70000"], tokenizer)) == [[0, 5, 70_000, 1]]


def test_a_missing_or_broken_tokenizer_is_named(tmp_path):
    with pytest.raises(DataError, match=r"found no tokenizer\.json"):
        load_tokenizer(str(tmp_path))
    with pytest.raises(DataError, match="no folder"):
        load_tokenizer(str(tmp_path / "absent"))
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(DataError, match=r"valid tokenizer\.json"):
        load_tokenizer(str(tmp_path))


@pytest.mark.slow
def test_transformers_loads_a_saved_hub_tokenizer(tmp_path):
    from transformers import AutoTokenizer

    ours = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    ours.save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    text = "In 2024,  naïve x = 10 .\n"
    assert theirs(text, add_special_tokens=False).input_ids == ours.encode([text])[0].tolist()
    assert (theirs.bos_token_id, theirs.eos_token_id) == (ours.bos_id, ours.eos_id) == (1, 2)
    assert "<|im_start|>" in theirs.chat_template
    assert load_tokenizer(str(tmp_path)).fingerprint == ours.fingerprint


@pytest.mark.slow
def test_gpt2_takes_its_ids_from_the_model_config():
    tokenizer = load_tokenizer("openai-community/gpt2")
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.vocab_size) == (50256, 50256, 50257)
    assert tokenizer.encode(["Hello world"])[0].tolist() == [15496, 995]
    assert 50256 not in tokenizer.encode(["<|endoftext|>"])[0]
    assert tokenizer.chat_template is None
