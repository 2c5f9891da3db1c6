"""Causal imputation of missing readings from the same time of day on earlier days."""

import numpy as np

from commonwatt.core.array_operations import replace_nan_with_zero
from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteInfo
from commonwatt.core.time_zones import get_utc_offsets_s

_MAX_FILL_S = 3 * 3600
_MAX_NIGHT_S = 20 * 3600
_DUSK_PEAK_FRACTION = 0.3
_DAYLIGHT_PEAK_FRACTION = 0.01
_LAG_DAYS = np.array([1, 2, 3, 4, 5, 6, 7, 14, 21, 28])
_LAG_WEIGHTS = np.array([4, 2, 1, 1, 1, 1, 3, 1, 0.5, 0.5], np.float32)
_RESIDUAL_DECAY_S = 2 * 3600


def estimate_missing_values(
    power_kw: Floats, start_s: int, step_s: int, info: SiteInfo, max_age_s: int
) -> tuple[Ints, Floats]:
    """Return the indices of the missing values at most `max_age_s` after a reading, and their estimates in kW.

    An estimate is the seasonal mean plus, for load, the exponentially decayed residual of the last reading. Where
    there is no seasonal mean, it is the last reading.
    """
    missing_indices, last_indices = _find_gaps(power_kw, step_s, max_age_s)
    if not len(missing_indices):
        return missing_indices, power_kw[missing_indices]
    # The readings before the gaps get their seasonal mean in the same call, which is quicker.
    is_gap_start = missing_indices == last_indices + 1
    pre_gap_indices, gap_numbers = last_indices[is_gap_start], is_gap_start.cumsum() - 1
    means_kw = _compute_seasonal_mean(power_kw, np.append(missing_indices, pre_gap_indices), start_s, step_s, info)
    estimates_kw = means_kw[: len(missing_indices)]
    if info.kind == "load":
        residuals_kw = replace_nan_with_zero(power_kw[pre_gap_indices] - means_kw[len(missing_indices) :])  # [gap]
        decay = np.exp((last_indices - missing_indices) * step_s / _RESIDUAL_DECAY_S)
        estimates_kw = estimates_kw + residuals_kw[gap_numbers] * decay
    return missing_indices, np.where(np.isnan(estimates_kw), power_kw[last_indices], estimates_kw)


def fill_gaps(power_kw: Floats, start_s: int, step_s: int, info: SiteInfo) -> Floats:
    """Return a copy of `power_kw` with the first `_MAX_FILL_S` of each gap imputed, and unlogged PV nights zeroed."""
    filled_kw = power_kw.copy()
    if np.count_nonzero(np.isnan(power_kw)):
        indices, estimates_kw = estimate_missing_values(power_kw, start_s, step_s, info, _MAX_FILL_S)
        filled_kw[indices] = estimates_kw
        if info.kind == "pv":
            filled_kw[_find_night_gaps(power_kw, start_s, step_s, info)] = 0
    return filled_kw


def _find_night_gaps(power_kw: Floats, start_s: int, step_s: int, info: SiteInfo) -> Ints:
    """Return the missing indices that follow a low reading, at times of day when earlier output was near zero."""
    missing_indices, last_indices = _find_gaps(power_kw, step_s, _MAX_NIGHT_S)
    if not len(missing_indices):
        return missing_indices
    peak_kw = np.fmax.accumulate(power_kw)[last_indices]
    seasonal_mean_kw = _compute_seasonal_mean(power_kw, missing_indices, start_s, step_s, info)
    is_daylight = seasonal_mean_kw > _DAYLIGHT_PEAK_FRACTION * peak_kw
    follows_dusk = power_kw[last_indices] <= _DUSK_PEAK_FRACTION * peak_kw
    return missing_indices[follows_dusk & ~is_daylight]


def _find_gaps(power_kw: Floats, step_s: int, max_age_s: int) -> tuple[Ints, Ints]:
    """Return the missing indices at most `max_age_s` after a reading, and for each the index of the last reading."""
    missing_indices = np.flatnonzero(np.isnan(power_kw))
    is_gap_start = missing_indices - np.append(-2, missing_indices[:-1]) > 1
    last_indices = np.maximum.accumulate(np.where(is_gap_start, missing_indices, 0)) - 1
    is_recent = (last_indices >= 0) & ((missing_indices - last_indices) * step_s <= max_age_s)
    return missing_indices[is_recent], last_indices[is_recent]


def _compute_seasonal_mean(power_kw: Floats, indices: Ints, start_s: int, step_s: int, info: SiteInfo) -> Floats:
    """Return the weighted mean of the readings `_LAG_DAYS` before each of `indices`; NaN if there are none."""
    lag_indices = indices - _LAG_DAYS[:, None] * (DAY_S // step_s)  # [lag, index]
    if info.kind == "load":  # Load follows local time across clock transitions; PV does not.
        offsets_s = get_utc_offsets_s(start_s + np.concatenate([indices[None], lag_indices]) * step_s, info.timezone)
        lag_indices += np.rint((offsets_s[0] - offsets_s[1:]) / step_s).astype(int)
    lagged_kw = power_kw[np.maximum(lag_indices, 0)]
    weights = _LAG_WEIGHTS[:, None] * ((lag_indices >= 0) & np.isfinite(lagged_kw))
    # The built-in sum adds row by row, so that floating-point rounding is independent of the number of indices.
    with np.errstate(invalid="ignore"):
        return np.divide(sum(replace_nan_with_zero(lagged_kw) * weights), weights.sum(0))
