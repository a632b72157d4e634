"""Seeds that depend only on where a run stands, so that there is no RNG state to save."""

import hashlib


def derived_seed(*parts: object) -> int:
    """The same for equal `parts` in every process, which Python's `hash` is not."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
