"""A small cache that the prefetch thread can share without a lock."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class RecentCache(Generic[T]):
    """Caches the last few results. Unlike `lru_cache`, it is freed with its owner."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.values: dict[int, T] = {}

    def get(self, key: int, compute: Callable[[int], T]) -> T:
        value = self.values.get(key)
        if value is None:
            value = compute(key)
            # The dict is replaced, never mutated, so that the prefetch thread needs no lock.
            self.values = dict([*self.values.items(), (key, value)][-self._size :])
        return value
