"""The same holiday and the same week of last year, blended into a load's forecast on days that were unusual then.

An *anomaly* is a reading minus the daily profile of the days before it. A holiday is trusted from its first
recurrence. Any other date is trusted once the site's unusual days have been seen to recur.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import median_filter, uniform_filter1d

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.cache import Arrays
from commonwatt.core.calendars import get_holiday_names
from commonwatt.core.lazy import lazy_property
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.features.calendar_grid import CalendarGrid
from commonwatt.forecasting.covariates.daily_profile import DailyProfile, compute_model_persistence, sum_earlier_days
from commonwatt.model.daily_fits import DailyFits, get_day, get_midnight_index

_YEAR_DAYS = 364
_MAX_HOLIDAY_SHIFT_DAYS = 40
_MAX_LEAD_DAYS = 10
_MIN_PROFILE_DAYS = 7
_SMOOTHING_S = 5400
_USUAL_WINDOW_DAYS = 57
_MIN_VARIANCE_RATIO = 3.0
"""A day is unusual if its mean squared anomaly exceeds this multiple of the median of the surrounding weeks."""
_PRIOR_RECURRENCES = np.array([0.0, 0.7])
"""The fraction of an anomaly that is expected to recur: on ordinary days, and on holidays and bridge days."""
_PRIOR_DAYS = 1.5
_MIN_RECURRENCE, _FULL_RECURRENCE = 0.3, 0.8
"""Weather alone correlates with last year's, so a recurrence up to the minimum has no weight."""
_RECURRENCE_HALF_LIFE_DAYS = 730
_RAMP_S = 2 * 3600
"""The time constant with which last year takes over from the latest readings."""


@dataclass(frozen=True)
class _Pattern:
    grid: CalendarGrid
    profile: DailyProfile
    anomalies_kw: Floats
    """[grid index]"""
    expected_kw: Floats
    """[date, slot]: the anomaly on last year's counterpart of the date."""
    significances: Floats
    """[date]: from 0 if the date was usual last year, to 1."""
    is_special: Ints
    """[date]: 1 on holidays and bridge days."""
    trust: Floats
    """[date, (ordinary, special)]: from 0 to 1, by the recurrence on the dates before."""

    def compute_weights(self, midnights: Ints, dates: Ints) -> Floats:
        """Return last year's weight on `dates`, as known at the series' indices `midnights`."""
        known_dates = self.grid.date_index[midnights + self.grid.offset]
        return self.significances[dates] * self.trust[known_dates, self.is_special[dates]]


