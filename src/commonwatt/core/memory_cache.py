"""A cache in memory of bounded size, for entries that are read in a cycle."""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_EXPIRY_S = 2 * 3600
_ENTRY_OVERHEAD_BYTES = 1024


class MemoryCache(Generic[T]):
    """Thread-safe. An entry is evicted only when it has been unused for two hours, and a full cache admits no more.

    Evicting the least recently used entry instead would make every read a miss once a cycle exceeds `max_bytes`.
    """

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes, self._lock = max_bytes, threading.RLock()
        self._entries: OrderedDict[Hashable, tuple[T, int, float]] = OrderedDict()
        """The value, its size and the time of its last use, from the least recently used on."""

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return None
            self._entries[key] = entry[0], entry[1], time.monotonic()
            return entry[0]

    def put(self, key: Hashable, value: T, size_bytes: int) -> None:
        size_bytes, now_s = size_bytes + _ENTRY_OVERHEAD_BYTES, time.monotonic()
        with self._lock:
            self.discard(key)
            while self._entries and now_s - self._entries[oldest_key := next(iter(self._entries))][2] > _EXPIRY_S:
                self.discard(oldest_key)
            if size_bytes <= self._free_bytes:
                self._entries[key] = value, size_bytes, now_s
                self._free_bytes -= size_bytes

    def discard(self, key: Hashable) -> None:
        with self._lock:
            if entry := self._entries.pop(key, None):
                self._free_bytes += entry[1]
