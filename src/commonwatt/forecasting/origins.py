"""Selection of forecast origins, as indices on a series' grid."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, time, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

import numpy as np

from commonwatt.core.arrays import Bools, Ints
from commonwatt.core.local_time import DAY_S, to_local_time_s
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.groups import AnyForecaster, GroupForecaster

_CLOCK_CHANGE_MARGIN_S = 2 * 3600
_LATE_CATCH_UP_S = 2 * DAY_S


def make_origin_resolver(
    sites: Sequence[SiteSeries],
    origin: datetime | Literal["now"] | None,
    latency: timedelta | None = None,
    max_catch_up_s: int = 0,
    neighbor_ends_s: Sequence[int] = (),
) -> Callable[[SiteSeries], int]:
    """Return a function from a site's series to its origin in Unix seconds.

    If `origin` is None, that is the end of the site's readings, or the latest end in `sites` that is at most
    `max_catch_up_s` later. A site without readings takes the latest end in `sites`. A site with a latency of its own,
    which `latency` does not override, takes the latest end among the live sites of the same days, or else the end of
    its readings plus its latency. `neighbor_ends_s` are the ends of live sites or signals outside `sites`.
    """
    now_s = int(datetime.now(UTC).timestamp())
    metered_sites = [series for series in sites if series.raw_end_index]
    ends_s = sorted([*neighbor_ends_s, *(series.raw_end_s for series in metered_sites)])
    live_ends_s = sorted([*neighbor_ends_s, *(site.raw_end_s for site in metered_sites if not site.info.latency_s)])

    def resolve_origin_s(series: SiteSeries) -> int:
        if isinstance(origin, datetime):
            return int(origin.replace(tzinfo=origin.tzinfo or ZoneInfo(series.info.timezone)).timestamp())
        if origin == "now":
            return now_s
        if not series.raw_end_index:
            return ends_s[-1] if ends_s else now_s
        end_s, latency_s = series.raw_end_s, series.info.latency_s if latency is None else 0
        if not latency_s:
            return _find_latest(ends_s, end_s, end_s + max_catch_up_s) or end_s
        last_s = end_s + latency_s + max(max_catch_up_s, _LATE_CATCH_UP_S)
        return _find_latest(live_ends_s, end_s, last_s) or end_s + latency_s

    return resolve_origin_s


def _find_latest(sorted_times_s: Sequence[int], first_s: int, last_s: int) -> int | None:
    count = bisect_right(sorted_times_s, last_s)
    return sorted_times_s[count - 1] if count and sorted_times_s[count - 1] >= first_s else None


def get_interval_index(series: SiteSeries, time_s: int) -> Ints:
    """Return the index of the interval that contains `time_s`, as an array of length 1."""
    return np.array([(time_s - series.start_s) // series.step_s])


def compute_requested_mask(forecaster: AnyForecaster, origins: Ints, is_day_ahead: bool) -> Bools:
    """Return the leads to output as [origin, lead]: all, or with `is_day_ahead` the local day after the origin."""
    series, targets = forecaster.series, origins[:, None] + np.arange(forecaster.horizon)
    if not is_day_ahead:
        return np.ones(targets.shape, bool)
    local_s = to_local_time_s(series.get_times_s(targets.ravel()), series.info.timezone).reshape(targets.shape)
    return local_s // DAY_S == local_s[:, :1] // DAY_S + 1


def find_first_backtest_origin(forecaster: AnyForecaster) -> int:
    """Return the first origin after the training period of all of the forecaster's sites."""
    sites = forecaster.sites if isinstance(forecaster, GroupForecaster) else [forecaster]
    trained_until_s = max(site.model.trained_until_s for site in sites)
    return max(-((forecaster.series.start_s - trained_until_s) // forecaster.series.step_s), 1)


def select_backtest_origins(forecaster: AnyForecaster, issue_at: time | None) -> Ints:
    """Return the origins from the end of training to the end of the readings: all, or one per day at `issue_at`."""
    first_origin, last_origin = find_first_backtest_origin(forecaster), forecaster.series.raw_end_index
    if last_origin <= first_origin:
        return np.arange(0)
    if issue_at is None:
        return np.arange(first_origin, last_origin + 1)
    return select_daily_origins(forecaster.series, first_origin, last_origin + 1, issue_at)


def select_daily_origins(series: SiteSeries, start_index: int, end_index: int, local_time: time) -> Ints:
    """Return the intervals in `start_index:end_index` that contain `local_time`.

    There is exactly one per day, even if a clock change skips or repeats that time.
    """
    # The margin detects a repeated hour whose first occurrence precedes `start_index`.
    edges = np.arange(start_index - _CLOCK_CHANGE_MARGIN_S // series.step_s, end_index + 1)
    local_edges_s = to_local_time_s(series.get_times_s(edges), series.info.timezone)
    # The day number increments at the first edge after `local_time`.
    day_numbers = (local_edges_s - local_time.hour * 3600 - local_time.minute * 60 - 1) // DAY_S
    origins = edges[:-1][np.diff(np.maximum.accumulate(day_numbers)) > 0]
    return origins[origins >= start_index]
