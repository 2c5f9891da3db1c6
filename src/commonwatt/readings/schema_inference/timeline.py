"""Infer the wall-clock time of each row.

The time comes from a timestamp column, a date and a time-of-day column, separate year, month and day columns, or a
date column with one column per slot.
"""

import re
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from commonwatt.core.arrays import Bools, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.text import format_name_list
from commonwatt.core.time_zones import infer_timezone
from commonwatt.errors import ReadingsError
from commonwatt.readings import limits
from commonwatt.readings.conventions import ConventionResolver, Guess
from commonwatt.readings.io.table import Column, Table, make_no_timestamp_error, take_first_and_last
from commonwatt.readings.raw_channels import Assumption, IntervalLabel
from commonwatt.readings.schema_inference import (
    datetime_parsing,
    day_slots,
    header_patterns,
    number_parsing,
    overflow_cells,
    section_titles,
    subtables,
    time_columns,
    timezone_column,
    undated_rows,
)
from commonwatt.readings.schema_inference.datetime_parsing import MISSING_TIME, is_missing_time
from commonwatt.readings.schema_inference.vendor_layouts import VendorLayout
from commonwatt.settings.inputs import InputSettings, normalize_timezone_name

_PREAMBLE_TIMEZONE_PATTERN = (
    r"(?im)^\W*(?:time ?zone|zeitzone|tijdzone|fuseau horaire|fuso orario|zona horaria)\W+([\w/+:-]+)"
)
_UTC_OFFSET_PATTERN = r"(?i)(?<![a-z])(?:utc|gmt)(?: ?(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?![a-z/])"
_TIMEZONE_NAME_PATTERN = r"[A-Z][a-z]+/[A-Z][\w/]+|\bCES?T\b"
_DAY_METADATA_PATTERNS = (*header_patterns.SITE, header_patterns.MULTIPLIER, header_patterns.TIMEZONE_COLUMN)


@dataclass(frozen=True)
class Timeline:
    """A table and the time of each of its rows."""

    table: Table
    """The input table without its time columns and without the rows that have no timestamp."""
    wall_s: Ints
    """Shape (row,): wall-clock seconds since 1970-01-01."""
    offset_s: Ints | int | None
    """The UTC offset, per row or for all rows. None or `MISSING_TIME` means the site's local time."""
    source_description: str
    """The columns that the times come from, for messages."""
    label: IntervalLabel | None = None
    """Whether the times are interval starts or ends, if the header or the time format determines it."""
    timezone: str | None = None
    """The time zone that the file declares."""
    slot_s: int | None = None
    """The step, if the rows are the slots of a day."""
    assumptions: list[Assumption] = field(default_factory=list)
    timezone_names: Column | None = None
    """The IANA name of each row's time zone, if the file has a column of them."""
    standard_offset_s: int | None = None
    """The offset of a label such as `UTC+01:00`, which portals also give to zones with daylight saving time."""

    def get_row_timezone(self, rows: Ints | slice) -> str | None:
        """Return the time zone that `timezone_names` gives `rows`. Raises `ReadingsError` if it gives several."""
        if not self.timezone_names:
            return None
        names = self.timezone_names.select_cells(rows).drop_nulls().unique().sort()
        if len(names) > 1:
            raise ReadingsError(
                f"{self.table.source}: one series has the time zones {format_name_list(list(names))}; "
                "give --site-column if they are different sites, or put UTC offsets in the timestamps."
            )
        return next(iter(names), None)

    def infer_timezone(self, rows: Ints | slice) -> str | None:
        """Return the declared time zone, or else one that is consistent with the UTC offsets of `rows`."""
        if (timezone := self.timezone or self.get_row_timezone(rows)) or self.offset_s is None:
            return timezone
        if not isinstance(self.offset_s, np.ndarray) and self.offset_s == 0:
            return None
        wall_s, offset_s = self.wall_s[rows], np.broadcast_to(self.offset_s, self.wall_s.shape)[rows]
        stride = len(wall_s) // 400 + 1
        wall_s, offset_s = wall_s[::stride], offset_s[::stride]
        return None if is_missing_time(offset_s).any() else infer_timezone(wall_s - offset_s, offset_s)

    def get_utc_offsets(self, rows: Ints | slice) -> Ints | int | None:
        return self.offset_s[rows] if isinstance(self.offset_s, np.ndarray) else self.offset_s


