"""A limit on the feature tables that the participants of one process keep between rounds."""

from threading import Lock

_MAX_CACHED_INTERVALS = 3_000_000
"""The features of one interval take about 600 bytes."""


class FeatureBudget:
    """Admits participants in the order of their first request, until their intervals reach the limit."""

    def __init__(self, max_interval_count: int = _MAX_CACHED_INTERVALS) -> None:
        self._remaining_count = max_interval_count
        self._admitted_names: set[str] = set()
        self._lock = Lock()

    def try_reserve(self, name: str, interval_count: int) -> bool:
        """Return whether the participant `name` may keep the features of its `interval_count` intervals."""
        with self._lock:
            if name not in self._admitted_names and interval_count <= self._remaining_count:
                self._admitted_names.add(name)
                self._remaining_count -= interval_count
            return name in self._admitted_names
