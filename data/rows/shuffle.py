"""Shuffles with plain integer arithmetic, as numpy's generators may change between versions."""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function, which maps distinct values to distinct values."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permutation(count: int, *key: int | str) -> NDArray[np.int64]:
    start = int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:8])
    states = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    # There are no ties, so every sorting algorithm gives this order.
    return np.argsort(scramble(states))
