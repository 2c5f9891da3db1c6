"""Builds a site's series from its raw channels and the sites file, events file and weather named in the settings."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol, TypeVar

import numpy as np

from commonwatt.core.arrays import Floats
from commonwatt.core.copying import replace_fields
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import (
    Conventions,
    DeclaredEvent,
    ForecastWeather,
    MeterAbsences,
    Meters,
    SiteInfo,
    SiteSeries,
)
from commonwatt.core.time_zones import get_timezone_country, get_utc_offsets_s
from commonwatt.errors import ReadingsError
from commonwatt.readings import events_file, sites_file
from commonwatt.readings.cleaning.pipeline import append_ordinary_readings, clean_readings
from commonwatt.readings.cleaning.pv_checks import check_capacity, check_solar_noon
from commonwatt.readings.cleaning.pv_detection import has_pv_profile
from commonwatt.readings.covariates.sources import CovariateSource
from commonwatt.readings.database.site_definitions import SiteDefinition
from commonwatt.readings.io import file_names
from commonwatt.readings.raw_channels import Assumption, RawChannel, SiteInput, SiteKind, SiteOverrides
from commonwatt.readings.resampling.appending import append_delivery
from commonwatt.readings.resampling.assembly import ResampledReadings, resample_site
from commonwatt.readings.resampling.grid import TimeGrid
from commonwatt.readings.site_names import normalize_site_name
from commonwatt.readings.unused_columns import describe_unused_readings_columns
from commonwatt.readings.weather import alignment
from commonwatt.readings.weather.sources import WeatherSource
from commonwatt.settings.frames import InputFrame
from commonwatt.settings.inputs import InputSettings

T = TypeVar("T")

_MAX_OFFSET_MISMATCH_S = 3 * 3600


class TrainedSite(Protocol):
    """What a run stores about the input of a site."""

    @property
    def step_s(self) -> int: ...

    @property
    def conventions(self) -> Conventions | None: ...


NO_SITES: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True)
class SiteBuildResult:
    series: SiteSeries
    read: ResampledReadings
    """The readings before cleaning."""
    read_as: list[str]
    assumptions: list[Assumption]
    declared_kind: SiteKind | None


class SiteBuilder:
    """Resamples and cleans each site's channels, and attaches its metadata, events and weather.

    `known_sites` holds the sites of a run. If it is not empty, the sites, events and weather files are optional, so
    that forecasts continue when one has been removed since training. `trained_sites` holds their steps and
    conventions.
    """

    def __init__(
        self,
        settings: InputSettings,
        known_sites: Mapping[str, SiteInfo],
        trained_sites: Mapping[str, TrainedSite] = NO_SITES,
    ) -> None:
        self.trained_sites = trained_sites
        self._defined_step_s_by_site: dict[str, int] = {}
        self._metadata_by_site: dict[str, Mapping[str, Any]] = {}
        self._info_by_key: dict[tuple[str, SiteKind, str], tuple[SiteInfo, tuple[DeclaredEvent, ...]]] = {}
        self.settings = settings
        self.known = known_sites
        self.listed_sites = (
            self._read_optional_file(
                settings.sites, "--sites", lambda path: sites_file.read_sites_file(path, settings.encoding)
            )
            or {}
        )
        self._events = self._read_optional_file(
            settings.events,
            "--events",
            lambda path: events_file.read_events(path, settings.date_order, settings.encoding),
        )
        spelling_counts = Counter(map(normalize_site_name, self.listed_sites))
        self._metadata_by_normalized_name = {
            normalize_site_name(name): metadata
            for name, metadata in self.listed_sites.items()
            if spelling_counts[normalize_site_name(name)] == 1
        }
        self.expected = file_names.build_site_aliases(known_sites.keys() | self.listed_sites.keys())
        self._weather_source = WeatherSource(settings, required=not known_sites)
        self._covariate_source = CovariateSource(settings, self.expected.values(), required=not known_sites)

    def define_sites(self, definitions: Mapping[str, SiteDefinition]) -> None:
        """Treat a database's `definitions` as rows of the sites file, which overrides them.

        The copy of a run's metadata also yields to the known sites and the options.
        """
        rows = {}
        option_names = {name for name in ("kind", "timezone") if getattr(self.settings, name)}
        for name, definition in definitions.items():
            if definition.is_added or name not in self.known:
                excluded_names = () if definition.is_added else option_names
                fields = {key: value for key, value in definition.fields.items() if key not in excluded_names}
                rows[name] = fields | self.listed_sites.get(name, {})
        # New dictionaries, because a shallow copy of this builder shares the old ones.
        self.listed_sites, self._metadata_by_site, self._info_by_key = self.listed_sites | rows, {}, {}
        self.expected = file_names.build_site_aliases(self.known.keys() | self.listed_sites.keys())
        self._defined_step_s_by_site = self._defined_step_s_by_site | {
            name: definition.step_s for name, definition in definitions.items() if definition.is_step_fixed
        }

    def _read_optional_file(
        self, path: Path | InputFrame | None, option: str, read_file: Callable[[Path | InputFrame], T]
    ) -> T | None:
        if isinstance(path, Path) and not path.expanduser().exists():
            if not self.known:
                raise ReadingsError(f"There is no file {path}; check the path given to {option}.")
            return None
        return read_file(path) if path else None

    def resolve_site_metadata(self, name: str) -> Mapping[str, Any]:
        """Return the `SiteInfo` fields of site `name`. The sites file overrides the options, which override the run."""
        if (metadata := self._metadata_by_site.get(name)) is None:
            metadata = MappingProxyType(self._merge_metadata(name))
            if name in self.known:  # A service must not keep every name that it is sent.
                self._metadata_by_site[name] = metadata
        return metadata

    def _merge_metadata(self, name: str) -> dict[str, Any]:
        from_run = vars(self.known[name]).copy() if name in self.known else {}
        if from_run.get("timezone") == "UTC":  # The default, which does not imply that the time zone is known.
            del from_run["timezone"]
        from_options = {key: value for key in ("kind", "timezone") if (value := getattr(self.settings, key))}
        from_file = self.listed_sites.get(name, self._metadata_by_normalized_name.get(normalize_site_name(name), {}))
        if "group" in from_file and from_file["group"] != from_run.get("group"):  # The limits stay with the old group.
            from_run = {key: value for key, value in from_run.items() if key not in sites_file.GROUP_LIMIT_KEYS}
        return from_run | from_options | from_file | {"name": name}

    def _resolve_info(self, name: str, kind: SiteKind, timezone: str) -> tuple[SiteInfo, tuple[DeclaredEvent, ...]]:
        """Return the site's metadata and its events."""
        if (key := (name, kind, timezone)) not in self._info_by_key:
            info = _create_site_info(tuple(self.resolve_site_metadata(name).items()), kind, timezone)
            self._info_by_key[key] = info, events_file.select_site_events(self._events or [], name, timezone)
        return self._info_by_key[key]

    def get_overrides(self, name: str) -> SiteOverrides:
        metadata = self.resolve_site_metadata(name)
        return SiteOverrides(metadata.get("kind"), metadata.get("timezone"))

    def extend_readings(self, earlier: SiteBuildResult, delivery: SiteInput) -> ResampledReadings | None:
        """Return the resampled readings of `earlier` with those of `delivery`, if these simply continue them."""
        if delivery.kind not in (None, earlier.declared_kind):
            return None
        return append_delivery(earlier.read, _select_channels_for_kind(delivery.channels, earlier.declared_kind))

    def extend_result(
        self, earlier: SiteBuildResult, site: SiteInput, readings: ResampledReadings
    ) -> SiteBuildResult | None:
        """Return `build` for a result of `extend_readings`, if only ordinary readings are new and nothing is noted."""
        series, settings = earlier.series, self.settings
        has_other_inputs = settings.weather or settings.future_covariates or settings.past_covariates
        if has_other_inputs or site.weather or site.covariates or site.assumptions or earlier.assumptions:
            return None
        has_same_timezone = not site.timezone or (
            series.timezone_known and site.timezone in ("UTC", series.info.timezone)
        )
        if site.name not in self.known or not has_same_timezone:
            return None
        extended = append_ordinary_readings(series, readings.power_kw[0])
        return SiteBuildResult(extended, readings, site.read_as, [], earlier.declared_kind) if extended else None

    def build(
        self, site: SiteInput, meter_absences: MeterAbsences | None = None, readings: ResampledReadings | None = None
    ) -> SiteBuildResult:
        """Build the series of `site`, whose `readings` may be resampled already. Unsafe assumptions are not raised."""
        metadata = self.resolve_site_metadata(site.name)
        declared_timezone = metadata.get("timezone") or site.timezone
        declared_kind = metadata.get("kind") or site.kind
        timezone, is_timezone_known = declared_timezone or "UTC", bool(declared_timezone)
        requested_step_s = int(self.settings.step.total_seconds()) if self.settings.step else None

        trained_site = self.trained_sites.get(site.name)
        trained_step_s = trained_site.step_s if trained_site else self._defined_step_s_by_site.get(site.name)
        if readings is None:
            site = replace(site, channels=_select_channels_for_kind(site.channels, declared_kind))
            readings = resample_site(site, timezone, requested_step_s, trained_step_s)
        assumptions = site.assumptions + readings.assumptions
        kind = declared_kind or _infer_site_kind(site.name, readings, assumptions)
        info, events = self._resolve_info(site.name, kind, timezone)

        grid, measured_weather, forecast_weather = self._load_weather(
            site, info, readings.grid, is_timezone_known, assumptions
        )
        covariates, covariate_assumptions = self._covariate_source.load_covariates(
            info, readings.grid, is_timezone_known, site.covariates
        )
        assumptions += covariate_assumptions + describe_unused_readings_columns(site, covariates)

        series = replace_fields(
            _build_clean_series(info, site, readings, grid, meter_absences or {}, events),
            events=events,
            weather=measured_weather,
            forecast_weather=forecast_weather,
            covariates=covariates,
            timezone_known=is_timezone_known,
            conventions=site.conventions,
        )
        assumptions += _check_daily_resolution(site, readings) + _check_timezone_mismatch(site, timezone, grid)
        if site.name not in self.known:
            assumptions += check_solar_noon(series) + check_capacity(info, readings)
        if assumptions := list(dict.fromkeys(assumptions)):
            series = replace_fields(series, notes=tuple(assumption.text for assumption in assumptions))
        return SiteBuildResult(series, readings, site.read_as, assumptions, declared_kind)

    def _load_weather(
        self, site: SiteInput, info: SiteInfo, grid: TimeGrid, is_timezone_known: bool, assumptions: list[Assumption]
    ) -> tuple[TimeGrid, dict[str, Floats], dict[str, ForecastWeather]]:
        """Return `grid` extended by the forecasts, with the measured and forecast weather. Add to `assumptions`."""
        external_channels, weather_assumptions = (
            self._weather_source.load_channels(info, grid, is_timezone_known)
            if site.channels or site.weather
            else ([], [])
        )
        assumptions += weather_assumptions
        if not (channels := site.weather + external_channels):
            return grid, {}, {}
        assumptions += alignment.check_value_ranges(channels, site.name)
        channels = [channel for channel in map(alignment.drop_out_of_range, channels) if len(channel.values)]
        if grid.length:
            assumptions += alignment.check_measured_forecasts(channels, grid.end_s)
        grid = alignment.extend_grid(grid, channels)
        measured_weather, forecast_weather = alignment.align_weather(grid, channels)
        if external_channels and not (measured_weather or forecast_weather):
            assumptions.append(Assumption(f"The weather covers none of the period of site {site.name!r}."))
        return grid, measured_weather, forecast_weather


