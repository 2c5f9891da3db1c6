"""Flat periods: days without the usual daily cycle, as when a feeder is off, a home is vacant or a meter is stuck."""

from collections.abc import Sequence

import numpy as np

from commonwatt.core.array_operations import find_runs
from commonwatt.core.arrays import Bools, Floats, Ints, take_or_nan
from commonwatt.core.lazy import lazy_property
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.features.daily_statistics import WINDOW_DAYS, DailyStatistics, DayGrid, compute_usual
from commonwatt.forecasting.calibration import compute_prior_quantiles

_MAX_STD_RATIO = {"load": 0.2, "pv": 0.001}
"""A day is flat if its standard deviation is below this fraction of the usual one."""
_USUAL_LAG_DAYS = 7
_USUAL_DURATION_FACTOR = 1.5
"""Where flat periods recur, such as an office's weekends, only the time beyond this multiple of them counts."""
_MIN_HISTORY_DAYS, _WEEKEND_DAYS = 9, 2
"""With less history, a flat weekend may be usual."""
_MAX_FOLLOWED_CONSTANT_RATIO = 0.5
"""An exactly constant reading above this fraction of the usual mean comes from a stuck meter, and is not followed."""
_PROFILE_DAYS = 7
_LATEST_READING_MEMORY_DAYS = 0.25
_NORMAL_Q90 = 1.2816
_WRONG_UNIT_RATIOS = (200, 5000)


class LastDayStatistics:
    """The day up to each interval, compared with the usual day. Arrays are on `grid`.

    `all_series` are the deliveries, and `days` describes them without the masked readings.
    """

    def __init__(self, all_series: Sequence[SiteSeries], grid: DayGrid, days: DailyStatistics) -> None:
        self.grid, self._days = grid, days
        delivered_kw = grid.stack(series.delivered_kw for series in all_series)
        self.mean_kw, mean_square_kw2 = _average_last_day([delivered_kw, np.square(delivered_kw, dtype=float)])
        self.std_kw = np.sqrt(np.maximum(mean_square_kw2 - self.mean_kw**2, 0), dtype=np.float32)
        usual_std_kw = _compute_usual_before_flat_days(days.std_kw)
        self.flat_limit_kw = _MAX_STD_RATIO[all_series[0].info.kind] * usual_std_kw
        self.is_flat = self.std_kw < self.flat_limit_kw

        min_ratio, max_ratio = _WRONG_UNIT_RATIOS
        self.is_scaled_down = (usual_std_kw / min_ratio > self.std_kw) & (usual_std_kw / max_ratio < self.std_kw)
        """Where the last day is a smooth daily cycle at about a thousandth of the usual size."""
        if len(sites := np.flatnonzero(self.is_scaled_down.any((1, 2)))):
            changes_kw = np.diff(delivered_kw[sites].reshape(len(sites), -1), prepend=np.nan).reshape(
                len(sites), -1, grid.steps_per_day
            )
            changes_kw[np.abs(changes_kw) > usual_std_kw[sites] / 10] = np.nan  # The drop itself.
            is_smooth = _average_last_day([changes_kw**2])[0] < self.std_kw[sites] ** 2
            self.is_scaled_down[sites] &= is_smooth & (
                min_ratio * np.abs(self.mean_kw[sites]) < self.usual_mean_kw[sites]
            )

    @lazy_property
    def usual_mean_kw(self) -> Floats:
        return _compute_usual_before_flat_days(self._days.mean_magnitude_kw)


def _average_last_day(tables: Sequence[Floats]) -> list[Floats]:
    """Return the rolling means of `tables` [site, day, slot] in float64; NaN if less than half of the day has a value.

    All tables have NaN at the same intervals.
    """
    is_present = ~np.isnan(tables[0])

    def sum_last_day(values: np.ndarray, dtype: type) -> np.ndarray:
        sums: np.ndarray = np.cumsum(values, axis=-1, dtype=dtype)
        sums[:, 1:] += sums[:, :-1, -1:] - sums[:, :-1]
        return sums

    counts = sum_last_day(is_present, np.int16)
    divisors = np.where(2 * counts > counts.shape[-1], counts, np.nan)
    return [sum_last_day(np.where(is_present, values, 0), np.float64) / divisors for values in tables]


def _compute_usual_before_flat_days(daily_values: Floats) -> Floats:
    """Prefer days from before a flat period of some length, where the history has them."""
    lagged = compute_usual(daily_values, lag_days=_USUAL_LAG_DAYS)
    return np.where(np.isnan(lagged), compute_usual(daily_values, min_days=1), lagged)


