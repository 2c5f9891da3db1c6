"""Forecasts of groups, and scenarios. They use forecasters of their own, so they never block a site's forecast."""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import polars as pl

from commonwatt.core.series import SiteInfo
from commonwatt.errors import ReadingsError, RefusedDeliveryError
from commonwatt.forecasting import build_forecast_table
from commonwatt.forecasting.scenarios import validate_scenario_count
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.server.run_loader import LoadedRun, UnknownSiteError
from commonwatt.server.service import ForecastService, SiteVersion
from commonwatt.settings.forecast import ForecastSettings

MAX_RESPONSE_SCENARIO_ROWS = 1_000_000
_MAX_CACHED_FORECASTS_PER_GROUP = 8


@dataclass
class _GroupCache:
    lock: threading.Lock = field(default_factory=threading.Lock)
    versions: Mapping[str, SiteVersion] = field(default_factory=dict)
    forecasts: dict[ForecastSettings, pl.DataFrame] = field(default_factory=dict)


class JointForecastService:
    """Thread-safe. A group's forecasts are cached until one of its sites changes. Scenarios are too large to cache."""

    def __init__(self, service: ForecastService) -> None:
        self._service = service
        self._lock = threading.Lock()
        self._group_caches: dict[str, _GroupCache] = defaultdict(_GroupCache)
        self._groups: tuple[LoadedRun | None, dict[str, list[SiteInfo]]] = None, {}

    def list_groups(self) -> dict[str, list[SiteInfo]]:
        """Return the sites of each group, sorted by group name. The result must not be modified."""
        loaded_run, (listed_run, groups) = self._service.run_loader.get_latest(), self._groups
        if loaded_run is listed_run:
            return groups
        sites_by_group = defaultdict(list)
        for name, model in sorted(loaded_run.run.sites.items()):
            metadata = loaded_run.builder.resolve_site_metadata(name)
            if group := metadata.get("group"):
                sites_by_group[group].append(replace(SiteInfo(**metadata), kind=metadata.get("kind", model.info.kind)))
        groups = dict(sorted(sites_by_group.items()))
        self._groups = loaded_run, groups
        return groups

    def forecast_group(self, group: str, settings: ForecastSettings) -> pl.DataFrame:
        """Return the forecast or the scenarios of the total of `group`."""
        if not (site_names := [info.name for info in self.list_groups().get(group, ())]):
            raise UnknownSiteError(f"No site has the group {group!r}; GET /groups lists those that exist.")
        settings = self._resolve_now(settings).model_copy(update={"groups": True})
        self._validate_size(site_names, settings)
        with self._lock:
            cache = self._group_caches[group]
        with cache.lock:
            versions = self._service.get_versions(site_names)
            if cache.versions != versions:
                cache.versions, cache.forecasts = versions, {}
            if (table := cache.forecasts.get(settings)) is None:
                table = self._compute_table(versions, settings, f"Group {group!r} has a site with")
                if not settings.scenarios:
                    newest_items = list(cache.forecasts.items())[1 - _MAX_CACHED_FORECASTS_PER_GROUP :]
                    cache.forecasts = dict(newest_items) | {settings: table}
            return table

    def sample_site_scenarios(self, site_name: str, settings: ForecastSettings) -> pl.DataFrame:
        self._service.run_loader.get_latest().require_site(site_name)
        self._validate_size([site_name], settings)
        versions = self._service.get_versions([site_name])
        return self._compute_table(versions, self._resolve_now(settings), f"Site {site_name!r} has")

    def sample_all_scenarios(self, settings: ForecastSettings) -> list[pl.DataFrame]:
        """Return the scenarios of each site that has a forecast."""
        versions, settings, tables = self._service.get_versions(), self._resolve_now(settings), []
        self._validate_size(list(versions), settings)
        for name, version in sorted(versions.items()):
            with suppress(ReadingsError):
                tables.append(self._compute_table({name: version}, settings, f"Site {name!r} has"))
        return tables

    def _resolve_now(self, settings: ForecastSettings) -> ForecastSettings:
        if settings.origin != "now":
            return settings
        return settings.model_copy(update={"origin": datetime.fromtimestamp(self._service.clock() // 60 * 60, UTC)})

    def _validate_size(self, site_names: Sequence[str], settings: ForecastSettings) -> None:
        run = self._service.run_loader.get_latest().run
        step_s_by_site = {name: run.sites[name].step_s for name in site_names if name in run.sites}
        grids = [(step_s, run.settings.count_horizon_steps(step_s, name)) for name, step_s in step_s_by_site.items()]
        # A group's step is at least the longest of its sites'.
        validate_scenario_count(settings, sorted(grids)[-1:] if settings.groups else grids, MAX_RESPONSE_SCENARIO_ROWS)

    def _compute_table(
        self, versions: Mapping[str, SiteVersion], settings: ForecastSettings, error_subject: str
    ) -> pl.DataFrame:
        """Return the output of `forecast` for the sites in `versions`, without loads that have no readings."""
        sites = [self._service.create_forecaster(name) for name in versions]
        kinds = {site.series.info.kind for site in sites}
        sites = [site for site in sites if site.series.raw_end_index or site.series.info.kind == "pv"]
        no_readings_error = ReadingsError(f"{error_subject} no reading to forecast from; post some to /readings.")
        if kinds != {site.series.info.kind for site in sites}:  # Without any load, net load would turn into PV.
            raise no_readings_error
        # A latency that overrides all sites' own leaves no live site on this machine.
        if settings.latency and self._service.get_exchange_status().mode != "federation":
            sites = [SiteForecaster(site.model, site.series, site.settings, site.member_runners) for site in sites]
        has_neighbors = any(version.neighborhood_serial is not None for version in versions.values())
        live_ends_s = self._service.get_live_ends_s() if has_neighbors else ()
        try:
            return build_forecast_table(sites, settings, neighbor_ends_s=live_ends_s)
        except RefusedDeliveryError:
            raise
        except ReadingsError:
            if all(site.series.raw_end_index for site in sites):
                raise
            raise no_readings_error from None