def _build_clean_series(
    info: SiteInfo,
    site: SiteInput,
    readings: ResampledReadings,
    grid: TimeGrid,
    absences: MeterAbsences,
    events: Sequence[DeclaredEvent],
) -> SiteSeries:
    """Clean `readings` on `grid`, which is their grid extended to the end of the weather forecasts."""
    meters_kw = readings.power_kw  # [meter, interval]
    faults = readings.faults[0] if len(meters_kw) == 1 else readings.faults.max(0)  # [interval]
    if np.count_nonzero(faults):
        meters_kw = np.where(readings.faults, np.nan, meters_kw)
    if padding_length := grid.length - readings.grid.length:
        meters_kw = np.pad(meters_kw, ((0, 0), (0, padding_length)), constant_values=np.nan)
        faults = np.pad(faults, (0, padding_length))
    in_event, meters = events_file.compute_event_mask(events, grid), None
    if meter_ids := readings.meter_ids:
        customer_types = tuple(map(site.customer_types.get, meter_ids))
        pv_kw = np.array([site.pv_kw.get(meter_id, np.nan) for meter_id in meter_ids], np.float32)
        meters = Meters(meter_ids, meters_kw, customer_types, pv_kw, in_event, absences)
    return clean_readings(info, grid.start_s, grid.step_s, meters_kw, faults, in_event, meters)


