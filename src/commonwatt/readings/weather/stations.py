"""Reads weather files: Open-Meteo, NASA POWER, PVGIS, NSRDB, or any table with time and weather columns."""

import re
import time
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from commonwatt.core.arrays import Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.errors import ReadingsError
from commonwatt.readings.io.table import Table, normalize_header
from commonwatt.readings.raw_channels import Assumption, WeatherChannel
from commonwatt.readings.resampling import interval_detection
from commonwatt.readings.schema_inference import row_groups, utc_conversion, vendor_layouts
from commonwatt.readings.schema_inference.timeline import Timeline, infer_timeline
from commonwatt.readings.unused_columns import describe_unused_columns
from commonwatt.readings.weather import columns
from commonwatt.settings.inputs import InputSettings

_SATELLITE_LAYOUTS = (vendor_layouts.PVGIS, vendor_layouts.NSRDB)
"""Layouts whose irradiance is instantaneous rather than an interval mean."""
_NUMBER_PATTERN = r"-?\d+(?:[.,]\d+)?"

Coordinates = tuple[float, float]
"""(latitude, longitude) in degrees."""


@dataclass(frozen=True)
class Station:
    """The weather of one location: a whole table, or its rows for one site."""

    name: str
    named: bool
    """Whether `name` comes from a site column, rather than from the file name."""
    layout: vendor_layouts.VendorLayout
    place: Coordinates | None
    timeline: Timeline
    weather: columns.WeatherColumns
    rows: row_groups.RowSelection

    def select_site_columns(self, site_name: str, settings: InputSettings) -> "Station":
        """Return this station with the columns of `site_name`, if it is a wide table with columns for each site."""
        if all(len(candidates) == 1 for candidates in self.weather.candidates.values()):
            return self
        weather = columns.select_weather_columns(self.timeline.table, self.weather.candidates, settings, site_name)
        return replace(self, weather=weather)

    def build_channels(self, default_timezone: str | None) -> tuple[list[WeatherChannel], list[Assumption]]:
        """Return one channel per variable. `default_timezone` applies if the file gives no UTC offset or time zone."""
        timezone = self.timeline.timezone or default_timezone
        utc_rows = utc_conversion.convert_rows_to_utc(self.timeline, self.rows, None, timezone)
        step_s = self._infer_step_s(utc_rows.timestamp_s)
        available_s = self.weather.get_available_times_s(self.rows, timezone)
        is_end_labeled = self.layout is vendor_layouts.OPEN_METEO or self.timeline.label == "end"
        # Open-Meteo's forecasts and its reanalysis have one layout. Only a forecast extends into the future.
        is_archive = self.layout.is_weather and bool(utc_rows.timestamp_s.max(initial=0) <= time.time())
        channels = []
        for variable in self.weather.variables:
            span_s = step_s if self._is_interval_mean(variable) else 0
            start_s = utc_rows.timestamp_s - (span_s if is_end_labeled else 0)
            channel = variable.build_channel(self.rows, start_s, span_s, available_s)
            channels.append(replace(channel, is_archive=is_archive))
        return channels, [*self.timeline.assumptions, *self.weather.assumptions, *utc_rows.assumptions]

    def _infer_step_s(self, timestamps_s: Ints) -> int:
        """Return the sampling interval: 0 if it is irregular, and one hour if it cannot be inferred."""
        interval = interval_detection.infer_sampling_interval(np.unique(timestamps_s))
        if not interval:
            return 3600
        if interval.step_s >= DAY_S:
            raise ReadingsError(f"{self.timeline.table.source} has at most one value per day; download hourly weather.")
        return interval.step_s if interval.regular else 0

    def _is_interval_mean(self, variable: columns.WeatherVariable) -> bool:
        if self.layout is vendor_layouts.NASA_POWER or variable.has_canonical_header:
            return True
        return not (variable.is_instantaneous or self.layout in _SATELLITE_LAYOUTS)


