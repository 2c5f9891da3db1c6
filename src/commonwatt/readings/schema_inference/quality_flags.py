"""Apply a table's status or quality columns to its readings."""

import re

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.readings.io.table import Column, Table, normalize_header, take_first_and_last

_FLAG_HEADER_PATTERN = re.compile("status|statut|stato|estado|qualit|kwaliteit|calidad|valid|flag")
_MISSING_FLAG_PATTERN = re.compile(
    "missing|no data|no value|invalid|bad|error|fehlt|fehlend|ungultig|gestort|ontbre(?:ekt|kend)|geen data|ongeldig"
    "|manquante?|invalide|mancante|sin datos"
)
_VALID_FLAG_PATTERN = re.compile("val|valid|valide|ok|good|gultig|geldig|valid[ao]|actual|measured|gemessen|gemeten")
_MAX_DISTINCT_FLAGS = 100


def mask_flagged_zeros(table: Table, column_values: list[Floats]) -> list[Floats]:
    """Replace zeros in `column_values` with NaN in rows flagged as missing, where they are only placeholders."""
    is_missing = find_missing_rows(table, slice(None))
    if not is_missing.any():
        return column_values
    return [np.where(is_missing & (values == 0), np.nan, values) for values in column_values]


def find_missing_rows(table: Table, rows: Ints | slice) -> Bools:
    """Mask those of `rows` that a status column flags as missing."""
    return _match_flags(table, rows, _MISSING_FLAG_PATTERN)


def find_valid_rows(table: Table, rows: Ints | slice) -> Bools:
    """Mask those of `rows` that a status column flags as valid, and none as missing."""
    return _match_flags(table, rows, _VALID_FLAG_PATTERN) & ~find_missing_rows(table, rows)


def _match_flags(table: Table, rows: Ints | slice, pattern: re.Pattern[str]) -> Bools:
    is_flagged = np.zeros(len(table.row_numbers[rows]), bool)
    for column in filter(is_flag_column, take_first_and_last(table.columns)):
        is_match = np.array([bool(pattern.fullmatch(normalize_header(cell or ""))) for cell in column.cells])
        is_flagged |= is_match[rows if column.codes is None else column.codes[rows]]
    return is_flagged


def is_flag_column(column: Column) -> bool:
    return (
        column.is_text
        and len(column.cells) <= _MAX_DISTINCT_FLAGS
        and bool(_FLAG_HEADER_PATTERN.search(column.normalized_name))
    )
