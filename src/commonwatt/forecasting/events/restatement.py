"""Forecasts from a restated history.

What is known about events changes only at a few origins, so a site's history has few *versions*. Each version is an
ordinary series with its own forecaster, which validates, calibrates and corrects as for any other series.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.copying import replace_fields
from commonwatt.core.series import SiteSeries
from commonwatt.features.dropouts import replace_readings
from commonwatt.forecasting.covariates.restatement import CovariateRestatement
from commonwatt.forecasting.output_limits import clip_to_output_limits
from commonwatt.forecasting.validation.delivery import ForecastRequest
from commonwatt.forecasting.validation.findings import SiteFindings
from commonwatt.forecasting.validation.status import Status

if TYPE_CHECKING:
    from commonwatt.forecasting.site_forecaster import SiteForecaster


class Restatement(Protocol):
    """Every `request` but that of `select_versions` has only origins of `version`."""

    includes_level_changes: bool
    """False if the forecaster of a version must still detect level changes."""

    def select_versions(self, request: ForecastRequest) -> Ints:
        """Return the version of each origin."""

    def build_series(self, version: int) -> SiteSeries: ...

    def adjust_forecasts(
        self, version: int, forecasts_kw: Floats, request: ForecastRequest, levels: Sequence[float]
    ) -> Floats:
        """Convert `forecasts_kw` [origin, lead, (mean, *levels)] of the restated series to those of the site."""

    def adjust_status(self, version: int, flags: Ints, request: ForecastRequest) -> Ints: ...

    def adjust_findings(self, version: int, findings: SiteFindings, request: ForecastRequest) -> SiteFindings: ...


class RestatedForecasts:
    """Dispatches the origins of a forecaster, passed as `site`, to the forecasters of their versions."""

    def __init__(self, restatement: Restatement) -> None:
        self._restatement = restatement
        self._forecasters: dict[tuple[type, int], SiteForecaster] = {}
        self._last_status: tuple[ForecastRequest | None, Ints] = None, np.empty(0, int)

    def predict(
        self, site: "SiteForecaster", origins: Ints, latency_steps: int | None, levels: Sequence[float]
    ) -> Floats:
        forecasts_kw = np.empty((len(origins), site.horizon, 1 + len(levels)), np.float32)
        for version, rows, forecaster, request in self._iter_versions(site, origins, latency_steps):
            restated_kw = forecaster.predict(origins[rows], latency_steps, levels)
            forecasts_kw[rows] = self._restatement.adjust_forecasts(version, restated_kw, request, levels)
        return forecasts_kw

    def compute_status(self, site: "SiteForecaster", origins: Ints, latency_steps: int | None) -> Ints:
        site_request = site.build_request(origins, latency_steps)
        if site_request is self._last_status[0]:
            return self._last_status[1].copy()
        flags = site.delivery.compute_status(site_request)
        for version, rows, forecaster, request in self._iter_versions(site, origins, latency_steps):
            # Readings that a restatement masks have been delivered, so they are not stale.
            is_reportable = flags[rows] | ~flags.dtype.type(Status.STALE)
            restated_flags = forecaster.compute_status(origins[rows], latency_steps) & is_reportable
            flags[rows] = self._restatement.adjust_status(version, restated_flags, request)
        if len(origins) == 1:
            self._last_status = site_request, flags.copy()
        return flags

    def collect_findings(self, site: "SiteForecaster", origin: int, latency_steps: int | None) -> SiteFindings:
        origins = np.array([origin])
        ((version, _, forecaster, request),) = self._iter_versions(site, origins, latency_steps)
        if (delivered := site.delivery.summarize(request)).refusal:
            return delivered
        (findings,) = forecaster.collect_findings(origin, latency_steps).values()
        status = Status(int(np.bitwise_or.reduce(self.compute_status(site, origins, latency_steps), axis=None)))
        return self._restatement.adjust_findings(version, replace_fields(findings, status=status), request)

    def get_forecaster(self, site: "SiteForecaster", origin: int, latency_steps: int | None) -> "SiteForecaster":
        """Return the forecaster of the version at `origin`."""
        return next(self._iter_versions(site, np.array([origin]), latency_steps))[2]

    def select_forecaster(
        self, site: "SiteForecaster", origin: int, levels: Sequence[float]
    ) -> tuple["SiteForecaster", Callable[[Floats], Floats]]:
        """Return the forecaster of the version at `origin`, and the function that converts its forecast."""
        ((version, _, forecaster, request),) = self._iter_versions(site, np.array([origin]), 0)
        return forecaster, lambda kw: self._restatement.adjust_forecasts(version, kw, request, levels)

    def _iter_versions(
        self, site: "SiteForecaster", origins: Ints, latency_steps: int | None
    ) -> Iterator[tuple[int, Ints | slice, "SiteForecaster", ForecastRequest]]:
        request = site.build_request(origins, latency_steps)
        versions = self._restatement.select_versions(request)
        for version in sorted(set(versions.tolist())):
            # Shallow copies of `site` share this object, with or without the neighbors' signals.
            if (key := (type(site), version)) not in self._forecasters:
                self._forecasters[key] = site.with_series(self._restatement.build_series(version))
                self._forecasters[key].memo = site.memo and site.memo.restated
                self._forecasters[key].detects_level_changes = not self._restatement.includes_level_changes
            forecaster = self._forecasters[key]
            forecaster.horizon, forecaster.issue_delay_steps = site.horizon, site.issue_delay_steps
            forecaster.member_runners, forecaster.covariate_stage = site.member_runners, site.covariate_stage
            forecaster.corrects_after_gaps = site.corrects_after_gaps
            if isinstance(self._restatement, CovariateRestatement):
                forecaster.covariate_stage = self._restatement
            if len(origins) == 1:
                yield version, slice(None), forecaster, request
            else:
                rows = (versions == version).nonzero()[0]
                yield version, rows, forecaster, site.build_request(origins[rows], latency_steps)


def apply_conversions(
    conversions: Sequence[Callable[[Floats], Floats]], forecasts_kw: Floats, limits: dict[str, Floats]
) -> tuple[Floats, dict[str, Floats]]:
    """Return the converted `forecasts_kw` [1, lead, column], and the output `limits` extended to include them."""
    forecasts_kw = clip_to_output_limits(forecasts_kw, limits)
    for convert in conversions:
        forecasts_kw = convert(forecasts_kw)
    if "ceiling_kw" in limits:
        return forecasts_kw, {"ceiling_kw": np.maximum(limits["ceiling_kw"], forecasts_kw.max(-1))}
    return forecasts_kw, {"floor_kw": np.minimum(limits["floor_kw"], forecasts_kw.min())}


def transform_readings(series: SiteSeries, transform: Callable[[Floats], Floats]) -> SiteSeries:
    """Return `series` with `transform` applied to its readings and its rejected ones. A NaN result deletes one."""
    transformed = replace_readings(series, transform(series.power_kw).astype(np.float32))
    rejected_kw = None if series.rejected_kw is None else transform(series.rejected_kw).astype(np.float32)
    if (faults := series.faults) is not None and np.count_nonzero(faults):
        faults = faults * ~np.isnan(transform(np.zeros(len(faults), np.float32)))
    return replace_fields(transformed, rejected_kw=rejected_kw, faults=faults, events=())
