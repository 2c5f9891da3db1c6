"""A background thread that precomputes each site's forecast and drift, so that the dashboard and metrics never wait."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.parallel import run_background_loops
from commonwatt.core.series import SiteInfo
from commonwatt.errors import CommonwattError
from commonwatt.forecasting.neighbors.forecaster import NeighborForecaster
from commonwatt.forecasting.validation.findings import SiteFindings
from commonwatt.model.daily_fits import RefitRequiredError
from commonwatt.reporting.readings_summary import ReadingsSummary, summarize_readings
from commonwatt.server.drift import DriftMetrics, measure_drift
from commonwatt.server.gain_monitor import GainInputs, GainMonitor
from commonwatt.server.neighborhood import is_large_fleet
from commonwatt.server.routine.archive import ForecastArchive
from commonwatt.server.run_loader import LoadedRun
from commonwatt.server.service import ForecastService, SiteVersion
from commonwatt.server.shortfall_monitor import ShortfallMonitor
from commonwatt.settings.forecast import ForecastSettings

log = logging.getLogger("commonwatt")

_POLL_INTERVAL_S = 1.0
_MAX_WRITE_PAUSE_POLLS = 30
_IDLE_SCAN_INTERVAL_PER_SITE_S = 0.001
"""Without a write, only signals and expiry make a site stale, so a large fleet is scanned less often."""
_MONITOR_PAUSE_FACTOR_PER_SITE = 0.01
_MAX_MONITOR_PAUSE_FACTOR = 9
"""The monitors pause for a multiple of their duration, so that in a large fleet they take a tenth of the time."""
_DRIFT_INTERVAL_S = 3600
_DEFAULT_SETTINGS = ForecastSettings.from_values()
_PLOTTED_DAYS = 2
_COLD_START_TTL_S = 900
"""The forecast of a site without readings starts at the current time, so it expires after this long."""


@dataclass(frozen=True)
class SiteForecastStatus:
    info: SiteInfo
    step_s: int
    forecast: pl.DataFrame | None = None
    error_message: str | None = None
    """The reason why `forecast` is None."""
    read_until_s: int | None = None
    """The end of the latest usable reading."""
    recent_time_s: Ints = field(default_factory=lambda: np.empty(0, int))
    recent_power_kw: Floats = field(default_factory=lambda: np.empty(0))
    drift: DriftMetrics | None = None
    findings: dict[str, SiteFindings] = field(default_factory=dict)
    """The outcome of validation at the end of the readings, by site name; empty without a finding or a forecast."""
    has_signals: bool = False
    readings: ReadingsSummary | None = None


class _CacheEntry(NamedTuple):
    version: SiteVersion
    expiry_s: float
    """On the service's clock."""
    status: SiteForecastStatus
    drift_key: tuple = ()
    """The drift is measured again only when this changes."""


