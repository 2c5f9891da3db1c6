"""Drift monitoring: the errors of the archived forecasts of a site's latest `DRIFT_WINDOW_DAYS` days of readings."""

from dataclasses import dataclass

import numpy as np

from commonwatt.core import metrics
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.lookback import get_actual_kw
from commonwatt.server.routine.archive import ForecastArchive
from commonwatt.site.site_model import SiteModel

DRIFT_WINDOW_DAYS = 7
_ALERT_ERROR_RATIO = 1.5
_ALERT_COVERAGE = 0.65
_MIN_ALERT_SCORED = 24
"""The first forecast or two of a new service would often raise an alert by chance."""
_MAX_SCORED_FORECASTS = 200


@dataclass(frozen=True)
class DriftMetrics:
    """Each field is exported as the Prometheus gauge `commonwatt_drift_<field>`."""

    scored: int
    """The number of scored (origin, lead) pairs."""
    rmse_kw: float
    bias_kw: float
    """Positive if the forecasts were too high."""
    error_ratio: float | None
    """The RMSE up to one horizon after the latest reading, divided by the validation RMSE; None without either."""
    coverage: float | None
    """The fraction of readings between q10 and q90 where those differ, which excludes PV at night."""
    relative_error: float | None = None
    """The mean absolute error over the mean magnitude of the readings, for the dashboard; it is not a gauge."""

    @property
    def is_alerting(self) -> bool:
        has_high_error = self.error_ratio is not None and self.error_ratio > _ALERT_ERROR_RATIO
        has_low_coverage = self.coverage is not None and self.coverage < _ALERT_COVERAGE
        return (has_high_error or has_low_coverage) and self.scored >= _MIN_ALERT_SCORED


def measure_drift(archive: ForecastArchive, series: SiteSeries, model: SiteModel, horizon: int) -> DriftMetrics | None:
    """Score the regular forecasts of the drift window, or else its day-ahead ones; None if no reading matches any."""
    name, end_s = series.info.name, series.start_s + series.end_index * series.step_s
    start_s = end_s - DRIFT_WINDOW_DAYS * DAY_S
    regular_forecasts = archive.decode_scorable(name, "regular", start_s, end_s, _MAX_SCORED_FORECASTS)
    forecasts = regular_forecasts or archive.decode_scorable(name, "day-ahead", start_s, end_s, _MAX_SCORED_FORECASTS)
    if not forecasts:
        return None
    time_s, mean_kw, q10_kw, q90_kw, data_age_h = (  # Each has shape [pair].
        np.concatenate([forecast[column] for forecast in forecasts])
        for column in ("timestamp", "forecast_kw", "q10_kw", "q90_kw", "data_age_h")
    )
    actual_kw = get_actual_kw(series, (time_s - series.start_s) // series.step_s, 1)[:, 0]
    is_observed = ~np.isnan(actual_kw)
    if not is_observed.any():
        return None
    # Validation has no leads beyond the horizon, so those must not count against it.
    offsets = np.concatenate([np.arange(len(forecast["timestamp"])) for forecast in forecasts])
    is_comparable = is_observed & (offsets + np.round(data_age_h * 3600 / series.step_s) < horizon)
    error_ratio = None
    if regular_forecasts and is_comparable.any() and (validation_rmse_kw := model.scores.get("rmse_kw")):
        error_ratio = metrics.compute_rmse(mean_kw[is_comparable], actual_kw[is_comparable]) / validation_rmse_kw
    has_width = is_observed & (q10_kw < q90_kw)
    coverage = metrics.compute_coverage(q10_kw[has_width], q90_kw[has_width], actual_kw[has_width])
    mean_kw, actual_kw = mean_kw[is_observed], actual_kw[is_observed]
    return DriftMetrics(
        scored=len(actual_kw),
        rmse_kw=metrics.compute_rmse(mean_kw, actual_kw),
        bias_kw=metrics.compute_bias(mean_kw, actual_kw),
        error_ratio=error_ratio,
        coverage=coverage if has_width.any() else None,
        relative_error=metrics.compute_relative_error(mean_kw, actual_kw) if actual_kw.any() else None,
    )
