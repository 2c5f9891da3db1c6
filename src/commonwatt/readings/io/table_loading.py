"""Detects a file's format from its content and loads its tables."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from commonwatt.errors import ReadingsError
from commonwatt.readings.io import dataframes, delimited, discovery, header_detection, json_tables, spreadsheets
from commonwatt.readings.io.discovery import InputFile
from commonwatt.readings.io.table import Table, make_no_timestamp_error
from commonwatt.settings.frames import InputFrame

_WORKBOOK_MAGIC = (discovery.ZIP_MAGIC, b"\xd0\xcf\x11\xe0")
_PARQUET_MAGIC = b"PAR1"


def is_text_file(file: InputFile) -> bool:
    return file.read_head_bytes(4) not in (*_WORKBOOK_MAGIC, _PARQUET_MAGIC)


def load_timestamped_tables(file: InputFile, header_row: int | None = None, sheet: str | None = None) -> list[Table]:
    """Return at least one table. The header is detected unless the one-based `header_row` is given."""
    find_header = (
        header_detection.find_header_above_timestamps
        if header_row is None
        else header_detection.make_row_number_finder(header_row)
    )
    tables = _load_tables(file, find_header, sheet)
    if not tables:
        raise make_no_timestamp_error(file.source)
    return tables


def load_same_header_tables(file: InputFile) -> list[Table]:
    """Return the tables of `file` that have the same header as its longest table.

    They are consecutive periods of one location, unless their first timestamps repeat. In that case each sheet is
    a separate location, and the sheet name becomes its `stem`.
    """
    tables = load_timestamped_tables(file)
    longest_table = max(tables, key=lambda table: len(table.row_numbers))
    matching_tables = [
        table for table in tables if table.header_summary == longest_table.header_summary and len(table.row_numbers)
    ]
    first_cells = {table.columns[0].get_cell(0) for table in matching_tables}
    if len(first_cells) == len(matching_tables):
        return matching_tables or [longest_table]
    return [replace(table, stem=table.sheet) for table in matching_tables]


def iter_timestamped_tables(source: str | Path | InputFrame, encoding: str | None = None) -> Iterator[Table]:
    """Yield the tables of a file, a directory, a glob or a frame, such as the weather."""
    if isinstance(source, InputFrame):
        yield _convert_input_frame(source)
        return
    for file in discovery.iter_files([source], encoding=encoding, skip_own_outputs=True):
        yield from load_same_header_tables(file)


def load_table_with_column(source: Path | InputFrame, column_name: str, encoding: str | None = None) -> Table:
    """Return the longest table with a column `column_name`, from a file or frame such as the sites or the events."""
    if isinstance(source, InputFrame):
        if (table := _convert_input_frame(source)).find_column(column_name):
            return table
    else:
        for file in discovery.iter_files([source], encoding=encoding):
            tables = _load_tables(file, header_detection.make_keyword_finder(column_name), None)
            for table in sorted(tables, key=lambda table: -len(table.row_numbers)):
                if table.find_column(column_name):
                    return table
    raise ReadingsError(f"{source} has no column {column_name!r}; add it to the header.")


def _convert_input_frame(source: InputFrame) -> Table:
    return replace(dataframes.convert_dataframe(source.frame, str(source)), stem="")


def _load_tables(file: InputFile, find_header: header_detection.HeaderFinder, sheet: str | None) -> list[Table]:
    """Return the tables of `file`, or none if no header is found. Only a workbook can contain several."""
    magic = file.read_head_bytes(4)
    if magic == _PARQUET_MAGIC:
        return [dataframes.read_parquet(file)]
    if magic in _WORKBOOK_MAGIC:
        return list(spreadsheets.read_sheet_tables(file, find_header, sheet))
    head_text = file.head_text.lstrip()
    if not head_text:
        raise ReadingsError(f"{file.source} is empty; export it again.")
    if head_text[0] == "{" or head_text[0] + head_text[1:200].lstrip()[:1] in ("[{", "[[", "[]"):
        return [json_tables.read_json_table(file)]
    # A comma after the first `>` indicates a CSV header such as `<date>,<value>`.
    if head_text[0] == "<" and not head_text.partition(">")[2].startswith(","):
        raise ReadingsError(f"{file.source} is a web page, or XML other than Green Button; export the data as CSV.")
    table = delimited.read_delimited_table(file, find_header)
    return [table] if table else []
