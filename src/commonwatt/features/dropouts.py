"""Dropouts: runs of zeros at a load that hardly ever reads zero. Most are deliveries that were padded with zeros."""

from collections.abc import Sequence

import numpy as np

from commonwatt.core.array_operations import find_runs
from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.copying import replace_fields
from commonwatt.core.series import SiteSeries
from commonwatt.features.daily_statistics import WINDOW_DAYS, DailyStatistics, DayGrid, compute_usual
from commonwatt.readings.cleaning.imputation import fill_gaps

_ZERO_FRACTION_OF_MINIMUM = 0.02
"""A reading counts as zero up to this fraction of the site's usual daily minimum."""
_MIN_DAYS_PER_RUN = 8
_MAX_ZERO_FRACTION = 0.02
"""Zeros are unusual if their runs recur less than weekly, or if they are below this fraction of the readings."""


def compute_zero_limits_kw(all_series: Sequence[SiteSeries], grid: DayGrid) -> Floats:
    """Return as [site, day, 1] the magnitude up to which a reading counts as zero. A PV site has no dropouts."""
    if all_series[0].info.kind == "pv":
        return np.full((len(all_series), len(grid.days), 1), -1, np.float32)
    days = DailyStatistics(grid.stack(series.power_kw for series in all_series))
    return _ZERO_FRACTION_OF_MINIMUM * np.fmax(compute_usual(days.min_kw, quantile=0.25, min_days=1), 0)


def find_dropouts(all_series: Sequence[SiteSeries], grid: DayGrid, zero_limits_kw: Floats) -> Bools:
    """Return on `grid` the mask of the readings that belong to a dropout. It depends on no later reading."""
    delivered_kw = grid.stack(series.delivered_kw for series in all_series)
    is_dropout, is_zero = np.zeros(delivered_kw.shape, bool), np.abs(delivered_kw) <= zero_limits_kw
    for site in np.flatnonzero(is_zero.any((1, 2))):
        indices = np.flatnonzero(~np.isnan(delivered_kw[site]))
        is_site_zero = is_zero[site].ravel()[indices]
        is_dropout[site].ravel()[indices[is_site_zero]] = _find_unusual_zeros(indices, is_site_zero, grid.steps_per_day)
    return is_dropout


def _find_unusual_zeros(indices: Ints, is_zero: Bools, steps_per_day: int) -> Bools:
    """Return for each zero among the readings at `indices` whether its run is unusual."""
    # Runs are ranges of `indices`, so that a gap does not end one.
    starts, ends = find_runs(is_zero)
    window_starts = np.searchsorted(indices, indices[starts] - WINDOW_DAYS * steps_per_day)
    reading_counts, zero_counts = starts - window_starts, np.append(0, np.cumsum(is_zero))
    earlier_run_counts = np.arange(len(starts)) - np.searchsorted(ends, window_starts, "right")
    is_unusual = (earlier_run_counts <= reading_counts // (_MIN_DAYS_PER_RUN * steps_per_day)) | (
        zero_counts[starts] - zero_counts[window_starts] < _MAX_ZERO_FRACTION * reading_counts
    )
    return np.repeat(is_unusual & (2 * reading_counts >= steps_per_day), ends - starts)


def mask_readings(series: SiteSeries, mask: Bools) -> SiteSeries:
    """Return `series` without the readings at `mask`."""
    return replace_readings(series, np.where(mask, np.nan, series.power_kw)) if mask.any() else series


def replace_readings(series: SiteSeries, power_kw: np.ndarray) -> SiteSeries:
    filled_kw = fill_gaps(power_kw, series.start_s, series.step_s, series.info)
    return replace_fields(series, power_kw=power_kw, filled_kw=filled_kw)


def append_readings(earlier: SiteSeries, series: SiteSeries, start_index: int) -> SiteSeries:
    """Return `series` with the readings of `earlier`, which has the same grid, before `start_index`."""
    new_kw = series.power_kw[start_index:]
    power_kw = np.concatenate([earlier.power_kw[:start_index], new_kw])
    if np.isnan(new_kw).any():
        return replace_readings(series, power_kw)
    return replace_fields(
        series, power_kw=power_kw, filled_kw=np.concatenate([earlier.filled_kw[:start_index], new_kw])
    )
