"""A site forecaster that corrects its forecasts with regional signals, and the function that sets it up."""

import threading
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.series import SiteSeries
from commonwatt.exchange.signals import RegionalSignal, average_into_slots
from commonwatt.exchange.simulation import TermFunction, compute_private_signals
from commonwatt.exchange.terms import compute_terms
from commonwatt.forecasting.neighbors import correction
from commonwatt.forecasting.neighbors.batch import MAX_SIGNAL_AGE_S, NeighborBatch
from commonwatt.forecasting.neighbors.regional_mean import RegionalMean
from commonwatt.forecasting.neighbors.signal_index import SignalIndex
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.model.daily_fits import DailyFits


class NeighborForecaster(SiteForecaster):
    """Where the signal is missing, or older than the site's latest reading, the forecast is that of the site alone."""

    lookback_days = correction.LOOKBACK_DAYS

    def __init__(self, alone: SiteForecaster, means: Sequence[RegionalMean]) -> None:
        super().__init__(alone.model, alone.series, alone.settings, alone.member_runners, alone.memo)
        self.means = means
        self.share_validation(alone)

    def with_series(self, series: SiteSeries) -> "NeighborForecaster":
        return NeighborForecaster(super().with_series(series), self.means)

    def create_daily_fits(self) -> DailyFits:
        means = self.means
        return (
            super()
            .create_daily_fits()
            .extend(
                lambda _: tuple(mean.kind for mean in means), lambda day: tuple(mean.get_digest(day) for mean in means)
            )
        )

    def compute_neighbor_signals(self) -> dict[str, Floats]:
        series, signals = self.series, dict[str, Floats]()
        for mean in self.means:
            offset_s = mean.start_s - series.start_s
            indices = range((offset_s + len(mean.values) * mean.interval_s) // series.step_s)
            signals[mean.kind] = average_into_slots(mean.values, offset_s, mean.interval_s, series.step_s, indices)
        return signals

    def create_batch(self, anchors: Ints, leads: Ints, issue_indices: Ints) -> NeighborBatch:
        return NeighborBatch(self, anchors, leads, issue_indices)

    def get_batch_key(self) -> Hashable:
        return super().get_batch_key(), *map(id, self.means)

    def get_correction(self, first_anchor: int, end_index: int) -> correction.NeighborCorrection:
        cached = self._caches.get("correction")
        if cached is None or first_anchor < cached.first_anchor or end_index > cached.end_index:
            networks = self.get_networks(first_anchor)
            self._caches["correction"] = cached = correction.NeighborCorrection(
                self.delivery.regular,
                self.means,
                networks.daily_fits,
                max(networks.first_anchor, 0),
                max(end_index, self.series.end_index + MAX_SIGNAL_AGE_S // self.series.step_s),
            )
        return cached

    def predict_for_fit(self, anchors: Ints, leads: Ints, age_steps: int) -> Floats:
        networks = self.get_networks(self._caches["correction"].first_anchor)
        if not age_steps:
            return networks.predict_past(anchors, leads).mean(0)
        return networks.predict(anchors, np.tile(leads, (len(anchors), 1)), anchors + age_steps + 1).mean(0)


class SignalProvider:
    """Attaches fixed signals to forecasters, which then share the regional means and their forecasts. Thread-safe.

    Besides `cohort_signals`, a site uses the live sites of its own owner, unless it is the only one.
    """

    def __init__(
        self,
        cohort_signals: Sequence[RegionalSignal],
        live_sites_by_owner: Mapping[str, Sequence[SiteSeries]],
        get_terms: TermFunction = compute_terms,
    ) -> None:
        self.cohort_signals, self._live_sites_by_owner, self._get_terms = cohort_signals, live_sites_by_owner, get_terms
        self._shared_index = SignalIndex(cohort_signals)
        self._index_by_owner: dict[str, SignalIndex] = {}
        self._lock = threading.Lock()

    def has_private_signals(self, site_name: str, owner: str) -> bool:
        return any(series.info.name != site_name for series in self._live_sites_by_owner.get(owner, ()))

    def attach_signals(self, site: SiteForecaster, owner: str) -> SiteForecaster:
        """Return a `NeighborForecaster` if there are signals near `site`, or else `site` itself."""
        info, index = site.series.info, self._shared_index
        with self._lock:
            if self.has_private_signals(info.name, owner):
                if owner not in self._index_by_owner:
                    private_signals = compute_private_signals(self._live_sites_by_owner[owner], self._get_terms)
                    self._index_by_owner[owner] = SignalIndex([*self.cohort_signals, *private_signals])
                index = self._index_by_owner[owner]
            means = index.find_regional_means(info)
        return NeighborForecaster(site, means) if means else site


def attach_signals(
    sites: Sequence[SiteForecaster],
    cohort_signals: Sequence[RegionalSignal],
    live_sites_by_owner: Mapping[str, Sequence[SiteSeries]],
    get_terms: TermFunction = compute_terms,
) -> list[SiteForecaster]:
    """Return `sites`, with a `NeighborForecaster` for each that has signals nearby."""
    provider = SignalProvider(cohort_signals, live_sites_by_owner, get_terms)
    return [provider.attach_signals(site, site.series.info.owner_name) for site in sites]
