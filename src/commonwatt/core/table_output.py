"""Output of tables as CSV, JSON or Parquet."""

import errno
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from commonwatt.core.output_guard import register_output
from commonwatt.core.storage import replace_file_atomically
from commonwatt.core.text import CONTROL_CHARACTER_PATTERN, escape_control_characters
from commonwatt.errors import SettingsError

_ISO_8601_FORMAT = "%Y-%m-%dT%H:%M:%S%:z"


def validate_output_path(path: Path, suffixes: Sequence[str] = (".csv", ".parquet", ".json")) -> None:
    """Raise `SettingsError` if `path` is a directory, an input, or has none of `suffixes`. Call this early."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise SettingsError(f"Cannot write {path}; give --out a file whose name ends in {' or '.join(suffixes)}.")
    register_output(path)


def format_csv(table: pl.DataFrame) -> str:
    return _escape_strings(table).write_csv(datetime_format=_ISO_8601_FORMAT)


def format_json(table: pl.DataFrame) -> str:
    """Return a list with an object for each row."""
    return escape_control_characters(table.with_columns(pl.col(pl.Datetime).dt.to_string("%+")).write_json())


def write_table(table: pl.DataFrame, path: Path) -> None:
    """Atomically write `table` to `path`, as CSV, JSON or Parquet according to the suffix."""
    write_table_parts([table.lazy()], path)


def write_table_parts(parts: Sequence[pl.LazyFrame], path: Path) -> None:
    """Like `write_table`, for consecutive parts of equal schema, which need not fit in memory together."""
    validate_output_path(path)
    with replace_file_atomically(path) as staging_path, staging_path.open("wb") as file:
        if path.suffix.lower() == ".parquet":
            try:
                pl.concat(parts).sink_parquet(file)
            except pl.exceptions.PolarsError as error:  # It reports a failed write so.
                raise OSError(errno.EIO, str(error)) from None
        elif path.suffix.lower() == ".json":
            file.write(b"[")
            for index, part in enumerate(parts):
                file.write(b"," * bool(index) + format_json(part.collect())[1:-1].encode())
            file.write(b"]\n")
        else:
            for index, part in enumerate(parts):
                _escape_strings(part.collect()).write_csv(
                    file, include_header=not index, datetime_format=_ISO_8601_FORMAT
                )


def _escape_strings(table: pl.DataFrame) -> pl.DataFrame:
    """Escape control characters, and prefix an apostrophe to strings that a spreadsheet would evaluate as formulas."""
    for column in table.select(pl.col(pl.String)):
        unsafe_values = column.filter(column.str.contains(CONTROL_CHARACTER_PATTERN.pattern)).unique()
        if replacements := {value: escape_control_characters(value) for value in unsafe_values}:
            table = table.with_columns(column.replace(replacements))
    return table.with_columns(pl.col(pl.String).str.replace(r"^([=+\-@])", "'$1"))
