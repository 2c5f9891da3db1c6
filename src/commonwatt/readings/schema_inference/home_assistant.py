"""Correct the timestamps of the hourly statistics in a Home Assistant history download.

The recorder keeps states for ten days by default. For earlier times the download has one row per hour, with the start
of the hour as `last_changed` and, for a counter, the state at the end of the hour.
"""

from typing import NamedTuple

import numpy as np

from commonwatt.core.arrays import Bools, Ints
from commonwatt.readings.io.table import Table

_HOUR_S = 3600
_STATISTICS_TIMESTAMP_PATTERN = r":\d\d[.,]000+(?:\D|$)"
"""Statistics have zero milliseconds, and states have arbitrary ones."""
_MILLISECONDS_PATTERN = r":\d\d[.,]\d{3}"
_MAX_JITTER_S = 128
"""The resolution of a Unix time that has passed through a 32-bit float."""


class StatisticsRows(NamedTuple):
    is_candidate: Bools
    """Masks the rows whose milliseconds are zero or absent."""
    has_milliseconds: bool
    """False if the file was saved again without them, as a spreadsheet does."""


def find_statistics_rows(table: Table, row_numbers: Ints) -> StatisticsRows | None:
    """Find the `row_numbers` of `table` that are stamped like statistics; return None if it is no history download."""
    column = table.find_column("last changed")
    if not (column and table.find_column("entity id")):
        return None
    if not (column.is_text and column.match_rows(_MILLISECONDS_PATTERN).any()):
        return StatisticsRows(np.ones(len(row_numbers), bool), False)
    matching_row_numbers = table.row_numbers[column.match_rows(_STATISTICS_TIMESTAMP_PATTERN)]
    return StatisticsRows(np.isin(row_numbers, matching_row_numbers), True)


def shift_counter_statistics(timestamp_s: Ints, is_candidate: Bools, has_milliseconds: bool) -> Ints:
    """Move the rows of one counter that precede its first state to the end of their hour."""
    jitter_s = _MAX_JITTER_S if has_milliseconds else 0
    is_whole_hour = (timestamp_s + jitter_s) % _HOUR_S <= 2 * jitter_s
    first_state_s = timestamp_s[~(is_candidate & is_whole_hour)].min(initial=timestamp_s.max() + 1)
    is_shifted = timestamp_s < first_state_s
    # Without milliseconds, statistics differ from states only if most states are not on the hour.
    if not has_milliseconds and (is_shifted.all() or is_whole_hour[~is_shifted].mean() > 0.6):
        return timestamp_s
    # The first state is stamped with the start of the requested period, which is often a whole hour.
    if np.ptp(timestamp_s[is_shifted] if is_shifted.any() else 0) < _HOUR_S / 2:
        return timestamp_s
    return timestamp_s + _HOUR_S * is_shifted
