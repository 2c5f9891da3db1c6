"""The daily statistics behind a fit, so that the next day's fit needs the samples of only one more day."""

import numpy as np

from commonwatt.core.arrays import Floats
from commonwatt.core.cache import Arrays
from commonwatt.model.refitting import compute_decayed_sum

MAX_LEAD_DAYS = 12
"""A day's samples come from forecasts that used the fits of up to this many days before."""


class DailySums:
    """Stands in for `compute_decayed_sum` in the fit for the day at index `day_row` of its daily arrays.

    `earlier` holds the `entries` of the previous day's fit, which made the same calls in the same order. If it is
    given, only the rows of the previous day need samples, and only the results of the last `MAX_LEAD_DAYS` are valid.
    """

    def __init__(self, earlier: Arrays | None, day_row: int) -> None:
        self._earlier, self._day_row = earlier, day_row
        self.is_resumed = earlier is not None
        self.entries: dict[str, Floats] = {}

    def __call__(self, daily: Floats, window_days: int, half_life_days: float) -> Floats:
        name = str(len(self.entries))
        if self._earlier is not None:
            put_days(daily, self._day_row - 1, self._earlier[name])
        self.entries[name] = take_days(daily, self._day_row, window_days + MAX_LEAD_DAYS).astype(np.float32)
        return compute_decayed_sum(daily, window_days, half_life_days)


def take_days(daily: Floats, end_row: int, count: int) -> Floats:
    """Return the `count` rows of `daily` before `end_row`, or as many as there are."""
    return daily[max(end_row - count, 0) : end_row]


def put_days(daily: Floats, end_row: int, rows: Floats) -> None:
    """Write `rows` to `daily`, so that they end before `end_row`."""
    count = min(len(rows), end_row)
    daily[end_row - count : end_row] = rows[len(rows) - count :]
