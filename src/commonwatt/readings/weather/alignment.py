"""Resamples weather channels onto a site's time grid.

Resampling of measurements is causal: an interval never uses a value that was measured after the interval's end.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import ForecastWeather
from commonwatt.readings import limits
from commonwatt.readings.raw_channels import Assumption, WeatherChannel
from commonwatt.readings.resampling.grid import TimeGrid, resample_mean

_VALID_RANGES = {"temperature_c": (-90, 65), "ghi_wm2": (-50, 2000), "humidity_pct": (0, 110), "wind_speed_ms": (0, 98)}
_MAX_GRID_EXTENSION_S = 366 * DAY_S
_MAX_WEATHER_FORECAST_S = 17 * DAY_S
_MAX_SPACING_S = 6 * 3600
_TIMESTAMP_TOLERANCE_S = 59
"""A timestamp up to this long before an interval boundary belongs to the next interval."""
_ALWAYS_AVAILABLE_S = np.iinfo(np.int64).min
_NEVER_AVAILABLE_S = np.iinfo(np.int64).max


class _ForecastIssue(NamedTuple):
    """One weather model run on the grid. Each array has one element per interval that the run covers."""

    grid_indices: Ints
    values: Floats
    available_s: Ints


def drop_out_of_range(channel: WeatherChannel) -> WeatherChannel:
    """Return `channel` without NaN and values outside the variable's valid range, such as error codes."""
    min_value, max_value = _VALID_RANGES[channel.name]
    is_valid = (channel.values >= min_value) & (channel.values <= max_value)
    if is_valid.all():
        return channel
    available_s = None if channel.available_s is None else channel.available_s[is_valid]
    return replace(channel, start_s=channel.start_s[is_valid], values=channel.values[is_valid], available_s=available_s)


