"""Identifies a table's weather columns and converts them to the canonical units."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.series import WEATHER_VARIABLES
from commonwatt.core.time_zones import to_utc
from commonwatt.errors import ReadingsError
from commonwatt.readings import limits
from commonwatt.readings.io.table import Column, Table, normalize_header, take_first_and_last
from commonwatt.readings.raw_channels import Assumption, IntervalLabel, WeatherChannel
from commonwatt.readings.schema_inference import datetime_parsing, number_parsing, vendor_layouts
from commonwatt.readings.schema_inference.row_groups import RowSelection
from commonwatt.readings.schema_inference.timeline import Timeline
from commonwatt.readings.weather import units
from commonwatt.settings.inputs import InputSettings

_VENDOR_HEADER_PATTERNS = {
    "temperature_c": r"temp|\bt ?2 ?m\b|\btamb\b|\btt tu\b",
    "ghi_wm2": r"\bghi\b|shortwave|allsky sfc sw dwn|^g h\b|global|irradian|straling|strahlung|radia[tcz]|rayonnement",
    "humidity_pct": r"humid|\brh(?: ?2 ?m)?\b|feucht|vochtig|umidita|humedad",
    "wind_speed_ms": r"wind ?(?:speed|geschw|snel)|^ws ?(?:10|2|50) ?m\b|^wind\b|\bvent\b|\bvento\b|\bviento\b",
}
_UNAMBIGUOUS_HEADER_PATTERNS = {
    "temperature_c": r"(?:(?:out(?:door|side)|ambient|air|aussen|buiten) ?)?temp(?:eratu(?:re|r|ur|ra))? (?:deg )?[cf]",
    "ghi_wm2": r"(?:ghi|(?:global (?:horizontal )?|solar )?(?:irradiance|radiation)|globalstrahlung) w ?m ?2",
}
_EXCLUDED_HEADER_PATTERN = re.compile(
    r"apparent|feel|dew|soil|wet|surface|module|panel|cell|inverter|clear ?sky|direct|diffus|terrestrial|gust|specific"
    r"|indoor|inside|\broom|innen|binnen|interieur"
    r"|absolute|\b(?:dni|dhi|min|max|sum|flag|units?|dir|richtung|\d+ ?h ?pa|previous)\b|timestamp|tempo\b|\btemps\b"
)
_TILTED_PLANE_PATTERN = re.compile(r"tilted|\bpoa\b|\bgti\b|^g[bdr]? i\b")
AVAILABLE_AT_HEADERS = ("available at", "issued at", "issue time")
_FORECAST_PREFIX = "forecast "
_CANONICAL_UNITS = {"temperature_c": "°C", "ghi_wm2": "W/m²"}

_ColumnMatch = tuple[str, list[Column]]
"""A variable's canonical name, and the columns whose sum is its value."""
_Candidates = dict[tuple[str, bool], list[list[Column]]]
"""The alternative sets of columns for each (canonical name, whether the header marks a forecast), in file order."""


@dataclass(frozen=True)
class WeatherVariable:
    name: str
    is_forecast: bool
    values: Floats
    has_canonical_header: bool
    """Whether the header is one of `WEATHER_VARIABLES`, rather than a vendor's name."""
    is_instantaneous: bool

    def build_channel(
        self, rows: RowSelection, start_s: Ints, span_s: int | None, available_s: Ints | None
    ) -> WeatherChannel:
        """Return the channel of `rows`. `available_s` applies only to a forecast."""
        available_s = available_s if self.is_forecast else None
        return WeatherChannel(self.name, start_s, span_s, self.values[rows], self.is_forecast, available_s)


@dataclass(frozen=True)
class WeatherColumns:
    variables: list[WeatherVariable] = field(default_factory=list)
    source_columns: list[Column] = field(default_factory=list)
    available_at: tuple[Ints, Ints] | None = None
    """The `available_at` column as (local time, UTC offset), both in seconds with shape [row]."""
    assumptions: list[Assumption] = field(default_factory=list)
    candidates: _Candidates = field(default_factory=dict)

    @property
    def has_forecasts(self) -> bool:
        return any(variable.is_forecast for variable in self.variables)

    def get_available_times_s(self, rows: RowSelection, timezone: str | None) -> Ints | None:
        return self.available_at and convert_available_times_s(self.available_at, rows, timezone)

    def build_channels(
        self, rows: RowSelection, timestamps_s: Ints, label: IntervalLabel, timezone: str | None
    ) -> list[WeatherChannel]:
        """Return the channels of inline weather, whose values belong to the intervals of the readings in `rows`."""
        start_s = timestamps_s - 60 if label == "end" else timestamps_s
        available_s = self.get_available_times_s(rows, timezone) if self.has_forecasts else None
        return [variable.build_channel(rows, start_s, None, available_s) for variable in self.variables]


