"""Converts typed sources (Parquet files, polars and pandas dataframes) to tables."""

from typing import Any

import numpy as np
import polars as pl

from commonwatt.errors import ReadingsError
from commonwatt.readings.io.discovery import InputFile, summarize_error
from commonwatt.readings.io.table import Column, Table, build_table_from_frame, check_table_shape

_FRAME_SOURCE_NAME = "The frame"
_DEFAULT_SITE_NAME = "site"


def read_parquet(file: InputFile) -> Table:
    try:
        scan = pl.scan_parquet(file.content, glob=False)
        schema = scan.collect_schema()
        check_table_shape(file.source, scan.select(pl.len()).collect().item(), len(schema))
        frame = scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise ReadingsError(f"{file.source} is damaged Parquet ({summarize_error(error)}); export it again.") from None
    return build_table_from_frame(file.source, file.stem, frame.columns, frame)


def convert_dataframe(frame: Any, source: str = _FRAME_SOURCE_NAME) -> Table:
    """Convert a polars or pandas `frame`. Named and datetime levels of a pandas index become columns."""
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        frame = frame.lazy().collect()
        return build_table_from_frame(source, _DEFAULT_SITE_NAME, frame.columns, frame)
    import pandas as pd

    if isinstance(frame, pd.Series):
        frame = frame.to_frame()
    if not isinstance(frame, pd.DataFrame):
        raise ReadingsError(
            f"Unsupported readings type {type(frame).__name__}; pass paths, or polars or pandas frames."
        )
    check_table_shape(source, *frame.shape)
    levels = (frame.index.get_level_values(level) for level in range(frame.index.nlevels))
    index_columns = [
        (level.name or "timestamp", pd.Series(level)) for level in levels if level.name or level.dtype.kind == "M"
    ]
    columns = [_convert_pandas_series(str(name), series) for name, series in (*frame.items(), *index_columns)]
    return Table(source, _DEFAULT_SITE_NAME, columns, np.arange(1, len(frame) + 1, dtype=np.uint32))


def convert_to_polars(frame: Any, source: str) -> pl.DataFrame:
    """Return a polars or pandas `frame` as `convert_dataframe` reads it. The first of equally named columns is kept."""
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect()
    series_by_name: dict[str, pl.Series] = {}
    for column in convert_dataframe(frame, source).columns:
        series_by_name.setdefault(column.name, column.to_series())
    return pl.DataFrame(series_by_name)


def _convert_pandas_series(name: str, series: Any) -> Column:
    """Convert `series` through NumPy, because polars requires pyarrow to convert strings and time zones."""
    if series.dtype.kind == "f":
        return Column(name, pl.Series(series.to_numpy("float64", na_value=np.nan)))
    timezone = getattr(series.dtype, "tz", None)
    timezone_name = str(timezone)
    is_iana_timezone = timezone_name == "UTC" or ("/" in timezone_name and "(" not in timezone_name)
    if series.dtype.kind == "M" and (timezone is None or is_iana_timezone):
        timestamps = pl.Series((series.dt.tz_convert(None) if timezone else series).to_numpy("datetime64[ms]"))
        if timezone:
            timestamps = timestamps.dt.replace_time_zone("UTC").dt.convert_time_zone(timezone_name)
        return Column(name, timestamps)
    codes, unique_values = series.factorize()
    unique_cells = pl.Series([str(value) for value in unique_values], dtype=pl.String)
    # The modulo maps pandas' code for a missing value, -1, to the null code of `Column.from_codes`.
    return Column.from_codes(name, unique_cells, codes % (len(unique_cells) + 1))