def check_value_ranges(channels: list[WeatherChannel], site_name: str) -> list[Assumption]:
    """Return an assumption for each channel with over 10% of its sampled values outside the valid range."""
    assumptions = []
    for channel in channels:
        min_value, max_value = _VALID_RANGES[channel.name]
        sample = channel.values[:: len(channel.values) // 1000 + 1]
        invalid_count = ((sample < min_value) | (sample > max_value)).sum()
        if 10 * invalid_count > np.isfinite(sample).sum():
            message = f"Many values of {channel.name} at site {site_name!r} are outside {min_value} to {max_value}"
            assumptions.append(Assumption(f"{message}, and are not used; check its unit."))
    return assumptions


def check_measured_forecasts(channels: list[WeatherChannel], readings_end_s: int) -> list[Assumption]:
    """Warn about measured variables that, like a weather forecast, end hours or days after `readings_end_s`."""
    last_times_s: dict[tuple[str, bool], int] = defaultdict(int)
    for channel in channels:
        if channel.forecast or not channel.is_archive:
            key = channel.name, channel.forecast
            last_times_s[key] = max(last_times_s[key], int(channel.start_s.max()))
    names = [
        name
        for (name, is_forecast), last_s in last_times_s.items()
        if not is_forecast
        and readings_end_s < last_s <= readings_end_s + _MAX_WEATHER_FORECAST_S
        and last_times_s.get((name, True), 0) < readings_end_s
    ]
    if not names:
        return []
    message = (
        f"Measured {', '.join(names)} continues past the last reading, and is never used ahead of a forecast origin; "
        f"if those values are weather forecasts, put them in a column such as forecast_{names[0]}, or give "
        "--weather-is forecast for a file that holds no observations."
    )
    return [Assumption(message)]


def extend_grid(grid: TimeGrid, channels: list[WeatherChannel]) -> TimeGrid:
    """Return `grid` extended to the end of the forecast and inline weather, by at most `_MAX_GRID_EXTENSION_S`."""
    channel_ends_s = [
        int(channel.start_s.max()) + (channel.span_s or 1)
        for channel in channels
        if channel.forecast or channel.span_s is None
    ]
    end_s = min(max([grid.end_s, *channel_ends_s]), grid.end_s + _MAX_GRID_EXTENSION_S)
    return replace(grid, length=_count_intervals_until(grid, end_s))


def align_weather(
    grid: TimeGrid, channels: list[WeatherChannel]
) -> tuple[dict[str, Floats], dict[str, ForecastWeather]]:
    """Return the measured and the forecast weather on `grid`, each keyed by variable name.

    Where `channels` overlap, the earlier one in the list takes precedence.
    """
    measurements: dict[str, Floats] = {}
    issues_by_name: dict[str, list[_ForecastIssue]] = defaultdict(list)
    for channel in channels:
        if channel.forecast:
            issues_by_name[channel.name] += [issue for issue in _split_issues(grid, channel) if len(issue.grid_indices)]
        else:
            values = _resample_to_grid(grid, channel, channel.start_s, channel.values)
            existing_values = measurements.get(channel.name, values)
            measurements[channel.name] = np.where(np.isnan(existing_values), values, existing_values)
    forecasts = {name: _stack_issues(grid, issues) for name, issues in issues_by_name.items() if issues}
    return {name: values for name, values in measurements.items() if np.isfinite(values).any()}, forecasts


def _count_intervals_until(grid: TimeGrid, end_s: int) -> int:
    """Return the number of intervals from the start of `grid` to `end_s`, rounded up."""
    return -((grid.start_s - end_s) // grid.step_s)


def _resample_to_grid(grid: TimeGrid, channel: WeatherChannel, start_s: Ints, values: Floats) -> Floats:
    """Resample the rows `start_s` and `values` of `channel` to shape [grid.length], with NaN where there is no data."""
    if not (start_s[1:] > start_s[:-1]).all():
        # Sort, and average the values of duplicate timestamps.
        start_s, group_indices, counts = np.unique(start_s, return_inverse=True, return_counts=True)
        values = np.bincount(group_indices, values) / counts
    span_s = channel.span_s
    if span_s is None:
        return _average_by_interval(grid, start_s, values)
    spacing_s = span_s or (int(np.median(np.diff(start_s))) if len(start_s) > 1 else grid.step_s)
    is_misaligned_measurement = span_s and (start_s[0] - grid.start_s) % span_s and not channel.forecast
    if span_s and span_s <= grid.step_s and not is_misaligned_measurement:
        return resample_mean(grid, start_s, np.full(len(start_s), span_s), values, 0.5)
    interval_start_s = grid.start_s + np.arange(grid.length) * grid.step_s
    if channel.forecast:
        return _interpolate_forecast(interval_start_s + grid.step_s / 2, start_s + span_s / 2, values, spacing_s)
    return _resample_causally(interval_start_s + grid.step_s, start_s + span_s, values, spacing_s, grid.step_s)


def _average_by_interval(grid: TimeGrid, timestamps_s: Ints, values: Floats) -> Floats:
    """`timestamps_s` must be sorted."""
    grid_indices = (timestamps_s - grid.start_s + _TIMESTAMP_TOLERANCE_S) // grid.step_s
    on_grid = slice(*np.searchsorted(grid_indices, [0, grid.length]))
    with np.errstate(invalid="ignore"):
        sums = np.bincount(grid_indices[on_grid], values[on_grid], grid.length)
        return (sums / np.bincount(grid_indices[on_grid], minlength=grid.length)).astype(np.float32)


def _interpolate_forecast(target_s: Floats, sample_s: Floats, values: Floats, spacing_s: int) -> Floats:
    """Linearly interpolate `values` at `sample_s` [sample] to `target_s` [interval].

    A target is NaN unless it is within half of `spacing_s` of a sample, or in a gap of at most `_MAX_SPACING_S`.
    """
    next_indices = np.minimum(np.searchsorted(sample_s, target_s), len(sample_s) - 1)
    previous_s, next_s = sample_s[np.maximum(next_indices - 1, 0)], sample_s[next_indices]
    is_near_sample = np.minimum(np.abs(next_s - target_s), np.abs(previous_s - target_s)) <= spacing_s / 2
    is_in_short_gap = (previous_s <= target_s) & (target_s <= next_s) & (next_s - previous_s <= _MAX_SPACING_S)
    return np.where(is_near_sample | is_in_short_gap, np.interp(target_s, sample_s, values), np.nan).astype(np.float32)


def _resample_causally(interval_end_s: Ints, measured_s: Ints, values: Floats, spacing_s: int, step_s: int) -> Floats:
    """Return the mean of the `values` measured in each interval, including both of its boundaries.

    An interval without a measurement takes the previous one, or NaN if that is stale. `measured_s` and `values`
    have shape [sample]; `interval_end_s` and the result have shape [interval].
    """
    stop_indices = np.searchsorted(measured_s, interval_end_s, "right")
    start_indices = np.maximum(np.minimum(np.searchsorted(measured_s, interval_end_s - step_s), stop_indices - 1), 0)
    prefix_sums = np.concatenate([[0], np.cumsum(values, dtype=np.float64)])
    means = (prefix_sums[stop_indices] - prefix_sums[start_indices]) / np.maximum(stop_indices - start_indices, 1)
    max_age_s = max(min(spacing_s, _MAX_SPACING_S), step_s)
    is_recent = (stop_indices > 0) & (interval_end_s - measured_s[stop_indices - 1] < max_age_s)
    return np.where(is_recent, means, np.nan).astype(np.float32)


def _split_issues(grid: TimeGrid, channel: WeatherChannel) -> list[_ForecastIssue]:
    """Return one issue per distinct `channel.available_s`, or a single issue for a rolling or undated forecast."""
    if channel.available_s is None or _is_rolling_forecast(channel.start_s, channel.available_s):
        return [_build_issue(grid, grid, channel, np.argsort(channel.start_s, kind="stable"))]
    order = np.lexsort((channel.start_s, channel.available_s))
    issues = []
    for rows in np.split(order, np.flatnonzero(np.diff(channel.available_s[order])) + 1):
        start_index = max(int(channel.start_s[rows[0]] - grid.start_s) // grid.step_s, 0)
        issue_end_s = int(channel.start_s[rows[-1]] + (channel.span_s or grid.step_s))
        stop_index = min(_count_intervals_until(grid, issue_end_s), grid.length)
        if stop_index > start_index:
            subgrid = TimeGrid(grid.start_s + start_index * grid.step_s, grid.step_s, stop_index - start_index)
            issues.append(_build_issue(grid, subgrid, channel, rows))
    return issues


def _is_rolling_forecast(start_s: Ints, available_s: Ints) -> bool:
    """Return whether each valid time has one separately issued forecast, rather than runs that cover many times."""
    return len(np.unique(start_s)) == len(start_s) < 2 * len(np.unique(available_s))


def _build_issue(grid: TimeGrid, subgrid: TimeGrid, channel: WeatherChannel, rows: Ints) -> _ForecastIssue:
    """Resample the time-ordered `rows` of `channel` onto `subgrid`, a slice of `grid`.

    A resampled value becomes available when the last of the rows that it depends on does.
    """
    start_s = channel.start_s[rows]
    values = _resample_to_grid(subgrid, channel, start_s, channel.values[rows])
    subgrid_indices = np.flatnonzero(np.isfinite(values))
    available_s = np.full(len(subgrid_indices), _ALWAYS_AVAILABLE_S)
    if channel.available_s is not None:
        interval_end_s = subgrid.start_s + (subgrid_indices + 1) * subgrid.step_s
        # Interpolation also uses the first row after the interval; inline weather (span_s=None) does not.
        last_rows = np.searchsorted(start_s, interval_end_s - _TIMESTAMP_TOLERANCE_S) - (channel.span_s is None)
        available_s = np.maximum.accumulate(channel.available_s[rows])[last_rows.clip(0, len(rows) - 1)]
    subgrid_offset = (subgrid.start_s - grid.start_s) // grid.step_s
    return _ForecastIssue(subgrid_indices + subgrid_offset, values[subgrid_indices], available_s)


def _stack_issues(grid: TimeGrid, issues: list[_ForecastIssue]) -> ForecastWeather:
    """Stack `issues` into arrays of shape [issue, interval], with each interval's newest issue in the last row."""
    if all(issue.available_s[0] == _ALWAYS_AVAILABLE_S for issue in issues):
        merged_values = np.full((1, grid.length), np.nan, np.float32)
        for issue in reversed(issues):
            merged_values[0, issue.grid_indices] = issue.values
        return ForecastWeather(merged_values)
    grid_indices, values, available_s = (np.concatenate(arrays) for arrays in zip(*issues, strict=True))
    order = np.lexsort((available_s, grid_indices))
    grid_indices, values, available_s = grid_indices[order], values[order], available_s[order]
    newer_issue_counts = np.searchsorted(grid_indices, grid_indices, "right") - 1 - np.arange(len(grid_indices))
    is_retained = newer_issue_counts < limits.MAX_FORECAST_ISSUES
    issue_count = newer_issue_counts[is_retained].max() + 1
    stacked_values = np.full((issue_count, grid.length), np.nan, np.float32)
    stacked_available_s = np.full(stacked_values.shape, _NEVER_AVAILABLE_S)
    stack_indices = issue_count - 1 - newer_issue_counts[is_retained], grid_indices[is_retained]
    stacked_values[stack_indices] = values[is_retained]
    stacked_available_s[stack_indices] = available_s[is_retained]
    return ForecastWeather(stacked_values, stacked_available_s)
