"""Causal detection of level changes. They are found and revised at the end of a day; only a return may be sooner."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.events.day_blocks import DayBlocks, Window
from commonwatt.forecasting.events.level_change import LevelChange, restate_readings
from commonwatt.forecasting.events.load_levels import LoadLevels
from commonwatt.forecasting.events.pv_levels import EnvelopeLevels, IrradianceLevels

_MIN_DAYS = 10
_MAX_STEP_S = 6 * 3600
_REVISION_DAYS = (2, 4, 7)
"""The size of a change is estimated again after this many days."""
_MIN_REVISION = 0.015
"""A smaller relative revision does not justify the cost of restating the history again."""
RETURN_DAYS = 28
"""A later return to the old level is a change of its own."""
_PROFILE_DAYS = 7


class Comparison(Protocol):
    """Consecutive days, compared with what the days before them lead to expect."""

    def fit_size(self, days: slice) -> tuple[float, float]:
        """Return the factor and the added kW of `days`; NaN if they hold no evidence."""

    def find_old_level(self, change: LevelChange) -> Bools:
        """Return [day, block] where the old level has returned. With one column, that is known by day."""


class LevelTest(Protocol):
    """The other methods refer to the readings last passed to `find_candidate_windows`."""

    days: DayBlocks
    search_days: int
    """How many days before its first evidence a change may have begun."""

    def find_candidate_windows(self, power_kw: Floats, precedent_kw: Floats) -> list[Window]:
        """Return the windows that may be significant, in the order of their ends.

        `power_kw` is restated. `precedent_kw` is too, except that it keeps the periods that have ended.
        """

    def is_significant(self, window: Window) -> bool: ...

    def compare(self, start_day: int, end_day: int) -> Comparison: ...

    def compute_modulation(self, indices: Ints) -> Floats:
        """Return a measured signal to which power at a given time of day is proportional, or ones."""


@dataclass(frozen=True)
class LevelHistory:
    """The changes as known from the readings before `end_index`."""

    end_index: int
    changes: tuple[LevelChange, ...]


def detect_level_changes(series: SiteSeries) -> list[LevelHistory]:
    """Return an entry for each detection, revision and return, in order of time."""
    if len(series.power_kw) * series.step_s < _MIN_DAYS * DAY_S or series.step_s > _MAX_STEP_S:
        return []
    pv_test_type = IrradianceLevels if "ghi_wm2" in series.weather else EnvelopeLevels
    test: LevelTest = pv_test_type(series) if series.info.kind == "pv" else LoadLevels(series)
    histories: list[LevelHistory] = []
    changes: tuple[LevelChange, ...] = ()
    pending: list[tuple[int, LevelChange]] = []  # The revisions and the return of the latest change, by end index.
    current_day = min_start_day = 0
    while True:
        power_kw = precedent_kw = series.power_kw
        if changes:
            power_kw = restate_readings(series, series.power_kw, changes)
            precedent_kw = restate_readings(series, series.power_kw, [change for change in changes if not change.end_s])
        next_day = np.searchsorted(test.days.day_starts, pending[0][0]) if pending else np.inf
        for window in test.find_candidate_windows(power_kw, precedent_kw):
            is_due = window.start_day >= min_start_day and current_day < window.end_day < next_day
            if is_due and test.is_significant(window):
                pending = list(_follow_change(series, test, power_kw, window, changes))
                changes += (pending[0][1],)
                min_start_day = window.end_day
                break
        if not pending:
            return histories
        end_index, change = pending.pop(0)
        current_day = int(np.searchsorted(test.days.day_starts, end_index))
        changes = (*changes[:-1], change)
        min_start_day = current_day if change.end_s else min_start_day
        histories.append(LevelHistory(end_index, changes))


def _follow_change(
    series: SiteSeries,
    test: LevelTest,
    power_kw: Floats,
    window: Window,
    earlier_changes: tuple[LevelChange, ...],
) -> Iterator[tuple[int, LevelChange]]:
    """Yield the change in a significant window, then its revisions and its return, each with its `end_index`."""
    day_starts, steps_per_day = test.days.day_starts, DAY_S // series.step_s
    start_day, end_day, starts_within_day = window
    size = test.compare(start_day, end_day).fit_size(slice(int(starts_within_day), None))
    change = LevelChange(0, *size, series.info.timezone)
    earliest_s = max([series.start_s, *(earlier.end_s or earlier.start_s for earlier in earlier_changes)])
    first_index = max(day_starts[start_day - test.search_days], (earliest_s - series.start_s) // series.step_s + 1)
    locator = _StepLocator(series, test, power_kw, first_index)
    start_index = locator.locate(change, first_index, day_starts[start_day + 1], False)
    recent_kw = series.power_kw[day_starts[max(start_day - RETURN_DAYS, 1)] : day_starts[end_day]]
    has_backfeed = bool((recent_kw < 0).any())
    change = replace(change, start_s=series.start_s + start_index * series.step_s, has_backfeed=has_backfeed)

    # The day in which the change began is at neither level.
    margin = steps_per_day // 24
    first_day = min(int(np.searchsorted(day_starts, start_index + margin, "right")) - 1, start_day)
    first_whole_day = min(int(np.searchsorted(day_starts, start_index - margin)), end_day - 1)
    comparison = test.compare(first_day, start_day + RETURN_DAYS)
    for day in range(end_day, min(start_day + RETURN_DAYS, len(day_starts) - 1) + 1):
        if day > end_day and (is_old := comparison.find_old_level(change)[day - 1 - first_day]).any():
            known_index = int(test.days.block_ends[day - 1, is_old.argmax() - len(is_old)])
            first_index = max(day_starts[max(day - 1 - test.search_days, 0)], start_index + 1)
            end_index = locator.locate(change, first_index, known_index, True)
            yield known_index, replace(change, end_s=series.start_s + end_index * series.step_s)
            return
        if day == end_day or day - start_day in _REVISION_DAYS:
            factor, change_kw = comparison.fit_size(slice(first_whole_day - first_day, day - first_day))
            differences = abs(factor / change.factor - 1), abs(change_kw - change.change_kw)
            is_revised = differences[0] > _MIN_REVISION or differences[1] > 2 * _MIN_REVISION * abs(change_kw)
            if is_revised or (day == end_day and not np.isnan(factor)):
                change = replace(change, factor=factor, change_kw=change_kw)
            if is_revised or day == end_day:
                yield int(day_starts[day]), change


class _StepLocator:
    """Finds the interval at which the level steps, against the daily profile of the week before `first_index`."""

    def __init__(self, series: SiteSeries, test: LevelTest, power_kw: Floats, first_index: int) -> None:
        self._test, self._power_kw, self._first_index = test, power_kw, first_index
        steps_per_day = DAY_S // series.step_s
        indices = np.arange(first_index - _PROFILE_DAYS * steps_per_day, first_index)
        terms = np.array([power_kw[indices.clip(0)], test.compute_modulation(indices.clip(0))])
        terms[:, np.isnan(terms).any(0) | (indices < 0)] = 0
        total_kw, total_modulation = terms.reshape(2, _PROFILE_DAYS, steps_per_day).sum(1)
        self._profile = total_kw / np.where(total_modulation > 0, total_modulation, np.nan)

    def locate(self, change: LevelChange, start_index: int, end_index: int, is_return: bool) -> int:
        """Return the index in the given range that minimizes the absolute errors of the two levels."""
        indices = np.arange(start_index, min(end_index, len(self._power_kw)))
        old_kw = self._profile[(indices - self._first_index) % len(self._profile)]
        old_kw = old_kw * self._test.compute_modulation(indices)
        power_kw = self._power_kw[indices]
        gains_kw = np.nan_to_num(np.abs(power_kw - change.to_new_level(old_kw)) - np.abs(power_kw - old_kw))
        totals_kw = np.append(0, np.cumsum(-gains_kw if is_return else gains_kw))
        return int(start_index + len(totals_kw) - 1 - totals_kw[::-1].argmax())