def convert_available_times_s(available_at: tuple[Ints, Ints], rows: RowSelection, timezone: str | None) -> Ints:
    """Return the `available_at` of `rows` as Unix times. An empty cell means that the row was always available."""
    local_s, offset_s = (array[rows] for array in available_at)
    local_s = np.where(datetime_parsing.is_missing_time(local_s), limits.MIN_TIMESTAMP_S, local_s)
    is_naive = datetime_parsing.is_missing_time(offset_s)
    unique_local_s, inverse_indices = np.unique(local_s, return_inverse=True)
    return np.where(is_naive, to_utc(unique_local_s, timezone or "UTC")[0][inverse_indices], local_s - offset_s)


def find_inline_weather_columns(timeline: Timeline, settings: InputSettings) -> WeatherColumns:
    """Return the weather in a table of readings.

    Columns with canonical names always count. Unambiguous vendor names count only if there is no other weather.
    """
    columns = take_first_and_last(timeline.table.columns, 200)
    matches = _match_canonical_columns(columns)
    if not matches and not settings.weather:
        for name, pattern in _UNAMBIGUOUS_HEADER_PATTERNS.items():
            candidates = [
                column
                for column in columns
                if re.fullmatch(pattern, column.normalized_name) and number_parsing.is_numeric(column)
            ]
            if len(candidates) == 1:
                matches.append((name, candidates))
    return _parse_weather_columns(timeline.table, matches, settings, is_forecast=False)


def find_vendor_weather_columns(table: Table, settings: InputSettings) -> WeatherColumns:
    """Return the weather in a weather file: for each variable, its canonical column or else the first vendor match."""
    candidates: _Candidates = {}
    for name, columns in _match_canonical_columns(table.columns):
        candidates.setdefault((name, _has_forecast_header(columns[0])), []).append(columns)
    canonical_names = {name for name, _ in candidates}
    numeric_columns = [
        column
        for column in table.columns
        if not _EXCLUDED_HEADER_PATTERN.search(column.normalized_name)
        and column.sample
        and number_parsing.is_numeric(column)
    ]
    for name, pattern in _VENDOR_HEADER_PATTERNS.items():
        if name in canonical_names:
            continue
        matching_columns = [
            column
            for column in numeric_columns
            if re.search(pattern, column.normalized_name) and not _TILTED_PLANE_PATTERN.search(column.normalized_name)
        ]
        for column in matching_columns:
            candidates.setdefault((name, _has_forecast_header(column)), []).append([column])
        if name == "ghi_wm2" and not matching_columns and (tilted := _find_tilted_irradiance_columns(numeric_columns)):
            candidates[name, _has_forecast_header(tilted[0])] = [tilted]
    return select_weather_columns(table, candidates, settings)


def select_weather_columns(
    table: Table, candidates: _Candidates, settings: InputSettings, site_name: str | None = None
) -> WeatherColumns:
    """Parse, for each variable of `candidates`, the column named after `site_name` or else the first one."""
    matches, assumptions = [], []
    for (name, _), alternatives in candidates.items():
        columns = alternatives[0]
        if len(alternatives) > 1:
            if site_column := _find_site_column([alternative[0] for alternative in alternatives], site_name):
                columns = [site_column]
            else:
                message = (
                    f"{table.source}: {columns[0].name!r} is read as {name}, with {alternatives[1][0].name!r} "
                    f"left out; name one column {name}, or put each site's name in the header of its column."
                )
                assumptions.append(Assumption(message, is_overridable=True))
        if name == "ghi_wm2" and _TILTED_PLANE_PATTERN.search(columns[0].normalized_name):
            assumptions.append(Assumption(f"{table.source}: irradiance on a tilted plane is used as ghi_wm2."))
        matches.append((name, columns))
    has_forecast_header = any(is_forecast for _, is_forecast in candidates)
    implies_forecast = table.find_column(*AVAILABLE_AT_HEADERS) is not None and not has_forecast_header
    is_forecast = implies_forecast if settings.weather_is is None else settings.weather_is == "forecast"
    weather = _parse_weather_columns(table, matches, settings, is_forecast)
    return replace(weather, assumptions=weather.assumptions + assumptions, candidates=candidates)


