"""Loads anyone's table in the forecast format, from a file or a frame, in any unit."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import polars as pl

from commonwatt.core.text import format_name_list
from commonwatt.errors import ReadingsError
from commonwatt.readings.io.dataframes import convert_to_polars
from commonwatt.settings.output import UnitName

_UNIT_BY_SUFFIX = {unit.lower(): unit for unit in get_args(UnitName)}
_VALUE_COLUMN_PATTERN = re.compile(rf"(forecast|actual|power|energy|q\d+(?:\.\d+)?)_({'|'.join(_UNIT_BY_SUFFIX)})")
_UTC_OFFSET_PATTERN = r"(:\d\d(?:\.\d+)?) ?(?:Z|[+-]\d\d(?::?\d\d)?)$"


@dataclass(frozen=True)
class ForecastTable:
    rows: pl.DataFrame
    """`site` or `group`; `origin`, `timestamp` and any `end` in Unix seconds; `local_s`, the wall-clock time of
    `timestamp`; and floats in `unit`, without its suffix: `forecast`, and any `actual` and quantiles such as `q10`.
    A scenario's values are in `forecast` too."""
    unit: UnitName
    name_column: str
    timezone: str | None
    """None if the times were text with UTC offsets."""

    @property
    def quantile_columns(self) -> dict[float, str]:
        """The names of the quantile columns by level, in ascending order."""
        names = [name for name in self.rows.columns if re.fullmatch(r"q\d+(?:\.\d+)?", name)]
        return dict(sorted((float(name[1:]) / 100, name) for name in names))


def load_forecast_table(forecasts: Any) -> ForecastTable:
    """Load a CSV, JSON or Parquet file, a polars or pandas frame, or a list of rows."""
    try:
        return _normalize_table(_read_table(forecasts))
    except (pl.exceptions.PolarsError, OSError) as error:
        raise ReadingsError(f"Cannot read the forecasts: {str(error).splitlines()[0]}") from None


def _read_table(forecasts: Any) -> pl.DataFrame:
    if isinstance(forecasts, list | dict):
        return pl.DataFrame(forecasts, infer_schema_length=None)
    if not isinstance(forecasts, str | Path):
        return convert_to_polars(forecasts, "The forecasts frame")
    path = Path(forecasts).expanduser()
    if path.suffix.lower() == ".parquet":
        return pl.read_parquet(path, glob=False)
    content = path.read_bytes()
    if content[:100].lstrip()[:1] in (b"[", b"{"):
        return pl.read_json(content, infer_schema_length=None)
    # Our CSV output puts an apostrophe before a name that a spreadsheet would evaluate.
    names = pl.col("^(site|group)$").str.replace(r"^'([=+\-@])", "$1")
    return pl.read_csv(content, infer_schema=False).with_columns(names)


def _normalize_table(table: pl.DataFrame) -> ForecastTable:
    if {"pv_power_forecast", "load_power_forecast"} & set(table.columns):
        raise ReadingsError("Parameters for EMHASS have no sites or origin; write the forecast as CSV or JSON instead.")
    name_column = "group" if "group" in table.columns and "site" not in table.columns else "site"
    value_names = ("power", "energy") if "scenario" in table.columns else ("forecast",)
    matches = [match for match in map(_VALUE_COLUMN_PATTERN.fullmatch, table.columns) if match]
    main_match = next((match for match in matches if match[1] in value_names), None)
    missing = [name for name in (name_column, "origin", "timestamp") if name not in table.columns]
    if missing or not main_match:
        names = format_name_list(missing + [f"{value_names[0]}_kw"] * (not main_match))
        raise ReadingsError(f"The forecasts have no column {names}; see docs/forecasts.md.")
    values = {match[1]: match[0] for match in matches if match[2] == main_match[2]} | {"forecast": main_match[0]}
    rows = table.select(
        pl.col(name_column).cast(pl.String),
        *(_to_unix_s(table[name]) for name in ("origin", "timestamp", "end") if name in table.columns),
        pl.col("^data_age_h$").cast(pl.Float64),
        pl.col("^scenario$"),
        local_s=_to_local_s(table["timestamp"]),
        **{name: pl.col(column).cast(pl.Float64) for name, column in values.items()},
    )
    rows = rows.drop_nulls([name for name in (name_column, "origin", "timestamp", "end") if name in rows.columns])
    if "end" in rows.columns and (rows["end"] <= rows["timestamp"]).any():
        raise ReadingsError("A forecast's end is not after its timestamp; correct or remove the column end.")
    timezone = getattr(table["timestamp"].dtype, "time_zone", None)
    return ForecastTable(rows, _UNIT_BY_SUFFIX[main_match[2]], name_column, timezone)


def _to_unix_s(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String and column.str.contains(_UTC_OFFSET_PATTERN).all():
        column = column.str.to_datetime(time_zone="UTC")
    if getattr(column.dtype, "time_zone", None) is None:
        raise ReadingsError(f"The forecasts' {column.name} has no UTC offset; write it like 2026-03-01T10:00:00+01:00.")
    return column.dt.epoch("s")


def _to_local_s(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        column = column.str.replace(_UTC_OFFSET_PATTERN, "$1").str.to_datetime()
    return column.dt.replace_time_zone(None).dt.epoch("s")
