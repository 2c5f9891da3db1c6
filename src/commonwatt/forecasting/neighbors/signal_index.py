"""Finds the signals around each site."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from commonwatt.core.series import SiteInfo
from commonwatt.exchange.signals import RegionalSignal, SignalKey, to_cartesian_km
from commonwatt.exchange.terms import get_signal_key
from commonwatt.forecasting.neighbors.regional_mean import RegionalMean

_SEARCH_RADII_KM = (40, 150)
"""The first radius that contains a signal applies."""
_SEARCH_CELL_DEG = 0.25
"""Sites in one cell search from its center, so that they share the regional mean and its forecasts."""


def get_search_center(key: SignalKey) -> SignalKey:
    latitude, longitude = (round(deg / _SEARCH_CELL_DEG) * _SEARCH_CELL_DEG for deg in (key.latitude, key.longitude))
    return SignalKey(key.kind, key.area, latitude, longitude)


class SignalIndex:
    def __init__(self, signals: Sequence[RegionalSignal]) -> None:
        self._signals = signals
        self._positions_km = to_cartesian_km(signal.key for signal in signals)
        self._means_by_location: dict[tuple[SignalKey, str, str | None], list[RegionalMean]] = {}
        self._means_by_cell: dict[tuple[SignalKey, SiteInfo], RegionalMean | None] = {}
        self._means_by_members: dict[tuple[bytes, SiteInfo], RegionalMean] = {}

    def find_regional_means(self, info: SiteInfo) -> list[RegionalMean]:
        """Return the regional mean of each kind that has signals near the site, the site's own kind first."""
        location = get_signal_key(info), info.timezone, info.country
        if location not in self._means_by_location:
            self._means_by_location[location] = self._find_means(*location)
        return self._means_by_location[location]

    def _find_means(self, key: SignalKey, timezone: str, country: str | None) -> list[RegionalMean]:
        center, means = get_search_center(key), []
        for kind in (key.kind, "pv" if key.kind == "load" else "load"):
            cell = replace(center, kind=kind)
            mean_info = SiteInfo("regional mean", cell.kind, timezone, country=country)
            if not key.area:
                mean_info = replace(mean_info, latitude=round(cell.latitude, 0), longitude=round(cell.longitude, 0))
            if (cell, mean_info) not in self._means_by_cell:
                self._means_by_cell[cell, mean_info] = self._search(cell, mean_info)
            means.append(self._means_by_cell[cell, mean_info])
        return [mean for mean in means if mean is not None]

    def _search(self, cell: SignalKey, mean_info: SiteInfo) -> RegionalMean | None:
        is_match = np.array(
            [(signal.key.kind, signal.key.area) == (cell.kind, cell.area) for signal in self._signals], bool
        )
        distances_km = np.linalg.norm(self._positions_km - to_cartesian_km([cell]), axis=1)
        for radius_km in _SEARCH_RADII_KM:
            if len(members := np.flatnonzero(is_match & (distances_km <= radius_km))):
                cache_key = members.tobytes(), mean_info
                if cache_key not in self._means_by_members:
                    self._means_by_members[cache_key] = RegionalMean(
                        [self._signals[i] for i in members.tolist()], mean_info
                    )
                return self._means_by_members[cache_key]
        return None
