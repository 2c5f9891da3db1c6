"""The readings and weather of sites that share a calendar, stacked on one grid so that features cover all at once."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from commonwatt.core.array_operations import stack_at_offsets
from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.lazy import lazy_property
from commonwatt.core.series import SiteSeries
from commonwatt.features.calendar_grid import CalendarGrid, get_calendar_key
from commonwatt.features.solar import ClearSky


def get_stacking_key(series: SiteSeries) -> Hashable:
    """Return a value that is equal for series that `GriddedSites` can stack."""
    has_location = series.info.latitude is not None
    return get_calendar_key(series), has_location, *sorted(series.weather), "", *sorted(series.forecast_weather)


class GriddedSites:
    """Arrays are [site, step]. That includes those of `clear_sky`, which for one site may be [step]."""

    def __init__(self, all_series: Sequence[SiteSeries], grid: CalendarGrid, clear_sky: ClearSky) -> None:
        first = all_series[0]
        self.grid, self._all_series = grid, all_series
        self.is_pv, self.has_location = first.info.kind == "pv", first.info.latitude is not None
        self.pv_capacity_kw = np.array([[self.is_pv * (site.info.capacity_kw or 0)] for site in all_series], np.float32)
        self.clear_sky = ClearSky(*map(np.atleast_2d, vars(clear_sky).values()))
        self._offsets = [grid.find_offset(series) for series in all_series]
        self.filled_kw = self._stack(series.filled_kw for series in all_series)
        self.weather = {name: self._stack(series.weather[name] for series in all_series) for name in first.weather}
        self.forecast_names = sorted(first.forecast_weather)

    @lazy_property
    def power_kw(self) -> Floats:
        return self._stack(series.power_kw for series in self._all_series)

    def get_weather_forecast(self, name: str, indices: Ints, available_at_s: Ints) -> Floats:
        """Return the newest forecast of variable `name` at the grid `indices`, as [site, *indices.shape]."""
        return np.array(
            [
                series.forecast_weather[name].get_latest_available(indices - offset, available_at_s)
                for series, offset in zip(self._all_series, self._offsets, strict=True)
            ]
        )

    def _stack(self, arrays: Iterable[Floats]) -> Floats:
        return stack_at_offsets(arrays, self._offsets, self.grid.length)
