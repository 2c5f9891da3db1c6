"""Reads the sites file: a table with one row of metadata per site."""

import difflib
import math
from pathlib import Path
from typing import Any

from commonwatt.core.calendars import normalize_country_code
from commonwatt.errors import ReadingsError
from commonwatt.readings.io import cell_patterns, table_loading
from commonwatt.readings.io.table import Column, Table
from commonwatt.readings.schema_inference import number_parsing
from commonwatt.settings.base import parse_duration
from commonwatt.settings.forecast import MAX_LATENCY
from commonwatt.settings.frames import InputFrame
from commonwatt.settings.inputs import normalize_timezone_name

MAX_POWER_KW = 1e9
NUMERIC_COLUMN_RANGES: dict[str, tuple[float, float]] = {
    "latitude": (-90, 90),
    "longitude": (-180, 180),
    "tilt_deg": (0, 90),
    "azimuth_deg": (0, 360),
    "capacity_kw": (1e-6, MAX_POWER_KW),
    "ac_limit_kw": (1e-6, MAX_POWER_KW),
    "limit_kw": (1e-6, MAX_POWER_KW),
    "backfeed_limit_kw": (0, MAX_POWER_KW),
    "group_limit_kw": (1e-6, MAX_POWER_KW),
    "group_backfeed_limit_kw": (0, MAX_POWER_KW),
}
GROUP_LIMIT_KEYS = ("group_limit_kw", "group_backfeed_limit_kw")
TEXT_COLUMNS = ("kind", "timezone", "country", "group", "owner", "latency")
_COLUMN_ALIASES = {
    "lat": "latitude",
    "lon": "longitude",
    "lng": "longitude",
    "tz": "timezone",
    "time_zone": "timezone",
    "tilt": "tilt_deg",
    "azimuth": "azimuth_deg",
    "capacity_kwp": "capacity_kw",
}
_MIN_TYPO_SIMILARITY = 0.82


def read_sites_file(source: Path | InputFrame, encoding: str | None = None) -> dict[str, dict[str, Any]]:
    """Return the non-empty `SiteInfo` fields in the sites file or frame `source`, by site name.

    Unknown columns are ignored, unless their name resembles a known one and is probably a typo.
    """
    table = table_loading.load_table_with_column(source, "site", encoding)
    name_column = table.resolve_column("site", "--sites").as_text()
    metadata_by_site: dict[str, dict[str, Any]] = {}
    for row, metadata in enumerate(_share_group_limits(table, _parse_metadata_rows(table))):
        name = name_column.get_cell(row)
        if ("latitude" in metadata) != ("longitude" in metadata):
            problem = "has only one coordinate; give both latitude and longitude, or neither"
        elif name is None and metadata:
            problem = "has no site name; fill in the name, or remove the row"
        elif name is not None and metadata_by_site.setdefault(name, metadata) != metadata:
            problem = f"describes site {name!r} a second time; keep one row for it"
        else:
            continue
        raise ReadingsError(f"{table.format_row_location(row)} {problem}.")
    return metadata_by_site


def _parse_metadata_rows(table: Table) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in table.row_numbers]
    known_keys = [*NUMERIC_COLUMN_RANGES, *TEXT_COLUMNS]
    for column in table.columns:
        if key := match_column_key(table, column, known_keys):
            values = (
                parse_numeric_column(table, column, key, NUMERIC_COLUMN_RANGES[key])
                if key in NUMERIC_COLUMN_RANGES
                else _parse_text_column(table, column.as_text(), key)
            )
            for metadata, value in zip(rows, values, strict=True):
                if value is not None:
                    metadata |= {"latency_s": int(value)} if key == "latency" else {key: value}
    return rows


def _share_group_limits(table: Table, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `rows` with each group's limits, which any of its rows may state, in all of its rows."""
    limits_by_group: dict[str | None, dict[str, float]] = {}
    for row, metadata in enumerate(rows):
        for key in filter(metadata.__contains__, GROUP_LIMIT_KEYS):
            if (group := metadata.get("group")) is None:
                problem = f"has a {key} but no group; fill in the group"
            elif (limit_kw := limits_by_group.setdefault(group, {}).setdefault(key, metadata[key])) != metadata[key]:
                problem = f"gives group {group!r} a {key} of {metadata[key]:g} after {limit_kw:g}; keep one value"
            else:
                continue
            raise ReadingsError(f"{table.format_row_location(row)} {problem}.")
    return [metadata | limits_by_group.get(metadata.get("group"), {}) for metadata in rows]


def match_column_key(table: Table, column: Column, known_keys: list[str]) -> str | None:
    """Return the one of `known_keys` that `column` holds, or None. A name that only resembles one is an error."""
    key = column.normalized_name.replace(" ", "_")
    if (key := _COLUMN_ALIASES.get(key, key)) in known_keys:
        return key
    if matches := difflib.get_close_matches(key, known_keys, n=1, cutoff=_MIN_TYPO_SIMILARITY):
        raise ReadingsError(f"{table.source} has an unknown column {column.name!r}; did you mean {matches[0]!r}?")
    return None


def parse_numeric_column(table: Table, column: Column, key: str, bounds: tuple[float, float]) -> list[float | None]:
    minimum, maximum = bounds
    # Angles and factors are below 1000, so a comma in one is a decimal mark. For powers, it is inferred.
    decimal_mark = None
    if not key.endswith("_kw"):
        decimal_mark = "comma" if any("," in cell for cell in column.sample) else "point"
    (values,), assumptions = number_parsing.parse_numeric_columns(table, [column], decimal_mark, strict=True)
    if assumptions:
        raise ReadingsError(
            f"{table.source}: {key} is ambiguous; write it with a decimal point and no thousands separator."
        )
    for row, value in enumerate(values):
        if value < minimum or value > maximum:
            location = table.format_row_location(row)
            raise ReadingsError(f"{location}: {key} cannot be {value:g}; give a number from {minimum} to {maximum:g}.")
    return [None if math.isnan(value) else value for value in values.tolist()]


def _parse_text_column(table: Table, column: Column, key: str) -> list[str | None]:
    values: list[str | None] = []
    for row in range(len(table.row_numbers)):
        cell = column.get_cell(row)
        if cell is None or (cell_patterns.is_empty(cell) and cell != "NA"):  # NA is the country code of Namibia.
            values.append(None)
            continue
        try:
            values.append(_parse_text_cell(key, cell))
        except ValueError as error:
            raise ReadingsError(f"{table.format_row_location(row)}: {error}.") from None
    return values


def _parse_text_cell(key: str, cell: str) -> str:
    """Return the canonical spelling of `cell` in column `key`, or raise `ValueError` if it is invalid."""
    if key == "kind":
        if cell.lower() not in ("load", "pv"):
            raise ValueError(f"kind cannot be {cell!r}; write load or pv")
        return cell.lower()
    if key == "latency":
        if (latency := parse_duration(cell)) > MAX_LATENCY:
            raise ValueError(f"latency cannot be {cell!r}; choose a latency from 0 to {MAX_LATENCY.days}d")
        return str(round(latency.total_seconds()))
    if key == "country":
        return normalize_country_code(cell)
    return normalize_timezone_name(cell) if key == "timezone" else cell
