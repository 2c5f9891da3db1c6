"""Statistics of the UTC days before each interval. They describe what is usual for a site, and are causal."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from commonwatt.core.array_operations import replace_nan_with_zero, stack_at_offsets
from commonwatt.core.arrays import Floats
from commonwatt.core.lazy import lazy_property
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries

WINDOW_DAYS = 28
_PERIOD_TOLERANCE_S = 128 * DAY_S


def get_day_grid_key(series: SiteSeries) -> Hashable:
    """Return a value that is equal for series of one kind and step that a `DayGrid` covers with little padding."""
    end_s = series.start_s + len(series.power_kw) * series.step_s
    period = series.start_s // _PERIOD_TOLERANCE_S, end_s // _PERIOD_TOLERANCE_S
    return series.info.kind, series.step_s, series.start_s % series.step_s, period


class DayGrid:
    """The UTC `days`, by default those of `all_series`, which share a step. Arrays on it are [site, day, slot]."""

    def __init__(self, all_series: Sequence[SiteSeries], days: range | None = None) -> None:
        step_s = all_series[0].step_s
        self.steps_per_day = steps_per_day = DAY_S // step_s
        spans = [(series.start_s // step_s, len(series.power_kw)) for series in all_series]
        if days is None:
            first_day = min(start for start, _ in spans) // steps_per_day
            days = range(first_day, max(start + length for start, length in spans) // steps_per_day + 1)
        self.start_s, self.days = days.start * DAY_S + all_series[0].start_s % step_s, days
        self._spans = [(start - days.start * steps_per_day, length) for start, length in spans]

    def stack(self, all_values: Iterable[Floats]) -> Floats:
        """Copy each series' values onto the grid, with NaN elsewhere."""
        stacked = stack_at_offsets(
            all_values, [offset for offset, _ in self._spans], len(self.days) * self.steps_per_day
        )
        return stacked.reshape(len(stacked), len(self.days), self.steps_per_day)

    def find_day(self, site: int, index: int) -> tuple[int, int]:
        """Return the row of the day that holds `index` of one series, and the series' index at which that day ends."""
        offset, _ = self._spans[site]
        row = (offset + index) // self.steps_per_day
        return row, (row + 1) * self.steps_per_day - offset

    def get_site_values(self, stacked: np.ndarray, site: int) -> np.ndarray:
        """Return the values of `stacked` at the indices of one series. With one slot, a value applies all day."""
        (offset, length), values = self._spans[site], stacked[site].ravel()
        return (values.repeat(self.steps_per_day) if stacked.shape[-1] == 1 else values)[offset : offset + length]


class DailyStatistics:
    """Each attribute is [site, day], and NaN if less than half of the day has a value in `daily_kw`."""

    def __init__(self, daily_kw: Floats) -> None:
        self.daily_kw, steps_per_day = daily_kw, daily_kw.shape[-1]
        counts = self._sum_slots(~np.isnan(daily_kw))
        self._counts = np.where(2 * counts >= steps_per_day, counts, np.nan)

    @lazy_property
    def min_kw(self) -> Floats:
        return np.fmin.reduce(self.daily_kw, axis=-1) + 0 * self._counts

    @lazy_property
    def max_kw(self) -> Floats:
        return np.fmax.reduce(self.daily_kw, axis=-1) + 0 * self._counts

    @property
    def mean_magnitude_kw(self) -> Floats:
        return self._sum_slots(replace_nan_with_zero(np.abs(self.daily_kw))) / self._counts

    @property
    def std_kw(self) -> Floats:
        mean_kw = self._sum_slots(replace_nan_with_zero(self.daily_kw)) / self._counts
        return np.sqrt(self._sum_slots(replace_nan_with_zero((self.daily_kw - mean_kw[..., None]) ** 2)) / self._counts)

    @staticmethod
    def _sum_slots(values: np.ndarray) -> Floats:
        return np.einsum("...s->...", values.astype(np.float32, copy=False))


def compute_usual(daily_values: Floats, quantile: float = 0.5, min_days: int = 3, lag_days: int = 1) -> Floats:
    """Return as [site, day, 1] the `quantile` of `daily_values` over `WINDOW_DAYS`, up to `lag_days` earlier.

    If fewer than `min_days` of them have a value, the result is the latest earlier one, or else NaN.
    """
    site_count, day_count = daily_values.shape
    padded = np.full((site_count, WINDOW_DAYS + lag_days + day_count), np.nan, np.float32)
    padded[:, -day_count:] = daily_values
    # The first window is empty, and stands for all days before there are `min_days` values.
    windows = np.sort(sliding_window_view(padded, WINDOW_DAYS, axis=1)[:, : day_count + 1])  # NaN sorts last.
    present_counts = np.cumsum(~np.isnan(padded), axis=1)
    counts = present_counts[:, WINDOW_DAYS:][:, :day_count] - present_counts[:, :day_count]
    days = np.maximum.accumulate(np.where(counts >= min_days, np.arange(1, day_count + 1), 0), axis=1)
    sites = np.arange(site_count)[:, None]
    return windows[sites, days, np.rint(quantile * (counts[sites, days - 1] - 1)).astype(int)][..., None]