class LastYear:
    """Costs nothing for a PV site, or with under a year of readings."""

    def __init__(self, series: SiteSeries) -> None:
        self._series, self._steps_per_day = series, DAY_S // series.step_s

    def compute_shift_kw(self, anchors: Ints, targets: Ints, mean_kw: Floats) -> Floats | None:
        """Return what to add to the forecasts whose means are `mean_kw` [origin, lead]; None if nothing."""
        first_target = (_YEAR_DAYS - _MAX_HOLIDAY_SHIFT_DAYS) * self._steps_per_day
        if self._series.info.kind != "load" or not targets.size or targets.max() < first_target:
            return None
        days = get_day(self._series, anchors + 1)
        if days.min() == days.max() and not self._has_unusual_days(int(days[0])):
            return None
        midnights = get_midnight_index(self._series, 0) + days * self._steps_per_day
        pattern, leads = self._pattern, targets - anchors[:, None]
        grid, max_lead = pattern.grid, _MAX_LEAD_DAYS * self._steps_per_day
        anchors = anchors[:, None] + grid.offset
        targets = anchors + np.minimum(leads, max_lead)
        dates, lead_s = grid.date_index[targets], leads * grid.step_s
        weights = (
            pattern.compute_weights(midnights[:, None], dates) * (leads <= max_lead) * -np.expm1(-lead_s / _RAMP_S)
        )
        if not weights.any():
            return None
        expected_kw = pattern.expected_kw.ravel()
        surprises_kw = pattern.anomalies_kw[anchors] - expected_kw[grid.cell[anchors]]
        analog_kw = pattern.profile.lookup(targets, anchors)[..., 0] + expected_kw[grid.cell[targets]]
        return np.nan_to_num(weights * (analog_kw + compute_model_persistence(lead_s) * surprises_kw - mean_kw))

    def _has_unusual_days(self, day: int) -> bool:
        """Return whether last year has a weight in any forecast of the UTC `day`. It is cached for live forecasts."""
        series = self._series
        midnight = get_midnight_index(series, day)

        def fit_day() -> Arrays:
            grid = self._pattern.grid
            dates = grid.date_index[midnight + grid.offset :][: (_MAX_LEAD_DAYS + 1) * self._steps_per_day]
            return {"has_weight": np.array([self._pattern.compute_weights(np.array(midnight), dates).any()])}

        fits = DailyFits(lambda _: (series.info, series.start_s, series.step_s, series.power_kw[: max(midnight, 0)]))
        return bool(fits.get("last year", day, fit_day, may_postpone=False)["has_weight"][0])

    @lazy_property
    def _pattern(self) -> _Pattern:
        series = self._series
        grid = CalendarGrid(series, series.end_index + _MAX_LEAD_DAYS * self._steps_per_day, self._steps_per_day)
        power_kw = grid.pad(series.power_kw)
        profile = DailyProfile(grid, power_kw[:, None])
        usual_kw = profile.lookup_history()[:, 0]
        shape, window_steps = (grid.date_count, grid.steps_per_day), round(_SMOOTHING_S / grid.step_s / 2) * 2 | 1
        daily_kw = (power_kw - usual_kw)[grid.index_by_cell].reshape(shape)
        is_complete = np.isnan(daily_kw).mean(1) < 0.2
        is_complete &= np.cumsum(is_complete) > _MIN_PROFILE_DAYS
        daily_kw = uniform_filter1d(np.nan_to_num(daily_kw), window_steps) * is_complete[:, None]
        squares = (daily_kw.astype(float) ** 2).mean(1)
        usual_squares = np.full(len(squares), np.inf)
        if is_complete.any():
            # The window ends with its date, so that no later reading enters after a gap.
            origin = _USUAL_WINDOW_DAYS // 2
            usual_squares[is_complete] = median_filter(squares[is_complete], _USUAL_WINDOW_DAYS, origin=origin)
        significances = 1 - np.minimum(_MIN_VARIANCE_RATIO * usual_squares / (squares + 1e-12), 1)

        is_special = (grid.is_holiday | grid.is_bridge_day).astype(int)
        sources = _match_dates(series, grid)
        significances = np.where(sources >= 0, significances[sources], 0)
        expected_kw = daily_kw[sources] * (sources >= 0)[:, None]
        recurrences = (expected_kw * daily_kw).mean(1) / (squares[sources] + 1e-12)
        weights = (significances * is_complete)[:, None] * np.eye(2)[is_special]
        totals, counts = (
            sum_earlier_days(weights * values, _RECURRENCE_HALF_LIFE_DAYS)
            for values in (recurrences.clip(-1, 1.2)[:, None], 1)
        )
        recurrence = (totals + _PRIOR_DAYS * _PRIOR_RECURRENCES) / (counts + _PRIOR_DAYS)
        trust = ((recurrence - _MIN_RECURRENCE) / (_FULL_RECURRENCE - _MIN_RECURRENCE)).clip(0, 1)
        return _Pattern(grid, profile, power_kw - usual_kw, expected_kw, significances, is_special, trust)


def _match_dates(series: SiteSeries, grid: CalendarGrid) -> Ints:
    """Return last year's counterpart of each date of `grid`, or -1. It has the same type of day."""
    dates = np.arange(grid.date_count)
    day_types = np.append(grid.is_rest_day + 2 * grid.is_bridge_day + 4 * grid.is_holiday, -1)
    sources = np.full(grid.date_count, -1)
    # A bridge day prefers its calendar date, and any other day its weekday.
    for shift_days in (3, -3, 2, -2, 1, -1, 0):
        candidates = np.maximum(dates - _YEAR_DAYS - grid.is_bridge_day + shift_days, -1)
        is_match = (day_types[candidates] == day_types[:-1]) & (grid.is_bridge_day | (shift_days == 0))
        sources = np.where(is_match & ~grid.is_holiday, candidates, sources)
    dates_by_name: dict[str, list[int]] = defaultdict(list)
    holidays = dates[grid.is_holiday]
    names = get_holiday_names(holidays + grid.first_epoch_day, series.info.country, series.info.timezone)
    for date, name in zip(holidays.tolist(), names, strict=True):
        earlier_dates = dates_by_name[name]
        last_year = [other for other in earlier_dates if abs(date - other - _YEAR_DAYS) <= _MAX_HOLIDAY_SHIFT_DAYS]
        # A holiday of several days has one name, so its days are matched in order.
        position = sum(date - other <= _MAX_HOLIDAY_SHIFT_DAYS for other in earlier_dates)
        sources[date] = last_year[min(position, len(last_year) - 1)] if last_year else -1
        earlier_dates.append(date)
    return sources
