"""A series as a table of means by day and block of hours, on which level changes are detected."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.core.time_zones import get_utc_offsets_s

_PV_DAY_END_S = 21 * 3600
_Clock = str | int
"""A time zone, or a fixed UTC offset in seconds."""


class DayBlocks:
    """Days end at local midnight, or for a located PV site at 21:00 solar time. Blocks last at least one step."""

    def __init__(self, series: SiteSeries, block_s: int) -> None:
        clock, self._length = _get_clock(series), len(series.power_kw)
        self.block_count = _count_blocks(series, block_s)
        first_day, last_day = _find_days(clock, series.get_times_s(np.array([0, self._length - 1]))).tolist()
        self.epoch_days = np.arange(first_day, last_day + 1)
        edges = -((series.start_s - _compute_edges_s(clock, first_day, last_day, self.block_count)) // series.step_s)
        self.day_starts = edges[:: self.block_count]
        """The first index of each day, and of the day after the last. They may lie outside the series."""
        self.block_ends = edges[1:].reshape(-1, self.block_count)
        self._edges = np.maximum.accumulate(edges).clip(0, self._length)

    def compute_means(self, values: Floats) -> Floats:
        """Return the means [day, block] of `values`; NaN for a block without any."""
        terms, missing_indices = np.append(values, np.float32(0)), np.flatnonzero(np.isnan(values))
        terms[missing_indices] = 0
        counts = np.diff(self._edges - np.searchsorted(missing_indices, self._edges)).astype(np.float32)
        counts[counts == 0] = np.nan
        return (np.add.reduceat(terms, self._edges)[:-1] / counts).reshape(-1, self.block_count)


def find_surrounding_edges(series: SiteSeries, index: int, block_s: int) -> tuple[int, int]:
    """Return the last edge of `DayBlocks` up to `index`, and the first after it. They may lie outside the series."""
    time_s = series.start_s + index * series.step_s
    start_s, end_s = _find_block_s(_get_clock(series), time_s, _count_blocks(series, block_s))
    return -((series.start_s - start_s) // series.step_s), -((series.start_s - end_s) // series.step_s)


@lru_cache(1024)
def _find_block_s(clock: _Clock, time_s: int, block_count: int) -> tuple[int, int]:
    day = _find_days(clock, np.array([time_s])).item()
    edges_s = _compute_edges_s(clock, day - 1, day + 1, block_count)
    return int(edges_s[edges_s <= time_s].max()), int(edges_s[edges_s > time_s].min())


def _count_blocks(series: SiteSeries, block_s: int) -> int:
    return DAY_S // max(block_s, series.step_s)


def _get_clock(series: SiteSeries) -> _Clock:
    info = series.info
    if info.kind == "pv" and info.longitude is not None:
        return round(info.longitude / 15) * 3600 + DAY_S - _PV_DAY_END_S
    return info.timezone


def _get_offsets_s(clock: _Clock, times_s: Ints) -> Ints:
    return get_utc_offsets_s(times_s, clock) if isinstance(clock, str) else np.full(len(times_s), clock)


def _find_days(clock: _Clock, times_s: Ints) -> Ints:
    return (times_s + _get_offsets_s(clock, times_s)) // DAY_S


def _compute_edges_s(clock: _Clock, first_day: int, last_day: int, block_count: int) -> Ints:
    local_s = np.arange(first_day * block_count, (last_day + 1) * block_count + 1) * DAY_S // block_count
    return local_s - _get_offsets_s(clock, local_s - _get_offsets_s(clock, local_s))


class Window(NamedTuple):
    """The half-open range of days that may be the first at a new level."""

    start_day: int
    end_day: int
    starts_within_day: bool = False
    """True if only the later part of the first day is at that level."""


def get_preceding_days(values: Any, day_count: int) -> np.ndarray:
    """Return a view [day, lag, ...] of the `day_count` days before each day of `values`, oldest first."""
    padded = np.concatenate([np.zeros((day_count, *values.shape[1:]), values.dtype), values])
    return as_strided(padded, (len(values), day_count, *values.shape[1:]), (padded.strides[0], *padded.strides))