def infer_timeline(
    table: Table, layout: VendorLayout, settings: InputSettings, resolver: ConventionResolver | None = None
) -> Timeline:
    """Find and parse the time columns of `table`. A table with one row per day is unpivoted to one row per slot."""
    if not len(table.row_numbers):
        raise make_no_timestamp_error(table.source)
    resolver = resolver or ConventionResolver()
    date_column: Column | None
    if settings.time_column:
        date_column, time_column = time_columns.resolve_time_columns(table, settings.time_column)
        if time_column is None and time_columns.is_time_of_day_column(date_column):
            date_column, time_column = time_columns.find_timestamp_column(table, resolver), date_column
    else:
        date_column, time_column = time_columns.find_timestamp_column(table, resolver), None
    if date_column is None:
        timeline = _filter_timestamped_rows(_build_timeline_from_components(table, resolver), table.columns[:1], table)
        return _apply_timezone_column(timeline)

    times = datetime_parsing.parse_timestamps(
        table.source, date_column, settings.date_order, layout.date_order, resolver
    )
    data_columns = [
        column
        for column in table.columns
        if column not in (date_column, time_column)
        and (not time_columns.is_time_column(column) or header_patterns.TIMEZONE_COLUMN.search(column.normalized_name))
    ]
    timeline = Timeline(
        table=replace(table, columns=data_columns),
        wall_s=date_column.expand_to_rows(times.wall_s),
        offset_s=_extract_utc_offsets(date_column, times.offset_s),
        source_description=repr(date_column.name),
        label=time_columns.detect_interval_label(date_column) or time_columns.detect_preamble_label(table),
        timezone=times.timezone,
        assumptions=times.assumptions,
    )
    if time_column is None and _is_date_only(times.wall_s):
        if slots := day_slots.find_slot_columns(data_columns):
            timeline = _filter_timestamped_rows(timeline, [date_column], table)
            slots, assumptions = _resolve_slot_label(table.source, slots, settings.label or layout.label)
            timeline = _unpivot_day_slots(
                replace(timeline, assumptions=timeline.assumptions + assumptions), slots, settings, resolver
            )
            return _apply_timezone_column(_apply_declared_timezone(timeline, [date_column]))
        time_column = time_columns.find_time_of_day_column(table, date_column)
    timestamp_columns = [date_column]
    if time_column:
        timestamp_columns.append(time_column)
        timeline = _add_time_of_day(_fill_dates_forward(timeline, date_column), time_column, resolver)
    timeline = _filter_timestamped_rows(timeline, timestamp_columns, table)
    overflow_cells.reject_displaced_cells(timeline.table)
    return _apply_timezone_column(_apply_declared_timezone(timeline, timestamp_columns[::-1]))


def _is_date_only(wall_s: Ints) -> bool:
    """Return whether all times are midnights. Checking a prefix first avoids a full scan for most files."""
    return not any((time_s[~is_missing_time(time_s)] % DAY_S).any() for time_s in (wall_s[:10_000], wall_s))


def _extract_utc_offsets(column: Column, cell_offsets_s: Ints) -> Ints | int | None:
    """Return one UTC offset per row if they vary, a scalar if they are constant, or None if no cell has one."""
    is_broadcast = cell_offsets_s.strides == (0,)
    offsets_s = cell_offsets_s[:1] if is_broadcast else cell_offsets_s[column.cells.is_not_null().to_numpy()]
    if not len(offsets_s):
        return None
    if (offsets_s != offsets_s[0]).any():
        return column.expand_to_rows(cell_offsets_s)
    return None if offsets_s[0] == MISSING_TIME else int(offsets_s[0])


