"""The service's live sites and the signals that its forecasts use, updated only where a write has changed them."""

import itertools
import logging
import threading
from dataclasses import dataclass, field, replace

from commonwatt.core.series import SiteInfo, SiteSeries
from commonwatt.errors import ReadingsError
from commonwatt.exchange.incremental import IncrementalCohortSignals, TermCache
from commonwatt.exchange.signal_store import SignalStore
from commonwatt.exchange.signals import RegionalSignal
from commonwatt.forecasting.neighbors.forecaster import SignalProvider
from commonwatt.forecasting.neighbors.setup import group_live_sites, is_exchange_enabled
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.readings.database.store import ReadingsStore
from commonwatt.server.run_loader import LoadedRun, RunLoader
from commonwatt.server.stream_conversion import build_series_from_streams
from commonwatt.settings.exchange import ExchangeSettings

log = logging.getLogger("commonwatt")


LARGE_FLEET_SITE_COUNT = 200
"""Above this, summing all sites' terms or refitting them all takes too long to wait for."""


def is_large_fleet(loaded_run: LoadedRun) -> bool:
    return len(loaded_run.run.sites) > LARGE_FLEET_SITE_COUNT


@dataclass(frozen=True, eq=False)
class NeighborhoodSnapshot:
    """Immutable. A new one is made only when a live site's readings or the signals change."""

    provider: SignalProvider | None = None
    """None if the exchange is off."""
    live_sites: tuple[SiteSeries, ...] = ()
    """The sites without a latency, including those without readings. Their weather is omitted."""
    live_ends_s: tuple[int, ...] = ()
    """The distinct times at which the live sites' readings and the signals end."""
    participant_name: str | None = None
    """In a federation, the owner of all sites."""
    info_by_name: dict[str, SiteInfo] = field(default_factory=dict)
    serial: int = field(default_factory=itertools.count().__next__)
    """Identifies the snapshot without keeping its readings in memory."""

    def affects_site(self, site_name: str) -> bool:
        """Return whether the forecasts of the site can depend on this snapshot."""
        info, provider = self.info_by_name.get(site_name), self.provider
        if info is None:
            return False
        if provider and (provider.cohort_signals or provider.has_private_signals(site_name, self._get_owner(info))):
            return True
        return info.latency_s > 0

    def attach_signals(self, site: SiteForecaster) -> SiteForecaster:
        return self.provider.attach_signals(site, self._get_owner(site.series.info)) if self.provider else site

    def _get_owner(self, info: SiteInfo) -> str:
        return self.participant_name or info.owner_name


