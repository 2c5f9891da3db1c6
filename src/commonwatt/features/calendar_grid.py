"""A site's time grid, padded to whole days, with its local time and calendar."""

from collections.abc import Hashable
from datetime import date

import numpy as np

from commonwatt.core.array_operations import stack_at_offsets
from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.calendars import compute_day_types
from commonwatt.core.local_time import DAY_S, to_local_time_s
from commonwatt.core.series import SiteSeries

_EPOCH = date(1970, 1, 1)


class CalendarGrid:
    """Covers the series' `start_index:end_index`, plus at least `margin_steps` on each side, in whole UTC days.

    UTC days are then the rows of a reshaped array, whichever slice of readings the series holds. A *slot* is a step
    of the local day, and a *cell* is an index into a flattened [local date, slot] array.
    """

    def __init__(self, series: SiteSeries, end_index: int, margin_steps: int, start_index: int = 0) -> None:
        self.step_s = series.step_s
        self.steps_per_day = steps_per_day = round(DAY_S / series.step_s)
        self.start_epoch_step = (
            (series.start_s // series.step_s + start_index - margin_steps) // steps_per_day * steps_per_day
        )
        """The number of steps from 1970-01-01 to grid index 0."""
        self.offset = self.find_offset(series)
        """The grid index of the series' index 0."""
        self.length = -(-(self.offset + end_index + margin_steps) // steps_per_day) * steps_per_day
        self.time_s = series.get_times_s(np.arange(self.length) - self.offset)

        # Load follows civil time, and PV follows solar time.
        is_load = series.info.kind == "load"
        if is_load:
            local_time_s = to_local_time_s(self.time_s, series.info.timezone)
        else:
            local_time_s = self.time_s + _get_solar_offset_s(series)

        # Indexed by step.
        step_epoch_days, self.slot = np.divmod(local_time_s // series.step_s, steps_per_day)
        self.first_epoch_day = int(step_epoch_days.min())
        self.date_index = step_epoch_days - self.first_epoch_day
        self.date_count = int(self.date_index.max()) + 1
        self.cell = self.date_index * steps_per_day + self.slot

        index_by_cell = np.full(self.date_count * steps_per_day, -1)
        index_by_cell[self.cell] = np.arange(self.length)
        self.index_by_cell = np.maximum.accumulate(index_by_cell).clip(0)
        """The grid index of each cell. A cell that daylight saving time skips maps to the preceding step."""

        # Indexed by local date.
        epoch_days = np.arange(self.date_count) + self.first_epoch_day
        self.weekday = (epoch_days + _EPOCH.weekday()) % 7
        padded_days = np.arange(epoch_days[0] - 1, epoch_days[-1] + 2)
        is_weekend, is_holiday, is_rest_day = (
            compute_day_types(padded_days, series.info.country, series.info.timezone)
            if is_load
            else np.zeros((3, len(padded_days)), bool)
        )
        self.is_holiday, self.is_rest_day = is_holiday[1:-1], is_rest_day[1:-1]
        self.is_after_weekend = is_weekend[:-2] & ~is_weekend[1:-1]
        self.is_before_weekend = ~is_weekend[1:-1] & is_weekend[2:]
        self.is_last_weekend_day = is_weekend[1:-1] & ~is_weekend[2:]
        is_year_end = _get_year(epoch_days + 8) > _get_year(epoch_days - 2)
        padded_rest_days = np.pad(self.is_rest_day, 1)
        is_between_rest_days = padded_rest_days[:-2] & padded_rest_days[2:]
        self.is_bridge_day = (is_year_end | is_between_rest_days) & ~self.is_rest_day & is_load
        """Working days between two rest days, or from 24 December to 2 January."""

    def count_steps(self, hours: float) -> int:
        """Convert `hours` to a number of steps, at least 1."""
        return max(1, round(hours * 3600 / self.step_s))

    def find_offset(self, series: SiteSeries) -> int:
        """Return the grid index of index 0 of `series`."""
        return series.start_s // self.step_s - self.start_epoch_step

    def pad(self, values: Floats | None) -> Floats:
        """Copy the series-indexed `values` onto the grid, with NaN elsewhere."""
        return stack_at_offsets([np.empty(0) if values is None else values], [self.offset], self.length)[0]

    def shift_back_days(self, cells: Ints, days: int | Ints) -> Ints:
        """Return the grid index of the same local time `days` days before each of `cells`, clipped to the grid."""
        return self.index_by_cell[np.maximum(cells - days * self.steps_per_day, 0)]

    def count_lookback_days(self, targets: Ints, anchors: Ints) -> Ints:
        """Return the minimum number of local days, at least 1, from each target back to or before its anchor."""
        days = np.maximum(-((anchors - targets) // self.steps_per_day), 1)
        return days + (self.shift_back_days(self.cell[targets], days) > anchors)


def get_calendar_key(series: SiteSeries) -> Hashable:
    """Return a value that is equal for series whose grids over the same period are equal."""
    info = series.info
    clock = (info.timezone, info.country) if info.kind == "load" else _get_solar_offset_s(series)
    return series.step_s, series.start_s % series.step_s, clock


def _get_solar_offset_s(series: SiteSeries) -> int:
    return round((series.info.longitude or 0) / 15) * 3600


def _get_year(epoch_days: Ints) -> Ints:
    return epoch_days.astype("datetime64[D]").astype("datetime64[Y]").astype(int) + _EPOCH.year
