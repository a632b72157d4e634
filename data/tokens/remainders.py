"""Hashes a stream of bytes from the hashes of its pieces, however it was divided.

The hash is the stream, read as one huge number, modulo a prime. So a source's fingerprint follows
from its files' without reading their tokens again, and is the same if its documents are spread over
other files. Checkpoints store such fingerprints, so this must never change.
"""

from collections.abc import Iterable
from functools import reduce

Remainder = tuple[int, int]  # the hash, and the count of bytes

NOTHING: Remainder = (0, 0)
_PRIME = 0x37BCB814164D8399F768093  # (p − 1) / 2 is prime too, so no two places weigh the same


def extended(head: Remainder, data: bytes) -> Remainder:
    return joined([head, (int.from_bytes(data) % _PRIME, len(data))])


def joined(pieces: Iterable[Remainder]) -> Remainder:
    def join(head: Remainder, tail: Remainder) -> Remainder:
        return (head[0] * pow(256, tail[1], _PRIME) + tail[0]) % _PRIME, head[1] + tail[1]

    return reduce(join, pieces, NOTHING)
