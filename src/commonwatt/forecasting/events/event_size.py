"""The size of a declared event, estimated causally from its own readings."""

import numpy as np

from commonwatt.core.arrays import Floats
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries

_PROFILE_WEEKS = 2
_WINDOW_DAYS = 7
_MIN_EVIDENCE = 0.05
"""The expected power of the readings so far must have this sum of squares, in units of its mean square."""
_MIN_ADDED_LOAD_S = 6 * 3600
"""Fewer readings cannot tell added load from scaled load."""


def estimate_event_size(
    series: SiteSeries, history_kw: Floats, readings_kw: Floats, factors: Floats, changes_kw: Floats
) -> Floats:
    """Return [(factor, change_kw), reading] as known at each of `readings_kw`; NaN until there is evidence.

    `history_kw` precedes the event and is at the usual level. `factors` and `changes_kw` [reading] are the size of the
    earlier events that still last. The estimate is a factor or an added power, whichever fits better.
    """
    steps_per_day = DAY_S // series.step_s
    profile_kw = _compute_weekly_profile(history_kw, steps_per_day, series.info.kind == "load")
    expected_kw = np.resize(profile_kw, len(readings_kw)) * factors + changes_kw
    terms = [1 + 0 * expected_kw, readings_kw - expected_kw, expected_kw**2, readings_kw * expected_kw]
    sums = np.cumsum(np.where(np.isnan(readings_kw + expected_kw), 0, terms), axis=1, dtype=float)
    sums[:, _WINDOW_DAYS * steps_per_day :] -= sums[:, : -_WINDOW_DAYS * steps_per_day].copy()
    counts, differences_kw, squares, products = sums
    has_evidence = squares > _MIN_EVIDENCE * np.mean(np.nan_to_num(profile_kw) ** 2)
    factor = (products / np.where(has_evidence, squares, np.nan)).clip(0)
    change_kw = differences_kw / np.maximum(counts, 1)
    # Each side is the reduction of the squared error.
    is_added = counts * change_kw**2 > squares * (factor - 1) ** 2
    is_added &= (counts * series.step_s >= _MIN_ADDED_LOAD_S) & (series.info.kind == "load")
    return np.array([np.where(is_added, 1, factor), np.where(is_added, change_kw, 0)])


def _compute_weekly_profile(history_kw: Floats, steps_per_day: int, has_weekly_cycle: bool) -> Floats:
    """Return the expected power in the week that follows `history_kw`."""
    length = _PROFILE_WEEKS * 7 * steps_per_day
    end = len(history_kw)
    if len(reading_indices := np.flatnonzero(~np.isnan(history_kw))):  # Skip whole weeks without a reading.
        end -= (end - 1 - reading_indices[-1]) // (7 * steps_per_day) * 7 * steps_per_day
    recent_kw = np.append(np.full(length, np.nan), history_kw[:end])[-length:]
    weeks_kw = np.ma.masked_invalid(recent_kw.reshape(_PROFILE_WEEKS, 7, steps_per_day))
    daily_kw, weekly_kw = weeks_kw.mean((0, 1)).filled(np.nan), weeks_kw.mean(0).filled(np.nan)
    return np.where(np.isnan(weekly_kw) | (not has_weekly_cycle), daily_kw, weekly_kw).ravel()
