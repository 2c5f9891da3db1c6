"""Reads the events file: past and planned periods of outage, curtailment or switching."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from commonwatt.core.arrays import Bools
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import DeclaredEvent
from commonwatt.core.time_zones import to_utc
from commonwatt.errors import ReadingsError
from commonwatt.readings.io import table_loading
from commonwatt.readings.io.table import Table
from commonwatt.readings.resampling.grid import TimeGrid
from commonwatt.readings.schema_inference.datetime_parsing import (
    MISSING_TIME,
    is_missing_time,
    parse_optional_timestamps,
)
from commonwatt.readings.site_names import normalize_site_name
from commonwatt.readings.sites_file import MAX_POWER_KW, match_column_key, parse_numeric_column
from commonwatt.settings.frames import InputFrame

_SIZE_RANGES = {"factor": (0, 50), "change_kw": (-MAX_POWER_KW, MAX_POWER_KW)}


@dataclass(frozen=True)
class EventTime:
    wall_s: int
    utc_offset_s: int
    """`MISSING_TIME` if `wall_s` is in the site's time zone."""

    def to_utc_s(self, site_timezone: str) -> int:
        if self.utc_offset_s != MISSING_TIME:
            return self.wall_s - self.utc_offset_s
        utc_s, _ = to_utc(np.array([self.wall_s]), site_timezone)
        return int(utc_s[0])


@dataclass(frozen=True)
class Event:
    site: str | None
    """The normalized site name; None if the event applies to every site."""
    start: EventTime
    end: EventTime | None
    factor: float | None
    change_kw: float | None
    available_at: EventTime | None


def read_events(source: Path | InputFrame, date_order: str | None, encoding: str | None = None) -> list[Event]:
    """Parse the events in `source`. An empty end means an ongoing event; an end date without a time is inclusive."""
    table = table_loading.load_table_with_column(source, "start", encoding)
    site_column = column.as_text() if (column := table.find_column("site")) else None
    starts, ends = (_parse_time_column(table, name, date_order) for name in ("start", "end"))
    optional_columns: dict[str, list] = {key: [None] * len(starts) for key in (*_SIZE_RANGES, "available_at")}
    for column in table.columns:
        if (key := match_column_key(table, column, list(optional_columns))) in _SIZE_RANGES:
            optional_columns[key] = parse_numeric_column(table, column, key, _SIZE_RANGES[key])
        elif key:
            optional_columns[key] = _parse_time_column(table, column.normalized_name, date_order)
    events = []
    for row, (start, end, *optional) in enumerate(zip(starts, ends, *optional_columns.values(), strict=True)):
        site = site_column.get_cell(row) if site_column else None
        if not start and not end and site is None:
            continue
        if not start or (end and end.wall_s < start.wall_s and start.utc_offset_s == end.utc_offset_s):
            location = table.format_row_location(row)
            raise ReadingsError(f"{location}: the event has no start before its end; correct the row.")
        events.append(Event(None if site in (None, "*") else normalize_site_name(site), start, end, *optional))
    return events


def _parse_time_column(table: Table, name: str, date_order: str | None) -> list[EventTime | None]:
    """Return the times in column `name`. An end date becomes the following midnight."""
    if not (column := table.find_column(name)):
        raise ReadingsError(f"{table.source} has no column {name!r}; an events file has site, start and end.")
    wall_s, offsets_s = parse_optional_timestamps(table, column, date_order)
    is_date_only = column.expand_to_rows(~column.cells.cast(str).str.contains(":").fill_null(True).to_numpy())
    is_end_date = is_date_only & (wall_s % DAY_S == 0) & (name == "end")
    return [
        None if is_missing_time(time_s) else EventTime(int(time_s + DAY_S * is_inclusive), int(offset_s))
        for time_s, is_inclusive, offset_s in zip(wall_s, is_end_date, offsets_s, strict=True)
    ]


def select_site_events(events: Sequence[Event], site: str, timezone: str) -> tuple[DeclaredEvent, ...]:
    """Return the distinct events of `site`, whose clock is in `timezone`."""
    matching_names = (None, normalize_site_name(site))
    declared_events = (
        DeclaredEvent(
            event.start.to_utc_s(timezone),
            event.end.to_utc_s(timezone) if event.end else math.inf,
            event.factor,
            event.change_kw,
            event.available_at.to_utc_s(timezone) if event.available_at else None,
        )
        for event in events
        if event.site in matching_names
    )
    return tuple(dict.fromkeys(declared_events))


def compute_event_mask(events: Sequence[DeclaredEvent], grid: TimeGrid) -> Bools | None:
    """Return the mask of the intervals of `grid` that `events` exclude from training; None if there are no events.

    An event with a size and no end sets the site's new level, so its readings remain training targets.
    """
    if not events:
        return None
    in_event = np.zeros(grid.length, bool)
    for event in events:
        if event.end_s < math.inf or not event.has_size:
            start_index = (event.start_s - grid.start_s) // grid.step_s
            end_index = math.ceil((min(event.end_s, grid.end_s) - grid.start_s) / grid.step_s)
            in_event[max(start_index, 0) : max(end_index, 0)] = True
    return in_event
