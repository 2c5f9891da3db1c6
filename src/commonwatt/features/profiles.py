"""Daily profiles: statistics of each time of day over the last four weeks.

`values` are [..., step] on the whole grid. A profile is computed only for the dates that the grid indices `steps` can
look up.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from commonwatt.core.array_operations import convolve_rows, replace_nan_with_zero, take_steps
from commonwatt.core.arrays import Bools, Floats
from commonwatt.core.batches import group_indices
from commonwatt.features.calendar_grid import CalendarGrid

WINDOW_DAYS = 28
_LOOKUP_DAYS = 2
"""A profile is looked up a day before an anchor, and some hours around that."""
_EXTRA_LATEST_DAYS, _EXTRA_WEEKLY_DAYS = 2, 6
HISTORY_DAYS = _LOOKUP_DAYS + 2 * WINDOW_DAYS
"""How far before `steps` the profiles read `values`."""
_QUANTILE_WINDOW_DAYS = 14
_ALL_STEPS = slice(0, None)

_LAG_DAYS = np.arange(WINDOW_DAYS)
_SHORT_TERM_KERNEL = tuple((0.5 ** (_LAG_DAYS / 1.5)).tolist())
_LONG_TERM_KERNEL = tuple((0.5 ** (_LAG_DAYS / 7)).tolist())
_DAY_TYPE_KERNEL = tuple((0.5 ** (_LAG_DAYS / 9)).tolist())
_WEEKLY_KERNEL = tuple(((_LAG_DAYS % 7 == 0) * 0.5 ** (_LAG_DAYS / 28)).tolist())


@dataclass
class ProfileMemo:
    """One site's profiles from the values before the grid index `end_index`, stacked as [date, slot]."""

    end_cell: int = -1
    end_index: int = 0
    table: Floats | None = None


def compute_profiles(
    grid: CalendarGrid, values: Floats, steps: slice = _ALL_STEPS, memos: Sequence[ProfileMemo] = ()
) -> dict[str, Floats]:
    """Compute each profile of `values` by cell, from that cell and the same slot of earlier days.

    All end at `find_end_cell`. `latest` and `weekly` start earlier than the others, since they are read further back.
    With each site's memo of `steps` that have the same start, only the slots with new values are computed.
    """
    profiles = (
        _update_profiles(grid, values, steps, memos) if memos else _compute_slots(grid, values, steps, slice(None))
    )
    return {name: profile.reshape(*profile.shape[:-2], -1) for name, profile in profiles.items()}


def _update_profiles(
    grid: CalendarGrid, values: Floats, steps: slice, memos: Sequence[ProfileMemo]
) -> dict[str, Floats]:
    end_cell, table = find_end_cell(grid, steps), None
    known_ends = [memo.end_index if memo.end_cell == end_cell else 0 for memo in memos]
    for sites in group_indices(known_ends, len(memos)):
        is_new_cell = (grid.index_by_cell >= known_ends[sites[0]]) & (grid.index_by_cell < steps.stop)
        is_new_slot = is_new_cell.reshape(grid.date_count, -1).any(0) | (not known_ends[sites[0]])
        profiles = _compute_slots(grid, values[sites], steps, is_new_slot)
        new_columns = np.concatenate(list(profiles.values()), axis=1)
        site_tables = np.empty((*new_columns.shape[:2], grid.steps_per_day), np.float32)
        if known_ends[sites[0]]:
            site_tables[:] = [memos[site].table for site in sites]
        site_tables[..., is_new_slot] = new_columns
        table = np.empty((len(memos), *site_tables.shape[1:]), np.float32) if table is None else table
        table[sites] = site_tables
    assert table is not None
    for memo, site_table in zip(memos, table, strict=True):
        memo.end_cell, memo.end_index, memo.table = end_cell, steps.stop, site_table
    row_ends = np.cumsum([profile.shape[1] for profile in profiles.values()])
    return dict(zip(profiles, np.split(table, row_ends[:-1], axis=1), strict=True))


