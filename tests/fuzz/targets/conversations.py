"""Conversations in the forms that datasets use, rendered by published chat templates.

Every form must give the tokens of the plainest one, with each reply among the targets and nothing
else that was said. A damaged record may be refused, but its prompts must never become targets.
"""

import json

from heldout.data.errors import DataError
from tests.data.helpers import BYTES, call, read, real_templates, rendered, replies, say
from tests.fuzz.mutations import mutate_bytes, mutate_json

QUICK_CASES = 60

TEMPLATES = [real_templates()[name] for name in ("qwen2_5", "qwen3", "llama3_1", "gptoss")]
TOKENIZER = BYTES.with_tokens(
    ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start|>", "<|end|>", "<|return|>", "<|call|>"]
)
PIECES = [*'ab \n"\\{}<>', "é", "😀", "<|im_end|>", "{{ 1 }}", "assistant"]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
TOOL = {"name": "tide", "description": "Gives the tide", "parameters": {"type": "object"}}


def case(rng, folder):
    options = {"tokenizer": TOKENIZER, "chat_template": rng.choice(TEMPLATES)}
    messages = some_messages(rng)
    tools = {"tools": [{"type": "function", "function": TOOL}]} if rng.random() < 0.3 else {}
    record = respelled(rng, messages) | {
        k: rng.choice([v, json.dumps(v)]) for k, v in tools.items()
    }
    damage = rng.choice([None, "value", "value", "value", "bytes"])
    for _ in range(rng.randint(1, 3) if damage == "value" else 0):
        record = mutate_json(rng, record)
    data = json.dumps(record).encode()
    path = folder / "chat.jsonl"
    path.write_bytes(mutate_bytes(rng, data) if damage == "bytes" else data)

    try:
        corpus = read(path, **options)
    except DataError as error:
        assert damage, f"a whole conversation was refused: {error}"
        assert path.name in str(error), f"the file is not named: {error}"
        raise
    targets = "".join(replies(corpus)) if corpus.targets.sum() else ""
    # Damage to the bytes can move text between messages, and a list of them can become a reply.
    if damage != "bytes" and "'role'" not in targets:
        assert "Ask" not in targets
    if not damage:
        (folder / "plain.jsonl").write_text(json.dumps({"messages": messages, **tools}))
        plain = read(folder / "plain.jsonl", **options)
        assert corpus.document(0).tolist() == plain.document(0).tolist()
        assert replies(corpus) == replies(plain)
        for message in messages:
            assert message["content"] in (targets if is_reply(message) else rendered(corpus)) or (
                message["role"] == "tool"  # which some templates write as JSON
            )


def is_reply(message):
    return message["role"] == "assistant"


def some_messages(rng):
    def text(word):
        return f"{word}{''.join(rng.choices(PIECES, k=rng.randrange(6)))}{rng.randrange(1000)}"

    messages = [say("system", text("Ask"))] if rng.random() < 0.3 else []
    for _ in range(rng.randint(1, 3)):
        messages.append(say("user", text("Ask")))
        if rng.random() < 0.3:
            messages.append(say("assistant", "", tool_calls=[call("tide", {"port": text("Say")})]))
            messages.append(say("tool", text("Ask")))
        messages.append(say("assistant", text("Say")))
    return messages


def respelled(rng, messages):
    form = rng.choice(["messages", "messages", "sharegpt", "pair", "alpaca"])
    if form == "sharegpt":
        return {"conversations": list(map(as_sharegpt, messages))}
    if form == "alpaca" and {m["role"] for m in messages} == {"user", "assistant"}:
        *earlier, ask, reply = (message["content"] for message in messages)
        history = [earlier[k : k + 2] for k in range(0, len(earlier), 2)]
        return {"instruction": ask, "input": "", "output": reply, "history": history}
    spelled = [respelled_message(rng, message) for message in messages]
    if form == "pair":
        first = next(k for k, message in enumerate(messages) if is_reply(message))
        return {"prompt": spelled[:first], "completion": spelled[first:]}
    return {"messages": rng.choice([spelled, json.dumps(spelled), list(map(json.dumps, spelled))])}


def as_sharegpt(message):
    if calls := message.get("tool_calls"):
        return {"from": "function_call", "value": json.dumps(calls[0]["function"])}
    return {"from": SHAREGPT[message["role"]], "value": message["content"]}


def respelled_message(rng, message):
    role, text = message["role"], message["content"]
    spelled = {"role": rng.choice([role, role.title()])}
    if calls := message.get("tool_calls"):
        function = calls[0]["function"]
        function = rng.choice(
            [function, function | {"arguments": json.dumps(function["arguments"])}]
        )
        new_form = {"tool_calls": [{"type": "function", "function": function}]}
        return spelled | {"content": None} | rng.choice([new_form, {"function_call": function}])
    parts = [{"type": "text", "text": part} for part in (text[:2], text[2:])]
    return spelled | {"content": rng.choice([text, parts])} | rng.choice([{}, {"tool_calls": None}])
