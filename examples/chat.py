"""Talk to an exported model: `python examples/chat.py FOLDER`. Ctrl-D ends the conversation.

It uses only transformers. The folder holds the chat template and the stop tokens. A model with
no template continues each line as plain text.
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

if len(sys.argv) != 2:
    sys.exit("usage: python examples/chat.py FOLDER")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])

wanted = "a message" if tokenizer.chat_template else "the start of a text"
print(f"Type {wanted} and press Enter. Ctrl-D ends the conversation.", file=sys.stderr)
chat = []
for line in filter(str.strip, sys.stdin):
    chat.append({"role": "user", "content": line.strip()})
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(line.strip(), return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=256)
    reply = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    chat.append({"role": "assistant", "content": reply})
    print(reply, flush=True)
