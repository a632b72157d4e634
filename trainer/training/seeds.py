"""Derives seeds from values such as the run's seed and step, so there is no RNG state to save."""

import hashlib


def derived_seed(*parts: object) -> int:
    """Hashes `parts` into a seed. Unlike Python's `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
