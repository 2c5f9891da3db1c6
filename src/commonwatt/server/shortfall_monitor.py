"""The shortfall of each PV site. It needs months of its peers' readings, so it is refreshed one peer set at a time."""

import logging
import math

from commonwatt.forecasting.pv_shortfall import PvShortfall, compute_pv_shortfalls, split_into_peer_sets
from commonwatt.server.service import ForecastService

log = logging.getLogger("commonwatt")

_MIN_AGE_PER_SITE_S = 2
"""A peer set is refreshed at most once in this time multiplied by the number of PV sites, which bounds the CPU load."""
_MAX_SITES_PER_CALL = 20


class ShortfallMonitor:
    """One thread calls `refresh_next_sets`, and any may read `shortfall_by_site`."""

    def __init__(self, service: ForecastService) -> None:
        self._service = service
        self._last_refresh_by_set: dict[tuple[str, ...], tuple[list[object], float]] = {}
        """The versions of a set's sites, and the time on the service's clock."""
        self.shortfall_by_site: dict[str, PvShortfall] = {}

    def refresh_next_sets(self) -> None:
        service, now_s = self._service, self._service.clock()
        models = service.run_loader.get_latest().run.sites
        peer_sets = [tuple(names) for names in split_into_peer_sets(model.info for model in models.values())]
        min_age_s = _MIN_AGE_PER_SITE_S * sum(map(len, peer_sets))
        last_refreshes = {names: self._last_refresh_by_set.get(names, ([], -math.inf)) for names in peer_sets}
        due_sets = [names for names in peer_sets if now_s - last_refreshes[names][1] >= min_age_s]
        version_by_site = service.get_versions() if due_sets else {}
        site_count = 0
        for names in sorted(due_sets, key=lambda names: last_refreshes[names][1]):
            versions: list[object] = [version_by_site[name].own for name in names if name in version_by_site]
            if versions != last_refreshes[names][0] and site_count < _MAX_SITES_PER_CALL:
                last_refreshes[names] = versions, now_s
                site_count += len(names)
                self._refresh_set(names)
        self._last_refresh_by_set = last_refreshes

    def _refresh_set(self, names: tuple[str, ...]) -> None:
        shortfalls = {}
        try:
            shortfalls = compute_pv_shortfalls([self._service.create_forecaster(name).series for name in names])
        except Exception:  # A failure at one site must not stop the background thread.
            log.exception(f"Checking the output of PV site {names[0]!r} and its peers failed.")
        others = {name: value for name, value in self.shortfall_by_site.items() if name not in names}
        self.shortfall_by_site = others | shortfalls
