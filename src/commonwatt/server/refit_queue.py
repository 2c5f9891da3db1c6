"""The daily refits that a large fleet postpones, which a background thread works through."""

import threading
from collections import Counter
from collections.abc import Hashable

from commonwatt.settings.forecast import ForecastSettings, NowcastSettings

AnySettings = ForecastSettings | NowcastSettings
_MAX_REFITS_PER_SITE = 4


class RefitQueue:
    """Thread-safe. Sites are refitted in the order of their first request."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: dict[str, dict[Hashable, AnySettings]] = {}
        self._refit_counts: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, site_name: str, settings: AnySettings) -> None:
        """Request the fits that a forecast with `settings` needs. Only the latest origin is kept."""
        with self._lock:
            requests = self._pending.setdefault(site_name, {})
            key = settings.model_copy(update={"origin": None})
            if key in requests or len(requests) < _MAX_REFITS_PER_SITE:
                requests[key] = settings

    def get_next(self) -> tuple[str, list[AnySettings]] | None:
        """Return the next site and its requests. It stays in the queue until `complete` is called."""
        with self._lock:
            return next(((name, list(requests.values())) for name, requests in self._pending.items()), None)

    def complete(self, site_name: str) -> None:
        with self._lock:
            self._pending.pop(site_name, None)
            self._refit_counts[site_name] += 1

    def count_refits(self, site_name: str) -> int:
        return self._refit_counts[site_name]