def _find_site_column(columns: list[Column], site_name: str | None) -> Column | None:
    """Return the column whose header differs from the others only by `site_name`, renamed without that name."""
    site_words = normalize_header(site_name or "").split()
    word_counts = [Counter(column.normalized_name.split()) for column in columns]
    common_counts, site_counts = reduce(and_, word_counts), Counter(site_words)
    for column, counts in zip(columns, word_counts, strict=True):
        if site_words and site_counts <= counts and counts - site_counts <= common_counts:
            header = f" {column.normalized_name} ".replace(f" {' '.join(site_words)} ", " ", 1)
            return replace(column, name=header.strip())
    return None


def _has_forecast_header(column: Column) -> bool:
    return "forecast" in column.normalized_name.split()


def _match_canonical_columns(columns: list[Column]) -> list[_ColumnMatch]:
    return [(name, [column]) for column in columns if (name := _get_canonical_name(column))]


def _get_canonical_name(column: Column) -> str | None:
    name = column.normalized_name.removeprefix(_FORECAST_PREFIX).replace(" ", "_")
    return name if name in WEATHER_VARIABLES else None


def _find_tilted_irradiance_columns(columns: list[Column]) -> list[Column]:
    """Return PVGIS's beam, diffuse and reflected components, or else the first plane-of-array column."""
    tilted_columns = [column for column in columns if _TILTED_PLANE_PATTERN.search(column.normalized_name)]
    components = [column for column in tilted_columns if re.match("g[bdr] i", column.normalized_name)]
    return components or tilted_columns[:1]


def _parse_weather_columns(
    table: Table, matches: list[_ColumnMatch], settings: InputSettings, is_forecast: bool
) -> WeatherColumns:
    """Parse the columns of `matches`. `is_forecast` marks every variable as a forecast, whatever its header."""
    if not matches:
        return WeatherColumns()
    source_columns = [column for _, columns in matches for column in columns]
    nonempty_columns = [column for column in source_columns if column.cells.null_count() < len(column.cells)]
    parsed_values, assumptions = number_parsing.parse_numeric_columns(table, nonempty_columns, settings.decimal)
    values_by_column = dict(zip(nonempty_columns, parsed_values, strict=True))
    variables = []
    for name, columns in matches:
        if not all(column in values_by_column for column in columns):
            continue
        header = f"{columns[0].normalized_name} {_find_preamble_unit(table, columns[0])}".strip()
        values = sum((values_by_column[column] for column in columns[1:]), values_by_column[columns[0]])
        values = units.convert_to_canonical_unit(name, header, values)
        assumptions += _check_unit(table, name, columns[0], header, values)
        variables.append(
            WeatherVariable(
                name,
                is_forecast=is_forecast or _has_forecast_header(columns[0]),
                values=values,
                has_canonical_header=bool(_get_canonical_name(columns[0])),
                is_instantaneous=name != "ghi_wm2" or "instant" in header,
            )
        )
    if not (available_at_column := table.find_column(*AVAILABLE_AT_HEADERS)):
        return WeatherColumns(variables, source_columns, None, assumptions)
    available_at = datetime_parsing.parse_optional_timestamps(table, available_at_column, settings.date_order)
    return WeatherColumns(variables, [*source_columns, available_at_column], available_at, assumptions)


def _check_unit(table: Table, name: str, column: Column, header: str, values: Floats) -> list[Assumption]:
    """Reject `values` that are implausible in the canonical unit if `header` has no unit, and else report them.

    Such values are not converted, because a later file with a colder or darker period would be read differently.
    """
    has_unit, other_unit = units.has_unit(name, header), units.detect_other_unit(name, values)
    if has_unit and other_unit:
        return [Assumption(f"{table.source}: the values of {column.name!r} look like {other_unit}; check its unit.")]
    if has_unit or vendor_layouts.detect_layout(table).is_weather:
        return []
    cause = f"{table.source}: {column.name!r} has no unit"
    if other_unit:
        remedy = f"put the unit in the header, as in '{column.name} ({other_unit})'"
        raise ReadingsError(f"{cause}, and its values look like {other_unit}; {remedy}.")
    message = f"{cause} and is read as {_CANONICAL_UNITS[name]}; put any other unit in the header."
    return [Assumption(message, is_overridable=True)]


def _find_preamble_unit(table: Table, column: Column) -> str:
    """Return the unit of `column` from its description in the preamble, as NASA POWER writes it, or else ''."""
    match = re.search(rf"(?m)^{re.escape(column.name)}\s.*\((.*)\)\W*$", table.preamble)
    return normalize_header(match[1]) if match else ""