class ForecastRefresher:
    def __init__(self, service: ForecastService) -> None:
        self.service = service
        self.gain_monitor = GainMonitor(service)
        self.shortfall_monitor = ShortfallMonitor(service)
        self._archive = ForecastArchive(service.store)
        self._cache: dict[str, _CacheEntry] = {}
        self._deferred_versions: dict[str, SiteVersion] = {}
        """The sites that keep their last status until they have been refitted, which changes their version."""

    def get_statuses(self) -> list[SiteForecastStatus]:
        """Return the last computed status of each site in the run, sorted by name."""
        return [
            self._cache[name].status
            if name in self._cache
            else SiteForecastStatus(model.info, model.step_s, error_message="Starting.")
            for name, model in sorted(self.service.run_loader.get_latest().run.sites.items())
        ]

    def find_stale_sites(self) -> dict[str, SiteVersion]:
        """Return the current version of each site whose status is missing, expired, or of an earlier version."""
        stale_sites, now_s = {}, self.service.clock()
        for name, version in self.service.get_versions().items():
            entry = self._cache.get(name)
            if entry is None or entry.version != version or entry.expiry_s < now_s:
                stale_sites[name] = version
        return stale_sites

    def run_in_background(self) -> AbstractContextManager[None]:
        return run_background_loops({"forecast-refresher": self._run_refresh_loop, "refitter": self._run_refit_loop})

    def refresh_stale_sites(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        self.service.update_signals()
        versions = self.find_stale_sites()
        names = [name for name, version in versions.items() if self._deferred_versions.get(name) != version]
        for name in self.service.prefetch_sites(names, _DEFAULT_SETTINGS):
            if should_stop():
                return
            self._deferred_versions.pop(name, None)
            try:
                self._cache[name] = self._compute_entry(name, versions[name])
            except RefitRequiredError:
                self._deferred_versions[name] = versions[name]

    def refresh_next_gain(self) -> None:
        self.gain_monitor.refresh_next_site(
            GainInputs(status.info.name, status.read_until_s or 0, status.has_signals) for status in self.get_statuses()
        )

    def _run_refresh_loop(self, stop_event: threading.Event) -> None:
        scanned_version: tuple[LoadedRun, int] | None = None
        next_scan_s = next_monitoring_s = 0.0
        while not stop_event.is_set():
            try:
                loaded_run = self.service.run_loader.get_latest()
                if is_large_fleet(loaded_run) and scanned_version:
                    self._wait_for_write_pause(scanned_version[1], stop_event)
                version, site_count = (loaded_run, self.service.store.get_total_revision()), len(loaded_run.run.sites)
                if version != scanned_version or time.monotonic() >= next_scan_s:
                    self.refresh_stale_sites(stop_event.is_set)
                    scanned_version = version
                    next_scan_s = time.monotonic() + _IDLE_SCAN_INTERVAL_PER_SITE_S * site_count
                is_idle = not stop_event.is_set() and not len(self.service.refit_queue)
                if is_idle and (start_s := time.monotonic()) >= next_monitoring_s:
                    self.shortfall_monitor.refresh_next_sets()
                    self.refresh_next_gain()
                    pause_factor = min(_MONITOR_PAUSE_FACTOR_PER_SITE * site_count, _MAX_MONITOR_PAUSE_FACTOR)
                    next_monitoring_s = time.monotonic() + pause_factor * (time.monotonic() - start_s)
            except CommonwattError as error:
                log.warning(error)
            stop_event.wait(_POLL_INTERVAL_S)

    def _wait_for_write_pause(self, revision: int, stop_event: threading.Event) -> None:
        """Return once no write has followed `revision`, or the previous poll.

        A refresh that starts during a series of posts has to be repeated for all sites when the signals change.
        """
        for _ in range(_MAX_WRITE_PAUSE_POLLS):
            previous_revision, revision = revision, self.service.store.get_total_revision()
            if revision == previous_revision or stop_event.wait(_POLL_INTERVAL_S):
                return

    def _run_refit_loop(self, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            try:
                if not self.service.refit_next_site():
                    stop_event.wait(_POLL_INTERVAL_S)
            except Exception:  # A failure at one site must not stop the other sites' refits.
                log.exception("A refit failed.")

    def _compute_entry(self, site_name: str, version: SiteVersion) -> _CacheEntry:
        model = version.loaded_run.run.sites[site_name]
        drift_key: tuple = ()
        try:
            status, drift_key = self._compute_status(site_name, version)
        except CommonwattError as error:
            status = SiteForecastStatus(model.info, model.step_s, error_message=str(error))
        except RefitRequiredError:
            raise
        except Exception:  # A failure at one site must not stop the other sites' forecasts.
            log.exception(f"Forecasting site {site_name!r} failed.")
            error_message = "Forecasting failed; see the service's log."
            status = SiteForecastStatus(model.info, model.step_s, error_message=error_message)
        expiry_s = math.inf if status.read_until_s else self.service.clock() + _COLD_START_TTL_S
        return _CacheEntry(version, expiry_s, status, drift_key)

    def _compute_status(self, site_name: str, version: SiteVersion) -> tuple[SiteForecastStatus, tuple]:
        """Return the status and its drift key."""
        table = self.service.forecast(site_name, _DEFAULT_SETTINGS, may_refit=False)
        forecaster, previous = self.service.create_forecaster(site_name), self._cache.get(site_name)
        series, has_signals = forecaster.series, isinstance(forecaster, NeighborForecaster)
        if previous and previous.status.read_until_s and previous.version.own == version.own:
            # A neighbor's reading changes only the forecast.
            return replace(previous.status, forecast=table, has_signals=has_signals), previous.drift_key
        read_until_s = series.start_s + series.end_index * series.step_s if series.end_index else None
        times_s = (read_until_s or 0, self.service.clock())
        drift_key = (forecaster.model.trained_until_s, *(time_s // _DRIFT_INTERVAL_S for time_s in times_s))
        if previous and previous.drift_key == drift_key:
            drift = previous.status.drift
        else:
            drift = measure_drift(self._archive, series, forecaster.model, forecaster.horizon)
        plotted_steps = _PLOTTED_DAYS * DAY_S // series.step_s
        recent_indices = np.arange(max(series.raw_end_index - plotted_steps, 0), series.raw_end_index)
        # Validation has already run for `table`, and is repeated only for the details of a finding.
        has_findings = series.raw_end_index and (table["status"] != "ok").any()
        status = SiteForecastStatus(
            series.info,
            series.step_s,
            table,
            read_until_s=read_until_s,
            recent_time_s=series.get_times_s(recent_indices),
            recent_power_kw=series.power_kw[recent_indices],
            drift=drift,
            findings=forecaster.collect_findings(series.raw_end_index) if has_findings else {},
            has_signals=has_signals,
            readings=summarize_readings(series),
        )
        return status, drift_key