def _fill_dates_forward(timeline: Timeline, date_column: Column) -> Timeline:
    """Forward-fill empty dates: a spreadsheet may have the date only in the first row of each day."""
    if not date_column.is_text:
        return timeline
    has_date = date_column.expand_to_rows(date_column.cells.is_not_null().to_numpy())
    if has_date.all():
        return timeline
    last_dated_rows = np.maximum.accumulate(np.where(has_date, np.arange(len(has_date)), 0))
    return replace(timeline, wall_s=timeline.wall_s[last_dated_rows])


def _add_time_of_day(timeline: Timeline, time_column: Column, resolver: ConventionResolver) -> Timeline:
    """Add the times of day or slot numbers in `time_column` to a `timeline` of midnights."""
    midnight_s = timeline.wall_s
    data_columns = [column for column in timeline.table.columns if column is not time_column]
    timeline = replace(
        timeline,
        table=replace(timeline.table, columns=data_columns),
        source_description=f"{timeline.source_description} and {time_column.name!r}",
    )
    time_column = _normalize_time_of_day_column(time_column.as_text(), midnight_s, resolver)
    numbers = time_column.cells.cast(pl.Float64, strict=False)
    is_integer_column = not time_columns.is_time_of_day_column(time_column) and (numbers % 1 == 0).all()
    if is_integer_column and (numbering := day_slots.resolve_slot_numbering(resolver, numbers, midnight_s)):
        first_number, slot_s = numbering
        start_s = ((numbers - first_number) * slot_s).cast(pl.Int64).fill_null(MISSING_TIME).to_numpy()
        return replace(timeline, wall_s=midnight_s + time_column.expand_to_rows(start_s), label="start", slot_s=slot_s)

    cells = time_column.cells.str.zfill(4) if is_integer_column else time_column.cells  # 15 is 00:15
    times = datetime_parsing.parse_time_of_day(cells)
    time_s = time_column.expand_to_rows(times.wall_s)
    time_s = time_s + DAY_S * _find_end_of_day_midnights(midnight_s, time_s)
    ends_at_24 = (time_s == DAY_S).any() and not (time_s == 0).any()
    offset_s = _extract_utc_offsets(time_column, times.offset_s)
    return replace(
        timeline,
        wall_s=midnight_s + time_s,
        offset_s=timeline.offset_s if offset_s is None else offset_s,
        label=time_columns.detect_interval_label(time_column) or timeline.label or ("end" if ends_at_24 else None),
    )


def _normalize_time_of_day_column(column: Column, midnight_s: Ints, resolver: ConventionResolver) -> Column:
    """Clear the cells that occur only in undated rows, such as totals, and convert 01:00-24:00 to hour numbers."""
    is_undated_row = is_missing_time(midnight_s)
    if is_undated_row.any() and not is_undated_row.all():
        is_dated_cell = column.cells.is_in(column.select_cells(np.flatnonzero(~is_undated_row)).implode())
        column = replace(column, cells=column.cells.set(~is_dated_cell.fill_null(False), None))
    # These are slot numbers and not times of day: they reach 25:00 on the day that DST ends.
    if column.cells.str.contains(r"^(?:0?[1-9]|[12]\d):00$").all():
        guess = Guess(True, is_conclusive=True) if (column.cells == "24:00").any() else Guess(None)
        if resolver.resolve_by_vote("hour-ending flag", guess).value:
            column = replace(column, cells=column.cells.str.strip_suffix(":00"))
    return column


def _find_end_of_day_midnights(midnight_s: Ints, time_s: Ints) -> Bools:
    """Mask the rows at 00:00 if they mean 24:00, in a table that is oldest or newest first.

    They do if all of them are next to a row in the last hour of the same date, or if half are and none is next to a
    row in its first hour.
    """
    is_midnight = (time_s == 0) & ~is_missing_time(midnight_s)
    is_same_date = midnight_s[1:] == midnight_s[:-1]

    def find_adjacent_midnights(is_neighbor: Bools) -> Bools:
        is_adjacent = np.append(False, is_same_date & is_neighbor[:-1]) | np.append(
            is_same_date & is_neighbor[1:], False
        )
        return is_adjacent[is_midnight]

    is_day_end = find_adjacent_midnights(time_s >= DAY_S - 3600)
    is_day_start = find_adjacent_midnights((time_s > 0) & (time_s <= 3600))
    return is_midnight & (is_day_end.all() or (is_day_end.mean() >= 0.5 and not is_day_start.any()))