class FlatPeriods:
    """Arrays are indexed by interval, and describe the delivered readings up to and including it.

    `series` is the delivery, `usable` is it without the masked readings, and `site` is its index in `statistics`.
    """

    def __init__(self, series: SiteSeries, usable: SiteSeries, statistics: LastDayStatistics, site: int) -> None:
        self._steps_per_day, self._statistics, self._site = DAY_S // series.step_s, statistics, site
        self.duration_days: Floats = np.zeros(len(series.power_kw), np.float32)
        """How long the readings have been flat; 0 unless that is unusually long for the site."""
        if not (is_flat := statistics.grid.get_site_values(statistics.is_flat, site)).any():
            return
        self._delivered_kw, self._is_masked = series.delivered_kw, np.isnan(usable.power_kw)
        self._mean_kw = statistics.grid.get_site_values(statistics.mean_kw, site)
        self._std_kw = statistics.grid.get_site_values(statistics.std_kw, site)
        self._unusual_days = np.zeros(len(is_flat))
        self._measure_durations(is_flat)
        if series.info.kind == "pv":  # The model follows a plant's zeros until cleaning masks them.
            self.duration_days *= self._is_masked

    def _measure_durations(self, is_flat: Bools) -> None:
        steps_per_day = self._steps_per_day
        # A gap does not end a period.
        indices = np.flatnonzero(~np.isnan(self._std_kw + self._delivered_kw))
        run_starts, run_ends = find_runs(is_flat[indices])
        starts, ends = indices[run_starts], indices[run_ends - 1] + 1
        lengths_days = 1 + (ends - starts - 1) / steps_per_day
        window_starts = starts - WINDOW_DAYS * steps_per_day
        for period, (start, end) in enumerate(zip(starts, ends, strict=True)):
            earlier = slice(np.searchsorted(ends, window_starts[period]), period)
            # One earlier period sets the usual duration only if it began at the same time of the week.
            week_offsets = (start - starts[earlier] + steps_per_day // 2) % (7 * steps_per_day)
            usual_days = max(
                [0, *np.sort(lengths_days[earlier])[-2:-1], *lengths_days[earlier][week_offsets < steps_per_day]]
            )
            if start - indices[0] < _MIN_HISTORY_DAYS * steps_per_day and not self._is_masked[start]:
                usual_days = max(usual_days, _WEEKEND_DAYS)
            duration_days = 1 + np.arange(end - start) / steps_per_day
            self._unusual_days[start:end] = unusual_days = duration_days - _USUAL_DURATION_FACTOR * usual_days
            self.duration_days[start:end] = np.where(unusual_days > 1, duration_days, 0)

    def blend_forecasts(self, forecasts_kw: Floats, indices: Ints, targets: Ints, levels: Sequence[float]) -> Floats:
        """Move `forecasts_kw` [origin, lead, (mean, *levels)] towards the flat level at `indices` [origin].

        The mean and the median move further the longer it has lasted. The outer quantiles span both forecasts.
        """
        duration_days, steps_per_day = self.duration_days[indices, None], self._steps_per_day
        latest_same_time = targets + (indices[:, None] - targets) // steps_per_day * steps_per_day
        total_kw, counts = np.zeros((2, *targets.shape))
        for lag_days in range(_PROFILE_DAYS):
            readings_kw = take_or_nan(self._delivered_kw, latest_same_time - lag_days * steps_per_day)
            is_counted = (lag_days + 1 <= duration_days) & ~np.isnan(readings_kw)
            total_kw += np.where(is_counted, readings_kw, 0)
            counts += is_counted
        level_kw = np.where(counts > 0, total_kw / np.maximum(counts, 1), self._mean_kw[indices, None])
        # A flat level may drift, so the first hours start from the latest reading.
        lead_days = (targets - indices[:, None]) / steps_per_day
        level_kw += (self._delivered_kw[indices, None] - level_kw) * np.exp(-lead_days / _LATEST_READING_MEMORY_DAYS)
        offsets = _NORMAL_Q90 * np.append(0, compute_prior_quantiles(levels))
        flat_kw = level_kw[..., None] + offsets * self._std_kw[indices, None, None]

        usual_mean_kw = self._statistics.grid.get_site_values(self._statistics.usual_mean_kw, self._site)
        is_high = np.abs(self._mean_kw[indices]) > _MAX_FOLLOWED_CONSTANT_RATIO * usual_mean_kw[indices]
        weights = np.where(is_high & self._is_masked[indices], 0, 1 - np.exp(1 - self._unusual_days[indices]))
        weights = weights[:, None] * duration_days / np.maximum(lead_days, duration_days)
        blended_kw = forecasts_kw + weights[..., None] * (flat_kw - forecasts_kw)
        tail_weights = compute_tail_weights(levels)
        outer_kw = np.where(tail_weights < 0, np.minimum(forecasts_kw, flat_kw), np.maximum(forecasts_kw, flat_kw))
        return blended_kw + np.abs(tail_weights) * (outer_kw - blended_kw)


def compute_tail_weights(levels: Sequence[float]) -> Floats:
    """Return weights for (mean, *levels): 0 at the mean and the median, falling to -1 at q10 and rising to 1 at q90."""
    return np.array([min(max((level - 0.5) / 0.4, -1.0), 1.0) for level in (0.5, *levels)])
