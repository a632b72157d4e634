"""Every template that trl collects, against transformers' rendering and its own marks."""

import re
from datetime import date
from types import SimpleNamespace

import pytest

from heldout.data.errors import DataError, RecordError
from heldout.data.reading.conversations import Conversation
from heldout.data.tokens.chat.renderer import TemplateRenderer
from heldout.data.tokens.chat.template import SPECIAL
from tests.data.helpers import BYTES, call, corpus_of, real_templates, rendered, replies, say

TEMPLATES = real_templates()
CONTROL = r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|<(?:end|start)_of_\w+>|</assistant>|</s>|\[/?INST\]"  # noqa: RUF001
TOKENIZER = BYTES.with_tokens(sorted(set(re.findall(CONTROL, "".join(TEMPLATES.values())))))
TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TOOL = {"name": "tide", "description": "Gives the tide", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = say("assistant", "", tool_calls=[{"id": "abc123def"} | call("tide", {"port": "Brest"})])
RESULT = say("tool", "Result", name="tide", tool_call_id="abc123def")
U1, A1, U2, A2 = map(say, ["user", "assistant"] * 2, ["Ask1", "Say1", "Ask2", "Say2"])
CHATS = {
    "two exchanges": [U1, A1, U2, A2],
    "system": [say("system", "Rules"), U1, A1],
    "tool": [U1, CALL, RESULT, A2],
}


def theirs(template, messages, tools):
    """transformers' text, with « and » around the `generation` blocks. None if it has no text."""
    from transformers.utils.chat_template_utils import render_jinja_template

    template = TAG.sub(
        lambda m: f"{{%{m[1]} if 1 %}}{'»' if m[2] else '«'}{{% endif {m[3]}%}}", template
    )
    text_calls = [{"id": "abc123def"} | call("tide", '{"port": "Brest"}')]
    as_text = [m | {"tool_calls": text_calls} if m is CALL else m for m in messages]
    spellings = [
        messages,
        as_text,
        [m | {"content": m["content"] or None} for m in as_text],
        [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages],
    ]
    texts = []
    for spelling in spellings:
        try:
            (text,), _ = render_jinja_template(
                [spelling], tools, None, template, **BYTES.special_tokens
            )
        except Exception:
            continue
        texts += [text] if "Ask1" in text else []
    return max(texts, key=lambda text: "Brest" in text, default=None)


def ours(renderer, messages, tools):
    text, spans, notices = renderer.render(Conversation(messages, tools, {}, [], []))
    said = [text[span.opened : span.closed].replace(SPECIAL, "") for span in spans]
    return text.replace(SPECIAL, ""), said, " ".join(notice.what for notice in notices)


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_real_template_gives_its_replies_as_targets(name, monkeypatch):
    fixed_day = SimpleNamespace(now=lambda: date(2025, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", fixed_day)
    template = TEMPLATES[name]
    untagged = TAG.sub(lambda m: f"{{%{m[1]} if 1 %}}{{% endif {m[3]}%}}", template)
    as_given, unaided = (TemplateRenderer(t, TOKENIZER, False) for t in (template, untagged))
    for kind, messages in CHATS.items():
        tools = TOOLS if kind == "tool" else None
        if (expected := theirs(template, messages, tools)) is None:
            assert kind != "two exchanges"
            with pytest.raises(RecordError, match="template refuses"):
                ours(as_given, messages, tools)
            continue
        text, said, notices = ours(as_given, messages, tools)
        assert text == re.sub("[«»]", "", expected)

        wanted = [word for word in ("Brest", "Say1", "Say2") if word in text]
        assert ("tool call" in notices) == (kind == "tool" and "Brest" not in text)
        assert ('"system"' in notices) == (kind == "system" and "Rules" not in text)
        for found in (said, ours(unaided, messages, tools)[1]):
            assert [re.findall(r"Brest|Say\d|Ask\d|Rules|Result", reply) for reply in found] == [
                [word] for word in wanted
            ]
            closed = found[:-1] if "nothing after the last reply" in notices else found
            assert all(re.search(f"(?:{CONTROL})$", reply) for reply in closed)

        if "«" in expected:
            # Phi's marks also take in the EOS that follows the last turn's own ending.
            joined = expected.replace("»«<|eos|>»", "»").replace("»«", "")
            marked = [m for m in re.findall("«(.*?)»", joined, re.S) if re.search("Say|Brest", m)]
            assert [reply.strip() for reply in said] == [reply.strip() for reply in marked]
            # Without the marks, a reply may differ only in its header or empty reasoning.
            for reply, mark in zip(ours(unaided, messages, tools)[1], marked, strict=True):
                short, long = sorted((reply.strip(), mark.strip()), key=len)
                assert long.endswith(short)
                assert not re.sub(r"<[^<>]+>|assistant|model|\s", "", long.removesuffix(short))


def read(tmp_path, name, messages, **fields):
    record = {"messages": messages, **fields}
    return corpus_of(tmp_path, [record], TOKENIZER, chat_template=TEMPLATES[name])


def thinking(message, reasoning):
    return message | {"reasoning_content": reasoning}


EMPTY = "<think>\n\n</think>\n\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        (
            "qwen3",
            CHATS["tool"],
            [
                '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
                "<|im_end|>",
                f"{EMPTY}Say2<|im_end|>",
            ],
        ),
        (
            "qwen3",
            [U1, A1, U2, thinking(A2, "Hm")],
            ["Say1<|im_end|>", "<think>\nHm\n</think>\n\nSay2<|im_end|>"],
        ),
        (
            "qwen3",
            [U1, say("assistant", "<think>Hm</think>Say1")],
            ["<think>\nHm\n</think>\n\nSay1<|im_end|>"],
        ),
        ("qwen3", [U1, A1 | {"weight": 0}, U2, A2], [f"{EMPTY}Say2<|im_end|>"]),
        ("qwen3", [U1, say("assistant", ""), U2], ["<|im_end|>"]),
        ("qwen3_5_think", [U1, thinking(A1, "Hm")], ["Hm\n</think>\n\nSay1<|im_end|>"]),
        ("qwen3_5_nothink_training", [U1, thinking(A1, "Hm")], ["Hm\n</think>\n\nSay1<|im_end|>"]),
        ("olmo3_instruct", [U1, A1, A2], ["Say1<|im_end|>", "Say2<|eos|>"]),
        ("smollm2", [A1, U2, A2], ["Say1<|im_end|>", "Say2<|im_end|>"]),
        ("llama3_1_v2", [U1, A1], ["Say1<|eot_id|>"]),
        (
            "gptoss",
            [U1, thinking(A1, "Hm")],
            [
                "<|channel|>analysis<|message|>Hm<|end|>"
                "<|start|>assistant<|channel|>final<|message|>Say1<|return|>"
            ],
        ),
        (
            "gemma4",
            [U1, CALL | {"content": "Say1"}, RESULT],
            [
                '<|tool_call>call:tide{port:<|"|>Brest<|"|>}<tool_call|><|tool_response>',
                "Say1<turn|>",
            ],
        ),
    ],
)
def test_each_reply_is_a_target_as_the_template_renders_it(
    tmp_path, caplog, name, messages, expected
):
    assert replies(read(tmp_path, name, messages)) == expected
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3_1_v2", ["Say1<|eot_id|>", "Say2<|eot_id|>"]),
        ("qwen3", ["Say1<|im_end|>", f"{EMPTY}Say2<|im_end|>"]),
        ("olmo3_instruct", ["Say1<|im_end|>", "Say2<|eos|>"]),
    ],
)
def test_a_tag_ends_a_reply_even_where_the_tokenizer_spells_it_out(tmp_path, name, expected):
    record = {"messages": CHATS["two exchanges"]}
    assert replies(corpus_of(tmp_path, [record], chat_template=TEMPLATES[name])) == expected


