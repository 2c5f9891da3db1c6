"""Forecasts from the latest run, the stored readings and the neighbors' signals, cached until one of them changes."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar, cast

import polars as pl

from commonwatt.core.series import SiteSeries
from commonwatt.errors import ReadingsError, RefusedDeliveryError
from commonwatt.forecasting import build_forecast_table
from commonwatt.forecasting.batching import PREFETCH_SITE_COUNT, get_batch_order, prefetch_forecasts
from commonwatt.forecasting.neighbors.forecaster import NeighborForecaster
from commonwatt.forecasting.nowcasting import build_nowcast_table
from commonwatt.forecasting.origins import get_interval_index, make_origin_resolver
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.model.daily_fits import RefitRequiredError, postpone_refits
from commonwatt.readings.database.store import ReadingsStore
from commonwatt.server.exchange_status import Exchange, FederationState, read_exchange_status
from commonwatt.server.neighborhood import Neighborhood, NeighborhoodSnapshot, is_large_fleet
from commonwatt.server.refit_queue import AnySettings, RefitQueue
from commonwatt.server.run_loader import LoadedRun, RunLoader
from commonwatt.server.stream_conversion import build_series_from_streams
from commonwatt.settings.exchange import ExchangeSettings
from commonwatt.settings.forecast import ForecastSettings, NowcastSettings

log = logging.getLogger("commonwatt")

S = TypeVar("S", bound=AnySettings)

_MAX_CACHED_FORECASTERS = 2 * PREFETCH_SITE_COUNT
"""A site's cached forecasts remain when its forecaster is evicted."""
_MAX_CACHED_FORECASTS_PER_SITE = 8


class SiteVersion(NamedTuple):
    """Everything that a site's forecasts depend on."""

    loaded_run: LoadedRun
    store_revision: int
    neighborhood_serial: int | None
    """None if the site's forecasts do not depend on other sites."""
    refit_count: int
    """The number of postponed refits that have been completed."""

    @property
    def own(self) -> tuple[LoadedRun, int]:
        """The part that does not depend on other sites."""
        return self.loaded_run, self.store_revision


@dataclass
class _SiteCache:
    lock: threading.RLock = field(default_factory=threading.RLock)
    version: SiteVersion | None = None
    forecasts: dict[AnySettings, pl.DataFrame] = field(default_factory=dict)


