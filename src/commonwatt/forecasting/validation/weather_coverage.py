"""Detection of targets that lack a weather forecast although the site normally has one."""

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.features.daily_statistics import WINDOW_DAYS
from commonwatt.forecasting.output_limits import compute_pv_ceiling_kw
from commonwatt.site.site_model import SiteModel

_RELEVANT_VARIABLES = {"load": ("temperature_c", "ghi_wm2"), "pv": ("ghi_wm2",)}
_INTERRUPTED_WIDENING = 0.3
_ABSENT_WIDENING = 0.1
"""If the history lacks the forecast too, the calibration already accounts for most of the loss."""


def compute_weather_widening(
    model: SiteModel, series: SiteSeries, anchors: Ints, issue_indices: Ints, targets: Ints
) -> Floats | None:
    """Return the fraction [origin, lead] by which to widen the prediction interval; None if the weather is covered."""
    trained_names = model.statistics.forecast_weather_names if model.statistics else ()
    if not trained_names and not series.forecast_weather:
        return None
    widening = np.zeros(targets.shape, np.float32)
    for name in _RELEVANT_VARIABLES[series.info.kind]:
        absent_widening = _ABSENT_WIDENING * (name in trained_names)
        if (forecast := series.forecast_weather.get(name)) is None:
            widening = np.maximum(widening, absent_widening) if absent_widening else widening
            continue
        is_missing = np.isnan(forecast.get_latest_available(targets, series.get_times_s(issue_indices)[:, None]))
        if not is_missing.any():
            continue
        window_steps = WINDOW_DAYS * DAY_S // series.step_s
        past = np.arange(max(issue_indices.min() - window_steps, 0), min(issue_indices.max(), len(series.power_kw)))
        covered = past[~np.isnan(forecast.get_latest_available(past, series.get_times_s(past + 1)))]
        was_covered = np.searchsorted(covered, issue_indices) > np.searchsorted(covered, issue_indices - window_steps)
        by_origin = np.where(was_covered | ~is_missing.all(1), _INTERRUPTED_WIDENING, absent_widening)
        widening = np.maximum(widening, is_missing * by_origin[:, None])
    if not widening.any():
        return None
    if series.info.kind == "pv":  # No weather changes the forecast at night.
        widening *= compute_pv_ceiling_kw(series, anchors, targets[:, 0], targets.shape[1]) > 0
    return widening
