"""The fingerprints here were computed by the first release's own code."""

import pyarrow.parquet as pq
import pytest
from pyarrow.json import read_json

from heldout.data.config import Source
from heldout.data.errors import DataError
from heldout.data.tokens.released import open_as_released
from tests.data.helpers import BYTES, TEMPLATE, call, chat, read, say, write_jsonl

TWO = chat("hi", " yo\n", "and <|eos|>?", "é")
CALLS = TEMPLATE.replace("m.content", "m.tool_calls | tojson if m.tool_calls else m.content")
THINKS = TEMPLATE.replace(
    "{{ m.content }}", "{{ '(hm)' if loop.last and not add_generation_prompt }}{{ m.content }}"
)
NO_SYSTEM = "{{ raise_exception('no system') if messages[0].role == 'system' }}" + TEMPLATE
PAIR = {"prompt": "a", "completion": "b"}


def calling(name, arguments, result="tool"):
    request = say("assistant", None, tool_calls=[call(name, arguments)])
    return {"messages": [say("user", "a"), request, say(result, "b"), say("assistant", "c")]}


def through(template):
    return {"chat_template": template}


# The records, the file's format and the source's options.
SOURCES = {
    "text": ([{"text": "a<|eos|>"}, {"text": ""}, {"text": "é"}], "jsonl", {}),
    "alpaca with text": ([{"instruction": "a", "output": "b", "text": "ab"}], "jsonl", {}),
    "chat": ([TWO, chat(), chat("alone")], "jsonl", through(TEMPLATE)),
    "trimmed": ([TWO], "parquet", through(TEMPLATE.replace("content", "content | trim"))),
    "plain ending": ([TWO], "jsonl", through(TEMPLATE.replace("{{ eos_token }}", "</end>"))),
    "pair": ([PAIR], "jsonl", {}),
    "pair of messages": ([PAIR | {"prompt": TWO["messages"][:3]}], "jsonl", through(TEMPLATE)),
    "call": ([calling("f", {"x": 1})], "jsonl", through(CALLS)),
    "input left out": (
        [{"instruction": "a", "input": "b", "output": "c"}],
        "jsonl",
        {"prompt_field": "instruction", "completion_field": "output"},
    ),
    "system column": ([TWO, TWO | {"system": "Be brief."}], "jsonl", through(TEMPLATE)),
    "refused system": ([TWO | {"system": "Be brief."}], "jsonl", through(NO_SYSTEM)),
    "history": ([PAIR | {"history": [["x", "y"]]}], "jsonl", through(TEMPLATE)),
    "padded": ([calling("f", {"x": 1}), calling("g", {"y": 2})], "parquet", through(CALLS)),
    "string arguments": ([calling("f", '{"x": 1}')], "jsonl", through(CALLS)),
    "older role": ([calling("f", {"x": 1}, "function")], "jsonl", through(CALLS)),
    "dropped call": ([calling("f", {"x": 1})], "jsonl", through(TEMPLATE)),
    "last reply differs": ([TWO], "jsonl", through(THINKS)),
}
READ_ALIKE = {
    "text": "5dc49b54599759d1",
    "alpaca with text": "8041b28f8c740c3c",
    "chat": "d60b932012817644",
    "trimmed": "17a115ca316d7620",
    "plain ending": "443f644c19fdf2cc",
    "pair": "813d25116279739c",
    "pair of messages": "19af1effc9a2d3ae",
    "call": "fc12f2a3479eb782",
    "input left out": "c34fb82701f7a65e",
}
READ_DIFFERENTLY = {
    "system column": "a2860d7186af25f1",
    "refused system": "7ef6a4449017c24d",
    "history": "4821eb59196bf981",
    "padded": "7c7554d61784f6d8",
    "string arguments": "486317d4a3dac1f2",
    "older role": "46f6532149e1ff50",
    "dropped call": "e908f52009d32c1f",
    "last reply differs": "30c9773515b4531d",
}


def write_source(folder, name):
    records, file_format, options = SOURCES[name]
    path = folder / f"set.{file_format}"
    if file_format == "parquet":
        # Through JSON, because older versions of Arrow sort the keys of Python's dicts.
        pq.write_table(read_json(write_jsonl(folder / "records.jsonl", records)), path)
    else:
        write_jsonl(path, records)
    return {"path": str(path), **options}


def released(values):
    return open_as_released(Source.model_validate(values), BYTES, label="set")


@pytest.mark.parametrize("name", READ_ALIKE)
def test_a_source_that_was_read_rightly_keeps_its_fingerprint(tmp_path, name):
    values = write_source(tmp_path, name)
    corpus, difference = released(values)
    assert (corpus.fingerprint[:16], difference) == (READ_ALIKE[name], None)
    assert read(**values).fingerprint == corpus.fingerprint


@pytest.mark.parametrize("name", READ_DIFFERENTLY)
def test_a_source_that_was_misread_is_read_as_before(tmp_path, caplog, name):
    corpus, difference = released(write_source(tmp_path, name))
    assert corpus.fingerprint[:16] == READ_DIFFERENTLY[name]
    assert difference.startswith("refuse it (" if name == "refused system" else "read its")
    assert caplog.messages == []


def test_the_difference_says_where_and_how_much(tmp_path):
    values = write_source(tmp_path, "system column")
    each = len("Buser: hiE\nassistant:  yo\nE\nuser: and <|eos|>?E\nassistant: éE\n".encode())
    more = len("system: Be brief.E\n")
    assert released(values)[1] == (
        f"read its conversations differently (the first is {values['path']}:2), as "
        f"{2 * each + more} tokens with 16 targets in place of {2 * each} with 16"
    )


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"instruction": "a", "input": "b", "output": "c"}, {}),
        (PAIR | {"x": "y"}, {"prompt_field": ["prompt", "x"]}),
        (PAIR | {"prompt": "<|eos|>"}, {"special_tokens": True}),
        (calling("f", {}, "observation"), through(CALLS)),
    ],
)
def test_a_source_that_the_release_refused_is_read_in_the_present_way(tmp_path, record, options):
    values = {"path": write_jsonl(tmp_path / "set.jsonl", [record]), **options}
    corpus, difference = released(values)
    assert (corpus.fingerprint, difference) == (read(**values).fingerprint, None)


def test_a_source_that_neither_reads_gets_the_present_error(tmp_path):
    path = write_jsonl(tmp_path / "set.jsonl", [{"messages": [say("asistant", "a")]}])
    with pytest.raises(DataError, match=":1: a message has the role 'asistant'"):
        released({"path": path, "chat_template": TEMPLATE})
