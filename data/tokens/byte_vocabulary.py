"""Defines the tokenizer `bytes`, which has one token for each byte, and BOS and EOS."""

import json


def byte_definition() -> bytes:
    """Returns the tokenizer.json of the byte tokenizer.

    It is spelled out here so that the fingerprint does not depend on how the library writes JSON.
    """
    # The byte-level alphabet: a visible Latin-1 character stands for itself, the rest move up.
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    moved = iter(range(256, 512))
    vocab = {chr(byte if byte in visible else next(moved)): byte for byte in range(256)}
    off = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": 256, "content": "<|bos|>", "special": True, **plain},
            {"id": 257, "content": "<|eos|>", "special": True, **plain},
        ],
        "pre_tokenizer": {"type": "ByteLevel", **off},
        "decoder": {"type": "ByteLevel", **off},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    return json.dumps(definition).encode()
