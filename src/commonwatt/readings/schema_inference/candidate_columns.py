"""Find the columns of a table that may contain readings."""

import re

from commonwatt.readings.io import cell_patterns
from commonwatt.readings.io.table import Column, Table, take_first_and_last
from commonwatt.readings.schema_inference import header_patterns, number_parsing
from commonwatt.readings.schema_inference.header_semantics import classify_header
from commonwatt.readings.schema_inference.row_groups import KeyColumns
from commonwatt.readings.schema_inference.vendor_layouts import NATIVE_LAYOUT, NATIVE_VALUE_HEADERS, VendorLayout

METER_METADATA_HEADERS = ("customer type", "pv kw")
_MAX_READING_DIGITS = 11
_ID_PATTERN = r"\d{5,}(?:\.0)?|\d[.,]\d+[eE]\+?\d+"
_MIN_ROWS_PER_ID = 4
_MAX_CONSECUTIVE_IDS = 3


def resolve_value_columns(table: Table, value_column_option: str | None) -> dict[Column, int]:
    """Map each column that `--value-column` names to its sign: -1 if its name is prefixed with `-`, else 1."""
    if not value_column_option:
        return {}
    return {
        table.resolve_column(name.removeprefix("-"), "--value-column"): -1 if name.startswith("-") else 1
        for name in table.split_column_option(value_column_option)
    }


def find_candidate_columns(
    table: Table, layout: VendorLayout, keys: KeyColumns, weather_columns: list[Column]
) -> list[Column]:
    """Return the columns of `table` that may be power or energy, excluding `keys` and `weather_columns`."""
    columns = [
        column for column in table.columns if column not in keys.source_columns and column not in weather_columns
    ]
    if layout is NATIVE_LAYOUT:
        return [column for column in columns if column.normalized_name in NATIVE_VALUE_HEADERS]
    if layout.value_pattern:
        layout_columns = [column for column in columns if re.search(layout.value_pattern, column.normalized_name)]
        if layout_columns:
            return layout_columns
    numeric_columns = [
        column
        for column in columns
        if column.sample and number_parsing.is_numeric(column) and not _is_metadata_column(column, keys)
    ]
    numeric_columns = _drop_id_columns(numeric_columns)
    electrical_columns = [column for column in numeric_columns if not classify_header(column.name).is_other_quantity]
    # With one column per site, a header such as `Water works` is a site name and not another quantity.
    site_name_count = sum(not classify_header(column.name).has_domain_term for column in electrical_columns)
    return numeric_columns if keys.site is None and site_name_count > 1 else electrical_columns


def _drop_id_columns(columns: list[Column]) -> list[Column]:
    """Remove the `columns` that repeat one integer, such as a meter number under an unknown header.

    In a table with one column per site, a constant of fewer than five digits is a reading.
    """
    constant_columns = set(filter(_is_constant_integer_column, take_first_and_last(columns)))
    readings = [column for column in columns if column not in constant_columns]
    if not constant_columns or all(classify_header(column.name).is_other_quantity for column in readings):
        return columns
    if sum(not classify_header(column.name).has_domain_term for column in readings) <= 1:
        return readings
    return [
        column
        for column in columns
        if column not in constant_columns or not re.fullmatch(_ID_PATTERN, column.sample[0])
    ]


def _is_constant_integer_column(column: Column) -> bool:
    """Return whether `column` has one nonzero integer, or a few long ones in turn, as after a meter replacement."""
    semantics = classify_header(column.name)
    if semantics.unit or semantics.has_counter_term or semantics.flow in ("import", "export", "pv"):
        return False  # an idle counter is constant too
    cells = set(filter(cell_patterns.is_number, column.sample[: 4 * _MAX_CONSECUTIVE_IDS]))
    if not cells or len(cells) > _MAX_CONSECUTIVE_IDS:
        return False
    is_long = all(re.fullmatch(_ID_PATTERN, cell) for cell in cells)
    if not is_long and not (len(cells) == 1 and re.fullmatch(r"0*[1-9]\d*(?:\D\d{3})*", min(cells))):
        return False
    series = column.as_text().to_series()
    numbers = series.filter(series.str.contains(r"^[-\d]"))
    return len(numbers.rle()) == len(cells) <= len(numbers) / _MIN_ROWS_PER_ID


def _is_metadata_column(column: Column, keys: KeyColumns) -> bool:
    """Return whether the numeric `column` contains identifiers, row numbers or meter metadata."""
    if classify_header(column.name).unit:
        return bool(keys.meter and column.normalized_name in METER_METADATA_HEADERS)
    if header_patterns.METERING_POINT.search(column.normalized_name):
        return True
    if all(len(cell) > _MAX_READING_DIGITS and cell.isdecimal() for cell in column.sample[:20]):
        return True
    if not re.fullmatch(r"column \d+|index", column.normalized_name) or len(column.cells) <= 3:
        return False
    return [str(column.get_cell(row)) for row in range(3)] in (["0", "1", "2"], ["1", "2", "3"])
