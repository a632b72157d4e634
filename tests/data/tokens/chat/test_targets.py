import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from heldout.data.errors import DataError
from heldout.data.rows.packing import ValidationRows
from heldout.data.rows.row import NO_TARGET
from heldout.data.tokens.tokenizer import load_tokenizer
from tests.data.helpers import BOS, EOS, TEMPLATE, chat, corpus_of, read, replies, tokens_of

TWO = chat("hi", "yo", "and?", "é")


def test_exactly_both_replies_and_their_end_of_turn_tokens_are_targets(tmp_path):
    corpus = corpus_of(tmp_path, [TWO], chat_template=TEMPLATE)
    (row,) = ValidationRows(corpus, 512)
    assert row.targets[row.targets != NO_TARGET].tolist() == [*b"yo", EOS, *"é".encode(), EOS]
    assert row.targets[row.is_text].tolist() == list("yoé".encode())
    assert tokens_of(corpus)[0].count(BOS) == 1
    assert (corpus.targets.tolist(), corpus.utf8_bytes.tolist()) == ([6], [4])


def test_a_message_that_spells_a_special_token_stays_text(tmp_path):
    corpus = corpus_of(tmp_path, [chat("<|bos|>", "a<|eos|>{{ 1 }}")], chat_template=TEMPLATE)
    expected = [BOS, *b"user: <|bos|>", EOS, *b"\nassistant: a<|eos|>{{ 1 }}", EOS, *b"\n"]
    assert tokens_of(corpus) == [expected]
    assert corpus.targets.tolist() == [16]


def turns(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (turns("[{{ m.content | trim }} <|eos|>"), ["s <|eos|>", "t <|eos|>"]),
        (turns("<{{ m.role }}>{{ m.content }}</end>\n"), [" s\n</end>", "t</end>"]),
        (turns("{{ m.role }}:{{ m.content }}\n\n"), [" s\n\n\n", "t\n\n"]),
        (turns("{{ m.content }}<|eos|>") + "<|bos|>", [" s\n<|eos|>", "t<|eos|>"]),
        (turns("{{ '(think)' if loop.last }}{{ m.content }}<|eos|>"), [" s\n<|eos|>", "t<|eos|>"]),
        (
            turns(":{%- generation -%} {{ m.content }}<|eos|> {%- endgeneration %}"),
            [" s\n<|eos|>", "t<|eos|>"],
        ),
        (
            turns("# {{ m.role }}: {{ m.content }}<|eos|>")
            + "{{ '# AI:' * add_generation_prompt }}",
            [" s\n<|eos|>", "t<|eos|>"],
        ),
    ],
    ids=["trims", "plain ending", "blank line", "trailer", "last turn differs", "tags", "prompt"],
)
def test_replies_are_found_in_other_styles_of_template(tmp_path, template, expected):
    corpus = corpus_of(tmp_path, [chat("s", " s\n", "t", "t")], chat_template=template)
    assert replies(corpus) == expected


def test_a_tokenizer_that_marks_only_the_first_word_sees_the_conversation_in_one_piece(tmp_path):
    vocab = {"<s>": 0, "</s>": 1, "a": 2, "▁a": 3, "b": 4, "▁b": 5}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<s>", tokenizers.AddedToken("</s>", rstrip=True)])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path), bos_id=0, eos_id=1)
    template = turns("{{ m.content }}</s> ")
    corpus = corpus_of(tmp_path, [chat("a", "b b")], tokenizer, chat_template=template)
    assert tokens_of(corpus) == [backend.encode("a</s> b b</s> ").ids] == [[3, 1, 4, 5, 1]]
    assert corpus.targets.tolist() == [3]


def test_a_tool_call_is_a_reply_and_its_result_is_not(tmp_path):
    template = TEMPLATE.replace("m.content", "m.tool_calls | tojson if m.tool_calls else m.content")
    record = chat("sum?", None, "3", "three") | {"tools": ["add"]}
    record["messages"][1]["tool_calls"] = ["é"]
    record["messages"][2]["role"] = "tool"
    corpus = corpus_of(tmp_path, [record], chat_template="{{ tools[0] }}" + template)
    assert replies(corpus) == ['["é"]<|eos|>', "three<|eos|>"]
    assert corpus.excerpt(0).startswith("add<|bos|>")


def test_other_spellings_of_a_conversation_give_the_same_corpus(tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    names = {"user": "human", "assistant": "gpt"}
    messages = TWO["messages"]
    spellings = [
        {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in messages]},
        {"Messages": json.dumps(messages)},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]},
    ]
    clean = corpus_of(tmp_path, [TWO], chat_template=TEMPLATE).fingerprint
    for record in spellings:
        pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
        assert (
            read(tmp_path / "a.parquet", chat_template=f"{tmp_path}/t.jinja").fingerprint == clean
        )


def test_editing_the_template_file_tokenises_again(tmp_path):
    for ending in ("!", "?"):
        (tmp_path / "t.jinja").write_text(turns("{{ m.content }}" + ending))
        corpus = corpus_of(tmp_path, [chat("a", "b")], chat_template=f"{tmp_path}/t.jinja")
        assert replies(corpus) == ["b" + ending]


def test_only_the_completion_is_a_target(tmp_path):
    plain = corpus_of(tmp_path, [{"q": "1+1=", "a": "2"}], prompt_field="q", completion_field="a")
    assert (tokens_of(plain), replies(plain)) == ([[BOS, *b"1+1=2", EOS]], ["2<|eos|>"])
    record = {"prompt": TWO["messages"][:3], "completion": "é"}
    assert replies(corpus_of(tmp_path, [record], chat_template=TEMPLATE)) == ["é<|eos|>"]


def test_a_conversation_without_a_reply_has_no_targets(tmp_path):
    corpus = corpus_of(tmp_path, [chat("hello?"), chat(), TWO], chat_template=TEMPLATE)
    assert corpus.targets.tolist() == [0, 6]


@pytest.mark.parametrize(
    ("record", "template", "cause"),
    [
        (TWO, None, "tokenizer has no chat template"),
        (TWO, "absent.jinja", "neither Jinja text nor a readable"),
        (TWO, "\n{% for %}", "line 2 of the chat template"),
        (TWO, "{{ raise_exception('no system') }}", ":1: .*refuses.*no system"),
        (TWO, "{{ messages.clear() }}", ":1: .*unsafe"),
        (TWO, turns("{{ m.content[::-1] | center(9 * loop.length) }}"), ":1: .*cannot be located"),
        ({"messages": "hi"}, TEMPLATE, ":1: .*expected a list of messages"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, TEMPLATE, "role 'asistant'"),
        ({"messages": [{"role": "user", "text": "a"}]}, TEMPLATE, 'no "content"'),
        (chat([{"txt": "a"}]), TEMPLATE, ":1: .*expected text, or a list of parts"),
        (chat("a", "\ufdd0"), TEMPLATE, "noncharacter U\\+FDD0"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(tmp_path, record, template, cause):
    with pytest.raises(DataError, match=cause):
        corpus_of(tmp_path, [record], chat_template=template)


@pytest.mark.slow
def test_a_real_template_gives_transformers_tokens(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save(tmp_path)
    record = chat("What is 12 + 30?", "It is 42. ", "In Japanese 🙂?", "四十二")
    corpus = corpus_of(tmp_path, [record], tokenizer)
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(record["messages"])
    assert tokens_of(corpus) == [theirs["input_ids"]]
    assert replies(corpus) == ["It is 42. <|im_end|>", "四十二<|im_end|>"]
