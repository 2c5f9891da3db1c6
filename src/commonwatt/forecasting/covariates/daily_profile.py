"""Causal averages over earlier days, for many series at once."""

from itertools import pairwise

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.features.calendar_grid import CalendarGrid

_DEFAULT_HALF_LIFE_DAYS = 9.0
_DAYS_PER_WEEK_BY_TYPE = (5, 2)


class DailyProfile:
    """The decayed mean of `values` [grid index, series] by local time of day, for working days and for rest days."""

    def __init__(self, grid: CalendarGrid, values: Floats, half_life_days: float = _DEFAULT_HALF_LIFE_DAYS) -> None:
        self._grid = grid
        daily = values[grid.index_by_cell].reshape(grid.date_count, grid.steps_per_day, -1)
        weights = (~np.isnan(daily)).astype(np.float32)
        totals = np.where(np.isnan(daily), np.float32(0), daily)
        self._latest_dates = np.full((2, grid.date_count + 1), -1)
        """[day type, date]: the latest date of that type up to the date, or -1."""
        for day_type, days_per_week in enumerate(_DAYS_PER_WEEK_BY_TYPE):
            dates = np.flatnonzero(grid.is_rest_day == day_type)
            self._latest_dates[day_type, dates] = dates
            decay = np.float32(0.5 ** (7 / days_per_week / half_life_days))
            for previous_date, date in pairwise(dates):
                totals[date] += decay * totals[previous_date]
                weights[date] += decay * weights[previous_date]
        self._latest_dates[:, :-1] = np.maximum.accumulate(self._latest_dates[:, :-1], axis=1)
        self._means = np.full((grid.date_count + 1, *daily.shape[1:]), np.nan, np.float32)
        np.divide(totals, weights, out=self._means[:-1], where=weights > 1e-3)

    def lookup(self, targets: Ints, anchors: Ints) -> Floats:
        """Return the profile [..., series] at `targets` from the values up to `anchors`; NaN if there are none."""
        grid, dates = self._grid, self._grid.date_index[targets]
        last_dates = np.maximum(dates - grid.count_lookback_days(targets, anchors), -1)
        return self._means[self._latest_dates[grid.is_rest_day[dates].astype(int), last_dates], grid.slot[targets]]

    def lookup_history(self) -> Floats:
        """Return the profile [grid index, series] as of the previous day."""
        indices = np.arange(self._grid.length)
        return self.lookup(indices, indices - 1)


def sum_earlier_days(daily: Floats, half_life_days: float) -> Floats:
    """Return, for each day, the decayed sum of `daily` [day, ...] over all days before it."""
    growth = (2 ** (np.arange(len(daily) - 1) / half_life_days)).reshape(-1, *[1] * (daily.ndim - 1))
    sums = np.zeros(daily.shape)
    sums[1:] = np.cumsum(daily[:-1] * growth, axis=0) / growth
    return sums


def compute_model_persistence(lead_s: Ints) -> Floats:
    """Return about what fraction of a lasting anomaly the model carries to each lead."""
    return (0.4 * np.exp(-lead_s / (4 * 3600)) + 0.6 * np.exp(-lead_s / (3 * DAY_S))).astype(np.float32)