def _compute_slots(grid: CalendarGrid, values: Floats, steps: slice, slots: slice | Bools) -> dict[str, Floats]:
    """Return the profiles as [..., date, slot], for the selected `slots`."""
    dates = _find_dates(grid, steps)
    count, latest_count, weekly_count, window_count = (
        dates.stop - max(dates.start - days, 0) for days in (0, _EXTRA_LATEST_DAYS, _EXTRA_WEEKLY_DAYS, WINDOW_DAYS - 1)
    )
    daily = _reshape_by_local_day(grid, values, _extend_by_window(_extend_by_window(dates)), slots)
    terms = _append_presence(daily)
    long_term = _compute_weighted_mean(terms, _LONG_TERM_KERNEL, window_count)
    squares = _append_presence((daily[..., -window_count:, :] - long_term) ** 2)
    terms, long_term = terms[..., 1 - weekly_count - WINDOW_DAYS :, :], long_term[..., -weekly_count:, :]
    is_rest_day = grid.is_rest_day[dates.stop - terms.shape[-2] : dates.stop, None]
    workday = _compute_weighted_mean(terms * ~is_rest_day, _DAY_TYPE_KERNEL, weekly_count, long_term, 0.5)
    rest_day = _compute_weighted_mean(terms * is_rest_day, _DAY_TYPE_KERNEL, weekly_count, long_term, 1.0)
    day_type, latest = np.where(is_rest_day[-weekly_count:], rest_day, workday), daily[..., -latest_count:, :]
    short_term = _compute_weighted_mean(terms, _SHORT_TERM_KERNEL, latest_count)
    order_statistics = _compute_order_statistics(daily, count)
    return {
        "latest": np.where(np.isnan(latest), short_term, latest),
        "weekly": _compute_weighted_mean(terms, _WEEKLY_KERNEL, weekly_count, day_type, 0.5),
        "short_term": short_term[..., -count:, :],
        "long_term": long_term[..., -count:, :],
        "workday": workday[..., -count:, :],
        "rest_day": rest_day[..., -count:, :],
        "std": np.sqrt(_compute_weighted_mean(squares, _LONG_TERM_KERNEL, count)),
        # Their window is shorter than that of the others, so it can be empty alone.
        **{name: np.where(np.isnan(kw), long_term[..., -count:, :], kw) for name, kw in order_statistics.items()},
    }


def find_end_cell(grid: CalendarGrid, steps: slice) -> int:
    return _find_dates(grid, steps).stop * grid.steps_per_day


def compute_long_term_profile(grid: CalendarGrid, values: Floats, steps: slice = _ALL_STEPS) -> Floats:
    """Compute only the `long_term` profile, for all cells. It is zero on the dates that `steps` cannot look up."""
    dates = _find_dates(grid, steps)
    terms = _append_presence(_reshape_by_local_day(grid, values, _extend_by_window(dates)))
    profile = _compute_weighted_mean(terms, _LONG_TERM_KERNEL, dates.stop - dates.start)
    return _flatten_dates(profile, dates, grid.date_count)


