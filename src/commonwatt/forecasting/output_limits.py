"""Physical limits on forecasts: a ceiling for PV and a floor for load, shared by NumPy and the exported JAX path."""

from collections.abc import Mapping

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.features import rolling
from commonwatt.forecasting.night_mask import compute_night_mask

_BACKFEED_WINDOW_DAYS = 260
"""Must not exceed `networks.MAX_HISTORY_DAYS`, the history that a forecast may depend on."""
_PEAK_WINDOW_DAYS = 28


def compute_output_limits(series: SiteSeries, anchors: Ints, origins: Ints, horizon: int) -> dict[str, Floats]:
    """Return `ceiling_kw` [origin, lead] for PV, or `floor_kw` [origin, 1] for load. The keys are ONNX input names."""
    if series.info.kind == "pv":
        return {"ceiling_kw": compute_pv_ceiling_kw(series, anchors, origins, horizon)}
    return {"floor_kw": _compute_load_floor_kw(series, anchors)[:, None]}


def clip_to_output_limits(forecasts_kw: Floats, limits: Mapping[str, Floats]) -> Floats:
    """Clip `forecasts_kw` [..., lead, column] to `limits` from `compute_output_limits`. Accepts NumPy and JAX."""
    if "ceiling_kw" in limits:
        return forecasts_kw.clip(0, limits["ceiling_kw"][..., None])
    return forecasts_kw.__array_namespace__().maximum(forecasts_kw, limits["floor_kw"][..., None])


def compute_pv_ceiling_kw(series: SiteSeries, anchors: Ints, origins: Ints, horizon: int) -> Floats:
    """Return the maximum PV output [origin, lead].

    It is 0 at night. By day it is `ac_limit_kw`, or else the larger of `capacity_kw` and the recent peak.
    """
    info = series.info
    window_steps = _PEAK_WINDOW_DAYS * (DAY_S // series.step_s)
    start_index = max(int(anchors.min()) + 1 - window_steps, 0)
    rolling_peak_kw = rolling.compute_max(series.power_kw[start_index : anchors.max() + 1], window_steps)
    peak_kw = np.append(rolling_peak_kw, np.float32(0))[anchors - start_index, None]  # An anchor of -1 reads 0.
    daytime_limit_kw = info.ac_limit_kw or np.maximum(info.capacity_kw or np.inf, peak_kw)
    is_night = compute_night_mask(series, anchors, origins[:, None] + np.arange(horizon), peak_kw)
    return np.where(is_night, 0, daytime_limit_kw).astype(np.float32)


def _compute_load_floor_kw(series: SiteSeries, anchors: Ints) -> Floats:
    """Return the minimum load [origin]: 0, or unbounded if the site has a back-feed limit or recent back-feed."""
    backfeed_indices = (series.power_kw < 0).nonzero()[0]
    if not len(backfeed_indices) and series.info.backfeed_limit_kw is None:
        return np.zeros(len(anchors), np.float32)
    window_starts = anchors - _BACKFEED_WINDOW_DAYS * DAY_S // series.step_s
    count_at_anchor = np.searchsorted(backfeed_indices, anchors, "right")
    count_at_window_start = np.searchsorted(backfeed_indices, window_starts, "right")
    can_backfeed = (count_at_anchor > count_at_window_start) | (series.info.backfeed_limit_kw is not None)
    return np.where(can_backfeed, np.finfo(np.float32).min, np.float32(0))
