"""Whatever does not reach the model gets one counted warning, and nothing else does."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.helpers import (
    TEMPLATE,
    call,
    chat,
    corpus_of,
    read,
    real_templates,
    rendered,
    replies,
    say,
)

TEMPLATES = real_templates()
ASK, REPLY = say("user", "Tide?"), say("assistant", "At six.")
CALL = say("assistant", None, tool_calls=[call("tide", {"port": "Brest"})])
PICTURE = {"type": "image_url", "image_url": {"url": "a.png"}}
PROSE = "The tide at Brest is among the highest in all of Europe."


def test_a_call_that_the_template_drops_is_not_trained_and_is_counted_each_time(tmp_path, caplog):
    records = [chat("a", "b")] + [{"messages": [ASK, CALL, say("tool", "6"), REPLY]}] * 2
    for _ in range(2):
        corpus = corpus_of(tmp_path, records, chat_template=TEMPLATES["smollm2"])
    assert replies(corpus.subset([1], "second")) == ["At six.<|im_end|>"]
    warning = (
        f"set: in 2 conversations (the first is {tmp_path}/set.jsonl:2), the chat template drops a "
        "tool call (tool_calls); that reply is left out of the targets; to keep it, set "
        "chat_template to one that renders it"
    )
    assert caplog.messages == [warning] * 2


def only(condition):
    return TEMPLATE.replace("in messages", f"in messages if {condition}")


@pytest.mark.parametrize(
    ("messages", "fields", "template", "named"),
    [
        ([say("system", "Be brief."), ASK, REPLY], {}, only("m.role != 'system'"), 'role "system"'),
        ([ASK, REPLY], {"system": "Tide?"}, only("m.role != 'system'"), 'role "system"'),
        ([ASK, REPLY], {"tools": [{"name": "tide"}]}, TEMPLATE, "the list of tools"),
        ([ASK | {"name": "Ann"}, REPLY], {}, TEMPLATE, 'field "name" of a message'),
        ([ASK, REPLY | {"my_plan": "Look."}], {}, TEMPLATE, 'field "my_plan" of a message'),
        ([ASK, REPLY | {"thinking": "Hm."}], {}, TEMPLATE, "reasoning"),
        ([ASK, REPLY | {"reasoning": "Hm."}, ASK, REPLY], {}, TEMPLATES["qwen3"], "reasoning"),
        ([ASK, say("assistant", "<think>Hm</think>a"), ASK], {}, TEMPLATES["qwen3"], "part of"),
        ([ASK, CALL | {"tool_calls": CALL["tool_calls"] * 2}], {}, TEMPLATES["gptoss"], "call"),
        (
            [ASK, CALL],
            {},
            TEMPLATE.replace("m.content", "m.content or m.tool_calls[0].function.name"),
            "part of a tool call",
        ),
        ([ASK, REPLY | {"weight": 0.5}], {}, TEMPLATE, "weight is not applied"),
        ([say("user", [PICTURE, {"text": "Tide?"}]), REPLY], {}, TEMPLATE, 'type "image_url"'),
        ([ASK, REPLY], {"images": ["a.png"]}, TEMPLATE, 'field "images"'),
        ([ASK, REPLY], {"image_path": "a.png"}, TEMPLATE, 'field "image_path"'),
        ([ASK, REPLY], {"background": PROSE}, TEMPLATE, 'field "background"'),
        ([ASK, REPLY], {"other": [say("assistant", "No.")]}, TEMPLATE, 'field "other"'),
        ([say("system", "One."), ASK, REPLY], {"system": "Two."}, TEMPLATE, 'field "system"'),
        ([ASK, REPLY], {"a\x1b[2J": PROSE}, TEMPLATE, r'field "a\x1b[2J"'),
        ([ASK, REPLY], {}, TEMPLATES["glm4moe"], "nothing after the last reply"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_is_dropped_is_named(tmp_path, caplog, messages, fields, template, named):
    corpus_of(tmp_path, [chat(), {"messages": messages, **fields}], chat_template=template)
    (warning,) = caplog.messages[1:]
    assert named in warning and "in 1 conversation (" in warning and "set.jsonl:2)" in warning


def test_ids_metadata_and_copies_of_what_is_read_give_no_warning(tmp_path, caplog):
    messages = [
        ASK | {"id": "m1", "timestamp": "2024-01-01", "name": None},
        CALL | {"weight": 1, "refusal": None, "annotations": []},
        say("tool", 'At "six"\né', tool_call_id="c1", name="tide"),
        REPLY,
    ]
    columns = {"id": 7, "source": PROSE, "category": "open qa", "prompt": "Tide?", "turns": 2}
    columns |= {"promptId": "p", "meta": {"note": PROSE}, "images": [], "system": "", "task": "qa"}
    corpus_of(tmp_path, [{"messages": messages, **columns}], chat_template=TEMPLATES["llama3_1"])
    assert caplog.messages == []


def test_a_reply_with_words_beside_a_dropped_call_is_not_trained_either(tmp_path):
    record = {"messages": [ASK, CALL | {"content": "Let me look."}, say("tool", "6"), REPLY]}
    assert replies(corpus_of(tmp_path, [record], chat_template=TEMPLATE)) == ["At six.<|eos|>"]


def test_a_reply_that_was_only_an_image_is_not_trained(tmp_path):
    record = {"messages": [ASK, say("assistant", [PICTURE]), ASK, REPLY]}
    assert replies(corpus_of(tmp_path, [record], chat_template=TEMPLATE)) == ["At six.<|eos|>"]


def test_a_column_beside_the_named_fields_is_reported_from_parquet_too(tmp_path, caplog):
    rows = [{"instruction": "Add.", "input": text, "output": "2"} for text in ("", "1+1", "0+2")]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    read(tmp_path / "a.parquet", prompt_field="instruction", completion_field="output")
    (warning,) = caplog.messages
    assert "in 2 conversations" in warning and 'parquet:2), the field "input" is not' in warning


def test_a_system_prompt_with_no_template_to_hold_it_is_reported(tmp_path, caplog):
    corpus = corpus_of(tmp_path, [{"system": "Be brief.", "prompt": "a", "completion": "b"}])
    assert rendered(corpus) == "<|bos|>ab<|eos|>"
    (warning,) = caplog.messages
    assert 'the field "system" is dropped; to keep it, set chat_template' in warning


def test_a_template_that_reacts_to_the_marks_still_gives_replies_and_warnings(tmp_path, caplog):
    template = only("m.role != 'system'").replace("{{ eos_token }}", "{{ m.content | length }}.")
    record = {"messages": [say("system", "Be brief."), ASK, REPLY]}
    assert replies(corpus_of(tmp_path, [record], chat_template=template)) == ["At six.7."]
    (warning,) = caplog.messages
    assert 'role "system"' in warning