def _select_channels_for_kind(all_channels: list[RawChannel], kind: SiteKind | None) -> list[RawChannel]:
    """Keep the channels that measure `kind`: a site may have separate files for generation, import and export."""
    channels = [channel for channel in all_channels if channel.generated == (kind == "pv")] or all_channels
    if kind == "pv":
        return [channel for channel in channels if channel.exported] or channels
    return [replace(channel, sign=-1) if channel.exported else channel for channel in channels]


@lru_cache(2**15)
def _create_site_info(metadata: tuple[tuple[str, Any], ...], kind: SiteKind, timezone: str) -> SiteInfo:
    fields = dict(metadata)
    country = fields.get("country") or get_timezone_country(timezone)
    return replace(SiteInfo(**fields), kind=kind, timezone=timezone, country=country)


def _infer_site_kind(name: str, readings: ResampledReadings, assumptions: list[Assumption]) -> SiteKind:
    """Infer the kind from the daily profile. If it is PV, append that inference to `assumptions`."""
    total_kw = readings.power_kw[0] if len(readings.power_kw) == 1 else np.nansum(readings.power_kw, 0)
    if not has_pv_profile(total_kw, readings.grid.start_s, readings.grid.step_s):
        return "load"
    message = f"Site {name!r} has the daily profile of PV and is read as PV; override with --kind."
    assumptions.append(Assumption(message, is_overridable=True))
    return "pv"


def _check_timezone_mismatch(site: SiteInput, timezone: str, grid: TimeGrid) -> list[Assumption]:
    """Warn if `timezone` is far from the one inferred from the file, since `--timezone` applies to all files."""
    if site.timezone is None or site.timezone in ("UTC", timezone):
        return []
    start_s = np.array([grid.start_s])
    mismatch_s = get_utc_offsets_s(start_s, site.timezone)[0] - get_utc_offsets_s(start_s, timezone)[0]
    if abs(mismatch_s) <= _MAX_OFFSET_MISMATCH_S:
        return []
    problem = f"Site {site.name!r} uses time zone {timezone}, but its file suggests {site.timezone}"
    return [Assumption(f"{problem}; set each site's time zone in a sites file.")]


def _check_daily_resolution(site: SiteInput, readings: ResampledReadings) -> list[Assumption]:
    if readings.grid.step_s < DAY_S or not site.channels:
        return []
    problem = f"{site.channels[0].source} has only daily totals, and forecasting needs the shape of the day"
    return [Assumption(f"{problem}; export the readings by the hour or finer.", unsafe=True)]
