"""Detection of readings in the wrong unit: about 1,000 times the trained scale, or a thousandth of it."""

import numpy as np

from commonwatt.core.arrays import Bools, Floats
from commonwatt.core.lazy import lazy_property
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.features import rolling
from commonwatt.features.dropouts import mask_readings
from commonwatt.site.site_model import SiteModel

_MAX_PEAK_RATIO, _MIN_PEAK_RATIO, _MIN_FIRST_DAY_PEAK_RATIO = 50, 0.01, 0.002
_HOUSEHOLD_LIMIT_KW = 60
"""A home that was vacant in training can draw any multiple of its trained peak, up to this power."""
_MIN_CHANGE_RATIO = 0.25
"""Oversized readings in the wrong unit differ by this fraction of the peak. An error code repeats."""
_MAX_SPIKE_DURATION_S = 3 * 3600
_PEAK_PER_RMSE = 20


class ScaleCheck:
    """`in_scale` is `series` without the readings that are off the scale that `model` expects."""

    def __init__(self, model: SiteModel, series: SiteSeries) -> None:
        self._series, self.peak_kw = series, get_expected_peak_kw(model, series)
        is_oversized_reading, self._is_oversized = _find_oversized_readings(series, self.peak_kw)
        in_scale = mask_readings(series, is_oversized_reading)
        is_undersized = _find_undersized_deliveries(in_scale, self.peak_kw)
        self.in_scale, self.has_wrong_scale = mask_readings(in_scale, is_undersized), self._is_oversized | is_undersized

    @lazy_property
    def max_ordinary_kw(self) -> float:
        """The magnitude up to which further readings pass this check, or -1 if that depends on more."""
        last_day = slice(max(self._series.raw_end_index - DAY_S // self._series.step_s, 0), None)
        last_day_kw = np.abs(self._series.delivered_kw[last_day])
        limit_kw = _get_oversize_limit_kw(self.peak_kw)
        is_in_scale = not (last_day_kw > limit_kw).any() and not self.has_wrong_scale[last_day].any()
        has_usual_size = (np.abs(self.in_scale.power_kw) >= _MIN_PEAK_RATIO * self.peak_kw).any()
        return limit_kw if is_in_scale and has_usual_size else -1

    def describe_wrong_scale(self, index: int) -> str:
        """Return the error message for a delivery whose day up to `index` is in the wrong unit."""
        series = self._series
        last_day_kw = series.delivered_kw[max(index + 1 - DAY_S // series.step_s, 0) : index + 1]
        factor, units = ("1,000 times", "W or Wh") if self._is_oversized[index] else ("a thousandth of", "MW or MWh")
        expected = f" (a peak of about {self.peak_kw:,.4g} kW)" if self.peak_kw else ""
        return (
            f"The latest readings of site {series.info.name!r} reach {np.nanmax(np.abs(last_day_kw)):,.7g} kW, on the "
            f"order of {factor} its usual scale{expected}. If their unit is {units} instead of kW or kWh, convert them "
            "or state it with --unit and --value-column. If the site has really changed, train again, or override the "
            "check by setting its new capacity_kw in the sites file."
        )


def has_new_capacity(model: SiteModel, series: SiteSeries) -> bool:
    return series.info.capacity_kw not in (None, model.info.capacity_kw)


def get_expected_peak_kw(model: SiteModel, series: SiteSeries) -> float:
    """Return the peak that the run expects, or 0 if it is unknown. A `capacity_kw` set since training overrides it."""
    capacity_kw = series.info.capacity_kw or 0.0
    if has_new_capacity(model, series):
        return capacity_kw
    if model.statistics:
        return model.statistics.peak_kw
    if model.trained_from_s is None:  # The site took no part in the run.
        return 0.0
    return capacity_kw or _PEAK_PER_RMSE * model.scores.get("rmse_kw", 0.0)


def _get_oversize_limit_kw(peak_kw: float) -> float:
    return max(_MAX_PEAK_RATIO * peak_kw, _HOUSEHOLD_LIMIT_KW) if peak_kw > 0 else np.inf


def _find_oversized_readings(series: SiteSeries, peak_kw: float) -> tuple[Bools, Bools]:
    """Return the readings to mask as too large, and the intervals at which they indicate a wrong unit.

    That takes more than `_MAX_SPIKE_DURATION_S` of them within a day, or a day that has no other readings.
    """
    magnitude_kw, steps_per_day = np.abs(series.delivered_kw), DAY_S // series.step_s
    is_large = magnitude_kw > _get_oversize_limit_kw(peak_kw)
    if not is_large.any():
        return is_large, is_large

    def count_in_last_day(mask: Bools) -> Floats:
        return rolling.compute_sum(mask.astype(np.float32), steps_per_day)

    changes_kw = np.zeros(len(magnitude_kw), np.float32)
    has_reading = ~np.isnan(magnitude_kw)
    changes_kw[has_reading] = np.abs(np.diff(magnitude_kw[has_reading], prepend=0))
    change_counts = count_in_last_day(is_large & (changes_kw > _MIN_CHANGE_RATIO * peak_kw))
    is_lasting = change_counts > max(_MAX_SPIKE_DURATION_S // series.step_s, 3)
    is_whole_day = (change_counts > 1) & (count_in_last_day(is_large) == count_in_last_day(has_reading))
    return is_large & (change_counts > 0), is_lasting | is_whole_day


def _find_undersized_deliveries(series: SiteSeries, peak_kw: float) -> Bools:
    """Return the intervals up to which the readings are not all zero, yet none is near `peak_kw`."""
    if not len(series.power_kw) or abs(series.power_kw[0]) >= _MIN_PEAK_RATIO * peak_kw:
        return np.zeros(len(series.power_kw), bool)
    highest_kw = np.fmax.accumulate(np.abs(series.power_kw))
    is_undersized = (highest_kw > 0) & (highest_kw < _MIN_PEAK_RATIO * peak_kw)
    if is_undersized.any():  # Some hours of standby power are no evidence of the unit.
        first_day = slice(int(np.isnan(series.power_kw).argmin()) + DAY_S // series.step_s - 1)
        is_too_low = (highest_kw[first_day] < _MIN_FIRST_DAY_PEAK_RATIO * peak_kw) & (peak_kw > _HOUSEHOLD_LIMIT_KW)
        is_undersized[first_day] &= is_too_low & (series.info.kind == "load")
    return is_undersized