def read_stations(table: Table, settings: InputSettings) -> list[Station]:
    """Return the stations in `table`, or an empty list if it has no weather column.

    Only `date_order`, `decimal` and `weather_is` of `settings` apply; the other options describe the readings.
    """
    settings = InputSettings(date_order=settings.date_order, decimal=settings.decimal, weather_is=settings.weather_is)
    preamble = table.preamble.lower()
    layout = vendor_layouts.detect_layout(table)
    timeline = infer_timeline(table, vendor_layouts.GENERIC_LAYOUT, settings)
    latitude, longitude = (_find_preamble_number(preamble, name) for name in ("latitude", "longitude"))
    if timeline.offset_s is None and (offset_s := _infer_utc_offset_s(table, layout, longitude)) is not None:
        timeline = replace(timeline, offset_s=offset_s, timezone=None)
    weather = columns.find_vendor_weather_columns(timeline.table, settings)
    coordinates = None if latitude is None or longitude is None else (latitude, longitude)
    site_column = column.as_text() if (column := timeline.table.find_column("site")) else None
    candidates = (source for alternatives in weather.candidates.values() for parts in alternatives for source in parts)
    used_columns = {column, *weather.source_columns, *candidates}
    if unused_names := [other.name for other in timeline.table.columns if other not in used_columns and other.sample]:
        note = describe_unused_columns("weather", unused_names, is_overridable=True)
        timeline = replace(timeline, assumptions=[*timeline.assumptions, note])
    return [
        Station(site_name or table.stem, bool(site_name), layout, coordinates, timeline, weather, rows)
        for (site_name,), rows in row_groups.group_rows(timeline.table, [site_column])
        if weather.variables
    ]


def _infer_utc_offset_s(table: Table, layout: vendor_layouts.VendorLayout, longitude: float | None) -> int | None:
    """Return the fixed UTC offset of a vendor's timestamps, or None if `layout` does not define one."""
    preamble = table.preamble.lower()
    if layout is vendor_layouts.NASA_POWER:
        return _infer_nasa_power_offset_s(table, longitude)
    if layout is vendor_layouts.OPEN_METEO:
        return round(_find_preamble_number(preamble, "utc offset seconds") or 0)
    if layout is vendor_layouts.NSRDB:
        return round(3600 * (_find_preamble_number(preamble, "time zone") or 0))
    return 0 if layout is vendor_layouts.PVGIS else None


def _infer_nasa_power_offset_s(table: Table, longitude: float | None) -> int:
    """Apply the time standard in the header or else, for older files, at the end of the file name."""
    standards = re.findall(r"\b(lst|utc)\b", table.preamble.lower()) or re.findall(
        r"\b(lst|utc)\b", normalize_header(table.stem)
    )
    if not standards:
        raise ReadingsError(
            f"{table.source} does not state whether its times are LST, the default of NASA POWER, or UTC; "
            "add _LST or _UTC to the end of its name."
        )
    if standards[-1] == "utc":
        return 0
    if longitude is None:
        raise ReadingsError(f"{table.source} is in local solar time but has no longitude; download it again in UTC.")
    return 3600 * round(longitude / 15)  # NASA's local solar time (LST) is that of the nearest 15° meridian.


def _find_preamble_number(preamble: str, name: str) -> float | None:
    """Return the number in the cell below `name` in `preamble`, or else the number that follows `name`."""
    rows = [line.split(";") for line in preamble.splitlines()]
    for keys, values in pairwise(rows):
        for key, value in zip(keys, values, strict=False):
            if len(keys) > 3 and normalize_header(key) == name and re.fullmatch(_NUMBER_PATTERN, value.strip()):
                return float(value.replace(",", "."))
    match = re.search(rf"{name.replace(' ', '.')}(?: \(decimal degrees\))?[\s:;]+({_NUMBER_PATTERN})", preamble)
    return float(match[1].replace(",", ".")) if match else None