class Neighborhood:
    """Thread-safe. It only reads local files, so it never waits for a coordinator.

    On its own, the service sums its sites' terms as `forecast` does. As the participant `participant_name`, it is one
    owner, and takes the cohorts' signals from `replica` if it has one.
    """

    def __init__(
        self,
        run_loader: RunLoader,
        store: ReadingsStore,
        settings: ExchangeSettings,
        participant_name: str | None = None,
        replica: SignalStore | None = None,
    ) -> None:
        self._run_loader, self._store, self._replica = run_loader, store, replica
        self.settings, self.participant_name = settings, participant_name
        self._lock = threading.Lock()
        self._snapshot = NeighborhoodSnapshot()
        self._fleet_snapshot: NeighborhoodSnapshot | None = None
        self._complete_series: dict[str, tuple[LoadedRun, int, SiteSeries]] = {}
        self._loaded_run: LoadedRun | None = None
        self._total_revision = -1
        self._has_warned = False
        self._replica_head: object = None
        self._replica_signals: list[RegionalSignal] = []

    def get_snapshot(self) -> NeighborhoodSnapshot:
        """Return `update_snapshot()`; or for a large fleet its last result, since an update takes seconds."""
        return self._fleet_snapshot or self.update_snapshot()

    def find_series(self, site_name: str, loaded_run: LoadedRun, revision: int) -> SiteSeries | None:
        """Return the site's whole series at `revision`, if the last update built it and kept all of it."""
        entry = self._complete_series.get(site_name)
        return entry[2] if entry and entry[:2] == (loaded_run, revision) else None

    def update_snapshot(self) -> NeighborhoodSnapshot:
        """Return a snapshot that reflects every completed write. Without a new write, this costs two queries."""
        with self._lock:
            loaded_run = self._run_loader.get_latest()
            if has_changed := loaded_run is not self._loaded_run:
                self._reset(loaded_run)
            if not self._is_enabled and not self._has_late_sites:
                self._fleet_snapshot = None
                return self._snapshot
            if (total_revision := self._store.get_total_revision()) != self._total_revision:
                has_changed |= self._update_live_sites(loaded_run)
                self._total_revision = total_revision
            if self._replica and (head := self._replica.get_head()) != self._replica_head:
                self._replica_signals, self._replica_head, has_changed = self._replica.read_signals(), head, True
            if has_changed:
                self._snapshot = self._build_snapshot()
            self._fleet_snapshot = self._snapshot if is_large_fleet(loaded_run) else None
            return self._snapshot

    def _reset(self, loaded_run: LoadedRun) -> None:
        self._loaded_run, self._total_revision, self._snapshot = loaded_run, -1, NeighborhoodSnapshot()
        self._is_enabled = is_exchange_enabled(self.settings, loaded_run.run.settings)
        all_metadata = [vars(model.info) for model in loaded_run.run.sites.values()]
        all_metadata += loaded_run.builder.listed_sites.values()
        self._has_late_sites = any(metadata.get("latency_s") for metadata in all_metadata)
        self._revision_by_site: dict[str, int] = {}
        self._info_by_name: dict[str, SiteInfo] = {}
        self._live_sites: dict[str, SiteSeries] = {}
        self._complete_series = {}
        self._end_s_by_site: dict[str, int] = {}
        self._term_cache = TermCache()
        self._local_signals = IncrementalCohortSignals(self.settings.exchange_min_cohort, self._term_cache)

    def _update_live_sites(self, loaded_run: LoadedRun) -> bool:
        """Rebuild the series of the live sites that were written to, and return whether there was one."""
        revisions, has_changed = self._store.get_revisions(), False
        for name, model in loaded_run.run.sites.items():
            info, revision = self._info_by_name.get(name), revisions.get(name, 0)
            if revision == self._revision_by_site.get(name) or (info and info.latency_s):
                continue
            try:
                series = build_series_from_streams(name, self._store, loaded_run.builder, model.step_s)
            except ReadingsError:  # The site's own forecast reports the error.
                series = None
            self._revision_by_site[name], has_changed = revision, True
            self._live_sites.pop(name, None)
            self._complete_series.pop(name, None)
            self._end_s_by_site.pop(name, None)
            if series:
                self._info_by_name[name] = series.info
            if series and not series.info.latency_s:
                self._live_sites[name] = replace(series, weather={}, forecast_weather={}, meters=None, covariates={})
                if not (series.weather or series.forecast_weather or series.meters or series.covariates):
                    self._complete_series[name] = loaded_run, revision, series
                if series.end_index:
                    self._end_s_by_site[name] = series.raw_end_s
        return has_changed

    def _build_snapshot(self) -> NeighborhoodSnapshot:
        live_sites = tuple(series for _, series in sorted(self._live_sites.items()))
        provider, ends_s = None, set(self._end_s_by_site.values())
        if self._is_enabled:
            if self.participant_name:
                owned_sites = [series for series in live_sites if series.info.name in self._end_s_by_site]
                sites_by_owner, signals = {self.participant_name: owned_sites}, self._replica_signals
                ends_s |= {signal.end_slot * signal.interval_s for signal in signals}
            else:
                sites_by_owner = group_live_sites(live_sites)
                signals = self._local_signals.update_signals(sites_by_owner)
                if sites_by_owner and not signals and not self._has_warned:
                    self._has_warned = True
                    log.warning(
                        f"The neighbor exchange needs live sites of {self.settings.exchange_min_cohort} owners nearby; "
                        "until then each site is forecast alone, or with the live sites of its own owner."
                    )
            provider = SignalProvider(signals, sites_by_owner, self._term_cache.get_terms)
        return NeighborhoodSnapshot(
            provider, live_sites, tuple(sorted(ends_s)), self.participant_name, dict(self._info_by_name)
        )
