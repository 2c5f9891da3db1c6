"""Parses a table of covariates: a time column, optionally `site` and `available_at`, and numeric or boolean columns."""

from dataclasses import dataclass, replace

import polars as pl

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.text import format_name_list
from commonwatt.errors import ReadingsError
from commonwatt.readings import limits
from commonwatt.readings.conventions import ConventionResolver
from commonwatt.readings.io import cell_patterns
from commonwatt.readings.io.table import Column, Table
from commonwatt.readings.raw_channels import Assumption, CovariateChannel
from commonwatt.readings.schema_inference import (
    datetime_parsing,
    header_patterns,
    number_parsing,
    row_groups,
    time_columns,
    utc_conversion,
    vendor_layouts,
)
from commonwatt.readings.schema_inference.timeline import Timeline, infer_timeline
from commonwatt.readings.weather.columns import AVAILABLE_AT_HEADERS, convert_available_times_s
from commonwatt.settings.inputs import InputSettings

_BOOLEAN_VALUES = dict.fromkeys(
    ("true", "t", "yes", "y", "on", "wahr", "ja", "waar", "vrai", "oui", "vero", "si", "sí", "1"), 1.0
) | dict.fromkeys(("false", "f", "no", "n", "off", "falsch", "nein", "nee", "onwaar", "faux", "non", "falso", "0"), 0.0)


@dataclass(frozen=True)
class CovariateTable:
    timeline: Timeline
    is_future: bool
    values_by_name: dict[str, Floats]
    rows_by_site: dict[str | None, row_groups.RowSelection]
    """The key None has the rows that name no site."""
    available_at: tuple[Ints, Ints] | None
    assumptions: list[Assumption]

    def build_channels(
        self, rows: row_groups.RowSelection, site_timezone: str | None
    ) -> tuple[list[CovariateChannel], list[Assumption]]:
        """Return one channel per column. `site_timezone` applies if the table gives no UTC offset or time zone."""
        timezone, wall_s = self.timeline.timezone or site_timezone, self.timeline.wall_s[rows]
        utc_rows = utc_conversion.convert_rows_to_utc(self.timeline, rows, None, timezone)
        available_s = self.available_at and convert_available_times_s(self.available_at, rows, timezone)
        is_daily = not (wall_s % DAY_S).any()
        label = "start" if is_daily else self.timeline.label or "start"
        channels = [
            CovariateChannel(name, self.is_future, utc_rows.timestamp_s, values[rows], available_s, label, is_daily)
            for name, values in self.values_by_name.items()
        ]
        return channels, [*self.timeline.assumptions, *utc_rows.assumptions, *self.assumptions]


def parse_covariate_table(table: Table, is_future: bool, settings: InputSettings) -> CovariateTable:
    """Only `date_order`, `decimal` and `site_column` of `settings` apply; the other options describe the readings."""
    timeline = _infer_covariate_timeline(table, settings)
    table = timeline.table
    site_column, available_at_column = _find_site_column(table, settings), table.find_column(*AVAILABLE_AT_HEADERS)
    columns = [_strip_symbols(column) for column in table.columns if column not in (site_column, available_at_column)]
    if len(columns) > limits.MAX_COVARIATES:
        raise ReadingsError(
            f"{table.source} has {len(columns):,} columns, and the limit is {limits.MAX_COVARIATES} covariates; "
            "remove some, or give each site its own rows with a site column."
        )
    values_by_column = {column: values for column in columns if (values := _parse_booleans(column)) is not None}
    numeric_columns = [
        column
        for column in columns
        if column not in values_by_column and column.sample and number_parsing.is_numeric(column)
    ]
    numbers, assumptions = number_parsing.parse_numeric_columns(table, numeric_columns, settings.decimal)
    values_by_column |= zip(numeric_columns, numbers, strict=True)

    values_by_name: dict[str, Floats] = {}
    unused_names = []
    for column in columns:
        # A copy of the readings among the future covariates would be a leak.
        is_reading = column.normalized_name in vendor_layouts.NATIVE_VALUE_HEADERS
        if column in values_by_column and not is_reading and column.name not in values_by_name:
            values_by_name[column.name] = values_by_column[column]
        else:
            unused_names.append(column.name)
    if not values_by_name:
        raise ReadingsError(f"{table.source} has no covariate; add a numeric or boolean column besides the readings.")
    if unused_names:
        message = (
            f"{table.source}: not used as covariates: {format_name_list(unused_names, limits.MAX_COVARIATES)}; a "
            "covariate holds numbers or true and false, under a unique name other than power_kw and energy_kwh."
        )
        assumptions.append(Assumption(message))
    groups = row_groups.group_rows(table, [site_column and site_column.as_text()])
    available_at = None
    if available_at_column:
        available_at = datetime_parsing.parse_optional_timestamps(table, available_at_column, settings.date_order)
    rows_by_site = {site_name: rows for (site_name,), rows in groups}
    return CovariateTable(timeline, is_future, values_by_name, rows_by_site, available_at, assumptions)


