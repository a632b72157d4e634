"""Random damage to bytes and to JSON values, shared by the fuzz targets."""

import copy
import random

ODD_BYTES = [
    *(bytes([byte]) for byte in b"\x00\xff\x80\x1b\n\r\t \"'\\,:{}[]-.e09"),
    b"\xef\xbb\xbf",  # a byte order mark
    b"\xed\xa0\x80",  # half of a surrogate pair
    b"\\ud800",
    b"\xff\xff\xff\x7f",
    b"\xff" * 8,
    b"NaN",
    b"1e400",
    b"9" * 5000,  # more digits than int() takes
    b"[" * 5000,
]
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 0.5, -0.0, 2**31, 2**63, 2**64, 10**30, 10**400, 1e308),
    *(float("inf"), float("-inf"), float("nan")),
    *("", " ", "0", "x", "..", "a/b", "\x00", "\x1b[2J", "\ud800", "é😀", "x" * 10_000),
    *([], [[]], [None], [0], ["x"], {}, {"": None}, {"x": {"x": 1}}),
]


def mutate_bytes(rng: random.Random, data: bytes) -> bytes:
    """Returns `data` after one to three of the accidents that befall files."""
    for _ in range(rng.choice([1, 1, 2, 3])):
        start = rng.randrange(len(data) + 1)
        end = min(len(data), start + rng.choice([1, 1, 2, 8, 64, 4096]))
        head, span, tail = data[:start], data[start:end], data[end:]
        data = rng.choice(
            [
                flip_bit(rng, data),
                head,
                head + tail,
                head + span + span + tail,
                head + bytes(len(span)) + tail,
                head + rng.randbytes(len(span)) + tail,
                head + rng.choice(ODD_BYTES) + tail,
                head + rng.choice(ODD_BYTES) + span + tail,
            ]
        )
    return data


def flip_bit(rng: random.Random, data: bytes) -> bytes:
    flipped = bytearray(data)
    if data:
        flipped[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(flipped)


def odd_value(rng: random.Random):
    return copy.deepcopy(rng.choice(ODD_VALUES))


def mutate_json(rng: random.Random, value):
    """Returns a copy of a JSON value with one part replaced, removed, repeated or wrapped."""
    root = [copy.deepcopy(value)]
    parent, key = rng.choice(list(_places(root)))
    action = rng.choice(["replace", "replace", "replace", "remove", "repeat", "wrap", "nudge"])
    if action == "remove" and parent is not root:
        del parent[key]
    elif action == "repeat" and isinstance(parent, dict):
        parent[f"{key}_"] = copy.deepcopy(parent[key])
    elif action == "repeat" and parent is not root:
        parent.insert(key, copy.deepcopy(parent[key]))
    elif action == "wrap":
        parent[key] = rng.choice([[parent[key]], {"x": parent[key]}, str(parent[key])])
    elif action == "nudge" and type(parent[key]) in (int, float):
        parent[key] += rng.choice([-1, 1])
    else:
        parent[key] = odd_value(rng)
    return root[0]


def _places(container):
    """Yields (container, key) for every value inside, at any depth."""
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _places(container[key])
