"""Loads each site's weather channels from the source that `--weather` names."""

import math
import time
from dataclasses import dataclass
from functools import cached_property

from commonwatt.core.series import SiteInfo
from commonwatt.errors import ReadingsError
from commonwatt.readings.io import table_loading
from commonwatt.readings.raw_channels import Assumption, WeatherChannel
from commonwatt.readings.resampling.grid import TimeGrid
from commonwatt.readings.site_names import normalize_site_name
from commonwatt.readings.weather import stations
from commonwatt.readings.weather.stations import Coordinates, Station
from commonwatt.settings.inputs import InputSettings

OPEN_METEO = "open-meteo"
_SAME_LOCATION_RADIUS_KM = 50
_DISTANCE_WARNING_KM = 200
_KM_PER_DEGREE = 111.2
_CACHE_TTL_S = 3600
"""How long a long-running process reuses an Open-Meteo response."""
_ERROR_TTL_S = 300


@dataclass(frozen=True)
class _CacheEntry:
    fetched_s: float
    grid: TimeGrid
    result: list[WeatherChannel] | ReadingsError

    def is_valid_for(self, grid: TimeGrid, now_s: float) -> bool:
        """Return whether the entry has not expired at `now_s` and covers `grid`."""
        return (
            now_s - self.fetched_s <= (_ERROR_TTL_S if isinstance(self.result, ReadingsError) else _CACHE_TTL_S)
            and grid.start_s >= self.grid.start_s
            and grid.end_s <= self.grid.end_s + _CACHE_TTL_S
        )


class WeatherSource:
    """The weather files or the Open-Meteo API.

    If the weather is `required`, as in training, a failure to load it raises. Otherwise it becomes an assumption.
    """

    def __init__(self, settings: InputSettings, *, required: bool) -> None:
        self._settings = settings
        self._is_required = required
        self._cache: dict[Coordinates, _CacheEntry] = {}
        self._last_failure_s = -math.inf

    def load_channels(
        self, info: SiteInfo, grid: TimeGrid, is_timezone_known: bool
    ) -> tuple[list[WeatherChannel], list[Assumption]]:
        """Return the weather channels for the site `info` over `grid`, and the assumptions made."""
        if not self._settings.weather:
            return [], []
        try:
            if str(self._settings.weather).lower() == OPEN_METEO:
                return self._fetch_from_open_meteo(info, grid)
            return self._load_from_files(info, is_timezone_known)
        except ReadingsError as error:
            if self._is_required:
                raise
            return [], [Assumption(f"Continuing without the weather: {error}")]

    def _fetch_from_open_meteo(self, info: SiteInfo, grid: TimeGrid) -> tuple[list[WeatherChannel], list[Assumption]]:
        from commonwatt.readings.weather import open_meteo

        if info.latitude is None or info.longitude is None:
            raise ReadingsError(
                f"Open-Meteo requires the coordinates of site {info.name!r}; set its latitude and longitude in --sites."
            )
        coordinates = round(info.latitude, 2), round(info.longitude, 2)
        now_s = time.time()
        entry = self._cache.get(coordinates)
        if entry is None or not entry.is_valid_for(grid, now_s):
            # During an outage, retries for every location would delay the forecasts of a large fleet by hours.
            allow_retries = now_s - self._last_failure_s > _ERROR_TTL_S
            try:
                channels = open_meteo.fetch_weather(*coordinates, grid.start_s, grid.end_s, allow_retries=allow_retries)
                entry = _CacheEntry(now_s, grid, channels)
            except ReadingsError as error:
                entry, self._last_failure_s = _CacheEntry(now_s, grid, error), time.time()
            self._cache[coordinates] = entry
        if isinstance(entry.result, ReadingsError):
            raise entry.result
        if open_meteo.lacks_previous_runs(entry.result, grid.end_s):
            message = (
                "The Open-Meteo server has no _previous_day data at the end of the readings, so there are no weather "
                "forecasts; synchronize those variables on the server at OPEN_METEO_URL, or pass a file to --weather."
            )
            return entry.result, [Assumption(message)]
        return entry.result, []

    @cached_property
    def _stations(self) -> list[Station]:
        all_stations = []
        for table in table_loading.iter_timestamped_tables(self._settings.weather or "", self._settings.encoding):
            if not (table_stations := stations.read_stations(table, self._settings)):
                raise ReadingsError(
                    f"{table.source} has no weather column among {table.header_summary}; "
                    "name one temperature_c or ghi_wm2, after the site's name if each site has its own."
                )
            all_stations += table_stations
        return all_stations

    def _load_from_files(
        self, info: SiteInfo, is_timezone_known: bool
    ) -> tuple[list[WeatherChannel], list[Assumption]]:
        selected_stations, assumptions = _select_stations(self._stations, info)
        channels = []
        for station in selected_stations:
            site_station = station.select_site_columns(info.name, self._settings)
            station_channels, station_assumptions = site_station.build_channels(
                info.timezone if is_timezone_known else None
            )
            channels += station_channels
            assumptions += station_assumptions
        return channels, assumptions


def _select_stations(candidates: list[Station], info: SiteInfo) -> tuple[list[Station], list[Assumption]]:
    """Select the stations named like the site; otherwise the nearest unnamed ones; otherwise all unnamed ones."""
    normalized_name = normalize_site_name(info.name)
    name_matches = [station for station in candidates if normalize_site_name(station.name) == normalized_name]
    if name_matches:
        return [station for station in name_matches if station.name == info.name] or name_matches, []
    unnamed_stations = [station for station in candidates if not station.named]
    if not unnamed_stations:
        return [], [Assumption(f"The weather files have no rows for site {info.name!r}, so it has no weather.")]
    locations = [station.place for station in unnamed_stations if station.place]
    if not locations:
        return unnamed_stations, []
    if info.latitude is None or info.longitude is None:
        if max(_compute_distance_km(location, locations[0]) for location in locations) > _SAME_LOCATION_RADIUS_KM:
            message = f"The weather files cover several locations, and site {info.name!r} has no coordinates"
            return [], [Assumption(f"{message}; set its latitude and longitude in --sites.", unsafe=True)]
        return unnamed_stations, []
    site_location = info.latitude, info.longitude

    def compute_station_distance_km(station: Station) -> float:
        return _compute_distance_km(station.place or site_location, site_location)

    nearest_km = min(_compute_distance_km(location, site_location) for location in locations)
    nearby_stations = [
        station
        for station in sorted(unnamed_stations, key=compute_station_distance_km)
        if compute_station_distance_km(station) <= nearest_km + _SAME_LOCATION_RADIUS_KM
    ]
    if nearest_km > _DISTANCE_WARNING_KM:
        message = f"The weather of site {info.name!r} is from {nearest_km:,.0f} km away; check the coordinates of both."
        return nearby_stations, [Assumption(message)]
    return nearby_stations, []


def _compute_distance_km(first: Coordinates, second: Coordinates) -> float:
    """Return the equirectangular approximation of the distance between two locations."""
    (first_latitude, first_longitude), (second_latitude, second_longitude) = first, second
    longitude_difference_deg = (first_longitude - second_longitude + 180) % 360 - 180
    east_deg = longitude_difference_deg * math.cos(math.radians((first_latitude + second_latitude) / 2))
    return _KM_PER_DEGREE * math.hypot(first_latitude - second_latitude, east_deg)