def _infer_covariate_timeline(table: Table, settings: InputSettings) -> Timeline:
    """In a table with a row per day, a header such as `exam period` is a covariate and not the number of a slot."""
    format_settings = InputSettings(date_order=settings.date_order, decimal=settings.decimal)
    keys = [time_columns.find_timestamp_column(table, ConventionResolver()), _find_site_column(table, settings)]
    key_frame = pl.DataFrame({str(index): key.to_series() for index, key in enumerate(keys) if key})
    if not keys[0] or 2 * key_frame.n_unique() <= len(key_frame):
        return infer_timeline(table, vendor_layouts.GENERIC_LAYOUT, format_settings)
    names = {
        f"covariate {index}": column
        for index, column in enumerate(table.columns)
        if column is not keys[0]
        and any(pattern.search(column.normalized_name) for pattern in (header_patterns.HOUR, header_patterns.PERIOD))
        and number_parsing.is_numeric(column)
    }
    aliases = {column: replace(column, name=alias) for alias, column in names.items()}
    table = replace(table, columns=[aliases.get(column, column) for column in table.columns])
    timeline = infer_timeline(table, vendor_layouts.GENERIC_LAYOUT, format_settings)
    columns = [replace(column, name=names.get(column.name, column).name) for column in timeline.table.columns]
    return replace(timeline, table=replace(timeline.table, columns=columns))


def _find_site_column(table: Table, settings: InputSettings) -> Column | None:
    """A numeric column under a header such as `pv` or `customer` is a covariate, unless `--site-column` names it."""
    return table.find_column("site", "site id", "site name", "unique id") or next(
        (
            column
            for column in table.columns
            if column.name == settings.site_column
            or (
                any(pattern.search(column.normalized_name) for pattern in header_patterns.SITE)
                and not number_parsing.is_numeric(column)
                and _parse_booleans(column) is None
            )
        ),
        None,
    )


def _strip_symbols(column: Column) -> Column:
    """Remove a currency symbol or a percent sign next to a number, as a spreadsheet's cell format writes them."""
    if not column.is_text:
        return column
    cells = column.cells.str.replace(r"^([-(]?)\p{Sc}\s*([-\d])", "$1$2")
    return replace(column, cells=cells.str.replace(r"(\d)\s*[\p{Sc}%]$", "$1"))


def _parse_booleans(column: Column) -> Floats | None:
    """Return the rows of `column` as 0, 1 and NaN; None if it has any other cell, or no value."""
    if column.cells.dtype == pl.Boolean:
        return column.cells.cast(pl.Float64).to_numpy()
    if not column.is_text or not any(cell.lower() in _BOOLEAN_VALUES for cell in column.sample):
        return None
    values = column.cells.str.to_lowercase().replace_strict(_BOOLEAN_VALUES, default=None, return_dtype=pl.Float64)
    other_cells = column.cells.filter(values.is_null()).drop_nulls()
    if not all(cell_patterns.is_empty(cell) or cell == column.name for cell in other_cells):
        return None
    return column.expand_to_rows(values.to_numpy())