def _build_timeline_from_components(table: Table, resolver: ConventionResolver) -> Timeline:
    """Build a timeline from year, month and day columns, and optional hour and minute columns."""

    def find_column(pattern: re.Pattern[str]) -> Column | None:
        return next((column for column in table.columns if pattern.search(column.normalized_name)), None)

    def to_integer_rows(column: Column) -> pl.Series:
        integers = column.cells.cast(pl.Float64, strict=False).cast(pl.Int64, strict=False)
        return replace(column, cells=integers).to_series()

    year, month, day = map(find_column, (header_patterns.YEAR, header_patterns.MONTH, header_patterns.DAY))
    hour, minute = map(find_column, (header_patterns.HOUR, header_patterns.MINUTE))
    if not (year and month and day):
        raise ReadingsError(
            f"{table.source} has no column of timestamps among {table.header_summary}; add one, or give --time-column."
        )
    component_columns = [column for column in (year, month, day, hour, minute) if column]
    data_table = replace(table, columns=[column for column in table.columns if column not in component_columns])
    midnight_s = datetime_parsing.compute_midnight_s(*map(to_integer_rows, (year, month, day)))
    timeline = Timeline(data_table, midnight_s, offset_s=None, source_description="")
    if hour and minute:
        time_s = (3600 * to_integer_rows(hour) + 60 * to_integer_rows(minute)).fill_null(MISSING_TIME).to_numpy()
        timeline = replace(timeline, wall_s=midnight_s + time_s)
    elif hour:
        timeline = _add_time_of_day(timeline, hour, resolver)
    return replace(timeline, source_description=format_name_list([column.name for column in component_columns], 5))


def _filter_timestamped_rows(timeline: Timeline, timestamp_columns: list[Column], input_table: Table) -> Timeline:
    """Drop the rows without a valid timestamp. Raises `ReadingsError` if one of them contains a reading."""
    if timeline.wall_s.min() >= limits.MIN_TIMESTAMP_S and timeline.wall_s.max() < limits.END_TIMESTAMP_S:
        return timeline
    has_timestamp = datetime_parsing.is_supported_time(timeline.wall_s)
    edge_columns = take_first_and_last(input_table.columns, 3)
    undated_rows.reject_undated_readings(timeline.table, has_timestamp, timestamp_columns, edge_columns)
    rows = np.flatnonzero(has_timestamp)
    table, assumptions = section_titles.add_title_column(timeline.table, input_table, timeline.wall_s, has_timestamp)
    return replace(
        timeline,
        table=subtables.add_section_column(table, has_timestamp).take(rows),
        wall_s=timeline.wall_s[rows],
        offset_s=timeline.get_utc_offsets(rows),
        assumptions=timeline.assumptions + assumptions,
    )


def _resolve_slot_label(
    source: str, slots: day_slots.SlotColumns, label: IntervalLabel | None
) -> tuple[day_slots.SlotColumns, list[Assumption]]:
    """Apply `label` to slot columns that are out of time order, where 00:00 may start or end the day."""
    if not slots.has_ambiguous_midnight or label == "start":
        return slots, []
    if label == "end":
        return slots.shift_to_interval_ends(), []
    cause = f"{source}: the columns are not in time order, so 00:00 may start or end the day, and is read as its start"
    return slots, [Assumption(f"{cause}; give --label start or --label end.")]