def test_empty_reasoning_is_a_target_but_not_text(tmp_path):
    corpus = read(tmp_path, "qwen3", [U1, A1])
    assert (corpus.targets.tolist(), corpus.utf8_bytes.tolist()) == ([len(EMPTY) + 4 + 1], [4])


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("qwen3", CHATS["tool"], ["<|im_end|>"]),
        ("cohere2", [U1, A1], ["<|END_OF_TURN_TOKEN|>"]),
        ("phi3", [U1, A1], ["<|end|>"]),
        ("gemma4", CHATS["tool"], ["<turn|>", "<|tool_response>"]),
        ("glm4moe", [U1, CALL, RESULT, A1, U2, A2], ["<|observation|>", "<|user|>"]),
        # `<|end|>` closes the earlier answer, but also the reasoning before the last.
        ("gptoss", [U1, CALL, RESULT, A1, U2, thinking(A2, "Hm")], ["<|call|>", "<|return|>"]),
    ],
)
def test_the_stop_tokens_are_those_that_end_a_reply(tmp_path, name, messages, expected):
    assert read(tmp_path, name, messages).stop_ids == tuple(map(TOKENIZER.id_of, expected))


def test_a_developer_message_becomes_the_system_prompt_of_a_template_without_that_role(tmp_path):
    corpus = read(tmp_path, "qwen2_5", [say("developer", "Rules"), U1, A1])
    assert rendered(corpus).startswith("<|im_start|>system\nRules<|im_end|>")


def test_a_record_sets_the_templates_own_options(tmp_path):
    corpus = read(tmp_path, "gptoss", [U1, A1], chat_template_kwargs={"reasoning_effort": "high"})
    assert "Reasoning: high" in rendered(corpus)


def test_a_templates_own_refusal_names_the_line(tmp_path):
    with pytest.raises(DataError, match=r"set\.jsonl:1: .*System role not supported"):
        read(tmp_path, "gemma", CHATS["system"])
