"""Resamples covariate channels onto a site's grid. A value holds for its whole row, and is never interpolated."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S, to_local_time_s
from commonwatt.core.series import Covariate
from commonwatt.core.time_zones import to_utc
from commonwatt.readings import limits
from commonwatt.readings.raw_channels import CovariateChannel
from commonwatt.readings.resampling.grid import TimeGrid, resample_mean

_ALWAYS_AVAILABLE_S = limits.MIN_TIMESTAMP_S + DAY_S
"""An `available_s` up to this stands for an empty cell."""
_MAX_MAGNITUDE = 1e15
_MAX_SPACING_RATIO = 1.2
"""Months, and days with a clock change, differ in length by less than this."""
_MIN_REGULAR_FRACTION = 0.6


def align_covariate(grid: TimeGrid, timezone: str, sources: Sequence[Sequence[CovariateChannel]]) -> Covariate:
    """Return one covariate from `sources`, each a list of channels that form one table. A later source prevails."""
    issues = [issue for channels in sources for issue in _resample_issues(grid, timezone, channels)]
    values, available_s = map(np.array, zip(*issues, strict=True))
    is_future = sources[0][0].is_future
    if is_future and (available_s <= _ALWAYS_AVAILABLE_S).all():
        merged = Covariate(values).get_latest_available(np.arange(grid.length), np.array(0))
        return Covariate(merged[None])
    if not is_future:
        available_s = np.maximum(available_s, grid.start_s + grid.step_s * np.arange(1, grid.length + 1))
    order = np.argsort(available_s, axis=0, kind="stable")
    return Covariate(np.take_along_axis(values, order, 0), np.take_along_axis(available_s, order, 0), is_future)


def _resample_issues(grid: TimeGrid, timezone: str, channels: Sequence[CovariateChannel]) -> list[tuple[Floats, Ints]]:
    """Return the values and their availability on `grid`, from each interval's oldest issue to its newest."""
    first = channels[0]
    times_s, values = np.concatenate([[item.times_s, item.values] for item in channels], axis=1)
    values = np.where(np.abs(values) <= _MAX_MAGNITUDE, values, np.nan)
    available_s = np.concatenate(
        [np.zeros(len(item.values), int) if item.available_s is None else item.available_s for item in channels]
    )
    unique_times_s, time_ranks = np.unique(times_s.astype(int), return_inverse=True)
    # A table that lists only the times at which a flag is true implies that it is false at all others.
    is_sparse_flag = first.is_future and not first.span_s and (values[~np.isnan(values)] == 1).all()
    starts_s, durations_s = _infer_periods_s(unique_times_s, first, grid.step_s, timezone, is_sparse_flag)
    start_s, duration_s = starts_s[time_ranks], durations_s[time_ranks]
    if not first.is_future:
        available_s = np.where(available_s > _ALWAYS_AVAILABLE_S, available_s, start_s + duration_s)

    rows = np.flatnonzero(~np.isnan(values) & (start_s < grid.end_s) & (start_s + duration_s > grid.start_s))
    rows = rows[np.lexsort((available_s[rows], start_s[rows]))]
    is_replaced = (np.diff(start_s[rows], append=-1) == 0) & (np.diff(available_s[rows], append=-1) == 0)
    rows = rows[~is_replaced]
    newer_counts = np.searchsorted(start_s[rows], start_s[rows], "right") - 1 - np.arange(len(rows))
    issues = [(np.zeros(grid.length, np.float32), np.zeros(grid.length, int))] if is_sparse_flag else []
    for newer_count in reversed(range(min(newer_counts.max(initial=0) + 1, limits.MAX_FORECAST_ISSUES))):
        issue = rows[newer_counts == newer_count]
        means = resample_mean(grid, start_s[issue], duration_s[issue], values[issue], 0.5)
        issues.append((means, _compute_available_s(grid, start_s[issue], duration_s[issue], available_s[issue])))
    return issues


def _infer_periods_s(
    times_s: Ints, channel: CovariateChannel, default_s: int, timezone: str, is_sparse: bool
) -> tuple[Ints, Ints]:
    """Return the start and the duration of the rows at the ascending `times_s`.

    A row lasts until the next one, unless that leaves a gap in an otherwise regular table.
    """
    if channel.label == "end":
        _, durations_s = _infer_periods_s(
            -times_s[::-1], replace(channel, label="start"), default_s, timezone, is_sparse
        )
        return times_s - durations_s[::-1], durations_s[::-1]
    spacings_s = np.diff(times_s)
    if channel.span_s:
        spacings_s = np.append(spacings_s, channel.span_s)
        return times_s, np.where(spacings_s < _MAX_SPACING_RATIO * channel.span_s, spacings_s, channel.span_s)
    if channel.is_daily and (is_sparse or not len(spacings_s) or np.median(spacings_s) < _MAX_SPACING_RATIO * DAY_S):
        next_day_s = to_utc(to_local_time_s(times_s, timezone) + DAY_S, timezone)[0]
        return times_s, np.minimum(next_day_s - times_s, np.append(spacings_s, 2 * DAY_S))
    if is_sparse or len(spacings_s) < 2:
        shortest_s = spacings_s.min() if len(spacings_s) else default_s
        return times_s, np.full(len(times_s), default_s if is_sparse and shortest_s > 3600 else shortest_s)
    previous_s, next_s = np.append(spacings_s[1], spacings_s[:-1]), np.append(spacings_s[1:], spacings_s[-2])
    is_repeated = np.abs(np.log(spacings_s / previous_s)) < np.log(_MAX_SPACING_RATIO)
    if is_repeated.mean() >= _MIN_REGULAR_FRACTION:
        is_gap = spacings_s > _MAX_SPACING_RATIO * np.maximum(previous_s, next_s)
        spacings_s = np.where(is_gap, np.minimum(previous_s, next_s), spacings_s)
    return times_s, np.append(spacings_s, spacings_s[-1])


def _compute_available_s(grid: TimeGrid, start_s: Ints, duration_s: Ints, available_s: Ints) -> Ints:
    """Return, for each interval, when the last of the rows that overlap it became available."""
    interval_start_s = grid.start_s + grid.step_s * np.arange(grid.length)
    covering_rows = np.searchsorted(start_s, interval_start_s, "right") - 1
    is_covered = np.append(start_s + duration_s, 0)[covering_rows] > interval_start_s
    result_s = np.append(available_s, 0)[covering_rows] * is_covered
    np.maximum.at(result_s, np.maximum((start_s - grid.start_s) // grid.step_s, 0), available_s)
    return result_s