def _unpivot_day_slots(
    timeline: Timeline, slots: day_slots.SlotColumns, settings: InputSettings, resolver: ConventionResolver
) -> Timeline:
    """Convert one row per day into one row per slot, with a single value column."""
    table = timeline.table
    slot_columns = [table.columns[index] for index in slots.column_indices]
    other_columns = [column for column in table.columns if column not in slot_columns]
    if slot_columns[-1] is table.columns[-1]:  # the day on which DST ends has more slots than the header
        slot_columns += [column for column in table.spill if number_parsing.is_numeric(column)]
    decimal = settings.decimal or number_parsing.resolve_decimal(resolver, table, slot_columns)
    slot_values, assumptions = number_parsing.parse_numeric_columns(table, slot_columns, decimal)
    values = np.stack(slot_values, axis=1)  # (day, slot)
    extra_slot_count = len(slot_columns) - len(slots.column_indices)
    extra_start_s = slots.start_s[-1] + slots.step_s * np.arange(1, extra_slot_count + 1)
    start_s = np.concatenate([slots.start_s, extra_start_s])  # (slot,)
    source_rows = np.repeat(np.arange(len(table.row_numbers)), len(start_s))  # (day * slot,)

    key_columns = [
        column
        for column in other_columns
        if not number_parsing.is_numeric(column)
        or any(pattern.search(column.normalized_name) for pattern in _DAY_METADATA_PATTERNS)
    ]
    # The header of the daily total may be the only mention of the unit.
    total_headers = [column.name for column in other_columns if header_patterns.TOTAL.search(column.normalized_name)]
    preamble = "\n".join([table.preamble, *total_headers])
    key_table = replace(table, columns=key_columns, preamble=preamble, spill=()).take(source_rows)
    value_column = Column(slots.value_name, pl.Series(values.ravel()))
    return replace(
        timeline,
        table=replace(key_table, columns=[*key_table.columns, value_column]),
        wall_s=(timeline.wall_s[:, None] + start_s).ravel(),
        offset_s=timeline.get_utc_offsets(source_rows),
        source_description=f"{timeline.source_description}, a row per day",
        label="start",
        slot_s=slots.step_s,
        assumptions=timeline.assumptions + assumptions,
    )


def _apply_declared_timezone(timeline: Timeline, timestamp_columns: list[Column]) -> Timeline:
    """Give naive timestamps the first offset or time zone in the headers of `timestamp_columns`, or in the preamble."""
    if timeline.offset_s is not None:
        return timeline
    declarations = [column.name for column in timestamp_columns]
    if preamble_match := re.search(_PREAMBLE_TIMEZONE_PATTERN, timeline.table.preamble):
        declarations.append(preamble_match[1])
    for text in declarations:
        if offset_match := re.search(_UTC_OFFSET_PATTERN, text):
            offset_s = 3600 * int(offset_match["hours"] or 0) + 60 * int(offset_match["minutes"] or 0)
            return replace(timeline, offset_s=-offset_s if offset_match["sign"] == "-" else offset_s)
        if name_match := re.search(_TIMEZONE_NAME_PATTERN, text):
            try:
                return replace(timeline, timezone=normalize_timezone_name(name_match[0].replace("CEST", "CET")))
            except ValueError:
                continue  # a header such as `Date/Time`
    return timeline


def _apply_timezone_column(timeline: Timeline) -> Timeline:
    """Apply and remove a column of time zone names, abbreviations or UTC offsets. Offsets in timestamps prevail."""
    table = timeline.table
    if not (column := timezone_column.find_timezone_column(table)):
        return timeline
    timeline = replace(
        timeline, table=replace(table, columns=[other for other in table.columns if other is not column])
    )
    column = column.as_text()
    if names := timezone_column.parse_timezone_names(column):
        return replace(timeline, timezone_names=names)
    if timeline.offset_s is not None:
        return timeline
    if (offsets_s := timezone_column.parse_utc_offsets(column)) is not None:
        offset_s = _extract_utc_offsets(column, offsets_s)
        if isinstance(offset_s, int) and re.search(r"(?i)(?:utc|gmt) ?[+-]", column.sample[0]):
            return replace(timeline, standard_offset_s=offset_s)
        return replace(timeline, offset_s=offset_s)
    cause = f"{table.source}: column {column.name!r} is ignored, since {format_name_list(column.sample)} is ambiguous"
    assumption = Assumption(f"{cause} or unknown as a time zone; --timezone applies.", is_overridable=True)
    return replace(timeline, assumptions=[*timeline.assumptions, assumption])
