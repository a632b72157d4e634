"""Every form and container of a conversation gives the same tokens."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from heldout.data.errors import DataError
from tests.data.helpers import (
    BYTES,
    TEMPLATE,
    call,
    chat,
    corpus_of,
    read,
    rendered,
    replies,
    say,
    texts_of,
    write_jsonl,
)

# It shows all that it is given, so any difference in the inner form changes the tokens.
FULL = "{{ tools | tojson if tools }}" + TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.reasoning_content }}{{ m.content }}{{ m.tool_calls | tojson if 'tool_calls' in m }}",
)
ALPACA = {"instruction": "Translate to French.", "input": "Good night", "output": "Bonne nuit"}
TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "str"}}}}
BREST = {"port": "Brest"}


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


SYSTEM, ASK, REPLY = say("system", "Be brief."), say("user", "a\nb"), say("assistant", "c")
EARLIER = [say("user", "x"), say("assistant", "y")]
TURNS = sharegpt(("human", "x"), ("gpt", "y"), ("human", "a\nb"), ("gpt", "c"))
PLAIN_FORMS = {
    "messages": {"messages": [SYSTEM, *EARLIER, ASK, REPLY]},
    "system column": {"system": "Be brief.", "conversations": TURNS},
    "system in both": {"system": "Be brief.", "messages": [SYSTEM, *TURNS]},
    "alpaca": {"instruction": "a", "input": "b", "output": "c"}
    | {"system": "Be brief.", "history": [["x", "y"]]},
    "parts": {
        "messages": [
            SYSTEM,
            say("user", [{"type": "input_text", "text": "x"}]),
            say("assistant", [{"type": "text", "value": "y"}]),
            say("user", [{"type": "text", "text": "a\n", "image_url": None}, "b"]),
            say("assistant", None, refusal="c"),
        ]
    },
    "empty extras": {
        "messages": [SYSTEM, *EARLIER, ASK | {"name": ""}, REPLY | {"tool_calls": [], "weight": 1}],
        "tools": "[]",
        "system": None,
        "text": None,
        "conversations": None,
    },
    "object of lists": {
        "system_prompt": "Be brief.",
        "conversations": {key: [turn[key] for turn in TURNS] for key in ("from", "value")},
    },
}


@pytest.mark.parametrize("record", PLAIN_FORMS.values(), ids=PLAIN_FORMS)
def test_every_form_of_a_chat_is_read_alike(tmp_path, caplog, record):
    corpus = corpus_of(tmp_path, [record], chat_template=FULL)
    assert rendered(corpus) == (
        "<|bos|>system: Be brief.<|eos|>\nuser: x<|eos|>\nassistant: y<|eos|>\n"
        "user: a\nb<|eos|>\nassistant: c<|eos|>\n"
    )
    assert (replies(corpus), caplog.messages) == (["y<|eos|>", "c<|eos|>"], [])
    plain = corpus_of(tmp_path, [PLAIN_FORMS["messages"]], chat_template=TEMPLATE + ".")
    assert corpus.index["key"] == plain.index["key"]


def with_call(calling, result, **fields):
    return {"messages": [say("user", "Tide?"), calling, result, say("assistant", "Six")], **fields}


TOOLS = [{"type": "function", "function": TIDE}]
OLD_CALL = {"name": "tide", "arguments": json.dumps(BREST)}
TOOL_FORMS = {
    "object": with_call(
        say("assistant", None, tool_calls=[call("tide", BREST)]), say("tool", "6"), tools=TOOLS
    ),
    "string": with_call(
        {"role": "assistant", "tool_calls": [call("tide", json.dumps(BREST))]},
        say("tool", 6),
        tools=json.dumps(TOOLS),
    ),
    "older": with_call(
        say("assistant", None, function_call=OLD_CALL), say("function", "6"), functions=[TIDE]
    ),
    "sharegpt": with_call(
        *sharegpt(
            ("function_call", json.dumps({"name": "tide", "arguments": BREST})),
            ("observation", "6"),
        ),
        tools=json.dumps([TIDE]),
    ),
}


@pytest.mark.parametrize("record", TOOL_FORMS.values(), ids=TOOL_FORMS)
def test_every_form_of_a_tool_call_is_read_alike(tmp_path, caplog, record):
    corpus = corpus_of(tmp_path, [record], chat_template=FULL)
    called = json.dumps([call("tide", BREST)]) + "<|eos|>"
    assert rendered(corpus) == (
        f"{json.dumps(TOOLS)}<|bos|>user: Tide?<|eos|>\nassistant: {called}\ntool: 6<|eos|>\n"
        "assistant: Six<|eos|>\n"
    )
    assert (replies(corpus), caplog.messages) == ([called, "Six<|eos|>"], [])


@pytest.mark.parametrize(
    "reply",
    [
        *(
            say("assistant", "c", **{k: "Hm"})
            for k in ("reasoning_content", "reasoning", "thinking")
        ),
        say("assistant", [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "c"}]),
        say("assistant", [{"type": "reasoning", "value": "Hm"}, {"type": "text", "value": "c"}]),
    ],
)
def test_reasoning_is_read_under_any_of_its_names(tmp_path, reply):
    corpus = corpus_of(tmp_path, [{"messages": [ASK, reply]}], chat_template=FULL)
    assert replies(corpus) == ["Hmc<|eos|>"]


@pytest.mark.parametrize("zero", [0, 0.0, False, "0"])
def test_a_reply_of_weight_zero_is_context(tmp_path, zero):
    record = {"messages": [EARLIER[0], EARLIER[1] | {"weight": zero}, ASK, REPLY]}
    assert replies(corpus_of(tmp_path, [record], chat_template=TEMPLATE)) == ["c<|eos|>"]


@pytest.mark.parametrize("flag", ["train", "training", "loss", "loss_mask"])
def test_other_tools_flags_are_a_weight(tmp_path, caplog, flag):
    record = {"messages": [EARLIER[0], EARLIER[1] | {flag: False}, ASK, REPLY | {flag: True}]}
    assert replies(corpus_of(tmp_path, [record], chat_template=TEMPLATE)) == ["c<|eos|>"]
    assert caplog.messages == []


def test_a_reply_whose_call_is_a_dropped_part_is_context(tmp_path, caplog):
    parts = [{"type": "text", "text": "Checking"}, {"type": "tool_use", "name": "tide"}]
    record = {"messages": [EARLIER[0], say("assistant", parts), ASK, REPLY]}
    assert replies(corpus_of(tmp_path, [record], chat_template=TEMPLATE)) == ["c<|eos|>"]
    assert 'a content part of type "tool_use" is dropped' in caplog.text


@pytest.mark.parametrize(
    ("record", "warning"),
    [
        ({"messages": EARLIER, "weight": 0}, "the weight of a whole conversation is not applied"),
        ({"messages": [ASK]}, "no message is a reply"),
    ],
)
def test_a_record_that_is_not_trained_as_it_asks_is_warned_of(tmp_path, caplog, record, warning):
    corpus_of(tmp_path, [{"messages": EARLIER, "weight": 1}, record], chat_template=TEMPLATE)
    (message,) = caplog.messages
    assert f"set.jsonl:2), {warning}" in message and "in 1 conversation " in message


def test_a_prompt_and_completion_may_be_messages_also_in_a_tables_cells(tmp_path):
    record = {"prompt": [*EARLIER, ASK], "completion": [REPLY]}
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([record, map(json.dumps, record.values())])
    corpus = corpus_of(tmp_path, [record], chat_template=TEMPLATE)
    assert replies(corpus) == ["c<|eos|>"]
    assert read(tmp_path / "a.csv", chat_template=TEMPLATE).fingerprint == corpus.fingerprint


def test_an_alpaca_file_is_read_as_it_is(tmp_path, caplog):
    records = [ALPACA, ALPACA | {"input": ""}, {"instruction": "1+1?", "output": 2}]
    corpus = corpus_of(tmp_path, records, BYTES.with_template(TEMPLATE))
    assert [rendered(corpus, i) for i in range(3)] == [
        "<|bos|>user: Translate to French.\nGood night<|eos|>\nassistant: Bonne nuit<|eos|>\n",
        "<|bos|>user: Translate to French.<|eos|>\nassistant: Bonne nuit<|eos|>\n",
        "<|bos|>user: 1+1?<|eos|>\nassistant: 2<|eos|>\n",
    ]
    assert (corpus.targets.tolist(), caplog.messages) == ([11, 11, 2], [])


def test_an_alpaca_file_with_a_text_column_stays_text_and_says_how_to_read_chats(tmp_path, caplog):
    records = [ALPACA | {"text": "All of it"}]
    assert texts_of(corpus_of(tmp_path, records)) == ["All of it"]
    (warning,) = caplog.messages
    assert "set prompt_field: [instruction, input] and completion_field: output" in warning
    advised = corpus_of(
        tmp_path, records, prompt_field=["instruction", "input"], completion_field="output"
    )
    assert advised.fingerprint == corpus_of(tmp_path, [ALPACA]).fingerprint
    corpus_of(tmp_path, records, text_field="text")
    assert len(caplog.messages) == 1


def test_listed_fields_are_joined_by_a_newline_without_the_empty_ones(tmp_path):
    records = [{"a": "x", "b": "", "c": "z"}, {"a": None, "b": "y"}, {"c": ""}, {"a": 1, "c": "z"}]
    assert texts_of(corpus_of(tmp_path, records, text_field=["a", "b", "c"])) == [
        "x\nz",
        "y",
        "1\nz",
    ]
    with pytest.raises(DataError, match='no record has the field "d"; correct text_field'):
        corpus_of(tmp_path, records[:2], text_field=["a", "d"])
    with pytest.raises(DataError, match=':1: field "b" holds list'):
        corpus_of(tmp_path, [{"a": "x", "b": ["y"]}], text_field=["a", "b"])


def unlike_chats():
    """Their keys differ at every depth, so Arrow pads them, or `datasets` stores them as JSON."""
    add = {"name": "add", "parameters": {"type": "object", "properties": {"n": {"type": "int"}}}}
    calling = say("assistant", "", tool_calls=[call("add", {"n": 1, "day": "2024-03-01"})])
    return [
        TOOL_FORMS["object"],
        with_call(calling, say("tool", "2"), tools=[{"type": "function", "function": add}]),
        {"messages": [say("user", "7"), REPLY | {"weight": 0}, ASK, say("assistant", '"q"')]},
    ]


def test_parquet_structs_give_the_tokens_of_the_jsonl(tmp_path):
    import pyarrow.json

    expected = corpus_of(tmp_path, unlike_chats(), chat_template=FULL)
    pq.write_table(pyarrow.json.read_json(tmp_path / "set.jsonl"), tmp_path / "a.parquet")
    corpus = read(tmp_path / "a.parquet", chat_template=FULL)
    assert corpus.fingerprint == expected.fingerprint
    assert corpus.index["key"].tolist() == expected.index["key"].tolist()


def test_a_parquet_map_is_an_object(tmp_path):
    message = pa.map_(pa.string(), pa.string())
    column = pa.array([[list(m.items()) for m in EARLIER]], pa.list_(message))
    pq.write_table(pa.table({"messages": column}), tmp_path / "a.parquet")
    assert replies(read(tmp_path / "a.parquet", chat_template=TEMPLATE)) == ["y<|eos|>"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "records",
    [
        unlike_chats(),
        [chat("1.50", '{"a":  1}'), chat([{"type": "text", "text": "b"}], "[1,2]")],
        [{"prompt": "1", "completion": "2"}, {"prompt": [ASK], "completion": [REPLY]}],
        [ALPACA, {"instruction": "a", "output": "b", "history": [["x", "y"]], "system": "s"}],
    ],
    ids=["tools and weights", "text or parts", "text or messages", "alpaca"],
)
def test_what_datasets_writes_gives_the_tokens_of_the_jsonl(tmp_path, caplog, records):
    datasets = pytest.importorskip("datasets", "5", reason="earlier ones refuse mixed types")
    path = write_jsonl(tmp_path / "a.jsonl", records)
    loaded = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path / "cache"))
    loaded.save_to_disk(tmp_path / "folder")
    loaded.to_parquet(tmp_path / "b.parquet")
    expected = read(path, chat_template=FULL)
    for name in ("folder", "b.parquet"):
        corpus = read(tmp_path / name, chat_template=FULL)
        assert [rendered(corpus, i) for i in range(len(corpus))] == [
            rendered(expected, i) for i in range(len(records))
        ]
        assert corpus.fingerprint == expected.fingerprint
    assert not [message for message in caplog.messages if message.startswith("set:")]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"conversations": sharegpt(("function_call", "tide(Brest)"))}, "expected JSON such as"),
        ({"messages": [["user", "a"]]}, "expected a list of messages"),
        ({"instruction": "a", "answer": "b"}, 'no field "output" .*set completion_field'),
        (chat("a", "\ud83d"), "lone surrogate"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, record, cause):
    with pytest.raises(DataError, match=rf"set\.jsonl:1: .*{cause}"):
        corpus_of(tmp_path, [record], chat_template=TEMPLATE)