def compute_long_term_utc_profile(grid: CalendarGrid, values: Floats, steps: slice = _ALL_STEPS) -> Floats:
    """Compute the long-term profile over UTC days, indexed by step: the sun and many timers ignore daylight saving."""
    daily = values.reshape(*values.shape[:-1], -1, grid.steps_per_day)
    end_day = -(-(steps.stop or grid.length) // grid.steps_per_day)
    days = slice(max(steps.start // grid.steps_per_day - 1, 0), end_day)
    terms = _append_presence(daily[..., _extend_by_window(days), :])
    return _flatten_dates(_compute_weighted_mean(terms, _LONG_TERM_KERNEL, days.stop - days.start), days, days.stop)


def _find_dates(grid: CalendarGrid, steps: slice) -> slice:
    dates = grid.date_index[steps]
    return slice(max(int(dates.min()) - _LOOKUP_DAYS, 0), int(dates.max()) + 1)


def _extend_by_window(dates: slice) -> slice:
    return slice(max(dates.start - WINDOW_DAYS + 1, 0), dates.stop)


def _reshape_by_local_day(
    grid: CalendarGrid, values: Floats, dates: slice, slots: slice | Bools = slice(None)
) -> Floats:
    return take_steps(values, grid.index_by_cell.reshape(grid.date_count, -1)[dates, slots])


def _flatten_dates(profile: Floats, dates: slice, date_count: int) -> Floats:
    """Convert `profile` [..., date, slot] on `dates` to [..., cell] on all dates."""
    if profile.shape[-2] < date_count:
        padded = np.zeros((*profile.shape[:-2], date_count, profile.shape[-1]), profile.dtype)
        padded[..., dates, :] = profile
        profile = padded
    return profile.reshape(*profile.shape[:-2], -1)


def _make_sliding_windows(daily: Floats, count: int, window_days: int) -> Floats:
    """Return a [..., date, day of window, slot] view for the last `count` dates. Each window ends with its date."""
    *sites, date_count, slot_count = daily.shape
    if (padding_days := count + window_days - 1 - date_count) > 0:
        daily = np.concatenate([np.full((*sites, padding_days, slot_count), np.nan, daily.dtype), daily], axis=-2)
    daily = daily[..., -(count + window_days - 1) :, :]
    return as_strided(daily, (*sites, count, window_days, slot_count), (*daily.strides[:-1], *daily.strides[-2:]))


def _append_presence(daily: Floats) -> Floats:
    """Return [..., date, 2 * slot]: `daily` with zeros for NaN, followed by ones where it has a value."""
    is_present = ~np.isnan(daily)
    values = daily if is_present.all() else replace_nan_with_zero(daily)
    return np.concatenate([values, is_present], axis=-1, dtype=np.float32)


def _compute_weighted_mean(
    terms: Floats, kernel: tuple[float, ...], count: int, prior: Floats | None = None, prior_weight: float = 0.0
) -> Floats:
    """Average over past dates with `kernel`, at the last `count` dates. NaN without data and `prior`.

    `terms` is a result of `_append_presence`.
    """
    sums, slot_count = convolve_rows(terms, kernel, terms.shape[-2] - count), terms.shape[-1] // 2
    total, weight = sums[..., :slot_count], sums[..., slot_count:]
    with np.errstate(invalid="ignore"):
        return total / weight if prior is None else (total + prior_weight * prior) / (weight + prior_weight)


def _compute_order_statistics(daily: Floats, count: int) -> dict[str, Floats]:
    """Compute each slot's rolling median, mean of the two largest values (`high`) and minimum (`low`)."""
    daily = daily[..., 1 - count - _QUANTILE_WINDOW_DAYS :, :]
    windows = _make_sliding_windows(daily, count, _QUANTILE_WINDOW_DAYS)
    sorted_windows = np.ascontiguousarray(windows.swapaxes(-1, -2))  # [..., date, slot, rank]
    sorted_windows.sort()  # NaN sorts last.
    is_present = (~np.isnan(daily)).astype(np.float32)
    value_counts = (
        convolve_rows(is_present, (1.0,) * _QUANTILE_WINDOW_DAYS, daily.shape[-2] - count).clip(1).astype(int)
    )
    window_starts = np.arange(0, sorted_windows.size, _QUANTILE_WINDOW_DAYS).reshape(value_counts.shape)
    lower_median, upper_median, second_largest, maximum = (
        sorted_windows.take(window_starts + rank)
        for rank in ((value_counts - 1) // 2, value_counts // 2, np.maximum(value_counts - 2, 0), value_counts - 1)
    )
    return {
        "median": (lower_median + upper_median) / 2,
        "high": (second_largest + maximum) / 2,
        "low": sorted_windows[..., 0],
    }