class ForecastService:
    """Thread-safe. A forecast reflects every write that returned before the forecast was requested.

    A large fleet trades two things for latency. Its signals are those of the last `update_signals`, and a site uses its
    previous fits until `refit_next_site` reaches it.
    """

    def __init__(
        self,
        run_loader: RunLoader,
        store: ReadingsStore,
        neighborhood: Neighborhood | None = None,
        federation: FederationState | None = None,
    ) -> None:
        self.run_loader = run_loader
        self.store = store
        self.clock = store.clock
        run_loader.attach_store(store)
        self._neighborhood = neighborhood or Neighborhood(run_loader, store, ExchangeSettings.from_values())
        self._federation = federation
        self._lock = threading.Lock()
        self._site_caches: dict[str, _SiteCache] = defaultdict(_SiteCache)
        self._forecasters: dict[str, tuple[SiteVersion, SiteForecaster]] = {}
        self.refit_queue = RefitQueue()

    def forecast(self, site_name: str, settings: AnySettings, may_refit: bool = True) -> pl.DataFrame:
        """Return the site's forecast or its nowcast, depending on the type of `settings`.

        Unless `may_refit`, a large fleet raises `RefitRequiredError` for a site that has no previous fits.
        """
        settings, cache = self._resolve_now(settings), self._get_site_cache(site_name)
        with cache.lock:
            version, snapshot = self._get_version(site_name)
            if cache.version != version:
                cache.version, cache.forecasts = version, {}
            if settings in cache.forecasts:
                return cache.forecasts[settings]
            forecaster = self._get_cached_forecaster(site_name, version, snapshot)
            is_isolated = not forecaster.series.raw_end_index and not isinstance(forecaster, NeighborForecaster)
            if is_isolated and settings.origin is None:
                return self.forecast(site_name, settings.model_copy(update={"origin": "now"}), may_refit)
            try:
                with postpone_refits(is_large_fleet(version.loaded_run)) as postponement:
                    table = self._compute_table(forecaster, settings, snapshot)
            except RefitRequiredError:
                if not may_refit:
                    self.refit_queue.add(site_name, settings)
                    raise
                table = self._compute_table(forecaster.with_series(forecaster.series), settings, snapshot)
            if postponement.has_outdated_fit:
                self.refit_queue.add(site_name, settings)
            # A nowcast's default origin follows other sites even without signals.
            if isinstance(settings, ForecastSettings) or version.neighborhood_serial is not None:
                _put_lru_entry(cache.forecasts, settings, table, _MAX_CACHED_FORECASTS_PER_SITE)
            return table

    def prefetch_sites(self, site_names: Sequence[str], settings: ForecastSettings) -> Iterator[str]:
        """Yield `site_names` reordered, after forecasting them in batches. Call `forecast` on each as it is yielded."""
        models = self.run_loader.get_latest().run.sites
        site_names = sorted(
            site_names, key=lambda name: get_batch_order(models[name].info, models[name]) if name in models else ()
        )
        for start in range(0, len(site_names), PREFETCH_SITE_COUNT):
            if len(batch := site_names[start : start + PREFETCH_SITE_COUNT]) > 1:
                try:
                    self._prefetch_batch(batch, self._resolve_now(settings))
                except Exception:  # The site that caused it fails again in its own forecast, which reports it.
                    log.debug("Forecasting a batch of sites failed.", exc_info=True)
            yield from batch

    def refit_next_site(self) -> bool:
        """Compute the postponed fits of one site, and return whether there was one."""
        if (entry := self.refit_queue.get_next()) is None:
            return False
        site_name, all_settings = entry
        try:
            forecaster, snapshot = self.create_forecaster(site_name), self._neighborhood.get_snapshot()
            for settings in all_settings:
                with suppress(ReadingsError):
                    self._compute_table(forecaster, settings, snapshot)
        finally:
            self.refit_queue.complete(site_name)
        return True

    def get_live_ends_s(self) -> tuple[int, ...]:
        return self._neighborhood.get_snapshot().live_ends_s

    def update_signals(self) -> None:
        self._neighborhood.update_snapshot()

    def get_exchange_status(self) -> Exchange:
        return read_exchange_status(self._neighborhood, self._federation)

    def get_versions(self, site_names: Sequence[str] | None = None) -> dict[str, SiteVersion]:
        """Return the versions of those of `site_names` that the run has; by default, of all its sites."""
        loaded_run, revisions = self.run_loader.get_latest(), self.store.get_revisions(sites=site_names)
        snapshot, models = self._neighborhood.get_snapshot(), loaded_run.run.sites
        return {
            name: self._build_version(name, loaded_run, revisions.get(name, 0), snapshot)
            for name in (models if site_names is None else filter(models.__contains__, site_names))
        }

    def create_forecaster(self, site_name: str) -> SiteForecaster:
        """Return a forecaster with its signals for the caller's exclusive use: forecasters are not thread-safe."""
        with self._get_site_cache(site_name).lock:
            forecaster = self._get_cached_forecaster(site_name, *self._get_version(site_name))
        return forecaster.with_series(forecaster.series)

    def _resolve_now(self, settings: S) -> S:
        if settings.origin != "now":
            return settings
        # Steps are whole minutes, so one forecast serves the whole minute.
        return cast(S, settings.model_copy(update={"origin": datetime.fromtimestamp(self.clock() // 60 * 60, UTC)}))

    def _prefetch_batch(self, site_names: Sequence[str], settings: ForecastSettings) -> None:
        with ExitStack() as locks:
            sites, origins = [], []
            for name in site_names:
                cache = self._get_site_cache(name)
                if not cache.lock.acquire(blocking=False):  # Waiting for several locks could deadlock.
                    continue
                locks.callback(cache.lock.release)
                version, snapshot = self._get_version(name)
                if cache.version != version or settings not in cache.forecasts:
                    with suppress(ReadingsError):
                        site = self._get_cached_forecaster(name, version, snapshot)
                        origin_s = _resolve_origin_s(site.series, settings, snapshot)
                        origins.append(int(get_interval_index(site.series, origin_s)[0]))
                        sites.append(site.as_live().with_horizon(settings.required_horizon))
            for name in prefetch_forecasts(sites, origins, settings, is_large_fleet(self.run_loader.get_latest())):
                self.refit_queue.add(name, settings)

    def _compute_table(
        self, forecaster: SiteForecaster, settings: AnySettings, snapshot: NeighborhoodSnapshot
    ) -> pl.DataFrame:
        # As in `forecast`, a latency that overrides all sites' own leaves no live site on this machine.
        if settings.latency and not self._federation:
            forecaster = SiteForecaster(
                forecaster.model, forecaster.series, forecaster.settings, forecaster.member_runners
            )
        if isinstance(settings, ForecastSettings):
            return _compute_site_forecast(forecaster, settings, snapshot)
        return _compute_site_nowcast(forecaster, settings, snapshot)

    def _get_site_cache(self, site_name: str) -> _SiteCache:
        self.run_loader.get_latest().require_site(site_name)
        with self._lock:
            return self._site_caches[site_name]

    def _get_version(self, site_name: str) -> tuple[SiteVersion, NeighborhoodSnapshot]:
        loaded_run = self.run_loader.get_latest()
        loaded_run.require_site(site_name)
        revision, snapshot = self.store.get_revision(site_name), self._neighborhood.get_snapshot()
        return self._build_version(site_name, loaded_run, revision, snapshot), snapshot

    def _build_version(
        self, site_name: str, loaded_run: LoadedRun, revision: int, snapshot: NeighborhoodSnapshot
    ) -> SiteVersion:
        serial = snapshot.serial if snapshot.affects_site(site_name) else None
        return SiteVersion(loaded_run, revision, serial, self.refit_queue.count_refits(site_name))

    def _get_cached_forecaster(
        self, site_name: str, version: SiteVersion, snapshot: NeighborhoodSnapshot
    ) -> SiteForecaster:
        cached_version, forecaster = self._forecasters.get(site_name, (None, None))
        if forecaster is None or cached_version != version:
            run, builder = version.loaded_run.run, version.loaded_run.builder
            model = run.sites[site_name]
            if forecaster and cached_version and cached_version.own == version.own:
                series = forecaster.series
            else:
                known_series = self._neighborhood.find_series(site_name, *version.own)
                series = known_series or build_series_from_streams(site_name, self.store, builder, model.step_s)
            forecaster = SiteForecaster(model, series, run.settings, version.loaded_run.member_runners)
            if version.neighborhood_serial is not None:
                forecaster = snapshot.attach_signals(forecaster)
        with self._lock:
            _put_lru_entry(self._forecasters, site_name, (version, forecaster), _MAX_CACHED_FORECASTERS)
        return forecaster


def _resolve_origin_s(series: SiteSeries, settings: ForecastSettings, neighborhood: NeighborhoodSnapshot) -> int:
    """The default origin of a late site follows its live neighbors."""
    ends_s = neighborhood.live_ends_s if neighborhood.affects_site(series.info.name) else ()
    return make_origin_resolver([series], settings.origin, settings.latency, 0, ends_s)(series)


def _compute_site_forecast(
    forecaster: SiteForecaster, settings: ForecastSettings, neighborhood: NeighborhoodSnapshot
) -> pl.DataFrame:
    if settings.origin is None and neighborhood.affects_site(forecaster.series.info.name):
        origin_s = _resolve_origin_s(forecaster.series, settings, neighborhood)
        settings = settings.model_copy(update={"origin": datetime.fromtimestamp(origin_s, UTC)})
    try:
        return build_forecast_table([forecaster], settings)
    except RefusedDeliveryError:
        raise
    except ReadingsError:
        site_name = forecaster.series.info.name
        raise ReadingsError(f"Site {site_name!r} has no reading to forecast from; post some to /readings.") from None


def _compute_site_nowcast(
    forecaster: SiteForecaster, settings: NowcastSettings, neighborhood: NeighborhoodSnapshot
) -> pl.DataFrame:
    try:
        return build_nowcast_table([forecaster], settings, neighborhood.live_ends_s)
    except RefusedDeliveryError:
        raise
    except ReadingsError:
        raise ReadingsError(
            f"Site {forecaster.series.info.name!r} has no interval to estimate between its latest reading and the "
            "origin; ask for a later origin, such as origin=now."
        ) from None


def _put_lru_entry(cache: dict, key: object, value: object, max_size: int) -> None:
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > max_size:
        del cache[next(iter(cache))]
